"""Checks the rules that can be seen without running a kernel. Each op's own rules are in its record."""

from __future__ import annotations

from pto_inductor import chip
from pto_inductor.errors import BoundsError, CapacityError, KernelError
from pto_inductor.ir import stages
from pto_inductor.ir.buffers import FULL_UB, allowed_bytes
from pto_inductor.ir.nodes import Kernel, Op, Slot, TensorRef, VectorFunction
from pto_inductor.ir.ops import main_dtype, pipe_of, primitives
from pto_inductor.ir.ops.movement import copy_axes, copy_operands, is_mx_scale
from pto_inductor.ir.revisions import SEVERAL_ORDERS, Revision
from pto_inductor.ir.rewrite import tiles_of, walk_sides
from pto_inductor.ir.types import DType, Layout, Pipe, Side, Space, TileType

_LAYOUTS = {
    Space.Mat: (Layout.NZ, Layout.ZN, Layout.ND, Layout.DN),
    Space.Left: (Layout.NZ,),
    Space.Right: (Layout.ZN,),
    Space.Acc: (Layout.NZ,),
    Space.Scaling: (Layout.ND,),
    Space.ScaleLeft: (Layout.ZZ,),
    Space.ScaleRight: (Layout.NN,),
}
_PIPE_SIDES = dict.fromkeys((Pipe.MTE1, Pipe.M, Pipe.FIX), Side.CUBE) | dict.fromkeys(
    (Pipe.V, Pipe.MTE3), Side.VECTOR
)


def verify(kernel: Kernel) -> None:
    """Raises a `KernelError` for the first rule that `kernel` breaks."""
    for statement, side in walk_sides(kernel.body):
        if isinstance(statement, Op):
            _check_op(statement)
            _check_side(statement, _side_of(statement), side, kernel)
        elif isinstance(statement, VectorFunction):
            _check_side(statement, Side.VECTOR, side, kernel)
    check_orders(kernel, kernel.revision)
    for group in kernel.groups:
        _check_type(group.slots[0].label, group.slots[0])
        for slot in group.slots:
            _check_place(slot.label, slot)
    if kernel.preloads:
        stages.find_pipelines(kernel)


def _check_op(op: Op) -> None:
    record = op.record
    spaces = {param.name: param.spaces for param in record.params}
    for name, tile in tiles_of(op):
        if spaces.get(name) and tile.type.space not in spaces[name]:
            allowed = " or ".join(f"MemorySpace.{space.name}" for space in spaces[name])
            message = (
                f"{record.name}: `{name}` is in MemorySpace.{tile.type.space.name}, and must be in {allowed}"
            )
            raise KernelError(message, op.span, "bring the data there with pl.load and pl.move")
        if record.form == "set_validshape" and tile.type.valid_shape != (-1, -1):
            message = f"a tile declared with valid_shape={list(tile.type.valid_shape)} cannot be resized"
            raise KernelError(message, op.span, "declare it with valid_shape=[-1, -1]")
    dtype = main_dtype(op)
    if dtype and record.dtypes and dtype not in record.dtypes:
        message = f"{record.name}: takes {', '.join(each.name for each in record.dtypes)}, not {dtype.name}"
        raise KernelError(
            message, op.span, "pl.cast it to FP32 first" if DType.FP32 in record.dtypes else None
        )
    if record.check:
        record.check(op)


def _side_of(op: Op) -> Side | None:
    """The only kind of core that can run `op`, if there is one."""
    pipe = pipe_of(op)
    tile = next((tile for _, tile in tiles_of(op)), None)
    if pipe is None or tile is None:
        return _PIPE_SIDES.get(pipe) if pipe and op.record.form.endswith("cross_core") else None
    return _PIPE_SIDES.get(pipe) or (Side.VECTOR if tile.type.space is Space.Vec else Side.CUBE)


def _check_side(
    statement: Op | VectorFunction, needed: Side | None, side: Side | None, kernel: Kernel
) -> None:
    if needed is None or needed is side or (side is None and kernel.sides == {needed}):
        return
    name = statement.record.name if isinstance(statement, Op) else f"`{statement.name}`"
    where = f"in a {side.value} section" if side else "outside any section"
    message = f"this {name} runs on the {needed.value} core, but stands {where}"
    raise KernelError(message, statement.span, f"put it under `with pl.section_{needed.value}():`")


