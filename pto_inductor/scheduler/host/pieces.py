"""A form that runs as kernels in a row: the lengths of each one's axes, and the steps that launch them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sympy

from pto_inductor.machine import Machine
from pto_inductor.scheduler import cuts
from pto_inductor.scheduler.form import PART, Axis, Form
from pto_inductor.scheduler.grid import ENTRIES
from pto_inductor.scheduler.host import CORES, Let, Step
from pto_inductor.scheduler.host.launches import measured, with_results
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import Sizes, bucket
from pto_inductor.scheduler.symbols import FloorDiv, Size, Smaller, ceil_div, evaluate, extent, length, symbol
from pto_inductor.scheduler.traits import lanes_along_held

_even_parts = sympy.Function("even_parts")
_MATMUL_SIDE, _QUERIES, _LANES = 256, 128, 512  # about what a tile holds, before any plan is known
_SHORTEST_PART, _SHORTEST_VECTOR_PART = 256, 1024


@dataclass(frozen=True)
class Piece:
    """One kernel. Its axes are the whole form's, but for those in `lengths`."""

    form: Form
    lengths: tuple[tuple[Axis, Size], ...] = ()  # from the whole form's lengths, ENTRIES and CORES

    def sizes(self, whole: Form, sizes: Sizes, machine: Machine) -> Sizes:
        numbers = {extent(whole, axis).length: size for axis, size in (*sizes.lengths, (PART, sizes.parts))}
        numbers |= {ENTRIES.name: sizes.batch, CORES.name: machine.blocks}
        numbers |= {extent(whole, whole.members).length: sizes.members} if whole.members else {}
        own = {axis: evaluate(size, numbers) for axis, size in self.lengths}
        form = self.form
        lengths = ((axis, own.get(axis) or sizes[axis]) for axis in (form.held, form.streamed, *form.inner))
        batch = sizes.batch * math.prod(own.get(axis, 1) for axis in form.batch if axis != PART)
        parts = own.get(PART, sizes.parts) if PART in form.batch else 1
        return dataclasses.replace(
            sizes,
            batch=1 if whole.batch and not form.batch else batch,
            lengths=tuple(lengths),
            parts=parts,
            members=sizes.members if form.members else 1,
        )

    def bucket(self, whole: Form, sizes: Sizes, dynamic: Collection[Axis], machine: Machine) -> Sizes:
        changing = {
            ENTRIES if axis in whole.batch and axis != PART else length(whole, axis) for axis in dynamic
        }
        own = dict(self.lengths)
        axes = {axis for axis in dynamic if axis not in own}
        axes |= {axis for axis, size in own.items() if size.free_symbols & changing}
        return bucket(self.form, self.sizes(whole, sizes, machine), axes)


def by_depth(whole: Form, form: Form, machine: Machine) -> list[Piece]:
    """`form` is `whole`, or a part of it over the same axes."""
    partial, merge = cuts.split_depth(form)
    tiles = math.prod(ceil_div(length(whole, axis), _MATMUL_SIDE) for axis in (form.held, form.streamed))
    depth = length(whole, form.stages.early[0].detail.axis)
    return _with_merge(whole, partial, merge, _parts(tiles, FloorDiv(depth, _SHORTEST_PART), 1, machine))


def by_stream(whole: Form, form: Form, machine: Machine, prefix: str = "") -> list[Piece]:
    """As many rounds of parts and merges as the reductions take, then what they leave to do."""
    partial, merge, rest = cuts.split_stream(form, prefix)
    if form.stages.early:
        side, shortest, cores = _QUERIES if form.stages.late else _MATMUL_SIDE, _SHORTEST_PART, 1
    else:
        side, shortest = (_LANES, cuts.GRAIN) if lanes_along_held(form) else (1, _SHORTEST_VECTOR_PART)
        cores = machine.vector_cores // machine.blocks
    tiles, most = ceil_div(length(whole, form.held), side), FloorDiv(length(whole, form.streamed), shortest)
    parts = length(whole, PART) if form.joined else _parts(tiles, most, cores, machine)
    pieces = _with_merge(whole, partial, merge, parts)
    if rest and cuts.can_split_stream(rest):
        return pieces + by_stream(whole, rest, machine, prefix + "next_")
    return [*pieces, Piece(rest)] if rest else pieces


def _parts(tiles: Size, most: Size, cores_in_a_block: int, machine: Machine) -> Size:
    """A merge is planned for the machine's cores, so a launch that has more makes no more parts."""
    return _even_parts(ENTRIES * tiles, most, Smaller(CORES, machine.blocks) * cores_in_a_block)


def _with_merge(whole: Form, partial: Form, merge: cuts.Merge, parts: Size) -> list[Piece]:
    lengths = ((new, parts if old == PART else length(whole, old)) for new, old in merge.origins)
    return [Piece(partial, ((PART, parts),)), Piece(merge.form, tuple(lengths))]


def steps_of(whole: Form, pieces: Sequence[Piece], plans: Sequence[Plan]) -> list[Step]:
    steps, lengths = measured(whole)
    entries = math.prod((lengths[axis] for axis in whole.batch if axis != PART), start=sympy.S.One)
    named: dict[Size, Size] = {}
    for size in (size for piece in pieces for _, size in piece.lengths if not size.is_Atom):
        if size not in named:
            named[size] = symbol("next_" * len(named) + "parts")
            steps.append(Let(str(named[size]), size.xreplace({ENTRIES: entries})))
    scalars = {cuts.WHOLE_LENGTH.name: lengths[whole.streamed]}
    for number, (piece, plan) in enumerate(zip(pieces, plans, strict=True)):
        own = lengths | {axis: named.get(size, size) for axis, size in piece.lengths}
        steps += with_results(plan, own, f"k{number + 1}_" * bool(number), scalars)
    return steps
