"""Checks a plan before it is printed, so that a fault is blamed on the scheduler and not on a template."""

from __future__ import annotations

import itertools

from pto_inductor import chip
from pto_inductor.lowering.verify import require
from pto_inductor.scheduler.buffers import CubeStage, VectorStage
from pto_inductor.scheduler.placement import slot_bytes
from pto_inductor.scheduler.plan import Plan


def verify_plan(plan: Plan) -> None:
    _verify_memory(plan)
    _verify_dataflow(plan)
    design = plan.design
    kinds = [type(stage) for stage in design.stages]
    require(all(a is not b for a, b in itertools.pairwise(kinds)), "stages change sides", design.form.name)
    stored = [each.tensor.name for transfers in design.outputs.values() for each in transfers]
    stored += [product.output.name for product in design.products if product.output]
    require(
        sorted(stored) == sorted(each.name for each in design.form.outputs),
        "each output is stored once",
        stored,
    )


def _verify_memory(plan: Plan) -> None:
    design = plan.design
    extents = sorted(
        (design.buffers[name].space.name, address, address + size, name)
        for name, size in slot_bytes(design, plan.constants).items()
        for address in plan.places[name].addresses
    )
    for space, start, end, name in extents:
        fits = start % chip.ALIGNMENT[space] == 0 and end <= chip.CAPACITY[space]
        require(fits, "a buffer is aligned and inside its memory", name)
    for first, second in itertools.pairwise(extents):
        require(first[0] != second[0] or first[2] <= second[1], "buffers do not overlap", second[3])


def _verify_dataflow(plan: Plan) -> None:
    """Goes through the stages in order, and follows which buffers have been filled."""
    design = plan.design
    filled = {each.computed.name for each in design.inputs.values()}
    if design.prologue:
        filled.add(design.prologue.landing)
    for number, stage in enumerate(design.stages):
        if isinstance(stage, CubeStage):
            for factor in (factor for product in stage.products for factor in (product.left, product.right)):
                require(
                    factor.operand or factor.buffer in filled,
                    "a factor is loaded or handed over",
                    factor.buffer,
                )
        for call in stage.calls if isinstance(stage, VectorStage) else ():
            for routine in filter(None, (call.routine, call.unmasked)):
                unfilled = {tile.name for tile in design.reads(routine)} - filled
                require(not unfilled, "a routine reads only what has been written", unfilled)
            filled.update(tile.name for tile in design.routines[call.routine].stores)
        filled.update(
            name for each in design.handoffs.values() if each.producer == number for name in each.landings
        )
