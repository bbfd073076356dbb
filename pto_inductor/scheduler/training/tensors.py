"""Questions about the tensor that a node gives. None of them adds a guard."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering import formulas
from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.nodes import op_name
from pto_inductor.torch_private import optimization_hint, statically_known_true

aten = torch.ops.aten
CAST = aten._to_copy.default
MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)


def is_dense(node: Any) -> bool:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(example, torch.Tensor) and example.layout == torch.strided


def has_rows(node: fx.Node) -> bool:
    """Whether it holds floats of a kernel's type, in rows of more than one."""
    if not is_dense(node) or node.meta["val"].dtype not in KERNEL_FLOATS:
        return False
    return node.meta["val"].dim() > 0 and elements(node) > 0 and optimization_hint(width(node)) > 1


def is_elementwise(node: fx.Node) -> bool:
    """Whether a kernel computes each element from those at the same place, or at one other."""
    name = op_name(node)
    if node.op != "call_function" or not is_dense(node):
        return False
    if node.target is CAST:
        return node.meta["val"].device == node.all_input_nodes[0].meta["val"].device
    return name in formulas.NAMES or name in ("clone", "convert_element_type")


def is_float_cast(node: fx.Node) -> bool:
    if node.target is not CAST or not is_elementwise(node):
        return False
    return all(each.meta["val"].dtype in KERNEL_FLOATS for each in (node, node.all_input_nodes[0]))


def is_last(dims: Any, node: fx.Node) -> bool:
    """Whether `dims`, a number or a list, names just the last dimension of `node`."""
    rank = node.meta["val"].dim()
    return [dim % rank for dim in (dims if isinstance(dims, list | tuple) else [dims])] == [rank - 1]


def width(node: fx.Node) -> Any:
    return node.meta["val"].shape[-1]


def alike(a: Any, b: Any) -> bool:
    """Of sizes, or nodes that give sizes."""
    a, b = (each.meta["val"] if isinstance(each, fx.Node) else each for each in (a, b))
    return statically_known_true(a == b)


def same_shape(a: fx.Node, b: fx.Node) -> bool:
    first, second = a.meta["val"].shape, b.meta["val"].shape
    return len(first) == len(second) and all(map(alike, first, second))


def elements(node: fx.Node) -> int:
    """At the traced sizes."""
    return math.prod(map(optimization_hint, node.meta["val"].shape))


def size_in_bytes(node: fx.Node) -> int:
    return elements(node) * node.meta["val"].itemsize


def layout(example: Any) -> str:
    """Of a traced tensor, or of several."""
    tensors = example if isinstance(example, list | tuple) else [example]
    return str([(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in tensors if x is not None])
