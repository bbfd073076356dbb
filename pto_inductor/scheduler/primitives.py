"""Rewrites expressions into the few ops that the vector cores have.

What is left is `add sub mul div maximum minimum neg abs exp log sqrt`, the two reductions, and `where`,
whose condition is always a comparison.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pto_inductor.lowering.expr import COMPARISONS, LOGIC, Expr, apply, const, rewrite, where

LOWEST = float(np.finfo(np.float32).min)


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


def to_primitives(roots: Iterable[Expr]) -> list[Expr]:
    return [_number(root) for root in rewrite(roots, _lower)]


def _lower(node: Expr) -> Expr:
    if node.op != "where" and node.op not in LOGIC:
        node = Expr(node.op, tuple(map(_number, node.args)), node.detail)
    match node.op, node.args:
        case "tanh", (x,):
            return TANH(x)
        case "erf", (x,):
            return ERF(x)
        case "sigmoid", (x,):
            return 1.0 / (apply("exp", -x) + 1.0)
        case "rsqrt", (x,):
            return 1.0 / apply("sqrt", x)
        case "floor", (x,):
            return _floor(x)
        case "where", (condition, then, otherwise):
            return _select(condition, then, otherwise)
        case "div", (x, divisor) if _has_safe_reciprocal(divisor):
            return x * (1.0 / divisor.detail if divisor.op == "const" else 1.0 / divisor)
        case "mul", (a, b) if const(1.0) in (a, b):
            return b if a is const(1.0) else a
        case "row_max", (x,) if x.op == "mul" and x.args[1].op == "const" and 0 < x.args[1].detail < math.inf:
            return apply("row_max", x.args[0]) * x.args[1]  # rounding is monotonic, so this is exact
    return node


def _has_safe_reciprocal(divisor: Expr) -> bool:
    """Division is a quarter as fast as multiplication, and a reciprocal in range costs half an ulp."""
    if divisor.op == "const":
        return 1e-30 < abs(divisor.detail) < 1e30
    if divisor.op != "row_sum" or divisor.args[0].op != "exp":
        return False
    return divisor.args[0].args[0].op == "sub" and is_shifted_by_max(divisor.args[0].args[0])


def is_shifted_by_max(difference: Expr) -> bool:
    """Whether this is `x - row_max(x)`, as it stands before or after `to_primitives`."""
    x, shift = difference.args
    return shift is apply("row_max", x) or shift is _lower(apply("row_max", x))


def _select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """The Tile API has no logic on masks, so `and`, `or` and `not` become nested selections."""
    match condition.op, condition.args:
        case "const", _:
            return then if condition.detail else otherwise
        case "not", (x,):
            return _select(x, otherwise, then)
        case "and", (x, y):
            return _select(x, _select(y, then, otherwise), otherwise)
        case "or", (x, y):
            return _select(x, then, _select(y, then, otherwise))
        case op, _ if op not in COMPARISONS:  # a bool tensor or a choice between truth values: 0 or 1
            condition = apply("ne", condition, 0.0)
    return where(condition, _number(then), _number(otherwise))


def _number(value: Expr) -> Expr:
    """A truth value as 0 or 1."""
    if value.op in COMPARISONS or value.op in LOGIC:
        return _select(value, const(1.0), const(0.0))
    return const(float(value.detail)) if value.op == "const" else value


def _floor(x: Expr) -> Expr:
    whole = 2.0**23  # from here on, every fp32 number is an integer
    shift = where(apply("lt", x, 0.0), -whole, whole)
    nearest = where(apply("lt", apply("abs", x), whole), (x + shift) - shift, x)
    return where(apply("gt", nearest, x), nearest - 1.0, nearest)


def _clamp(x: Expr, limit: float) -> Expr:
    return apply("minimum", apply("maximum", x, -limit), limit)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total
