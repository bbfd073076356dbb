"""The `vf` ops that make masks, fill registers, or move data between lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.ir.nodes import Op, Register
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import (
    BinType,
    DuplicatePos,
    HistType,
    IndexOrder,
    MaskWidth,
    PackPart,
    SqueezeMode,
)
from pto_inductor.ir.ops.vf.lanes import active_lanes
from pto_inductor.targets.sim.vector.compute import reader, writer
from pto_inductor.targets.sim.vector.frame import (
    UNSIGNED,
    Frame,
    Step,
    Value,
    as_mask,
    choose,
    key,
    merge,
    spread,
)
from pto_inductor.targets.sim.vector.tape import apply


def _lanes(size: int) -> np.ndarray:
    return np.arange(REGISTER_BYTES // size)


def _assign(op: Op, compute: Callable[[Frame], Value]) -> Step:
    result = key(op.results[0])

    def step(frame: Frame) -> None:
        frame.values[result] = compute(frame)

    return step


def _mask_size(op: Op) -> int:
    """The lane width of an op on masks, which have none of their own."""
    return lane_bytes(op.options["dtype"]) if op.options["dtype"] else 4


def rearrange(function: Callable[..., np.ndarray], *values: Value) -> Value:
    """Poison moves with the bytes."""
    poisoned = any(value.poison is not None for value in values)
    poison = apply(function, *(value.shadow() for value in values)) if poisoned else None
    return Value(apply(function, *(value.data for value in values)), poison)


def create_mask(op: Op) -> Step:
    size = _mask_size(op)
    mask = as_mask(np.isin(_lanes(size), active_lanes(op.options["pattern"], REGISTER_BYTES // size)), size)
    return _assign(op, lambda frame: mask)


def update_mask(op: Op) -> Step:
    size, count = _mask_size(op), reader(op.operands["scalar"], np.uint32)
    lanes = _lanes(size)
    return _assign(op, lambda frame: as_mask(lanes < count(frame)[0], size))


def get_mask_spr(op: Op) -> Step:
    size = 4 if op.options["width"] is MaskWidth.B32 else 2

    def read(frame: Frame) -> Value:
        high, low = frame.state.vec_mask
        bits = [(low if lane < 64 else high) >> lane % 64 & 1 for lane in range(REGISTER_BYTES // size)]
        return Value(np.array(bits, np.uint8).repeat(size))

    return _assign(op, read)


def mask_from_bits(op: Op) -> Step:
    size, source = lane_bytes(dtype_of(op.operands["src"])), key(op.operands["src"])
    length = REGISTER_BYTES // size // 8
    group = slice(op.options["offset"] * length, (op.options["offset"] + 1) * length)

    def read(frame: Frame) -> Value:
        value = frame.register(source)
        poison = None if value.poison is None else value.poison[..., group].repeat(8, -1)
        return as_mask(np.unpackbits(value.data[..., group], -1, bitorder="little"), size, poison)

    return _assign(op, read)


def full(op: Op) -> Step:
    source, dtype = op.operands["scalar_or_src"], op.results[0].dtype
    size = lane_bytes(dtype)
    write, lanes = writer(op, size), REGISTER_BYTES // size
    if not isinstance(source, Register):
        read = reader(source, dtype.numpy)
        return lambda frame: write(frame, Value(read(frame)[0].repeat(lanes, -1)))
    lane = slice(0, 1) if op.options["pos"] is DuplicatePos.LOWEST else slice(-1, None)

    def broadcast(data: np.ndarray) -> np.ndarray:
        return data.view(UNSIGNED[size])[..., lane].repeat(lanes, -1)

    return lambda frame: write(frame, rearrange(broadcast, frame.register(key(source))))


def arange(op: Op) -> Step:
    dtype = op.results[0].dtype.numpy
    start, steps = reader(op.operands["start"], dtype), _lanes(dtype.itemsize)
    if op.options["index_order"] is IndexOrder.DECREASE_ORDER:
        steps = -steps if dtype.itemsize == 8 else steps[::-1]  # the vendor composes the 64-bit one
    steps = steps.astype(dtype)
    return _assign(op, lambda frame: Value(start(frame)[0] + steps))


def move(op: Op) -> Step:
    source = key(op.operands["src"])
    if is_mask(op.results[0]) and "mask" in op.operands:
        return _assign(
            op, lambda frame: choose(frame.register(key(op.operands["mask"])), 1, frame.register(source))
        )
    write = writer(op, lane_bytes(op.results[0].dtype))
    return lambda frame: write(frame, frame.register(source))


def interleaved(a: np.ndarray, b: np.ndarray, size: int) -> np.ndarray:
    lane = UNSIGNED[size]
    pairs = np.stack(np.broadcast_arrays(a.view(lane), b.view(lane)), -1)
    return pairs.reshape(*pairs.shape[:-2], -1).view(np.uint8)


def _two_way(op: Op, half: Callable[[np.ndarray, np.ndarray, int, int], np.ndarray]) -> Step:
    size = _mask_size(op) if is_mask(op.results[0]) else lane_bytes(op.results[0].dtype)
    names, (first, second) = list(map(key, sources(op))), map(key, op.results)

    def step(frame: Frame) -> None:
        values = [frame.register(name) for name in names]
        frame.values[first] = rearrange(lambda a, b: half(a, b, size, 0), *values)
        frame.values[second] = rearrange(lambda a, b: half(a, b, size, 1), *values)

    return step


def _interleave_half(a: np.ndarray, b: np.ndarray, size: int, which: int) -> np.ndarray:
    part = slice(which * REGISTER_BYTES // 2, (which + 1) * REGISTER_BYTES // 2)
    return interleaved(a[..., part], b[..., part], size)


def _de_interleave_half(a: np.ndarray, b: np.ndarray, size: int, which: int) -> np.ndarray:
    halves = [data.view(UNSIGNED[size])[..., which::2] for data in (a, b)]
    return np.concatenate(halves if a.shape == b.shape else np.broadcast_arrays(*halves), -1)


def pack(op: Op) -> Step:
    size = 1 if is_mask(op.results[0]) else lane_bytes(op.results[0].dtype)
    source, lower = key(op.operands["src"]), op.options["part"] is PackPart.LOWER

    def packed(data: np.ndarray) -> np.ndarray:
        zeros = np.zeros_like(data)
        return _de_interleave_half(*((data, zeros) if lower else (zeros, data)), size, 0)

    return _assign(op, lambda frame: rearrange(packed, frame.register(source)))


def unpack(op: Op) -> Step:
    source = op.operands["src"]
    narrow = np.dtype(np.uint8) if is_mask(source) else dtype_of(source).numpy
    kind = "i" if narrow.kind == "i" else "u"
    half = REGISTER_BYTES // 2
    part = slice(0, half) if op.options["part"] is PackPart.LOWER else slice(half, None)

    def widened(data: np.ndarray) -> np.ndarray:
        return data[..., part].view(f"{kind}{narrow.itemsize}").astype(f"{kind}{2 * narrow.itemsize}")

    return _assign(op, lambda frame: rearrange(widened, frame.register(key(source))))


def active_of(mask: Value, size: int) -> np.ndarray:
    return mask.data[..., ::size].view(np.bool_)


def pick(value: Value, indices: np.ndarray, size: int) -> Value:
    """The lanes of `value` at `indices`."""

    def picked(data: np.ndarray, indices: np.ndarray) -> np.ndarray:
        lanes, places = np.broadcast_arrays(data.view(UNSIGNED[size]), indices)
        return np.take_along_axis(lanes, places, -1)

    poison = None if value.poison is None else apply(picked, value.poison, indices)
    return Value(apply(picked, value.data, indices), poison)


def squeeze(op: Op) -> Step:
    size, source, mask = lane_bytes(op.results[0].dtype), key(op.operands["src"]), key(op.operands["mask"])

    def squeezed(frame: Frame) -> Value:
        active = active_of(frame.register(mask), size)
        if op.options["gather_mode"] is SqueezeMode.STORE_REG:
            frame.require_order()
            frame.squeezed = int(active.sum()) * size
        kept = choose(frame.register(mask), size, frame.register(source))
        return pick(kept, np.argsort(~active, axis=-1, kind="stable"), size)

    return _assign(op, squeezed)


def unsqueeze(op: Op) -> Step:
    size, mask = lane_bytes(op.results[0].dtype), key(op.operands["mask"])

    def counted(frame: Frame) -> Value:
        value = frame.register(mask)
        active, poison = active_of(value, size), value.lane_poison(size)
        poison = None if poison is None else np.maximum.accumulate(poison, -1)
        return Value((active.cumsum(-1) - active).astype(UNSIGNED[size]), spread(poison, size))

    return _assign(op, counted)


def histograms(op: Op) -> Step:
    source, mask, result = map(key, (op.operands["src"], op.operands["mask"], op.results[0]))
    bins = _lanes(2) + (0 if op.options["bin_type"] is BinType.BIN0 else REGISTER_BYTES // 2)
    counts: Any = np.less_equal if op.options["hist_type"] is HistType.ACCUMULATE else np.equal

    def counted(frame: Frame) -> Value:
        value, before = choose(frame.register(mask), 1, frame.register(source)), frame.register(result)
        hits = (
            counts(value.data[..., None, :], bins[:, None]) & active_of(frame.register(mask), 1)[..., None, :]
        )
        poison = (
            None if value.poison is None else value.poison.max(-1, keepdims=True).repeat(REGISTER_BYTES, -1)
        )
        return Value(
            before.data.view(np.uint16) + hits.sum(-1, dtype=np.uint16), merge(before.poison, poison)
        )

    return _assign(op, counted)


def clear_spr(op: Op) -> Step:
    def step(frame: Frame) -> None:
        frame.require_order()
        frame.state.appended = 0

    return step


FORMS: dict[str, Callable[[Op], Step]] = {
    "vf.create_mask": create_mask,
    "vf.update_mask": update_mask,
    "vf.get_mask_spr": get_mask_spr,
    "vf.mask_from_bits": mask_from_bits,
    "vf.full": full,
    "vf.arange": arange,
    "vf.move": move,
    "vf.bit_cast": move,
    "vf.interleave": lambda op: _two_way(op, _interleave_half),
    "vf.de_interleave": lambda op: _two_way(op, _de_interleave_half),
    "vf.pack": pack,
    "vf.unpack": unpack,
    "vf.squeeze": squeeze,
    "vf.unsqueeze": unsqueeze,
    "vf.histograms": histograms,
    "vf.clear_spr": clear_spr,
    "vf.declare": lambda op: lambda frame: None,
}
