"""The few ATen ops that are taken apart before lowering. The rest stay whole, as ATen runs them best.

A decomposition that returns `NotImplemented` leaves its op as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pto_inductor.lowering import microscaled
from pto_inductor.lowering.attention import (
    can_write_out,
    laid_out,
    masked_scores,
    memory_order,
    repeat_heads,
    scale_of,
    softmax_in_steps,
)
from pto_inductor.lowering.rules.losses import MEAN, NO_REDUCTION
from pto_inductor.torch_private import statically_known_true

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _decomposes(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: DECOMPOSITIONS.setdefault(op, function)


# The decompositions here run below autograd, out of the reach of `composites.py`. On a device with its own
# kernels for them, the composite ops that they call would stay whole.
for _op in (
    aten.matmul.default,
    aten.linear.default,
    aten.softmax.int,
    aten.layer_norm.default,
    aten.contiguous.default,
    aten.isfinite.default,
    aten.isclose.default,
):
    DECOMPOSITIONS[_op] = _op.decompose


# Constants shaped after a tensor would have that tensor stored, though they read none of it.


@_decomposes(aten.new_full.default)
def _new_full(
    like: Tensor, shape: Sequence[int], fill: Any, *, dtype: Any = None, device: Any = None, **rest: Any
) -> Any:
    if (
        like.layout != torch.strided
        or rest.get("pin_memory")
        or rest.get("layout") not in (None, torch.strided)
    ):
        return NotImplemented
    return torch.full(shape, fill, dtype=dtype or like.dtype, device=device or like.device)


@_decomposes(aten.full_like.default)
def _full_like(like: Tensor, fill: Any, *, memory_format: Any = None, **options: Any) -> Any:
    if (
        like.layout != torch.strided
        or memory_format not in (None, torch.preserve_format)
        or not like.is_contiguous()
    ):
        return NotImplemented
    return _new_full(like, like.shape, fill, **options)


for _word, _fill in ("zeros", 0), ("ones", 1):
    DECOMPOSITIONS[getattr(aten, f"new_{_word}").default] = functools.partial(_new_full, fill=_fill)
    DECOMPOSITIONS[getattr(aten, f"{_word}_like").default] = functools.partial(_full_like, fill=_fill)


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """ATen draws the mask, on a CPU just as eager does, and kernels apply it.

    torch_npu's op must never stay: its mask is packed in bits, whatever the traced shape says.
    """
    is_wanted = x.device.type == "npu" or (x.is_cpu and x.is_contiguous())
    if train is False or not is_wanted or not 0 < p < 1:
        return NotImplemented
    kept = aten.bernoulli.p(torch.empty(x.shape, dtype=torch.bool, device=x.device), 1 - p)
    return x * kept * (1 / (1 - p)), kept


@_decomposes(aten.native_dropout_backward.default)
def _dropout_backward(gradient: Tensor, kept: Tensor, scale: float) -> Any:
    """torch_npu's op takes only its own packed mask."""
    return gradient * kept * scale if gradient.device.type == "npu" else NotImplemented


@_decomposes(aten.glu.default)
def _glu(x: Tensor, dim: int = -1) -> Any:
    if not x.is_contiguous():
        return NotImplemented
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * torch.sigmoid(x.narrow(dim, half, half))


# The loss of each row can be fused with its logits. What joins the rows is small, and is left to ATen.


