"""Rewrites typed expressions into the ops and the lanes that the vector cores have.

Every value becomes fp32 or int32, and the condition of a `where` is always a comparison. These ops are new:

| `op`                       | Meaning                                                          |
|----------------------------|------------------------------------------------------------------|
| `round_to`                 | rounds fp32 to the 16-bit type in `detail`, and widens it again  |
| `bit_cast`                 | an int32's bits as fp32                                          |
| `tile_high`, `scalar_high` | the upper word of an int64; the plain leaf is the lower          |
| `to_code`, `from_code`     | the chip's casts to and from the fp8 type in `detail`            |
| `pair`                     | both words of an int64 that is stored                            |

A `cast` to int32 truncates, unless its `detail` names another rounding. A root may be a `weave` of
two values, which are stored by turns.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import torch

from pto_inductor.lowering.dtypes import FP8S, INTEGERS, POWER_OF_TWO, holds_all
from pto_inductor.lowering.expr import (
    COMPARISONS,
    LOGIC,
    WHOLE_NUMBERS,
    Expr,
    cast,
    const,
    postorder,
    simplify,
    where,
)
from pto_inductor.lowering.formulas import ne
from pto_inductor.scheduler.ranges import INT32, Ranges, within
from pto_inductor.scheduler.vector import integers
from pto_inductor.scheduler.vector.bytes import from_code, from_exponent, power_of_two, to_code
from pto_inductor.scheduler.vector.functions import COMPOSED, ldexp
from pto_inductor.scheduler.vector.integers import Words

_EXACT_IN_HALVES = (-256, 256)
_MX_EXPONENTS = (-127, 128)


def to_primitives(roots: Iterable[Expr], large_scalars: bool) -> list[Expr]:
    """The values to store. The store itself narrows each to its root's type."""
    roots = list(roots)
    lowering = _Lowering(Ranges(roots, large_scalars))
    for node in postorder(roots):
        if node.op != "weave":
            lowering.add(node)
    return _without_logic([lowering.stored(root) for root in roots])


