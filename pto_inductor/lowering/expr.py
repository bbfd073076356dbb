"""Typed expressions: the formula of one element, as a DAG.

An op means what it means in eager for its dtype, so integers wrap around. Arithmetic on 16-bit floats is
spelled as eager does it: a `cast` to fp32, the op, and a `cast` back.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from pto_inductor.lowering.dtypes import (
    INTEGERS,
    KERNEL_FLOATS,
    Number,
    arithmetic_type,
    converted,
    holds_all,
)

WHOLE_NUMBERS = frozenset({"floor", "ceil", "trunc", "round"})  # `round` takes ties to even
FUNCTIONS = frozenset({"exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "erf", "sigmoid"})
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "maximum", "minimum"})  # integer `div` truncates
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
LOGIC = frozenset({"and", "or", "not"})  # on truth values, or on the bits of integers
SHIFTS = frozenset({"shift_left", "shift_right"})  # a negative count shifts every bit out
REDUCTIONS = frozenset({"sum", "max"})

_FP32, _TRUTH = (torch.float32,), (torch.bool,)
# For each elementwise op, the number of its operands and the types that they may share.
SIGNATURES: dict[str, tuple[int, Collection[torch.dtype]]] = {
    **dict.fromkeys(WHOLE_NUMBERS | FUNCTIONS, (1, _FP32)),
    **dict.fromkeys(("neg", "abs"), (1, (*_FP32, *INTEGERS))),
    **dict.fromkeys(ARITHMETIC | COMPARISONS, (2, (*_FP32, *INTEGERS))),
    **dict.fromkeys(("and", "or"), (2, (*_TRUTH, *INTEGERS))),
    "not": (1, (*_TRUTH, *INTEGERS)),
    **dict.fromkeys(("xor", *SHIFTS), (2, INTEGERS)),
}


class Expr:
    """An interned node: equal expressions are one object, so `is` compares them in constant time.

    | `op`               | `args`                    | `detail`                                   |
    |--------------------|---------------------------|--------------------------------------------|
    | `const`            |                           | the number                                 |
    | any other leaf     |                           | what it reads; each layer has its own      |
    | `cast`             | an integer or a float     |                                            |
    | `where`            | condition, then, else     |                                            |
    | `ldexp`            | fp32, an integer exponent |                                            |
    | `decode`           | a codebook, an integer    |                                            |
    | `sum`, `max`       | an fp32 value             | the axis that is reduced                   |
    | `cumsum`           | an fp32 value             | the axis that its running sum is along     |
    | `contract`         | two factors of one dtype  | the axis that their product is summed over |
    | one of SIGNATURES  | the operands              |                                            |
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Expr]] = weakref.WeakValueDictionary()

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...]
    detail: Any

    def __new__(
        cls, op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), detail: Hashable = None
    ) -> Expr:
        # Constants go by their text, which keeps 0.0 from -0.0 and lets NaN equal itself.
        key = (op, dtype, args, repr(detail) if op == "const" else detail)
        node = super().__new__(cls)
        node.op, node.dtype, node.args, node.detail = op, dtype, args, detail
        return cls._interned.setdefault(key, node)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.dtype, self.args, self.detail)

    def __repr__(self) -> str:
        """Only the top, since the tree of a DAG can be exponentially large."""
        parts = [*(arg.op for arg in self.args), *([] if self.detail is None else [repr(self.detail)])]
        return f"{self.op}({', '.join(parts)}): {self.dtype}"

    def with_args(self, args: Iterable[Expr]) -> Expr:
        return Expr(self.op, self.dtype, tuple(args), self.detail)

    def is_const(self, number: Number) -> bool:
        """Tells 0.0 from -0.0."""
        return self.op == "const" and self is const(number, self.dtype) and self.detail == number

    def __add__(self, other: Expr | Number) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __and__(self, other: Expr | Number) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lshift__(self, bits: Expr | int) -> Expr:
        return apply("shift_left", self, bits)

    def __rshift__(self, bits: Expr | int) -> Expr:
        return apply("shift_right", self, bits)


def const(number: Number, dtype: torch.dtype = torch.float32) -> Expr:
    return Expr("const", dtype, detail=converted(number, dtype))


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def _alike(operands: Iterable[Expr | Number]) -> tuple[Expr, ...]:
    """Plain numbers take the type of the expression beside them."""
    operands = tuple(operands)
    dtype = next((each.dtype for each in operands if isinstance(each, Expr)), torch.float32)
    return tuple(each if isinstance(each, Expr) else const(each, dtype) for each in operands)


