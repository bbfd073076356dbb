"""The ops that give each thread a scalar, without touching memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.chip import WARP_SIZE
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Op, Var
from pto_inductor.ir.ops.simt.common import COUNTS, scalar_operands, working_dtype
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.numerics import convert
from pto_inductor.targets.sim.simt.threads import Mask, Step, Threads
from pto_inductor.targets.sim.vector.scalars import evaluator


def operands(op: Op, dtype: DType) -> Callable[[Threads], list[np.ndarray]]:
    """Gives each thread's value of each scalar operand, with the data as `dtype`."""
    evaluators = [
        evaluator(value if name in COUNTS else scalars.cast(value, dtype))
        for name, value in scalar_operands(op).items()
    ]
    return lambda threads: [threads.each(value(threads.values)) for value in evaluators]


def result_of(op: Op) -> Var:
    (result,) = op.results
    assert isinstance(result, Var)
    return result


def _converted(values: np.ndarray, dtype: DType, mode: str) -> np.ndarray:
    """An integer wraps as another integer, and a float saturates."""
    from_float = values.dtype.kind == "f"
    if dtype is DType.BOOL or not (from_float or dtype.is_float):
        return values.astype(dtype.numpy)
    if dtype is DType.UINT64:  # half of these lie beyond the INT64 that `convert` works in
        upper = convert(values - 2.0**63, DType.INT64, mode, saturate=True) + np.uint64(2**63)
        return np.where(values >= 2.0**63, upper, convert(values, dtype, mode, saturate=True))
    if values.dtype == np.uint64:  # the lowest bit is kept, since it decides ties
        halved = _converted((values >> 1 | values & 1).astype(np.int64), dtype, mode)
        return np.where(values >> 63, halved + halved, _converted(values.astype(np.int64), dtype, mode))
    return convert(values, dtype, mode, saturate=not dtype.is_float).view(dtype.numpy)


def _widened(values: np.ndarray, to: type = np.float64) -> np.ndarray:
    return values if values.dtype.kind in "iub" else values.astype(to)


def _per_thread(op: Op, compute: Callable[..., np.ndarray]) -> Step:
    inputs, result = operands(op, working_dtype(op)), result_of(op)

    def run(threads: Threads, active: Mask) -> Mask:
        threads.scatter(result, compute(*(values[active] for values in inputs(threads))), active)
        return active

    return run


def _function(op: Op) -> Step:
    meaning: Any = op.record.meaning
    dtype = result_of(op).dtype

    def compute(*values: np.ndarray) -> np.ndarray:
        exact = meaning(*map(_widened, values))
        return exact.astype(dtype.numpy) if dtype.is_float else _converted(exact, dtype, "CAST_TRUNC")

    return _per_thread(op, compute)


def _cast(op: Op) -> Step:
    dtype, mode = op.options["dtype"], op.options["mode"].name
    if mode == "CAST_NONE" and not dtype.is_float:
        mode = "CAST_TRUNC"
    return _per_thread(op, lambda values: _converted(_widened(values, np.float32), dtype, mode))


def _bitcast(op: Op) -> Step:
    return _per_thread(op, lambda values: values.view(op.options["dtype"].numpy))


def _across_warp(op: Op) -> Step:
    meaning: Any = op.record.meaning
    inputs, result = operands(op, working_dtype(op)), result_of(op)

    def run(threads: Threads, active: Mask) -> Mask:
        warps = [values.reshape(-1, WARP_SIZE) for values in (active, *inputs(threads))]
        values = np.broadcast_to(meaning(*warps), warps[0].shape)
        threads.assign(result, values.astype(result.dtype.numpy).ravel(), active)
        return active

    return run


EXECUTORS = {
    "simt.function": _function,
    "simt.cast": _cast,
    "simt.bitcast": _bitcast,
    "simt.warp": _across_warp,
}
