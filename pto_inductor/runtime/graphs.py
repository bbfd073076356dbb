"""A compiled ATen graph. What is fused is decided anew for each bucket of its symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import sympy
import torch
from torch.autograd import forward_ad

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_in_memory
from pto_inductor.machine import Machine
from pto_inductor.options import Options
from pto_inductor.report import is_recording
from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.reporting import run_whole
from pto_inductor.runtime.stored_groupings import remembered
from pto_inductor.runtime.wrapper import find_symbols, write_wrapper
from pto_inductor.scheduler.recognition.cost import Costs
from pto_inductor.scheduler.recognition.fusion import Grouping
from pto_inductor.scheduler.recognition.joining import join_prologues
from pto_inductor.scheduler.recognition.sweep import group
from pto_inductor.scheduler.recognition.turning import turn_shared_operands
from pto_inductor.torch_private import dual_level, has_storage

Wrapper = Callable[[list[Any]], Any]


class CompiledGraph:
    """Takes its inputs as a list, which it empties so that they can be freed early."""

    def __init__(
        self, graph: Graph, machine: Machine, options: Options, failures: Failures, is_backward: bool
    ) -> None:
        self._graph, self._machine, self._options = graph, machine, options
        self._failures, self._is_backward = failures, is_backward
        self._boxed_call = True  # tells torch so
        self._sizes = _size_inputs(graph)
        self._by_choices: dict[Hashable, Wrapper] = {}
        self.traced = self._group({})  # at the sizes that the graph was traced with
        self._first = self._wrapper(self.traced)
        self._by_bucket = {_bucket([graph.hint(symbol) for symbol in self._sizes]): self._first}

    def __call__(self, inputs: list[Any]) -> Any:
        # Dynamo guards on the kinds of tensor that a forward graph takes, but not on their tangents.
        if (self._is_backward or dual_level() >= 0) and not all(map(_is_plain, inputs)):
            if is_recording():
                reason = "the memory of one of its inputs is not its value"
                return run_whole(self._graph.module, reason, self._options, inputs)
            self._graph.module.recompile()
            return self._graph.module(*inputs)
        if not self._sizes:
            return self._first(inputs)
        sizes = [inputs[at] if dim is None else inputs[at].shape[dim] for at, dim in self._sizes.values()]
        return (self._by_bucket.get(_bucket(sizes)) or self._for_new_bucket(sizes))(inputs)

    def _for_new_bucket(self, sizes: list[int]) -> Wrapper:
        try:
            wrapper = self._wrapper(self._group(dict(zip(self._sizes, sizes, strict=True))))
        except Exception as error:
            self._failures.excuse(error, "These sizes are fused as the first ones were.")
            wrapper = self._first
        return self._by_bucket.setdefault(_bucket(sizes), wrapper)

    def _group(self, symbols: Mapping[sympy.Symbol, int]) -> Grouping:
        bucket = _bucket([self._graph.hint(symbol, symbols) for symbol in self._sizes])
        named = sorted(zip(map(str, self._sizes), bucket, strict=True))
        return remembered(self._graph, tuple(named), lambda: self._group_anew(symbols))

    def _group_anew(self, symbols: Mapping[sympy.Symbol, int]) -> Grouping:
        costs = Costs(self._graph, self._machine, symbols, self._options)
        grouping = group(costs)
        join_prologues(grouping, costs)
        turn_shared_operands(grouping, costs)
        return grouping

    def _wrapper(self, grouping: Grouping) -> Wrapper:
        """Buckets that come to the same choices share a wrapper."""
        fused = frozenset((value, fusion.form) for value, fusion in grouping.kernels.items())
        choices = fused, frozenset(grouping.unfused.items())
        if choices not in self._by_choices:
            self._by_choices[choices] = write_wrapper(
                grouping, self._options, self._failures, self._is_backward
            )
        return self._by_choices[choices]


def _size_inputs(graph: Graph) -> dict[sympy.Symbol, tuple[int, int | None]]:
    """For each symbol of a tensor's shape, the input that gives it, and which of its dimensions if any."""
    in_shapes = {
        each for value in graph.values for size in value.shape for each in getattr(size, "free_symbols", ())
    }
    return {
        symbol: (graph.position[origin.node], origin.dim)
        for symbol, origin in find_symbols(graph).items()
        if symbol in in_shapes and origin.node.op == "placeholder" and origin.method != "stride"
    }


def _bucket(sizes: list[int]) -> tuple[int, ...]:
    """Each size goes by its power of four."""
    return tuple([(size.bit_length() + 1) // 2 for size in sizes])


def _is_plain(given: Any) -> bool:
    """Not a ZeroTensor, a negated view, a dual, or a batch under `vmap`."""
    if not isinstance(given, torch.Tensor) or given.layout != torch.strided:
        return True
    is_dual = dual_level() >= 0 and forward_ad.unpack_dual(given).tangent is not None
    return has_storage(given) and is_in_memory(given) and not is_dual
