"""Joining a vector kernel to the matmul that it feeds, where the cost model favours it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pto_inductor.errors import CapacityError
from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import cast, find, rewrite, widened
from pto_inductor.lowering.formulas import maximum
from pto_inductor.machine import Machine
from pto_inductor.options import OptionError, Options
from pto_inductor.scheduler.form import Form, Operand, loads, renamed
from pto_inductor.scheduler.schedule import Problem, least_cycles
from pto_inductor.scheduler.traits import lanes_along_held


def held_factor(form: Form) -> Operand | None:
    """The operand that a prologue could stand for: all the matmuls' factor along the held axis."""
    factors = {factor for node in form.stages.early for factor in node.args}
    if lanes_along_held(form) or form.stages.prologue or (form.groups and form.groups.axis != form.held):
        return None
    held = [factor.detail for factor in factors if form.held in factor.detail.dims]
    return (
        held[0]
        if len(held) == 1
        and held[0] not in loads(form.values)
        and not held[0].made_of
        and held[0].dtype.itemsize > 1
        else None
    )


def with_prologue(producer: Form, consumer: Form) -> Form | None:
    """One form, where the producer's only output is the consumer's held factor.

    It takes the producer's operands, then the consumer's without that factor; and their scalars likewise.
    """
    factor, (output, *others) = held_factor(consumer), producer.outputs
    gives_lengths = any(all(producer.plane(operand)) for operand in producer.operands)
    is_whole = not others and output.dims == (*consumer.batch, consumer.held, producer.streamed)
    if factor is None or producer.stages.early or not is_whole or not gives_lengths:
        return None
    if producer.joined or output.target or output.length or find(producer.values, "cumsum"):
        return None
    (depth,) = (axis for axis in consumer.inner if axis in factor.dims)
    early = renamed(producer, {producer.streamed: depth}, prefix="early_")
    (made,) = early.values
    if made.op == "load":  # gathered rows go through the vector cores too, which takes an op
        made = cast(maximum(widened(made), widened(made)), made.dtype)
    values = rewrite(consumer.values, known={factor.value: made})
    return dataclasses.replace(
        consumer.with_values(values),
        name=f"{producer.name}_{consumer.name}",
        operands=(*early.operands, *(each for each in consumer.operands if each != factor)),
        scalars=(*early.scalars, *consumer.scalars),
    )


def is_faster_joined(joined: Problem, apart: Sequence[Problem], options: Options, machine: Machine) -> bool:
    """A prologue hands over on chip only."""
    written = frozenset(each.name for each in [held_factor(apart[-1].form)] if each)
    try:
        separately = sum(least_cycles(each, options, machine, written) for each in apart)
        return options.handoff != "workspace" and least_cycles(joined, options, machine) < separately
    except (Refusal, CapacityError, OptionError):  # the launch of the parts reports a pinned option
        return False
