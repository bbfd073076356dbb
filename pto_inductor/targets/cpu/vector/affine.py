"""Finds the vector functions whose weights are `(code + shift) * scale`, with one shift and scale a register.

A row's product with those is `scale * (sum(code * x) + shift * sum(x))`, so runtime/affine.h forms no weight.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.ir.nodes import Apply, Body, Const, For, Op, Register, Var, VectorFunction
from pto_inductor.ir.ops.common import tile_ref
from pto_inductor.ir.ops.vf.addressing import resolve_addresses, variables
from pto_inductor.ir.ops.vf.common import lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import MaskPattern, MergeMode
from pto_inductor.ir.ops.vf.lanes import rounding
from pto_inductor.ir.types import DType
from pto_inductor.targets.cpu.code import Code, can_fail, converted_type, expression, name_of
from pto_inductor.targets.cpu.vector import passes
from pto_inductor.targets.cpu.vector.function import WindowKey, window_key
from pto_inductor.targets.cpu.vector.strip import WORD

_CHUNK = REGISTER_BYTES // WORD  # bytes of codes that fill a register
_CODES = (DType.INT8, DType.UINT8, DType.FP8E4M3FN, DType.FP8E5M2)
_WORDS = (DType.INT32, DType.UINT32)
_HALVES = (DType.FP16, DType.BF16)
_NIBBLES = {("vf.and_", 15): "low", ("vf.shift_right", 4): "high"}


class _Other(Exception):
    """The function does something else."""


def _require(condition: object) -> None:
    if not condition:
        raise _Other


@dataclass(frozen=True)
class _Mask:
    lanes: int
    size: int  # the bytes of a lane


@dataclass(frozen=True)
class _Uniform:
    """One number in every word."""

    floats: str  # C++
    dtype: DType
    number: float | None = None


@dataclass(frozen=True)
class _Weight:
    """One in each word of a register."""

    load: Op
    code: DType
    dtype: DType
    nibble: str | None = None
    shift: str | None = None  # C++, as is the scale
    scale: str | None = None
    half: int = 0  # of the word, in which a 16-bit weight lies

    @property
    def is_code(self) -> bool:
        return not (self.shift or self.scale)


@dataclass(frozen=True)
class _Packed:
    """16-bit weights, side by side in the lower half of a register."""

    weight: _Weight


def emit_affine(
    code: Code, function: VectorFunction, windows: Mapping[WindowKey, str], streamed: Mapping[WindowKey, int]
) -> None:
    """C++ that answers a `request` for all that the function stores, if it has that form."""
    body = passes.weave_while_storing(passes.split_registers(resolve_addresses(function).body))
    try:
        lines = _last_loop(body)
        chunks = _last_loop(lines.body)
        _require(not {lines.var, chunks.var} & {*variables(lines.stop), *variables(chunks.stop)})
        *ops, store = (*body[:-1], *lines.body[:-1], *chunks.body)
        reader = _Reader(code, windows)
        for op in ops:
            reader.take(op)
        weights = reader.stored(store)
        first = weights[0]
        _require(window_key(first.load) in streamed and first.load in chunks.body)
        for op, step in ((first.load, _CHUNK), (store, _CHUNK * len(weights) * lane_bytes(first.dtype))):
            tile = tile_ref(op, "tile")  # type: ignore[arg-type]
            pitch = tile.type.bytes // tile.type.shape[0]
            _require(_terms(tile.byte_offset) == Counter({lines.var: pitch, chunks.var: step}))
        kind = _kind(weights)
    except _Other:
        return
    stops = " && ".join(
        f"{expression(loop.stop)} * {step} == request.{field}"
        for loop, step, field in ((lines, 1, "lines"), (chunks, _CHUNK * len(weights), "length"))
    )
    place = f"[&](i64 {name_of(lines.var)}, i64 {name_of(chunks.var)}) LAMBDA"
    with code.block(f"if ({stops})"):
        shift, scale = (
            code.let("factor", f"{place} {{ return {each}; }}") if each else "nullptr"
            for each in (first.shift, first.scale)
        )
        source = windows[window_key(first.load)]
        code.line(f"if (dot_codes<{kind}>(request, {source}, {shift}, {scale})) return true;")


def _last_loop(body: Body) -> For:
    if not body or not isinstance(loop := body[-1], For):
        raise _Other
    _require(loop.body and not _terms(loop.start) and _terms(loop.step) == Counter({None: 1}))
    _require(not can_fail(loop.stop))
    return loop


def _terms(value: Any) -> Counter[Var | None]:
    """A sum of positive multiples of variables. The constant is under None."""
    if isinstance(value, Var):
        return Counter({value: 1})
    if isinstance(value, Const):
        _require(value.value >= 0)
        return Counter({None: int(value.value)} if value.value else {})
    _require(isinstance(value, Apply) and value.dtype is DType.INT64 and value.op in ("cast", "+", "*"))
    parts = [_terms(each) for each in value.args]
    if value.op != "*":
        return sum(parts, Counter())
    factor, other = sorted(parts, key=any)
    _require(not any(factor))
    return +Counter({variable: count * factor[None] for variable, count in other.items()})


def _kind(weights: tuple[_Weight, ...]) -> str:
    """The class of runtime/affine.h that reads these neighbours from one byte."""
    first, nibbles = weights[0], [each.nibble for each in weights]
    _require(all(replace(each, nibble=first.nibble, half=first.half) == first for each in weights))
    if nibbles == [None]:
        return f"ByteCodes<{converted_type(first.load, first.code)}>"
    _require(nibbles in (["low", "high"], ["high", "low"]))
    return f"NibbleCodes<{nibbles.index('low')}>"


class _Reader:
    """Says what each register holds."""

    def __init__(self, code: Code, windows: Mapping[WindowKey, str]) -> None:
        self.code, self.windows = code, windows
        self.values: dict[str, Any] = {}

    def take(self, op: Any) -> None:
        _require(isinstance(op, Op) and op.options.get("mode") is not MergeMode.MERGING)
        if op.record.form in ("vf.declare", "vf.mem_bar"):
            return
        _require(op.results and op.results[0].name not in self.values)
        _require(self._covers(op, REGISTER_BYTES, 2 if op.record.name == "vf.or_" else WORD))
        self.values[op.results[0].name] = self._result(op)

    def stored(self, op: Any) -> tuple[_Weight, ...]:
        """The neighbours that each word stands for."""
        _require(isinstance(op, Op) and op.record.form == "vf.store" and op.options["dist"].kind == "NORM")
        tile, value = tile_ref(op, "tile"), self._value(op.operands["src"])
        size, span = lane_bytes(tile.type.dtype), REGISTER_BYTES
        if isinstance(value, _Packed):
            weights, span = (value.weight,), span // 2
        elif "src1" in op.operands:
            weights = value, self._value(op.operands["src1"])  # type: ignore[assignment]
            after = _terms(tile.byte_offset) + Counter({None: REGISTER_BYTES})
            _require(_terms(tile_ref(op, "tile1").byte_offset) == after and size == WORD)
        else:
            _require(isinstance(value, tuple) or size == WORD)
            weights = value if isinstance(value, tuple) else (value,)
        _require(all(isinstance(each, _Weight) and each.dtype is tile.type.dtype for each in weights))
        _require(self._covers(op, span, size))
        return weights

    def _covers(self, op: Op, span: int, size: int) -> bool:
        """Whether the op's mask is on for each lane of `size` bytes in the first `span`, and for no other."""
        if "mask" not in op.operands:
            return span == REGISTER_BYTES
        mask = self._value(op.operands["mask"])
        return isinstance(mask, _Mask) and mask.size <= size and mask.lanes * mask.size == span

    def _value(self, operand: Any) -> Any:
        if isinstance(operand, Const):
            return _Uniform(f"splat(float({expression(operand)}))", operand.dtype, operand.value)
        _require(isinstance(operand, Register) and operand.name in self.values)
        return self.values[operand.name]

    def _number(self, operand: Any) -> Any:
        """The value of an operand that the op takes for what it is."""
        value = self._value(operand)
        _require(isinstance(value, _Weight | _Uniform) and not getattr(value, "half", 0))
        _require(isinstance(operand, Const) or value.dtype is operand.dtype)
        return value

    def _result(self, op: Op) -> object:
        form, dtype = op.record.form, op.results[0].dtype
        if form in passes.MASK_MAKERS:
            most, count = REGISTER_BYTES // passes.mask_size(op), op.operands.get("scalar")
            _require(isinstance(count, Const) if count else op.options["pattern"] is MaskPattern.ALL)
            lanes = min(int(count.value) % 2**32, most) if isinstance(count, Const) else most
            return _Mask(lanes, passes.mask_size(op))
        if form == "vf.load":
            return self._loaded(op)
        given: list[Any] = sources(op)
        if form == "vf.full":
            _require(isinstance(given[0], Const) and dtype in (DType.FP32, *_WORDS))
            _require(dtype.is_float or given[0].value in range(256))
            return replace(self._value(given[0]), dtype=dtype)
        if form == "vf.astype":
            return _converted(op, self._number(given[0]))
        if form == "vf.bit_cast":
            return _reinterpreted(self._value(given[0]), dtype)
        if form == "vf.de_interleave":
            weight = self._number(given[0])
            _require(given[0] == given[1] and isinstance(weight, _Weight) and weight.dtype in _HALVES)
            return _Packed(weight)
        _require(len(given) == 2)
        if op.record.name == "vf.or_":
            pair = [self._value(each) for each in given]
            _require(all(isinstance(each, _Weight) and each.dtype in _HALVES for each in pair))
            _require(pair[0].half != pair[1].half)
            return tuple(sorted(pair, key=lambda each: each.half))
        return _combined(op.record.name, *map(self._number, given))

    def _loaded(self, op: Op) -> _Weight | _Uniform:
        dist, dtype = op.options["dist"], op.results[0].dtype
        if dist.kind == "UNPK4":
            _require(dtype in _CODES)
            return _Weight(op, dtype, dtype)
        _require(dist.kind == "BRC" and dtype in (*_CODES, *_HALVES, DType.FP32))
        _require(dist.lane_bytes == lane_bytes(dtype))
        offset = expression(tile_ref(op, "tile").byte_offset)
        address = f"{self.windows[window_key(op)]}.at({offset}, 1, {dist.lane_bytes}, {self.code.site(op)})"
        return _Uniform(f"repeat_number<{converted_type(op, dtype)}>({address})", dtype)


