"""Rules for sums, extremes and softmaxes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal, formulas
from pto_inductor.lowering.expr import Expr, where
from pto_inductor.lowering.formulas import eq, exp, log, sqrt
from pto_inductor.lowering.pointwise import converted_to, pointwise
from pto_inductor.lowering.rules.elements import pointwise_op
from pto_inductor.lowering.rules.table import RULES, Result, dims_of, require_floats, rule
from pto_inductor.lowering.values import (
    Iota,
    Rank,
    Scan,
    Value,
    reduce,
    reshape,
)

MOST_RANKS, LONGEST_RANKED = 10, 1024  # each rank takes two sweeps over the row


def _as_numbers(out: Result, x: Value) -> Value:
    require_floats(out)
    return x if x.dtype == out.dtype else converted_to(x, out.dtype)


def _reduction(op: str, out: Result, x: Value, dims: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return reshape(reduce(op, _as_numbers(out, x), dims_of(x, dims)), out.shape)


RULES["sum"] = functools.partial(_reduction, "sum")
RULES["mean"] = functools.partial(_reduction, "mean")


def _extreme(sign: int, out: Result, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    """The maximum, or with a `sign` of -1 the minimum."""
    require_floats(x)
    extreme = reshape(_signed(sign, reduce("max", _signed(sign, x), dims_of(x, dims))), out.shape)
    return extreme if extreme.dtype == x.dtype else converted_to(extreme, x.dtype)


def _signed(sign: int, x: Value) -> Value:
    return x if sign > 0 else pointwise(operator.neg, x)


def _position_of(sign: int, extreme: Value, x: Value, dim: int) -> Value:
    """Of the first element that is the extreme or NaN. It keeps the extreme's shape."""
    along = [size if each == dim else 1 for each, size in enumerate(x.shape)]
    positions = reshape(Iota((x.shape[dim],), torch.int64, ()), along)
    peak = reshape(extreme, [1 if each == dim else size for each, size in enumerate(x.shape)])

    def negated(element: Expr, peak: Expr, position: Expr) -> Expr:
        return where(formulas.is_peak(element, peak if sign > 0 else -peak), -position, -math.inf)

    first = reduce("max", pointwise(negated, _signed(sign, x), peak, positions), [dim])
    return pointwise(operator.neg, reshape(first, extreme.shape), dtype=torch.int64, common=torch.float32)


def _with_indices(
    sign: int, outs: Result | Sequence[Result], x: Value, dim: Any = None, keepdim: bool = False
) -> Any:
    if isinstance(outs, Result):
        other = "maximum" if sign > 0 else "minimum"
        return pointwise_op(other, outs, x, dim) if dim else _extreme(sign, outs, x)
    extreme = _extreme(sign, outs[0], x, dim)
    return [extreme, _position_of(sign, extreme, x, dim % len(x.shape)) if x.shape else None]


def _index_alone(sign: int, out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not x.shape:
        x, dim = reshape(x, [x.numel]), 0
    return _position_of(sign, _extreme(sign, out, x, dim), x, dim % len(x.shape))


for _word, _sign in ("max", 1), ("min", -1):
    RULES[_word] = functools.partial(_with_indices, _sign)
    RULES[f"a{_word}"] = functools.partial(_extreme, _sign)
    RULES[f"arg{_word}"] = functools.partial(_index_alone, _sign)


@rule("topk")
def _top_k(
    outs: Sequence[Result], x: Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    require_floats(x)
    length = x.shape[dim] if x.shape else None
    if not (
        largest
        and isinstance(k, int)
        and isinstance(length, int)
        and 1 < k <= MOST_RANKS
        and length <= LONGEST_RANKED
    ):
        raise Refusal(
            f"`topk` is fused for the 2 to {MOST_RANKS} largest of a fixed number, up to {LONGEST_RANKED}"
        )
    places = Rank(outs[1].shape, torch.int64, (x,), dim % len(x.shape))
    return [Rank(outs[0].shape, x.dtype, (x, places), places.dim), places]


@rule("cumsum")
def _cumsum(out: Result, x: Value, dim: int, **_: Any) -> Value:
    x = _as_numbers(out, x)
    if not x.shape or x.shape[dim] == 1:
        return converted_to(x, out.dtype)
    return Scan(x.shape, torch.float32, (x,), dim % len(x.shape))


@rule("linalg_vector_norm")
def _vector_norm(
    out: Result, x: Value, order: Any = 2, dims: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    require_floats(out, x)
    if order not in (1, 2):
        raise Refusal("only the norms of order 1 and 2 are fused")
    total = reduce(
        "sum", pointwise(formulas.absolute if order == 1 else lambda x: x * x, x), dims_of(x, dims)
    )
    return reshape(total if order == 1 else pointwise(sqrt, total), out.shape)


def _exponentials(out: Result, x: Value, dim: int | Sequence[int]) -> tuple[Value, Value, Value, Value]:
    """The steps that the softmaxes share: the maximum, `x` less it, the `exp` of that, and their sum."""
    require_floats(x)
    if out.dtype != x.dtype:
        raise Refusal("a softmax that also changes the type is not fused")
    largest = reduce("max", x, dims_of(x, dim))
    shifted = pointwise(operator.sub, x, largest)
    exponentials = pointwise(exp, shifted)
    return largest, shifted, exponentials, reduce("sum", exponentials, dims_of(x, dim))


@rule("_softmax")
def _softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    _, _, exponentials, total = _exponentials(out, x, dim)
    return pointwise(operator.truediv, exponentials, total)


@rule("_safe_softmax")
def _safe_softmax(out: Result, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    largest, _, exponentials, total = _exponentials(out, x, dim)
    return pointwise(lambda m, e, total: where(eq(m, -math.inf), 0, e / total), largest, exponentials, total)


@rule("_log_softmax")
def _log_softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    _, shifted, _, total = _exponentials(out, x, dim)
    return pointwise(operator.sub, shifted, pointwise(log, total))


@rule("logsumexp")
def _logsumexp(out: Result, x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    largest, _, _, total = _exponentials(out, x, dims)
    return reshape(pointwise(formulas.logsumexp, largest, total), out.shape)


@rule("_softmax_backward_data")
def _softmax_backward(out: Result, gradient: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
    require_floats(out, gradient, y)
    total = reduce("sum", pointwise(operator.mul, gradient, y), dims_of(y, dim))
    return pointwise(lambda g, y, total: y * (g - total), gradient, y, total)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: Result, gradient: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
    require_floats(out, gradient, y)
    return pointwise(
        lambda g, y, total: g - exp(y) * total, gradient, y, reduce("sum", gradient, dims_of(y, dim))
    )
