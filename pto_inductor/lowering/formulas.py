"""ATen's pointwise ops, composed from the few that an `Expr` has.

A formula takes its tensors and numbers as `Expr`s of one type: fp32, an integer type, or truth values. To
fuse another op, add a line to the table of each type that it takes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import (
    COMPARISONS,
    FUNCTIONS,
    LOGIC,
    WHOLE_NUMBERS,
    Expr,
    apply,
    cast,
    const,
    where,
)

Formula = Callable[..., Expr]
LARGEST_POWER = 8
LARGEST_LONG_DIVISOR = 2**15  # 64-bit integers are divided 16 bits at a time, in 32-bit lanes


def _op(name: str) -> Formula:
    return functools.partial(apply, name)


exp, log, sqrt, rsqrt, tanh, erf, sigmoid, absolute = map(
    _op, ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "abs")
)
lt, le, gt, ge, eq, ne, maximum, minimum = map(
    _op, ("lt", "le", "gt", "ge", "eq", "ne", "maximum", "minimum")
)


def truth(x: Expr) -> Expr:
    return cast(x, torch.bool)


def logsumexp(largest: Expr, total: Expr) -> Expr:
    """From a row's maximum and its `sum(exp(x - maximum))`, which is NaN where the maximum is infinite."""
    return where(eq(absolute(largest), math.inf), largest, log(total) + largest)


def is_peak(x: Expr, largest: Expr) -> Expr:
    """Whether `x` is what a maximum came from. A NaN always is."""
    return eq(x, largest) | ne(x, x)


def _sign(x: Expr) -> Expr:
    return cast(gt(x, 0), x.dtype) - cast(lt(x, 0), x.dtype)


