"""Lowers a whole ATen graph to the fusion IR."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from pto_inductor.lowering import Refusal, rules
from pto_inductor.lowering.equalities import Equalities
from pto_inductor.lowering.expr import cast
from pto_inductor.lowering.nodes import (
    IN_PLACE,
    SYMBOLIC,
    has_effect,
    is_allocation,
    is_in_memory,
    is_size_query,
    op_name,
    writes_to,
)
from pto_inductor.lowering.pointwise import converted_to
from pto_inductor.lowering.sizes import Size, plain, without_exact_divisions
from pto_inductor.lowering.values import Opaque, Pointwise, Store, Value
from pto_inductor.lowering.verify import verify_values
from pto_inductor.torch_private import (
    OperatorBase,
    OpOverload,
    free_unbacked_symbols,
    symbol_hint,
    unset_fake_temporarily,
)

_CHIP_LACKS = dict.fromkeys(("sin", "cos", "tan"), "the chip has no instruction for it") | dict.fromkeys(
    ("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
    "its weights are packed in a layout of one device's own",
)


class Graph:
    """The values of an ATen graph, each after its sources."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.position = {node: position for position, node in enumerate(module.graph.nodes)}
        self.values: list[Value] = []
        # A lowered node with several results is found by the nodes that pick them.
        self.value_of: dict[fx.Node, Value] = {}
        self._shape_env: Any = None
        given = [
            each
            for node in self.position
            if node.op == "placeholder"
            for each in _sizes_in(node.meta.get("val"))
        ]
        guards = [each.expr for each in given[0].node.shape_env.guards] if given else []
        known = {self.traced_size(each) for each in given}
        self._equalities = Equalities((given[0].node.shape_env.replace(each) for each in guards), known)
        for node in module.graph.nodes:
            if node not in self.value_of:
                self._add_node(node)
        verify_values(self.values)

    def size(self, size: Any) -> Size:
        """A traced number as an int, a float or a SymPy expression. Equal sizes are spelled alike."""
        found = self.traced_size(size)
        is_symbolic = isinstance(size, torch.SymInt) and not isinstance(found, int)
        return plain(self._equalities.spelling(found)) if is_symbolic else found

    def traced_size(self, size: Any) -> Size:
        if not isinstance(size, SYMBOLIC):
            return size
        expression = size.node.expr
        if isinstance(size, torch.SymInt):
            expression = without_exact_divisions(size.node.shape_env.simplify(expression))
        self._shape_env = size.node.shape_env
        return plain(expression) if isinstance(size, torch.SymInt) else expression

    def hint(self, size: Size, seen: Mapping[sympy.Symbol, int] = {}) -> int:
        """What a size is with the symbols as `seen`, or else as they were traced. Good for estimates only."""
        if isinstance(size, int):
            return size
        values = {each: seen.get(each) or symbol_hint(self._shape_env, each) for each in size.free_symbols}
        return int(size.xreplace(values))

    def constant(self, value: Value) -> torch.Tensor | None:
        """The tensor that a value holds, if the program spells it out."""
        node = value.node
        while node and op_name(node) in ("lift_fresh_copy", "_to_copy"):  # perhaps to another device
            writes, node = writes_to(node), node.all_input_nodes[0]
            if writes or node.meta["val"].dtype != value.dtype:
                return None
        if node is None or node.op != "get_attr":
            return None
        tensor = operator.attrgetter(str(node.target))(self.module)
        return tensor if type(tensor) is torch.Tensor and not tensor.is_meta else None

    def _add_node(self, node: fx.Node) -> None:
        try:
            results = self._lower(node)
        except Refusal as refusal:
            reads = () if is_size_query(node) or is_allocation(node) else tuple(self._values_read(node))
            results = {node: Opaque((), torch.bool, reads, reason=str(refusal) or None)}
        for result, value in results.items():
            value.node, self.value_of[result] = result, value
            example = result.meta.get("val")
            if (
                isinstance(example, torch.Tensor)
                and example.layout == torch.strided
                and not isinstance(value, Store)
            ):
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
            raise Refusal
        if getattr(next(iter(node.args), None), "namespace", None) == "pto":
            raise Refusal  # it wraps the launch of a hand-written kernel, which reports itself
        name = op_name(node)
        is_write_back = name.endswith("_") and has_effect(node) and IN_PLACE not in node.meta
        if name not in rules.RULES or not isinstance(node.target, OpOverload) or is_write_back:
            raise Refusal(_CHIP_LACKS.get(name, "generated kernels have no form of this op"))
        self._check_tensors(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._argument)
        if isinstance(example, torch.Tensor):
            return {node: _typed(rules.RULES[name](self._result(node, example), *args, **kwargs), example)}

        values = rules.RULES[name]([self._result(node, each) for each in example], *args, **kwargs)
        picks = [user.args[1] if user.target is operator.getitem else None for user in node.users]
        if None in picks or len(set(picks)) < len(picks) or any(values[pick] is None for pick in picks):
            raise Refusal("one of its results has no fused form")
        return {user: _typed(values[user.args[1]], user.meta["val"]) for user in node.users}

    def _constant(self, node: fx.Node) -> Value:
        tensor = operator.attrgetter(str(node.target))(self.module)
        if (
            type(tensor) is not torch.Tensor
            or tensor.dim()
            or tensor.device.type != "cpu"
            or tensor.is_complex()
        ):
            raise Refusal
        with unset_fake_temporarily():
            return rules.constant(rules.Result((), tensor.dtype, 0), tensor.item())

    def _check_tensors(self, node: fx.Node) -> None:
        results = _tensors(node.meta.get("val"))
        picked = [
            each
            for user in node.users
            if user.target is operator.getitem
            for each in _tensors(user.meta.get("val"))
        ]
        operands = [tensor for each in node.all_input_nodes for tensor in _tensors(each.meta.get("val"))]
        if not results or any(
            tensor.layout != torch.strided or tensor.is_nested for tensor in results + operands
        ):
            raise Refusal("it works on something other than dense tensors")
        if not all(map(is_in_memory, results + operands)):
            raise Refusal("a tensor's memory is not its value")
        if any(free_unbacked_symbols(each.meta.get("val")) for each in (node, *node.all_input_nodes)):
            raise Refusal("its sizes or numbers depend on data")
        if any(self.size(size) == 0 for each in (picked or results) + operands for size in each.shape):
            raise Refusal("a tensor is empty")
        if any(
            tensor.device != results[0].device and (tensor.dim() or not tensor.is_cpu) for tensor in operands
        ):
            raise Refusal("it moves data between devices")

    def _argument(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            return self.value_of[node]
        if not isinstance(example, torch.SymInt | torch.SymFloat | int | float):
            raise Refusal("one of its arguments is neither a tensor nor a number")
        return self.size(example)

    def _result(self, node: fx.Node, example: torch.Tensor | None) -> rules.Result | None:
        if example is None:
            return None
        offset = 0
        if node.target.is_view:  # type: ignore[union-attr]
            start = node.all_input_nodes[0].meta["val"].storage_offset()
            offset = plain(self.size(example.storage_offset()) - self.size(start))
        return rules.Result(tuple(map(self.size, example.shape)), example.dtype, offset)


def _typed(value: Value, example: torch.Tensor) -> Value:
    """An op of several steps computes in fp32, and rounds only its result."""
    if value.dtype == example.dtype:
        return value
    if isinstance(value, Pointwise):
        return Pointwise(value.shape, example.dtype, value.sources, cast(value.formula, example.dtype))
    return converted_to(value, example.dtype)


def _sizes_in(example: Any) -> list[torch.SymInt]:
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return [each for each in (example.shape if is_dense else [example]) if isinstance(each, torch.SymInt)]


def _tensors(example: Any) -> list[torch.Tensor]:
    return [
        each
        for each in (example if isinstance(example, tuple | list) else [example])
        if torch.is_tensor(each)
    ]
