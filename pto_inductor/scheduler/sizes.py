"""The sizes of one launch, and the few buckets that plans are made for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pto_inductor import chip
from pto_inductor.lowering import Refusal
from pto_inductor.scheduler.form import LONGEST_AXIS, Axis, Form, Operand
from pto_inductor.scheduler.traits import sums_on_cube

WIDEST_HEAD = 1024
FEW_ROWS = 16  # up to here, attention is decoding
LONGEST_RESIDENT_ROW = 4096
_SEQUENCE, _MATRIX = 2048, 8192  # the lengths that a plan assumes for an axis that does not change it


@dataclass(frozen=True)
class Sizes:
    batch: int
    lengths: tuple[tuple[Axis, int], ...]
    large_scalars: bool = False  # an integer scalar is beyond LONGEST_AXIS, so that all take 64 bits

    def __getitem__(self, axis: Axis) -> int:
        return next(length for each, length in self.lengths if each == axis)


def sources_of(form: Form, axis: Axis) -> list[tuple[Operand, int]]:
    """The operands that run along an axis, each with its dimension. With none, the axis has length 1."""
    return [(operand, operand.dims.index(axis)) for operand in form.operands if axis in operand.dims]


def measure(form: Form, shapes: Sequence[Sequence[int]], scalars: Sequence[float] = ()) -> Sizes:
    shape = dict(zip(form.operands, shapes, strict=True))

    def length(axis: Axis) -> int:
        return max((shape[operand][dim] for operand, dim in sources_of(form, axis)), default=1)

    lengths = tuple((axis, length(axis)) for axis in (form.held, form.streamed, *form.inner))
    batch = [length(axis) for axis in form.batch]
    return Sizes(
        0 if any(0 in each for each in shapes) else math.prod(batch), lengths, are_large(form, scalars)
    )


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


def require_launchable(sizes: Sizes) -> None:
    if not sizes.batch:
        raise Refusal("a tensor is empty, so there is nothing to launch")
    if max(sizes.batch, *(length for _, length in sizes.lengths)) >= LONGEST_AXIS:
        raise Refusal(f"an axis has {LONGEST_AXIS} or more elements")


def require_narrow_heads(form: Form, sizes: Sizes) -> None:
    for axis in form.whole:
        if sizes[axis] > WIDEST_HEAD:
            raise Refusal(f"a head is {sizes[axis]} wide, and at most {WIDEST_HEAD} columns stay on chip")


def bucket(form: Form, sizes: Sizes, static_length: bool) -> Sizes:
    """The sizes to plan for. That plan's kernel is right for every size in the bucket.

    `static_length` says that the streamed axis has this length at every launch.
    """
    require_launchable(sizes)
    if form.stages.late:
        require_narrow_heads(form, sizes)
        is_decoding = sizes[form.held] <= FEW_ROWS and not sums_on_cube(form)
        lengths = {form.held: FEW_ROWS if is_decoding else _SEQUENCE, form.streamed: _SEQUENCE}
        lengths |= {axis: _round_up(sizes[axis], chip.FRACTAL_ROWS) for axis in form.inner}
        return Sizes(32, tuple(lengths.items()), sizes.large_scalars)
    lengths = {form.held: _MATRIX, form.streamed: _streamed_bucket(form, sizes[form.streamed], static_length)}
    for axis in form.inner:
        rough = _first_above(sizes[axis], (64, 128, 1024, 2048), _MATRIX)
        lengths[axis] = _round_up(sizes[axis], 64) if axis in form.whole else rough
    return Sizes(1, tuple(lengths.items()), sizes.large_scalars)


def _streamed_bucket(form: Form, length: int, static: bool) -> int:
    if form.streamed not in form.reduced:
        narrow = static and not form.stages.early
        return _first_above(length, (64, 256) if narrow else (), _MATRIX)
    if (
        not form.stages.early
        and all(form.streamed not in output.dims for output in form.outputs)
        and not static
    ):
        return LONGEST_AXIS  # it streams as well as it sits, so one kernel does for all lengths
    if static and length <= LONGEST_RESIDENT_ROW:
        return _round_up(length, 64)
    return _first_above(length, (256, 1024), LONGEST_AXIS)


def _first_above(size: int, limits: Sequence[int], otherwise: int) -> int:
    return next((limit for limit in limits if size <= limit), otherwise)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
