"""Finds in the formula of a made factor the codes that the chip has a quicker way to read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from pto_inductor import chip
from pto_inductor.lowering.dtypes import FP8S, INTEGERS, POWER_OF_TWO, holds_all
from pto_inductor.lowering.expr import Expr, cast, const, postorder, rewrite, substitute, where
from pto_inductor.lowering.formulas import eq
from pto_inductor.scheduler.form import PAIR, Axis, Operand

Codebooks = Callable[[Operand], Sequence[float] | None]  # the numbers of those that are constants
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_EXPONENT_BIAS = 127


def phase(axis: Axis, period: int) -> Expr:
    """The position within each run of so many, a power of two."""
    return axis.index & (period - 1)


def by_bytes(formula: Expr, words: Operand) -> tuple[Expr, Operand] | None:
    """An int32 of eight codes, the first in its low bits, is also four bytes of two."""
    axis = words.dense
    if axis is None or words.dtype != torch.int32 or words.grain(axis) != 8:
        return None
    grains = tuple((each, 2 if each == axis else grain) for each, grain in words.grains)
    as_bytes = dataclasses.replace(words, dtype=torch.uint8, grains=grains, in_words=True)
    code = where(eq(PAIR.index, 0), as_bytes.value & 15, as_bytes.value >> 4)

    def with_code(position: int, node: Expr) -> Expr:
        if node.op != "and" or not node.args[1].is_const(15):
            return node
        shifted = node.args[0]
        while shifted.op == "cast" and shifted.args[0].dtype in INTEGERS:  # the low bits stay as they are
            (shifted,) = shifted.args
        is_code = _is_shift(shifted, words, position * 4) if position else shifted is words.value
        return cast(code, node.dtype) if is_code else node

    found = set()
    for position in range(8):
        known = {phase(axis, period): const(position % period, torch.int64) for period in (2, 4, 8)}
        known[PAIR.index] = const(position % 2, torch.int64)
        (fixed,) = rewrite([formula], known=known)
        found.update(rewrite([fixed], functools.partial(with_code, position)))
    is_alike = len(found) == 1 and words.value not in postorder(found)
    return (found.pop(), as_bytes) if is_alike else None


def _is_whole(node: Expr, operand: Operand) -> bool:
    while node.op == "cast" and holds_all(node.dtype, node.args[0].dtype):
        (node,) = node.args
    return node is operand.value


def _is_shift(node: Expr, operand: Operand, bits: int) -> bool:
    return node.op == "shift_right" and node.args[1].is_const(bits) and _is_whole(node.args[0], operand)


def microscaled(factor: Expr, depth: Axis, codebooks: Codebooks) -> tuple[Operand, Operand] | None:
    """The codes and the scales of a factor that is fp8 or fp4, times a power of two for each 32 of depth."""
    made = factor.detail.made_of if factor.op == "load" else None
    if made is None or made.dtype == torch.float16:
        return None
    values, scales = _values_and_scales(_before_casts(made))
    if not scales or scales.grains != ((depth, chip.MX_GROUP),) or scales.dense != depth:
        return None
    is_fp8 = values.op == "load" and values.dtype in FP8S and not values.detail.grains
    codes = values.detail if is_fp8 else _fp4_codes(values, depth, codebooks)
    if not codes or codes.dims[-2:] != scales.dims[-2:] or not all(codes.dims[-2:]):
        return None
    by_lines = any(any(table.dims[-2:]) for each in (codes, scales) for table in each.tables)
    return None if by_lines else (codes, scales)


def _before_casts(value: Expr) -> Expr:
    while value.op == "cast" and value.dtype in (torch.float32, torch.bfloat16):
        (value,) = value.args
    return value


def _values_and_scales(product: Expr) -> tuple[Expr, Operand | None]:
    if product.op == "ldexp":
        return _before_casts(product.args[0]), _biased(product.args[1])
    terms = list(map(_before_casts, product.args))
    for values, power in (terms, terms[::-1]) if product.op == "mul" else ():
        if power.op == "load" and power.dtype == POWER_OF_TWO:
            return values, power.detail
        if power.op == "exp2":
            return values, _biased(power.args[0])
    return product, None


def _biased(exponent: Expr) -> Operand | None:
    """The bytes that hold an exponent as an e8m0 does."""

    def unwidened(node: Expr) -> Expr:
        while node.op == "cast" and node.dtype.itemsize > 1:
            (node,) = node.args
        return node

    exponent = unwidened(exponent)
    if exponent.op != "sub" or exponent.dtype.itemsize == 1 or not exponent.args[1].is_const(_EXPONENT_BIAS):
        return None
    stored = unwidened(exponent.args[0])
    return stored.detail if stored.op == "load" and stored.dtype == torch.uint8 else None


def _fp4_codes(values: Expr, depth: Axis, codebooks: Codebooks) -> Operand | None:
    """However a value is spelled, it is fp4 if each half of a byte gives the same sixteen numbers."""
    found = [node.detail for node in postorder([values]) if node.op == "load" and node.dtype == torch.uint8]
    if len(found) != 1 or found[0].grains != ((depth, 2),) or found[0].dense != depth or found[0].in_words:
        return None

    def with_code(is_high: bool, code: int, node: Expr) -> Expr:
        is_low = node.op == "and" and node.args[1].is_const(15) and _is_whole(node.args[0], found[0])
        if _is_shift(node, found[0], 4) if is_high else is_low:
            return const(code, node.dtype)
        if node.op == "decode" and node.args[1].op == "const":
            load = postorder(node.args[:1])[0]
            if numbers := codebooks(load.detail):
                return substitute(node.args[0], {load: const(numbers[node.args[1].detail], load.dtype)})
        return node

    for is_high in False, True:
        half = substitute(values, {PAIR.index: const(is_high, torch.int64)})
        for code, number in enumerate(_FP4):
            (value,) = rewrite([half], functools.partial(with_code, is_high, code))
            if value.op != "const" or value.detail != number:
                return None
    return found[0]
