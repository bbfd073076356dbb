"""What the records of `pl.simt` are written with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pto_inductor.ir.nodes import Const, Op, Scalar, Var
from pto_inductor.ir.ops.common import names, require, scalar
from pto_inductor.ir.ops.record import OpRecord, Param
from pto_inductor.ir.types import DType, Pipe

HALVES = (DType.FP16, DType.BF16)
FP32 = (DType.FP32,)
FLOATS = (*HALVES, *FP32)
CONVERT = "convert it with pl.simt.cast"
# These operands count, rather than hold data, so they are integers whatever the op works on.
COUNTS = ("order", "exponent", "src_lane", "delta", "lane_mask", "width")


def scalar_operands(op: Op) -> dict[str, Scalar]:
    return {name: value for name, value in op.operands.items() if isinstance(value, Scalar)}


def working_dtype(op: Op) -> DType:
    """The dtype of an op's data. A literal takes that of the other operands."""
    data = [value for name, value in scalar_operands(op).items() if name not in COUNTS]
    typed = [value.dtype for value in data if not isinstance(value, Const)]
    if typed or not data:
        return typed[0] if typed else DType.UINT32
    allowed = op.record.dtypes
    wanted = DType.FP32 if any(value.dtype.is_float for value in data) else data[0].dtype
    return wanted if wanted in allowed or not allowed else allowed[-1]


def check_operands(op: Op, dtype: DType) -> None:
    """Integers of two widths are converted, since `index + 1` is wider here than it is on the chip."""
    for name, value in scalar_operands(op).items():
        if name in COUNTS or not dtype.is_float:
            require(op, not value.dtype.is_float, f"`{name}` is {value.dtype.name}, not an integer", CONVERT)
        elif not isinstance(value, Const):
            require(op, value.dtype is dtype, f"`{name}` is {value.dtype.name}, not {dtype.name}", CONVERT)


def check_dtypes(op: Op) -> None:
    dtype, allowed = working_dtype(op), op.record.dtypes
    require(op, dtype in allowed or not allowed, f"takes {names(allowed)}, not {dtype.name}", CONVERT)
    check_operands(op, dtype)


def function(
    name: str,
    summary: str,
    operands: str,
    dtypes: tuple[DType, ...],
    meaning: Callable[..., Any],
    gives: DType | Callable[[Op], DType] = working_dtype,
    *,
    form: str = "simt.function",
    more: Sequence[Param] = (),
) -> OpRecord:
    """An op that gives one scalar. `meaning` takes an array for each operand, with floats as float64."""
    return OpRecord(
        f"simt.{name}",
        summary,
        form,
        (*map(scalar, operands.split()), *more),
        Pipe.V,
        dtypes,
        meaning,
        results=lambda op: (Var("", gives if isinstance(gives, DType) else gives(op)),),
        check=check_dtypes,
    )
