"""Skipping keys that a mask tensor excludes: a small kernel first finds the range that each row needs.

A key is excluded where its score is -inf, or so low that any key that is not excluded leaves it a weight of
exactly 0, as `finfo.min` does in fp32 and bf16. A row with every key excluded keeps them all, since they
then share the weight.

Attention's gradient holds keys, so its search finds the rows that each key needs. For a mask that is added,
one more kernel goes first, and finds the rows that keep all their keys.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from pto_inductor.lowering.expr import TRUE, Expr, cast, const, find, postorder, reduce, rewrite, where
from pto_inductor.lowering.formulas import eq, gt, le
from pto_inductor.scheduler.bounds import dead_where, idle_where
from pto_inductor.scheduler.form import (
    COLUMN,
    ROW,
    Form,
    Operand,
    Output,
    Span,
    axes_of,
    loads,
    renamed,
    with_tables,
)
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
        if shared and any(COLUMN in mask.dims for mask in masks):
            return condition
    return None


def _conditions(form: Form) -> list[Expr]:
    if form.held == COLUMN:
        scores = _recomputed_scores(form)
        if scores is None:
            conditions = idle_where(form)
            return conditions if len(conditions) == 1 else []  # else one is dropout's, which skips no tile
    else:
        scores = softmax_scores(form) if form.stages.late and has_softmax(form) else None
    if scores is None:
        return []
    bias = _bias(scores)
    return [*([le(bias, _FLOOR)] if bias else ()), dead_where(scores)]


@functools.lru_cache(maxsize=256)
def _recomputed_scores(form: Form) -> Expr | None:
    """The scores, if nothing is added to any result where `exp(scores - a number of their row)` is 0.

    That number need not be their maximum: with any other, an excluded key's weight is 0 unless the weight of
    every key that is not excluded overflows.
    """
    axes = axes_of(form.values)
    for weights in find(form.values, "exp"):
        (scores,) = weights.args
        while scores.op == "sub" and COLUMN not in axes[scores.args[1]]:
            scores = scores.args[0]
        weightless = form.with_values(rewrite(form.values, known={weights: const(0.0)}))
        if find([scores], "contract") and idle_where(weightless) == [TRUE]:
            return scores
    return None


def _bias(scores: Expr) -> Expr | None:
    """All that is added to the scaled matmul or put in its place, if nothing else can mask a score."""
    bias: dict[Expr, Expr | None] = {}  # of the nodes that hold the matmul
    masking: set[Expr] = set()
    for node in postorder([scores], lambda node: node.op == "contract"):
        is_low = node.op == "const" and abs(node.detail) >= -_FLOOR
        if is_low or (node.op == "load" and COLUMN in node.detail.dims) or masking.intersection(node.args):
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
    """The ranged kernel, and then those that run ahead of it, in their order."""
    if form.held != COLUMN:
        return [Piece(ranged_form(form)), Piece(search_form(form, excluded))]
    pieces = [Piece(ranged_form(form))]
    if excluded.op == "le" and excluded.args[1] is const(_FLOOR):
        bias = excluded.args[0]
        pieces.append(Piece(_floors_form(form, bias)))
        (floors,) = pieces[-1].form.outputs
        excluded = le(bias, Operand(floors.name, floors.dtype, floors.dims, floors.dense).value)
    axes = {form.held: ROW, form.streamed: COLUMN}
    search = renamed(search_form(form, excluded, keeps_empty_rows=False), axes)
    return [*pieces, Piece(search, tuple((new, length(form, old)) for old, new in axes.items()))]


def _floors_form(form: Form, bias: Expr) -> Form:
    """For each row, the bias that excludes a key. Where all are very low, only -inf does."""
    floor = where(gt(reduce("max", bias, COLUMN), _FLOOR), const(_FLOOR), -math.inf)
    floors = Output("floors", floor, (*form.batch, ROW, None), ROW)
    return Form(
        "find_masked_rows", form.batch, ROW, COLUMN, with_tables(loads([bias])), form.scalars, (floors,)
    )


def ranged_steps(form: Form, pieces: Sequence[Piece], plans: Sequence[Plan]) -> list[Step]:
    steps, lengths, searched = measured_with(form, plans[1].design.form.operands)
    prefixes = ("rows_", "search_")[1 - len(pieces) :]
    for piece, plan, prefix in zip(pieces[1:], plans[1:], prefixes, strict=True):
        steps += with_results(plan, {**searched, **dict(piece.lengths)}, prefix)
    return steps + with_results(plans[0], {**lengths, **dict(pieces[0].lengths)})


def measured_with(form: Form, masks: Sequence[Operand]) -> tuple[list[Step], Lengths, Lengths]:
    """Also gives the lengths of a search. Entries of the batch that share their masks share one."""
    steps, lengths = measured(form)
    searched = dict(lengths)
    for dim, axis in enumerate(form.batch):
        searched[axis] = symbol(f"searched_{axis.name}")
        steps.append(Measure(f"searched_{axis.name}", tuple((mask.name, dim) for mask in masks)))
    return steps, lengths, searched
