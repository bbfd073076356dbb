"""`explain()`: what was launched, and what was left to ATen and why."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pto_inductor.errors import KernelError
from pto_inductor.ir.buffers import buffer_map
from pto_inductor.ir.nodes import Kernel


class Launched(Protocol):
    """What the report needs to know of a kernel."""

    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def config(self) -> dict[str, Any]: ...
    @property
    def kernel(self) -> Kernel: ...


@dataclass
class KernelRecord:
    """One kernel, over all of its launches."""

    name: str
    source: str = field(repr=False)
    config: dict[str, Any]
    launches: int = 0
    _timings: list[Any] = field(default_factory=list, repr=False)
    _kernel: Kernel | None = field(default=None, repr=False)

    @property
    def modelled_us(self) -> float | None:
        """The modelled time of all launches on `sim`, or None if it ran elsewhere."""
        return float(sum(timing.total_us for timing in self._timings)) if self._timings else None

    @property
    def buffer_map(self) -> str:
        """Each on-chip buffer, with its tiles by name and the bytes left."""
        assert self._kernel
        return buffer_map(self._kernel)

    @property
    def profile(self) -> Any:
        """The longest launch's modelled time by source line, or None if it did not run on `sim`."""
        return max(self._timings, key=lambda timing: timing.total_us).profile if self._timings else None


@dataclass(frozen=True)
class Fallback:
    """Work that did not run the way it was first meant to."""

    op: str
    reason: str
    source: str | None = None  # the user's line


class Report:
    def __init__(self) -> None:
        self._kernels: dict[tuple[str, str], KernelRecord] = {}
        self._fallbacks: dict[Fallback, None] = {}
        self._fused_flops = 0
        self._unfused_flops = 0

    @property
    def kernels(self) -> list[KernelRecord]:
        return list(self._kernels.values())

    @property
    def fallbacks(self) -> list[Fallback]:
        return list(self._fallbacks)

    @property
    def matmul_share(self) -> float | None:
        """The share of compiled matmul work that ran in our kernels, or None if there was none."""
        total = self._fused_flops + self._unfused_flops
        return self._fused_flops / total if total else None

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Saves the modelled timeline as a trace that Perfetto opens."""
        from pto_inductor.targets import sim

        sim.save_trace(self._named_timings(), path)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Saves the modelled timeline as a picture, with one row per pipe per core."""
        from pto_inductor.targets import sim

        sim.save_plot(self._named_timings(), path)

    def _named_timings(self) -> list[tuple[str, Any]]:
        timings = [(kernel.name, timing) for kernel in self.kernels for timing in kernel._timings]
        if not timings:
            raise KernelError("No kernel ran on sim, so there is no timeline.", hint='use the target "sim"')
        return timings

    def __str__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        def table(headers: list[str], rows: list[list[str]]) -> Table:
            result = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column in result.columns:
                column.overflow = "fold"
            for row in rows:
                result.add_row(*map(Text, row))  # Text keeps users' brackets from being read as markup
            return result

        text = io.StringIO()
        console = Console(file=text, width=118, color_system=None, force_jupyter=False, highlight=False)
        kernels = self.kernels
        console.print(f"{len(kernels)} kernels, {sum(kernel.launches for kernel in kernels)} launches")
        if self.matmul_share is not None:
            console.print(f"{self.matmul_share:.0%} of the matmul work ran in pl kernels")
        if kernels:
            modelled = any(kernel._timings for kernel in kernels)
            headers = ["Kernel", "Launches", "Plan", *(["Modelled µs", "Modelled pipes"] if modelled else [])]
            console.print()
            console.print(table(headers, [_kernel_row(kernel)[: len(headers)] for kernel in kernels]))
        if self._fallbacks:
            rows = [[each.op, each.reason, each.source or ""] for each in self._fallbacks]
            console.print()
            console.print(table(["Fallback", "Reason", "Source"], rows))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _kernel_row(kernel: KernelRecord) -> list[str]:
    tile = " ".join(f"{axis}={size}" for axis, size in kernel.config.get("tile", {}).items())
    choices = [
        f"{name}={kernel.config[name]}" for name in ("handoff", "preload", "vector") if name in kernel.config
    ]
    row = [kernel.name, str(kernel.launches), " ".join([tile, *choices]).strip() or "hand-written"]
    if not kernel._timings:
        return [*row, "", ""]
    longest = max(kernel._timings, key=lambda timing: timing.total_us)
    busy = ", ".join(f"{pipe} {share:.0%}" for pipe, share in longest.busy.items() if share >= 0.005)
    return [*row, f"{kernel.modelled_us:.1f}", f"{busy}. {longest.bottleneck}"]


# Not a context variable: autograd runs backward graphs on threads of its own, and they belong in the report.
_open: list[Report] = []
_lock = threading.Lock()
_aside: ContextVar[Report | None] = ContextVar("pto_inductor.report", default=None)


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Records every kernel that is launched inside the block, and every fallback."""
    report = Report()
    with _lock:
        _open.append(report)
    try:
        yield report
    finally:
        with _lock:
            _open.remove(report)


@contextlib.contextmanager
def aside() -> Iterator[Report]:
    """Records this thread's launches apart from every open report, as the autotuner's trials must be."""
    token = _aside.set(report := Report())
    try:
        yield report
    finally:
        _aside.reset(token)


def is_aside() -> bool:
    return _aside.get() is not None


def _reports() -> list[Report]:
    private = _aside.get()
    return [private] if private else _open


def is_recording() -> bool:
    return bool(_reports())


def record_launch(kernel: Launched, timing: Any) -> None:
    """`timing` is the simulator's, or None."""
    if not _reports():
        return
    with _lock:
        for report in _reports():
            fresh = KernelRecord(kernel.name, kernel.source, dict(kernel.config), _kernel=kernel.kernel)
            record = report._kernels.setdefault((kernel.name, kernel.source), fresh)
            record.launches += 1
            if timing is not None:
                record._timings.append(timing)


def record_again(earlier: Report) -> None:
    """Adds what another report holds, as when captured launches are replayed."""
    if not _reports():
        return
    with _lock:
        for report in _reports():
            for key, kernel in earlier._kernels.items():
                fresh = replace(kernel, launches=0, _timings=[])
                record = report._kernels.setdefault(key, fresh)
                record.launches += kernel.launches
                record._timings += kernel._timings
            report._fallbacks |= earlier._fallbacks
            report._fused_flops += earlier._fused_flops
            report._unfused_flops += earlier._unfused_flops


def record_fused_flops(flops: int) -> None:
    with _lock:
        for report in _reports():
            report._fused_flops += flops


def record_fallback(op: str, reason: str, source: str | None = None, flops: int = 0) -> None:
    with _lock:
        for report in _reports():
            report._fallbacks[Fallback(op, reason, source)] = None
            report._unfused_flops += flops
