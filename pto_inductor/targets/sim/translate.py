"""One side of a kernel as a Python generator, which yields whenever its core has to wait."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

from pto_inductor.errors import KernelError, LimitError, Span
from pto_inductor.ir.nodes import (
    Apply,
    Array,
    Assign,
    Body,
    Element,
    For,
    If,
    Jump,
    Kernel,
    Op,
    Operand,
    Pointer,
    Section,
    Slot,
    Stage,
    Statement,
    TensorRef,
    TileRef,
    Var,
    VectorFunction,
    While,
    walk,
)
from pto_inductor.ir.ops import pipe_of, primitives
from pto_inductor.ir.types import Pipe, Side
from pto_inductor.targets.sim import ops
from pto_inductor.targets.sim.expressions import (
    HELPERS,
    INDEX_FUNCTIONS,
    expression,
    name_of,
    position,
    scalar_value,
    wrapped,
)
from pto_inductor.targets.sim.memory import Tensor
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.signs import watch_signs
from pto_inductor.targets.sim.simt import thread_launch

STEP_LIMIT = 2**22  # loop iterations of one core in one launch
_POLL_INTERVAL = 1024


def _too_long(span: Span) -> KernelError:
    message = f"a core would run more than {STEP_LIMIT:,} loop iterations, which is the simulator's limit"
    hint = "check the loop's bounds and step: to an unsigned counter, a negative bound is a huge one"
    return LimitError(message, span, hint)


def _counter(start: int, stop: int, step: int, span: Span, may_jump: bool) -> Iterable[int]:
    if start >= stop:
        return ()
    if step < 0:
        raise KernelError(
            f"a loop's step must be positive, not {step}", span, "count up, and compute the index"
        )
    if not may_jump and (not step or (stop - start) // step > STEP_LIMIT):
        raise _too_long(span)
    return range(start, stop, step) if step else itertools.repeat(start)


class Program:
    """Holds no state of any launch, so that threads can share it."""

    def __init__(self, kernel: Kernel, side: Side, writer_type: type[Writer] | None = None) -> None:
        if writer_type is None:
            kernel = replace(kernel, body=watch_signs(kernel.body))
        writer = (writer_type or Writer)(kernel, side)
        self._spans = [span for _, span in writer.lines]
        writer.names.update(spans=self._spans, warned=set())
        try:
            code = compile(
                "\n".join(text for text, _ in writer.lines), f"<simulated {side.value} core>", "exec"
            )
        except (SyntaxError, RecursionError, MemoryError):
            raise LimitError(
                "the kernel nests too deeply to simulate: Python allows 20 loops", kernel.span
            ) from None
        exec(code, writer.names)
        self._function = writer.names["program"]

    def run(self, core: Any, indices: Sequence[int], arguments: Sequence[Any]) -> Iterator[None]:
        try:
            yield from self._function(core, *indices, *arguments)
        except KernelError as error:
            error.span = error.span or self._span(error.__traceback__)
            raise

    def _span(self, traceback: TracebackType | None) -> Span | None:
        while traceback and traceback.tb_frame.f_code is not self._function.__code__:
            traceback = traceback.tb_next
        return self._spans[traceback.tb_lineno - 1] if traceback else None


class Writer:
    """The timing model writes the same control flow, with ops of its own."""

    READS = "core.launch.scalar_reads[core.block.index, core.number]"

    def __init__(self, kernel: Kernel, side: Side) -> None:
        self.names: dict[str, Any] = {**HELPERS, "Tensor": Tensor, "counter": _counter, "too_long": _too_long}
        self.lines: list[tuple[str, Span]] = []
        self._side = side
        self._depth = 1
        self._variables: dict[str, Var | Array] = {}
        self._groups: dict[tuple[Slot, ...], str] = {}
        self._body(kernel.body, kernel.span)
        params = [f"p_{each.name}" if isinstance(each, Pointer) else name_of(each) for each in kernel.params]
        setup = [
            "steps = 0",
            f"reads = {self.READS}",
            "yield from ()",
        ]
        setup += [f"{name} = core.tiles({self._bind(slots)})" for slots, name in self._groups.items()]
        for name, variable in self._variables.items():
            zero = self._bind(scalar_value(0, variable.dtype))
            if isinstance(variable, Array):
                setup.append(
                    f"{name} = list({name})" if name in params else f"{name} = [{zero}] * {variable.length}"
                )
            elif name not in params:
                setup.append(f"{name} = {zero}")
        header = f"def program({', '.join(('core', *INDEX_FUNCTIONS, *params))}):"
        self.lines[:0] = [(text, kernel.span) for text in (header, *(f" {line}" for line in setup))]

    def _bind(self, value: object) -> str:
        name = f"k{len(self.names)}"
        self.names[name] = value
        return name

    def _emit(self, text: str, span: Span) -> None:
        self.lines.append((" " * self._depth + text, span))

    def _body(self, body: Body, span: Span) -> None:
        count = len(self.lines)
        for statement in body:
            self._statement(statement)
        if len(self.lines) == count:
            self._emit("pass", span)

    def _nested(self, header: str, body: Body, span: Span, first: Sequence[str] = ()) -> None:
        self._emit(header, span)
        self._depth += 1
        for text in first:
            self._emit(text, span)
        self._body(body, span)
        self._depth -= 1

    def _statement(self, statement: Statement) -> None:
        span = statement.span
        if isinstance(statement, Assign):
            self._emit(f"{self._value(statement.target)} = {self._value(statement.value)}", span)
        elif isinstance(statement, Op):
            for primitive in primitives(statement):
                self._op(primitive, statement)
        elif isinstance(statement, VectorFunction):
            run, inputs = (thread_launch if statement.threads else ops.vector_function)(statement)
            core = self._core_at(Site(statement.name, span, Pipe.V), statement.locks)
            self._emit(f"{self._bind(run)}({core}, {self._value(inputs)})", span)
            self._emit("if core.backlog: yield", span)
        elif isinstance(statement, If):
            self._branches(statement)
        elif isinstance(statement, For | While):
            self._loop(statement)
        elif isinstance(statement, Jump):
            self._emit(statement.kind, span)
        elif isinstance(statement, Stage):
            self._body((*(Assign(*binding, span) for binding in statement.inputs), *statement.body), span)
        elif isinstance(statement, Section) and statement.side is self._side:
            self._body(statement.body, span)

    def _branches(self, branch: If) -> None:
        self._nested(f"if {self._value(branch.condition)}:", branch.then, branch.span)
        while len(branch.otherwise) == 1 and isinstance(branch.otherwise[0], If):
            branch = branch.otherwise[0]
            self._nested(f"elif {self._value(branch.condition)}:", branch.then, branch.span)
        if branch.otherwise:
            self._nested("else:", branch.otherwise, branch.span)

    def _loop(self, loop: For | While) -> None:
        span = self._bind(loop.span)
        first = ["steps += 1", f"if steps > {STEP_LIMIT}: raise too_long({span})"]
        if isinstance(loop, For):
            bounds = ", ".join(
                wrapped(self._value(each), loop.var.dtype) for each in (loop.start, loop.stop, loop.step)
            )
            may_jump = any(isinstance(each, Jump) for each in walk(loop.body))
            header = f"for {self._value(loop.var)} in counter({bounds}, {span}, {may_jump}):"
        else:
            header = f"while {self._value(loop.condition)}:"
            first.append(f"if not steps % {_POLL_INTERVAL}: core.polling = True; yield")
        self._nested(header, loop.body, loop.span, first)

    def _core_at(self, site: Site, locks: tuple[TileRef, ...]) -> str:
        mutexes = " + ".join(f"{self._slot(tile)}.mutex_ids" for tile in locks)
        return f"core.at({self._bind(site)}, {mutexes})"

    def _op(self, op: Op, written: Op) -> None:
        span, pipe = op.span, pipe_of(op)
        executor = ops.EXECUTORS.get(op.record.form)
        if executor is None:
            raise KernelError(f"the simulator cannot run `{op.record.name}` here", span)
        core = self._core_at(Site(written.record.name, span, pipe), written.locks)
        operands = "".join(f", {name}={self._value(value)}" for name, value in op.operands.items())
        self._emit(f"{self._bind(executor(op))}({core}{operands})", span)
        if pipe or op.record.form == "dump":
            self._emit("if core.backlog: yield", span)
        results = op.operands["struct_var"] if op.record.form == "ssbuf_load" else written.results
        if results and pipe is Pipe.V:
            self._emit("while core.lane.queue: yield", span)
        if results:
            self._emit(f"{self._value(results)} = core.results; reads += core.results", span)  # type: ignore[arg-type]

    def _slot(self, tile: TileRef) -> str:
        group = self._groups.setdefault(tile.slots, f"g{len(self._groups)}")
        self._note_variables(tile.index)
        return f"{group}[{position(tile.index, len(tile.slots), f'the group of `{tile.slots[0].label}`')}]"

    def _value(self, operand: Operand | Array) -> str:
        if isinstance(operand, Array):
            self._variables[name_of(operand)] = operand
            return f"tuple({name_of(operand)})"
        if isinstance(operand, tuple):
            return f"({''.join(f'{self._value(each)}, ' for each in operand)})"
        if isinstance(operand, TileRef):
            moved = "" if operand.byte_offset is None else f".at({self._value(operand.byte_offset)})"
            return self._slot(operand) + moved
        if isinstance(operand, TensorRef):
            sizes = ", ".join(map(self._value, (operand.shape, operand.strides)))
            offset, dtype = self._value(operand.byte_offset), self._bind(operand.dtype)
            return f"Tensor(p_{operand.pointer.name}, {offset}, {dtype}, {sizes})"
        self._note_variables(operand)
        return expression(operand)  # type: ignore[arg-type]

    def _note_variables(self, value: Operand) -> None:
        if isinstance(value, Var):
            self._variables[name_of(value)] = value
        elif isinstance(value, Element):
            self._variables[name_of(value.array)] = value.array
            self._note_variables(value.index)
        elif isinstance(value, Apply):
            for argument in value.args:
                self._note_variables(argument)
