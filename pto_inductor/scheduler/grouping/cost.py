"""Rough estimates of whether a kernel beats the ATen ops that it would replace."""

from __future__ import annotations

import math

import torch
from torch import fx

from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_alias, op_name
from pto_inductor.lowering.values import Matmul, Pick, Pointwise, Reduce, Value, is_copy
from pto_inductor.scheduler.grouping import processor
from pto_inductor.scheduler.grouping.kernel import Argument, Kernel
from pto_inductor.scheduler.grouping.region import Cut, Declined, Region

# The host's figures, to within a factor of two or so.
ATEN_CALL_US = 4
LAUNCH_US = 20
BYTES_PER_US = 10_000
WORTH_A_BUILD_US = 10  # a kernel takes about a second to build, so it must save this much on each call
FEW_ROWS = 16  # with fewer, packing the weights takes longer than multiplying by them
CACHED_WEIGHT_BYTES = 2**18
LARGE_MATMUL = 2**24  # multiply-adds. From here on, a tenth of their time is more than a launch takes
DEEP_MATMUL = 256
ROW_PASS_IN_PACKS = 2  # one more pass over an element of the result takes as long as packing two weights

NARROW_CHAIN, WIDEST_CHAIN = 128, 512
SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "logsumexp"})


class Apart(Cut):
    """A matmul is better left out of this kernel, but may have one of its own."""


def require_something_to_fuse(region: Region, graph: Graph, on_cpu: bool) -> None:
    if on_cpu and any(_beats_aten(each, graph) for each in region.ordered(Matmul)):
        return
    if all(each.numel == 1 and not isinstance(each, Reduce | Pick | Matmul) for each in region.members):
        raise Declined("it is arithmetic on single numbers")
    if not any(isinstance(each, Pointwise | Reduce | Pick) and not is_copy(each) for each in region.members):
        is_matmul = isinstance(region.roots[0], Matmul)
        raise Declined("a matmul with nothing to fuse" if is_matmul else "a copy with nothing to fuse")


def require_worthwhile_chain(kernel: Kernel, graph: Graph) -> None:
    """Two matmuls share a kernel if the tiles of both fit the chip, and what lies between them is large."""
    query, _, value = (_shape(each, graph) for each in kernel.arguments[:3])
    widest, between = max(query[-1], value[-1]), value[-2]
    if widest > NARROW_CHAIN and (widest > WIDEST_CHAIN or between < 4 * widest):
        raise Declined("storing its factor costs less than a kernel for both matmuls would lose")


def require_gain_on_cpu(kernel: Kernel, region: Region, graph: Graph) -> None:
    """Raises `Cut` for a matmul that ATen does better, and `Declined` where the whole kernel would lose."""
    nodes = [node for node in dict.fromkeys(each.origin for each in region.owned) if not is_alias(node)]
    if any(op_name(node) in SOFTMAXES for node in nodes):
        return
    matmuls = region.ordered(Matmul)
    if matmuls:
        _require_matmul_gain(kernel, region, matmuls, graph)
        return
    in_aten = sum(ATEN_CALL_US + _bytes_moved(node, graph) / BYTES_PER_US for node in nodes)
    moved = sum(_bytes(result.value, graph) * (3 if result.scatter else 1) for result in kernel.results)
    for value, copied in {each.window.value: each.packed_shape for each in kernel.arguments}.items():
        largest = max(
            math.prod(_shape(each, graph)) for each in kernel.arguments if each.window.value is value
        )
        moved += min(largest * value.dtype.itemsize, _bytes(value, graph)) * (3 if copied else 1)
    if in_aten - (LAUNCH_US + moved / BYTES_PER_US) < WORTH_A_BUILD_US:
        several = "these ops are too small for a kernel to save time on the CPU"
        raise Declined(
            several if len(nodes) > 1 else "one op with nothing to fuse: ATen does it as fast on the CPU"
        )


def _require_matmul_gain(kernel: Kernel, region: Region, matmuls: list[Matmul], graph: Graph) -> None:
    origins = {each.origin for each in matmuls}
    epilogue = [
        each for each in region.owned if isinstance(each, Pointwise | Reduce | Pick) and not is_copy(each)
    ]
    if processor.has_matrix_instructions(_factor_type(matmuls[0])) and _is_deep(matmuls[0], graph):
        raise Cut(matmuls[0], "ATen multiplies this type with instructions that the cpu target does not use")
    if all(each.origin in origins for each in epilogue) and not _beats_aten(matmuls[0], graph):
        raise Cut(
            matmuls[0], "a matmul with nothing to fuse but its bias, which ATen adds as fast on the CPU"
        )
    left, right = kernel.arguments[:2]
    rows, columns = _shape(left, graph)[-2], _shape(right, graph)[-1]
    larger = max(_bytes(each.window.value, graph) for each in (left, right))
    if min(rows, columns) < FEW_ROWS and larger > CACHED_WEIGHT_BYTES:
        raise Cut(matmuls[0], f"a matmul of under {FEW_ROWS} rows is faster in ATen on the CPU")
    # With a reduction, threads share out only rows, and each packs all the weights for its few.
    repacked = (torch.get_num_threads() - 1) * _shape(right, graph)[-2]
    reduces = any(isinstance(each, Reduce) for each in epilogue)
    if reduces and larger > CACHED_WEIGHT_BYTES and repacked > ROW_PASS_IN_PACKS * rows:
        raise Apart(matmuls[0], "it has too few rows to share out among the threads")


def _beats_aten(matmul: Matmul, graph: Graph) -> bool:
    """Whether a kernel is faster even at the bare matmul."""
    return _is_large(matmul, graph) and processor.has_slow_aten_matmul(_factor_type(matmul))


def _is_large(matmul: Matmul, graph: Graph) -> bool:
    *batch, rows, columns = map(graph.hint, matmul.shape)
    depth = graph.hint(matmul.sources[0].shape[-1])
    return min(rows, columns, depth) >= FEW_ROWS and math.prod(batch) * rows * columns * depth >= LARGE_MATMUL


def _is_deep(matmul: Matmul, graph: Graph) -> bool:
    """Whether the arithmetic takes far longer than any pass over the result."""
    depth = graph.hint(matmul.sources[0].shape[-1])
    return depth >= DEEP_MATMUL and graph.hint(matmul.numel) * depth >= 8 * LARGE_MATMUL


def _factor_type(matmul: Matmul) -> torch.dtype:
    return matmul.sources[0].dtype


def _shape(argument: Argument, graph: Graph) -> list[int]:
    return [graph.hint(size) for size in argument.packed_shape or argument.window.shape]


def _bytes(value: Value, graph: Graph) -> int:
    elements = math.prod(
        graph.hint(size) for size, step in zip(value.shape, value.strides, strict=True) if step != 0
    )
    return elements * value.dtype.itemsize


def _bytes_moved(node: fx.Node, graph: Graph) -> int:
    """What an ATen op reads and writes."""
    results = [node] if node in graph.value_of else list(node.users)
    tensors = [
        each for each in (*node.all_input_nodes, *results) if isinstance(each.meta.get("val"), torch.Tensor)
    ]
    return sum(_bytes(graph.value_of[each], graph) for each in tensors)
