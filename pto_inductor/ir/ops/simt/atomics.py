"""How threads share memory: barriers, fences and atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Op, TensorRef, TileRef, Var
from pto_inductor.ir.ops.common import INT32S, INT64S, names, require, scalar, scalar_list, scalars
from pto_inductor.ir.ops.record import Access, Kind, OpRecord, Param
from pto_inductor.ir.ops.simt.common import FLOATS, FP32, HALVES, check_operands
from pto_inductor.ir.types import DType, Pipe, Space

AS_SUBSCRIPT = "as_subscript"  # an option of a call that was written `atomic_add(t[i, j], value)`
_INTEGERS = (*INT32S, *INT64S)
_COUNTERS = (DType.UINT32, DType.UINT64)


def container_type(op: Op) -> tuple[DType, int]:
    """The dtype and the rank of the tile or tensor whose element an op uses."""
    container = op.operands["container"]
    assert isinstance(container, TileRef | TensorRef)
    if isinstance(container, TileRef):
        return container.type.dtype, 2
    return container.dtype, len(container.shape)


def _check(op: Op) -> None:
    dtype, rank = container_type(op)
    require(op, dtype in op.record.dtypes, f"takes {names(op.record.dtypes)}, not {dtype.name}")
    in_ub = isinstance(op.operands["container"], TileRef)
    require(op, dtype.bits < 64 or not in_ub, "64-bit atomics work only on global memory")
    given = len(scalar_list(op, "indices"))
    require(op, given == rank, f"the element needs {rank} indices, and has {given}")
    check_operands(op, dtype)


def _old_value(op: Op) -> tuple[Var, ...]:
    dtype = container_type(op)[0]
    return () if dtype in HALVES else (Var("", dtype),)


def _atomic(
    name: str, summary: str, dtypes: tuple[DType, ...], meaning: Callable[..., Any], operands: str = "value"
) -> OpRecord:
    """`meaning` takes the old value and the operands, and gives the new value."""
    container = Param("container", (Kind.TILE, Kind.TENSOR), Access.UPDATE, (Space.Vec,))
    return OpRecord(
        f"simt.atomic_{name}",
        f"{summary} Gives the old value, unless it has 16 bits.",
        "simt.atomic",
        (container, scalars("indices"), *map(scalar, operands.split())),
        Pipe.V,
        dtypes,
        meaning,
        _old_value,
        _check,
    )


def _swap_if_same(old: np.ndarray, compare: np.ndarray, value: np.ndarray) -> np.ndarray:
    bits = f"u{old.itemsize}"
    return np.where(old.view(bits) == compare.view(bits), value, old)


RECORDS = (
    OpRecord("simt.syncthreads", "Wait for every thread of the launch.", "simt.barrier", (), Pipe.V),
    OpRecord(
        "simt.threadfence_block",
        "Let this launch's threads see what this one has written before what it writes next.",
        "simt.fence",
        (),
        Pipe.V,
    ),
    OpRecord("simt.threadfence", "The same, for the threads of every core.", "simt.fence", (), Pipe.V),
    _atomic("add", "Add to an element.", (*_INTEGERS, *FLOATS), np.add),
    _atomic("sub", "Subtract from an element.", (*_INTEGERS, *FP32), np.subtract),
    _atomic("max", "Keep the larger.", (*_INTEGERS, *FLOATS), np.maximum),
    _atomic("min", "Keep the smaller.", (*_INTEGERS, *FLOATS), np.minimum),
    _atomic("and", "Clear the bits that `value` lacks.", _INTEGERS, np.bitwise_and),
    _atomic("or", "Set the bits of `value`.", _INTEGERS, np.bitwise_or),
    _atomic("xor", "Flip the bits of `value`.", _INTEGERS, np.bitwise_xor),
    _atomic("exch", "Replace an element.", (*_INTEGERS, *FP32), lambda old, value: value),
    _atomic("cas", "Replace it if it is `compare`.", (*_INTEGERS, *FP32), _swap_if_same, "compare value"),
    _atomic(
        "inc",
        "Count up, from `limit` back to 0.",
        _COUNTERS,
        lambda old, limit: np.where(old >= limit, 0, old + 1),
        "limit",
    ),
    _atomic(
        "dec",
        "Count down, from 0 back to `limit`.",
        _COUNTERS,
        lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
        "limit",
    ),
)
