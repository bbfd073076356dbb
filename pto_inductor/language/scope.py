"""The names of one inlined function, and what becomes of them across branches, loops and sections.

A name is bound to a parse-time value. Where control flow makes that value depend on the path taken, its
scalar parts (a tile's slot index, say) move into variables that every path assigns.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Const, Register, Scalar, Section, Statement, Var
from pto_inductor.ir.types import DType, Side
from pto_inductor.language.builder import Builder
from pto_inductor.language.values import Mismatch, Value, join

Bindings = dict[str, Value]


@dataclass(frozen=True)
class Unavailable:
    """A name that may be assigned again, but not read."""

    reason: str


@dataclass(frozen=True)
class PerSide:
    """A name that a section has assigned. Each core has its own variables, so the other's is unchanged."""

    values: dict[Side, Value]


class Widen(Exception):
    """A loop assigns a value that the name's variables cannot hold, and is parsed again with wider ones."""

    def __init__(self, scope: Scope, name: str, value: Value) -> None:
        self.scope, self.name, self.value = scope, name, value


class Scope:
    def __init__(self, builder: Builder, outer: Mapping[str, Value], local_names: frozenset[str]) -> None:
        self.builder = builder
        self.outer = outer
        self.local_names = local_names
        self.bindings: Bindings = {}
        self.carried: Bindings = {}  # for each name that an open loop assigns, the variables that hold it
        self._registers: dict[str, Register] = {}
        self._variables: dict[str, Var] = {}

    def lookup(self, name: str) -> Value:
        if name in self.bindings:
            value = self.bindings[name]
            everywhere = not isinstance(value, PerSide) or all(
                each is not _UNSET for each in value.values.values()
            )
            value = self._on_this_side(name) if everywhere or self.builder.side else _ONE_SIDED
            if isinstance(value, Unavailable):
                raise KernelError(f"`{name}` cannot be used here: {value.reason}")
            return value
        if name in self.outer:
            return self.outer[name]
        if name in self.local_names:
            raise KernelError(f"`{name}` is used before it is assigned")
        if hasattr(builtins, name):
            return getattr(builtins, name)
        raise KernelError(f"`{name}` is not defined")

    def knows(self, name: str) -> bool:
        return name in self.bindings or name in self.outer

    def register(self, name: str, like: Value) -> Register:
        """The register that a vf op writes when it is assigned to `name`."""
        if name in self.carried:
            raise KernelError(f"`{name}` is not a register before this loop", hint="use another name")
        register = self.bindings.get(name)
        if not isinstance(register, Register):
            if name not in self._registers:
                self._registers[name] = replace(like, name=self.builder.names.fresh(name))
            register = self.bindings[name] = self._registers[name]
        return register

    def assign(self, name: str, value: Value) -> None:
        if name in self.carried:
            value = self._store(name, value)
        elif isinstance(value, Scalar) and not isinstance(value, Const):
            variable = self._variable(name, value.dtype)
            self.builder.assign(variable, value)
            value = variable
        else:
            value = self.builder.freeze(value, name)
        self.bindings[name] = value

    def _variable(self, name: str, dtype: DType) -> Var:
        """The variable that `name` had before, unless something else still needs its value."""
        variable = self._variables.get(name)
        if variable is None or variable.dtype is not dtype or variable in self.builder.shared:
            variable = self._variables[name] = self.builder.variable(name, dtype)
        elif self.builder.loop_depth:
            self.builder.per_iteration.add(variable)
        return variable

    # Branches.

    def merge(self, before: Bindings, paths: Sequence[tuple[Bindings, list[Statement]]]) -> None:
        """Continue after `paths`: the bindings and statements of each branch that does not jump away."""
        merged = {}
        for name in dict.fromkeys(name for bindings, _ in paths for name in bindings):
            cases = [(bindings[name], body) for bindings, body in paths if name in bindings]
            if all(name in before and value is before[name] for value, _ in cases):
                merged[name] = before[name]
            elif self.carried.get(name) is not None and not all(
                _same(value, cases[0][0]) for value, _ in cases
            ):
                merged[name] = self.carried[name]
            else:
                merged[name] = self._merge_cases(name, cases)
        self.bindings = merged

    def _merge_cases(self, name: str, cases: Sequence[tuple[Value, list[Statement]]]) -> Value:
        if any(isinstance(value, PerSide) for value, _ in cases):
            sides = {side: [(_seen_by(side, value), body) for value, body in cases] for side in Side}
            return PerSide({side: self._merge_on(side, name, sides[side]) for side in Side})
        return self._merge_on(None, name, cases)

    def _merge_on(
        self, side: Side | None, name: str, cases: Sequence[tuple[Value, list[Statement]]]
    ) -> Value:
        # `None` stands for "no value yet", as when a helper has not returned.
        cases = [case for case in cases if case[0] is not None and case[0] is not _UNSET] or cases
        values = [value for value, _ in cases]
        for value in values:
            if isinstance(value, Unavailable):
                return value
        if all(_same(value, values[0]) for value in values) and not _is_unsigned(values[0]):
            return values[0]

        def pick(parts: list[Scalar]) -> Scalar:
            if all(part == parts[0] for part in parts) and not _is_unsigned(parts[0]):
                return parts[0]
            dtype = scalars.storage_type(parts)
            if isinstance(values[0], Scalar | int | float) and side is None:
                variable = self._variable(name, dtype)
            else:
                variable = self.builder.variable(f"{name}_index", dtype)
            for part, (_, body) in zip(parts, cases, strict=True):
                with self.builder.block(body):
                    self.builder.assign(variable, part)
            return variable

        try:
            return join(values, pick)
        except Mismatch as mismatch:
            return Unavailable(f"after a run-time `if` it is {mismatch}")

    # Sections.

    def leave_section(self, side: Side, before: Bindings) -> None:
        for name, value in self.bindings.items():
            old = before.get(name, _UNSET)
            if value is not old and not _same(value, old):
                views = {each: _seen_by(each, value if each is side else old) for each in Side}
                self.bindings[name] = PerSide(views)

    def _on_this_side(self, name: str) -> Value:
        value = self.bindings[name]
        if not isinstance(value, PerSide):
            return value
        if self.builder.side is not None:
            return value.values[self.builder.side]
        if name in self.carried:
            return self.carried[name]
        # Outside the sections: take one side's value, then let a section of the other side replace it.
        last = Side.VECTOR if Side.VECTOR in self.builder.sides else Side.CUBE
        in_section: list[Statement] = []
        cases = [(value.values[side], in_section if side is last else self.builder.body) for side in Side]
        merged = self._merge_on(last, name, cases)
        if in_section:
            self.builder.emit(Section(last, tuple(in_section), self.builder.span))
        return merged

    # Loops.

    def carry(self, name: str, others: Iterable[Value]) -> None:
        """Move `name` into variables that can also hold `others`, for the length of a loop."""
        value = self._on_this_side(name)
        if isinstance(value, Unavailable | Register):
            return
        values = [each for each in (value, *others) if each is not None]

        def pick(parts: list[Scalar]) -> Scalar:
            dtype = scalars.storage_type(parts)
            whole = isinstance(values[0], Scalar | int | float)
            variable = self._variable(name, dtype) if whole else self.builder.variable(f"{name}_index", dtype)
            self.builder.mutable.add(variable)
            if value is not None:
                self.builder.assign(variable, parts[0])
            return variable

        try:
            self.bindings[name] = self.carried[name] = join(values, pick) if values else None
        except Mismatch as mismatch:
            self.bindings[name] = Unavailable(f"around a loop it is {mismatch}")

    def _store(self, name: str, value: Value) -> Value:
        home = self.carried[name]
        if value is None:
            return home
        if not isinstance(value, Scalar):
            value = self.builder.freeze(value, name)
        moves: list[tuple[Var, Scalar]] = []

        def pick(parts: list[Scalar]) -> Scalar:
            variable, part = parts
            if not isinstance(variable, Var) or scalars.storage_type(parts) is not variable.dtype:
                raise Widen(self, name, value)
            moves.append((variable, part))
            return variable

        try:
            if home is None or join([home, value], pick) != home:
                raise Widen(self, name, value)
        except Mismatch:
            raise Widen(self, name, value) from None
        for variable, part in moves:
            self.builder.assign(variable, part)
        return home if isinstance(value, Scalar) and not isinstance(value, Const) else value

    def leave_loop(self, at_jumps: Sequence[Bindings]) -> None:
        for name, value in self.bindings.items():
            if name in self.carried:
                continue
            for seen in at_jumps:
                for side in Side:
                    early = _seen_by(side, seen.get(name, _UNSET))
                    if early is not _UNSET and not _same(early, _seen_by(side, value)):
                        reason = "its value depends on where the loop was left; assign it before the loop too"
                        self.bindings[name] = Unavailable(reason)


_UNSET = Unavailable("only a section of the other side assigns it")
_ONE_SIDED = Unavailable("code outside the sections runs on both sides, and only one assigns it")


def _seen_by(side: Side, value: Value) -> Value:
    return value.values[side] if isinstance(value, PerSide) else value


def _same(left: Value, right: Value) -> bool:
    if left is right:
        return True
    if isinstance(left, Register) and isinstance(right, Register):
        return left.name == right.name
    return type(left) is type(right) and (left == right) is True


def _is_unsigned(value: Value) -> bool:
    return isinstance(value, Scalar) and value.dtype is DType.UINT64
