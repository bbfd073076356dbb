"""Rewrites a helper's early `return`s as assignments and branches, so that its body can be inlined."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence

from pto_inductor.language.source import statements_in

# No Python name can clash with these.
RESULT = "<result>"
RETURNED = "<returned>"


def has_return(body: Sequence[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) for node in statements_in(body))


def without_returns(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """`body` as statements that leave its value in `RESULT`."""
    start = body[0]
    flags = [_set(RESULT, ast.Constant(None), start), _set(RETURNED, ast.Constant(False), start)]
    return flags + _lower(body, in_loop=False)


def _lower(body: Sequence[ast.stmt], *, in_loop: bool) -> list[ast.stmt]:
    position = next((index for index, node in enumerate(body) if has_return([node])), None)
    if position is None:
        return list(body)
    before, node, rest = list(body[:position]), copy.copy(body[position]), list(body[position + 1 :])
    leave: list[ast.stmt] = [ast.copy_location(ast.Break(), node)] if in_loop else []
    if isinstance(node, ast.Return):
        result = _set(RESULT, node.value or ast.Constant(None), node)
        return [*before, result, _set(RETURNED, ast.Constant(True), node), *leave]
    if isinstance(node, ast.If):
        # The rest of the function belongs to the branch that does not return.
        if _always_returns(node.body):
            node.orelse, rest = [*node.orelse, *rest], []
        elif _always_returns(node.orelse):
            node.body, rest = [*node.body, *rest], []
        node.body, node.orelse = _lower(node.body, in_loop=in_loop), _lower(node.orelse, in_loop=in_loop)
    elif isinstance(node, ast.For | ast.While | ast.With):
        node.body = _lower(node.body, in_loop=in_loop or not isinstance(node, ast.With))
    if not rest and not (in_loop and isinstance(node, ast.For | ast.While)):
        return [*before, node]
    guard = ast.If(ast.Name(RETURNED, ast.Load()), leave, _lower(rest, in_loop=in_loop))
    return [*before, node, ast.copy_location(guard, node)]


def _always_returns(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_returns(last.body) and _always_returns(last.orelse)
    return isinstance(last, ast.Return)


def _set(name: str, value: ast.expr, where: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), where)
