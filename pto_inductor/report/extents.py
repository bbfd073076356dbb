"""The parts of global memory that a step reads or writes, without keeping any tensor alive."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from pto_inductor.torch_private import has_storage

_numbers = itertools.count()
_storages: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


class Extent(NamedTuple):
    storage: int  # a number that no other storage ever gets, on `meta` too
    start: int  # in bytes
    stop: int
    size: float  # how many of the bytes in between are meant

    def limited(self, size: float) -> Extent:
        return self._replace(size=min(self.size, size))


def is_strided(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    return is_plain and has_storage(value)


def span(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
    return (last + 1) * dtype.itemsize if all(shape) else 0


def span_of(tensor: torch.Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else span(tensor.shape, tensor.stride(), tensor.dtype)


def extent_of(tensor: torch.Tensor) -> Extent:
    storage = _storages.setdefault(tensor.untyped_storage(), next(_numbers))
    start, spanned = int(tensor.storage_offset()) * tensor.itemsize, span_of(tensor)
    elements = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return Extent(storage, start, start + spanned, min(spanned, elements * tensor.itemsize))


def merged(extents: Iterable[Extent]) -> dict[int, Extent]:
    """One for each storage. Unequal extents are taken not to overlap, as far as there is room."""
    by_storage = defaultdict(list)
    for extent in dict.fromkeys(extents):
        by_storage[extent.storage].append(extent)
    found = {}
    for storage, parts in by_storage.items():
        start, stop = min(each.start for each in parts), max(each.stop for each in parts)
        found[storage] = Extent(storage, start, stop, min(stop - start, sum(each.size for each in parts)))
    return found


def bytes_in(extents: Iterable[Extent]) -> float:
    return sum(extent.size for extent in merged(extents).values())