def check_orders(kernel: Kernel, revision: Revision) -> None:
    """The snapshot's compiler gives a tensor one descriptor on each side, and so one pair of axes."""
    if revision.has(SEVERAL_ORDERS):
        return
    first: dict[tuple[TensorRef, Side | None], Op] = {}
    for statement, side in walk_sides(kernel.body):
        for op in primitives(statement) if isinstance(statement, Op) else ():
            if op.record.form in ("load", "store") and not is_mx_scale(copy_operands(op)[0]):
                earlier = first.setdefault((copy_operands(op)[1], side), op)
                if copy_axes(earlier) != copy_axes(op):
                    message = (
                        f"this {op.record.name} has order={list(copy_axes(op))}, but a tensor has one order, "
                        f"and line {earlier.span.line} gives it {list(copy_axes(earlier))}"
                    )
                    raise KernelError(message, op.span, "give each order its own view, with pl.make_tensor")


def _check_type(name: str, slot: Slot) -> None:
    type_ = slot.type
    allowed = _LAYOUTS.get(type_.space, tuple(Layout))
    if type_.space is Space.Mat and type_.dtype is DType.FP8E8M0:
        allowed += (Layout.ZZ, Layout.NN)
    if type_.layout not in allowed:
        message = f"`{name}` is {type_.layout.name}, which a {type_.space.name} tile cannot be"
        raise KernelError(message, slot.span, f"use {' or '.join(f'pl.{layout.name}' for layout in allowed)}")
    for axis, size, multiple in zip(("rows", "columns"), type_.shape, _multiples(type_), strict=True):
        if size % multiple:
            kind = f"{type_.layout.name} tile of {type_.dtype.name}"
            message = f"`{name}` has {size} {axis}, but an {kind} needs a multiple of {multiple}"
            raise KernelError(message, slot.span, "round the shape up, and give the true size as valid_shape")
    if not all(
        valid == -1 or 0 < valid <= size for valid, size in zip(type_.valid_shape, type_.shape, strict=True)
    ):
        message = f"valid_shape {list(type_.valid_shape)} does not fit `{name}`, which is {list(type_.shape)}"
        raise BoundsError(message, slot.span, "use sizes from 1 to the tile's, or -1 to set them at run time")


def _multiples(type_: TileType) -> tuple[int, int]:
    """What a tile's rows and columns must be multiples of."""
    block = chip.DATA_BLOCK_BYTES * 8 // type_.dtype.bits
    free_rows = type_.space is Space.Vec or type_.shape[0] == 1
    if type_.space is Space.Acc:
        return 1 if free_rows else chip.FRACTAL_ROWS, chip.FRACTAL_ROWS
    return {
        Layout.ND: (1, block),
        Layout.DN: (block, 1),
        Layout.NZ: (1 if free_rows else chip.FRACTAL_ROWS, block),
        Layout.ZN: (1 if free_rows else block, chip.FRACTAL_ROWS),
    }.get(type_.layout, (1, 1))


def _check_place(name: str, slot: Slot) -> None:
    space = slot.type.space.name
    buffer, alignment, capacity = (
        chip.BUFFER_NAME[space],
        chip.ALIGNMENT[space],
        allowed_bytes(slot.type.space),
    )
    if slot.address % alignment:
        message = f"`{name}` is at {slot.address:#x}, but addresses in {buffer} are multiples of {alignment}"
        raise KernelError(message, slot.span, f"use {slot.address + -slot.address % alignment:#x}")
    end = slot.address + slot.type.bytes
    if end > capacity:
        message = (
            f"`{name}` does not fit {buffer}: its {slot.type.bytes:,} bytes at {slot.address:#x} "
            f"need {end:,} bytes, and {capacity:,} are available"
        )
        hint = "use smaller tiles, fewer slots or lower addresses"
        if slot.type.space is Space.Vec and end <= FULL_UB:
            hint += "; or allow the 8 KiB that are kept for spills, with `pto run --full-ub` or PTO_FULL_UB=1"
        raise CapacityError(message, slot.span, hint)
