"""Python's own evaluation, for expressions whose parts are all known at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch

from pto_inductor.errors import KernelError, LimitError
from pto_inductor.ir import scalars
from pto_inductor.language.values import Value

MAX_BITS = 4096
MAX_ITEMS = 65_536

_NUMERIC = (abs, bool, divmod, float, int, isinstance, round, type)
_ON_SEQUENCES = (all, any, enumerate, len, list, range, reversed, sorted, sum, tuple, zip)
_SLOW = (math.factorial, math.comb, math.perm)


def adopt(value: Any) -> Value:
    """A Python object as the parser holds it: sequences as tuples, and NumPy's numbers as Python's."""
    if type(value) in (int, float, bool):
        return value
    if isinstance(value, torch.Tensor):
        raise KernelError("a kernel cannot take a tensor from outside", hint="make it a parameter")
    if isinstance(value, np.generic | np.ndarray):
        _check_length(value.size)
        return adopt(value.tolist())
    if type(value) in (list, tuple, range, enumerate, zip, reversed):
        _check_length(len(value) if hasattr(value, "__len__") else 0)
        return tuple(adopt(item) for item in value)
    return value


def is_pure(function: Any) -> bool:
    """Whether `function` may be called at compile time."""
    if isinstance(function, BuiltinFunctionType):
        owner = function.__self__
        if (owner is math and function not in _SLOW) or isinstance(owner, int | float | tuple):
            return True
        if isinstance(owner, dict):
            return function.__name__ == "get"
    return any(function is allowed for allowed in (*_NUMERIC, *_ON_SEQUENCES))


def evaluate(function: Callable[..., Any], *args: Value, **kwargs: Value) -> Value:
    try:
        return adopt(function(*args, **kwargs))
    except KernelError:
        raise
    except Exception as error:  # the operands are the user's objects, and may raise anything
        raise KernelError(f"this constant expression fails with {type(error).__name__}: {error}") from None


def fold(op: str, left: Value, right: Value) -> Value:
    if op == "*":
        for items, count in ((left, right), (right, left)):
            if isinstance(items, tuple | str) and isinstance(count, int):
                _check_length(len(items) * count)
    if isinstance(left, int) and isinstance(right, int):
        growth = {"**": left.bit_length() * right, "<<": right, "*": left.bit_length() + right.bit_length()}
        if growth.get(op, 0) > MAX_BITS:
            raise LimitError(f"this constant would have more than {MAX_BITS} bits")
    return evaluate(pow if op == "**" else scalars.FOLD[op], left, right)


def _check_length(length: int) -> None:
    if length > MAX_ITEMS:
        raise LimitError(f"a compile-time sequence holds at most {MAX_ITEMS:,} items")
