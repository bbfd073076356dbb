"""Fills in the C++ of an op's record, and spells conversions, on the native vectors of runtime/lanes.h."""

from __future__ import annotations

import math
from enum import Enum

from pto_inductor.ir.nodes import Const, Op
from pto_inductor.ir.ops.record import Cpp
from pto_inductor.ir.types import DType
from pto_inductor.targets.cpu.code import converted_type, literal, unsupported


def _is_number(scalar: object) -> bool:
    return isinstance(scalar, Const) and not math.isnan(scalar.value)


def _cpp(op: Op) -> Cpp:
    return op.record.cpp or unsupported(op)


def formula(op: Op, type_: str, *operands: str) -> str:
    cpp = _cpp(op)
    if cpp.with_number and _is_number(op.operands.get("scalar")) and op.results[0].dtype.is_float:
        return cpp.with_number.format(*operands)
    return f"({cpp.text.format(*operands, T=type_)})"


def reduction(op: Op, type_: str) -> tuple[str, str]:
    """The identity of a reduction, and a lambda that combines two vectors."""
    identity = _cpp(op).identity or unsupported(op)
    combine = f"[](Lanes<{type_}> a, Lanes<{type_}> b) LAMBDA {{ return {formula(op, type_, 'a', 'b')}; }}"
    return identity.format(T=type_), combine


def round_mode(mode: Enum) -> str:
    name = mode.name.removeprefix("CAST_")
    return f"Round::{'RINT' if name == 'NONE' else name}"


def conversion(op: Op, source: DType, target: DType, mode: Enum, saturate: bool, operand: str) -> str:
    """The bits of `operand` as a `target`."""
    types = f"{converted_type(op, source)}, {converted_type(op, target)}"
    return f"convert<{types}, {round_mode(mode)}, {literal(saturate)}>({operand})"
