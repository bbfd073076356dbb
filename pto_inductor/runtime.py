"""What a compiled graph calls while it runs, besides kernels and ATen."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pto_inductor.errors import CapacityError, DeviceError
from pto_inductor.lowering.nodes import display_name, source_line
from pto_inductor.lowering.values import EXACT_INTEGERS
from pto_inductor.options import OptionError
from pto_inductor.report import is_recording, record_fallback
from pto_inductor.scheduler import Unfit
from pto_inductor.scheduler.grouping import Kernel

Sizes = Sequence[int]


def restrided(tensor: Tensor, strides: Sizes) -> Tensor:
    if all(
        size == 1 or has == wants
        for size, has, wants in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def packed(tensor: Tensor, dtype: torch.dtype, shape: Sizes) -> Tensor:
    """A contiguous copy, in a shape that joins some of the tensor's dimensions."""
    result = tensor.new_empty(shape, dtype=dtype)
    result.view(tensor.shape).copy_(tensor)
    return result


def scattered(output: Tensor, shape: Sizes, strides: Sizes, loops: Sizes, steps: Sizes) -> Tensor:
    """Copies a kernel's output to eager's layout, in which the kernel's `loops` take `steps`."""
    result = output.new_empty_strided(shape, strides)
    result.as_strided(loops, steps).copy_(output.view(loops))
    return result


def require_exact(integer: int) -> None:
    if integer >= EXACT_INTEGERS:
        raise Unfit("its index arithmetic passes 2**24, where a kernel's fp32 stops being exact")


def require_labels(labels: Tensor, classes: int, ignored: int | None) -> None:
    if labels.is_meta:
        return
    lowest, highest = (labels if ignored is None else labels.masked_fill(labels == ignored, 0)).aminmax()
    if lowest.item() < 0 or highest.item() >= classes:
        raise Unfit("a label is out of range")


def report_unfused(reasons: Mapping[fx.Node, str], flops: Sizes) -> None:
    for (node, reason), work in zip(reasons.items(), flops, strict=True):
        record_fallback(display_name(node), reason, source_line(node), work)


def describe_failure(error: Exception) -> str:
    return f"pto_inductor failed internally ({type(error).__name__}: {error})"


def warn_of_failure(what: str, error: Exception) -> None:
    advice = 'Pass options={"strict": True} to see the whole error.'
    warnings.warn(
        f"{describe_failure(error)}. {what} runs in ATen instead. {advice}", RuntimeWarning, stacklevel=2
    )


class Unfused:
    """Runs a kernel's original ATen nodes, where its launch raised an error."""

    def __init__(self, kernel: Kernel, module: fx.GraphModule, strict: bool) -> None:
        self._kernel, self._module, self._strict = kernel, module, strict
        self._has_warned = False
        inside = set(kernel.nodes)
        self.inputs = list(
            dict.fromkeys(n for node in kernel.nodes for n in node.all_input_nodes if n not in inside)
        )

    def __call__(self, error: Exception, flops: int, *inputs: Any) -> tuple[Tensor, ...]:
        reason = str(error)
        if not isinstance(error, Unfit):
            if self._strict or isinstance(error, OptionError | CapacityError | DeviceError):
                raise error
            reason = describe_failure(error)
            if not self._has_warned:
                self._has_warned = True
                warn_of_failure(f"The kernel {self._kernel.group.name}", error)
        if is_recording():
            record_fallback(
                self._kernel.group.name, reason, source_line(self._kernel.results[0].value.origin), flops
            )
        return self._subgraph.forward(*inputs)

    @functools.cached_property
    def _subgraph(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(self.inputs)}
        for node in self._kernel.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[each.value.node] for each in self._kernel.results if each.value.node))
        return fx.GraphModule(self._module, graph)
