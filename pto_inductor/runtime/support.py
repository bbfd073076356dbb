"""What a wrapper calls while it runs, besides kernels and ATen."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pto_inductor.lowering import Refusal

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
