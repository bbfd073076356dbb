"""C++ text under construction, and the C++ for scalars and control flow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from pto_inductor.errors import Span
from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import Apply, Array, Body, Const, Element, Op, Statement, Var
from pto_inductor.ir.rewrite import variables_read, written
from pto_inductor.ir.scalars import DIVISIONS
from pto_inductor.ir.types import DType
from pto_inductor.targets.settings import Unsupported

ELEMENT_TYPES = {
    DType.FP32: "float",
    DType.FP16: "half",
    DType.BF16: "bfloat",
    DType.INT8: "i8",
    DType.INT16: "i16",
    DType.INT32: "i32",
    DType.UINT8: "u8",
    DType.UINT16: "u16",
    DType.UINT32: "u32",
}
# The chip only moves these, converts them, and multiplies them on the cube.
_CODE_TYPES = {
    DType.FP8E4M3FN: "e4m3",
    DType.FP8E5M2: "e5m2",
    DType.FP8E8M0: "e8m0",
    DType.FP4E2M1: "e2m1",
    DType.FP4E1M2: "e1m2",
    DType.INT4: "i4",
}
_SCALAR_TYPES = {
    **{dtype: name for dtype, name in ELEMENT_TYPES.items() if dtype is DType.FP32 or not dtype.is_float},
    DType.INT64: "i64",
    DType.UINT64: "u64",
    DType.BOOL: "bool",
}
_INDEX_FUNCTIONS = {
    "block_idx": "block_idx",
    "block_num": "block.count",
    "subblock_idx": "subblock_idx",
    "subblock_num": "subblock_num",
}
_FUNCTIONS = {
    "min": "min",
    "max": "max",
    "//": "quotient",
    "%": "remainder",
    "floor_div": "floor_div",
    "floor_mod": "floor_mod",
}
_SPELLINGS = {"and": "&&", "or": "||", "not": "!", "neg": "-"}


class Code:
    """Of the user's text, only ASCII identifiers enter it. Lines are kept apart, in `sites`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sites: list[tuple[str, Span]] = []  # what to blame for a failure, by number
        self._depth = 0
        self._names = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str = "", tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def call(self, function: str, *arguments: object) -> None:
        self.line(f"{function}({', '.join(map(str, arguments))});")

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def let(self, stem: str, value: str, type_: str = "auto") -> str:
        name = self.name(stem)
        self.line(f"const {type_} {name} = {value};")
        return name

    def site(self, statement: Statement) -> int:
        self.sites.append((statement.record.name if isinstance(statement, Op) else "", statement.span))
        return len(self.sites) - 1

    def blame(self, statement: Statement) -> None:
        self.line(f"block.site = {self.site(statement)};")

    def refuse_unless(self, condition: str, reason: str) -> None:
        self.line(f'require({condition}, Fault::REFUSED, "{reason}");')


def unsupported(op: Op, what: str = "") -> NoReturn:
    raise Unsupported(f"cpu does not compile {op.record.name}{what and ' '}{what} ({op.span})")


def element_type(op: Op, dtype: DType) -> str:
    if dtype not in ELEMENT_TYPES:
        unsupported(op, f"on {dtype.name}")
    return ELEMENT_TYPES[dtype]


def converted_type(op: Op, dtype: DType) -> str:
    """The source or the target of a conversion."""
    return _CODE_TYPES.get(dtype) or element_type(op, dtype)


def scalar_type(dtype: DType) -> str:
    if dtype not in _SCALAR_TYPES:
        raise Unsupported(f"cpu does not compile scalars of {dtype.name}")
    return _SCALAR_TYPES[dtype]


def literal(value: bool) -> str:
    return "true" if value else "false"


def name_of(variable: Var | Array) -> str:
    """The prefix keeps a kernel's names apart from C++'s and the runtime's."""
    return f"v_{variable.name}"


def mentions(body: Body) -> Iterator[Var | Array]:
    """A variable for each time that it is read or assigned."""
    for statement in nodes.walk(body):
        yield from variables_read(statement)
        if isinstance(statement, nodes.Assign):
            yield written(statement)
        elif isinstance(statement, nodes.For):
            yield statement.var
        elif isinstance(statement, Op):
            yield from (result for result in statement.results if isinstance(result, Var))


