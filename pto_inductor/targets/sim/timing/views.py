"""A modelled timeline as a trace for Perfetto, and as a picture."""

from __future__ import annotations

import json
import os
from collections import defaultdict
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
LOADING, COMPUTING, STORING, SCALAR = "#56B4E9", "#E69F00", "#3DBE96", "#AAAAAA"
COLOURS = {
    Pipe.MTE2: LOADING,
    Pipe.MTE1: LOADING,
    Pipe.M: COMPUTING,
    Pipe.V: COMPUTING,
    Pipe.FIX: STORING,
    Pipe.MTE3: STORING,
    Pipe.S: SCALAR,
}
_MEANINGS = {LOADING: "loading", COMPUTING: "computing", STORING: "storing", SCALAR: "scalar access"}
_PLOT_INCHES, _SMALL, _LETTERS_ACROSS = 12, 6.5, 160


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
        from matplotlib.patches import Patch
    except ImportError:
        raise KernelError(
            "a timeline picture needs matplotlib", hint="pip install 'pto_inductor[plot]'"
        ) from None
    rows = sorted(_rows(timings, slowest_only=True), key=lambda row: row.rank)
    places = {row.name: (row.core, row.pipe) for row in rows}
    names, total = list(places), sum(timing.total_us for _, timing in timings)
    figure = Figure(figsize=(_PLOT_INCHES, 1.6 + 0.35 * len(names)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for row in rows:
        _draw(axes, row, names.index(row.name), total)
    kernels = list(dict.fromkeys(name for name, _ in timings))
    title = ", ".join(kernels) if len(kernels) <= 3 else f"{len(kernels)} kernels"
    axes.set_title(f"{title}: {total:.1f} µs modelled", loc="left", pad=20 if len(timings) > 1 else 6)
    axes.set(xlim=(0, total), ylim=(len(names) - 0.4, -0.6), xlabel="modelled time of the slowest block (µs)")
    axes.set_yticks(range(len(names)), [_row_label(name, rows) for name in names], fontsize=8)
    if len(timings) > 1:
        _name_launches(axes, timings, total)
    name, longest = max(timings, key=lambda launch: launch[1].total_us)
    shares = axes.secondary_yaxis("right")
    busy = [longest.busy_by_core.get(place, 0) for place in places.values()]
    shares.set_yticks(range(len(names)), [f"{share:.0%} busy" for share in busy])
    shares.set_ylabel(f"in the longest launch, of\n{name}" if len(timings) > 1 else "", fontsize=8)
    key = [Patch(color=colour, label=text) for colour, text in _MEANINGS.items()]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(path)


def _row_label(name: str, rows: Sequence[_Row]) -> str:
    """The pipe, and the line that it spends most time on, which short slices cannot show."""
    times: dict[str, float] = defaultdict(float)
    for row in rows:
        for each in row.slices if row.name == name else ():
            times[f"{each.site.name}:{each.site.span.line}"] += each.stop - each.start
    return f"{name}\n{'mostly ' * (len(times) > 1)}{max(times, key=times.__getitem__)}"


def _letters(length: float, total: float) -> int:
    """How many small letters fit on a stretch of the time axis."""
    return int(length / total * _LETTERS_ACROSS)


def _draw(axes: Any, row: _Row, height: int, total: float) -> None:
    """Each slice bears its op and its line, or its line alone, as far as there is room."""
    spans, edge = row.spans(), 0.4 if len(row.slices) < 200 else 0
    axes.broken_barh(
        spans, (height - 0.4, 0.8), facecolor=COLOURS[row.pipe], edgecolor="white", linewidth=edge
    )
    for each, (start, length) in zip(row.slices, spans, strict=True):
        choices = (f"{each.site.name}:{each.site.span.line}", str(each.site.span.line))
        if text := next((text for text in choices if len(text) <= _letters(length, total)), None):
            axes.text(start + length / 2, height, text, ha="center", va="center", fontsize=_SMALL)


def _name_launches(axes: Any, timings: NamedTimings, total: float) -> None:
    elapsed = 0.0
    for name, timing in timings:
        if room := _letters(timing.total_us, total):
            axes.axvline(elapsed, color="#999999", linewidth=0.6)
            axes.text(elapsed, -0.65, name[:room] if room > 3 else "", va="bottom", fontsize=_SMALL)
        elapsed += timing.total_us
