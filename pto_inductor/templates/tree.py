"""The statement tree that templates build. It knows which names it needs, and drops lines that nothing reads.

Expressions are Python's own syntax trees. A template may give one as text, which is parsed at once.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

Expression = ast.expr | str | int


class Address(int):
    def __repr__(self) -> str:
        return f"0x{int(self):05X}"


def parsed(expression: Expression) -> ast.expr:
    if isinstance(expression, str):
        return ast.parse(expression, mode="eval").body
    return ast.Constant(expression) if isinstance(expression, int) else expression


def call(function: str, *args: Expression, **keywords: Expression | None) -> ast.Call:
    """Keywords that are None are left out."""
    given = [ast.keyword(name, parsed(value)) for name, value in keywords.items() if value is not None]
    return ast.Call(parsed(function), list(map(parsed, args)), given)


def listed(*items: Expression) -> ast.List:
    return ast.List(list(map(parsed, items)), ast.Load())


@dataclass
class Statement:
    """`targets = value`, or with no targets the value alone."""

    targets: tuple[str, ...]
    value: ast.expr
    optional: bool = False  # it is dropped if nothing reads its targets
    remark: str = ""


@dataclass
class Comment:
    text: str  # none for an empty line


@dataclass
class Block:
    keyword: str  # "for", "if", "elif", "else", "with"
    header: ast.expr | None
    targets: tuple[str, ...] = ()
    body: list[Node] = field(default_factory=list)


@dataclass
class Exit:
    keyword: str  # "return" or "raise"
    value: ast.expr


Node = Statement | Comment | Block | Exit


@dataclass
class Function:
    name: str
    params: dict[str, str | None]  # with their annotations
    summary: str
    body: list[Node]
    decorator: ast.expr | None = None


class Code:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._open = self.nodes

    def let(self, name: str, value: Expression) -> None:
        self._open.append(Statement((name,), parsed(value), optional=True))

    def assign(self, targets: str | Sequence[str], value: Expression) -> None:
        self._open.append(
            Statement((targets,) if isinstance(targets, str) else tuple(targets), parsed(value))
        )

    def do(self, value: ast.expr, remark: str = "") -> None:
        self._open.append(Statement((), value, remark=remark))

    def call(self, function: str, *args: Expression, **keywords: Expression | None) -> None:
        self.do(call(function, *args, **keywords))

    def comment(self, text: str = "") -> None:
        self._open.append(Comment(text))

    def leave(self, keyword: str, value: Expression) -> None:
        self._open.append(Exit(keyword, parsed(value)))

    def extend(self, other: Code) -> None:
        self._open += other.nodes

    def valid_shape(self, tile: str, *shape: Expression) -> None:
        """Sets a tile's valid shape, unless the lines just before have left it so."""
        wanted = call("pl.set_validshape", tile, listed(*shape))
        for node in reversed(self._open):
            if isinstance(node, Block) or (isinstance(node, Statement) and tile in node.targets):
                break
            if isinstance(node, Statement) and _sets_shape_of(node.value, wanted):
                if ast.dump(node.value) == ast.dump(wanted):
                    return
                break
        self.do(wanted)

    @contextlib.contextmanager
    def block(self, keyword: str | None, header: Expression | None = None, *targets: str) -> Iterator[None]:
        """With no keyword, the lines stay at this depth."""
        outer = self._open
        if keyword:
            block = Block(keyword, None if header is None else parsed(header), targets)
            outer.append(block)
            self._open = block.body
        yield
        self._open = outer

    def when(self, condition: Expression | None) -> contextlib.AbstractContextManager[None]:
        return self.block(None if condition is None else "if", condition)

    def loop(self, index: str, *bounds: Expression) -> contextlib.AbstractContextManager[None]:
        return self.block("for", call("pl.range", *bounds), index)

    def needed(self) -> list[Node]:
        return _pruned(self.nodes, set())

    def free_names(self, outer: Collection[str]) -> list[str]:
        """The variables that it reads and never assigns, in order of first use. `outer` are the module's."""
        nodes = list(walk(self.needed()))
        assigned = {name for node in nodes for name in getattr(node, "targets", ())}
        names = (name.id for node in nodes for name in names_in(node))
        return list(dict.fromkeys(name for name in names if name not in assigned and name not in outer))


def _sets_shape_of(value: ast.expr, like: ast.Call) -> bool:
    if not isinstance(value, ast.Call) or not value.args:
        return False
    return all(
        ast.dump(a) == ast.dump(b) for a, b in ((value.args[0], like.args[0]), (value.func, like.func))
    )


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Block):
            yield from walk(node.body)


def names_in(node: Node) -> list[ast.Name]:
    """Those that the node's own line reads, from left to right."""
    expression = node.header if isinstance(node, Block) else getattr(node, "value", None)
    found, waiting = [], [expression] if expression else []
    while waiting:
        part = waiting.pop()
        if isinstance(part, ast.Name):
            found.append(part)
        else:
            waiting += reversed(list(ast.iter_child_nodes(part)))
    return found


def _pruned(nodes: Sequence[Node], read: set[str]) -> list[Node]:
    kept: list[Node] = []
    for node in reversed(nodes):
        if isinstance(node, Block):
            node = Block(node.keyword, node.header, node.targets, _pruned(node.body, read))
        elif isinstance(node, Statement) and node.optional and read.isdisjoint(node.targets):
            continue
        read.update(name.id for name in names_in(node))
        kept.append(node)
    return kept[::-1]
