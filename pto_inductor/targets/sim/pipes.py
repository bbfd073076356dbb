"""A pipe of one core: its queue of steps, and what it knows to have finished elsewhere."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pto_inductor.errors import Span
from pto_inductor.ir.types import Pipe

PIPES: tuple[Pipe, ...] = tuple(pipe for pipe in Pipe if pipe is not Pipe.ALL)
CORE_NAMES = ("the cube core", "vector core 0", "vector core 1")
LANES_PER_BLOCK = len(CORE_NAMES) * len(PIPES)

# For each lane, how many of its instructions have finished. None while nothing is checked.
Clock = np.ndarray | None


@dataclass(frozen=True, eq=False)
class Site:
    """One instruction of the kernel's text."""

    name: str
    span: Span
    pipe: Pipe | None


class Lane:
    """One pipe of one core of one block, and one component of a vector clock.

    Instructions start in order. Only V and S also finish in order: elsewhere, `known` holds a lane's own
    earlier instructions only once a barrier, or a round trip through another lane, has awaited them.
    """

    __slots__ = ("block", "core", "finished", "in_order", "index", "known", "pipe", "queue", "started")

    def __init__(self, block: int, core: int, pipe: Pipe, index: int, clock_width: int) -> None:
        self.block = block
        self.core = core
        self.pipe = pipe
        self.index = index
        self.in_order = pipe in (Pipe.V, Pipe.S)
        self.queue: deque[Step] = deque()
        self.started = 0
        self.known: Clock = np.zeros(clock_width, np.int64) if clock_width else None
        self.finished = memoryview(
            self.known.data if self.known is not None else b""
        )  # `known`, quick to index

    def signal(self) -> Clock:
        """What a wait learns from a signal that this lane sends now."""
        if self.known is None:
            return None
        clock = self.known.copy()
        clock[self.index] = self.started
        return clock

    def await_own(self, count: int) -> None:
        if self.known is not None:
            self.known[self.index] = count

    def learn(self, clock: Clock) -> None:
        if clock is not None and self.known is not None:
            np.maximum(self.known, clock, out=self.known)

    def __str__(self) -> str:
        return f"pipe {self.pipe.name} of {CORE_NAMES[self.core]} of block {self.block}"


class Step(NamedTuple):
    """An entry of a pipe's queue."""

    site: Site
    run: Callable[[], None]
    obstacle: Callable[[], str | None] | None = None  # what it still waits for
    is_copy: bool = False  # it may finish before the copy ahead of it


class Mutex:
    """Is granted in program order. Its last release implies all earlier ones."""

    __slots__ = ("clock", "holder", "number", "serving", "tickets")

    def __init__(self, number: int) -> None:
        self.number = number
        self.tickets = 0
        self.serving = 0
        self.holder: Lane | None = None
        self.clock: Clock = None

    def take_ticket(self) -> int:
        self.tickets += 1
        return self.tickets - 1

    def release(self, lane: Lane, clock: Clock) -> None:
        self.serving += 1
        self.holder = lane
        self.clock = clock
