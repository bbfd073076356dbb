"""The least and the greatest value of each integer in an expression."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from pto_inductor.lowering.dtypes import INTEGERS, limits
from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.scheduler.form import LONGEST_AXIS

Range = tuple[int, int]
INT32 = limits(torch.int32)
_EXACT_IN_FP32 = (-(2**24), 2**24)


def within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Ranges:
    """An fp32 value has a range too, if it is a whole number that nothing rounded."""

    def __init__(self, roots: Iterable[Expr], large_scalars: bool, known: Mapping[Expr, Range] = {}) -> None:
        self.of: dict[Expr, Range] = {}
        self.may_wrap: set[Expr] = set()
        self._large_scalars = large_scalars
        for node in postorder(roots):
            found = known.get(node) or self._unwrapped(node)
            if node.dtype in INTEGERS:
                if found and not within(found, limits(node.dtype)):
                    self.may_wrap.add(node)
                self.of[node] = limits(node.dtype) if not found or node in self.may_wrap else found
            elif node.dtype == torch.float32 and found and within(found, _EXACT_IN_FP32):
                self.of[node] = found

    def _unwrapped(self, node: Expr) -> Range | None:
        if node.op == "const":
            is_whole = node.dtype in INTEGERS or float(node.detail).is_integer()
            return (int(node.detail), int(node.detail)) if is_whole else None
        if node.op in ("index", "size"):
            return 0, LONGEST_AXIS - 1 if node.op == "index" else INT32[1]
        if node.op == "scalar" and node.dtype in INTEGERS and not self._large_scalars:
            return -LONGEST_AXIS, LONGEST_AXIS
        operands = [self.of.get(arg) for arg in node.args[node.op == "where" :]]
        match node.op, operands:
            case "cast", [(low, high)]:
                return low, high
            case "neg", [(low, high)]:
                return -high, -low
            case "not", [(low, high)]:
                return ~high, ~low
            case "abs", [(low, high)]:
                return 0, max(-low, high)
            case op, [(a, b), (c, d)] if node.dtype in INTEGERS or op != "div":
                return _of_two(op, a, b, c, d)
        return None


def _of_two(op: str, a: int, b: int, c: int, d: int) -> Range | None:
    """For operands from `a` to `b` and from `c` to `d`."""
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            corners = (a * c, a * d, b * c, b * d)
            return min(corners), max(corners)
        case "div":  # by a constant
            return -(max(-a, b) // abs(c)), max(-a, b) // abs(c)
        case "maximum":
            return max(a, c), max(b, d)
        case "minimum":
            return min(a, c), min(b, d)
        case "where":
            return min(a, c), max(b, d)
        case "shift_left" | "shift_right":
            counts = (c, d) if within((c, d), (0, 64)) else (0, 64)
            ends = [end << bits if op == "shift_left" else end >> bits for end in (a, b) for bits in counts]
            return min(ends), max(ends)
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
        case "and" | "or" | "xor":
            bound = 2 ** max(~a, b, ~c, d, 0).bit_length()
            return (0 if min(a, c) >= 0 else -bound), bound - 1
    return None
