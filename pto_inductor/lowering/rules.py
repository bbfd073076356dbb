"""What each ATen op means in the fusion IR.

A rule takes a description of the node's result, then the node's own arguments, with values for tensors. It
returns a new value for each result, which is then cast to the result's type, or raises `Refusal`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pto_inductor.lowering import Refusal, formulas, promotion
from pto_inductor.lowering.dtypes import KERNEL_FLOATS, overflows
from pto_inductor.lowering.expr import where
from pto_inductor.lowering.formulas import eq, exp, log, rsqrt, sqrt
from pto_inductor.lowering.pointwise import converted_to, pointwise
from pto_inductor.lowering.sizes import Size, product, quotient
from pto_inductor.lowering.values import (
    Concat,
    Iota,
    Pick,
    Value,
    expand,
    matmul,
    permute,
    reduce,
    reindex,
    reshape,
)


@dataclass(frozen=True)
class Result:
    """A node's result, as eager gives it."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    offset: Size  # for a view: how far into its source's memory it starts


RULES: dict[str, Callable[..., Any]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _dims(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """ATen's dimension arguments: they may count from the end, and none means all."""
    given = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return [dim % len(x.shape) for dim in given] if x.shape else []


def _require_floats(*values: Value | Result | None) -> None:
    for each in values:
        if each is not None and each.dtype not in KERNEL_FLOATS:
            raise Refusal(f"generated kernels do this only in fp32, fp16 and bf16, not in {each.dtype}")


# Views.


@_rule("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach")
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    if out.dtype != x.dtype:
        raise Refusal("it reads a tensor's bytes as another type")
    return reshape(x, out.shape)


@_rule("permute")
def _permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return permute(x, dims)


@_rule("t", "transpose")
def _transpose(out: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


@_rule("expand")
def _expand(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return expand(x, out.shape)


def _part(out: Result, x: Value, dim: int, step: Size = 1) -> Value:
    """A slice or a selection. Its place in memory gives its start, with ATen's clamping already done."""
    dim %= len(x.shape)
    start = quotient(out.offset, x.strides[dim]) if out.offset != 0 else 0
    if start is None:
        raise Refusal("the start of its slice is not known")
    dropped = len(x.shape) - len(out.shape)
    reads: list[tuple[int | None, Size, Size]] = [
        (d - dropped * (d > dim), 1, 0) for d in range(len(x.shape))
    ]
    reads[dim] = (None if dropped else dim, step, start)
    return reindex(x, out.shape, reads)


@_rule("slice", "select")
def _slice(out: Result, x: Value, dim: int = 0, start: Size = 0, end: Size = None, step: Size = 1) -> Value:
    return _part(out, x, dim, step)


@_rule("split", "split_with_sizes")
def _split(outs: Sequence[Result], x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    return [_part(out, x, dim) for out in outs]


@_rule("unbind")
def _unbind(outs: Sequence[Result], x: Value, dim: int = 0) -> list[Value]:
    return [_part(out, x, dim) for out in outs]


# Copies, constants and index arithmetic.


@_rule("clone", "_to_copy", "convert_element_type", "lift_fresh_copy")
def _copy(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return converted_to(x, out.dtype)


@_rule("scalar_tensor")
def constant(out: Result, fill: Any, **_: Any) -> Value:
    if isinstance(fill, complex) or (isinstance(fill, int | float) and overflows(fill, out.dtype)):
        raise Refusal(f"{fill} does not fit {out.dtype}")
    return pointwise(lambda element: element, fill, dtype=out.dtype, shape=out.shape)


@_rule("full")
def _full(out: Result, shape: Any, fill: Any, **_: Any) -> Value:
    return constant(out, fill)


RULES["zeros"] = functools.partial(_full, fill=0)
RULES["ones"] = functools.partial(_full, fill=1)


def _iota(size: Size) -> Value:
    return Iota((size,), torch.int64, ())


def _is_whole(number: Size) -> bool:
    if isinstance(number, float):
        return number.is_integer() and not overflows(number, torch.int32)
    return isinstance(number, int) or bool(number.is_integer)


@_rule("arange")
def _arange(out: Result, first: Size, end: Size = None, step: Size = 1, **_: Any) -> Value:
    start = 0 if end is None else first
    if not all(map(_is_whole, (start, step))):
        raise Refusal("a range is fused only where its start and step are whole")
    if out.dtype.itemsize < 4:
        raise Refusal(f"a range in {out.dtype} is not exact")
    positions = _iota(out.shape[0])
    return pointwise(lambda i, a, b: i * b + a, positions, start, step, dtype=out.dtype, common=torch.int64)


def _triangle(keeps: Callable[..., Any], out: Result, x: Value, diagonal: Size = 0) -> Value:
    rows, columns = x.shape[-2:]
    limit = pointwise(operator.add, reshape(_iota(rows), (rows, 1)), diagonal, dtype=torch.int64)
    kept = pointwise(keeps, _iota(columns), limit, dtype=torch.bool, common=torch.int64)
    if out.dtype == torch.bool:
        return pointwise(operator.and_, kept, x, dtype=out.dtype)
    return pointwise(formulas.formula_of("where", out.dtype), kept, x, 0, dtype=out.dtype)


RULES["tril"] = functools.partial(_triangle, formulas.le)
RULES["triu"] = functools.partial(_triangle, formulas.ge)


@_rule("repeat")
def _repeat(out: Result, x: Value, counts: Sequence[Size]) -> Value:
    sizes = (1,) * (len(counts) - len(x.shape)) + x.shape
    spaced = reshape(x, [each for size in sizes for each in (1, size)])
    repeated = expand(spaced, [each for pair in zip(counts, sizes, strict=True) for each in pair])
    return _copy(out, reshape(repeated, out.shape))


@_rule("cat")
def _cat(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    if len(parts) == 1:
        return _copy(out, parts[0])
    _require_floats(out, *parts)
    if len(parts) > 2 or parts[0].shape != parts[1].shape:
        raise Refusal("a concatenation is fused only where it joins two equal halves")
    alike = tuple(each if each.dtype == out.dtype else _copy(out, each) for each in parts)
    return Concat(out.shape, out.dtype, alike, dim % len(out.shape))


# Pointwise ops.


def _pointwise_op(name: str, out: Result, *args: Any, **kwargs: Any) -> Value:
    common = promotion.common_type(name, out.dtype, args)
    formula = formulas.formula_of(name, common)
    promotion.require_numbers_in_range(name, common, args, kwargs)
    unrounded = promotion.unrounded_operands(name, args, kwargs)
    return pointwise(
        formula, *args, dtype=out.dtype, common=common, unrounded=unrounded, shape=out.shape, **kwargs
    )


for _name in formulas.NAMES:
    RULES[_name] = functools.partial(_pointwise_op, _name)


# Matmuls.


@_rule("mm", "bmm")
def _matmul(out: Result, left: Value, right: Value, out_dtype: torch.dtype | None = None) -> Value:
    if out_dtype is not None:
        raise Refusal("a matmul with `out_dtype` is not fused")
    return matmul(left, right, out.dtype)


@_rule("mv")
def _matrix_times_vector(out: Result, matrix: Value, vector: Value) -> Value:
    return reshape(matmul(reshape(vector, (1, *vector.shape)), permute(matrix, (1, 0)), out.dtype), out.shape)


@_rule("addmm", "baddbmm")
def _add_matmul(out: Result, bias: Value, *factors: Any, beta: Any = 1, alpha: Any = 1) -> Value:
    result = _matmul(dataclasses.replace(out, dtype=torch.float32), *factors)
    if bias.dtype != result.source.dtype:
        raise Refusal(f"it adds {bias.dtype} to a product in {result.source.dtype}")
    if alpha == 0:
        raise Refusal("with alpha=0, ATen does not multiply at all")
    if beta == 0:  # the addend is not read, so its NaNs do not spread
        return pointwise(operator.mul, result, alpha)
    return pointwise(lambda p, b, alpha, beta: p * alpha + b * beta, result, bias, alpha, beta)


# Reductions.


def _as_numbers(out: Result, x: Value) -> Value:
    _require_floats(out)
    return x if x.dtype == out.dtype else _copy(out, x)


def _reduction(op: str, out: Result, x: Value, dims: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return reshape(reduce(op, _as_numbers(out, x), _dims(x, dims)), out.shape)


RULES["sum"] = functools.partial(_reduction, "sum")
RULES["mean"] = functools.partial(_reduction, "mean")
RULES["amax"] = functools.partial(_reduction, "max")


@_rule("max")
def _max(outs: Result | Sequence[Result], x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(outs, Result):
        return [_reduction("max", outs[0], x, dim), None]  # the indices are left to ATen
    return _pointwise_op("maximum", outs, x, dim) if dim else _reduction("max", outs, x)


@_rule("amin")
def _amin(out: Result, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    _require_floats(x)
    return reshape(
        pointwise(operator.neg, reduce("max", pointwise(operator.neg, x), _dims(x, dims))), out.shape
    )


def _centred(x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean, and the variance.

    A rounded sum leaves the mean a little off, which a row of equal numbers would show as a variance. The
    pass that adds up the squares measures that error too.
    """
    _require_floats(x)
    rough = reduce("mean", x, dims)
    gaps = pointwise(operator.sub, x, rough)
    error, squares = reduce("mean", gaps, dims), reduce("mean", pointwise(operator.mul, gaps, gaps), dims)
    mean = pointwise(lambda rough, error: where(eq(error, error), rough + error, rough), rough, error)
    variance = pointwise(lambda squares, error: formulas.maximum(squares - error * error, 0), squares, error)
    return pointwise(operator.sub, x, mean), mean, variance


@_rule("var_mean")
def _var_mean(
    outs: Sequence[Result], x: Value, dims: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    count = product(x.shape[dim] for dim in _dims(x, dims))
    _, mean, variance = _centred(x, _dims(x, dims))
    if correction != 0:
        correction = 1 if correction is None else correction
        variance = pointwise(
            lambda v, n, c: v * (n / formulas.maximum(n - c, 0)), variance, count, correction
        )
    return [reshape(each, outs[0].shape) for each in (variance, mean)]


@_rule("var")
def _var(out: Result, *args: Any, **kwargs: Any) -> Value:
    return _var_mean([out], *args, **kwargs)[0]


@_rule("std")
def _std(out: Result, *args: Any, **kwargs: Any) -> Value:
    return pointwise(sqrt, _var(out, *args, **kwargs))


@_rule("linalg_vector_norm")
def _vector_norm(
    out: Result, x: Value, order: Any = 2, dims: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    _require_floats(out, x)
    if order not in (1, 2):
        raise Refusal("only the norms of order 1 and 2 are fused")
    total = reduce("sum", pointwise(formulas.absolute if order == 1 else lambda x: x * x, x), _dims(x, dims))
    return reshape(total if order == 1 else pointwise(sqrt, total), out.shape)


def _exponentials(out: Result, x: Value, dim: int | Sequence[int]) -> tuple[Value, Value, Value, Value]:
    """The steps that the softmaxes share: the maximum, `x` less it, the `exp` of that, and their sum."""
    _require_floats(x)
    if out.dtype != x.dtype:
        raise Refusal("a softmax that also changes the type is not fused")
    largest = reduce("max", x, _dims(x, dim))
    shifted = pointwise(operator.sub, x, largest)
    exponentials = pointwise(exp, shifted)
    return largest, shifted, exponentials, reduce("sum", exponentials, _dims(x, dim))


@_rule("_softmax")
def _softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    _, _, exponentials, total = _exponentials(out, x, dim)
    return pointwise(operator.truediv, exponentials, total)


@_rule("_safe_softmax")
def _safe_softmax(out: Result, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    largest, _, exponentials, total = _exponentials(out, x, dim)
    return pointwise(lambda m, e, total: where(eq(m, -math.inf), 0, e / total), largest, exponentials, total)


@_rule("_log_softmax")
def _log_softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    _, shifted, _, total = _exponentials(out, x, dim)
    return pointwise(operator.sub, shifted, pointwise(log, total))


@_rule("logsumexp")
def _logsumexp(out: Result, x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    largest, _, _, total = _exponentials(out, x, dims)
    return reshape(pointwise(formulas.logsumexp, largest, total), out.shape)


@_rule("native_layer_norm")
def _layer_norm(
    outs: Sequence[Result],
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> list[Value]:
    if {each.dtype for each in (weight, bias) if each} not in (set(), {x.dtype}, {torch.float32}):
        raise Refusal("its parameters' types do not match its input's")
    centred, mean, variance = _centred(x, _dims(x, range(-len(shape), 0)))
    scale = pointwise(lambda variance, eps: rsqrt(variance + eps), variance, eps)
    return [
        pointwise(lambda x, s, w, b: x * s * w + b, centred, scale, weight or 1, bias or -0.0),
        mean,
        scale,
    ]


def _pick(x: Value, dim: int, labels: Value, ignored: int | None) -> Value:
    _require_floats(x)
    shape = tuple(1 if d == dim else size for d, size in enumerate(x.shape))
    if labels.shape != shape or labels.dtype != torch.int64 or x.shape[dim] == 1:
        raise Refusal("a gather is fused only where it takes one element from each row")
    return Pick(shape, torch.float32, (x, labels), dim, ignored)


@_rule("gather")
def _gather(out: Result, x: Value, dim: int, labels: Value, **_: Any) -> Value:
    if not x.shape:
        raise Refusal("it gathers from a scalar")
    return _pick(x, dim % len(x.shape), labels, None)


@_rule("nll_loss_forward")
def _nll_loss(
    outs: Sequence[Result], x: Value, labels: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value | None]:
    if weight or reduction or len(x.shape) != 2:
        raise Refusal("this form of the loss is not fused")
    labels = reshape(labels, (*labels.shape, 1))
    skipped = pointwise(eq, labels, ignored, dtype=torch.bool, common=torch.int64)
    loss = pointwise(
        lambda skip, x: where(formulas.truth(skip), 0, -x), skipped, _pick(x, 1, labels, ignored)
    )
    return [reshape(loss, outs[0].shape), None]


# Backward ops.


@_rule("_softmax_backward_data")
def _softmax_backward(out: Result, gradient: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
    _require_floats(out, gradient, y)
    total = reduce("sum", pointwise(operator.mul, gradient, y), _dims(y, dim))
    return pointwise(lambda g, y, total: y * (g - total), gradient, y, total)


@_rule("_log_softmax_backward_data")
def _log_softmax_backward(out: Result, gradient: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
    _require_floats(out, gradient, y)
    return pointwise(
        lambda g, y, total: g - exp(y) * total, gradient, y, reduce("sum", gradient, _dims(y, dim))
    )


@_rule("native_layer_norm_backward")
def _layer_norm_backward(
    outs: Sequence[Result | None],
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    scale: Value,
    weight: Value | None,
    *_: Any,
) -> list[Value | None]:
    _require_floats(gradient, x)
    row = _dims(x, range(-len(shape), 0))
    others = [dim for dim in range(len(x.shape)) if dim not in row]

    def normalised() -> Value:  # anew for each result, since they go to different kernels
        return pointwise(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)

    y, g = normalised(), pointwise(operator.mul, gradient, weight or 1)
    means = reduce("mean", g, row), reduce("mean", pointwise(operator.mul, g, y), row)
    results = [
        pointwise(lambda g, y, scale, a, b: (g - a - y * b) * scale, g, y, scale, *means),
        reshape(reduce("sum", pointwise(operator.mul, gradient, normalised()), others), shape),
        reshape(reduce("sum", gradient, others), shape),
    ]
    return [result if out else None for out, result in zip(outs, results, strict=True)]
