"""The fusion IR: tensors as a DAG of views, pointwise formulas, reductions and matmuls.

Every ATen node becomes a few values. Only the last of them stands for the node's result, so only that one
can be stored; what is not fused runs as the original node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from pto_inductor.lowering.expr import Expr
from pto_inductor.lowering.sizes import Size, product

KERNEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
EXACT_INTEGERS = 2**24  # fp32 holds every integer below this


class Unsupported(Exception):
    """A node has no form in the fusion IR. The message is the reason that the user reads."""


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    sources: tuple[Value, ...]
    bound: Size | None = field(default=None, kw_only=True)  # no integer in it, or on the way to it, is larger

    # Set when the value joins a graph.
    origin: fx.Node = field(init=False)  # the ATen node that it is part of
    order: int = field(init=False, default=-1)  # sources come first
    users: list[Value] = field(init=False, default_factory=list)
    node: fx.Node | None = field(init=False, default=None)  # the node whose result it is, if any
    strides: tuple[Size, ...] = field(init=False, default=())  # of that result, as in eager

    @property
    def source(self) -> Value:
        return self.sources[0]

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.node or ''}{list(self.shape)})"


@dataclass(eq=False, repr=False)
class Opaque(Value):
    """An input of the graph, or a node that only ATen can run."""

    reason: str | None = None


class Reshape(Value):
    """The source's elements in the same order."""


@dataclass(eq=False, repr=False)
class Reindex(Value):
    """Permutes, broadcasts and slices. Source dimension `d` is read at `start + step * index[dim]`."""

    reads: tuple[tuple[int | None, Size, Size], ...]  # (dim, step, start) for each source dimension

    @property
    def broadcasts(self) -> bool:
        read = {dim for dim, _, _ in self.reads}
        return any(size != 1 and dim not in read for dim, size in enumerate(self.shape))


@dataclass(eq=False, repr=False)
class Pointwise(Value):
    """A formula of `argument(i)`, the element of source `i` at the same index."""

    formula: Expr


class Iota(Value):
    """0, 1, 2, ... along its one dimension."""


@dataclass(eq=False, repr=False)
class Concat(Value):
    """Sources of one shape, end to end."""

    dim: int


@dataclass(eq=False, repr=False)
class Reduce(Value):
    """The source's `max`, `sum` or `mean` along a dimension, which keeps size 1."""

    op: str
    dim: int


@dataclass(eq=False, repr=False)
class Pick(Value):
    """The first source's element along `dim` that the second source, of labels, names."""

    dim: int
    ignored: int | None  # the one label that may be out of range


class Matmul(Value):
    """`[..., m, k] @ [..., k, n]`, with equal batch dimensions."""


def argument(position: int) -> Expr:
    return Expr("argument", detail=position)


def is_view(value: Value) -> bool:
    return isinstance(value, Reshape | Reindex)


def is_copy(value: Value) -> bool:
    """Whether a value is its source again, perhaps in another layout or float type."""
    return (
        isinstance(value, Pointwise)
        and value.formula is argument(0)
        and value.dtype in KERNEL_FLOATS
        and value.source.dtype in KERNEL_FLOATS
    )


def is_rounding(value: Value) -> bool:
    return is_copy(value) and value.dtype not in (value.source.dtype, torch.float32)


def reshape(source: Value, shape: Sequence[Size]) -> Value:
    return Reshape(tuple(shape), source.dtype, (source,), bound=source.bound)


def reindex(source: Value, shape: Sequence[Size], reads: Sequence[tuple[int | None, Size, Size]]) -> Value:
    return Reindex(tuple(shape), source.dtype, (source,), tuple(reads), bound=source.bound)


def permute(source: Value, dims: Sequence[int]) -> Value:
    dims = [dim % len(dims) for dim in dims]
    return reindex(
        source, [source.shape[dim] for dim in dims], [(dims.index(d), 1, 0) for d in range(len(dims))]
    )


def expand(source: Value, shape: Sequence[Size]) -> Value:
    extra = len(shape) - len(source.shape)
    return reindex(
        source, shape, [(None if size == 1 else extra + d, 1, 0) for d, size in enumerate(source.shape)]
    )


def matmul(left: Value, right: Value) -> Value:
    if left.dtype != right.dtype:
        raise Unsupported(f"it multiplies {left.dtype} by {right.dtype}")
    if left.dtype not in KERNEL_FLOATS:
        raise Unsupported(f"generated kernels multiply only fp32, fp16 and bf16, not {left.dtype}")
    return Matmul((*left.shape[:-1], right.shape[-1]), left.dtype, (left, right))


def reduce(op: str, source: Value, dims: Sequence[int]) -> Value:
    """Reduces `dims`, which keep size 1."""
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
    dims = [dim for dim in sorted(dims) if source.shape[dim] != 1] or list(dims[:1])
    if not dims:
        return Pointwise(shape, torch.float32, (source,), argument(0))
    if len(dims) == 1:
        return Reduce(shape, torch.float32, (source,), op, dims[0])
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    flat = [*(shape[dim] for dim in kept), product(source.shape[dim] for dim in dims)]
    return reshape(reduce(op, reshape(permute(source, kept + dims), flat), [len(kept)]), shape)
