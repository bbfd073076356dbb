"""What all of a launch's cores copy to and from global memory, and how many ops they run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pto_inductor.ir.types import Pipe
from pto_inductor.report.extents import Extent, merged
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.timing.program import DatalessCore

Region = tuple[Extent, int, int, int, int]  # the tensor, its first byte, rows, bytes in a row, their pitch
Place = tuple[int, int]  # a block, and a core in it


class Channel(NamedTuple):
    """The copies in one direction for one tensor. A pipeline seldom changes their order."""

    tensor: Extent
    loads: bool


class Copies(NamedTuple):
    """Columns of a table, with an entry for each copy."""

    place: np.ndarray  # an index into the survey's places
    position: np.ndarray  # among that core's copies
    channel: np.ndarray
    start: np.ndarray  # in bytes, from the start of the tensor
    rows: np.ndarray
    run: np.ndarray
    pitch: np.ndarray

    def take(self, chosen: np.ndarray) -> Copies:
        return Copies(*(column[chosen] for column in self))


@dataclass(frozen=True)
class Survey:
    places: Sequence[Place]
    ops: np.ndarray  # for each place
    channels: Sequence[Channel]
    copies: Copies

    @cached_property
    def blocks(self) -> np.ndarray:
        """Of each place."""
        return np.array([block for block, _ in self.places])

    @cached_property
    def ops_by_block(self) -> list[float]:
        return np.bincount(self.blocks, self.ops).tolist()

    @cached_property
    def bytes_by_block(self) -> list[float]:
        sizes = self.copies.rows * self.copies.run
        return np.bincount(self.blocks[self.copies.place], sizes, self.blocks[-1] + 1).tolist()

    @cached_property
    def touched(self) -> dict[bool, tuple[Extent, ...]]:
        """What is loaded, under True, and what is stored."""
        found: dict[bool, list[Extent]] = {True: [], False: []}
        copies = self.copies
        for number, (tensor, loads) in enumerate(self.channels):
            chosen = (copies.channel == number) & (copies.rows > 0) & (copies.run > 0)
            start, rows, run, pitch = (column[chosen] for column in copies[3:])
            if len(start) and tensor:  # on `meta`, nothing stops a copy through a null pointer
                order = np.argsort(start)
                firsts = np.flatnonzero(np.diff(start[order], prepend=start.min() - 1))
                size = np.maximum.reduceat((rows * run)[order], firsts).sum()  # the largest at each start
                low, high = int(start.min()), int((start + (rows - 1) * pitch + run).max())
                found[loads].append(
                    Extent(tensor.storage, tensor.start + low, tensor.start + high, int(size))
                )
        return {loads: tuple(merged(extents).values()) for loads, extents in found.items()}


class Surveyor(DatalessCore):
    """Runs one core's `survey_program`."""

    def __init__(self, reads: list[Any]) -> None:
        super().__init__(reads)
        self.count = 0
        self.copies: list[tuple[bool, Region]] = []

    def copy(self, site: Site, mutexes: tuple[int, ...], region: Region) -> None:
        self.count += 1
        self.copies.append((site.pipe is Pipe.MTE2, region))

    def compute(self, site: Site, mutexes: tuple[int, ...], cycles: float) -> None:
        self.count += 1


def gathered(surveyors: Mapping[Place, Surveyor]) -> Survey:
    channels: dict[tuple[Extent, bool], int] = {}
    entries = [
        (place, position, channels.setdefault((region[0], loads), len(channels)), *region[1:])
        for place, surveyor in enumerate(surveyors.values())
        for position, (loads, region) in enumerate(surveyor.copies)
    ]
    try:
        table = np.array(entries, np.int64)
    except OverflowError:  # an offset that wrapped around, on tensors that nothing checks
        table = np.array(entries, object).clip(-(2**48), 2**48).astype(np.int64)
    return Survey(
        list(surveyors),
        np.array([surveyor.count for surveyor in surveyors.values()]),
        [Channel(*each) for each in channels],
        Copies(*table.reshape(-1, len(Copies._fields)).T),
    )
