"""Has the backward pass compute again what is cheap: norms, activations, casts and copies."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx

from pto_inductor.lowering.nodes import UNROUNDED, base_of, is_alias
from pto_inductor.scheduler.training import saving
from pto_inductor.scheduler.training.passes import (
    Passes,
    is_backward,
    is_compared_later,
    readers_of,
    with_aliases,
)
from pto_inductor.scheduler.training.tensors import (
    MATMULS,
    elements,
    is_dense,
    is_elementwise,
    size_in_bytes,
    width,
)
from pto_inductor.torch_private import optimization_hint

aten = torch.ops.aten
_NORMS = (aten.native_layer_norm.default, aten.native_group_norm.default)
MOST_STEPS = 24
# With more, a residual stream would be summed again from the first layer, and held all at once.
MOST_WHOLE_READS = 2
SMALL = 0.25  # of a tensor's bytes: what may be saved in its place, such as a norm's number for each row


class _Recipe(NamedTuple):
    steps: frozenset[fx.Node]
    reads: frozenset[fx.Node]


def recompute(passes: Passes) -> None:
    copies = set(saving.copy_into_backward(passes.graph, _worth_recomputing(passes), exposed=()))
    # What a matmul reads has to be stored. Any other reader's kernel starts from what was saved.
    stored = {each for each in copies if any(reader.target in MATMULS for reader in readers_of(each))}
    shared = set(with_aliases(copies - stored))
    readers = {user for each in shared for user in each.users if is_elementwise(user)}
    saving.copy_for_readers(shared, readers - shared - stored)


def _worth_recomputing(passes: Passes) -> set[fx.Node]:
    """Each saved tensor that one pass over memory gives from what is saved anyway, with the steps to it."""
    forward = [node for node in passes.graph.nodes if is_dense(node) and not is_backward(node)]
    saved = {node for node in forward if not is_alias(node) and any(map(is_backward, readers_of(node)))}
    kept, returned = saved | passes.parameters | (set(passes.inputs) - passes.exposed), passes.returned
    # The caller may overwrite an input or a result that is not saved.
    barred = ({*passes.inputs, *returned} - kept) | passes.overwritten
    recipes: dict[fx.Node, _Recipe] = {}
    recomputed: set[fx.Node] = set()
    for node in forward:
        steps = _steps(node)
        if not steps or (node in saved and (node in returned or is_compared_later(node))):
            continue
        sources = {
            base_of(each) for each in steps[0].all_input_nodes if torch.is_tensor(each.meta.get("val"))
        }
        parts = [recipes.get(each) or _Recipe(frozenset(), frozenset([each])) for each in sources]
        recipe = _Recipe(
            frozenset(steps).union(*(each.steps for each in parts)),
            frozenset().union(*(each.reads for each in parts)),
        )
        if barred.isdisjoint(recipe.reads) and _pays(node, recipe, kept):
            recipes[node] = recipe
            if node in saved:
                kept |= recipe.reads
                recomputed |= recipe.steps
    return {node for node in with_aliases(recomputed) if not is_backward(node)}


def _steps(node: fx.Node) -> list[fx.Node]:
    """The nodes of the op that gives a tensor, if that is cheap. A number for each row is as well saved."""
    if node.meta["val"].dim() < 2 or optimization_hint(width(node)) < 2 or UNROUNDED in node.meta:
        return []
    if node.target is operator.getitem and node.args[1] == 0 and node.all_input_nodes[0].target in _NORMS:
        return [node.all_input_nodes[0], node]
    return [node] if is_elementwise(node) or node.target is aten.cat.default else []


def _pays(node: fx.Node, recipe: _Recipe, kept: set[fx.Node]) -> bool:
    if any("recompute" in each.meta for each in (node, *recipe.reads)):
        return False  # the user's checkpoint decides
    if len(recipe.steps) > MOST_STEPS or not all(map(is_dense, recipe.reads)):
        return False
    # A narrower tensor may be saved for a wider one. Not for a sum with one: that is a residual stream again.
    whole = [each for each in recipe.reads if elements(each) >= elements(node)]
    added = sum(map(size_in_bytes, recipe.reads - kept))
    return len(whole) <= MOST_WHOLE_READS and added < size_in_bytes(node) * (SMALL if len(whole) > 1 else 1)
