"""How a form is laid on the chip, as far as that follows from its structure alone."""

from __future__ import annotations

import functools

from pto_inductor import chip
from pto_inductor.lowering.expr import Expr, find
from pto_inductor.scheduler.form import Form, Operand

WOVEN_LANES = 128  # the most positions that one register stands for, when it takes them in pairs


def sums_on_cube(form: Form) -> bool:
    """Whether the late contractions add up where they are made, and are stored from there.

    The vector cores have room for the running sum of only one, and only over the streamed axis.
    """
    return len(form.stages.late) > 1 or form.held in form.reduced


def adds_in_memory(form: Form, contraction: Expr) -> bool:
    """Whether several pieces of work add to each element of a late contraction."""
    return contraction.detail.axis == form.held or contraction.detail.across is not None


def depth_grain(form: Form) -> int:
    """A tile's depth is a multiple of this: whole fractals, and whole pairs of MX scales."""
    if any(each.scales for each in form.factors):
        return 2 * chip.MX_GROUP
    return (
        chip.DATA_BLOCK_BYTES if any(each.dtype.itemsize == 1 for each in form.factors) else chip.FRACTAL_ROWS
    )


def paged_factors(form: Form) -> list[Operand]:
    """Those that the cube loads a few keys at a time, since a table says where each page of them lies."""
    return [each for each in form.factors if any(form.streamed in table.dims for table in each.tables)]


@functools.lru_cache(maxsize=512)
def lanes_along_held(form: Form) -> bool:
    """Whether a register holds 64 positions of the held axis, so that reductions need no work across lanes.

    Otherwise it runs along the streamed axis, which is how a result over both is usually stored. With no
    such result, it runs along the operands, so that a sum over the middle of a tensor turns nothing.
    """
    plain, turned = (form.held, form.streamed), (form.streamed, form.held)
    stored, loaded = (list(map(form.plane, tensors)) for tensors in (form.outputs, form.operands))
    if form.is_turned or form.stages.late or turned in stored or find(form.values, "cumsum"):
        return True
    return not form.stages.early and plain not in stored and loaded.count(turned) > loaded.count(plain)


@functools.lru_cache(maxsize=512)
def owns_streamed_axis(form: Form) -> bool:
    """Whether one piece of work takes all the tiles along the streamed axis. Otherwise each is its own."""
    is_stored_once = any(form.streamed not in output.dims for output in form.outputs)
    return form.streamed in form.reduced or bool(form.stages.prologue or form.stages.late) or is_stored_once
