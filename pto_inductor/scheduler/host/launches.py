"""The steps that every host program shares: lengths, results, and the launch of one kernel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import sympy
import torch

from pto_inductor.lowering.expr import uncast
from pto_inductor.scheduler.form import LONGEST_AXIS, Axis, Form, Output
from pto_inductor.scheduler.grid import ENTRIES, GROUPS, WORKERS, grid
from pto_inductor.scheduler.host import CORES, Allocate, Copy, Launch, Let, Measure, Require, Step, View, Zero
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import sources_of
from pto_inductor.scheduler.symbols import (
    FloorDiv,
    Larger,
    Size,
    Smaller,
    ceil_div,
    extent,
    length,
    own_sizes,
    symbol,
)
from pto_inductor.scheduler.traits import adds_in_memory, paged_factors

Lengths = Mapping[Axis, Size]
_mask_offset = sympy.Function("mask_offset")


def measured(form: Form) -> tuple[list[Step], dict[Axis, Size]]:
    """Steps that take each axis's length from the operands, and the names that they give those."""
    axes = (*form.batch, form.held, form.streamed, *form.inner)
    steps: list[Step] = []
    for axis in axes:
        dims = [(operand.name, dim) for operand, dim in sources_of(form, axis)]
        steps.append(Measure(extent(form, axis).length, tuple(dims if axis in form.batch else dims[:1])))
    steps += [
        Measure(name, ((each.name, dim),)) for each in form.operands for dim, name in own_sizes(each).items()
    ]
    if form.groups:
        steps.append(Measure(GROUPS.name, ((form.groups.ends.name, len(form.batch)),)))
    return steps, {axis: length(form, axis) for axis in axes}


def allocate(output: Output, lengths: Lengths, name: str = "", dtype: torch.dtype | None = None) -> Allocate:
    shape = tuple(lengths[axis] if axis else sympy.S.One for axis in output.dims)
    shape = (*shape[:-1], sympy.Integer(output.length)) if output.length else shape
    return Allocate(name or output.name, dtype or output.dtype, shape, output.nesting)


def with_results(
    plan: Plan, lengths: Lengths, prefix: str = "", scalars: Mapping[str, Size] = {}, like: str | None = None
) -> list[Step]:
    """Allocates a kernel's outputs under their names, and launches it."""
    form = plan.design.form
    before: list[Step] = []
    after: list[Step] = []
    tensors = {}
    on_cube = {product.output.name: product.output for product in plan.design.products if product.output}
    for output in form.outputs:
        name = output.name
        if output.target:
            before.append(View(name, output.target.name, ()))
            continue
        stored = on_cube.get(name, output)
        if stored.dtype != output.dtype:  # the cube adds up in fp32
            name = tensors[output.name] = f"{output.name}_sum"
            after += [allocate(output, lengths), Copy(output.name, name)]
        before.append(dataclasses.replace(allocate(output, lengths, name, stored.dtype), like=like))
        if output.name in on_cube and adds_in_memory(form, uncast(output.value)):
            before.append(Zero(name))
    return [*before, *launch(plan, lengths, prefix, tensors, scalars), *after]


def launch(
    plan: Plan,
    lengths: Lengths,
    prefix: str = "",
    tensors: Mapping[str, str] = {},
    scalars: Mapping[str, Size] = {},
) -> list[Step]:
    """The kernel's tensors and scalars go by their own names in the program, unless they are mapped."""
    design, form = plan.design, plan.design.form
    numbers = {
        extent(form, axis).length: lengths[axis]
        for axis in (*form.batch, form.held, form.streamed, *form.inner)
    }
    numbers |= {each.name: scalars.get(each.name, sympy.Symbol(each.name)) for each in form.scalars}
    numbers |= {name: symbol(name) for each in form.operands for name in own_sizes(each).values()}
    numbers |= {GROUPS.name: GROUPS} if form.groups else {}
    outside = {symbol(name): symbol(prefix.upper() + name) for name in plan.constants}
    outside |= {kind(name): value for name, value in numbers.items() for kind in (symbol, sympy.Symbol)}
    steps: list[Step] = []

    def let(name: str, value: Size) -> Size:
        steps.append(Let(prefix + name, sympy.sympify(value).xreplace(outside)))
        outside[symbol(name)] = numbers[name] = symbol(prefix + name)
        return symbol(name)

    for axis, limit in design.limits.items():
        steps.append(Require(lengths[axis], limit.xreplace(outside), f"the length of `{axis.name}`"))
    for each in form.operands:
        if not (each.paged and each.tables):
            continue
        slots = symbol(own_sizes(each)[each.dims.index(each.paged)])
        for pages in (name for table in each.tables for name in own_sizes(table).values()):
            steps.append(
                Require(lengths[each.paged], slots * symbol(pages), f"the length of `{each.paged.name}`")
            )
        if design.style.granule and each in paged_factors(form):
            rest = slots - FloorDiv(slots, design.style.granule) * design.style.granule
            steps.append(
                Require(
                    rest, sympy.S.Zero, f"what is left of a page after runs of {design.style.granule} slots"
                )
            )
    for each in (each for each in form.operands if each.dense):
        for axis, grain in each.grains:
            most = symbol(own_sizes(each)[each.dims.index(axis)]) * grain
            most *= 4 if each.in_words and axis == each.dense else 1
            steps.append(Require(lengths[axis], most, f"the length of `{axis.name}`"))
    for scalar in form.scalars if not design.large_scalars else ():
        if scalar.dtype == torch.int64 and scalar.name not in scalars:
            size = Larger(numbers[scalar.name], -numbers[scalar.name])
            steps.append(Require(size, sympy.Integer(LONGEST_AXIS), f"the size of `{scalar.name}`"))
    for name, offset in design.live.offsets.items():
        rounded = let(name, _mask_offset(offset))
        let(f"{name}_ahead", Larger(rounded, 0))
        let(f"{name}_behind", Larger(-rounded, 0))

    cores = CORES * (1 if design.products else design.machine.vector_cores // design.machine.blocks)
    entries = math.prod((lengths[axis] for axis in form.batch), start=sympy.S.One)
    outside |= {ENTRIES: entries, WORKERS: cores}
    if form.groups and form.groups.axis == form.held:  # the kernel counts its own work, so a guess will do
        used = Smaller(GROUPS, lengths[form.held])
        outside |= {ENTRIES: used, length(form, form.held): ceil_div(lengths[form.held], used)}
    *_, works = [let(name, value) for name, value in grid(form).items()]
    queues = design.machine.queues_blocks and design.on_chip  # a workspace has a region for each block
    blocks = let("blocks", works if queues else Smaller(works, cores)).xreplace(outside)
    named = {each.name: tensors.get(each.name, each.name) for each in form.tensors}
    for handoff in () if design.on_chip else design.handoffs.values():
        named[handoff.name] = f"{prefix}{handoff.name}_workspace"
        shape = tuple(each.xreplace(outside) for each in design.workspace_shape(handoff))
        steps.append(Allocate(named[handoff.name], getattr(torch, handoff.dtype.label), shape))
    return [*steps, Launch(plan, prefix, blocks, named, numbers)]
