"""A modelled timeline as a trace for Perfetto, and as a picture."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pto_inductor.chip import CLOCK_MHZ
from pto_inductor.errors import KernelError
from pto_inductor.ir.types import Pipe
from pto_inductor.targets.sim.cores import CUBE
from pto_inductor.targets.sim.timing import Timing
from pto_inductor.targets.sim.timing.replay import Slice

NamedTimings = Sequence[tuple[str, Timing]]
# In the order in which data flows, and coloured by the kind of work.
LOADING, COMPUTING, STORING = "#56B4E9", "#D55E00", "#009E73"
COLOURS = {
    Pipe.MTE2: LOADING,
    Pipe.MTE1: LOADING,
    Pipe.M: COMPUTING,
    Pipe.V: COMPUTING,
    Pipe.FIX: STORING,
    Pipe.MTE3: STORING,
    Pipe.S: "#777777",
}


class _Row(NamedTuple):
    """One pipe in one launch. Its slices count from `start_us`."""

    kernel: str
    block: int
    core: int
    pipe: Pipe
    start_us: float
    slices: list[Slice]

    @property
    def name(self) -> str:
        return f"{'cube' if self.core == CUBE else f'vector {self.core - 1}'} {self.pipe.name}"

    @property
    def rank(self) -> int:
        return self.core * len(COLOURS) + list(COLOURS).index(self.pipe)

    def spans(self) -> list[tuple[float, float]]:
        """The start and the length of each slice, in µs."""
        return [
            (self.start_us + each.start / CLOCK_MHZ, (each.stop - each.start) / CLOCK_MHZ)
            for each in self.slices
        ]


def _rows(timings: NamedTimings, slowest_only: bool) -> Iterator[_Row]:
    """The launches follow one another."""
    elapsed = 0.0
    for kernel, timing in timings:
        timeline = timing.timeline
        for block in [timeline.slowest] if slowest_only else timeline.runs:
            start = elapsed + timeline.starts[block] / CLOCK_MHZ
            for (core, pipe), slices in timeline.runs[block].slices.items():
                if slices:
                    yield _Row(kernel, block, core, pipe, start, slices)
        elapsed += timing.total_us


def save_trace(timings: NamedTimings, path: str | os.PathLike[str]) -> None:
    """In the Trace Event format: a process for each replayed block, and a thread for each pipe."""
    events: list[dict[str, Any]] = []
    for row in _rows(timings, slowest_only=False):
        track = {"pid": row.block + 1, "tid": (row.block + 1) * 100 + row.rank}  # 0 is the idle process
        events.append(
            {"ph": "M", "name": "process_name", "args": {"name": f"block {row.block} (modelled)"}, **track}
        )
        events.append({"ph": "M", "name": "thread_name", "args": {"name": row.name}, **track})
        for each, (start, length) in zip(row.slices, row.spans(), strict=True):
            # Perfetto counts whole nanoseconds, and drops a slice that overlaps its neighbour by one.
            first, last = round(start * 1000), round((start + length) * 1000)
            details = {"kernel": row.kernel, "line": str(each.site.span), "source": each.site.span.text}
            events.append(
                {
                    "ph": "X",
                    "name": each.site.name,
                    "ts": first / 1000,
                    "dur": (last - first) / 1000,
                    "args": details,
                    **track,
                }
            )
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ns"}, file)


def save_plot(timings: NamedTimings, path: str | os.PathLike[str]) -> None:
    """One row for each pipe of each core, of every launch's slowest block."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise KernelError(
            "a timeline picture needs matplotlib", hint="pip install 'pto_inductor[plot]'"
        ) from None
    rows = list(_rows(timings, slowest_only=True))
    names = list(dict.fromkeys(row.name for row in sorted(rows, key=lambda row: row.rank)))
    total = sum(timing.total_us for _, timing in timings)
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(names)), dpi=100, layout="constrained")
    axes = figure.subplots()
    busy = dict.fromkeys(names, 0.0)
    for row in rows:
        spans, edge = row.spans(), 0.4 if len(row.slices) < 200 else 0
        busy[row.name] += sum(length for _, length in spans)
        axes.broken_barh(
            spans,
            (names.index(row.name) - 0.4, 0.8),
            facecolor=COLOURS[row.pipe],
            edgecolor="white",
            linewidth=edge,
        )
    kernels = list(dict.fromkeys(name for name, _ in timings))
    title = ", ".join(kernels) if len(kernels) <= 3 else f"{len(kernels)} kernels"
    axes.set_title(f"{title}: {total:.1f} µs modelled", loc="left")
    axes.set(xlim=(0, total), ylim=(len(names) - 0.4, -0.6), xlabel="modelled time of the slowest block (µs)")
    axes.set_yticks(range(len(names)), names)
    shares = axes.secondary_yaxis("right")
    shares.set_yticks(range(len(names)), [f"{busy[name] / total:.0%} busy" for name in names])
    figure.savefig(path)
