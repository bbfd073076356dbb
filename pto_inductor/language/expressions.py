"""Evaluates a kernel's expressions to parse-time values, emitting statements for those that do something."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from pto_inductor.errors import KernelError, LimitError
from pto_inductor.ir import revisions, scalars
from pto_inductor.ir.nodes import Address, Const, If, Register, Scalar, Statement, TileRef
from pto_inductor.language import access, constants, global_memory, intrinsics, namespaces, threads, values
from pto_inductor.language.builder import Region
from pto_inductor.language.calls import OpFunction, emit_op
from pto_inductor.language.scope import Scope
from pto_inductor.language.tile_type import TileType
from pto_inductor.language.values import Ptr, Range, Value, describe

MAX_EXPRESSION_DEPTH = 100
OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_UNARY: dict[type, tuple[str, Callable[[Any], Any]]] = {
    ast.USub: ("neg", operator.neg),
    ast.UAdd: ("+", operator.pos),
    ast.Invert: ("~", operator.invert),
    ast.Not: ("not", operator.not_),
}

Inline = Callable[[Value, Sequence[Value]], Value]


class Evaluator:
    def __init__(self, scope: Scope, inline: Inline) -> None:
        self.scope = scope
        self.builder = scope.builder
        self._inline = inline
        self._depth = 0

    def __call__(self, node: ast.expr) -> Value:
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            raise KernelError(f"a kernel cannot use this kind of expression ({type(node).__name__})")
        if self._depth >= MAX_EXPRESSION_DEPTH:
            hint = "give its parts names"
            raise LimitError(f"an expression is nested more than {MAX_EXPRESSION_DEPTH} deep", hint=hint)
        self.builder.spend()
        self._depth += 1
        try:
            return method(node)
        finally:
            self._depth -= 1

    def condition(self, node: ast.expr) -> bool | Scalar:
        value = values.plain(self(node))
        if values.is_constant(value):
            return constants.evaluate(bool, value)
        return scalars.truth(values.to_scalar(value, "a condition"))

    def in_order(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Evaluate `nodes`, saving any value that the statements of a later one could change."""
        results: list[Value] = []
        body = self.builder.body
        for node in nodes:
            mark = len(body)
            value = self(node)
            if len(body) > mark and results:
                with self.builder.block() as saves:
                    results = [self.builder.protect(result) for result in results]
                body[mark:mark] = saves
            results.append(value)
        return results

    def arguments(self, node: ast.Call) -> tuple[list[Value], dict[str, Value]]:
        names = [keyword.arg for keyword in node.keywords if keyword.arg]
        if len(names) < len(node.keywords):
            raise KernelError("a kernel cannot pass arguments with `**`")
        results = self.in_order([*node.args, *(keyword.value for keyword in node.keywords)])
        return results[: len(node.args)], dict(zip(names, results[len(node.args) :], strict=True))

    def binary(self, kind: ast.AST, left: Value, right: Value) -> Value:
        op = OPERATORS.get(type(kind))
        if op is None:
            raise KernelError(f"a kernel cannot use this operator ({type(kind).__name__})")
        if op == "+" and isinstance(left, Ptr):
            return global_memory.addptr.handler(self.builder, left, right)
        if op == "+" and isinstance(left, TileRef | Address):
            return self._address(left, right)
        if values.is_constant(left) and values.is_constant(right):
            return constants.fold(op, left, right)
        if op == "**":
            raise KernelError("`**` works only on compile-time constants", hint="multiply, or shift with <<")
        what = f"an operand of `{op}`"
        left, right = values.to_scalar(left, what), values.to_scalar(right, what)
        revision = self.builder.revision
        if op in ("//", "%") and (left.dtype.is_float or right.dtype.is_float):
            self.builder.uses(revisions.FLOAT_DIVISION)
        return scalars.binary({"//": revision.quotient, "%": revision.remainder}.get(op, op), left, right)

    def _address(self, base: TileRef | Address, offset: Value) -> Address:
        if self.builder.region is not Region.VECTOR:
            hint = "use pl.add to add, or tile[r0:r1, c0:c1] for a part of a tile"
            raise KernelError("`tile + n` is an address, and works only in a vector function", hint=hint)
        base = base if isinstance(base, Address) else Address(base, scalars.ZERO)
        return Address(
            base.tile, scalars.binary("+", base.offset, values.to_index(offset, "a tile's offset"))
        )

    def _Constant(self, node: ast.Constant) -> Value:
        return node.value

    def _Name(self, node: ast.Name) -> Value:
        value = self.scope.lookup(node.id)
        return value if node.id in self.scope.bindings else constants.adopt(value)

    def _Tuple(self, node: ast.Tuple | ast.List) -> Value:
        return tuple(self.in_order(node.elts))

    _List = _Tuple

    def _Dict(self, node: ast.Dict) -> Value:
        raise KernelError("a kernel cannot build a dict", hint="use pl.make_tuple or pl.struct")

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Value:
        loop, *others = node.generators
        items = self(loop.iter)
        if others or not isinstance(loop.target, ast.Name) or not isinstance(items, tuple):
            raise KernelError("a comprehension takes one name through one compile-time sequence")
        outer = self.scope.bindings
        results = []
        for item in items:
            self.scope.bindings = {**outer, loop.target.id: item}
            tests = [self.condition(test) for test in loop.ifs]
            if not values.is_constant(tests):
                raise KernelError("a comprehension's condition must be known at compile time")
            if all(tests):
                results.append(self(node.elt))
        self.scope.bindings = outer
        return tuple(results)

    _GeneratorExp = _ListComp

    def _Attribute(self, node: ast.Attribute) -> Value:
        if isinstance(node.value, ast.Name) and node.value.id == "vf" and not self.scope.knows("vf"):
            return access.attribute(namespaces.Vf, node.attr)  # the vendor needs no import for it
        return access.attribute(self(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Value:
        owner, index = self.in_order([node.value, node.slice])
        if isinstance(owner, FunctionType):
            return threads.subscripted(self.builder, owner, index)
        return access.subscript(self.builder, owner, index)

    def _Slice(self, node: ast.Slice) -> Value:
        return slice(*(part and values.plain(self(part)) for part in (node.lower, node.upper, node.step)))

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.binary(node.op, *self.in_order([node.left, node.right]))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        op, fold = _UNARY[type(node.op)]
        value = self(node.operand)
        if values.is_constant(value):
            return constants.evaluate(fold, value)
        scalar = values.to_scalar(value)
        return scalar if op == "+" else scalars.unary(op, scalar)

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        op = "and" if isinstance(node.op, ast.And) else "or"
        result: Value = op == "and"
        for operand in node.values:
            if result is (op == "or"):
                break
            so_far = values.to_scalar(self.builder.protect(result) if _has_call(operand) else result)
            result = values.plain(scalars.logical(op, so_far, values.to_scalar(self.condition(operand))))
        return result

    def _Compare(self, node: ast.Compare) -> Value:
        if len(node.ops) > 1:
            raise KernelError("comparisons cannot be chained", hint="write `a < b and b < c`")
        (kind,), (left, right) = node.ops, self.in_order([node.left, *node.comparators])
        if isinstance(kind, ast.In | ast.NotIn):
            result = self._contains(right, left)
        elif isinstance(kind, ast.Is | ast.IsNot):
            result = _is(left, right)
        else:
            return self.binary(kind, left, right)
        if isinstance(kind, ast.In | ast.Is):
            return result
        return not result if isinstance(result, bool) else scalars.unary("not", result)

    def _contains(self, container: Value, item: Value) -> Value:
        if values.is_constant(container) and values.is_constant(item):
            return constants.evaluate(operator.contains, container, item)
        scalar = values.to_scalar(item, "what `in` looks for")
        if isinstance(container, Range):
            remainder = scalars.binary("%", scalars.binary("-", scalar, container.start), container.step)
            inside = (
                scalars.binary(">=", scalar, container.start),
                scalars.binary("<", scalar, container.stop),
            )
            return scalars.logical("and", scalars.logical("and", *inside), scalars.unary("not", remainder))
        if not isinstance(container, tuple):
            raise KernelError(f"`in` searches a tuple, a list or a pl.range, not {describe(container)}")
        tests = [scalars.binary("==", scalar, values.to_scalar(each)) for each in container] or [
            scalars.FALSE
        ]
        while len(tests) > 1:  # in pairs, so that a long list gives a shallow expression
            tests = [*tests[2:], scalars.logical("or", *tests[:2])]
        return tests[0]

    def _IfExp(self, node: ast.IfExp) -> Value:
        condition = self.condition(node.test)
        if isinstance(condition, bool):
            return self(node.body if condition else node.orelse)
        with self.builder.block() as then:
            first = self(node.body)
        with self.builder.block() as otherwise:
            second = self(node.orelse)
        branches = bool(then or otherwise)

        def pick(parts: list[Scalar]) -> Scalar:
            if isinstance(parts[0], Const) and parts[0] == parts[1]:
                return parts[0]
            if not branches:
                return scalars.select(condition, *parts)
            variable = self.builder.variable(self.builder.name_hint, scalars.storage_type(parts))
            bodies: tuple[list[Statement], ...] = then, otherwise
            for part, body in zip(parts, bodies, strict=True):
                with self.builder.block(body):
                    self.builder.assign(variable, part)
            return variable

        try:
            value = values.join([first, second], pick)
        except values.Mismatch as mismatch:
            raise KernelError(f"this conditional expression gives {mismatch}") from None
        if branches:
            self.builder.emit(If(condition, tuple(then), tuple(otherwise), self.builder.span))
        return value

    def _Call(self, node: ast.Call) -> Value:
        return self.call(self(node.func), node)

    def call(self, function: Value, node: ast.Call) -> Value:
        if atomic := threads.with_target_split(function, node):
            return threads.emit_split_atomic(self.builder, function, *self.arguments(atomic))
        args, kwargs = self.arguments(node)
        self.builder.place = node
        if isinstance(function, threads.Launch):
            if kwargs:
                raise KernelError(f"`{function.function.__name__}` takes positional arguments only")
            return self._inline(function, args)
        if function is min or function is max:
            if values.is_constant(args):
                return constants.evaluate(function, *args, **kwargs)
            function = intrinsics.INTRINSICS[function.__name__]
        if isinstance(function, OpFunction):
            arguments = function.bind(args, kwargs)
            if function.record.name == "vf.bit_cast" and isinstance(source := [*args, None][0], Register):
                return replace(source, dtype=intrinsics.dtype_of(arguments.get("dtype")))
            return emit_op(self.builder, function.record, arguments)
        if isinstance(function, intrinsics.Intrinsic):
            self.builder.calls(function.name, function.bind(args, kwargs))
            result = function.handler(self.builder, *args, **kwargs)
            return self._inline(result, result.args) if isinstance(result, threads.Launch) else result
        if isinstance(function, access.Turn) and not args and not kwargs:
            return function.take(self.builder)
        if isinstance(function, FunctionType):
            if kwargs:
                raise KernelError(f"`{function.__name__}` is inlined, and takes positional arguments only")
            return self._inline(function, args)
        if function is TileType:
            known = {name: values.plain(value) for name, value in kwargs.items()}
            return constants.evaluate(TileType, *values.plain(args), **known)
        if function is len and len(args) == 1 and isinstance(args[0], tuple):
            return len(args[0])
        name = ast.unparse(node.func)
        if not constants.is_pure(function):
            hint = (
                "use pl.printf" if function is print else "a kernel calls pl ops and plain Python functions"
            )
            raise KernelError(f"a kernel cannot call `{name}`", hint=hint)
        if not values.is_constant(values.plain([*args, *kwargs.values()])):
            message = f"`{name}` works only on compile-time constants"
            raise KernelError(message, hint="use pl.range" if function is range else None)
        return constants.evaluate(function, *values.plain(args), **kwargs)


def _has_call(node: ast.expr) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


def _is(left: Value, right: Value) -> Value:
    if isinstance(left, Ptr) and right is None:
        return left.is_null
    if not values.is_constant(left):
        raise KernelError(f"`is None` tests a pl.Ptr, not {describe(left)}")
    return left is right
