"""Runs the cores of a launch in turn, each until it must wait."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence

from pto_inductor.errors import DeadlockError
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.cores import Block, Core, Hardware
from pto_inductor.targets.sim.launch import Launch
from pto_inductor.targets.sim.pipes import Lane, Step

_WAITS_SHOWN = 12


def _is_ready(step: Step) -> bool:
    return not (step.obstacle and step.obstacle())


def _resume(core: Core) -> bool:
    """Runs the program until it queues a step. The scalar unit itself is held only by a step of its own."""
    if core.program is None or core.lanes[Pipe.S].queue:
        return False
    core.polling = False
    if next(core.program, core) is core:
        core.program = None
    return True


def _advance(core: Core) -> bool:
    progressed = False
    while core.backlog:
        before = core.backlog
        for lane in core.lanes.values():
            while lane.queue and _is_ready(lane.queue[0]):
                core.run_queued(lane)
                progressed, before = True, -1
        if before == core.backlog:
            return progressed
    return _resume(core) or progressed


class Scheduler:
    """Blocks run one after another, unless they wait for each other."""

    def __init__(
        self, launch: Launch, start: Callable[[Core], Iterator[None]], on_block: Callable[[], None]
    ) -> None:
        self._launch = launch
        self._start = start
        self._on_block = on_block
        self._waiting: Sequence[int] = range(launch.blocks)
        self._live: list[Block] = []
        self._spare: dict[bool, list[Hardware]] = {False: [], True: []}  # by whether it is checked

    def run(self) -> None:
        while self._live or self._waiting:
            cores = [core for block in self._live for core in block.cores]
            while (progressed := self._advance(cores)) and not any(core.polling for core in cores):
                pass
            if self._retire() or self._admit() or progressed:
                continue
            # A wait holds only its own pipe, so the program may yet issue the signal that others wait for.
            if not sum(map(_resume, cores)):
                raise self._deadlock(cores)

    def _advance(self, cores: list[Core]) -> bool:
        return bool(sum(map(_advance, cores)))

    def _admit(self) -> bool:
        if not self._waiting or len(self._live) >= self._launch.capacity:
            return False
        checked = self._launch.is_checked(self._waiting[0])
        hardware = (
            self._spare[checked].pop() if self._spare[checked] else Hardware(checked, self._launch.ub_bytes)
        )
        hardware.reset()
        block, self._waiting = Block(self._launch, self._waiting[0], hardware), self._waiting[1:]
        for core in block.cores:
            core.program = self._start(core)
        self._live.append(block)
        return True

    def _retire(self) -> bool:
        done = [
            block for block in self._live if not any(core.program or core.backlog for core in block.cores)
        ]
        for block in done:
            self._live.remove(block)
            self._spare[block.hardware.checked].append(block.hardware)
            _warn_of_leftovers(block)
            self._on_block()
        return bool(done) and bool(self._live or not self._waiting)

    def _deadlock(self, cores: list[Core]) -> DeadlockError:
        stuck = [(lane, lane.queue[0]) for core in cores for lane in core.lanes.values() if lane.queue]
        # A wait for a mutex or a barrier is only ever the consequence of another.
        waits = [(lane, step.site.span, step.obstacle()) for lane, step in stuck if step.obstacle]
        waits.sort(key=lambda wait: (wait[0].block, str(wait[2]).startswith(("mutex", "the other pipes"))))
        lines = ["deadlock: every core that has not finished is waiting"]
        for lane, span, obstacle in waits[:_WAITS_SHOWN]:
            lines += [f"  {lane} waits for {obstacle}", f"    at {span}: {span.text}"]
        if len(waits) > _WAITS_SHOWN:
            lines.append(f"  and {len(waits) - _WAITS_SHOWN} more")
        first = waits[0][0].block
        lines += [
            f"  {core} has finished"
            for core in cores
            if core.block.index == first and not (core.program or core.backlog)
        ]
        hint = "give every wait a set with the same id, on every path; signal free buffers before the loop"
        if self._waiting and self._launch.blocks > self._launch.capacity and "all " in str(waits[0][2]):
            hint = (
                f"launch at most {self._launch.capacity} blocks: the others start only when one has finished"
            )
        return DeadlockError("\n".join(lines), waits[0][1], hint)


class ShuffledScheduler(Scheduler):
    """Another legal schedule. Pipes have random priorities: a low one runs only when all above it wait."""

    def __init__(
        self, launch: Launch, start: Callable[[Core], Iterator[None]], on_block: Callable[[], None], seed: int
    ) -> None:
        super().__init__(launch, start, on_block)
        self._random = random.Random(seed)
        self._waiting = self._random.sample(self._waiting, len(self._waiting))
        self._priorities: dict[tuple[int, Pipe], float] = {}
        self._copies_last = seed % 2 == 0

    def _priority(self, lane: Lane) -> float:
        late = self._copies_last and lane.pipe not in (Pipe.S, Pipe.V, Pipe.M)
        return self._priorities.setdefault((lane.core, lane.pipe), self._random.random()) - late

    def _advance(self, cores: list[Core]) -> bool:
        if sum(map(_resume, cores)) and not any(core.polling for core in cores):
            return True
        ready = [
            (core, lane)
            for core in cores
            for lane in core.lanes.values()
            if lane.queue and _is_ready(lane.queue[0])
        ]
        if not ready:
            return any(core.polling for core in cores)
        core, lane = max(ready, key=lambda choice: self._priority(choice[1]))
        queue = lane.queue
        overtakes = len(queue) > 1 and queue[0].is_copy and queue[1].is_copy and _is_ready(queue[1])
        core.run_queued(lane, int(overtakes and self._random.random() < 0.5))
        return True


def _warn_of_leftovers(block: Block) -> None:
    for core in block.cores:
        for signals in (
            *core.events.flags.values(),
            *(each.signals for each in core.events.counters.values()),
        ):
            if signals and block.checker:
                block.checker.warn(
                    "signal",
                    signals[0].site.span,
                    "nothing waits for this signal, so the next kernel would find it set",
                )
