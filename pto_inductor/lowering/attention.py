"""Writes SDPA and FlexAttention out in plain ops, so that all attention reaches the fusion IR in one form.

This is done in Dynamo's graph, since further down SDPA has become something different on each device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.nodes import op_name
from pto_inductor.torch_private import (
    DisableAutocast,
    TransformGetItemToIndex,
    is_any_autocast_enabled,
    is_traceable_wrapper_subclass,
    optimization_hint,
    safe_softmax,
    statically_known_true,
)

_GRADIENT_ORDERS = {"flashattentionforcpu": (0, 2, 1, 3), "npufusionattention": (0, 1, 2, 3)}


def replace_attention(node: fx.Node) -> bool:
    """Rewrites a node of Dynamo's graph, if it calls SDPA or FlexAttention."""
    if node.target is F.scaled_dot_product_attention:
        replacement: Callable[..., Any] = written_out_sdpa
        result = node.meta.get("example_value")
    elif node.target is torch.ops.higher_order.flex_attention:
        replacement, result = _flex_attention, node.meta.get("example_value", [None])[0]
    else:
        return False
    operands = [each.meta.get("example_value") for each in node.all_input_nodes]
    if result is None or not all(
        can_write_out(each) for each in (result, *operands[:3]) if torch.is_tensor(each)
    ):
        return False
    node.target = replacement
    node.kwargs = {**node.kwargs, "dtype": result.dtype, "order": memory_order(result)}
    if replacement is written_out_sdpa and _gradients_leave_graph(node):
        node.kwargs = {**node.kwargs, "gradient_order": _gradient_order(result)}
    return True


def _gradients_leave_graph(node: fx.Node) -> bool:
    """Whether a caller can see how the gradients of a node's operands are laid out. A matmul hides that."""
    waiting, seen = [node], {node}
    while waiting:
        for source in set(waiting.pop().all_input_nodes) - seen:
            seen.add(source)
            example = source.meta.get("example_value")
            is_ordered = not torch.is_tensor(example) or (example.requires_grad and example.dim() > 1)
            if is_ordered and source.op == "placeholder" and torch.is_tensor(example):
                return True
            if is_ordered and op_name(source) not in ("linear", "matmul", "addmm"):
                waiting.append(source)
    return False


def _gradient_order(result: Tensor) -> tuple[int, ...] | None:
    """How the op that made `result` lays its gradients out. None is the math path, which is like ours."""
    name = result.grad_fn.name().lower().replace("_", "") if result.grad_fn else ""
    return next((order for op, order in _GRADIENT_ORDERS.items() if op in name), None)


def can_write_out(tensor: Tensor) -> bool:
    """Subclasses such as DTensor have their own rules for SDPA, and what cannot fuse is best left whole."""
    is_plain = not is_traceable_wrapper_subclass(tensor) and not tensor.is_nested
    has_kernel_type = tensor.dtype in (*KERNEL_FLOATS, torch.bool)
    return is_plain and has_kernel_type and not any(statically_known_true(size == 0) for size in tensor.shape)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """A tensor's dimensions, outermost in memory first."""
    strides = [optimization_hint(stride) for stride in tensor.stride()]
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(*order).contiguous().permute(*(order.index(dim) for dim in range(len(order))))


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, once for each query head. Kernels see through this, and copy nothing."""
    *batch, groups, length, width = tensor.shape
    if statically_known_true(groups == heads):
        return tensor
    grouped = tensor.unsqueeze(-3).expand(*batch, groups, heads // groups, length, width)
    return grouped.reshape(*batch, heads, length, width)


def scale_of(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def masked_scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = (query @ key.mT) * scale_of(query, scale)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        queries, keys = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(keys <= queries[:, None], scores, -math.inf)
    return scores


def written_out_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dtype: torch.dtype,
    order: Sequence[int],
    gradient_order: Sequence[int] | None = None,
) -> Tensor:
    if gradient_order:
        query, key, value = (_with_gradient_in(gradient_order, each) for each in (query, key, value))
    # `dtype` already holds what autocast chose. The ops are in fp32 so that they are right unfused, too.
    if attn_mask is not None and attn_mask.is_floating_point() and is_any_autocast_enabled():
        attn_mask = attn_mask.to(dtype)
    with DisableAutocast():
        query, key, value = (each.to(dtype).float() for each in (query, key, value))
        if enable_gqa:
            key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])
        weights = safe_softmax(masked_scores(query, key, attn_mask, is_causal, scale), -1)
        if dropout_p > 0:
            weights = F.dropout(weights, dropout_p)
        return laid_out((weights @ value).to(dtype), order)


def _with_gradient_in(order: Sequence[int], tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)  # so that the hook misses the gradients from its other uses
        tensor.register_hook(lambda gradient: laid_out(gradient, order))
    return tensor


def hidden_sdpa(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For a device's own SDPA, where Dynamo's graph does not show the call: in `nn.MultiheadAttention`."""
    if not can_write_out(query):
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(query, *args, **kwargs)
    return written_out_sdpa(query, *args, **kwargs, dtype=query.dtype, order=range(query.dim()))


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
    *,
    dtype: torch.dtype,
    order: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    with DisableAutocast():
        query, key, value = (each.to(dtype).float() for each in (query, key, value))
        key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
        scores = masked_scores(query, key, None, False, scale)
        indices = [torch.arange(size, device=query.device) for size in scores.shape]
        with TransformGetItemToIndex():
            kept = _over_scores(lambda *at: block_mask[-1](*at, *mask_captures), ())(*indices)
            scores = _over_scores(lambda *at: score_mod(*at, *score_captures), (0,))(scores, *indices)
        weights, largest, total = softmax_in_steps(torch.where(kept, scores.float(), -math.inf))
        out = laid_out((weights @ value).to(dtype), order)
        logsumexp = torch.where(largest == -math.inf, largest, largest + total.log())
        return out, logsumexp.squeeze(-1) / math.log(2), largest.squeeze(-1) / math.log(2)


def _over_scores(function: Callable[..., Tensor], leading: tuple[int, ...]) -> Callable[..., Tensor]:
    """Maps a function of one score's four indices over all of them."""
    for dim in reversed(range(4)):
        function = torch.vmap(function, (*leading, *(0 if each == dim else None for each in range(4))))
    return function


def softmax_in_steps(scores: Any, zero_masked_rows: bool = True) -> tuple[Any, Any, Any]:
    """A softmax, with its rows' maxima and sums, from which a backward pass can have it again."""
    largest = torch.amax(scores, -1, keepdim=True)
    exponentials = torch.exp(scores - largest)
    total = torch.sum(exponentials, -1, keepdim=True)
    weights = exponentials / total
    return torch.where(largest == -math.inf, 0, weights) if zero_masked_rows else weights, largest, total
