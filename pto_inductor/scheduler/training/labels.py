"""The gradient of picking one logit from each row, which is 0 elsewhere, and the sums of such rows."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import base_of, op_name
from pto_inductor.lowering.scores import keeps_rows
from pto_inductor.scheduler.training.passes import is_backward, readers_of
from pto_inductor.scheduler.training.planes import Plane
from pto_inductor.scheduler.training.row_sums import is_zeros
from pto_inductor.scheduler.training.tensors import (
    alike,
    is_dense,
    is_elementwise,
    is_last,
    same_shape,
    width,
)

aten = torch.ops.aten
_SCATTERS = (aten.scatter_add.default, aten.scatter.src)
_ONE_PER_ROW = "pto_one_per_row"


def compare_in_place_of_scattering(plane: Plane) -> None:
    """Autograd scatters the gradient of `gather` or `max` into zeros, which would be stored."""
    for pick in plane.reductions:
        indices = [pick.args[2]] if op_name(pick) == "gather" else []
        indices += [user for user in pick.users if user.target is operator.getitem and user.args[1] == 1]
        for reader in {each for index in indices for each in readers_of(base_of(index))}:  # type: ignore[arg-type]
            if reader.target in _SCATTERS and is_backward(reader) and _fills_one_per_row(reader):
                _, _, index, values = reader.args
                insert = Inserter(reader)
                example = reader.meta["val"]
                count = insert.size(pick.all_input_nodes[0], -1)
                columns = insert(aten.arange.default, count, device=example.device)
                zero = insert(aten.scalar_tensor.default, 0, dtype=example.dtype, device=example.device)
                chosen = insert(aten.where.self, insert(aten.eq.Tensor, columns, index), values, zero)
                if same_shape(chosen, reader):
                    chosen.meta[_ONE_PER_ROW] = True
                    insert.replace_anchor(chosen)


def _fills_one_per_row(scatter: Any) -> bool:
    target, dim, index, values = scatter.args
    return is_zeros(target) and is_last(dim, scatter) and alike(width(index), 1) and same_shape(index, values)


def row_total(gradient: fx.Node, dim: Any, backward: Inserter) -> fx.Node:
    """The sum along the last dimension, in fp32. Most terms of a loss's gradient need no pass for it."""
    sources = gradient.all_input_nodes
    if _is_one_per_row(gradient):
        return backward.cast(sources[1])
    if _is_level(gradient):
        first = backward.cast(backward(aten.slice.Tensor, gradient, -1, 0, 1))
        return backward(aten.mul.Tensor, first, backward.size(gradient, -1))
    if keeps_rows(gradient):
        total = row_total(sources[0], -1, backward)
        return (
            total
            if same_shape(gradient, sources[0])
            else backward.reshape(total, [*backward.shape(gradient)[:-1], 1])
        )
    is_sum = gradient.target is aten.add.Tensor and not gradient.kwargs and len(sources) == 2
    if is_sum and all(is_dense(each) and same_shape(each, gradient) for each in sources):
        return backward(aten.add.Tensor, *(row_total(each, -1, backward) for each in sources))
    return backward(aten.sum.dim_IntList, backward.cast(gradient), [dim], True)


def _is_one_per_row(node: fx.Node) -> bool:
    """Ours, or the last step of our decomposition of `nll_loss_backward`."""
    is_of_nll = node.target is aten.where.self and "nll_loss_backward" in str(node.meta.get("original_aten"))
    return is_of_nll or _ONE_PER_ROW in node.meta


def _is_level(node: fx.Node) -> bool:
    """Whether all of a row is one number."""
    if not is_dense(node) or not node.meta["val"].dim() or alike(width(node), 1):
        return True
    if node.target is aten.expand.default or is_elementwise(node):
        return all(map(_is_level, node.all_input_nodes))
    return False
