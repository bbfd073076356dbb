"""The open reports, and how launches, ops and copies get into them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

from pto_inductor.chip import Chip
from pto_inductor.ir.nodes import Kernel
from pto_inductor.report.roofline import Work
from pto_inductor.report.rows import Fallback, Kept, KernelRecord, Report
from pto_inductor.report.steps import Group, Step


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


# Not a context variable: autograd runs backward graphs on threads of its own, and they belong in the report.
_open: list[Report] = []
_lock = threading.Lock()
_aside: ContextVar[Report | None] = ContextVar("pto_inductor.report", default=None)
_group: ContextVar[Group | None] = ContextVar("pto_inductor.group", default=None)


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
    token, outer = _aside.set(report := Report()), _group.set(None)
    try:
        yield report
    finally:
        _group.reset(outer)
        _aside.reset(token)


def is_aside() -> bool:
    return _aside.get() is not None


def _reports() -> list[Report]:
    private = _aside.get()
    return [private] if private else _open


def is_recording() -> bool:
    return bool(_reports())


def launches_so_far() -> int:
    return sum(kernel.launches for report in _reports()[:1] for kernel in report.kernels)


def current_origin() -> str | None:
    group = _group.get()
    return group.origin if group else None


def record_chip(chip: Chip, has_values: bool) -> None:
    """From now on, ops and copies are charged what they would take there. `meta` tensors have no values."""
    with _lock:
        for report in _reports():
            report._steps.chip = chip
            report._lacks_values |= not has_values


@contextlib.contextmanager
def record_group(origin: str | None) -> Iterator[Group]:
    """The launches inside the block do one fused group's work, which the block fills in."""
    token = _group.set(group := Group(origin))
    try:
        yield group
    finally:
        _group.reset(token)
    with _lock:
        for report in _reports():
            report._fused_flops += group.work.flops


def record_graph(graph: Hashable, is_backward: bool, kept: list[Kept]) -> None:
    with _lock:
        for report in _reports():
            report._graphs[graph], report._kept[graph] = is_backward, kept


def record_launch(kernel: Launched, timing: Any) -> None:
    """`timing` is the simulator's, or None."""
    if not _reports():
        return
    key, group, span = (kernel.name, kernel.source), _group.get(), kernel.kernel.span
    origin = group.origin if group else f"{span.file}:{span.line}"
    with _lock:
        for report in _reports():
            if key not in report._kernels:
                report._kernels[key] = KernelRecord(
                    *key, dict(kernel.config), 0, origin, kernel.kernel, report._steps
                )
            report._kernels[key].launches += 1
            if timing is None:
                report._has_untimed_launches = True
            else:
                report._steps.chip = timing.chip
                report._steps.all.append(Step(key, timing=timing, group=group))


def record_fallback(op: str, reason: str, source: str | None = None) -> Fallback:
    """One call of it. `record_op` says what that costs."""
    fallback = Fallback(op, reason, source)
    with _lock:
        for report in _reports():
            report._fallbacks[fallback] += 1
    return fallback


def record_op(fallback: Fallback, work: Work) -> None:
    """One launch of the device's own library, on behalf of a fallback."""
    with _lock:
        for report in _reports():
            report._unfused_flops += work.flops
            if report._steps.chip:
                report._steps.all.append(Step(fallback, work))


def record_again(earlier: Report) -> None:
    """Adds what another report holds, as when captured launches are replayed."""
    if not _reports():
        return
    groups = {step.group: replace(step.group) for step in earlier._steps.all if step.group}
    steps = [replace(step, group=step.group and groups[step.group]) for step in earlier._steps.all]
    with _lock:
        for report in _reports():
            for key, kernel in earlier._kernels.items():
                record = report._kernels.setdefault(key, replace(kernel, launches=0, _steps=report._steps))
                record.launches += kernel.launches
            report._fallbacks += earlier._fallbacks
            report._steps.chip = earlier._steps.chip or report._steps.chip
            report._steps.all += steps
            report._fused_flops += earlier._fused_flops
            report._unfused_flops += earlier._unfused_flops
            report._has_untimed_launches |= earlier._has_untimed_launches
