"""Scalar expressions on NumPy values, so that one evaluation serves every iteration of a batch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Const, Element, Var
from pto_inductor.ir.ops.arithmetic import divide
from pto_inductor.ir.scalars import FOLD

Evaluate = Callable[[dict[Any, Any]], Any]

OPERATORS: dict[str, Callable[..., Any]] = {
    **FOLD,
    "//": divide,
    "%": np.fmod,
    "and": np.logical_and,
    "or": np.logical_or,
    "min": np.minimum,
    "max": np.maximum,
    "neg": operator.neg,
    "~": operator.invert,
    "not": np.logical_not,
    "select": np.where,
}


def evaluator(scalar: Any) -> Evaluate:
    """Nothing here can fail, so both sides of a `select` may be computed."""
    dtype = scalar.dtype.numpy
    if isinstance(scalar, Const):
        with np.errstate(over="ignore"):
            value = np.array(scalar.value).astype(dtype)[()]
        return lambda values: value
    if isinstance(scalar, Var):
        name, zero = scalar.name, dtype.type(0)
        return lambda values: values.get(name, zero)
    if isinstance(scalar, Element):
        array, index = scalar.array.name, evaluator(scalar.index)
        return lambda values: values[array].take(index(values).astype(np.int64), mode="clip")
    if not scalar.args:
        return lambda values: values[scalar]
    first, *others = map(evaluator, scalar.args)
    if scalar.op == "cast":
        return lambda values: first(values).astype(dtype)
    apply = OPERATORS[scalar.op]
    if len(others) == 1:
        second = others[0]
        return lambda values: apply(first(values), second(values))
    return lambda values: apply(first(values), *(other(values) for other in others))
