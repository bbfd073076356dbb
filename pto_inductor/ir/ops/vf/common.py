"""What the records of `vf` ops share: parameters, result types and rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import Address, Op, Operand, Register, RegisterKind
from pto_inductor.ir.ops.record import REQUIRED, Access, Cpp, Kind, OpRecord, Param
from pto_inductor.ir.ops.vf.enums import MergeMode
from pto_inductor.ir.types import DType, Pipe, Space

SIGNED = (DType.INT8, DType.INT16, DType.INT32, DType.INT64)
INTEGERS = (*SIGNED, DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64)
WIDE_INTEGERS = tuple(dtype for dtype in INTEGERS if dtype.bits > 8)
FLOATS = (DType.FP16, DType.FP32)
NUMBERS = (*INTEGERS, *FLOATS, DType.BF16)

Results = Callable[[Op], tuple[Register, ...]]


def lane_bytes(dtype: DType) -> int:
    """4-bit elements move in pairs, so no lane is narrower than a byte."""
    return max(1, dtype.bits // 8)


def operand(name: str, *kinds: Kind, optional: bool = False, keyword_only: bool = False) -> Param:
    default = None if optional else REQUIRED
    return Param(name, kinds or (Kind.REGISTER,), default=default, keyword_only=keyword_only)


def address(name: str, access: Access) -> Param:
    return Param(name, (Kind.ADDRESS,), access, (Space.Vec,))


def option(name: str, default: Any = None, choices: type[Enum] | tuple[Any, ...] | None = None) -> Param:
    if choices is None and isinstance(default, Enum):
        choices = type(default)
    return Param(name, (Kind.OPTION,), Access.NONE, default=default, keyword_only=True, choices=choices)


MASK = operand("mask", Kind.MASK)
ZEROING = option("mode", MergeMode.ZEROING, (MergeMode.ZEROING,))
ZEROING_OR_MERGING = option("mode", MergeMode.ZEROING)
DTYPE = option("dtype", choices=DType)


def record(
    name: str,
    summary: str,
    form: str,
    params: tuple[Param, ...],
    cost: str | None,
    *,
    results: Results | None = None,
    dtypes: tuple[DType, ...] = (),
    meaning: Callable[..., Any] | None = None,
    cpp: Cpp | None = None,
    check: Callable[[Op], None] | None = None,
    depends_on: Callable[[Op], Iterable[str]] | None = None,
) -> OpRecord:
    """`cost` is a key of `chip.VECTOR_INSTRUCTIONS`, or None for an op that issues no instruction."""
    if results and not any(param.name == "dtype" for param in params):
        params += (DTYPE,)  # it declares the destination, so every op that has one takes it

    def check_all(op: Op) -> None:
        first = sources(op)[0] if dtypes else None
        if is_vector(first) and dtype_of(first) not in dtypes:
            raise KernelError(
                f"vf.{name} does not take {dtype_of(first)!r}",
                op.span,
                f"convert with vf.astype to one of {', '.join(map(repr, dtypes))}",
            )
        if check:
            check(op)

    return OpRecord(
        f"vf.{name}",
        summary,
        f"vf.{form}",
        params,
        Pipe.V,
        dtypes,
        meaning,
        results,
        check_all,
        cost,
        cpp=cpp,
        depends_on=depends_on,
    )


def sources(op: Op) -> list[Operand]:
    """The operands other than the mask, in the order of the parameters."""
    names = (param.name for param in op.record.params if param.name != "mask")
    return [op.operands[name] for name in names if name in op.operands]


def dtype_of(value: Any) -> DType:
    return value.tile.type.dtype if isinstance(value, Address) else value.dtype


def is_mask(value: object) -> bool:
    return isinstance(value, Register) and value.kind is RegisterKind.MASK


def is_vector(value: object) -> bool:
    return isinstance(value, Register) and value.kind is RegisterKind.VECTOR


def like_source(op: Op) -> tuple[Register, ...]:
    """One register of the first operand's kind, and of its dtype unless `dtype=` gives another."""
    first = sources(op)[0]
    kind = RegisterKind.MASK if is_mask(first) else RegisterKind.VECTOR
    return (Register("", kind, op.options.get("dtype") or dtype_of(first)),)


def two_like_source(op: Op) -> tuple[Register, ...]:
    return like_source(op) * 2


def one(kind: RegisterKind, default: DType = DType.FP32) -> Results:
    return lambda op: (Register("", kind, op.options.get("dtype") or default),)


def require(condition: object, op: Op, rule: str, hint: str | None = None) -> None:
    if not condition:
        raise KernelError(f"{op.record.name} {rule}", op.span, hint)


def same_types(op: Op) -> None:
    """The sources and the destination are all masks, or all vectors of one dtype."""
    registers = [value for value in (*sources(op), *op.results) if isinstance(value, Register)]
    if all(map(is_mask, registers)):
        return
    require(all(map(is_vector, registers)), op, "mixes vector registers with registers of another kind")
    dtypes = dict.fromkeys(register.dtype for register in registers)
    require(
        len(dtypes) == 1,
        op,
        f"needs one dtype in its sources and its destination, but has {' and '.join(map(repr, dtypes))}",
        "convert with vf.astype; a register keeps the dtype of its first assignment, so use a new name",
    )
