"""Facts about every value of a graph that recognition asks for again and again, found in one pass."""

from __future__ import annotations

from collections.abc import Sequence

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_alias
from pto_inductor.lowering.values import Iota, Matmul, Opaque, Pointwise, Reindex, Value, is_copy, is_view
from pto_inductor.scheduler.recognition.precision import is_approximate, seen_by_steps

RECOMPUTED_OPS = 32  # the most that a kernel spends to make a mask again, rather than load it
TRACKED_MATMULS = 3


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
        for value in self.values:
            self._add(value)

    def users(self, value: Value) -> list[Value]:
        return [each for each in value.users if each in self.base]

    def is_generated(self, value: Value) -> bool:
        """Whether a value comes cheaply from indices and from tensors smaller than itself, as masks do."""
        return value in self._recomputed_ops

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
        if broadcasts or isinstance(value, Matmul | Opaque):
            self.matmuls[value] = [value] if isinstance(value, Matmul) else []
        else:
            found = {each for source in value.sources for each in self.matmuls[source]}
            self.matmuls[value] = sorted(found, key=lambda each: each.order)[-TRACKED_MATMULS:]

        costs = [self._recomputed_ops.get(source) for source in value.sources]
        if broadcasts:
            self._recomputed_ops[value] = costs[0] or 0
        elif (is_view(value) or isinstance(value, Pointwise | Iota)) and None not in costs:
            cost = sum(filter(None, costs)) + (not is_view(value))
            if cost <= RECOMPUTED_OPS:
                self._recomputed_ops[value] = cost
