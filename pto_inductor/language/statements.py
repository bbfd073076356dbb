"""Parses the statements of one function into IR, inlining the functions that it calls."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType

from pto_inductor.errors import KernelError, LimitError, Span
from pto_inductor.ir import nodes, scalars
from pto_inductor.ir.nodes import Const, Register, Scalar, Statement, TileRef
from pto_inductor.ir.types import DType, Side
from pto_inductor.language import access, inlining, returns, source, values
from pto_inductor.language.branches import Findings, check_branches
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.calls import OpFunction, make_op
from pto_inductor.language.expressions import Evaluator
from pto_inductor.language.scope import Bindings, Scope, Unavailable, Widen
from pto_inductor.language.values import Range, Value, describe

MAX_NESTING = 64  # of blocks and inlined calls together

_INSTEAD = {
    ast.Assert: "use pl.pto_assert",
    ast.FunctionDef: "define the function outside the kernel",
    ast.Import: "import outside the kernel",
    ast.ImportFrom: "import outside the kernel",
    ast.Raise: "use pl.trap()",
}


class FunctionParser:
    """Each `_Statement` method returns whether the statement always jumps away."""

    def __init__(self, builder: Builder, definition: source.Definition, outer: Mapping[str, Value]) -> None:
        self.builder = builder
        self.definition = definition
        self.scope = Scope(builder, ChainMap(builder.specialised, outer), definition.assigned)  # type: ignore[arg-type]
        self.evaluate = Evaluator(self.scope, self._inline)
        self._jumps: list[list[Bindings]] = []  # for each open loop, the names at every break and continue
        self._findings = Findings()

    def function(self, body: list[ast.stmt]) -> None:
        parameters = list(self.scope.bindings)
        self.block(body)
        check_branches(body, parameters, self._findings, self.definition.file)

    def block(self, body: Sequence[ast.stmt]) -> bool:
        builder = self.builder
        if builder.nesting >= MAX_NESTING:
            raise LimitError(f"blocks and calls are nested more than {MAX_NESTING} deep")
        builder.nesting += 1
        try:
            for node in body:
                builder.span, builder.name_hint = Span(self.definition.file, node.lineno), "value"
                method = getattr(self, f"_{type(node).__name__}", None)
                if method is None:
                    message = f"a kernel cannot use this kind of statement ({type(node).__name__})"
                    raise KernelError(message, hint=_INSTEAD.get(type(node)))
                if method(node):
                    return True
            return False
        finally:
            builder.nesting -= 1

    # Assignments.

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Call):
            if not isinstance(getattr(node.value, "value", None), str):  # a docstring
                raise KernelError("this expression has no effect", hint="assign it, or remove it")
        elif isinstance(self.evaluate(node.value), Register):
            raise KernelError("this vf op gives a result, which must be assigned", hint="result = vf.op(...)")

    def _Assign(self, node: ast.Assign) -> None:
        if len(node.targets) > 1:
            raise KernelError("an assignment has one target", hint="write two assignments")
        self._assign_expression(node.targets[0], node.value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            raise KernelError("an annotated name needs a value")
        self._assign_expression(node.target, node.value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(
            node.target, self.evaluate.binary(node.op, *self.evaluate.in_order([node.target, node.value]))
        )

    def _assign_expression(self, target: ast.expr, expression: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self.builder.name_hint = target.id
        if not isinstance(expression, ast.Call):
            self._assign(target, self.evaluate(expression))
            return
        function = self.evaluate(expression.func)
        if (
            isinstance(function, OpFunction)
            and function.record.name.startswith("vf.")
            and function.record.results
        ):
            self._assign_registers(target, function, expression)
            return
        value = self.evaluate.call(function, expression)
        if value is None and isinstance(function, OpFunction):
            hint = "ops write into their first operand"
            raise KernelError(f"{function.spelling} gives no value to assign", hint=hint)
        self._assign(target, value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scope.assign(target.id, value)
            is_locked = isinstance(value, TileRef) and value.slots[0].mutex_ids and self.builder.auto_mutex
            if is_locked or isinstance(value, Scalar | values.Number):
                self._findings.variables.add(target)
        elif isinstance(target, ast.Attribute):
            access.assign_attribute(self.builder, self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            access.assign_subscript(
                self.builder, self.evaluate(target.value), self.evaluate(target.slice), value
            )
        elif isinstance(target, ast.Tuple | ast.List):
            items = value.items if isinstance(value, values.NamedTuple) else value
            if not isinstance(items, tuple) or len(items) != len(target.elts):
                raise KernelError(f"cannot unpack {describe(value)} into {len(target.elts)} names")
            held = [
                self.builder.freeze(item, getattr(part, "id", "item"))
                for part, item in zip(target.elts, items, strict=True)
            ]
            for part, item in zip(target.elts, held, strict=True):
                self._assign(part, item)
        else:
            raise KernelError(f"a kernel cannot assign to `{ast.unparse(target)}`")

    def _assign_registers(self, target: ast.expr, function: OpFunction, call: ast.Call) -> None:
        """A vf op writes the register that its target already names, and else declares one."""
        op = make_op(self.builder, function.record, function.bind(*self.evaluate.arguments(call)))
        assert function.record.results
        unnamed = function.record.results(op)
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        names = [each.id for each in targets if isinstance(each, ast.Name)]
        if not len(names) == len(targets) == len(unnamed):
            raise KernelError(f"{function.spelling} gives {len(unnamed)} register(s): assign each to a name")
        results = tuple(self.scope.register(name, like) for name, like in zip(names, unnamed, strict=True))
        self.builder.emit(replace(op, results=results))

    # Control flow.

    def _If(self, node: ast.If) -> bool:
        builder, scope, span = self.builder, self.scope, self.builder.span
        condition = self.evaluate.condition(node.test)
        self._findings.taken[node] = condition if isinstance(condition, bool) else None
        if isinstance(condition, bool):
            return self.block(node.body if condition else node.orelse)
        before, bodies, paths = scope.bindings, [], []
        for branch in (node.body, node.orelse):
            scope.bindings = dict(before)
            with builder.block() as body:
                if not self.block(branch):
                    paths.append((scope.bindings, body))
            bodies.append(body)
        builder.span = span
        if paths:
            scope.merge(before, paths)
        builder.emit(nodes.If(condition, tuple(bodies[0]), tuple(bodies[1]), span))
        return not paths

    def _With(self, node: ast.With) -> bool:
        builder, span = self.builder, self.builder.span
        item, *others = node.items
        side = None if others or item.optional_vars else self.evaluate(item.context_expr)
        if not isinstance(side, Side):
            raise KernelError(
                "`with` opens one section", hint="with pl.section_cube(): or pl.section_vector():"
            )
        self._findings.sections[node] = side
        if builder.side is side:
            return self.block(node.body)
        if builder.side is not None or builder.region is not Region.KERNEL:
            inside = f"a {builder.side.value} section" if builder.side else f"a {builder.region.value}"
            raise KernelError(f"a {side.value} section inside {inside} would never run")
        before = dict(self.scope.bindings)
        builder.sides.add(side)
        builder.side = side
        try:
            with builder.block() as body:
                self.block(node.body)
        finally:
            builder.side = None
        self.scope.leave_section(side, before)
        builder.emit(nodes.Section(side, tuple(body), span))
        return False

    def _Return(self, node: ast.Return) -> bool:
        if node.value is not None and self.evaluate(node.value) is not None:
            raise KernelError("a kernel returns nothing", hint="store results into a tensor argument")
        self.builder.emit(nodes.Jump("return", self.builder.span))
        return True

    def _Break(self, node: ast.Break | ast.Continue) -> bool:
        self._jumps[-1].append(dict(self.scope.bindings))
        self.builder.emit(
            nodes.Jump("break" if isinstance(node, ast.Break) else "continue", self.builder.span)
        )
        return True

    _Continue = _Break

    def _For(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise KernelError("a loop cannot have an `else`")
        builder, scope, span = self.builder, self.scope, self.builder.span
        before, outer = scope.bindings, scope.carried
        assigned = [name for name in source.assigned_names(node.body) if name in before or name in outer]
        if builder.revision.counter_assigns_name and builder.region is Region.KERNEL:
            counters = source.counter_names([node])
            assigned += [name for name in counters if isinstance(before.get(name), Scalar | int)]
        widened: dict[str, list[Value]] = {name: [] for name in assigned if name not in outer}
        while True:
            builder.span, scope.bindings, scope.carried = span, dict(before), dict(outer)
            try:
                with builder.block() as statements:
                    for name, others in widened.items():
                        scope.carry(name, others)
                    self._loop(node, assigned)
                break
            except Widen as widen:
                if widen.scope is not scope or widen.name not in widened:
                    raise
                widened[widen.name].append(widen.value)
        scope.carried = outer
        builder.body += statements

    _While = _For

    def _loop(self, node: ast.For | ast.While, assigned: Sequence[str]) -> None:
        builder, scope, span = self.builder, self.scope, self.builder.span
        carried = {name: scope.carried[name] for name in assigned if name in scope.carried}
        scope.bindings |= carried
        bounds = self._bounds(node) if isinstance(node, ast.For) else None
        self._jumps.append([])
        builder.loop_depth += 1
        around = builder.vector_loops
        try:
            with builder.block() as body:
                if isinstance(node, ast.While):
                    condition = self._loop_condition(node)
                else:
                    assert isinstance(node.target, ast.Name) and bounds
                    counter = builder.variable(node.target.id, bounds[0].dtype)
                    if node.target.id in carried and builder.revision.counter_assigns_name:
                        scope.assign(node.target.id, counter)
                    scope.bindings[node.target.id] = counter
                    if builder.region is Region.VECTOR:
                        builder.vector_loops = [*around, (counter, bounds[0], bounds[2])]
                self.block(node.body)
        finally:
            builder.loop_depth -= 1
            builder.vector_loops = around
            at_jumps = self._jumps.pop()
        scope.leave_loop(at_jumps)
        scope.bindings |= carried
        if isinstance(node, ast.While):
            builder.emit(nodes.While(condition, tuple(body), span))
        else:
            assert isinstance(node.target, ast.Name) and bounds
            if node.target.id not in carried or not builder.revision.counter_assigns_name:
                scope.bindings[node.target.id] = Unavailable("it counts a loop that has ended")
            builder.emit(nodes.For(counter, *bounds, tuple(body), span))

    def _bounds(self, node: ast.For) -> tuple[Scalar, Scalar, Scalar]:
        bounds = self.evaluate(node.iter)
        if not isinstance(bounds, Range) or not isinstance(node.target, ast.Name):
            raise KernelError("a `for` loop takes one name through pl.range", hint="for i in pl.range(n):")
        given = bounds.start, bounds.stop, bounds.step
        dtype = DType.UINT16 if self.builder.region is Region.VECTOR else self.builder.revision.counter
        lowest = -(2**63) if dtype is DType.INT64 else 0
        for bound, least in zip(given, (lowest, lowest, 1), strict=True):
            if isinstance(bound, Const) and bound.value < least:
                rule = "rises" if lowest else "is unsigned and rises"
                message = f"pl.range cannot take {bound.value} here: the chip's loop counter {rule}"
                raise KernelError(message, hint="count up from 0, and compute the index from the counter")
        if dtype is DType.UINT16 and isinstance(bounds.stop, Const) and bounds.stop.value >= 1 << dtype.bits:
            raise KernelError(
                f"a vector function's loop counter has 16 bits, and never reaches {bounds.stop.value}"
            )
        start, stop, step = (scalars.cast(self.builder.protect(bound), dtype) for bound in given)
        return start, stop, step

    def _loop_condition(self, node: ast.While) -> Scalar:
        condition = values.to_scalar(self.evaluate.condition(node.test))
        if not self.builder.body:
            return condition
        # The test has statements of its own, which must run in every iteration.
        leave: tuple[Statement, ...] = (nodes.Jump("break", self.builder.span),)
        self.builder.emit(nodes.If(scalars.unary("not", condition), leave, (), self.builder.span))
        return scalars.TRUE

    # Calls.

    def _inline(self, callee: Value, args: Sequence[Value]) -> Value:
        return inlining.inline(self.builder, callee, args, _parse_callee)


def _parse_callee(builder: Builder, function: FunctionType, arguments: Mapping[str, Value]) -> Value:
    definition = source.definition_of(function)
    parser = FunctionParser(builder, definition, source.visible_names(function))
    parser.scope.bindings |= arguments
    *body, last = definition.node.body
    if returns.has_return(definition.node.body) and builder.region is Region.VECTOR:
        raise KernelError("a vector function cannot return", definition.span, "store its results into a tile")
    if isinstance(last, ast.Return) and not returns.has_return(body):
        hint = builder.name_hint
        parser.function(body)
        builder.span, builder.name_hint = Span(definition.file, last.lineno), hint
        return last.value and parser.evaluate(last.value)
    if not returns.has_return(definition.node.body):
        parser.function(definition.node.body)
        return None
    parser.block(returns.without_returns(definition.node.body))
    return parser.scope.lookup(returns.RESULT)
