"""The loops that call a kernel's stages: serial for the vendor's auto pipeline, or with explicit events."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pto_inductor.scheduler.design import Design
from pto_inductor.templates.code import Code, call
from pto_inductor.templates.module import Stage


@dataclass
class Loops:
    """A block takes pieces of `work`, and each piece takes `steps`. One step is one task of the pipeline."""

    before: Code = field(default_factory=Code)
    start: str = "block"
    stop: str = "works"
    stride: str = "blocks"
    per_work: Code = field(default_factory=Code)
    per_step: Code | None = None  # None: a piece of work is a single task
    prologue: str | None = None  # the call that fills L1 before the steps of each piece


@dataclass(frozen=True)
class _Link:
    """The two counters between a stage and the next: of slots that are ready, and of those that are free."""

    producer: int
    slots: int
    writing_pipe: str
    reading_pipe: str
    freeing_pipe: str  # the consumer's last to touch the slot

    def event(self, code: Code, action: str, producing: bool) -> None:
        ready = (action == "set") == producing
        pipe = self.writing_pipe if producing else self.reading_pipe if ready else self.freeing_pipe
        event = f"event_id={event_name(self.producer, ready)}"
        code.call(f"pl.system.{action}_cross_core", f"pipe=pl.PipeType.{pipe}", event)


_PROLOGUE = _Link(-1, 1, "MTE3", "MTE1", "MTE1")


def event_name(producer: int, ready: bool) -> str:
    return f"STAGE_{producer + 1}_{'READY' if ready else 'FREE'}"


def event_ids(design: Design) -> dict[str, int]:
    names = [
        event_name(link.producer, ready) for link in (*_links(design), _PROLOGUE) for ready in (True, False)
    ]
    return {name: number for number, name in enumerate(names)}


def _links(design: Design) -> list[_Link]:
    links = {}
    stored_in_place = design.handoffs.keys() & design.output_tiles.values()
    for handoff in design.handoffs.values() if design.explicit_events else ():
        writing, reading = ("FIX", "V") if handoff.to_vector else ("MTE3", "MTE1")
        reading = reading if design.on_chip else "MTE2"
        freeing = "MTE3" if stored_in_place else reading
        links[handoff.producer] = _Link(handoff.producer, handoff.slots, writing, reading, freeing)
    return list(links.values())


def _section(design: Design, stage: int) -> str:
    return f"with pl.section_{'cube' if stage % 2 == 0 and design.products else 'vector'}()"


def write_loops(code: Code, design: Design, stages: Sequence[Stage], loops: Loops) -> None:
    links = _links(design)
    # Two stages are on different cores, so they overlap without any delay.
    delays = design.delays if links and len(stages) > 2 else [0] * len(stages)
    lag = max(delays)
    params = [stage.code.free_names() for stage in stages]
    changing = {"work", "step", "task", *loops.per_work.assigned(), *(loops.per_step or Code()).assigned()}
    delayed = (name for names, delay in zip(params, delays, strict=True) if delay for name in names)
    saved = list(dict.fromkeys(name for name in delayed if name in changing))
    counts_tasks = lag or any("task" in names for names in params)

    code.extend(loops.before)
    balanced = [*links, _PROLOGUE] if loops.prologue else links
    _balance_free_slots(code, design, balanced, "set", "Every slot starts free.")
    if lag:
        code.line("# A delayed stage runs an earlier task, so the last few are remembered.")
        code.let(
            "tasks", call("pl.struct_array", lag + 1, '"Task"', *(f"{name}=0" for name in ["live", *saved]))
        )
    if counts_tasks:
        code.line("task = 0")
    with code.block(f"for work in pl.range({loops.start}, {loops.stop}, {loops.stride})"):
        code.extend(loops.per_work)
        if loops.prologue:
            with code.block("with pl.section_vector()"):
                _between_events(code, [_PROLOGUE], _PROLOGUE.producer, loops.prologue)
            with code.block("with pl.section_cube()"):
                _PROLOGUE.event(code, "wait", producing=False)
        if lag:
            code.let("drain", f"{lag} if work + {loops.stride} >= {loops.stop} else 0")
        with code.block(
            f"for step in pl.range(0, steps{' + drain' * bool(lag)})" if loops.per_step else None
        ):
            code.extend(loops.per_step or Code())
            if lag:
                code.line(f"now = tasks[task % {lag + 1}]")
                code.line("now.live = 1 if step < steps else 0")
                for name in saved:
                    code.line(f"now.{name} = {name}")
            for number, (stage, delay) in enumerate(zip(stages, delays, strict=True)):
                record = f"late_{number}" if delay else "now"
                with code.block(_section(design, number)):
                    if delay:
                        code.line(f"{record} = tasks[(task + {lag + 1 - delay}) % {lag + 1}]")
                    with code.block(f"if {record}.live == 1" if lag else None):
                        args = [
                            f"{record}.{name}" if delay and name in saved else name for name in params[number]
                        ]
                        _between_events(code, links, number, call(stage.name, *args))
            if counts_tasks:
                code.line("task = task + 1")
        if loops.prologue:
            with code.block("with pl.section_cube()"):
                _PROLOGUE.event(code, "set", producing=False)
    _balance_free_slots(code, design, balanced, "wait", "Leave every counter at 0.")


def _between_events(code: Code, links: list[_Link], stage: int, line: str) -> None:
    touching = [link for link in links if stage - link.producer in (0, 1)]
    for link in touching:
        link.event(code, "wait", link.producer == stage)
    code.line(line)
    for link in touching:
        link.event(code, "set", link.producer == stage)


def _balance_free_slots(code: Code, design: Design, links: list[_Link], action: str, comment: str) -> None:
    if not links:
        return
    code.line()
    code.line(f"# {comment}")
    producing = action == "wait"
    for section in dict.fromkeys(_section(design, link.producer + (not producing)) for link in links):
        with code.block(section):
            for link in links:
                for _ in range(link.slots * (_section(design, link.producer + (not producing)) == section)):
                    link.event(code, action, producing)
    code.line()
