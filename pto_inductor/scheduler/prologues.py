"""Joining a vector kernel to the matmul that it feeds, where the cost model favours it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pto_inductor import chip
from pto_inductor.errors import CapacityError
from pto_inductor.lowering.expr import Expr, postorder, rewrite
from pto_inductor.lowering.groups import Order, Prologue, RowGroup
from pto_inductor.options import OptionError, Options
from pto_inductor.scheduler import Unfit
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.search import best_plan
from pto_inductor.scheduler.sizes import bucket, matmuls, measure

Shapes = Sequence[Sequence[int]]


def with_prologue(producer: RowGroup, consumer: RowGroup) -> RowGroup | None:
    """One group, where the producer's only output is the left factor of all the consumer's matmuls.

    It takes the producer's operands, then the consumer's without that factor; and their scalars likewise.
    """
    lefts = {node.detail[0] for node in matmuls(consumer)}
    if matmuls(producer) or len(producer.outputs) != 1 or producer.outputs[0].per_row or len(lefts) != 1:
        return None
    (left,) = lefts
    reused = any(node.detail == left for node in postorder(output.value for output in consumer.outputs))
    whole = any(operand.order in (Order.ROW_MAJOR, Order.COLUMN_MAJOR) for operand in producer.operands)
    if reused or not whole or consumer.prologue or producer.batch_rank != consumer.batch_rank:
        return None
    operands = {each: dataclasses.replace(each, name=f"early_{each.name}") for each in producer.operands}

    def renamed(node: Expr) -> Expr:
        if node.op in ("load", "scalar"):
            return Expr(
                node.op, detail=operands[node.detail] if node.op == "load" else f"early_{node.detail}"
            )
        return node

    return dataclasses.replace(
        consumer,
        name=f"{producer.name}_{consumer.name}",
        operands=(*operands.values(), *(each for each in consumer.operands if each != left)),
        scalars=(*(f"early_{name}" for name in producer.scalars), *consumer.scalars),
        prologue=Prologue(left, rewrite([producer.outputs[0].value], renamed)[0]),
    )


def is_faster_joined(
    joined: tuple[RowGroup, Shapes],
    apart: Sequence[tuple[RowGroup, Shapes]],
    options: Options,
    for_chip: bool,
) -> bool:
    """Each group comes with the shapes of its operands. A prologue hands over on chip only."""

    def cycles(group: RowGroup, shapes: Shapes) -> float:
        sizes = measure(group, shapes)
        plan = best_plan(group, bucket(group, sizes, True), options, for_chip)
        return estimate(dataclasses.replace(plan, sizes=sizes)) + chip.FITTED.launch_cycles

    try:
        return options.handoff != "workspace" and cycles(*joined) < sum(cycles(*each) for each in apart)
    except (Unfit, CapacityError, OptionError):  # the launch of the parts reports a pinned option
        return False
