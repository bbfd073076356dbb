"""Rules for variances, and for the norms that are made of them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal, formulas
from pto_inductor.lowering.expr import Expr, where
from pto_inductor.lowering.formulas import eq, rsqrt, sqrt
from pto_inductor.lowering.pointwise import converted_to, pointwise
from pto_inductor.lowering.rules.table import Result, dims_of, require_floats, rule
from pto_inductor.lowering.sizes import Size, product, quotient
from pto_inductor.lowering.values import (
    Value,
    reduce,
    reshape,
)


def _centred(x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean, and the variance.

    A rounded sum leaves the mean a little off, which a row of equal numbers would show as a variance. The
    pass that adds up the squares measures that error too.
    """
    require_floats(x)
    rough = reduce("mean", x, dims)
    gaps = pointwise(operator.sub, x, rough)
    error, squares = reduce("mean", gaps, dims), reduce("mean", pointwise(operator.mul, gaps, gaps), dims)
    mean = pointwise(lambda rough, error: where(eq(error, error), rough + error, rough), rough, error)
    variance = pointwise(lambda squares, error: formulas.maximum(squares - error * error, 0), squares, error)
    return pointwise(operator.sub, x, mean), mean, variance


@rule("var_mean")
def _var_mean(
    outs: Sequence[Result], x: Value, dims: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    count = product(x.shape[dim] for dim in dims_of(x, dims))
    _, mean, variance = _centred(x, dims_of(x, dims))
    if correction != 0:
        correction = 1 if correction is None else correction
        variance = pointwise(
            lambda v, n, c: v * (n / formulas.maximum(n - c, 0)), variance, count, correction
        )
    return [reshape(each, outs[0].shape) for each in (variance, mean)]


@rule("var")
def _var(out: Result, *args: Any, **kwargs: Any) -> Value:
    return _var_mean([out], *args, **kwargs)[0]


@rule("std")
def _std(out: Result, *args: Any, **kwargs: Any) -> Value:
    return pointwise(sqrt, _var(out, *args, **kwargs))


@rule("native_layer_norm")
def _layer_norm(
    outs: Sequence[Result],
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> list[Value]:
    _require_matching(x, weight, bias)
    centred, mean, variance = _centred(x, dims_of(x, range(-len(shape), 0)))
    scale = pointwise(lambda variance, eps: rsqrt(variance + eps), variance, eps)
    # A kernel stores only what its result is made from, so that takes the 16-bit statistics too.
    rounded = [converted_to(each, outs[1].dtype) for each in (mean, scale) if each.dtype != outs[1].dtype]
    y = pointwise(lambda x, s, w, b, *_: x * s * w + b, centred, scale, weight or 1, bias or -0.0, *rounded)
    return [y, *(rounded or (mean, scale))]


def _normalised(
    x: Value, dims: Sequence[int], eps: float, shape: Sequence[Size]
) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, then its mean and the scale that did that, both in `shape`."""
    _, mean, variance = _centred(x, dims)
    flat_mean = reshape(mean, shape)
    flat_scale = pointwise(lambda variance, eps: rsqrt(variance + eps), reshape(variance, shape), eps)
    statistics = (reshape(each, mean.shape) for each in (flat_mean, flat_scale))
    return pointwise(lambda x, mean, scale: (x - mean) * scale, x, *statistics), flat_mean, flat_scale


def _by_channel(x: Value, parameter: Value | None) -> Value | None:
    return parameter and reshape(parameter, [*parameter.shape, *[1] * (len(x.shape) - 2)])


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return pointwise(lambda x, w, b: x * w + b, x, _by_channel(x, weight) or 1, _by_channel(x, bias) or -0.0)


def _require_matching(x: Value, *parameters: Value | None) -> None:
    require_floats(x)
    if {each.dtype for each in parameters if each} not in (set(), {x.dtype}, {torch.float32}):
        raise Refusal("its parameters' types do not match its input's")


@rule("native_group_norm")
def _group_norm(
    outs: Sequence[Result],
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> list[Value]:
    _require_matching(x, weight, bias)
    if (members := quotient(channels, groups)) is None:
        raise Refusal("its number of channels is dynamic")
    grouped = reshape(x, [batch, groups, members, area])
    y, mean, scale = _normalised(grouped, [2, 3], eps, outs[1].shape)
    return [_affine(reshape(y, x.shape), weight, bias), mean, scale]


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    outs: Sequence[Result],
    x: Value,
    weight: Any,
    bias: Any,
    mean: Value,
    variance: Value,
    _: float,
    eps: float,
) -> list[Value | None]:
    _require_matching(x, weight, bias, mean, variance)
    statistics = (_by_channel(x, each) for each in (mean, variance))
    y = pointwise(lambda x, mean, variance, eps: (x - mean) * rsqrt(variance + eps), x, *statistics, eps)
    return [_affine(y, weight, bias), None, None]


@rule("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def _batch_norm(outs: Sequence[Result], x: Value, weight: Any, bias: Any, *rest: Any) -> list[Value]:
    *running, training, momentum, eps = rest
    if not training or len(outs) != 3 + len(running):
        raise Refusal("this form of batch norm is not fused")
    _require_matching(x, weight, bias, *running)
    others = [dim for dim in range(len(x.shape)) if dim != 1]
    y, mean, scale = _normalised(x, others, eps, outs[1].shape)
    count = product(x.shape[dim] for dim in others)

    def unbiased(scale: Expr, eps: Expr, count: Expr) -> Expr:  # from the scale, which is stored anyway
        return formulas.maximum(1 / (scale * scale) - eps, 0) * (count / (count - 1))

    latest = (mean, pointwise(unbiased, scale, eps, count))
    moved = (
        pointwise(lambda old, new, rate: old * (1 - rate) + new * rate, old, new, momentum)
        for old, new in zip(running, latest, strict=False)
    )
    return [_affine(y, weight, bias), mean, scale, *moved]


@rule("native_layer_norm_backward")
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
    require_floats(gradient, x)
    row = dims_of(x, range(-len(shape), 0))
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
