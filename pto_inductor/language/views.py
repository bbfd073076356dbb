"""Other ways to see the bytes of a tile: slices, and `pl.reinterpret`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from pto_inductor import chip
from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir import revisions, scalars, types
from pto_inductor.ir.nodes import Const, Scalar, Slot, TileGroup, TileRef
from pto_inductor.ir.ops import OPS
from pto_inductor.ir.types import Layout, Space
from pto_inductor.language import values
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.calls import emit_op
from pto_inductor.language.intrinsics import intrinsic
from pto_inductor.language.tile_type import TileType
from pto_inductor.language.values import Group, Value, describe

_SLICEABLE = {
    Space.Vec: (Layout.ND, Layout.DN, Layout.NZ),
    Space.Mat: (Layout.ND, Layout.DN, Layout.NZ, Layout.ZN),
    Space.Acc: (Layout.NZ,),
}


def _aliases(
    builder: Builder, slots: tuple[Slot, ...], type_: types.TileType, key: Hashable, is_slice: bool
) -> TileGroup:
    if builder.region is not Region.KERNEL:
        raise KernelError(f"a view of a tile cannot be made in a {builder.region.value}")

    def make(name: str) -> TileGroup:
        aliases = (
            replace(
                slot,
                name=builder.names.fresh(f"{name}_{index}"),
                type=type_,
                span=builder.span,
                base=slot.base or slot,
                sliced_from=(slot.sliced_from or slot) if is_slice else None,
            )
            for index, slot in enumerate(slots)
        )
        return TileGroup(name, tuple(aliases))

    return builder.declare((slots, type_, key), make)


def sliced(builder: Builder, tile: TileRef, bounds: tuple[Value, ...]) -> TileRef:
    """`tile[r0:r1, c0:c1]` keeps the tile's physical shape. It starts further on, and less of it is valid."""
    type_ = tile.type
    if type_.layout not in _SLICEABLE.get(type_.space, ()):
        message = f"a {type_.layout.name} tile in MemorySpace.{type_.space.name} cannot be sliced"
        raise KernelError(message, hint="pass an `offset` to the pl.move that fills it")
    if type_.space is not Space.Vec or type_.layout is Layout.NZ:
        builder.uses(revisions.FRACTAL_SLICE)
    if len(bounds) != 2 or not all(isinstance(each, slice) and each.step in (None, 1) for each in bounds):
        raise KernelError("a view of a tile takes two slices without steps", hint="tile[r0:r1, c0:c1]")
    last_set = builder.valid_shapes.get(tile, (-1, -1))
    (row, rows), (column, columns) = (
        _window(bounds[axis], type_.shape[axis], (type_.valid_shape[axis], last_set[axis])) for axis in (0, 1)
    )
    offset = scalars.binary("+", tile.byte_offset or scalars.ZERO, _byte_offset(type_, row, column))
    resizable = replace(type_, valid_shape=(-1, -1))
    slots = _aliases(builder, tile.slots, resizable, (row, column, rows, columns), is_slice=True).slots
    view = builder.freeze(TileRef(slots, tile.index, offset), "offset")
    emit_op(builder, OPS["set_validshape"], {"tile": view, "shape": (rows, columns)})
    return view


def _byte_offset(type_: types.TileType, row: Scalar, column: Scalar) -> Scalar:
    def times(value: Scalar, factor: int) -> Scalar:
        return scalars.binary("*", value, scalars.integer(factor))

    turned = type_.layout in (Layout.DN, Layout.ZN)
    (line, along), (lines, width) = (
        ((column, row), type_.shape[::-1]) if turned else ((row, column), type_.shape)
    )
    if type_.layout in (Layout.ND, Layout.DN):
        return times(scalars.binary("+", times(line, width), along), max(1, type_.dtype.bits // 8))
    block = type_.block_bytes
    per_block = block * 8 // type_.dtype.bits
    for start, unit in ((line, chip.FRACTAL_ROWS), (along, per_block)):
        if isinstance(start, Const) and start.value % unit:
            message = (
                f"a slice of an {type_.layout.name} tile cannot start at {start.value}, inside a fractal"
            )
            raise BoundsError(message, hint=f"start at a multiple of {unit}")
    blocks = scalars.binary("//", along, scalars.integer(per_block))
    return times(scalars.binary("+", times(blocks, lines), line), block)


def _window(bound: slice, extent: int, valid_sizes: tuple[Value, ...]) -> tuple[Scalar, Scalar]:
    """The start and size of a slice. As in the vendor's compiler, only a constant start is clipped."""
    start = values.to_index(bound.start or 0, "the start of a slice")
    stop = values.to_index(extent if bound.stop is None else bound.stop, "the end of a slice")
    if isinstance(stop, Const):
        stop = scalars.binary("min", stop, scalars.integer(extent))
    if isinstance(start, Const):
        if not 0 <= start.value < extent:
            raise BoundsError(f"index {start.value} is outside a tile's axis of {extent}")
        for valid in valid_sizes:
            if valid != -1:
                stop = scalars.binary("min", stop, values.to_scalar(valid))
    return start, scalars.binary("-", stop, start)


@intrinsic("reinterpret")
def reinterpret(
    builder: Builder, tile: Value, /, *, dtype: Value = None, shape: Value = None, layout: Value = None
) -> TileRef | Group:
    """The bytes of a tile, or of a group's tiles, under another dtype, shape or layout. Nothing is converted.

    The view shares the mutexes, and a group's turn. It has a valid shape of its own, which starts full.
    """
    if not isinstance(tile, TileRef | Group):
        raise KernelError(f"pl.reinterpret needs a tile or a tile group, not {describe(tile)}")
    if dtype is None and shape is None and layout is None:
        raise KernelError("pl.reinterpret needs at least one of `dtype`, `shape` and `layout`")
    if dtype is not None and shape is None:
        raise KernelError("pl.reinterpret needs `shape` when `dtype` is given")
    if isinstance(tile, TileRef) and tile.byte_offset is not None:
        raise KernelError(
            "a slice cannot be reinterpreted here", hint="reinterpret the tile, then slice that"
        )
    slots = tile.slots if isinstance(tile, TileRef) else tile.declaration.slots
    old, room = slots[0].type, (slots[0].base or slots[0]).type.bytes
    new = TileType(
        values.plain(shape) or old.shape,
        dtype or old.dtype,
        old.space,
        layout=layout or (None if old.shape[1] == 1 else old.layout),
        fractal=old.fractal,
        pad=old.pad,
        compact=old.compact,
    ).resolved
    if new.bytes > room:
        raise BoundsError(
            f"the view would have {new.bytes:,} bytes, but `{slots[0].label}` has only {room:,}"
        )
    group = _aliases(builder, slots, new, None, is_slice=False)
    return TileRef(group.slots, tile.index) if isinstance(tile, TileRef) else Group(group, tile.cursor)
