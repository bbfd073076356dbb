"""A report as text: the dearest rows first, where there are times."""

from __future__ import annotations

import math
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pto_inductor.report.steps import Cost
from pto_inductor.tables import aligned

if TYPE_CHECKING:
    from pto_inductor.report.rows import KernelRecord, Report

_WIDTH = 118
_TRIVIAL = 0.01  # of the whole time. Three or more such rows share a line
_SHAPES_SHOWN = 3
_HEADERS = ("Modelled µs", "Share", "Of roofline", "Calls", "Kernel or op", "Shapes", "From")


@dataclass
class _Row:
    name: str
    calls: int
    origin: str | None
    note: str
    costs: Sequence[Cost] = ()

    @property
    def us(self) -> float:
        return sum(cost.us for cost in self.costs)

    def cells(self, total: float) -> tuple[str, ...]:
        origin = _without_folder(self.origin or "")
        if not self.costs:
            return "", "", "", str(self.calls), self.name, "", origin
        share = sum(cost.floor_us for cost in self.costs) / self.us
        times = f"{self.us:,.1f}", f"{self.us / total:.0%}", f"{share:.0%}" if self.costs[0].timing else ""
        return *times, str(self.calls), self.name, _shapes(self.costs), origin


def as_text(report: Report) -> str:
    kernels, total, floor = report.kernels, report.modelled_us, report.floor_us
    lines = [f"{len(kernels)} kernels, {sum(kernel.launches for kernel in kernels)} launches"]
    lines += _graphs(report)
    if report.matmul_share is not None:
        lines.append(f"{report.matmul_share:.0%} of the matmul work in compiled graphs ran in pl kernels")
    if total and floor:
        lines.append(f"{total:,.1f} µs modelled, and the floor is {floor:,.1f} µs")
    if report._lacks_values:
        lines.append("On meta, lengths and masks are taken as full, and tokens as spread evenly over experts")
    lines += _kept(report)
    rows = sorted(_rows(report), key=lambda row: -row.us)
    timed = sum(row.us for row in rows)
    trivia = [row for row in rows if row.costs and row.us < _TRIVIAL * timed]
    trivia = trivia if len(trivia) > 2 else []
    if shown := [row for row in rows if not (trivia and row.costs and row.us <= trivia[0].us)]:
        lines += ["", *_table(shown, timed)]
    if trivia:
        lines += ["", _trivia(trivia, timed)]
    return "\n".join(lines)


def _graphs(report: Report) -> Iterator[str]:
    backward = sum(report._graphs.values())
    forward = len(report._graphs) - backward
    if report._graphs:
        counts = f"{forward} forward and {backward} backward" if backward else str(forward)
        yield f"Compiled graphs that ran: {counts}. What ran outside them, as at a graph break, is not seen"


def _kept(report: Report) -> Iterator[str]:
    """Layers that share a line share a row."""
    sizes: Counter[tuple[str, str, str | None]] = Counter()
    for each in (each for graph in report._kept.values() for each in graph):
        sizes[each.what, each.reason, each.source] += each.size
    for (what, reason, source), size in sizes.most_common():
        where = f" from {_without_folder(source)}" if source else ""
        line = f"The backward pass keeps {size:,} bytes of {what}{where}: {reason}"
        yield from textwrap.wrap(line, _WIDTH, subsequent_indent="  ")


def _rows(report: Report) -> Iterator[_Row]:
    """Without a time for the kernels, as on a device, estimates for the rest would mislead."""
    is_timed = report.modelled_us or any(kernel._timings for kernel in report.kernels)
    costs = report._steps.costs() if is_timed else {}
    for key, kernel in report._kernels.items():
        by_origin = defaultdict(list)
        for cost in costs.get(key, ()):
            by_origin[cost.origin or kernel.origin].append(cost)
        if sum(map(len, by_origin.values())) == kernel.launches:  # otherwise some ran on another target
            for origin, own in by_origin.items():
                yield _Row(kernel.name, len(own), origin, _plan(kernel) + _pipes(own), own)
        else:
            own = costs.get(key, [])
            yield _Row(kernel.name, kernel.launches, kernel.origin, _plan(kernel) + _pipes(own), own)
    for fallback, calls in report._fallbacks.items():
        # One line of a model may run ops of many sizes.
        by_shapes = defaultdict(list)
        for cost in costs.get(fallback, ()):
            by_shapes[cost.shapes].append(cost)
        if sum(map(len, by_shapes.values())) == calls:  # otherwise each call is several ops
            for alike in by_shapes.values():
                yield _Row(fallback.op, len(alike), fallback.source, fallback.reason, alike)
        else:
            yield _Row(fallback.op, calls, fallback.source, fallback.reason, costs.get(fallback, ()))


def _table(rows: Sequence[_Row], total: float) -> Iterator[str]:
    cells = [_HEADERS, *(row.cells(total) for row in rows)]
    kept = [column for column in range(len(_HEADERS)) if any(each[column] for each in cells[1:])]
    numbers = {at for at, column in enumerate(kept) if column < _HEADERS.index("Kernel or op")}
    header, *lines = aligned([[each[column] for column in kept] for each in cells], numbers)
    indent = " " * (header.index("Kernel or op") + 2)
    yield header
    for line, row in zip(lines, rows, strict=True):
        yield line
        yield from textwrap.wrap(row.note, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def _trivia(rows: Sequence[_Row], total: float) -> str:
    calls: Counter[str] = Counter()
    for row in rows:
        calls[row.name] += row.calls
    us = sum(row.us for row in rows)
    start = f"And {us:,.1f} µs ({us / total:.0%}) in {calls.total()} calls of under {_TRIVIAL:.0%} a row: "
    return textwrap.shorten(start + ", ".join(calls), _WIDTH, placeholder=" ...")


def _plan(kernel: KernelRecord) -> str:
    config = kernel.config
    sizes = [f"{axis}={size}" for axis, size in config.get("tile", {}).items()]
    choices = [f"{name}={config[name]}" for name in ("handoff", "preload", "vector") if name in config]
    return " ".join([*sizes, *choices]) or "hand-written"


def _pipes(costs: Sequence[Cost]) -> str:
    if not costs:
        return ""
    longest = max(costs, key=lambda cost: cost.us).timing
    busy = ", ".join(f"{pipe} {share:.0%}" for pipe, share in longest.busy.items() if share >= 0.005)
    return "".join(f". {part}" for part in (busy, longest.bottleneck) if part)


def _shapes(costs: Sequence[Cost]) -> str:
    """Of the dearest call: its largest inputs, in their order, without dimensions of size 1."""
    shapes = list(dict.fromkeys(max(costs, key=lambda cost: cost.us).shapes))
    largest = sorted(shapes, key=lambda shape: -math.prod(shape))[:_SHAPES_SHOWN]
    words = (
        "×".join(str(size) for size in shape if size != 1) or "1" for shape in shapes if shape in largest
    )
    return ", ".join(words) + (" and others" if len({cost.shapes for cost in costs}) > 1 else "")


def _without_folder(origin: str) -> str:
    module, comma, path = origin.rpartition(", ")
    return module + comma + os.path.basename(path)
