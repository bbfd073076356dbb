"""Reads torch_npu's small fused ops as what they compute, so that they fuse with their neighbours.

This is done in Dynamo's graph, so that their gradients are those of the plain ops. Each computes in fp32 and
gives contiguous results, as the vendor's kernels do. A call that is not understood stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from pto_inductor.lowering.attention import can_write_out
from pto_inductor.torch_private import optimization_hint


def _rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    x = self.float()
    rstd = torch.rsqrt(x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return _like(self, x * rstd * gamma.float()), rstd.detach().contiguous()


def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    total = _like(x1, x1 + x2)
    return *_rms_norm(total, gamma, epsilon), total


def _swiglu(self: Tensor, dim: int = -1) -> Tensor:
    gate, up = self.chunk(2, dim)
    return _like(self, F.silu(gate.float()) * up.float())


def _rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: None = None
) -> Tensor:
    x, cos, sin = (each.to(self.dtype).float() for each in (self, r1, r2))
    first, second = x.chunk(2, -1)
    return _like(self, x * cos + torch.cat([-second, first], -1) * sin)


def _like(operand: Tensor, result: Tensor) -> Tensor:
    return result.to(operand.dtype).contiguous()


# Which calls mean that. Tracing does not check their operands, and plain ops would broadcast what the vendor
# refuses.


def _sizes(tensor: Tensor) -> list[int]:
    return [optimization_hint(size) for size in tensor.shape]


def _is_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> bool:
    return gamma.dim() > 0 and _sizes(self)[-gamma.dim() :] == _sizes(gamma)


def _is_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> bool:
    return (_sizes(x1), x1.dtype) == (_sizes(x2), x2.dtype) and _is_rms_norm(x1, gamma)


def _is_swiglu(self: Tensor, dim: int = -1) -> bool:
    return _sizes(self)[dim] % 2 == 0


def _is_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None
) -> bool:
    *rows, width = _sizes(self)
    *table_rows, table_width = _sizes(r1)
    return (
        rotary_mode == "half"  # no kernel swaps neighbouring elements, so "interleave" would take several
        and rotate is None
        and width == table_width
        and width % 2 == 0
        and _sizes(r1) == _sizes(r2)
        and len(table_rows) == len(rows)
        and all(size in (1, whole) for size, whole in zip(table_rows, rows, strict=True))
    )


_READINGS: dict[str, tuple[Callable[..., bool], Callable[..., Any]]] = {
    "npu.npu_rms_norm": (_is_rms_norm, _rms_norm),
    "npu.npu_add_rms_norm": (_is_add_rms_norm, _add_rms_norm),
    "npu.npu_swiglu": (_is_swiglu, _swiglu),
    "npu.npu_rotary_mul": (_is_rotary_mul, _rotary_mul),
}


def replace_npu_op(node: fx.Node) -> bool:
    """Rewrites a node of Dynamo's graph, if it is such a call."""
    name = str(node.target).removesuffix(".default")
    if name not in _READINGS:
        return False
    applies, plain = _READINGS[name]
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["example_value"])
    tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
    if not all(map(can_write_out, tensors)) or not applies(*args, **kwargs):
        return False
    if plain is _add_rms_norm and node.meta["example_value"][0].requires_grad:
        return False  # torch_npu has no gradient for it, so what a backward pass does is torch's to say
    node.target = plain
    return True
