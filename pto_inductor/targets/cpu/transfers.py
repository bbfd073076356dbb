"""C++ for the ops that move whole tiles, and for matmul. The pitches are those of the chip's instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pto_inductor.chip import FRACTAL_ROWS
from pto_inductor.ir.nodes import Op, Scalar, TileRef
from pto_inductor.ir.ops.common import scalar_list, tile_type
from pto_inductor.ir.ops.enums import AccToVecMode, AtomicType
from pto_inductor.ir.ops.movement import copy_axes, copy_operands, is_mx_scale, lands_transposed, merged_axis
from pto_inductor.ir.types import DType, Layout, Pad, Space
from pto_inductor.targets.cpu.code import converted_type, element_type, expression, literal, unsupported
from pto_inductor.targets.cpu.operands import Context, Tile, in_fractals
from pto_inductor.targets.cpu.storage import FORMATS, Kind, in_units

_FRACTALS = (Layout.NZ, Layout.ZN)


@dataclass(frozen=True)
class _Region:
    """The part of a tensor that a load or a store moves: runs of adjacent elements, `pitch` bytes apart."""

    address: str
    pitch: str
    runs: str
    length: str  # in the tile's units
    run_bytes: str


def _region(context: Context, op: Op, tile: Tile, down_columns: bool) -> _Region:
    code, tensor = context.code, copy_operands(op)[1]
    if tensor.layout is not Layout.ND:
        unsupported(op, f"on a tensor in {tensor.layout.name}")
    row_axis, column_axis = copy_axes(op)
    outer, inner = (column_axis, row_axis) if down_columns else (row_axis, column_axis)
    runs, length = (tile.cols, tile.rows) if down_columns else (tile.rows, tile.cols)
    bits = tensor.dtype.bits
    per_unit = tile.type.dtype.bits // tile.ref.type.dtype.bits
    # A tensor of MX scales has an axis of its own for the pairs.
    step, elements = (per_unit, length) if is_mx_scale(tile.ref.type) else (1, f"{length} * {per_unit}")
    extents = {outer: runs, inner: elements}
    strides = {
        axis: code.let("stride", expression(stride), "i64") for axis, stride in enumerate(tensor.strides)
    }
    if row_axis < 0:
        code.refuse_unless(f"{tile.rows} == 1", "it copies several rows of a tensor that has one axis")
        strides[row_axis] = "0"
    terms = []
    for axis, (offset, limit) in enumerate(zip(scalar_list(op, "offsets"), tensor.shape, strict=True)):
        start = code.let("start", expression(offset), "i64")
        limits = f"{extents.get(axis, 1)}, {expression(limit)}, {literal(axis == row_axis > 0)}"
        code.line(f"check_axis({axis}, {start}, {limits});")
        terms.append(f"{start} * {strides[axis]}")
    code.refuse_unless(f"{strides[inner]} == {step} || {length} == 1", "the innermost stride is not 1")
    # A pointer to 4-bit elements steps by whole bytes, so their offsets count pairs.
    first = f"{expression(tensor.byte_offset)} + ({' + '.join(terms)}) * {max(bits // 8, 1)}"
    pitch = code.let("pitch", f"{strides[outer]} * {bits // 8}" if bits > 4 else f"{strides[outer]} >> 1")
    run_bytes = code.let("bytes", f"({length} * {per_unit * bits} + 7) / 8")
    number = context.tensors[tensor.pointer]
    address = code.let("memory", f"locate({number}, {first}, {pitch}, {runs}, {run_bytes})")
    return _Region(address, pitch, runs, length, run_bytes)


def _format(op: Op, tile: Tile) -> str:
    dtype = tile.type.dtype if is_mx_scale(tile.ref.type) else tile.ref.type.dtype
    if dtype not in FORMATS:
        unsupported(op, f"on {dtype.name} for the cube")
    return f"Format::{FORMATS[dtype]}"


def _require_fractals(op: Op, tile: Tile) -> None:
    """One row has the same bytes in ND."""
    if (tile.type.layout, tile.type.shape[0]) != (Layout.ND, 1):
        _require_layout(op, tile, *_FRACTALS)


def _require_layout(op: Op, tile: Tile, *layouts: Layout) -> None:
    if tile.type.layout not in layouts:
        unsupported(op, f"with a {tile.type.space.name} tile in {tile.type.layout.name}")


def _offset(context: Context, op: Op) -> tuple[str, str]:
    if "offset" not in op.operands:
        return "0", "0"
    row, column = (
        context.code.let("offset", expression(value), "i64") for value in scalar_list(op, "offset")
    )
    return row, column


def _part(context: Context, corner: tuple[str, str], rows: str, cols: str, within: tuple[int, int]) -> str:
    """A `Rect` that is known to lie inside a tile of shape `within`."""
    row, column = corner
    inside = (
        f"{row} >= 0 && {column} >= 0 && {row} <= {within[0]} - {rows} && {column} <= {within[1]} - {cols}"
    )
    context.code.refuse_unless(inside, "it runs past the end of a tile")
    return context.code.let("part", f"Rect{{int({row}), int({column}), {rows}, {cols}}}")


def _is_constant(context: Context, op: Op) -> str:
    return f"block.tensors[{context.tensors[copy_operands(op)[1].pointer]}].constant"


def _load_bytes(context: Context, op: Op, tile: Tile) -> None:
    code, habit = context.code, context.habit(tile.ref)
    _require_layout(op, tile, Layout.ND, Layout.DN)
    region = _region(context, op, tile, tile.type.layout is Layout.DN)
    if tile.type.pad is not Pad.null:
        code.refuse_unless(f"{region.run_bytes} % 32 == 0", "it pads a partial block")
    if context.layouts.lent:
        code.call(f"{habit}.follow", region.address, region.pitch)
    if context.layouts.storages_of(tile.ref) <= context.streamed and tile.ref.byte_offset is None:
        rows, cols = tile.type.shape
        with code.block(f"if ({_is_constant(context, op)})"):
            source = f"{habit}.source({region.runs}, {region.run_bytes})"
            code.call("block.defer_load", tile.place(), source, rows, cols * tile.size)
        code.line("else")
    with code.block():
        to = context.address(tile, tile.rows, tile.cols, overwrites=True)
        origin = region.address, region.pitch, region.runs, region.run_bytes
        code.call("block.copy_rows", to, tile.pitch * tile.size, *origin)


def load(context: Context, op: Op) -> None:
    tile = context.tile(op, "dst_tile")
    if merged_axis(op) is not None:
        unsupported(op, "with an `order` of three axes")
    row_axis, column_axis = copy_axes(op)
    transposes = row_axis > column_axis
    if tile.kind is Kind.BYTES:
        _load_bytes(context, op, tile)
        return
    _require_fractals(op, tile)
    region = _region(context, op, tile, transposes)
    constant = _is_constant(context, op)
    fields = (
        region.address,
        f"{region.pitch} / {tile.size}",
        "1",
        region.runs,
        region.length,
        _format(op, tile),
        constant,
    )
    view = f"View{{{', '.join(fields)}}}"
    context.code.line(
        f"block.load({tile.place()}, SLOTS[{tile.slot}].offset, {view}{'.transposed()' * transposes});"
    )


def _scale(context: Context, op: Op, part: str, dtype: DType) -> str:
    """C++ for what stores the scaled sums, in `finish_product`."""
    scale = op.operands.get("scale")
    if scale is None:
        return "Unscaled{}"
    if isinstance(scale, TileRef):
        return f"Quantiser{{block.quantisers({context.tile(op, 'scale').place()}, {part}.col, {part}.cols)}}"
    assert isinstance(scale, Scalar)
    bits = f"bit_cast<u32>(float({expression(scale)}))" if scale.dtype.is_float else expression(scale)
    return f"Quantiser::of({bits}, {literal(dtype is not DType.UINT8)})"


def _finished(
    context: Context, op: Op, acc: Tile, part: str, pitch: str, dtype: DType, to: str, to_pitch: str
) -> None:
    """Computes `part` of an accumulator into the rows at `to`, as the FIX pipe would write them."""
    code, relu = context.code, bool(op.options["relu_pre_mode"])
    direct = dtype is acc.type.dtype and not relu and "scale" not in op.operands
    sums = f"(Word*){to}" if direct else code.let("sums", f"block.spare({part}.rows * {part}.cols)")
    target = f"{{{sums}, {sums}, {to_pitch if direct else f'{part}.cols'}, 0}}"
    code.line(f"block.drain({target}, {acc.place()}, {part}, {pitch});")
    if not direct:
        rows = f"({converted_type(op, dtype)}*){to}", to_pitch, f"({element_type(op, acc.type.dtype)}*){sums}"
        sizes = f"{part}.rows", f"{part}.cols"
        code.call(f"finish_product<{literal(relu)}>", *rows, *sizes, _scale(context, op, part, dtype))


def _stored_pitch(acc: Tile) -> str:
    return in_fractals(acc.rows) if acc.type.compact == 1 else str(acc.type.shape[0])


def store(context: Context, op: Op) -> None:
    code, tile, dtype = context.code, context.tile(op, "src_tile"), copy_operands(op)[1].dtype
    atomic, size = op.options["atomic"] is AtomicType.AtomicAdd, dtype.bits // 8
    region = _region(context, op, tile, tile.type.layout is Layout.DN)
    stride = f"{region.pitch} / {size}"
    if tile.kind is Kind.PRODUCT:
        part = code.let("part", f"Rect{{0, 0, {tile.rows}, {tile.cols}}}")
        code.refuse_unless(f"block.holds({tile.place()}, {part})", "it stores more than the matmul computed")
        if not atomic:
            code.refuse_unless(
                f"{stride} >= {tile.cols} || {tile.rows} == 1", "the rows that it stores overlap"
            )
            _finished(context, op, tile, part, _stored_pitch(tile), dtype, region.address, stride)
            return
        # A narrower type is packed in place: it never overtakes the sums that it is made from.
        source, pitch = code.let("sums", f"block.spare({tile.rows} * {tile.cols})"), tile.cols
        _finished(context, op, tile, part, _stored_pitch(tile), dtype, source, pitch)
    else:
        _require_layout(op, tile, Layout.ND, Layout.DN)
        source, pitch = context.address(tile, tile.rows, tile.cols), str(tile.pitch)
    if atomic:
        type_ = element_type(op, dtype)
        code.line("AtomicStore turn;")
        to = (f"({type_}*){region.address}", stride)
        code.call("add_rows", *to, f"({type_}*){source}", pitch, region.runs, region.length)
    else:
        origin = source, f"{pitch} * {tile.size}", region.runs, region.run_bytes
        code.call("block.copy_rows", region.address, region.pitch, *origin)


def _acc_to_vec(context: Context, op: Op, to: Tile, acc: Tile) -> None:
    _require_layout(op, to, Layout.ND)
    code, mode = context.code, op.options["acc_to_vec_mode"]
    rows, cols = acc.rows, acc.cols
    is_static = 0 < acc.type.valid_shape[0] < acc.type.shape[0]
    pitch = str(acc.type.shape[0]) if is_static else in_fractals(rows)
    if mode not in (AccToVecMode.DualModeSplitM, AccToVecMode.DualModeSplitN):
        if "offset" in op.operands:
            rows, cols, pitch = to.rows, to.cols, _stored_pitch(acc)
        part = _part(context, _offset(context, op), rows, cols, acc.type.shape)
        receiver = str(int(mode is AccToVecMode.SingleModeVec1))
        address = context.address(to, rows, cols, overwrites=True, core=receiver)
        _finished(context, op, acc, part, pitch, to.type.dtype, address, str(to.pitch))
        return
    if "offset" in op.operands or op.options["relu_pre_mode"]:
        unsupported(op, "split, with an offset or ReLU")

    def half(core: int, rows: str, cols: str) -> str:
        return f"(Word*){context.address(to, rows, cols, overwrites=True, core=str(core))}"

    # The chip rounds the accumulator's valid shape up, so that it can be halved.
    if mode is AccToVecMode.DualModeSplitM:
        code.line(f"valid[{acc.slot}].rows = round_up({rows}, 2);")
        first = code.let("rows", f"({rows} + 1) / 2")
        target = f"{{{half(0, first, cols)}, {half(1, first, cols)}, {to.pitch}, {first}}}"
        code.line(f"block.drain({target}, {acc.place()}, {{0, 0, 2 * {first}, {cols}}}, {pitch});")
        return
    code.line(f"valid[{acc.slot}].cols = round_up({cols}, 32);")
    first = code.let("cols", f"round_up({cols}, 32) / 2")
    for core in (0, 1):
        sums = half(core, rows, first)
        part = f"{{0, {core} * {first}, {rows}, {first}}}"
        code.line(f"block.drain({{{sums}, {sums}, {to.pitch}, 0}}, {acc.place()}, {part}, {pitch});")


def _staging_pitch(tile: Tile) -> str:
    return f"{in_fractals(tile.rows)} + {int(tile.type.compact == 2)}"


def _vec_to_vec(context: Context, op: Op, to: Tile, source: Tile) -> None:
    code = context.code
    _require_layout(op, source, Layout.ND)
    _require_layout(op, to, Layout.ND, Layout.NZ)
    if "offset" in op.operands or to.type.shape != source.type.shape:
        unsupported(op, "between UB tiles of different shapes")
    origin = context.address(source, source.rows, to.cols, lends=to.kind is Kind.MATRIX)
    if to.type.layout is Layout.NZ:
        code.refuse_unless(f"{source.rows} <= {_staging_pitch(to)}", "the source has more valid rows")
    if to.kind is Kind.MATRIX:
        view = f"{{{origin}, {source.pitch}, 1, {source.rows}, {to.cols}, {_format(op, source)}}}"
        code.line(f"block.borrow({to.place()}, {_staging_pitch(to)}, {source.place()}, {view});")
        return
    pitch, width = source.pitch * source.size, f"{to.cols} * {to.size}"
    if to.type.layout is Layout.ND:
        rows, cols = f"min({to.rows}, {source.rows})", f"min({to.cols}, {source.cols})"
        address = context.address(to, rows, cols, writes=True)
        code.line(f"block.copy_rows({address}, {pitch}, {origin}, {pitch}, {rows}, {cols} * {to.size});")
        return
    end = f"(round_up({width}, 32) - 32) * ({_staging_pitch(to)}) + {source.rows} * 32"
    code.refuse_unless(f"{end} <= {to.type.bytes}", "it runs past the end of a tile")
    address = context.address(to, to.rows, to.cols, writes=True)
    code.line(f"to_fractals({address}, {_staging_pitch(to)}, {origin}, {pitch}, {source.rows}, {width});")


def _mat_to_operand(context: Context, op: Op, to: Tile, source: Tile) -> None:
    _format(op, to)
    is_scale = is_mx_scale(to.ref.type)
    if to.type.space in (Space.Bias, Space.Scaling):
        _require_layout(op, source, Layout.NZ, Layout.ND)
        rows, cols, pitch = "1", str(to.type.shape[1]), "0"
    else:
        _require_layout(op, source, *_FRACTALS)
        if "offset" not in op.operands and to.type.shape != source.type.shape:
            unsupported(op, "into a tile of the transposed shape")
        if is_scale and source.type.layout is not to.type.layout:
            unsupported(op, "of scales into another layout")
        is_left = to.type.space in (Space.Left, Space.ScaleLeft)
        rows, cols = map(str, to.type.shape)
        if to.type.compact == 1 or (to.type.layout is not source.type.layout and to.type.dtype.bits <= 8):
            rows, cols = to.rows, to.cols
        pitch = (cols if is_left else rows) if is_scale else in_fractals(rows if is_left else cols)
    row, column = (
        f"({start} + 1) / 2" if unit == 2 else start
        for start, unit in zip(_offset(context, op), in_units(source.ref.type)[1], strict=True)
    )
    corner = row, column
    in_blocks = corner[(source.type.layout is Layout.ZN) != is_scale]
    context.code.refuse_unless(f"{in_blocks} % {FRACTAL_ROWS} == 0", "its offset cuts a fractal")
    rows, cols = (
        f"int(clamp<i64>({limit} - {start}, 1, {size}))"
        for size, limit, start in zip((rows, cols), source.type.shape, corner, strict=True)
    )
    part = _part(context, corner, rows, cols, source.type.shape)
    context.code.line(f"block.move({to.place()}, 0, 0, {pitch}, {source.place()}, {part}, 0);")


def insert(context: Context, op: Op) -> None:
    code, to, source = context.code, context.tile(op, "dst_tile"), context.tile(op, "src_tile")
    _require_layout(op, source, Layout.NZ)
    _require_layout(op, to, *_FRACTALS)
    if (source.type.space, to.type.space) != (Space.Vec, Space.Mat):
        unsupported(op, f"from {source.type.space.name} to {to.type.space.name}")
    if is_mx_scale(to.ref.type):
        unsupported(op, "into a tile of scales")
    (height, width), bits = to.type.shape, to.type.dtype.bits
    within = (width, height) if lands_transposed(to.type, source.type) else (height, width)
    columns = f"{source.cols} * {source.type.dtype.bits // bits}"
    part = _part(context, _offset(context, op), source.rows, columns, within)
    code.refuse_unless(f"{part}.col * {bits} % 256 == 0", "its column is not a multiple of 32 bytes")
    pitch = _staging_pitch(source) if source.type.compact else str(source.type.shape[0])
    if source.kind is Kind.MATRIX:
        whole = f"{{0, 0, {source.rows}, {source.cols}}}"
        code.line(
            f"block.move({to.place(False)}, {part}.row, {part}.col, 0, {source.place()}, {whole}, {pitch});"
        )
        return
    end = f"(round_up({source.cols} * {source.size}, 32) - 32) * ({pitch}) + {source.rows} * 32"
    code.refuse_unless(f"{end} <= {source.type.bytes}", "it runs past the end of a tile")
    origin = context.address(source, source.rows, source.cols)
    code.line(f"block.gather({to.place(False)}, {part}, {origin}, {pitch}, {_format(op, source)});")


def _vec_to_mat(context: Context, op: Op, to: Tile, source: Tile) -> None:
    """A copy of bytes by the destination's valid shape. For a whole tile, that is an insert."""
    if "offset" in op.operands or to.type.shape != source.type.shape or source.type.compact == 2:
        unsupported(op, "of a part of a tile to L1")
    same = f"{to.rows} == {source.rows} && {to.cols} == {source.cols}"
    context.code.refuse_unless(
        f"{same} && {in_fractals(to.rows)} == {to.type.shape[0]}", "it moves a tail to L1"
    )
    insert(context, op)


