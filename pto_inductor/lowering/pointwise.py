"""Builds pointwise values, and admits only those that fp32 arithmetic gets right."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import sympy
import torch

from pto_inductor.lowering.expr import COMPARISONS, Expr, const, postorder, rewrite
from pto_inductor.lowering.formulas import is_truth, number, simplify, truth
from pto_inductor.lowering.sizes import Size, plain
from pto_inductor.lowering.values import (
    EXACT_INTEGERS,
    KERNEL_FLOATS,
    Pointwise,
    Unsupported,
    Value,
    argument,
    expand,
)

INDEX_TYPES = (torch.int32, torch.int64)  # narrower ones wrap around within fp32's exact range
READABLE = (*KERNEL_FLOATS, *INDEX_TYPES, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16)
_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}


def pointwise(
    formula: Callable[..., Expr],
    *args: Any,
    dtype: torch.dtype = torch.float32,
    shape: Sequence[Size] | None = None,
    **kwargs: Any,
) -> Value:
    """Applies `formula` to values and numbers, which broadcast. Other arguments are passed as they are."""
    if dtype not in (*KERNEL_FLOATS, *INDEX_TYPES, torch.bool):
        raise Unsupported(f"generated kernels compute in fp32, so they cannot give {dtype}")
    sources = list(dict.fromkeys(each for each in (*args, *kwargs.values()) if isinstance(each, Value)))
    shape = tuple(_broadcast_shape(sources) if shape is None else shape)

    def as_expr(each: Any) -> Any:
        if isinstance(each, Value):
            if each.dtype not in READABLE or (each.dtype == torch.float64 and dtype == torch.bool):
                raise Unsupported(f"generated kernels compute in fp32, so they cannot take {each.dtype}")
            element = argument(sources.index(each))
            return number(element) if each.dtype == torch.bool else element
        if isinstance(each, sympy.Expr):
            return Expr("scalar", detail=each)
        return const(float(each)) if isinstance(each, int | float) else each

    result = formula(*map(as_expr, args), **{name: as_expr(each) for name, each in kwargs.items()})
    if dtype == torch.bool:
        result = truth(result)
    elif is_truth(result):
        result = number(result)
    (result,) = rewrite([result], simplify)
    bound = None if dtype.is_floating_point else _integer_bound(result, sources, dtype)
    spread = tuple(each if each.shape == shape else expand(each, shape) for each in sources)
    return Pointwise(shape, dtype, spread, result, bound=bound)


def rounded(value: Any, dtype: torch.dtype) -> Any:
    """A number as a tensor of `dtype` holds it. Anything else is returned as it is."""
    if not isinstance(value, int | float):
        return value
    if dtype not in _NUMPY_TYPES:
        return value
    with np.errstate(over="ignore"):
        result = float(_NUMPY_TYPES[dtype](float(value)))
    if math.isinf(result) and math.isfinite(value):
        raise Unsupported(f"{value} overflows {dtype}")
    return result


def _broadcast_shape(sources: Sequence[Value]) -> list[Size]:
    shape: list[Size] = [1] * max(len(each.shape) for each in sources)
    for each in sources:
        for dim, size in enumerate(each.shape, len(shape) - len(each.shape)):
            if size != 1:
                shape[dim] = size
    return shape


def _integer_bound(formula: Expr, sources: Sequence[Value], dtype: torch.dtype) -> Size | None:
    """The largest integer that must be exact for an integer or truth formula to be right."""
    if dtype == torch.bool and not any(each.dtype in READABLE[len(KERNEL_FLOATS) :] for each in sources):
        return None
    bounds: dict[Expr, Size | None] = {}
    for node in postorder([formula]):
        bounds[node] = _bound(node, [bounds[arg] for arg in node.args], sources)
    if dtype != torch.bool:
        bound = bounds[formula]
    elif formula.op in COMPARISONS and not any(each.dtype.is_floating_point for each in sources):
        # Rounding keeps order, so a comparison is right as soon as one side is exact.
        bound = next((bounds[side] for side in formula.args if bounds[side] is not None), None)
    else:
        return None
    if bound is None or (isinstance(bound, int) and bound >= EXACT_INTEGERS):
        raise Unsupported("its integers could pass 2**24, where a kernel's fp32 arithmetic stops being exact")
    return bound


def _bound(node: Expr, operands: list[Size | None], sources: Sequence[Value]) -> Size | None:
    if node.op == "argument":
        return sources[node.detail].bound
    if node.op == "const":
        return math.ceil(abs(node.detail)) if abs(node.detail) < EXACT_INTEGERS else None
    if node.op == "scalar":
        return sympy.Abs(node.detail) if node.detail.is_integer else None
    known = [each for each in operands[node.op == "where" :] if each is not None]
    if len(known) < len(operands) - (node.op == "where"):
        return None
    if node.op == "mul":
        return plain(known[0] * known[1])
    if node.op == "div":  # only inside `//`, which needs spare digits for its fraction
        return plain(8 * known[0])
    if node.op in ("add", "sub", "neg", "abs", "floor", "maximum", "minimum", "where"):
        return plain(sum(known))
    return None
