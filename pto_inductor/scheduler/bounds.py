"""Which tiles a mask of index arithmetic leaves alive.

A score that is -inf adds nothing to a softmax, and a factor that is 0 nothing to a matmul, so a tile of them
can be skipped. A `finfo.min` mask proves nothing here: in a row that is wholly masked, those scores share
the weight.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from pto_inductor.lowering.expr import (
    FALSE,
    REDUCTIONS,
    TRUE,
    Expr,
    apply,
    const,
    find,
    postorder,
    rewrite,
    where,
)
from pto_inductor.scheduler.form import LONGEST_AXIS, Axis, Form, Operand, axes_of, computed_factor, loads
from pto_inductor.scheduler.ranges import Ranges
from pto_inductor.scheduler.symbols import FloorDiv, Larger, Size, Smaller, evaluate, extent, length, symbol

_MASKING = -1e4  # a constant this low is taken for a mask, which few tiles will meet
_LARGEST_TERM = 2**32  # times a position, it stays far inside a kernel's 64-bit counters
NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_POLYNOMIAL: dict[str, Callable[..., sympy.Expr]] = {
    "cast": operator.pos,
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}

OFFSETS_HOLD = symbol("offsets_hold")  # 1 if every offset that a kernel read is in range, else 0
UNMASKED = symbol("unmasked_start"), symbol("unmasked_end")  # what a span gives for the tile of rows
Interval = tuple[Size | None, Size | None]  # inclusive; None is unbounded
_EVERYTHING: Interval = (None, None)


@dataclass
class LiveRange:
    """Positions along the streamed axis outside which a tile adds nothing."""

    first: Size | None = None
    last: Size | None = None  # inclusive
    offsets: dict[str, sympy.Expr] = field(default_factory=dict)  # the host rounds each up: ahead - behind

    def __bool__(self) -> bool:
        return self.first is not None or self.last is not None


def idle_where(form: Form) -> list[Expr]:
    """A score adds nothing to any result where all of these hold."""
    conditions = [_zero_where(form, computed_factor(node)) for node in form.stages.late]
    for node in find(form.values, *REDUCTIONS):
        (term,) = node.args
        is_flag = term.op == "where" and all(
            each.op == "const" and each.detail >= 0 for each in term.args[1:]
        )
        conditions.append(_zero_where(form, term) if node.op == "sum" or is_flag else dead_where(term))
    return list(dict.fromkeys(map(_plainer, conditions)))


@functools.lru_cache(maxsize=256)
def _plainer(condition: Expr) -> Expr:
    """One that implies it. A gradient is also 0 in a row whose statistics say so, which skips no tile."""
    if condition.op in ("and", "or"):
        return apply(condition.op, *map(_plainer, condition.args))
    if condition.op != "where" or TRUE not in condition.args[1:]:
        return condition
    test, then, otherwise = condition.args
    test, rest = (test, otherwise) if then is TRUE else (~test, then)
    is_statistic = (
        test.op == "eq"
        and test.args[0].op == "load"
        and test.args[1].is_const(-math.inf)
        and not all(test.args[0].detail.dims[-2:])
    )
    return _plainer(rest) if is_statistic else test | _plainer(rest)


def live_range(form: Form, large_scalars: bool) -> LiveRange:
    """For the piece of work at hand, of a form whose every result is a sum over its tiles."""
    conditions = idle_where(form)
    prover = _Prover(form, conditions, large_scalars)
    alive = functools.reduce(_either, (prover.interval(each, False) for each in conditions))
    return LiveRange(*(alive or _EVERYTHING), prover.offsets)


def without_masks(
    form: Form, roots: Sequence[Expr], large_scalars: bool
) -> tuple[list[Expr], list[tuple[Size, Size]]]:
    """`roots` on a tile that their index masks leave whole, and pairs with `a >= b` on such a tile."""
    guards: dict[tuple[Size, Size], None] = {}
    if form.span and form.span.unmasked:
        known = _implied(functools.reduce(operator.and_, idle_where(form)), False)
        keys = extent(form, form.streamed)
        guards = dict.fromkeys(
            [(symbol(keys.start), UNMASKED[0]), (UNMASKED[1], symbol(keys.start) + symbol(keys.count))]
        )
        roots = rewrite(roots, known=known)
    prover = _Prover(form, roots, large_scalars)

    def unmask(node: Expr) -> Expr:
        if node.op == "add" and any(arg.is_const(0) for arg in node.args):  # no matmul sees a zero's sign
            return node.args[node.args[0].is_const(0)]
        if node.op != "where" or node.dtype != torch.float32:
            return node
        condition, then, otherwise = node.args
        for kept, other, holds in ((then, otherwise, True), (otherwise, then, False)):
            slacks = (
                prover.slacks(condition, holds) if other.op == "const" and other.detail <= _MASKING else None
            )
            if slacks is not None:
                guards.update(dict.fromkeys(map(_split_signs, sorted(slacks, key=str))))
                return kept
        return node

    unmasked = rewrite(roots, unmask)
    return unmasked, [*guards, *[(OFFSETS_HOLD, sympy.S.One)] * bool(guards and form.offsets)]


def _implied(condition: Expr, holds: bool) -> dict[Expr, Expr]:
    """The parts of a condition whose values follow from its own."""
    known = {condition: const(holds, torch.bool)}
    if condition.op in ("not", "and" if holds else "or"):
        for arg in condition.args:
            known |= _implied(arg, holds != (condition.op == "not"))
    return known


def offset_symbol(operand: Operand) -> sympy.Symbol:
    return symbol(f"{operand.name}_offset")


def offset_ends(operand: Operand) -> tuple[sympy.Symbol, sympy.Symbol]:
    """Of one that differs from row to row: its least and its greatest in a tile."""
    return symbol(f"{operand.name}_least"), symbol(f"{operand.name}_most")


def offset_names(form: Form) -> list[str]:
    return [each.name for operand in form.offsets for each in (offset_symbol(operand), *offset_ends(operand))]


def full_offset(form: Form, live: LiveRange, held: int, streamed: int) -> int:
    """What unknown offsets are taken to be: just enough for the last row to see every key."""
    rows = extent(form, form.held)
    numbers = {
        rows.length: held,
        rows.start: held - 1,
        rows.count: 1,
        extent(form, form.streamed).length: streamed,
    }
    numbers |= dict.fromkeys((axis.name for axis in form.batch), 0)
    for offset in (
        (max(streamed - held, 0), streamed - 1) if live.last is not None and not live.offsets else ()
    ):
        if evaluate(live.last, numbers | dict.fromkeys(offset_names(form), offset)) >= streamed - 1:
            return offset
    return streamed


@functools.lru_cache(maxsize=256)
def with_offsets(form: Form, large_scalars: bool, by_row: bool) -> Form:
    """The form with the integers that move its live range as its `offsets`. `by_row`: each row's too."""
    read = loads(map(computed_factor, form.stages.late))
    axes = {None, form.held} if by_row else {None}
    few = [
        each
        for each in read
        if each.dtype in (torch.int32, torch.int64) and set(form.plane(each)) <= axes and not each.tables
    ]
    if not few:
        return form
    live = live_range(dataclasses.replace(form, offsets=tuple(few)), large_scalars)
    used = {each for end in (live.first, live.last) if end is not None for each in end.free_symbols}
    moving = (each for each in few if not used.isdisjoint([offset_symbol(each), *offset_ends(each)]))
    return dataclasses.replace(form, offsets=tuple(moving))


