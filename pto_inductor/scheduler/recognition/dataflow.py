"""Facts about every value of a graph that recognition asks for again and again, found in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pto_inductor.lowering.dtypes import INTEGERS
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_alias, op_name, writes_to
from pto_inductor.lowering.values import (
    Concat,
    Gather,
    Indexed,
    Iota,
    Matmul,
    Opaque,
    Pointwise,
    Reindex,
    Value,
    is_copy,
    is_view,
)
from pto_inductor.scheduler.recognition.precision import is_approximate, seen_by_steps

RECOMPUTED_OPS = 32  # the most that a kernel spends to make a mask again, rather than load it
TRACKED_MATMULS = 3
_UNPACKING = ("__rshift__", "bitwise_right_shift", "bitwise_and")


class Dataflow:
    def __init__(self, graph: Graph, values: Sequence[Value] | None = None) -> None:
        """With `values`, which hold their own sources, the rest of the graph is left out."""
        self.values = graph.values if values is None else values
        self.graph = graph
        self.base: dict[Value, Value] = {}  # what a value is a view of, or the value itself
        self.readers: dict[Value, list[Value]] = {}  # what computes from a base, through any views
        self.matmuls: dict[Value, list[Value]] = {}  # the latest that reach a value, not by a broadcast
        self.seen_by_steps = seen_by_steps(self.values)
        self._recomputed_ops: dict[Value, int] = {}
        self.narrow: set[Value] = set()  # bytes or packed codes, and what is made of them element by element
        self.gathered: set[Value] = set()  # the same for what is read through an index
        self.writes: dict[Value, list[int]] = {}  # for each base that is changed in place, when
        for value in self.values:
            if value.node and not is_alias(value.node) and (writes := writes_to(value.node)):
                self.writes[value] = [graph.value_of[each].order for each in writes]
        for value in self.values:
            self._add(value)

    def users(self, value: Value) -> list[Value]:
        return [each for each in value.users if each in self.base]

    def is_generated(self, value: Value) -> bool:
        """Whether a value comes cheaply from indices and from tensors smaller than itself, as masks do."""
        return value in self._recomputed_ops

    def is_widened(self, value: Value) -> bool:
        """Whether a value comes from bytes, and is not what makes them."""
        return value in self.narrow and (not self.narrow.isdisjoint(value.sources) or self._unpacks(value))

    def _unpacks(self, value: Value) -> bool:
        """Whether a value takes some of the bits of stored integers, as codes that share a word are taken."""
        if not isinstance(value, Pointwise) or op_name(value.origin) not in _UNPACKING or not value.sources:
            return False
        words = self.base[value.source]
        return value.dtype in INTEGERS and (isinstance(words, Opaque) or words in self.narrow)

    def is_stale(self, value: Value, order: int) -> bool:
        """Whether a value reads memory that a write has changed by the time of the value at `order`."""
        writes = (at for source in value.sources for at in self.writes.get(self.base[source], ()))
        return any(value.order < at <= order for at in writes)

    def needs_eagers_bits(self, value: Value) -> bool:
        """Whether only ATen may compute a value. After a matmul, nothing has eager's bits."""
        return value in self.seen_by_steps and not self.matmuls[value] and is_approximate(value)

    def original(self, value: Value) -> Value:
        """The value that this one is a view, copy or cast of."""
        value = self.base[value]
        while is_copy(value):
            value = self.base[value.source]
        return value

    def _add(self, value: Value) -> None:
        if is_view(value) and (value.node is None or is_alias(value.node)):
            self.base[value] = self.base[value.source]
        else:
            self.base[value], self.readers[value] = value, []
            for base in dict.fromkeys(self.base[source] for source in value.sources):
                self.readers[base].append(value)

        broadcasts = isinstance(value, Reindex) and value.broadcasts
        if broadcasts or isinstance(value, Matmul | Opaque | Indexed):
            self.matmuls[value] = [value] if isinstance(value, Matmul) else []
        else:
            found = {each for source in value.sources for each in self.matmuls[source]}
            self.matmuls[value] = sorted(found, key=lambda each: each.order)[-TRACKED_MATMULS:]

        follows = value.sources if is_view(value) or isinstance(value, Pointwise | Concat) else ()
        unpacks = self._unpacks(value)
        is_bytes = unpacks or (value.dtype.itemsize == 1 and value.dtype != torch.bool)
        for found, starts in (self.narrow, is_bytes), (self.gathered, isinstance(value, Gather)):
            if starts or (not found.isdisjoint(follows) and not (broadcasts and _spreads_within(value))):
                found.add(value)

        costs = [self._recomputed_ops.get(source) for source in value.sources]
        if broadcasts:
            self._recomputed_ops[value] = costs[0] or 0
        elif (is_view(value) or isinstance(value, Pointwise | Iota)) and None not in costs and not unpacks:
            cost = sum(filter(None, costs)) + (not is_view(value))
            if cost <= RECOMPUTED_OPS and value not in self.writes:
                self._recomputed_ops[value] = cost


def _spreads_within(broadcast: Value) -> bool:
    """Whether it repeats elements along the last two dimensions, and not only whole matrices."""
    read = {dim for dim, _, _ in broadcast.reads}  # type: ignore[attr-defined]
    return any(size != 1 and dim not in read for dim, size in list(enumerate(broadcast.shape))[-2:])
