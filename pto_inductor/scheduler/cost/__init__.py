"""Analytic estimates of a launch's time. They choose plans, splits and cuts, and take microseconds each."""

from __future__ import annotations

from collections.abc import Collection

from pto_inductor.scheduler.cost import in_turn, pipes
from pto_inductor.scheduler.cost.workload import workload
from pto_inductor.scheduler.plan import Plan


def estimate(plan: Plan, cached: Collection[str] = ()) -> float:
    """In cycles, with the launch. `cached` are operands that an earlier kernel has just had in the cache."""
    machine, work = plan.design.machine, workload(plan)
    busy = pipes.cycles(plan, work, cached) if machine.has_pipes else in_turn.cycles(plan, work)
    return machine.launch_cycles + busy
