"""Vector ops of several steps. The composed ones save no time, and overwrite `lhs` on the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops import arithmetic
from pto_inductor.ir.ops.common import (
    FLOATS,
    INT64S,
    NUMBERS,
    call,
    composed,
    option,
    output,
    require,
    require_dtype,
    require_row_major,
    scalar,
    tile,
    tile_type,
)
from pto_inductor.ir.ops.elementwise import PRIMITIVES, ROUND_MODE, check_elementwise
from pto_inductor.ir.ops.enums import QuantMode
from pto_inductor.ir.ops.record import Access, Kind, OpRecord, Param
from pto_inductor.ir.types import DType, Pipe, Space


def _steps(name: str, formula: str, *steps: str, inputs: tuple[str, ...] = ("lhs", "rhs")) -> OpRecord:
    """Each step is an op followed by its operands, the destination first."""
    program = [step.split() for step in steps]

    def expand(op: Op) -> tuple[Op, ...]:
        mode = {"cast": {"mode": op.options.get("mode")}}
        return tuple(
            call(PRIMITIVES[step], op, *(op.operands[operand] for operand in operands), **mode.get(step, {}))
            for step, *operands in program
        )

    written = {step[1] for step in program}
    updates_out = any("out" in step[2:] for step in program) and program[0][1] != "out"
    params = (
        tile("out", access=Access.UPDATE if updates_out else Access.WRITE),
        *(tile(name, access=Access.UPDATE if name in written else Access.READ) for name in inputs),
        *((option("target_type", DType), ROUND_MODE) if name.endswith("cast") else ()),
    )
    overwrites = f" Overwrites `{inputs[0]}`." if inputs[0] in written else ""
    return composed(name, f"`out = {formula}`.{overwrites}", params, expand)


def _partial(name: str, formula: str, meaning: Callable[..., Any]) -> OpRecord:
    summary = f"`out = {formula}` where both sources are valid, and a copy of the valid one elsewhere."
    params = (output(), tile("src0"), tile("src1"))
    return OpRecord(
        name, summary, "partial", params, Pipe.V, (*NUMBERS, *INT64S), meaning, check=check_elementwise
    )


def _check_axpy(op: Op) -> None:
    out, src = tile_type(op, "out").dtype, tile_type(op, "src").dtype
    require(
        op, out is src or (out, src) == (DType.FP32, DType.FP16), f"cannot add {src.name} into {out.name}"
    )
    require_row_major(op)


def _check_quant(op: Op) -> None:
    symmetric = op.options["mode"] is QuantMode.SYM
    require(op, symmetric or "offset" in op.operands, "QuantMode.ASYM needs an `offset` tile")
    require_dtype(op, "out", (DType.INT8 if symmetric else DType.UINT8,))


def _check_dequant(op: Op) -> None:
    for name in ("out", "scale", "offset"):
        require_dtype(op, name, (DType.FP32,))


RECORDS = (
    _steps("add_relu", "max(lhs + rhs, 0)", "add lhs lhs rhs", "relu out lhs"),
    _steps("sub_relu", "max(lhs - rhs, 0)", "sub lhs lhs rhs", "relu out lhs"),
    _steps("add_relu_cast", "cast(max(lhs + rhs, 0))", "add lhs lhs rhs", "relu lhs lhs", "cast out lhs"),
    _steps("sub_relu_cast", "cast(max(lhs - rhs, 0))", "sub lhs lhs rhs", "relu lhs lhs", "cast out lhs"),
    _steps("mul_cast", "cast(lhs * rhs)", "mul lhs lhs rhs", "cast out lhs"),
    _steps("mul_add_dst", "lhs * rhs + out", "mul lhs lhs rhs", "add out lhs out"),
    _steps("fused_mul_add", "lhs * out + rhs", "mul lhs lhs out", "add out lhs rhs"),
    _steps(
        "fused_mul_add_relu",
        "max(a * out + b, 0)",
        "mul a a out",
        "add a a b",
        "relu out a",
        inputs=("a", "b"),
    ),
    _steps("addc", "a + b + c", "add out a b", "add out out c", inputs=("a", "b", "c")),
    _partial("partadd", "src0 + src1", np.add),
    _partial("partmul", "src0 * src1", np.multiply),
    _partial("partmax", "max(src0, src1)", np.maximum),
    _partial("partmin", "min(src0, src1)", np.minimum),
    OpRecord(
        "axpy",
        "`out += alpha * src`, rounded once.",
        "axpy",
        (tile("out", access=Access.UPDATE), tile("src"), scalar("alpha")),
        Pipe.V,
        FLOATS,
        check=_check_axpy,
        cpp=arithmetic.ADD_PRODUCT.cpp,
    ),
    OpRecord(
        "quant",
        "`out = saturate(round(src * scale) + offset)`, with one `scale` and `offset` for each row.",
        "quant",
        (
            output(),
            tile("src"),
            tile("scale"),
            option("mode", QuantMode, default=QuantMode.SYM),
            Param("offset", (Kind.TILE,), spaces=(Space.Vec,), default=None, keyword_only=True),
        ),
        Pipe.V,
        (DType.FP32,),
        check=_check_quant,
    ),
    OpRecord(
        "dequant",
        "`out = (src - offset) * scale`, with one `scale` and `offset` for each row.",
        "dequant",
        (output(), tile("src"), tile("scale"), tile("offset")),
        Pipe.V,
        (DType.INT8, DType.INT16),
        check=_check_dequant,
    ),
)
