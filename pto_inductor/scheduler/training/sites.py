"""Finds what the forward pass of a joint graph computes without storing, and what that is made from."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_alias
from pto_inductor.lowering.values import Opaque, Value, is_copy, is_rounding
from pto_inductor.machine import Machine
from pto_inductor.scheduler.form.patterns import has_softmax
from pto_inductor.scheduler.recognition.cost import Costs
from pto_inductor.scheduler.recognition.dataflow import Dataflow
from pto_inductor.scheduler.recognition.sweep import find_chains
from pto_inductor.scheduler.training.passes import Passes, is_backward

aten = torch.ops.aten


@dataclass(frozen=True)
class Chain:
    """Two matmuls that the forward pass runs as one kernel."""

    scores: Value
    product: Value
    side: int  # which of the product's factors is computed
    nodes: frozenset[fx.Node]
    end: Value  # the kernel's main result


class Joint:
    """A joint graph, lowered."""

    def __init__(self, module: fx.GraphModule, passes: Passes) -> None:
        self.passes = passes
        self.graph = Graph(module)
        self.flow = Dataflow(self.graph)
        nodes = list(self.graph.position)
        self.returned = passes.results
        self.forward = set(self.returned)  # what the forward pass needs for its own sake
        for node in reversed(nodes):
            if node in self.forward or (node.target is aten.copy_.default and not is_backward(node)):
                self.forward.update((node, *node.all_input_nodes))

    def chains(self, machine: Machine) -> list[Chain]:
        """Those of attention. A narrow MLP is a chain too, but it has no square of scores to spare."""
        values = [each for each in self.graph.values if each.origin in self.forward]
        flow = Dataflow(self.graph, values)
        for node in self.returned:  # the caller reads these
            flow.readers[flow.base[self.graph.value_of[node]]].append(self.graph.values[-1])
        found = []
        for fusion in find_chains(Costs(self.graph, machine, {}), flow):
            nodes = frozenset(fusion.nodes)
            matmuls = [each for node in fusion.nodes for each in self.matmuls_of(node)]
            if len(matmuls) != 2:
                continue
            scores, product = matmuls
            side = int(scores not in flow.matmuls[product.sources[0]])
            other = flow.original(product.sources[1 - side]).origin
            is_weight = other in self.passes.parameters
            has_square = (
                product.sources[side].shape[-1 - side] != 1
            )  # else a row's two numbers take more room
            if has_square and (has_softmax(fusion.form) or not is_weight):
                found.append(Chain(scores, product, side, nodes, fusion.results[0].value))
        return found

    def matmuls_of(self, node: fx.Node) -> list[Value]:
        value = self.graph.value_of.get(node)
        return [each for each in (self.flow.matmuls[value] if value else ()) if each.origin is node]

    def is_scores(self, node: fx.Node, scores: Value) -> bool:
        value = self.graph.value_of.get(node)
        return value is not None and value.numel == scores.numel and scores in self.flow.matmuls[value]

    def ancestors(self, nodes: list[fx.Node], scores: Value) -> set[fx.Node]:
        """What a kernel would compute on the way to `nodes`: scores, masks, views and copies."""
        found: set[fx.Node] = set()
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            value = self.graph.value_of.get(node)
            if node in found or value is None or isinstance(value, Opaque) or value.origin is not node:
                continue
            if self.passes.reads_overwritten(node) and not is_alias(node):
                continue
            is_free = (
                is_alias(node) or (is_copy(value) and not is_rounding(value)) or self.flow.is_generated(value)
            )
            is_flag = value.dtype == torch.bool and scores in self.flow.matmuls[value]
            if is_free or is_flag or self.is_scores(node, scores):
                found.add(node)
                waiting += node.all_input_nodes
        return found
