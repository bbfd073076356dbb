"""The state behind flags, cross-core events and the accumulator's unit flags."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from pto_inductor import chip
from pto_inductor.errors import RaceError
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.checker import Checker
from pto_inductor.targets.sim.pipes import Clock, Lane, Site
from pto_inductor.targets.sim.regions import Footprint


class Signal(NamedTuple):
    site: Site
    lane: Lane
    clock: Clock


class Counter:
    """A cross-core event at its receiver. It only counts, so it cannot tell one signal from another."""

    def __init__(self) -> None:
        self.signals: deque[Signal] = deque()
        self._last_set: Signal | None = None
        self._last_wait: Signal | None = None

    def add(self, signal: Signal, checker: Checker | None) -> None:
        _check_order(self._last_set, signal, "set", checker)
        self._last_set = signal
        self.signals.append(signal)

    def take(self, site: Site, lane: Lane, checker: Checker | None) -> Clock:
        lane.started += 1  # so that another pipe can know that this wait is over
        wait = Signal(site, lane, lane.signal())
        _check_order(self._last_wait, wait, "wait for", checker)
        self._last_wait = wait
        return self.signals.popleft().clock


def _check_order(earlier: Signal | None, later: Signal, verb: str, checker: Checker | None) -> None:
    """Two pipes may share an event only if the second comes after all that the first had done."""
    if earlier is None or earlier.lane is later.lane or earlier.clock is None or later.clock is None:
        return
    if checker and (later.clock < earlier.clock).any():
        lines = [f"two pipes {verb} one event in no fixed order, so a wait can take the wrong signal"]
        lines += [
            f"  {each.lane}\n    at {each.site.span}: {each.site.span.text}" for each in (earlier, later)
        ]
        hint = "use one pipe for both, or give each its own event_id"
        checker.fault(RaceError("\n".join(lines), later.site.span, hint), earlier.site.span)


Flag = tuple[Pipe, Pipe, int]


class Events:
    """The signals that have reached one core, and that it has not yet waited for."""

    def __init__(self) -> None:
        self.flags: dict[Flag, deque[Signal]] = defaultdict(deque)
        self.counters: dict[Hashable, Counter] = defaultdict(Counter)
        # In program order: a flag's sets less its waits, and where it was last set.
        self.balance: dict[Flag, int] = defaultdict(int)
        self.last_set: dict[Flag, Site] = {}


class Barrier:
    """Once every member has arrived, each of them receives one signal."""

    def __init__(self, members: Sequence[Events], counter: Hashable) -> None:
        self._arrivals: dict[Events, deque[Signal]] = {member: deque() for member in members}
        self._counter = counter

    def arrive(self, member: Events, signal: Signal) -> None:
        self._arrivals[member].append(signal)
        if all(self._arrivals.values()):
            clocks = [arrivals.popleft().clock for arrivals in self._arrivals.values()]
            known = [clock for clock in clocks if clock is not None]
            joined = signal._replace(clock=reduce(np.maximum, known) if known else None)
            for each in self._arrivals:
                each.counters[self._counter].signals.append(joined)


class UnitFlags:
    """One bit for each part of L0C. A matmul with a phase waits for 0, a read for 1, and `Final` flips it."""

    def __init__(self) -> None:
        self.full = np.zeros(chip.CAPACITY["Acc"] // chip.UNIT_FLAG_BYTES, bool)
        self.flipped_at = np.zeros(len(self.full), np.int64)
        self.clocks: list[Clock] = [None] * len(self.full)
        self.flips = 0


class UnitFlagGate:
    def __init__(self, flags: UnitFlags, footprint: Footprint, writes: bool, final: bool) -> None:
        self._flags = flags
        self._first = footprint.start // chip.UNIT_FLAG_BYTES
        # The chip walks whole fractals, which are two parts each.
        fractals = -(-(footprint.stop - footprint.start) // (2 * chip.UNIT_FLAG_BYTES))
        self._parts = slice(self._first, min(self._first + 2 * fractals, len(flags.full)))
        self._writes = writes
        self._final = final

    def obstacle(self) -> str | None:
        if self._writes and self._flags.full[self._parts].any():
            return "a store with phase=pl.STPhase.Final to clear the accumulator's unit flag"
        if not self._writes and not self._flags.full[self._first]:
            return "a matmul with phase=pl.AccPhase.Final to set the accumulator's unit flag"
        return None

    def enter(self, lane: Lane) -> None:
        flipped_at = self._flags.flipped_at[self._parts]
        if flipped_at.size:
            lane.learn(self._flags.clocks[self._first + int(flipped_at.argmax())])

    def leave(self, lane: Lane) -> None:
        if self._final:
            flags, parts = self._flags, self._parts
            flags.flips += 1
            flags.full[parts] = self._writes
            flags.flipped_at[parts] = flags.flips
            flags.clocks[parts] = [lane.signal()] * (parts.stop - parts.start)
