"""Ops that fill a tile, turn it, reach one element, or change how a tile or tensor is described."""

from __future__ import annotations

from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op, TensorRef, TileRef, Var
from pto_inductor.ir.ops.common import (
    INT16S,
    INT32S,
    INT64S,
    NUMBERS,
    STORABLE,
    constant,
    option,
    output,
    require,
    require_one_dtype,
    require_row_major,
    scalar,
    scalar_list,
    scalars,
    tile,
    tile_ref,
    tile_type,
)
from pto_inductor.ir.ops.enums import FillPadMode
from pto_inductor.ir.ops.record import Access, Kind, OpRecord, Param
from pto_inductor.ir.types import DType, Pad, Pipe, Space


def _check_fillpad(op: Op) -> None:
    out, src = tile_type(op, "out"), tile_type(op, "src")
    require(op, out.pad is not Pad.null, "`out` names no value to pad with", "give its TileType a `pad=`")
    require(op, out.dtype.bits == src.dtype.bits, "`out` and `src` must have elements of one size")
    if op.options["mode"] is FillPadMode.EXPAND:
        fits = all(a >= b for a, b in zip(out.shape, src.shape, strict=True))
        require(op, fits, f"`out` {list(out.shape)} is smaller than `src` {list(src.shape)}")
    else:
        message = f"`out` is {list(out.shape)} and `src` is {list(src.shape)}"
        require(op, out.shape == src.shape, message, "pass mode=pl.FillPadMode.EXPAND")


def _check_transpose(op: Op) -> None:
    require_one_dtype(op)
    require_row_major(op)
    require(op, tile_ref(op, "out") != tile_ref(op, "src"), "cannot work in place", "use a second tile")


def _element_dtype(op: Op) -> DType:
    container = op.operands["container"]
    assert isinstance(container, TileRef | TensorRef)
    return container.type.dtype if isinstance(container, TileRef) else container.dtype


def _check_element(op: Op) -> None:
    dtype = _element_dtype(op)
    require(
        op, dtype in (*NUMBERS, *INT64S, DType.BOOL), f"{dtype.name} is only stored: no scalar can hold it"
    )


def _check_valid_shape(op: Op) -> None:
    type_, shape = tile_type(op, "tile"), scalar_list(op, "shape")
    require(op, len(shape) == 2, f"`shape` needs 2 sizes, and has {len(shape)}")
    for axis, size, limit in zip(("rows", "columns"), map(constant, shape), type_.shape, strict=True):
        if size is not None and not 0 < size <= limit:
            message = f"set_validshape: {size} {axis} do not fit a tile of {list(type_.shape)}"
            raise BoundsError(message, op.span, f"keep them between 1 and {limit}")


def _check_stride(op: Op) -> None:
    require(op, len(scalar_list(op, "stride")) == 2, "`stride` needs 2 values, for rows and for columns")


def _container(access: Access) -> Param:
    return Param("container", (Kind.TILE, Kind.TENSOR), access, (Space.Vec,))


RECORDS = (
    OpRecord(
        "expands",
        "Fill the valid region of `out` with a scalar.",
        "fill",
        (output(), scalar("scalar")),
        Pipe.V,
        (*NUMBERS, *INT64S),
    ),
    OpRecord(
        "fill_index",
        "Write `start, start + 1, ...` along the valid columns of the first row.",
        "fill_index",
        (output(), scalar("start")),
        Pipe.V,
        (*INT16S, *INT32S),
    ),
    OpRecord(
        "fillpad",
        "Copy the valid region of `src`, and fill the rest of `out` with `out`'s pad value.",
        "fillpad",
        (output(), tile("src"), option("mode", FillPadMode, default=FillPadMode.NORMAL)),
        Pipe.V,
        tuple(dtype for dtype in STORABLE if dtype.bits <= 32),
        check=_check_fillpad,
    ),
    OpRecord(
        "transpose",
        "Write the transpose of `src`'s valid region.",
        "transpose",
        (output(), tile("src")),
        Pipe.V,
        tuple(dtype for dtype in STORABLE if 8 <= dtype.bits <= 32),
        check=_check_transpose,
    ),
    OpRecord(
        "getval",
        "Read the element that lies `offset` elements into a UB tile or a tensor.",
        "getval",
        (_container(Access.READ), scalar("offset")),
        Pipe.S,
        results=lambda op: (Var("", _element_dtype(op)),),
        check=_check_element,
    ),
    OpRecord(
        "setval",
        "Write the element that lies `offset` elements into a UB tile or a tensor.",
        "setval",
        (_container(Access.WRITE), scalar("offset"), scalar("value")),
        Pipe.S,
        check=_check_element,
    ),
    OpRecord(
        "set_validshape",
        "Set the rows and columns that later ops use, of one tile or of every tile of a group.",
        "set_validshape",
        (Param("tile", (Kind.TILE,), Access.NONE), scalars("shape")),
        None,
        check=_check_valid_shape,
    ),
    OpRecord(
        "valid_shape",
        "Read a tile's valid rows or columns. It is written `tile.valid_shape[axis]`.",
        "valid_shape",
        (Param("tile", (Kind.TILE,), Access.NONE), option("axis", (0, 1))),
        None,
        results=lambda op: (Var("", DType.INT64),),
        exported=False,
    ),
    OpRecord(
        "set_stride",
        "Set the row and column strides, in elements, of later copies. Offsets keep the old strides.",
        "set_stride",
        (Param("tensor", (Kind.TENSOR,), Access.NONE), scalars("stride")),
        None,
        check=_check_stride,
    ),
)
