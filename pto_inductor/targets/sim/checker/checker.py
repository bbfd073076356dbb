"""Applies every check to each instruction."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from pto_inductor.errors import PitchError
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.checker.history import BufferHistory, TensorHistory
from pto_inductor.targets.sim.checker.poison import Poison, Spread
from pto_inductor.targets.sim.checker.races import Access, Races, Unchanged, Warnings
from pto_inductor.targets.sim.memory import Buffer, Memory
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.regions import Footprint, Region, Shape


class SharedChecks:
    """What is checked across the blocks of a launch. Tensors that are only read need no history."""

    def __init__(self, granules: Mapping[Memory, int], shared_clock: bool) -> None:
        self.warnings = Warnings()
        self.races = Races(shared_clock, self.warnings)
        self.poison = Poison()
        self.histories = {
            memory: TensorHistory(memory, granule, self.races, shared_clock)
            for memory, granule in granules.items()
        }

    def finish(self) -> None:
        self.poison.finish()


class Checker:
    """The checks of one block."""

    def __init__(self, shared: SharedChecks) -> None:
        self.poison = shared.poison
        self.warn = shared.warnings.warn
        self._races = shared.races
        self._histories: dict[Memory, BufferHistory | TensorHistory] = dict(shared.histories)
        # For each buffer, by tile address: the latest write, which laid those bytes out.
        self._latest: dict[Memory, dict[int, tuple[Site, Region]]] = defaultdict(dict)
        # By buffer and tile: what the cube last handed over. The receiver's valid shape is its own affair.
        self._handed: dict[tuple[Memory, str], Region] = {}

    def instruction(
        self,
        lane: Lane,
        site: Site,
        out: Region,
        sources: Sequence[Region],
        values: Sequence[np.ndarray],
        result: np.ndarray,
        spread: Spread | None,
    ) -> None:
        on_chip = isinstance(out.memory, Buffer)
        found = []
        for source in sources:
            found.append(self.poison.of(source, site, source.valid and self._fresh_part(source)))
            if source is not out:
                self.access(lane, site, source.name, source.memory, source.footprint, False)
            if source.geometry.pitch:
                self._check_pitch(site, source)
        atomic = not on_chip and out in sources
        self.access(lane, site, out.name, out.memory, out.footprint, True, atomic, partial(out.holds, result))
        if on_chip:
            self._latest[out.memory][out.address] = (site, out)
            if lane.pipe is Pipe.FIX or not sources:
                self._note_handoff(site, out, fills=not sources)
        self.poison.flow(site, out, sources, found, values, spread)

    def access(
        self,
        lane: Lane,
        site: Site,
        name: str,
        memory: Memory,
        footprint: Footprint,
        writes: bool,
        atomic: bool = False,
        unchanged: Unchanged = None,
    ) -> None:
        history = self._histories.get(memory)
        if history is None:
            if not isinstance(memory, Buffer):
                return
            history = self._histories[memory] = BufferHistory(memory, self._races)
        history.record(Access(lane, lane.started, site, name, writes, atomic), footprint, unchanged)
        if writes and (latest := self._latest.get(memory)):
            start, stop = footprint.start, footprint.stop
            for address in [address for address in latest if start <= address < stop]:
                del latest[address]

    def _note_handoff(self, site: Site, out: Region, fills: bool) -> None:
        """A tail from the cube leaves the rest of an earlier, larger result behind in the tile."""
        if fills:
            self._handed.pop((out.memory, out.name), None)
        else:
            earlier, self._handed[out.memory, out.name] = self._handed.get((out.memory, out.name)), out
            if earlier and not _covers(out, earlier):
                self.poison.spoil(earlier, site, f"all of `{out.name}`, so a part of it is an older result")

    def _fresh_part(self, region: Region) -> Shape | None:
        """The part inside the tile's valid shape or its latest write, or None if that is all of `region`."""
        assert region.valid
        rows, columns = region.valid
        _, written = self._latest[region.memory].get(region.address, (None, None))
        if written is not None and written.name == region.name:
            rows = max(rows, written.extent[0] - region.extent[0] + region.shape[0])
            columns = max(columns, written.extent[1] - region.extent[1] + region.shape[1])
        return None if rows >= region.shape[0] and columns >= region.shape[1] else (rows, columns)

    def _check_pitch(self, site: Site, region: Region) -> None:
        writer, written = self._latest[region.memory].get(region.address, (site, region))
        ours, theirs = region.geometry, written.geometry
        if (
            theirs.pitch not in (0, ours.pitch)
            and _has_several_blocks(region)
            and _has_several_blocks(written)
        ):
            raise PitchError(
                f"{site.name} reads `{region.name}` with {ours.pitch // ours.line_stride} lines from one "
                f"fractal block to the next, but {writer.name} wrote it with "
                f"{theirs.pitch // theirs.line_stride}\n"
                f"    at {writer.span}: {writer.span.text}",
                site.span,
                "declare the Left, Right, Acc and NZ staging tiles of a tail with compact=1, "
                "and give each its valid shape before it is written",
            )


def _covers(larger: Region, smaller: Region) -> bool:
    return larger.extent[0] >= smaller.extent[0] and larger.extent[1] >= smaller.extent[1]


def _has_several_blocks(region: Region) -> bool:
    geometry = region.geometry
    return (
        geometry.start - region.address >= geometry.pitch
        or geometry.width * geometry.size > geometry.line_stride
    )
