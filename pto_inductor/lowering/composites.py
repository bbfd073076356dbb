"""Has every device's composite ops traced as the same plain ops.

Torch takes `matmul` apart into `mm` or `bmm` only where the device has no kernel for it, and torch_npu has
one. Ops whose parts no kernel takes, such as `inverse`, are left to the device.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pto_inductor.lowering.attention import hidden_sdpa
from pto_inductor.torch_private import (
    DispatchKey,
    has_kernel,
    is_contiguous_or_false,
    registered_at,
    traced_as,
)

_FUSED_IN_PARTS = (
    "matmul linear einsum tensordot softmax.int log_softmax.int layer_norm rms_norm dropout log_sigmoid "
    "square cross_entropy_loss nll_loss nll_loss_nd kl_div l1_loss isfinite isclose one_hot "
    "contiguous reshape flatten.using_ints chunk narrow repeat_interleave.self_int type_as to.dtype to.other"
)
_BACKENDS = ("CPU", "PrivateUse1")


def _op(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextlib.contextmanager
def taken_apart(hidden_attention: bool, on_meta: bool) -> Iterator[None]:
    """Only tracing is affected. `hidden_attention` adds the SDPA calls that Dynamo's graph does not show."""
    replacements = {op: op.decompose for op in map(_op, _FUSED_IN_PARTS.split())}
    if hidden_attention:
        replacements[_op("scaled_dot_product_attention")] = hidden_sdpa
    with contextlib.ExitStack() as undo:
        for op, parts in replacements.items():
            for backend in _BACKENDS:
                # The autograd key comes first, so the gradient is that of the parts too.
                if has_kernel(op.name(), backend) or has_kernel(op.name(), f"Autograd{backend}"):
                    undo.enter_context(traced_as(op, f"Autograd{backend}", parts))
        for backend in (*_BACKENDS, "Meta"):
            for loss in map(_op, ("cross_entropy_loss", "nll_loss_nd")):
                by_rows = functools.partial(_loss_by_rows, loss.decompose)
                undo.enter_context(traced_as(loss, f"Autograd{backend}", by_rows))
        for op in _hidden_on_meta() if on_meta else ():
            undo.enter_context(traced_as(op, "AutogradMeta", op.decompose))
        yield


def _loss_by_rows(whole: Any, logits: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Logits that were transposed only to put their classes second are taken as the rows that they are."""
    if logits.dim() < 3 or not is_contiguous_or_false(rows := logits.movedim(1, -1)):
        return whole(logits, target, *args, **kwargs)
    if str(target.shape) != str(rows.shape[:-1]):  # probabilities, or an error that is eager's to raise
        return whole(logits, target, *args, **kwargs)
    loss = whole(rows.flatten(0, -2), target.flatten(), *args, **kwargs)
    return loss.view(target.shape) if loss.dim() else loss


@functools.cache
def _hidden_on_meta() -> list[Any]:
    """Torch's own shape functions hide these ops' parts on `meta`, and so their gradients."""
    names = [name for name in registered_at("CompositeImplicitAutograd") if name.startswith("aten::")]
    ops = [_op(name.removeprefix("aten::")) for name in names if not has_kernel(name, "Autograd")]
    return [op for op in ops if op.has_kernel_for_dispatch_key(DispatchKey.Meta)]
