"""Merges neighbouring steps that go over the same tensor into one kernel, where that is cheaper.

A region grows back from one root, so the sweep leaves apart what only shares a source: the gradients of a
gate's two factors, those of a gain and its bias, or a result that is both stored and summed over its rows.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from pto_inductor.errors import CapacityError
from pto_inductor.lowering import Refusal
from pto_inductor.lowering.nodes import IN_PLACE, has_effect
from pto_inductor.lowering.values import Opaque, Value
from pto_inductor.options import OptionError
from pto_inductor.scheduler.form import loads
from pto_inductor.scheduler.recognition.cost import Costs
from pto_inductor.scheduler.recognition.dataflow import Dataflow
from pto_inductor.scheduler.recognition.fusion import Fusion, Grouping, kernel_position
from pto_inductor.scheduler.recognition.region import MAX_OUTPUTS, Cut, Policy, Region, grown
from pto_inductor.scheduler.recognition.rows import fuse_rows

aten = torch.ops.aten
NEIGHBOURS = 12  # steps. A merge over more would keep its results in memory for long


@dataclass(frozen=True, eq=False)
class _Step:
    """A kernel, or an ATen op."""

    runs: Fusion | fx.Node
    nodes: tuple[fx.Node, ...]
    reads: frozenset[Value]
    results: frozenset[Value]
    planes: frozenset[Value]  # the largest tensors that it goes over. Empty if it cannot be merged


def merge_neighbours(grouping: Grouping, flow: Dataflow, costs: Costs) -> None:
    _Merger(grouping, flow, costs).run()


class _Merger:
    def __init__(self, grouping: Grouping, flow: Dataflow, costs: Costs) -> None:
        self.grouping, self.graph, self.flow, self.costs = grouping, grouping.graph, flow, costs
        self.effects_before = [0, *itertools.accumulate(map(_has_effect, self.graph.position))]
        self.readers: Counter[Value] = Counter()

    def run(self) -> None:
        steps = self.in_running_order()
        self.readers.update(value for step in steps for value in step.reads)
        done: list[_Step] = []
        waiting = steps[::-1]
        while waiting:
            step = waiting.pop()
            for at in reversed(range(max(len(done) - NEIGHBOURS, 0), len(done))):
                if following := self.merged(done[at], done[at + 1 :], step):
                    done[at:] = []
                    waiting += reversed(following)
                    break
            else:
                done.append(step)

    def in_running_order(self) -> list[_Step]:
        """As the wrapper runs them: each in its place, unless an earlier one needs it."""
        places = {
            self.of_kernel(each): kernel_position(each, self.graph)
            for each in dict.fromkeys(self.grouping.kernels.values())
        }
        places |= {self.of_op(node): self.graph.position[node] for node in self.grouping.unfused}
        makers = {value: step for step in reversed(places) for value in step.results}
        order: dict[_Step, None] = {}
        waiting = sorted(places, key=places.__getitem__, reverse=True)
        begun: set[_Step] = set()
        while waiting:
            begun.add(waiting[-1])
            needed = (makers[each] for each in sorted(waiting[-1].reads, key=_order) if each in makers)
            if first := next((each for each in needed if each not in begun), None):
                waiting.append(first)
            else:
                order.setdefault(waiting.pop())
        return list(order)

    def of_kernel(self, fusion: Fusion) -> _Step:
        form, results = fusion.form, frozenset(each.value for each in fusion.results)
        read = (fusion.arguments[form.operands.index(each)].window.value for each in loads(form.values))
        is_plain = not (form.stages.late or form.groups or fusion.labels or _has_copies(fusion))
        is_plain = is_plain and not any(each.target or each.length for each in form.outputs)
        planes = self.largest([*results, *read] if is_plain else [])
        reads = self.bases([*fusion.inputs, *(each.node for each in fusion.labels)])
        return _Step(fusion, fusion.nodes, reads, results, planes)

    def of_op(self, node: fx.Node) -> _Step:
        value = self.graph.value_of.get(node)
        results = self.bases([node] if value else node.users)
        reads = self.bases(node.all_input_nodes)
        if isinstance(value, Opaque):  # which reads nothing if it only asks for a size
            reads = frozenset(self.flow.base[each] for each in value.sources)
        is_sum = node.target is aten.sum.dim_IntList and not isinstance(value, Opaque)
        return _Step(node, (node,), reads, results, reads if is_sum else frozenset())

    def bases(self, nodes: Iterable[fx.Node]) -> frozenset[Value]:
        return frozenset(self.flow.base[self.graph.value_of[each]] for each in nodes)

    def largest(self, values: list[Value]) -> frozenset[Value]:
        sizes = {self.flow.base[each]: self.costs.size(each.numel) for each in values}
        return frozenset(each for each, size in sizes.items() if size == max(sizes.values()))

    def merged(self, first: _Step, between: list[_Step], second: _Step) -> list[_Step] | None:
        """The steps to run in place of all these, if the first and the second are better as one."""
        if first.planes.isdisjoint(second.planes) or self.spans_an_effect(first, between, second):
            return None
        later, follows = [], set(first.results)
        for step in between:
            if not follows.isdisjoint(step.reads):
                later.append(step)
                follows |= step.results
        if not second.reads.isdisjoint(follows - first.results):
            return None
        try:
            fusion, region = self.kernel_for([first, second])
            step = self.of_kernel(fusion)
            is_whole = step.reads <= (first.reads | second.reads) - first.results and not _has_copies(fusion)
            if not (is_whole and self.pays(fusion, region, first, second)):
                return None
        except (Refusal, Cut, CapacityError, OptionError):
            return None
        self.replace([first, second], step, fusion)
        return [*(each for each in between if each not in later), step, *later]

    def spans_an_effect(self, first: _Step, between: list[_Step], second: _Step) -> bool:
        """Writes, random draws and collectives keep their places among the steps."""
        places = [self.graph.position[each.origin] for each in first.results | second.results]
        is_written_between = self.effects_before[min(places)] != self.effects_before[max(places) + 1]
        return is_written_between or any(_has_effect(node) for step in between for node in step.nodes)

    def kernel_for(self, steps: list[_Step]) -> tuple[Fusion, Region]:
        nodes = {node for step in steps for node in step.nodes}
        results = {value for step in steps for value in step.results}
        needed = [each for each in results if self.readers[each] > sum(each in step.reads for step in steps)]
        # The smallest goes first, since a sum decides which loops are the columns.
        roots = sorted(needed, key=lambda each: (self.costs.size(each.numel), -each.order))
        if not roots or len(self.largest(roots)) > MAX_OUTPUTS:
            raise Refusal("a kernel has no room for so many results")
        policy = Policy(
            is_settled=lambda reader: True,
            is_wanted=lambda value, region: False,
            is_excluded=lambda value: (
                value.origin not in nodes or (value in self.grouping.kernels and value not in results)
            ),
            feeds=self.flow.is_widened,
        )
        region = grown(roots, self.flow, policy)
        return fuse_rows(region, self.graph), region

    def pays(self, merged: Fusion, region: Region, first: _Step, second: _Step) -> bool:
        """A sum in ATen is taken to cost what its own kernel would."""
        earlier, later = (
            each.runs if isinstance(each.runs, Fusion) else self.kernel_for([each])[0]
            for each in (first, second)
        )
        given = zip(later.form.operands, later.arguments, strict=True)
        cached = frozenset(
            own.name for own, each in given if self.flow.base[each.window.value] in first.planes
        )
        return self.costs.is_faster_merged(merged, region, earlier, later, cached)

    def replace(self, steps: list[_Step], merged: _Step, fusion: Fusion) -> None:
        for step in steps:
            self.readers.subtract(step.reads)
            if isinstance(step.runs, Fusion):
                for value in step.results:
                    del self.grouping.kernels[value]
            else:
                del self.grouping.unfused[step.runs]
        self.readers.update(merged.reads)
        self.grouping.kernels.update(dict.fromkeys(sorted(merged.results, key=_order), fusion))


def _order(value: Value) -> int:
    return value.order


def _has_effect(node: fx.Node) -> bool:
    return has_effect(node) or IN_PLACE in node.meta


def _has_copies(fusion: Fusion) -> bool:
    """Around its launch. No estimate counts those."""
    return any(each.packed_shape for each in fusion.arguments) or any(each.scatter for each in fusion.results)
