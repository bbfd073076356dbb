"""Scalar reads and updates of global memory: atomics, and the descriptor of a list of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Op, Var
from pto_inductor.ir.ops.common import INT32S, INT64S, names, require, scalar, tensor_ref
from pto_inductor.ir.ops.record import Access, Kind, OpRecord, Param
from pto_inductor.ir.types import DType, Pipe

_INTEGERS = (*INT32S, *INT64S)
_NUMBERS = (*_INTEGERS, DType.FP32)
_COUNTERS = (DType.UINT32, DType.UINT64)


def _atomic(
    name: str, formula: str, meaning: Callable[..., Any], dtypes: tuple[DType, ...], *operands: str
) -> OpRecord:
    def check(op: Op) -> None:
        dtype = tensor_ref(op, "tensor").dtype
        require(op, dtype in dtypes, f"takes a tensor of {names(dtypes)}, not of {dtype.name}")

    def old_value(op: Op) -> tuple[Var, ...]:
        return (Var("", tensor_ref(op, "tensor").dtype),)

    access = Access.READ if name == "load" else Access.UPDATE
    result = "" if name == "store" else ", and give `old`"
    return OpRecord(
        f"atomic_{name}",
        f"In one step, set the element `old` at `offset` to {formula}{result}.",
        "atomic",
        (Param("tensor", (Kind.TENSOR,), access), *map(scalar, ("offset", *operands))),
        Pipe.S,
        dtypes,
        meaning,
        None if name == "store" else old_value,
        check,
    )


def _listed(name: str, summary: str, *operands: str) -> OpRecord:
    params = (Param("x", (Kind.TENSOR,)), *map(scalar, operands))
    return OpRecord(name, summary, name, params, Pipe.S, results=lambda op: (Var("", DType.INT64),))


RECORDS = (
    _atomic("add", "`old + value`", np.add, _NUMBERS, "value"),
    _atomic("sub", "`old - value`", np.subtract, _NUMBERS, "value"),
    _atomic("max", "`max(old, value)`", np.maximum, _NUMBERS, "value"),
    _atomic("min", "`min(old, value)`", np.minimum, _NUMBERS, "value"),
    _atomic("and", "`old & value`", np.bitwise_and, _INTEGERS, "value"),
    _atomic("or", "`old | value`", np.bitwise_or, _INTEGERS, "value"),
    _atomic("xor", "`old ^ value`", np.bitwise_xor, _INTEGERS, "value"),
    _atomic("exch", "`value`", lambda old, value: value, _NUMBERS, "value"),
    _atomic(
        "cas",
        "`value` if it equals `compare`",
        lambda old, compare, value: np.where(old == compare, value, old),
        _NUMBERS,
        "compare",
        "value",
    ),
    _atomic(
        "inc",
        "`old + 1`, or to 0 from `limit` on",
        lambda old, limit: np.where(old >= limit, 0, old + 1),
        _COUNTERS,
        "limit",
    ),
    _atomic(
        "dec",
        "`old - 1`, or to `limit` from 0 and from above it",
        lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
        _COUNTERS,
        "limit",
    ),
    _atomic("load", "itself", lambda old: old, _NUMBERS),
    _atomic("store", "`value`", lambda old, value: value, _NUMBERS, "value"),
    _listed("dynamic_input_ptr", "The address of tensor `i` of a list.", "i"),
    _listed("dynamic_input_dim", "A size of tensor `i` of a list.", "i", "axis"),
)
