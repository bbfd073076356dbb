"""The chip's arithmetic on one lane, which tile ops, reductions and `vf` ops share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pto_inductor.ir.ops.record import Cpp


class Formula(NamedTuple):
    """The fields `meaning` and `cpp` of a record."""

    meaning: Callable[..., Any]
    cpp: Cpp | None = None


def divide(lhs: np.ndarray, rhs: Any) -> np.ndarray:
    """Integers divide as in C, towards zero."""
    if lhs.dtype.kind in "iu":
        return (lhs - np.fmod(lhs, rhs)) // rhs
    return lhs / rhs


def relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, values.dtype.type(0))


def _fused(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` with no rounding of the product."""
    if a.dtype.kind in "iu":
        return a * b + c
    return (a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)).astype(a.dtype)


def scaled_log(base: int) -> Formula:
    scale = 1 / math.log(base)
    return Formula(lambda a: np.log(a) * a.dtype.type(scale), Cpp(f"logarithm({{0}}) * {scale}f"))


# `rounded` keeps the C++ compiler from fusing a product into a difference.
_DIFFERENCE = "rounded({0}) - rounded({1})"

ADD = Formula(np.add, Cpp("{0} + {1}", identity="Lanes<{T}>{{}}"))
SUB = Formula(np.subtract, Cpp(_DIFFERENCE))
MUL = Formula(np.multiply, Cpp("{0} * {1}", identity="broadcast<{T}>(1)"))
DIV = Formula(divide, Cpp("divide({0}, {1})"))
REM = Formula(np.fmod)
MAX = Formula(np.maximum, Cpp("maximum({0}, {1})", "lowest<{T}>()", with_number="max_or_second({1}, {0})"))
MIN = Formula(np.minimum, Cpp("minimum({0}, {1})", "highest<{T}>()", with_number="min_or_second({1}, {0})"))
AND = Formula(np.bitwise_and, Cpp("{0} & {1}"))
OR = Formula(np.bitwise_or, Cpp("{0} | {1}"))
XOR = Formula(np.bitwise_xor, Cpp("{0} ^ {1}"))
NOT = Formula(np.invert, Cpp("~{0}"))
SHIFT_LEFT = Formula(np.left_shift, Cpp("shift_left({0}, {1})"))
SHIFT_RIGHT = Formula(np.right_shift, Cpp("shift_right({0}, {1})"))
NEG = Formula(np.negative, Cpp("-{0}"))
ABS = Formula(np.abs, Cpp("absolute({0})"))
ABS_SUB = Formula(lambda a, b: np.abs(a - b), Cpp(f"absolute({_DIFFERENCE})"))
RELU = Formula(relu, Cpp("maximum({0}, Lanes<{T}>{{}})"))
LEAKY_RELU = Formula(lambda a, slope: np.where(a >= 0, a, a * slope), Cpp("{0} >= 0 ? {0} : {0} * {1}"))
EXP = Formula(np.exp, Cpp("exponential({0})"))
EXP_SUB = Formula(lambda a, b: np.exp(a - b), Cpp(f"exponential_of_difference({_DIFFERENCE})"))
LOG = Formula(np.log, Cpp("logarithm({0})"))
SQRT = Formula(np.sqrt, Cpp("square_root({0})"))
RSQRT = Formula(lambda a: np.reciprocal(np.sqrt(a)), Cpp("1 / square_root({0})"))
RECIP = Formula(np.reciprocal, Cpp("1 / {0}"))
ADD_PRODUCT = Formula(lambda total, a, b: _fused(a, b, total), Cpp("{1} * {2} + {0}"))
MUL_ADD = Formula(_fused, Cpp("{0} * {1} + {2}"))


def _comparison(sign: str, meaning: Callable[..., Any]) -> tuple[str, Formula]:
    return sign, Formula(meaning, Cpp(f"{{0}} {sign} {{1}}"))


COMPARISONS = {
    "eq": _comparison("==", np.equal),
    "ne": _comparison("!=", np.not_equal),
    "lt": _comparison("<", np.less),
    "le": _comparison("<=", np.less_equal),
    "gt": _comparison(">", np.greater),
    "ge": _comparison(">=", np.greater_equal),
}
