"""The vector unit: it dispatches in order, and starts an instruction when its operands and a port allow."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

from pto_inductor import chip


class Registers(NamedTuple):
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    dead: tuple[str, ...] = ()  # those that nothing reads afterwards


class _Ports:
    """All ports of one kind. Each cycle has one slot for each of them."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._skip: dict[int, int] = {}  # from a taken slot to a later one that may be free

    def take(self, cycle: float, slots: int) -> int:
        first = slot = self._free(math.ceil(cycle * self._count))
        for _ in range(slots):
            slot = self._free(slot)
            self._skip[slot] = slot + 1
        return first // self._count

    def _free(self, slot: int) -> int:
        passed = []
        while slot in self._skip:
            passed.append(slot)
            slot = self._skip[slot]
        for each in passed:
            self._skip[each] = slot
        return slot


class VectorUnit:
    def __init__(self) -> None:
        self.dispatched = self.finished = 0.0
        self.issued = 0  # instructions
        self.skipped = 0.0  # cycles, of turns that were not walked
        self._ports = {name: _Ports(count) for name, count in chip.VF_PORTS.items()}
        self._ready: dict[str, float] = {}
        self._held: dict[str, float] = {}  # until when each value needs its physical register, so far
        self._free = [0.0] * chip.VF_PHYSICAL_REGISTERS  # heaps of the times at which they come free
        self._queue = [0.0] * chip.VF_QUEUE_DEPTH

    def issue(self, instruction: chip.VectorInstruction, registers: Registers) -> None:
        self.issued += 1
        self.dispatched = max(self.dispatched + 1 / chip.VF_DISPATCH_WIDTH, self._queue[0])
        for _ in registers.writes[: len(self._free)]:
            self.dispatched = max(self.dispatched, heapq.heappop(self._free))
        start = max([self.dispatched // 1, *(self._ready.get(name, 0) for name in registers.reads)])
        for name, slots in instruction.ports.items():
            start = self._ports[name].take(start, slots)
        heapq.heapreplace(self._queue, start)
        done = start + instruction.latency
        self.finished = max(self.finished, done)
        for name in registers.reads:
            if name in self._held:
                self._held[name] = max(self._held[name], start + chip.VF_RELEASE_CYCLES)
        for name in registers.writes:
            self._release(name)
            self._held[name], self._ready[name] = done, done - chip.VF_FORWARDING_CYCLES
        for name in registers.dead:
            self._release(name)

    def rename(self, registers: Registers) -> None:
        self._ready[registers.writes[0]] = self._ready.get(registers.reads[0], 0)

    def barrier(self) -> None:
        self.dispatched = max(self.dispatched, self.finished + chip.VF_BARRIER_CYCLES * bool(self.issued))

    def _release(self, name: str) -> None:
        if name in self._held:
            heapq.heappush(self._free, self._held.pop(name))
