"""Finds names that the vendor's C++ would use outside the branch that declares them.

It declares a variable where the name is first assigned. If only some branches of a run-time `if` do that, the
name outlives its declaration. The next `if` or loop to assign it then copies the old value, and so does an
enclosing `if`. Those copies are left out only where nothing reads any name that the `if` assigns.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from pto_inductor.errors import Span
from pto_inductor.ir.types import Side
from pto_inductor.language.source import assigned_names, assigned_targets
from pto_inductor.language.spelling import warn_of_vendor


@dataclass
class Findings:
    """What parsing a function has shown of its statements."""

    taken: dict[ast.If, bool | None] = field(default_factory=dict)  # None where it is decided at run time
    sections: dict[ast.With, Side] = field(default_factory=dict)
    variables: set[ast.Name] = field(default_factory=set)  # the targets that get a scalar or a mutex id


@dataclass(frozen=True, eq=False)
class _Binding:
    variable: ast.Name | None  # the assignment behind its C++ variable, if it has one
    out_of_scope: bool = False
    copies: ast.Name | None = None  # a variable out of scope, which the `if` that made this binding copies


_Bindings = dict[str, _Binding]


def check_branches(body: list[ast.stmt], parameters: Iterable[str], findings: Findings, file: str) -> None:
    if None in findings.taken.values():
        for side in dict.fromkeys(findings.sections.values()) or [None]:
            _Walk(findings, side, file).block(body, {name: _Binding(None) for name in parameters})


@dataclass
class _Walk:
    findings: Findings
    side: Side | None
    file: str
    warned: set[ast.Name] = field(default_factory=set)

    def block(self, body: list[ast.stmt], names: _Bindings) -> _Bindings:
        names = dict(names)
        for node in body:
            for read in (
                _reads(node) if any(each.out_of_scope or each.copies for each in names.values()) else ()
            ):
                self._use(names.get(read))
            if isinstance(node, ast.If) and node in self.findings.taken:
                names = self._branch(node, names)
            elif isinstance(node, ast.With) and self.findings.sections.get(node) is self.side:
                names = self.block(node.body, names)
            elif isinstance(node, ast.For | ast.While):
                names = self._loop(node, names)
            elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
                for target in assigned_targets([node]):
                    names[target.id] = _Binding(target if target in self.findings.variables else None)
        return names

    def _branch(self, node: ast.If, before: _Bindings) -> _Bindings:
        taken = self.findings.taken[node]
        if taken is not None:
            return self.block(node.body if taken else node.orelse, before)
        then, otherwise = self.block(node.body, before), self.block(node.orelse, before)
        merged = [name for name in then if name in otherwise and then[name] is not otherwise[name]]
        copied = [branch[name] for name in merged for branch in (then, otherwise)]
        for each in copied:
            self._warn(each.copies)
        copies = next((each.variable for each in copied if each.out_of_scope), None)
        # Of the names that are new in one branch, the vendor remembers those of one side only.
        after = {
            name: each if name in before else replace(each, out_of_scope=each.variable is not None)
            for name, each in (otherwise if merged else then).items()
        }
        for name in merged:
            after[name] = _Binding(then[name].variable or otherwise[name].variable, copies=copies)
        return after

    def _loop(self, node: ast.For | ast.While, before: _Bindings) -> _Bindings:
        carried = [name for name in assigned_names(node.body) if name in before]
        last = self.block(node.body, before)
        for name in carried:
            if last[name] is not before[name]:
                self._use(before[name])
                self._use(last[name])
        return before | {name: last[name] for name in carried}

    def _use(self, binding: _Binding | None) -> None:
        if binding:
            self._warn(binding.variable if binding.out_of_scope else binding.copies)

    def _warn(self, target: ast.Name | None) -> None:
        if target and target not in self.warned:
            self.warned.add(target)
            warn_of_vendor(
                f"declares `{target.id}` inside this branch, and prints C++ that needs it outside",
                Span(self.file, target.lineno),
                "assign it before the `if` too, or give each branch a name of its own",
            )


def _reads(node: ast.stmt) -> Iterator[str]:
    """The names in a statement's own expressions."""
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id
    for part in ast.iter_child_nodes(node):
        for name in ast.walk(part) if isinstance(part, ast.expr) else ():
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load):
                yield name.id
