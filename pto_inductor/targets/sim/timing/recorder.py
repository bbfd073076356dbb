"""Turns what one core runs into a queue of instructions for each of its pipes.

Synchronisation becomes tokens: an instruction starts once those that it waits for have been signalled.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from pto_inductor import chip
from pto_inductor.ir.ops.enums import CrossCoreSyncMode, SyncCoreType
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.cores import CUBE
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.timing.memory import LINE, lines_moved
from pto_inductor.targets.sim.timing.program import DatalessCore
from pto_inductor.targets.sim.timing.survey import Channel, Place, Region

Options = Mapping[str, Any]
RATES = {
    Pipe.MTE2: chip.L2_READ_BYTES_PER_CYCLE,
    Pipe.MTE3: chip.UB_TO_GM_BYTES_PER_CYCLE,
    Pipe.FIX: chip.L2_WRITE_BYTES_PER_CYCLE,
}
_S, _M, _ALL = Pipe.S, Pipe.M, Pipe.ALL  # looking up a member takes as long as the rest of an op
_lines_moved = lru_cache(maxsize=1024)(lines_moved)
VECTORS = range(1, 1 + chip.VECTOR_CORES_PER_BLOCK)


class Traffic(NamedTuple):
    l2_bytes: float
    memory_bytes: float
    loads: bool


@dataclass(slots=True, eq=False)
class Instruction:
    """It is a token itself, signalled when it and all before it on its pipe have finished."""

    site: Site
    stall: Instruction | None  # the last instruction that held the scalar unit
    issued: float  # cycles after that
    waits: list[Hashable]
    cycles: float = 0
    traffic: Traffic | None = None
    event: Hashable = None  # a further token that it signals, `delay` later
    delay: float = 0
    trails: Instruction | None = None  # the unit flag lets it start with this one, and finish after it


class Recorder(DatalessCore):
    def __init__(
        self,
        place: Place,
        everyone: Sequence[Place],
        fitted: chip.Fitted,
        misses: Mapping[Channel, Iterator[float]],
        reads: list[Any],
    ) -> None:
        super().__init__(reads)
        self.place = place
        self.queues: dict[Pipe, list[Instruction]] = defaultdict(list)
        self.unit_flag: int | None = None  # the accumulator that the next op guards with it
        self._everyone, self._fitted, self._misses = everyone, fitted, misses
        self._holders: dict[int, Instruction] = {}
        self._accumulators: dict[int, Instruction] = {}
        self._sent: Counter[Hashable] = Counter()
        self._received: Counter[Hashable] = Counter()
        self._stall: Instruction | None = None
        self._issued = 0.0

    def _add(self, site: Site, waits: list[Hashable]) -> Instruction:
        pipe = site.pipe or _S
        if pipe is _ALL:
            waits, pipe = [*waits, *(queue[-1] for queue in self.queues.values())], Pipe.S
        self._issued += chip.ISSUE_CYCLES
        instruction = Instruction(site, self._stall, self._issued, waits)
        self.queues[pipe].append(instruction)
        if pipe is _S:
            self._stall, self._issued = instruction, 0
        return instruction

    def compute(self, site: Site, mutexes: tuple[int, ...], cycles: float) -> Instruction:
        waits: list[Hashable] = []
        instruction, pipe, holders = self._add(site, waits), site.pipe, self._holders
        instruction.cycles = cycles + self._fitted.matmul_cycles if pipe is _M else cycles
        for mutex in mutexes:
            holder = holders.get(mutex)
            if holder and holder.site.pipe is not pipe:
                waits.append(holder)
            holders[mutex] = instruction
        if self.unit_flag is not None:
            earlier = self._accumulators.get(self.unit_flag)
            instruction.trails = earlier if earlier and earlier.site.pipe is not site.pipe else None
            self._accumulators[self.unit_flag], self.unit_flag = instruction, None
        return instruction

    def copy(self, site: Site, mutexes: tuple[int, ...], region: Region) -> None:
        tensor, start, rows, run, pitch = region
        rows, moved = _lines_moved(start % LINE, rows, run, pitch)
        pipe: Any = site.pipe
        cycles = moved / RATES[pipe] + (chip.FIX_INSTRUCTION_CYCLES if pipe is Pipe.FIX else 0)
        shares = self._misses.get(Channel(tensor, pipe is Pipe.MTE2))
        share, fitted = next(shares, 0) if shares else 0, self._fitted
        missed = share * (moved + rows * fitted.memory_row_bytes)
        waiting = share * rows * fitted.missed_row_cycles if pipe is Pipe.MTE2 else 0
        instruction = self.compute(site, mutexes, max(cycles, fitted.copy_cycles, waiting))
        instruction.traffic = Traffic(moved, missed, pipe is Pipe.MTE2)

    def _send(self, site: Site, channel: Hashable, delay: float = 0) -> None:
        """The n-th signal on a channel goes to its n-th wait."""
        self._sent[channel] += 1
        instruction = self._add(site, [])
        instruction.event, instruction.delay = (self.place, channel, self._sent[channel]), delay

    def _receive(self, site: Site, senders: Iterable[Place], channel: Hashable) -> None:
        waits: list[Hashable] = []
        for sender in senders:
            self._received[sender, channel] += 1
            waits.append((sender, channel, self._received[sender, channel]))
        self._add(site, waits)

    def set_flag(self, site: Site, options: Options, event: int) -> None:
        self._send(site, (options["set_pipe"].name, options["wait_pipe"].name, event))

    def wait_flag(self, site: Site, options: Options, event: int) -> None:
        self._receive(site, [self.place], (options["set_pipe"].name, options["wait_pipe"].name, event))

    def _peers(self, mode: CrossCoreSyncMode) -> list[Place]:
        """The cores of this one's kind that meet at a barrier."""
        block, core = self.place
        peers = [place for place in self._everyone if (place[1] == CUBE) == (core == CUBE)]
        return (
            peers
            if mode is CrossCoreSyncMode.INTER_BLOCK
            else [place for place in peers if place[0] == block]
        )

    def _links(self, mode: CrossCoreSyncMode, event: int) -> list[tuple[int, int]]:
        """The vector cores that an event joins to the cube, each with its own id for it."""
        if self.place[1] != CUBE:
            return [(self.place[1], event)]
        if mode is CrossCoreSyncMode.UNICAST_BLOCK:
            return [(VECTORS[event // chip.CROSS_CORE_IDS], event % chip.CROSS_CORE_IDS)]
        return [(vector, event) for vector in VECTORS]

    def set_cross_core(self, site: Site, options: Options, event: int) -> None:
        mode = options["sync_mode"]
        meets = mode in (CrossCoreSyncMode.INTER_BLOCK, CrossCoreSyncMode.INTER_SUBBLOCK)
        for channel in [(mode.name, event)] if meets else self._links(mode, event):
            self._send(site, channel, self._fitted.core_signal_cycles)

    def wait_cross_core(self, site: Site, options: Options, event: int) -> None:
        mode, (block, core) = options["sync_mode"], self.place
        if mode in (CrossCoreSyncMode.INTER_BLOCK, CrossCoreSyncMode.INTER_SUBBLOCK):
            self._receive(site, self._peers(mode), (mode.name, event))
            return
        for link in self._links(mode, event):
            self._receive(site, [(block, link[0] if core == CUBE else CUBE)], link)

    def sync_all(self, site: Site, options: Options, event: int) -> None:
        kind = options["core_type"]
        if kind is SyncCoreType.MIX or (kind is SyncCoreType.AIC_ONLY) == (self.place[1] == CUBE):
            self._send(site, kind.name, self._fitted.core_signal_cycles)
            everyone = (
                self._everyone if kind is SyncCoreType.MIX else self._peers(CrossCoreSyncMode.INTER_BLOCK)
            )
            self._receive(site, everyone, kind.name)

    def mutex_lock(self, site: Site, options: Options, mutex: int) -> None:
        holder = self._holders.get(mutex)
        self._add(site, [holder] if holder and holder.site.pipe is not site.pipe else [])

    def mutex_unlock(self, site: Site, options: Options, mutex: int) -> None:
        self._holders[mutex] = self._add(site, [])

    def barrier(self, site: Site, options: Options, event: int) -> None:
        self._add(site, list(self.queues.get(site.pipe or Pipe.S, [])[-1:]))
