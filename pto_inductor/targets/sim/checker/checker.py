"""Applies every check to each instruction."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from pto_inductor.errors import PitchError
from pto_inductor.findings import Findings
from pto_inductor.ir.nodes import Slot
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.checker.history import BufferHistory, TensorHistory
from pto_inductor.targets.sim.checker.overlaps import Overlaps, Rivals
from pto_inductor.targets.sim.checker.poison import Poison, Spread
from pto_inductor.targets.sim.checker.races import Access, Races, Unchanged
from pto_inductor.targets.sim.checker.reporter import Reporter
from pto_inductor.targets.sim.memory import Buffer, Memory
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.regions import Footprint, Region, Shape

_FIX = Pipe.FIX  # looking up a member of an enum is slow

_DECLARE_COMPACT = (
    "declare the Left, Right, Acc and NZ staging tiles of a tail with compact=1, "
    "and give each its valid shape before it is written"
)
_KEEP_VALID_SHAPE = (
    "a compact tile's pitch follows its valid shape, so keep that from the write to the read; "
    "or declare the tile with compact=0, which was the default in the August snapshot"
)


class SharedChecks:
    """What is checked across the blocks of a launch. Tensors that are only read need no history."""

    def __init__(
        self, granules: Mapping[Memory, int], shared_clock: bool, rivals: Rivals, findings: Findings
    ) -> None:
        self.checks_block = findings.checks_block
        self.rivals = rivals
        self.reporter = Reporter(findings)
        self.races = Races(shared_clock, self.reporter)
        self.poison = Poison(self.reporter)
        self.histories = {
            memory: TensorHistory(memory, granule, self.races, shared_clock)
            for memory, granule in granules.items()
        }

    def finish(self) -> None:
        self.poison.finish()


class _Watched:
    """What is known of one buffer."""

    def __init__(self, memory: Memory, races: Races) -> None:
        self.history = BufferHistory(memory, races)
        # By tile address: the latest write, which laid those bytes out.
        self.latest: dict[int, tuple[Site, Region]] = {}
        self.addresses: list[int] = []  # the keys of `latest`, sorted
        # By tile: what the cube last handed over. The receiver's valid shape is its own affair.
        self.handed: dict[Slot | None, Region] = {}


class Checker:
    """The checks of one block."""

    def __init__(self, shared: SharedChecks) -> None:
        self.poison = shared.poison
        self.fault, self.warn = shared.reporter.fault, shared.reporter.warn
        self._races = shared.races
        self._tensors = shared.histories
        self._buffers: dict[Memory, _Watched] = {}
        self._overlaps = Overlaps(shared.rivals, shared.reporter) if shared.rivals else None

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
        poisoned = False
        found = []
        for source in sources:
            if source is not out:
                self.access(
                    lane, site, source.name, source.memory, source.footprint, False, False, source.slot
                )
            elif self._overlaps and source.slot:
                self._overlaps.note(site, source.memory, source.slot, source.footprint, False)
            if source.geometry.pitch and source.slot:
                self._check_pitch(site, source)
            codes = None
            if source.valid or source.geometry not in source.memory.clean:
                codes = self.poison.of(source, site, source.valid and self._fresh_part(source))
                poisoned = poisoned or codes is not None
            if source.slot is None:
                self.poison.note_read(source.memory)
            found.append(codes)
        atomic = out.slot is None and out in sources
        self.access(
            lane,
            site,
            out.name,
            out.memory,
            out.footprint,
            True,
            atomic,
            out.slot,
            partial(out.holds, result),
        )
        if out.slot:
            buffer = self._buffers[out.memory]
            if out.address not in buffer.latest:
                insort(buffer.addresses, out.address)
            buffer.latest[out.address] = (site, out)
            if not sources:
                buffer.handed.pop(out.slot, None)
            elif lane.pipe is _FIX:
                self._note_handoff(site, buffer, out)
        if poisoned:
            self.poison.flow(site, out, sources, found, values, spread)
        else:
            out.set_poison(None)

    def access(
        self,
        lane: Lane,
        site: Site,
        name: str,
        memory: Memory,
        footprint: Footprint,
        writes: bool,
        atomic: bool = False,
        slot: Slot | None = None,
        unchanged: Unchanged = None,
    ) -> None:
        """`slot` is the tile that the bytes are reached through, if they are."""
        buffer = self._buffers.get(memory)
        if buffer is None:
            if not isinstance(memory, Buffer):
                if history := self._tensors.get(memory):
                    history.record(
                        Access(lane, lane.started, site, name, writes, atomic), footprint, unchanged
                    )
                return
            buffer = self._buffers[memory] = _Watched(memory, self._races)
        buffer.history.record(lane, site, name, footprint, writes, unchanged)
        if writes and (addresses := buffer.addresses):
            first, last = bisect_left(addresses, footprint.start), bisect_left(addresses, footprint.stop)
            for address in addresses[first:last]:
                del buffer.latest[address]
            del addresses[first:last]
        if self._overlaps and slot:
            self._overlaps.note(site, memory, slot, footprint, writes)

    def _note_handoff(self, site: Site, buffer: _Watched, out: Region) -> None:
        """A tail from the cube leaves the rest of an earlier, larger result behind in the tile."""
        earlier, buffer.handed[out.slot] = buffer.handed.get(out.slot), out
        if earlier and not _covers(out, earlier):
            self.poison.spoil(earlier, site, f"all of `{out.name}`, so a part of it is an older result")

    def _fresh_part(self, region: Region) -> Shape | None:
        """The part inside the tile's valid shape or its latest write, or None if that is all of `region`."""
        assert region.valid
        rows, columns = region.valid
        buffer = self._buffers.get(region.memory)
        _, written = buffer.latest.get(region.address, (None, None)) if buffer else (None, None)
        if written is not None and written.slot is region.slot:
            rows = max(rows, written.extent[0] - region.extent[0] + region.shape[0])
            columns = max(columns, written.extent[1] - region.extent[1] + region.shape[1])
        return None if rows >= region.shape[0] and columns >= region.shape[1] else (rows, columns)

    def _check_pitch(self, site: Site, region: Region) -> None:
        buffer = self._buffers.get(region.memory)
        latest = buffer and buffer.latest.get(region.address)
        if not latest or latest[1].geometry.pitch in (0, region.geometry.pitch):
            return
        writer, written = latest
        ours, theirs = region.geometry, written.geometry
        if _has_several_blocks(region) and _has_several_blocks(written):
            error = PitchError(
                f"{site.name} reads `{region.name}` with {ours.pitch // ours.line_stride} lines from one "
                f"fractal block to the next, but {writer.name} wrote it with "
                f"{theirs.pitch // theirs.line_stride}\n"
                f"    at {writer.span}: {writer.span.text}",
                site.span,
                _KEEP_VALID_SHAPE if region.slot and region.slot.type.compact else _DECLARE_COMPACT,
            )
            self.fault(error, writer.span)


def _covers(larger: Region, smaller: Region) -> bool:
    return larger.extent[0] >= smaller.extent[0] and larger.extent[1] >= smaller.extent[1]


def _has_several_blocks(region: Region) -> bool:
    geometry = region.geometry
    return (
        geometry.start - region.address >= geometry.pitch
        or geometry.width * geometry.size > geometry.line_stride
    )
