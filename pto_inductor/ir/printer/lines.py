"""The layout of printed lines."""

from __future__ import annotations

from collections.abc import Sequence

INDENT = "    "
WIDTH = 110


def call_lines(head: str, arguments: Sequence[str], indent: str, end: str = "") -> list[str]:
    """`head(arguments)` on one line if it fits, and else with a line for each argument."""
    line = f"{indent}{head}({', '.join(arguments)}){end}"
    if len(line) <= WIDTH:
        return [line]
    return [
        f"{indent}{head}(",
        *(f"{indent}{INDENT}{argument}," for argument in arguments),
        f"{indent}){end}",
    ]
