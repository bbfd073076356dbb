"""When two accesses to the same bytes are a race, and what to tell the user."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pto_inductor.errors import RaceError
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.checker.reporter import Reporter
from pto_inductor.targets.sim.pipes import CORE_NAMES, Lane, Site

# That these pipes can finish their own instructions out of order is only inferred: for MTE1 and FIX from
# the other copy pipes, and for small matmuls from Ascend C's manual. The vendor's kernels do not wait.
_MAYBE_ORDERED = (Pipe.MTE1, Pipe.FIX, Pipe.M)


# Says whether the write being checked leaves its bytes as they were.
Unchanged = Callable[[], bool] | None


class Access(NamedTuple):
    lane: Lane
    number: int  # its place among the lane's instructions, from 1
    site: Site
    name: str  # of the tile or tensor
    writes: bool
    atomic: bool = False


class Races:
    def __init__(self, shared_clock: bool, reporter: Reporter) -> None:
        self._shared_clock = shared_clock
        self._reporter = reporter

    def precedes(self, earlier: Access, lane: Lane) -> bool:
        """Whether `earlier` has surely finished when the next instruction of `lane` starts."""
        first = earlier.lane
        if first.block != lane.block:
            return self._shared_clock and lane.finished[first.index] >= earlier.number
        if first.core == lane.core and first.pipe is Pipe.S and not earlier.writes:
            return True  # the scalar unit holds the value before it issues anything else
        return (first is lane and lane.in_order) or lane.finished[first.index] >= earlier.number

    def report(
        self, earlier: Access, later: Access, where: Callable[[], str], unchanged: Unchanged = None
    ) -> None:
        """It is only a warning where the chip's rule is not documented, or the order cannot matter."""
        doubt = ""
        if earlier.lane is later.lane and later.lane.pipe in _MAYBE_ORDERED:
            doubt = "possible "
        elif earlier.lane is not later.lane and earlier.site is later.site and unchanged and unchanged():
            doubt = "both cores write the same values, but there is a "

        def describe() -> RaceError:
            return RaceError(
                doubt + _describe(earlier, later, where()), later.site.span, _remedy(earlier, later)
            )

        self._reporter.report("race", (later.site.span, earlier.site.span), describe, bool(doubt))


def _describe(earlier: Access, later: Access, where: str) -> str:
    lines = [f"race on {where}: nothing orders these two accesses"]
    for access in (earlier, later):
        verb = "writes" if access.writes else "reads"
        lines.append(f"  {access.site.name} {verb} `{access.name}` on {access.lane}")
        lines.append(f"    at {access.site.span}: {access.site.span.text}")
    return "\n".join(lines)


def _remedy(earlier: Access, later: Access) -> str:
    first, second = earlier.lane, later.lane
    source, target = f"pl.PipeType.{first.pipe.name}", f"pl.PipeType.{second.pipe.name}"
    if first.block != second.block:
        return "give each block its own part of the tensor, or put pl.system.sync_all() between the two"
    if first is second:
        return f"put pl.system.bar_{first.pipe.name.lower()}() between them: a pipe's instructions overlap"
    if first.core == second.core:
        flag = f"set_pipe={source}, wait_pipe={target}, event_id=..."
        return (
            f"put pl.system.sync_src({flag}) after the first and the matching sync_dst before the second; "
            "or, for tiles, give both the same mutex id"
        )
    if first.core and second.core:
        return (
            "give each vector core its own part, by pl.get_subblock_idx(); or order them with "
            "set_cross_core and wait_cross_core in sync_mode INTER_SUBBLOCK"
        )
    ids = "fwd_ids" if earlier.writes and not later.writes else "bwd_ids"
    return (
        f"put pl.system.set_cross_core(pipe={source}, ...) after the first, on {CORE_NAMES[first.core]}, and "
        f"wait_cross_core(pipe={target}, ...) before the second; in an auto pipeline, give the group {ids}"
    )
