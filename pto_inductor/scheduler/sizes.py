"""The sizes of one launch, and the few buckets that dynamic sizes are planned for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from pto_inductor import chip
from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import find
from pto_inductor.scheduler.form import LONGEST_AXIS, PART, Axis, Form, Operand
from pto_inductor.scheduler.traits import paged_factors, sums_on_cube

WIDEST_HEAD = 1024
FEW_QUERIES = 16  # up to here, attention is decoding
_FEW_ROWS = 64  # up to here, a matmul only streams its weights
_FEW_GROUPS = 8
_SEQUENCE, _MATRIX, _ENTRIES = 2048, 8192, 32  # what a plan assumes of a dynamic size that is large
_LONGEST_GRANULE = 64  # the parts of a split axis start at multiples of this
UNINDEXED_AXIS = 2**31  # the longest, where no position on it is computed with


@dataclass(frozen=True)
class Sizes:
    batch: int  # without the parts
    lengths: tuple[tuple[Axis, int], ...]
    large_scalars: bool = False  # an integer scalar is beyond LONGEST_AXIS, so that all take 64 bits
    parts: int = 1  # the length of the batch axis PART
    repeats: tuple[tuple[str, int], ...] = ()  # how many entries of the batch share each broadcast operand
    granule: int = 0  # if the cube reads through tables: so many keys always lie in one page
    members: int = 1  # the entries of the batch that add to the same results

    def __getitem__(self, axis: Axis) -> int:
        return self._by_axis[axis]

    @functools.cached_property
    def _by_axis(self) -> dict[Axis, int]:
        return dict(self.lengths)


def sources_of(form: Form, axis: Axis) -> list[tuple[Operand, int]]:
    """The operands that run along an axis, each with its dimension. With none, the axis has length 1."""
    return [
        (each, each.dims.index(axis))
        for each in form.operands
        if axis in each.dims and each.paged != axis and each.grain(axis) == 1
    ]


def measure(form: Form, shapes: Sequence[Sequence[int]], scalars: Sequence[float] = ()) -> Sizes:
    shape = dict(zip(form.operands, shapes, strict=True))

    def length(axis: Axis) -> int:
        return max((shape[operand][dim] for operand, dim in sources_of(form, axis)), default=1)

    lengths = tuple((axis, length(axis)) for axis in (form.held, form.streamed, *form.inner))
    batch_axes = [axis for axis in form.batch if axis != PART]
    batch = math.prod(map(length, batch_axes))
    is_empty = any(0 in each for each in shapes)
    own = {
        each: math.prod(
            max(shape[part][dim] for part in (each, *each.tables))
            for dim, axis in enumerate(each.dims)
            if axis in batch_axes
        )
        for each in form.operands
    }
    repeats = tuple((each.name, batch // count) for each, count in own.items() if 0 < count < batch)
    if form.groups and not is_empty:  # a plan takes them to be even
        total = length(form.groups.axis)
        batch, repeats = min(shape[form.groups.ends][-2], total), ()
        lengths = tuple((axis, -(-total // batch) if axis == form.groups.axis else n) for axis, n in lengths)
    slots = [shape[each][each.dims.index(each.paged)] if each.paged else 1 for each in paged_factors(form)]
    granule = math.gcd(_LONGEST_GRANULE, *slots) if slots else 0
    large, members = are_large(form, scalars), length(form.members) if form.members else 1
    return Sizes(0 if is_empty else batch, lengths, large, length(PART), repeats, granule, members)


def are_large(form: Form, scalars: Sequence[float]) -> bool:
    given = zip(form.scalars, scalars, strict=False)
    return any(scalar.dtype == torch.int64 and abs(number) > LONGEST_AXIS for scalar, number in given)


def flops(form: Form, sizes: Sizes) -> int:
    """The work of the matmuls that the form stands for, whatever its kernel skips or repeats."""
    plane = (form.held, form.streamed)
    depths = [sizes[node.detail.axis] for node in form.stages.early]
    for node in form.stages.late:
        loaded = next(factor.detail for factor in node.args if factor.op == "load")
        depths += [sizes[axis] for axis in loaded.dims if axis and axis not in (*plane, *form.batch)]
    return 2 * sizes.batch * sizes[form.held] * sizes[form.streamed] * sum(depths)


def require_launchable(form: Form, sizes: Sizes) -> None:
    if not sizes.batch:
        raise Refusal("a tensor is empty, so there is nothing to launch")
    limit = LONGEST_AXIS if form.stages.late or find(form.values, "index") else UNINDEXED_AXIS
    if max(sizes.batch, sizes.parts * sizes[form.streamed], *(size for _, size in sizes.lengths)) >= limit:
        raise Refusal(f"an axis has {limit} or more elements")


def require_narrow_heads(form: Form, sizes: Sizes) -> None:
    for axis in form.whole:
        if sizes[axis] > WIDEST_HEAD:
            raise Refusal(f"a head is {sizes[axis]} wide, and at most {WIDEST_HEAD} columns stay on chip")


def bucket(form: Form, sizes: Sizes, dynamic: Collection[Axis]) -> Sizes:
    """The sizes to plan for. A static one is itself, and a `dynamic` one stands for all of its bucket.

    Where a tile holds a whole axis, the plan is right up to that axis's length here, and for no more.
    """
    if form.stages.late:
        require_narrow_heads(form, sizes)
    lengths = tuple(
        (axis, _assumed(form, axis, length) if axis in dynamic else length) for axis, length in sizes.lengths
    )
    if form.groups and form.groups.axis in dynamic:  # few rows use few of the groups
        return Sizes(_FEW_GROUPS if sizes.batch <= _FEW_GROUPS else _ENTRIES, lengths, sizes.large_scalars)
    if not any(axis in dynamic for axis in form.batch):
        return dataclasses.replace(sizes, lengths=lengths)
    fills_the_cores = form.stages.late or PART in form.batch or form.held not in dynamic
    return Sizes(_ENTRIES if fills_the_cores else 1, lengths, sizes.large_scalars, granule=sizes.granule)


def _assumed(form: Form, axis: Axis, length: int) -> int:
    if form.stages.late:
        if axis in form.inner:
            return round_up(length, chip.FRACTAL_ROWS)
        is_decoding = axis == form.held and length <= FEW_QUERIES and not sums_on_cube(form)
        return FEW_QUERIES if is_decoding else _SEQUENCE
    if axis == form.held:
        return _first_above(length, [_FEW_ROWS] if form.stages.early else [], _MATRIX)
    if axis in form.whole:
        return round_up(length, 64)
    if axis in form.inner:
        return _first_above(length, (64, 128, 1024, 2048), _MATRIX)
    if axis not in form.reduced:
        return _MATRIX
    if form.span or (not form.stages.early and all(axis not in output.dims for output in form.outputs)):
        return LONGEST_AXIS  # it streams as well as it sits, so one kernel does for all lengths
    return _first_above(length, (256, 1024), LONGEST_AXIS)


def _first_above(size: int, limits: Sequence[int], otherwise: int) -> int:
    return next((limit for limit in limits if size <= limit), otherwise)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
