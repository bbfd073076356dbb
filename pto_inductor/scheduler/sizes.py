"""The sizes of one launch, and the few buckets that plans are made for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pto_inductor import chip
from pto_inductor.lowering.expr import COLUMN, ROW, Expr, postorder
from pto_inductor.lowering.groups import (
    AttentionGradientGroup,
    AttentionGroup,
    Group,
    Operand,
    Order,
    RowGroup,
)
from pto_inductor.scheduler import Unfit

LONGEST_AXIS = 2**24  # positions are computed in fp32
WIDEST_HEAD = 1024
FEW_ROWS = 16  # up to here, attention is decoding
LONGEST_RESIDENT_ROW = 4096
_SEQUENCE, _MATRIX = 2048, 8192  # the lengths that a plan assumes for an axis that does not change it


@dataclass(frozen=True)
class Sizes:
    batch: int
    rows: int
    columns: int
    depths: tuple[int, ...]  # K of each matmul that the scores or outputs hold
    width: int = 0  # of attention's values


def matmuls(group: RowGroup) -> list[Expr]:
    return [node for node in postorder(output.value for output in group.outputs) if node.op == "matmul"]


def has_reductions(group: RowGroup) -> bool:
    return any(node.op in ("row_max", "row_sum") for node in postorder(out.value for out in group.outputs))


def axis_sources(group: Group) -> dict[int, tuple[Operand, int]]:
    """For rows and columns, an operand and which of its dimensions has that length. Without one it is 1."""
    if not isinstance(group, RowGroup):
        return {ROW: (group.operands[0], -2), COLUMN: (group.operands[1], -2)}
    sources = {}
    for operand in reversed(group.operands):
        if operand.order not in (Order.PER_COLUMN, Order.UNIFORM):
            sources[ROW] = (operand, -2)
        if operand.order not in (Order.PER_ROW, Order.UNIFORM):
            sources[COLUMN] = (operand, -1)
    if products := matmuls(group):
        left, right = products[0].detail
        if group.prologue:
            loads = (node.detail for node in postorder([group.prologue.value]) if node.op == "load")
            left = next(each for each in loads if each.order not in (Order.PER_COLUMN, Order.UNIFORM))
        return {ROW: (left, -2), COLUMN: (right, -1)}
    return sources


def measure(group: Group, shapes: Sequence[Sequence[int]]) -> Sizes:
    """Raises `Unfit` for sizes that no kernel takes."""
    shape = dict(zip(group.operands, shapes, strict=True))
    lengths = {axis: shape[operand][dim] for axis, (operand, dim) in axis_sources(group).items()}
    batch = math.prod(max(each[axis] for each in shapes) for axis in range(group.batch_rank))
    if isinstance(group, RowGroup):
        depths, width = tuple(shape[node.detail[1]][-2] for node in matmuls(group)), 0
    else:
        depths, width = (shapes[0][-1],), shapes[2][-1]
    if any(0 in each for each in shapes):
        raise Unfit("a tensor is empty, so there is nothing to launch")
    if max(max(each) for each in shapes) >= LONGEST_AXIS:
        raise Unfit(f"an axis has {LONGEST_AXIS} or more elements, and kernels count positions in fp32")
    return Sizes(batch, lengths.get(ROW, 1), lengths.get(COLUMN, 1), depths, width)


def flops(group: Group, sizes: Sizes) -> int:
    """The work of the matmuls that the group stands for, whatever its kernel skips or repeats."""
    depth = sum(sizes.depths) + sizes.width
    if isinstance(group, AttentionGradientGroup):
        depth *= 2
    return 2 * sizes.batch * sizes.rows * sizes.columns * depth


def bucket(group: Group, sizes: Sizes, static_columns: bool) -> Sizes:
    """The sizes to plan for. That plan's kernel is right for every size in the bucket."""
    if isinstance(group, RowGroup):
        depths = tuple(_first_above(depth, (64, 128, 1024, 2048), _MATRIX) for depth in sizes.depths)
        if group.prologue:  # whole rows of the left factor stay on chip
            depths = tuple(_round_up(depth, 64) for depth in sizes.depths)
        return Sizes(1, _MATRIX, _column_bucket(group, sizes.columns, static_columns), depths)
    if sizes.width > WIDEST_HEAD:
        raise Unfit(f"the values are {sizes.width} wide, and at most {WIDEST_HEAD} columns stay on chip")
    decoding = isinstance(group, AttentionGroup) and sizes.rows <= FEW_ROWS
    depth, width = (_round_up(size, chip.FRACTAL_ROWS) for size in (sizes.depths[0], sizes.width))
    return Sizes(32, FEW_ROWS if decoding else _SEQUENCE, _SEQUENCE, (depth,), width)


def _column_bucket(group: RowGroup, columns: int, static: bool) -> int:
    if not has_reductions(group):
        narrow = static and not matmuls(group)
        return _first_above(columns, (64, 256) if narrow else (), _MATRIX)
    if not matmuls(group) and all(output.per_row for output in group.outputs) and not static:
        return LONGEST_AXIS  # it streams as well as it sits, so one kernel does for all lengths
    if static and columns <= LONGEST_RESIDENT_ROW:
        return _round_up(columns, 64)
    return _first_above(columns, (256, 1024), LONGEST_AXIS)


def _first_above(size: int, limits: Sequence[int], otherwise: int) -> int:
    return next((limit for limit in limits if size <= limit), otherwise)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
