"""Undoes a detour through unsigned codes: `(a + 128) @ b - 128 * b.sum(0)` is exactly `a @ b`.

torchao writes an int8 matmul that way on processors with VNNI. The cube has no product of uint8 and int8,
and the sum would be a second pass over the weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter

aten = torch.ops.aten
_SHIFT = 128


def restore_signed_codes(graph: fx.Graph) -> None:
    for product in graph.find_nodes(op="call_function", target=aten._int_mm.default):
        shifted, weights = product.args
        if (codes := _signed(shifted)) is None:
            continue
        for reader in [each for each in product.users if _takes_the_shift_off(each, product, weights)]:
            insert = Inserter(reader)
            insert.replace_anchor(insert(aten._int_mm.default, codes, weights))


def _signed(shifted: Any) -> fx.Node | None:
    """The int8 `a` of `(a.int() + 128).byte()`."""
    if shifted.meta["val"].dtype != torch.uint8:
        return None
    return _cast_from(_ahead_of_shift(_cast_from(shifted, torch.int32), aten.add.Tensor), torch.int8)


def _takes_the_shift_off(node: fx.Node, product: fx.Node, weights: Any) -> bool:
    if node.target is not aten.sub.Tensor or node.args[0] is not product or node.kwargs:
        return False
    sums = _ahead_of_shift(node.args[1], aten.mul.Tensor)
    return sums is not None and sums.target is aten.sum.dim_IntList and sums.args[:2] == (weights, [0])


def _ahead_of_shift(node: Any, op: Any) -> fx.Node | None:
    """The `x` of `op(x, 128)` in int32."""
    if not isinstance(node, fx.Node) or node.target is not op or node.args[1] != _SHIFT or node.kwargs:
        return None
    first = node.all_input_nodes[0]
    return first if first.meta["val"].dtype == node.meta["val"].dtype == torch.int32 else None


def _cast_from(node: Any, dtype: torch.dtype) -> fx.Node | None:
    """The tensor of `dtype` that `node` is a cast of."""
    if node is None or node.target is not aten._to_copy.default:
        return None
    source, result = node.args[0].meta["val"], node.meta["val"]
    return node.args[0] if source.dtype == dtype and source.device == result.device else None
