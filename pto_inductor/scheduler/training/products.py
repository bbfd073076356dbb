"""Finds the matmuls that autograd wrote for a matmul's gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.scheduler.training import layouts
from pto_inductor.scheduler.training.passes import SAVED_COPIES, is_backward

aten = torch.ops.aten
_BARE_MATMULS = (aten.mm.default, aten.bmm.default)


class Product(NamedTuple):
    """A matmul of the backward pass, and which of its factors the forward one had too."""

    node: fx.Node
    side: int


def is_transposition(node: fx.Node) -> bool:
    """Of the last two dimensions."""
    if node.target not in (aten.t.default, aten.transpose.int) or (rank := node.meta["val"].dim()) < 2:
        return False
    dims: Any = node.args[1:] or (0, 1)
    return {dim % rank for dim in dims} == {rank - 2, rank - 1}


def gradient_with(matmul: fx.Node, side: int) -> Product | None:
    """The one that multiplies a gradient by the factor on that `side`, which gives the other factor's."""
    found = []
    views: list[tuple[Any, bool]] = [(matmul.args[side - 2], False)]
    for view, is_turned in views:
        for user in view.users:
            if user.target in SAVED_COPIES or is_transposition(user):
                views.append((user, is_turned ^ is_transposition(user)))
            elif user.target in _BARE_MATMULS and is_backward(user) and len(user.all_input_nodes) == 2:
                at = user.args.index(view)
                found += [Product(user, at)] * (is_turned == (at == side))  # else it sums over the depth
    return found[0] if len(found) == 1 else None


def turn_keys_gradient(scores: fx.Node) -> None:
    """Autograd gives `q.mT @ gradient`, which is laid out with the keys along its rows' elements.

    A kernel writes whole heads, and what follows reads them. So it becomes `(gradient.mT @ q).mT`.
    """
    product = gradient_with(scores, 0)
    if product and product.side == 0:
        insert = Inserter(product.node)
        left, right = (insert(aten.transpose.int, each, -1, -2) for each in product.node.args)
        turned = insert(product.node.target, right, left)
        layouts.replace(product.node, insert(aten.transpose.int, turned, -1, -2))
