"""Explicit events between the cube and the vector cores."""

from __future__ import annotations

from dataclasses import dataclass

from pto_inductor.scheduler.design import Design
from pto_inductor.templates.tree import Code


@dataclass(frozen=True)
class Link:
    """The two counters between a stage and the next: of slots that are ready, and of those that are free."""

    producer: int
    to_vector: bool
    slots: int
    writing_pipe: str
    reading_pipe: str
    freeing_pipe: str  # the consumer's last to touch the slot
    name: str = ""  # of one that stages use for each chunk of a factor

    def counter(self, ready: bool) -> str:
        stem = self.name or f"STAGE_{self.producer + 1}"
        return f"{stem}_{'READY' if ready else 'FREE'}"

    def event(self, code: Code, action: str, producing: bool) -> None:
        ready = (action == "set") == producing
        pipe = self.writing_pipe if producing else self.reading_pipe if ready else self.freeing_pipe
        code.call(f"pl.system.{action}_cross_core", pipe=f"pl.PipeType.{pipe}", event_id=self.counter(ready))


def feed_link(design: Design, buffer: str) -> Link:
    name = buffer.removesuffix("_l1").upper()
    return Link(-1, False, design.buffers[buffer].slots, "MTE3", "MTE1", "MTE1", name)
