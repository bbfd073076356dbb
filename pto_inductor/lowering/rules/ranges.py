"""Finds the indices that are only ranges, and so read as a view. `transformers` builds its masks that way."""

from __future__ import annotations

import operator

import torch

from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.lowering.sizes import Size, at_most, plain
from pto_inductor.lowering.values import Iota, Pointwise, Read, Reindex, Reshape, Value

_LINEAR = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class _NotARange(Exception):
    pass


def as_range(index: Value, size: Size) -> Read | None:
    """None unless the index is a range that is known to stay inside a dimension of `size`."""
    try:
        dim, step, start = _range_of(index)
    except _NotARange:
        return None
    last = start if dim is None else start + step * (index.shape[dim] - 1)
    return (dim, step, start) if at_most(0, start) and at_most(0, step) and at_most(last, size - 1) else None


def is_range(index: Value) -> bool:
    try:
        return bool(_range_of(index))
    except _NotARange:
        return False


def _range_of(value: Value) -> Read:
    if value.dtype != torch.int64:
        raise _NotARange
    long = [dim for dim, size in enumerate(value.shape) if size != 1]
    match value:
        case Iota():
            return (0, 1, 0) if long else (None, 0, 0)
        case Reshape() if len(long) <= 1 and sum(size != 1 for size in value.source.shape) <= 1:
            dim, step, start = _range_of(value.source)
            return None if dim is None else long[0], step, start
        case Reindex():
            dim, step, start = _range_of(value.source)
            own, stride, first = (None, 0, 0) if dim is None else value.reads[dim]
            return own if own in long else None, plain(step * stride), plain(start + step * first)
        case Pointwise() if len(value.sources) <= 1:
            dim, step, start = _range_of(value.source) if value.sources else (None, 0, 0)
            return dim, *_through(value.formula, step, start)
    raise _NotARange


def _through(formula: Expr, step: Size, start: Size) -> tuple[Size, Size]:
    """The step and the start of a linear formula of a range."""
    lines: dict[Expr, tuple[Size, Size]] = {}
    for node in postorder([formula]):
        if node.dtype != torch.int64 or (node.args and node.op not in _LINEAR):
            raise _NotARange
        if not node.args:
            lines[node] = (step, start) if node.op == "argument" else (0, node.detail)
            continue
        (a, b), (c, d) = (lines[arg] for arg in node.args)
        if node.op == "mul" and 0 not in (a, c):
            raise _NotARange
        slope = a * d + c * b if node.op == "mul" else _LINEAR[node.op](a, c)
        lines[node] = plain(slope), plain(_LINEAR[node.op](b, d))
    return lines[formula]
