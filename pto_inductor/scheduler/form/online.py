"""Finds an online softmax by what is computed, however it is spelled.

Weights that are normalised before a matmul need their row's sum first, and so a pass of their own. But what
is the same along the summed axis can leave the sum: `(w / total) @ v` is `(w @ v) / total`. What stays is a
multiple of `exp(scores - max(scores))`, which `carry.py` computes in the same pass as that maximum.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch

from pto_inductor.lowering.expr import Expr, apply, cast, find, postorder, reduce, rewrite, uncast, where
from pto_inductor.lowering.formulas import exp, gt
from pto_inductor.scheduler.form import Axis, Form, axes_of, computed_factor, reductions_of, with_factor

Afterwards = Callable[[Expr], Expr]  # what is left to do to the sum


def in_one_pass(form: Form) -> Form:
    return form.with_values(rewrite(form.values, functools.partial(_rewritten, axis=form.streamed)))


def _rewritten(node: Expr, axis: Axis) -> Expr:
    if node.op == "max" and node.detail == axis and _is_steadied(node.args[0], axis):
        scores, shift = node.args[0].args  # rounding keeps order, so this is exact
        return _rewritten(reduce("max", scores, axis), axis) - shift
    if node.op == "sum" and node.detail == axis:
        term, afterwards = _split(node.args[0], axis)
        return afterwards(reduce("sum", term, axis))
    if node.op == "contract" and node.detail.axis == axis:
        term, afterwards = _split(uncast(computed_factor(node)), axis)
        return afterwards(with_factor(node, cast(term, node.args[0].dtype)))
    return _expose_mask(node) if node.op == "add" else node


def _is_fixed(value: Expr, axis: Axis) -> bool:
    return axis not in axes_of([value])[value]


def _is_steadied(value: Expr, axis: Axis) -> bool:
    """Whether a statistic of the row has been subtracted."""
    return value.op == "sub" and _is_fixed(value.args[1], axis) and bool(reductions_of(value.args[1:], axis))


def _split(term: Expr, axis: Axis) -> tuple[Expr, Afterwards]:
    """`afterwards(sum(inner))` is `sum(term)`. A term that needs no reduction is left whole."""
    if reductions_of([term], axis):
        match term.op, term.args:
            case "exp", _:
                return _split_exponential(term, axis)
            case "mul", (a, b):
                swapped = _is_fixed(a, axis) or not (_is_fixed(b, axis) or reductions_of([a], axis))
                return _split_product("mul", *((b, a) if swapped else (a, b)), axis)
            case "div", (a, b):
                return _split_product("div", a, b, axis)
            case "where", (condition, a, b) if a.is_const(0) or b.is_const(0):
                return _split_choice(*((~condition, b) if a.is_const(0) else (condition, a)), axis)
    return term, lambda total: total


def _split_exponential(term: Expr, axis: Axis) -> tuple[Expr, Afterwards]:
    scores, shifts = term.args[0], []
    while _is_steadied(scores, axis):
        scores, shift = scores.args
        shifts.append(shift)
    largest = reduce("max", scores, axis)
    if shifts == [largest] or largest not in postorder(shifts):
        return term, lambda total: total
    rest = exp(functools.reduce(operator.sub, reversed(shifts), largest))
    return exp(scores - largest), lambda total: total * rest


def _split_product(op: str, weights: Expr, other: Expr, axis: Axis) -> tuple[Expr, Afterwards]:
    inner, afterwards = _split(weights, axis)
    if _is_fixed(other, axis):
        return inner, lambda total: apply(op, afterwards(total), other)
    return apply(op, inner, other), afterwards


def _split_choice(kept: Expr, weights: Expr, axis: Axis) -> tuple[Expr, Afterwards]:
    """A row that keeps nothing gives 0, even where its weights were NaN."""
    inner, afterwards = _split(weights, axis)
    if not _is_fixed(kept, axis):
        inner, kept = where(kept, inner, 0), gt(reduce("max", cast(kept, torch.float32), axis), 0)
    return inner, lambda total: where(kept, afterwards(total), 0)


def _expose_mask(total: Expr) -> Expr:
    """Turns the addition of a mask of -inf into a choice, which shows a kernel the tiles to skip.

    An infinite or NaN score that the mask excludes no longer spreads.
    """
    for scores, mask in (total.args, total.args[::-1]):
        masks = mask.op == "where" and any(each.is_const(-math.inf) for each in mask.args[1:])
        if masks and find([scores], "contract"):
            branches = (
                each if each.is_const(-math.inf) else scores if each.is_const(0) else scores + each
                for each in mask.args[1:]
            )
            return where(mask.args[0], *branches)
    return total
