"""Scores that are a sum of two matmuls become one of joined factors, and so do their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.scores import Joined, join_matmuls, plain_softmaxes, without_scale
from pto_inductor.scheduler.training.products import gradient_with, is_transposition
from pto_inductor.scheduler.training.tensors import same_shape

aten = torch.ops.aten


def join(graph: fx.Graph) -> None:
    for softmax in plain_softmaxes(graph):
        for joined in join_matmuls(softmax):
            for side in (0, 1):
                _join_gradients(joined, side)


def _join_gradients(joined: Joined, side: int) -> None:
    """`g @ a` and `g @ c` are the two parts of `g @ cat(a, c)`."""
    first, second = (gradient_with(each, side) for each in (joined.first, joined.second))
    if not first or not second or first.side != second.side:
        return
    at = first.side
    gradients: list[Any] = [each.node.args[1 - at] for each in (first, second)]
    (source, is_turned, scale), (*other, other_scale) = map(_multiple, gradients)
    if other != [source, is_turned] or not same_shape(*gradients):
        return
    earlier = min(first.node, second.node)
    insert = Inserter(earlier)
    like: Any = earlier.args[1 - at]
    gradient = insert.view_as(insert(aten.mul.Tensor, source, scale), like.args[0] if is_turned else like)
    gradient = insert(aten.transpose.int, gradient, -1, -2) if is_turned else gradient
    factor = joined.product.args[side]
    factor = insert(aten.transpose.int, factor, -1, -2) if at == side else factor
    whole = insert(first.node.target, *((gradient, factor) if at else (factor, gradient)))
    dim = at - 2
    middle = insert.size(joined.first.args[0], -1)  # type: ignore[arg-type]
    ratios = 1, other_scale / scale / (1 if side else joined.ratio)
    for product, ends, ratio in zip((first, second), ((0, middle), (middle,)), ratios, strict=True):
        own = Inserter(product.node)
        part = own(aten.slice.Tensor, whole, dim, *ends)
        own.replace_anchor(part if math.isclose(ratio, 1) else own(aten.mul.Tensor, part, ratio))


def _multiple(gradient: fx.Node) -> tuple[fx.Node, bool, float]:
    """What a gradient is a multiple of, whether transposed, and the multiple."""
    is_turned = is_transposition(gradient)
    source, scale = without_scale(gradient.all_input_nodes[0] if is_turned else gradient, lambda _: True)
    return source, is_turned, scale
