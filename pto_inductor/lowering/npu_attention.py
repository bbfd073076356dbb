"""Reads a direct call of `torch_npu.npu_fusion_attention` as SDPA, where the two mean the same."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from pto_inductor.lowering.attention import can_write_out, written_out_sdpa

_NAMES = {
    f"npu.npu_fusion_attention{version}{overload}" for version in ("", "_v3") for overload in ("", ".default")
}
_UNLIMITED = 2**31 - 1
_CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT = 2, 3

# The leading parameters, in the op's order and spelling. Any later one leaves the op as it is.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        ("query", "key", "value", "head_num", "input_layout", "pse", "padding_mask", "atten_mask")
    ),
    "scale": 1.0,
    "keep_prob": 1.0,
    "pre_tockens": _UNLIMITED,
    "next_tockens": _UNLIMITED,
    "inner_precise": 0,
    **dict.fromkeys(("prefix", "actual_seq_qlen", "actual_seq_kvlen")),
    "sparse_mode": 0,
}
_UNDERSTOOD = {"query", "key", "value", "head_num", "input_layout", "atten_mask", "scale", "sparse_mode"}


def replace_npu_attention(node: fx.Node) -> bool:
    """Rewrites a node of Dynamo's graph, if it is such a call and only its first result is used."""
    if (
        str(node.target) not in _NAMES
        or len(node.args) > len(_DEFAULTS)
        or not set(node.kwargs) <= set(_DEFAULTS)
    ):
        return False
    given = _DEFAULTS | dict(zip(_DEFAULTS, node.args, strict=False)) | dict(node.kwargs)
    result = node.meta["example_value"][0]
    if (
        any(given[name] != default for name, default in _DEFAULTS.items() if name not in _UNDERSTOOD)
        or given["input_layout"] not in ("BNSD", "BSND")
        or given["sparse_mode"] not in (0, 1, _CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT)
        or not can_write_out(result)
        or any(
            user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users
        )
    ):
        return False
    node.target, node.args = _attention, ()
    node.kwargs = {name: given[name] for name in _UNDERSTOOD - {"head_num"}} | {"dtype": result.dtype}
    return True


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    input_layout: str,
    atten_mask: Tensor | None,
    scale: float,
    sparse_mode: int,
    dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    order = (0, 1, 2, 3) if input_layout == "BNSD" else (0, 2, 1, 3)
    query, key, value = (each.permute(order) for each in (query, key, value))
    if atten_mask is None:
        kept = None
    elif sparse_mode in (
        _CAUSAL_FROM_TOP_LEFT,
        _CAUSAL_FROM_BOTTOM_RIGHT,
    ):  # the mask is only a fixed triangle
        queries, keys = (torch.arange(each.shape[2], device=query.device) for each in (query, key))
        lead = key.shape[2] - query.shape[2] if sparse_mode == _CAUSAL_FROM_BOTTOM_RIGHT else 0
        kept = keys <= queries[:, None] + lead
    else:
        kept = ~atten_mask.bool()
    out = written_out_sdpa(query, key, value, kept, scale=scale, enable_gqa=True, dtype=dtype, order=order)
    return out.permute(order), *[None] * 6
