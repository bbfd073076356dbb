"""Makes a vector kernel the prologue of the matmul kernel that alone reads its result."""

from __future__ import annotations

import dataclasses
from collections import Counter

from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.groups import RowGroup
from pto_inductor.lowering.nodes import is_alias
from pto_inductor.lowering.sizes import Size, contiguous_strides
from pto_inductor.options import Options
from pto_inductor.scheduler.grouping.kernel import Argument, Kernel
from pto_inductor.scheduler.grouping.sweep import Grouping
from pto_inductor.scheduler.prologues import Shapes, is_faster_joined, with_prologue
from pto_inductor.scheduler.sizes import matmuls


def join_prologues(grouping: Grouping, options: Options, for_chip: bool) -> None:
    graph, kernels = grouping.graph, dict.fromkeys(grouping.kernels.values())
    inputs = [kernel.inputs for kernel in kernels] + [node.all_input_nodes for node in grouping.unfused]
    readers = Counter(base for nodes in inputs for base in {_views(node)[-1] for node in nodes})
    for consumer in kernels:
        group = consumer.group
        if not isinstance(group, RowGroup) or not (products := matmuls(group)):
            continue
        left = consumer.arguments[group.operands.index(products[0].detail[0])]
        base = _base(left)
        producer = grouping.kernels.get(graph.value_of[base]) if base and readers[base] == 1 else None
        joined = producer and _join(producer, consumer, left, graph)
        if producer and joined:
            whole, *parts = (_sized(each, graph) for each in (joined, producer, consumer))
            if is_faster_joined(whole, parts, options, for_chip):
                del grouping.kernels[producer.results[0].value]
                grouping.kernels.update((result.value, joined) for result in joined.results)


def _join(producer: Kernel, consumer: Kernel, left: Argument, graph: Graph) -> Kernel | None:
    if not isinstance(producer.group, RowGroup) or not isinstance(consumer.group, RowGroup):
        return None
    others = [each for each in consumer.arguments if each is not left]
    group = with_prologue(producer.group, consumer.group)
    if group is None or not _is_the_output(left, producer) or _base(left) in map(_base, others):
        return None
    between = (view for node in consumer.inputs for view in _views(node) if _views(node)[-1] is _base(left))
    nodes = sorted({*producer.nodes, *between, *consumer.nodes}, key=graph.position.__getitem__)
    return dataclasses.replace(
        consumer,
        group=group,
        arguments=(*producer.arguments, *others),
        scalars=(*producer.scalars, *consumer.scalars),
        bounds=(*producer.bounds, *consumer.bounds),
        labels=(*producer.labels, *consumer.labels),
        nodes=tuple(nodes),
        inputs=tuple(node for node in (*producer.inputs, *consumer.inputs) if node not in nodes),
    )


def _is_the_output(left: Argument, producer: Kernel) -> bool:
    """Whether the factor has the very axes that the producer writes, and a K that is known."""
    window = left.window
    written = [
        next((n for n in sizes if n != 1), 1) for sizes in zip(*map(_shape, producer.arguments), strict=True)
    ]
    steps = zip(window.shape, window.strides, contiguous_strides(window.shape), strict=True)
    return (
        left.packed_shape is None
        and list(window.shape) == written
        and isinstance(window.shape[-1], int)
        and all(size == 1 or step == dense for size, step, dense in steps)
        and not (producer.results[0].scatter or producer.group.outputs[0].nesting)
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


def _shape(argument: Argument) -> tuple[Size, ...]:
    return argument.packed_shape or argument.window.shape


def _sized(kernel: Kernel, graph: Graph) -> tuple[RowGroup, Shapes]:
    assert isinstance(kernel.group, RowGroup)
    return kernel.group, [[graph.hint(size) for size in _shape(each)] for each in kernel.arguments]
