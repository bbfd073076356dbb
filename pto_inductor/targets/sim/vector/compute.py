"""The `vf` ops that compute lane by lane, and the reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.chip import DATA_BLOCK_BYTES, REGISTER_BYTES
from pto_inductor.ir.nodes import Op, Register
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import MergeMode
from pto_inductor.ir.ops.vf.lanes import rounding
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.numerics import convert, decode
from pto_inductor.targets.sim.vector.frame import (
    UNSIGNED,
    Frame,
    Step,
    Value,
    choose,
    key,
    merge,
    spread,
)
from pto_inductor.targets.sim.vector.scalars import evaluator
from pto_inductor.targets.sim.vector.tape import apply

Read = Callable[[Frame], tuple[np.ndarray, Any]]


def reader(operand: Any, dtype: Any) -> Read:
    """An operand's lanes, and its poison. A scalar is converted, and a register is only seen as `dtype`."""
    if isinstance(operand, Register):
        name = key(operand)

        def read_register(frame: Frame) -> tuple[np.ndarray, Any]:
            value = frame.register(name)
            return value.data.view(dtype), value.poison

        return read_register
    evaluate = evaluator(operand)
    return lambda frame: (evaluate(frame.values).astype(dtype)[..., None], None)


def writer(op: Op, size: int, index: int = 0) -> Callable[[Frame, Value], None]:
    """Puts a result in its register, under the op's mask."""
    result = key(op.results[index])
    mask = key(op.operands["mask"]) if "mask" in op.operands else None
    merging = op.options.get("mode") is MergeMode.MERGING

    def write(frame: Frame, value: Value) -> None:
        if mask:
            value = choose(frame.register(mask), size, value, frame.register(result) if merging else None)
        frame.values[result] = value

    return write


def _elementwise(op: Op, operands: list[Any], dtype: Any, meaning: Any) -> Step:
    reads, write = [reader(operand, dtype) for operand in operands], writer(op, np.dtype(dtype).itemsize)

    def step(frame: Frame) -> None:
        lanes, poisons = zip(*[read(frame) for read in reads], strict=True)
        write(frame, Value(apply(meaning, *lanes), merge(*poisons)))

    return step


def lanewise(op: Op) -> Step:
    return _elementwise(op, sources(op), op.results[0].dtype.numpy, op.record.meaning)


def accumulate(op: Op) -> Step:
    return _elementwise(op, [op.results[0], *sources(op)], op.results[0].dtype.numpy, op.record.meaning)


def truncate(op: Op) -> Step:
    meaning: Any = op.record.meaning
    return _elementwise(
        op, sources(op), op.results[0].dtype.numpy, lambda a: meaning(a, op.options["round_mode"])
    )


def bitwise(op: Op) -> Step:
    result = op.results[0]
    dtype = np.bool_ if is_mask(result) else UNSIGNED[lane_bytes(result.dtype)]
    return _elementwise(op, sources(op), dtype, op.record.meaning)


def compare(op: Op) -> Step:
    a, b = sources(op)
    dtype = (isinstance(b, Register) and op.options["cmp_dtype"]) or dtype_of(a)
    size, meaning = lane_bytes(dtype), op.record.meaning
    assert meaning
    return _elementwise(op, [a, b], dtype.numpy, lambda a, b: meaning(a, b).astype(UNSIGNED[size]))


def select(op: Op) -> Step:
    on, off, mask, result = map(key, (*sources(op), op.operands["mask"], op.results[0]))
    size = 1 if is_mask(op.results[0]) else lane_bytes(op.results[0].dtype)

    def step(frame: Frame) -> None:
        frame.values[result] = choose(frame.register(mask), size, frame.register(on), frame.register(off))

    return step


def mull(op: Op) -> Step:
    dtype = op.results[0].dtype.numpy
    wide = np.int64 if dtype.kind == "i" else np.uint64
    read_a, read_b = (reader(source, dtype) for source in sources(op))
    write_low, write_high = writer(op, 4, 0), writer(op, 4, 1)

    def step(frame: Frame) -> None:
        (a, poison_a), (b, poison_b) = read_a(frame), read_b(frame)
        product, poison = a.astype(wide) * b, merge(poison_a, poison_b)
        write_low(frame, Value(product.astype(dtype), poison))
        write_high(frame, Value((product >> 32).astype(dtype), poison))

    return step


def carry(op: Op) -> Step:
    reads = [reader(source, np.uint32) for source in sources(op)]
    meaning: Any = op.record.meaning
    write_carry, write_sum = writer(op, 4, 0), writer(op, 4, 1)

    def step(frame: Frame) -> None:
        (a, b, carry_in), poisons = zip(*[read(frame) for read in reads], strict=True)
        total, poison = meaning(a.astype(np.int64), b, carry_in & 1), merge(*poisons)
        write_sum(frame, Value(total.astype(np.uint32), poison))
        write_carry(frame, Value((total >> 32 != 0).astype(np.uint32), poison))

    return step


def _leading(lanes: np.ndarray, count: int) -> np.ndarray:
    """`lanes`, followed by zeros up to `count`."""
    padded = np.zeros((*lanes.shape[:-1], count), lanes.dtype)
    padded[..., : lanes.shape[-1]] = lanes
    return padded


def _identity(meaning: Any, dtype: np.dtype) -> Any:
    if meaning is np.add:
        return dtype.type(0)
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(lowest if meaning is np.maximum else highest)


