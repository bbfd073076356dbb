"""What a name can hold while a kernel is parsed, beyond Python constants and the operands of the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import (
    Address,
    Array,
    Const,
    Element,
    Pointer,
    Register,
    Scalar,
    TensorRef,
    TileGroup,
    TileRef,
    Var,
)
from pto_inductor.ir.types import DType, spell

Value = Any
Number = int | float | bool


@dataclass(frozen=True)
class Group:
    declaration: TileGroup
    cursor: Var | None  # None with a single slot


@dataclass(frozen=True)
class Ptr:
    pointer: Pointer
    byte_offset: Scalar
    dtype: DType
    is_null: Scalar = scalars.FALSE  # for a parameter, whether the launch passed None


@dataclass(frozen=True)
class Range:
    start: Scalar
    stop: Scalar
    step: Scalar


@dataclass(frozen=True)
class Row:
    """An array field of a struct: `length` elements of `array` from `start`."""

    array: Array
    start: Scalar
    length: int

    def element(self, index: Scalar) -> Element:
        return Element(self.array, scalars.binary("+", self.start, index), self.array.dtype)

    @property
    def elements(self) -> tuple[Element, ...]:
        return tuple(self.element(scalars.integer(index)) for index in range(self.length))


@dataclass(frozen=True, eq=False)
class Struct:
    """A `pl.struct` or tiling data. Every name for it shares its storage."""

    fields: dict[str, Var | Element | Row]
    is_tiling: bool = False


@dataclass(frozen=True, eq=False)
class StructArray:
    columns: dict[str, tuple[Array, int | None]]  # each field's storage, and its length if it is an array
    length: int


@dataclass(frozen=True)
class StructItem:
    """`structs[index]`."""

    structs: StructArray
    index: Scalar

    @property
    def fields(self) -> dict[str, Var | Element | Row]:
        return {
            name: Element(array, self.index, array.dtype)
            if length is None
            else Row(array, scalars.binary("*", self.index, scalars.integer(length)), length)
            for name, (array, length) in self.structs.columns.items()
        }


@dataclass(frozen=True)
class NamedTuple:
    names: tuple[str, ...]
    items: tuple[Value, ...]


_OPERANDS = Scalar | TileRef | TensorRef | Address | Register
RUN_TIME = _OPERANDS | Group | Ptr | Range | Row | Struct | StructArray | StructItem | NamedTuple

_DESCRIPTIONS: dict[type, str] = {
    TileRef: "a tile",
    TensorRef: "a tensor",
    Address: "a tile address",
    Register: "a register",
    Group: "a tile group",
    Ptr: "a pointer",
    Range: "a pl.range",
    Row: "an array",
    Struct: "a struct",
    StructItem: "a struct",
    StructArray: "a struct array",
    NamedTuple: "a named tuple",
}


def describe(value: Value) -> str:
    if isinstance(value, Scalar):
        return f"a run-time {value.dtype!r} scalar"
    if isinstance(value, tuple | list):
        return f"a list of {len(value)}" if not is_constant(value) or len(value) > 8 else repr(list(value))
    if value is None or isinstance(value, Number | Enum):
        return spell(value)
    return _DESCRIPTIONS.get(type(value)) or f"a {type(value).__name__}"


def is_constant(value: Value) -> bool:
    if isinstance(value, tuple | list):
        return all(is_constant(item) for item in value)
    return not isinstance(value, RUN_TIME)


def plain(value: Value) -> Value:
    """`value` with typed constants as Python numbers, for a position that is read at compile time."""
    if isinstance(value, tuple | list):
        return tuple(plain(item) for item in value)
    return value.value if isinstance(value, Const) else value


def contiguous_strides(shape: Sequence[Scalar]) -> tuple[Scalar, ...]:
    strides: list[Scalar] = [scalars.ONE]
    for size in reversed(shape[1:]):
        strides.append(scalars.binary("*", size, strides[-1]))
    return tuple(reversed(strides))


def is_integer(value: Value) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def to_scalar(value: Value, what: str = "this operand") -> Scalar:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, bool):
        return Const(value, DType.BOOL)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise KernelError(f"{what} does not fit 64 bits")
        return scalars.constant(int(value), DType.INT64)
    if isinstance(value, float):
        return Const(value, DType.FP32)
    raise KernelError(f"{what} must be a scalar, not {describe(value)}")


def to_index(value: Value, what: str) -> Scalar:
    scalar = to_scalar(value, what)
    if scalar.dtype.is_float:
        raise KernelError(f"{what} must be an integer, not {describe(value)}", hint="use // rather than /")
    return scalars.cast(scalar, DType.INT64)


def map_scalars(value: Value, change: Callable[[Scalar], Scalar]) -> Value:
    """`value` with `change` applied to each run-time scalar that it holds by value."""
    if isinstance(value, Var | Element | scalars.Apply):
        return change(value)
    if isinstance(value, tuple):
        return tuple(map_scalars(item, change) for item in value)
    names = _HELD_BY_VALUE.get(type(value))
    if names is None:
        return value
    held = {name: getattr(value, name) for name in names}
    changed = {name: map_scalars(part, change) for name, part in held.items()}
    return value if changed == held else replace(value, **changed)


_HELD_BY_VALUE: dict[type, tuple[str, ...]] = {
    TileRef: ("index", "byte_offset"),
    TensorRef: ("byte_offset", "shape", "strides"),
    Address: ("tile", "offset"),
    Ptr: ("byte_offset", "is_null"),
    Range: ("start", "stop", "step"),
    Row: ("start",),
    StructItem: ("index",),
    NamedTuple: ("items",),
}


class Mismatch(Exception):
    """No one run-time value can stand for all of the values given to `join`."""


def join(values: Sequence[Value], pick: Callable[[list[Scalar]], Scalar]) -> Value:
    """One value that stands for any of `values`. `pick` does the same for each list of matching scalars."""
    first = values[0]

    def part(name: str) -> Value:
        return join([getattr(value, name) for value in values], pick)

    def agree(*names: str) -> bool:
        return all(getattr(value, name) == getattr(first, name) for value in values for name in names)

    if all(isinstance(value, Scalar | Number) for value in values):
        return pick([to_scalar(value) for value in values])
    if all(isinstance(value, tuple | list) and len(value) == len(first) for value in values):
        return tuple(join(column, pick) for column in zip(*values, strict=True))
    if all(type(value) is type(first) for value in values):
        if isinstance(first, TileRef):
            return _join_tiles(values, pick)
        if isinstance(first, Register) and agree("name"):
            return values[-1]
        if type(first) in _MUST_AGREE and agree(*_MUST_AGREE[type(first)]):
            return replace(first, **{name: part(name) for name in _HELD_BY_VALUE[type(first)]})
        if all(value is first or (isinstance(value, str | Group) and value == first) for value in values):
            return first
    if any(isinstance(value, Struct | StructItem) for value in values):
        return join([_copy_of(value) for value in values], pick)
    other = next((value for value in values if value is not first), first)
    if type(other) is type(first):
        raise Mismatch(f"{describe(first)} in one case and a different one in another")
    raise Mismatch(f"{describe(first)} in one case and {describe(other)} in another")


_MUST_AGREE: dict[type, tuple[str, ...]] = {
    TensorRef: ("pointer", "dtype", "layout"),
    Address: (),
    Ptr: ("pointer", "dtype"),
    Row: ("array", "length"),
    StructItem: ("structs",),
    NamedTuple: ("names",),
}


def _copy_of(value: Value) -> Value:
    """Different structs cannot share storage, so what stands for either is an immutable copy."""
    if not isinstance(value, Struct | StructItem):
        return value
    fields = value.fields
    items = (field.elements if isinstance(field, Row) else field for field in fields.values())
    return NamedTuple(tuple(fields), tuple(items))


def _join_tiles(tiles: Sequence[TileRef], pick: Callable[[list[Scalar]], Scalar]) -> TileRef:
    if any(tile.type != tiles[0].type for tile in tiles):
        raise Mismatch("tiles of different types")
    slots = tuple(dict.fromkeys(slot for tile in tiles for slot in tile.slots))
    positions = {slot: scalars.integer(index) for index, slot in enumerate(slots)}
    indices = []
    for tile in tiles:
        moved = [positions[slot] for slot in tile.slots]
        if tile.slots == slots[: len(moved)]:
            indices.append(tile.index)
        elif isinstance(tile.index, Const):
            indices.append(moved[int(tile.index.value)])
        else:
            indices.append(scalars.choose(tile.index, moved))
    index = pick(indices)
    if all(tile.byte_offset is None for tile in tiles):
        return TileRef(slots, index)
    return TileRef(slots, index, pick([tile.byte_offset or scalars.ZERO for tile in tiles]))
