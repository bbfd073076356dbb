"""`checking()`: which of the simulator's findings count, and whether the first one stops the run."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pto_inductor import report
from pto_inductor.errors import KernelError, KernelWarning, Span
from pto_inductor.unwritten import marking_empty_tensors

KINDS = ("race", "uninitialized", "bounds", "pitch", "deadlock", "overlap", "signal", "stride")
_RULE = re.compile(r"((?P<kind>[a-z]+)@)?((?P<file>.+):)?(?P<line>[1-9]\d*)")


@dataclass
class Finding:
    """One fault of the kernel's text, as it was first seen."""

    kind: str
    error: KernelError
    span: Span
    is_warning: bool
    count: int = 1

    def __str__(self) -> str:
        first, *details = self.error.message.splitlines()
        kind = f"{self.kind}, warning" if self.is_warning else self.kind
        times = f" ({self.count:,} times)" if self.count > 1 else ""
        hint = [f"  try: {self.error.hint}"] if self.error.hint else []
        return "\n".join([f"[{kind}] {first}{times}", *details, *hint])

    def warn(self) -> None:
        """By Python's default filter, a text is shown once for each line in a process."""
        hint = f"\n  try: {self.error.hint}" if self.error.hint else ""
        registry = globals().setdefault("__warningregistry__", {})
        warnings.warn_explicit(
            self.error.message + hint, KernelWarning, self.span.file, self.span.line, registry=registry
        )


class _Rule(NamedTuple):
    """One entry of `ignore`. What is None matches everything."""

    kind: str | None
    file: str | None = None
    line: int | None = None

    def matches(self, kind: str, span: Span) -> bool:
        return (
            self.kind in (None, kind)
            and self.line in (None, span.line)
            and (self.file is None or self.file == span.file or _names_file(self.file, span.file))
        )


def _names_file(given: str, file: str) -> bool:
    whole = os.path.abspath(file)
    return whole == os.path.abspath(given) or whole.endswith(os.sep + os.path.normpath(given))


def _rule(entry: str | int) -> _Rule:
    text = str(entry).strip()
    if text in KINDS:
        return _Rule(text)
    match = _RULE.fullmatch(text)
    if not match or match["kind"] not in (None, *KINDS):
        raise ValueError(
            f"cannot ignore {entry!r}: give a kind ({', '.join(KINDS)}), "
            "a line (42 or kernel.py:42), or both (race@kernel.py:42)"
        )
    return _Rule(match["kind"], match["file"], int(match["line"]))


class Findings(Sequence[Finding]):
    """The checker's options, and with `keep_going` what it has found, in the order of the lines."""

    def __init__(
        self,
        keep_going: bool = False,
        ignore: str | int | Iterable[str | int] = (),
        blocks: int | Iterable[int] | None = None,
    ) -> None:
        self.keep_going = keep_going
        self._rules = [_rule(entry) for entry in ([ignore] if isinstance(ignore, str | int) else ignore)]
        self._blocks = None if blocks is None else frozenset([blocks] if isinstance(blocks, int) else blocks)
        if self._blocks is not None and not (
            self._blocks and all(isinstance(block, int) and block >= 0 for block in self._blocks)
        ):
            raise ValueError(f"`blocks` must hold at least one block number, from 0, not {blocks!r}")
        self._found: dict[Hashable, Finding] = {}
        self._lock = threading.Lock()

    def checks_block(self, block: int) -> bool:
        return self._blocks is None or block in self._blocks

    def ignores(self, kind: str, spans: Iterable[Span]) -> bool:
        return any(rule.matches(kind, span) for span in spans for rule in self._rules)

    def add(self, key: Hashable, make: Callable[[], Finding]) -> None:
        with self._lock:
            if key in self._found:
                self._found[key].count += 1
            else:
                self._found[key] = make()

    def __len__(self) -> int:
        return len(self._found)

    def __getitem__(self, index: int) -> Finding:  # type: ignore[override]
        return self._by_line()[index]

    def _by_line(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda each: (each.span.file, each.span.line))

    @property
    def errors(self) -> list[Finding]:
        return [each for each in self._by_line() if not each.is_warning]

    def __str__(self) -> str:
        counts = {"error": len(self.errors), "warning": len(self) - len(self.errors)}
        total = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
        lines, previous = [f"the checker found {total or 'nothing'}"], None
        for finding in self._by_line():
            if finding.span != previous:
                lines += ["", f"{finding.span}: {finding.span.text}"]
            lines += [f"  {line}" for line in str(finding).splitlines()]
            previous = finding.span
        return "\n".join(lines)


# Not a context variable: kernels are also launched by autograd's threads, and by a script's own.
_open: list[Findings] = []


def current() -> Findings | None:
    """Those of the innermost block. A trial of the autotuner never keeps going, or a faulty one could win."""
    if not _open or not report.is_aside():
        return _open[-1] if _open else None
    trial = copy.copy(_open[-1])
    trial.keep_going = False
    return trial


@contextlib.contextmanager
def use(findings: Findings) -> Iterator[None]:
    _open.append(findings)
    try:
        with marking_empty_tensors():
            yield
    finally:
        _open.remove(findings)


@contextlib.contextmanager
def checking(
    *,
    keep_going: bool = False,
    ignore: str | int | Iterable[str | int] = (),
    blocks: int | Iterable[int] | None = None,
) -> Iterator[Findings]:
    """Sets how `sim` checks the launches inside the block. What `torch.empty` gives there is undefined.

    With `keep_going`, launches run on past their findings, and the block's end raises one error that lists
    them all. `ignore` holds kinds and lines to leave out. Blocks that are not in `blocks` run unchecked.
    """
    findings, failure = Findings(keep_going, ignore, blocks), None
    with use(findings):
        try:
            yield findings
        except Exception as error:
            if not findings.errors:
                raise
            failure = error  # it may well be the findings' doing
    if findings.errors:
        raise type(findings.errors[0].error)(str(findings)) from failure
    for finding in findings:
        finding.warn()
