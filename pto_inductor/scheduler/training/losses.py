"""Finds the losses of a joint graph whose logits the backward pass can recompute."""

from __future__ import annotations

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.values import Value
from pto_inductor.scheduler.training.sites import Joint
from pto_inductor.scheduler.training.softmaxes import gradients_of

aten = torch.ops.aten
_REDUCTIONS = (aten.nll_loss_forward.default, aten.sum.dim_IntList)


def logits_of(softmax: fx.Node, joint: Joint) -> Value | None:
    """The matmul before a log-softmax, if neither pass needs more of it than a few numbers for each row."""
    value, gradients = joint.graph.value_of[softmax], gradients_of(softmax)
    matmuls = [each for each in joint.flow.matmuls[value] if each.numel == value.numel]
    is_along_rows = softmax.args[1] in (-1, len(value.shape) - 1) and value.shape[-1:] != (1,)
    if not matmuls or not is_along_rows or len(gradients) != 1:
        return None

    def users(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user in joint.forward and user.target is not aten.sym_size.int]

    casts = [user for user in users(softmax) if user.target is aten._to_copy.default]
    logits = [
        node
        for node in (*joint.ancestors([softmax], matmuls[-1]), *casts)
        if joint.is_scores(node, matmuls[-1])
    ]
    is_unstored = joint.returned.isdisjoint(logits) and all(
        user in logits or user.target in _REDUCTIONS for node in logits for user in users(node)
    )
    return matmuls[-1] if is_unstored and _has_row_total(gradients[0].all_input_nodes[0]) else None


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


def row_total(gradient: fx.Node, backward: Inserter) -> fx.Node:
    sources = gradient.all_input_nodes
    if gradient.target is aten._to_copy.default:
        return row_total(sources[0], backward)
    if gradient.target is aten.add.Tensor:
        return backward(aten.add.Tensor, row_total(sources[0], backward), row_total(sources[-1], backward))
    if gradient.target is aten.expand.default:
        return backward(aten.mul.Tensor, backward.cast(sources[0]), backward.size(gradient, -1))
    return backward.cast(sources[1])
