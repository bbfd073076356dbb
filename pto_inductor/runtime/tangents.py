"""Spares a backward pass the zeros that stand for the gradient of a result that was not differentiated.

A model that returns its logits beside its loss would otherwise get a third tensor of their size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.autograd.function import FunctionCtx

from pto_inductor import cache
from pto_inductor.lowering.nodes import SYMBOLIC
from pto_inductor.runtime.stored_groupings import TRACE_DIGEST
from pto_inductor.scheduler.training.passes import drop_unread
from pto_inductor.scheduler.training.row_sums import drop_zero
from pto_inductor.torch_private import DisableAutocast, is_traceable_wrapper_subclass

Compiled = Callable[..., Any]
OPTIONAL = "pto_optional_tangents"  # in the `meta` of both passes' graphs


def may_go_without(backward: fx.GraphModule) -> bool:
    """Whether there is a loss among other results, and the sizes of those can be told without them."""
    tangents = [node.meta["val"] for node in _tangents(backward).values()]
    symbols = {symbol for each in tangents for size in _layout(each) for symbol in size.free_symbols}
    return {bool(each.dim()) for each in tangents} == {True, False} and symbols <= _symbols(backward).keys()


def unfilled(forward: Compiled, example_inputs: Sequence[Any]) -> Compiled:
    """Has autograd pass None for such a gradient. AOTAutograd could not take that apart as a subclass."""
    if any(map(is_traceable_wrapper_subclass, example_inputs)):
        return forward

    def run(*args: Any) -> Any:
        earlier = [getattr(each, "grad_fn", None) for each in args]
        results = forward(*args)
        for node in {getattr(each, "grad_fn", None) for each in results}.difference(earlier):
            if isinstance(node, FunctionCtx):
                node.set_materialize_grads(False)
        return results

    return run


class Backward:
    """A backward graph that is compiled for each set of gradients that are None."""

    def __init__(self, module: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], Compiled]) -> None:
        self._module, self._compile = module, compile_graph
        self._tangents, self._symbols = _tangents(module), _symbols(module)
        self._compiled: dict[tuple[int, ...], tuple[Compiled, set[int]]] = {}
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        absent = tuple(at for at in self._tangents if inputs[at] is None)
        if absent not in self._compiled:
            self._compiled[absent] = self._without(absent)
        run, unread = self._compiled[absent]
        for at in absent:
            inputs[at] = self._zeros(self._tangents[at].meta["val"], inputs, at not in unread)
        return run(inputs)

    def _without(self, absent: Sequence[int]) -> tuple[Compiled, set[int]]:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self._module.graph, {}))
        inputs = graph.find_nodes(op="placeholder")
        for at in absent:
            drop_zero(inputs[at])
        module = fx.GraphModule(self._module, graph)
        if TRACE_DIGEST in self._module.meta:
            module.meta[TRACE_DIGEST] = cache.digest(self._module.meta[TRACE_DIGEST], repr(absent))
        drop_unread(graph)
        with torch.no_grad(), DisableAutocast():
            return self._compile(module), {at for at in absent if not inputs[at].users}

    def _zeros(self, like: torch.Tensor, inputs: list[Any], is_read: bool) -> torch.Tensor:
        known = {
            symbol: inputs[at] if dim is None else inputs[at].shape[dim]
            for symbol, (at, dim) in self._symbols.items()
        }
        numbers = [int(size.xreplace(known)) for size in _layout(like)]
        shape, strides = numbers[: like.dim()], numbers[like.dim() :] if is_read else [0] * like.dim()
        zeros = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        return zeros.zero_() if is_read else zeros


def _tangents(module: fx.GraphModule) -> dict[int, fx.Node]:
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return {at: node for at, node in inputs if node.name.startswith("tangents")}


def _layout(tensor: torch.Tensor) -> list[sympy.Expr]:
    return [_expression(size) for size in (*tensor.shape, *tensor.stride())]


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.Integer(size)


def _symbols(module: fx.GraphModule) -> dict[sympy.Symbol, tuple[int, int | None]]:
    """For each that a saved number or tensor gives: which input, and which of its dimensions if any."""
    found: dict[sympy.Symbol, tuple[int, int | None]] = {}
    tangents = _tangents(module)
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt):
            found[_expression(example)] = at, None
        elif isinstance(example, torch.Tensor) and at not in tangents:
            found |= {_expression(size): (at, dim) for dim, size in enumerate(example.shape)}
    return {symbol: place for symbol, place in found.items() if symbol.is_Symbol}
