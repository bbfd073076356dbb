"""Flags, mutexes, barriers and cross-core events."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from pto_inductor import chip
from pto_inductor.errors import BoundsError, DeadlockError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.enums import CrossCoreSyncMode, SyncCoreType
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.cores import CUBE, Core, Run
from pto_inductor.targets.sim.events import Counter, Signal
from pto_inductor.targets.sim.pipes import CORE_NAMES, Lane, Step

_VECTORS = (1, 2)


def _require_id(value: int, count: int, what: str) -> None:
    if not 0 <= value < count:
        raise BoundsError(f"{what} id {value} is outside 0 to {count - 1}")


def _lane(core: Core) -> Lane:
    """A signal on pipe ALL follows all earlier work, and a wait on it holds all later work."""
    if core.site.pipe is not Pipe.ALL:
        return core.lane
    drain_pipes(core)
    return core.lanes[Pipe.S]


def _send(core: Core, lane: Lane, deliver: Callable[[Signal], None]) -> None:
    site = core.site
    core.submit(lane, Step(site, lambda: deliver(Signal(site, lane, lane.signal()))))


def _receive(core: Core, lane: Lane, signals: deque[Signal], what: str) -> None:
    step = Step(
        core.site, lambda: core.learn(lane, signals.popleft().clock), lambda: None if signals else what
    )
    core.submit(lane, step)


def _receive_event(core: Core, lane: Lane, counter: Counter, what: str) -> None:
    site = core.site
    core.submit(
        lane,
        Step(
            site,
            lambda: core.learn(lane, counter.take(site, lane, core.checker)),
            lambda: None if counter.signals else what,
        ),
    )


def set_flag(op: Op) -> Run:
    pipes = (op.options["set_pipe"], op.options["wait_pipe"])

    def run(core: Core, event_id: int) -> None:
        _require_id(event_id, chip.PIPE_FLAG_IDS, "flag")
        events, flag = core.events, (*pipes, event_id)
        events.balance[flag] += 1
        if core.checker and events.balance[flag] > 1:
            earlier = events.last_set[flag].span
            error = DeadlockError(
                f"flag {event_id} from {pipes[0].name} to {pipes[1].name} is set twice with no wait "
                f"between, which can hang the core\n  first at {earlier}: {earlier.text}",
                hint="wait for it with pl.system.sync_dst first, or use another event_id",
            )
            core.fault(error, earlier)
        events.last_set[flag] = core.site
        _send(core, core.lane, events.flags[flag].append)

    return run


def wait_flag(op: Op) -> Run:
    pipes = (op.options["set_pipe"], op.options["wait_pipe"])

    def run(core: Core, event_id: int) -> None:
        _require_id(event_id, chip.PIPE_FLAG_IDS, "flag")
        flag = (*pipes, event_id)
        core.events.balance[flag] -= 1
        _receive(core, core.lane, core.events.flags[flag], f"flag {event_id} from {pipes[0].name}")

    return run


def drain_pipes(core: Core) -> None:
    """Holds the scalar unit until every pipe has finished its work."""
    scalar = core.lanes[Pipe.S]
    others = [lane for lane in core.lanes.values() if lane is not scalar]

    def join() -> None:
        for lane in others:
            scalar.learn(lane.signal())
        clock = scalar.signal()
        for lane in others:
            lane.learn(clock)

    busy = "the other pipes to finish"
    core.submit(scalar, Step(core.site, join, lambda: busy if any(lane.queue for lane in others) else None))


def barrier(op: Op) -> Run:
    def run(core: Core) -> None:
        lane = core.lane
        core.submit(lane, Step(core.site, lambda: lane.await_own(lane.started)))

    return drain_pipes if op.record.pipe is Pipe.ALL else run


class _Held(set[int]):
    """The mutexes that one core's program has locked by hand."""


def mutex_lock(op: Op) -> Run:
    def run(core: Core, mutex_id: int) -> None:
        _require_id(mutex_id, chip.MUTEX_IDS, "mutex")
        lane, mutex = _lane(core), core.mutex(mutex_id)
        ticket = mutex.take_ticket()
        core.state_of(_Held).add(mutex_id)

        def acquire() -> None:
            if mutex.holder is not lane:
                core.learn(lane, mutex.clock)

        core.submit(
            lane, Step(core.site, acquire, lambda: None if mutex.serving == ticket else f"mutex {mutex_id}")
        )

    return run


def mutex_unlock(op: Op) -> Run:
    def run(core: Core, mutex_id: int) -> None:
        if mutex_id not in core.state_of(_Held):
            raise DeadlockError(
                f"mutex {mutex_id} is unlocked, but was not locked", hint="pair it with mutex_lock"
            )
        core.state_of(_Held).remove(mutex_id)
        lane, mutex = _lane(core), core.mutex(mutex_id)
        core.submit(lane, Step(core.site, lambda: mutex.release(lane, lane.signal())))

    return run


