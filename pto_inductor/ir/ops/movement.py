"""Copies between global memory and tiles, and from one tile to another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pto_inductor import chip
from pto_inductor.errors import BoundsError
from pto_inductor.ir import revisions
from pto_inductor.ir.nodes import Apply, Const, Op, Scalar, TensorRef, TileRef
from pto_inductor.ir.ops.common import (
    FLOATS,
    FP4S,
    FP8S,
    INT8S,
    INT64S,
    STORABLE,
    check_parts,
    composed,
    constant,
    names,
    option,
    output,
    require,
    require_dtype,
    require_one_dtype,
    scalar_list,
    scalars,
    tensor_ref,
    tile,
    tile_type,
)
from pto_inductor.ir.ops.enums import (
    AccToVecMode,
    AtomicType,
    ReluPreMode,
    STPhase,
    TLoadL2Hint,
    TStoreL2Hint,
)
from pto_inductor.ir.ops.record import Access, Kind, OpRecord, Param
from pto_inductor.ir.types import DType, Layout, Pipe, Space, TileType

SPLITS = (AccToVecMode.DualModeSplitM, AccToVecMode.DualModeSplitN)
MOVE_PIPES = {
    (Space.Mat, Space.Left): Pipe.MTE1,
    (Space.Mat, Space.Right): Pipe.MTE1,
    (Space.Mat, Space.Bias): Pipe.MTE1,
    (Space.Mat, Space.ScaleLeft): Pipe.MTE1,
    (Space.Mat, Space.ScaleRight): Pipe.MTE1,
    (Space.Mat, Space.Scaling): Pipe.FIX,
    (Space.Acc, Space.Vec): Pipe.FIX,
    (Space.Acc, Space.Mat): Pipe.FIX,
    (Space.Vec, Space.Vec): Pipe.V,
    (Space.Vec, Space.Mat): Pipe.MTE3,
}
_TRANSPOSES = ({Layout.NZ, Layout.ZN}, {Layout.ND, Layout.DN}, {Layout.ZZ, Layout.NN})
_ATOMIC = (*FLOATS, DType.BF16, DType.INT8, DType.INT16, DType.INT32)
_OPERANDS = (*FLOATS, DType.BF16, *INT8S, *FP8S, *FP4S, DType.HF8)
_FRACTAL = (*_OPERANDS, DType.INT32, DType.FP8E8M0)
_HOLDS = {
    Space.Left: _OPERANDS,
    Space.Right: _OPERANDS,
    Space.Bias: (DType.FP32, DType.INT32),
    Space.Scaling: INT64S,
    Space.ScaleLeft: (DType.FP8E8M0,),
    Space.ScaleRight: (DType.FP8E8M0,),
}
# What the FIX pipe can turn an accumulator into, without and with `scale`.
_PLAIN = {DType.FP32: (*FLOATS, DType.BF16), DType.INT32: (DType.INT32,)}
_SCALED = {
    DType.FP32: (*INT8S, *FLOATS, DType.BF16, DType.HF8, DType.FP8E4M3FN),
    DType.INT32: (*INT8S, DType.FP16, DType.BF16),
}


def is_mx_scale(type_: TileType) -> bool:
    return type_.layout in (Layout.ZZ, Layout.NN)


def copy_operands(op: Op) -> tuple[TileType, TensorRef]:
    """The tile and the tensor of a load or a store."""
    if "src_tensor" in op.operands:
        return tile_type(op, "dst_tile"), tensor_ref(op, "src_tensor")
    return tile_type(op, "src_tile"), tensor_ref(op, "dst_tensor")


def merged_axis(op: Op) -> int | None:
    """With an `order` of three axes, the outer of the two that run along the tile's lines as one."""
    order = op.options["order"] or ()
    return min(order) if len(order) == 3 else None


def copy_axes(op: Op) -> tuple[int, int]:
    """The tensor axes along a tile's rows and columns. The rows of a tensor of rank 1 have the axis -1."""
    type_, tensor = copy_operands(op)
    order = op.options["order"] or ()
    if len(order) > 1:  # the vendor's compiler ignores an order of one axis
        rows, columns = (axis for axis in order if axis != merged_axis(op))
        return rows, columns
    last = len(tensor.shape) - (2 if is_mx_scale(type_) else 1)  # MX scales end in an axis of pairs
    return last - 1, last


