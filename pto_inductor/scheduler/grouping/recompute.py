"""Rewrites a joint graph so that its backward pass recomputes attention's scores and a loss's logits.

Autograd has already differentiated every op around the softmax, so any score expression trains. What changes
here is only what the forward pass saves: two numbers per row, in place of the whole matrix. Each step is an
identity of plain ATen ops, so the gradients are right whether or not a kernel takes them afterwards.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import UNROUNDED, base_of
from pto_inductor.scheduler.grouping.sites import SAVED_COPIES, SOFTMAXES, Site, SiteFinder, is_backward

aten = torch.ops.aten


def recompute_scores(joint: fx.GraphModule, forward_outputs: int) -> None:
    graph = joint.graph
    if not any(node.target in SOFTMAXES for node in graph.nodes):
        return
    finder = SiteFinder(Graph(joint), forward_outputs)
    returned = set(map(base_of, finder.returned))
    recomputed: set[fx.Node] = set()
    for site in list(finder.sites()):
        recomputed |= site.recomputed
        recomputed |= _rewrite_attention(site, returned) if site.product else _rewrite_loss(site)
    _copy_into_backward(graph, recomputed)
    joint.recompile()


def _exponentials(forward: Inserter) -> tuple[fx.Node, fx.Node, fx.Node, fx.Node]:
    scores = forward.cast(forward.anchor.all_input_nodes[0])
    largest = forward(aten.amax.default, scores, [-1], True)
    shifted = forward(aten.sub.Tensor, scores, largest)
    exponentials = forward(aten.exp.default, shifted)
    return largest, shifted, exponentials, forward(aten.sum.dim_IntList, exponentials, [-1], True)


def _rewrite_attention(site: Site, returned: set[fx.Node]) -> set[fx.Node]:
    """Spells the softmax and its gradient out, and returns the new nodes to recompute."""
    forward = Inserter(site.softmax)
    largest, _, exponentials, total = _exponentials(forward)
    weights = forward(aten.div.Tensor, exponentials, total)
    if site.softmax.target is aten._safe_softmax.default:
        weights = forward(aten.masked_fill.Scalar, weights, forward(aten.eq.Scalar, largest, -math.inf), 0)
    forward.replace_anchor(weights)
    if not (site.backward and site.product and site.product_gradient):
        return forward.added - {largest, total}

    backward = Inserter(site.backward)
    # The softmax's gradient needs sum(gradient * weights), which equals sum(out's gradient * out).
    out = backward.cast(_as_saved(site.product, backward, returned))
    terms = backward(aten.mul.Tensor, backward.cast(site.product_gradient), out)
    delta = backward.view_as(backward(aten.sum.dim_IntList, terms, [-1], True), largest)
    centred = backward(aten.sub.Tensor, backward.cast(site.backward.all_input_nodes[0]), delta)
    gradient = backward(aten.mul.Tensor, weights, centred)
    backward.replace_anchor(gradient)
    _sum_rows_first(gradient)
    return forward.added - {largest, total}


def _sum_rows_first(gradient: fx.Node) -> None:
    """A temperature's gradient sums over all scores. Row by row, a kernel does so without storing them."""
    shape = str(gradient.meta["val"].shape)
    waiting, seen = [gradient], {gradient}
    while waiting:
        for user in list(waiting.pop().users):
            if user.target in (aten.sum.default, aten.sum.dim_IntList):
                source, last = user.all_input_nodes[0], gradient.meta["val"].dim() - 1
                dims: Any = user.args[1] if len(user.args) > 1 else None
                if not user.kwargs and (not dims or (len(dims) > 1 and {-1, last} & set(dims))):
                    user.replace_input_with(source, Inserter(user)(aten.sum.dim_IntList, source, [-1], True))
            elif user not in seen and str(getattr(user.meta.get("val"), "shape", None)) == shape:
                seen.add(user)
                waiting.append(user)


def _as_saved(product: fx.Node, backward: Inserter, returned: set[fx.Node]) -> fx.Node:
    """Attention's output: the copy that the forward pass makes anyway, if that is in fp32."""
    moves = (aten.view.default, aten._unsafe_view.default, aten.transpose.int, aten.permute.default)
    if product.meta["val"].dtype.itemsize < 4:
        return _unrounded(product)
    path = [product]
    while True:
        users = [user for user in path[-1].users if user.target is not aten.sym_size.int]
        if len(users) != 1 or users[0].target not in (*moves, aten.clone.default, aten._to_copy.default):
            break
        was, becomes = path[-1].meta["val"], users[0].meta["val"]
        if not becomes.is_floating_point() or becomes.device != was.device or is_backward(users[0]):
            break
        if becomes.dtype.itemsize < was.dtype.itemsize:
            return _unrounded(product)
        if becomes.dtype != was.dtype:
            break
        path.append(users[0])
    while path[-1].target in moves:
        path.pop()
    out = path[-1]
    if out in returned:  # the caller may overwrite it, since in eager nothing saves it
        out = Inserter(out)(aten.clone.default, out)
        path[-1].append(out)
    for source, step in reversed(list(itertools.pairwise(path))):
        if step.target is aten.transpose.int:
            out = backward(step.target, out, *step.args[1:])
        elif step.target is aten.permute.default:
            order: Any = step.args[1]
            dims = [dim % len(order) for dim in order]
            out = backward(step.target, out, [dims.index(dim) for dim in range(len(dims))])
        elif step.target in moves:
            out = backward.view_as(out, source)
    return out


def _unrounded(product: fx.Node) -> fx.Node:
    """The output's sum is subtracted from terms of the same size, which would magnify a 16-bit rounding."""
    copy = Inserter(product)(aten._to_copy.default, product, dtype=torch.float32)
    copy.meta[UNROUNDED] = True
    product.append(copy)
    return copy


def _rewrite_loss(site: Site) -> set[fx.Node]:
    assert site.backward
    forward, backward = Inserter(site.softmax), Inserter(site.backward)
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


def _row_total(gradient: fx.Node, backward: Inserter) -> fx.Node:
    sources = gradient.all_input_nodes
    if gradient.target is aten._to_copy.default:
        return _row_total(sources[0], backward)
    if gradient.target is aten.add.Tensor:
        return backward(aten.add.Tensor, _row_total(sources[0], backward), _row_total(sources[-1], backward))
    if gradient.target is aten.expand.default:
        return backward(aten.mul.Tensor, backward.cast(sources[0]), backward.size(gradient, -1))
    return backward.cast(sources[1])


def _copy_into_backward(graph: fx.Graph, recomputed: set[fx.Node]) -> None:
    """Gives the backward pass its own copy of each recomputed node, and of autograd's aliases of one."""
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
        if not is_backward(node):
            if node.target in SAVED_COPIES and node.all_input_nodes[0] in recomputed:
                recomputed.add(node)
        elif node.op == "call_function" and node.target is not aten.sym_size.int:
            with graph.inserting_before(node):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), copy)
