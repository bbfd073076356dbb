"""Spells a softmax and its gradient out, so that the two numbers of each row can be saved by themselves."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import SPELLED_OUT
from pto_inductor.scheduler.training.passes import SAVED_COPIES, is_backward

aten = torch.ops.aten
SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default)
_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
RowTotal = Callable[[fx.Node, Any, Inserter], fx.Node]


def separate_maxima(graph: fx.Graph) -> None:
    """Autograd keeps the indices of `max`, which attention cannot give. Its values alone are an `amax`."""
    for node in graph.find_nodes(op="call_function", target=aten.max.dim):
        picks = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if (
            len(picks) == 2
            and all(map(is_backward, picks[1].users))
            and node.meta["val"][0].is_floating_point()
        ):
            source, dim, *keeps = node.args
            picks[0].replace_all_uses_with(Inserter(picks[0])(aten.amax.default, source, [dim], *keeps))
            graph.erase_node(picks[0])


def gradients_of(softmax: fx.Node) -> list[fx.Node]:
    found, copies = [], [softmax]
    while copies:
        saved = copies.pop()
        copies += [user for user in saved.users if user.target in SAVED_COPIES]
        found += [user for user in saved.users if user.target in _GRADIENTS and user.args[1] is saved]
    return found


class Statistics(NamedTuple):
    """Of each row, in fp32: its maximum, and the sum of `exp(x - maximum)`."""

    largest: fx.Node
    total: fx.Node


def _plain_total(gradient: fx.Node, dim: Any, backward: Inserter) -> fx.Node:
    return backward(aten.sum.dim_IntList, backward.cast(gradient), [dim], True)


def spell_out(
    softmax: fx.Node, known: Statistics | None = None, row_total: RowTotal = _plain_total
) -> Statistics:
    """For a softmax of any kind, or a `logsumexp` along one dimension.

    `known` are those of the same rows, in any shape. `row_total` sums a log-softmax's gradient along them.
    """
    gradients, forward = gradients_of(softmax), Inserter(softmax)
    for node in (softmax, *gradients):  # or one pass might round the scores, and the other not
        node.meta[SPELLED_OUT] = True
    dim: Any = softmax.args[1]
    dim = dim[0] if isinstance(dim, list | tuple) else dim
    scores = forward.cast(softmax.all_input_nodes[0])

    def shaped(statistic: fx.Node) -> fx.Node:
        return forward.reshape(statistic, [*forward.shape(scores)[:-1], 1])

    largest = shaped(known.largest) if known else forward(aten.amax.default, scores, [dim], True)
    shifted = forward(aten.sub.Tensor, scores, largest)
    exponentials = forward(aten.exp.default, shifted)
    total = shaped(known.total) if known else forward(aten.sum.dim_IntList, exponentials, [dim], True)
    is_log = softmax.target is aten._log_softmax.default
    if softmax.target is aten.logsumexp.default:
        finite = forward(aten.add.Tensor, largest, forward(aten.log.default, total))
        result = forward(aten.where.self, forward(aten.isinf.default, largest), largest, finite)
        result = result if any(softmax.args[2:]) else forward(aten.squeeze.dim, result, dim)
    elif is_log:
        result = forward(aten.sub.Tensor, shifted, forward(aten.log.default, total))
    else:
        result = forward(aten.div.Tensor, exponentials, total)
    if softmax.target is aten._safe_softmax.default:
        result = forward(aten.masked_fill.Scalar, result, forward(aten.eq.Scalar, largest, -math.inf), 0)
    forward.replace_anchor(result)

    for node in gradients:
        backward, given = Inserter(node), node.all_input_nodes[0]
        gradient = backward.cast(given)
        if is_log:
            spread = backward(
                aten.mul.Tensor, backward(aten.exp.default, result), row_total(given, dim, backward)
            )
            backward.replace_anchor(backward(aten.sub.Tensor, gradient, spread))
        else:
            mean = backward(aten.sum.dim_IntList, backward(aten.mul.Tensor, gradient, result), [dim], True)
            backward.replace_anchor(
                backward(aten.mul.Tensor, result, backward(aten.sub.Tensor, gradient, mean))
            )
    return known or Statistics(largest, total)
