"""The two passes of a joint graph, and what the caller may do to its tensors in between."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.nodes import ATTENTION_CALL, base_of, has_effect, is_alias, is_size_query, op_name
from pto_inductor.torch_private import InputMutationAOTOutput

aten = torch.ops.aten
SAVED_COPIES = (aten.detach.default, aten.alias.default)
_COPIES = (aten._to_copy.default, aten.clone.default)


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def drop_unread(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))


def with_aliases(nodes: Collection[fx.Node]) -> list[fx.Node]:
    """The nodes, and every view of them."""
    found = list(nodes)
    for node in found:
        found += [user for user in node.users if is_alias(user) and user.all_input_nodes[0] is node]
    return found


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The ops of either pass that compute from a tensor, through any views."""
    users = dict.fromkeys(user for view in with_aliases([node]) for user in view.users)
    return [user for user in users if user.op != "output" and not is_alias(user) and not is_size_query(user)]


def is_compared_later(node: fx.Node) -> bool:
    """A maximum's gradient goes to the elements that equal it. Computed again, those may be an ulp off."""
    return node.meta["val"].is_floating_point() and any(
        op_name(each) == "eq" and is_backward(each) and len(each.all_input_nodes) > 1
        for each in readers_of(node)
    )


class Passes:
    """Made before the graph is changed, while it still saves what eager does."""

    def __init__(self, graph: fx.Graph, forward_outputs: int, parameters: Collection[int]) -> None:
        self.graph, self._forward_outputs = graph, forward_outputs
        self.inputs = graph.find_nodes(op="placeholder")
        self.parameters = {self.inputs[at] for at in parameters}
        self._saved_by_eager = _saved_by_eager(graph)
        written_after = [
            each.mutated_input
            for each in graph.output_node().meta["desc"]
            if isinstance(each, InputMutationAOTOutput)
        ]
        # The backward pass must not read these inputs, which the forward pass overwrites.
        self.overwritten = {node for node in self.inputs if node.meta.get("desc") in written_after}
        for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
            self.overwritten.add(base_of(write.all_input_nodes[0]))

    @property
    def results(self) -> set[fx.Node]:
        """What the forward pass hands to the caller."""
        outputs: Any = self.graph.output_node().args[0]
        return {each for each in outputs[: self._forward_outputs] if isinstance(each, fx.Node)}

    @property
    def returned(self) -> set[fx.Node]:
        """The tensors that the results are, or are views of."""
        return set(map(base_of, self.results))

    @property
    def exposed(self) -> set[fx.Node]:
        """The tensors that, in eager, the caller may overwrite before the backward pass."""
        return {*self.inputs, *self.returned} - self._saved_by_eager

    @property
    def unwatched(self) -> set[fx.Node]:
        """Those that are returned as views. AOTAutograd hides that, so autograd would miss a write to one."""
        found = set()
        for node in self.results:
            while is_alias(node):
                found |= set() if node.target is aten._unsafe_view.default else {base_of(node)}
                node = node.all_input_nodes[0]
        return found

    def reads_overwritten(self, node: fx.Node) -> bool:
        return not self.overwritten.isdisjoint(map(base_of, node.all_input_nodes))


def _saved_by_eager(graph: fx.Graph) -> set[fx.Node]:
    """SDPA keeps its query, key and value, whatever copies of them its written-out form makes.

    It keeps only a copy of a mask of truth values.
    """
    saved = set()
    for node in (each for user in graph.nodes if is_backward(user) for each in user.all_input_nodes):
        base = base_of(node)
        while base.target in _COPIES and ATTENTION_CALL in base.meta.get("custom", {}):
            base = base_of(base.all_input_nodes[0])
        if getattr(base.meta.get("val"), "dtype", None) != torch.bool:
            saved.add(base)
    return saved
