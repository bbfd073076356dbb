"""Takes the columns that only take part in a softmax, as attention sinks do, out of both passes' scores."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.scores import Beside, ExtraColumns, extra_columns, plain_softmaxes
from pto_inductor.scheduler.training import layouts, row_sums
from pto_inductor.scheduler.training.softmaxes import gradients_of
from pto_inductor.scheduler.training.tensors import alike, is_float_cast, is_last, width

aten = torch.ops.aten


def separate(graph: fx.Graph) -> None:
    for softmax in plain_softmaxes(graph):
        columns, gradients = extra_columns(softmax), gradients_of(softmax)
        given = _unpadded(gradients[0], columns) if columns and len(gradients) == 1 else None
        if columns and given:
            forward = Inserter(columns.kept)
            # The backward pass reads the extra columns, which the caller may have overwritten by then.
            beside = Beside(columns._replace(extra=forward(aten.clone.default, columns.extra)), forward)
            if layouts.replace(columns.kept, forward.cast(beside.weights, columns.kept.meta["val"].dtype)):
                _separate_gradient(gradients[0], given, beside, columns)


def _unpadded(gradient: fx.Node, columns: ExtraColumns) -> fx.Node | None:
    """The gradient of the kept columns, if the others get none."""
    padded = gradient.all_input_nodes[0]
    while is_float_cast(padded):
        padded = padded.all_input_nodes[0]
    if padded.target is not aten.slice_backward.default:
        return None
    given: Any
    given, _, dim, start, _, step = padded.args
    fits = is_last(dim, padded) and step == 1 and alike(start, columns.kept.args[2])
    return given if fits and alike(width(given), width(columns.kept)) else None


def _separate_gradient(gradient: fx.Node, given: fx.Node, beside: Beside, columns: ExtraColumns) -> None:
    backward = Inserter(gradient)
    weights, extra_weights = beside.weights, beside.weight_of(beside.extra, backward)
    given = backward.cast(given)
    mean = backward(aten.sum.dim_IntList, backward(aten.mul.Tensor, given, weights), [-1], True)
    parts = [
        backward(aten.mul.Tensor, weights, backward(aten.sub.Tensor, given, mean)),
        backward(aten.mul.Tensor, extra_weights, backward(aten.neg.default, mean)),
    ]
    parts = parts if columns.kept.args[2] == 0 else parts[::-1]
    # Each row of a softmax's gradient sums to 0, and that is what reaches a maximum that steadied it.
    for negated in _users(gradient, aten.neg.default):
        for total in _users(negated, aten.sum.dim_IntList):
            if is_last(total.args[1], negated):
                row_sums.drop_zero(total)
    for piece in _users(gradient, aten.slice.Tensor):
        for start, part in zip((0, width(parts[0])), parts, strict=True):
            is_part = len(piece.args) == 4 and is_last(piece.args[1], piece) and alike(piece.args[2], start)
            if is_part and alike(width(piece), width(part)):
                layouts.replace(piece, Inserter(piece).cast(part, piece.meta["val"].dtype))


def _users(node: fx.Node, op: Any) -> list[fx.Node]:
    """Those of one op, through any casts."""
    direct = [user for user in node.users if user.target is op]
    return direct + [each for user in node.users if is_float_cast(user) for each in _users(user, op)]
