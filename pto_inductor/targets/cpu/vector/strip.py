"""C++ for one strip of the `vf` ops whose lanes are independent.

A strip is a native vector of 32-bit words. Narrower lanes are taken from each word in turn, and put back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.ir.nodes import Op, Register
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import IndexOrder, MergeMode, VFRoundMode
from pto_inductor.ir.ops.vf.lanes import rounding
from pto_inductor.ir.types import DType
from pto_inductor.targets.cpu.code import Code, converted_type, element_type, unsupported
from pto_inductor.targets.cpu.lanes import conversion, formula, round_mode
from pto_inductor.targets.cpu.vector.passes import mask_size

WORD = 4
Flag = bool | str  # whether a lane is active: known, or C++ for a mask of Ints


@dataclass(frozen=True)
class Number:
    """Lanes as `decode` would give them."""

    lanes: str
    dtype: DType
    source: DType  # the narrowest type that is known to hold them all
    unrounded: str | None = None  # the floats that they are the nearest bf16 to


@dataclass(frozen=True)
class Value:
    """A strip of a register. The other fields are the same bits, in forms that spare a conversion."""

    bits: str
    halves: str | None = None  # the low 16 bits of each word, packed, if the high ones are 0
    flags: tuple[Flag, ...] | None = None  # for each byte of a mask
    codes: str | None = None  # the low byte of each word, packed
    numbers: Mapping[int, Number] = field(default_factory=dict)  # by their first byte in a word
    used: frozenset[int] = frozenset(range(WORD))  # the bytes of each word that may not be 0

    def flag(self, byte: int) -> Flag:
        return self.flags[byte] if self.flags else f"is_set({self.bits}, {byte})"


ZERO = Value("Words{}", flags=(False,) * WORD)


@dataclass
class Prepared:
    """What is worked out once for all strips, just before them. All but `lanes` is C++."""

    scalars: dict[Op, str] = field(default_factory=dict)  # a scalar operand, broadcast; or a count of lanes
    lanes: dict[Op, int] = field(default_factory=dict)  # a mask's count of lanes, if it is a constant
    places: dict[Op, tuple[str, str, int]] = field(default_factory=dict)  # window, offset and site
    recipes: dict[str, Op] = field(
        default_factory=dict
    )  # registers that are made anew wherever they are read


def array_of(register: Any) -> str:
    return f"r_{register.name}"


def _both(a: Flag, b: Flag) -> Flag:
    return False if False in (a, b) else b if a is True else a if b is True else f"({a} & {b})"


def _ints(flag: Flag) -> str:
    return flag if isinstance(flag, str) else f"splat({-flag})"


def choose(flag: Flag, on: str, off: str) -> str:
    return f"({flag} ? {on} : {off})" if isinstance(flag, str) else on if flag else off


def _bytes_of(starts: Iterable[int], dtype: DType) -> frozenset[int]:
    return frozenset(start + byte for start in starts for byte in range(lane_bytes(dtype)))


def _unsigned(size: int) -> DType:
    return DType[f"UINT{8 * size}"]


class Strip:
    """The registers of strip `s`. `assumed` says of some masks that it is all in, or all out."""

    def __init__(
        self,
        code: Code,
        prepared: Prepared,
        assumed: Mapping[Op, bool],
        array: Callable[[Any], str] = array_of,
    ) -> None:
        self.code, self.prepared, self.assumed, self.array = code, prepared, assumed, array
        self.values: dict[str, Value] = {}

    def read(self, register: Any) -> Value:
        if register.name not in self.values:
            recipe = self.prepared.recipes.get(register.name)
            self.values[register.name] = (
                self.compute(recipe) if recipe else self.words(f"{self.array(register)}[s]")
            )
        return self.values[register.name]

    def compute(self, op: Op) -> Value:
        return FORMS[op.record.form](self, op)

    def words(self, bits: str) -> Value:
        return Value(self.code.let("w", bits, "Words"))

    def widened(self, halves: str) -> Value:
        packed = self.code.let("h", halves)
        return Value(f"__builtin_convertvector({packed}, Words)", packed)

    def mask(self, flags: Mapping[int, Flag]) -> Value:
        named = [flags.get(byte, False) for byte in range(WORD)]
        named = [self.code.let("m", flag, "Ints") if isinstance(flag, str) else flag for flag in named]
        parts = [
            f"((Words){_ints(flag)} & {0xFF << 8 * byte:#x}u)" for byte, flag in enumerate(named) if flag
        ]
        return Value(f"({' | '.join(parts)})" if parts else ZERO.bits, flags=tuple(named))

    def active(self, op: Op, byte: int) -> Flag:
        return self.read(op.operands["mask"]).flag(byte) if "mask" in op.operands else True

    def lanes(self, op: Op, operand: Any, dtype: DType, byte: int) -> str:
        """The `dtype` lanes that start at `byte` of each word."""
        type_ = converted_type(op, dtype)
        if not isinstance(operand, Register):
            return f"decode<{type_}>({self.prepared.scalars[op]})"
        value = self.read(operand)
        if byte in value.numbers and value.numbers[byte].dtype is dtype:
            return value.numbers[byte].lanes
        if dtype.bits == 8 and value.codes and not byte:
            return f"from_packed_bytes<{type_}>({value.codes})"
        if dtype is DType.FP16 and value.halves and not byte:
            return f"from_packed_half({value.halves})"
        return f"decode<{type_}>({value.bits}{f' >> {8 * byte}' if byte else ''})"

    def lanewise(
        self, op: Op, size: int, bits_at: Callable[[int], str], shift: int = 0, governed_at: int = 0
    ) -> Value:
        """Joins lanes of `size` bytes under the op's mask. `bits_at` gives one, in the low bits."""
        parts = []
        for byte in range(0, WORD, size):
            flag, old = self.active(op, byte + governed_at), ZERO.bits
            if op.options.get("mode") is MergeMode.MERGING and flag is not True:
                old = self.lanes(op, op.results[0], _unsigned(size), byte)
            lane = choose(flag, bits_at(byte), old) if flag else old
            if lane != ZERO.bits:
                parts.append(f"{lane} << {8 * (byte + shift)}" if byte + shift else lane)
        return self.words(" | ".join(parts)) if parts else ZERO

    def arithmetic(
        self, op: Op, operands: list[Any], compute: Callable[..., str], dtype: DType | None = None
    ) -> Value:
        dtype = dtype or op.results[0].dtype
        type_ = element_type(op, dtype)

        def bits_at(byte: int) -> str:
            return (
                f"encode<{type_}>({compute(op, type_, *(self.lanes(op, x, dtype, byte) for x in operands))})"
            )

        return self.lanewise(op, lane_bytes(dtype), bits_at)

    def resized(self, op: Op, compute: Callable[..., str]) -> Value:
        """The narrower of the source and the result has one slot in each lane of the wider."""
        source, target = dtype_of(op.operands["src"]), op.results[0].dtype
        wide, position = max(lane_bytes(source), lane_bytes(target)), op.options["layout"].value
        picked, placed = (position * lane_bytes(dtype) % wide for dtype in (source, target))

        def bits_at(byte: int) -> str:
            return compute(*(self.lanes(op, operand, source, byte + picked) for operand in sources(op)))

        used = _bytes_of(range(placed, WORD, wide), target)
        return replace(self.lanewise(op, wide, bits_at, placed, picked), used=used)


