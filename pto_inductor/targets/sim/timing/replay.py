"""The discrete-event replay of the recorded queues."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pto_inductor import chip
from pto_inductor.errors import DeadlockError
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.cores import CUBE
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.timing.recorder import Instruction, Recorder, Traffic


def label(core: int, pipe: Pipe) -> str:
    return f"{'cube' if core == CUBE else 'vector'} {pipe.name}"


class Slice(NamedTuple):
    """A time for which an instruction held its pipe, in cycles from the start of its block."""

    start: float
    stop: float
    site: Site


class Wait(NamedTuple):
    """A time for which a pipe was free, and its next instruction could not start."""

    place: tuple[int, Pipe]
    site: Site
    cycles: float
    cause: str


@dataclass
class Link:
    """One block's share of a bandwidth. It serves copies in the order in which they start.

    Blocks drift apart, so after a pause a block may use the share of others that are pausing now.
    """

    bytes_per_cycle: float
    burst_cycles: float
    free: float = 0
    busy: float = 0

    def serve(self, start: float, size: float) -> float:
        self.free = max(self.free, start - self.burst_cycles) + size / self.bytes_per_cycle
        self.busy += size / self.bytes_per_cycle
        return self.free


@dataclass
class BlockRun:
    l2_reads: Link
    l2_writes: Link
    memory: Link
    write_back_cycles: float  # how far stores may run ahead of memory before L2 is full
    slices: dict[tuple[int, Pipe], list[Slice]] = field(default_factory=dict)
    cycles: float = 0
    waits: list[Wait] = field(default_factory=list)  # only for a profile

    def transfer(self, traffic: Traffic, start: float, fitted: chip.Fitted) -> tuple[float, float]:
        """When the links are done with a copy, and how much later its data arrives."""
        stop = (self.l2_reads if traffic.loads else self.l2_writes).serve(start, traffic.l2_bytes)
        if not traffic.memory_bytes:
            return stop, fitted.l2_latency_cycles
        served = self.memory.serve(start, traffic.memory_bytes)
        if traffic.loads:
            return max(stop, served), fitted.memory_latency_cycles
        return max(stop, served - self.write_back_cycles), fitted.l2_latency_cycles


@dataclass(slots=True, eq=False)
class Queue:
    instructions: list[Instruction]
    block: BlockRun
    place: tuple[int, Pipe]  # its core in the block, and its pipe
    slices: list[Slice]
    next: int = 0
    free: float = 0  # when it can start another instruction
    drained: float = 0  # when all that it has started is complete


class Replay:
    """Each pipe runs until it has to wait. Only copies compete, so only they need a global order."""

    def __init__(
        self, recorders: Sequence[Recorder], blocks: dict[int, BlockRun], fitted: chip.Fitted
    ) -> None:
        self._fitted = fitted
        self._queues = []
        for recorder in recorders:
            block, core = blocks[recorder.place[0]], recorder.place[1]
            for pipe, instructions in recorder.queues.items():
                slices = block.slices.setdefault((core, pipe), [])
                self._queues.append(Queue(instructions, block, (core, pipe), slices))
        self._signalled: dict[Hashable, float] = {}
        self._started: dict[Instruction, float] = {}
        self._waiting: dict[Hashable, list[Queue]] = defaultdict(list)
        self._runnable = list(self._queues)
        self._copies: list[tuple[float, int, Queue]] = []
        self._arrivals = 0

    def run(self) -> None:
        while self._runnable or self._copies:
            if self._runnable:
                self._advance(self._runnable.pop())
            else:
                start, _, queue = heapq.heappop(self._copies)
                self._execute(queue, start)
                self._runnable.append(queue)
        for queue in self._queues:
            if queue.next < len(queue.instructions):
                raise self._deadlock()
            queue.block.cycles = max(queue.block.cycles, queue.drained)

    def _advance(self, queue: Queue) -> None:
        signalled, signal = self._signalled, self._fitted.pipe_signal_cycles
        instructions = queue.instructions
        while queue.next < len(instructions):
            instruction = instructions[queue.next]
            try:
                start = instruction.issued + (signalled[instruction.stall] if instruction.stall else 0)
                if start < queue.free:
                    start = queue.free
                for token in instruction.waits:
                    if start < (ready := signalled[token] + signal):
                        start = ready
                if instruction.trails:
                    start = max(start, self._started[instruction.trails] + signal)
            except KeyError as missing:
                self._waiting[missing.args[0]].append(queue)
                return
            if instruction.traffic:
                self._arrivals += 1
                heapq.heappush(self._copies, (start, self._arrivals, queue))
                return
            self._execute(queue, start)

    def _execute(self, queue: Queue, start: float) -> None:
        instruction = queue.instructions[queue.next]
        stop, latency = start + instruction.cycles, 0.0
        if instruction.traffic:
            served, latency = queue.block.transfer(instruction.traffic, start, self._fitted)
            stop = max(stop, served)
        if instruction.trails:
            trailed = instruction.trails
            stop = max(stop, self._started[trailed] + trailed.cycles + self._fitted.pipe_signal_cycles)
        if instruction.cycles:
            self._started[instruction] = start
            queue.slices.append(Slice(start, stop, instruction.site))
        queue.next += 1
        queue.free, queue.drained = stop, max(queue.drained, stop + latency)
        self._signal(instruction, queue.drained)
        if instruction.event:
            self._signal(instruction.event, queue.drained + instruction.delay)

    def _signal(self, token: Hashable, time: float) -> None:
        self._signalled[token] = time
        if token in self._waiting:
            self._runnable += self._waiting.pop(token)

    def _deadlock(self) -> DeadlockError:
        heads = [
            queue.instructions[queue.next] for queue in self._queues if queue.next < len(queue.instructions)
        ]
        events = (head for head in heads if any(isinstance(token, tuple) for token in head.waits))
        site = next(events, heads[0]).site
        return DeadlockError(
            "this wait is never signalled, so the kernel has no modelled time",
            site.span,
            "run it on small real tensors, where the checker shows what each core waits for",
        )
