"""Cuts a form into forms that run one after another, and pass what lies between them through memory.

A reduced axis is split into parts, each an entry of the batch axis PART. One kernel reduces each part, and
the next merges them in a fixed order, so results are the same from run to run.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from pto_inductor.lowering.expr import REDUCTIONS, Expr, cast, find, postorder, reduce, rewrite
from pto_inductor.scheduler.form import (
    COLUMN,
    PART,
    ROW,
    Axis,
    Dims,
    Form,
    Operand,
    Output,
    Scalar,
    Span,
    loads,
    opened,
    renamed,
    with_tables,
)
from pto_inductor.scheduler.form.carry import carried
from pto_inductor.scheduler.symbols import FloorDiv, Smaller, ceil_div, length, symbol
from pto_inductor.scheduler.traits import WOVEN_LANES, lanes_along_held, sums_on_cube

GRAIN = 64  # parts start at multiples of this, which keeps their copies to whole lines of memory
WHOLE_LENGTH = Scalar("whole_length")  # of the split axis, which is no axis of a merge
_EACH_ROW = Axis("batch_of_rows")


@dataclass(frozen=True)
class Merge:
    form: Form
    origins: tuple[tuple[Axis, Axis], ...]  # for each axis that it renames, that of the form with the parts


def can_store_product(form: Form) -> bool:
    stages = form.stages
    return bool(stages.early) and form.streamed in form.reduced and not (stages.late or stages.prologue)


def with_product_stored(form: Form) -> tuple[Form, Form]:
    """The matmuls with what follows them element by element, and all that follows the first reduction."""
    stored, known = _before_reductions(form, form.outputs)
    return _part_of(form, form.name, stored), _rest(form, stored, known)


def without_matmuls(form: Form) -> Form:
    """What is left if the library multiplies, and stores each product in its factors' type."""

    def stored_as(node: Expr) -> torch.dtype:
        factors = node.args[0].dtype
        return factors if factors.itemsize > 1 else torch.int32 if factors == torch.int8 else torch.bfloat16

    dense = form.held if lanes_along_held(form) else form.streamed
    dims = (*form.batch, form.held, form.streamed)
    products = {
        node: cast(Operand(node.detail.name, stored_as(node), dims, dense).value, node.dtype)
        for node in form.stages.early
    }
    return _rest(form, (), products)


def can_split_depth(form: Form) -> bool:
    """The merge takes a row at a time, so whatever it moves must be dense along that row."""
    depths = {node.detail.axis for node in form.stages.early}
    if len(depths) != 1 or form.stages.prologue or form.reduced != depths:
        return False
    if any(node.dtype == torch.int32 for node in form.stages.early):  # the merge would round
        return False
    along = (each.dense for each in loads(form.values) if form.streamed in each.dims)
    return {*along, *(each.dense for each in form.outputs)} == {form.streamed}


def split_depth(form: Form) -> tuple[Form, Merge]:
    dims = (*form.batch, PART, form.held, form.streamed)
    parts = [Output(f"partial_{node.detail.name}", node, dims, form.streamed) for node in form.stages.early]
    sums = {each.value: reduce("sum", _read(each), PART) for each in parts}
    partial = _in_parts(_part_of(form, "matmul_in_parts", parts), form.stages.early[0].detail.axis)
    return partial, _merge(form, _with(form.outputs, sums), form.streamed)


def can_split_stream(form: Form) -> bool:
    if form.streamed not in form.reduced or sums_on_cube(form) or form.stages.prologue:
        return False
    if find(form.values, "cumsum"):
        return False
    return not form.stages.late or len({output.dims for output in form.outputs}) == 1


def split_stream(form: Form, prefix: str = "") -> tuple[Form, Merge, Form | None]:
    """The first pass's reductions by parts, their merge, and whatever needs another look at the axis."""
    work = carried(form)
    first = [carry for carry in work.carries if carry.sweep == 0]
    wide = form.outputs[0].dense if form.stages.late else None
    # Beside a wide result, a row's statistics are stored as wide, since the merge's tiles run along it.
    dims = (*(axis for axis in form.batch if axis != PART), PART, form.held, wide)
    parts = {
        leaf: Output(f"{prefix}partial_{number}", leaf.detail, dims, wide or form.held)
        for number, leaf in enumerate(find((carry.merge for carry in first), "part"))
    }
    merges = rewrite(
        (each.merge for each in first), known={leaf: _read(each) for leaf, each in parts.items()}
    )
    merged = dict(zip((carry.reduction for carry in first), merges, strict=True))

    early: list[Output] = []  # along the axis, and stored with the parts
    final: list[Output] = []  # stored by the merge
    later: list[Output] = []
    for output, ready in zip(form.outputs, work.ready, strict=True):
        if form.streamed in output.dims:
            (later if ready else early).append(output)
        else:
            (later if ready > 1 else final).append(output)
    stored, known = _before_reductions(form, [*early, *later])
    per_row = (*(None if axis == PART else axis for axis in form.batch), form.held, None)
    needed = [
        node for node in postorder((each.value for each in later), merged.__contains__) if node in merged
    ]
    statistics = [Output(f"{prefix}merged_{n}", node, per_row, form.held) for n, node in enumerate(needed)]

    partial = dataclasses.replace(_part_of(form, form.name, [*stored, *parts.values()]), joined=False)
    merge = _merge(form, _with([*final, *statistics], merged), wide)
    rest = _rest(form, [*stored, *final], known | {each.value: _read(each) for each in statistics})
    return partial if form.joined else _in_parts(partial, form.streamed), merge, rest if later else None


