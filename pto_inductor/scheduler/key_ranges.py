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
    shapes = {operand: tensor.shape[:-2] for operand, tensor in zip(group.operands, tensors, strict=True)}
    conditions = rewrite([dead_where(group.scores)], _fold)
    if bias := _bias(group.scores):
        conditions.insert(0, apply("le", bias, _FLOOR))
    for condition in conditions:
        nodes, masks = postorder([condition]), loaded_operands([condition])
        if any(node.op == "matmul" or (node.op in ("index", "size") and node.detail < ROW) for node in nodes):
            continue
        # Float tensors that each head has to itself are more likely a bias, and dear to read twice.
        floats = [shapes[mask] for mask in masks if mask.dtype is not torch.bool]
        shared = math.prod(map(max, zip(*floats, strict=True))) < max(sizes.batch, 2)
        if shared and any(map(_varies_by_key, masks)):
            return condition
    return None


def _varies_by_key(operand: Operand) -> bool:
    return operand.order not in (Order.PER_ROW, Order.UNIFORM)


def _bias(scores: Expr) -> Expr | None:
    """All that is added to the scaled matmul or put in its place, if nothing else can mask a score."""
    bias: dict[Expr, Expr | None] = {}  # of the nodes that hold the matmul
    masking: set[Expr] = set()
    for node in postorder([scores]):
        is_low = node.op == "const" and abs(node.detail) >= -_FLOOR
        if is_low or (node.op == "load" and _varies_by_key(node.detail)) or masking.intersection(node.args):
            masking.add(node)
        if node.op != "matmul" and not bias.keys() & set(node.args):
            continue
        args = [bias.get(arg, arg) for arg in node.args]
        additive = node.op == "add" or (
            node.op in ("sub", "where") and node.args[node.op == "sub"] not in bias
        )
        if additive and all(args):
            bias[node] = Expr(node.op, tuple(filter(None, args)))
        else:
            unbiased = all(bias[arg] is const(0.0) for arg in node.args if arg in bias)
            bias[node] = const(0.0) if unbiased and node not in masking else None
    return bias.get(scores)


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
