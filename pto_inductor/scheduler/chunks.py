"""Two chained matmuls that are too wide to share a kernel, as the gradients of a large model's loss are.

What lies between them is never stored whole: a kernel writes one chunk of it, and another multiplies that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from pto_inductor.lowering.expr import COLUMN, ROW, Expr, rewrite
from pto_inductor.lowering.groups import AttentionGroup, Group, Operand, Order, Output, RowGroup
from pto_inductor.scheduler.sizes import Sizes
from pto_inductor.scheduler.split_keys import Run

WIDEST_UNCHUNKED = 512  # beyond it, the running output leaves UB room for only very small tiles
_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**22, 2048
_AXES = {ROW: "row", COLUMN: "column"}


def needs_chunks(group: Group, sizes: Sizes) -> bool:
    is_chain = isinstance(group, AttentionGroup) and not group.softmax and len(group.outputs) == 1
    return is_chain and sizes.width > WIDEST_UNCHUNKED


class Chunks:
    def __init__(self, group: AttentionGroup, kernel_for: Callable[[Group], Run]) -> None:
        self._group = group
        self._weigh = kernel_for(_weights(group))
        self._start, self._add = (kernel_for(_product(group, adds)) for adds in (False, True))

    def __call__(self, *args: Any) -> torch.Tensor:
        group, (output,) = self._group, self._group.outputs
        query, key, value, *others = args[: len(group.operands)]
        batch = torch.broadcast_shapes(*(each.shape[:-2] for each in (query, key, value, *others)))
        query = query.expand(*batch, -1, -1)  # the weights may vary along an axis that only the value has
        rows, columns = query.shape[-2], key.shape[-2]
        layout = [*(output.nesting or range(len(batch) + 1)), len(batch) + 1]
        shape = (*batch, rows, value.shape[-1])
        out = torch.empty_permuted(shape, layout, dtype=output.dtype, device=query.device)
        height = min(rows, _CHUNK_ROWS)
        length = max(_CHUNK_ELEMENTS // (height * math.prod(batch)), _CHUNK_ROWS // 8)
        for row in range(0, rows, height):
            down, total = slice(row, row + height), None
            for column in range(0, columns, length):
                along = slice(column, column + length)
                (weights,) = self._weigh(
                    query[..., down, :],
                    key[..., along, :].mT,
                    *(_part(each, down, along) for each in others),
                    *args[len(group.operands) :],
                    *(row, rows, column, columns),
                )
                factors = weights, value[..., along, :]
                (total,) = self._start(*factors) if total is None else self._add(*factors, total)
            assert total is not None
            out[..., down, :] = total
        return out


def _part(tensor: torch.Tensor, down: slice, along: slice) -> torch.Tensor:
    """An axis of length 1 is broadcast, and stays whole."""
    tensor = tensor[..., down, :] if tensor.shape[-2] > 1 else tensor
    return tensor[..., along] if tensor.shape[-1] > 1 else tensor


def _weights(group: AttentionGroup) -> RowGroup:
    query, key, _, *others = group.operands
    flipped = Order.COLUMN_MAJOR if key.order is Order.ROW_MAJOR else Order.ROW_MAJOR
    turned_key = dataclasses.replace(key, order=flipped)

    def in_chunk(node: Expr) -> Expr:
        if node.op == "matmul":
            return Expr("matmul", detail=(query, turned_key))
        if node.op == "index" and node.detail in _AXES:
            return node + Expr("scalar", detail=f"first_{_AXES[node.detail]}")
        if node.op == "size" and node.detail in _AXES:
            return Expr("scalar", detail=f"all_{_AXES[node.detail]}s")
        return node

    scores = group.scores * group.weight_scale if group.weight_scale else group.scores
    scalars = (*group.scalars, "first_row", "all_rows", "first_column", "all_columns")
    output = Output("weights", rewrite([scores], in_chunk)[0], query.dtype)
    return RowGroup("chunk_of_weights", group.batch_rank, (query, turned_key, *others), scalars, (output,))


def _product(group: AttentionGroup, adds: bool) -> RowGroup:
    value = group.operands[2]
    operands: tuple[Operand, ...] = (Operand("weights", value.dtype, Order.ROW_MAJOR), value)
    product = Expr("matmul", detail=operands)
    if adds:
        operands += (Operand("so_far", torch.float32, Order.ROW_MAJOR),)
        product += Expr("load", detail=operands[-1])
    return RowGroup(
        "matmul_of_chunk", group.batch_rank, operands, (), (Output("out", product, torch.float32),)
    )
