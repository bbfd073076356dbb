"""Vector ops that work element by element over the valid region of their destination."""

from __future__ import annotations

from pto_inductor.ir.nodes import Op, TileRef
from pto_inductor.ir.ops import arithmetic
from pto_inductor.ir.ops.arithmetic import Formula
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
    name: str, text: str, formula: Formula, dtypes: tuple[DType, ...], cost: str | None = None
) -> OpRecord:
    params = (output(), tile("src"))
    return OpRecord(
        name,
        f"`out = {text}`.",
        "unary",
        params,
        Pipe.V,
        dtypes,
        formula.meaning,
        check=check_elementwise,
        cost=cost,
        cpp=formula.cpp,
    )


def _binary(
    name: str,
    text: str,
    formula: Formula,
    dtypes: tuple[DType, ...],
    params: tuple[Param, ...] = _BINARY,
    cost: str | None = None,
) -> OpRecord:
    return OpRecord(
        name,
        f"`out = {text}`.",
        "binary",
        params,
        Pipe.V,
        dtypes,
        formula.meaning,
        check=check_elementwise,
        cost=cost,
        cpp=formula.cpp,
    )


def _extremum(name: str, short: str, formula: Formula) -> OpRecord:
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
    return OpRecord(
        name,
        summary,
        "binary",
        params,
        Pipe.V,
        _ANY,
        formula.meaning,
        check=check,
        expand=expand,
        cpp=formula.cpp,
    )


def _check_compare(op: Op) -> None:
    require_one_dtype(op, "lhs", "rhs")
    require_row_major(op)
    require_dtype(op, "out", (DType.UINT8, DType.UINT32), "declare the mask as a DT_UINT8 tile")


def _compare(name: str, sign: str, formula: Formula) -> OpRecord:
    summary = f"Set one bit of `out` for each element where `lhs {sign} rhs`, low bit first, for `select`."
    return OpRecord(
        name,
        summary,
        "compare",
        _BINARY,
        Pipe.V,
        _ANY,
        formula.meaning,
        check=_check_compare,
        cpp=formula.cpp,
    )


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
        _binary("add", "lhs + rhs", arithmetic.ADD, _ANY),
        _binary("sub", "lhs - rhs", arithmetic.SUB, _ANY),
        _binary("mul", "lhs * rhs", arithmetic.MUL, (*_WIDE, DType.BF16)),
        _binary("div", "lhs / rhs", arithmetic.DIV, _WIDE, cost="exp"),
        _extremum("maximum", "max", arithmetic.MAX),
        _extremum("minimum", "min", arithmetic.MIN),
        _binary("rem", "fmod(lhs, rhs)", arithmetic.REM, _WIDE, cost="exp"),
        _binary("and_", "lhs & rhs", arithmetic.AND, _BITS),
        _binary("or_", "lhs | rhs", arithmetic.OR, _BITS),
        _binary("xor", "lhs ^ rhs", arithmetic.XOR, _BITS, (*_BINARY, scratch())),
        _binary("shl", "lhs << rhs", arithmetic.SHIFT_LEFT, _BITS),
        _binary("shr", "lhs >> rhs", arithmetic.SHIFT_RIGHT, _BITS),
        _unary("not_", "~src", arithmetic.NOT, _BITS),
        _unary("neg", "-src", arithmetic.NEG, (*_WIDE, DType.BF16)),
        _unary("abs", "|src|", arithmetic.ABS, (*FLOATS, *_SIGNED)),
        _unary("exp", "exp(src)", arithmetic.EXP, FLOATS, "exp"),
        _unary("log", "ln(src)", arithmetic.LOG, FLOATS, "exp"),
        _unary("sqrt", "sqrt(src)", arithmetic.SQRT, FLOATS, "exp"),
        _unary("rsqrt", "1 / sqrt(src)", arithmetic.RSQRT, FLOATS, "rsqrt"),
        _unary("recip", "1 / src", arithmetic.RECIP, FLOATS, "exp"),
        _unary("relu", "max(src, 0)", arithmetic.RELU, (*FLOATS, DType.INT32)),
        *(_compare(name, *how) for name, how in arithmetic.COMPARISONS.items()),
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
