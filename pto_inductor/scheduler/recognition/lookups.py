"""Reads the expression of an index as a lookup in a table."""

from __future__ import annotations

import torch

from pto_inductor.lowering.expr import Expr
from pto_inductor.lowering.indexing import Index, Lookup
from pto_inductor.lowering.sizes import Size, at_most, quotient
from pto_inductor.lowering.values import Value

_INDEX_TYPES = (torch.int32, torch.int64)


def looked_up(index: Expr, origin: Value, size: Size) -> Index | None:
    """For `table[...]`, or `table[...] * page + slot`, along a dimension of `size`. Else None."""
    index = _widened_from(index)
    if lookup := _lookup(index, origin, size):
        return Index(frozenset([(lookup, 1)]))
    terms = [_widened_from(each) for each in index.args] if index.op == "add" else []
    for first, slot in (terms, terms[::-1]) if terms else ():
        if first.op != "mul" or slot.op != "position" or first.args[1].op not in ("const", "number"):
            continue
        page, within = first.args[1].detail, slot.detail
        last = within.offset + sum(step * (loop.size - 1) for loop, step in within.steps)
        pages = quotient(size, page) if at_most(0, within.offset) and at_most(last, page - 1) else None
        if pages and (lookup := _lookup(_widened_from(first.args[0]), origin, pages)):
            return Index(within.steps | {(lookup, page)}, within.offset)
    return None


def _widened_from(index: Expr) -> Expr:
    """Positions fit either type."""
    while index.op == "cast" and (index.dtype == torch.int64 or index.args[0].op == "position"):
        if index.args[0].dtype not in _INDEX_TYPES:
            break
        (index,) = index.args
    return index


def _lookup(index: Expr, origin: Value, size: Size) -> Lookup | None:
    if index.op != "load" or index.dtype not in _INDEX_TYPES or index.detail.index.lookups:
        return None
    return Lookup(origin, size, index.detail.value, index.detail.index)
