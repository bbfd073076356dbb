"""Skipping the tiles outside a packed document, without a look at each pair of a row and a key.

The mask compares something of a row, such as its document's number, with something of a key. One small kernel
finds the least and the greatest of the first in each run of rows. From those, another finds the keys that the
run may need. The numbers need not be in order, but only then is much skipped.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import sympy
import torch

from pto_inductor.lowering.dtypes import INTEGERS
from pto_inductor.lowering.expr import FALSE, TRUE, Expr, cast, const, find, postorder, reduce, where
from pto_inductor.lowering.formulas import absolute, eq, gt, lt
from pto_inductor.scheduler.bounds import NEGATED, idle_where
from pto_inductor.scheduler.form import (
    COLUMN,
    LONGEST_AXIS,
    PART,
    ROW,
    Form,
    Operand,
    Output,
    Span,
    axes_of,
    loads,
    renamed,
)
from pto_inductor.scheduler.host import Let, Step, key_ranges
from pto_inductor.scheduler.host.launches import with_results
from pto_inductor.scheduler.host.pieces import Piece
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import FEW_QUERIES, Sizes
from pto_inductor.scheduler.symbols import Smaller, ceil_div, length, own_sizes, symbol

RUN = 64  # rows
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def excluded_keys(form: Form, sizes: Sizes, static: bool) -> Expr | None:
    """Where a score adds nothing, if that is worth these two kernels."""
    if sizes[form.held] <= FEW_QUERIES or (static and sizes[form.streamed] < key_ranges.FEWEST_KEYS):
        return None
    excluded = functools.reduce(operator.and_, idle_where(form))
    return excluded if is_separable(form, excluded) else None


@functools.lru_cache(maxsize=256)
def is_separable(form: Form, excluded: Expr) -> bool:
    masks = loads([excluded])
    if any(each.tables or all(form.plane(each)) for each in masks) or any(
        node.op in ("index", "size") and node.detail in form.batch for node in postorder([excluded])
    ):
        return False
    runs = _Runs(form, excluded)
    compares_keys = form.streamed in axes_of([runs.excluded])[runs.excluded]
    return compares_keys and any(form.held in each.dims for each in loads(runs.extremes.values()))


class _Runs:
    """Turns a condition on a row and a key into one that implies it for all the rows of a run."""

    def __init__(self, form: Form, excluded: Expr) -> None:
        self.form, self.axes = form, axes_of([excluded])
        self.extremes: dict[Operand, Expr] = {}  # each is the greatest of its expression in a run
        self.throughout = functools.cache(self._throughout)
        self.excluded = self.throughout(excluded, True)

    def _throughout(self, condition: Expr, holds: bool) -> Expr:
        form, op, args = self.form, condition.op, condition.args
        if find([condition], "contract", "sum", "max") and op not in ("and", "or", "not"):
            return FALSE
        if form.held not in self.axes[condition]:
            return condition if holds else ~condition
        if op == "not":
            return self.throughout(args[0], not holds)
        if op in ("and", "or"):
            first, second = (self.throughout(arg, holds) for arg in args)
            return first & second if (op == "and") == holds else first | second
        if op == "where":
            then, otherwise = (self.throughout(arg, holds) for arg in args[1:])
            return (
                (self.throughout(args[0], True) & then)
                | (self.throughout(args[0], False) & otherwise)
                | (then & otherwise)
            )
        if op not in NEGATED:
            return FALSE
        op = op if holds else NEGATED[op]
        row, key = args if form.held in self.axes[args[0]] else args[::-1]
        if form.streamed in self.axes[row] or form.held in self.axes[key]:
            return FALSE
        return self._compared(op if row is args[0] else _MIRRORED.get(op, op), row, key)

    def _compared(self, op: str, row: Expr, key: Expr) -> Expr:
        """In fp32, whose rounding keeps order. So only what is strictly true there is certain."""
        step = 0 if key.dtype.is_floating_point else {"le": 1, "ge": -1}.get(op, 0)
        limit, row = (
            cast(key + const(step, key.dtype) if step else key, torch.float32),
            cast(row, torch.float32),
        )
        if op == "eq":  # small integers are exact there
            is_exact = lt(absolute(limit), 2**24) if key.dtype in INTEGERS else TRUE
            return is_exact & eq(self._greatest(row), limit) & eq(-self._greatest(-row), limit)
        below = lt(self._greatest(row), limit) if op in ("lt", "le", "ne") else FALSE
        return below | (gt(-self._greatest(-row), limit) if op in ("gt", "ge", "ne") else FALSE)

    def _greatest(self, value: Expr) -> Expr:
        known = next((operand for operand, each in self.extremes.items() if each is value), None)
        dims = (*self.form.batch, self.form.held, None)
        operand = known or Operand(f"extreme_{len(self.extremes)}", torch.float32, dims, self.form.held)
        self.extremes[operand] = value
        return operand.value


@functools.lru_cache(maxsize=256)
def pieces_of(form: Form, excluded: Expr, finds_unmasked: bool) -> list[Piece]:
    runs, rows, keys = _Runs(form, excluded), length(form, form.held), length(form, form.streamed)
    bare = dataclasses.replace(form, offsets=())
    search = key_ranges.search_form(bare, runs.excluded, keeps_empty_rows=False)
    ranged = key_ranges.ranged_form(form, RUN)
    if finds_unmasked:
        search, ranged = _with_unmasked_keys(search, ranged, runs.throughout(excluded, False))
    outputs = tuple(
        Output(
            operand.name, reduce("max", value, form.held), (*form.batch, PART, form.streamed), form.streamed
        )
        for operand, value in runs.extremes.items()
    )
    batch, read = (*form.batch, PART), tuple(loads(runs.extremes.values()))
    extremes = Form("bound_rows", batch, form.streamed, form.held, read, form.scalars, outputs)
    extremes = renamed(extremes, {form.streamed: ROW, form.held: COLUMN})
    first = symbol(PART.name) * RUN
    extremes = dataclasses.replace(
        extremes, span=Span(COLUMN, first, Smaller(first + RUN, length(extremes, COLUMN)))
    )
    return [
        Piece(ranged),
        Piece(extremes, ((ROW, sympy.S.One), (COLUMN, rows), (PART, ceil_div(rows, RUN)))),
        Piece(
            renamed(search, {form.held: ROW, form.streamed: COLUMN}),
            ((ROW, ceil_div(rows, RUN)), (COLUMN, keys)),
        ),
    ]


def _with_unmasked_keys(search: Form, ranged: Form, kept: Expr) -> tuple[Form, Form]:
    """Also finds the keys that all of a run's rows see, if they lie side by side. Those need no mask."""
    assert ranged.span
    axis, position = search.streamed, cast(search.streamed.index, torch.float32)
    first = -reduce("max", where(kept, -position, -float(LONGEST_AXIS)), axis)
    end = reduce("max", where(kept, position + 1, 0.0), axis)
    end = where(eq(reduce("sum", cast(kept, torch.float32), axis), end - first), end, 0.0)
    found = {"first_unmasked": first, "end_unmasked": end}
    outputs = [
        dataclasses.replace(search.outputs[0], name=name, value=cast(each, torch.int32))
        for name, each in found.items()
    ]
    operands = tuple(dict.fromkeys((*search.operands, *loads([kept]))))
    ends = tuple(dataclasses.replace(ranged.span.first, name=name) for name in found)
    return (
        dataclasses.replace(search, operands=operands, outputs=(*search.outputs, *outputs)),
        dataclasses.replace(
            ranged, operands=(*ranged.operands, *ends), span=dataclasses.replace(ranged.span, unmasked=ends)
        ),
    )


def steps_of(form: Form, pieces: Sequence[Piece], plans: Sequence[Plan]) -> list[Step]:
    masks = [
        each for piece in pieces[1:] for each in piece.form.operands if not each.name.startswith("extreme_")
    ]
    steps, lengths, searched = key_ranges.measured_with(form, masks)
    for piece, plan, prefix in zip(pieces[1:], plans[1:], ("bound_", "search_"), strict=True):
        steps += with_results(plan, {**searched, **dict(piece.lengths)}, prefix, like=masks[0].name)
    span = pieces[0].form.span
    assert span
    steps += [
        Let(name, ceil_div(lengths[form.held], RUN))
        for end in (span.first, span.end, *span.unmasked)
        for name in own_sizes(end).values()
    ]
    return steps + with_results(plans[0], {**lengths, **dict(pieces[0].lengths)})
