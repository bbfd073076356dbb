"""Rewrites a joint graph so that its backward pass recomputes attention's scores and a loss's logits.

Autograd has already differentiated every op around the softmax, so any score expression trains. What changes
here is only what the forward pass saves: two numbers per row, in place of the whole matrix. Each step is an
identity of plain ATen ops, so the gradients are right whether or not a kernel takes them afterwards.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._prims_common import is_contiguous_or_false

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import base_of, is_alias
from pto_inductor.lowering.values import Matmul, Opaque, Value, is_copy, is_rounding, is_view
from pto_inductor.scheduler.grouping.dataflow import Dataflow

aten = torch.ops.aten
DEEPEST_LOSS = 1024  # no kernel holds a longer row of the hidden state, so deeper losses keep their logits
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_MATMULS = (aten.mm.default, aten.bmm.default)
_SAVED_COPIES = (aten.detach.default, aten.alias.default)


@dataclass(frozen=True)
class _Site:
    """A softmax or log-softmax over the result of a matmul."""

    softmax: fx.Node
    backward: fx.Node | None  # None where only attention's values are trained
    recomputed: set[fx.Node]
    product: fx.Node | None = None  # attention's `weights @ value` ...
    product_gradient: fx.Node | None = None  # ... and the gradient that reaches it


def recompute_scores(joint: fx.GraphModule, forward_outputs: int) -> None:
    graph = joint.graph
    if not any(node.target in (*_SOFTMAXES, aten._log_softmax.default) for node in graph.nodes):
        return
    finder = _Finder(Graph(joint), forward_outputs)
    recomputed: set[fx.Node] = set()
    for site in list(finder.sites()):
        recomputed |= site.recomputed | (_rewrite_attention(site) if site.product else _rewrite_loss(site))
    _copy_into_backward(graph, recomputed)
    joint.recompile()


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


class _Finder:
    def __init__(self, graph: Graph, forward_outputs: int) -> None:
        self.graph, self.flow = graph, Dataflow(graph)
        nodes = list(graph.position)
        self.returned = {each for each in nodes[-1].args[0][:forward_outputs] if isinstance(each, fx.Node)}  # type: ignore[index, union-attr]
        self.forward = set(self.returned)  # what the forward pass needs for its own sake
        for node in reversed(nodes):
            if node in self.forward or (node.target is aten.copy_.default and not _is_backward(node)):
                self.forward.update((node, *node.all_input_nodes))
        written_after = any(isinstance(each, InputMutationAOTOutput) for each in nodes[-1].meta["desc"])
        self.mutates_inputs = written_after or any(node.target is aten.copy_.default for node in nodes)

    def sites(self) -> Iterator[_Site]:
        for node in self.graph.position:
            if node in self.forward and node.target in (*_SOFTMAXES, aten._log_softmax.default):
                site = self._site(node)
                if site:
                    yield site

    def _site(self, softmax: fx.Node) -> _Site | None:
        value = self.graph.value_of[softmax]
        inner = [each for each in self.flow.matmuls[value] if each.numel == value.numel]
        backward = _backward_of(softmax)
        if not inner or softmax.args[1] not in (-1, len(value.shape) - 1):
            return None
        if softmax.target is aten._log_softmax.default:
            recomputed = self._ancestors([softmax], inner[-1])
            is_deep = self.graph.hint(inner[-1].source.shape[-1]) > DEEPEST_LOSS
            scores = [
                node for node in (*recomputed, *self._casts_of(softmax)) if self._is_scores(node, inner[-1])
            ]
            if backward is None or is_deep or not all(self._is_only_reduced(node, scores) for node in scores):
                return None
            return (
                _Site(softmax, backward, recomputed) if _has_row_total(backward.all_input_nodes[0]) else None
            )

        product = self._product(softmax)
        if product is None:
            return None
        recomputed = self._ancestors(product.all_input_nodes, inner[-1])
        if backward is None:
            return _Site(softmax, None, recomputed, product)
        gradient = self._product_gradient(product, backward)
        return _Site(softmax, backward, recomputed, product, gradient) if gradient else None

    def _product_gradient(self, product: fx.Node, backward: fx.Node) -> fx.Node | None:
        """Autograd gets the weights' gradient as `gradient @ value.T`, or as `(value @ gradient.T).T`."""
        incoming = self.flow.matmuls[self.graph.value_of[backward.all_input_nodes[0]]]
        if (
            not incoming
            or incoming[-1].origin.target not in _MATMULS
            or not _is_backward(incoming[-1].origin)
        ):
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
        """What a kernel would compute on the way to `nodes`: scores, masks, and views and copies of its operands."""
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
            if user.target in _SAVED_COPIES:
                copies.append(user)
            elif user.target in (
                aten._softmax_backward_data.default,
                aten._log_softmax_backward_data.default,
            ):
                found.append(user)
    return found[0] if len(found) == 1 and _is_backward(found[0]) else None


