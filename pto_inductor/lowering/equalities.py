"""One spelling for sizes that only a guard makes equal.

With every size dynamic, tracing leaves `heads` beside `groups * (heads // groups)`, and the two halves of a
width as `(s + 1) // 2` and `s - (s + 1) // 2`. Nothing could then be proved of the views between them.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

import sympy

from pto_inductor.torch_private import FloorDiv


class Equalities:
    def __init__(self, guards: Iterable[sympy.Basic], known: Collection[sympy.Symbol]) -> None:
        """Only the `known` symbols have values in the graph."""
        self._rules: list[tuple[sympy.Expr, sympy.Expr]] = []
        self.spelling = functools.cache(self._spelling)
        for guard in guards:
            if isinstance(guard, sympy.Eq) and guard.free_symbols <= set(known):
                self._add(guard)

    def _add(self, guard: sympy.Eq) -> None:
        gap = guard.lhs - guard.rhs
        if type(gap).__name__ in ("Mod", "PythonMod"):
            gap = gap.args[0] - gap.args[1] * FloorDiv(*gap.args)
        terms = sympy.Add.make_args(sympy.expand(self._spelling(gap)))
        if len(terms) != 2:
            return
        for first, second in sorted(
            [terms, terms[::-1]], key=lambda pair: (not pair[1].is_Integer, str(pair))
        ):
            (sign, size), rest = first.as_coeff_Mul(), -second
            is_simplest = size.is_Symbol or (size.is_Mul and rest.is_Integer)
            if abs(sign) == 1 and is_simplest and not (rest * sign).could_extract_minus_sign():
                self._rules.append((size, rest * sign))
                return

    def _spelling(self, size: sympy.Expr) -> sympy.Expr:
        """A quotient counts as a symbol of its own, so nothing is replaced inside it."""
        for old, new in self._rules:
            if old.free_symbols <= size.free_symbols:
                held = {
                    each: sympy.Dummy(integer=True) for each in size.atoms(FloorDiv) | new.atoms(FloorDiv)
                }
                size = sympy.expand(size.xreplace(held)).subs(old, new.xreplace(held))
                size = size.xreplace({dummy: each for each, dummy in held.items()})
        return size
