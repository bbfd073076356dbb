"""The least time that the chip could take: matmuls at the cube's peak, or bytes at memory's bandwidth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pto_inductor.chip import CLOCK_MHZ, CUBE_MACS_PER_CYCLE, Chip
from pto_inductor.report.extents import Extent, bytes_in


@dataclass(frozen=True)
class Work:
    """What an op or a fused group has to do, however it is done."""

    reads: tuple[Extent, ...] = ()
    writes: tuple[Extent, ...] = ()
    flops: int = 0  # of its matmuls as they are written
    cube_cycles: float = 0  # that one cube core needs for those of them that no mask throws away
    shapes: tuple[tuple[int, ...], ...] = ()  # of its inputs

    def floor_us(self, chip: Chip) -> float:
        return _floor_us(self.cube_cycles, bytes_in(self.reads) + bytes_in(self.writes), chip)


def cube_cycles(flops: float, bits: int) -> float:
    """`bits` is the width of the factors. The cube has none wider than 32."""
    return flops / 2 / CUBE_MACS_PER_CYCLE[min(bits, 32)]


def _floor_us(cycles: float, size: float, chip: Chip) -> float:
    return max(cycles / chip.blocks / CLOCK_MHZ, size / chip.streamed_bytes_per_us) + chip.launch_us


def floor_of_all(works: Iterable[Work], chip: Chip) -> float:
    """As if they were one perfect kernel: what one writes and another reads need not move at all."""
    read: dict[int, set[Extent]] = defaultdict(set)
    written: dict[int, set[Extent]] = defaultdict(set)
    unread: dict[int, set[Extent]] = defaultdict(set)  # the results, in the end
    inputs: dict[int, float] = defaultdict(float)
    cycles = 0.0
    for work in works:
        cycles += work.cube_cycles
        for extent in work.reads:
            storage = extent.storage
            read[storage].add(extent)
            inputs[storage] = max(inputs[storage], bytes_in(read[storage]) - bytes_in(written[storage]))
            unread.pop(storage, None)
        for extent in work.writes:
            written[extent.storage].add(extent)
            unread[extent.storage].add(extent)
    return _floor_us(cycles, sum(inputs.values()) + sum(map(bytes_in, unread.values())), chip)
