"""The scalars that a vector function takes from its caller."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Apply, Array, Assign, Element, Op, Var, VectorFunction, walk
from pto_inductor.ir.rewrite import scalars_in, variables_read
from pto_inductor.targets.sim.vector.dependences import effects_of_all, slice_for

Input = Var | Array | Apply
# The scalar operands of these ops only end up in the lanes of a register.
_LANE_FILLERS = ("vf.lanewise", "vf.accumulate", "vf.compare", "vf.full", "vf.arange", "vf.muls_cast")


def _index_calls(value: Any) -> Iterator[Apply]:
    for scalar in scalars_in(value):
        if isinstance(scalar, Apply):
            yield from _index_calls(scalar.args) if scalar.args else (scalar,)
        elif isinstance(scalar, Element):
            yield from _index_calls(scalar.index)


def inputs_of(function: VectorFunction) -> tuple[Input, ...]:
    """What a function reads of its caller: variables, arrays, and calls such as `get_block_idx()`."""
    outer = effects_of_all(function.body).reads
    found: list[Input] = []
    for node in walk(function.body):
        found += (variable for variable in variables_read(node) if variable.name in outer)
        found += _index_calls(tuple((node.operands if isinstance(node, Op) else vars(node)).values()))
    return tuple(dict.fromkeys(found))


def bind_inputs(inputs: Sequence[Input], values: Sequence[Any]) -> dict[Any, Any]:
    """The values as `scalars.evaluator` reads them."""
    return {
        source if isinstance(source, Apply) else source.name: np.array(value, source.dtype.numpy)[()]
        for source, value in zip(inputs, values, strict=True)
    }


def steering_names(function: VectorFunction) -> set[str]:
    """The variables on which an address, a mask's length, a loop or a branch depends."""
    names = {
        variable.name
        for node in walk(function.body)
        if not (isinstance(node, Assign) or (isinstance(node, Op) and node.record.form in _LANE_FILLERS))
        for variable in variables_read(node)
    }
    slice_for(function.body, names)
    return names