def _check_offsets(op: Op, offsets: tuple[Scalar, ...], sizes: tuple[int | None, ...], what: str) -> None:
    require(
        op,
        len(offsets) == len(sizes),
        f"the {what} has {len(sizes)} axes, but there are {len(offsets)} offsets",
    )
    for axis, (offset, size) in enumerate(zip(map(constant, offsets), sizes, strict=True)):
        if offset is not None and (offset < 0 or (size is not None and offset >= size)):
            extent = "" if size is None else f", whose size is {size}"
            message = f"{op.record.name}: offset {offset} is outside axis {axis} of the {what}{extent}"
            raise BoundsError(
                message, op.span, "offsets count elements from 0; only the _tile forms count tiles"
            )


def _check_order(op: Op) -> None:
    order, rank = op.options["order"], len(copy_operands(op)[1].shape)
    if order is not None:
        most = 3 if op.record.name == "load" else 2
        legal = isinstance(order, tuple) and 0 < len(set(order)) == len(order) <= most
        legal = legal and all(type(axis) is int and 0 <= axis < rank for axis in order)
        require(op, legal, f"`order` must name two different axes of a tensor of rank {rank}, not {order!r}")


def _check_merged_rows(op: Op) -> None:
    (type_, tensor), order = copy_operands(op), op.options["order"]
    ascending = tuple(sorted(order))
    legal = order in (ascending, ascending[::-1]) and ascending[2] == len(tensor.shape) - 1
    require(
        op, legal, "an `order` of three axes ascends to the tensor's last axis, or is the reverse of that"
    )
    layout = Layout.NZ if order == ascending else Layout.ZN
    legal = type_.space is Space.Mat and type_.layout is layout and type_.dtype.bits in (8, 16, 32)
    require(op, legal, f"order={list(order)} loads into an {layout.name} tile in L1, of 8 to 32 bits")
    middle = scalar_list(op, "offsets")[ascending[1]]
    require(
        op, constant(middle) == 0, f"the offset on the middle axis, {ascending[1]}, must be the constant 0"
    )


def _check_copy(op: Op) -> None:
    _check_order(op)
    tensor = copy_operands(op)[1]
    require(op, tensor.dtype in STORABLE, f"cannot copy a tensor of {tensor.dtype.name}")
    _check_offsets(op, scalar_list(op, "offsets"), tuple(map(constant, tensor.shape)), "tensor")


def _check_same_size(op: Op) -> None:
    type_, tensor = copy_operands(op)
    message = f"does not convert, but the tile is {type_.dtype.name} and the tensor is {tensor.dtype.name}"
    require(op, type_.dtype.bits == tensor.dtype.bits, message, "copy in the tensor's dtype, and use pl.cast")


def _check_layouts(op: Op) -> None:
    """Only a load into L1 lays its data out anew."""
    type_, tensor = copy_operands(op)
    rows, columns = copy_axes(op)
    if tensor.layout is Layout.NZ:
        allowed = [Layout.NZ]
    elif rows > columns or tensor.layout is Layout.DN or constant(tensor.shape[-1]) == 1:
        allowed = [Layout.DN] if type_.space is Space.Vec else [Layout.DN, Layout.NZ, Layout.ZN]
    else:
        allowed = [Layout.ND] if type_.space is Space.Vec else [Layout.ND, Layout.NZ]
    is_vector = 1 in type_.shape and type_.layout in (Layout.ND, Layout.DN)
    wanted = " or ".join(layout.name for layout in allowed)
    require(
        op,
        type_.layout in allowed or is_vector or is_mx_scale(type_),
        f"this copy needs a tile laid out as {wanted}, not {type_.layout.name}",
        "DN and ZN tiles take a transposed load, with order=[1, 0]; pl.move turns ND into NZ within UB",
    )


def _check_load(op: Op) -> None:
    _check_copy(op)
    _check_same_size(op)
    _check_layouts(op)
    type_, tensor = copy_operands(op)
    if merged_axis(op) is not None:
        _check_merged_rows(op)
    if is_mx_scale(type_):
        legal = len(tensor.shape) >= 3 and constant(tensor.shape[-1]) == 2
        require(op, legal, "a tensor of MX scales has at least 3 axes, and the last has size 2")
        require(op, len(tensor.shape) - 1 not in copy_axes(op), "`order` cannot name the axis of scale pairs")


