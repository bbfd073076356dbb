"""What one call's accesses add up to: the bytes touched, a missing `mem_bar`, or a batch that was wrong."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pto_inductor.errors import RaceError
from pto_inductor.ir.ops.vf.enums import MemBarMode
from pto_inductor.targets.sim.vector.frame import Access, Unbatchable

STORE_TO_LOAD = (MemBarMode.VST_VLD, MemBarMode.VV_ALL)
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Footprint:
    """Sorted, disjoint `(start, stop)` ranges of UB."""

    reads: Ranges
    writes: Ranges
    race: tuple[str, Access] | None = None  # a load of bytes that this call stored, with no barrier between

    def raise_race(self) -> None:
        if self.race:
            message, load = self.race
            raise RaceError(
                message, load.op.span, "put vf.mem_bar(mode=pl.MemBarMode.VST_VLD) between the two"
            )


def signature(accesses: list[Access]) -> Hashable:
    """Equal for two calls that have the same footprint."""
    return tuple(
        (each.position, each.turns)
        if each.starts is None
        else (
            each.position,
            each.turns,
            each.starts.shape,
            each.starts.tobytes(),
            np.asarray(each.lengths).tobytes(),
        )
        for each in accesses
    )


def _table(accesses: list[Access]) -> tuple[np.ndarray, np.ndarray]:
    """One column for each piece, in the order of execution.

    The first table has its access, start and length. The second has its place in the program: the position
    and iteration of each loop around it, and then its own position.
    """
    depth = max(len(each.turns) for each in accesses)
    tables = []
    for number, each in enumerate(accesses):
        starts = np.zeros(1, np.int64) if each.starts is None else each.starts
        counts = [turn.together for turn in reversed(each.turns) if turn.together is not None]
        table = np.zeros((4 + 2 * depth, *counts, starts.shape[-1]), np.int64)
        table[0], table[1], table[2] = number, starts, each.lengths
        axes = 0
        for level, turn in enumerate(each.turns):
            table[3 + 2 * level], table[4 + 2 * level] = turn.position, turn.first
            if turn.together is not None:
                axes += 1
                table[4 + 2 * level] = np.arange(turn.together).reshape(-1, *[1] * axes)
        table[3 + 2 * len(each.turns)] = each.position
        tables.append(table.reshape(len(table), -1))
    whole = np.concatenate(tables, 1)
    return whole[:3], whole[3:]


def _merged(starts: np.ndarray, stops: np.ndarray) -> Ranges:
    if not len(starts):
        return ()
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    gaps = starts[1:] > reach[:-1]
    return tuple(
        zip(starts[np.append(True, gaps)].tolist(), reach[np.append(gaps, True)].tolist(), strict=True)
    )


def _last_writers(
    segments: np.ndarray, pieces: np.ndarray, writes: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """For each touch of a segment, the piece that last wrote it before, or -1."""
    order = np.lexsort((times[pieces], segments))
    latest = np.maximum.accumulate(np.where(writes[pieces[order]], np.arange(len(order)), -1))
    latest = np.append(-1, latest[:-1])
    found = (latest >= 0) & (segments[order[latest]] == segments[order])
    writers = np.empty_like(order)
    writers[order] = np.where(found, pieces[order[latest]], -1)
    return writers


def analyse(accesses: list[Access]) -> Footprint:
    """Raises `Unbatchable` if some access saw other bytes than it would have in program order."""
    if not accesses:
        return Footprint((), ())
    (owners, starts, lengths), places = _table(accesses)
    stops, writes = starts + lengths, np.array([each.writes for each in accesses])[owners]
    loaded, stored = (lengths > 0) & ~writes, (lengths > 0) & writes
    read_ranges, write_ranges = _merged(starts[loaded], stops[loaded]), _merged(starts[stored], stops[stored])
    if not write_ranges:
        return Footprint(read_ranges, write_ranges)
    executed, times = np.arange(len(owners)), np.empty(len(owners), np.int64)
    times[np.lexsort(places[::-1])] = executed

    # Cut UB at every end of a piece, so that two pieces share a whole segment or none of it.
    edges = np.unique(np.concatenate((starts, stops)))
    first, spans = edges.searchsorted(starts), edges.searchsorted(stops) - edges.searchsorted(starts)
    pieces = executed.repeat(spans)
    segments = np.arange(len(pieces)) + (first - (spans.cumsum() - spans)).repeat(spans)
    writers = _last_writers(segments, pieces, writes, times)
    if any(each.loops for each in accesses):
        seen = _last_writers(segments, pieces, writes, executed)
        for touch in np.flatnonzero(seen != writers):
            for piece in (pieces[touch], seen[touch], writers[touch]):
                if piece >= 0 and accesses[owners[piece]].loops:
                    raise Unbatchable(accesses[owners[piece]].loops[0])

    orders = np.array([each.starts is None and each.op.options["mode"] in STORE_TO_LOAD for each in accesses])
    epochs = np.sort(times[orders[owners]]).searchsorted(times)
    racing = np.flatnonzero(~writes[pieces] & (writers >= 0) & (epochs[pieces] == epochs[writers]))
    for touch in racing:
        load, store = accesses[owners[pieces[touch]]], accesses[owners[writers[touch]]]
        if load.op.record.form.startswith("vf.") and store.op.record.form.startswith("vf."):
            start, stop = edges[segments[touch] : segments[touch] + 2]
            message = (
                f"{load.op.record.name} may run before the store of UB bytes [{start:#x}, {stop:#x}) that "
                f"it reads, on pipe V at {store.op.span}: {store.op.span.text}"
            )
            return Footprint(read_ranges, write_ranges, (message, load))
    return Footprint(read_ranges, write_ranges)
