"""Expands the auto pipeline into ordinary loops, saved arguments and cross-core events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pto_inductor.errors import Span
from pto_inductor.ir import scalars
from pto_inductor.ir.names import Names
from pto_inductor.ir.nodes import (
    Array,
    Assign,
    Body,
    Element,
    For,
    If,
    Kernel,
    Op,
    Scalar,
    Section,
    Statement,
    Var,
    walk,
)
from pto_inductor.ir.ops import OPS
from pto_inductor.ir.ops.record import Kind
from pto_inductor.ir.rewrite import assigned_by, variables_read
from pto_inductor.ir.scalars import ONE, ZERO, binary, integer
from pto_inductor.ir.stages import Event, Pipeline, Step, find_pipelines
from pto_inductor.ir.types import DType, Pipe, Side


def expand_pipeline(kernel: Kernel) -> Kernel:
    """The same kernel with no `Stage` left."""
    if not kernel.preloads:
        return kernel
    used = {each.name for node in walk(kernel.body) for each in (*variables_read(node), *assigned_by(node))}
    names = Names(used | {param.name for param in kernel.params} | {group.name for group in kernel.groups})
    pipelines = {id(pipeline.outermost): pipeline for pipeline in find_pipelines(kernel)}
    body: list[Statement] = []
    for statement in kernel.body:
        pipeline = pipelines.pop(id(statement), None)
        body += _Expansion(pipeline, names, kernel.revision.counter).statements() if pipeline else [statement]
        if pipeline and pipelines:
            body.append(_op("system.sync_all", statement.span))
    return replace(kernel, body=tuple(body), preloads=())


def _op(name: str, span: Span, *operands: Scalar, **options: object) -> Op:
    record = OPS[name]
    defaults = {param.name: param.default for param in record.params if Kind.OPTION in param.kinds}
    names = (param.name for param in record.params if Kind.OPTION not in param.kinds)
    return Op(record, dict(zip(names, operands, strict=False)), defaults | options, span)


def _signal(name: str, event: Event, pipe: Pipe, task: Scalar, span: Span) -> Op:
    slot = binary("%", task, integer(len(event.ids)))
    ids = [integer(each) for each in event.ids]
    return _op(f"system.{name}_cross_core", span, scalars.choose(slot, ids), pipe=pipe)


class _Expansion:
    """In beat `t` each stage runs task `t - delay`. Extra beats after the loops finish the last tasks."""

    def __init__(self, pipeline: Pipeline, names: Names, counter: DType) -> None:
        self.pipeline = pipeline
        self.span = pipeline.loop.span
        self.tasks = Var(names.fresh("tasks"), DType.INT64)  # how many have been started
        self.beat = Var(names.fresh("beat"), counter)
        self.rings = {
            variable: Array(names.fresh(f"saved_{variable.name}"), variable.dtype, step.delay + 1)
            for step in pipeline.steps
            for variable, _ in step.call.inputs
            if step.delay
        }

    def statements(self) -> list[Statement]:
        events = self.pipeline.events
        # A slot is free before its first use, and every signal must be consumed before the kernel ends.
        first_sets = (
            (event.setter.side, _signal("set", event, event.set_pipe, integer(task), self.span))
            for event in events
            for task in range(event.lead)
        )
        last_waits = (
            (event.waiter.side, _signal("wait", event, event.wait_pipe, integer(task), self.span))
            for event in events
            for task in range(event.lead)
        )
        return [
            Assign(self.tasks, ZERO, self.span),
            *self._sections(first_sets),
            self._nest(self.pipeline.outermost),
            *self._drain(),
            *self._sections(last_waits),
        ]

    def _sections(self, ops: Iterable[tuple[Side, Op]]) -> list[Section]:
        by_side: dict[Side, list[Op]] = {}
        for side, op in ops:
            by_side.setdefault(side, []).append(op)
        return [Section(side, tuple(body), self.span) for side, body in by_side.items()]

    def _nest(self, statement: Statement) -> Statement:
        if not isinstance(statement, For):
            return statement
        if statement is not self.pipeline.loop:
            return replace(statement, body=tuple(map(self._nest, statement.body)))
        steps = {id(step.section): step for step in self.pipeline.steps}
        body = [self._in_loop(steps[id(inner)]) if id(inner) in steps else inner for inner in statement.body]
        return replace(statement, body=(*body, Assign(self.tasks, binary("+", self.tasks, ONE), self.span)))

    def _saved(self, variable: Var, task: Scalar) -> Element:
        ring = self.rings[variable]
        return Element(ring, binary("%", task, integer(ring.length)), ring.dtype)

    def _in_loop(self, step: Step) -> Section:
        before, _ = _around(step)
        span = step.call.span
        if not step.delay:
            inputs = (Assign(variable, value, span) for variable, value in step.call.inputs)
            return replace(step.section, body=(*before, *inputs, *self._run(step, self.tasks)))
        saves = (
            Assign(self._saved(variable, self.tasks), value, span) for variable, value in step.call.inputs
        )
        return replace(step.section, body=(*before, *saves, self._delayed(step, self.tasks, None)))

    def _delayed(self, step: Step, beat: Scalar, end: Scalar | None) -> If:
        task, span = binary("-", beat, integer(step.delay)), step.call.span
        exists = binary(">=", beat, integer(step.delay))
        if end is not None:
            exists = scalars.logical("and", exists, binary("<", task, end))
        inputs = (Assign(variable, self._saved(variable, task), span) for variable, _ in step.call.inputs)
        return If(exists, (*inputs, *self._run(step, task)), (), span)

    def _run(self, step: Step, task: Scalar) -> Iterator[Statement]:
        events, span = self.pipeline.events, step.call.span
        yield from (
            _signal("wait", event, event.wait_pipe, task, span) for event in events if event.waiter is step
        )
        yield from step.call.body
        yield from _around(step)[1]
        yield from (
            _signal("set", event, event.set_pipe, task, span) for event in events if event.setter is step
        )

    def _drain(self) -> Sequence[Statement]:
        late = [step for step in self.pipeline.steps if step.delay]
        if not late:
            return ()
        beat = binary("+", self.tasks, scalars.signed(self.beat))
        body = tuple(replace(step.section, body=(self._delayed(step, beat, self.tasks),)) for step in late)
        start, stop, step_size = (scalars.constant(n, self.beat.dtype) for n in (0, late[-1].delay, 1))
        return (For(self.beat, start, stop, step_size, body, self.span),)


def _around(step: Step) -> tuple[Body, Body]:
    """The statements of a stage's section before and after the call."""
    body = step.section.body
    index = next(index for index, statement in enumerate(body) if statement is step.call)
    return body[:index], body[index + 1 :]
