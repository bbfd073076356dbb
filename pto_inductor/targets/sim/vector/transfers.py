"""The `vf` ops that load and store, in the form that `resolve_addresses` gives them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pto_inductor.chip import DATA_BLOCK_BYTES, REGISTER_BYTES
from pto_inductor.errors import BoundsError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.vf.addressing import Distribution
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes
from pto_inductor.ir.ops.vf.enums import DataCopyMode
from pto_inductor.targets.sim.vector.compute import reader
from pto_inductor.targets.sim.vector.frame import UNSIGNED, Frame, Step, Value, key, merge, spread
from pto_inductor.targets.sim.vector.scalars import evaluator
from pto_inductor.targets.sim.vector.shuffles import active_of, interleaved, pick, rearrange
from pto_inductor.targets.sim.vector.window import Window

BLOCKS = REGISTER_BYTES // DATA_BLOCK_BYTES
MASK_BYTES = REGISTER_BYTES // 8
ONE_PIECE = np.zeros(1, np.int64)
Arrange = Callable[[np.ndarray], np.ndarray]


def _load_shape(dist: Distribution) -> tuple[int, tuple[Arrange, ...]]:
    """How many bytes a load reads, and how each of its results is made from them."""
    size, lane = dist.lane_bytes, UNSIGNED[dist.lane_bytes]
    shapes: dict[str, tuple[int, tuple[Arrange, ...]]] = {
        "BRC": (size, (lambda data: data.view(lane).repeat(REGISTER_BYTES // size, -1),)),
        "US": (REGISTER_BYTES // 2, (lambda data: data.view(lane).repeat(2, -1),)),
        "DS": (2 * REGISTER_BYTES, (lambda data: data.view(lane)[..., ::2],)),
        "UNPK": (REGISTER_BYTES // 2, (lambda data: data.view(lane).astype(UNSIGNED[2 * size]),)),
        "UNPK4": (REGISTER_BYTES // 4, (lambda data: data.astype(np.uint32),)),
        "BLK": (DATA_BLOCK_BYTES, (lambda data: np.tile(data, BLOCKS),)),
        "E2B": (BLOCKS * size, (lambda data: data.view(lane).repeat(DATA_BLOCK_BYTES // size, -1),)),
        "DINTLV": (
            2 * REGISTER_BYTES,
            (lambda data: data.view(lane)[..., ::2], lambda data: data.view(lane)[..., 1::2]),
        ),
    }
    return shapes.get(dist.kind, (REGISTER_BYTES, (lambda data: data,)))


def _alignment(dist: Distribution, width: int) -> int:
    return 1 if dist.kind in ("UNALIGNED", "APPEND") else min(width, DATA_BLOCK_BYTES)


def _active_blocks(mask: Value) -> np.ndarray | None:
    """A block moves whole if any of its bits is set."""
    active: Any = mask.data.reshape(*mask.data.shape[:-1], BLOCKS, DATA_BLOCK_BYTES).any(-1)
    return None if active.all() else active


def _block_offsets(op: Op) -> Callable[[Frame], np.ndarray]:
    stride, steps = reader(op.operands["block_stride"], np.int64), np.arange(BLOCKS) * DATA_BLOCK_BYTES
    return lambda frame: stride(frame)[0] * steps


def _load_blocks(op: Op, position: int) -> Step:
    window, offsets = Window(op, position, op.operands["tile"], DATA_BLOCK_BYTES), _block_offsets(op)
    mask, result = key(op.operands["mask"]), key(op.results[0])

    def step(frame: Frame) -> None:
        active = _active_blocks(frame.register(mask))
        frame.values[result] = window.read(frame, offsets(frame), DATA_BLOCK_BYTES, active)

    return step


def _load_mask(op: Op, position: int) -> Step:
    dist = op.options["dist"]
    width = {"NORM": MASK_BYTES, "US": MASK_BYTES // 2, "DS": 2 * MASK_BYTES}[dist.kind]
    source_bits = np.arange(REGISTER_BYTES) * width // MASK_BYTES
    window, result = Window(op, position, op.operands["tile"], _alignment(dist, width)), key(op.results[0])

    def step(frame: Frame) -> None:
        value = window.read(frame, ONE_PIECE, width)
        poison = None if value.poison is None else value.poison[..., source_bits // 8]
        frame.values[result] = Value(
            np.unpackbits(value.data, -1, bitorder="little")[..., source_bits], poison
        )

    return step


def load(op: Op, position: int) -> Step:
    dist = op.options["dist"]
    if dist.kind == "BLOCKS":
        return _load_blocks(op, position)
    if is_mask(op.results[0]):
        return _load_mask(op, position)
    width, arrangements = _load_shape(dist)
    window = Window(op, position, op.operands["tile"], _alignment(dist, width))
    results = list(zip(map(key, op.results), arrangements, strict=True))

    def step(frame: Frame) -> None:
        value = window.read(frame, ONE_PIECE, width)
        for result, arrange in results:
            frame.values[result] = value if width == REGISTER_BYTES else rearrange(arrange, value)

    return step


def _first_bytes(value: Value, count: int) -> Value:
    return rearrange(lambda data: data[..., :count], value)


def _write_lanes(frame: Frame, window: Window, value: Value, size: int, active: np.ndarray | None) -> None:
    """Lanes that lie side by side in UB. They go as one piece when the active ones are the first few."""
    if active is None:
        window.write(frame, ONE_PIECE, value.data.shape[-1], value)
        return
    count = int(np.count_nonzero(active))
    if active.ndim > 1 and (whole := np.asarray(active.all(-1, keepdims=True))).any():
        window.write(frame, ONE_PIECE, value.data.shape[-1], value, whole)
        active = active & ~whole
    if active.ndim > 1 or not active[:count].all():
        window.write(frame, np.arange(active.shape[-1]) * size, size, value, active)
    elif count:
        window.write(frame, ONE_PIECE, count * size, _first_bytes(value, count * size))


def _store_mask(op: Op, position: int) -> Step:
    dist, source = op.options["dist"], key(op.operands["src"])
    every = {"NORM": 1, "PACK": 2, "UNALIGNED": dist.lane_bytes}[dist.kind]
    width = MASK_BYTES // every
    window = Window(op, position, op.operands["tile"], _alignment(dist, width))

    def step(frame: Frame) -> None:
        mask = frame.register(source)
        packed = np.packbits(mask.data[..., ::every], -1, bitorder="little")
        window.write(frame, ONE_PIECE, width, Value(packed, mask.lane_poison(8 * every)))

    return step


def _store_unaligned(op: Op, position: int) -> Step:
    window, source = Window(op, position, op.operands["tile"], 1), key(op.operands["src"])
    count = evaluator(op.operands["count"]) if "count" in op.operands else None

    def step(frame: Frame) -> None:
        if count:
            offset, length = 0, frame.uniform(count(frame.values))
        else:
            frame.require_order()
            offset, length = frame.state.appended, frame.squeezed
            frame.state.appended += length
        if not 0 <= length <= REGISTER_BYTES:
            raise BoundsError(f"{op.record.name} cannot store {length} bytes of a register", op.span)
        if length:
            window.write(frame, ONE_PIECE + offset, length, _first_bytes(frame.register(source), length))

    return step


def store(op: Op, position: int) -> Step:
    dist: Distribution = op.options["dist"]
    if is_mask(op.operands["src"]):
        return _store_mask(op, position)
    if dist.kind in ("UNALIGNED", "APPEND"):
        return _store_unaligned(op, position)
    size, source, mask = dist.lane_bytes, key(op.operands["src"]), key(op.operands["mask"])
    window = Window(
        op, position, op.operands["tile"], size if dist.kind == "FIRST_ELEMENT" else DATA_BLOCK_BYTES
    )
    offsets = _block_offsets(op) if dist.kind == "BLOCKS" else None
    kept = {"PACK": size // 2, "PACK4": 1, "INTLV": 2 * size}.get(dist.kind, size)

    def step(frame: Frame) -> None:
        value, governing = frame.register(source), frame.register(mask)
        if governing.poison is not None:
            value = Value(value.data, merge(value.poison, spread(governing.lane_poison(size), size)))
        if offsets:
            window.write(frame, offsets(frame), DATA_BLOCK_BYTES, value, _active_blocks(governing))
        elif dist.kind == "FIRST_ELEMENT":
            window.write(frame, ONE_PIECE, size, _first_bytes(value, size))
        elif dist.kind == "INTLV":  # the chip ignores the mask here
            other = frame.register(key(op.operands["src1"]))
            _write_lanes(
                frame, window, rearrange(lambda a, b: interleaved(a, b, size), value, other), kept, None
            )
        else:
            if kept < size:
                value = rearrange(lambda data: data.view(UNSIGNED[size]).astype(UNSIGNED[kept]), value)
            _write_lanes(frame, window, value, kept, governing.active(size))

    return step


def _indexed(op: Op, name: str, size: int) -> tuple[int, Callable[[Frame], np.ndarray]]:
    """The width of the lane that each index governs, and the indices."""
    index_size = lane_bytes(dtype_of(op.operands[name]))
    lane, read = max(size, index_size), reader(op.operands[name], UNSIGNED[index_size])
    return lane, lambda frame: read(frame)[0][..., : REGISTER_BYTES // lane].astype(np.int64)


def gather(op: Op, position: int) -> Step:
    result = key(op.results[0])
    if "tile" not in op.operands:
        size, source = lane_bytes(op.results[0].dtype), key(op.operands["src"])
        _, places = _indexed(op, "indices", size)

        def from_register(frame: Frame) -> None:
            frame.values[result] = pick(
                frame.register(source), places(frame) % (REGISTER_BYTES // size), size
            )

        return from_register
    window, mask = Window(op, position, op.operands["tile"], DATA_BLOCK_BYTES), key(op.operands["mask"])
    size = lane_bytes(window.tile.type.dtype)
    in_blocks = op.options["data_copy_mode"] is DataCopyMode.DATA_BLOCK_LOAD
    lane, indices = _indexed(op, "indices", DATA_BLOCK_BYTES if in_blocks else size)

    def from_tile(frame: Frame) -> None:
        if in_blocks:
            value = window.read(
                frame, indices(frame), DATA_BLOCK_BYTES, active_of(frame.register(mask), 4)[..., :BLOCKS]
            )
        else:
            value = window.read(frame, indices(frame) * size, size, frame.register(mask).active(lane))
            value = rearrange(lambda data: data.view(UNSIGNED[size]).astype(UNSIGNED[lane]), value)
        frame.values[result] = value

    return from_tile


def scatter(op: Op, position: int) -> Step:
    window = Window(op, position, op.operands["tile"], DATA_BLOCK_BYTES)
    size, source, mask = (
        lane_bytes(dtype_of(op.operands["src"])),
        key(op.operands["src"]),
        key(op.operands["mask"]),
    )
    lane, indices = _indexed(op, "index", size)

    def step(frame: Frame) -> None:
        value = rearrange(
            lambda data: data.view(UNSIGNED[lane]).astype(UNSIGNED[size]), frame.register(source)
        )
        window.write(frame, indices(frame) * size, size, value, frame.register(mask).active(lane))

    return step


def _element(op: Op, position: int) -> tuple[Window, np.dtype]:
    tile: Any = op.operands["container"]
    offset: Any = op.operands["offset"]
    dtype = tile.type.dtype.numpy
    offset = scalars.binary("*", scalars.signed(offset), scalars.integer(dtype.itemsize))
    place = replace(tile, byte_offset=scalars.binary("+", tile.byte_offset or scalars.ZERO, offset))
    return Window(op, position, place, 1), dtype


def getval(op: Op, position: int) -> Step:
    window, dtype = _element(op, position)

    def step(frame: Frame) -> None:
        frame.values[op.results[0].name] = window.read(frame, ONE_PIECE, dtype.itemsize).data.view(dtype)[
            ..., 0
        ]

    return step


def setval(op: Op, position: int) -> Step:
    window, dtype = _element(op, position)
    value = reader(op.operands["value"], dtype)
    return lambda frame: window.write(frame, ONE_PIECE, dtype.itemsize, Value(value(frame)[0]))


FORMS: dict[str, Callable[[Op, int], Step]] = {
    "vf.load": load,
    "vf.store": store,
    "vf.gather": gather,
    "vf.scatter": scatter,
    "vf.mem_bar": lambda op, position: lambda frame: frame.log(op, position),
    "getval": getval,
    "setval": setval,
}
