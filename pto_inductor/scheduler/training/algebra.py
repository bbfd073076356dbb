"""Expressions as polynomials of sums, in which two orders of summing the same terms are equal.

That is enough to prove what a row sum in attention's backward pass comes to. Roundings are ignored.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import REDUCTIONS, Expr, postorder, rewrite
from pto_inductor.lowering.indexing import Loop
from pto_inductor.scheduler.recognition.places import indices_of

_MOST_TERMS = 64
_CLOSE = 1e-6  # constants are in fp32


@dataclass(frozen=True)
class Sum:
    loops: frozenset[Loop]
    term: Monomial


Atom = Expr | Sum  # an `Expr` is anything that is not taken apart. A truth value counts as 0 or 1
Monomial = frozenset[tuple[Atom, int]]  # each with its power
Polynomial = dict[Monomial, float]


class Algebra:
    """Raises `Refusal` where an expression has no such form of a modest size."""

    def __init__(self) -> None:
        self._known: dict[Expr, Polynomial] = {}
        self._loops: dict[Atom, frozenset[Loop]] = {}

    def polynomial(self, root: Expr) -> Polynomial:
        (root,) = rewrite([root], _without_rounding)
        return self._of(root)

    def _of(self, node: Expr) -> Polynomial:
        if node not in self._known:
            self._known[node] = self._expand(node)
        return self._known[node]

    def _expand(self, node: Expr) -> Polynomial:
        match node.op if node.dtype.is_floating_point else "", node.args:
            case "const", _ if math.isfinite(node.detail):
                return {frozenset(): node.detail} if node.detail else {}
            case "add", (a, b):
                return _add(self._of(a), self._of(b))
            case "sub", (a, b):
                return _add(self._of(a), self._of(-b))
            case "neg", (a,):
                return {term: -number for term, number in self._of(a).items()}
            case "mul", (a, b):
                return multiply(self._of(a), self._of(b))
            case "div", (a, b):
                return multiply(self._of(a), inverse(self._of(b) if len(self._of(b)) == 1 else _atom(b)))
            case "where", (condition, a, b):
                return _add(multiply(_atom(condition), self._of(a)), multiply(_atom(~condition), self._of(b)))
            case "sum", (a,):
                return self._sum(self._of(a), frozenset(node.detail))
            case "contract", (a, b):
                return self._sum(multiply(self._of(a), self._of(b)), frozenset(node.detail))
        return _atom(node)

    def _sum(self, terms: Polynomial, loops: frozenset[Loop]) -> Polynomial:
        total: Polynomial = {}
        for term, number in terms.items():
            inside = frozenset(each for each in term if loops & self._free(each[0]))
            summed = frozenset([(self._joined(Sum(loops, inside)), 1)]) if loops else frozenset()
            total = _add(total, {_product(term - inside, summed): number})
        return total

    def _joined(self, outer: Sum) -> Sum:
        """A sum of a multiple of one other sum, as a single sum over the loops of both."""
        for inner, power in outer.term:
            others = outer.term - {(inner, power)}
            is_alone = not any(isinstance(atom, Sum) and other == 1 for atom, other in others)
            taken = outer.loops.union(*(self._free(atom) for atom, _ in others))
            if isinstance(inner, Sum) and power == 1 and is_alone and inner.loops.isdisjoint(taken):
                return Sum(outer.loops | inner.loops, _product(others, inner.term))
        return outer

    def _free(self, atom: Atom) -> frozenset[Loop]:
        """The loops that an atom varies along."""
        if isinstance(atom, Sum):
            return frozenset().union(*(self._free(each) for each, _ in atom.term)) - atom.loops
        for node in postorder([atom], self._loops.__contains__):
            if node not in self._loops:
                own = [index.loops for index in indices_of([node])]
                bound = node.detail if node.op in ("contract", *REDUCTIONS) else ()
                self._loops[node] = frozenset().union(*own, *(self._loops[arg] for arg in node.args)) - set(
                    bound
                )
        return self._loops[atom]


def _without_rounding(node: Expr) -> Expr:
    is_rounding = node.op == "cast" and node.dtype.is_floating_point and node.args[0].dtype.is_floating_point
    return node.args[0] if is_rounding else node


def _atom(node: Expr) -> Polynomial:
    return {frozenset([(node, 1)]): 1.0}


def _add(a: Polynomial, b: Polynomial) -> Polynomial:
    total = dict(a)
    for term, number in b.items():
        total[term] = total.get(term, 0.0) + number
        if abs(total[term]) <= _CLOSE * abs(number):
            del total[term]
    if len(total) > _MOST_TERMS:
        raise Refusal("it has too many terms")
    return total


def _product(a: Monomial, b: Monomial) -> Monomial:
    powers = Counter(dict(a))
    powers.update(dict(b))
    truths = {atom for atom in powers if isinstance(atom, Expr) and not atom.dtype.is_floating_point}
    return frozenset(
        (atom, min(power, 1) if atom in truths else power) for atom, power in powers.items() if power
    )


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for first, x in a.items():
        for second, y in b.items():
            total = _add(total, {_product(first, second): x * y})
    return total


def inverse(single: Polynomial) -> Polynomial:
    ((term, number),) = single.items()
    return {frozenset((atom, -power) for atom, power in term): 1 / number}
