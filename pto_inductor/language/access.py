"""Attributes, subscripts and slices of parse-time values."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from types import ModuleType

from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Const, Element, Scalar, TensorRef, TileRef, Var
from pto_inductor.ir.ops import OPS
from pto_inductor.language import constants, values, views
from pto_inductor.language.builder import Builder
from pto_inductor.language.calls import did_you_mean, emit_op
from pto_inductor.language.values import (
    Group,
    NamedTuple,
    Row,
    Struct,
    StructArray,
    StructItem,
    Value,
    describe,
)


@dataclass(frozen=True)
class Turn:
    """`group.next`, `group.current` or `group.previous`, before it is called."""

    group: Group
    method: str

    def take(self, builder: Builder) -> TileRef:
        slots, cursor = self.group.declaration.slots, self.group.cursor
        if cursor is None:
            return TileRef(slots, scalars.ZERO)
        index: Scalar = cursor
        if self.method != "current":
            step = 1 if self.method == "next" else len(slots) - 1
            moved = scalars.binary("+", cursor, scalars.integer(step))
            index = scalars.binary("%", moved, scalars.integer(len(slots)))
        if self.method == "next":
            builder.assign(cursor, index)
            index = cursor
        return builder.freeze(TileRef(slots, index), builder.name_hint)


@dataclass(frozen=True)
class ValidShape:
    """`tile.valid_shape`, before it is subscripted."""

    tile: TileRef


def attribute(owner: Value, name: str) -> Value:
    known: dict[str, Value]
    if isinstance(owner, Struct | StructItem):
        known = owner.fields
    elif isinstance(owner, NamedTuple):
        known = dict(zip(owner.names, owner.items, strict=True))
    elif isinstance(owner, Group):
        known = {method: Turn(owner, method) for method in ("next", "current", "previous")}
    elif isinstance(owner, TensorRef):
        known = {"shape": values.plain(owner.shape)}
    elif isinstance(owner, TileRef):
        known = {"valid_shape": ValidShape(owner)}
    elif not values.is_constant(owner):
        known = {}
    else:
        return _python_attribute(owner, name)
    if name not in known:
        hint = f"one of {', '.join(known)}" if known else None
        raise KernelError(f"{describe(owner)} has no attribute `{name}`", hint=hint)
    return known[name]


def _python_attribute(owner: Value, name: str) -> Value:
    if not constants.evaluate(hasattr, owner, name):
        label = owner.__name__ if isinstance(owner, ModuleType | type) else describe(owner)
        label = "pl" if label == __package__ else label
        choices = [each for each in getattr(owner, "__all__", dir(owner)) if not each.startswith("_")]
        raise KernelError(f"{label} has no `{name}`", hint=did_you_mean(name, choices))
    return constants.evaluate(getattr, owner, name)


def _position(index: Value, length: int, what: str) -> Scalar:
    position = values.to_index(index, f"an index into {what}")
    if isinstance(position, Const) and not 0 <= position.value < length:
        raise BoundsError(f"index {position.value} is outside {what} of {length}")
    return position


def subscript(builder: Builder, owner: Value, index: Value) -> Value:
    if isinstance(owner, Group):
        slots = owner.declaration.slots
        return TileRef(slots, _position(index, len(slots), "a tile group"))
    if isinstance(owner, StructArray):
        return StructItem(owner, _position(index, owner.length, "a struct array"))
    if isinstance(owner, Row):
        return owner.element(_position(index, owner.length, "an array"))
    if isinstance(owner, ValidShape):
        axis = values.plain(index)
        if not values.is_integer(axis) or not -2 <= axis < 2:
            raise KernelError(f"valid_shape has the axes 0 and 1, not {describe(axis)}")
        return emit_op(builder, OPS["valid_shape"], {"tile": owner.tile, "axis": axis % 2})
    if isinstance(owner, TileRef | TensorRef):
        indices = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, slice) for each in indices):
            if isinstance(owner, TensorRef):
                raise KernelError(
                    "a tensor cannot be sliced", hint="use pl.tensor_view, or pl.load's offsets"
                )
            return views.sliced(builder, owner, indices)
        return emit_op(builder, OPS["getval"], {"container": owner, "offset": _flat_offset(owner, indices)})
    if isinstance(owner, NamedTuple):
        owner = owner.items
    index = values.plain(index)
    if isinstance(owner, tuple) and owner and isinstance(index, Scalar):
        position = values.to_index(index, "an index into a tuple")
        try:
            return values.join(owner, lambda parts: scalars.choose(position, parts))
        except values.Mismatch as mismatch:
            raise KernelError(f"a run-time index needs items of one type, but finds {mismatch}") from None
    if isinstance(owner, values.RUN_TIME):
        raise KernelError(f"{describe(owner)} cannot be subscripted")
    return constants.evaluate(operator.getitem, owner, index)


def assign_subscript(builder: Builder, owner: Value, index: Value, value: Value) -> None:
    if isinstance(owner, TileRef | TensorRef):
        offset = _flat_offset(owner, index if isinstance(index, tuple) else (index,))
        emit_op(builder, OPS["setval"], {"container": owner, "offset": offset, "value": value})
    elif isinstance(owner, Row):
        _assign_field(builder, subscript(builder, owner, index), value)
    else:
        hint = 'keep values that change in a pl.struct("Name", field=[...])'
        raise KernelError(f"an item of {describe(owner)} cannot be assigned", hint=hint)


def assign_attribute(builder: Builder, owner: Value, name: str, value: Value) -> None:
    if not isinstance(owner, Struct | StructItem):
        raise KernelError(f"{describe(owner)} is immutable", hint="use pl.struct for fields that change")
    _assign_field(builder, attribute(owner, name), value)


def _assign_field(builder: Builder, field: Var | Element | Row, value: Value) -> None:
    if not isinstance(field, Row):
        builder.assign(field, values.to_scalar(value, "a field's value"))
        return
    if not isinstance(value, tuple) or len(value) != field.length:
        raise KernelError(f"this field holds {field.length} values, and cannot be assigned {describe(value)}")
    for element, item in zip(field.elements, builder.freeze(value, "item"), strict=True):
        _assign_field(builder, element, item)


def _flat_offset(owner: TileRef | TensorRef, indices: tuple[Value, ...]) -> Scalar:
    shape = owner.shape if isinstance(owner, TensorRef) else tuple(map(scalars.integer, owner.type.shape))
    if len(indices) != len(shape):
        hint = "in a vector function, `tile + n` is an address" if isinstance(owner, TileRef) else None
        raise KernelError(f"{describe(owner)} of rank {len(shape)} has {len(indices)} indices", hint=hint)
    offset: Scalar = scalars.ZERO
    for index, size in zip(indices, shape, strict=True):
        before = offset if offset == scalars.ZERO else scalars.binary("*", offset, size)
        offset = scalars.binary("+", before, values.to_index(index, "an index"))
    return offset
