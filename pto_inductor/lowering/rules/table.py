"""The table of rules, and what all of them need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.sizes import Size
from pto_inductor.lowering.values import (
    Value,
)


@dataclass(frozen=True)
class Result:
    """A node's result, as eager gives it."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    offset: Size  # for a view: how far into its source's memory it starts


RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def dims_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """ATen's dimension arguments: they may count from the end, and none means all."""
    given = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return [dim % len(x.shape) for dim in given] if x.shape else []


def require_floats(*values: Value | Result | None) -> None:
    for each in values:
        if each is not None and each.dtype not in KERNEL_FLOATS:
            raise Refusal(f"generated kernels do this only in fp32, fp16 and bf16, not in {each.dtype}")
