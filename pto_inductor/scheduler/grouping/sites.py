"""Finds the softmaxes of a joint graph whose scores the backward pass can recompute."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import base_of, is_alias
from pto_inductor.lowering.values import Matmul, Opaque, Value, is_copy, is_rounding, is_view
from pto_inductor.scheduler.grouping.dataflow import Dataflow
from pto_inductor.torch_private import InputMutationAOTOutput, is_contiguous_or_false

aten = torch.ops.aten
SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default)
_MATMULS = (aten.mm.default, aten.bmm.default)
SAVED_COPIES = (aten.detach.default, aten.alias.default)


@dataclass(frozen=True)
class Site:
    """A softmax or log-softmax over the result of a matmul."""

    softmax: fx.Node
    backward: fx.Node | None  # None where only attention's values are trained
    recomputed: set[fx.Node]
    product: fx.Node | None = None  # attention's `weights @ value` ...
    product_gradient: fx.Node | None = None  # ... and the gradient that reaches it


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


class SiteFinder:
    def __init__(self, graph: Graph, forward_outputs: int) -> None:
        self.graph, self.flow = graph, Dataflow(graph)
        nodes = list(graph.position)
        self.returned = {each for each in nodes[-1].args[0][:forward_outputs] if isinstance(each, fx.Node)}
        self.forward = set(self.returned)  # what the forward pass needs for its own sake
        for node in reversed(nodes):
            if node in self.forward or (node.target is aten.copy_.default and not is_backward(node)):
                self.forward.update((node, *node.all_input_nodes))
        written_after = any(isinstance(each, InputMutationAOTOutput) for each in nodes[-1].meta["desc"])
        self.mutates_inputs = written_after or any(node.target is aten.copy_.default for node in nodes)

    def sites(self) -> Iterator[Site]:
        for node in self.graph.position:
            if node in self.forward and node.target in SOFTMAXES:
                site = self._site(node)
                if site:
                    yield site

    def _site(self, softmax: fx.Node) -> Site | None:
        value = self.graph.value_of[softmax]
        inner = [each for each in self.flow.matmuls[value] if each.numel == value.numel]
        backward = _backward_of(softmax)
        if not inner or softmax.args[1] not in (-1, len(value.shape) - 1):
            return None
        if value.shape[-1] == 1:  # a row's two numbers would take more memory than its one score
            return None
        if softmax.target is aten._log_softmax.default:
            return self._loss_site(softmax, backward, inner[-1]) if backward else None
        product = self._product(softmax)
        if product is None:
            return None
        recomputed = self._ancestors(product.all_input_nodes, inner[-1])
        if backward is None:
            return Site(softmax, None, recomputed, product)
        gradient = self._product_gradient(product, backward)
        return Site(softmax, backward, recomputed, product, gradient) if gradient else None

    def _loss_site(self, softmax: fx.Node, backward: fx.Node, inner: Value) -> Site | None:
        recomputed = self._ancestors([softmax], inner)
        scores = [node for node in (*recomputed, *self._casts_of(softmax)) if self._is_scores(node, inner)]
        is_unstored = all(self._is_only_reduced(node, scores) for node in scores)
        fits = is_unstored and _has_row_total(backward.all_input_nodes[0])
        return Site(softmax, backward, recomputed) if fits else None

    def _product_gradient(self, product: fx.Node, backward: fx.Node) -> fx.Node | None:
        """Autograd gets the weights' gradient as `gradient @ value.T`, or as `(value @ gradient.T).T`."""
        incoming = self.flow.matmuls[self.graph.value_of[backward.all_input_nodes[0]]]
        if not incoming or incoming[-1].origin.target not in _MATMULS or not is_backward(incoming[-1].origin):
            return None
        value = base_of(product.all_input_nodes[-1])
        left, right = incoming[-1].origin.all_input_nodes[0], incoming[-1].origin.all_input_nodes[-1]
        if base_of(right) is value and base_of(left) is not value:
            return left
        return right.all_input_nodes[0] if base_of(left) is value and right.target is aten.t.default else None

    def _forward_users(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user in self.forward and user.target is not aten.sym_size.int]

    def _casts_of(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in self._forward_users(node) if user.target is aten._to_copy.default]

    def _is_scores(self, node: fx.Node, inner: Value) -> bool:
        value = self.graph.value_of.get(node)
        return value is not None and value.numel == inner.numel and inner in self.flow.matmuls[value]

    def _is_only_reduced(self, node: fx.Node, scores: list[fx.Node]) -> bool:
        """Whether the forward pass can do without storing `node`."""
        reductions = (aten.nll_loss_forward.default, aten.sum.dim_IntList)
        users = self._forward_users(node)
        return node not in self.returned and all(
            user in scores or user.target in reductions for user in users
        )

    def _product(self, softmax: fx.Node) -> fx.Node | None:
        """The matmul that is the softmax's only use, if all that lies between them is linear."""
        node, weights = softmax, self.graph.value_of[softmax]
        while node not in self.returned and len(users := self._forward_users(node)) == 1:
            user, value = users[0], self.graph.value_of.get(users[0])
            if sum(each is node for each in user.args) != 1 or value is None:
                break
            # Views may shuffle the weights, so long as they are in order again wherever they are read.
            if not is_alias(user) and not is_contiguous_or_false(node.meta["val"]):
                break
            if isinstance(value, Matmul):
                return user if user.args[0] is node and value.source.shape[-1] == weights.shape[-1] else None
            is_scaling = is_copy(value) or user.target is aten.mul.Tensor
            keeps_order = is_scaling and is_contiguous_or_false(user.meta["val"])
            if not (keeps_order or (is_view(value) and is_alias(user))) or value.numel != weights.numel:
                break
            node = user
        return None

    def _ancestors(self, nodes: list[fx.Node], inner: Value) -> set[fx.Node]:
        """What a kernel would compute on the way to `nodes`: scores, masks, views and copies."""
        found: set[fx.Node] = set()
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            value = self.graph.value_of.get(node)
            if node in found or value is None or isinstance(value, Opaque) or value.origin is not node:
                continue
            # The backward pass must not read an input that has been overwritten since.
            reads_input = any(base_of(each).op == "placeholder" for each in node.all_input_nodes)
            if self.mutates_inputs and reads_input and not is_alias(node):
                continue
            is_free = (
                is_alias(node) or (is_copy(value) and not is_rounding(value)) or self.flow.is_generated(value)
            )
            if is_free or self._is_scores(node, inner):
                found.add(node)
                waiting += node.all_input_nodes
        return found


def _backward_of(softmax: fx.Node) -> fx.Node | None:
    """The one node that takes a softmax's gradient."""
    found, copies = [], [softmax]
    while copies:
        for user in copies.pop().users:
            if user.target in SAVED_COPIES:
                copies.append(user)
            elif user.target in (
                aten._softmax_backward_data.default,
                aten._log_softmax_backward_data.default,
            ):
                found.append(user)
    return found[0] if len(found) == 1 and is_backward(found[0]) else None


def _is_one_per_row(node: fx.Node) -> bool:
    """Whether a node is the last step of our decomposition of `nll_loss_backward`."""
    return node.target is aten.where.self and "nll_loss_backward" in str(node.meta.get("original_aten"))


def _has_row_total(gradient: fx.Node) -> bool:
    """Whether each row of a loss's gradient has a sum that is known without the row."""
    if gradient.target is aten._to_copy.default or (
        gradient.target is aten.add.Tensor and not gradient.kwargs
    ):
        return all(isinstance(each, fx.Node) and _has_row_total(each) for each in gradient.args)
    if gradient.target is aten.expand.default:
        return [str(size) for size in gradient.all_input_nodes[0].meta["val"].shape[-1:]] == ["1"]
    return _is_one_per_row(gradient)
