"""Atomics on global memory, and reads of the descriptor of a list of tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.expressions import scalar_value
from pto_inductor.targets.sim.memory import Tensor
from pto_inductor.targets.sim.numerics import scalar_as
from pto_inductor.targets.sim.ops.scalar import element
from pto_inductor.targets.sim.pipes import Lane, Site


def atomic(op: Op) -> Run:
    meaning = op.record.meaning
    assert meaning

    def run(core: Core, tensor: Tensor, offset: int, **operands: Any) -> None:
        region = element(tensor, offset)
        numbers = [scalar_as(value, tensor.dtype) for value in operands.values()]

        def update(old: np.ndarray) -> np.ndarray:
            core.results = (scalar_value(old.item(), tensor.dtype),)
            return np.full((1, 1), meaning(old, *numbers), old.dtype)

        def action(lane: Lane, site: Site) -> None:
            if core.checker and op.results:
                core.checker.poison.require_defined(region, site)
            # The checker takes an update of global memory in place as atomic.
            core.perform(lane, site, region, update, (region,), _unpoisoned)

        core.issue(action)

    return run


def _unpoisoned(_: object, codes: np.ndarray) -> np.ndarray:
    return np.zeros_like(codes)


def listed(op: Op) -> Run:
    """The launch has turned the addresses into offsets from the descriptor."""

    def run(core: Core, x: Tensor, i: int, axis: int | None = None) -> None:
        def word(index: int) -> int:
            return int(element(x._replace(dtype=DType.INT64), index).read().item())

        count, rank = divmod(word(1), 2**32)
        if not 0 <= i < count:
            raise BoundsError(f"the list `{x.argument.name}` has {count} tensors, and so no tensor {i}")
        if axis is not None and not 0 <= axis < rank:
            message = f"the list `{x.argument.name}` describes {rank} axes, and so no axis {axis}"
            raise BoundsError(message, hint="pass the shapes to pl.make_list_tensor_desc")
        core.results = (word(word(0) // 8 + i if axis is None else 2 + i * (1 + rank) + axis),)

    return run


EXECUTORS = {"atomic": atomic, "dynamic_input_ptr": listed, "dynamic_input_dim": listed}