def _read(output: Output) -> Expr:
    return (output.target or Operand(output.name, output.dtype, output.dims, output.dense)).value


def _with(outputs: Sequence[Output], known: Mapping[Expr, Expr]) -> list[Output]:
    values = rewrite((output.value for output in outputs), known=known)
    return [dataclasses.replace(each, value=value) for each, value in zip(outputs, values, strict=True)]


def _part_of(form: Form, name: str, outputs: Iterable[Output]) -> Form:
    """A form over the same axes, which takes just what `outputs` read."""
    outputs = tuple(outputs)
    values = opened(output.value for output in outputs)
    read, scalars = (tuple(node.detail for node in find(values, op)) for op in ("load", "scalar"))
    operands = with_tables((*read, *(output.target for output in outputs if output.target)))
    return dataclasses.replace(form, name=name, operands=operands, scalars=scalars, outputs=outputs)


def _before_reductions(form: Form, outputs: Sequence[Output]) -> tuple[list[Output], dict[Expr, Expr]]:
    """What to store so that no later kernel multiplies again, and how those read it.

    That is each output that no reduction leads to, and what the others need of the matmuls.
    """
    follows: set[Expr] = set()
    multiplied: set[Expr] = set()
    for node in postorder(output.value for output in outputs):
        if node.op in (*REDUCTIONS, "cumsum") or not follows.isdisjoint(node.args):
            follows.add(node)
        elif node.op == "contract" or not multiplied.isdisjoint(node.args):
            multiplied.add(node)
    stored = [each for each in outputs if each.value not in follows and form.streamed in each.dims]
    known = {each.value: _read(each) for each in stored if each.value in multiplied}

    def is_at_hand(node: Expr) -> bool:
        return node in known or (node.op == "cast" and is_at_hand(node.args[0]))

    def is_stop(node: Expr) -> bool:
        return node in multiplied and (node.dtype.is_floating_point or is_at_hand(node))

    needed = [node for node in postorder((each.value for each in outputs), is_stop) if is_stop(node)]
    dims: Dims = (*form.batch, form.held, form.streamed)
    for node in needed:
        # What can be made again from a stored value costs less than a second plane of memory.
        if find(rewrite([node], known=known), "contract"):
            stored.append(Output(f"between_{len(stored)}", node, dims, form.streamed))
            known[node] = _read(stored[-1])
    return stored, known


def _rest(form: Form, done: Sequence[Output], known: Mapping[Expr, Expr]) -> Form:
    outputs = _with([each for each in form.outputs if each not in done], known)
    rest = _part_of(form, f"finish_{form.name}", outputs)
    if form.joined and not rest.reduced:
        return dataclasses.replace(rest, joined=False)
    return rest


def _in_parts(form: Form, axis: Axis) -> Form:
    form = dataclasses.replace(form, batch=(*form.batch, PART))
    whole, parts, number = length(form, axis), length(form, PART), symbol(PART.name)
    grain = math.lcm(GRAIN, *(math.gcd(each.grain(axis), WOVEN_LANES) for each in form.operands))
    first, end = (FloorDiv(each * ceil_div(whole, grain), parts) * grain for each in (number, number + 1))
    return dataclasses.replace(form, span=Span(axis, first, Smaller(end, whole)))


def _merge(form: Form, outputs: Sequence[Output], wide: Axis | None) -> Merge:
    """It streams over the parts. Results that run along `wide` hold that, and go a row at a time."""
    axes = {form.held: _EACH_ROW, wide: ROW, PART: COLUMN} if wide else {PART: form.streamed}
    if wide != form.streamed:
        outputs = _with(outputs, {cast(form.streamed.size, torch.float32): WHOLE_LENGTH.value})
    merge = dataclasses.replace(
        _part_of(form, f"merge_{form.name}", outputs),
        batch=(*(axis for axis in form.batch if axis != PART), *([form.held] if wide else [])),
        held=wide or form.held,
        streamed=PART,
        joined=False,
        offsets=(),
    )
    return Merge(renamed(merge, axes), tuple((new, old) for old, new in axes.items()))
