"""ATen's pointwise ops, composed from the few that an `Expr` has.

A formula takes its tensors and numbers as `Expr`s, with truth values as 0 and 1. To fuse another op,
add a line to `FORMULAS`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from pto_inductor.lowering.expr import COMPARISONS, LOGIC, Expr, apply, const, where
from pto_inductor.lowering.values import Unsupported

ZERO, ONE = const(0), const(1)
TRUE, FALSE = const(True), const(False)
MINUS_INFINITY = const(-math.inf)


def _op(name: str) -> Callable[..., Expr]:
    return functools.partial(apply, name)


exp, log, sqrt, rsqrt, tanh, erf, sigmoid, floor, absolute = map(
    _op, ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "floor", "abs")
)
lt, le, gt, ge, eq, ne, maximum, minimum = map(
    _op, ("lt", "le", "gt", "ge", "eq", "ne", "maximum", "minimum")
)


def is_truth(x: Expr) -> bool:
    return x.op in COMPARISONS or x.op in LOGIC or x in (TRUE, FALSE)


def number(condition: Expr) -> Expr:
    return where(condition, ONE, ZERO)


def truth(x: Expr) -> Expr:
    if is_truth(x):
        return x
    if x.op == "where" and x.args[1:] == (ONE, ZERO):
        return x.args[0]
    return const(bool(x.detail)) if x.op == "const" else ne(x, ZERO)


def logsumexp(largest: Expr, total: Expr) -> Expr:
    """From a row's maximum and its `sum(exp(x - maximum))`, which is NaN where the maximum is infinite."""
    return where(eq(absolute(largest), math.inf), largest, log(total) + largest)


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.op == "const" and 0 < base.detail < math.inf and base is not ONE:
        return exp(exponent * math.log(base.detail))
    if exponent.op != "const" or not math.isfinite(exponent.detail):
        raise Unsupported("a power is fused only where its exponent or its base is a finite constant")
    power = exponent.detail
    if abs(power) == 0.5:
        return sqrt(base) if power > 0 else rsqrt(base)
    if not power.is_integer():
        return exp(log(where(eq(base, MINUS_INFINITY), math.inf, base)) * power)
    if abs(power) > 8:
        raise Unsupported("whole powers are fused up to 8")
    result = functools.reduce(operator.mul, [base] * int(abs(power))) if power else ONE
    return result if power >= 0 else 1 / result


def _log1p(x: Expr) -> Expr:
    # Scaling by what rounding kept of x restores the digits that 1 + x lost.
    rounded = x + 1
    return where(eq(rounded, 1), x, log(rounded) * where(gt(x, 1), ONE, x / (rounded - 1)))


def _expm1(x: Expr) -> Expr:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return where(lt(absolute(x), 0.125), series, exp(x) - 1)


def _softplus(x: Expr, beta: Expr = ONE, threshold: Expr | float = 20) -> Expr:
    return where(gt(x * beta, threshold), x, _log1p(exp(x * beta)) / beta)


