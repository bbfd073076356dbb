"""The state of the threads of one launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pto_inductor.chip import WARP_SIZE
from pto_inductor.ir.nodes import Apply, Array, TensorRef, TileRef, Var
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.regions import Shape, round_up

if TYPE_CHECKING:
    from pto_inductor.targets.sim.simt.watch import Watch

Mask = np.ndarray  # which threads take part
Step = Callable[["Threads", Mask], Mask]  # runs a statement, and gives the threads that go on to the next


@dataclass
class Rows:
    """An array of which each thread has its own."""

    items: np.ndarray

    def take(self, index: Any, mode: str) -> np.ndarray:
        return self.items[np.arange(len(self.items)), np.clip(index, 0, self.items.shape[1] - 1)]


class Threads:
    """A variable holds one value for all threads, or one for each. The last warp is filled with idle ones."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        containers: Mapping[TileRef | TensorRef, Any],
        valid: Mapping[TileRef, Shape],
    ) -> None:
        self.count = math.prod(shape)
        self.width = round_up(self.count, WARP_SIZE)
        numbers = np.arange(self.width, dtype=np.uint32)
        self.everyone: Mask = numbers < self.count
        self.nobody: Mask = np.zeros(self.width, bool)
        self.containers = containers
        self.valid = valid
        self.values: dict[Any, Any] = {
            Apply(f"thread_idx_{name}", (), DType.UINT32): numbers // math.prod(shape[:axis]) % shape[axis]
            for axis, name in enumerate("xyz")
        }
        self.jumped: dict[str, Mask] = {}  # by `break` and by `continue`, in the innermost loop's turn
        self.changes = 0  # how many writes have changed memory or an array
        self.watch: Watch | None = None

    def each(self, value: Any) -> np.ndarray:
        return value if np.ndim(value) else np.full(self.width, value)

    def assign(self, variable: Var, value: Any, active: Mask) -> None:
        if np.count_nonzero(active) < self.count:
            value = np.where(active, value, self.values.get(variable.name, variable.dtype.numpy.type(0)))
        self.values[variable.name] = value

    def scatter(self, variable: Var, values: np.ndarray, active: Mask) -> None:
        """Assigns `values`, of which there is one for each active thread."""
        spread = np.zeros(self.width, variable.dtype.numpy)
        spread[active] = values
        self.assign(variable, spread, active)

    def rows(self, array: Array) -> Rows:
        if array.name not in self.values:
            self.values[array.name] = Rows(np.zeros((self.width, array.length), array.dtype.numpy))
        return self.values[array.name]