def _barrier_members(core: Core, mode: CrossCoreSyncMode) -> tuple[range, Sequence[int]]:
    launch, block = core.launch, core.block.index
    cores = [number for number in launch.core_numbers if (number == CUBE) == (core.number == CUBE)]
    if mode is CrossCoreSyncMode.INTER_BLOCK:
        return range(launch.blocks), cores
    if launch.core_numbers == (1,):  # each block is one vector core
        first = block - block % chip.VECTOR_CORES_PER_BLOCK
        return range(first, min(first + chip.VECTOR_CORES_PER_BLOCK, launch.blocks)), cores
    return range(block, block + 1), cores


def _links(core: Core, mode: CrossCoreSyncMode, event_id: int) -> list[tuple[int, int]]:
    """The vector cores that an event joins to the cube, each with its own id for it."""
    unicast = core.number == CUBE and mode is CrossCoreSyncMode.UNICAST_BLOCK
    _require_id(event_id, chip.CROSS_CORE_IDS * (len(_VECTORS) if unicast else 1), "event")
    if unicast:
        return [(_VECTORS[event_id // chip.CROSS_CORE_IDS], event_id % chip.CROSS_CORE_IDS)]
    return [(vector, event_id) for vector in (_VECTORS if core.number == CUBE else (core.number,))]


def _count(core: Core, receiver: int, key: Hashable, event_id: int) -> Callable[[Signal], None]:
    counter = core.launch.events(core.block.index, receiver).counters[key]

    def deliver(signal: Signal) -> None:
        counter.add(signal, core.checker)
        if core.checker and len(counter.signals) > chip.CROSS_CORE_COUNTER_LIMIT:
            error = DeadlockError(
                f"event {event_id} can be set {len(counter.signals)} times before {CORE_NAMES[receiver]} of "
                f"block {core.block.index} waits, but its counter holds {chip.CROSS_CORE_COUNTER_LIMIT}",
                signal.site.span,
                "wait once for each set, and hold the sender back with an event in the other direction",
            )
            core.fault(error)

    return deliver


def _is_barrier(mode: CrossCoreSyncMode) -> bool:
    return mode in (CrossCoreSyncMode.INTER_BLOCK, CrossCoreSyncMode.INTER_SUBBLOCK)


def set_cross_core(op: Op) -> Run:
    mode = op.options["sync_mode"]

    def run(core: Core, event_id: int) -> None:
        lane, links = _lane(core), _links(core, mode, event_id)
        if _is_barrier(mode):
            barrier = core.launch.barrier(*_barrier_members(core, mode), (mode, event_id))
            _send(core, lane, lambda signal: barrier.arrive(core.events, signal))
            return
        for vector, number in links:
            _send(core, lane, _count(core, vector if core.number == CUBE else CUBE, (vector, number), number))

    return run


def wait_cross_core(op: Op) -> Run:
    mode = op.options["sync_mode"]

    def run(core: Core, event_id: int) -> None:
        lane, links, counters = _lane(core), _links(core, mode, event_id), core.events.counters
        if _is_barrier(mode):
            senders = "all blocks" if mode is CrossCoreSyncMode.INTER_BLOCK else "both vector cores"
            _receive(core, lane, counters[mode, event_id].signals, f"event {event_id} from {senders}")
            return
        for vector, number in links:
            sender = CORE_NAMES[vector if core.number == CUBE else CUBE]
            _receive_event(core, lane, counters[vector, number], f"event {number} from {sender}")

    return run


def sync_all(op: Op) -> Run:
    kind = op.options["core_type"]
    taking_part = {SyncCoreType.AIC_ONLY: (CUBE,), SyncCoreType.AIV_ONLY: _VECTORS}.get(
        kind, (CUBE, *_VECTORS)
    )

    def run(core: Core, workspaces: object = None) -> None:
        if core.number in taking_part:
            launch, lane = core.launch, _lane(core)
            cores = [number for number in launch.core_numbers if number in taking_part]
            barrier = launch.barrier(range(launch.blocks), cores, kind)
            _send(core, lane, lambda signal: barrier.arrive(core.events, signal))
            _receive(core, lane, core.events.counters[kind].signals, "all blocks to reach sync_all")

    return run


EXECUTORS = {
    **{each.__name__: each for each in (set_flag, wait_flag, barrier, mutex_lock, mutex_unlock)},
    **{each.__name__: each for each in (set_cross_core, wait_cross_core, sync_all)},
    "hint": lambda op: lambda core, **operands: None,
}
