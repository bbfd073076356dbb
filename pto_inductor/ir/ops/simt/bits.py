"""The conversions and the integer functions of `pl.simt`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Op, Var
from pto_inductor.ir.ops.common import INT32S, INT64S, NUMBERS, option, require, scalar
from pto_inductor.ir.ops.enums import RoundMode
from pto_inductor.ir.ops.record import OpRecord, Param
from pto_inductor.ir.ops.simt.common import function, working_dtype
from pto_inductor.ir.types import DType, Pipe

_SIGNED = (DType.INT32, DType.INT64)
_UNSIGNED = (DType.UINT32, DType.UINT64)


def _exactly(formula: Callable[..., int]) -> Callable[..., np.ndarray]:
    """`formula` takes the operands' width and then each as a Python integer. Its result wraps."""

    def meaning(*operands: np.ndarray) -> np.ndarray:
        width = 8 * operands[0].itemsize
        rows = zip(*(operand.tolist() for operand in operands), strict=True)
        return np.array([formula(width, *row) % 2**64 for row in rows], np.uint64)

    return meaning


def _low_24_bits(value: np.ndarray) -> np.ndarray:
    return value << 8 >> 8  # which extends the sign of a signed one


def _permuted(width: int, low: int, high: int, selector: int) -> int:
    source = (high << 32 | low).to_bytes(8, "little")
    return int.from_bytes(bytes(source[selector >> 4 * place & 7] for place in range(4)), "little")


def _doubled(op: Op) -> DType:
    return DType.UINT64 if working_dtype(op) is DType.UINT32 else DType.INT64


def _check_cast(op: Op) -> None:
    to_half = (working_dtype(op), op.options["dtype"]) == (DType.FP32, DType.FP16)
    require(op, to_half or op.options["mode"] is not RoundMode.CAST_ODD, "CAST_ODD takes only FP32 to FP16")


def _check_bitcast(op: Op) -> None:
    source, target = working_dtype(op), op.options["dtype"]
    fits = source.bits == target.bits and source.is_float != target.is_float
    message = f"takes a float to an integer of its width or back, not {source.name} to {target.name}"
    require(op, fits, message, "convert a value with pl.simt.cast")


def _conversion(name: str, summary: str, check: Callable[[Op], None], *more: Param) -> OpRecord:
    dtype = replace(option("dtype", (*NUMBERS, *INT64S, DType.BOOL)), keyword_only=False)
    return OpRecord(
        f"simt.{name}",
        summary,
        f"simt.{name}",
        (scalar("value"), dtype, *more),
        Pipe.V,
        results=lambda op: (Var("", op.options["dtype"]),),
        check=check,
    )


def _integer(name: str, summary: str, operands: str, dtypes: Any, formula: Any, *gives: Any) -> OpRecord:
    return function(name, summary, operands, dtypes, _exactly(formula), *gives)


RECORDS = (
    _conversion(
        "cast",
        "Convert a scalar. A float saturates as an integer, and is truncated unless `mode` says otherwise.",
        _check_cast,
        option("mode", RoundMode, RoundMode.CAST_NONE),
    ),
    _conversion("bitcast", "The same bits as another dtype.", _check_bitcast),
    _integer(
        "popcount", "How many bits are set.", "value", _UNSIGNED, lambda _, x: x.bit_count(), DType.INT32
    ),
    _integer(
        "clz",
        "How many zeros stand before the highest set bit.",
        "value",
        _SIGNED,
        lambda width, x: width - (x % 2**width).bit_length(),
        DType.INT32,
    ),
    _integer(
        "ffs",
        "The place of the lowest set bit, from 1; or 0.",
        "value",
        (*INT32S, *INT64S),
        lambda _, x: (x & -x).bit_length(),
        DType.INT32,
    ),
    _integer("brev", "The bits in reverse.", "value", _UNSIGNED, lambda n, x: int(f"{x:0{n}b}"[::-1], 2)),
    _integer(
        "byte_perm",
        "Four of the operands' eight bytes, each named by four bits of `selector`.",
        "lhs rhs selector",
        (DType.UINT32,),
        _permuted,
    ),
    _integer(
        "mul_hi", "The product's upper half.", "lhs rhs", (*INT32S, *INT64S), lambda n, a, b: a * b >> n
    ),
    _integer("mul_i32_to_i64", "The whole product.", "lhs rhs", INT32S, lambda _, a, b: a * b, _doubled),
    function(
        "mul24",
        "The product of the lowest 24 bits of each.",
        "lhs rhs",
        INT32S,
        lambda a, b: _low_24_bits(a) * _low_24_bits(b),
    ),
    _integer("hadd", "The mean, rounded down.", "lhs rhs", INT32S, lambda _, a, b: (a + b) >> 1),
    _integer("rhadd", "The mean, rounded up.", "lhs rhs", INT32S, lambda _, a, b: (a + b + 1) >> 1),
    _integer(
        "sad",
        "`abs(lhs - rhs) + addend`.",
        "lhs rhs addend",
        INT32S,
        lambda _, a, b, c: abs(a - b) + c,
        DType.UINT32,
    ),
)
