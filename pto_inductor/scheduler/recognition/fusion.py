"""A form, tied to one place in a graph: the tensors that it takes and the nodes that it stands for."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.sizes import Size
from pto_inductor.lowering.values import Value
from pto_inductor.scheduler.form import Axis, Form


@dataclass(frozen=True)
class Window:
    """A strided look at a stored value."""

    value: Value
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0


@dataclass(frozen=True)
class Argument:
    window: Window
    dtype: torch.dtype
    packed_shape: tuple[Size, ...] | None = None  # the window is first copied to a contiguous tensor of this

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.packed_shape or self.window.shape


@dataclass(frozen=True)
class Result:
    value: Value
    scatter: Window | None = None  # where to copy the kernel's output, if that is not laid out as eager's


@dataclass(frozen=True)
class Labels:
    """Indices that must be below `classes`, unless ignored. Otherwise ATen runs, and raises its own error."""

    node: fx.Node
    classes: Size
    ignored: int | None


@dataclass(frozen=True, eq=False)
class Fusion:
    form: Form
    arguments: tuple[Argument, ...]
    scalars: tuple[Size | Value, ...]  # numbers made of sizes, or tensors of one element on the host
    results: tuple[Result, ...]
    labels: tuple[Labels, ...]
    nodes: tuple[fx.Node, ...]  # the ATen nodes that compute the same results ...
    inputs: tuple[fx.Node, ...]  # ... from these tensors

    @property
    def dynamic(self) -> frozenset[Axis]:
        """The axes whose lengths are symbolic."""
        given = zip(self.form.operands, self.arguments, strict=True)
        sizes = (pair for operand, each in given for pair in zip(operand.dims, each.shape, strict=True))
        return frozenset(axis for axis, size in sizes if axis and not isinstance(size, int))


@dataclass
class Grouping:
    """What computes a graph. Views and sizes are not listed: they are made when something needs them."""

    graph: Graph
    kernels: dict[Value, Fusion] = field(default_factory=dict)  # by each of their results
    unfused: dict[fx.Node, str | None] = field(default_factory=dict)  # with the reason, if a user would ask


def kernel_position(kernel: Fusion, graph: Graph) -> int:
    """Where among the graph's nodes a kernel runs: in place of its first result, which is its root."""
    return graph.position[kernel.results[0].value.origin]
