"""Integers of every width in 32-bit lanes. An int64 takes two, unless its range shows that one is enough."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from pto_inductor.lowering.expr import SHIFTS, Expr, apply, cast, const, where
from pto_inductor.lowering.formulas import absolute, eq, ge, lt, minimum, ne
from pto_inductor.scheduler.ranges import INT32, Range, within

_WORD = torch.int32
_SIGN, _LARGEST = INT32
_HALF = 0xFFFF


@dataclass(frozen=True)
class Words:
    """The two halves of a 64-bit integer. What nothing reads of them is never computed."""

    low: Expr
    high: Expr

    @classmethod
    def of(cls, word: Expr) -> Words:
        return cls(word, word >> 31)

    @classmethod
    def constant(cls, number: int) -> Words:
        return cls(const(number, _WORD), const(number >> 32, _WORD))

    def __add__(self, other: Words) -> Words:
        low = self.low + other.low
        return Words(low, self.high + other.high + cast(_below(low, self.low), _WORD))

    def __sub__(self, other: Words) -> Words:
        return Words(self.low - other.low, self.high - other.high - cast(_below(self.low, other.low), _WORD))

    def __neg__(self) -> Words:
        return Words(-self.low, where(eq(self.low, 0), -self.high, ~self.high))

    def __mul__(self, other: Words) -> Words:
        crossed = self.low * other.high + self.high * other.low
        return Words(self.low * other.low, _high_product(self.low, other.low) + crossed)

    def __lshift__(self, bits: int) -> Words:
        if bits >= 32:
            return Words(const(0, _WORD), self.low << (bits - 32))
        return Words(self.low << bits, (self.high << bits) | _unsigned_shift(self.low, 32 - bits))

    def __rshift__(self, bits: int) -> Words:
        if bits >= 32:
            return Words.of(self.high >> (bits - 32))
        return Words(_unsigned_shift(self.low, bits) | (self.high << (32 - bits)), self.high >> bits)

    @property
    def is_negative(self) -> Expr:
        return lt(self.high, 0)

    @property
    def saturated(self) -> Expr:
        return where(
            eq(self.high, self.low >> 31), self.low, where(self.is_negative, const(_SIGN, _WORD), _LARGEST)
        )


def choose(condition: Expr, then: Words, otherwise: Words) -> Words:
    return Words(where(condition, then.low, otherwise.low), where(condition, then.high, otherwise.high))


def _below(a: Expr, b: Expr) -> Expr:
    """`a < b`, where both are unsigned."""
    return lt(a + _SIGN, b + _SIGN)


def _unsigned_shift(word: Expr, bits: int) -> Expr:
    return (word >> bits) & (2 ** (32 - bits) - 1)


def _high_product(a: Expr, b: Expr) -> Expr:
    """The upper word of the product of two unsigned words."""
    (a0, a1), (b0, b1) = ((each & _HALF, _unsigned_shift(each, 16)) for each in (a, b))
    middle = a1 * b0 + _unsigned_shift(a0 * b0, 16)
    return a1 * b1 + _unsigned_shift(middle, 16) + _unsigned_shift(a0 * b1 + (middle & _HALF), 16)


def _divided(x: Words, divisor: int) -> Words:
    """Long division, 16 bits at a time. The divisor is below 2**15, so each step fits a word."""
    size, rest, digits = choose(x.is_negative, -x, x), const(0, _WORD), []
    for word in size.high, size.low:
        for digit in _unsigned_shift(word, 16), word & _HALF:
            rest = (rest << 16) + digit
            digits.append(rest / abs(divisor))
            rest -= digits[-1] * abs(divisor)
    quotient = Words((digits[2] << 16) + digits[3], (digits[0] << 16) + digits[1])
    return choose(x.is_negative if divisor > 0 else ~x.is_negative, -quotient, quotient)


def _shifted(is_left: bool, x: Words, count: Words, ranges: list[Range]) -> Words:
    """By a count that is not fixed. Where one instruction will not do, by each of its bits in turn."""
    result = x
    for bits in (1, 2, 4, 8, 16, 32):
        result = choose(ne(count.low & bits, 0), result << bits if is_left else result >> bits, result)
    if not within(ranges[1], (0, 31)):
        return choose(
            eq((count.low & -64) | count.high, 0), result, Words.constant(0) if is_left else x >> 63
        )
    if is_left:
        return Words(x.low << count.low, result.high)
    return Words.of(x.low >> count.low) if within(ranges[0], INT32) else result


def compare(op: str, a: Words, b: Words, ranges: tuple[Range, Range]) -> Expr:
    narrow = [within(each, INT32) for each in ranges]
    # Against a number that is strictly inside a word's range, all that is beyond that range compares alike.
    if all(narrow) or any(within(each, (_SIGN + 1, _LARGEST - 1)) for each in ranges):
        return apply(
            op, *(each.low if fits else each.saturated for each, fits in zip((a, b), narrow, strict=True))
        )
    same = eq(a.high, b.high)
    if op in ("eq", "ne"):
        return apply(op, (a.low ^ b.low) | (a.high ^ b.high), 0)
    return apply(op, where(same, a.low + _SIGN, a.high), where(same, b.low + _SIGN, b.high))


def compute(node: Expr, operands: list[Words], ranges: list[Range]) -> Words:
    """An op on integers, before its result wraps around."""
    op, a, b = node.op, operands[0], operands[-1]
    if op in ("and", "or", "xor", "not"):
        return Words(
            apply(op, *(each.low for each in operands)), apply(op, *(each.high for each in operands))
        )
    if op in SHIFTS:
        bits = node.args[1].detail
        if node.args[1].op != "const" or not 0 <= bits < 64:
            return _shifted(op == "shift_left", a, b, ranges)
        if op == "shift_right" and within(ranges[0], INT32):
            return Words.of(a.low >> min(bits, 31))
        return a << bits if op == "shift_left" else a >> bits
    if op == "div":
        return Words.of(a.low / b.low) if within(ranges[0], INT32) else _divided(a, node.args[1].detail)
    if op in ("maximum", "minimum"):
        if all(within(each, INT32) for each in ranges):
            return Words.of(apply(op, a.low, b.low))
        return choose(compare("gt" if op == "maximum" else "lt", a, b, (ranges[0], ranges[1])), a, b)
    if op == "abs":
        return (
            Words(absolute(a.low), const(0, _WORD))
            if within(ranges[0], INT32)
            else choose(a.is_negative, -a, a)
        )
    return {"add": a.__add__, "sub": a.__sub__, "mul": a.__mul__, "neg": lambda _: -a}[op](b)


def wrapped(word: Expr, dtype: torch.dtype) -> Expr:
    """A word's low bits, as a number of a type that is no wider."""
    spare = 32 - 8 * dtype.itemsize
    return (word << spare) >> spare if dtype.is_signed else word & (2 ** (32 - spare) - 1)


