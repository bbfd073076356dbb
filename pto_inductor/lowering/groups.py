"""Fused groups: what one kernel computes, free of sizes, so that one kernel serves every length.

A group is launched on one tensor per operand, then one Python number per scalar. Every tensor has
`batch_rank + 2` dimensions, with size 1 on each axis that it is broadcast along.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import torch

from pto_inductor.lowering.expr import Expr


class Order(Enum):
    """How an operand's last two dimensions lie in memory. The chip loads only runs of stride 1."""

    ROW_MAJOR = "both vary, and the last has stride 1"
    COLUMN_MAJOR = "both vary, and the one before last has stride 1"
    PER_ROW = "the last has size 1, and the one before it has stride 1"
    PER_COLUMN = "the one before last has size 1, and the last has stride 1"
    UNIFORM = "both have size 1"


@dataclass(frozen=True)
class Operand:
    """An input tensor: fp32, fp16, bf16 or bool. A matmul's two share a float dtype and vary both ways."""

    name: str  # a lower-case ASCII identifier that says its role, unique in the group
    dtype: torch.dtype
    order: Order


@dataclass(frozen=True)
class Output:
    """A float tensor that the launch allocates, with stride 1 along its last dimension."""

    name: str
    value: Expr
    dtype: torch.dtype
    per_row: bool = False  # contiguous `[*batch, rows, 1]`, for a value that does not vary along a row
    nesting: tuple[int, ...] | None = None  # the other dimensions, outermost in memory first; None: in order


@dataclass(frozen=True)
class Prologue:
    """The left factor of a row group's matmuls, computed in the kernel: a norm or a cast, say."""

    result: Operand  # as the `matmul` nodes name it; it is not one of the group's operands
    value: Expr  # its columns run along K


@dataclass(frozen=True)
class RowGroup:
    """Pointwise ops and row reductions over `[*batch, rows, columns]`, on the results of any matmuls.

    Matmul + softmax, matmul + activation, a gated pair of matmuls and a norm on its own are all row groups.
    """

    name: str
    batch_rank: int
    operands: tuple[Operand, ...]  # between them they give the length of every axis
    scalars: tuple[str, ...]
    outputs: tuple[Output, ...]
    prologue: Prologue | None = None


PRODUCT = Expr("product")
ROW_MAX = Expr("row_max_of_scores")
ROW_SUM = Expr("row_sum_of_weights")


@dataclass(frozen=True)
class AttentionGroup:
    """`softmax(scores) @ value`, or `scores @ value`, where `scores` holds a matmul and is never stored.

    Rows are queries and columns are keys. A group's first three operands are the query `[rows, k]`, the key
    `[columns, k]` and the value `[columns, width]`; the key is the transpose of the `matmul` node's second
    factor, as users hold it, and its `order` describes it as it is passed.

    An output's value is `PRODUCT`, or per row `ROW_MAX` or `ROW_SUM`, the sum of `exp(scores - ROW_MAX)`.
    Where every score is -inf, those two are -inf and 0.
    """

    name: str
    batch_rank: int
    operands: tuple[Operand, ...]
    scalars: tuple[str, ...]
    outputs: tuple[Output, ...]
    scores: Expr
    softmax: bool = True
    zero_masked_rows: bool = False  # a row of nothing but -inf gives zeros, as in SDPA, instead of NaN
    weight_scale: Expr | None = None  # multiplies the weights after they are normalised, as dropout does
    key_range: tuple[Operand, Operand] | None = None  # int64 per row: the first key that counts, and the end


QUERY_GRADIENT = Expr("query_gradient")
KEY_GRADIENT = Expr("key_gradient")
VALUE_GRADIENT = Expr("value_gradient")


@dataclass(frozen=True)
class AttentionGradientGroup:
    """The backward pass of an attention group, which recomputes the scores.

    The first four operands are the query, the key, the value and the output's gradient `[rows, width]`.
    `weights` and `gradient` are pointwise in `matmul(query, key)` and `matmul(output gradient, value)`.
    The outputs have the whole batch shape, and are any of:

        QUERY_GRADIENT = gradient @ key
        KEY_GRADIENT = gradient.T @ query
        VALUE_GRADIENT = weights.T @ output gradient
    """

    name: str
    batch_rank: int
    operands: tuple[Operand, ...]
    scalars: tuple[str, ...]
    outputs: tuple[Output, ...]
    scores: Expr  # only to skip tiles: one where it is all -inf adds nothing
    weights: Expr | None
    gradient: Expr | None


Group = RowGroup | AttentionGroup | AttentionGradientGroup
