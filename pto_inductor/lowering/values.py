"""The fusion IR: tensors as a DAG of views, pointwise formulas, reductions and matmuls.

Every ATen node becomes a few values. Only the last of them stands for the node's result, so only that one
can be stored; what is not fused runs as the original node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import FP8S, KERNEL_FLOATS
from pto_inductor.lowering.expr import Expr, cast
from pto_inductor.lowering.sizes import Size, product

Read = tuple[int | None, Size, Size]  # the dimension that it runs along, its step and its start


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    sources: tuple[Value, ...]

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

    reads: tuple[Read, ...]  # for each source dimension

    @property
    def broadcasts(self) -> bool:
        read = {dim for dim, _, _ in self.reads}
        return any(size != 1 and dim not in read for dim, size in enumerate(self.shape))


class Codebook(Reindex):
    """Each element stands for all of the source's few numbers, of which a `decode` picks one."""


@dataclass(eq=False, repr=False)
class Pointwise(Value):
    """A formula of `argument`s, the sources' elements at the same index, and of SymPy `number`s."""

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
class Scan(Value):
    """The source's running sum along a dimension."""

    dim: int


@dataclass(eq=False, repr=False)
class Pick(Value):
    """The first source's element along `dim` that the second source, of labels, names."""

    dim: int
    ignored: int | None  # the one label that may be out of range


@dataclass(eq=False, repr=False)
class Rank(Value):
    """The first source's largest elements along `dim`, in order. As int64, their places.

    The elements have their places as a second source, so that one kernel finds both.
    """

    dim: int


@dataclass(eq=False, repr=False)
class Indexed(Value):
    """Elements of the first source, which is in memory, at places that tensors of integers give."""

    reads: tuple[Read, ...]  # as for `Reindex`
    looked_up: tuple[int, ...]  # for each index, the dimension that it moves along
    wraps: bool  # a negative index counts from the end

    @property
    def indices(self) -> tuple[Value, ...]:
        return self.sources[1 : 1 + len(self.looked_up)]


class Gather(Indexed):
    """Reads those elements."""


class Store(Indexed):
    """Writes its last source to those elements. It has that source's shape, and no users."""


class Matmul(Value):
    """`[..., m, k] @ [..., k, n]`, with equal batch dimensions."""

    @property
    def factors(self) -> tuple[Value, ...]:
        return self.sources[:2]


class GroupedMatmul(Matmul):
    """The third source has the ends of groups.

    In `[m, k] @ [groups, k, n]` they divide the rows. In `[m, k] @ [k, n]` they divide the depth, and each
    has a product of its own.
    """

    @property
    def divides_depth(self) -> bool:
        return len(self.shape) == 3


def argument(position: int, dtype: torch.dtype) -> Expr:
    return Expr("argument", dtype, detail=position)


def read_as(dtype: torch.dtype) -> torch.dtype:
    """A float64 tensor that an op only narrows is narrowed before it reaches a kernel."""
    return torch.float32 if dtype == torch.float64 else dtype


def is_view(value: Value) -> bool:
    return isinstance(value, Reshape | Reindex)


def is_copy(value: Value) -> bool:
    """Whether a value is its source again, perhaps in another layout or float type."""
    return (
        isinstance(value, Pointwise)
        and len(value.sources) == 1
        and value.dtype in KERNEL_FLOATS
        and value.source.dtype in KERNEL_FLOATS
        and value.formula is cast(argument(0, value.source.dtype), value.dtype)
    )


def is_rounding(value: Value) -> bool:
    return is_copy(value) and value.dtype not in (value.source.dtype, torch.float32)


def reshape(source: Value, shape: Sequence[Size]) -> Value:
    return Reshape(tuple(shape), source.dtype, (source,))


def reindex(source: Value, shape: Sequence[Size], reads: Sequence[Read]) -> Value:
    return Reindex(tuple(shape), source.dtype, (source,), tuple(reads))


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


def matmul(left: Value, right: Value, dtype: torch.dtype) -> Value:
    """The sum is in fp32, and is then rounded to `dtype`. That of int8 is exact, in int32."""
    if left.dtype != right.dtype and {left.dtype, right.dtype} != set(FP8S):
        raise Refusal(f"it multiplies {left.dtype} by {right.dtype}")
    if left.dtype not in {torch.int32: (torch.int8,), torch.float32: (*KERNEL_FLOATS, *FP8S)}.get(
        dtype, KERNEL_FLOATS
    ):
        raise Refusal(f"generated kernels do not multiply {left.dtype} into {dtype}")
    shape = (*left.shape[:-2], left.shape[-1], right.shape[-1])
    if right.shape != shape:  # a guard makes them equal, but they are spelled apart
        right = expand(right, shape)
    return Matmul((*left.shape[:-1], right.shape[-1]), dtype, (left, right))


def reduce(op: str, source: Value, dims: Sequence[int]) -> Value:
    """Reduces `dims`, which keep size 1."""
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
    dims = [dim for dim in sorted(dims) if source.shape[dim] != 1] or list(dims[:1])
    if not dims:
        return Pointwise(shape, torch.float32, (source,), cast(argument(0, source.dtype), torch.float32))
    if len(dims) == 1:
        return Reduce(shape, torch.float32, (source,), op, dims[0])
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    flat = [*(shape[dim] for dim in kept), product(source.shape[dim] for dim in dims)]
    return reshape(reduce(op, reshape(permute(source, kept + dims), flat), [len(kept)]), shape)
