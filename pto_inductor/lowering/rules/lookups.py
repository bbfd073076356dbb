"""Rules for reads and writes at places that a tensor gives, and for matmuls in groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import STORED_TYPES
from pto_inductor.lowering.pointwise import broadcast_shape, converted_to
from pto_inductor.lowering.rules.codebooks import decoded
from pto_inductor.lowering.rules.losses import pick
from pto_inductor.lowering.rules.ranges import as_range
from pto_inductor.lowering.rules.table import RULES, Result, require_floats, rule
from pto_inductor.lowering.sizes import Size
from pto_inductor.lowering.values import (
    Gather,
    GroupedMatmul,
    Read,
    Store,
    Value,
    expand,
    permute,
    reindex,
    reshape,
)


class _Places(NamedTuple):
    """Some of a tensor's elements, in a shape of their own."""

    shape: tuple[Size, ...]
    reads: tuple[Read, ...]
    indices: dict[int, Value]  # by the tensor's dimension. Each has `shape`
    wraps: bool


def _places(x: Value, indices: Sequence[Value | None], wraps: bool) -> _Places:
    """Of `x[indices]`. The dimensions of neighbouring indices stand in their place, and else first."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    _require_indexable(x, *given.values())
    common = broadcast_shape(list(given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    whole = [dim for dim in range(len(x.shape)) if dim not in given]
    shape = (*(x.shape[dim] for dim in whole[:first]), *common, *(x.shape[dim] for dim in whole[first:]))
    reads: dict[int, Read] = {dim: (at + len(common) * (at >= first), 1, 0) for at, dim in enumerate(whole)}
    looked_up = {}
    for dim, index in given.items():
        if found := as_range(expand(index, common), x.shape[dim]):
            reads[dim] = (None if found[0] is None else first + found[0], *found[1:])
        else:
            aligned = reshape(index, (*index.shape, *[1] * (len(whole) - first)))
            reads[dim], looked_up[dim] = (None, 0, 0), expand(aligned, shape)
    return _Places(shape, tuple(reads[dim] for dim in sorted(reads)), looked_up, wraps)


def _along(x: Value, dim: int, index: Value) -> _Places:
    """Of `index_select`, whose index may have no dimension."""
    _require_indexable(x)
    return _places(x, [*[None] * (dim % len(x.shape)), index if index.shape else reshape(index, [1])], False)


def _elementwise(x: Value, dim: int, index: Value) -> _Places:
    """Of `gather`."""
    _require_indexable(x, index)
    dim %= len(x.shape)
    reads = tuple((None if each == dim else each, 1, 0) for each in range(len(x.shape)))
    return _Places(index.shape, reads, {dim: index}, False)


def _require_indexable(x: Value, *indices: Value) -> None:
    if x.dtype not in STORED_TYPES:
        raise Refusal(f"generated kernels do not compute in {x.dtype}")
    if not x.shape or any(each.dtype not in (torch.int32, torch.int64) for each in indices):
        raise Refusal("indexing is fused only where int32 or int64 indices pick from a tensor's dimensions")


def _gathered(x: Value, places: _Places) -> Value:
    if not places.indices:
        return converted_to(reindex(x, places.shape, places.reads), x.dtype)
    if len(x.shape) == 1 and (found := decoded(x, places.indices[0])):
        return found
    sources = (x, *places.indices.values())
    return Gather(places.shape, x.dtype, sources, places.reads, tuple(places.indices), places.wraps)


def _stored(x: Value, places: _Places, value: Value) -> Value:
    if len(value.shape) > len(places.shape):
        value = reshape(value, value.shape[len(value.shape) - len(places.shape) :])
    spread = expand(value if value.dtype == x.dtype else converted_to(value, x.dtype), places.shape)
    sources = (x, *places.indices.values(), spread)
    return Store(places.shape, x.dtype, sources, places.reads, tuple(places.indices), places.wraps)


@rule("index")
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    return _gathered(x, _places(x, indices, True))


@rule("index_select")
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    return _gathered(x, _along(x, dim, index))


@rule("embedding")
def _embedding(out: Result, weight: Value, indices: Value, *_: Any, **__: Any) -> Value:
    return _gathered(weight, _places(weight, [indices], False))


@rule("gather")
def _gather(out: Result, x: Value, dim: int, index: Value, **_: Any) -> Value:
    """An index that is broadcast picks whole runs of memory. Any other may pick one element of each row."""
    if any(size != 1 and step == 0 for size, step in zip(index.shape, index.strides, strict=True)):
        return _gathered(x, _elementwise(x, dim, index))
    if not x.shape:
        raise Refusal("it gathers from a scalar")
    return pick(x, dim % len(x.shape), index, None)


@rule("index_put_")
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False
) -> Value:
    if accumulate:
        raise Refusal("it adds to what it indexes")
    return _stored(x, _places(x, indices, True), value)


@rule("index_copy_")
def _index_copy(out: Result, x: Value, dim: int, index: Value, value: Value) -> Value:
    return _stored(x, _along(x, dim, index), value)


@rule("scatter_")
def _scatter(out: Result, x: Value, dim: int, index: Value, value: Any, **options: Any) -> Value:
    if options or not isinstance(value, Value) or value.shape != index.shape:
        raise Refusal("a scatter is fused only where it writes all of a tensor")
    return _stored(x, _elementwise(x, dim, index), value)


@rule("copy_")
def _copy_into(out: Result, x: Value, value: Value, *_: Any) -> Value:
    _require_indexable(x)
    return _stored(x, _Places(x.shape, tuple((dim, 1, 0) for dim in range(len(x.shape))), {}, False), value)


@rule("_grouped_mm")
def _grouped_matmul(
    out: Result, left: Value, right: Value, offs: Value | None = None, bias: Any = None, out_dtype: Any = None
) -> Value:
    if offs is None:
        return RULES["bmm"](out, left, right)
    require_floats(out, left, right)
    if bias or left.dtype != right.dtype:
        raise Refusal("a grouped matmul is fused only with factors of one type, and no bias")
    if right.shape[-2] != left.shape[-1]:  # a guard makes them equal, but they are spelled apart
        right = expand(right, (*right.shape[:-2], left.shape[-1], right.shape[-1]))
    if len(left.shape) == 3:  # the groups divide the columns
        factors = permute(right, (1, 0)), permute(left, (0, 2, 1))
        return converted_to(
            permute(GroupedMatmul(out.shape[::-1], out.dtype, (*factors, offs)), (1, 0)), out.dtype
        )
    return GroupedMatmul(out.shape, out.dtype, (left, right, offs))
