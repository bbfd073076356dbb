"""The functions of `pl` that compute one scalar from others."""

from __future__ import annotations

import math

from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Const, Scalar
from pto_inductor.ir.types import DType
from pto_inductor.language import constants, values
from pto_inductor.language.builder import Builder
from pto_inductor.language.intrinsics import dtype_of, intrinsic, known, scalar_dtype
from pto_inductor.language.values import Value

_WHOLE = 2.0**23  # from here on, every fp32 number is an integer


def _extreme(op: str, left: Value, right: Value) -> Value:
    if isinstance(left, values.Number) and isinstance(right, values.Number):
        return constants.fold(op, left, right)
    what = f"an operand of pl.{op} (for tiles, use pl.{op}imum)"
    return scalars.binary(op, values.to_scalar(left, what), values.to_scalar(right, what))


@intrinsic("min")
def minimum(builder: Builder, lhs: Value, rhs: Value, /) -> Value:
    """The smaller of two scalars."""
    return _extreme("min", lhs, rhs)


@intrinsic("max")
def maximum(builder: Builder, lhs: Value, rhs: Value, /) -> Value:
    """The larger of two scalars."""
    return _extreme("max", lhs, rhs)


@intrinsic("const")
def const(builder: Builder, value: Value, dtype: Value, /) -> Scalar:
    """A number as a constant of the given dtype."""
    return scalars.cast(values.to_scalar(known(value, "the value of pl.const")), dtype_of(dtype))


@intrinsic("astype")
def astype(builder: Builder, x: Value, dtype: Value, /) -> Scalar:
    """A scalar as another dtype. As in C, a float is truncated to an integer, and an integer wraps."""
    return scalars.cast(values.to_scalar(x, "the operand of pl.astype"), scalar_dtype(dtype))


def _magnitude(x: Scalar) -> Scalar:
    return scalars.binary("max", scalars.binary("-", scalars.constant(0, x.dtype), x), x)


@intrinsic("scalar_abs")
def scalar_abs(builder: Builder, x: Value, /) -> Value:
    """The absolute value of a scalar."""
    if isinstance(x, values.Number):
        return abs(x)
    x = values.to_scalar(x, "the operand of pl.scalar_abs (for tiles, use pl.abs)")
    return scalars.cast(_magnitude(x), x.dtype)


def _rounded_down(x: Scalar) -> Scalar:
    if isinstance(x, Const):
        return Const(
            math.copysign(math.floor(x.value), x.value) if math.isfinite(x.value) else x.value, x.dtype
        )
    is_small = scalars.binary("<", _magnitude(x), Const(_WHOLE, DType.FP32))
    return scalars.select(is_small, scalars.binary("floor_div", x, Const(1.0, x.dtype)), x)


@intrinsic("floor")
def floor(builder: Builder, x: Value, /) -> Value:
    """A scalar rounded down to a whole number, in its own dtype."""
    scalar = values.to_scalar(x, "the operand of pl.floor")
    return _rounded_down(scalar) if scalar.dtype.is_float else x


@intrinsic("ceil")
def ceil(builder: Builder, x: Value, /) -> Value:
    """A scalar rounded up to a whole number, in its own dtype."""
    scalar = values.to_scalar(x, "the operand of pl.ceil")
    return scalars.unary("neg", _rounded_down(scalars.unary("neg", scalar))) if scalar.dtype.is_float else x


@intrinsic("ceildiv")
def ceildiv(builder: Builder, lhs: Value, rhs: Value, /) -> Value:
    """`lhs / rhs`, rounded up."""
    if isinstance(lhs, values.Number) and isinstance(rhs, values.Number):
        return -constants.fold("//", -lhs, rhs)
    left, right = (values.to_scalar(each, "an operand of pl.ceildiv") for each in (lhs, rhs))
    quotient = scalars.binary("floor_div", left, right)
    is_inexact = scalars.truth(scalars.binary("floor_mod", left, right))
    one, zero = (scalars.constant(each, quotient.dtype) for each in (1, 0))
    return scalars.binary("+", quotient, scalars.select(is_inexact, one, zero))
