"""Vector ops that work element by element over the valid region of their destination."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Op, TileRef
from pto_inductor.ir.ops import arithmetic
from pto_inductor.ir.ops.common import (
    FLOATS,
    FP4S,
    FP8S,
    INT8S,
    INT16S,
    INT32S,
    INT64S,
    INTEGERS,
    NUMBERS,
    call,
    check_parts,
    composed,
    names,
    option,
    output,
    require,
    require_dtype,
    require_one_dtype,
    require_row_major,
    scalar,
    scratch,
    tile,
    tile_or_scalar,
    tile_type,
)
from pto_inductor.ir.ops.enums import RoundMode
from pto_inductor.ir.ops.record import OpRecord, Param
from pto_inductor.ir.ops.reductions import along_dim
from pto_inductor.ir.types import DType, Pipe

_ANY = (*NUMBERS, *INT64S)
_WIDE = (*INT16S, *INT32S, *INT64S, *FLOATS)
_BITS = (*INTEGERS, *INT64S)
_BINARY = (output(), tile("lhs"), tile_or_scalar("rhs"))
ROUND_MODE = option("mode", RoundMode, default=RoundMode.CAST_ROUND)

# What `cast` can turn each dtype into.
CASTS = {
    DType.FP32: (*FLOATS, DType.BF16, DType.INT16, DType.INT32, DType.INT64, *FP8S, DType.HF8),
    DType.FP16: (DType.FP32, DType.INT32, DType.INT16, *INT8S, DType.HF8),
    DType.BF16: (*FLOATS, DType.INT32, *FP4S),
    DType.UINT8: (DType.FP16, DType.UINT16),
    DType.INT8: (DType.FP16, DType.INT16, DType.INT32),
    DType.INT16: (DType.UINT8, *FLOATS, *INT32S),
    DType.INT32: (DType.FP32, *INT16S, DType.INT64, DType.UINT8),
    DType.UINT32: (DType.UINT8, *INT16S),
    DType.INT64: (DType.FP32, DType.INT32),
    **dict.fromkeys((*FP8S, DType.HF8), (DType.FP32,)),
    **dict.fromkeys(FP4S, (DType.BF16,)),
}
# `cast` saturates, except between these, where it wraps as PyTorch does.
WRAPPING_CASTS = {
    (DType.FP16, DType.UINT8),
    (DType.FP16, DType.INT8),
    (DType.FP16, DType.INT16),
    (DType.FP32, DType.INT16),
    (DType.INT32, DType.INT16),
    (DType.INT64, DType.INT32),
}


def check_elementwise(op: Op) -> None:
    require_one_dtype(op)
    require_row_major(op)


def _unary(
    name: str, formula: str, meaning: Callable[..., Any], dtypes: tuple[DType, ...], cost: str | None = None
) -> OpRecord:
    params = (output(), tile("src"))
    return OpRecord(
        name,
        f"`out = {formula}`.",
        "unary",
        params,
        Pipe.V,
        dtypes,
        meaning,
        check=check_elementwise,
        cost=cost,
    )


def _binary(
    name: str,
    formula: str,
    meaning: Callable[..., Any],
    dtypes: tuple[DType, ...],
    params: tuple[Param, ...] = _BINARY,
    cost: str | None = None,
) -> OpRecord:
    return OpRecord(
        name,
        f"`out = {formula}`.",
        "binary",
        params,
        Pipe.V,
        dtypes,
        meaning,
        check=check_elementwise,
        cost=cost,
    )


def _extremum(name: str, short: str, meaning: Callable[..., Any]) -> OpRecord:
    """Elementwise without `dim`. With it, a reduction whose third operand is a scratch tile."""

    def expand(op: Op) -> tuple[Op, ...] | None:
        return None if op.options.get("dim") is None else along_dim(short)(op)

    def check(op: Op) -> None:
        if op.options.get("dim") is None:
            check_elementwise(op)
        else:
            require(
                op, isinstance(op.operands["rhs"], TileRef), "with `dim`, the third operand is a scratch tile"
            )
            check_parts(op)

    summary = (
        f"`out = {short}(lhs, rhs)`. With `dim=0` or `dim=1`, the {short} of each row or column of `lhs` "
        "instead, and `rhs` is a scratch tile."
    )
    params = (*_BINARY, option("dim", (None, 0, 1), default=None))
    return OpRecord(name, summary, "binary", params, Pipe.V, _ANY, meaning, check=check, expand=expand)


def _check_compare(op: Op) -> None:
    require_one_dtype(op, "lhs", "rhs")
    require_row_major(op)
    require_dtype(op, "out", (DType.UINT8, DType.UINT32), "declare the mask as a DT_UINT8 tile")


def _compare(name: str, sign: str, meaning: Callable[..., Any]) -> OpRecord:
    summary = f"Set one bit of `out` for each element where `lhs {sign} rhs`, low bit first, for `select`."
    return OpRecord(name, summary, "compare", _BINARY, Pipe.V, _ANY, meaning, check=_check_compare)


def _check_select(op: Op) -> None:
    require_one_dtype(op, "out", "lhs", "rhs")
    require_row_major(op)
    if not isinstance(op.operands["rhs"], TileRef):
        require_dtype(
            op, "lhs", (*INTEGERS, *INT64S, *FLOATS), "fill a tile with pl.expands, and select that"
        )


def _check_cast(op: Op) -> None:
    source, target = tile_type(op, "src").dtype, tile_type(op, "out").dtype
    require(
        op,
        target in CASTS[source],
        f"the chip cannot convert {source.name} to {target.name}",
        f"go by way of one of {names(CASTS[source])}",
    )


_SIGNED = (DType.INT8, DType.INT16, DType.INT32)
PRIMITIVES = {
    record.name: record
    for record in (
        _binary("add", "lhs + rhs", np.add, _ANY),
        _binary("sub", "lhs - rhs", np.subtract, _ANY),
        _binary("mul", "lhs * rhs", np.multiply, (*_WIDE, DType.BF16)),
        _binary("div", "lhs / rhs", arithmetic.divide, _WIDE, cost="exp"),
        _extremum("maximum", "max", np.maximum),
        _extremum("minimum", "min", np.minimum),
        _binary("rem", "fmod(lhs, rhs)", np.fmod, _WIDE, cost="exp"),
        _binary("and_", "lhs & rhs", np.bitwise_and, _BITS),
        _binary("or_", "lhs | rhs", np.bitwise_or, _BITS),
        _binary("xor", "lhs ^ rhs", np.bitwise_xor, _BITS, (*_BINARY, scratch())),
        _binary("shl", "lhs << rhs", np.left_shift, _BITS),
        _binary("shr", "lhs >> rhs", np.right_shift, _BITS),
        _unary("not_", "~src", np.invert, _BITS),
        _unary("neg", "-src", np.negative, (*_WIDE, DType.BF16)),
        _unary("abs", "|src|", np.abs, (*FLOATS, *_SIGNED)),
        _unary("exp", "exp(src)", np.exp, FLOATS, "exp"),
        _unary("log", "ln(src)", np.log, FLOATS, "exp"),
        _unary("sqrt", "sqrt(src)", np.sqrt, FLOATS, "exp"),
        _unary("rsqrt", "1 / sqrt(src)", arithmetic.rsqrt, FLOATS, "rsqrt"),
        _unary("recip", "1 / src", np.reciprocal, FLOATS, "exp"),
        _unary("relu", "max(src, 0)", arithmetic.relu, (*FLOATS, DType.INT32)),
        _compare("eq", "==", np.equal),
        _compare("ne", "!=", np.not_equal),
        _compare("lt", "<", np.less),
        _compare("le", "<=", np.less_equal),
        _compare("gt", ">", np.greater),
        _compare("ge", ">=", np.greater_equal),
        OpRecord(
            "select",
            "`out = lhs` where the bit of `mask` is set, and `rhs` elsewhere.",
            "select",
            (output(), tile("mask"), tile("lhs"), tile_or_scalar("rhs"), scratch()),
            Pipe.V,
            check=_check_select,
        ),
        OpRecord(
            "cast",
            "Convert to `out`'s dtype. By default ties round away from zero, and overflow saturates.",
            "cast",
            (output(), tile("src"), ROUND_MODE),
            Pipe.V,
            tuple(CASTS),
            check=_check_cast,
        ),
    )
}


def _with_scalar(name: str, general: str) -> OpRecord:
    record = PRIMITIVES[general]

    def expand(op: Op) -> tuple[Op, ...]:
        return (call(record, op, op.operands["out"], op.operands["lhs"], op.operands["rhs"]),)

    params = (output(), tile("lhs"), scalar("rhs"))
    exported = general in ("add", "sub", "mul")
    return composed(
        name, f"`{general}` with a scalar.", params, expand, dtypes=record.dtypes, exported=exported
    )


RECORDS = (
    *PRIMITIVES.values(),
    *(_with_scalar(f"{name}s", name) for name in ("add", "sub", "mul", "div", "shl", "shr")),
    _with_scalar("maxs", "maximum"),
    _with_scalar("mins", "minimum"),
    _with_scalar("ands", "and_"),
)
