"""Checks what lowering made, so that a fault is blamed on the step that caused it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

import torch

from pto_inductor.lowering.dtypes import FP8S, INTEGERS, KERNEL_FLOATS, STORED_TYPES
from pto_inductor.lowering.expr import COMPARISONS, REDUCTIONS, SIGNATURES, Expr, postorder
from pto_inductor.lowering.values import Concat, Matmul, Pick, Pointwise, Reduce, Value, is_view, read_as


class Malformed(AssertionError):
    """The compiler broke one of its own rules."""


def require(condition: object, rule: str, where: object) -> None:
    if not condition:
        raise Malformed(f"{rule}, but {where} breaks this")


def verify_types(roots: Iterable[Expr], leaves: Collection[str]) -> None:
    for node in postorder(roots):
        types = [arg.dtype for arg in node.args]
        if not node.args:
            fits = node.op in (*leaves, "const") and node.dtype in STORED_TYPES
        elif node.op == "cast":
            fits = len(types) == 1 and {types[0], node.dtype} <= set(STORED_TYPES) - {torch.bool}
        elif node.op == "where":
            fits = types == [torch.bool, node.dtype, node.dtype] and node.dtype not in KERNEL_FLOATS[1:]
        elif node.op in REDUCTIONS or node.op == "cumsum":
            fits = types == [torch.float32]
        elif node.op in ("ldexp", "decode"):
            fits = len(types) == 2 and node.dtype == types[0] == torch.float32 and types[1] in INTEGERS
        elif node.op == "contract":  # of uint8, where each byte is two 4-bit floats
            fits = len(types) == 2 and (
                set(types) <= set(FP8S)
                or (types[0] == types[1] and types[0] in (*KERNEL_FLOATS, torch.int8, torch.uint8))
            )
        else:
            count, allowed = SIGNATURES.get(node.op, (0, ()))
            fits = types == types[:1] * count and types[0] in allowed
            fits = fits and node.dtype == (torch.bool if node.op in COMPARISONS else types[0])
        require(fits, "an op takes the types of its signature", f"{node} of {types}")


def verify_values(values: Iterable[Value]) -> None:
    for value in values:
        sources = value.sources
        require(all(0 <= each.order < value.order for each in sources), "sources come first", value)
        if isinstance(value, Pointwise):
            require(all(each.shape == value.shape for each in sources), "broadcasts are explicit", value)
            require(value.formula.dtype == value.dtype, "a formula has its value's type", value)
            _verify_formula(value.formula, tuple(read_as(each.dtype) for each in sources))
        elif is_view(value) or isinstance(value, Concat):
            require(all(each.dtype == value.dtype for each in sources), "only a cast changes a type", value)
        elif isinstance(value, Reduce | Pick):
            require(value.shape[value.dim] == 1, "a reduced dimension keeps size 1", value)
            require(value.source.dtype in KERNEL_FLOATS, "reductions take floats", value)
        elif isinstance(value, Matmul):
            left, right = value.factors
            fits = left.shape[-1] == right.shape[-2] and (
                left.dtype == right.dtype or {left.dtype, right.dtype} == set(FP8S)
            )
            require(fits, "factors share their depth and their type", value)


@functools.lru_cache(maxsize=1024)
def _verify_formula(formula: Expr, sources: tuple[torch.dtype, ...]) -> None:
    verify_types([formula], ("argument", "number"))
    for node in postorder([formula]):
        if node.op == "argument":
            require(node.dtype == sources[node.detail], "an argument has its source's type", node)
