"""The types that fused values can have, and how a number becomes one of them."""

from __future__ import annotations

import math

import numpy as np
import torch

from pto_inductor.ir.types import DType

KERNEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
KERNEL_TYPES = (*KERNEL_FLOATS, *INTEGERS, torch.bool)
FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)
POWER_OF_TWO = torch.float8_e8m0fnu
STORED_TYPES = (*KERNEL_TYPES, *FP8S, POWER_OF_TWO)  # the last ones are only moved, cast and multiplied

Number = bool | int | float
_FLOATS = {torch.float32: DType.FP32, torch.float16: DType.FP16, torch.bfloat16: DType.BF16}


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """Eager widens 16-bit floats to fp32 for each op, and rounds its result."""
    return torch.float32 if dtype.is_floating_point else dtype


def limits(dtype: torch.dtype) -> tuple[int, int]:
    info = torch.iinfo(dtype)
    return info.min, info.max


def holds_all(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether a cast from `other` to `dtype` keeps every value, and keeps integers integers."""
    if other in INTEGERS and dtype in INTEGERS:
        return limits(dtype)[0] <= limits(other)[0] and limits(other)[1] <= limits(dtype)[1]
    if other in (*FP8S, POWER_OF_TWO) and dtype in KERNEL_FLOATS:
        return other in FP8S or dtype != torch.float16
    return dtype == other or (dtype == torch.float32 and other in KERNEL_FLOATS)


def converted(number: Number, dtype: torch.dtype) -> Number:
    """A number as a tensor of `dtype` holds it: floats are rounded, and integers wrap around."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            return float(_FLOATS[dtype].numpy.type(np.float32(number)))
    lowest, highest = limits(dtype)
    return (int(number) - lowest) % (highest - lowest + 1) + lowest


def overflows(number: Number, dtype: torch.dtype) -> bool:
    """Whether eager refuses to fill a tensor of `dtype` with a number."""
    if dtype in INTEGERS:
        return not limits(dtype)[0] <= number <= limits(dtype)[1]
    return dtype.is_floating_point and math.isfinite(number) and abs(number) > torch.finfo(dtype).max


def label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
