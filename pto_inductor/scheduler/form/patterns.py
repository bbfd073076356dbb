"""The reductions that depend on another one, and can still share its pass over the axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from pto_inductor.lowering.expr import Expr, find, postorder, reduce, uncast
from pto_inductor.lowering.formulas import is_peak
from pto_inductor.scheduler.form import (
    Axis,
    Form,
    computed_factor,
    reductions_of,
)


def softmax_weight(term: Expr, axis: Axis) -> Expr | None:
    """The `exp(x - max(x))` that `term` is a multiple of. Their sum can share a pass with the maximum."""
    for node in reversed(postorder([term])):
        if node.op == "exp" and node.args[0].op == "sub":
            scores, shift = node.args[0].args
            if shift is reduce("max", scores, axis) and is_multiple(term, node):
                return node
    return None


def has_softmax(form: Form) -> bool:
    return any(softmax_weight(each.args[0], form.streamed) for each in find(form.values, "sum"))


def softmax_scores(form: Form) -> Expr | None:
    """The scores, if every sum over the streamed axis is weighted by their softmax."""
    peak, *sums = reductions_of(form.values, form.streamed)
    terms = (uncast(computed_factor(node)) if node.op == "contract" else node.args[0] for node in sums)
    weights = [softmax_weight(term, form.streamed) for term in terms]
    is_softmax = peak.op == "max" and all(each and each.args[0].args[1] is peak for each in weights)
    return peak.args[0] if is_softmax else None


def is_multiple(node: Expr, factor: Expr) -> bool:
    """Whether `node` is `factor` times something that does not hold `factor`."""
    multiples, holders = {factor}, {factor}
    for each in postorder([node], lambda each: each is factor):
        if each is factor or holders.isdisjoint(each.args):
            continue
        holders.add(each)
        multiple = [arg in multiples or arg.is_const(0) for arg in each.args]
        free = [arg not in holders for arg in each.args]
        match each.op:
            case "mul":
                kept = (multiple[0] and free[1]) or (multiple[1] and free[0])
            case "div":
                kept = multiple[0] and free[1]
            case "add" | "sub" | "neg":
                kept = all(multiple)
            case "where":
                kept = free[0] and all(multiple[1:])
            case _:
                kept = False
        if kept:
            multiples.add(each)
    return node in multiples


def peak_that_picks(term: Expr, axis: Axis) -> Expr | None:
    """The `max(x)`, if `term` is -inf but where `x` is that maximum. So an argmax shares its pass."""
    if term.op != "where" or not term.args[2].is_const(-math.inf) or term.args[0].op != "or":
        return None
    condition, picked, _ = term.args
    x = condition.args[1].args[0] if condition.args[1].args else condition
    top = reduce("max", x, axis)
    return (
        top
        if x.dtype == torch.float32 and condition is is_peak(x, top) and not reductions_of([picked], axis)
        else None
    )


class Moment(NamedTuple):
    """`(x - mean) ** power`, where the mean is a multiple of `sum(x)`."""

    x: Expr
    mean: Expr
    power: int


def central_moment(term: Expr, axis: Axis) -> Moment | None:
    is_square = term.op == "mul" and term.args[0] is term.args[1]
    gap = term.args[0] if is_square else term
    if gap.op != "sub" or gap.args[1].op not in ("mul", "div"):
        return None
    x, mean = gap.args
    total, count = mean.args
    is_mean = total is reduce("sum", x, axis) and not find([count], "load", "index")
    return Moment(x, mean, 1 + is_square) if is_mean else None