def _row_weights(labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counted = labels != ignored
    return counted if weight is None else torch.where(counted, weight[torch.where(counted, labels, 0)], 0)


def _is_plain_loss(x: Tensor, labels: Tensor, weight: Tensor | None) -> bool:
    has_types = labels.dtype == torch.int64 and (weight is None or weight.dtype == x.dtype)
    return x.dim() == 2 and can_write_out(x) and has_types


@_decomposes(aten.nll_loss_forward.default)
def _nll_loss(x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if not _is_plain_loss(x, labels, weight) or (reduction == NO_REDUCTION and weight is None):
        return NotImplemented
    losses = aten.nll_loss_forward(x, labels, None, NO_REDUCTION, ignored)[0]
    weights = _row_weights(labels, weight, ignored)
    if weight is not None:
        losses = losses * weights
    if reduction == NO_REDUCTION:
        return losses, x.new_zeros(())
    loss, total = losses.sum(dtype=torch.float32), weights.sum(dtype=torch.float32)
    return (loss / total if reduction == MEAN else loss).to(x.dtype), total.to(x.dtype)


@_decomposes(aten.nll_loss_backward.default)
def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Any:
    if not _is_plain_loss(x, labels, weight):
        return NotImplemented
    gradient = -gradient / total if reduction == MEAN else -gradient
    if weight is not None:
        gradient = gradient * _row_weights(labels, weight, ignored)
    per_row = torch.where(labels != ignored, gradient, 0)[:, None]
    return torch.where(torch.arange(x.shape[1], device=x.device) == labels[:, None], per_row, 0)


# SDPA calls that Dynamo's graph does not show: inside `nn.MultiheadAttention`, or on DTensors.


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p or not can_write_out(query) or not can_write_out(key):
        return NotImplemented
    key, value = (repeat_heads(each.float(), query.shape[1]) for each in (key, value))
    weights, largest, total = softmax_in_steps(masked_scores(query.float(), key, attn_mask, is_causal, scale))
    out = laid_out((weights @ value).to(query.dtype), memory_order(torch.empty_like(query)))
    logsumexp = torch.where(largest == -math.inf, 0, largest + total.log())
    return out, laid_out(logsumexp.squeeze(-1), (0, 2, 1))


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _cpu_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p or not can_write_out(query) or not can_write_out(key):
        return NotImplemented
    heads, groups = query.shape[1], key.shape[1]
    delta = (gradient.float() * out).sum(-1, keepdim=True)
    q, g = query.float(), gradient.float()
    k, v = repeat_heads(key.float(), heads), repeat_heads(value.float(), heads)
    weights = torch.exp(masked_scores(q, k, attn_mask, is_causal, scale) - logsumexp[..., None])
    slopes = (weights * (g @ v.mT - delta) * scale_of(query, scale)).flatten(0, 1)
    q, k, g, weights = (each.flatten(0, 1) for each in (q, k, g, weights))
    results = [each.unflatten(0, query.shape[:2]) for each in (slopes @ k, slopes.mT @ q, weights.mT @ g)]
    if not statically_known_true(heads == groups):
        results[1:] = [each.unflatten(1, (groups, heads // groups)).sum(2) for each in results[1:]]
    return tuple(laid_out(each.to(query.dtype), (0, 2, 1, 3)) for each in results)


# The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which arrive as one op each.

KEY_PADDING_MASK = 1


@_decomposes(aten._native_multi_head_attention.default)
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if not can_write_out(query):
        return NotImplemented
    if query is key and key is value:
        projected = F.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (each.unflatten(-1, (heads, width // heads)).transpose(1, 2) for each in projected)
    if mask is not None:
        mask = ~mask.bool()  # these paths read any mask as truth values
        if mask_type == KEY_PADDING_MASK and mask.dim() == 2:
            mask = mask[:, None, None]
    weights = masked_scores(q, k, mask, False, None).softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return out, out.new_empty(0)
    return out, weights.mean(1) if average_weights else weights


@_decomposes(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    if not can_write_out(x):
        return NotImplemented
    projections, (use_gelu, norm_first, eps), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *linears[:2])), *linears[2:])

    for block, (weight, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x


_OF_ATTENTION = (_cpu_attention, _cpu_attention_backward, _multi_head_attention, _encoder_layer)
WITH_ATTENTION_WHOLE = {op: parts for op, parts in DECOMPOSITIONS.items() if parts not in _OF_ATTENTION}


DECOMPOSITIONS[aten._scaled_mm.default] = microscaled.scaled_mm
if hasattr(aten, "_scaled_mm_v2"):
    DECOMPOSITIONS[aten._scaled_mm_v2.default] = microscaled.scaled_mm_by_recipe
