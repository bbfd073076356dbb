"""Global memory: which copies miss L2, over all of a launch's blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from pto_inductor import chip
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.cores import CUBE
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.timing.program import DatalessCore

Region = tuple[
    Hashable, int, int, int, int
]  # the tensor, its first byte, rows, bytes in a row, and their pitch
LINE = chip.GM_LINE_BYTES
CAPACITY = chip.L2_BYTES // LINE
FRESH = CAPACITY // 8  # a line touched this recently keeps its place in the order of eviction


def joined(region: Region) -> Region:
    """Rows with no gap between them are one row."""
    tensor, start, rows, run, pitch = region
    return (tensor, start, 1, rows * run, 0) if rows == 1 or run == pitch else region


def lines_in_row(start: int, run: int, pitch: int) -> int:
    return -(-(run + (LINE - 1 if pitch % LINE else start % LINE)) // LINE)


class Survey(DatalessCore):
    """What one core copies, and how many ops it runs."""

    def __init__(self, reads: list[Any]) -> None:
        super().__init__(reads)
        self.count = self.bytes = 0
        self.regions: list[Region] = []
        self.stored: set[Hashable] = set()
        self.loaded: set[Any] = set()
        self.stores: set[Any] = set()

    def copy(self, site: Site, mutexes: tuple[int, ...], region: Region) -> None:
        self.count += 1
        self.bytes += region[2] * region[3]
        self.regions.append(region)
        (self.loaded if site.pipe is Pipe.MTE2 else self.stores).add(region)
        if site.pipe is not Pipe.MTE2:
            self.stored.add(region[0])

    def compute(self, site: Site, mutexes: tuple[int, ...], cycles: float) -> None:
        self.count += 1


class _Cache:
    """L2, empty at the launch. A line is gone once a cache-full of other lines has been touched since."""

    def __init__(self) -> None:
        self.clock = CAPACITY  # lines touched, not counting fresh ones
        self.stamps: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(0, np.int64))
        self.regions: dict[Region, int] = {}

    def touch(self, region: Region, handed_over: bool) -> float:
        """The share of its lines that miss. What the other side produces in this launch starts out cached."""
        if self.clock - self.regions.get(region, 0) < FRESH:
            return 0
        tensor, start, rows, run, pitch = joined(region)
        width = lines_in_row(start, run, pitch)
        if rows <= 0 or width <= 0 or start < 0 or pitch < 0:
            return 0
        lines: Any = slice(start // LINE, start // LINE + width)
        if rows > 1:
            lines = (np.arange(rows) * pitch + start)[:, None] // LINE + np.arange(width)
        stamps, end = self.stamps[tensor], (start + (rows - 1) * pitch) // LINE + width
        if end > len(stamps):
            self.stamps[tensor] = np.zeros(2 * end, np.int64)
            self.stamps[tensor][: len(stamps)] = stamps
        before = self.stamps[tensor][lines]
        gone = before <= self.clock - CAPACITY
        missed = np.count_nonzero(gone & (before > 0) if handed_over else gone)
        self.clock += int(np.count_nonzero(before <= self.clock - FRESH))
        self.stamps[tensor][lines] = self.regions[region] = self.clock
        return int(missed) / (rows * width)


def miss_shares(waves: list[list[dict[int, Survey]]]) -> list[dict[int, list[float]]]:
    """For each wave of blocks that run together, and each core: the share of its n-th copy that misses L2.

    The blocks of a wave are taken to move in step. So when they all read one tile they share its miss.
    """
    cache, shares = _Cache(), []
    for wave in waves:
        columns = {core: [block[core].regions for block in wave] for core in wave[0]}
        stored = {core: set().union(*(block[core].stored for block in wave)) for core in columns}
        incoming = {
            core: set().union(*(stored[other] for other in columns if (other == CUBE) != (core == CUBE)))
            - stored[core]
            for core in columns
        }
        found = {core: [0.0] * max(map(len, column)) for core, column in columns.items()}
        steps = sorted(
            ((step + 0.5) / len(each), core, step)
            for core, each in found.items()
            for step in range(len(each))
        )
        for _, core, step in steps:
            regions = [column[step] for column in columns[core] if step < len(column)]
            found[core][step] = sum(
                cache.touch(region, region[0] in incoming[core]) for region in regions
            ) / len(regions)
        shares.append(found)
    return shares