def dead_where(scores: Expr) -> Expr:
    """A condition under which `scores` is certainly -inf."""
    dead: dict[Expr, Expr] = {}
    reads_tensor: dict[Expr, bool] = {}  # a NaN in a bias must spread through an additive mask
    for node in postorder([scores], lambda node: node.op == "contract"):
        args = () if node.op == "contract" else node.args
        reads_tensor[node] = node.op == "load" or any(reads_tensor[arg] for arg in args)
        match node.op, args:
            case "const", _:
                dead[node] = const(node.detail == -math.inf, torch.bool)
            case "where", (condition, then, otherwise):
                dead[node] = where(condition, dead[then], dead[otherwise])
            case "add", (a, b):
                dead[node] = (FALSE if reads_tensor[b] else dead[a]) | (FALSE if reads_tensor[a] else dead[b])
            case "sub", (a, b) if not reads_tensor[b]:
                dead[node] = dead[a]
            case "mul" | "div", (a, b) if _is_positive(b):
                dead[node] = dead[a]
            case "mul", (a, b) if _is_positive(a):
                dead[node] = dead[b]
            case "cast", (a,):
                dead[node] = dead[a]
            case _:
                dead[node] = FALSE
    return dead[scores]


def _zero_where(form: Form, term: Expr) -> Expr:
    """A condition under which `term` is 0, unless something that it is multiplied by is not finite."""
    zero: dict[Expr, Expr] = {}
    axes = axes_of([term])
    for node in postorder([term], lambda node: node.op in ("contract", "exp", *REDUCTIONS)):
        match node.op, node.args:
            case "const", _:
                zero[node] = const(node.detail == 0, torch.bool)
            case "exp", (x,):
                while x.op == "sub" and not {form.held, form.streamed} <= axes[x.args[1]]:
                    x = x.args[0]  # less a statistic of its row
                zero[node] = dead_where(x)
            case "where", (condition, then, otherwise) if node.dtype != torch.bool:
                zero[node] = where(condition, zero[then], zero[otherwise])
            case "mul", (a, b):
                zero[node] = zero[a] | zero[b]
            case "add" | "sub", (a, b):
                zero[node] = zero[a] & zero[b]
            case "div" | "neg" | "cast", (a, *_):
                zero[node] = zero[a]
            case _:
                zero[node] = FALSE
    return zero[term]


