"""C++ for a vector function that only widens codes for the cube, and so need not run until they are used.

It is built twice. One version stores its tile, when something needs the bytes. In the other, for a product
with one row, each store becomes a multiply-add, and the tile is never made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import Array, Body, Op, TileRef, VectorFunction
from pto_inductor.ir.ops.common import tile_ref
from pto_inductor.ir.ops.vf.addressing import assigned, variables
from pto_inductor.ir.types import DType, Layout
from pto_inductor.targets.cpu.code import ELEMENT_TYPES, expression, literal, mentions, name_of
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.storage import MOST_DEFERRED_INPUTS, Storage
from pto_inductor.targets.cpu.vector.affine import emit_affine
from pto_inductor.targets.cpu.vector.function import Function, WindowKey, simplified, window_key
from pto_inductor.targets.cpu.vector.passes import weave_while_storing
from pto_inductor.targets.cpu.vector.runs import Run, is_transfer, moved_bytes, width
from pto_inductor.targets.cpu.vector.strip import WORD, Strip, stored_lanes
from pto_inductor.targets.cpu.vector.versions import Reach

# The widths of the stores that can be multiplied instead.
_WIDTHS = {DType.FP32: (4,), DType.FP16: (2, 4), DType.BF16: (2, 4)}


def _transfers(body: Body, form: str) -> list[Op]:
    return [
        op for op in nodes.walk(body) if isinstance(op, Op) and is_transfer(op) and op.record.form == form
    ]


def _tiles(ops: list[Op]) -> dict[WindowKey, TileRef]:
    return {window_key(op): tile_ref(op, "tile") for op in ops}


def can_defer(context: Context, function: VectorFunction) -> bool:
    """Whether it reads codes, and changes nothing but one tile of floats that L1 refers to."""
    body, layouts = simplified(function), context.layouts
    stores, inputs = _transfers(body, "vf.store"), _tiles(_transfers(body, "vf.load")).values()
    if len(_tiles(stores)) != 1 or len(inputs) > MOST_DEFERRED_INPUTS:
        return False
    tile, changed, own = (
        tile_ref(stores[0], "tile"),
        assigned(function.body),
        Counter(mentions(function.body)),
    )
    storages = layouts.storages_of(tile)
    return (
        any(each.type.dtype.bits <= 8 for each in inputs)
        and storages <= layouts.lent
        and tile.type.layout is Layout.ND
        and all(width(op) in _WIDTHS.get(tile.type.dtype, ()) for op in stores)
        and all(op.options["dist"].lane_bytes == WORD for op in stores if width(op) != WORD)
        and layouts.stands_alone(tile)
        and not any(storages & layouts.storages_of(each) for each in inputs)
        and not any(changed.intersection(variables(each.index)) for each in (tile, *inputs))
        and not any(isinstance(variable, Array) for variable in own)
        and all(own[variable] == context.mentions[variable] for variable in changed)
    )


def _streamed(context: Context, body: Body) -> dict[WindowKey, int]:
    """The tiles of codes whose loads may all stay within a row, and how many bytes those take."""
    loads, found = _transfers(body, "vf.load"), {}
    for key, tile in _tiles(loads).items():
        size, *others = {moved_bytes(op) for op in loads if window_key(op) == key}
        is_plain = tile.type.layout is Layout.ND and context.layouts.stands_alone(tile)
        if is_plain and tile.type.dtype.bits <= 8 and size and not others and _row_bytes(tile) % size == 0:
            found[key] = size
    return found


def _elements(store: Op) -> list[tuple[Any, int]]:
    """The register and the byte of each of the neighbouring elements that one word stands for."""
    if "src1" in store.operands:
        return [(store.operands[name], 0) for name in ("src", "src1")]
    size = tile_ref(store, "tile").type.dtype.bits // 8
    return [(store.operands["src"], byte) for byte in range(0, width(store) or 0, size)]


def _row_bytes(tile: TileRef) -> int:
    return tile.type.bytes // tile.type.shape[0]


def streamed_storages(context: Context, body: Body) -> Iterator[Storage]:
    for function in nodes.walk(body):
        if isinstance(function, VectorFunction) and can_defer(context, function):
            for slots, _ in _streamed(context, simplified(function)):
                yield from (context.layouts.storage_of[slot] for slot in slots)


def emit_deferred(context: Context, function: VectorFunction) -> None:
    code, body = context.code, simplified(function)
    stores, inputs = _transfers(body, "vf.store"), _tiles(_transfers(body, "vf.load"))
    tile, stored = tile_ref(stores[0], "tile"), window_key(stores[0])
    given = [name_of(variable) for variable in dict.fromkeys(mentions(function.body))]
    captures = ", ".join(["=", *(f"given_{name} = {name}" for name in given)])

    def emit(writer: type[Function], body: Body, destination: str) -> None:
        instance = writer(context, body, {})
        instance.emit_scalars(function, "given_")
        instance.emit_ops(
            {**{key: code.let("tile", each) for key, each in windows.items()}, stored: destination}
        )

    code.blame(function)
    with code.block():
        slots, windows, streamed = [], {}, _streamed(context, body)
        for key, each in inputs.items():
            slots.append(f"SLOTS[{context.slot(each)}]")
            if key in streamed:
                type_, held = f"SourceWindow<{_row_bytes(each)}, {streamed[key]}>", f"buffer_of({slots[-1]})"
            else:
                type_, held = "Window", f"reading({slots[-1]}, half_index())"
            windows[key] = f"{type_}{{block, {code.let('input', held)}, {each.type.bytes}}}"
        with code.block(f"auto store = [{captures}](char* to, const char* old)", ";"):
            fresh = code.let("tile", f"FreshWindow{{{{block, to, {tile.type.bytes}}}, old, 0}}")
            emit(Function, body, fresh)
            code.line(f"{fresh}.close();")
        with code.block(f"auto multiply = [{captures}](const DotRequest& request)", ";"):
            with code.block():
                Function(context, body, {}).emit_scalars(function, "given_")
                named = {key: code.let("tile", each) for key, each in windows.items()}
                emit_affine(code, function, named, streamed)
            woven = weave_while_storing(body) if tile.type.dtype is DType.FP32 else body
            has_pairs = any(len(_elements(op)) > 1 for op in _transfers(woven, "vf.store"))
            arguments = f"{ELEMENT_TYPES[tile.type.dtype]}, {_row_bytes(tile)}, {literal(has_pairs)}"
            code.line(f"Dots<{arguments}>::Split split;")
            code.line(f"Dots<{arguments}> dots(request, split);")
            emit(_Multiplier, woven, "dots")
            code.line("return dots.is_complete();")
        code.call("defer", f"SLOTS[{context.slot(tile)}]", "store", "multiply", f"{{{', '.join(slots)}}}")


class _Multiplier(Function):
    """It gives up at a tail, or at a store out of order. Then the tile is made after all."""

    def emit_loop(self, loop: nodes.For) -> None:
        self.emit_control(loop, Reach.ANY)

    def emit_run(self, run: Run, reach: Reach | None) -> None:
        code, versions, ops = self.code, self.versions, self.computed(run.ops)
        self.emit_prelude(run)
        if tails := versions.tails(ops):
            code.line(f"{versions.if_full(tails)} {{}} else return false;")
        columns = {}
        for op in (op for op in ops if op.record.form == "vf.store"):
            columns[op] = code.name("column")
            code.line(f"i64 {columns[op]};")
            offset, size = self.prepared.places[op][1], moved_bytes(op)
            if "tile1" in op.operands:
                code.line(
                    f"if ({expression(tile_ref(op, 'tile1').byte_offset)} != {offset} + {size}) return false;"
                )
                size *= 2
            claim = f"dots.claim<{size}>({offset}, {columns[op]})"
            code.line(f"if (!{claim}) return false;")
        if ops:
            versions.in_groups(ops, lambda strip, op: self._multiply(strip, op, columns))
        if columns:
            code.line("if (!dots.proceed()) return false;")

    def _multiply(self, strip: Strip, op: Op, columns: Mapping[Op, str]) -> None:
        if stored_lanes(strip, op)[1] is not True:
            self.code.line("return false;")
        dtype, factors = tile_ref(op, "tile").type.dtype, []
        for source, byte in _elements(op):
            known = strip.read(source).numbers.get(byte)
            unrounded = known.unrounded if known and known.dtype is dtype else None
            factors.append(
                f"bfloat_or_nan({unrounded})" if unrounded else strip.lanes(op, source, dtype, byte)
            )
        self.code.call("dots.add", columns[op], "s", *factors)