def apply(op: str, *operands: Expr | Number) -> Expr:
    args = _alike(operands)
    return simplify(Expr(op, torch.bool if op in COMPARISONS else args[0].dtype, args))


def where(condition: Expr, then: Expr | Number, otherwise: Expr | Number) -> Expr:
    branches = _alike((then, otherwise))
    return simplify(Expr("where", branches[0].dtype, (condition, *branches)))


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    """Truth values need no node of their own: they are compared with 0, or choose between 1 and 0."""
    if value.dtype == dtype:
        return value
    if dtype == torch.bool:
        return apply("ne", widened(value), 0)
    if value.dtype == torch.bool:
        return cast(where(value, const(1, arithmetic_type(dtype)), 0), dtype)
    return simplify(Expr("cast", dtype, (value,)))


def widened(value: Expr) -> Expr:
    return cast(value, arithmetic_type(value.dtype))


def uncast(value: Expr) -> Expr:
    return value.args[0] if value.op == "cast" else value


def reduce(op: str, value: Expr, axis: Hashable) -> Expr:
    return Expr(op, torch.float32, (value,), axis)


def contract(left: Expr, right: Expr, over: Hashable) -> Expr:
    return Expr("contract", torch.int32 if left.dtype == torch.int8 else torch.float32, (left, right), over)


_FOLDED: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", *COMPARISONS)},
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "shift_left": lambda x, bits: x << (bits if 0 <= bits < 64 else 64),
    "shift_right": lambda x, bits: x >> (bits if bits >= 0 else 64),
}


def simplify(node: Expr) -> Expr:
    """Drops the noise at the top of an expression. Every rule is exact, for signed zeros and NaN too."""
    if node.op in _FOLDED and all(arg.op == "const" for arg in node.args):
        return const(_FOLDED[node.op](*(arg.detail for arg in node.args)), node.dtype)
    nothing = -0.0 if node.dtype.is_floating_point else 0  # -0.0 + 0.0 is 0.0, so only -0.0 adds nothing
    match node.op, node.args:
        case "mul" | "div", (x, y) if y.is_const(1):
            return x
        case "mul", (x, y) if x.is_const(1):
            return y
        case "add", (x, y) if y.is_const(nothing) or x.is_const(nothing):
            return x if y.is_const(nothing) else y
        case "sub" | "xor" | "shift_left" | "shift_right", (x, y) if y.is_const(0):
            return x
        case "where", (condition, x, y):
            return _simplify_choice(node, condition, x, y)
        case "ne", (x, y) if y.is_const(0) and x.op == "where" and all(a.op == "const" for a in x.args[1:]):
            return where(x.args[0], *(const(bool(each.detail), torch.bool) for each in x.args[1:]))
        case "not", (x,) if x.op == "not":
            return x.args[0]
        case "not", (x,) if x.op == "const":
            return const(not x.detail if x.dtype == torch.bool else ~x.detail, x.dtype)
        case "and" | "or", (x, y) if x is y:
            return x
        case "and" | "or", (x, y) if node.dtype == torch.bool and "const" in (x.op, y.op):
            known, other = (x, y) if x.op == "const" else (y, x)
            return other if known.detail == (node.op == "and") else known
        case "cast", (x,) if x.op == "const" and (
            node.dtype in KERNEL_FLOATS or {x.dtype, node.dtype} <= set(INTEGERS)
        ):
            return const(x.detail, node.dtype)
        case "cast", (x,) if x.op == "cast" and holds_all(x.dtype, x.args[0].dtype):
            return cast(x.args[0], node.dtype)
    return node


def _simplify_choice(node: Expr, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition.op == "const" or then is otherwise:
        return then if condition is TRUE else otherwise
    if condition.op == "not":
        return where(condition.args[0], otherwise, then)
    if {then, otherwise} == {TRUE, FALSE}:
        return condition if then is TRUE else ~condition
    return node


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


def find(roots: Iterable[Expr], *ops: str) -> list[Expr]:
    return [node for node in postorder(roots) if node.op in ops]


def rewrite(
    roots: Iterable[Expr], rule: Callable[[Expr], Expr] = lambda node: node, known: Mapping[Expr, Expr] = {}
) -> list[Expr]:
    """Applies `rule` bottom up, to nodes whose operands are rewritten. `known` nodes are replaced whole."""
    roots = list(roots)
    done = dict(known)
    for node in postorder(roots, known.__contains__):
        if node not in done:
            done[node] = simplify(rule(node.with_args(done[arg] for arg in node.args)))
    return [done[root] for root in roots]


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replaces whole subexpressions, outermost first."""
    return rewrite([root], known=values)[0]
