"""A kernel's control flow as Python, with no data: its ops only tell a core what they would cost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from pto_inductor import chip
from pto_inductor.ir.nodes import (
    Body,
    Kernel,
    Op,
    Pointer,
    Scalar,
    Section,
    Slot,
    Statement,
    TensorRef,
    TileRef,
    Var,
    VectorFunction,
    walk,
)
from pto_inductor.ir.ops import pipe_of, primitives
from pto_inductor.ir.ops.common import scalar_list, tile_ref
from pto_inductor.ir.ops.movement import copy_axes, copy_operands, is_mx_scale
from pto_inductor.ir.ops.record import OpRecord
from pto_inductor.ir.rewrite import prune, rewrite, tiles_of
from pto_inductor.ir.scalars import ZERO, binary, cast, integer
from pto_inductor.ir.types import DType, Layout, Pipe, Side, Space
from pto_inductor.targets.sim.expressions import scalar_value
from pto_inductor.targets.sim.memory import Argument
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.timing.costs import cost_of
from pto_inductor.targets.sim.timing.functions import FunctionCost
from pto_inductor.targets.sim.translate import Program, Writer

COPIES = ("load", "store")
SYNCHRONISATION = (
    "set_flag",
    "wait_flag",
    "set_cross_core",
    "wait_cross_core",
    "mutex_lock",
    "mutex_unlock",
    "barrier",
    "sync_all",
)
COUNTED = OpRecord(
    "counted", "Stands for any op of which a survey needs only the number.", "counted", (), None
)
_COPIED_SHAPE = (Var("copied_rows_", DType.INT64), Var("copied_columns_", DType.INT64))


class Tile:
    """All that is left of a slot."""

    __slots__ = ("address", "mutex_ids", "valid")

    def __init__(self, slot: Slot) -> None:
        self.address, self.mutex_ids = slot.address, slot.mutex_ids
        sizes = zip(slot.type.valid_shape, slot.type.shape, strict=True)
        self.valid = tuple(full if size < 0 else size for size, full in sizes)


class DatalessCore:
    """What a program needs of any core. `reads` are the scalars that a real run read from memory."""

    def __init__(self, reads: list[Any]) -> None:
        self.reads = iter(reads)
        self.polling = False
        self._tiles: dict[Slot, Tile] = {}

    def tiles(self, slots: tuple[Slot, ...]) -> list[Tile]:
        return [self._tiles.setdefault(slot, Tile(slot)) for slot in slots]


class MatmulTally(DatalessCore):
    """The cycles that a cube core's matmuls take at its peak, with no rounding up to fractals."""

    cycles = 0.0


class ScalarReader(DatalessCore):
    """Notes what a core reads from those of its tensors that have values. From the others it reads 0."""

    def __init__(self, arguments: Mapping[str, Argument]) -> None:
        super().__init__([])
        self.arguments = arguments
        self.found: list[Any] = []

    def read(self, name: str, dtype: DType, start: int) -> Any:
        argument = self.arguments.get(name)
        if argument is None or argument.memory is None:
            return 0
        return scalar_value(
            np.frombuffer(argument.memory.data, dtype.numpy, 1, argument.start + start)[0].item(), dtype
        )


def copied_tile(op: Op) -> TileRef:
    return tile_ref(op, "dst_tile" if op.record.form == "load" else "src_tile")


