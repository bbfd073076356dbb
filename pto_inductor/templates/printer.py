"""Prints a statement tree as Python."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from pto_inductor.templates.tree import Block, Comment, Exit, Function, Node

WIDTH = 110
_INDENT = "    "


def print_function(function: Function) -> str:
    lines = [f"@{ast.unparse(function.decorator)}"] if function.decorator else []
    params = [f"{name}: {annotation}" if annotation else name for name, annotation in function.params.items()]
    header = f"def {function.name}({', '.join(params)}):"
    lines += [header] if len(header) <= WIDTH else [f"def {function.name}(", *_filled(params, 1), "):"]
    first, *rest = function.summary.splitlines()
    more = [*(f"{_INDENT}{line}".rstrip() for line in rest), f'{_INDENT}"""']
    lines += [f'{_INDENT}"""{first}', *more] if rest else [f'{_INDENT}"""{first}"""']
    return "\n".join([*lines, *_lines(function.body, 1)])


def _lines(nodes: Sequence[Node], depth: int) -> Iterator[str]:
    indent, is_gap = _INDENT * depth, False
    for position, node in enumerate(nodes):
        if isinstance(node, Comment) and not node.text:
            is_gap = any(not isinstance(each, Comment) for each in nodes[:position])
            continue
        yield from [""] * is_gap
        is_gap = False
        if isinstance(node, Comment):
            yield f"{indent}# {node.text}"
        elif isinstance(node, Block):
            loop = [", ".join(node.targets), "in"] if node.targets else []
            header = [ast.unparse(node.header)] if node.header else []
            yield f"{indent}{' '.join([node.keyword, *loop, *header])}:"
            yield from _lines(node.body, depth + 1)
        elif isinstance(node, Exit):
            yield from _wrapped(f"{node.keyword} ", node.value, "", depth)
        else:
            before = f"{', '.join(node.targets)} = " if node.targets else ""
            yield from _wrapped(before, node.value, f"  # {node.remark}" if node.remark else "", depth)


def _wrapped(before: str, value: ast.expr, after: str, depth: int) -> Iterator[str]:
    """Breaks a long call between its arguments."""
    indent = _INDENT * depth
    line = f"{indent}{before}{ast.unparse(value)}{after}"
    if len(line) <= WIDTH or not isinstance(value, ast.Call):
        yield line
        return
    yield f"{indent}{before}{ast.unparse(value.func)}("
    short: list[str] = []
    for name, argument in (
        *(("", each) for each in value.args),
        *((f"{k.arg}=", k.value) for k in value.keywords),
    ):
        text = name + ast.unparse(argument)
        if len(f"{indent}{_INDENT}{text},") <= WIDTH:
            short.append(text)
        else:
            yield from _filled(short, depth + 1)
            yield from _wrapped(name, argument, ",", depth + 1)
            short = []
    yield from _filled(short, depth + 1)
    yield f"{indent}){after}"


def _filled(items: Sequence[str], depth: int) -> list[str]:
    rows: list[str] = []
    for item in items:
        if rows and len(f"{rows[-1]} {item},") <= WIDTH:
            rows[-1] += f" {item},"
        else:
            rows.append(f"{_INDENT * depth}{item},")
    return rows