def _counted_mask(strip: Strip, op: Op) -> Value:
    size, known = mask_size(op), strip.assumed.get(op)
    if strip.prepared.lanes.get(op) in (0, REGISTER_BYTES // size):
        known = bool(strip.prepared.lanes[op])
    count = strip.prepared.scalars[op]
    return strip.mask(
        {
            byte: f"lanes_at<{size}>(s, {byte}) < {count}" if known is None else known
            for byte in range(0, WORD, size)
        }
    )


def _full(strip: Strip, op: Op) -> Value:
    return strip.lanewise(op, lane_bytes(op.results[0].dtype), lambda _: strip.prepared.scalars[op])


def _arange(strip: Strip, op: Op) -> Value:
    dtype = op.results[0].dtype
    size, type_ = lane_bytes(dtype), element_type(op, dtype)

    def bits_at(byte: int) -> str:
        steps = f"lanes_at<{size}>(s, {byte})"
        if op.options["index_order"] is IndexOrder.DECREASE_ORDER:
            steps = f"{REGISTER_BYTES // size - 1} - {steps}"
        start = strip.lanes(op, op.operands["start"], dtype, 0)
        return f"encode<{type_}>({start} + __builtin_convertvector({steps}, Lanes<{type_}>))"

    return strip.lanewise(op, size, bits_at)


def _move(strip: Strip, op: Op) -> Value:
    source = strip.read(op.operands["src"])
    if "mask" not in op.operands:
        return source
    if is_mask(op.results[0]):
        return strip.mask({byte: _both(source.flag(byte), strip.active(op, byte)) for byte in range(WORD)})
    return strip.arithmetic(
        op, sources(op), lambda _op, _type, x: x, _unsigned(lane_bytes(op.results[0].dtype))
    )


def _bitwise(strip: Strip, op: Op) -> Value:
    if not is_mask(op.results[0]):
        size = lane_bytes(op.results[0].dtype)
        if op.record.name == "vf.or_" and all(strip.active(op, at) is True for at in range(0, WORD, size)):
            a, b = map(strip.read, sources(op))
            if not a.used & b.used:  # it weaves narrow lanes together
                woven = strip.words(f"{a.bits} | {b.bits}")
                return replace(woven, numbers={**a.numbers, **b.numbers}, used=a.used | b.used)
        return strip.arithmetic(op, sources(op), formula, _unsigned(size))

    def flag_at(byte: int) -> str:
        return formula(op, "i32", *(_ints(strip.read(source).flag(byte)) for source in sources(op)))

    return strip.mask({byte: _both(flag_at(byte), strip.active(op, byte)) for byte in range(WORD)})


def _compare(strip: Strip, op: Op) -> Value:
    a, b = sources(op)
    dtype = (isinstance(b, Register) and op.options["cmp_dtype"]) or dtype_of(a)

    def flag_at(byte: int) -> str:
        return formula(op, element_type(op, dtype), *(strip.lanes(op, x, dtype, byte) for x in (a, b)))

    return strip.mask(
        {byte: _both(flag_at(byte), strip.active(op, byte)) for byte in range(0, WORD, lane_bytes(dtype))}
    )


def _select(strip: Strip, op: Op) -> Value:
    size = 1 if is_mask(op.results[0]) else lane_bytes(op.results[0].dtype)
    parts = []
    for byte in range(0, WORD, size):
        on, off = (strip.lanes(op, source, _unsigned(size), byte) for source in sources(op))
        parts.append(f"{choose(strip.active(op, byte), on, off)} << {8 * byte}")
    return strip.words(" | ".join(parts))


def _truncate(strip: Strip, op: Op) -> Value:
    return strip.arithmetic(
        op, sources(op), lambda _op, _type, x: f"whole<{round_mode(op.options['round_mode'])}>({x})"
    )


def _holds(dtype: DType, narrower: DType) -> bool:
    """Whether every number of `narrower` is known to be one of `dtype`."""
    if dtype in (DType.INT16, DType.INT32):
        return narrower.bits < dtype.bits and not narrower.is_float
    if dtype is DType.FP32:
        return narrower.bits <= 16
    return dtype in (DType.FP16, DType.BF16) and narrower.bits <= 8 and narrower is not DType.FP8E8M0


def _exact(strip: Strip, op: Op, lanes: Mapping[int, tuple[str, Flag]], narrowest: DType) -> Value:
    """A conversion that changes no number keeps them decoded, so that a chain of them costs no more."""
    target, numbers = op.results[0].dtype, {}
    type_ = element_type(op, target)
    for byte, (each, flag) in lanes.items():
        each = each if dtype_of(op.operands["src"]).is_float else f"(Ints){each}"
        converted = choose(flag, f"__builtin_convertvector({each}, Lanes<{type_}>)", f"Lanes<{type_}>{{}}")
        numbers[byte] = Number(strip.code.let("x", converted), target, narrowest)
    spelling = "(Words){} >> 16" if target is DType.BF16 else f"encode<{type_}>({{}})"
    bits = " | ".join(f"({spelling.format(each.lanes)}) << {8 * byte}" for byte, each in numbers.items())
    return replace(strip.words(bits), numbers=numbers, used=_bytes_of(numbers, target))


def _astype_in_pairs(strip: Strip, op: Op) -> Value:
    """A byte of two 4-bit elements, to or from a word of two 16-bit ones."""
    source, target, (mode, saturates) = dtype_of(op.operands["src"]), op.results[0].dtype, rounding(op)
    position, bits = op.options["layout"].value, strip.read(op.operands["src"]).bits
    picked, placed = (position, 0) if source.bits == 4 else (0, position)
    low, high = (
        f"decode<{converted_type(op, source)}>({bits} >> {8 * picked + shift})" for shift in (0, source.bits)
    )
    if _holds(target, source):
        flag = strip.active(op, picked)
        return _exact(strip, op, {0: (low, flag), 2: (high, flag)}, source)
    low, high = (conversion(op, source, target, mode, saturates, each) for each in (low, high))
    return strip.lanewise(op, WORD, lambda _: f"({low} | {high} << {target.bits})", placed, picked)


def _astype_exactly(strip: Strip, op: Op) -> Value | None:
    source, target, operand = dtype_of(op.operands["src"]), op.results[0].dtype, op.operands["src"]
    wide, position = max(lane_bytes(source), lane_bytes(target)), op.options["layout"].value
    picked, placed = (position * lane_bytes(dtype) % wide for dtype in (source, target))
    known = [strip.read(operand).numbers.get(byte) for byte in range(picked, WORD, wide)]
    narrowest = (
        known[0].source if known[0] and all(each and each.dtype is source for each in known) else source
    )
    if rounding(op)[1] or not _holds(target, narrowest):
        return None
    lanes = {
        byte + placed: (strip.lanes(op, operand, source, byte + picked), strip.active(op, byte + picked))
        for byte in range(0, WORD, wide)
    }
    return _exact(strip, op, lanes, narrowest)


def _astype(strip: Strip, op: Op) -> Value:
    source, target, (mode, saturates) = dtype_of(op.operands["src"]), op.results[0].dtype, rounding(op)
    if 4 in (source.bits, target.bits):
        return _astype_in_pairs(strip, op)
    if exact := _astype_exactly(strip, op):
        return exact
    position, operand = op.options["layout"].value, op.operands["src"]
    is_plain = (source, mode, saturates) == (DType.FP32, VFRoundMode.CAST_RINT, False)
    is_plain = is_plain and strip.active(op, 0) is True
    if is_plain and target is DType.FP16 and not position:
        return strip.widened(f"to_packed_half({strip.lanes(op, operand, source, 0)})")
    value = strip.resized(op, lambda x: conversion(op, source, target, mode, saturates, x))
    if is_plain and target is DType.BF16:
        lanes = f"(Floats){value.bits}" if position else f"from_bfloat({value.bits})"
        number = Number(lanes, target, target, strip.lanes(op, operand, source, 0))
        return replace(value, numbers={2 * position: number})
    return value


def _exp_sub(strip: Strip, op: Op) -> Value:
    return strip.resized(op, lambda a, b: f"(Words){formula(op, 'float', a, b)}")


def _muls_cast(strip: Strip, op: Op) -> Value:
    return strip.resized(
        op, lambda a, b: conversion(op, DType.FP32, DType.FP16, VFRoundMode.CAST_ROUND, False, f"{a} * {b}")
    )


def _load(strip: Strip, op: Op) -> Value:
    dist = op.options["dist"]
    if dist.kind == "BRC":
        return Value(strip.prepared.scalars[op])
    address = strip.prepared.scalars[op]
    if dist.kind == "UNPK":
        at = f"{address} + s * VECTOR_BYTES / 2"
        if dist.lane_bytes == 1:
            return strip.words(f"(Words)extended<u16, u8>(read<Vector<u8, 2 * LANES>>({at}))")
        return Value(
            strip.words(f"load_widened<u16>({at})").bits, strip.code.let("h", f"read<Vector<u16>>({at})")
        )
    if dist.kind == "UNPK4":
        codes = strip.code.let("c", f"read<Vector<u8>>({address} + s * VECTOR_BYTES / 4)")
        return replace(strip.words(f"extended<u32, u8>({codes})"), codes=codes)
    return strip.words(f"read<Words>({address} + s * VECTOR_BYTES)")


def stored_lanes(strip: Strip, op: Op) -> tuple[str, Flag]:
    """The native vector that a store writes, and one like it whose set bits are to be written."""
    dist, value = op.options["dist"], strip.read(op.operands["src"])
    if dist.lane_bytes > WORD:
        unsupported(op, "on 64-bit lanes")
    size, type_ = dist.lane_bytes, {"NORM": "u32", "PACK": "u16", "PACK4": "u8"}[dist.kind]
    narrowed = "narrowed_halves" if (dist.kind, size) == ("PACK", 2) else f"narrowed<{type_}>"
    flags = {byte: strip.active(op, byte) for byte in range(0, WORD, size)}
    vector = value.halves if value.halves and narrowed == "narrowed<u16>" else f"{narrowed}({value.bits})"
    if set(flags.values()) in ({True}, {False}):
        return vector, flags[0]
    ones = (1 << 8 * size) - 1
    keep = " | ".join(f"((Words){_ints(flag)} & {ones << 8 * byte:#x}u)" for byte, flag in flags.items())
    return vector, f"{narrowed}({keep})"


FORMS: dict[str, Callable[[Strip, Op], Value]] = {
    "vf.lanewise": lambda strip, op: strip.arithmetic(op, sources(op), formula),
    "vf.accumulate": lambda strip, op: strip.arithmetic(op, [op.results[0], *sources(op)], formula),
    "vf.bitwise": _bitwise,
    "vf.truncate": _truncate,
    "vf.compare": _compare,
    "vf.select": _select,
    "vf.astype": _astype,
    "vf.exp_sub": _exp_sub,
    "vf.muls_cast": _muls_cast,
    "vf.create_mask": _counted_mask,
    "vf.update_mask": _counted_mask,
    "vf.full": _full,
    "vf.arange": _arange,
    "vf.move": _move,
    "vf.bit_cast": _move,
    "vf.load": _load,
}
