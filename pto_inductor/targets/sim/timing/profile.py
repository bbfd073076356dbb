"""Where a launch's modelled time goes, by source line, and what each wait was for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pto_inductor.chip import CLOCK_MHZ, FITTED, Fitted
from pto_inductor.errors import Span
from pto_inductor.tables import aligned
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.timing.recorder import Instruction, Recorder
from pto_inductor.targets.sim.timing.replay import BlockRun, Queue, Replay, Wait, label

if TYPE_CHECKING:
    from pto_inductor.targets.sim.timing import Timing

_LEAST_SHOWN = 0.005  # of the time, for one cause of waiting
_SOURCE_WIDTH = 48


def _place(span: Span) -> str:
    return f"{Path(span.file).name}:{span.line}"


class _ExplainingReplay(Replay):
    """Gives the same times, and notes why each instruction did not start as soon as its pipe was free."""

    def __init__(self, recorders: Sequence[Recorder], blocks: dict[int, BlockRun], fitted: Fitted) -> None:
        super().__init__(recorders, blocks, fitted)
        self._senders: dict[Hashable, tuple[Queue, Site]] = {}  # by token: the work that it stands for
        self._last_work: dict[Queue, Site] = {}

    def _execute(self, queue: Queue, start: float) -> None:
        instruction = queue.instructions[queue.next]
        if start > queue.free:
            cause = self._cause(queue, instruction, start)
            queue.block.waits.append(Wait(queue.place, instruction.site, start - queue.free, cause))
        if instruction.cycles:
            self._last_work[queue] = instruction.site
        for token in (instruction, instruction.event):
            self._senders[token] = (queue, self._last_work.get(queue, instruction.site))
        super()._execute(queue, start)

    def _cause(self, queue: Queue, instruction: Instruction, start: float) -> str:
        """Names what was last to happen, of all that the instruction had to wait for."""
        signal = self._fitted.pipe_signal_cycles
        if instruction.trails and self._started[instruction.trails] + signal >= start:
            return f"{self._work(queue, instruction.trails)}, by the unit flag"
        token = max(instruction.waits, key=self._signalled.__getitem__, default=None)
        if token is not None and self._signalled[token] + signal >= start:
            return f"{self._work(queue, token)}, by {_means(instruction, token)}"
        if instruction.stall:
            holder = instruction.stall.site
            return f"the scalar unit, after {holder.name} at {_place(holder.span)}"
        return "the scalar unit to issue it"

    def _work(self, waiter: Queue, token: Hashable) -> str:
        queue, site = self._senders[token]
        where = "" if queue.block is waiter.block else " of another block"
        return f"{site.name} at {_place(site.span)} on {label(*queue.place)}{where}"


def _means(instruction: Instruction, token: Hashable) -> str:
    name = instruction.site.name
    if isinstance(token, Instruction):
        return "a mutex" if instruction.cycles or "mutex" in name else "a barrier"
    assert isinstance(token, tuple)
    _, channel, _ = token
    if not isinstance(channel, tuple):
        return "sync_all"
    return f"{'event' if 'cross_core' in name else 'flag'} {channel[-1]}"


@dataclass
class ProfileLine:
    """One source line on one pipe. Of two vector cores, it is the busier one's."""

    span: Span
    pipe: str
    calls: int = 0
    busy_us: float = 0
    waits_us: dict[str, float] = field(default_factory=dict)  # by what it waited for


class Profile(list[ProfileLine]):
    """The lines of a launch's slowest block, in source order."""

    def __init__(self, timing: Timing) -> None:
        timeline = timing.replay(FITTED, _ExplainingReplay)
        self.block, run = timeline.slowest, timeline.runs[timeline.slowest]
        self.total_us = (run.cycles + FITTED.launch_cycles) / CLOCK_MHZ
        by_pipe = defaultdict(list)
        for place, share in timing.busy_by_core.items():
            by_pipe[label(*place)].append((-share, place[0], place))
        shown = {min(places)[2] for places in by_pipe.values()}
        lines: dict[tuple[Span, str], ProfileLine] = {}

        def line(site: Site, pipe: str) -> ProfileLine:
            return lines.setdefault((site.span, pipe), ProfileLine(site.span, pipe))

        for place in shown:
            for each in run.slices[place]:
                row = line(each.site, label(*place))
                row.calls += 1
                row.busy_us += (each.stop - each.start) / CLOCK_MHZ
        for wait in run.waits:
            if wait.place in shown:
                waits = line(wait.site, label(*wait.place)).waits_us
                waits[wait.cause] = waits.get(wait.cause, 0) + wait.cycles / CLOCK_MHZ
        super().__init__(sorted(lines.values(), key=lambda row: (row.span.file, row.span.line, row.pipe)))

    def __str__(self) -> str:
        rows = [("Line", "Source", "Pipe", "Calls", "Busy µs", "Share", "Waited µs", "For")]
        for line in self:
            causes = sorted(line.waits_us.items(), key=lambda cause: -cause[1])
            waits = [(f"{us:.2f}", cause) for cause, us in causes if us >= _LEAST_SHOWN * self.total_us]
            if not (line.calls or waits):
                continue
            text = line.span.text
            text = text if len(text) <= _SOURCE_WIDTH else f"{text[: _SOURCE_WIDTH - 3]}..."
            work = (f"{line.calls:,}", f"{line.busy_us:.2f}", f"{line.busy_us / self.total_us:.0%}")
            first, *others = waits or [("", "")]
            rows.append((_place(line.span), text, line.pipe, *(work if line.calls else ("", "", "")), *first))
            rows += [("", "", "", "", "", "", *wait) for wait in others]
        title = f"block {self.block}, the slowest, takes {self.total_us:.2f} µs modelled, with the launch"
        return "\n".join([title, *aligned(rows, numbers={3, 4, 5, 6})])
