"""Carried state: how a reduction of the streamed axis starts, how a tile updates it, and how parts merge."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from pto_inductor.lowering.expr import Expr, cast, find, postorder, reduce, substitute, uncast, where
from pto_inductor.lowering.formulas import absolute, eq, exp, lt, maximum
from pto_inductor.scheduler.form import Axis, Dims, Form, axes_of, computed_factor, reductions_of, with_factor

LOWEST = torch.finfo(torch.float32).min
PART = Axis("part")  # counts the pieces that a reduced axis is split into


@dataclass(frozen=True)
class State:
    name: str
    dims: Dims
    start: float

    @property
    def value(self) -> Expr:
        return Expr("state", torch.float32, detail=self)


@dataclass(frozen=True)
class Carry:
    """One reduction, a tile at a time."""

    reduction: Expr
    sweep: int  # which pass over the axis computes it
    updates: Mapping[State, Expr]  # a reduction in these covers only the tile at hand
    result: Expr  # from the states after the last tile
    merge: Expr  # from `part(...)`, the results for each piece of the axis, reduced over PART


@dataclass(frozen=True)
class Carried:
    carries: tuple[Carry, ...]
    outputs: tuple[Expr, ...]  # the form's, in terms of the states
    ready: tuple[int, ...]  # for each, how many passes must have ended
    passes: int


def part(reduction: Expr) -> Expr:
    return Expr("part", torch.float32, detail=reduction)


@functools.lru_cache(maxsize=512)
def carried(form: Form) -> Carried:
    axes = axes_of(form.values)
    carries: dict[Expr, Carry] = {}

    def passes_before(value: Expr) -> int:
        needed = (node for node in postorder([value], carries.__contains__) if node in carries)
        return max((carries[node].sweep + 1 for node in needed), default=0)

    def finished(value: Expr) -> Expr:
        return substitute(value, {node: carry.result for node, carry in carries.items()})

    for number, node in enumerate(reductions_of(form.values, form.streamed)):
        name, dims = f"running_{node.op.replace('contract', 'product')}_{number}", _dims(form, axes[node])
        term = uncast(computed_factor(node)) if node.op == "contract" else node.args[0]
        weight = None if node.op == "max" else softmax_weight(term, form.streamed)
        peak = weight and carries[weight.args[0].args[1]]
        if weight and peak and passes_before(substitute(term, {weight: part(weight)})) <= peak.sweep:
            ((before, after),) = peak.updates.items()
            # A row may be all -inf so far, and -inf less -inf would be NaN.
            shift = maximum(after, LOWEST)
            known = {other: each.result for other, each in carries.items() if each.sweep < peak.sweep}
            known[weight] = exp(substitute(peak.reduction.args[0], known) - shift)
            tile = _on_tile(node, substitute(term, known))
            updates, result = _add_up(form, name, dims, tile, exp(before.value - shift))
            # Where the whole row was -inf, the weights are NaN after all.
            result += before.value - before.value
            carries[node] = Carry(node, peak.sweep, updates, result, _merge_rescaled(node, peak))
        elif node.op == "max":
            state = State(name, dims, -math.inf)
            updates = {state: maximum(state.value, _on_tile(node, finished(term)))}
            carries[node] = Carry(
                node, passes_before(term), updates, state.value, reduce("max", part(node), PART)
            )
        else:
            updates, result = _add_up(form, name, dims, _on_tile(node, finished(term)), None)
            carries[node] = Carry(node, passes_before(term), updates, result, reduce("sum", part(node), PART))

    ready = tuple(map(passes_before, form.values))
    stored = (at for at, output in zip(ready, form.outputs, strict=True) if form.streamed in output.dims)
    passes = 1 + max((*stored, *(carry.sweep for carry in carries.values())), default=0)
    return Carried(tuple(carries.values()), tuple(map(finished, form.values)), ready, passes)


def _dims(form: Form, axes: frozenset[Axis]) -> Dims:
    return (form.held, *(axis for axis in form.inner if axis in axes))


def _on_tile(reduction: Expr, term: Expr) -> Expr:
    if reduction.op == "contract":
        return with_factor(reduction, cast(term, reduction.args[0].dtype))
    return reduction.with_args([term])


def _add_up(
    form: Form, name: str, dims: Dims, tile: Expr, correction: Expr | None
) -> tuple[dict[State, Expr], Expr]:
    def so_far(state: State) -> Expr:
        return state.value * correction if correction else state.value

    total = State(name, dims, 0.0)
    added = so_far(total) + tile
    if form.stages.late:  # the error of the products is larger, and their stages have no time to spare
        return {total: added}, total.value
    # What each addition rounds away is kept beside the sum, so the error does not grow with the length.
    lost = State(f"{name}_lost", dims, 0.0)
    updates = {total: added, lost: so_far(lost) + (tile - (added - so_far(total)))}
    return updates, where(lt(absolute(total.value), math.inf), total.value + lost.value, total.value)


def _merge_rescaled(reduction: Expr, peak: Carry) -> Expr:
    own, overall = part(peak.reduction), peak.merge
    rescaled = where(eq(own, -math.inf), 0, part(reduction) * exp(own - overall))
    return reduce("sum", rescaled, PART) + (overall - overall)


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