def region_of(op: Op, valid: Sequence[Scalar]) -> tuple[Pointer, tuple[Scalar, ...]]:
    """The fields of a `survey.Region`, for a copy whose tile has this valid shape."""
    (type_, tensor), (row_axis, column_axis) = copy_operands(op), copy_axes(op)
    rows, run = valid[:: 1 if row_axis < column_axis else -1]

    if is_mx_scale(type_) and (type_.layout is Layout.NN) == (row_axis < column_axis):
        rows, run = binary("floor_div", rows, integer(2)), binary("*", run, integer(2))  # pairs along K

    def wide(value: Scalar) -> Scalar:
        return cast(value, DType.INT64)

    def in_bytes(elements: Scalar) -> Scalar:
        size = Fraction(tensor.dtype.bits, 8)
        return binary("floor_div", binary("*", elements, integer(size.numerator)), integer(size.denominator))

    first: Scalar = ZERO
    for offset, stride in zip(scalar_list(op, "offsets"), tensor.strides, strict=True):
        first = binary("+", first, binary("*", wide(offset), wide(stride)))
    outer = min(row_axis, column_axis)
    pitch = run if outer < 0 or tensor.layout is Layout.NZ else wide(tensor.strides[outer])
    start = binary("+", wide(tensor.byte_offset), in_bytes(first))
    return tensor.pointer, (start, rows, in_bytes(run), in_bytes(pitch))


def _uses_unit_flag(op: Op) -> bool:
    phase = op.options.get("phase")
    return phase is not None and phase.name != "Unspecified"


class _TimingWriter(Writer):
    READS = "core.reads"

    def _statement(self, statement: Statement) -> None:
        if not isinstance(statement, VectorFunction):
            super()._statement(statement)
            return
        cost, site = FunctionCost(statement), Site(statement.name, statement.span, Pipe.V)
        cycles = f"{self._bind(cost.cycles)}({', '.join(map(self._value, cost.inputs))})"
        self._emit(f"core.compute({self._bind(site)}, {self._mutexes(statement)}, {cycles})", statement.span)

    def _mutexes(self, node: Op | VectorFunction) -> str:
        return " + ".join(f"{self._slot(tile)}.mutex_ids" for tile in node.locks) or "()"

    def _valid(self, op: Op, name: str) -> str:
        return f"{self._slot(tile_ref(op, name))}.valid"

    def _op(self, op: Op, written: Op) -> None:
        form, pipe, span = op.record.form, pipe_of(op), op.span
        results: Any = op.operands["struct_var"] if form == "ssbuf_load" else written.results
        for result in results:
            default = f"{self._valid(op, 'tile')}[{op.options['axis']}]" if form == "valid_shape" else "0"
            self._emit(f"{self._value(result)} = next(reads, {default})", span)
        if form == "counted":
            self._count(op)
        elif form == "set_validshape":
            self._emit(f"{self._valid(op, 'tile')} = {self._value(op.operands['shape'])}", span)
        elif form in SYNCHRONISATION:
            identifier = self._value(op.operands.get("event_id") or op.operands.get("mutex_id") or ZERO)
            site, options = self._bind(Site(op.record.name, span, pipe)), self._bind(op.options)
            self._emit(f"core.{form}({site}, {options}, {identifier})", span)
        elif pipe is not None:
            self._work(op, f"{self._bind(Site(written.record.name, span, pipe))}, {self._mutexes(written)}")

    def _count(self, op: Op) -> None:
        prefix = " " * self._depth + "core.count += "
        earlier = (
            int(self.lines.pop()[0].removeprefix(prefix))
            if self.lines and self.lines[-1][0].startswith(prefix)
            else 0
        )
        self._emit(f"core.count += {earlier + 1}", op.span)

    def _work(self, op: Op, arguments: str) -> None:
        if _uses_unit_flag(op):
            accumulator = next(tile for _, tile in tiles_of(op) if tile.type.space is Space.Acc)
            self._emit(f"core.unit_flag = {self._slot(accumulator)}.address", op.span)
        if op.record.form in COPIES:
            self._copy(op, arguments)
        elif pipe_of(op) is Pipe.S:
            self._emit(f"core.compute({arguments}, {chip.SCALAR_ACCESS_CYCLES})", op.span)
        else:
            names, cycles = cost_of(op)
            shapes = ", ".join(self._valid(op, name) for name in names)
            self._emit(f"core.compute({arguments}, {self._bind(cache(cycles))}({shapes}))", op.span)

    def _copy(self, op: Op, arguments: str) -> None:
        pointer, region = region_of(op, _COPIED_SHAPE)
        self._emit(f"{self._value(_COPIED_SHAPE)} = {self._slot(copied_tile(op))}.valid", op.span)
        self._emit(f"core.copy({arguments}, (p_{pointer.name}, *{self._value(region)}))", op.span)


