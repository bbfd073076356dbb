"""The functions that the vector cores lack, from those that they have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pto_inductor.lowering.expr import Expr, apply, cast, const, where
from pto_inductor.lowering.formulas import absolute, exp, log, lt, maximum, minimum, sqrt

_BEYOND_EXPONENTS = 160.0  # 2 to this power overflows fp32, and its inverse underflows
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -126, 127


@dataclass(frozen=True)
class OddRational:
    """`x * P(x²) / Q(x²)`, a minimax fit with a relative error of 4e-7 in fp32.

    Both polynomials are scaled up until six decimals, all that the vendor's compiler prints, hold every
    coefficient. At `limit` the fit is safely past 1, so clamping it saturates exactly.
    """

    numerator: tuple[float, ...]
    denominator: tuple[float, ...]
    limit: float

    def __call__(self, x: Expr) -> Expr:
        x = _clamp(x, self.limit)
        square = x * x
        return _clamp(x * _polynomial(square, self.numerator) / _polynomial(square, self.denominator), 1.0)


TANH = OddRational(
    (2147483648.0, 287355360.0, 7506721.5, 44257.72, 28.678982),
    (2147483648.0, 1003182848.0, 55570408.0, 705585.25, 1670.006),
    10.0,
)
ERF = OddRational(
    (9465530.0, 1623577.4, 445450.25, 32576.023, 2387.1184, 16.666342),
    (8388608.0, 4235054.0, 967627.5, 127568.01, 9945.339, 313.90356),
    4.25,
)


def _clamp(x: Expr, limit: float) -> Expr:
    return apply("minimum", apply("maximum", x, -limit), limit)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _nearest_exponent(x: Expr) -> Expr:
    """0 for NaN and infinity."""
    return where(lt(absolute(x), 2 * _BEYOND_EXPONENTS), apply("round", x), 0)


def _power_of_two(exponent: Expr) -> Expr:
    return Expr("bit_cast", torch.float32, ((exponent + 127) << 23,))


def _times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    """Exact. It takes two steps, since the power itself may be out of range."""
    half = apply("floor", exponent * 0.5)
    for part in half, exponent - half:
        x *= _power_of_two(cast(part, torch.int32))
    return x


def ldexp(x: Expr, exponent: Expr, known: tuple[int, int]) -> Expr:
    """`exponent` is an int32 within `known`. Each step takes as much of it as a normal number can have."""
    steps = min(max(math.ceil(known[0] / _LOWEST_EXPONENT), math.ceil(known[1] / _HIGHEST_EXPONENT)), 3)
    for step in range(steps):
        fits = step == steps - 1 < 2
        part = exponent if fits else minimum(maximum(exponent, _LOWEST_EXPONENT), _HIGHEST_EXPONENT)
        x, exponent = x * _power_of_two(part), exponent - part
    return x


def _exp2(x: Expr) -> Expr:
    x = _clamp(x, _BEYOND_EXPONENTS)
    whole = _nearest_exponent(x)
    return _times_power_of_two(exp((x - whole) * math.log(2)), whole)


def _log2(x: Expr) -> Expr:
    whole = _nearest_exponent(log(x) * (1 / math.log(2)))
    return whole + log(_times_power_of_two(x, -whole)) * (1 / math.log(2))


# `exp2` and `log2` are exact on powers of two.
COMPOSED: dict[str, Callable[[Expr], Expr]] = {
    "tanh": TANH,
    "erf": ERF,
    "sigmoid": lambda x: 1 / (exp(-x) + 1),
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": _exp2,
    "log2": _log2,
}
