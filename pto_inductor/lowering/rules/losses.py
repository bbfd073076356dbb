"""Rules for losses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal, formulas
from pto_inductor.lowering.expr import Expr, where
from pto_inductor.lowering.formulas import eq
from pto_inductor.lowering.pointwise import pointwise
from pto_inductor.lowering.rules.table import RULES, Result, dims_of, require_floats, rule
from pto_inductor.lowering.values import (
    Pick,
    Value,
    reduce,
    reshape,
)


def pick(x: Value, dim: int, labels: Value, ignored: int | None) -> Value:
    require_floats(x)
    shape = tuple(1 if d == dim else size for d, size in enumerate(x.shape))
    if labels.shape != shape or labels.dtype != torch.int64 or x.shape[dim] == 1:
        raise Refusal("a gather is fused only where it takes one element from each row")
    return Pick(shape, torch.float32, (x, labels), dim, ignored)


@rule("nll_loss_forward")
def _nll_loss(
    outs: Sequence[Result], x: Value, labels: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value | None]:
    if weight or reduction or len(x.shape) != 2:
        raise Refusal("this form of the loss is not fused")
    labels = reshape(labels, (*labels.shape, 1))
    skipped = pointwise(eq, labels, ignored, dtype=torch.bool, common=torch.int64)
    loss = pointwise(lambda skip, x: where(formulas.truth(skip), 0, -x), skipped, pick(x, 1, labels, ignored))
    return [reshape(loss, outs[0].shape), None]


# Losses of the gap between two tensors. Each has its formula and its slope, of the gap and a threshold.

NO_REDUCTION, MEAN = 0, 1


def _huber(gap: Expr, delta: Expr | float = 1.0) -> Expr:
    size = formulas.absolute(gap)
    return where(formulas.lt(size, delta), gap * gap * 0.5, (size - delta * 0.5) * delta)


def _smooth_l1(gap: Expr, beta: Expr | float = 1.0) -> Expr:
    size = formulas.absolute(gap)
    return where(formulas.lt(size, beta), gap * gap * 0.5 / beta, size - beta * 0.5)


def _smooth_l1_slope(gap: Expr, beta: Expr) -> Expr:
    return where(formulas.le(gap, -beta), -1, where(formulas.ge(gap, beta), 1, gap / beta))


_GAP_LOSSES: dict[str, tuple[formulas.Formula, formulas.Formula]] = {
    "mse_loss": (lambda gap: gap * gap, lambda gap: gap * 2),
    "huber_loss": (_huber, lambda gap, delta: formulas.minimum(formulas.maximum(gap, -delta), delta)),
    "smooth_l1_loss": (_smooth_l1, _smooth_l1_slope),
}


def _gap_loss(
    formula: formulas.Formula, out: Result, x: Value, target: Value, reduction: int = MEAN, *threshold: Any
) -> Value:
    require_floats(out, x, target)
    losses = pointwise(lambda x, target, *rest: formula(x - target, *rest), x, target, *threshold)
    if reduction == NO_REDUCTION:
        return losses
    return reshape(reduce("mean" if reduction == MEAN else "sum", losses, dims_of(losses, None)), out.shape)


def _gap_loss_backward(
    slope: formulas.Formula,
    out: Result,
    gradient: Value,
    x: Value,
    target: Value,
    reduction: int,
    *threshold: Any,
) -> Value:
    require_floats(out, gradient, x, target)

    def formula(gradient: Expr, count: Expr, x: Expr, target: Expr, *rest: Expr) -> Expr:
        return slope(x - target, *rest) * (gradient / count)

    count = x.numel if reduction == MEAN else 1
    return pointwise(formula, gradient, count, x, target, *threshold, shape=out.shape)


for _name, (_formula, _slope) in _GAP_LOSSES.items():
    RULES[_name] = functools.partial(_gap_loss, _formula)
    RULES[f"{_name}_backward"] = functools.partial(_gap_loss_backward, _slope)
