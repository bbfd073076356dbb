"""Affine indices: how a position in a kernel's loops maps back through views to a place in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pto_inductor.lowering.sizes import Size, at_most, contiguous_strides, plain, quotient


@dataclass(frozen=True)
class Loop:
    """One loop of a kernel. It is longer than 1. One over pages has a fraction if the last is cut off."""

    name: Any  # hashable
    size: Size


@dataclass(frozen=True)
class Lookup(Loop):
    """A position below `size` that a tensor holds. Its name is the value that looks it up."""

    table: Any  # a stored value
    index: Index  # in that value's memory


@dataclass(frozen=True)
class Index:
    """`offset + sum(loop * step)`."""

    steps: frozenset[tuple[Loop, Size]] = frozenset()
    offset: Size = 0

    @property
    def loops(self) -> set[Loop]:
        """Those that it varies along, by way of its lookups too."""
        return {
            each
            for loop, _ in self.steps
            for each in (loop.index.loops if isinstance(loop, Lookup) else [loop])
        }

    @property
    def lookups(self) -> list[Lookup]:
        return [loop for loop, _ in self.steps if isinstance(loop, Lookup)]

    @property
    def direct(self) -> Index:
        return Index(frozenset(each for each in self.steps if not isinstance(each[0], Lookup)), self.offset)

    def step(self, loop: Loop) -> Size:
        return next((step for each, step in self.steps if each == loop), 0)


class NeedsSplit(Exception):
    """An index would be affine if `loop` were two loops, the inner one of length `inner`."""

    def __init__(self, loop: Loop, inner: Size) -> None:
        self.loop, self.inner = loop, inner
        self.chooses_part = False  # the outer loop goes through the parts of a concatenation
        self.asked_by: Any = (
            None  # if it is ragged: the value to store instead, should the split be of no use
        )


class NotAffine(Exception):
    """No split of the loops makes an index affine, but for `ragged`, whose outer loop would not be whole."""

    def __init__(self, ragged: NeedsSplit | None = None) -> None:
        self.ragged = ragged


def combine(indices: Iterable[Index], strides: Iterable[Size], offset: Size = 0) -> Index:
    """`offset + sum(index * stride)`."""
    steps: dict[Loop, Size] = {}
    for index, stride in zip(indices, strides, strict=True):
        offset += index.offset * stride
        for loop, step in index.steps:
            steps[loop] = steps.get(loop, 0) + step * stride
    return Index(frozenset((loop, plain(step)) for loop, step in steps.items() if step != 0), plain(offset))


def flat_index(loops: Sequence[Loop]) -> Index:
    """Counts through `loops`, the last one fastest."""
    return Index(frozenset(zip(loops, contiguous_strides([loop.size for loop in loops]), strict=True)))


def divide(index: Index, size: Size) -> tuple[Index, Index]:
    """`index // size` and `index % size`."""
    if size == 1:
        return index, Index()
    outer, inner = [], []
    for loop, step in index.steps:
        if (whole := quotient(step, size)) is not None:
            outer.append((loop, whole))
        else:
            inner.append((loop, step))
    outer_offset, inner_offset = _divide_offset(index.offset, size)
    if at_most(inner_offset + sum(step * (loop.size - 1) for loop, step in inner), size - 1):
        return Index(frozenset(outer), outer_offset), Index(frozenset(inner), inner_offset)
    for loop, step in inner:
        count = quotient(size, step)
        if count is not None and quotient(loop.size, count) not in (None, 1):
            raise NeedsSplit(loop, count)
    is_plain = inner_offset == 0 and [step for _, step in inner] == [1]
    raise NotAffine(NeedsSplit(inner[0][0], size) if is_plain else None)


def _divide_offset(offset: Size, size: Size) -> tuple[Size, Size]:
    if (whole := quotient(offset, size)) is not None:
        return whole, 0
    constant, rest = (offset, 0) if isinstance(offset, int) else offset.as_coeff_Add()
    if (whole := quotient(rest, size)) is not None and isinstance(size, int):
        return plain(whole + int(constant) // size), int(constant) % size
    if at_most(0, offset):
        return 0, offset
    raise NotAffine


def reshaped(
    index: Sequence[Index], shape: Sequence[Size], source_shape: Sequence[Size]
) -> tuple[Index, ...]:
    """Where the element at `index` of a reshape lies in its source."""
    mine = [(each, size) for each, size in zip(index, shape, strict=True) if size != 1]
    result = [Index()] * len(source_shape)
    dims = [dim for dim, size in enumerate(source_shape) if size != 1]
    # Dimensions that the reshape leaves alone need no proof that their indices are in range.
    for end in (0, -1):
        while dims and mine and mine[end][1] == source_shape[dims[end]]:
            result[dims.pop(end)] = mine.pop(end)[0]
    if dims:
        flat = combine([each for each, _ in mine], contiguous_strides([size for _, size in mine]))
        for dim in reversed(dims[1:]):
            flat, result[dim] = divide(flat, source_shape[dim])
        result[dims[0]] = flat
    return tuple(result)
