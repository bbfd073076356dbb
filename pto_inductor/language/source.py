"""Finds the syntax tree of a Python function, and the names that it can see."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from pto_inductor.errors import KernelError, LimitError, Span

MAX_FUNCTION_LINES = 20_000


@dataclass(frozen=True, eq=False)
class Definition:
    node: ast.FunctionDef
    file: str
    text: str  # of the whole file

    @property
    def span(self) -> Span:
        return Span(self.file, self.node.lineno)

    @functools.cached_property
    def assigned(self) -> frozenset[str]:
        return frozenset(assigned_names(self.node.body))


def definition_of(function: FunctionType) -> Definition:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(code.co_filename, text).get((code.co_name, code.co_firstlineno))
    if found is None:
        raise KernelError(
            f"cannot read the source of `{code.co_name}`, and a kernel is compiled from its source",
            hint="define it with `def` in a file or a notebook cell, and reload the file if it has changed",
        )
    if (found.node.end_lineno or 0) - found.node.lineno > MAX_FUNCTION_LINES:
        raise LimitError(f"`{code.co_name}` is longer than {MAX_FUNCTION_LINES:,} lines", found.span)
    return found


@functools.lru_cache(maxsize=16)
def _definitions(file: str, text: str) -> dict[tuple[str, int], Definition]:
    """Each function of a file, by its name and its first line."""
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    return {
        (node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])): Definition(
            node, file, text
        )
        for node in statements_in(module.body)
        if isinstance(node, ast.FunctionDef)
    }


def statements_in(body: Iterable[Any]) -> Iterator[ast.AST]:
    """Every statement at any depth. Unlike `ast.walk`, it does not spend time on expressions."""
    pending = list(body)[::-1]
    while pending:
        node = pending.pop()
        yield node
        for field in ("finalbody", "orelse", "handlers", "cases", "body"):
            pending += reversed(getattr(node, field, ()))


def assigned_names(body: Iterable[ast.stmt]) -> dict[str, None]:
    """The names that assignments in `body` bind, in order."""
    return dict.fromkeys(target.id for target in assigned_targets(body))


def counter_names(body: Iterable[ast.stmt]) -> list[str]:
    targets = (node.target for node in statements_in(body) if isinstance(node, ast.For))
    return [target.id for target in targets if isinstance(target, ast.Name)]


def assigned_targets(body: Iterable[ast.stmt]) -> list[ast.Name]:
    targets: list[ast.expr] = []
    for node in statements_in(body):
        if isinstance(node, ast.Assign):
            targets += node.targets
        elif isinstance(node, ast.AugAssign | ast.AnnAssign):
            targets.append(node.target)
    for target in targets:  # the list grows as tuples are opened
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
    return [target for target in targets if isinstance(target, ast.Name)]


def mentioned_names(function: FunctionType) -> set[str]:
    """The outside names in a function's body, and the words of its unevaluated annotations."""
    texts = [text for text in function.__annotations__.values() if isinstance(text, str)]
    shadowed = function.__code__.co_varnames
    words = {word for text in texts for word in re.findall(r"\w+", text) if word not in shadowed}
    return {*function.__code__.co_names, *function.__code__.co_freevars, *words}


def visible_names(function: FunctionType) -> Mapping[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    return ChainMap(cells, function.__globals__)
