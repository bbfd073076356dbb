"""Ops that print or stop, and the scalar mailbox between the cores of a block."""

from __future__ import annotations

import re

from pto_inductor.ir.nodes import Op, Scalar, TensorRef, TileRef
from pto_inductor.ir.ops.common import constant, option, require, scalar, scalar_list, scalars
from pto_inductor.ir.ops.record import REQUIRED, Access, Kind, OpRecord, Param
from pto_inductor.ir.types import DType, Pipe, Space

# Any `%` starts a match, so that a bad conversion is seen. Widths have two digits, to bound the output.
CONVERSION = re.compile(r"%([-+ #0]*\d{0,2}(?:\.\d{1,2})?)(.?)", re.DOTALL)


def _check_format(op: Op) -> None:
    text = op.options.get("format_str") or ""
    require(op, isinstance(text, str), "the format must be a string")
    letters = [letter for _, letter in CONVERSION.findall(text)]
    for letter in letters:
        require(op, letter and letter in "diuxfp", f"cannot print %{letter}", "use %d, %i, %u, %x, %f or %p")
    values = scalar_list(op, "args") if "args" in op.operands else ()
    require(
        op, len(letters) == len(values), f"the format takes {len(letters)} values, but {len(values)} follow"
    )
    for letter, value in zip(letters, values, strict=True):
        require(op, (letter == "p") != isinstance(value, Scalar), "%p prints a pointer, and only %p does")
        if letter != "p":
            legal = value.dtype is DType.FP32 if letter == "f" else not value.dtype.is_float
            require(
                op,
                legal,
                f"%{letter} cannot print a {value.dtype.name}",
                "%f takes FP32, the others integers",
            )


def _check_dump(op: Op) -> None:
    data = op.operands["data"]
    assert isinstance(data, TileRef | TensorRef)
    require(op, ("offsets" in op.operands) == ("shapes" in op.operands), "`offsets` and `shapes` go together")
    require(
        op, isinstance(data, TileRef) or "workspace" not in op.operands, "only a tile needs a `workspace`"
    )
    require(op, isinstance(op.options["flag"], str | None), "`flag` must be a string")
    if "shapes" in op.operands:
        rank = 2 if isinstance(data, TileRef) else len(data.shape)
        offsets, shapes = scalar_list(op, "offsets"), scalar_list(op, "shapes")
        require(op, len(offsets) == len(shapes) == rank, f"`offsets` and `shapes` need {rank} values each")
        require(
            op, all(size is None or size > 0 for size in map(constant, shapes)), "`shapes` must be positive"
        )


def _format(default: object = REQUIRED) -> tuple[Param, ...]:
    return (
        Param("format_str", (Kind.OPTION,), Access.NONE, default=default),
        Param("args", (Kind.SCALAR, Kind.TENSOR), Access.NONE, default=None, variadic=True),
        _LOCATION,
    )


_LOCATION = option("loc", (False, True), default=False)
RECORDS = (
    OpRecord(
        "printf", "Print scalars, as C's `printf` does.", "printf", _format(), None, check=_check_format
    ),
    OpRecord(
        "pto_assert",
        "Print a message if the condition is false. The kernel goes on: follow it with `trap` to stop.",
        "assert",
        (scalar("condition"), *_format(None)),
        None,
        check=_check_format,
    ),
    OpRecord("trap", "Stop the kernel with an error.", "trap", (), None),
    OpRecord(
        "dump_data",
        "Print a tensor, a UB tile or an accumulator, or the window at `offsets` of size `shapes`.",
        "dump",
        (
            Param("data", (Kind.TILE, Kind.TENSOR), spaces=(Space.Vec, Space.Acc)),
            scalars("offsets", default=None),
            scalars("shapes", default=None),
            Param("workspace", (Kind.TENSOR,), Access.WRITE, default=None, keyword_only=True),
            _LOCATION,
            option("flag", default=None),
            option("logical_order", (False, True), default=False),
        ),
        None,
        check=_check_dump,
    ),
    OpRecord(
        "ssbuf_store",
        "Write a struct at a byte offset of the small buffer that the cores of a block share.",
        "ssbuf_store",
        (scalars("struct_var"), scalar("offset")),
        Pipe.S,
    ),
    OpRecord(
        "ssbuf_load",
        "Read a struct from a byte offset of the small buffer that the cores of a block share.",
        "ssbuf_load",
        (Param("struct_var", (Kind.SCALARS,), Access.WRITE), scalar("offset")),
        Pipe.S,
    ),
)
