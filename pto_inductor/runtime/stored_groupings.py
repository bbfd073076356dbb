"""Keeps what was fused in a large graph in the disk cache, for a process that loads the same trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from torch import fx

from pto_inductor import cache
from pto_inductor.lowering.graph import Graph
from pto_inductor.scheduler.recognition.fusion import Grouping

TRACE_DIGEST = (
    "pto_trace"  # in a module's `meta`: it stands for the graph, our code, the options and the machine
)
FEWEST_VALUES = 500  # a smaller graph is grouped in about a tenth of a second


def remembered(graph: Graph, bucket: Hashable, group: Callable[[], Grouping]) -> Grouping:
    """What `group` gave for this graph and bucket in an earlier process, or else what it gives now."""
    if TRACE_DIGEST not in graph.module.meta or len(graph.values) < FEWEST_VALUES:
        return group()
    key = cache.digest(graph.module.meta[TRACE_DIGEST], _numbering(graph), repr(bucket))
    return cache.remembered(cache.GROUPINGS, key, group, [graph, *graph.position, *graph.values], (fx.Node,))


def _numbering(graph: Graph) -> str:
    """An entry names nodes and values by their places, so it holds only where they have the same ones."""
    values = [
        (type(value).__name__, graph.position[value.origin], [each.order for each in value.sources])
        for value in graph.values
    ]
    return repr([[node.name for node in graph.position], values])
