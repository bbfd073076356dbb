"""Finds races between the threads of a launch, and tells the core's checker what they touched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pto_inductor.chip import WARP_SIZE
from pto_inductor.errors import RaceError
from pto_inductor.targets.sim.checker import Checker
from pto_inductor.targets.sim.checker.history import zeros
from pto_inductor.targets.sim.memory import Memory
from pto_inductor.targets.sim.numerics import UNSIGNED
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.regions import Footprint, Region

READS, WRITES, UPDATES = "reads", "writes", "updates"


class Elements:
    """What one statement touches: thread `threads[i]` uses the element `places[i]` after `first`."""

    def __init__(self, site: Site, first: Region, threads: np.ndarray, places: np.ndarray) -> None:
        self.site, self.first, self.threads, self.places = site, first, threads, places
        self.size = first.dtype.bits // 8
        start = first.footprint.start
        self._bytes = slice(start, start + (int(places.max()) + 1) * self.size)
        self.span = first.memory.data[self._bytes].view(first.dtype.numpy)
        self.addresses = start + places * self.size

    def bits(self) -> np.ndarray:
        return self.span.view(UNSIGNED[8 * self.size])[self.places]

    def poison(self) -> np.ndarray | None:
        """The poison of `span`, with a row of codes for each element."""
        codes = self.first.memory.poison
        return None if codes is None else codes[self._bytes].reshape(-1, self.size)

    def region(self, user: int) -> Region:
        first = self.first
        geometry = first.geometry._replace(start=int(self.addresses[user]))
        return Region(first.name, first.memory, geometry, first.dtype, (1, 1))


class _Statement(NamedTuple):
    elements: Elements
    verb: str


class _Log:
    """For each element, who last wrote it and two threads that last read it, as `time * width + thread`."""

    def __init__(self, length: int) -> None:
        self.writer, self.reader, self.other_reader = (zeros(length, np.int64) for _ in range(3))


class Watch:
    """Time counts the statements that touch memory.

    A barrier orders all that came before it. A fence orders what its thread has done before whatever another
    thread does after a later atomic, which is how the last thread to arrive may read the others' results.
    Within a warp, which runs in step, the fence is enough.
    """

    def __init__(self, checker: Checker, lane: Lane, width: int) -> None:
        self._checker, self._lane, self._width = checker, lane, width
        self._statements: list[_Statement] = []  # the one at time t has the index t - 1
        self._barrier = 0
        self._fenced, self._acquired = np.zeros((2, width), np.int64)  # each thread's latest, as a time
        self._published = 0  # the time of the latest fence for all cores
        self._logs: dict[tuple[Memory, int], _Log] = {}

    def barrier(self) -> None:
        self._barrier = len(self._statements)

    def fence(self, active: np.ndarray, for_all_cores: bool) -> None:
        self._fenced[active] = len(self._statements)
        if for_all_cores:
            self._published = len(self._statements)

    def read(self, elements: Elements) -> None:
        self._require_defined(elements)
        log, index, stamps = self._begin(elements, READS)
        self._compare(log.writer[index], True)
        before, log.reader[index] = log.reader[index], stamps
        for displaced in (before, stamps):
            differs = (displaced - log.reader[index]) % self._width != 0
            log.other_reader[index[differs]] = displaced[differs]

    def write(self, elements: Elements, changed: np.ndarray, lost: np.ndarray) -> None:
        """Writing the value that is there races with nothing. A `lost` value was overwritten at once."""
        log, index, stamps = self._begin(elements, WRITES)
        for earlier in (log.writer, log.reader, log.other_reader):
            self._compare(earlier[index], changed)
        log.writer[index] = stamps
        self._compare(log.writer[index], lost)

    def update(self, elements: Elements) -> None:
        """An earlier plain read is no race: it is how a compare-and-swap gets its first guess."""
        self._require_defined(elements)
        log, index, stamps = self._begin(elements, UPDATES)
        self._acquired[elements.threads] = len(self._statements)
        writers = log.writer[index]
        times = np.unique(writers // self._width).tolist()
        plain = [time for time in times if time and self._statements[time - 1].verb == WRITES]
        self._compare(writers, np.isin(writers // self._width, plain))
        log.writer[index] = stamps

    def finish(self) -> None:
        """To the other pipes and cores, the whole launch is one instruction."""
        updates = (time for time, each in enumerate(self._statements, 1) if each.verb == UPDATES)
        first_update = next(updates, len(self._statements))
        updated = {each.elements.first.memory for each in self._statements if each.verb == UPDATES}
        touched: dict[tuple[Any, ...], list[np.ndarray]] = defaultdict(list)
        for time, (elements, verb) in enumerate(self._statements, 1):
            # Other cores may use what is written before a fence, once they have used an atomic themselves.
            first = elements.first
            after_atomic = time > first_update or first.memory in updated
            atomic = {UPDATES: True, WRITES: time <= self._published, READS: after_atomic}[verb]
            key = elements.site, first.name, first.memory, first.slot, elements.size, verb != READS, atomic
            touched[key].append(elements.addresses)
        for (site, name, memory, slot, size, writes, atomic), addresses in touched.items():
            for footprint in _footprints(np.unique(np.concatenate(addresses)), size):
                self._checker.access(self._lane, site, name, memory, footprint, writes, atomic, slot)

    def _require_defined(self, elements: Elements) -> None:
        codes = elements.poison()
        if codes is not None and (spoiled := codes[elements.places].any(1)).any():
            self._checker.poison.require_defined(elements.region(int(spoiled.argmax())), elements.site)

    def _begin(self, elements: Elements, verb: str) -> tuple[_Log, np.ndarray, np.ndarray]:
        self._statements.append(_Statement(elements, verb))
        memory, size = elements.first.memory, elements.size
        if (memory, size) not in self._logs:
            self._logs[memory, size] = _Log(len(memory.data) // size)
        stamps = len(self._statements) * self._width + elements.threads
        return self._logs[memory, size], elements.addresses // size, stamps

    def _compare(self, stamps: np.ndarray, matters: np.ndarray | bool) -> None:
        """Checks the latest statement against one earlier access for each of its threads."""
        later = self._statements[-1]
        times, others = np.divmod(stamps, self._width)
        threads = later.elements.threads
        racing = (times > self._barrier) & (others != threads) & matters
        if not racing.any():
            return
        for user in np.flatnonzero(racing).tolist():
            time, other, thread = int(times[user]), int(others[user]), int(threads[user])
            earlier = self._statements[time - 1]
            released = earlier.verb == UPDATES or self._fenced[other] >= time
            in_step = other // WARP_SIZE == thread // WARP_SIZE and self._fenced[other] >= time
            if not in_step and not (released and self._acquired[thread] > time):
                error = _race(earlier, other, later, thread, int(later.elements.addresses[user]))
                self._checker.fault(error, earlier.elements.site.span)
                return


def _race(earlier: _Statement, first: int, later: _Statement, second: int, address: int) -> RaceError:
    lines = [
        f"race on byte {address} of {later.elements.first.memory.name}: nothing orders these two threads"
    ]
    for (elements, verb), thread in ((earlier, first), (later, second)):
        span = elements.site.span
        lines += [f"  thread {thread} {verb} `{elements.first.name}`", f"    at {span}: {span.text}"]
    hint = "put pl.simt.syncthreads() between the two, or let an atomic make the change"
    return RaceError("\n".join(lines), later.elements.site.span, hint)


def _footprints(addresses: np.ndarray, size: int) -> Iterator[Footprint]:
    """The sorted `addresses` as runs, or as one footprint if the runs are regular."""
    firsts = np.flatnonzero(np.diff(addresses, prepend=-2 * size) != size)
    starts, lengths = addresses[firsts], np.diff(firsts, append=len(addresses)) * size
    strides = np.diff(starts)
    if len(starts) > 1 and np.ptp(lengths) == 0 and np.ptp(strides) == 0:
        yield Footprint(int(starts[0]), int(lengths[0]), int(strides[0]), len(starts))
    else:
        yield from map(Footprint, starts.tolist(), lengths.tolist())
