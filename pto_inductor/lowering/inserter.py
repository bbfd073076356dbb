"""Edits a traced graph, keeping the sizes and strides of every node known."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from pto_inductor.torch_private import enable_python_dispatcher, is_contiguous_or_false

aten = torch.ops.aten


class Inserter:
    """Adds nodes just before another, and as part of the same pass."""

    def __init__(self, anchor: fx.Node) -> None:
        self.anchor = anchor
        self.added: list[fx.Node] = []
        example = anchor.meta["val"]
        self._fake_mode = (example[0] if isinstance(example, list | tuple) else example).fake_mode

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(op, args, kwargs)
        examples, keywords = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with self._fake_mode, enable_python_dispatcher():
            example = op(*examples, **keywords)
        node.meta = {**self.anchor.meta, "val": example}
        node.meta.pop("tensor_meta", None)
        self.added.append(node)
        return node

    def cast(self, node: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
        return node if node.meta["val"].dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def size(self, node: fx.Node, dim: int) -> fx.Node | int:
        size = node.meta["val"].shape[dim]
        if isinstance(size, int):
            return size
        if node is self.anchor:  # it comes later, but its first operand has each of its sizes
            node = node.all_input_nodes[0]
            dim = [str(each) for each in node.meta["val"].shape].index(str(size))
        return self(aten.sym_size.int, node, dim)

    def shape(self, node: fx.Node) -> list[fx.Node | int]:
        return [self.size(node, dim) for dim in range(node.meta["val"].dim())]

    def reshape(self, node: fx.Node, shape: list[fx.Node | int]) -> fx.Node:
        dense = self(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self(aten.view.default, dense, shape)

    def view_as(self, node: fx.Node, like: fx.Node) -> fx.Node:
        return self.reshape(node, self.shape(like))

    def replace_anchor(self, node: fx.Node) -> None:
        """The anchor is an op whose result is always contiguous, such as a softmax, a sum or a matmul."""
        node = self.cast(node, self.anchor.meta["val"].dtype)
        if not is_contiguous_or_false(node.meta["val"]):
            node = self(aten.clone.default, node, memory_format=torch.contiguous_format)
        self.anchor.replace_all_uses_with(node)
        self.anchor.graph.erase_node(self.anchor)
