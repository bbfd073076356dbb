"""Arithmetic on sizes and strides. A static one is an int, which is far quicker than SymPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

from pto_inductor.torch_private import FloorDiv

Size = Any  # an int, or a SymPy expression of the graph's size symbols


def plain(size: Size) -> Size:
    """The one spelling of a size, so that `==` tells whether two are equal."""
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` where that is known to be whole, else None."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    return _symbolic_quotient(dividend, divisor)


@functools.lru_cache(maxsize=4096)
def _symbolic_quotient(dividend: Size, divisor: Size) -> Size | None:
    ratio = sympy.S(dividend) / divisor
    if not ratio.is_integer and (isinstance(dividend, sympy.Add) or isinstance(divisor, sympy.Add)):
        ratio = sympy.cancel(ratio)
    return plain(ratio) if ratio.is_integer else None


@functools.lru_cache(maxsize=4096)
def without_exact_divisions(size: sympy.Expr) -> sympy.Expr:
    """Tracing leaves sizes such as `s**2 // s` where two dimensions share a symbol."""

    def divided(dividend: Size, divisor: Size) -> sympy.Expr:
        whole = quotient(dividend, divisor)
        return FloorDiv(dividend, divisor) if whole is None else sympy.S(whole)

    return size.replace(FloorDiv, divided)


def rounded_up(size: Size) -> Size:
    """Of a fraction."""
    if quotient(size, 1) is not None:
        return size
    dividend, divisor = sympy.together(size).as_numer_denom()
    return plain(FloorDiv(dividend + divisor - 1, divisor))


def at_most(size: Size, limit: Size) -> bool:
    """Whether `size <= limit` is known to hold."""
    room = plain(limit - size)
    return room >= 0 if isinstance(room, int) else bool(room.is_nonnegative)


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))
