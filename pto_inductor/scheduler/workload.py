"""What a plan does for the sizes of its bucket, counted for one average task."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from pto_inductor.scheduler.buffers import Product, VectorStage, When
from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.symbols import evaluate, extent, tile_size
from pto_inductor.scheduler.vector.routines import SLOW_OPS, Varies, sweeps, swept, variation

_LEAVES = ("tile", "tile_high", "const", "scalar")


@dataclass(frozen=True)
class Matmul:
    product: Product
    m: int
    n: int
    k: int
    share: float  # of the tasks that run it
    loaded_bytes: int


@dataclass(frozen=True)
class Loop:
    """One sweep of a routine, counted for each register of its tile."""

    ops: int
    slow_ops: int
    accesses: int
    reductions: int


@dataclass(frozen=True)
class VectorWork:
    """One routine on one vector core."""

    lines: int
    lanes: int
    transposed: bool
    loops: tuple[Loop, ...]
    row_ops: int
    tile_instructions: int  # on whole tiles; 0 for a vector function
    loaded_bytes: int
    stored_bytes: int
    share: float


@dataclass(frozen=True)
class Workload:
    tasks: float
    fill: float  # how much of an average task's tile is valid
    matmuls: tuple[Matmul, ...]
    vector: tuple[VectorWork, ...]
    prologue: VectorWork | None


def workload(plan: Plan) -> Workload:
    design, sizes, form = plan.design, plan.sizes, plan.design.form
    held, streamed = (plan.value(tile_size(axis)) for axis in (form.held, form.streamed))
    lengths = _live_lengths(plan, held)
    steps = sum(math.ceil(each / streamed) for each in lengths) / len(lengths)
    fill = sum(lengths) / len(lengths) / (steps * streamed) * min(sizes[form.held] / held, 1)
    tasks = sizes.batch * max(sizes[form.held] / held, 1) * steps * design.passes
    once = 1 / (steps * design.passes)
    shares: dict[str, float] = {}
    for call in (call for stage in design.stages if isinstance(stage, VectorStage) for call in stage.calls):
        shares[call.routine] = 1 / design.passes if call.when is When.ALWAYS else once
        if call.unmasked:  # only the tiles at the ends of a live range meet the mask
            shares[call.routine] = min(2 / steps, 1.0)
            shares[call.unmasked] = 1 - shares[call.routine]
    prologue = None
    if design.prologue:  # each vector core takes half of the strips
        strips = held / plan.value(design.routines[design.prologue.routine].frame.held.span)
        prologue = _vector_work(plan, design.prologue.routine, once * math.ceil(strips / 2))
    return Workload(
        tasks,
        fill,
        tuple(_matmul(plan, product) for product in design.products),
        tuple(_vector_work(plan, name, share) for name, share in shares.items()),
        prologue,
    )


def _live_lengths(plan: Plan, size: int) -> list[int]:
    """How much of the streamed axis the mask leaves, for a few tiles along the held one."""
    live, form = plan.design.live, plan.design.form
    held, streamed = plan.sizes[form.held], plan.sizes[form.streamed]
    if not live or live.offsets:
        return [streamed]
    tile, lengths = extent(form, form.held), []
    for eighth in (1, 3, 5, 7):
        values = {tile.length: held, tile.start: max(held * eighth // 8 - size // 2, 0), tile.count: size}
        values[extent(form, form.streamed).length] = streamed
        end = streamed if live.last is None else min(evaluate(live.last, values) + 1, streamed)
        lengths.append(max(end - (0 if live.first is None else evaluate(live.first, values)), 1))
    return lengths


def _matmul(plan: Plan, product: Product) -> Matmul:
    design = plan.design
    m, n = plan.value(product.m), plan.value(product.n)
    k = plan.sizes[product.summed] if product.summed in design.form.inner else plan.value(product.k)
    factors = ((product.left, m), (product.right, n))
    loaded = sum(
        side * k for factor, side in factors if not factor.resident and (factor.operand or not design.on_chip)
    )
    return Matmul(
        product, m, n, k, 1 if design.on_chip else 1 / design.passes, loaded * product.dtype.bits // 8
    )


def _vector_work(plan: Plan, name: str, share: float) -> VectorWork:
    frame = plan.design.routines[name].frame
    lines, lanes = plan.value(frame.lines.span), plan.value(frame.lanes.span)
    loops, row_ops, instructions, loaded, stored = _count(plan.design, name)
    elements = lines * lanes
    return VectorWork(
        lines,
        lanes,
        frame.transposed,
        loops,
        row_ops,
        instructions,
        loaded * elements,
        stored * elements,
        share,
    )


@functools.lru_cache(maxsize=4096)
def _count(design: Design, name: str) -> tuple[tuple[Loop, ...], int, int, int, int]:
    """The part that no tile size changes. Bytes are for each element."""
    routine = design.routines[name]
    varies = variation(routine.stores.values())
    loops, saved = [], set[object]()
    for sweep in sweeps(routine.stores):
        nodes = swept(sweep.roots(routine.stores), varies, routine.kept.keys() & saved)
        computed = [
            node for node in nodes if node.op not in _LEAVES and not (node in routine.kept and node in saved)
        ]
        narrow = sum(tile.dtype.bits < 32 for tile in sweep.stores)
        ops = len(computed) + len(sweep.reductions) + 2 * narrow
        accesses = (
            len(nodes) - len(computed) + len(sweep.stores) + sum(node in routine.kept for node in computed)
        )
        loops.append(
            Loop(ops, sum(node.op in SLOW_OPS for node in computed), accesses, len(sweep.reductions))
        )
        saved.update(nodes)
    row_ops = sum(each is Varies.HELD for each in varies.values())
    program = design.tile_programs.get(name)
    whole = [step for step in program.instructions if step.out.varies is Varies.BOTH] if program else []
    instructions = len(whole) + sum(loop.reductions for loop in loops) if program else 0

    read = design.reads(name)
    inputs = [source.moved for source in design.inputs_of(name)]
    handed = [] if design.on_chip else [tile for tile in read if tile.name in design.handoffs]
    leaving = [tile for tile in routine.stores if design.buffers[tile.name].locked]
    loaded, stored = (
        sum(tile.dtype.bits // 8 * tile.words[1] for tile in tiles if tile.varies is Varies.BOTH)
        for tiles in (inputs + handed, leaving)
    )
    return tuple(loops), row_ops, instructions, loaded, stored
