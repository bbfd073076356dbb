"""What a wrapper calls while it runs, besides kernels and ATen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pto_inductor.lowering import Refusal
from pto_inductor.torch_private import TensorGuards

Sizes = Sequence[int]


class StrideTest:
    """Whether a graph's inputs surely have these strides, in one call. Dynamo may have skipped its guards."""

    def __init__(self, strides: Mapping[int, Sizes]) -> None:
        """They go by the input's place."""
        self._strides = strides
        self._check: Callable[..., bool] | None = None

    def __call__(self, inputs: list[Any]) -> bool:
        tensors = list(map(inputs.__getitem__, self._strides))
        if self._check is None:  # it also answers no to tensors of other kinds than these first ones
            strides = list(map(list, self._strides.values()))
            sizes = [[None] * len(each) for each in strides]
            self._check = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        return self._check(*tensors)


def restrided(tensor: Tensor, strides: Sizes, moved: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
    """A copy is added to `moved`, with the tensor that it must be `put_back` in."""
    if all(
        size == 1 or has == wants
        for size, has, wants in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    if moved is not None:
        moved.append((copy, tensor))
    return copy


def put_back(copy: Tensor, tensor: Tensor) -> Tensor:
    return tensor.copy_(copy)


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
