"""What the records are written with: sets of dtypes, kinds of parameter, and rules that many ops share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import Const, Op, Operand, Scalar, TensorRef, TileRef
from pto_inductor.ir.ops.record import REQUIRED, Access, Kind, OpRecord, Param
from pto_inductor.ir.types import DType, Layout, Pipe, Space, TileType

INT8S = (DType.INT8, DType.UINT8)
INT16S = (DType.INT16, DType.UINT16)
INT32S = (DType.INT32, DType.UINT32)
INT64S = (DType.INT64, DType.UINT64)
INTEGERS = (*INT8S, *INT16S, *INT32S)
FLOATS = (DType.FP16, DType.FP32)
NUMBERS = (*INTEGERS, *FLOATS, DType.BF16)
FP8S = (DType.FP8E4M3FN, DType.FP8E5M2)
FP4S = (DType.FP4E2M1, DType.FP4E1M2)
STORABLE = (*NUMBERS, *INT64S, *FP8S, *FP4S, DType.FP8E8M0, DType.HF8)


def tile(name: str, *spaces: Space, access: Access = Access.READ, default: Any = REQUIRED) -> Param:
    return Param(name, (Kind.TILE,), access, spaces or (Space.Vec,), default)


def output(name: str = "out", *spaces: Space) -> Param:
    return tile(name, *spaces, access=Access.WRITE)


def scratch(name: str = "tmp", default: Any = REQUIRED) -> Param:
    """A tile that the op locks, and leaves untouched on this chip."""
    return tile(name, access=Access.NONE, default=default)


def tile_or_scalar(name: str) -> Param:
    return Param(name, (Kind.TILE, Kind.SCALAR), spaces=(Space.Vec,))


def scalar(name: str, *, keyword_only: bool = False) -> Param:
    return Param(name, (Kind.SCALAR,), keyword_only=keyword_only)


def scalars(name: str, default: Any = REQUIRED) -> Param:
    return Param(name, (Kind.SCALARS,), default=default)


def option(name: str, choices: type[Enum] | tuple[Any, ...] | None = None, default: Any = REQUIRED) -> Param:
    return Param(name, (Kind.OPTION,), Access.NONE, default=default, keyword_only=True, choices=choices)


def pipe_of(op: Op) -> Pipe | None:
    pipe = op.record.pipe
    return pipe(op) if callable(pipe) else pipe


def primitives(op: Op) -> Iterator[Op]:
    """The ops that `op` stands for. A target implements only these; the locks stay with `op`."""
    parts = op.record.expand(op) if op.record.expand else None
    if parts is None:
        yield op
    else:
        for part in parts:
            yield from primitives(part)


def call(record: OpRecord, like: Op, *operands: Operand, **options: Any) -> Op:
    """A call of `record` on the line of `like`, for `expand`."""
    names = (param.name for param in record.params)
    defaults = {param.name: param.default for param in record.params if Kind.OPTION in param.kinds}
    return Op(record, dict(zip(names, operands, strict=False)), defaults | options, like.span)


def main_dtype(op: Op) -> DType | None:
    """The dtype that `record.dtypes` restricts: that of the first tile read, or else of the first tile."""
    params = [param for param in op.record.params if isinstance(op.operands.get(param.name), TileRef)]
    params.sort(key=lambda param: param.access is not Access.READ)
    return tile_type(op, params[0].name).dtype if params else None


def tile_ref(op: Op, name: str) -> TileRef:
    operand = op.operands[name]
    assert isinstance(operand, TileRef)
    return operand


def tile_type(op: Op, name: str) -> TileType:
    return tile_ref(op, name).type


def tile_types(op: Op) -> Mapping[str, TileType]:
    """The tiles that the op reads or writes, by parameter name."""
    used = (param.name for param in op.record.params if param.access is not Access.NONE)
    return {name: tile_type(op, name) for name in used if isinstance(op.operands.get(name), TileRef)}


def tensor_ref(op: Op, name: str) -> TensorRef:
    operand = op.operands[name]
    assert isinstance(operand, TensorRef)
    return operand


def scalar_list(op: Op, name: str) -> tuple[Scalar, ...]:
    operand = op.operands[name]
    assert isinstance(operand, tuple)
    return operand


def constant(value: Operand | None) -> int | None:
    return int(value.value) if isinstance(value, Const) else None


def names(dtypes: Iterable[DType]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def require(op: Op, condition: object, message: str, hint: str | None = None) -> None:
    if not condition:
        raise KernelError(f"{op.record.name}: {message}", op.span, hint)


def require_dtype(op: Op, name: str, allowed: tuple[DType, ...], hint: str | None = None) -> None:
    dtype = tile_type(op, name).dtype
    require(op, dtype in allowed, f"`{name}` is {dtype.name}, and must be one of {names(allowed)}", hint)


def require_one_dtype(op: Op, *operands: str) -> None:
    dtypes = {name: type_.dtype for name, type_ in tile_types(op).items() if not operands or name in operands}
    found = ", ".join(f"`{name}` is {dtype.name}" for name, dtype in dtypes.items())
    require(op, len(set(dtypes.values())) <= 1, f"needs one dtype, but {found}", "convert with pl.cast")


def require_row_major(op: Op, *operands: str) -> None:
    for name, type_ in tile_types(op).items():
        require(
            op,
            type_.layout is Layout.ND or (operands and name not in operands),
            f"`{name}` is {type_.layout.name}, and must be row-major (ND)",
            "declare a [1, R] ND tile at the address of an [R, 1] DN one, and compute on that",
        )


def check_parts(op: Op) -> None:
    """The rules of a composed op are those of its parts."""
    for part in primitives(op):
        record, dtype = part.record, main_dtype(part)
        if dtype and record.dtypes:
            hint = "pl.cast it to FP32 first" if DType.FP32 in record.dtypes else None
            require(op, dtype in record.dtypes, f"takes {names(record.dtypes)}, not {dtype.name}", hint)
        if record.check:
            record.check(part)


def composed(
    name: str,
    summary: str,
    params: tuple[Param, ...],
    expand: Callable[[Op], tuple[Op, ...]],
    *,
    pipe: Pipe | Callable[[Op], Pipe] = Pipe.V,
    dtypes: tuple[DType, ...] = (),
    exported: bool = True,
) -> OpRecord:
    """An op that is only another spelling of one or more others."""
    return OpRecord(
        name, summary, "composed", params, pipe, dtypes, check=check_parts, expand=expand, exported=exported
    )
