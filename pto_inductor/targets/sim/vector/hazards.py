"""What one call's accesses add up to: the bytes touched, a missing `mem_bar`, or a batch that was wrong."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pto_inductor.errors import KernelError, RaceError
from pto_inductor.ir.nodes import Op, Slot
from pto_inductor.ir.ops.vf.enums import MemBarMode
from pto_inductor.targets.sim.regions import Footprint
from pto_inductor.targets.sim.vector.frame import Access, Unbatchable

STORE_TO_LOAD = (MemBarMode.VST_VLD, MemBarMode.VV_ALL)


class Touch(NamedTuple):
    slot: Slot
    footprint: Footprint
    writes: bool
    op: Op  # the first that touches the tile in this way


@dataclass(frozen=True)
class Usage:
    """What one call does with UB."""

    touches: tuple[Touch, ...] = ()  # a tile's loads and its stores, in the order in which each began
    loaded: tuple[Footprint, ...] = ()  # all that reaches a register, from beyond a tile's end too
    stored: tuple[Footprint, ...] = ()
    faults: tuple[KernelError, ...] = ()  # for the checker to report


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


def _slots(access: Access) -> tuple[Slot, ...]:
    operands: Any = access.op.operands
    return (operands.get("tile") or operands["container"]).slots


def _table(accesses: list[Access], slots: dict[Slot, int]) -> tuple[np.ndarray, np.ndarray]:
    """One column for each piece, in the order of execution.

    The first table has its access, start, length and the number that it gives its slot in `slots`. The second
    has its place in the program: the position and iteration of each loop around it, then its own position.
    """
    depth = max(len(each.turns) for each in accesses)
    tables = []
    for number, each in enumerate(accesses):
        starts = np.zeros(1, np.int64) if each.starts is None else each.starts
        counts = [turn.together for turn in reversed(each.turns) if turn.together is not None]
        table = np.zeros((5 + 2 * depth, *counts, starts.shape[-1]), np.int64)
        table[0], table[1], table[2] = number, starts, each.lengths
        if each.starts is not None:
            table[3] = np.array([slots.setdefault(slot, len(slots)) for slot in _slots(each)])[each.slot]
        axes = 0
        for level, turn in enumerate(each.turns):
            table[4 + 2 * level], table[5 + 2 * level] = turn.position, turn.first
            if turn.together is not None:
                axes += 1
                table[5 + 2 * level] = np.arange(turn.together).reshape(-1, *[1] * axes)
        table[4 + 2 * len(each.turns)] = each.position
        tables.append(table.reshape(len(table), -1))
    whole = np.concatenate(tables, 1)
    return whole[:4], whole[4:]


def _merged(starts: np.ndarray, stops: np.ndarray) -> tuple[Footprint, ...]:
    """The bytes of all these ranges. Equal runs at equal distances make one footprint."""
    if not len(starts):
        return ()
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    gaps = starts[1:] > reach[:-1]
    merged: list[Footprint] = []
    for start, stop in zip(
        starts[np.append(True, gaps)].tolist(), reach[np.append(gaps, True)].tolist(), strict=True
    ):
        if merged and merged[-1].length == stop - start:
            first, length, stride, runs = merged[-1]
            if runs == 1 or start == first + runs * stride:
                merged[-1] = Footprint(first, length, (start - first) // runs, runs + 1)
                continue
        merged.append(Footprint(start, stop - start))
    return tuple(merged)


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


def analyse(accesses: list[Access], ub_bytes: int) -> Usage:
    """Raises `Unbatchable` if some access saw other bytes than it would have in program order."""
    if not accesses:
        return Usage()
    slots: dict[Slot, int] = {}
    (owners, starts, lengths, numbers), places = _table(accesses, slots)
    stops, writes = starts + lengths, np.array([each.writes for each in accesses])[owners]
    executed, times = np.arange(len(owners)), np.empty(len(owners), np.int64)
    times[np.lexsort(places[::-1])] = executed
    loaded, stored = (lengths > 0) & ~writes, (lengths > 0) & writes
    groups = [
        (slot, stores, chosen)
        for slot, number in slots.items()
        for stores, kind in ((False, loaded), (True, stored))
        if (chosen := kind & (numbers == number)).any()
    ]
    touches = tuple(
        Touch(slot, footprint, stores, accesses[owners[chosen][times[chosen].argmin()]].op)
        for slot, stores, chosen in sorted(groups, key=lambda group: times[group[2]].min())
        for footprint in _merged(starts[chosen], stops[chosen])
    )
    ends = np.minimum(starts + np.array([each.width for each in accesses])[owners], ub_bytes)
    usage = Usage(touches, _merged(starts[loaded], ends[loaded]), _merged(starts[stored], stops[stored]))
    if not usage.stored:
        return usage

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
    faults = []
    pairs = owners[pieces[racing]] * len(accesses) + owners[writers[racing]]
    lines = set()
    for touch in racing[np.sort(np.unique(pairs, return_index=True)[1])]:
        load, store = accesses[owners[pieces[touch]]].op, accesses[owners[writers[touch]]].op
        if load.record.form.startswith("vf.") and store.record.form.startswith("vf.") and load not in lines:
            lines.add(load)
            start, stop = edges[segments[touch] : segments[touch] + 2]
            message = (
                f"{load.record.name} may run before the store of UB bytes [{start:#x}, {stop:#x}) that "
                f"it reads, on pipe V at {store.span}: {store.span.text}"
            )
            faults.append(
                RaceError(message, load.span, "put vf.mem_bar(mode=pl.MemBarMode.VST_VLD) between the two")
            )
    return replace(usage, faults=tuple(faults))
