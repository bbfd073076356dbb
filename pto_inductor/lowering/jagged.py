"""Reads SDPA on jagged nested tensors as dense attention over the packed tokens, with a mask of documents.

Off CUDA, torch's own implementation reads the offsets back to the host, and Dynamo would end its graph there.
So while Dynamo traces for our backend, and only then, this one stands in for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from pto_inductor.lowering.attention import written_out_sdpa
from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.torch_private import (
    backend_being_traced_for,
    divert_jagged_sdpa,
    nested_like,
    optimization_hint,
)

_TOKENS = 2  # the ragged dimension of [batch, heads, tokens, width]


def let_dynamo_trace(backend: Callable[..., Any]) -> None:
    """From now on, such calls reach `backend` inside its graphs."""

    def choose(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # Dynamo calls this on fake tensors. It reads the code itself only once it has given up on the call.
        is_ours = not torch.compiler.is_dynamo_compiling() and backend_being_traced_for() is backend
        stands_in = is_ours and _is_packed(*args, **kwargs)
        return (scaled_dot_product_attention if stands_in else original)(*args, **kwargs)

    divert_jagged_sdpa(choose)


def adopt_jagged_attention(node: fx.Node) -> None:
    """Makes a node of Dynamo's graph call what it was traced with, if it is such a call."""
    if node.target is F.scaled_dot_product_attention:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("example_value"))
        if _is_packed(*args, **kwargs):
            node.target = scaled_dot_product_attention


def replace_jagged_attention(node: fx.Node) -> bool:
    """Writes an adopted call out in plain ops."""
    if node.target is not scaled_dot_product_attention:
        return False
    node.target, node.kwargs = _written_out, {**node.kwargs, "dtype": node.meta["example_value"].dtype}
    return True


def _is_packed(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> bool:
    return (
        attn_mask is None
        and all(map(_holds_documents, (query, key, value)))
        and optimization_hint(query.shape[0]) == optimization_hint(key.shape[0])
        and _share_offsets(key, value)
    )


def _holds_documents(tensor: Any) -> bool:
    """Whether it has heads, and sequences that follow one another with no gaps."""
    return (
        getattr(tensor, "layout", None) == torch.jagged
        and tensor.dtype in KERNEL_FLOATS
        and tensor.dim() == 4
        and isinstance(tensor.shape[_TOKENS], torch.SymInt)
        and tensor.shape[_TOKENS].node.is_nested_int()
        and tensor.lengths() is None
    )


def _share_offsets(one: Tensor, other: Tensor) -> bool:
    """A ragged size is a symbol that stands for the offsets. Comparing two would be traced as an op."""
    return str(one.shape[_TOKENS]) == str(other.shape[_TOKENS])


@torch.compiler.allow_in_graph
def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    """By the device's own SDPA, which is what runs where our kernel is refused."""
    return _over_packed(F.scaled_dot_product_attention, *args, **kwargs)


def _written_out(*args: Any, dtype: torch.dtype, **kwargs: Any) -> Tensor:
    return _over_packed(functools.partial(written_out_sdpa, dtype=dtype, order=(0, 2, 1, 3)), *args, **kwargs)


def _over_packed(
    attend: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Tensor:
    packed = [each.values().unsqueeze(0) for each in (query, key, value)]
    queries, query_documents = _tokens(packed[0], query.offsets())
    if _share_offsets(query, key):
        keys, key_documents = queries, query_documents
    else:
        keys, key_documents = _tokens(packed[1], key.offsets())
        # Each document's triangle starts at its own first query and key.
        queries = queries - query.offsets()[query_documents - 1]
        keys = keys - key.offsets()[key_documents - 1]
    kept = query_documents[:, None] == key_documents
    if is_causal:
        kept = kept & (keys <= queries[:, None])
    out = attend(*packed, kept, dropout_p, **rest)
    return nested_like(out.squeeze(0).transpose(0, 1).contiguous(), query).transpose(1, _TOKENS)


def _tokens(packed: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's place, and its document, from 1. Those ahead of the first offset belong to none."""
    places = torch.arange(packed.shape[_TOKENS], device=packed.device)
    return places, torch.bucketize(places, offsets, right=True)
