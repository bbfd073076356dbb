"""Skipping keys that a mask tensor excludes: a small kernel first finds the range that each row needs.

A key is excluded where its score is -inf, or so low that any key that is not excluded leaves it a weight of
exactly 0, as `finfo.min` does in fp32 and bf16. A row with every key excluded keeps them all, since they
then share the weight.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor.lowering.expr import COLUMN, ROW, Expr, apply, const, postorder, rewrite, where
from pto_inductor.lowering.groups import AttentionGroup, Group, Operand, Order, Output, RowGroup
from pto_inductor.scheduler.bounds import dead_where
from pto_inductor.scheduler.design import loaded_operands
from pto_inductor.scheduler.sizes import FEW_ROWS, Sizes
from pto_inductor.scheduler.split_keys import Run

_FLOOR = -1e38
_FEWEST_KEYS = 256  # with fewer there is little to skip
_TRUE, _FALSE = const(True), const(False)


def excluded_keys(group: Group, sizes: Sizes, tensors: Sequence[torch.Tensor], static: bool) -> Expr | None:
    """The condition to search for, or None if no tensor is worth searching."""
    if not isinstance(group, AttentionGroup) or not group.softmax or group.key_range:
        return None
    # A dynamic length always searches, so that short and long inputs share their kernels.
    if sizes.rows <= FEW_ROWS or (static and sizes.columns < _FEWEST_KEYS) or tensors[0].is_meta:
        return None
    # A float tensor that each head has to itself is more likely a bias, and dear to read twice.
    masks = [
        operand
        for operand, tensor in zip(group.operands[3:], tensors[3:], strict=True)
        if operand.dtype is torch.bool or math.prod(tensor.shape[:-2]) < sizes.batch or sizes.batch == 1
    ]
    (condition,) = rewrite([dead_where(group.scores, _FLOOR, masks)], _fold)
    nodes = postorder([condition])
    on_batch = any(node.op in ("index", "size") and node.detail < ROW for node in nodes)
    loads = loaded_operands([condition])
    by_key = any(operand.order not in (Order.PER_ROW, Order.UNIFORM) for operand in loads)
    searchable = by_key and set(loads) <= set(masks) and not any(node.op == "matmul" for node in nodes)
    return condition if searchable and not on_batch else None


def _fold(node: Expr) -> Expr:
    match node.op, node.args:
        case "or", (a, b) if _FALSE in (a, b):
            return b if a is _FALSE else a
        case "where", (condition, a, b) if a is b or (a, b) in ((_TRUE, _FALSE), (_FALSE, _TRUE)):
            return a if a is b else condition if a is _TRUE else apply("not", condition)
    return node


class KeyRanges:
    def __init__(self, group: AttentionGroup, excluded: Expr, kernel_for: Callable[[Group], Run]) -> None:
        self._tensors = len(group.operands)
        masks = loaded_operands([excluded])
        self._masks = [group.operands.index(mask) for mask in masks]
        column, length = Expr("index", detail=COLUMN), Expr("size", detail=COLUMN)
        first = -apply("row_max", where(excluded, -math.inf, -column))
        end = apply("row_max", where(excluded, 0.0, column + 1.0))
        none_left = apply("eq", end, 0.0)
        values = {"first_keys": where(none_left, 0.0, first), "end_keys": where(none_left, length, end)}
        outputs = tuple(Output(name, value, torch.float32, per_row=True) for name, value in values.items())
        every_row = Operand("every_row", group.operands[0].dtype, Order.PER_ROW)  # only its length is read
        self._search = kernel_for(
            RowGroup("find_key_ranges", group.batch_rank, (*masks, every_row), group.scalars, outputs)
        )
        first_keys, end_keys = (Operand(name, torch.int64, Order.PER_ROW) for name in values)
        operands = (*group.operands, first_keys, end_keys)
        self._attend = kernel_for(
            dataclasses.replace(group, operands=operands, key_range=(first_keys, end_keys))
        )

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors, scalars = args[: self._tensors], args[self._tensors :]
        query = tensors[0]
        every_row = query.as_strided([1] * (query.dim() - 2) + [query.shape[-2], 1], query.stride())
        ranges = self._search(*(tensors[index] for index in self._masks), every_row, *scalars)
        return self._attend(*tensors, *(each.long() for each in ranges), *scalars)
