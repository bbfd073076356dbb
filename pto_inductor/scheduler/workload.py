"""What a plan does for the sizes of its bucket, counted for one average task."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from pto_inductor.lowering.groups import AttentionGradientGroup, RowGroup
from pto_inductor.scheduler.design import Design, Product
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.routines import SLOW_OPS, Varies, sweeps, swept, variation
from pto_inductor.scheduler.symbols import evaluate

_LEAVES = ("tile", "const", "scalar")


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

    name: str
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


def workload(plan: Plan) -> Workload:
    design, sizes = plan.design, plan.sizes
    m, n = plan.constants["TILE_M"], plan.constants["TILE_N"]
    by_rows = isinstance(design.group, AttentionGradientGroup)
    fixed, streamed = (
        ((sizes.columns, n), (sizes.rows, m)) if by_rows else ((sizes.rows, m), (sizes.columns, n))
    )
    lengths = _live_lengths(plan, *fixed, streamed[0])
    steps = sum(math.ceil(length / streamed[1]) for length in lengths) / len(lengths)
    fill = sum(lengths) / len(lengths) / (steps * streamed[1]) * min(fixed[0] / fixed[1], 1)
    tasks = sizes.batch * max(fixed[0] / fixed[1], 1) * steps * design.passes
    once = 1 / (steps * design.passes)
    shares = {name: 1 / design.passes if name.startswith("pass") else 1.0 for name in design.routines}
    shares |= {name: once for name in shares if name.startswith(("clear", "finish"))}
    if "prepare" in shares:  # each vector core takes half of the strips
        shares["prepare"] = once * math.ceil(m / plan.constants["STRIP"] / 2)
    if design.unmasked_when:  # only the tiles at the ends of a live range meet the mask
        masked = min(2 / steps, 1.0)
        shares |= {"weigh": masked, "weigh_unmasked": 1 - masked}
    return Workload(
        tasks,
        fill,
        tuple(_matmul(plan, number, product) for number, product in enumerate(design.products.values())),
        tuple(_vector_work(plan, name, share) for name, share in shares.items()),
    )


def _live_lengths(plan: Plan, length: int, size: int, streamed: int) -> list[int]:
    """How much of the streamed axis the mask leaves, for a few tiles along the other."""
    live = plan.design.live
    if not live or live.offsets:
        return [streamed]
    lengths = []
    for eighth in (1, 3, 5, 7):
        start = max(length * eighth // 8 - size // 2, 0)
        values = {"row_count": plan.sizes.rows, "column_count": plan.sizes.columns}
        values |= {"row_start": start, "column_start": start, "rows": size, "columns": size}
        end = streamed if live.last is None else min(evaluate(live.last, values) + 1, streamed)
        lengths.append(max(end - (0 if live.first is None else evaluate(live.first, values)), 1))
    return lengths


def _matmul(plan: Plan, number: int, product: Product) -> Matmul:
    design = plan.design
    m, n, k = map(plan.value, (product.m, product.n, product.k))
    if isinstance(design.group, RowGroup) or product.name == "scores":
        k = plan.sizes.depths[number]
    factors = ((product.left, m), (product.right, n))
    loaded = sum(
        side * k for factor, side in factors if not factor.resident and (factor.operand or not design.on_chip)
    )
    return Matmul(
        product, m, n, k, 1 if design.on_chip else 1 / design.passes, loaded * product.dtype.bits // 8
    )


def _vector_work(plan: Plan, name: str, share: float) -> VectorWork:
    design = plan.design
    frame = design.routines[name].frame
    lines, lanes = plan.value(frame.line_span), plan.value(frame.lane_span)
    loops, row_ops, instructions, loaded, stored = _count(design, name)
    elements = lines * lanes
    return VectorWork(
        name,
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
    row_ops = sum(each is Varies.BY_ROW for each in varies.values())
    program = design.tile_programs.get(name)
    whole = [step for step in program.instructions if step.out.varies is Varies.BY_BOTH] if program else []
    instructions = len(whole) + sum(loop.reductions for loop in loops) if program else 0

    read = design.reads(name)
    inputs = [source.loaded for source in design.inputs.values() if (source.turned or source.loaded) in read]
    handed = [] if design.on_chip else [tile for tile in read if tile.name in design.handoffs]
    leaving = [tile for tile in routine.stores if design.buffers[tile.name].locked]
    loaded, stored = (
        sum(tile.dtype.bits // 8 for tile in tiles if tile.varies is Varies.BY_BOTH)
        for tiles in (inputs + handed, leaving)
    )
    return tuple(loops), row_ops, instructions, loaded, stored
