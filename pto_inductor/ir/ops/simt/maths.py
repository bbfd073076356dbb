"""The floating-point functions of `pl.simt`. They are exact here, where the chip may be a few units off."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch

from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import INT8S, INT16S, INT32S, INT64S, option
from pto_inductor.ir.ops.record import OpRecord
from pto_inductor.ir.ops.simt.common import FLOATS, FP32, HALVES, function, working_dtype
from pto_inductor.ir.types import DType

Meaning = Callable[..., Any]


def _from_torch(name: str) -> Meaning:
    return lambda value: getattr(torch.special, name)(torch.tensor(value, device="cpu")).numpy()


def _from_c(name: str, *parameters: Any) -> Meaning:
    """NumPy lacks these, and Python's `math` raises where C gives NaN or an infinity."""

    def meaning(*operands: np.ndarray) -> np.ndarray:
        prototype = ctypes.CFUNCTYPE(ctypes.c_double, *parameters, ctypes.c_double)
        return np.frompyfunc(prototype((name, ctypes.CDLL(None))), len(operands), 1)(*operands).astype(float)

    return meaning


def _norm(*sides: np.ndarray) -> np.ndarray:
    return reduce(np.hypot, sides)


def _inverse_norm(*sides: np.ndarray) -> np.ndarray:
    return 1 / _norm(*sides)


def _sinpi(value: np.ndarray) -> np.ndarray:
    turn = np.fmod(value, 2)
    return np.where(turn == np.trunc(turn), np.copysign(0, value), np.sin(np.pi * turn))


def _cospi(value: np.ndarray) -> np.ndarray:
    turn = np.fmod(np.abs(value), 2)
    return np.where(turn % 1 == 0.5, 0, np.cos(np.pi * turn))


def _logb(value: np.ndarray) -> np.ndarray:
    return np.floor(np.log2(np.abs(value)))