def _check_scale_tile(op: Op, scale: TileType) -> None:
    require(
        op,
        scale.space is Space.Scaling,
        f"a scale tile belongs in MemorySpace.Scaling, not {scale.space.name}",
    )
    rows, columns = scale.shape
    require(
        op,
        rows == 1,
        f"a scale tile has shape [1, N], one value per column (row == 1), not {[rows, columns]}",
    )
    require(op, columns % 16 == 0, f"a scale tile's width is a multiple of 16, not {columns}")
    packing = "pack the factors with torch_npu.npu_trans_quant_param"
    require(op, scale.dtype is not DType.FP32, f"scale tile dtype FP32 is not supported: {packing}")
    require(op, scale.dtype in INT64S, f"scale tile dtype must be INT64, not {scale.dtype.name}", packing)


def _check_fixpipe(op: Op, target: DType) -> None:
    """The rules for what happens to an accumulator on its way out."""
    source, scale = tile_type(op, "src_tile"), op.operands.get("scale")
    if source.space is not Space.Acc:
        used = [name for name in ("relu_pre_mode", "phase", "acc_to_vec_mode") if op.options.get(name)]
        used += [] if scale is None else ["scale"]
        require(op, not used, f"{' and '.join(used)} can only be used when the source is an Acc tile")
        return
    hint = "load the factors, and move them to a [1, N] tile in MemorySpace.Scaling"
    require(
        op,
        not isinstance(scale, TensorRef),
        "scale Tensor is not supported for per-channel quantization",
        hint,
    )
    if isinstance(scale, TileRef):
        _check_scale_tile(op, scale.type)
    elif isinstance(scale, Scalar):
        kind = scale.dtype.name.lower()
        legal = scale.dtype in (DType.FP32, DType.INT32, *INT64S)
        require(op, legal, f"scale runtime scalar dtype {kind} is not supported", "pass it as pl.DT_FP32")
    allowed = (_PLAIN if scale is None else _SCALED).get(source.dtype, ())
    how = "without" if scale is None else "with"
    message = f"{how} `scale`, {source.dtype.name} cannot leave the accumulator as {target.name}"
    require(op, target in allowed, message, f"use one of {names(allowed)}")


def _check_store(op: Op) -> None:
    _check_copy(op)
    type_, tensor = copy_operands(op)
    rows, columns = copy_axes(op)
    require(op, rows < columns, "order must be ascending: a store cannot transpose", "use pl.transpose first")
    _check_fixpipe(op, tensor.dtype)
    if type_.space is Space.Vec:
        _check_same_size(op)
        _check_layouts(op)
    if isinstance(op.operands.get("scale"), TileRef):
        plain = op.options["atomic"] is AtomicType.AtomicNone
        require(op, plain, "a scale tile cannot be combined with `atomic`", "use a scalar scale")
    if op.options["atomic"] is AtomicType.AtomicAdd:
        require(op, tensor.dtype in _ATOMIC, f"an atomic add takes {names(_ATOMIC)}, not {tensor.dtype.name}")


def _later_uses(op: Op) -> Iterator[str]:
    """What a copy does that the snapshot's cannot."""
    target, order = op.operands.get("dst_tensor") or op.operands["dst_tile"], op.options.get("order")
    if isinstance(order, tuple) and len(order) == 3:
        yield revisions.MERGED_ROWS
    if "src_tile" not in op.operands or tile_type(op, "src_tile").space is not Space.Acc:
        return
    assert isinstance(target, TensorRef | TileRef)
    dtype = target.dtype if isinstance(target, TensorRef) else target.type.dtype
    if "scale" in op.operands and dtype in (DType.UINT8, DType.BF16):
        yield revisions.SCALED_TO_UINT8_OR_BF16
    if isinstance(target, TileRef):
        if target.type.space is Space.Mat or op.record.name == "insert":
            yield revisions.ACC_TO_MAT
    elif isinstance(op.operands.get("scale"), TileRef):
        last_two = tuple(range(len(target.shape)))[-2:]
        if op.options["relu_pre_mode"] or op.options["phase"] or order not in (None, last_two):
            yield revisions.SCALE_TILE_WITH_OPTIONS


