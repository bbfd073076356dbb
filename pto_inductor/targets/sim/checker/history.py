"""Who last used which bytes.

A buffer sees the same few footprints again and again, so its history is kept by footprint. A tensor sees
each footprint about once, so its history is kept by element.
"""

from __future__ import annotations

import mmap
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from pto_inductor.targets.sim.checker.races import Access, Races, Unchanged
from pto_inductor.targets.sim.memory import Memory
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.regions import Footprint

_LAZY_BYTES = 1 << 28
_COARSEST = 4096
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def zeros(count: int, dtype: type) -> np.ndarray:
    """Only the pages that are used take memory, even of an array larger than the machine."""
    size = count * np.dtype(dtype).itemsize
    if size < _LAZY_BYTES:
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype)


@lru_cache(maxsize=4096)
def overlap(a: Footprint, b: Footprint) -> tuple[int, int] | None:
    """The first and the last byte, plus one, that both hold."""
    starts = a.start + a.stride * np.arange(a.runs)
    nearest = ((starts + a.length - 1 - b.start) // (b.stride or 1)).clip(0, b.runs - 1) * b.stride + b.start
    low, high = np.maximum(starts, nearest), np.minimum(starts + a.length, nearest + b.length)
    shared = low < high
    return (int(low[shared][0]), int(high[shared][-1])) if shared.any() else None


class _Log:
    """One lane's latest read, or its latest write, of each footprint, oldest first."""

    __slots__ = ("entries", "lane", "latest", "writes")

    def __init__(self, lane: Lane, writes: bool) -> None:
        self.lane = lane
        self.writes = writes
        self.latest = 0  # the number of the last entry
        self.entries: dict[Footprint, tuple[int, int, int, Site, str]] = {}  # number, start, stop, site, name


class BufferHistory:
    """A new access looks only at the tails that do not precede it, which synchronisation keeps short."""

    def __init__(self, memory: Memory, races: Races) -> None:
        self._memory = memory
        self._races = races
        # For a lane's reads and for its writes: their log, and the logs that they can race with.
        self._logs: tuple[dict[Lane, tuple[_Log, list[_Log]]], ...] = ({}, {})

    def record(
        self, lane: Lane, site: Site, name: str, footprint: Footprint, writes: bool, unchanged: Unchanged
    ) -> None:
        own, rivals = self._logs[writes].get(lane) or self._open(lane, writes)
        start, length, stride, runs = footprint
        stop, finished = start + (runs - 1) * stride + length, lane.finished
        for log in rivals:
            known = finished[log.lane.index]
            if log.latest > known:
                for theirs, (number, their_start, their_stop, by, label) in reversed(log.entries.items()):
                    if number <= known:
                        break
                    if their_start < stop and start < their_stop:
                        earlier = Access(log.lane, number, by, label, log.writes)
                        later = Access(lane, lane.started, site, name, writes)
                        self._compare(earlier, theirs, later, footprint, unchanged)
        own.latest = lane.started
        own.entries.pop(footprint, None)
        own.entries[footprint] = (lane.started, start, stop, site, name)

    def _open(self, lane: Lane, writes: bool) -> tuple[_Log, list[_Log]]:
        log, rivals = self._logs[writes][lane] = (_Log(lane, writes), [])
        for other, their_rivals in (*self._logs[True].values(), *self._logs[False].values()):
            if (writes or other.writes) and not (other.lane is lane and lane.in_order):
                rivals.append(other)
                if other is not log:
                    their_rivals.append(log)
        return log, rivals

    def _compare(
        self, earlier: Access, theirs: Footprint, later: Access, ours: Footprint, unchanged: Unchanged
    ) -> None:
        same_instruction = earlier.lane is later.lane and earlier.number == later.number
        if (
            not same_instruction
            and not self._races.precedes(earlier, later.lane)
            and (shared := overlap(theirs, ours))
        ):
            where = f"bytes {shared[0]:#x} to {shared[1]:#x} of {self._memory.name}"
            self._races.report(earlier, later, lambda: where, unchanged)


class _Users(NamedTuple):
    """The accesses of an element that a later one may race with."""

    writers: tuple[Access, ...] = ()  # several only if they are atomic
    readers: tuple[Access, ...] = ()


class TensorHistory:
    def __init__(self, memory: Memory, element_bytes: int, races: Races, shared_clock: bool) -> None:
        self._memory = memory
        self._element_bytes = element_bytes
        # As coarse as the accesses allow. Splitting later would touch every page of a huge tensor.
        self._granule = _COARSEST if len(memory.data) < _LAZY_BYTES else element_bytes
        self._races = races
        self._shared_clock = shared_clock
        self._users = [_Users()]
        self._indices = zeros(-(-len(memory.data) // self._granule), np.int32)  # into `_users`, by granule

    def record(self, access: Access, footprint: Footprint, unchanged: Unchanged) -> None:
        start, length, stride, runs = footprint
        if (offsets := start | length | stride) % self._granule and self._granule > self._element_bytes:
            self._split(max(offsets & -offsets, self._element_bytes))  # the largest power of 2 in all
        granule = self._granule
        indices: np.ndarray = np.ndarray(
            (runs, length // granule),
            np.int32,
            self._indices,
            start // granule * 4,
            (stride // granule * 4, 4),
        )
        raw = indices.tobytes()
        if raw.startswith(raw[4:]):  # all are equal
            indices.fill(self._follow(indices.item(0), access, footprint, indices, unchanged))
            return
        flat = np.frombuffer(raw, np.int32)
        distinct = sorted({flat.item(0), *flat[1:][flat[1:] != flat[:-1]].tolist()})
        followers = [self._follow(index, access, footprint, indices, unchanged) for index in distinct]
        indices[...] = np.array(followers, np.int32)[np.array(distinct, np.int32).searchsorted(indices)]

    def _split(self, granule: int) -> None:
        parts, self._granule = self._granule // granule, granule
        used = len(self._users) > 1
        self._indices = self._indices.repeat(parts) if used else zeros(len(self._indices) * parts, np.int32)

    def _follow(
        self, index: int, access: Access, footprint: Footprint, indices: np.ndarray, unchanged: Unchanged
    ) -> int:
        """Checks `access` against some earlier users, and returns the users after it."""
        writers, readers = self._users[index]
        for earlier in (*writers, *readers) if access.writes else writers:
            if not (earlier.atomic and access.atomic) and not self._races.precedes(earlier, access.lane):
                self._races.report(
                    earlier, access, partial(self._where, footprint, indices, index), unchanged
                )
        if not access.writes:
            users = _Users(writers, self._joined(readers, access) if readers else (access,))
        else:
            users = _Users(self._joined(writers, access) if access.atomic else (access,))
        if users != self._users[-1]:
            self._users.append(users)
        return len(self._users) - 1

    def _where(self, footprint: Footprint, indices: np.ndarray, index: int) -> str:
        runs, columns = np.nonzero(indices == index)
        shared = footprint.start + runs * footprint.stride + columns * self._granule
        return f"bytes {shared[0]} to {shared[-1] + self._granule} of {self._memory.name}"

    def _joined(self, accesses: tuple[Access, ...], access: Access) -> tuple[Access, ...]:
        lane = access.lane
        kept = [each for each in accesses if each.lane is not lane and not self._races.precedes(each, lane)]
        if not self._shared_clock:  # no block ever follows another, so one stranger is as good as all
            strangers = [each for each in kept if each.lane.block != lane.block]
            kept = [*strangers[:1], *(each for each in kept if each.lane.block == lane.block)]
        return (*kept, access)