def _reinterpreted(value: Any, dtype: DType) -> object:
    """Each reader checks the type, so all other values can stay as they are."""
    if isinstance(value, _Weight) and value.dtype in _CODES and dtype in _CODES:
        return replace(value, code=dtype, dtype=dtype)
    is_unsigned = isinstance(value, _Weight) and value.code is DType.UINT8 and value.is_code
    is_word = is_unsigned and value.dtype in (DType.UINT8, *_WORDS)  # a load puts zeros above a byte
    return replace(value, dtype=dtype) if is_word and dtype in _WORDS else value


def _converted(op: Op, value: _Weight | _Uniform) -> _Weight | _Uniform:
    """All of these are exact, but a weight's last rounding to 16 bits."""
    source, target, half = value.dtype, op.results[0].dtype, op.options["layout"].value
    is_widening = target is DType.FP32 or (not source.is_float and target.bits > source.bits)
    _require(not rounding(op)[1])
    if isinstance(value, _Uniform):
        _require(is_widening and not half)
        return replace(value, dtype=target)
    if source is DType.FP32 and target in _HALVES:
        _require(rounding(op)[0].name == "CAST_RINT")
        return replace(value, dtype=target, half=half)
    _require(is_widening and not half and (value.is_code or source not in _HALVES))
    return replace(value, dtype=target)


def _combined(name: str, left: Any, right: Any) -> _Weight:
    if name in ("vf.mul", "vf.add", "vf.and_") and isinstance(left, _Uniform):
        left, right = right, left
    _require(isinstance(left, _Weight) and isinstance(right, _Uniform))
    if nibble := _NIBBLES.get((name, right.number)):
        _require(left.code is DType.UINT8 and left.dtype in _WORDS and left.is_code and not left.nibble)
        return replace(left, nibble=nibble)
    if name in ("vf.mul", "vf.muls"):
        _require(left.dtype is DType.FP32)
        return replace(left, scale=f"{left.scale} * {right.floats}" if left.scale else right.floats)
    _require(name in ("vf.add", "vf.adds", "vf.sub") and left.is_code)
    _require(left.dtype is DType.FP32 or (left.dtype is DType.INT32 and abs(right.number or 0) < 256))
    return replace(left, shift=f"-{right.floats}" if name == "vf.sub" else right.floats)
