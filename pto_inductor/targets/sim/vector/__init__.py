"""Runs vector functions, byte for byte."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Apply, Array, Element, For, Op, Var, VectorFunction, walk
from pto_inductor.ir.ops.vf.addressing import resolve_addresses
from pto_inductor.ir.rewrite import scalars_in, variables_read
from pto_inductor.targets.sim.vector import hazards
from pto_inductor.targets.sim.vector.control import compile_body
from pto_inductor.targets.sim.vector.dependences import effects_of_all
from pto_inductor.targets.sim.vector.frame import CoreState, Frame, Unbatchable, identity
from pto_inductor.targets.sim.vector.hazards import Footprint, Ranges

__all__ = ["CompiledFunction", "CoreState", "bind_inputs", "compile_function", "inputs_of"]

REMEMBERED_FOOTPRINTS = 256


def _index_calls(value: Any) -> Iterator[Apply]:
    for scalar in scalars_in(value):
        if isinstance(scalar, Apply):
            yield from _index_calls(scalar.args) if scalar.args else (scalar,)
        elif isinstance(scalar, Element):
            yield from _index_calls(scalar.index)


def inputs_of(function: VectorFunction) -> tuple[Var | Array | Apply, ...]:
    """What a function reads of its caller: variables, arrays, and calls such as `get_block_idx()`."""
    outer = effects_of_all(function.body).reads
    found: list[Var | Array | Apply] = []
    for node in walk(function.body):
        found += (variable for variable in variables_read(node) if variable.name in outer)
        found += _index_calls(tuple((node.operands if isinstance(node, Op) else vars(node)).values()))
    return tuple(dict.fromkeys(found))


def bind_inputs(inputs: tuple[Var | Array | Apply, ...], values: tuple[Any, ...]) -> dict[Any, Any]:
    """The values as `scalars.evaluator` reads them."""
    return {
        source if isinstance(source, Apply) else source.name: np.array(value, source.dtype.numpy)[()]
        for source, value in zip(inputs, values, strict=True)
    }


class CompiledFunction:
    """A vector function, ready to be called many times.

    A loop runs as a batch until that proves wrong: its control flow differs between iterations, or one
    iteration touches bytes that another wrote. The call is then undone, and that loop stays in order.
    """

    def __init__(self, function: VectorFunction, batch: bool = True) -> None:
        function = resolve_addresses(function)
        self.inputs = inputs_of(function)
        self._body = compile_body(function.body, itertools.count())
        self._loops = {identity(node) for node in walk(function.body) if isinstance(node, For)}
        self.in_order = set() if batch else set(self._loops)
        self._footprints: dict[Hashable, Footprint] = {}

    def run(
        self, ub: np.ndarray, poison: np.ndarray | None, state: CoreState, *inputs: Any
    ) -> tuple[Ranges, Ranges]:
        """Gives the bytes read and written. Only with the checker's `poison` is `mem_bar` demanded."""
        memories = [memory for memory in (ub, poison) if memory is not None]
        saved, appended = [memory.copy() for memory in memories if self._loops], state.appended
        while True:
            try:
                footprint = self._attempt(
                    Frame(ub, poison, state, self.in_order, bind_inputs(self.inputs, inputs))
                )
            except Unbatchable as refusal:
                self.in_order.add(identity(refusal.loop))
                for memory, before in zip(memories, saved, strict=True):
                    memory[:] = before
                state.appended = appended
                continue
            if poison is not None:
                footprint.raise_race()
            return footprint.reads, footprint.writes

    def _attempt(self, frame: Frame) -> Footprint:
        with np.errstate(all="ignore"):
            self._body(frame)
        signature = hazards.signature(frame.accesses)
        footprint = self._footprints.get(signature)
        if footprint is None:
            if len(self._footprints) >= REMEMBERED_FOOTPRINTS:
                self._footprints.clear()
            footprint = self._footprints[signature] = hazards.analyse(frame.accesses)
        return footprint


compile_function = CompiledFunction
