"""From a form and the sizes of a launch to a host program, by way of the cheapest outline."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pto_inductor.lowering.expr import Expr
from pto_inductor.machine import Machine
from pto_inductor.options import Options
from pto_inductor.scheduler import cuts
from pto_inductor.scheduler.bounds import with_offsets
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.form import Axis, Form, loads
from pto_inductor.scheduler.host import HostProgram, Step, chunks, documents, key_ranges, shares
from pto_inductor.scheduler.host.pieces import Piece, by_depth, by_stream, steps_of
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.search import best_plan
from pto_inductor.scheduler.sizes import FEW_QUERIES, Sizes, bucket, measure, require_launchable
from pto_inductor.scheduler.verify import verify_plan

# More kernels must be this much faster, since each takes a build. Dynamic sizes would build both ways.
_STATIC_GAIN, _DYNAMIC_GAIN = 1.05, 1.3


@dataclass(frozen=True)
class Problem:
    """A form at the sizes of a launch."""

    form: Form
    sizes: Sizes
    dynamic: frozenset[Axis]  # the axes that may have other lengths at other launches
    excluded: Expr | None = None  # of the keys, by a mask tensor that is worth searching

    @classmethod
    def of(
        cls,
        form: Form,
        shapes: Sequence[Sequence[int]],
        scalars: Sequence[float] = (),
        dynamic: frozenset[Axis] = frozenset(),
        unknown: Collection[str] = (),
    ) -> Problem:
        """Raises `Refusal` for sizes that no kernel takes. A mask of `unknown` operands is not searched."""
        sizes = measure(form, shapes, scalars)
        require_launchable(form, sizes)
        if not form.stages.late:
            return cls(form, sizes, dynamic)
        form = with_offsets(form, sizes.large_scalars, by_row=sizes[form.held] <= FEW_QUERIES)
        is_static = form.streamed not in dynamic
        excluded = documents.excluded_keys(form, sizes, is_static) or key_ranges.excluded_keys(
            form, sizes, shapes, is_static
        )
        is_known = excluded and not any(each.name in unknown for each in loads([excluded]))
        return cls(form, sizes, dynamic, excluded if is_known else None)


@dataclass(frozen=True)
class Outline:
    """The kernels that a form runs as, each with its bucket. All sizes in those buckets share it."""

    form: Form
    split: str  # the value of that option which leads here
    pieces: tuple[Piece, ...]  # the first does most of the work
    buckets: tuple[Sizes, ...]
    steps: Callable[[Form, Sequence[Piece], Sequence[Plan]], list[Step]] = steps_of

    def plans(self, options: Options, machine: Machine) -> list[Plan]:
        return [
            best_plan(piece.form, sizes, _for_helper(options, piece.form) if number else options, machine)
            for number, (piece, sizes) in enumerate(zip(self.pieces, self.buckets, strict=True))
        ]


def _for_helper(options: Options, form: Form) -> Options:
    """Pinned tiles are only for the first kernel, and a pipeline's options for those that have one."""
    return dataclasses.replace(options, tile=()) if form.stages.early else Options(vector=options.vector)


@functools.lru_cache(maxsize=512)
def schedule(outline: Outline, options: Options, machine: Machine) -> HostProgram:
    plans = outline.plans(options, machine)
    for plan in plans:
        verify_plan(plan)
    steps = outline.steps(outline.form, outline.pieces, plans)
    return HostProgram(outline.form, tuple(steps), plans[0], outline.split)


def best_outline(problem: Problem, options: Options, machine: Machine) -> Outline:
    simplest, *others = outlines(problem, options, machine)
    if not others:
        return simplest
    costs = {each: cycles_of(each, problem, options, machine) for each in (simplest, *others)}
    costs[simplest] /= _DYNAMIC_GAIN if problem.dynamic else _STATIC_GAIN
    return min(costs, key=costs.__getitem__)


@functools.lru_cache(maxsize=1024)
def least_cycles(
    problem: Problem, options: Options, machine: Machine, cached: frozenset[str] = frozenset()
) -> float:
    """The estimate for a whole launch. `cached` are operands that an earlier kernel has just written."""
    return cycles_of(best_outline(problem, options, machine), problem, options, machine, cached)


