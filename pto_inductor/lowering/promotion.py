"""What eager does to the operands of a pointwise op before it computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import INTEGERS, overflows
from pto_inductor.lowering.expr import COMPARISONS
from pto_inductor.lowering.values import Value

_TESTS = frozenset({*COMPARISONS, "isnan", "isinf", "isneginf", "isposinf"})
_TREAT_NUMBERS_AS_TENSORS = frozenset({*COMPARISONS, "add", "sub", "rsub"})
_FILL_WITH_NUMBERS = frozenset({"masked_fill", "clamp", "clamp_min", "clamp_max"})


def common_type(name: str, result: torch.dtype, args: Sequence[Any]) -> torch.dtype:
    """The type that the operands are converted to."""
    if name not in _TESTS:
        return result
    return args[0].dtype if len(args) == 1 else torch.result_type(*map(_stand_in, args))


def _stand_in(operand: Any) -> Any:
    """Promotion asks only for a tensor's type and whether it has dimensions, and for a number's kind."""
    if isinstance(operand, Value):
        return torch.empty([1] * bool(operand.shape), dtype=operand.dtype, device="meta")
    if isinstance(operand, sympy.Expr):
        return 1 if operand.is_integer else 1.0
    return operand


def unrounded_operands(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int | str]:
    """The positions and keywords of those that reach the formula in fp32, even in a 16-bit op."""
    if name in _TREAT_NUMBERS_AS_TENSORS or name in _FILL_WITH_NUMBERS:
        return []
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    if name in ("mul", "div"):
        return [1] if not isinstance(args[1], Value) or args[1].numel == 1 else []
    return [key for key, each in given if not isinstance(each, Value)]


def require_numbers_in_range(
    name: str, common: torch.dtype, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Other ops wrap or round a number that is too large for the type. These raise errors of their own."""
    checked = name in _FILL_WITH_NUMBERS or (name == "pow" and common in INTEGERS)
    for number in (*(args if checked else args[2:] if common in INTEGERS else ()), *kwargs.values()):
        if isinstance(number, int | float) and overflows(number, common):
            raise Refusal(f"{number} overflows {common}")
        if isinstance(number, sympy.Expr) and checked and common in INTEGERS[:-1]:
            raise Refusal(f"a size may overflow {common}")
