"""The one form of kernel: what it computes over named axes, with no sizes in it.

A kernel walks a plane of tiles for each entry of its batch. A piece of work holds one tile of the `held`
axis, and streams over the tiles of the `streamed` axis. Any other axis is inner: a matmul's depth, or the
width of attention's values.

Outputs are expressions over whole axes, with these leaves:

| `op`            | `detail`                                   |
|-----------------|--------------------------------------------|
| `load`          | an `Operand`                               |
| `scalar`        | a `Scalar`                                 |
| `index`, `size` | an `Axis`: the position on it, its length  |

The stages follow from the contractions in those expressions, and `carry.py` turns each reduction of the
streamed axis into state that goes from tile to tile.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from pto_inductor.lowering.expr import REDUCTIONS, Expr, find, postorder, rewrite

LONGEST_AXIS = 2**24  # so that a sum or a small multiple of positions stays within 32 bits


@dataclass(frozen=True)
class Axis:
    name: str  # for the reader of the generated source
    tile: str | None = None  # the key of the option `tile` that cuts it

    @property
    def index(self) -> Expr:
        return Expr("index", torch.int64, detail=self)

    @property
    def size(self) -> Expr:
        return Expr("size", torch.int64, detail=self)


ROW, COLUMN = Axis("row", "m"), Axis("column", "n")
DEPTH, OTHER_DEPTH, WIDTH = Axis("depth", "k"), Axis("other_depth", "k"), Axis("width")
PART = Axis("part")  # a batch axis that counts the parts of a reduced one
PAIR = Axis(
    "pair"
)  # its index is 0 and 1 by turns along a factor that has two elements in each of a tensor's
MEMBER = Axis("member")  # of the group at hand
Dims = tuple[Axis | None, ...]  # the axis along each dimension of a tensor; None where its size is 1


def batch_axes(count: int) -> tuple[Axis, ...]:
    return tuple(Axis(f"batch_{number}") for number in range(count))


@dataclass(frozen=True)
class Operand:
    """An input tensor. Its strides are arguments, and a batch dimension of size 1 is broadcast."""

    name: str  # a lower-case ASCII identifier, unique in the form
    dtype: torch.dtype
    dims: Dims
    dense: Axis | None  # the axis with stride 1: the chip moves only such runs
    # Tensors of integers. Each picks the entry along one more dimension, just ahead of the last two.
    tables: tuple[Operand, ...] = ()
    # A position on this axis is a page and a slot. A table has the pages, and what it indexes has the slots.
    paged: Axis | None = None
    wraps: bool = False  # of a table: a negative entry counts from the end, and is no error
    grains: tuple[tuple[Axis, int], ...] = ()  # along these axes, one element serves so many positions
    # Of a matmul's factor that is no tensor: the vector cores make each tile of it, on the way to L1.
    made_of: Expr | None = None
    # Of an MX factor: a power of two for each 32 along the depth, which the cube applies.
    scales: Operand | None = None
    codebook: int = 0  # it has no axis, but so many numbers along its last dimension, for a `decode`
    in_words: bool = False  # it is the bytes of a tensor of int32, whose sizes and strides count words

    @property
    def is_fp4(self) -> bool:
        """The bytes of such a factor have two elements each."""
        return self.scales is not None and self.dtype == torch.uint8

    def grain(self, axis: Axis | None) -> int:
        return next((grain for each, grain in self.grains if each == axis), 1)

    @property
    def entry_dims(self) -> range:
        return range(len(self.dims) - 2 - len(self.tables), len(self.dims) - 2)

    @property
    def value(self) -> Expr:
        return Expr("load", self.dtype, detail=self)


@dataclass(frozen=True)
class Scalar:
    """A number that the launch is given: fp32 or int64."""

    name: str
    dtype: torch.dtype = torch.float32

    @property
    def value(self) -> Expr:
        return Expr("scalar", self.dtype, detail=self)


@dataclass(frozen=True)
class Output:
    name: str
    value: Expr
    dims: Dims
    dense: Axis
    nesting: tuple[int, ...] | None = None  # its dimensions, outermost in memory first; None: in order
    target: Operand | None = None  # it is written into this, and nothing is allocated
    length: int | None = None  # it has only the first so many positions along the streamed axis

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype


Tensor = Operand | Output


def in_memory(tensor: Tensor) -> Tensor:
    return (tensor.target or tensor) if isinstance(tensor, Output) else tensor


def given_as(tensor: Tensor) -> torch.dtype:
    return torch.int32 if isinstance(tensor, Operand) and tensor.in_words else tensor.dtype


def tables_of(tensor: Tensor) -> tuple[Operand, ...]:
    return getattr(in_memory(tensor), "tables", ())


@dataclass(frozen=True)
class Contraction:
    """The detail of a `contract` node. The names are those of its buffers."""

    axis: Axis
    name: str = "product"
    factor_name: str = "factor"  # of a factor that the kernel computes
    across: Axis | None = None  # the last batch axis, if it sums over that too, as over grouped heads


@dataclass(frozen=True)
class Span:
    """The part of a reduced axis that counts, where that is not all of it.

    Each end is an int32 operand with a number for each held position, or a SymPy expression of the batch
    positions and the axes' lengths.
    """

    axis: Axis
    first: Any
    end: Any
    unmasked: tuple[Operand, ...] = ()  # the same for a part in which no mask covers anything


@dataclass(frozen=True)
class Division:
    """Groups along an axis, by the position at which each ends.

    Along the held axis, no tile spans two groups, and `ends` is the table that picks each group's weights.
    Along a matmul's depth, each entry of the batch is one group, and MEMBER's size is its length.
    """

    axis: Axis
    ends: Operand


@dataclass(frozen=True)
class Stages:
    """What the cube and the vector cores do in turn. A vector stage follows each of the cube's."""

    prologue: tuple[Expr, ...]  # computed factors of the early contractions
    early: tuple[Expr, ...]  # contractions over an inner axis
    late: tuple[Expr, ...]  # contractions of what the vector cores made from the early ones


