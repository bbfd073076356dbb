"""Carried state: how a reduction of the streamed axis starts, how a tile updates it, and how parts merge."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from pto_inductor.lowering.expr import Expr, cast, const, find, postorder, reduce, substitute, uncast, where
from pto_inductor.lowering.formulas import absolute, eq, exp, is_peak, lt, maximum
from pto_inductor.scheduler.form import (
    PART,
    Axis,
    Dims,
    Form,
    axes_of,
    computed_factor,
    reductions_of,
    with_factor,
)
from pto_inductor.scheduler.form.patterns import Moment, central_moment, peak_that_picks, softmax_weight

LOWEST = torch.finfo(torch.float32).min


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
    merge: Expr  # from `part(...)`, which is a value for each part of the axis alone, reduced over PART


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
        if moment := None if node.op != "sum" else central_moment(term, form.streamed):
            # Its sum may have come a pass early, by a pattern of its own.
            carries[node] = _carry_moment(form, node, moment, passes_before(moment.x), carries, finished)
        elif node.op == "max" and (top := peak_that_picks(term, form.streamed)):
            carries[node] = _carry_pick(node, State(name, dims, -math.inf), carries[top], finished)
        elif weight and peak and passes_before(substitute(term, {weight: part(weight)})) <= peak.sweep:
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

    ready = list(map(passes_before, form.values))
    stored = (at for at, output in zip(ready, form.outputs, strict=True) if form.streamed in output.dims)
    passes = 1 + max((*stored, *(carry.sweep for carry in carries.values())), default=0)
    # A running sum goes through the tiles once, so it waits for the last pass.
    for number, node in enumerate(find(form.values, "cumsum")):
        term = finished(node.args[0])
        updates, so_far = _add_up(
            form, f"carried_{number}", (form.held,), reduce("sum", term, node.detail), None
        )
        carries[node] = Carry(node, passes - 1, updates, so_far + node.with_args([term]), node)
    ready = [
        passes - 1 if find([value], "cumsum") else at for value, at in zip(form.values, ready, strict=True)
    ]
    return Carried(tuple(carries.values()), tuple(map(finished, form.values)), tuple(ready), passes)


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


def _carry_pick(node: Expr, state: State, peak: Carry, finished: Callable[[Expr], Expr]) -> Carry:
    """What was picked so far counts only while the maximum stays the same."""
    ((before, after),) = peak.updates.items()
    x, picked = finished(peak.reduction.args[0]), node.args[0].args[1]
    tile = node.with_args([where(is_peak(x, after), picked, -math.inf)])
    update = maximum(where(is_peak(before.value, after), state.value, -math.inf), tile)
    merge = reduce("max", where(is_peak(part(peak.reduction), peak.merge), part(node), -math.inf), PART)
    return Carry(node, peak.sweep, {state: update}, state.value, merge)


def _carry_moment(
    form: Form,
    node: Expr,
    moment: Moment,
    sweep: int,
    carries: Mapping[Expr, Carry],
    finished: Callable[[Expr], Expr],
) -> Carry:
    """Sums about the mean so far, and moves the sums as that moves. So a variance needs no second pass."""
    axis, total = form.streamed, moment.mean.args[0]
    x, one, dims = finished(moment.x), reduce("sum", const(1), form.streamed), (form.held,)
    stem = f"moments_{list(carries).index(total)}"
    count, centre = State(f"{stem}_count", dims, 0.0), State(f"{stem}_centre", dims, 0.0)
    moved = centre.value + (reduce("sum", x, axis) - one * centre.value) / (count.value + one)
    updates = {count: count.value + one, centre: moved}
    results: list[Expr] = []
    for power, about_moved in enumerate(_sums_of_gaps(x - moved, axis), 1):
        first = State(f"{stem}_1", dims, 0.0).value
        growth = _growth(power, centre.value - moved, count.value, first) + about_moved
        added, result = _add_up(form, f"{stem}_{power}", dims, growth, None)
        updates, results = updates | added, [*results, result]
    shift = centre.value - finished(moment.mean)
    result = results[moment.power - 1] + _growth(moment.power, shift, count.value, results[0])

    own = _sums_of_gaps(moment.x - total / one, axis)
    shift = part(total) / part(one) - substitute(
        moment.mean, {each: carry.merge for each, carry in carries.items()}
    )
    merge = part(own[moment.power - 1]) + _growth(moment.power, shift, part(one), part(own[0]))
    merge = reduce("sum", merge, PART)
    if moment.power == 2:  # rounding must not take a sum of squares below 0
        result, merge = maximum(result, 0), maximum(merge, 0)
    return Carry(node, sweep, updates, result, merge)


def _sums_of_gaps(gap: Expr, axis: Axis) -> tuple[Expr, Expr]:
    return reduce("sum", gap, axis), reduce("sum", gap * gap, axis)


def _growth(power: int, shift: Expr, count: Expr, sum_of_gaps: Expr) -> Expr:
    """What the sum of `gap ** power` gains when each gap grows by `shift`."""
    return count * shift if power == 1 else shift * (sum_of_gaps * 2 + count * shift)
