"""The values of a fused group: a DAG of pointwise ops, matmuls and row reductions.

Every value is a function of the group's axes, `(*batch, row, column)`, and is either an fp32 number or a
truth value. Casts between float types have no node, since kernels keep fp32 inside. Integers are numbers
too, so lowering admits only integer arithmetic that fp32 holds exactly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar

ROW, COLUMN = -2, -1  # axes count from the end; batch axes are -3, -4, ...

UNARY = frozenset({"neg", "abs", "exp", "log", "sqrt", "rsqrt", "floor", "tanh", "erf", "sigmoid"})
BINARY = frozenset({"add", "sub", "mul", "div", "maximum", "minimum"})  # the last two pass a NaN on
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
LOGIC = frozenset({"and", "or", "not"})


class Expr:
    """An interned node: equal expressions are one object, so `is` compares them in constant time.

    | `op`                   | `args`                | `detail`                                            |
    |------------------------|-----------------------|-----------------------------------------------------|
    | `const`                |                       | a float, or a bool for a truth value                |
    | `load`                 |                       | an `Operand`; a bool tensor gives truth values      |
    | `scalar`               |                       | the name of a number that the launch is given       |
    | `index`, `size`        |                       | an axis: the position along it, and its length      |
    | `matmul`               |                       | two `Operand`s: `[row, k]` and `[k, column]`        |
    | `row_max`, `row_sum`   | the value to reduce   |                                                     |
    | `where`                | condition, then, else |                                                     |
    | the four sets above    | the operands          |                                                     |
    """

    __slots__ = ("__weakref__", "args", "detail", "op")
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Expr]] = weakref.WeakValueDictionary()

    op: str
    args: tuple[Expr, ...]
    detail: Any

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), detail: Hashable = None) -> Expr:
        # Constants go by their text, which keeps 0.0 from -0.0 and 1.0 from True, and lets NaN equal itself.
        key = (op, args, repr(detail) if op == "const" else detail)
        node = super().__new__(cls)
        node.op, node.args, node.detail = op, args, detail
        return cls._interned.setdefault(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.detail)

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *([] if self.detail is None else [repr(self.detail)])]
        return f"{self.op}({', '.join(parts)})"

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)


def const(value: float | bool) -> Expr:
    return Expr("const", detail=value if isinstance(value, bool) else float(value))


def apply(op: str, *args: Expr | float) -> Expr:
    return Expr(op, tuple(arg if isinstance(arg, Expr) else const(arg) for arg in args))


def where(condition: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
    return apply("where", condition, then, otherwise)


def postorder(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Each node once, after its operands. Nodes that `stop` accepts are listed but not entered."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Applies `rule` to every node, bottom up. It sees each node with its operands already rewritten."""
    roots = list(roots)
    done: dict[Expr, Expr] = {}
    for node in postorder(roots):
        done[node] = rule(Expr(node.op, tuple(done[arg] for arg in node.args), node.detail))
    return [done[root] for root in roots]


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replaces whole subexpressions, outermost first."""
    done = dict(values)
    for node in postorder([root], values.__contains__):
        if node not in done:
            done[node] = Expr(node.op, tuple(done[arg] for arg in node.args), node.detail)
    return done[root]
