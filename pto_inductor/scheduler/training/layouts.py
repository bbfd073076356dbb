"""Replaces a tensor by an equal one with other strides, which then change in all that follows from it."""

from __future__ import annotations

import heapq
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import is_alias, op_name
from pto_inductor.scheduler.training.tensors import MATMULS, RESHAPES, is_elementwise, layout
from pto_inductor.torch_private import enable_python_dispatcher

aten = torch.ops.aten
_TAKE_ANY_STRIDES = frozenset(
    {"sum", "mean", "amax", "cat", "slice_backward", "select_backward", "native_layer_norm_backward"}
)


def replace(old: fx.Node, new: fx.Node) -> bool:
    """Changes nothing, and says so, if the caller or an unknown op would see the other strides."""
    examples, copied = {old: new.meta["val"]}, []
    waiting = sorted(old.users) if layout(old.meta["val"]) != layout(new.meta["val"]) else []
    queued = set(waiting)
    while waiting:
        node = heapq.heappop(waiting)
        if node.target is aten.sym_size.int:
            continue
        if not _takes_any_strides(node):
            return False
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: examples.get(each, each.meta["val"]))
        op: Any = node.target
        with old.meta["val"].fake_mode, enable_python_dispatcher():
            if op in RESHAPES and args[0].reshape(args[1]).untyped_storage() is not args[0].untyped_storage():
                args = (args[0].clone(memory_format=torch.contiguous_format), args[1])
                copied.append(node)
            example = op(*args, **kwargs)
        if layout(example) != layout(node.meta["val"]):
            examples[node] = example
            for user in node.users.keys() - queued:
                queued.add(user)
                heapq.heappush(waiting, user)
    old.replace_all_uses_with(new)
    del examples[old]
    for node, example in examples.items():
        node.meta["val"] = example
        node.meta.pop("tensor_meta", None)
    for view in copied:
        view.update_arg(
            0, Inserter(view)(aten.clone.default, view.args[0], memory_format=torch.contiguous_format)
        )
    return True


def _takes_any_strides(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if is_alias(node):
        return node.target not in (aten.as_strided.default, aten.view.dtype, aten._reshape_alias.default)
    return is_elementwise(node) or node.target in MATMULS or op_name(node) in _TAKE_ANY_STRIDES