def _in_tiles(record: OpRecord) -> OpRecord:
    """The form of `load` or `store` whose offsets count whole tiles."""

    def expand(op: Op) -> tuple[Op, ...]:
        _check_order(op)
        steps = dict(zip(sorted(copy_axes(op)), copy_operands(op)[0].shape, strict=True))
        offsets = tuple(
            _times(offset, steps[axis]) if axis in steps else offset
            for axis, offset in enumerate(scalar_list(op, "tile_offsets"))
        )
        operands = {name: value for name, value in op.operands.items() if name != "tile_offsets"}
        return (Op(record, {**operands, "offsets": offsets}, op.options, op.span),)

    params = tuple(scalars("tile_offsets") if param.name == "offsets" else param for param in record.params)
    summary = f"`{record.name}`, with the offsets along the tile's two axes counted in whole tiles."
    assert record.pipe
    in_tiles = composed(
        f"{record.name}_tile", summary, params, expand, pipe=record.pipe, dtypes=record.dtypes
    )
    return replace(in_tiles, depends_on=record.depends_on)


def _times(value: Scalar, factor: int) -> Scalar:
    if isinstance(value, Const):
        return Const(int(value.value) * factor, DType.INT64)
    if value.dtype is not DType.INT64:
        value = Apply("cast", (value,), DType.INT64)
    return Apply("*", (value, Const(factor, DType.INT64)), DType.INT64)


def _path(op: Op) -> tuple[Space, Space]:
    return tile_type(op, "src_tile").space, tile_type(op, "dst_tile").space


def lands_transposed(dst: TileType, src: TileType) -> bool:
    """Whether the bytes of `src`, copied unchanged, read as its transpose in `dst`."""
    return {dst.layout, src.layout} in _TRANSPOSES


def _move_as_insert(op: Op) -> tuple[Op, ...] | None:
    """A move into a part of a larger tile, or from UB into an L1 tile of the turned layout, is an insert."""
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")
    if (
        op.options["acc_to_vec_mode"]
        or src.space not in (Space.Vec, Space.Acc)
        or dst.space not in (Space.Vec, Space.Mat)
    ):
        return None
    turned = lands_transposed(dst, src)
    rows, columns = dst.shape[::-1] if turned else dst.shape
    if (rows, columns) == src.shape:
        inserts = turned and dst.space is Space.Mat
    else:
        inserts = "offset" in op.operands and rows >= src.shape[0] and columns >= src.shape[1]
    offset = op.operands.get("offset", (Const(0, DType.INT64),) * 2)
    options = {name: op.options[name] for name in ("relu_pre_mode", "phase")}
    return (Op(INSERT, {**op.operands, "offset": offset}, options, op.span),) if inserts else None


def _check_move(op: Op) -> None:
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")
    paths = ", ".join(f"{a.name} to {b.name}" for a, b in MOVE_PIPES)
    message = f"the chip has no path from {src.space.name} to {dst.space.name}"
    require(op, _path(op) in MOVE_PIPES, message, f"use one of: {paths}")
    _check_fixpipe(op, dst.dtype)
    if _move_as_insert(op):
        check_parts(op)
        return
    mode, shapes = op.options["acc_to_vec_mode"], f"{list(src.shape)} to {list(dst.shape)}"
    if "offset" in op.operands:
        _check_offsets(op, scalar_list(op, "offset"), src.shape, "source tile")
        fits = mode or (dst.shape[0] <= src.shape[0] and dst.shape[1] <= src.shape[1])
        require(op, fits, f"with `offset` the destination is a part of the source, but this is {shapes}")
    else:
        fits = mode or dst.shape == src.shape or (src.space is not Space.Mat and dst.shape == src.shape[::-1])
        require(op, fits, f"cannot move {shapes}", "give both tiles one shape, or pass an `offset`")
    if mode in SPLITS:
        require(op, "scale" not in op.operands, "`scale` only supports single-mode moves, not a split")
        require(op, dst.dtype is src.dtype, "a split move cannot convert", "move as FP32, then pl.cast")
        require(op, dst.layout is not Layout.DN, "a split move cannot write a DN tile")
    if src.space is Space.Acc:
        require(op, not mode or dst.space is Space.Vec, "`acc_to_vec_mode` is for a move into UB")
        in_part = Layout.ND if dst.space is Space.Vec else Layout.NZ
        allowed = (in_part,) if "offset" in op.operands else (Layout.ND, Layout.DN, Layout.NZ)
        require(
            op,
            dst.layout in allowed,
            f"this move cannot write a {dst.layout.name} tile",
            f"declare it {in_part.name}",
        )
    else:
        _check_destination(op, dst, src)


