"""Building scalar expressions, with the conversions that the vendor's generated C++ makes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import Apply, Array, Const, Element, Scalar, Var
from pto_inductor.ir.types import DType

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
DIVISIONS = ("//", "%", "floor_div", "floor_mod")
INTEGER_ONLY = ("//", "%", "&", "|", "^", "<<", ">>")

# Constants fold as in Python, although `//` and `%` truncate at run time. The vendor's do the same.
FOLD: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "floor_div": operator.floordiv,
    "floor_mod": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "min": min,
    "max": max,
}
_RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "//": 1, "floor_div": 1}
_LEFT_IDENTITY = {"+": 0, "*": 1}


def constant(value: int | float | bool, dtype: DType) -> Const:
    """`value` as a `dtype`. An integer wraps."""
    if dtype is DType.BOOL:
        return Const(bool(value), dtype)
    if dtype.is_float:
        return Const(float(value), dtype)
    lowest = 0 if dtype.name.startswith("U") else -(1 << (dtype.bits - 1))
    return Const((int(value) - lowest) % (1 << dtype.bits) + lowest, dtype)


def integer(value: int) -> Const:
    return Const(value, DType.INT64)


ZERO, ONE = integer(0), integer(1)
TRUE, FALSE = Const(True, DType.BOOL), Const(False, DType.BOOL)


def cast(value: Scalar, dtype: DType) -> Scalar:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and (dtype.is_float or math.isfinite(value.value)):
        return constant(value.value, dtype)
    return Apply("cast", (value,), dtype)


def signed(value: Scalar) -> Scalar:
    """The snapshot's loop counter, and what comes of one, is unsigned until stored or given to `min`."""
    return cast(value, DType.INT64) if value.dtype is DType.UINT64 else value


def truth(value: Scalar) -> Scalar:
    return value if value.dtype is DType.BOOL else binary("!=", value, constant(0, value.dtype))


def promote(left: DType, right: DType) -> DType:
    """The type in which an operator works."""
    if left.is_float or right.is_float:
        return left if left is right else DType.FP32
    if DType.UINT64 in (left, right):
        return DType.UINT64
    wider = right if right.bits > left.bits else left
    return wider if wider.bits >= 32 else DType.INT32


def storage_type(values: Sequence[Scalar]) -> DType:
    """The type of a variable that can hold any of `values`."""
    dtypes = {signed(value).dtype for value in values}
    if len(dtypes) == 1:
        return dtypes.pop()
    return DType.FP32 if any(dtype.is_float for dtype in dtypes) else DType.INT64


def binary(op: str, left: Scalar, right: Scalar) -> Scalar:
    if op in ("min", "max"):
        left, right = signed(left), signed(right)
    dtype = promote(left.dtype, right.dtype)
    if op == "/" and not dtype.is_float:
        dtype = DType.FP32
    if op in INTEGER_ONLY and dtype.is_float:
        raise KernelError(f"`{op}` needs integers, but an operand is {dtype!r}")
    if op in DIVISIONS and isinstance(right, Const) and right.value == 0:
        raise KernelError("division by zero")
    if op in ("<<", ">>") and isinstance(right, Const) and not 0 <= right.value < dtype.bits:
        raise KernelError(f"a shift of a {dtype.bits}-bit integer by {right.value} is undefined")
    result = DType.BOOL if op in COMPARISONS else dtype
    if isinstance(left, Const) and isinstance(right, Const) and (op != "/" or right.value):
        return constant(FOLD[op](left.value, right.value), result)
    left, right = cast(left, dtype), cast(right, dtype)
    if not dtype.is_float:
        if isinstance(right, Const) and right.value == _RIGHT_IDENTITY.get(op):
            return left
        if isinstance(left, Const) and left.value == _LEFT_IDENTITY.get(op):
            return right
    return Apply(op, (left, right), result)


def unary(op: str, value: Scalar) -> Scalar:
    """`neg`, `~` or `not`."""
    if op == "not":
        value = truth(value)
        return (
            Const(not value.value, DType.BOOL)
            if isinstance(value, Const)
            else Apply(op, (value,), DType.BOOL)
        )
    if op == "~" and value.dtype.is_float:
        raise KernelError(f"`~` needs an integer, but the operand is {value.dtype!r}")
    dtype = promote(value.dtype, value.dtype)
    if isinstance(value, Const):
        return constant(-value.value if op == "neg" else ~int(value.value), dtype)
    return Apply(op, (cast(value, dtype),), dtype)


def logical(op: str, left: Scalar, right: Scalar) -> Scalar:
    """`and` or `or`."""
    left, right = truth(left), truth(right)
    for known, other in ((left, right), (right, left)):
        if isinstance(known, Const):
            return other if known.value == (op == "and") else known
    return Apply(op, (left, right), DType.BOOL)


def select(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    dtype = storage_type((then, otherwise))
    return Apply("select", (truth(condition), cast(then, dtype), cast(otherwise, dtype)), dtype)


def choose(index: Scalar, values: Sequence[Scalar], first: int = 0) -> Scalar:
    """`values[index - first]`."""
    if all(value == values[0] for value in values):
        return values[0]
    numbers = [value.value for value in values if isinstance(value, Const) and value.dtype is DType.INT64]
    if len(numbers) == len(values):
        start, step = int(numbers[0]), int(numbers[1] - numbers[0])
        if numbers == list(range(start, start + step * len(values), step or 1)):
            return binary("+", integer(start - first * step), binary("*", signed(index), integer(step)))
    half = len(values) // 2
    in_first_half = binary("<", index, integer(first + half))
    return select(
        in_first_half, choose(index, values[:half], first), choose(index, values[half:], first + half)
    )


def reads(value: Scalar) -> Iterator[Var | Array]:
    """The variables and arrays on which `value` depends."""
    if isinstance(value, Var):
        yield value
    elif isinstance(value, Element):
        yield value.array
        yield from reads(value.index)
    elif isinstance(value, Apply):
        for argument in value.args:
            yield from reads(argument)
