"""Floats of eight bits, as the low byte of an int32 lane."""

from __future__ import annotations

import functools
import math

import torch

from pto_inductor.lowering.expr import Expr, const, where
from pto_inductor.lowering.formulas import absolute, eq, ge, gt, le, lt, maximum, ne
from pto_inductor.torch_private import unset_fake_temporarily

_NAN, _INFINITY, _SIGN = 0x7F, 0x7C, 0x80


def to_code(x: Expr, dtype: torch.dtype) -> Expr:
    """The chip's cast saturates and turns NaN into 0, so what eager does there is put in afterwards."""
    code = Expr("to_code", torch.int32, (x,), dtype)
    if dtype == torch.float8_e5m2:
        infinity = where(lt(x, 0), const(_INFINITY | _SIGN, torch.int32), _INFINITY)
        return where(ne(x, x), _NAN, where(ge(absolute(x), 61440.0), infinity, code))
    return where(eq(x, x) if _eager_saturates() else le(absolute(x), 464.0), code, _NAN)


@functools.cache
def _eager_saturates() -> bool:
    """In e4m3, which has no infinity. Older versions of torch give NaN."""
    with unset_fake_temporarily():
        return not torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isnan().item()


def from_code(code: Expr, dtype: torch.dtype) -> Expr:
    return Expr("from_code", torch.float32, (code,), dtype)


def power_of_two(code: Expr) -> Expr:
    """An exponent with a bias of 127. The lowest is subnormal in fp32, and the highest is NaN."""
    return where(gt(code, 254), math.nan, from_exponent(code))


def from_exponent(code: Expr) -> Expr:
    """The same, but that the highest is infinite."""
    return Expr("bit_cast", torch.float32, (maximum(code << 23, 1 << 22),))
