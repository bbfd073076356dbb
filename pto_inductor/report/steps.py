"""The launches, ATen ops and copies of a report in their order, and the modelled time of each."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from pto_inductor.chip import Chip
from pto_inductor.report import residue
from pto_inductor.report.extents import Extent, merged
from pto_inductor.report.roofline import Work, floor_of_all


@dataclass(eq=False)
class Group:
    """One call of a fused group, whose kernels share its work."""

    origin: str | None
    work: Work = field(default_factory=Work)


@dataclass(frozen=True)
class Step:
    row: Hashable  # the key of a kernel, or a fallback
    work: Work | None = None  # of an op or a copy
    timing: Any = None  # of a launch on `sim`
    group: Group | None = None


@dataclass(frozen=True)
class Cost:
    us: float
    floor_us: float
    shapes: tuple[tuple[int, ...], ...]
    timing: Any = None
    origin: str | None = None  # of a fused group. One kernel may serve several lines of a model


class Steps:
    """Nothing is modelled until somebody asks."""

    def __init__(self) -> None:
        self.chip: Chip | None = None  # known once something has run that is meant for one
        self.all: list[Step] = []
        self._costs: dict[Hashable, list[Cost]] = {}
        self._works: list[Work] = []
        self._costed = 0
        self._timings: list[Any] = []
        self._in_l2: tuple[residue.Resident, ...] = ()
        self._shared: dict[Hashable, Any] = {}

    def timings(self) -> list[Any]:
        """One for each step, or None. Each launch finds L2 as the steps before it left it."""
        for step in self.all[len(self._timings) :]:
            timing = step.timing and step.timing.after(self._in_l2, self._shared)
            moved: Any = timing or step.work
            self._in_l2 = residue.after(self._in_l2, (*moved.reads, *moved.writes))
            self._timings.append(timing)
        return self._timings

    def estimates(self) -> dict[Hashable, float]:
        """For each row of ops or copies. They need no kernel to be modelled."""
        found: dict[Hashable, float] = defaultdict(float)
        for step in self.all:
            if step.work and self.chip:
                found[step.row] += step.work.floor_us(self.chip)
        return found

    def costs(self) -> dict[Hashable, list[Cost]]:
        """By row."""
        self._update()
        return self._costs

    def floor_us(self) -> float:
        assert self.chip
        self._update()
        return floor_of_all(self._works, self.chip)

    def _update(self) -> None:
        timings = self.timings()
        if self._costed == len(timings):
            return
        assert self.chip
        # The launches of a fused group go together. Any other step stands alone.
        units: dict[Hashable, list[tuple[Step, Any]]] = defaultdict(list)
        for number, (step, timing) in enumerate(zip(self.all, timings, strict=False)):
            units[step.group if timing and step.group else number].append((step, timing))
        costs, works = defaultdict(list), []
        for unit in units.values():
            work = _work_of(unit)
            times = [timing.total_us if timing else work.floor_us(self.chip) for _, timing in unit]
            if work.cube_cycles and work.floor_us(self.chip) > sum(times):
                # Lengths or documents in a tensor have spared it some of the matmuls.
                ran = sum(timing.work.cube_cycles for _, timing in unit)
                work = dataclasses.replace(work, cube_cycles=min(ran, work.cube_cycles))
            works.append(work)
            floor = work.floor_us(self.chip)
            for (step, timing), us in zip(unit, times, strict=True):
                origin = step.group.origin if step.group else None
                costs[step.row].append(Cost(us, floor * us / sum(times), work.shapes, timing, origin))
        self._costs, self._works, self._costed = dict(costs), works, len(timings)


def _work_of(unit: list[tuple[Step, Any]]) -> Work:
    step, timing = unit[0]
    if step.group is None or timing is None:
        return step.work or timing.work
    # Of a table or a cache, only the part that the kernels touch has to move.
    work = step.group.work
    loaded = merged(extent for _, each in unit for extent in each.reads)
    stored = merged(extent for _, each in unit for extent in each.writes)
    reads, writes = _touched(work.reads, loaded), _touched(work.writes, stored)
    return Work(reads, writes, work.flops, work.cube_cycles, work.shapes)


def _touched(extents: tuple[Extent, ...], touched: dict[int, Extent]) -> tuple[Extent, ...]:
    whole = merged(extents)
    return tuple(whole[storage].limited(touched[storage].size) for storage in whole if storage in touched)