def _is_positive(value: Expr) -> bool:
    return value.op == "const" and 0 < value.detail < math.inf


class _Prover:
    def __init__(self, form: Form, roots: Sequence[Expr], large_scalars: bool) -> None:
        # A kernel skips nothing where an offset is out of this range.
        self.read = {each.value: offset_symbol(each) for each in form.offsets}
        self.form, self.ranges = (
            form,
            Ranges(roots, large_scalars, dict.fromkeys(self.read, (0, LONGEST_AXIS))),
        )
        self.by_row = {
            offset_symbol(each): offset_ends(each) for each in form.offsets if form.held in each.dims
        }
        self.known_in_kernel = {*offset_names(form), *(axis.name for axis in form.batch)}
        self.positions = {axis: symbol(axis.name) for axis in (form.held, form.streamed)}
        self.offsets: dict[str, sympy.Expr] = {}
        self.interval = functools.cache(self._interval)
        self.slacks = functools.cache(self._slacks)

    def ends(self, axis: Axis) -> tuple[Size, Size]:
        """The first and the last position of the tile."""
        tile = extent(self.form, axis)
        return symbol(tile.start), symbol(tile.start) + symbol(tile.count) - 1

    def _slacks(self, condition: Expr, holds: bool) -> frozenset[Size] | None:
        """Numbers that are all non-negative only if `condition` equals `holds` throughout the tile."""
        op, args = condition.op, condition.args
        if op == "not":
            return self.slacks(args[0], not holds)
        if op == ("and" if holds else "or"):
            a, b = (self.slacks(arg, holds) for arg in args)
            return None if a is None or b is None else a | b
        op = op if holds else NEGATED.get(op, op)
        if op not in ("gt", "ge", "lt", "le"):
            return None
        larger, smaller = args if op in ("gt", "ge") else args[::-1]
        slack = self.difference(larger, smaller)
        if slack is None:
            return None
        slack -= int(op in ("gt", "lt"))
        for axis, position in self.positions.items():  # at the corner of the tile where it is least
            if not slack.coeff(position).is_Integer:
                return None
            slack = sympy.expand(slack.subs(position, self.ends(axis)[bool(slack.coeff(position) < 0)]))
        slack = self.at_extremes(slack, highest=False)
        is_known = slack.is_integer and not slack.has(*self.positions.values(), *self.by_row)
        return frozenset([slack]) if is_known else None

    def at_extremes(self, size: sympy.Expr, highest: bool) -> sympy.Expr:
        """With each offset that differs from row to row at the end that makes `size` highest, or lowest."""
        for offset, ends in self.by_row.items():
            if size.coeff(offset).is_Integer:
                size = size.subs(offset, ends[bool(size.coeff(offset) > 0) == highest])
        return size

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
        if op not in NEGATED:
            return _EVERYTHING
        left, right = args
        match op if holds else NEGATED[op]:
            case "gt" | "ge" as op:
                return self.at_least(left, right, strictly=op == "gt")
            case "lt" | "le" as op:
                return self.at_least(right, left, strictly=op == "lt")
            case "eq":
                return _both(self.at_least(left, right, False), self.at_least(right, left, False))
        return _EVERYTHING

    def at_least(self, larger: Expr, smaller: Expr, strictly: bool) -> Interval | None:
        if smaller.op == "abs" and smaller not in self.ranges.may_wrap:
            a, b = (self.solve(self.difference(larger, smaller.args[0], sign), strictly) for sign in (1, -1))
            return _both(a, b)
        return self.solve(self.difference(larger, smaller), strictly)

    def solve(self, slack: sympy.Expr | None, strictly: bool) -> Interval:
        """Where `slack` can be above 0, or else 0 too."""
        if slack is None:
            return _EVERYTHING
        held, streamed = self.positions.values()
        along, across = slack.coeff(streamed), slack.coeff(held)
        rest = self.at_extremes(sympy.expand(slack - along * streamed - across * held), highest=True)
        if not (along.is_Integer and across.is_Integer and along) or rest.has(streamed, held, *self.by_row):
            return _EVERYTHING
        # along * position + reach >= 0, at the end of the tile that is kindest to it
        in_kernel = (each for each in rest.free_symbols if each.name in self.known_in_kernel)
        on_host, read = rest.as_independent(*in_kernel, as_Add=True)
        if not read.is_integer:
            return _EVERYTHING  # the host would have to round it, and does not know the offset
        reach = across * self.ends(self.form.held)[bool(across > 0)] + read + self.whole(on_host, strictly)
        if along > 0:
            return FloorDiv(_at_least_zero(-reach), along), None
        return None, FloorDiv(_at_least_zero(reach), -along)

    def whole(self, rest: sympy.Expr, strictly: bool) -> Size:
        if rest.is_integer:
            return rest - int(strictly)
        known = next((name for name, offset in self.offsets.items() if offset == rest), None)
        name = known or f"mask_offset_{len(self.offsets)}"
        self.offsets[name] = rest
        return symbol(f"{name}_ahead") - symbol(f"{name}_behind")

    def difference(self, a: Expr, b: Expr, sign: int = 1) -> sympy.Expr | None:
        """`a - sign * b` in positions, lengths and scalars, if the kernel computes both exactly."""
        first, second = self.polynomial(a), self.polynomial(b)
        if first is None or second is None:
            return None
        difference = sympy.expand(first - sign * second)
        return (
            difference
            if all(abs(each) <= _LARGEST_TERM for each in difference.atoms(sympy.Integer))
            else None
        )

    def polynomial(self, value: Expr) -> sympy.Expr | None:
        forms: dict[Expr, sympy.Expr] = {}
        for node in postorder([value]):
            is_exact = node in self.ranges.of and node not in self.ranges.may_wrap
            if node.op == "scalar" and (is_exact or node is value):
                forms[node] = sympy.Symbol(node.detail.name)
            elif not is_exact:
                return None
            elif node in self.read:
                forms[node] = self.read[node]
            elif node.op == "const":
                forms[node] = sympy.Integer(int(node.detail))
            elif node.op in ("index", "size") and node.detail in self.positions:
                forms[node] = (
                    self.positions[node.detail] if node.op == "index" else length(self.form, node.detail)
                )
            elif node.op == "index" and node.detail in self.form.batch:
                forms[node] = symbol(node.detail.name)
            elif node.op in _POLYNOMIAL:
                forms[node] = _POLYNOMIAL[node.op](*(forms[arg] for arg in node.args))
            else:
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
