"""Too few pieces of work to fill the cores: reduce parts of the streamed axis apart, then merge the parts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from pto_inductor.lowering.expr import Expr, find, rewrite
from pto_inductor.scheduler.form import (
    COLUMN,
    ROW,
    Axis,
    Form,
    Operand,
    Output,
    Span,
    batch_axes,
    loads,
    renamed,
)
from pto_inductor.scheduler.form.carry import PART, carried, part
from pto_inductor.scheduler.host import CORES, Allocate, Copy, Let, Step
from pto_inductor.scheduler.host.launches import allocate, measured, with_results
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import FEW_ROWS, Sizes
from pto_inductor.scheduler.symbols import FloorDiv, Larger, Smaller, length, symbol
from pto_inductor.scheduler.traits import sums_on_cube

_SHORTEST_PART = 512  # with less, the second launch costs more than the idle cores did


def is_worth_splitting(form: Form, sizes: Sizes, cores: int) -> bool:
    if not form.stages.late or sums_on_cube(form) or sizes[form.held] > FEW_ROWS:
        return False
    is_mergeable = len({output.dims for output in form.outputs}) == 1
    return is_mergeable and min(cores // sizes.batch, sizes[form.streamed] // _SHORTEST_PART) > 1


def partial_form(form: Form) -> Form:
    """Each part is an entry of a new batch axis, and gives each reduction's result over its span."""
    outputs = []
    for number, carry in enumerate(carried(form).carries):
        dims = next(iter(carry.updates)).dims
        padded = (*form.batch, PART, *dims, *[None] * (2 - len(dims)))
        outputs.append(
            Output(f"part_{carry.reduction.op}_{number}", carry.reduction, padded, dims[-1] or form.held)
        )
    split = dataclasses.replace(form, batch=(*form.batch, PART), outputs=tuple(outputs))
    whole, parts, number = length(split, form.streamed), length(split, PART), symbol(PART.name)
    return dataclasses.replace(
        split, span=Span(FloorDiv(number * whole, parts), FloorDiv((number + 1) * whole, parts))
    )


def _merge_axes(form: Form) -> dict[Axis, Axis]:
    """The merge has one row for each element of a result, and one column for each part."""
    return {form.held: batch_axes(len(form.batch) + 1)[-1], form.outputs[0].dense: ROW, PART: COLUMN}


def merge_form(form: Form) -> Form:
    carries = carried(form).carries
    operands = {}
    for carry, output in zip(carries, partial_form(form).outputs, strict=True):
        is_copied = output.dense == form.held  # to run along the parts
        name, dense = (f"{output.name}_by_part", PART) if is_copied else (output.name, output.dense)
        operands[part(carry.reduction)] = Operand(name, torch.float32, output.dims, dense)
    merged = rewrite(
        (carry.merge for carry in carries), known={node: each.value for node, each in operands.items()}
    )
    known: dict[Expr, Expr] = dict(zip((carry.reduction for carry in carries), merged, strict=True))
    values = rewrite(form.values, known=known)
    merge = dataclasses.replace(
        form.with_values(values),
        name=f"merge_{form.name}",
        batch=(*form.batch, form.held),
        held=form.outputs[0].dense,
        streamed=PART,
        operands=tuple(loads(values)),
        scalars=tuple(node.detail for node in find(values, "scalar")),
    )
    return renamed(merge, _merge_axes(form))


def split_steps(form: Form, plans: Sequence[Plan]) -> list[Step]:
    steps, lengths = measured(form)
    batch = math.prod(lengths[axis] for axis in form.batch)
    most = Smaller(FloorDiv(CORES, batch), FloorDiv(lengths[form.streamed], _SHORTEST_PART))
    lengths[PART] = symbol("parts")
    steps += [Let("parts", Larger(most, 1)), *with_results(plans[0], lengths)]
    wanted = {operand.name for operand in plans[1].design.form.operands}
    for output in plans[0].design.form.outputs:
        if (name := f"{output.name}_by_part") in wanted:
            nesting = sorted(range(len(output.dims)), key=lambda dim: output.dims[dim] == PART)
            steps += [
                Allocate(name, output.dtype, allocate(output, lengths).shape, tuple(nesting)),
                Copy(name, output.name),
            ]
    axes = _merge_axes(form)
    by_merge = {axes.get(axis, axis): size for axis, size in lengths.items() if axis in (*axes, *form.batch)}
    return steps + with_results(plans[1], by_merge, "merge_")
