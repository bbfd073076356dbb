"""Shares attention's gradient among more blocks, with results that stay the same from run to run.

Only one block may add to an element of memory, so a block takes whole heads, and whole groups of them. Where
that leaves blocks idle, each head or each part of its keys has a copy of its own, and a kernel sums those.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import sympy
import torch

from pto_inductor.lowering.expr import Expr, cast, reduce, uncast
from pto_inductor.machine import Machine
from pto_inductor.scheduler.form import COLUMN, PART, ROW, Axis, Form, Operand, Output
from pto_inductor.scheduler.grid import ENTRIES
from pto_inductor.scheduler.host import Step
from pto_inductor.scheduler.host.launches import allocate, launch, measured
from pto_inductor.scheduler.host.pieces import Piece
from pto_inductor.scheduler.host_helpers import even_parts
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import UNINDEXED_AXIS, Sizes
from pto_inductor.scheduler.symbols import FloorDiv, length

Steps = Callable[[Form, Sequence[Piece], Sequence[Plan]], list[Step]]
_SHORTEST_PART = 256
_PARTIAL = "partial_"


def has_enough_groups(sizes: Sizes, machine: Machine) -> bool:
    """Whether whole groups of heads keep the blocks as busy as single heads would."""
    rounds = math.ceil(sizes.batch / sizes.members / machine.blocks)
    return rounds * sizes.members <= math.ceil(sizes.batch / machine.blocks)


def can_share(form: Form, sizes: Sizes) -> bool:
    """A sum takes all of an output as one axis."""
    longest = max(sizes[form.held], sizes[form.streamed]) * max(sizes[axis] for axis in form.inner)
    return sizes.batch * longest < UNINDEXED_AXIS


def parts_for(form: Form, sizes: Sizes, machine: Machine) -> int:
    return even_parts(sizes.batch, sizes[form.held] // _SHORTEST_PART, machine.blocks)


def shared(pieces: Sequence[Piece], parts: int) -> list[Piece]:
    """The first piece with its heads apart and its keys in `parts`, the others, and then the sums."""
    form, outputs, sums = pieces[0].form, [], []
    for output in form.outputs:
        node = uncast(output.value)
        apart = PART if parts > 1 and node.detail.axis == form.held else node.detail.across
        if apart is None:
            outputs.append(output)
            continue
        # The copies lie outermost, each laid out as the output is, so that their sum needs only one axis.
        nesting = (0, *(dim + 1 for dim in output.nesting or range(len(output.dims))))
        own = dataclasses.replace(node.detail, across=None)
        value = Expr(node.op, node.dtype, node.args, own)
        outputs.append(Output(_PARTIAL + output.name, value, (apart, *output.dims), output.dense, nesting))
        entries = ENTRIES if apart == PART else FloorDiv(ENTRIES, length(form, apart))
        elements = math.prod((length(form, axis) for axis in form.plane(output)), start=entries)
        copies = sympy.Integer(parts) if apart == PART else length(form, apart)
        sums.append(Piece(_sum_of_copies(output.dtype), ((ROW, elements), (COLUMN, copies))))
    batch: tuple[Axis, ...] = (*form.batch, PART) if parts > 1 else form.batch
    partial = dataclasses.replace(form, batch=batch, outputs=tuple(outputs))
    return [Piece(partial, ((PART, sympy.Integer(parts)),)), *pieces[1:], *sums]


def _sum_of_copies(dtype: torch.dtype) -> Form:
    copies = Operand("copies", torch.float32, (COLUMN, ROW), ROW)
    total = Output("total", cast(reduce("sum", copies.value, COLUMN), dtype), (ROW, None), ROW)
    return Form("sum_gradients", (), ROW, COLUMN, (copies,), (), (total,))


@dataclasses.dataclass(frozen=True)
class WithSums:
    """The steps of `shared` pieces. `first` gives those of the pieces that it was given."""

    first: Steps

    def __call__(self, form: Form, pieces: Sequence[Piece], plans: Sequence[Plan]) -> list[Step]:
        stored = {each.name for each in pieces[0].form.outputs}
        summed = [each for each in form.outputs if each.name not in stored]
        count, (_, lengths) = len(pieces) - len(summed), measured(form)
        steps = self.first(form, pieces[:count], plans[:count])
        entries = math.prod((lengths[axis] for axis in form.batch), start=sympy.S.One)
        for output, piece, plan in zip(summed, pieces[count:], plans[count:], strict=True):
            own = {axis: size.xreplace({ENTRIES: entries}) for axis, size in piece.lengths}
            tensors = {"copies": _PARTIAL + output.name, "total": output.name}
            steps += [allocate(output, lengths), *launch(plan, own, f"{output.name}_", tensors)]
        return steps
