"""Torch's MX matmuls, written out as codes times powers of two. Recognition gives those to the cube."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pto_inductor.lowering.dtypes import FP8S, KERNEL_FLOATS, POWER_OF_TWO
from pto_inductor.torch_private import statically_known_true

_FP4_PAIR = torch.float4_e2m1fn_x2
_GROUP = 32
_BY_GROUPS, _SWIZZLED = 3, 1  # in `torch.nn.functional.ScalingType` and `SwizzleType`


def scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Any:
    """It names no layout. Torch's own is swizzled, but a device with a kernel of its own may have another."""
    if scale_result is not None or left.device.type not in ("cpu", "meta"):
        return NotImplemented
    return _written_out(left, right, left_scales, right_scales, bias, out_dtype)


def scaled_mm_by_recipe(
    left: Tensor,
    right: Tensor,
    left_scales: Sequence[Tensor],
    left_recipes: Sequence[int],
    left_swizzles: Sequence[int],
    right_scales: Sequence[Tensor],
    right_recipes: Sequence[int],
    right_swizzles: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Any:
    kinds = [*left_recipes, *right_recipes, *left_swizzles, *right_swizzles]
    if kinds != [_BY_GROUPS, _BY_GROUPS, _SWIZZLED, _SWIZZLED] or contraction_dim:
        return NotImplemented
    return _written_out(left, right, left_scales[0], right_scales[0], bias, out_dtype)


def _written_out(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype | None,
) -> Any:
    types = {left.dtype, right.dtype}
    if dtype not in KERNEL_FLOATS or not (types <= set(FP8S) or types == {_FP4_PAIR}):
        return NotImplemented
    depth = left.shape[1] * (2 if left.dtype == _FP4_PAIR else 1)
    for rows, scales in (left.shape[0], left_scales), (right.shape[1], right_scales):
        padded = (rows + 127) // 128 * 128 * ((depth // _GROUP + 3) // 4 * 4)
        if (
            scales.dtype != POWER_OF_TWO
            or depth % _GROUP
            or not statically_known_true(scales.numel() == padded)
        ):
            return NotImplemented
    wide = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    x, weight = (_widened(*each).to(wide) for each in ((left, left_scales), (right.T, right_scales)))
    return F.linear(x, weight, None if bias is None else bias.to(wide)).to(dtype)


def _widened(codes: Tensor, scales: Tensor) -> Tensor:
    """The scales come in swizzled blocks of 128 rows by 4, so a copy puts them in order."""
    values = _from_fp4(codes.view(torch.uint8)) if codes.dtype == _FP4_PAIR else codes.bfloat16()
    rows, groups = values.shape[0], values.shape[1] // _GROUP
    blocks = scales.reshape(-1, (groups + 3) // 4, 32, 4, 4).permute(0, 3, 2, 1, 4)
    in_order = blocks.flatten(3).flatten(0, 2)[:rows, :groups, None]
    return (values.unflatten(1, (-1, _GROUP)) * in_order.bfloat16()).flatten(1)


def _from_fp4(pairs: Tensor) -> Tensor:
    """A sign, and three bits for 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).to(torch.int8)
    size = codes & 7
    halves = torch.where(size < 5, size, torch.where(size < 7, size * 2 - 4, 12))
    return torch.where(codes < 8, halves, -halves).bfloat16() * 0.5
