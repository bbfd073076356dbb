"""Lines of Python that know which names they need, so that generated functions have no dead lines."""

from __future__ import annotations

import contextlib
import keyword
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

WIDTH = 110
_INDENT = "    "
_VARIABLE = re.compile(r'(?<![\w."])[a-z_]\w*\b(?![("]|=[^=])')  # no attribute, callee, keyword or constant
_ASSIGNED = re.compile(r"(\w+(?:, \w+)*) = (.*)|for (\w+) in (.*)")
_MODULES = ("pl", "vf", "torch")


@dataclass(frozen=True)
class _Line:
    depth: int
    text: str
    optional: bool  # an assignment that is dropped if nothing reads it

    def names(self) -> tuple[list[str], list[str]]:
        """Those that it writes, and those that it reads."""
        code = self.text.partition("#")[0]
        written, read = "", code
        if match := _ASSIGNED.fullmatch(code):
            written, read = match[1] or match[3], match[2] or match[4]
        names = (
            name for name in _VARIABLE.findall(read) if not keyword.iskeyword(name) and name not in _MODULES
        )
        return written.split(", "), list(names)


class Code:
    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._depth = 0

    def line(self, text: str = "") -> None:
        self._lines.append(_Line(self._depth, text, False))

    def let(self, name: str, value: object) -> None:
        self._lines.append(_Line(self._depth, f"{name} = {value}", True))

    def call(self, function: str, *args: object) -> None:
        self.line(call(function, *args))

    def valid_shape(self, tile: str, shape: str) -> None:
        """Sets a tile's valid shape, unless the lines just before have left it so."""
        text = call("pl.set_validshape", tile, shape)
        for line in reversed(self._lines):
            if line.depth != self._depth or line.text.startswith(f"{tile} = "):
                break
            if line.text.startswith(f"pl.set_validshape({tile},"):
                if line.text == text:
                    return
                break
        self.line(text)

    def extend(self, other: Code) -> None:
        self._lines += [_Line(self._depth + line.depth, line.text, line.optional) for line in other._lines]

    @contextlib.contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        """With no header, the lines stay at this depth."""
        if header is None:
            yield
            return
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def _needed(self) -> list[_Line]:
        read: set[str] = set()
        lines = []
        for line in reversed(self._lines):
            writes, reads = line.names()
            if not line.optional or read.intersection(writes):
                read.update(reads)
                lines.append(line)
        return lines[::-1]

    def assigned(self) -> list[str]:
        return [name for line in self._lines for name in line.names()[0] if name]

    def free_names(self) -> list[str]:
        """The variables that it reads and never assigns, in order of first use."""
        lines = [line.names() for line in self._needed()]
        assigned = {name for writes, _ in lines for name in writes}
        return list(dict.fromkeys(name for _, reads in lines for name in reads if name not in assigned))

    def function(self, name: str, params: Iterable[str], summary: str, decorator: str | None = None) -> str:
        lines = [f"@{decorator}"] if decorator else []
        lines += _wrap(f"def {call(name, *params)}:", 0)
        lines.append(f'{_INDENT}"""{summary}"""')
        for line in self._needed():
            if line.text:
                lines += _wrap(line.text, line.depth + 1)
            elif lines[-1] and not lines[-1].endswith(('"""', ":")):
                lines.append("")
        return "\n".join(lines).rstrip()


def call(function: str, *args: object) -> str:
    return f"{function}({', '.join(map(str, args))})"


def listed(*items: object) -> str:
    return f"[{', '.join(map(str, items))}]"


def _wrap(text: str, depth: int) -> list[str]:
    """Breaks a long call between its arguments."""
    indent = _INDENT * depth
    if len(indent + text) <= WIDTH or not text.endswith((")", "):")) or text.startswith("#"):
        return [indent + text]
    close = text.rindex(")")
    pieces: list[str] = []
    level, end = 0, close
    for at in range(close, -1, -1):
        level += (text[at] in ")]") - (text[at] in "([")
        if level == 0 or (level == 1 and text[at] == ","):
            pieces.insert(0, text[at + 1 : end].strip())
            end = at
        if level == 0:
            break
    if len(pieces) == 1:
        return [indent + text[: end + 1], *_wrap(pieces[0], depth + 1), indent + text[close:]]
    rows = [""]
    for piece in pieces:
        if rows[-1] and len(f"{indent}{_INDENT}{rows[-1]} {piece},") > WIDTH:
            rows.append("")
        rows[-1] = f"{rows[-1]} {piece},".strip()
    lines = [indent + text[: end + 1]]
    for row in rows:
        lines += _wrap(row.removesuffix(","), depth + 1)
        lines[-1] += ","
    return [*lines, indent + text[close:]]
