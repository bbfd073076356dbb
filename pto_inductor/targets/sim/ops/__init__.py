"""How each form of op runs.

An executor takes an `Op` and returns `run(core, **operands)`, which issues one instruction on that core.
Its operands are the run-time values: a `Tile`, a `Tensor`, a number or a tuple of numbers.
"""

from collections.abc import Callable

from pto_inductor.ir.nodes import Op
from pto_inductor.targets.sim.ops import (
    control,
    copies,
    global_scalars,
    matmul,
    moves,
    scalar,
    shuffles,
    sync,
    tilewise,
)
from pto_inductor.targets.sim.ops.functions import set_vec_mask, vector_function

EXECUTORS: dict[str, Callable[[Op], Callable[..., None]]] = {
    **copies.EXECUTORS,
    **moves.EXECUTORS,
    **tilewise.EXECUTORS,
    **shuffles.EXECUTORS,
    **scalar.EXECUTORS,
    **sync.EXECUTORS,
    **control.EXECUTORS,
    **global_scalars.EXECUTORS,
    "matmul": matmul.matmul,
    "set_vec_mask": set_vec_mask,
}

__all__ = ["EXECUTORS", "vector_function"]
