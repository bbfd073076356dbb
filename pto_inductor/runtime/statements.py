"""The body of a wrapper: its statements in order, with neighbouring launches gathered for a `Replay`."""

from __future__ import annotations

import ast
import functools
import textwrap
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.replay import Replay, Site


@dataclass(eq=False)
class _Statement:
    text: str
    site: Site | None = None

    @functools.cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(n.id for n in ast.walk(ast.parse(self.text)) if isinstance(n, ast.Name)))


class Statements:
    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._groups: list[list[_Statement]] = []  # each is one statement, or launches
        self._launches: list[_Statement] = []  # the group that is still growing
        self._results: set[str] = set()  # of those
        self._symbols: dict[_Statement, list[str]] = {}  # by the first launch of a group

    def add(self, text: str, may_go_first: bool = False) -> None:
        """With `may_go_first` it goes ahead of the latest launches, unless it needs their results."""
        statement = _Statement(text)
        if not may_go_first or not self._results.isdisjoint(statement.names):
            self.end_launches()
        self._groups.append([statement])

    def add_launch(self, text: str, site: Site, symbols: Set[str]) -> None:
        """`symbols` are all that the wrapper has bound."""
        own = sorted(symbols & set(_Statement(site.numbers).names))
        # A size that changes at every call should cost only the launches that have it their script.
        if self._launches and own != self._symbols[self._launches[0]]:
            self.end_launches()
        self._launches.append(_Statement(text, site))
        self._symbols.setdefault(self._launches[0], own)
        self._results.update(site.results)

    def end_launches(self) -> None:
        if self._launches:
            self._groups.append(self._launches)
        self._launches, self._results = [], set()

    def lines(self, temporaries: Set[str], name_of: Callable[[Replay], str]) -> list[str]:
        """Each of the `temporaries` is deleted after its last use."""
        alive = set(self._groups[-1][0].names)
        lines = [self._groups[-1][0].text]
        for group in reversed(self._groups[:-1]):
            last_use: dict[str, int] = {}
            for number, statement in reversed(list(enumerate(group))):
                dead = [name for name in statement.names if name in temporaries and name not in alive]
                alive.update(dead)
                last_use |= dict.fromkeys(dead, number)
                lines += [f"del {', '.join(dead)}"] * bool(dead)
                lines += reversed(list(_unless_replayed(statement, number)))
            if sites := [each.site for each in group if each.site]:
                later = {name: len(sites) for site in sites for name in site.results}
                replay = Replay(sites, self._symbols[group[0]], later | last_use, self._failures)
                arguments = ", ".join([f"[{', '.join(replay.inputs)}]", *replay.symbols])
                lines.append(f"replayed, [{', '.join(replay.results)}] = {name_of(replay)}({arguments})")
        return lines[::-1]


def _unless_replayed(statement: _Statement, number: int) -> Iterator[str]:
    if statement.site:
        yield f"if replayed <= {number}:"
    yield from textwrap.indent(statement.text, "    " * bool(statement.site)).splitlines()
