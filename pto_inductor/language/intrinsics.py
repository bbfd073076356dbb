"""The functions of `pl` that declare things or compute scalars. Unlike ops, they are no instructions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pto_inductor import chip
from pto_inductor.errors import KernelError, LimitError
from pto_inductor.ir import revisions, scalars
from pto_inductor.ir.addresses import UNPLACED
from pto_inductor.ir.mutex_ids import UNASSIGNED
from pto_inductor.ir.nodes import Apply, Element, Scalar, Slot, TileGroup, TileRef, Var
from pto_inductor.ir.types import DType, Layout, Side, Space
from pto_inductor.language import constants, values
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.calls import KernelOnly
from pto_inductor.language.tile_type import TileType
from pto_inductor.language.values import (
    Group,
    NamedTuple,
    Range,
    Row,
    Struct,
    StructArray,
    Value,
    describe,
)

MAX_DEPTH = 1024  # slots of a group, and structs of an array


class Intrinsic(KernelOnly):
    def __init__(self, name: str, handler: Callable[..., Value]) -> None:
        parameters = list(inspect.signature(handler).parameters.values())[1:]
        shown = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        super().__init__(name, inspect.getdoc(handler), inspect.Signature(shown))
        self.handler = handler


INTRINSICS: dict[str, Intrinsic] = {}


def intrinsic(name: str) -> Callable[[Callable[..., Value]], Intrinsic]:
    return lambda handler: INTRINSICS.setdefault(name, Intrinsic(name, handler))


def known(value: Value, what: str) -> Any:
    value = values.plain(value)
    if not values.is_constant(value):
        raise KernelError(f"{what} must be known at compile time, but it is {describe(value)}")
    return value


def positive(value: Value, what: str) -> int:
    value = known(value, what)
    if not values.is_integer(value) or value < 1:
        raise KernelError(f"{what} must be a positive integer, not {describe(value)}")
    return value


def dtype_of(value: Value) -> DType:
    if not isinstance(value, DType):
        raise KernelError(f"`dtype` must be one of pl.DT_*, not {describe(value)}")
    return value


def scalar_dtype(value: Value) -> DType:
    if dtype_of(value).bits < 8 or (value.is_float and value.bits == 8):
        raise KernelError(f"{value!r} is only for storage, and no scalar can have it")
    return value


# Tiles.


def _ids(value: Value, what: str, limit: int) -> tuple[int, ...]:
    value = known(value, what)
    ids = () if value is None else value
    if not isinstance(ids, tuple) or not all(values.is_integer(each) and 0 <= each < limit for each in ids):
        raise KernelError(f"{what} must be a list of integers from 0 to {limit - 1}, not {describe(value)}")
    return ids


def event_ids(fwd_ids: Value, bwd_ids: Value) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return _ids(fwd_ids, "`fwd_ids`", chip.CROSS_CORE_IDS), _ids(bwd_ids, "`bwd_ids`", chip.CROSS_CORE_IDS)


def _declare(
    builder: Builder,
    tile_type: TileType,
    addresses: tuple[Value, ...],
    mutex_ids: list[tuple[int, ...]],
    events: tuple[tuple[int, ...], tuple[int, ...]] = ((), ()),
) -> TileGroup:
    if builder.region is not Region.KERNEL:
        raise KernelError(
            f"a tile cannot be declared in a {builder.region.value}", hint="pass it as an argument"
        )
    for address in addresses:
        if address is not None and (not values.is_integer(address) or address < 0):
            raise KernelError(f"a tile's address must be an integer from 0, not {describe(address)}")

    resolved = tile_type.in_revision(builder.revision)
    if resolved.space is Space.Mat and resolved.layout in (Layout.ND, Layout.DN) and resolved.dtype.bits < 64:
        builder.uses(revisions.PLAIN_L1_TILE)
    if tile_type.compact is None and tile_type.has_spare_rows:
        builder.uses(revisions.SPARE_ROWS_BY_DEFAULT)

    def make(name: str) -> TileGroup:
        written = builder.name_hint
        slots = tuple(
            Slot(
                builder.names.fresh(f"{name}_{index}"),
                resolved,
                UNPLACED if address is None else address,
                ids,
                builder.span,
                label=f"{written}[{index}]" if len(addresses) > 1 else written,
            )
            for index, (address, ids) in enumerate(zip(addresses, mutex_ids, strict=True))
        )
        return TileGroup(name, slots, *events)

    return builder.declare((tile_type, addresses, tuple(mutex_ids), events), make)


def _tile_type(value: Value) -> TileType:
    if not isinstance(value, TileType):
        raise KernelError(f"a tile is declared from a pl.TileType, not from {describe(value)}")
    return value


@intrinsic("make_tile")
def make_tile(builder: Builder, tile_type: Value, *, addr: Value = None, size: Value = None) -> TileRef:
    """One tile at the byte address `addr` of its memory space, or else where there is room.

    `auto_mutex` does not synchronise it.
    """
    if size is not None:
        positive(size, "`size`")
    return TileRef(
        _declare(builder, _tile_type(tile_type), (known(addr, "`addr`"),), [()]).slots, scalars.ZERO
    )


@intrinsic("make_tile_group")
def make_tile_group(
    builder: Builder,
    *,
    type: Value,
    addrs: Value = None,
    mutex_ids: Value = None,
    depth: Value = None,
    fwd_ids: Value = None,
    bwd_ids: Value = None,
) -> Group:
    """Tiles of one type that take turns: pick one with `.next()`, `.current()`, `.previous()` or `[i]`.

    `addrs` is one address for tiles that lie back to back, or one for each; without it they go where there
    is room. `mutex_ids` has an id, or a list of ids, for each tile; with "auto", or without it, give `depth`.
    `fwd_ids` and `bwd_ids` are the cross-core events with which the auto pipeline says that a tile is full,
    and that it is free again.
    """
    tile_type = _tile_type(type)
    per_slot = known(mutex_ids, "`mutex_ids`") or ()
    is_automatic = per_slot == "auto"
    if is_automatic:
        builder.uses(revisions.AUTOMATIC_MUTEXES)
        if not builder.auto_mutex:
            raise KernelError('mutex_ids="auto" needs @pl.jit(auto_mutex=True)')
        if depth is None:
            raise KernelError('a group with mutex_ids="auto" needs `depth`, its number of tiles')
        per_slot = ()
    if not isinstance(per_slot, tuple):
        raise KernelError(f'`mutex_ids` must be a list or "auto", not {describe(per_slot)}')
    locks = [_ids(ids if isinstance(ids, tuple) else (ids,), "mutex ids", chip.MUTEX_IDS) for ids in per_slot]
    if any(not ids or len(set(ids)) != len(ids) or len(ids) != len(locks[0]) for ids in locks):
        raise KernelError("every tile of a group needs the same number of mutex ids, all different")
    if depth is None and not locks:
        raise KernelError("a group without `mutex_ids` needs `depth`, its number of tiles")
    count = len(locks) if depth is None else positive(depth, "`depth`")
    if count > MAX_DEPTH:
        raise LimitError(f"a group has at most {MAX_DEPTH} tiles")
    addresses = known(addrs, "`addrs`")
    if addresses is None:
        addresses = (None,) * count
    elif values.is_integer(addresses):
        addresses = tuple(
            addresses + index * tile_type.slot_bytes(builder.revision) for index in range(count)
        )
    for name, given in (("addrs", addresses), ("mutex_ids", tuple(locks) or addresses)):
        if not isinstance(given, tuple) or len(given) != count:
            raise KernelError(f"the group has {count} tiles, but `{name}` is {describe(given)}")
    events = event_ids(fwd_ids, bwd_ids)
    group = _declare(
        builder, tile_type, addresses, locks or [UNASSIGNED if is_automatic else ()] * count, events
    )
    if count == 1:
        return Group(group, None)
    cursor = builder.variable(f"{group.name}_cursor", DType.INT64, mutable=True)
    builder.assign(cursor, scalars.integer(count - 1))  # so the first `next()` gives slot 0
    return Group(group, cursor)


# Aggregates.


def _field(name: str, initial: Value) -> tuple[list[Scalar], DType]:
    items = initial if isinstance(initial, tuple) and initial else (initial,)
    parts = [values.to_scalar(item, f"the field `{name}`") for item in items]
    return parts, scalars.storage_type(parts)


def _check_struct(name: Value, fields: dict[str, Value]) -> None:
    if not isinstance(name, str) or not fields:
        raise KernelError("a struct needs a name and at least one field", hint='pl.struct("Point", x=0, y=0)')


@intrinsic("struct")
def struct(builder: Builder, name: Value, /, **fields: Value) -> Struct:
    """A mutable record of scalars and of lists of scalars. Each field takes the type of its first value."""
    _check_struct(name, fields)
    storage: dict[str, Var | Element | Row] = {}
    for field, initial in fields.items():
        parts, dtype = _field(field, initial)
        label = f"{builder.name_hint}_{field}"
        if isinstance(initial, tuple):
            row = storage[field] = Row(builder.array(label, dtype, len(parts)), scalars.ZERO, len(parts))
            for element, part in zip(row.elements, parts, strict=True):
                builder.assign(element, part)
        else:
            variable = storage[field] = builder.variable(label, dtype, mutable=True)
            builder.assign(variable, parts[0])
    return Struct(storage)


@intrinsic("struct_array")
def struct_array(builder: Builder, size: Value, name: Value, /, **fields: Value) -> StructArray:
    """`size` structs with the same first values. The index may be a run-time value."""
    _check_struct(name, fields)
    length = positive(size, "the size of a struct array")
    columns = {}
    for field, initial in fields.items():
        parts, dtype = _field(field, initial)
        if length * len(parts) > constants.MAX_ITEMS:
            raise LimitError(f"a field of a struct array holds at most {constants.MAX_ITEMS:,} values in all")
        array = builder.array(f"{builder.name_hint}_{field}", dtype, length * len(parts))
        columns[field] = array, len(parts) if isinstance(initial, tuple) else None
        for index, part in enumerate(parts * length):
            if builder.loop_depth or part != scalars.constant(0, part.dtype):  # an array starts as zeros
                builder.assign(Element(array, scalars.integer(index), dtype), part)
    return StructArray(columns, length)


@intrinsic("array")
def array(builder: Builder, size: Value, /, *, dtype: Value) -> Row:
    """A mutable row of scalars, which every name for it shares. Write an element before you read it."""
    length = positive(size, "the size of an array")
    if length > constants.MAX_ITEMS:
        raise LimitError(f"an array holds at most {constants.MAX_ITEMS:,} values")
    return Row(builder.array(builder.name_hint, scalar_dtype(dtype), length), scalars.ZERO, length)


@intrinsic("make_tuple")
def make_tuple(builder: Builder, /, **fields: Value) -> NamedTuple:
    """An immutable record of any values, tiles and groups included."""
    if not fields:
        raise KernelError("pl.make_tuple needs at least one field", hint="pl.make_tuple(rows=m, columns=n)")
    return NamedTuple(tuple(fields), tuple(fields.values()))


# Control flow.


@intrinsic("constexpr")
def constexpr(builder: Builder, condition: Value, /) -> Value:
    """The condition of an `if`, refused unless it is known at compile time."""
    return known(condition, "the condition in pl.constexpr")


@intrinsic("range")
def counted(builder: Builder, start: Value, stop: Value = None, step: Value = 1, /) -> Range:
    """The bounds of a run-time `for` loop. The step is positive, and the loop is not unrolled."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    for bound in bounds:
        values.to_index(bound, "a bound of pl.range")
    return Range(*map(values.to_scalar, bounds))


@intrinsic("section_cube")
def section_cube(builder: Builder) -> Side:
    """`with pl.section_cube():` holds the code that only the cube core runs."""
    return Side.CUBE


@intrinsic("section_vector")
def section_vector(builder: Builder) -> Side:
    """`with pl.section_vector():` holds the code that only the vector cores run."""
    return Side.VECTOR


def _index_function(name: str, doc: str) -> None:
    def read(builder: Builder) -> Scalar:
        return Apply(name, (), DType.INT64)

    read.__doc__ = doc
    intrinsic(f"get_{name}")(read)


_index_function("block_idx", "This core's number: b on the cube of block b, 2b + s on its vector core s.")
_index_function("block_num", "The number of blocks in the launch.")
_index_function("subblock_idx", "Which of the block's two vector cores this is. 0 on the cube.")
_index_function("subblock_num", "2 on the vector cores of a kernel with both kinds of section, else 1.")
