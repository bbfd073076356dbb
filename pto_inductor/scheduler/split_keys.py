"""Decoding with too few heads to fill the cores: attend to parts of the keys, then merge the parts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from pto_inductor.lowering.expr import COLUMN, ROW, Expr, apply, rewrite, where
from pto_inductor.lowering.groups import (
    PRODUCT,
    ROW_MAX,
    ROW_SUM,
    AttentionGroup,
    Group,
    Operand,
    Order,
    Output,
    RowGroup,
)
from pto_inductor.scheduler.primitives import LOWEST
from pto_inductor.scheduler.sizes import FEW_ROWS, Sizes

Run = Callable[..., tuple[torch.Tensor, ...]]

_FEWEST_KEYS = 512  # in a part; with fewer, the second launch costs more than the idle cores did
_PART = ROW - 1  # the batch axis that is added


def count_parts(group: Group, sizes: Sizes, cores: int) -> int:
    if not isinstance(group, AttentionGroup) or not group.softmax or sizes.rows > FEW_ROWS:
        return 1
    if [output.value for output in group.outputs] != [PRODUCT]:
        return 1
    return max(min(cores // sizes.batch, sizes.columns // _FEWEST_KEYS), 1)


class SplitKeys:
    def __init__(self, group: AttentionGroup, kernel_for: Callable[[Group], Run]) -> None:
        self._group = group
        self._attend, self._merge = kernel_for(_partial(group)), kernel_for(_merge(group))

    def __call__(self, parts: int, *args: Any) -> torch.Tensor:
        group = self._group
        tensors, scalars = args[: len(group.operands)], args[len(group.operands) :]
        keys = tensors[1].shape[-2]
        # Every part is as long as the last, which takes the remainder. The others mask their surplus.
        step = keys // parts
        length = keys - step * (parts - 1)
        views = [tensors[0].unsqueeze(-3)]
        views += [tensor.unfold(-2, length, step).mT for tensor in tensors[1:3]]
        for operand, tensor in zip(group.operands[3:], tensors[3:], strict=True):
            by_key = operand.order not in (Order.PER_ROW, Order.UNIFORM)
            views.append(
                tensor.unfold(-1, length, step).transpose(-3, -2) if by_key else tensor.unsqueeze(-3)
            )
        partial, peak, mass = self._attend(*views, *scalars, step, keys)

        # The merge has one row for each element of a head, and one column for each part.
        nesting = group.outputs[0].nesting or range(group.batch_rank + 1)
        inward = [*nesting, group.batch_rank + 1, group.batch_rank + 2]
        partial, peak, mass = (each.movedim(-3, -1).permute(inward) for each in (partial, peak, mass))
        (merged,) = self._merge(partial, peak.contiguous(), mass.contiguous())
        return merged.squeeze(-1).permute([inward.index(dim) for dim in range(group.batch_rank + 2)])


def _partial(group: AttentionGroup) -> AttentionGroup:
    column, part = Expr("index", detail=COLUMN), Expr("index", detail=_PART)
    step, keys = Expr("scalar", detail="keys_per_part"), Expr("scalar", detail="all_keys")

    def in_parts(node: Expr) -> Expr:
        if node.op not in ("index", "size") or node.detail == ROW:
            return node
        if node.detail == COLUMN:
            return column + part * step if node.op == "index" else keys
        return Expr(node.op, detail=node.detail - 1)

    scores, *scale = rewrite([group.scores, *filter(None, [group.weight_scale])], in_parts)
    own = apply("or", apply("lt", column, step), apply("eq", part + 1.0, Expr("size", detail=_PART)))
    return dataclasses.replace(
        group,
        batch_rank=group.batch_rank + 1,
        scalars=(*group.scalars, step.detail, keys.detail),
        outputs=(
            Output("partial_out", PRODUCT, torch.float32),
            Output("peak", ROW_MAX, torch.float32, per_row=True),
            Output("mass", ROW_SUM, torch.float32, per_row=True),
        ),
        scores=where(own, scores, -math.inf),
        zero_masked_rows=True,
        weight_scale=scale[0] if scale else None,
    )


def _merge(group: AttentionGroup) -> RowGroup:
    orders = {"partial": Order.COLUMN_MAJOR, "peak": Order.PER_COLUMN, "mass": Order.PER_COLUMN}
    operands = tuple(Operand(name, torch.float32, order) for name, order in orders.items())
    partial, peak, mass = (Expr("load", detail=operand) for operand in operands)
    weight = mass * apply("exp", peak - apply("maximum", apply("row_max", peak), LOWEST))
    total = apply("row_sum", weight)
    value = apply("row_sum", weight * partial) / (
        apply("maximum", total, 0.5) if group.zero_masked_rows else total
    )
    output = Output("out", value, group.outputs[0].dtype, per_row=True)
    return RowGroup("merge_attention", group.batch_rank + 1, operands, (), (output,))
