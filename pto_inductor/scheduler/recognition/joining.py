"""Makes a vector kernel the prologue of the matmul kernel that alone reads its result."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter

from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import IN_PLACE, is_alias
from pto_inductor.lowering.sizes import contiguous_strides
from pto_inductor.scheduler.prologues import held_factor, is_faster_joined, with_prologue
from pto_inductor.scheduler.recognition.cost import Costs
from pto_inductor.scheduler.recognition.fusion import Argument, Fusion, Grouping, kernel_position


def join_prologues(grouping: Grouping, costs: Costs) -> None:
    graph, fusions = grouping.graph, dict.fromkeys(grouping.kernels.values())
    inputs = [fusion.inputs for fusion in fusions] + [node.all_input_nodes for node in grouping.unfused]
    readers = Counter(base for nodes in inputs for base in {_views(node)[-1] for node in nodes})
    for consumer in fusions:
        factor = held_factor(consumer.form)
        if factor is None or factor.tables:
            continue
        left = consumer.arguments[consumer.form.operands.index(factor)]
        base = _base(left)
        producer = grouping.kernels.get(graph.value_of[base]) if base and readers[base] == 1 else None
        joined = producer and _join(producer, consumer, left, graph)
        if producer and joined and not _has_write_between(producer, consumer, graph):
            whole, *parts = map(costs.problem, (joined, producer, consumer))
            if is_faster_joined(whole, parts, costs.options, costs.machine):
                del grouping.kernels[producer.results[0].value]
                grouping.kernels.update((result.value, joined) for result in joined.results)


def _has_write_between(producer: Fusion, consumer: Fusion, graph: Graph) -> bool:
    first, last = (kernel_position(each, graph) for each in (producer, consumer))
    return any(IN_PLACE in node.meta for node in itertools.islice(graph.position, first, last + 1))


def _join(producer: Fusion, consumer: Fusion, left: Argument, graph: Graph) -> Fusion | None:
    others = [each for each in consumer.arguments if each is not left]
    form = with_prologue(producer.form, consumer.form)
    if form is None or not _is_the_output(left, producer) or _base(left) in map(_base, others):
        return None
    between = (view for node in consumer.inputs for view in _views(node) if _views(node)[-1] is _base(left))
    nodes = sorted({*producer.nodes, *between, *consumer.nodes}, key=graph.position.__getitem__)
    return dataclasses.replace(
        consumer,
        form=form,
        arguments=(*producer.arguments, *others),
        scalars=(*producer.scalars, *consumer.scalars),
        labels=(*producer.labels, *consumer.labels),
        nodes=tuple(nodes),
        inputs=tuple(node for node in (*producer.inputs, *consumer.inputs) if node not in nodes),
    )


def _is_the_output(left: Argument, producer: Fusion) -> bool:
    """Whether the factor has the very axes that the producer writes, and a K that is known."""
    window = left.window
    given = zip(producer.form.operands, producer.arguments, strict=True)
    sizes = (pair for operand, each in given for pair in zip(operand.dims, each.shape, strict=True))
    lengths = {axis: size for axis, size in sizes if axis and size != 1}
    written = [lengths.get(axis, 1) if axis else 1 for axis in producer.form.outputs[0].dims]
    steps = zip(window.shape, window.strides, contiguous_strides(window.shape), strict=True)
    return (
        left.packed_shape is None
        and list(window.shape) == written
        and isinstance(window.shape[-1], int)
        and all(size == 1 or step == dense for size, step, dense in steps)
        and not (producer.results[0].scatter or producer.form.outputs[0].nesting)
    )


def _views(node: fx.Node) -> list[fx.Node]:
    """`node`, and what it is a view of, down to the stored tensor."""
    chain = [node]
    while is_alias(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _base(argument: Argument) -> fx.Node | None:
    node = argument.window.value.node
    return _views(node)[-1] if node else None
