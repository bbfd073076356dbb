"""Keeps the packed panels of constant weights from call to call. See runtime/frozen.h."""

from __future__ import annotations

import ctypes
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.settings import Unsupported
from pto_inductor.torch_private import version_of

# A panel has a word for each weight. Other sizes of input may cut a weight into other panels.
_MOST_BYTES_A_WEIGHT = 2 * 4


class _Frozen(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_uint64),
        ("end", ctypes.c_uint64),
        ("room", ctypes.c_int64),
        ("buckets", ctypes.c_void_p * 512),
    )


class _Panels:
    """Those of one tensor, as it is now."""

    def __init__(self, tensor: torch.Tensor, runtime: ctypes.CDLL) -> None:
        self.begin, self.version = tensor.data_ptr(), version_of(tensor)
        self.storage = weakref.ref(tensor.untyped_storage())  # another could be given the same address
        frozen = _Frozen(self.begin, self.begin + tensor.nbytes, tensor.numel() * _MOST_BYTES_A_WEIGHT)
        self.address = ctypes.addressof(frozen)
        weakref.finalize(self, runtime.pto_thaw, ctypes.pointer(frozen)).atexit = False


_panels: dict[int, _Panels] = {}  # by the tensor's `id`, since `==` does not compare tensors


def _panels_of(tensor: torch.Tensor, runtime: ctypes.CDLL) -> _Panels:
    found = _panels.get(id(tensor))
    if found is None:
        weakref.finalize(tensor, _panels.pop, id(tensor), None)
    elif found.storage() is not None and (found.begin, found.version) == (
        tensor.data_ptr(),
        version_of(tensor),
    ):
        return found
    found = _panels[id(tensor)] = _Panels(tensor, runtime)
    return found


def with_frozen(function: Callable[..., Any], places: Sequence[int]) -> Callable[..., Any]:
    """Its launches take the dense tensors at these places to be as they were, unless torch saw a change."""
    try:
        runtime = toolchain.find().runtime()
    except Unsupported:  # its first launch will say so
        return function

    def run(*inputs: Any) -> Any:
        panels = sorted([_panels_of(inputs[at], runtime) for at in places], key=operator.attrgetter("begin"))
        addresses = struct.pack(f"={len(panels)}Q", *[each.address for each in panels])
        runtime.pto_freeze(addresses, ctypes.c_int64(len(panels)))
        try:
            return function(*inputs)
        finally:
            runtime.pto_freeze(None, ctypes.c_int64(0))

    return run
