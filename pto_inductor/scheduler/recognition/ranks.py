"""A row's few largest elements, as reductions. Each rank needs only the row and the rank before it."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch

from pto_inductor.lowering.expr import TRUE, Expr, cast, reduce, where
from pto_inductor.lowering.formulas import eq, ge, gt, ne


def largest(row: Expr, position: Expr, along: Hashable, count: int) -> list[tuple[Expr, Expr]]:
    """Each with its place, in fp32. NaN is the largest, and of equal elements the first comes first."""
    is_nan, place = ne(row, row), cast(position, torch.float32)
    remaining, found = TRUE, []
    for _ in range(count):
        value = reduce("max", where(remaining, row, -math.inf), along)
        is_equal = eq(row, value) | (is_nan & ne(value, value))
        first = -reduce("max", where(is_equal & remaining, -place, -math.inf), along)
        remaining = where(is_equal, gt(place, first), ~(ge(row, value) | is_nan))
        found.append((value, first))
    return found