def _check_destination(op: Op, dst: TileType, src: TileType) -> None:
    if not (dst.space is Space.Bias and dst.dtype is DType.FP32 and src.dtype in (DType.FP16, DType.BF16)):
        require_one_dtype(op)
    relaid = src.space is Space.Vec and (dst.space is Space.Mat or dst.layout is not src.layout)
    require_dtype(op, "dst_tile", _FRACTAL if relaid else _HOLDS.get(dst.space, STORABLE))
    if unit := chip.TABLE_ROW_BYTES.get(dst.space.name):
        legal = src.shape[0] == 1 and dst.bytes % unit == 0
        require(
            op,
            legal,
            f"a {dst.space.name} tile is one row of a multiple of {unit} bytes, not {list(dst.shape)}",
        )
    if dst.space in (Space.Left, Space.Right) and dst.layout is not src.layout and dst.dtype.bits > 8:
        legal = not any(size % chip.FRACTAL_ROWS for size in (*dst.shape, *src.shape))
        require(
            op,
            legal,
            f"a move from {src.layout.name} to {dst.layout.name} needs sizes that are multiples of 16",
        )


def _check_insert(op: Op) -> None:
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")
    _check_fixpipe(op, dst.dtype)
    if src.space is not Space.Acc:
        require_one_dtype(op)
        require_dtype(op, "src_tile", _FRACTAL)
    _check_offsets(
        op, scalar_list(op, "offset"), dst.shape[:: -1 if lands_transposed(dst, src) else 1], "tile"
    )


_RELU = option("relu_pre_mode", ReluPreMode, default=None)
_ORDER = option("order", default=None)
_PHASE = option("phase", STPhase, default=None)
# A tensor is let through so that the check can say what to do instead.
_SCALE = Param("scale", (Kind.SCALAR, Kind.TILE, Kind.TENSOR), default=None, keyword_only=True)

LOAD = OpRecord(
    "load",
    "Copy the valid region of a tile from a tensor. `order` picks the two axes; descending, it transposes. "
    "With three axes, the outer two are the tile's lines, merged.",
    "load",
    (
        output("dst_tile", Space.Vec, Space.Mat),
        Param("src_tensor", (Kind.TENSOR,)),
        scalars("offsets"),
        _ORDER,
        option("l2_cache_mode", TLoadL2Hint, default=None),
    ),
    Pipe.MTE2,
    STORABLE,
    check=_check_load,
    depends_on=_later_uses,
)
STORE = OpRecord(
    "store",
    "Copy the valid region of a tile to a tensor. An accumulator may be scaled, rectified and narrowed.",
    "store",
    (
        Param("dst_tensor", (Kind.TENSOR,), Access.WRITE),
        tile("src_tile", Space.Vec, Space.Acc),
        scalars("offsets"),
        _RELU,
        _SCALE,
        _ORDER,
        option("atomic", AtomicType, default=AtomicType.AtomicNone),
        _PHASE,
        option("l2_cache_mode", TStoreL2Hint, default=None),
    ),
    lambda op: Pipe.FIX if tile_type(op, "src_tile").space is Space.Acc else Pipe.MTE3,
    STORABLE,
    check=_check_store,
    depends_on=_later_uses,
)
INSERT = OpRecord(
    "insert",
    "Copy the valid region of an accumulator or a UB tile, in its layout, into a larger tile at `offset`.",
    "insert",
    (
        output("dst_tile", Space.Mat, Space.Vec),
        tile("src_tile", Space.Vec, Space.Acc),
        scalars("offset"),
        _RELU,
        _SCALE,
        _PHASE,
    ),
    lambda op: MOVE_PIPES.get(_path(op), Pipe.MTE3),
    STORABLE,
    check=_check_insert,
    depends_on=_later_uses,
)
MOVE = OpRecord(
    "move",
    "Copy one tile to another. `offset` picks a part of a larger source, or a place in a larger destination.",
    "move",
    (
        replace(output("dst_tile"), spaces=()),
        replace(tile("src_tile"), spaces=()),
        scalars("offset", default=None),
        option("acc_to_vec_mode", AccToVecMode, default=None),
        _RELU,
        _SCALE,
        _PHASE,
    ),
    lambda op: MOVE_PIPES.get(_path(op), Pipe.V),
    STORABLE,
    check=_check_move,
    depends_on=_later_uses,
    expand=_move_as_insert,
)
RECORDS = (LOAD, _in_tiles(LOAD), STORE, _in_tiles(STORE), MOVE, INSERT)
