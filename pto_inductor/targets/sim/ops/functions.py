"""A vector function as one instruction of pipe V."""

from __future__ import annotations

from typing import Any

from pto_inductor.ir.nodes import Op, VectorFunction
from pto_inductor.ir.types import Space
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.vector import CoreState, compile_function


def vector_function(node: VectorFunction) -> tuple[Run, tuple[Any, ...]]:
    """Returns `run(core, values)`, and the scalars whose values it takes."""
    function = compile_function(node)

    def run(core: Core, values: tuple[Any, ...]) -> None:
        ub = core.block.hardware.buffer(Space.Vec, core.number)

        def action(lane: Lane, site: Site) -> None:
            usage = function.run(ub, core.state_of(CoreState), *values)
            if core.checker:
                for fault in usage.faults:
                    raise fault
                for slot, footprint, writes in usage.touches:
                    core.checker.access(lane, site, slot.name, ub, footprint, writes)

        core.issue(action)

    return run, function.inputs


def set_vec_mask(op: Op) -> Run:
    def run(core: Core, mask_high: int, mask_low: int) -> None:
        core.state_of(CoreState).vec_mask = (mask_high, mask_low)

    return run
