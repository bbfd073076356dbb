"""The rule for indexing by ranges, which is only a view. `transformers` builds its masks that way."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.lowering.pointwise import converted_to
from pto_inductor.lowering.rules.table import Result, rule
from pto_inductor.lowering.sizes import Size, at_most, plain
from pto_inductor.lowering.values import Iota, Pointwise, Reindex, Reshape, Value, expand, reindex

Range = tuple[int | None, Size, Size]  # the dimension that it runs along, its step and its start
_NOT_A_RANGE = "indexing is fused only where the indices are ranges that stay in bounds"
_LINEAR = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@rule("index")
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    if len(indices) != len(x.shape) or None in indices:
        raise Refusal(_NOT_A_RANGE)
    ranges = [_range_of(expand(each, out.shape)) for each in indices if each]
    for (dim, step, start), size in zip(ranges, x.shape, strict=True):
        last = start if dim is None else start + step * (out.shape[dim] - 1)
        if not (at_most(0, start) and at_most(0, step) and at_most(last, size - 1)):
            raise Refusal(_NOT_A_RANGE)
    return converted_to(reindex(x, out.shape, ranges), out.dtype)


def _range_of(value: Value) -> Range:
    if value.dtype != torch.int64:
        raise Refusal(_NOT_A_RANGE)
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
    raise Refusal(_NOT_A_RANGE)


def _through(formula: Expr, step: Size, start: Size) -> tuple[Size, Size]:
    """The step and the start of a linear formula of a range."""
    lines: dict[Expr, tuple[Size, Size]] = {}
    for node in postorder([formula]):
        if node.dtype != torch.int64 or (node.args and node.op not in _LINEAR):
            raise Refusal(_NOT_A_RANGE)
        if not node.args:
            lines[node] = (step, start) if node.op == "argument" else (0, node.detail)
            continue
        (a, b), (c, d) = (lines[arg] for arg in node.args)
        if node.op == "mul" and 0 not in (a, c):
            raise Refusal(_NOT_A_RANGE)
        slope = a * d + c * b if node.op == "mul" else _LINEAR[node.op](a, c)
        lines[node] = plain(slope), plain(_LINEAR[node.op](b, d))
    return lines[formula]
