"""The cube's matrix products. M and K come from the valid shape of the left tile, and N from the right's."""

from __future__ import annotations

from dataclasses import replace

from pto_inductor import chip
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import (
    FLOATS,
    FP4S,
    FP8S,
    constant,
    option,
    output,
    require,
    require_dtype,
    tile,
    tile_ref,
    tile_type,
)
from pto_inductor.ir.ops.enums import AccPhase
from pto_inductor.ir.ops.record import OpRecord, Param
from pto_inductor.ir.types import DType, Pipe, Space

_PLAIN = (*FLOATS, DType.BF16, DType.INT8, *FP8S, DType.HF8)


def _declared(op: Op, name: str, axis: int) -> int:
    type_ = tile_type(op, name)
    return type_.valid_shape[axis] if type_.valid_shape[axis] > 0 else type_.shape[axis]


def _check_matmul(op: Op, inputs: tuple[DType, ...] = _PLAIN) -> None:
    dst, lhs, rhs = (tile_type(op, name) for name in ("dst_tile", "lhs_tile", "rhs_tile"))
    require_dtype(op, "lhs_tile", inputs)
    pair = {lhs.dtype, rhs.dtype}
    mixable = len(pair) == 1 or pair == set(FP8S) or pair == set(FP4S)
    require(
        op, mixable, f"cannot multiply {lhs.dtype.name} by {rhs.dtype.name}", "give both operands one dtype"
    )
    result = DType.INT32 if lhs.dtype is DType.INT8 else DType.FP32
    for name in ("dst_tile", "acc_tile", "bias_tile"):
        if name in op.operands:
            require_dtype(
                op, name, (result,), f"accumulate in {result.name}; a store or a move can narrow it"
            )
    require(
        op,
        lhs.shape[1] == rhs.shape[0] or _declared(op, "lhs_tile", 1) == _declared(op, "rhs_tile", 0),
        f"K differs: the left tile is {list(lhs.shape)} and the right tile is {list(rhs.shape)}",
        "multiply [M, K] by [K, N]",
    )
    if "acc_tile" in op.operands:
        acc = tile_type(op, "acc_tile")
        require(
            op, acc.shape == dst.shape, f"`acc_tile` is {list(acc.shape)} and `dst_tile` is {list(dst.shape)}"
        )
    if "bias_tile" in op.operands:
        require(op, tile_type(op, "bias_tile").shape[0] == 1, "the bias is one row, [1, N]")


def _check_scale(op: Op, scale_name: str, data_name: str, k_axis: int) -> None:
    require_dtype(op, scale_name, (DType.FP8E8M0,))
    scale, data = tile_ref(op, scale_name), tile_ref(op, data_name)
    expected = list(data.type.shape)
    expected[k_axis] //= chip.MX_GROUP
    message = (
        f"`{scale_name}` is {list(scale.type.shape)}, but one scale per {chip.MX_GROUP} of K is {expected}"
    )
    require(op, list(scale.type.shape) == expected, message)
    scale_index, data_index = constant(scale.index), constant(data.index)
    if scale_index is not None and data_index is not None:
        address, wanted = scale.slots[scale_index].address, data.slots[data_index].address >> 4
        message = f"`{scale_name}` is at {address:#x}, but the cube reads it at `{data_name}`'s address >> 4"
        require(op, address == wanted, message, f"place it at {wanted:#x}")


def _check_mx(op: Op) -> None:
    _check_matmul(op, (*FP8S, *FP4S))
    (m, k), n = tile_type(op, "lhs_tile").shape, tile_type(op, "rhs_tile").shape[1]
    require(op, k % (2 * chip.MX_GROUP) == 0, f"K must be a multiple of {2 * chip.MX_GROUP}, not {k}")
    require(op, tile_type(op, "dst_tile").shape == (m, n), f"`dst_tile` must be {[m, n]}")
    _check_scale(op, "scale_a", "lhs_tile", 1)
    _check_scale(op, "scale_b", "rhs_tile", 0)


def _record(name: str, summary: str, *operands: Param) -> OpRecord:
    params = (output("dst_tile", Space.Acc), *operands, option("phase", AccPhase, default=None))
    return OpRecord(
        name, summary, "matmul", params, Pipe.M, check=_check_mx if "mx" in name else _check_matmul
    )


_ACC = tile("acc_tile", Space.Acc)
_FACTORS = (tile("lhs_tile", Space.Left), tile("rhs_tile", Space.Right))
_SCALES = (tile("scale_a", Space.ScaleLeft), tile("scale_b", Space.ScaleRight))
RECORDS = (
    _record(
        "matmul",
        "`dst = lhs @ rhs`, plus a `[1, N]` bias if given. Takes FP16, BF16, FP32, INT8, FP8 or HF8.",
        *_FACTORS,
        replace(tile("bias_tile", Space.Bias, default=None), refuses_keyword=True),
    ),
    _record("matmul_acc", "`dst = acc + lhs @ rhs`.", _ACC, *_FACTORS),
    _record("matmul_mx", "`dst = lhs @ rhs` in FP8 or FP4, with one scale per 32 of K.", *_FACTORS, *_SCALES),
    _record("matmul_mx_acc", "`dst = acc + lhs @ rhs`, scaled as in `matmul_mx`.", _ACC, *_FACTORS, *_SCALES),
)
