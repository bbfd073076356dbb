"""C++ for each lane-wise op, on the native vectors of runtime/lanes.h. Tile ops and `vf` ops share it."""

from __future__ import annotations

import math
from enum import Enum

from pto_inductor.ir.nodes import Const, Op
from pto_inductor.ir.types import DType
from pto_inductor.targets.cpu.code import element_type, literal, unsupported

# By the op's name, or each of its names. `{T}` is the element type.
_FORMULAS = {
    "add adds sum": "{0} + {1}",
    "sub subs": "rounded({0}) - rounded({1})",
    "mul muls prod": "{0} * {1}",
    "div": "divide({0}, {1})",
    "max maxs maximum": "maximum({0}, {1})",
    "min mins minimum": "minimum({0}, {1})",
    "and_": "{0} & {1}",
    "or_": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not_": "~{0}",
    "shl shift_left": "shift_left({0}, {1})",
    "shr shift_right": "shift_right({0}, {1})",
    "neg": "-{0}",
    "abs": "absolute({0})",
    "abs_sub": "absolute(rounded({0}) - rounded({1}))",
    "relu": "maximum({0}, Lanes<{T}>{{}})",
    "leaky_relu prelu": "{0} >= 0 ? {0} : {0} * {1}",
    "exp": "exponential({0})",
    "expdif exp_sub": "exponential_of_difference(rounded({0}) - rounded({1}))",
    "log ln": "logarithm({0})",
    "log2": f"logarithm({{0}}) * {1 / math.log(2)}f",
    "log10": f"logarithm({{0}}) * {1 / math.log(10)}f",
    "sqrt": "square_root({0})",
    "rsqrt": "1 / square_root({0})",
    "recip": "1 / {0}",
    "axpy mul_add_dst": "{1} * {2} + {0}",
    "mul_dst_add": "{0} * {1} + {2}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}
_BY_NAME = {name: text for names, text in _FORMULAS.items() for name in names.split()}
# Against a bound that is no NaN, one instruction passes NaN on.
_BOUNDS = {"maxs": "max_or_second", "mins": "min_or_second"}
_FAMILIES = ("vf.", "reduce_", "row_", "col_", "expand_")
_IDENTITIES = {
    "sum": "Lanes<{T}>{{}}",
    "prod": "broadcast<{T}>(1)",
    "max": "lowest<{T}>()",
    "min": "highest<{T}>()",
}


def _stem(op: Op) -> str:
    name = op.record.name
    for prefix in _FAMILIES:
        name = name.removeprefix(prefix)
    return name


def _is_number(scalar: object) -> bool:
    return isinstance(scalar, Const) and not math.isnan(scalar.value)


def formula(op: Op, type_: str, *operands: str) -> str:
    if _stem(op) not in _BY_NAME:
        unsupported(op)
    if _stem(op) in _BOUNDS and op.results[0].dtype.is_float and _is_number(op.operands["scalar"]):
        return f"{_BOUNDS[_stem(op)]}({operands[1]}, {operands[0]})"
    return f"({_BY_NAME[_stem(op)].format(*operands, T=type_)})"


def reduction(op: Op, type_: str) -> tuple[str, str]:
    """The identity of a reduction, and a lambda that combines two vectors."""
    combine = f"[](Lanes<{type_}> a, Lanes<{type_}> b) LAMBDA {{ return {formula(op, type_, 'a', 'b')}; }}"
    return _IDENTITIES[_stem(op)].format(T=type_), combine


def round_mode(mode: Enum) -> str:
    name = mode.name.removeprefix("CAST_")
    return f"Round::{'RINT' if name == 'NONE' else name}"


def conversion(op: Op, source: DType, target: DType, mode: Enum, saturate: bool, operand: str) -> str:
    """The bits of `operand` as a `target`."""
    types = f"{element_type(op, source)}, {element_type(op, target)}"
    return f"convert<{types}, {round_mode(mode)}, {literal(saturate)}>({operand})"
