"""Moves the scale of a gradient into the matmuls that read it, as a LoRA adapter's two do.

The frozen matmul reads the gradient as it is, so the scaled one would be a second tensor of that size.
"""

from __future__ import annotations

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import base_of
from pto_inductor.scheduler.training.passes import is_backward, readers_of, with_aliases
from pto_inductor.scheduler.training.tensors import MATMULS, elements, has_rows, is_float_cast, layout
from pto_inductor.torch_private import free_unbacked_symbols

aten = torch.ops.aten


def move_into_matmuls(graph: fx.Graph) -> None:
    for scaled in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        gradient, scale = scaled.args
        if isinstance(gradient, fx.Node) and isinstance(scale, int | float) and scale and _is_spare(scaled):
            for matmul in readers_of(scaled):
                insert, right = Inserter(matmul), matmul.args[1]
                unread = insert(aten.slice.Tensor, right, 0, 0, 1)  # any addend of a shape that broadcasts
                insert.replace_anchor(insert(aten.addmm.default, unread, *matmul.args, beta=0, alpha=scale))
            scaled.replace_all_uses_with(gradient)


def _is_spare(scaled: fx.Node) -> bool:
    """Whether only bare matmuls read it, once each, and its source is stored for another matmul anyway."""
    source = scaled.all_input_nodes[0]
    if not (is_backward(scaled) and has_rows(scaled)) or layout(source.meta["val"]) != layout(
        scaled.meta["val"]
    ):
        return False
    is_returned = any(user.op == "output" for view in with_aliases([scaled]) for user in view.users)
    if is_returned or free_unbacked_symbols(scaled.meta["val"]):
        return False
    for reader in readers_of(scaled):
        if reader.target is not aten.mm.default or not elements(reader):
            return False
        if sum(base_of(each) is not scaled for each in reader.all_input_nodes) != 1:
            return False
    alike = [source, *(source.all_input_nodes if is_float_cast(source) else ())]
    return any(reader.target in MATMULS for each in alike for reader in readers_of(base_of(each)))