def cycles_of(
    outline: Outline,
    problem: Problem,
    options: Options,
    machine: Machine,
    cached: frozenset[str] = frozenset(),
    main: Plan | None = None,
) -> float:
    """At the launch's own sizes. `main` is a plan for the first kernel, in place of the cheapest."""
    plans, cycles = outline.plans(options, machine), 0.0
    for piece, plan in zip(outline.pieces, [main or plans[0], *plans[1:]], strict=True):
        sizes = piece.sizes(problem.form, problem.sizes, machine)
        cycles += estimate(dataclasses.replace(plan, sizes=sizes), cached)
        cached |= {tensor.name for tensor in piece.form.tensors}
    return cycles


def outlines(problem: Problem, options: Options, machine: Machine) -> list[Outline]:
    """The ways to run a form that the options allow, the one with the fewest kernels first."""
    form = problem.form

    def outline(split: str, pieces: Sequence[Piece], *steps: Callable[..., list[Step]]) -> Outline:
        buckets = (piece.bucket(form, problem.sizes, problem.dynamic, machine) for piece in pieces)
        return Outline(form, split, tuple(pieces), tuple(buckets), *steps)

    if chunks.needs_chunks(form, problem.sizes):
        # A chunk's lengths are not the form's, so its kernels are planned as for dynamic ones.
        pieces = chunks.pieces_of(form)
        buckets = (
            bucket(each.form, each.sizes(form, problem.sizes, machine), chunks.changing_axes(each.form))
            for each in pieces
        )
        return [Outline(form, "none", pieces, tuple(buckets), chunks.chunk_steps)]
    if form.joined:
        return [outline("columns", _splits(form, machine)["columns"])]
    whole = outline("none", [Piece(form)])
    if problem.excluded and documents.is_separable(form, problem.excluded):
        whole = outline(
            "none", documents.pieces_of(form, problem.excluded, machine.has_pipes), documents.steps_of
        )
        if options.split == "auto" and form.held not in form.reduced:  # a split would not skip anything
            return [whole]
    elif problem.excluded:
        whole = outline("none", key_ranges.pieces_of(form, problem.excluded), key_ranges.ranged_steps)
    found = [whole]
    if form.held in form.reduced and shares.can_share(form, problem.sizes):
        steps, count = shares.WithSums(whole.steps), shares.parts_for(form, problem.sizes, machine)
        is_idle = options.split != "none" and not shares.has_enough_groups(problem.sizes, machine)
        if form.members and (is_idle or options.split == "product"):
            found = [outline("product", shares.shared(whole.pieces, 1), steps)]
        if count > 1 and options.split in ("auto", "columns"):
            found.append(outline("columns", shares.shared(whole.pieces, count), steps))
    for split, parts in _splits(form, machine).items():
        has_parts = split == "product" or parts[0].sizes(form, problem.sizes, machine).parts > 1
        # Whoever pins a matmul's plan means the kernel that also holds what follows it.
        is_offered = has_parts and (form.stages.late or not options.pins_kernel)
        if options.split == split or (options.split == "auto" and is_offered):
            found.append(outline(split, _with_last_split(parts, problem, machine)))
    return [each for each in found if each.split == options.split] or found


@functools.lru_cache(maxsize=512)
def _splits(form: Form, machine: Machine) -> dict[str, list[Piece]]:
    splits: dict[str, list[Piece]] = {}
    if form.groups or any(output.length for output in form.outputs):
        return splits
    if cuts.can_split_stream(form):
        splits["columns"] = by_stream(form, form, machine)
    if cuts.can_store_product(form):
        front, rest = cuts.with_product_stored(form)
        splits["product"] = [Piece(front), Piece(rest)]
        if cuts.can_split_depth(front):
            splits["depth"] = [*by_depth(form, front, machine), Piece(rest)]
    elif cuts.can_split_depth(form):
        splits["depth"] = by_depth(form, form, machine)
    return splits


def _with_last_split(pieces: list[Piece], problem: Problem, machine: Machine) -> Sequence[Piece]:
    """The rows that follow a stored product may be too few for the cores, too."""
    *others, last = pieces
    if last.lengths or last.form.streamed not in last.form.reduced:
        return pieces
    rest = Problem(last.form, last.sizes(problem.form, problem.sizes, machine), problem.dynamic)
    return [*others, *best_outline(rest, Options(), machine).pieces]