class _MatmulWriter(_TimingWriter):
    def _count(self, op: Op) -> None:
        pass

    def _work(self, op: Op, arguments: str) -> None:
        if op.record.form == "matmul":
            left, right = self._valid(op, "lhs_tile"), self._valid(op, "rhs_tile")
            peak = chip.CUBE_MACS_PER_CYCLE[tile_ref(op, "lhs_tile").type.dtype.bits]
            self._emit(f"core.cycles += {left}[0] * {left}[1] * {right}[1] / {peak}", op.span)


class _ReadingWriter(_TimingWriter):
    def _op(self, op: Op, written: Op) -> None:
        tensor = op.operands.get("container")
        if op.record.form == "getval" and isinstance(tensor, TensorRef):
            offset = f"{self._value(op.operands['offset'])} * {tensor.dtype.bits // 8}"
            start = f"{self._value(tensor.byte_offset)} + {offset}"
            value = f"core.read({tensor.pointer.name!r}, {self._bind(tensor.dtype)}, {start})"
            self._emit(f"{self._value(written.results[0])} = {value}", op.span)
        elif op.record.form != "counted":
            super()._op(op, written)
        for result in op.operands["struct_var"] if op.record.form == "ssbuf_load" else written.results:  # type: ignore[union-attr]
            self._emit(f"core.found.append({self._value(result)})", op.span)

    def _work(self, op: Op, arguments: str) -> None:
        pass


def _one_side(kernel: Kernel, side: Side) -> Body:
    def keep(statement: Statement) -> Body:
        return () if isinstance(statement, Section) and statement.side is not side else (statement,)

    return rewrite(kernel.body, keep)


def full_program(kernel: Kernel, side: Side) -> Program:
    return Program(replace(kernel, body=prune(_one_side(kernel, side))), side, _TimingWriter)


def survey_program(kernel: Kernel, side: Side) -> Program:
    """Several times faster: it gives the copies to and from global memory, and only counts the other ops."""
    return Program(_thinned(kernel, side, COPIES), side, _TimingWriter)


def reading_program(kernel: Kernel, side: Side) -> Program:
    """For a `ScalarReader`."""
    return Program(_thinned(kernel, side, ()), side, _ReadingWriter)


def matmul_program(kernel: Kernel) -> Program:
    """For a `MatmulTally`."""
    return Program(_thinned(kernel, Side.CUBE, ("matmul",)), Side.CUBE, _MatmulWriter)


def _thinned(kernel: Kernel, side: Side, forms: tuple[str, ...]) -> Kernel:
    """Keeps the ops of these forms, and what they depend on. The others are only counted."""
    body = _one_side(kernel, side)

    def needed(op: Op) -> bool:
        return bool(op.results) or any(part.record.form in (*forms, "ssbuf_load") for part in primitives(op))

    ops = (node for node in walk(body) if isinstance(node, Op) and needed(node))
    sized = {slot for op in ops for _, tile in tiles_of(op) for slot in tile.slots}

    def thinned(node: Statement) -> Body:
        if isinstance(node, Op) and node.record.form == "set_validshape":
            return (node,) if sized.intersection(tile_ref(node, "tile").slots) else ()
        if isinstance(node, Op) and node.record.form in SYNCHRONISATION:
            return ()
        if isinstance(node, Op) and needed(node):
            return (replace(node, locks=()),)
        return (Op(COUNTED, {}, {}, node.span),) if isinstance(node, Op | VectorFunction) else (node,)

    return replace(kernel, body=prune(rewrite(body, thinned)))
