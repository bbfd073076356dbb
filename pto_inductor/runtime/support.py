"""What a wrapper calls while it runs, besides kernels and ATen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.nodes import display_name, source_line
from pto_inductor.report import record_fallback
from pto_inductor.runtime.attention_calls import why_whole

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
        raise Refusal("a label is out of range")


def report_unfused(reasons: Mapping[fx.Node, str], flops: Sizes) -> None:
    for (node, reason), work in zip(reasons.items(), flops, strict=True):
        record_fallback(display_name(node), why_whole(node) or reason, source_line(node), work)
