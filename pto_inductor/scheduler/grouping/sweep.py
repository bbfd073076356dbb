"""Decides which values are stored, and whether a kernel or ATen computes each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import has_effect
from pto_inductor.lowering.values import KERNEL_FLOATS, Matmul, Opaque, Value
from pto_inductor.scheduler.grouping import cost
from pto_inductor.scheduler.grouping.attention import attention_kernel
from pto_inductor.scheduler.grouping.dataflow import Dataflow
from pto_inductor.scheduler.grouping.gradient import gradient_kernel
from pto_inductor.scheduler.grouping.kernel import Kernel
from pto_inductor.scheduler.grouping.region import Cut, Declined, Policy, Region, with_cuts
from pto_inductor.scheduler.grouping.rows import row_kernel


@dataclass
class Grouping:
    """What computes a graph. Views and sizes are not listed: they are made when something needs them."""

    graph: Graph
    kernels: dict[Value, Kernel] = field(default_factory=dict)  # by each of their results
    unfused: dict[fx.Node, str | None] = field(
        default_factory=dict
    )  # with the reason, where a user would ask


def group(graph: Graph, weigh_cpu_cost: bool) -> Grouping:
    return _Sweep(graph, weigh_cpu_cost).run()


class _Sweep:
    def __init__(self, graph: Graph, weigh_cpu_cost: bool) -> None:
        self.graph, self.flow = graph, Dataflow(graph)
        self.weigh_cpu_cost = weigh_cpu_cost
        self.grouping = Grouping(graph)
        self.first_read: dict[Value, int] = {}  # the values to store, and the position of their first reader
        self.fused_away: set[Value] = set()  # what only kernels of two chained matmuls computed
        self.refusals: dict[fx.Node, str] = {}

    def run(self) -> Grouping:
        # Chained matmuls go first, since a row group would take their first half and store the scores.
        self._fuse_chains(functools.partial(attention_kernel, softmax=True))
        self._fuse_chains(gradient_kernel)
        self._fuse_chains(functools.partial(attention_kernel, softmax=False))
        for value in reversed(self.graph.values):
            is_required = isinstance(value, Opaque) and (
                value.origin.op == "output" or has_effect(value.origin)
            )
            if (is_required or value in self.first_read) and value not in self.grouping.kernels:
                self._compute(value)
        return self.grouping

    def _fuse_chains(self, build: Callable[..., Kernel]) -> None:
        taken: set[fx.Node] = set()
        for value in self.graph.values:
            if (
                isinstance(value, Matmul)
                and value.node
                and value not in self.fused_away
                and value.node not in taken
            ):
                for side in (0, 1):
                    if self.flow.matmuls[value.sources[side]] and value.node not in taken:
                        with contextlib.suppress(Declined):
                            kernel = build(value, side, self.flow, self.grouping.kernels)
                            self._add(kernel)
                            taken.update(kernel.nodes)
        for value in reversed(self.flow.readers):
            unread = all(each in self.fused_away for each in self.flow.readers[value])
            if value in self.grouping.kernels or (
                unread and not isinstance(value, Opaque) and value not in self.first_read
            ):
                self.fused_away.add(value)

    def _add(self, kernel: Kernel) -> None:
        self.grouping.kernels.update((result.value, kernel) for result in kernel.results)
        position = kernel_position(kernel, self.graph)
        for node in (*kernel.inputs, *(each.node for each in kernel.labels)):
            self._store(self.graph.value_of[node], position)

    def _store(self, value: Value, position: int) -> None:
        base = self.flow.base[value]
        self.first_read[base] = min(position, self.first_read.get(base, position))

    def _compute(self, value: Value) -> None:
        origin = value.origin
        if origin in self.grouping.unfused:
            return
        if isinstance(value, Opaque):
            reason, reads = value.reason, list(value.sources)
        else:
            try:
                self._add(self._row_kernel(value))
                return
            except Declined as refusal:
                reason, reads = str(refusal), [self.graph.value_of[each] for each in origin.all_input_nodes]
        self.grouping.unfused[origin] = reason
        for each in reads:
            self._store(each, self.graph.position[origin])

    def _row_kernel(self, root: Value) -> Kernel:
        if root.origin in self.refusals:
            raise Declined(self.refusals[root.origin])
        if root.dtype not in KERNEL_FLOATS:
            raise Declined("it makes integers or truth values that are stored, and kernels store only floats")
        position = self.graph.position[root.origin]
        policy = Policy(
            is_settled=lambda reader: reader.order > root.order or reader in self.fused_away,
            is_wanted=lambda value, region: value in self.first_read,
            is_excluded=lambda value: (
                value in self.grouping.kernels
                or (
                    self.first_read.get(value, position + 1) <= position and not self.flow.is_generated(value)
                )
            ),
        )
        return with_cuts([root], self.flow, policy, self._worthwhile_kernel)

    def _worthwhile_kernel(self, region: Region) -> Kernel:
        cost.require_something_to_fuse(region, self.graph, self.weigh_cpu_cost)
        kernel = row_kernel(region, self.graph)
        if self.weigh_cpu_cost:
            try:
                cost.require_gain_on_cpu(kernel, region, self.graph)
            except Cut as cut:
                if not isinstance(cut, cost.Apart):
                    self.refusals[cut.value.origin] = str(cut)
                raise
            except Declined as refusal:
                # A part of a kernel that loses would lose too, so none is tried.
                self.refusals.update((each.origin, str(refusal)) for each in region.owned)
                raise
        return kernel


def kernel_position(kernel: Kernel, graph: Graph) -> int:
    """Where among the graph's nodes a kernel runs: in place of its first result, which is its root."""
    return graph.position[kernel.results[0].value.origin]