class _Lowering:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.values: dict[Expr, Expr] = {}  # floats and truth values
        self.integers: dict[Expr, Words] = {}
        self.unwrapped: dict[Expr, Expr] = {}  # a store takes only their low bits anyway

    def add(self, node: Expr) -> None:
        if node.dtype not in INTEGERS:
            self.values[node] = self.value(node)
            return
        words = self.integer(node)
        if node.dtype != torch.int64 and node in self.ranges.may_wrap:
            words = Words.of(integers.wrapped(words.low, node.dtype))
        self.integers[node] = Words.of(words.low) if within(self.ranges.of[node], INT32) else words

    def stored(self, root: Expr) -> Expr:
        if root.op == "weave":
            return root.with_args(map(self.stored, root.args))
        if root in self.unwrapped:
            return self.unwrapped[root]
        if root.dtype in INTEGERS:
            words = self.integers[root]
            return (
                Expr("pair", root.dtype, (words.low, words.high)) if root.dtype == torch.int64 else words.low
            )
        value = self.values[root]
        if root.dtype in FP8S:
            return (
                value.args[0]
                if value.op == "from_code" and value.detail == root.dtype
                else to_code(value, root.dtype)
            )
        if value.op == "round_to" and value.detail == root.dtype:
            return value.args[0]
        return cast(value, torch.int32) if root.dtype == torch.bool else value

    def value(self, node: Expr) -> Expr:
        if node.op == "const":
            return node if node.dtype == torch.bool else const(node.detail)
        if not node.args and node.dtype == POWER_OF_TWO:
            return power_of_two(Expr(node.op, torch.int32, detail=node.detail))
        if not node.args:
            is_mask = node.dtype == torch.bool
            lanes = Expr(node.op, torch.int32 if is_mask else torch.float32, detail=node.detail)
            return ne(lanes, 0) if is_mask else lanes
        source = node.args[0]
        if source.dtype in INTEGERS and node.op in COMPARISONS:
            ranges = self.ranges.of[source], self.ranges.of[node.args[1]]
            return integers.compare(node.op, self.integers[source], self.integers[node.args[1]], ranges)
        if node.op == "cast":
            is_whole = source.dtype in INTEGERS
            wide = (
                integers.to_float(self.integers[source], self.ranges.of[source])
                if is_whole
                else self.values[source]
            )
            if node.dtype in FP8S:
                return from_code(to_code(wide, node.dtype), node.dtype)
            is_exact = holds_all(node.dtype, source.dtype) or (
                is_whole and within(self.ranges.of[source], _EXACT_IN_HALVES)
            )
            return (
                wide
                if node.dtype == torch.float32 or is_exact
                else Expr("round_to", torch.float32, (wide,), node.dtype)
            )
        if node.op == "decode":
            return node.with_args([self.values[source], self.integers[node.args[1]].low])
        if node.op == "ldexp":
            exponent, known = self.integers[node.args[1]], self.ranges.of[node.args[1]]
            return ldexp(
                self.values[source], exponent.low if within(known, INT32) else exponent.saturated, known
            )
        args = [self.values[arg] for arg in node.args]
        if node.op == "exp2" and source in self.ranges.of and within(self.ranges.of[source], _MX_EXPONENTS):
            return from_exponent(cast(args[0], torch.int32) + 127)
        if node.op in COMPOSED:
            return COMPOSED[node.op](*args)
        if node.op == "max" and args[0].op == "mul" and _is_positive(args[0].args[1]):
            return (
                node.with_args(args[0].args[:1]) * args[0].args[1]
            )  # rounding keeps order, so this is exact
        return simplify(node.with_args(args))

    def integer(self, node: Expr) -> Words:
        if node.op == "const":
            return Words.constant(node.detail)
        if not node.args:
            return Words(*(Expr(op, torch.int32, detail=node.detail) for op in (node.op, f"{node.op}_high")))
        if node.op == "where":
            return integers.choose(self.values[node.args[0]], *(self.integers[arg] for arg in node.args[1:]))
        if node.op != "cast":
            operands = [self.integers[arg] for arg in node.args]
            return integers.compute(node, operands, [self.ranges.of[arg] for arg in node.args])
        (source,) = node.args
        if source.dtype in INTEGERS:
            return self.integers[source]
        if node.dtype == torch.int64:
            return integers.from_float(self.values[source], node.dtype)
        value, rounding = _before_rounding(self.values[source])
        word = integers.from_float(value, node.dtype).low
        self.unwrapped[node] = Expr(word.op, word.dtype, word.args, rounding) if rounding else word
        return Words.of(integers.wrapped(self.unwrapped[node], node.dtype))


def _before_rounding(value: Expr) -> tuple[Expr, str | None]:
    """The cast to an integer can round by itself. A clamp to whole numbers may come before that as well."""
    if value.op in WHOLE_NUMBERS and value.args[0].op != "const":
        return value.args[0], value.op
    if (
        value.op in ("maximum", "minimum")
        and value.args[1].op == "const"
        and float(value.args[1].detail).is_integer()
    ):
        inner, rounding = _before_rounding(value.args[0])
        return value.with_args([inner, value.args[1]]), rounding
    return value, None


def _is_positive(value: Expr) -> bool:
    return value.op == "const" and 0 < value.detail < math.inf


def _without_logic(roots: list[Expr]) -> list[Expr]:
    """The Tile API has no logic on masks, so `and`, `or` and `not` become nested selections."""
    nodes = postorder(roots)
    uses = Counter(arg for node in nodes for arg in node.args)
    done: dict[Expr, Expr] = {}

    def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        return (
            where(done[condition], then, otherwise)
            if condition in done
            else nested(condition, then, otherwise)
        )

    def nested(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        first, last = condition.args[0], condition.args[-1]
        if condition.op == "not":
            return select(first, otherwise, then)
        if condition.op == "and":
            return select(first, select(last, then, otherwise), otherwise)
        if condition.op == "or":
            return select(first, then, select(last, then, otherwise))
        return select(first, select(condition.args[1], then, otherwise), select(last, then, otherwise))

    for node in nodes:
        if node.dtype == torch.bool and node.op in (*LOGIC, "where"):
            if uses[node] > 1:  # to nest it anew for each reader could take exponentially many ops
                number = nested(node, const(1, torch.int32), const(0, torch.int32))
                done[node] = Expr("ne", torch.bool, (number, const(0, torch.int32)))
        elif node.op == "where":
            done[node] = select(node.args[0], done[node.args[1]], done[node.args[2]])
        else:
            done[node] = node.with_args(done[arg] for arg in node.args)
    return [done[root] for root in roots]
