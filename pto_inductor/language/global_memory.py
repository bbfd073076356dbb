"""The functions of `pl` that make pointers and views of global memory."""

from __future__ import annotations

import functools
from dataclasses import replace

from pto_inductor import chip
from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Const, For, Ring, Scalar, TensorRef, TileRef
from pto_inductor.ir.ops import OPS
from pto_inductor.ir.ops.common import INT64S, NUMBERS
from pto_inductor.ir.types import Layout, Side, Space
from pto_inductor.language import values
from pto_inductor.language.builder import Builder
from pto_inductor.language.calls import emit_op
from pto_inductor.language.intrinsics import dtype_of, event_ids, intrinsic, make_tile, positive
from pto_inductor.language.tile_type import TileType
from pto_inductor.language.values import Ptr, Value, describe

_FILL_BYTES = 8192  # of the tile through which `init_output` writes


def _pointer(value: Value) -> Ptr:
    if not isinstance(value, Ptr | TensorRef):
        raise KernelError(f"expected a pointer or a tensor, not {describe(value)}")
    return Ptr(value.pointer, value.byte_offset, value.dtype)


def _indices(items: Value, what: str) -> tuple[Scalar, ...]:
    if not isinstance(items, tuple) or not items:
        raise KernelError(f"{what} must be a list of integers, not {describe(items)}")
    return tuple(values.to_index(item, f"each item in {what}") for item in items)