def _clamp(x: Expr, min: Expr | float | None = None, max: Expr | float | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _normal_cdf(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return sigmoid(x * (2 * GELU_SLOPE + 2 * GELU_SLOPE * GELU_CUBIC * (x * x)))
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _gelu_backward(gradient: Expr, x: Expr, approximate: str = "none") -> Expr:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * GELU_SLOPE + 6 * GELU_SLOPE * GELU_CUBIC * (x * x))
    else:
        density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return gradient * (cdf + x * density)


def _divide(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is not None:
        raise Unsupported("a division that rounds is fused only as `//` of index arithmetic by a constant")
    return x / y


def _floor_divide(x: Expr, divisor: Expr) -> Expr:
    if divisor.op != "const" or divisor.detail <= 0:
        raise Unsupported("`//` and `%` are fused only by a positive constant")
    return floor((x + 0.5) / divisor)  # the half keeps a rounded quotient from crossing a whole number


def _logic(op: str) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *map(truth, operands))


def _xor(x: Expr, y: Expr) -> Expr:
    return ne(number(truth(x)), number(truth(y)))


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{
        name: _op(name)
        for name in ("neg", "abs", "exp", "log", "sqrt", "rsqrt", "floor", "tanh", "erf", "sigmoid")
    },
    **{name: _op(name) for name in ("mul", "maximum", "minimum", *COMPARISONS)},
    **{f"logical_{name}": _logic(name) for name in LOGIC},
    "logical_xor": _xor,
    "add": lambda x, y, alpha=ONE: x + y * alpha,
    "sub": lambda x, y, alpha=ONE: x - y * alpha,
    "rsub": lambda x, y, alpha=ONE: y - x * alpha,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, y, z, value=ONE: x + value * y * z,
    "addcdiv": lambda x, y, z, value=ONE: x + value * y / z,
    "ceil": lambda x: -floor(-x),
    "sign": lambda x: number(gt(x, 0)) - number(lt(x, 0)),
    "sgn": lambda x: number(gt(x, 0)) - number(lt(x, 0)),
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": _expm1,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "isnan": lambda x: ne(x, x),
    "isinf": lambda x: eq(absolute(x), math.inf),
    "isneginf": lambda x: eq(x, MINUS_INFINITY),
    "isposinf": lambda x: eq(x, math.inf),
    "where": lambda condition, x, y: where(truth(condition), x, y),
    "masked_fill": lambda x, mask, fill: where(truth(mask), fill, x),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: maximum(x, 0),
    "threshold": lambda x, threshold, value: where(le(x, threshold), value, x),
    "leaky_relu": lambda x, slope=0.01: where(gt(x, 0), x, x * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "elu": lambda x, alpha=1, scale=1, rate=1: where(gt(x, 0), x, _expm1(x * rate) * alpha) * scale,
    "softplus": _softplus,
    "mish": lambda x: x * tanh(_softplus(x)),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x, approximate="none": x * _normal_cdf(x, approximate),
    "gelu_backward": _gelu_backward,
    "silu_backward": lambda gradient, x: gradient * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda gradient, y: gradient * (y * (1 - y)),
    "threshold_backward": lambda gradient, x, threshold: where(le(x, threshold), ZERO, gradient),
    "leaky_relu_backward": lambda gradient, x, slope, _: where(gt(x, 0), gradient, gradient * slope),
    "native_dropout_backward": lambda gradient, kept, scale: gradient * (kept * scale),
}

# These mean something else for other result types.
TRUTH_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{f"bitwise_{name}": _logic(name) for name in LOGIC},
    "bitwise_xor": _xor,
}
INTEGER_FORMULAS: dict[str, Callable[..., Expr]] = {
    "floor_divide": _floor_divide,
    "div": lambda x, y, rounding_mode: (
        _floor_divide(x, y) if rounding_mode == "floor" else _divide(x, y, "trunc")
    ),
    "remainder": lambda x, y: x - _floor_divide(x, y) * y,
}

# Eager rounds these ops' numbers to the tensor's type first.
ROUND_THEIR_NUMBERS = frozenset({*COMPARISONS, "masked_fill", "clamp", "clamp_min", "clamp_max"})


def simplify(node: Expr) -> Expr:
    """Drops the noise at the top of an expression. It is a rule for `rewrite`."""
    match node.op, node.args:
        case "mul" | "div", (x, y) if y is ONE:
            return x
        case "mul", (x, y) if x is ONE:
            return y
        case "add" | "sub", (x, y) if y is ZERO:
            return x
        case "add", (x, y) if x is ZERO:
            return y
        case "add" | "sub" | "mul", (x, y) if x.op == y.op == "const":
            return const(getattr(operator, node.op)(x.detail, y.detail))
        case "where", (condition, x, y) if condition.op == "const":
            return x if condition.detail else y
        case "where", (condition, x, y) if condition.op == "not":
            return where(condition.args[0], y, x)
        case "ne", (x, y) if y is ZERO:
            return truth(x)
        case "not", (x,) if x.op in ("not", "const"):
            return x.args[0] if x.args else const(not x.detail)
        case "and" | "or", (x, y) if "const" in (x.op, y.op):
            known, other = (x, y) if x.op == "const" else (y, x)
            return other if known.detail == (node.op == "and") else known
    return node