@dataclass(frozen=True)
class Form:
    name: str
    batch: tuple[Axis, ...]
    held: Axis
    streamed: Axis
    operands: tuple[Operand, ...]  # between them they give the length of every axis that is longer than 1
    scalars: tuple[Scalar, ...]
    outputs: tuple[Output, ...]
    span: Span | None = None
    # Each reduction also runs over the batch axis PART, as one over (N, H, W) does over N.
    joined: bool = False
    # Single integers in tensors, such as a cache's length, that the kernel reads to find the tiles to skip.
    offsets: tuple[Operand, ...] = ()
    groups: Division | None = None
    is_turned: bool = False  # registers run along the held axis, however its tensors lie

    @property
    def values(self) -> list[Expr]:
        return [output.value for output in self.outputs]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.operands, *self.outputs)

    @property
    def parameters(self) -> tuple[Operand | Scalar, ...]:
        """What a launch is given, in order."""
        return (*self.operands, *self.scalars)

    def with_values(self, values: Iterable[Expr]) -> Form:
        outputs = (replace(output, value=value) for output, value in zip(self.outputs, values, strict=True))
        return replace(self, outputs=tuple(outputs))

    @functools.cached_property
    def stages(self) -> Stages:
        contractions = find(self.values, "contract")
        early = [each for each in contractions if each.detail.axis not in (self.held, self.streamed)]
        prologue = dict.fromkeys(factor for each in early for factor in each.args if factor.op != "load")
        return Stages(
            tuple(prologue), tuple(early), tuple(each for each in contractions if each not in early)
        )

    @functools.cached_property
    def factors(self) -> tuple[Operand, ...]:
        """Those that come from memory, straight or through the vector cores."""
        found = (factor for node in (*self.stages.early, *self.stages.late) for factor in node.args)
        return tuple(dict.fromkeys(factor.detail for factor in found if factor.op == "load"))

    @functools.cached_property
    def inner(self) -> tuple[Axis, ...]:
        others = (None, *self.batch, self.held, self.streamed)
        found = (axis for each in self.operands for axis in each.dims if axis not in others)
        return tuple(dict.fromkeys(filter(None, found)))

    @functools.cached_property
    def whole(self) -> tuple[Axis, ...]:
        """The inner axes that stay on chip: a computed value runs along them, or no tile cuts them."""
        axes = axes_of(self.values)
        computed = (*self.stages.prologue, *self.stages.late)
        return tuple(
            axis for axis in self.inner if not axis.tile or any(axis in axes[each] for each in computed)
        )

    @functools.cached_property
    def reduced(self) -> frozenset[Axis]:
        """Every other axis is parallel."""
        return frozenset(map(reduced_axis, find(self.values, "contract", "cumsum", *REDUCTIONS)))

    @functools.cached_property
    def members(self) -> Axis | None:
        """The batch axis that late contractions sum across."""
        return next((each.detail.across for each in self.stages.late if each.detail.across), None)

    def plane(self, tensor: Tensor) -> tuple[Axis | None, Axis | None]:
        """The axes of a tensor's tiles, as they lie in memory: that of the lines, and that within a line."""
        axes = [axis for axis in tensor.dims if axis and axis not in self.batch]
        across = next((axis for axis in axes if axis != tensor.dense), None)
        return across, tensor.dense if tensor.dense in axes else None