def _total(op: str, terms: list[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(scalars.binary, op), terms)


@intrinsic("make_ptr")
def make_ptr(builder: Builder, ptr: Value, dtype: Value = None) -> Ptr:
    """The address of a tensor or a pointer, as a pointer to `dtype`."""
    source = _pointer(ptr)
    return Ptr(source.pointer, source.byte_offset, dtype_of(dtype or source.dtype))


@intrinsic("addptr")
def addptr(builder: Builder, ptr: Value, offset: Value) -> Ptr:
    """The pointer `offset` elements further on. `ptr + offset` is the same."""
    if not isinstance(ptr, Ptr):
        raise KernelError(f"pl.addptr needs a pointer, not {describe(ptr)}", hint="get one with pl.make_ptr")
    if ptr.dtype.bits < 8:
        hint = "step through bytes with pl.make_ptr(ptr, dtype=pl.DT_UINT8)"
        raise KernelError(f"a pointer cannot step by {ptr.dtype!r}, which is half a byte", hint=hint)
    step = scalars.binary("*", values.to_index(offset, "`offset`"), scalars.integer(ptr.dtype.bits // 8))
    return Ptr(ptr.pointer, scalars.binary("+", ptr.byte_offset, step), ptr.dtype)


@intrinsic("make_tensor")
def make_tensor(
    builder: Builder,
    ptr: Value,
    shape: Value,
    stride: Value = None,
    dtype: Value = None,
    *,
    depth: Value = None,
    fwd_ids: Value = None,
    bwd_ids: Value = None,
) -> TensorRef:
    """A view of global memory. Sizes and strides count elements, and may be run-time values.

    With `depth` it is a ring for the auto pipeline: that many such views lie back to back, and a stage is
    handed the one of its task. `fwd_ids` and `bwd_ids` are as for a tile group.
    """
    source, sizes = _pointer(ptr), _indices(shape, "`shape`")
    strides = values.contiguous_strides(sizes) if stride is None else _indices(stride, "`stride`")
    if len(strides) != len(sizes):
        raise KernelError(f"`shape` has {len(sizes)} sizes, but `stride` has {len(strides)}")
    dtype, name = dtype_of(dtype or source.dtype), builder.names.fresh(builder.name_hint)
    events = event_ids(fwd_ids, bwd_ids)
    if depth is not None:
        builder.rings[name] = Ring(name, positive(depth, "`depth`"), *events, builder.span)
    elif any(events):
        raise KernelError("a tensor with `fwd_ids` or `bwd_ids` needs `depth`, its number of slots")
    return TensorRef(source.pointer, source.byte_offset, dtype, sizes, strides, name=name)


def in_slot(ring: TensorRef, slot: Scalar) -> TensorRef:
    reaches = [
        scalars.binary("*", size, stride) for size, stride in zip(ring.shape, ring.strides, strict=True)
    ]
    bits = scalars.binary("*", _total("max", reaches), scalars.integer(ring.dtype.bits))
    step = scalars.binary("*", slot, scalars.binary("//", bits, scalars.integer(8)))
    return replace(ring, byte_offset=scalars.binary("+", ring.byte_offset, step))


@intrinsic("tensor_view")
def tensor_view(builder: Builder, tensor: Value, offset: Value, shape: Value) -> TensorRef:
    """The part of a tensor that starts at `offset`: a position on each axis, or a number of elements."""
    if not isinstance(tensor, TensorRef) or tensor.layout is not Layout.ND:
        raise KernelError(f"pl.tensor_view needs an ND tensor, not {describe(tensor)}")
    sizes, rank = _indices(shape, "`shape`"), len(tensor.shape)
    starts = _indices(offset, "`offset`") if isinstance(offset, tuple) else None
    if len(sizes) != rank or len(starts or sizes) != rank:
        raise KernelError(f"the tensor has {rank} axes, so `offset` and `shape` need {rank} items each")
    for axis, (start, size, limit) in enumerate(zip(starts or (), sizes, tensor.shape, strict=False)):
        numbers = values.plain((start, size, limit))
        if values.is_constant(numbers) and not 0 <= numbers[0] <= numbers[2] - numbers[1]:
            raise BoundsError(f"the view runs off axis {axis}, whose size is {numbers[2]}")
    if starts:
        offset = _total(
            "+", [scalars.binary("*", *pair) for pair in zip(starts, tensor.strides, strict=True)]
        )
    return make_tensor.handler(
        builder, addptr.handler(builder, _pointer(tensor), offset), sizes, tensor.strides
    )


def _descriptor(builder: Builder, x: Value, name: str, **operands: Value) -> Scalar:
    if not isinstance(x, Ptr) or x.byte_offset != scalars.ZERO:
        raise KernelError(f"pl.{name} needs a pl.Ptr parameter of the kernel, not {describe(x)}")
    words = TensorRef(x.pointer, scalars.ZERO, x.dtype, (scalars.ONE,), (scalars.ONE,))
    return emit_op(builder, OPS[name], {"x": words, **operands})


@intrinsic("dynamic_input_ptr")
def dynamic_input_ptr(builder: Builder, x: Value, i: Value, /) -> Ptr:
    """The address of tensor `i` of a list, which the host describes with `pl.make_list_tensor_desc`."""
    return replace(x, byte_offset=_descriptor(builder, x, "dynamic_input_ptr", i=i), is_null=scalars.FALSE)


@intrinsic("dynamic_input_dim")
def dynamic_input_dim(builder: Builder, x: Value, i: Value, axis: Value, /) -> Scalar:
    """A size of tensor `i` of such a list."""
    return _descriptor(builder, x, "dynamic_input_dim", i=i, axis=axis)


@intrinsic("init_output")
def init_output(builder: Builder, tensor: Value, *, offset: Value = 0, size: Value, value: Value = 0) -> None:
    """Sets `size` elements of a tensor, from element `offset` on, to `value`. Other cores are not waited for.

    It uses 8 KiB of UB after the tiles that are declared so far, so call it before any tile is in use.
    """
    if not isinstance(tensor, TensorRef) or tensor.dtype not in (*NUMBERS, *INT64S):
        raise KernelError("pl.init_output needs a tensor of integers or of 16- or 32-bit floats")
    if builder.side is not Side.VECTOR:
        raise KernelError("pl.init_output must stand in a vector section", hint="with pl.section_vector():")
    start, count = (
        builder.freeze(values.to_index(*each), "fill") for each in ((offset, "`offset`"), (size, "`size`"))
    )
    elements = _total("*", list(tensor.shape))
    first, length, limit = values.plain((start, count, elements))
    if (isinstance(start, Const) and first < 0) or (isinstance(count, Const) and length < 1):
        raise BoundsError("pl.init_output needs an `offset` from 0, and a positive `size`")
    if values.is_constant((first, length, limit)) and first + length > limit:
        raise BoundsError(f"`offset` ({first}) + `size` ({length}) exceeds the tensor's {limit} elements")

    def emit(name: str, *operands: Value) -> None:
        emit_op(
            builder, OPS[name], dict(zip((each.name for each in OPS[name].params), operands, strict=False))
        )

    builder.name_hint = "filler"
    width = _FILL_BYTES * 8 // tensor.dtype.bits
    filler = _spare_tile(builder, TileType((1, width), tensor.dtype))
    flat = make_tensor.handler(builder, tensor, (1, elements))
    emit("system.bar_all")
    emit("set_validshape", filler, (1, width))
    emit("expands", filler, value)
    emit("system.bar_all")
    done = builder.variable("filled", builder.revision.counter)
    with builder.block() as body:
        emit(
            "set_validshape",
            filler,
            (1, scalars.binary("min", scalars.binary("-", count, done), scalars.integer(width))),
        )
        emit("store", flat, filler, (0, scalars.binary("+", start, done)))
    builder.emit(For(done, scalars.ZERO, count, scalars.integer(width), tuple(body), builder.span))
    emit("system.bar_all")


def _spare_tile(builder: Builder, type_: TileType) -> TileRef:
    in_ub = [
        slot for group in builder.groups.values() for slot in group.slots if slot.type.space is Space.Vec
    ]
    others = [slot for slot in in_ub if slot.label != builder.name_hint]
    end = max((slot.address + slot.type.bytes for slot in others), default=0)
    end += -end % chip.DATA_BLOCK_BYTES
    return make_tile.handler(
        builder, type_, addr=end if 0 <= end <= chip.CAPACITY["Vec"] - _FILL_BYTES else 0
    )
