"""Number formats, and conversions between them with the chip's rounding and saturation.

An element is stored as *bits*, in an unsigned array, and computed on as a *value*: FP32 for every float
format, since that holds them all exactly, and the integer's own type otherwise.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from pto_inductor.ir.types import DType, Pad

UNSIGNED: dict[int, np.dtype] = {bits: np.dtype(f"u{max(1, bits // 8)}") for bits in (4, 8, 16, 32, 64)}
_TORCH_PAYS = 2048  # elements from which torch's vectorised FP16 conversion beats NumPy's scalar one


def _hifloat8(code: int) -> float:
    """After the sign, a prefix says how many of the remaining bits are exponent."""
    sign, rest = (-1.0 if code & 0x80 else 1.0), f"{code & 0x7F:07b}"
    if rest.startswith("0000"):
        return sign * 2.0 ** (int(rest, 2) - 23) if code & 0x7F else (np.nan if code else 0.0)
    if rest == "1101111":
        return sign * np.inf
    prefixes = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
    prefix, width = next(item for item in prefixes.items() if rest.startswith(item[0]))
    exponent, fraction = rest[len(prefix) :][:width], rest[len(prefix) + width :]
    power = int("1" + exponent[1:], 2) * (-1 if exponent[0] == "1" else 1) if width else 0
    return sign * 2.0**power * (1 + int(fraction, 2) / 2 ** len(fraction))


@cache
def _values_by_code(dtype: DType) -> np.ndarray:
    codes = np.arange(1 << dtype.bits, dtype=UNSIGNED[dtype.bits])
    if dtype is DType.HF8:
        return np.array([_hifloat8(int(code)) for code in codes], np.float32)
    if dtype is DType.FP4E1M2:
        return (np.where(codes & 8, -0.25, 0.25) * (codes & 7)).astype(np.float32)
    with np.errstate(invalid="ignore"):
        return codes.view(dtype.numpy).astype(np.float32)


def _widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    words = bits.astype(np.uint32)
    words <<= 16
    return words.view(np.float32)


def decode(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """The values that `bits` hold. A 4-bit element takes a byte here."""
    if dtype is DType.FP16:
        halves = bits.view(np.float16)
        return (
            torch.from_numpy(halves).float().numpy()
            if bits.size >= _TORCH_PAYS
            else halves.astype(np.float32)
        )
    if dtype is DType.BF16:
        return _widen_bfloat16(bits)
    if dtype is DType.INT4:
        return (bits << np.uint8(4)).view(np.int8) >> 4
    if dtype.bits <= 8 and dtype.is_float:
        return _values_by_code(dtype).take(bits)
    return bits if dtype is DType.UINT4 else bits.view(dtype.numpy)


def encode(values: Any, dtype: DType) -> np.ndarray:
    """The bits of `values` as arithmetic leaves them: floats round to nearest even, and integers wrap."""
    values = np.asarray(values)
    if dtype.bits == 4 and not dtype.is_float:
        return values.astype(np.uint8) & np.uint8(15)
    if dtype.bits <= 8 and dtype.is_float:
        return _round_by_table(values, dtype, "CAST_RINT", saturate=False)
    if dtype is DType.FP16 and values.size >= _TORCH_PAYS and values.dtype == np.float32:
        values = torch.from_numpy(np.require(values, requirements=("C", "W"))).half().numpy()
    return values.astype(dtype.numpy, copy=False).view(UNSIGNED[dtype.bits])


def scalar_as(value: Any, dtype: DType) -> np.ndarray:
    """A scalar operand, converted as C converts it to the element type of a tile."""
    if not dtype.is_float:
        value = np.uint64(int(value) % 2**64) if np.isfinite(float(value)) else 0
    return decode(encode(np.array([value], np.float32 if dtype.is_float else None), dtype), dtype)[0]


def pad_bits(pad: Pad, dtype: DType) -> Any:
    """`min` and `max` are the infinities, in a format that has them."""
    if pad not in (Pad.min, Pad.max):
        return 0
    extreme = np.array([np.inf if pad is Pad.max else -np.inf], np.float32)
    return convert(extreme, dtype, "CAST_RINT", saturate=not dtype.is_float or dtype.bits <= 8)[0]


def round_to_integer(values: np.ndarray, mode: str) -> np.ndarray:
    """Whole numbers, still as floats. `mode` is the name of a `RoundMode`."""
    if mode in ("CAST_ROUND", "CAST_HYBRID", "CAST_ODD"):
        whole = np.trunc(values)
        fraction = np.abs(values - whole)
        away = (fraction > 0) & (whole % 2 == 0) if mode == "CAST_ODD" else fraction >= 0.5
        return np.where(away, whole + np.sign(values), whole)
    return {"CAST_FLOOR": np.floor, "CAST_CEIL": np.ceil, "CAST_TRUNC": np.trunc}.get(mode, np.rint)(values)


def convert(values: np.ndarray, dtype: DType, mode: str, saturate: bool) -> np.ndarray:
    """The bits of `values` as a `dtype`. Saturation clamps overflow, infinity too, and turns NaN into 0."""
    if not dtype.is_float:
        return _to_integer(values, dtype, mode, saturate)
    if dtype is DType.FP32:
        return encode(values if values.dtype.kind == "f" else _integer_to_fp32(values, mode), dtype)
    if dtype.bits != 16 or values.dtype != np.float32 or mode not in ("CAST_RINT", "CAST_NONE", "CAST_ROUND"):
        return _round_by_table(values, dtype, mode, saturate)
    largest = _ladder(dtype)[0][-2].astype(np.float32)
    if not np.abs(values).max(initial=0) <= largest:
        if not saturate:
            return _round_by_table(values, dtype, mode, saturate)
        values = np.where(np.isnan(values), np.float32(0), values.clip(-largest, largest))
    if mode == "CAST_ROUND":  # the lowest bit moves a tie away from zero, and changes no other result
        values = (values.view(np.uint32) | np.uint32(1)).view(np.float32)
    return encode(values, dtype)


def _to_integer(values: np.ndarray, dtype: DType, mode: str, saturate: bool) -> np.ndarray:
    low = 0 if dtype.name.startswith("U") else -(1 << (dtype.bits - 1))
    high = low + (1 << dtype.bits) - 1
    if values.dtype.kind == "f":
        whole = np.nan_to_num(round_to_integer(values, mode).astype(np.float64), nan=0.0)
        inside = whole.clip(-(2.0**63), np.nextafter(2.0**63, 0)).astype(np.int64)
        values = np.where(whole >= 2.0**63, np.iinfo(np.int64).max, inside)
    if saturate:
        limits = np.iinfo(values.dtype)
        values = values.clip(max(low, limits.min), min(high, limits.max))
    return encode(values, dtype)


def _takes_upper(mode: str, excess: Any, gap: Any, lower_is_odd: Any, negative: Any) -> Any:
    """Whether a magnitude rounds up, if it lies `excess` above one number and the next is `gap` above."""
    if mode in ("CAST_RINT", "CAST_NONE"):
        return (2 * excess > gap) | ((2 * excess == gap) & lower_is_odd)
    if mode in ("CAST_ROUND", "CAST_HYBRID"):
        return 2 * excess >= gap
    directed = {
        "CAST_FLOOR": negative,
        "CAST_CEIL": ~negative,
        "CAST_TRUNC": False,
        "CAST_ODD": ~lower_is_odd,
    }
    return (excess > 0) & directed[mode]


def _integer_to_fp32(values: np.ndarray, mode: str) -> np.ndarray:
    magnitude = np.abs(values.astype(np.int64)).view(np.uint64)
    lost_bits = np.maximum(np.frexp((magnitude >> np.uint64(24)).astype(np.float64))[1], 0).astype(np.uint64)
    kept, gap = magnitude >> lost_bits, np.uint64(1) << lost_bits
    kept += _takes_upper(mode, magnitude % gap, gap, kept % 2 == 1, values < 0)
    return np.copysign(kept.astype(np.float64) * gap, values).astype(np.float32)


@cache
def _ladder(dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """A format's magnitudes in order, and their codes. The top rung is the first that overflows."""
    values = _values_by_code(dtype)
    codes = np.flatnonzero(np.isfinite(values) & ~np.signbit(values))
    codes = codes[np.argsort(values[codes])]
    rungs = values[codes].astype(np.float64)
    overflow = [*np.flatnonzero(values == np.inf), *np.flatnonzero(np.isnan(values)), codes[-1]][0]
    top = 1.5 * rungs[-1] if dtype is DType.HF8 else 2 * rungs[-1] - rungs[-2]
    return np.append(rungs, top), np.append(codes, overflow)


def _round_by_table(values: np.ndarray, dtype: DType, mode: str, saturate: bool) -> np.ndarray:
    rungs, codes = _ladder(dtype)
    values = values.astype(np.float64)
    magnitude, negative, nan = np.abs(values), np.signbit(values), np.isnan(values)
    lower = (np.searchsorted(rungs, magnitude, side="right") - 1).clip(0, len(rungs) - 2)
    excess, gap = magnitude - rungs[lower], rungs[lower + 1] - rungs[lower]
    rung = lower + (_takes_upper(mode, excess, gap, codes[lower] % 2 == 1, negative) | np.isinf(values))
    bits = codes[np.minimum(rung, len(rungs) - 2) if saturate else rung]
    if dtype is DType.HF8:
        negative &= bits != 0  # the code of -0 is its NaN
    if dtype is not DType.FP8E8M0:
        bits = bits | (negative.astype(np.int64) << (dtype.bits - 1))
    if nan.any():
        nans = np.flatnonzero(np.isnan(_values_by_code(dtype)))
        bits = np.where(nan, 0 if saturate or not nans.size else nans[(nans.size - 1) // 2], bits)
    return np.asarray(bits).astype(UNSIGNED[dtype.bits])