def to_float(x: Words, known: Range) -> Expr:
    """Rounded once, to nearest."""
    if within(known, INT32):
        return cast(x.low, torch.float32)
    # Below 2**47, two parts of 24 bits are exact. Beyond, the last 16 bits matter only if any is set.
    is_large = ne(x.high >> 15, x.high >> 31)
    shifted = x >> 16
    x = choose(is_large, Words(shifted.low | cast(ne(x.low & _HALF, 0), _WORD), shifted.high), x)
    total = cast((x >> 24).low, torch.float32) * 2.0**24 + cast(x.low & (2**24 - 1), torch.float32)
    return where(is_large, total * 2.0**16, total)


def from_float(x: Expr, dtype: torch.dtype) -> Words:
    """Towards zero. What does not fit gives the lowest int32 or int64, as it does on x86."""
    size = absolute(x)
    if dtype.itemsize == 1:
        # That has a low byte of 0, as this limit has, and the chip's cast of NaN or a very low number.
        return Words.of(cast(minimum(x, 2.0**31 - 256), _WORD))
    if dtype != torch.int64:
        return Words.of(cast(where(lt(size, 2.0**31), x, float(_SIGN)), _WORD))
    fits = lt(size, 2.0**63)
    size = where(fits, size, 0)
    high = apply("trunc", size * 2.0**-32)
    low = size - high * 2.0**32
    whole = Words(cast(where(ge(low, 2.0**31), low - 2.0**32, low), _WORD), cast(high, _WORD))
    return choose(fits, choose(lt(x, 0), -whole, whole), Words.constant(-(2**63)))
