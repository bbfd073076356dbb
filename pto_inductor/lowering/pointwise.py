"""Builds pointwise values, with the conversions that eager makes on the way in and out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import FP8S, KERNEL_TYPES, POWER_OF_TWO, STORED_TYPES, arithmetic_type
from pto_inductor.lowering.expr import Expr, cast, const, widened
from pto_inductor.lowering.sizes import Size
from pto_inductor.lowering.values import Pointwise, Value, argument, expand, read_as


def pointwise(
    formula: Callable[..., Expr],
    *args: Any,
    dtype: torch.dtype = torch.float32,
    common: torch.dtype | None = None,
    unrounded: Collection[int | str] = (),
    shape: Sequence[Size] | None = None,
    **kwargs: Any,
) -> Value:
    """Applies `formula` to values and numbers, which broadcast. Other arguments are passed as they are.

    Operands are converted to `common`, which is `dtype` unless given, and the result to `dtype`. The
    operands at the positions or keywords in `unrounded` skip a 16-bit `common`.
    """
    common = common or dtype
    for each in (dtype, common):
        if each not in KERNEL_TYPES:
            raise Refusal(f"generated kernels do not compute in {each}")
    sources = list(dict.fromkeys(each for each in (*args, *kwargs.values()) if isinstance(each, Value)))
    shape = tuple(broadcast_shape(sources) if shape is None else shape)

    def operand(key: int | str, given: Any) -> Any:
        target = arithmetic_type(common) if key in unrounded else common
        if isinstance(given, int | float):
            return widened(const(given, target))
        if isinstance(given, sympy.Expr):
            kind = torch.int64 if given.is_integer and not target.is_floating_point else torch.float32
            return widened(cast(Expr("number", kind, detail=given), target))
        if not isinstance(given, Value):
            return given
        is_double = given.dtype == torch.float64
        if given.dtype not in STORED_TYPES and not (is_double and target.is_floating_point):
            raise Refusal(f"generated kernels do not compute in {given.dtype}")
        element = argument(sources.index(given), read_as(given.dtype))
        return widened(cast(element, arithmetic_type(target) if given.dtype == torch.bool else target))

    result = formula(
        *(operand(*each) for each in enumerate(args)), **{key: operand(key, kwargs[key]) for key in kwargs}
    )
    spread = tuple(each if each.shape == shape else expand(each, shape) for each in sources)
    return Pointwise(shape, dtype, spread, cast(result, dtype))


def converted_to(value: Value, dtype: torch.dtype) -> Value:
    """A cast, or with the value's own type a copy."""
    if dtype in FP8S and value.dtype in STORED_TYPES:
        element = argument(0, value.dtype)
        return Pointwise(value.shape, dtype, (value,), cast(cast(element, torch.float32), dtype))
    if value.dtype in (*FP8S, POWER_OF_TWO) and not dtype.is_floating_point:
        value = converted_to(value, torch.float32)
    return pointwise(lambda element: element, value, dtype=dtype)


def broadcast_shape(sources: Sequence[Value]) -> list[Size]:
    shape: list[Size] = [1] * max(len(each.shape) for each in sources)
    for each in sources:
        for dim, size in enumerate(each.shape, len(shape) - len(each.shape)):
            if size != 1:
                shape[dim] = size
    return shape
