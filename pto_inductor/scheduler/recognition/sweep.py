"""Decides which values are stored, and whether a kernel or ATen computes each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from torch import fx

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.nodes import has_effect
from pto_inductor.lowering.values import Matmul, Opaque, Store, Value
from pto_inductor.scheduler.recognition.chains import fuse_chain
from pto_inductor.scheduler.recognition.cost import Apart, Costs
from pto_inductor.scheduler.recognition.dataflow import Dataflow
from pto_inductor.scheduler.recognition.fusion import Fusion, Grouping, kernel_position
from pto_inductor.scheduler.recognition.gradient import fuse_gradient
from pto_inductor.scheduler.recognition.merging import merge_neighbours
from pto_inductor.scheduler.recognition.region import Cut, Policy, Region, with_cuts
from pto_inductor.scheduler.recognition.rows import fuse_rows


def group(costs: Costs) -> Grouping:
    return _Sweep(costs, Dataflow(costs.graph)).run()


def find_chains(costs: Costs, flow: Dataflow) -> list[Fusion]:
    """The kernels of two chained matmuls that `group` would make of some of a graph's values."""
    sweep = _Sweep(costs, flow)
    sweep.fuse_all_chains()
    return list(dict.fromkeys(sweep.grouping.kernels.values()))


class _Sweep:
    def __init__(self, costs: Costs, flow: Dataflow) -> None:
        self.graph, self.flow, self.costs = costs.graph, flow, costs
        self.grouping = Grouping(costs.graph)
        self.first_read: dict[Value, int] = {}  # the values to store, and the position of their first reader
        self.fused_away: set[Value] = set()  # what only kernels of two chained matmuls computed
        self.refusals: dict[fx.Node, str] = {}

    def fuse_all_chains(self) -> None:
        if self.costs.options.handoff == "library":
            return
        self._fuse_chains(functools.partial(fuse_chain, costs=self.costs, reduces=True))
        self._fuse_chains(fuse_gradient)
        self._fuse_chains(functools.partial(fuse_chain, costs=self.costs, reduces=False))

    def run(self) -> Grouping:
        # Chained matmuls go first, since a kernel of rows would take their first half and store the scores.
        self.fuse_all_chains()
        for value in reversed(self.graph.values):
            is_required = isinstance(value, Opaque | Store) and (
                value.origin.op == "output" or has_effect(value.origin)
            )
            if (is_required or value in self.first_read) and value not in self.grouping.kernels:
                self._compute(value)
        merge_neighbours(self.grouping, self.flow, self.costs)
        return self.grouping

    def _fuse_chains(self, build: Callable[..., Fusion]) -> None:
        taken: set[fx.Node] = set()
        for value in self.flow.values:
            if (
                type(value) is Matmul
                and value.node
                and value not in self.fused_away
                and value.node not in taken
            ):
                for side in (0, 1):
                    if self.flow.matmuls[value.sources[side]] and value.node not in taken:
                        with contextlib.suppress(Refusal):
                            kernel = build(value, side, self.flow, self.grouping.kernels)
                            self._add(kernel)
                            taken.update(kernel.nodes)
        for value in reversed(self.flow.readers):
            unread = all(each in self.fused_away for each in self.flow.readers[value])
            if value in self.grouping.kernels or (
                unread and not isinstance(value, Opaque | Store) and value not in self.first_read
            ):
                self.fused_away.add(value)

    def _add(self, kernel: Fusion) -> None:
        self.grouping.kernels.update((result.value, kernel) for result in kernel.results)
        position = self._due(kernel)
        for node in (*kernel.inputs, *(each.node for each in kernel.labels)):
            self._store(self.graph.value_of[node], position)

    def _due(self, kernel: Fusion) -> int:
        """A kernel runs ahead of its place if a result is read there, as attention's row sums may be.

        Its inputs are then due as early, so that the reader's kernel does not take one of them.
        """
        results, inside = [result.value for result in kernel.results], set(kernel.nodes)
        readers = (each for value in results for each in self.flow.readers[self.flow.base[value]])
        reads = [self.graph.position[each.origin] for each in readers if each.origin not in inside]
        reads += [self.first_read[value] for value in results if value in self.first_read]
        return min([kernel_position(kernel, self.graph), *reads])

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
            except Refusal as refusal:
                reason, reads = str(refusal), [self.graph.value_of[each] for each in origin.all_input_nodes]
        self.grouping.unfused[origin] = reason
        position = self.graph.position[origin]
        for each in reads:
            self._store(each, min(position, self.first_read.get(value, position)))

    def _row_kernel(self, root: Value) -> Fusion:
        if root.origin in self.refusals:
            raise Refusal(self.refusals[root.origin])
        if self.flow.needs_eagers_bits(root):
            raise Refusal("a step follows it, which would show a kernel's last digit")
        position = self.graph.position[root.origin]
        policy = Policy(
            is_settled=lambda reader: reader.order > root.order or reader in self.fused_away,
            is_wanted=lambda value, region: value in self.first_read,
            feeds=self.flow.is_widened,
            is_excluded=lambda value: (
                value in self.grouping.kernels
                or (
                    self.first_read.get(value, position + 1) <= position and not self.flow.is_generated(value)
                )
            ),
        )
        return with_cuts([root], self.flow, policy, self._worthwhile_kernel)

    def _worthwhile_kernel(self, region: Region) -> Fusion:
        self.costs.require_something_to_fuse(region, self.flow.readers[region.roots[0]])
        fusion = fuse_rows(region, self.graph)
        try:
            self.costs.require_gain(fusion, region)
        except Cut as cut:
            if not isinstance(cut, Apart):
                self.refusals[cut.value.origin] = str(cut)
            raise
        except Refusal as refusal:
            # A part of a kernel that loses would lose too, so none is tried.
            self.refusals.update((each.origin, str(refusal)) for each in region.owned)
            raise
        return fusion
