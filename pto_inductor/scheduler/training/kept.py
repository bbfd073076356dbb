"""Tags the scores and logits that are still saved, each with what the user can change."""

from __future__ import annotations

from collections.abc import Collection

from torch import fx

from pto_inductor.lowering.nodes import base_of, is_alias, op_name
from pto_inductor.scheduler.training.passes import Passes, is_backward, is_compared_later, readers_of
from pto_inductor.scheduler.training.planes import Plane, find_planes
from pto_inductor.scheduler.training.sites import Chain
from pto_inductor.scheduler.training.tensors import elements, is_dense, width
from pto_inductor.torch_private import optimization_hint

KEPT = "pto_kept"  # in a node's `meta`: what it is, and why it is saved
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
        # Rows that are no longer than their matmul is deep, as a router's are, cost no more than its factors.
        if any(
            optimization_hint(width(each) - width(each.all_input_nodes[-2])) > 0 for each in plane.matmuls
        ):
            for node in filter(_is_saved, plane.steps | plane.matmuls):
                node.meta[KEPT] = _why(node, plane, passes)


def _is_saved(node: fx.Node) -> bool:
    return is_dense(node) and not is_alias(node) and any(map(is_backward, readers_of(node)))


def _why(node: fx.Node, plane: Plane, passes: Passes) -> tuple[str, str]:
    if shared := plane.stored & plane.weights:
        if shared & passes.returned:
            advice = "Return only what is made from it, as `need_weights=False` does"
            return "a softmax", f"it is returned. {advice}"
        readers = (each for step in shared for each in readers_of(step) if not is_backward(each))
        others = sorted({op_name(each) for each in readers if each not in plane.steps | plane.reductions})
        return (
            "a softmax",
            f"no one kernel takes it with {', '.join(others)}. Give it one reader, or `gather`",
        )
    if node in passes.returned:
        return "logits", "they are returned. Return only the loss"
    if is_compared_later(node):
        return "logits", _DETACH
    return "logits", "they come from a second matmul, or another op reads them. Use them only in the loss"
