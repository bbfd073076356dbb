"""Finds the auto pipeline's loops, checks its restrictions, and plans each stage's delay and events."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pto_inductor import chip
from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import (
    Body,
    For,
    Kernel,
    Op,
    Ring,
    Section,
    Slot,
    Stage,
    Statement,
    TensorRef,
    TileGroup,
    walk,
)
from pto_inductor.ir.ops import pipe_of
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.revisions import HANDOFF_IN_PLACE, Revision
from pto_inductor.ir.rewrite import tiles_of
from pto_inductor.ir.types import Pipe, Side, Space


@dataclass(frozen=True, eq=False)
class Step:
    """One stage of a pipelined loop."""

    section: Section
    call: Stage
    position: int
    delay: int  # in beat `t` it runs task `t - delay`

    @property
    def side(self) -> Side:
        return self.section.side


@dataclass(frozen=True)
class Use:
    step: Step
    pipes: tuple[Pipe, ...]  # in the order of their last use
    accesses: frozenset[Access]


@dataclass(frozen=True)
class Event:
    """After task `t`, `setter` signals `ids[t % len(ids)]`. `waiter` waits for it before `t + lead`."""

    ids: tuple[int, ...]
    setter: Step
    set_pipe: Pipe
    waiter: Step
    wait_pipe: Pipe
    lead: int


@dataclass(frozen=True)
class Pipeline:
    outermost: For  # tasks are numbered across all of this loop's iterations
    loop: For
    steps: tuple[Step, ...]
    events: tuple[Event, ...]


def find_pipelines(kernel: Kernel) -> list[Pipeline]:
    found = [(outermost, loop) for outermost in kernel.body for loop in _stage_loops(outermost)]
    if not found:
        hint = "mark the loop's functions with @pl.pipeline.stage, or drop `pipeline=`"
        raise KernelError("the kernel has a PipelineConfig, but calls no stage", kernel.span, hint)
    if len(kernel.preloads) not in (1, len(found)):
        message = f"`preload` has {len(kernel.preloads)} values for {len(found)} pipelined loop(s)"
        raise KernelError(message, kernel.span)
    pipelines: list[Pipeline] = []
    for (outermost, loop), preload in zip(found, itertools.cycle(kernel.preloads), strict=False):
        assert isinstance(outermost, For)
        if pipelines and pipelines[-1].outermost is outermost:
            raise KernelError("two pipelined loops cannot share an outer loop", loop.span)
        steps = _steps(loop, preload)
        pipelines.append(Pipeline(outermost, loop, steps, tuple(_events(kernel, steps))))
    return pipelines


def _calls(body: Body) -> list[Stage]:
    return [statement for statement in walk(body) if isinstance(statement, Stage)]


def _stage_loops(statement: Statement) -> Iterator[For]:
    if not isinstance(statement, For):
        for call in _calls((statement,)):
            message = f"the stage `{call.name}` must be called in a section directly inside a pl.range loop"
            raise KernelError(message, call.span, "put run-time conditions inside the stage")
    elif any(isinstance(inner, Section) and _calls((inner,)) for inner in statement.body):
        yield statement
    else:
        for inner in statement.body:
            yield from _stage_loops(inner)


def _steps(loop: For, preload: int) -> tuple[Step, ...]:
    steps: list[Step] = []
    for statement in loop.body:
        calls = _calls((statement,))
        if not calls and not isinstance(statement, Section):
            continue
        if (
            not isinstance(statement, Section)
            or len(calls) != 1
            or not any(calls[0] is s for s in statement.body)
        ):
            message = "in a pipelined loop each section calls exactly one stage, under no run-time condition"
            raise KernelError(message, statement.span, "move the other work into a stage")
        if steps and steps[-1].side is statement.side:
            message = (
                f"`{steps[-1].call.name}` and `{calls[0].name}` are both on the {statement.side.value} core"
            )
            raise KernelError(message, calls[0].span, "merge them: cube and vector stages must alternate")
        position = len(steps)
        steps.append(
            Step(statement, calls[0], position, position // 2 * preload + position % 2 if preload else 0)
        )
    return tuple(steps)


def _touches(step: Step) -> Iterator[tuple[Slot | str, Pipe, Access]]:
    """The slots, and the names of the tensors, that a stage uses."""
    for op in walk(step.call.body):
        if isinstance(op, Op) and (pipe := pipe_of(op)):
            accesses = {param.name: param.access for param in op.record.params}
            for name, tile in tiles_of(op):
                if accesses[name] is not Access.NONE:
                    yield from ((slot.base or slot, pipe, accesses[name]) for slot in tile.slots)
            for name, operand in op.operands.items():
                if isinstance(operand, TensorRef):
                    yield operand.name, pipe, accesses[name]


def _uses(kernel: Kernel, steps: Sequence[Step]) -> dict[TileGroup | Ring, list[Use]]:
    members: dict[TileGroup | Ring, Sequence[Slot | str]] = {group: group.slots for group in kernel.groups}
    members |= {ring: (ring.name,) for ring in kernel.rings}
    uses: dict[TileGroup | Ring, list[Use]] = {}
    for step in steps:
        touches = list(_touches(step))
        for group, held in members.items():
            own = [(pipe, access) for member, pipe, access in touches if member in held]
            if own:
                pipes = tuple(dict.fromkeys(pipe for pipe, _ in reversed(own)))[::-1]
                uses.setdefault(group, []).append(Use(step, pipes, frozenset(access for _, access in own)))
    return uses


def _events(kernel: Kernel, steps: Sequence[Step]) -> Iterator[Event]:
    uses = _uses(kernel, steps)
    shared = [group for group in uses if group.fwd_ids or group.bwd_ids]
    for group in shared:
        _check_shared(group, uses[group], kernel.revision)
        producer, consumer = uses[group]
        if group.fwd_ids:
            for pipe in consumer.pipes:
                yield Event(group.fwd_ids, producer.step, producer.pipes[-1], consumer.step, pipe, 0)
        if group.bwd_ids:
            for freed, needed in itertools.product(consumer.pipes, producer.pipes):
                yield Event(group.bwd_ids, consumer.step, freed, producer.step, needed, group.depth)
    taken = {each for group in shared for each in group.fwd_ids + group.bwd_ids}
    spare = [each for each in range(chip.CROSS_CORE_IDS) if each not in taken]
    on_chip = [group for group in uses if isinstance(group, TileGroup)]
    for first, second in _overlaps([group for group in on_chip if group in shared], on_chip):
        for old, new in ((first, second), (second, first)):
            yield from _reuse_events(old, uses[old], new, uses[new][0], steps, spare)


def _check_shared(group: TileGroup | Ring, uses: Sequence[Use], revision: Revision) -> None:
    name, count = group.name, group.depth
    if isinstance(group, TileGroup) and group.slots[0].type.space not in (Space.Vec, Space.Mat):
        message = f"stages hand over tiles only in UB or L1, and `{name}` is in neither"
        raise KernelError(message, group.span, "move an accumulator to UB first")
    for ids in (group.fwd_ids, group.bwd_ids):
        if len(ids) not in (0, 1, count):
            message = f"`{name}` has {count} tiles and {len(ids)} event ids in one direction"
            raise KernelError(message, group.span, "give one id for each tile, or one for all")
    if len(uses) != 2 or uses[0].step.side is uses[1].step.side:
        users = ", ".join(f"`{use.step.call.name}`" for use in uses)
        message = f"`{name}` must be used by one cube stage and one vector stage, but is used by {users}"
        raise KernelError(message, group.span, "declare a group for each handoff")
    for use, access in zip(uses, (Access.WRITE, Access.READ), strict=True):
        if use.accesses != {access}:
            revision.admit(HANDOFF_IN_PLACE, use.step.call.span)
    needed = uses[1].step.delay - uses[0].step.delay + 1
    if count < needed:
        message = (
            f"`{name}` has {count} tile(s), but its writer runs {needed - 1} task(s) ahead of its reader"
        )
        raise KernelError(message, group.span, f"give it {needed} tiles, or lower `preload`")


def _overlaps(
    shared: Sequence[TileGroup], used: Sequence[TileGroup]
) -> Iterator[tuple[TileGroup, TileGroup]]:
    for index, group in enumerate(shared):
        others = [other for other in used if other is not group and _overlap(group, other)]
        if len(others) > 1:
            raise KernelError(
                f"`{group.name}` overlaps more than one other group of the pipeline", group.span
            )
        for other in others:
            if [slot.mutex_ids for slot in group.slots] != [slot.mutex_ids for slot in other.slots]:
                message = (
                    f"`{group.name}` and `{other.name}` overlap, so they need the same slots and mutex ids"
                )
                raise KernelError(message, other.span)
            if other not in shared[:index]:
                yield group, other


def _overlap(left: TileGroup, right: TileGroup) -> bool:
    return any(a.overlaps(b) for a, b in itertools.product(left.slots, right.slots))


def _can_overtake(reader: Step, writer: Step, steps: Sequence[Step]) -> bool:
    """Whether the other core gets to `reader`, later in a beat, while `writer` waits for it."""
    between = steps[writer.position : reader.position + 1]
    pairs = zip(between[::2], between[1::2], strict=False)
    return reader.side is not writer.side and all(taker.delay > giver.delay for giver, taker in pairs)


def _reuse_events(
    old: TileGroup,
    old_uses: Sequence[Use],
    new: TileGroup,
    writer: Use,
    steps: Sequence[Step],
    spare: list[int],
) -> Iterator[Event]:
    """Before a slot of `new` is written, the other core must have finished with the `old` data there."""
    count, first, last = len(new.slots), old_uses[0].step, old_uses[-1]
    written = writer.step.delay, writer.step.position
    # The tasks that share a slot differ by multiples of `count`. Find the last one that wrote `old` earlier.
    lead = count * ((first.delay - written[0] + (first.position >= written[1]) + count - 1) // count)
    read = last.step.delay - lead, last.step.position
    is_in_time = read <= written or (read[0] == written[0] and _can_overtake(last.step, writer.step, steps))
    if lead < 0 or not is_in_time:
        message = f"`{new.name}` would overwrite `{old.name}` before `{last.step.call.name}` has read it"
        raise KernelError(message, new.span, "give them separate addresses or more tiles, or lower `preload`")
    if last.step.side is writer.step.side:
        return  # their shared mutexes order them
    for freed, needed in itertools.product(last.pipes, writer.pipes):
        if not spare:
            raise KernelError(
                f"no event id is left to guard the overlap of `{old.name}` and `{new.name}`", new.span
            )
        yield Event((spare.pop(0),), last.step, freed, writer.step, needed, lead)
