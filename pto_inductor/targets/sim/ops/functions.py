"""A vector function as one instruction of pipe V."""

from __future__ import annotations

from typing import Any

from pto_inductor.ir.nodes import Op, VectorFunction
from pto_inductor.ir.types import Space
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.memory import NEVER_WRITTEN, Memory
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.vector import CoreState, Usage, compile_function


def vector_function(node: VectorFunction) -> tuple[Run, tuple[Any, ...]]:
    """Returns `run(core, values)`, and the scalars whose values it takes."""
    function = compile_function(node)

    def run(core: Core, values: tuple[Any, ...]) -> None:
        ub = core.block.hardware.buffer(Space.Vec, core.number)

        def action(lane: Lane, site: Site) -> None:
            usage = function.run(ub, core.state_of(CoreState), *values)
            if core.checker:
                for fault in usage.faults:
                    core.checker.fault(fault)
                for slot, footprint, writes, _ in usage.touches:
                    core.checker.access(lane, site, slot.label, ub, footprint, writes, False, slot)
                if not ub.is_clean(usage.stored):
                    core.checker.poison.blame(ub, usage.stored, lambda: _origin(site, ub, usage))

        core.issue(action)

    return run, function.inputs


def _origin(call: Site, ub: Memory, usage: Usage) -> tuple[Site, str]:
    """Where a function met data that nothing had written."""
    assert ub.poison is not None
    loads = [touch for touch in usage.touches if not touch.writes]
    for slot, footprint, _, op in loads:
        if footprint.of(ub.poison).max() == NEVER_WRITTEN:
            site = Site(op.record.name, op.span, call.pipe)
            return site, f"reads a part of `{slot.label}` that nothing had written"
    return call, "uses a register that nothing wrote, or lanes from beyond the end of a tile"


def set_vec_mask(op: Op) -> Run:
    def run(core: Core, mask_high: int, mask_low: int) -> None:
        core.state_of(CoreState).vec_mask = (mask_high, mask_low)

    return run
