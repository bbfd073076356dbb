"""Lays out what a script allocates, so that tensors which are never needed together share memory."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from pto_inductor.runtime.sites import Layout
from pto_inductor.targets.script import Region

_ALIGNMENT = 64
# From here on a buffer is allocated by itself: `malloc` would map one huge piece afresh at every call.
_LARGE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Need:
    """An allocation of the wrapper's own code."""

    size: int
    dtype: torch.dtype
    first: int  # the site that makes it
    last: int  # and the last one that uses it
    layout: Layout | None = None  # if it is a site's result


@dataclass
class _Buffer:
    region: Region
    dtype: torch.dtype
    busy: int = 0  # a bit for each site


class Memory:
    """The tensors to allocate, whose slots start at `first_slot`, and where each need lies in them."""

    def __init__(self, needs: Iterable[Need], sites: int, first_slot: int, on_cpu: bool) -> None:
        self.layouts: list[Layout] = []
        self.regions: dict[Need, Region] = {}
        self.bytes = 0
        self._first_slot, self._on_cpu = first_slot, on_cpu
        self._buffers: list[_Buffer] = []
        self._piece: Region | None = None  # holds the small buffers
        for need in sorted(needs, key=lambda each: -each.size):  # so that each fits in any earlier buffer
            if need.layout and need.last >= sites:
                self.regions[need] = self._new_tensor(need.layout, need.size)
            else:
                self.regions[need] = self._share(need)

    def _share(self, need: Need) -> Region:
        busy = (2 << need.last) - (1 << need.first)
        free = (each for each in reversed(self._buffers) if not each.busy & busy and each.dtype == need.dtype)
        buffer = next(free, None)
        if buffer is None:
            buffer = _Buffer(self._new_region(need.size, need.dtype), need.dtype)
            self._buffers.append(buffer)
        buffer.busy |= busy
        return buffer.region._replace(size=need.size)

    def _new_region(self, size: int, dtype: torch.dtype) -> Region:
        # The vendor takes tensors, and a view would cost what an allocation does.
        if size >= _LARGE_BYTES or not self._on_cpu:
            return self._new_tensor(_flat(size, dtype), size)
        slot, _, start = self._piece or self._new_tensor(_flat(0, torch.uint8), 0)
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        self._piece, self.bytes = Region(slot, 0, start + padded), self.bytes + padded
        self.layouts[slot - self._first_slot] = _flat(start + padded, torch.uint8)
        return Region(slot, start, size)

    def _new_tensor(self, layout: Layout, size: int) -> Region:
        self.layouts.append(layout)
        self.bytes += size
        return Region(self._first_slot + len(self.layouts) - 1, 0, size)


def peak_rise(needs: Iterable[Need], freed: Iterable[tuple[int, int]]) -> int:
    """The most that the wrapper's own code adds. `freed` has the bytes and last site of earlier tensors."""
    changes: Counter[int] = Counter()
    for need in needs:
        changes[need.first] += need.size
        changes[need.last + 1] -= need.size
    for size, last in freed:
        changes[last + 1] -= size
    return max(itertools.accumulate((changes[site] for site in sorted(changes)), initial=0))


def _flat(size: int, dtype: torch.dtype) -> Layout:
    return (size // dtype.itemsize,), (1,), dtype