class _Inserter:
    """Adds nodes just before another, and as part of the same pass."""

    def __init__(self, anchor: fx.Node) -> None:
        self.anchor = anchor
        self.added: set[fx.Node] = set()

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(op, args, kwargs)
        examples, keywords = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with self.anchor.meta["val"].fake_mode, enable_python_dispatcher():
            example = op(*examples, **keywords)
        node.meta = {key: each for key, each in self.anchor.meta.items() if key != "tensor_meta"} | {
            "val": example
        }
        self.added.add(node)
        return node

    def cast(self, node: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
        return node if node.meta["val"].dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def size(self, node: fx.Node, dim: int) -> fx.Node | int:
        size = node.meta["val"].shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, dim)

    def view_as(self, node: fx.Node, like: fx.Node) -> fx.Node:
        dense = self(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self(aten.view.default, dense, [self.size(like, dim) for dim in range(like.meta["val"].dim())])

    def replace_anchor(self, node: fx.Node) -> None:
        """The anchor is a softmax or its gradient, and those are always contiguous."""
        node = self.cast(node, self.anchor.meta["val"].dtype)
        if not is_contiguous_or_false(node.meta["val"]):
            node = self(aten.clone.default, node, memory_format=torch.contiguous_format)
        self.anchor.replace_all_uses_with(node)
        self.anchor.graph.erase_node(self.anchor)


def _exponentials(forward: _Inserter) -> tuple[fx.Node, fx.Node, fx.Node, fx.Node]:
    scores = forward.cast(forward.anchor.all_input_nodes[0])
    largest = forward(aten.amax.default, scores, [-1], True)
    shifted = forward(aten.sub.Tensor, scores, largest)
    exponentials = forward(aten.exp.default, shifted)
    return largest, shifted, exponentials, forward(aten.sum.dim_IntList, exponentials, [-1], True)


def _rewrite_attention(site: _Site) -> set[fx.Node]:
    """Spells the softmax and its gradient out, and returns the new nodes to recompute."""
    forward = _Inserter(site.softmax)
    largest, _, exponentials, total = _exponentials(forward)
    weights = forward(aten.div.Tensor, exponentials, total)
    if site.softmax.target is aten._safe_softmax.default:
        weights = forward(aten.masked_fill.Scalar, weights, forward(aten.eq.Scalar, largest, -math.inf), 0)
    forward.replace_anchor(weights)
    if not (site.backward and site.product and site.product_gradient):
        return forward.added - {largest, total}

    backward = _Inserter(site.backward)
    # The softmax's gradient needs sum(gradient * weights) over the keys, which equals the same over the output.
    out = backward.cast(_as_saved(site.product, backward))
    terms = backward(aten.mul.Tensor, backward.cast(site.product_gradient), out)
    delta = backward.view_as(backward(aten.sum.dim_IntList, terms, [-1], True), largest)
    centred = backward(aten.sub.Tensor, backward.cast(site.backward.all_input_nodes[0]), delta)
    gradient = backward(aten.mul.Tensor, weights, centred)
    backward.replace_anchor(gradient)
    _sum_rows_first(gradient)
    return forward.added - {largest, total}


def _sum_rows_first(gradient: fx.Node) -> None:
    """A learned temperature's gradient sums over all scores. Row by row, a kernel does so without storing them."""
    shape = str(gradient.meta["val"].shape)
    waiting, seen = [gradient], {gradient}
    while waiting:
        for user in list(waiting.pop().users):
            if user.target in (aten.sum.default, aten.sum.dim_IntList):
                source, last = user.all_input_nodes[0], gradient.meta["val"].dim() - 1
                dims: Any = user.args[1] if len(user.args) > 1 else None
                if not user.kwargs and (not dims or (len(dims) > 1 and {-1, last} & set(dims))):
                    user.replace_input_with(source, _Inserter(user)(aten.sum.dim_IntList, source, [-1], True))
            elif user not in seen and str(getattr(user.meta.get("val"), "shape", None)) == shape:
                seen.add(user)
                waiting.append(user)


def _as_saved(product: fx.Node, backward: _Inserter) -> fx.Node:
    """Attention's output, taken from the copy of it that the forward pass makes anyway."""
    moves = (aten.view.default, aten._unsafe_view.default, aten.transpose.int, aten.permute.default)
    path = [product]
    while True:
        users = [user for user in path[-1].users if user.target is not aten.sym_size.int]
        if len(users) != 1 or users[0].target not in (*moves, aten.clone.default, aten._to_copy.default):
            break
        was, becomes = path[-1].meta["val"], users[0].meta["val"]
        if not becomes.is_floating_point() or becomes.device != was.device or _is_backward(users[0]):
            break
        if becomes.dtype != was.dtype and becomes.dtype != _operand_type(product):
            break
        path.append(users[0])
    while path[-1].target in moves:
        path.pop()
    out = path[-1]
    for source, step in reversed(list(itertools.pairwise(path))):
        if step.target is aten.transpose.int:
            out = backward(step.target, out, *step.args[1:])
        elif step.target is aten.permute.default:
            dims = [dim % len(step.args[1]) for dim in step.args[1]]  # type: ignore[arg-type, union-attr]
            out = backward(step.target, out, [dims.index(dim) for dim in range(len(dims))])
        elif step.target in moves:
            out = backward.view_as(out, source)
    return out


def _operand_type(product: fx.Node) -> torch.dtype:
    """The type of attention's values before any cast. Its output may be rounded to that, and no further."""
    node = product.all_input_nodes[1]
    while is_alias(node) or node.target is aten.clone.default:
        node = node.all_input_nodes[0]
    return (node.all_input_nodes[0] if node.target is aten._to_copy.default else node).meta["val"].dtype


def _rewrite_loss(site: _Site) -> set[fx.Node]:
    assert site.backward
    forward, backward = _Inserter(site.softmax), _Inserter(site.backward)
    largest, shifted, _, total = _exponentials(forward)
    log_total = forward(aten.log.default, total)
    log_weights = forward(aten.sub.Tensor, shifted, log_total)
    forward.replace_anchor(log_weights)

    gradient = site.backward.all_input_nodes[0]
    spread = backward(
        aten.mul.Tensor, backward(aten.exp.default, log_weights), _row_total(gradient, backward)
    )
    backward.replace_anchor(backward(aten.sub.Tensor, backward.cast(gradient), spread))
    return forward.added - {largest, total, log_total}


def _is_one_per_row(node: fx.Node) -> bool:
    """Whether a node is the last step of our decomposition of `nll_loss_backward`."""
    return node.target is aten.where.self and "nll_loss_backward" in str(node.meta.get("original_aten"))


def _has_row_total(gradient: fx.Node) -> bool:
    """Whether the sum of each row of a loss's gradient is known without the row. Label smoothing adds a term."""
    if gradient.target is aten._to_copy.default or (
        gradient.target is aten.add.Tensor and not gradient.kwargs
    ):
        return all(isinstance(each, fx.Node) and _has_row_total(each) for each in gradient.args)
    if gradient.target is aten.expand.default:
        return [str(size) for size in gradient.all_input_nodes[0].meta["val"].shape[-1:]] == ["1"]
    return _is_one_per_row(gradient)


def _row_total(gradient: fx.Node, backward: _Inserter) -> fx.Node:
    sources = gradient.all_input_nodes
    if gradient.target is aten._to_copy.default:
        return _row_total(sources[0], backward)
    if gradient.target is aten.add.Tensor:
        return backward(aten.add.Tensor, *(_row_total(each, backward) for each in gradient.args))  # type: ignore[arg-type]
    if gradient.target is aten.expand.default:
        return backward(aten.mul.Tensor, backward.cast(sources[0]), backward.size(gradient, -1))
    return backward.cast(sources[1])


def _copy_into_backward(graph: fx.Graph, recomputed: set[fx.Node]) -> None:
    """Gives the backward pass its own copy of each recomputed node, and of the views that autograd took of one."""
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if node not in recomputed:
            return node
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
            copies[node].meta["partitioner_tag"] = "is_backward"
            for tag in ("recompute", "ac_graph_id"):
                copies[node].meta.pop(tag, None)
        return copies[node]

    for node in list(graph.nodes):
        if not _is_backward(node):
            if node.target in _SAVED_COPIES and node.all_input_nodes[0] in recomputed:
                recomputed.add(node)
        elif node.op == "call_function" and node.target is not aten.sym_size.int:
            with graph.inserting_before(node):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), copy)
