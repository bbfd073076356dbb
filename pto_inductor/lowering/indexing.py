"""Affine indices: how a position in a kernel's loops maps back through views to a place in memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from pto_inductor.lowering.sizes import Size, at_most, contiguous_strides, plain, quotient


@dataclass(frozen=True)
class Axis:
    """One loop of a kernel. It is longer than 1."""

    name: Hashable
    size: Size


@dataclass(frozen=True)
class Index:
    """`offset + sum(axis * step)`."""

    steps: frozenset[tuple[Axis, Size]] = frozenset()
    offset: Size = 0

    @property
    def axes(self) -> set[Axis]:
        return {axis for axis, _ in self.steps}

    def step(self, axis: Axis) -> Size:
        return next((step for each, step in self.steps if each == axis), 0)


class NeedsSplit(Exception):
    """An index would be affine if `axis` were two loops, the inner one of length `inner`."""

    def __init__(self, axis: Axis, inner: Size) -> None:
        self.axis, self.inner = axis, inner


class NotAffine(Exception):
    """No split of the loops makes an index affine."""


def combine(indices: Iterable[Index], strides: Iterable[Size], offset: Size = 0) -> Index:
    """`offset + sum(index * stride)`."""
    steps: dict[Axis, Size] = {}
    for index, stride in zip(indices, strides, strict=True):
        offset += index.offset * stride
        for axis, step in index.steps:
            steps[axis] = steps.get(axis, 0) + step * stride
    return Index(frozenset((axis, plain(step)) for axis, step in steps.items() if step != 0), plain(offset))


def flat_index(axes: Sequence[Axis]) -> Index:
    """Counts through `axes`, the last one fastest."""
    return Index(frozenset(zip(axes, contiguous_strides([axis.size for axis in axes]), strict=True)))


def divide(index: Index, size: Size) -> tuple[Index, Index]:
    """`index // size` and `index % size`."""
    if size == 1:
        return index, Index()
    outer, inner = [], []
    for axis, step in index.steps:
        if (whole := quotient(step, size)) is not None:
            outer.append((axis, whole))
        else:
            inner.append((axis, step))
    outer_offset, inner_offset = _divide_offset(index.offset, size)
    if at_most(inner_offset + sum(step * (axis.size - 1) for axis, step in inner), size - 1):
        return Index(frozenset(outer), outer_offset), Index(frozenset(inner), inner_offset)
    for axis, step in inner:
        count = quotient(size, step)
        if count is not None and quotient(axis.size, count) not in (None, 1):
            raise NeedsSplit(axis, count)
    raise NotAffine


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
