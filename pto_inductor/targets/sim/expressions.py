"""Scalar expressions as Python source, with C's meaning.

An integer is a Python `int`, wrapped after each operator. A float is a NumPy scalar of its own precision.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir.nodes import Apply, Array, Const, Element, Scalar, Var
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim import signs

INDEX_FUNCTIONS = ("block_idx", "block_num", "subblock_idx", "subblock_num")
_DIVISIONS = {"//": "quotient", "%": "remainder", "floor_div": "floor_div", "floor_mod": "floor_mod"}
_CANNOT_OVERFLOW = ("&", "|", "^", "==", "!=", "<", "<=", ">", ">=", "and", "or")


def _quotient(left: int, right: int) -> int:
    if not right:
        raise KernelError("integer division by zero")
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def _remainder(left: int, right: int) -> int:
    return left % right if left >= 0 and right > 0 else left - right * _quotient(left, right)


def _floor_div(left: Any, right: Any) -> Any:
    return left // right if right else _by_zero(np.floor_divide, left, right)


def _floor_mod(left: Any, right: Any) -> Any:
    return left % right if right else _by_zero(np.remainder, left, right)


def _by_zero(operation: np.ufunc, left: Any, right: Any) -> Any:
    if isinstance(right, int):
        raise KernelError("integer division by zero")
    return operation(left, right)


def _truncate(value: Any) -> int:
    return int(value) if math.isfinite(value) else 0


def _position(index: int, length: int, what: str) -> int:
    if not 0 <= index < length:
        raise BoundsError(f"index {index} is outside {what}, which has {length}", hint="indices do not wrap")
    return index


# The globals of generated code.
HELPERS: dict[str, Any] = {
    "quotient": _quotient,
    "remainder": _remainder,
    "floor_div": _floor_div,
    "floor_mod": _floor_mod,
    "watch_sign": signs.watch_sign,
    "watch_division": signs.watch_division,
    "truncate": _truncate,
    "position": _position,
    "inf": math.inf,
    "nan": math.nan,
    **{dtype.name: dtype.numpy.type for dtype in (DType.FP16, DType.BF16, DType.FP32)},
}


def name_of(variable: Var | Array) -> str:
    """The prefix keeps a kernel's names apart from Python's keywords and from the helpers."""
    return f"v_{variable.name}"


def scalar_value(value: Any, dtype: DType) -> Any:
    """A number as generated code holds a scalar of `dtype`."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return dtype.numpy.type(value)
    if dtype is DType.BOOL:
        return bool(value)
    half = 0 if dtype.name.startswith("U") else 1 << (dtype.bits - 1)
    return (_truncate(value) + half) % (1 << dtype.bits) - half


def wrapped(source: str, dtype: DType) -> str:
    mask, half = (1 << dtype.bits) - 1, 1 << (dtype.bits - 1)
    return (
        f"(({source}) & {mask})"
        if dtype.name.startswith("U")
        else f"((({source}) + {half} & {mask}) - {half})"
    )


def expression(value: Scalar) -> str:
    """Source for `value`. It reads `name_of` each variable, the `INDEX_FUNCTIONS` and `HELPERS`."""
    if isinstance(value, Const):
        return f"{value.dtype.name}({float(value.value)!r})" if value.dtype.is_float else f"({value.value!r})"
    if isinstance(value, Var):
        return name_of(value)
    if isinstance(value, Element):
        array = value.array
        return f"{name_of(array)}[{position(value.index, array.length, f'the array `{array.name}`')}]"
    return _apply(value)


def position(index: Scalar, length: int, what: str) -> str:
    """Source for an index that is checked against `length`."""
    if isinstance(index, Const) and 0 <= index.value < length:
        return str(int(index.value))
    return f"position({expression(index)}, {length}, {what!r})"


def _cast(source: str, given: DType, wanted: DType) -> str:
    if wanted is DType.BOOL:
        return f"bool({source})"
    if wanted.is_float:
        return f"{wanted.name}(float({source}))"
    if given is DType.BOOL:
        return f"int({source})"
    return wrapped(f"truncate({source})" if given.is_float else source, wanted)


def _apply(value: Apply) -> str:
    op, dtype = value.op, value.dtype
    args = [expression(argument) for argument in value.args]
    if op in INDEX_FUNCTIONS:
        return op
    if op == "cast":
        return _cast(args[0], value.args[0].dtype, dtype)
    if op == "select":
        return f"({args[1]} if {args[0]} else {args[2]})"
    if op in ("min", "max", "watch_sign"):
        return f"{op}({', '.join(args)})"
    if op == "not":
        return f"(not {args[0]})"
    if op in ("neg", "~"):
        source = f"{'-' if op == 'neg' else '~'}{args[0]}"
    elif op in _DIVISIONS:
        source = f"{_DIVISIONS[op]}({args[0]}, {args[1]})"
    elif op.startswith("watch_"):
        source = f"{_DIVISIONS[op.removeprefix('watch_')]}(*watch_division({args[0]}, {args[1]}))"
    elif op in ("<<", ">>"):
        source = f"{args[0]} {op} ({args[1]} & {dtype.bits - 1})"
    else:
        source = f"{args[0]} {op} {args[1]}"
    return f"({source})" if dtype.is_float or op in _CANNOT_OVERFLOW else wrapped(source, dtype)
