"""Every error that a kernel can cause. Each says what is wrong, where, and what to try."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A place in a kernel's source."""

    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelError(Exception):
    """A kernel breaks a rule of the language or of the chip."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message, span, hint)
        self.message = message
        self.span = span
        self.hint = hint
        self.callers: list[Span] = []  # the calls of helpers that led to `span`, innermost first

    def __str__(self) -> str:
        lines = [self.message]
        if self.span:
            lines += [f"  at {self.span}", f"    {self.span.text}"]
        if self.hint:
            lines.append(f"  try: {self.hint}")
        lines += [f"  called from {span}: {span.text}" for span in self.callers]
        return "\n".join(lines)


class CapacityError(KernelError):
    """Tiles do not fit an on-chip buffer."""


class BoundsError(KernelError):
    """An access falls outside a tile or a tensor."""


class RaceError(KernelError):
    """Two accesses to the same bytes, one of them a write, are not ordered."""


class DeadlockError(KernelError):
    """Every core that has not finished waits for something that will never come."""


class UninitializedError(KernelError):
    """Bytes that nothing wrote reach a stored result."""


class LaunchError(KernelError, TypeError, ValueError):
    """A launch's arguments, blocks or keys do not match the kernel. Scripts may catch either built-in."""


class LimitError(KernelError):
    """A kernel is too long, or too deeply nested, to compile."""


class DeviceError(KernelError):
    """The `npu` target lacks a device or the vendor's software, or the vendor's compiler failed."""


class PitchError(BoundsError):
    """A fractal tile is read with another distance between its column blocks than it was written with."""


class KernelWarning(UserWarning):
    """A kernel breaks a rule that the chip may not enforce."""


class RevisionWarning(KernelWarning):
    """A kernel is refused by one revision of the vendor's PyPTO, or means something else in it."""
