"""Tells the parts of a `torch.empty` tensor that nothing has written.

Such a tensor is filled with a mark, which any write replaces, by a kernel or by torch, and which a copy
carries along. So there is no record to keep up to date.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# A NaN as fp16, bf16, fp32 and fp64, and too long to be met by chance.
MARK = np.uint64(0xFFF5_FFD3_FFE9_FFCB)
LARGEST_MARKED = 1 << 30  # bytes. Beyond that, a kernel's test counts on pages that it never touches
_MAKERS = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.empty_permuted,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)


def bytes_of(storage: torch.UntypedStorage) -> np.ndarray:
    """Not `Tensor.numpy()`, which would forbid resizing the caller's tensor ever after."""
    if not storage.nbytes():
        return np.empty(0, np.uint8)
    interface = {
        "data": (storage.data_ptr(), False),
        "shape": (storage.nbytes(),),
        "typestr": "|u1",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage))


def _words(data: np.ndarray) -> np.ndarray:
    whole = len(data) // MARK.itemsize * MARK.itemsize if len(data) <= LARGEST_MARKED else 0
    return data[:whole].view(MARK.dtype)


def marked_words(data: np.ndarray) -> np.ndarray:
    """For each 8 bytes of a storage, whether they still hold the mark."""
    return _words(data) == MARK


class _MarkEmpty(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or func not in _MAKERS or "out" in (kwargs or {}):
            return result
        if type(result) is torch.Tensor and result.is_cpu and result.layout is torch.strided:
            with contextlib.suppress(RuntimeError):  # under `vmap` or `grad`, a tensor has no storage
                _words(bytes_of(result.untyped_storage())).fill(MARK)
        return result


def marking_empty_tensors() -> contextlib.AbstractContextManager[Any]:
    return _MarkEmpty()
