"""A block and its cores. A core's scalar unit runs the program, and queues steps on its pipes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pto_inductor import chip
from pto_inductor.errors import KernelError, Span
from pto_inductor.ir.nodes import Slot
from pto_inductor.ir.types import Pipe, Space
from pto_inductor.targets.sim.events import Events, UnitFlags
from pto_inductor.targets.sim.memory import Buffer, Tile
from pto_inductor.targets.sim.pipes import CORE_NAMES, PIPES, Clock, Lane, Mutex, Site, Step
from pto_inductor.targets.sim.regions import Region

if TYPE_CHECKING:
    from pto_inductor.targets.sim.checker import Checker, Spread
    from pto_inductor.targets.sim.launch import Launch

Run = Callable[..., None]  # issues one op: `run(core, **operands)`
CUBE = 0
_COPY_PIPES = (Pipe.MTE2, Pipe.MTE3)


class Gate(Protocol):
    """Synchronisation that is part of an instruction."""

    def obstacle(self) -> str | None: ...
    def enter(self, lane: Lane) -> None: ...
    def leave(self, lane: Lane) -> None: ...


class Hardware:
    """The buffers of one block. The next block reuses them, and the views that their tiles have made."""

    def __init__(self, checked: bool, ub_bytes: int) -> None:
        self.checked = checked
        self._sizes = chip.CAPACITY | {"Vec": ub_bytes}
        self._buffers: dict[tuple[Space | None, int], Buffer] = {}
        self._tiles: dict[tuple[Slot, int], Tile] = {}

    def buffer(self, space: Space | None, core: int = CUBE) -> Buffer:
        """No space means SSBuf. To the cube core, UB is that of vector core 0."""
        core = max(core, 1) if space is Space.Vec else CUBE
        if (space, core) not in self._buffers:
            name = chip.BUFFER_NAME[space.name] if space else "SSBuf"
            size = self._sizes[space.name] if space else chip.SCALAR_BUFFER_BYTES
            owner = f" of {CORE_NAMES[core]}" if core else ""
            self._buffers[space, core] = Buffer(name + owner, size, self.checked)
        return self._buffers[space, core]

    def tile(self, slot: Slot, core: int) -> Tile:
        if (slot, core) not in self._tiles:
            self._tiles[slot, core] = Tile(slot, self.buffer(slot.type.space, core))
        return self._tiles[slot, core]

    def reset(self) -> None:
        for buffer in self._buffers.values():
            buffer.clear()
        for tile in self._tiles.values():
            tile.reset()


class Block:
    def __init__(self, launch: Launch, index: int, hardware: Hardware) -> None:
        self.index = index
        self.hardware = hardware
        self.checker: Checker | None = launch.new_checker(index)
        self.unit_flags = UnitFlags()
        self.cores = [Core(launch, self, number) for number in launch.core_numbers]


class Core:
    def __init__(self, launch: Launch, block: Block, number: int) -> None:
        self.launch = launch
        self.block = block
        self.number = number
        self.checker = block.checker
        self.lanes = {pipe: launch.new_lane(block.index, number, pipe) for pipe in PIPES}
        self._scalar = self.lanes[Pipe.S]
        self.events: Events = launch.events(block.index, number)
        self.mutexes: dict[int, Mutex] = {}
        self.state: dict[Callable[[], Any], Any] = {}
        self.backlog = 0  # steps in the queues
        self.polling = False  # in a long `while`, which may be waiting for another block
        self.results: tuple[Any, ...] = ()  # of the latest op that has any
        self.site: Site
        self._locks: tuple[int, ...] = ()
        self._held: dict[tuple[int, ...], list[Mutex]] = {}  # by `_locks`
        self.program: Iterator[None] | None = None

    def __str__(self) -> str:
        return f"{CORE_NAMES[self.number]} of block {self.block.index}"

    def tiles(self, slots: tuple[Slot, ...]) -> tuple[Tile, ...]:
        tiles = tuple(self.block.hardware.tile(slot, self.number) for slot in slots)
        for tile in tiles:
            tile.fault = self.fault if self.checker else None
        return tiles

    def fault(self, error: KernelError, *others: Span) -> None:
        """Gives the checker a fault of the instruction being issued. It may let the run go on."""
        assert self.checker
        error.span = error.span or self.site.span
        self.checker.fault(error, *others)

    def state_of(self, kind: Callable[[], Any]) -> Any:
        """The core's one instance of some state that only a few ops need."""
        if kind not in self.state:
            self.state[kind] = kind()
        return self.state[kind]

    def mutex(self, number: int) -> Mutex:
        if number not in self.mutexes:
            self.mutexes[number] = Mutex(number)
        return self.mutexes[number]

    def at(self, site: Site, locks: tuple[int, ...] = ()) -> Core:
        """Says which instruction is issued next, and which mutexes it holds."""
        self.site = site
        self._locks = locks
        return self

    @property
    def lane(self) -> Lane:
        assert self.site.pipe is not None
        return self.lanes[self.site.pipe]

    def submit(self, lane: Lane, step: Step) -> None:
        """Runs the step at once if nothing holds it back, and queues it otherwise."""
        if lane.queue or self.launch.shuffled or (step.obstacle and step.obstacle()):
            lane.queue.append(step)
            self.backlog += 1
        else:
            step.run()

    def run_queued(self, lane: Lane, position: int = 0) -> None:
        step = lane.queue[position]
        del lane.queue[position]
        self.backlog -= 1
        try:
            step.run()
        except KernelError as error:
            error.span = error.span or step.site.span
            raise

    def learn(self, lane: Lane, clock: Clock) -> None:
        if clock is None:
            return
        lane.learn(clock)
        if lane is self._scalar:  # a wait of the scalar unit delays all that it issues later
            for other in self.lanes.values():
                if other is not lane:
                    self.submit(other, Step(self.site, lambda other=other: other.learn(clock)))  # type: ignore[misc]

    def issue(self, action: Callable[..., None], gate: Gate | None = None, *details: Any) -> None:
        """One instruction, `action(lane, site, *details)`, on the current site's pipe, under its mutexes."""
        site = self.site
        lane, mutexes = self.lanes[site.pipe], self._held.get(self._locks)  # type: ignore[index]
        if mutexes is None:
            mutexes = self._held[self._locks] = [self.mutex(number) for number in set(self._locks)]
        held_back: object = lane.queue or self.launch.shuffled or (gate and gate.obstacle())
        for mutex in mutexes:
            held_back = held_back or mutex.serving != mutex.tickets
            mutex.tickets += 1
        if not held_back:
            self._run(lane, site, mutexes, gate, action, details)
            return
        tickets = [mutex.tickets - 1 for mutex in mutexes]

        def obstacle() -> str | None:
            for mutex, ticket in zip(mutexes, tickets, strict=True):
                if mutex.serving != ticket:
                    return f"mutex {mutex.number}"
            return gate.obstacle() if gate else None

        run = partial(self._run, lane, site, mutexes, gate, action, details)
        overlaps = lane.pipe in _COPY_PIPES and not mutexes  # a release waits for all earlier copies too
        self.submit(lane, Step(site, run, obstacle if mutexes or gate else None, overlaps))

    def _run(
        self,
        lane: Lane,
        site: Site,
        mutexes: list[Mutex],
        gate: Gate | None,
        action: Callable[..., None],
        details: tuple[Any, ...],
    ) -> None:
        for mutex in mutexes:
            if mutex.holder is not lane:
                self.learn(lane, mutex.clock)
        if gate:
            gate.enter(lane)
        lane.started += 1
        action(lane, site, *details)
        if gate:
            gate.leave(lane)
        if mutexes:
            clock = lane.signal()
            for mutex in mutexes:
                mutex.release(lane, clock)

    def execute(
        self,
        out: Region,
        function: Callable[..., np.ndarray] | None,
        *sources: Region,
        spread: Spread | None = None,
        gate: Gate | None = None,
    ) -> None:
        """Issues `out = function(*sources)`, or a copy. `spread` says where poison goes, if not in place."""
        self.issue(self.perform, gate, out, function, sources, spread)

    def perform(
        self,
        lane: Lane,
        site: Site,
        out: Region,
        function: Callable[..., np.ndarray] | None,
        sources: Sequence[Region],
        spread: Spread | None,
    ) -> None:
        if 0 in out.shape:
            return
        values = []
        for source in sources:
            if 0 in source.shape:
                return
            values.append(source.read())
        result = function(*values) if function else values[0]
        if self.checker:
            self.checker.instruction(lane, site, out, sources, values, result, spread)
        else:
            out.set_poison(None)  # other blocks may be checked
        out.write(result)