def _clamp(x: Expr, min: Expr | float | None = None, max: Expr | float | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _whole_power(base: Expr, power: int) -> Expr:
    if power > LARGEST_POWER:
        raise Refusal(f"whole powers are fused up to {LARGEST_POWER}")
    return functools.reduce(operator.mul, [base] * power, const(1, base.dtype))


# Floats.


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.is_const(2):
        return apply("exp2", exponent)
    if base.op == "const" and 0 < base.detail < math.inf and base.detail != 1:
        return exp(exponent * math.log(base.detail))
    if exponent.op != "const" or not math.isfinite(exponent.detail):
        raise Refusal("a power is fused only where its exponent or its base is a finite constant")
    power = exponent.detail
    if abs(power) == 0.5:
        return sqrt(base) if power > 0 else rsqrt(base)
    if not power.is_integer():
        return exp(log(where(eq(base, -math.inf), math.inf, base)) * power)
    result = _whole_power(base, int(abs(power)))
    return result if power >= 0 else 1 / result


def _log1p(x: Expr) -> Expr:
    # Scaling by what rounding kept of x restores the digits that 1 + x lost.
    rounded = x + 1
    return where(eq(rounded, 1), x, log(rounded) * where(gt(x, 1), 1, x / (rounded - 1)))


def _expm1(x: Expr) -> Expr:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return where(lt(absolute(x), 0.125), series, exp(x) - 1)


def _softplus(x: Expr, beta: Expr | float = 1, threshold: Expr | float = 20) -> Expr:
    return where(gt(x * beta, threshold), x, _log1p(exp(x * beta)) / beta)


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
        raise Refusal("a division that rounds is fused only for integers")
    return x / y


def _round(x: Expr, decimals: Expr | None = None) -> Expr:
    if decimals is not None:
        raise Refusal("only rounding to whole numbers is fused")
    return apply("round", x)


# Integers.


def _truncating_divide(x: Expr, divisor: Expr) -> Expr:
    """Eager raises an error for a divisor of 0, which a kernel could not."""
    if divisor.op != "const" or divisor.detail == 0:
        raise Refusal("integers are divided in a kernel only by a constant other than 0")
    size = abs(divisor.detail)
    if size & (size - 1) == 0:
        quotient = where(lt(x, 0), x + (size - 1), x) >> (size.bit_length() - 1)
        return quotient if divisor.detail > 0 else -quotient
    if x.dtype == torch.int64 and size >= LARGEST_LONG_DIVISOR:
        raise Refusal(f"int64 is divided only by a power of two or a number below {LARGEST_LONG_DIVISOR}")
    return x / divisor


def _is_power_of_two(x: Expr) -> bool:
    return x.op == "const" and x.detail > 0 and x.detail & (x.detail - 1) == 0


def _fmod(x: Expr, divisor: Expr) -> Expr:
    return x - _truncating_divide(x, divisor) * divisor


def _was_rounded_up(x: Expr, divisor: Expr) -> Expr:
    """Whether the truncated quotient is negative and not exact."""
    rest = _fmod(x, divisor)
    return lt(rest, 0) if divisor.detail > 0 else gt(rest, 0)


def _floor_divide(x: Expr, divisor: Expr) -> Expr:
    if _is_power_of_two(divisor):
        return x >> (divisor.detail.bit_length() - 1)
    quotient = _truncating_divide(x, divisor)
    return where(_was_rounded_up(x, divisor), quotient - 1, quotient)


def _remainder(x: Expr, divisor: Expr) -> Expr:
    if _is_power_of_two(divisor):
        return x & (divisor.detail - 1)
    rest = _fmod(x, divisor)
    return where(_was_rounded_up(x, divisor), rest + divisor, rest)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op != "const" or exponent.detail < 0:
        raise Refusal("a power of integers is fused only where its exponent is a constant from 0 up")
    return _whole_power(base, exponent.detail)


_CHOICES: dict[str, Formula] = {
    "where": lambda condition, x, y: where(truth(condition), x, y),
    "masked_fill": lambda x, mask, fill: where(truth(mask), fill, x),
}
_NUMBER_FORMULAS: dict[str, Formula] = {
    **_CHOICES,
    **{name: _op(name) for name in ("neg", "abs", "mul", "maximum", "minimum", *COMPARISONS)},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "sign": _sign,
    "sgn": _sign,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: maximum(x, 0),
}
FLOAT_FORMULAS: dict[str, Formula] = {
    **_NUMBER_FORMULAS,
    **{name: _op(name) for name in FUNCTIONS | WHOLE_NUMBERS},
    "round": _round,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "expm1": _expm1,
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "xlogy": lambda x, y: where(eq(x, 0) & eq(y, y), 0, x * log(y)),
    "isnan": lambda x: ne(x, x),
    "isinf": lambda x: eq(absolute(x), math.inf),
    "isneginf": lambda x: eq(x, -math.inf),
    "isposinf": lambda x: eq(x, math.inf),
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
    "threshold_backward": lambda gradient, x, threshold: where(le(x, threshold), 0, gradient),
    "leaky_relu_backward": lambda gradient, x, slope, _: where(gt(x, 0), gradient, gradient * slope),
    "native_dropout_backward": lambda gradient, kept, scale: gradient * (kept * scale),
}
INTEGER_FORMULAS: dict[str, Formula] = {
    **_NUMBER_FORMULAS,
    **{f"bitwise_{name}": _op(name) for name in (*LOGIC, "xor")},
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), _op("shift_left")),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _op("shift_right")),
    "floor_divide": _floor_divide,
    "div": lambda x, y, rounding_mode: (_floor_divide if rounding_mode == "floor" else _truncating_divide)(
        x, y
    ),
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _integer_power,
}


def _on_truth_values(comparison: str) -> Formula:
    return lambda x, y: apply(comparison, cast(x, torch.int32), cast(y, torch.int32))


TRUTH_FORMULAS: dict[str, Formula] = {
    **_CHOICES,
    **{f"{family}_{name}": _op(name) for family in ("bitwise", "logical") for name in LOGIC},
    **dict.fromkeys(("bitwise_xor", "logical_xor"), _on_truth_values("ne")),
    **{name: _on_truth_values(name) for name in COMPARISONS},
    **dict.fromkeys(("mul", "minimum"), _op("and")),
    "maximum": _op("or"),
    "add": lambda x, y, alpha=True: x | (y & alpha),
}
NAMES = frozenset({*FLOAT_FORMULAS, *INTEGER_FORMULAS, *TRUTH_FORMULAS})


def formula_of(name: str, dtype: torch.dtype) -> Formula:
    """For operands that eager has converted to `dtype`."""
    table = FLOAT_FORMULAS if dtype.is_floating_point else INTEGER_FORMULAS
    formula = (TRUTH_FORMULAS if dtype == torch.bool else table).get(name)
    if formula is None:
        raise Refusal(f"generated kernels have no form of it for {dtype}")
    return formula
