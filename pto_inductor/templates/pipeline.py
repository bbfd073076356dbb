"""The serial loops that call a kernel's stages, and the events between the stages.

No template delays a stage: the language's auto pipeline does. It also adds the events for tiles that are
handed over on chip. Where it cannot, each stage waits and signals by itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from pto_inductor.scheduler.buffers import CubeStage
from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.grid import GROUPS
from pto_inductor.templates.cube_stage import write_cube_stage
from pto_inductor.templates.feeds import write_feeds
from pto_inductor.templates.links import Link, feed_link
from pto_inductor.templates.loops import Loops, write_loops
from pto_inductor.templates.scope import Scope
from pto_inductor.templates.tree import Code
from pto_inductor.templates.vector_stage import write_prologue, write_vector_stage

_PROLOGUE = Link(-1, False, 1, "MTE3", "MTE1", "MTE1")


def is_pipelined(design: Design) -> bool:
    """Two stages with events of their own need no delay: they are on different cores, and overlap anyway."""
    return bool(design.style.preload) and (len(design.stages) > 2 or not design.explicit_events)


def _links(design: Design) -> list[Link]:
    links = {}
    stored = {each.moved.name for transfers in design.outputs.values() for each in transfers}
    for handoff in design.handoffs.values() if design.explicit_events else ():
        writing, reading = ("FIX", "V") if handoff.to_vector else ("MTE3", "MTE1")
        reading = reading if design.on_chip else "MTE2"
        freeing = reading if stored.isdisjoint(design.handoffs) else "MTE3"
        links[handoff.producer] = Link(
            handoff.producer, handoff.to_vector, handoff.slots, writing, reading, freeing
        )
    return list(links.values())


def _section(code: Code, on_cube: bool) -> contextlib.AbstractContextManager[None]:
    return code.block("with", "pl.section_cube()" if on_cube else "pl.section_vector()")


def write_pipeline(scope: Scope) -> Code:
    """Defines the stages as functions, and returns the part of the kernel that calls them."""
    design, links = scope.design, _links(scope.design)
    balanced = [
        *links,
        *[_PROLOGUE] * bool(design.prologue),
        *(feed_link(design, each) for each in design.feeds),
    ]
    counters = (link.counter(ready) for link in balanced for ready in (True, False))
    scope.constants |= {name: (number, "") for number, name in enumerate(counters)}

    calls = Code()
    for number, stage in enumerate(design.stages):
        is_cube = isinstance(stage, CubeStage)
        body = (
            write_cube_stage(scope, stage, number)
            if isinstance(stage, CubeStage)
            else write_vector_stage(scope, stage, number)
        )
        body = _between_events(body, links, number)
        for product in () if isinstance(stage, CubeStage) else stage.feeds:
            write_feeds(scope, body, product)
        decorator = "pl.pipeline.stage" if is_pipelined(design) else None
        with _section(calls, is_cube):
            calls.do(scope.define(stage.name, stage.summary, body, decorator))
    counts_tasks = "task" in scope.free_names(calls)

    code, loops = Code(), write_loops(scope)
    code.extend(loops.before)
    _balance_free_slots(code, balanced, "set", "Every slot starts free.")
    if counts_tasks:
        code.assign("task", 0)
    before, after = loops.per_group or (Code(), Code())
    with code.loop("group", 0, GROUPS.name) if loops.per_group else code.block(None):
        code.extend(before)
        with code.loop("work", *loops.bounds):
            _write_work(scope, code, loops, calls, counts_tasks)
        code.extend(after)
    _balance_free_slots(code, balanced, "wait", "Leave every counter at 0.")
    return code


def _write_work(scope: Scope, code: Code, loops: Loops, calls: Code, counts_tasks: bool) -> None:
    design = scope.design
    code.extend(loops.per_work)
    if design.prologue:
        filling = Code()
        filling.do(write_prologue(scope, design.prologue))
        with _section(code, on_cube=False):
            code.extend(_between_events(filling, [_PROLOGUE], _PROLOGUE.producer))
        with _section(code, on_cube=True):
            _PROLOGUE.event(code, "wait", producing=False)
    with code.loop("step", 0, "steps") if loops.per_step else code.block(None):
        code.extend(loops.per_step or Code())
        code.extend(calls)
        if counts_tasks:
            code.assign("task", "task + 1")
    if design.prologue:
        with _section(code, on_cube=True):
            _PROLOGUE.event(code, "set", producing=False)


def _between_events(body: Code, links: Sequence[Link], stage: int) -> Code:
    code, touching = Code(), [link for link in links if stage - link.producer in (0, 1)]
    for link in touching:
        link.event(code, "wait", link.producer == stage)
    code.extend(body)
    for link in touching:
        link.event(code, "set", link.producer == stage)
    return code


def _balance_free_slots(code: Code, links: Sequence[Link], action: str, comment: str) -> None:
    """Before the loops each consumer signals its slots, and after them each producer waits for them."""
    if not links:
        return
    code.comment()
    code.comment(comment)
    producing = action == "wait"
    for on_cube in (True, False):
        own = [link for link in links if link.to_vector == (on_cube == producing)]
        with _section(code, on_cube) if own else code.block(None):
            for link in own:
                for _ in range(link.slots):
                    link.event(code, action, producing)
    code.comment()