_MOVES: dict[tuple[Space, Space], Callable[[Context, Op, Tile, Tile], None]] = {
    (Space.Acc, Space.Vec): _acc_to_vec,
    (Space.Vec, Space.Vec): _vec_to_vec,
    (Space.Vec, Space.Mat): _vec_to_mat,
    (Space.Mat, Space.Left): _mat_to_operand,
    (Space.Mat, Space.Right): _mat_to_operand,
    (Space.Mat, Space.Bias): _mat_to_operand,
    (Space.Mat, Space.ScaleLeft): _mat_to_operand,
    (Space.Mat, Space.ScaleRight): _mat_to_operand,
    (Space.Mat, Space.Scaling): _mat_to_operand,
}


def move(context: Context, op: Op) -> None:
    path = tile_type(op, "src_tile").space, tile_type(op, "dst_tile").space
    if path not in _MOVES:
        unsupported(op, f"from {path[0].name} to {path[1].name}")
    _MOVES[path](context, op, context.tile(op, "dst_tile"), context.tile(op, "src_tile"))


def matmul(context: Context, op: Op) -> None:
    code = context.code
    to, left, right = (context.tile(op, name) for name in ("dst_tile", "lhs_tile", "rhs_tile"))
    _format(op, left)
    accumulates = "acc_tile" in op.operands  # the chip adds to the destination, whichever tile is named
    sizes = f"{left.rows}, {left.cols}, {right.cols}"
    scales = [context.tile(op, name) for name in ("scale_a", "scale_b") if name in op.operands]
    places = (tile.place() for tile in (to, left, right, *scales))
    code.call("block.multiply_scaled" if scales else "block.multiply", *places, sizes, literal(accumulates))
    if "bias_tile" in op.operands:
        code.line(f"block.add_bias({to.place()}, {context.tile(op, 'bias_tile').place()});")


FORMS: dict[str, Callable[[Context, Op], None]] = {
    "load": load,
    "store": store,
    "move": move,
    "insert": insert,
    "matmul": matmul,
}