def expression(value: Any) -> str:
    """C++ for a scalar, inside a method of `Core`."""
    if isinstance(value, Const):
        return _constant(value)
    if isinstance(value, Var):
        return name_of(value)
    if isinstance(value, Element):
        return f"{name_of(value.array)}[position({expression(value.index)}, {value.array.length})]"
    return _apply(value)


def _constant(constant: Const) -> str:
    if not constant.dtype.is_float:
        return f"{scalar_type(constant.dtype)}({int(constant.value)}ull)"
    with np.errstate(over="ignore"):
        number = float(constant.dtype.numpy.type(constant.value))
    if math.isnan(number):
        return '__builtin_nanf("")'
    return f"({'-' * (number < 0)}INF)" if math.isinf(number) else f"({number!r}f)"


def _power_of_two(value: object) -> int | None:
    number = int(value.value) if isinstance(value, Const) else 0
    return number if number > 0 and number.bit_count() == 1 else None


def _apply(value: Apply) -> str:
    op, type_ = value.op, scalar_type(value.dtype)
    args = [expression(argument) for argument in value.args]
    if op in _INDEX_FUNCTIONS:
        return f"{type_}({_INDEX_FUNCTIONS[op]})"
    if op == "cast":
        truncates = value.args[0].dtype.is_float and value.dtype not in (DType.FP32, DType.BOOL)
        return f"{type_}(truncated({args[0]}))" if truncates else f"{type_}({args[0]})"
    if op == "select":
        return f"({args[0]} ? {args[1]} : {args[2]})"
    if op in DIVISIONS and value.dtype.is_float:
        return f"float_{op}({args[0]}, {args[1]})"
    if op in ("floor_div", "floor_mod") and (divisor := _power_of_two(value.args[1])):
        rest = f">> {divisor.bit_length() - 1}" if op == "floor_div" else f"& {divisor - 1}"
        return f"{type_}({type_}({args[0]}) {rest})"
    if op in _FUNCTIONS:
        return f"{_FUNCTIONS[op]}<{type_}>({args[0]}, {args[1]})"
    if op in ("<<", ">>"):
        shifted = f"u64({args[0]})" if op == "<<" else args[0]
        return f"{type_}({shifted} {op} ({args[1]} & {value.dtype.bits - 1}))"
    symbol = _SPELLINGS.get(op, op)
    return f"{type_}({symbol}{args[0]})" if len(args) == 1 else f"{type_}({args[0]} {symbol} {args[1]})"


def can_fail(value: object) -> bool:
    if isinstance(value, Apply):
        divides = value.op in DIVISIONS and not isinstance(value.args[1], Const)
        return divides or any(map(can_fail, value.args))
    return isinstance(value, Element)


def emit_assign(code: Code, assign: nodes.Assign) -> None:
    if can_fail(assign.target) or can_fail(assign.value):
        code.blame(assign)
    code.line(f"{expression(assign.target)} = {expression(assign.value)};")


def emit_control(
    code: Code, statement: nodes.If | nodes.For | nodes.While, emit: Callable[[Body], None]
) -> None:
    """`emit` writes the bodies."""
    if isinstance(statement, nodes.For):
        tested = (statement.start, statement.stop, statement.step)
        start, stop, step = map(expression, tested)
        counter = name_of(statement.var)
        if not isinstance(statement.step, Const) and statement.var.dtype is DType.INT64:
            code.refuse_unless(f"{step} > 0 || {start} >= {stop}", "a loop's step is not positive")
        head = f"for ({counter} = {start}; {counter} < {stop}; {counter} += {step})"
    else:
        tested = (statement.condition,) * 3
        head = f"{'if' if isinstance(statement, nodes.If) else 'while'} ({expression(statement.condition)})"
    if any(map(can_fail, tested)):
        code.blame(statement)
    first, *others = nodes.children(statement)
    with code.block(head):
        emit(first)
    if any(others):
        with code.block("else"):
            emit(others[0])
