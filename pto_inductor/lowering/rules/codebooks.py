"""Reads `numbers[codes]` as a pointwise op, where a register holds the numbers and no code can miss them."""

from __future__ import annotations

import math

import torch

from pto_inductor.lowering.dtypes import INTEGERS, KERNEL_FLOATS, limits
from pto_inductor.lowering.expr import Expr, cast, widened
from pto_inductor.lowering.nodes import writes_to
from pto_inductor.lowering.values import Codebook, Concat, Pointwise, Value, argument, is_view

LONGEST_CODEBOOK = 32
_STEPS_FROM_A_MASK = 16  # the most values between the codes and what bounds them


def decoded(numbers: Value, codes: Value) -> Value | None:
    is_codebook = numbers.dtype in KERNEL_FLOATS and numbers.strides == (1,)
    if not is_codebook or not isinstance(count := numbers.shape[0], int):
        return None
    if not _largest(codes, _STEPS_FROM_A_MASK) < count <= LONGEST_CODEBOOK or count == 1:
        return None
    codebook = Codebook(codes.shape, numbers.dtype, (numbers,), ((None, 0, 0),))
    picked = Expr("decode", torch.float32, (widened(argument(1, numbers.dtype)), argument(0, codes.dtype)))
    return Pointwise(codes.shape, numbers.dtype, (codes, codebook), cast(picked, numbers.dtype))


def _largest(codes: Value, steps: int) -> float:
    """Infinite, unless they are known not to be negative."""

    def of(node: Expr) -> float:
        if node.dtype not in INTEGERS:
            return math.inf
        found, last = math.inf, node.args[-1] if node.args else node
        constant = last.detail if last.op == "const" and last.detail >= 0 else None
        if node.op == "argument":
            found = _largest(codes.sources[node.detail], steps - 1)
        elif node.op == "cast":
            found = of(last)
        elif node.op == "and" and constant is not None:
            found = constant
        elif node.op == "shift_right" and constant is not None and (whole := of(node.args[0])) < math.inf:
            found = int(whole) >> constant
        return found if found <= limits(node.dtype)[1] else _of_type(node.dtype)

    if codes.node and writes_to(codes.node):
        return _of_type(codes.dtype)
    if steps and (is_view(codes) or isinstance(codes, Concat)):
        return max(_largest(each, steps - 1) for each in dict.fromkeys(codes.sources))
    return of(codes.formula) if steps and isinstance(codes, Pointwise) else _of_type(codes.dtype)


def _of_type(dtype: torch.dtype) -> float:
    return limits(dtype)[1] if dtype == torch.uint8 else math.inf
