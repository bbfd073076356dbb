"""Which tiles a mask of index arithmetic leaves alive.

A score that is -inf adds nothing to a softmax, so a tile of them can be skipped. A `finfo.min` mask proves
nothing here: in a row that is wholly masked, those scores share the weight.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import sympy

from pto_inductor.lowering.expr import COLUMN, ROW, Expr, apply, const, postorder, rewrite
from pto_inductor.scheduler.symbols import FloorDiv, Larger, Size, Smaller, symbol

_FALSE = const(False)
_MASKING = -1e4  # a constant this low is taken for a mask, which few tiles will meet
_POSITION = {ROW: symbol("row"), COLUMN: symbol("column")}
_LENGTH = {ROW: symbol("row_count"), COLUMN: symbol("column_count")}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}

Interval = tuple[Size | None, Size | None]  # inclusive; None is unbounded
_EVERYTHING: Interval = (None, None)


@dataclass
class LiveRange:
    """Positions along the streamed axis outside which every score of a tile is -inf."""

    first: Size | None = None
    last: Size | None = None  # inclusive
    offsets: dict[str, sympy.Expr] = field(default_factory=dict)  # the host rounds each up: ahead - behind

    def __bool__(self) -> bool:
        return self.first is not None or self.last is not None


def live_range(scores: Expr, streamed: int, start: Size, count: Size) -> LiveRange:
    """For a tile that covers `count` positions from `start` along the other axis."""
    result = LiveRange()
    prover = _Prover(streamed, start, count, result.offsets)
    result.first, result.last = prover.interval(dead_where(scores), False) or _EVERYTHING
    return result


def without_masks(scores: Expr) -> tuple[Expr, list[tuple[Size, Size]]]:
    """`scores` on a tile that its index masks leave whole, and pairs with `a >= b` on such a tile."""
    guards: list[tuple[Size, Size]] = []

    def unmask(node: Expr) -> Expr:
        if node.op == "add" and const(0.0) in node.args:
            return node.args[node.args[0] is const(0.0)]
        if node.op != "where":
            return node
        condition, then, otherwise = node.args
        for kept, other, holds in ((then, otherwise, True), (otherwise, then, False)):
            slacks = _slacks(condition, holds) if other.op == "const" and other.detail <= _MASKING else None
            if slacks is not None:
                guards.extend(_split_signs(slack) for slack in slacks)
                return kept
        return node

    return rewrite([scores], unmask)[0], guards


def _slacks(condition: Expr, holds: bool) -> list[Size] | None:
    """Numbers that are all non-negative only if `condition` equals `holds` throughout the tile."""
    op, args = condition.op, condition.args
    if op == "not":
        return _slacks(args[0], not holds)
    if op == ("and" if holds else "or"):
        a, b = (_slacks(arg, holds) for arg in args)
        return None if a is None or b is None else a + b
    op = op if holds else _NEGATED.get(op, op)
    if op not in ("gt", "ge", "lt", "le"):
        return None
    larger, smaller = map(_integer_form, args if op in ("gt", "ge") else args[::-1])
    if larger is None or smaller is None:
        return None
    slack = sympy.expand(larger - smaller - int(op in ("gt", "lt")))
    for position in _POSITION.values():  # at the corner of the tile where it is least
        if not slack.coeff(position).is_Integer:
            return None
        start, count = symbol(f"{position}_start"), symbol(f"{position}s")
        slack = sympy.expand(slack.subs(position, start if slack.coeff(position) > 0 else start + count - 1))
    return [slack] if slack.is_integer and not slack.has(*_POSITION.values()) else None


def dead_where(scores: Expr) -> Expr:
    """A condition under which `scores` is certainly -inf."""
    dead: dict[Expr, Expr] = {}
    reads_tensor: dict[Expr, bool] = {}  # a NaN in a bias must spread through an additive mask
    for node in postorder([scores]):
        reads_tensor[node] = node.op == "load" or any(reads_tensor[arg] for arg in node.args)
        match node.op, node.args:
            case "const", _:
                dead[node] = const(node.detail == -math.inf)
            case "where", (condition, then, otherwise):
                dead[node] = apply("where", condition, dead[then], dead[otherwise])
            case "add", (a, b):
                dead[node] = apply(
                    "or", _FALSE if reads_tensor[b] else dead[a], _FALSE if reads_tensor[a] else dead[b]
                )
            case "sub", (a, b) if not reads_tensor[b]:
                dead[node] = dead[a]
            case "mul" | "div", (a, b) if _is_positive(b):
                dead[node] = dead[a]
            case "mul", (a, b) if _is_positive(a):
                dead[node] = dead[b]
            case _:
                dead[node] = _FALSE
    return dead[scores]


def _is_positive(value: Expr) -> bool:
    return value.op == "const" and 0 < value.detail < math.inf


class _Prover:
    def __init__(self, streamed: int, start: Size, count: Size, offsets: dict[str, sympy.Expr]) -> None:
        self.streamed = _POSITION[streamed]
        self.other = _POSITION[ROW if streamed == COLUMN else COLUMN]
        self.start, self.end = start, start + count - 1
        self.offsets = offsets
        self.interval = functools.cache(self._interval)

    def _interval(self, condition: Expr, holds: bool) -> Interval | None:
        """Encloses the positions where `condition` can equal `holds`. None if there are none."""
        op, args = condition.op, condition.args
        if op == "const":
            return _EVERYTHING if condition.detail == holds else None
        if op == "not":
            return self.interval(args[0], not holds)
        if op == "where":
            then, otherwise = (self.interval(arg, holds) for arg in args[1:])
            if then is None or otherwise is None:  # else the condition would only cut the range in two
                then = _both(then, self.interval(args[0], True))
                otherwise = _both(otherwise, self.interval(args[0], False))
            return _either(then, otherwise)
        if op in ("and", "or"):
            a, b = (self.interval(arg, holds) for arg in args)
            return _both(a, b) if (op == "and") == holds else _either(a, b)
        if op not in _NEGATED:
            return _EVERYTHING
        left, right = args
        match op if holds else _NEGATED[op]:
            case "gt" | "ge" as op:
                return self.at_least(left, right, strictly=op == "gt")
            case "lt" | "le" as op:
                return self.at_least(right, left, strictly=op == "lt")
            case "eq":
                return _both(self.at_least(left, right, False), self.at_least(right, left, False))
        return _EVERYTHING

    def at_least(self, larger: Expr, smaller: Expr, strictly: bool) -> Interval | None:
        if smaller.op == "abs":
            inner = smaller.args[0]
            return _both(self.at_least(larger, inner, strictly), self.at_least(larger, -inner, strictly))
        a, b = _integer_form(larger), _integer_form(smaller)
        if a is None or b is None:
            return _EVERYTHING
        slack = sympy.expand(a - b)
        along, across = slack.coeff(self.streamed), slack.coeff(self.other)
        rest = sympy.expand(slack - along * self.streamed - across * self.other)
        if not (along.is_Integer and across.is_Integer and along) or rest.has(self.streamed, self.other):
            return _EVERYTHING
        # along * position + reach >= 0, at the end of the tile that is kindest to it
        reach = across * (self.end if across > 0 else self.start) + self.whole(rest, strictly)
        return (
            (FloorDiv(_at_least_zero(-reach), along), None)
            if along > 0
            else (None, FloorDiv(_at_least_zero(reach), -along))
        )

    def whole(self, rest: sympy.Expr, strictly: bool) -> Size:
        if rest.is_integer:
            return rest - int(strictly)
        name = f"mask_offset_{len(self.offsets)}"
        self.offsets[name] = rest
        return symbol(f"{name}_ahead") - symbol(f"{name}_behind")


def _integer_form(value: Expr) -> sympy.Expr | None:
    """`value` as a polynomial in positions, lengths and scalars, where fp32 computes it exactly."""
    forms: dict[Expr, sympy.Expr] = {}
    for node in postorder([value]):
        match node.op, [forms[arg] for arg in node.args]:
            case "const", _ if float(node.detail).is_integer():
                forms[node] = sympy.Integer(int(node.detail))
            case "index" | "size", _ if node.detail in _POSITION:
                forms[node] = (_POSITION if node.op == "index" else _LENGTH)[node.detail]
            case "scalar", _:
                forms[node] = sympy.Symbol(node.detail)
            case "neg", [a]:
                forms[node] = -a
            case "add", [a, b]:
                forms[node] = a + b
            case "sub", [a, b]:
                forms[node] = a - b
            case "mul", [a, b]:
                forms[node] = a * b
            case _:
                return None
    return forms[value]


def _split_signs(size: Size) -> tuple[Size, Size]:
    """`size` as the difference of two sums that are never negative, since loop counters are unsigned."""
    terms = sympy.Add.make_args(sympy.expand(size))
    minus = -sympy.Add(*(term for term in terms if term.could_extract_minus_sign()))
    return size + minus, minus


def _at_least_zero(size: Size) -> Size:
    plus, minus = _split_signs(size)
    return Larger(plus, minus) - minus if minus != 0 else size


def _both(a: Interval | None, b: Interval | None) -> Interval | None:
    if a is None or b is None:
        return None
    return _tighter(Larger, a[0], b[0]), _tighter(Smaller, a[1], b[1])


def _either(a: Interval | None, b: Interval | None) -> Interval | None:
    if a is None or b is None:
        return a or b
    first = None if a[0] is None or b[0] is None else _tighter(Smaller, a[0], b[0])
    return first, None if a[1] is None or b[1] is None else _tighter(Larger, a[1], b[1])


def _tighter(pick: type[sympy.Function], a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None or a == b:
        return b if a is None else a
    return pick(a, b)