def _scaled(value: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return value * np.exp2(exponent.astype(float).clip(-400, 400))


def _extreme(pick: Meaning, of_signs: Meaning) -> Meaning:
    """`pick`, with -0 below +0."""

    def meaning(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        if lhs.dtype.kind != "f":
            return pick(lhs, rhs)
        zero = np.where(of_signs(np.signbit(lhs), np.signbit(rhs)), -0.0, 0.0)
        return np.where((lhs == 0) & (rhs == 0), zero, pick(lhs, rhs))

    return meaning


def _rounding(name: str, summary: str, meaning: Meaning) -> OpRecord:
    def gives(op: Op) -> DType:
        return op.options["dtype"] or working_dtype(op)

    more = (option("dtype", (None, *FLOATS, DType.INT64), None),)
    return function(name, summary, "value", FLOATS, meaning, gives, more=more)


def _unordered(name: str, symbol: str, compare: Meaning) -> OpRecord:
    def meaning(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        return compare(lhs, rhs) | np.isnan(lhs) | np.isnan(rhs)

    return function(name, f"`lhs {symbol} rhs`, or either is NaN.", "lhs rhs", HALVES, meaning, DType.BOOL)


_OF_ONE: dict[tuple[DType, ...], dict[str, tuple[str, Meaning]]] = {
    FLOATS: {
        "sqrt": ("The square root.", np.sqrt),
        "rsqrt": ("One over the square root.", lambda x: 1 / np.sqrt(x)),
        "exp": ("e to this power.", np.exp),
        "exp2": ("2 to this power.", np.exp2),
        "exp10": ("10 to this power.", lambda x: 10**x),
        "log": ("The natural logarithm.", np.log),
        "log2": ("The logarithm to base 2.", np.log2),
        "log10": ("The logarithm to base 10.", np.log10),
        "sin": ("The sine.", np.sin),
        "cos": ("The cosine.", np.cos),
        "tanh": ("The hyperbolic tangent.", np.tanh),
        "floor": ("Round down.", np.floor),
        "ceil": ("Round up.", np.ceil),
        "trunc": ("Round towards zero.", np.trunc),
    },
    HALVES: {"rcp": ("The reciprocal.", np.reciprocal)},
    FP32: {
        "cbrt": ("The cube root.", np.cbrt),
        "rcbrt": ("One over the cube root.", lambda x: 1 / np.cbrt(x)),
        "expm1": ("`exp(value) - 1`.", np.expm1),
        "log1p": ("`log(1 + value)`.", np.log1p),
        "logb": ("The binary exponent, as a float.", _logb),
        "tan": ("The tangent.", np.tan),
        "asin": ("The inverse sine.", np.arcsin),
        "acos": ("The inverse cosine.", np.arccos),
        "atan": ("The inverse tangent.", np.arctan),
        "sinh": ("The hyperbolic sine.", np.sinh),
        "cosh": ("The hyperbolic cosine.", np.cosh),
        "asinh": ("The inverse hyperbolic sine.", np.arcsinh),
        "acosh": ("The inverse hyperbolic cosine.", np.arccosh),
        "atanh": ("The inverse hyperbolic tangent.", np.arctanh),
        "sinpi": ("The sine of π times this.", _sinpi),
        "cospi": ("The cosine of π times this.", _cospi),
        "tanpi": ("The tangent of π times this.", lambda x: _sinpi(x) / _cospi(x)),
        "saturate": ("Clamp to [0, 1]. NaN gives 0.", lambda x: np.where(x > 0, np.minimum(x, 1), 0.0)),
        "erf": ("The error function.", _from_torch("erf")),
        "erfc": ("`1 - erf(value)`.", _from_torch("erfc")),
        "erfcx": ("`exp(value²) * erfc(value)`.", _from_torch("erfcx")),
        "erfinv": ("The inverse of `erf`.", _from_torch("erfinv")),
        "erfcinv": ("The inverse of `erfc`.", lambda x: 0 - _from_torch("ndtri")(x / 2) / 2**0.5),
        "normcdf": ("The standard normal distribution.", lambda x: _from_torch("erfc")(-x / 2**0.5) / 2),
        "normcdfinv": ("The inverse of `normcdf`.", _from_torch("ndtri")),
        "tgamma": ("The gamma function.", _from_c("tgamma")),
        "lgamma": ("The logarithm of the gamma function's magnitude.", _from_torch("gammaln")),
        "j0": ("Bessel's J of order 0.", _from_c("j0")),
        "j1": ("Bessel's J of order 1.", _from_c("j1")),
        "y0": ("Bessel's Y of order 0.", _from_c("y0")),
        "y1": ("Bessel's Y of order 1.", _from_c("y1")),
        "cyl_bessel_i0": ("Bessel's I of order 0.", lambda x: _from_torch("i0")(x.clip(-100, 100))),
        "cyl_bessel_i1": ("Bessel's I of order 1.", lambda x: _from_torch("i1")(x.clip(-100, 100))),
    },
}
_ORDERED = (*INT8S, *INT16S, *INT32S, *INT64S, *FLOATS)

RECORDS = (
    *(
        function(name, summary, "value", dtypes, meaning)
        for dtypes, functions in _OF_ONE.items()
        for name, (summary, meaning) in functions.items()
    ),
    _rounding("rint", "Round to the nearest integer, with ties to even.", np.rint),
    _rounding(
        "round",
        "Round to the nearest integer, with ties away from zero.",
        lambda x: np.trunc(x + np.copysign(0.5, x)),
    ),
    function("abs", "The magnitude.", "value", (DType.INT32, DType.INT64, *FLOATS), np.abs),
    function("isnan", "Whether it is NaN.", "value", FLOATS, np.isnan, DType.BOOL),
    function("isinf", "Whether it is infinite.", "value", FLOATS, np.isinf, DType.BOOL),
    function("isfinite", "Whether it is finite.", "value", (DType.FP16, *FP32), np.isfinite, DType.BOOL),
    function("signbit", "The sign bit, as 0 or 1.", "value", FP32, np.signbit, DType.INT32),
    function(
        "ilogb",
        "The binary exponent. 0 and NaN give the least INT32.",
        "value",
        FP32,
        lambda x: np.where(np.isnan(x), -np.inf, _logb(x)),
        DType.INT32,
    ),
    function("min", "The smaller. A NaN is passed over.", "lhs rhs", _ORDERED, _extreme(np.fmin, np.maximum)),
    function("max", "The larger. A NaN is passed over.", "lhs rhs", _ORDERED, _extreme(np.fmax, np.minimum)),
    function("min_nan", "The smaller, or NaN.", "lhs rhs", HALVES, _extreme(np.minimum, np.maximum)),
    function("max_nan", "The larger, or NaN.", "lhs rhs", HALVES, _extreme(np.maximum, np.minimum)),
    _unordered("equ", "==", operator.eq),
    _unordered("ltu", "<", operator.lt),
    _unordered("leu", "<=", operator.le),
    _unordered("gtu", ">", operator.gt),
    _unordered("geu", ">=", operator.ge),
    function(
        "fma", "`lhs * rhs + addend`, rounded once.", "lhs rhs addend", FLOATS, lambda a, b, c: a * b + c
    ),
    function(
        "fma_relu",
        "`fma`, with 0 for a negative result.",
        "lhs rhs addend",
        HALVES,
        lambda a, b, c: np.maximum(a * b + c, 0),
    ),
    function("pow", "`lhs` to the power `rhs`.", "lhs rhs", FP32, np.power),
    function("fmod", "What a truncating division leaves.", "lhs rhs", FP32, np.fmod),
    function(
        "remainder",
        "What a rounding division leaves.",
        "lhs rhs",
        FP32,
        _from_c("remainder", ctypes.c_double),
    ),
    function("fdim", "`lhs - rhs`, or 0.", "lhs rhs", FP32, lambda a, b: np.where(a <= b, 0, a - b)),
    function("atan2", "The angle of the point (x, y).", "y x", FP32, np.arctan2),
    function("copysign", "One's magnitude with the other's sign.", "magnitude sign", FP32, np.copysign),
    function(
        "nextafter",
        "The next float towards `direction`.",
        "value direction",
        FP32,
        lambda a, b: np.nextafter(a.astype(np.float32), b.astype(np.float32)),
    ),
    function("ldexp", "`value * 2**exponent`.", "value exponent", FP32, _scaled),
    function("scalbn", "`value * 2**exponent`.", "value exponent", FP32, _scaled),
    function("hypot", "The length of a vector.", "lhs rhs", FP32, _norm),
    function("norm3d", "The length of a vector.", "x y z", FP32, _norm),
    function("norm4d", "The length of a vector.", "x y z w", FP32, _norm),
    function("rhypot", "One over the length of a vector.", "lhs rhs", FP32, _inverse_norm),
    function("rnorm3d", "One over the length of a vector.", "x y z", FP32, _inverse_norm),
    function("rnorm4d", "One over the length of a vector.", "x y z w", FP32, _inverse_norm),
    function("jn", "Bessel's J of a whole order.", "order value", FP32, _from_c("jn", ctypes.c_int)),
    function("yn", "Bessel's Y of a whole order.", "order value", FP32, _from_c("yn", ctypes.c_int)),
)
