"""A kernel as one C++ file.

Each side's share of the body becomes a resumable function. One thread runs a block's cores in turn: it
switches where a core would wait for an event, and after every stage of an auto pipeline.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pto_inductor.chip import VECTOR_CORES_PER_BLOCK
from pto_inductor.errors import Span
from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import Array, Assign, Body, Kernel, Op, Pointer, Statement, TensorRef, TileRef, Var
from pto_inductor.ir.ops import primitives
from pto_inductor.ir.ops.common import scalar_list, tile_ref
from pto_inductor.ir.ops.enums import AtomicType, CrossCoreSyncMode
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.rewrite import rewrite
from pto_inductor.ir.scalars import cast
from pto_inductor.ir.types import DType, Layout, Side
from pto_inductor.targets.cpu import tile_ops, transfers
from pto_inductor.targets.cpu.code import (
    Code,
    emit_assign,
    emit_control,
    expression,
    literal,
    mentions,
    name_of,
    scalar_type,
    unsupported,
)
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.storage import Layouts
from pto_inductor.targets.cpu.vector.deferred import can_defer, emit_deferred, streamed_storages
from pto_inductor.targets.cpu.vector.function import emit_function

# A core runs its ops in program order, which is all that these can ask for.
_ORDERING = ("set_flag", "wait_flag", "barrier", "mutex_lock", "mutex_unlock", "hint")
_CUBE, _VECTORS = 0b001, 0b110


@dataclass(frozen=True)
class Program:
    source: str
    sites: list[tuple[str, Span]]  # an op's name and its line, by the number that a failure gives
    updates_tensors: bool  # whether a second run could read what the first one wrote


def translate(kernel: Kernel) -> Program:
    body = rewrite(kernel.body, lambda node: tuple(primitives(node)) if isinstance(node, Op) else (node,))
    ops = [statement for statement in nodes.walk(body) if isinstance(statement, Op)]
    pointers = [param for param in kernel.params if isinstance(param, Pointer)]
    numbers = {pointer: number for number, pointer in enumerate(pointers)}
    context = Context(Code(), Layouts(ops), numbers, Counter(mentions(body)))
    context = replace(context, streamed=frozenset(streamed_storages(context, body)))
    read, stored = (
        {pointer for op in ops for pointer in _pointers(op, kind)} for kind in (Access.READ, Access.WRITE)
    )
    sides, code = kernel.sides or {Side.VECTOR}, context.code

    code.line('#include "core.h"')
    with code.block("namespace pto"):
        with code.block("namespace"):
            _emit_tables(context, [pointer in stored for pointer in pointers])
            for name, side in (("Cube", Side.CUBE), ("VectorCore", Side.VECTOR)):
                _Core(context, side).emit(name, kernel, _project(body, side) if side in sides else ())
        vectors = 0 if Side.VECTOR not in sides else VECTOR_CORES_PER_BLOCK if Side.CUBE in sides else 1
        run = f"run_block<Cube, VectorCore, {literal(Side.CUBE in sides)}, {vectors}>"
        tables = f"STORAGES, {len(context.layouts.storages)}, WRITTEN, {len(pointers)}"
        code.line(f"EXPORT const Program pto_program = {{{run}, {tables}}};")
    return Program("\n".join(code.lines) + "\n", code.sites, bool(read & stored))


def _pointers(op: Op, access: Access) -> Iterator[Pointer]:
    adds = op.options.get("atomic") is AtomicType.AtomicAdd
    for param in op.record.params:
        tensor = op.operands.get(param.name)
        if isinstance(tensor, TensorRef) and (adds or param.access in (access, Access.UPDATE)):
            yield tensor.pointer


def _emit_tables(context: Context, is_written: list[bool]) -> None:
    """Each ends in an empty entry, since C++ has no empty arrays."""
    code, layouts = context.code, context.layouts
    with code.block("constexpr Storage STORAGES[] =", ";"):
        for storage in layouts.storages:
            near = layouts.overlapping(storage)
            fields = (storage.begin, storage.end, near[0], near[-1], *storage.shape, storage.fractal_columns)
            code.line(
                f"{{Storage::{storage.kind.name}, {', '.join(map(str, fields))}, Format::{storage.format}}},"
            )
        code.line("{},")
    with code.block("constexpr Slot SLOTS[] =", ";"):
        for slot in layouts.slots:
            storage, type_ = layouts.storage_of[slot], slot.type
            rows, cols = (
                valid if valid > 0 else size
                for valid, size in zip(type_.valid_shape, type_.shape, strict=True)
            )
            place = f"{layouts.storages[storage]}, {slot.address - storage.begin}"
            code.line(f"{{{place}, {{{rows}, {cols}}}}},  // {slot.name}")
        code.line("{},")
    code.line(f"constexpr bool WRITTEN[] = {{{', '.join(map(literal, [*is_written, False]))}}};")


def _project(body: Body, side: Side) -> Body:
    """What one side runs. A stage of the other side stays, empty, as the place to wait for it."""

    def project(statement: Statement) -> Body:
        if isinstance(statement, nodes.Section):
            stages = (inner for inner in nodes.walk(statement.body) if isinstance(inner, nodes.Stage))
            return (
                statement.body
                if statement.side is side
                else tuple(replace(s, inputs=(), body=()) for s in stages)
            )
        if isinstance(statement, nodes.Stage):
            inputs = (Assign(variable, value, statement.span) for variable, value in statement.inputs)
            return (replace(statement, inputs=(), body=(*inputs, *statement.body)),)
        return () if isinstance(statement, Op) and statement.record.form in _ORDERING else (statement,)

    return rewrite(body, project)


class _Core:
    def __init__(self, context: Context, side: Side) -> None:
        self.context, self.code, self.side = context, context.code, side
        self.waits = 0

    def emit(self, name: str, kernel: Kernel, body: Body) -> None:
        code, variables = self.code, dict.fromkeys(mentions(body))
        with code.block(f"struct {name} : Core", ";"):
            for variable in variables:
                length = f"[{variable.length}]" if isinstance(variable, Array) else ""
                code.line(f"{scalar_type(variable.dtype)} {name_of(variable)}{length} = {{}};")
            slots = len(self.context.layouts.slots)
            code.line(f"Shape valid[{slots + 1}] = {{}};")
            with code.block("NOINLINE bool resume()"), code.block("switch (resume_at)"):
                code.line("default:")
                code.line(f"for (int i = 0; i < {slots}; i++) valid[i] = SLOTS[i].initial;")
                self._emit_arguments(kernel, set(variables))
                self._emit_body(body)
                code.line("return true;")

    def _emit_arguments(self, kernel: Kernel, used: set[Var | Array]) -> None:
        word = 0
        for param in kernel.params:
            if isinstance(param, Pointer):
                continue
            length = param.length if isinstance(param, Array) else 1
            if param in used:
                value = f"read<{'double' if param.dtype.is_float else 'i64'}>(block.scalars + {word} + i)"
                target = name_of(param) + ("[i]" if isinstance(param, Array) else "")
                self.code.line(f"for (int i = 0; i < {length}; i++) {target} = {value};")
            word += length

    def _emit_body(self, body: Body) -> None:
        pending = list(reversed(body))
        while pending:
            statement = pending[-1]
            if isinstance(statement, Op) and statement.record.form in tile_ops.ROW_FORMS:
                self._emit_row_loop(pending)
            elif isinstance(statement, nodes.VectorFunction) and can_defer(self.context, statement):
                emit_deferred(self.context, statement)
                pending.pop()
            elif isinstance(statement, nodes.VectorFunction):
                emit_function(self.context, statement, reversed(pending[:-1]))
                pending.pop()
            else:
                self._emit_statement(pending.pop())

    def _emit_row_loop(self, pending: list[Statement]) -> None:
        """Takes statements for as long as they fit one loop. Those that touch no element go ahead of it."""
        with self.code.block():
            loop = tile_ops.RowLoop(self.context)
            while pending:
                statement = pending[-1]
                if isinstance(statement, Op) and loop.accepts(statement):
                    loop.add(statement)
                elif isinstance(statement, Assign) or (
                    isinstance(statement, Op) and statement.record.form == "set_validshape"
                ):
                    self._emit_statement(statement)
                else:
                    break
                pending.pop()
            loop.emit()

    def _emit_statement(self, statement: Statement) -> None:
        code = self.code
        if isinstance(statement, Assign):
            emit_assign(code, statement)
        elif isinstance(statement, nodes.If | nodes.For | nodes.While):
            emit_control(code, statement, self._emit_body)
        elif isinstance(statement, nodes.Jump):
            code.line("return true;" if statement.kind == "return" else f"{statement.kind};")
        elif isinstance(statement, nodes.Stage):
            self._emit_body(statement.body)
            code.line("pass_stage();")
            self._emit_wait(statement, "all_passed_stage()")
        elif isinstance(statement, Op):
            self._emit_op(statement)

    def _emit_wait(self, statement: Statement, condition: str) -> None:
        self.waits += 1
        self.code.line(f"resume_at = {self.waits}; [[fallthrough]]; case {self.waits}:")
        self.code.blame(statement)
        self.code.line(f"if (!{condition}) return false;")

    def _partners(self, op: Op) -> str:
        mode = op.options["sync_mode"]
        if mode is CrossCoreSyncMode.INTRA_BLOCK:
            return str(_VECTORS if self.side is Side.CUBE else _CUBE)
        if mode is not CrossCoreSyncMode.INTER_SUBBLOCK or self.side is Side.CUBE:
            unsupported(op, f"in the mode {mode.name}")
        return str(_VECTORS)

    def _emit_op(self, op: Op) -> None:
        form = op.record.form
        if form == "wait_cross_core":
            self._emit_wait(op, f"consume({self._partners(op)}, {expression(op.operands['event_id'])})")
            return
        self.code.blame(op)
        if form == "set_cross_core":
            self.code.line(f"signal({self._partners(op)}, {expression(op.operands['event_id'])});")
        elif form in _FORMS:
            with self.code.block():
                _FORMS[form](self.context, op)
        else:
            unsupported(op)


def _set_valid_shape(context: Context, op: Op) -> None:
    tile, (rows, cols) = tile_ref(op, "tile"), map(expression, scalar_list(op, "shape"))
    height, width = tile.type.shape
    context.code.line(f"valid[{context.slot(tile)}] = fitted({rows}, {cols}, {{{height}, {width}}});")


def _get_valid_shape(context: Context, op: Op) -> None:
    slot, axis = context.slot(tile_ref(op, "tile")), "cols" if op.options["axis"] else "rows"
    context.code.line(f"{expression(op.results[0])} = valid[{slot}].{axis};")


def _element(context: Context, op: Op) -> None:
    code, container, sets = context.code, op.operands["container"], op.record.form == "setval"
    assert isinstance(container, TileRef | TensorRef)
    dtype = container.type.dtype if isinstance(container, TileRef) else container.dtype
    size, type_ = dtype.bits // 8, "u8" if dtype is DType.BOOL else scalar_type(dtype)
    offset = f"i64({expression(op.operands['offset'])}) * {size}"
    if container.byte_offset is not None:
        offset += f" + {expression(container.byte_offset)}"
    if isinstance(container, TensorRef):
        address = f"locate({context.tensors[container.pointer]}, {offset}, 0, 1, {size})"
    elif container.type.layout in (Layout.ND, Layout.DN):
        start = f"{'writing' if sets else 'reading'}(SLOTS[{context.slot(container)}], half_index())"
        address = f"{start} + position({offset}, {container.type.bytes - size + 1})"
    else:
        unsupported(op, f"on a tile in {container.type.layout.name}")
    if sets:
        value: Any = op.operands["value"]
        code.call("write", address, f"{type_}({expression(cast(value, dtype))})")
    else:
        code.line(f"{expression(op.results[0])} = read<{type_}>({address});")


_FORMS: dict[str, Callable[[Context, Op], None]] = {
    **transfers.FORMS,
    "transpose": tile_ops.transpose,
    "set_validshape": _set_valid_shape,
    "valid_shape": _get_valid_shape,
    "getval": _element,
    "setval": _element,
}