def renamed(form: Form, axes: Mapping[Axis, Axis], prefix: str = "") -> Form:
    """A form with no contraction, over other axes, and with `prefix` before its operands and scalars."""

    def moved(tensor: Any, **changes: Any) -> Any:
        dims = tuple(axes.get(axis, axis) for axis in tensor.dims)
        return replace(tensor, dims=dims, dense=axes.get(tensor.dense, tensor.dense), **changes)

    def operand(each: Operand) -> Operand:
        paged = each.paged and axes.get(each.paged, each.paged)
        return moved(each, name=prefix + each.name, tables=tuple(map(operand, each.tables)), paged=paged)

    operands = {each: operand(each) for each in form.operands}
    scalars = {each: replace(each, name=prefix + each.name) for each in form.scalars}
    details: dict[Any, Any] = {**axes, **operands, **scalars}
    values = rewrite(form.values, lambda n: Expr(n.op, n.dtype, n.args, details.get(n.detail, n.detail)))
    return Form(
        form.name,
        tuple(axes.get(axis, axis) for axis in form.batch),
        axes.get(form.held, form.held),
        axes.get(form.streamed, form.streamed),
        tuple(operands.values()),
        tuple(scalars.values()),
        tuple(
            moved(output, value=value, target=output.target and operands[output.target])
            for output, value in zip(form.outputs, values, strict=True)
        ),
    )


def reduced_axis(node: Expr) -> Axis:
    return node.detail.axis if node.op == "contract" else node.detail


def reductions_of(roots: Iterable[Expr], axis: Axis) -> list[Expr]:
    """The sums, maxima and contractions over an axis, each after those that it needs."""
    return [node for node in find(roots, "contract", *REDUCTIONS) if reduced_axis(node) == axis]


def axes_of(roots: Iterable[Expr]) -> dict[Expr, frozenset[Axis]]:
    """For each node, the axes that it may vary along."""
    axes: dict[Expr, frozenset[Axis]] = {}
    for node in postorder(roots):
        if node.op == "index":
            axes[node] = frozenset([node.detail])
        elif node.args:
            axes[node] = frozenset().union(*(axes[arg] for arg in node.args))
            if node.op == "contract" or node.op in REDUCTIONS:
                axes[node] -= {reduced_axis(node), getattr(node.detail, "across", None)}
            elif node.op == "cumsum":
                axes[node] |= {node.detail}
        else:
            axes[node] = frozenset(filter(None, getattr(node.detail, "dims", ())))
    return axes


def loads(roots: Iterable[Expr]) -> list[Operand]:
    """The operands that the vector cores read for these values. The cube reads those of contractions."""
    return [node.detail for node in postorder(roots, lambda node: node.op == "contract") if node.op == "load"]


def with_tables(operands: Iterable[Operand]) -> tuple[Operand, ...]:
    return tuple(
        dict.fromkeys(
            each
            for operand in operands
            for each in (
                *operand.tables,
                *([*operand.scales.tables, operand.scales] if operand.scales else ()),
                operand,
            )
        )
    )


def opened(roots: Iterable[Expr]) -> list[Expr]:
    """With each factor that the vector cores make from tensors written out."""
    return rewrite(roots, lambda node: (node.op == "load" and node.detail.made_of) or node)


def computed_factor(contraction: Expr) -> Expr:
    return next(factor for factor in contraction.args if factor.op != "load")


def with_factor(contraction: Expr, factor: Expr) -> Expr:
    old = computed_factor(contraction)
    return contraction.with_args(factor if each is old else each for each in contraction.args)
