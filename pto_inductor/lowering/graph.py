"""Lowers a whole ATen graph to the fusion IR."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import fx

from pto_inductor.lowering import rules
from pto_inductor.lowering.nodes import SYMBOLIC, is_size_query, op_name
from pto_inductor.lowering.sizes import Size, plain, without_exact_divisions
from pto_inductor.lowering.values import Opaque, Unsupported, Value
from pto_inductor.torch_private import (
    OperatorBase,
    OpOverload,
    free_unbacked_symbols,
    symbol_hint,
    unset_fake_temporarily,
)

_CHIP_LACKS = dict.fromkeys(("sin", "cos", "tan"), "the chip has no instruction for it") | dict.fromkeys(
    ("_int_mm", "_scaled_mm", "_scaled_mm_v2", "_weight_int8pack_mm"),
    "int8, fp8 and MX matmuls are left to hand-written kernels",
)


class Graph:
    """The values of an ATen graph, each after its sources."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.position = {node: position for position, node in enumerate(module.graph.nodes)}
        self.values: list[Value] = []
        self.value_of: dict[
            fx.Node, Value
        ] = {}  # lowered nodes with several results are found by their items
        self._hints: dict[sympy.Symbol, int] = {}
        for node in module.graph.nodes:
            if node not in self.value_of:
                self._add_node(node)

    def size(self, size: Any) -> Size:
        """A traced number as an int, a float or a SymPy expression."""
        if not isinstance(size, SYMBOLIC):
            return size
        expression = size.node.expr
        if isinstance(size, torch.SymInt):
            expression = without_exact_divisions(size.node.shape_env.simplify(expression))
        for symbol in expression.free_symbols - self._hints.keys():
            self._hints[symbol] = symbol_hint(size.node.shape_env, symbol)
        return plain(expression) if isinstance(size, torch.SymInt) else expression

    def hint(self, size: Size) -> int:
        """What a size was when the graph was traced. Good for estimates only."""
        return size if isinstance(size, int) else int(size.xreplace(self._hints))

    def _add_node(self, node: fx.Node) -> None:
        try:
            results = self._lower(node)
        except Unsupported as refusal:
            reads = () if is_size_query(node) else tuple(self._values_read(node))
            results = {node: Opaque((), torch.bool, reads, reason=str(refusal) or None)}
        for result, value in results.items():
            value.node, self.value_of[result] = result, value
            example = result.meta.get("val")
            if isinstance(example, torch.Tensor) and example.layout == torch.strided:
                value.shape, value.dtype = tuple(map(self.size, example.shape)), example.dtype
                value.strides = tuple(map(self.size, example.stride()))
        for value in results.values():
            self._add_value(value, node)

    def _values_read(self, node: fx.Node) -> Iterable[Value]:
        return (self.value_of[each] for each in node.all_input_nodes)

    def _add_value(self, value: Value, origin: fx.Node) -> None:
        if value.order < 0:
            for source in value.sources:
                self._add_value(source, origin)
                source.users.append(value)
            value.origin, value.order = origin, len(self.values)
            self.values.append(value)

    def _lower(self, node: fx.Node) -> dict[fx.Node, Value]:
        example: Any = node.meta.get("val")
        if node.op == "get_attr":
            return {node: self._constant(node)}
        if not isinstance(node.target, OperatorBase):
            raise Unsupported
        name = op_name(node)
        if name not in rules.RULES or not isinstance(node.target, OpOverload):
            raise Unsupported(_CHIP_LACKS.get(name, "generated kernels have no form of this op"))
        self._check_tensors(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._argument)
        if isinstance(example, torch.Tensor):
            return {node: rules.RULES[name](self._result(node, example), *args, **kwargs)}

        values = rules.RULES[name]([self._result(node, each) for each in example], *args, **kwargs)
        picks = [user.args[1] if user.target is operator.getitem else None for user in node.users]
        if None in picks or len(set(picks)) < len(picks) or any(values[pick] is None for pick in picks):
            raise Unsupported("one of its results has no fused form")
        return {user: values[user.args[1]] for user in node.users}

    def _constant(self, node: fx.Node) -> Value:
        tensor = operator.attrgetter(str(node.target))(self.module)
        if (
            type(tensor) is not torch.Tensor
            or tensor.dim()
            or tensor.device.type != "cpu"
            or tensor.is_complex()
        ):
            raise Unsupported
        with unset_fake_temporarily():
            return rules.constant(rules.Result((), tensor.dtype, 0), tensor.item())

    def _check_tensors(self, node: fx.Node) -> None:
        results = _tensors(node.meta.get("val"))
        operands = [tensor for each in node.all_input_nodes for tensor in _tensors(each.meta.get("val"))]
        if not results or any(
            tensor.layout != torch.strided or tensor.is_nested for tensor in results + operands
        ):
            raise Unsupported("it works on something other than dense tensors")
        if any(free_unbacked_symbols(each.meta.get("val")) for each in (node, *node.all_input_nodes)):
            raise Unsupported("its sizes or numbers depend on data")
        if any(self.size(size) == 0 for each in results + operands for size in each.shape):
            raise Unsupported("a tensor is empty")
        if any(
            tensor.device != results[0].device and (tensor.dim() or not tensor.is_cpu) for tensor in operands
        ):
            raise Unsupported("it moves data between devices")

    def _argument(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            return self.value_of[node]
        if not isinstance(example, torch.SymInt | torch.SymFloat | int | float):
            raise Unsupported("one of its arguments is neither a tensor nor a number")
        return self.size(example)

    def _result(self, node: fx.Node, example: torch.Tensor | None) -> rules.Result | None:
        if example is None:
            return None
        offset = 0
        if node.target.is_view:  # type: ignore[union-attr]
            start = node.all_input_nodes[0].meta["val"].storage_offset()
            offset = plain(self.size(example.storage_offset()) - self.size(start))
        return rules.Result(tuple(map(self.size, example.shape)), example.dtype, offset)


def _tensors(example: Any) -> list[torch.Tensor]:
    return [
        each
        for each in (example if isinstance(example, tuple | list) else [example])
        if torch.is_tensor(each)
    ]
