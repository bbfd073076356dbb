"""What becomes of a finding: an error, a warning, an entry in a list, or nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from pto_inductor.errors import (
    BoundsError,
    DeadlockError,
    KernelError,
    PitchError,
    RaceError,
    Span,
    UninitializedError,
)
from pto_inductor.findings import Finding, Findings

KIND_OF = {
    RaceError: "race",
    UninitializedError: "uninitialized",
    BoundsError: "bounds",
    PitchError: "pitch",
    DeadlockError: "deadlock",
}


class Reporter:
    """Serves one launch. Findings of one kind that involve the same lines are one finding."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._settled: set[Hashable] = set()  # those that are ignored, and the warnings that were given

    def report(
        self, kind: str, spans: Sequence[Span], describe: Callable[[], KernelError], is_warning: bool = False
    ) -> None:
        """The first of `spans` is where the fault shows."""
        key = (kind, is_warning, *spans)
        if key in self._settled:
            return
        if self._findings.ignores(kind, spans):
            self._settled.add(key)
        elif self._findings.keep_going:
            self._findings.add(key, lambda: Finding(kind, describe(), spans[0], is_warning))
        elif is_warning:
            self._settled.add(key)
            Finding(kind, describe(), spans[0], is_warning).warn()
        else:
            raise describe()

    def fault(self, error: KernelError, *others: Span) -> None:
        """An error after which the run can go on. `others` are further lines that its message shows."""
        assert error.span
        # A vector function keeps its faults for the next call, so the user gets a copy.
        fresh = type(error)(error.message, error.span, error.hint)
        self.report(KIND_OF[type(error)], (error.span, *others), lambda: fresh)

    def warn(self, kind: str, span: Span, message: str) -> None:
        self.report(kind, (span,), lambda: KernelError(message, span), is_warning=True)
