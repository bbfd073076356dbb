"""Runs of loops that count through one axis, and how an index steps along them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.indexing import Index, Loop
from pto_inductor.lowering.sizes import Size, plain, product, rounded_up
from pto_inductor.lowering.values import Store, Value
from pto_inductor.scheduler.form import (
    Axis,
)
from pto_inductor.scheduler.recognition.fusion import Window
from pto_inductor.scheduler.recognition.places import Elements, Run
from pto_inductor.scheduler.recognition.reader import Reader


def length(run: Run) -> Size:
    return product(loop.size for loop in run)


def stride(index: Index, run: Run) -> Size | None:
    """The step of an index along a run, or None if it is not even."""
    for outer, inner in itertools.pairwise(run):
        if index.step(outer) != plain(index.step(inner) * inner.size):
            return None
    return index.step(run[-1]) if run else 0


def varies(index: Index, run: Iterable[Loop]) -> bool:
    return not index.loops.isdisjoint(run)


def merge(loops: Iterable[Loop], indices: Sequence[Index]) -> list[Run]:
    """Joins neighbouring loops wherever every index steps through both evenly."""
    runs: list[Run] = []
    for loop in loops:
        if runs and all(stride(index, (runs[-1][-1], loop)) is not None for index in indices):
            runs[-1] += (loop,)
        else:
            runs.append((loop,))
    return runs


def in_memory_order(loops: Iterable[Loop], index: Index, graph: Graph) -> list[Loop]:
    return sorted(loops, key=lambda loop: -graph.hint(index.step(loop)))


def stored_at(reader: Reader, value: Value, loops: Iterable[Loop]) -> Elements | None:
    """Where an output goes, if `loops` compute each of its elements exactly once."""
    places = reader.places_of(value)
    if len(places) != 1:
        return None
    elements = reader.indexed(value, places[0]) if isinstance(value, Store) else Elements.at(value, places[0])
    loops = tuple(loops)
    return elements if elements.index.loops == set(loops) and length(loops) == value.numel else None


@dataclass(frozen=True)
class Along:
    """An axis, and the loops that count through it."""

    axis: Axis
    run: Run


def without_shared(index: Index, run: Run) -> Run:
    """A run, less the inner loops that one element serves."""
    while (
        len(run) > 1
        and run[-1] not in index.loops
        and varies(index, run)
        and not any(varies(each.index, run) for each in index.lookups)
    ):
        run = run[:-1]
    return run


def window_of(elements: Elements, runs: Sequence[Run]) -> Window:
    index, loops = elements.index, [loop for run in runs for loop in run]
    return Window(
        elements.value,
        tuple(rounded_up(loop.size) for loop in loops),
        tuple(map(index.step, loops)),
        index.offset,
    )
