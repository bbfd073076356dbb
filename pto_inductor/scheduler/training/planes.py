"""Finds the tensors around a softmax that are as large as its input: logits, and what is made from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from pto_inductor.lowering.nodes import base_of, op_name
from pto_inductor.scheduler.training.passes import Passes, is_backward, readers_of
from pto_inductor.scheduler.training.softmaxes import SOFTMAXES
from pto_inductor.scheduler.training.tensors import (
    MATMULS,
    alike,
    elements,
    has_rows,
    is_dense,
    is_elementwise,
    is_float_cast,
    is_last,
    width,
)

aten = torch.ops.aten
_REDUCTIONS = frozenset(
    {
        "sum",
        "mean",
        "amax",
        "amin",
        "max",
        "min",
        "argmax",
        "argmin",
        "logsumexp",
        "gather",
        "nll_loss_forward",
    }
)


@dataclass
class Plane:
    """Views are not listed: each tensor stands for its own."""

    steps: set[fx.Node] = field(default_factory=set)  # each is computed from the same row of its sources
    leaves: set[fx.Node] = field(default_factory=set)  # the other sources: matmuls and inputs, say
    matmuls: set[fx.Node] = field(default_factory=set)  # the leaves that are, outside attention
    reductions: set[fx.Node] = field(default_factory=set)
    stored: set[fx.Node] = field(default_factory=set)  # the steps and leaves that something else reads

    @property
    def softmaxes(self) -> list[fx.Node]:
        return sorted(filter(is_softmax, self.steps | self.reductions))

    @property
    def weights(self) -> set[fx.Node]:
        """The steps from a softmax on."""
        found: set[fx.Node] = set()
        for step in sorted(self.steps):
            if is_softmax(step) or not found.isdisjoint(map(base_of, step.all_input_nodes)):
                found.add(step)
        return found


def is_softmax(node: fx.Node) -> bool:
    """Along the last dimension. An `exp` whose rows are summed counts."""
    if node.target in (*SOFTMAXES, aten.logsumexp.default):
        source = node.all_input_nodes[0]
        return has_rows(source) and is_last(node.args[1], source)
    if node.target is not aten.exp.default or not has_rows(node):
        return False
    sums = (user for user in node.users if user.target is aten.sum.dim_IntList and not is_backward(user))
    return any(is_last(each.args[1] or [], node) for each in sums)


def find_planes(passes: Passes, excluded: Collection[fx.Node]) -> Iterator[Plane]:
    """Of the forward pass. `excluded` nodes are never steps."""
    seen = set(excluded)
    for node in [each for each in passes.graph.nodes if not is_backward(each) and is_softmax(each)]:
        if node not in seen:
            plane = plane_around(node, passes, excluded)
            seen.update(plane.steps, plane.reductions)
            yield plane


def plane_around(reader: fx.Node, passes: Passes, excluded: Collection[fx.Node]) -> Plane:
    """That of the rows that `reader` takes."""
    rows, returned, plane = reader.all_input_nodes[0], passes.returned, Plane()

    def is_step(node: fx.Node) -> bool:
        is_by_rows = is_elementwise(node) or (node.target in SOFTMAXES and is_softmax(node))
        is_free = node not in excluded and not passes.reads_overwritten(node)
        if not is_by_rows or not is_free or not node.meta["val"].dim():
            return False
        return alike(width(node), width(rows)) or is_float_cast(node)  # autocast casts transposed logits too

    found = {base_of(rows): None}
    waiting = list(found)
    while waiting:
        node, neighbours = waiting.pop(), []
        if is_step(node):
            plane.steps.add(node)
            sources = filter(is_dense, map(base_of, node.all_input_nodes))
            neighbours += [each for each in sources if elements(each) >= elements(node)]
        else:
            plane.leaves.add(node)
            plane.matmuls |= {node} if node.target in MATMULS and node not in excluded else set()
        for each in readers_of(node):
            if is_backward(each) or each in excluded:
                continue
            if is_step(each) and elements(each) <= elements(node):
                neighbours.append(each)
            elif op_name(each) in _REDUCTIONS:
                plane.reductions.add(each)
            else:
                plane.stored.add(node)
        plane.stored |= {node} & returned
        waiting += [each for each in dict.fromkeys(neighbours) if each not in found]
        found.update(dict.fromkeys(neighbours))
    return plane
