"""Rules for matmuls of 8-bit factors, with their scales."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import FP8S, INTEGERS, KERNEL_FLOATS, POWER_OF_TWO
from pto_inductor.lowering.expr import Expr, widened
from pto_inductor.lowering.pointwise import converted_to, pointwise
from pto_inductor.lowering.rules.table import Result, rule
from pto_inductor.lowering.sizes import Size, at_most, plain, rounded_up
from pto_inductor.lowering.values import Pointwise, Value, argument, expand, matmul, permute, reindex, reshape

# The rows and the depth that one scale serves, by `torch.nn.functional.ScalingType`. None is all of them.
_RECIPES = {0: (None, None), 1: (1, None), 4: (1, 128), 5: (128, 128)}


@rule("ldexp")
def _ldexp(out: Result, x: Value, exponent: Value) -> Value:
    if x.dtype not in KERNEL_FLOATS or exponent.dtype not in INTEGERS:
        raise Refusal("it is fused only for floats and an exponent of integers")
    formula = Expr("ldexp", torch.float32, (widened(argument(0, x.dtype)), argument(1, exponent.dtype)))
    return Pointwise(out.shape, torch.float32, (expand(x, out.shape), expand(exponent, out.shape)), formula)


@rule("_int_mm")
def _integer_matmul(out: Result, left: Value, right: Value) -> Value:
    return matmul(left, right, torch.int32)


@rule("_weight_int8pack_mm")
def _int8_weights(out: Result, x: Value, weight: Value, scales: Value) -> Value:
    product = matmul(x, permute(converted_to(weight, x.dtype), (1, 0)), torch.float32)
    return pointwise(operator.mul, product, scales)


@rule("_scaled_mm")
def _scaled_matmul(
    out: Result,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    *_: Any,
    **__: Any,
) -> Value:
    """The shapes of its scales say what they are for."""
    if scale_result:
        raise Refusal("a scaled matmul with `scale_result` is not fused")

    if POWER_OF_TWO in (left_scale.dtype, right_scale.dtype):
        raise Refusal("`_scaled_mm` does not say how these MX scales are laid out, as `F.scaled_mm` does")

    def recipe(scale: Value, depth_dim: int, rows: Size) -> int:
        if scale.numel == 1:
            return 0
        if scale.numel == rows and scale.shape[depth_dim] == 1:
            return 1
        return 4 if scale.shape[1 + depth_dim] == rows else 5

    recipes = recipe(left_scale, -1, left.shape[0]), recipe(right_scale, -2, right.shape[1])
    if recipes[1] > 1:
        right_scale = permute(right_scale, (1, 0))
    return _scaled(out, (left, right), (left_scale, right_scale), recipes, bias)


@rule("_scaled_mm_v2")
def _scaled_matmul_by_recipe(
    out: Result,
    left: Value,
    right: Value,
    left_scales: Sequence[Value],
    left_recipes: Sequence[int],
    left_swizzles: Sequence[int],
    right_scales: Sequence[Value],
    right_recipes: Sequence[int],
    right_swizzles: Sequence[int],
    bias: Value | None,
    out_dtype: Any,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Value:
    recipes = (*left_recipes, *right_recipes)
    if (
        len(recipes) != 2
        or not set(recipes) <= set(_RECIPES)
        or contraction_dim
        or any((*left_swizzles, *right_swizzles))
    ):
        raise Refusal("a scaled matmul is fused with one scale for a tensor, a row, or a block")
    # Blocks of 128 by 128 come with their depth first.
    scales = [
        permute(each, (1, 0)) if recipe == 5 else each
        for each, recipe in zip((*left_scales, *right_scales), recipes, strict=True)
    ]
    return _scaled(out, (left, right), scales, recipes, bias)


def _scaled(
    out: Result, factors: Sequence[Value], scales: Sequence[Value], recipes: Sequence[int], bias: Value | None
) -> Value:
    """Scales of blocks are `[rows or columns, depth]`. Those along the depth cannot wait for the sum."""
    if not all(each.dtype in FP8S for each in factors):
        raise Refusal("a scaled matmul is fused only in fp8")
    left, right = factors
    sides, after = [left, permute(right, (1, 0))], []
    is_blocked = any(_RECIPES[each][1] for each in recipes)
    wide = torch.bfloat16 if out.dtype.itemsize < 4 else torch.float32
    for side, (scale, recipe) in enumerate(zip(scales, recipes, strict=True)):
        rows, depth = _RECIPES[recipe]
        if rows and depth:
            sides[side] = pointwise(
                operator.mul, sides[side], _spread(scale, sides[side].shape, (rows, depth))
            )
        else:
            after.append(reshape(scale, (1, scale.numel) if side else (scale.numel, 1)))
        sides[side] = converted_to(sides[side], wide) if is_blocked else sides[side]
    result = matmul(sides[0], permute(sides[1], (1, 0)), torch.float32)
    for scale in after:
        result = pointwise(operator.mul, result, scale)
    return converted_to(pointwise(operator.add, result, bias) if bias else result, out.dtype)


def _spread(scale: Value, shape: Sequence[Size], block: Sequence[int]) -> Value:
    """A scale for each element. The last blocks may be cut off, and the tensor of scales may be padded."""
    counts = [plain(rounded_up(sympy.S(size) / side)) for size, side in zip(shape, block, strict=True)]
    if len(scale.shape) != 2 or not all(map(at_most, counts, scale.shape)):
        raise Refusal("its scales are not known to cover its blocks")
    used = reshape(reindex(scale, counts, [(0, 1, 0), (1, 1, 0)]), (counts[0], 1, counts[1], 1))
    blocks = converted_to(expand(used, (counts[0], block[0], counts[1], block[1])), scale.dtype)
    whole = reshape(blocks, [plain(count * side) for count, side in zip(counts, block, strict=True)])
    return reindex(whole, shape, [(0, 1, 0), (1, 1, 0)])
