"""Skipping keys that a mask tensor excludes: a small kernel first finds the range that each row needs.

A key is excluded where its score is -inf, or so low that any key that is not excluded leaves it a weight of
exactly 0, as `finfo.min` does in fp32 and bf16. A row with every key excluded keeps them all, since they
then share the weight.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from pto_inductor.lowering.expr import Expr, cast, const, postorder, reduce, where
from pto_inductor.lowering.formulas import eq, le
from pto_inductor.scheduler.bounds import dead_where, idle_where
from pto_inductor.scheduler.form import COLUMN, ROW, Form, Operand, Output, Span, loads, renamed, with_tables
from pto_inductor.scheduler.form.patterns import has_softmax, softmax_scores
from pto_inductor.scheduler.host import Measure, Step
from pto_inductor.scheduler.host.launches import Lengths, measured, with_results
from pto_inductor.scheduler.host.pieces import Piece
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import FEW_QUERIES, Sizes
from pto_inductor.scheduler.symbols import length, symbol

_FLOOR = -1e38
FEWEST_KEYS = 256  # with fewer there is little to skip
_ENDS = ("first_keys", "end_keys")


def excluded_keys(form: Form, sizes: Sizes, shapes: Sequence[Sequence[int]], static: bool) -> Expr | None:
    """The condition to search for, or None if no tensor is worth searching."""
    # A dynamic length always searches, so that short and long inputs share their kernels.
    if sizes[form.held] <= FEW_QUERIES or (static and sizes[form.streamed] < FEWEST_KEYS):
        return None
    batches = {
        operand: shape[: len(form.batch)] for operand, shape in zip(form.operands, shapes, strict=True)
    }
    keys = form.held if form.held in form.reduced else form.streamed
    for condition in _conditions(form):
        nodes, masks = postorder([condition]), loads([condition])
        if any(
            node.op == "contract" or (node.op in ("index", "size") and node.detail in form.batch)
            for node in nodes
        ):
            continue
        # Float tensors that each head has to itself are more likely a bias, and dear to read twice.
        floats = [batches[mask] for mask in masks if mask.dtype.is_floating_point]
        shared = math.prod(map(max, zip(*floats, strict=True))) < max(sizes.batch, 2)
        if shared and any(keys in mask.dims for mask in masks):
            return condition
    return None


def _conditions(form: Form) -> list[Expr]:
    """Attention's gradient holds keys, so its search finds the rows that each key needs."""
    if form.held in form.reduced:
        conditions = idle_where(form)
        return conditions if len(conditions) == 1 else []  # else one is dropout's, which skips no tile
    scores = softmax_scores(form) if form.stages.late and has_softmax(form) else None
    if scores is None:
        return []
    bias = _bias(form, scores)
    return [*([le(bias, _FLOOR)] if bias else ()), dead_where(scores)]


def _bias(form: Form, scores: Expr) -> Expr | None:
    """All that is added to the scaled matmul or put in its place, if nothing else can mask a score."""
    bias: dict[Expr, Expr | None] = {}  # of the nodes that hold the matmul
    masking: set[Expr] = set()
    for node in postorder([scores], lambda node: node.op == "contract"):
        is_low = node.op == "const" and abs(node.detail) >= -_FLOOR
        if (
            is_low
            or (node.op == "load" and form.streamed in node.detail.dims)
            or masking.intersection(node.args)
        ):
            masking.add(node)
        if node.op != "contract" and not bias.keys() & set(node.args):
            continue
        args = [bias.get(arg, arg) for arg in node.args]
        additive = node.op == "add" or (
            node.op in ("sub", "where") and node.args[node.op == "sub"] not in bias
        )
        if additive and all(args) and node.dtype == torch.float32:
            bias[node] = node.with_args(filter(None, args))
        else:
            unbiased = all(bias[arg] is const(0.0) for arg in node.args if arg in bias)
            bias[node] = const(0.0) if unbiased and node not in masking else None
    return bias.get(scores)


def search_form(form: Form, excluded: Expr, keeps_empty_rows: bool = True) -> Form:
    axis = form.streamed
    position, length = cast(axis.index, torch.float32), cast(axis.size, torch.float32)
    first = -reduce("max", where(excluded, -math.inf, -position), axis)
    end = reduce("max", where(excluded, 0.0, position + 1), axis)
    ends = where(eq(end, 0), 0.0, first), where(eq(end, 0), length if keeps_empty_rows else 1.0, end)
    dims = (*form.batch, form.held, None)
    outputs = (
        Output(name, cast(each, torch.int32), dims, form.held) for name, each in zip(_ENDS, ends, strict=True)
    )
    return dataclasses.replace(
        form,
        name="find_key_ranges",
        operands=with_tables(loads([excluded])),
        outputs=tuple(outputs),
        offsets=(),
    )


def ranged_form(form: Form, rows: int = 1) -> Form:
    """So many `rows` share their range."""
    dims, grains = (*form.batch, form.held, None), ((form.held, rows),) * (rows > 1)
    ends = [Operand(name, torch.int32, dims, None if grains else form.held, grains=grains) for name in _ENDS]
    return dataclasses.replace(
        form, operands=(*form.operands, *ends), span=Span(form.streamed, ends[0], ends[1])
    )


def pieces_of(form: Form, excluded: Expr) -> list[Piece]:
    if form.held not in form.reduced:
        return [Piece(ranged_form(form)), Piece(search_form(form, excluded))]
    axes = {form.held: ROW, form.streamed: COLUMN}
    search = renamed(search_form(form, excluded, keeps_empty_rows=False), axes)
    lengths = tuple((new, length(form, old)) for old, new in axes.items())
    return [Piece(ranged_form(form)), Piece(search, lengths)]


def ranged_steps(form: Form, pieces: Sequence[Piece], plans: Sequence[Plan]) -> list[Step]:
    steps, lengths, searched = measured_with(form, plans[1].design.form.operands)
    steps += with_results(plans[1], {**searched, **dict(pieces[1].lengths)}, "search_")
    return steps + with_results(plans[0], {**lengths, **dict(pieces[0].lengths)})


def measured_with(form: Form, masks: Sequence[Operand]) -> tuple[list[Step], Lengths, Lengths]:
    """Also gives the lengths of a search. Entries of the batch that share their masks share one."""
    steps, lengths = measured(form)
    searched = dict(lengths)
    for dim, axis in enumerate(form.batch):
        searched[axis] = symbol(f"searched_{axis.name}")
        steps.append(Measure(f"searched_{axis.name}", tuple((mask.name, dim) for mask in masks)))
    return steps, lengths, searched
