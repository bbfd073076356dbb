"""How long a Tile op holds its pipe, given the valid shapes of its tiles. Global memory is in `memory.py`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from pto_inductor import chip
from pto_inductor.ir.nodes import Op, TileRef
from pto_inductor.ir.ops.common import tile_type, tile_types
from pto_inductor.ir.ops.movement import SPLITS
from pto_inductor.ir.types import DType, Layout, Space

Shape = tuple[int, int]
Cost = tuple[tuple[str, ...], Callable[..., float]]  # the tiles whose valid shapes it takes, and the cycles

# The loop in `chip.TILE_LOOPS` of a record that names none as its `cost`.
LOOP_OF_FORM = {
    **dict.fromkeys(("unary", "fill", "fill_index", "fillpad", "row_broadcast", "col_broadcast"), "unary"),
    **dict.fromkeys(("transpose", "gather", "gatherb", "gathermask", "scatter"), "gather"),
    **dict.fromkeys(("sort32", "mrgsort", "mrgsort2", "histogram"), "sort"),
    **dict.fromkeys(("cast", "quant", "dequant"), "cast"),
    **dict.fromkeys(("move", "insert"), "unary"),
    **{form: form for form in ("select", "row_reduce", "col_reduce")},
}
FLAT_FORMS = ("unary", "binary", "cast", "fill", "move")


def _fractals(size: int) -> int:
    return -(-size // chip.FRACTAL_ROWS)


def bank_slowdown(block_stride: int) -> float:
    """Of moving eight 32-byte blocks that are `block_stride` blocks apart in UB."""
    groups = chip.UB_BANK_GROUPS
    sharing = (
        max(Counter(block * block_stride % groups for block in range(groups)).values()) if block_stride else 1
    )
    return 1 + (chip.UB_CONFLICT_SLOWDOWN - 1) * (sharing - 1) / (groups - 1)


def _matmul(op: Op) -> Cost:
    dtype = tile_type(op, "lhs_tile").dtype
    depth = chip.CUBE_MACS_PER_CYCLE[dtype.bits] // chip.FRACTAL_ROWS**2
    step = chip.FP32_K_STEP if dtype is DType.FP32 else depth

    def cycles(left: Shape, right: Shape) -> float:
        return _fractals(left[0]) * _fractals(right[1]) * math.ceil(left[1] / step) * step / depth

    return ("lhs_tile", "rhs_tile"), cycles


def _copy_on_chip(op: Op) -> Cost:
    source, target = tile_type(op, "src_tile"), tile_type(op, "dst_tile")
    size = target.dtype.bits / 8
    if source.space is Space.Acc:
        rate = chip.FIX_BYTES_PER_CYCLE * (2 if op.options.get("acc_to_vec_mode") in SPLITS else 1)
        return ("src_tile",), lambda valid: valid[0] * valid[1] * size / rate + chip.FIX_INSTRUCTION_CYCLES
    if source.space is Space.Vec:
        return ("src_tile",), lambda valid: valid[0] * valid[1] * size / chip.UB_TO_L1_BYTES_PER_CYCLE
    is_factor = target.space in (Space.Left, Space.Right)

    def cycles(valid: Shape) -> float:
        if not is_factor:
            return valid[0] * valid[1] * size / chip.TABLE_LOAD_BYTES_PER_CYCLE + chip.MOVE_CYCLES
        rows, columns = valid if target.compact == 1 else target.shape
        moved = _fractals(rows) * _fractals(columns) * chip.FRACTAL_ROWS**2 * size
        return moved / chip.L1_TO_L0_BYTES_PER_CYCLE + chip.MOVE_CYCLES

    return ("dst_tile",), cycles


def _vector(op: Op) -> Cost:
    types, form = tile_types(op), op.record.form
    by_source = form in ("row_reduce", "col_reduce", "transpose", "insert", "move")
    name = next(
        name for name in (("src", "src_tile") if by_source else ("out", "dst", *types)) if name in types
    )
    type_, bits = types[name], max(each.dtype.bits for each in types.values())
    kind = op.record.cost or LOOP_OF_FORM.get(form, "binary")
    if kind == "binary" and form == "binary" and not isinstance(op.operands["rhs"], TileRef):
        kind = "unary"
    repacks = form == "move" and types["dst_tile"].layout is not type_.layout
    if repacks:
        kind = "strided" if types["dst_tile"].layout is Layout.NZ else "gather"
    # These run at the same number of elements a cycle whatever their width.
    lanes = chip.REGISTER_BYTES * 8 // (32 if kind in ("exp", "rsqrt") else max(bits, 8))
    whole_rows = all(each.valid_shape[1] == each.shape[1] for each in types.values())
    flat = form in FLAT_FORMS and not repacks and (type_.shape[0] == 1 or whole_rows)
    loop = chip.TILE_LOOPS[kind][flat]

    def cycles(valid: Shape) -> float:
        rows, columns = (1, valid[0] * valid[1]) if flat else valid
        per_register = loop.per_register
        if kind == "strided":
            per_register *= bank_slowdown(
                _fractals(rows) * chip.FRACTAL_ROWS + (types["dst_tile"].compact == 2)
            )
        return (per_register * math.ceil(columns / lanes) + loop.per_row) * rows + loop.fixed

    return (name,), cycles


def cost_of(op: Op) -> Cost:
    if op.record.form == "matmul":
        return _matmul(op)
    if all(type_.space is Space.Vec for type_ in tile_types(op).values()):
        return _vector(op)
    return _copy_on_chip(op)
