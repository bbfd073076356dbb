"""Keeps what was fused in a large graph in the disk cache, for a process that loads the same trace."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Callable, Hashable
from typing import Any

from torch import fx

from pto_inductor import cache
from pto_inductor.lowering.graph import Graph
from pto_inductor.scheduler.recognition.sweep import Grouping

TRACE_DIGEST = (
    "pto_trace"  # in a module's `meta`: it stands for the graph, our code, the options and the machine
)
FEWEST_VALUES = 500  # a smaller graph is grouped in about a tenth of a second


def remembered(graph: Graph, bucket: Hashable, group: Callable[[], Grouping]) -> Grouping:
    """What `group` gave for this graph and bucket in an earlier process, or else what it gives now."""
    if TRACE_DIGEST not in graph.module.meta or len(graph.values) < FEWEST_VALUES:
        return group()
    name = cache.digest(graph.module.meta[TRACE_DIGEST], _numbering(graph), repr(bucket)) + ".bin"
    parts = [graph, *graph.position, *graph.values]
    try:
        return _Unpickler(zlib.decompress(cache.read(cache.GROUPINGS, name) or b""), parts).load()
    except zlib.error:  # missing, or damaged: compression brings a checksum
        grouping = group()
    written = io.BytesIO()
    try:
        _Pickler(written, parts).dump(grouping)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return grouping
    cache.write(cache.GROUPINGS, name, zlib.compress(written.getvalue(), 1))
    return grouping


def _numbering(graph: Graph) -> str:
    """An entry names nodes and values by their places, so it holds only where they have the same ones."""
    values = [
        (type(value).__name__, graph.position[value.origin], [each.order for each in value.sources])
        for value in graph.values
    ]
    return repr([[node.name for node in graph.position], values])


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, parts: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(part): place for place, part in enumerate(parts)}

    def persistent_id(self, part: Any) -> int | None:
        place = self._places.get(id(part))
        if place is None and isinstance(part, fx.Node):
            raise pickle.PicklingError("a node is not of this graph")
        return place


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts = parts

    def persistent_load(self, place: int) -> Any:
        return self._parts[place]
