"""Tags the scores and logits that are still saved, each with what the user can change."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import fx

from pto_inductor.lowering.nodes import base_of, is_alias, op_name
from pto_inductor.scheduler.sizes import WIDEST_HEAD
from pto_inductor.scheduler.training.passes import Passes, is_backward, is_compared_later, readers_of
from pto_inductor.scheduler.training.planes import Plane, find_planes
from pto_inductor.scheduler.training.sites import Chain
from pto_inductor.scheduler.training.tensors import MATMULS, elements, is_dense, is_elementwise, width
from pto_inductor.torch_private import optimization_hint

KEPT = "pto_kept"  # in a node's `meta`: what it is, and why it is saved
_MOST_AHEAD = 16  # ops. With no limit, the search would follow a residual through every layer
_DETACH = "a gradient flows through their maximum. Detach it"


def tag(passes: Passes, chains: Collection[Chain], in_attention: Collection[fx.Node]) -> None:
    for chain in chains:
        sources = {base_of(source) for node in chain.nodes for source in node.all_input_nodes}
        for node in filter(_is_saved, sources):
            if op_name(node) == "bernoulli":
                node.meta[KEPT] = (
                    "a dropout mask",
                    "it has a byte for each score. Set attention's dropout to 0",
                )
            elif (
                node in chain.nodes
                and is_compared_later(node)
                and elements(node) == elements(chain.scores.origin)
            ):
                node.meta[KEPT] = "scores", _DETACH
    for plane in find_planes(passes, in_attention):
        ahead = _ahead(plane)
        matmuls = plane.matmuls | {
            each for each in ahead if each.target in MATMULS and each not in in_attention
        }
        # Rows that are no longer than their matmul is deep, as a router's are, cost no more than its factors.
        if any(optimization_hint(width(each) - width(each.all_input_nodes[-2])) > 0 for each in matmuls):
            unfused = {each for each in ahead if each.target not in MATMULS and not is_elementwise(each)}
            for node in filter(_is_saved, plane.steps | plane.matmuls | ahead):
                node.meta[KEPT] = _why(node, plane, unfused, passes)


def _is_saved(node: fx.Node) -> bool:
    return is_dense(node) and not is_alias(node) and any(map(is_backward, readers_of(node)))


def _ahead(plane: Plane) -> set[fx.Node]:
    """The pointwise ops that end a plane since no kernel computes them, and the way from their matmuls."""
    found: set[fx.Node] = set()
    waiting = list(filter(_is_pointwise, plane.leaves))
    while waiting and len(found) < _MOST_AHEAD:
        node = waiting.pop()
        if node not in found and (_is_pointwise(node) or node.target in MATMULS):
            found.add(node)
            sources = filter(is_dense, map(base_of, node.all_input_nodes if _is_pointwise(node) else ()))
            waiting += [each for each in sources if elements(each) == elements(node)]
    return found


def _is_pointwise(node: fx.Node) -> bool:
    return is_elementwise(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_for_matmul(node: fx.Node) -> bool:
    """Whether it is a matmul, or the copy that lays out one's factor."""
    return any(each.target in MATMULS for each in (readers_of(node) if op_name(node) == "clone" else [node]))


def _why(node: fx.Node, plane: Plane, unfused: set[fx.Node], passes: Passes) -> tuple[str, str]:
    """`unfused` are the ops between the plane and its matmul that no kernel computes."""

    def others(steps: set[fx.Node]) -> set[fx.Node]:
        readers = {each for step in steps for each in readers_of(step) if not is_backward(each)}
        return readers - plane.steps - plane.reductions

    def names(nodes: Iterable[fx.Node]) -> str:
        return ", ".join(sorted({op_name(each) for each in nodes if each.target not in MATMULS}))

    shared = plane.stored & plane.weights
    if shared & passes.returned:
        return "a softmax", "it is returned. Return only what is made from it, as `need_weights=False` does"
    if any(map(_is_for_matmul, others(plane.weights))):
        if between := names(unfused | others(plane.stored - plane.weights)):
            return "scores", f"no one kernel takes their attention with {between}. Leave that out of it"
        advice = f"Give its softmax one matmul on each side, and heads of at most {WIDEST_HEAD}"
        return "scores", f"no one kernel takes their attention. {advice}"
    if shared:
        return (
            "a softmax",
            f"no one kernel takes it with {names(others(shared))}. Give it one reader, or `gather`",
        )
    if unfused:
        return "logits", f"no kernel computes {names(unfused)}. Leave that out of the loss"
    if node in passes.returned:
        return "logits", "they are returned. Return only the loss"
    if is_compared_later(node):
        return "logits", _DETACH
    return "logits", "they come from a second matmul, or another op reads them. Use them only in the loss"
