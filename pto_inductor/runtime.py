"""What a compiled graph calls while it runs, besides kernels and ATen."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pto_inductor.attention_calls import Refused, calls_fused_by, why_whole
from pto_inductor.errors import CapacityError, DeviceError
from pto_inductor.lowering.nodes import display_name, source_line
from pto_inductor.lowering.values import EXACT_INTEGERS
from pto_inductor.options import OptionError
from pto_inductor.report import is_recording, record_fallback
from pto_inductor.scheduler import Unfit
from pto_inductor.scheduler.grouping import Kernel
from pto_inductor.targets.npu import VendorFailure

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
    counted = labels if ignored is None else labels.masked_fill(labels == ignored, 0)
    if not labels.is_cpu:
        # Reading back would stall the device. Its own gather fails on such a label, as its own loss does.
        labels.new_empty(classes, dtype=torch.float16).gather(0, counted.flatten())
        return
    lowest, highest = counted.aminmax()
    if lowest.item() < 0 or highest.item() >= classes:
        raise Unfit("a label is out of range")


def report_unfused(reasons: Mapping[fx.Node, str], flops: Sizes) -> None:
    for (node, reason), work in zip(reasons.items(), flops, strict=True):
        record_fallback(display_name(node), why_whole(node) or reason, source_line(node), work)


class Failures:
    """What one compilation does about a failure: raises it under `strict`, and otherwise warns of it once."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._warned_of: set[Any] = set()

    def excuse(self, error: Exception, outcome: str) -> str:
        """The reason for the report. `outcome` says what happens instead."""
        is_vendors = isinstance(error, VendorFailure)
        if self._strict or (isinstance(error, OptionError | CapacityError | DeviceError) and not is_vendors):
            raise error
        reason = (
            str(error) if is_vendors else f"pto_inductor failed internally ({type(error).__name__}: {error})"
        )
        # Where the vendor's compiler is broken, it fails on every kernel.
        kind = VendorFailure if is_vendors else reason
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            advice = 'Pass options={"strict": True} to see the whole error.'
            warnings.warn(f"{reason}\n{outcome} {advice}", RuntimeWarning, stacklevel=2)
        return reason


class Unfused:
    """Runs a kernel's original ATen nodes, where its launch raised an error."""

    def __init__(self, kernel: Kernel, module: fx.GraphModule, failures: Failures, can_restart: bool) -> None:
        """`can_restart` says that the graph has done nothing so far that must not be done twice."""
        self._kernel, self._module, self._failures, self._can_restart = kernel, module, failures, can_restart
        inside = set(kernel.nodes)
        self.inputs = list(
            dict.fromkeys(n for node in kernel.nodes for n in node.all_input_nodes if n not in inside)
        )

    def __call__(self, error: Exception, flops: int, *inputs: Any) -> tuple[Tensor, ...]:
        is_unfit, name = isinstance(error, Unfit), self._kernel.group.name
        reason = (
            str(error)
            if is_unfit
            else self._failures.excuse(error, f"The kernel {name} runs in ATen instead.")
        )
        if calls := calls_fused_by(self._kernel.nodes):
            refusal = Refused(calls, reason, at_any_size=not is_unfit)
            if self._can_restart:
                raise refusal
            refusal.apply()  # from the next call on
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
