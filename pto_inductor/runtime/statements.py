"""The body of a wrapper: its statements in order, with neighbouring launches gathered for a `Replay`."""

from __future__ import annotations

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field

import torch

from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.replay import Replay
from pto_inductor.runtime.sites import ArithmeticSite, LaunchSite, Site


@dataclass(eq=False)
class _Statement:
    text: str
    site: Site | None = None
    may_move: bool = False  # it has no effect, and needs little memory
    condition: str | None = None

    @functools.cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(n.id for n in ast.walk(ast.parse(self.text)) if isinstance(n, ast.Name)))


@dataclass
class _Group:
    """Statements that a script can take over."""

    device: torch.device
    symbols: list[str]
    statements: list[_Statement] = field(default_factory=list)
    results: set[str] = field(default_factory=set)
    writes_tiny: bool = False  # whether they change a tensor that a tiny op may read

    def append(self, statement: _Statement) -> None:
        assert statement.site
        self.statements.append(statement)
        self.results.update(statement.site.results)


class Statements:
    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._body: list[_Statement | _Group] = []
        self._open: _Group | None = None  # the group that is still growing, which comes after the body

    def add(self, text: str) -> None:
        self._close()
        self._body.append(_Statement(text))

    def add_query(self, text: str, condition: str | None = None) -> None:
        """A question about a tensor's layout. It goes ahead of the latest launches, unless they make it."""
        statement = _Statement(text, may_move=True, condition=condition)
        if self._open and not self._open.results.isdisjoint(statement.names):
            self._close()
        self._body.append(statement)

    def add_op(self, text: str, is_tiny: bool, site: ArithmeticSite | None) -> None:
        """A tiny op goes ahead of the latest launches too, so as not to part them from the next ones."""
        statement, group = _Statement(text, site, is_tiny), self._open
        if group and not (is_tiny and not group.writes_tiny and group.results.isdisjoint(statement.names)):
            if site and group.device.type == "cpu":
                group.append(statement)
                return
            self._close()
        self._body.append(statement)

    def add_launch(self, text: str, site: LaunchSite, symbols: Set[str]) -> None:
        """`symbols` are all that the wrapper has bound."""
        own = sorted(symbols & set(_Statement(site.numbers).names))
        # A size that changes at every call should cost only the launches that have it their script.
        if self._open and (self._open.device, self._open.symbols) != (site.device, own):
            self._close()
        self._open = self._open or _Group(site.device, own)
        self._open.append(_Statement(text, site))

    def note_tiny_write(self) -> None:
        """From here on, no op goes ahead of the latest statement."""
        if self._open:
            self._open.writes_tiny = True

    def _close(self) -> None:
        """The arithmetic just ahead of a group joins it, unless a statement in between needs its result."""
        group, self._open = self._open, None
        if group is None:
            return
        staying: list[_Statement] = []
        needed: set[str] = set()
        while group.device.type == "cpu" and isinstance(last := self._body[-1], _Statement) and last.may_move:
            self._body.pop()
            if last.site and needed.isdisjoint(last.site.results):
                group.statements.insert(0, last)
            else:
                staying.append(last)
                needed.update(last.names)
        self._body += [*reversed(staying), group]

    def lines(self, temporaries: Set[str], name_of: Callable[[Replay], str]) -> list[str]:
        """Each of the `temporaries` is deleted after its last use. The last statement returns."""
        dead: dict[_Statement, list[str]] = {}
        alive: set[str] = set()
        for part in reversed(self._body):
            for statement in reversed(part.statements if isinstance(part, _Group) else [part]):
                last_used = [name for name in statement.names if name in temporaries and name not in alive]
                dead[statement] = last_used if dead else []
                alive.update(last_used)
        blocks: list[tuple[str | None, list[str]]] = []
        for part in self._body:
            if isinstance(part, _Group):
                blocks.append((None, self._replayed(part, dead, name_of)))
            else:
                blocks.append((part.condition, [*part.text.splitlines(), *_deleted(dead[part])]))
        lines = []
        for condition, alike in itertools.groupby(blocks, operator.itemgetter(0)):
            joined = [line for _, block in alike for line in block]
            lines += _under(f"if {condition}", joined) if condition else joined
        return lines

    def _replayed(
        self, group: _Group, dead: dict[_Statement, list[str]], name_of: Callable[[Replay], str]
    ) -> list[str]:
        sites = [each.site for each in group.statements if each.site]
        results = dict.fromkeys((name for site in sites for name in site.results), len(sites))
        last_use = {name: number for number, each in enumerate(group.statements) for name in dead[each]}
        replay = Replay(sites, group.device, group.symbols, results | last_use, self._failures)
        whole = [
            f"{_listed(replay.lasting)} = results",
            *_deleted(["results", *sorted(last_use.keys() - results)]),
        ]
        rest = [f"{_listed(replay.results)} = results", "del results"]
        for number, statement in enumerate(group.statements):
            rest += _under(f"if replayed <= {number}", statement.text.splitlines())
            rest += _deleted(dead[statement])
        return [
            f"replayed, results = {name_of(replay)}({', '.join([_listed(replay.inputs), *replay.symbols])})",
            *_under(f"if replayed == {len(sites)}", whole),
            *_under("else", rest),
        ]


def _under(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head}:", *(f"    {line}" for line in lines)]


def _listed(names: Iterable[str]) -> str:
    return f"[{', '.join(names)}]"


def _deleted(names: Sequence[str]) -> list[str]:
    return [f"del {', '.join(names)}"] if names else []