def _sum_in_pairs(groups: np.ndarray) -> np.ndarray:
    sums = groups.astype(np.float32) if groups.dtype == np.float16 else groups
    sums = sums.reshape(-1)
    for _ in range(groups.shape[-1].bit_length() - 1):
        sums = sums[::2] + sums[1::2]
    return sums.reshape(groups.shape[:-1]).astype(groups.dtype, copy=False)


def reduce(op: Op) -> Step:
    dtype, meaning = op.results[0].dtype.numpy, op.record.meaning
    size, lanes = dtype.itemsize, REGISTER_BYTES // dtype.itemsize
    width = DATA_BLOCK_BYTES // size if op.options.get("datablock") else lanes
    if op.record.form == "vf.pair_reduce":
        width = 2
    source, mask, result = map(key, (op.operands["src"], op.operands["mask"], op.results[0]))
    identity = Value(np.full(lanes, _identity(meaning, dtype)))

    def grouped(array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-1], -1, width)

    def reduced(source: np.ndarray) -> np.ndarray:
        groups = grouped(source)
        if meaning is np.add:
            return _leading(_sum_in_pairs(groups), lanes)
        places = groups.argmax(-1) if meaning is np.maximum else groups.argmin(-1)
        data = _leading(np.take_along_axis(groups, places[..., None], -1)[..., 0], lanes)
        if width == lanes:
            data.view(UNSIGNED[size])[..., 1] = places[..., 0]
        return data

    def step(frame: Frame) -> None:
        value = choose(frame.register(mask), size, frame.register(source), identity)
        poison = value.lane_poison(size)
        if poison is not None:
            poison = spread(apply(_leading, grouped(poison).max(-1), lanes), size)
        frame.values[result] = Value(apply(reduced, value.data.view(dtype)), poison)

    return step


def _resized(op: Op, compute: Callable[..., np.ndarray], operands: list[Any]) -> Step:
    """An op whose source and result differ in width. The narrower has one slot in each lane of the wider."""
    source, target = dtype_of(operands[0]), op.results[0].dtype
    pairs = 2 if 4 in (source.bits, target.bits) else 1  # 4-bit elements go two at a time
    source_size, target_size = source.bits * pairs // 8, target.bits * pairs // 8
    wide, position = max(source_size, target_size), op.options["layout"].value
    picked = slice(position if source_size < wide else 0, None, wide // source_size)
    mask, result = key(op.operands["mask"]), key(op.results[0])
    scalars = [reader(operand, source.numpy) for operand in operands if not isinstance(operand, Register)]
    registers = [key(operand) for operand in operands if isinstance(operand, Register)]

    def elements(data: np.ndarray) -> np.ndarray:
        slots = np.ascontiguousarray(data.view(UNSIGNED[source_size])[..., picked])
        if source.bits == 4:
            slots = np.stack((slots & 15, slots >> 4), -1).reshape(*slots.shape[:-1], -1)
        return decode(slots.view(UNSIGNED[lane_bytes(source)]), source)

    def converted(*operands: np.ndarray) -> np.ndarray:
        count = len(registers)
        results = np.ascontiguousarray(compute(*map(elements, operands[:count]), *operands[count:]))
        if target.bits == 4:
            nibbles = results.view(np.uint8)
            results = (nibbles[..., ::2] & 15) | (nibbles[..., 1::2] << 4)
        return results.view(UNSIGNED[target_size])

    def place(slots: np.ndarray) -> np.ndarray:
        if target_size == wide:
            return slots
        lanes = slots.astype(UNSIGNED[slots.dtype.itemsize * wide // target_size], order="C")
        return (lanes << 8 * slots.dtype.itemsize * position if position else lanes).view(slots.dtype)

    def step(frame: Frame) -> None:
        values, governing = [frame.register(name) for name in registers], frame.register(mask)
        slots = apply(converted, *(value.data for value in values), *(read(frame)[0] for read in scalars))
        poison = merge(*(value.lane_poison(source_size) for value in values))
        active = governing.active(source_size)
        if active is not None:
            slots = slots * active[..., picked]
            poison = None if poison is None else poison * active
        poison = merge(poison, governing.lane_poison(source_size))
        if poison is not None:
            poison = spread(place(poison[..., picked]), target_size)
        frame.values[result] = Value(place(slots), poison)

    return step


def astype(op: Op) -> Step:
    target, (mode, saturate) = op.results[0].dtype, rounding(op)
    return _resized(op, lambda a: convert(a, target, mode.name, saturate), sources(op))


def muls_cast(op: Op) -> Step:
    return _resized(op, lambda a, b: convert(a * b, DType.FP16, "CAST_ROUND", False), sources(op))


def exp_sub(op: Op) -> Step:
    if dtype_of(op.operands["src"]) is DType.FP32:
        return _elementwise(op, sources(op), np.float32, lambda a, b: np.exp(a - b))
    return _resized(op, lambda a, b: np.exp(a - b), sources(op))


FORMS: dict[str, Callable[[Op], Step]] = {
    "vf.lanewise": lanewise,
    "vf.accumulate": accumulate,
    "vf.truncate": truncate,
    "vf.bitwise": bitwise,
    "vf.compare": compare,
    "vf.select": select,
    "vf.mull": mull,
    "vf.carry": carry,
    "vf.reduce": reduce,
    "vf.pair_reduce": reduce,
    "vf.astype": astype,
    "vf.muls_cast": muls_cast,
    "vf.exp_sub": exp_sub,
}
