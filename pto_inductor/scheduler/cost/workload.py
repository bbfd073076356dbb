"""What a plan does at its sizes, counted for one average task."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pto_inductor import chip
from pto_inductor.lowering.expr import Expr
from pto_inductor.scheduler.bounds import full_offset, offset_names
from pto_inductor.scheduler.buffers import Product, VectorStage, When
from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.form import Axis, Form, Tensor, in_memory, tables_of
from pto_inductor.scheduler.grid import ENTRIES, WORKERS, grid, step_of
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import round_up
from pto_inductor.scheduler.symbols import evaluate, extent
from pto_inductor.scheduler.traits import owns_streamed_axis
from pto_inductor.scheduler.vector.routines import SLOW_OPS, Tile, Varies, sweeps, swept, variation
from pto_inductor.scheduler.vector.shuffles import Shuffles

_LEAVES = ("tile", "tile_high", "const", "scalar")
_LATENCY, _SLOW_LATENCY = 5, 14  # until the next op can start
Extents = Mapping[Axis | None, float]  # of a task's tile


class Copy(NamedTuple):
    """A tile on its way to or from global memory."""

    tensor: Tensor | None  # None: the workspace
    lines: float
    line_bytes: float
    is_aligned: bool = True  # each line starts where one of memory's does
    instructions: float = 1

    @property
    def size(self) -> float:
        return self.lines * self.line_bytes


class Matmul(NamedTuple):
    product: Product
    m: float
    n: float
    k: float
    share: float  # of the tasks that run it
    loads: tuple[Copy, ...]  # for each chunk of K
    chunks: int
    resident: tuple[Copy, ...]  # loaded once for a piece of work


@dataclass(frozen=True)
class Loop:
    """One sweep of a routine, counted for each register of its tile."""

    ops: int
    slow_ops: int
    accesses: int
    reductions: int
    path: int  # the cycles of its longest chain of ops
    is_chained: bool  # each step needs the one before


class VectorWork(NamedTuple):
    """One routine on one vector core."""

    lines: float
    lanes: float
    transposed: bool
    loops: tuple[Loop, ...]
    row_ops: int
    has_barrier: bool  # a sweep reads what an earlier one stored
    tile_instructions: int  # on whole tiles; 0 for a vector function
    turned: tuple[Shuffles | None, ...]  # for each tile that it transposes
    loads: tuple[Copy, ...]
    stores: tuple[Copy, ...]
    handed_bytes: float  # to L1
    share: float


class Workload(NamedTuple):
    works: int
    workers: int
    tasks: float  # of one piece of work
    matmuls: tuple[Matmul, ...]
    vector: tuple[VectorWork, ...]
    prologue: VectorWork | None


def workload(plan: Plan) -> Workload:
    design, sizes, form = plan.design, plan.sizes, plan.design.form
    workers = design.machine.blocks if form.stages.early else design.machine.vector_cores
    numbers = plan.constants | {extent(form, axis).length: size for axis, size in sizes.lengths}
    numbers |= {ENTRIES.name: sizes.batch * sizes.parts, WORKERS.name: workers}
    numbers |= {extent(form, form.members).length: sizes.members} if form.members else {}
    for name, value in grid(form).items():
        numbers[name] = evaluate(value, numbers)
    held, streamed = (numbers[step_of(form, axis).name] for axis in (form.held, form.streamed))

    extents: dict[Axis | None, float] = {None: 1, **dict(sizes.lengths)}
    if form.span:
        extents[form.span.axis] /= _streamed_parts(plan)
    lengths = _live_lengths(plan, held) or [extents[form.streamed]]
    steps = sum(math.ceil(each / streamed) for each in lengths) / len(lengths)
    owns = owns_streamed_axis(form)
    extents[form.held] = min(held, sizes[form.held])
    extents[form.streamed] = sum(lengths) / len(lengths) / steps if owns else min(streamed, lengths[0])
    steps = steps if owns else 1
    once = 1 / (steps * design.passes)

    shares: dict[str, float] = {}
    for call in (call for stage in design.stages if isinstance(stage, VectorStage) for call in stage.calls):
        shares[call.routine] = 1 / design.passes if call.when is When.ALWAYS else once
        if call.unmasked:  # only the tiles at the ends of a live range meet the mask
            shares[call.routine] = min(2 / steps, 1.0)
            shares[call.unmasked] = 1 - shares[call.routine]
    prologue = None
    if design.prologue:  # each vector core takes half of the strips
        strip = plan.value(design.routines[design.prologue.routine].frame.held.span)
        rows = {**extents, form.held: min(strip, extents[form.held])}
        prologue = _vector_work(
            plan, design.prologue.routine, rows, once * math.ceil(extents[form.held] / strip / 2)
        )
    own = {**extents, form.held: math.ceil(extents[form.held] / design.style.sharers)}
    own = own if form.stages.early else extents
    matmuls = tuple(_matmul(plan, product, extents) for product in design.products)
    strips = math.ceil(sizes[form.held] / held / sizes.parts) * sizes.members
    strips = strips if form.held in form.reduced else 1
    return Workload(
        numbers["works"],
        workers,
        steps * design.passes * strips,
        matmuls,
        (
            *(_vector_work(plan, name, own, share) for name, share in shares.items()),
            *(each for matmul in matmuls for each in _feeding(plan, matmul, extents)),
        ),
        prologue,
    )


def _streamed_parts(plan: Plan) -> int:
    """Where the held axis is reduced, the parts are of that one."""
    form = plan.design.form
    return 1 if form.held in form.reduced else plan.sizes.parts


def _feeding(plan: Plan, matmul: Matmul, extents: Extents) -> Iterator[VectorWork]:
    design, chunk = plan.design, {**extents, matmul.product.summed: matmul.k / matmul.chunks}
    for factor in (each for each in (matmul.product.left, matmul.product.right) if each.is_fed):
        name = design.feeds[factor.buffer].routine
        lines = design.routines[name].frame.lines
        own = {**chunk, lines.axis: min(chunk[lines.axis], plan.value(lines.span))}
        yield _vector_work(plan, name, own, matmul.chunks * matmul.share)


def _live_lengths(plan: Plan, size: int) -> list[float]:
    """How much of the streamed axis a mask leaves, for a few tiles along the held one."""
    live, form = plan.design.live, plan.design.form
    held, streamed = plan.sizes[form.held], plan.sizes[form.streamed]
    if not live or live.offsets:
        return []
    tile, lengths = extent(form, form.held), []
    for eighth in (1, 3, 5, 7):
        start = held * eighth // 8 // size * size
        values = {tile.length: held, tile.start: start, tile.count: min(size, held)}
        values[extent(form, form.streamed).length] = streamed
        values |= dict.fromkeys((axis.name for axis in form.batch), 0)
        values |= dict.fromkeys(offset_names(form), full_offset(form, live, held, streamed))
        end = streamed if live.last is None else min(evaluate(live.last, values) + 1, streamed)
        first = 0 if live.first is None else evaluate(live.first, values)
        lengths.append(max((end - first) / _streamed_parts(plan), 1))
    return lengths


_plane = functools.lru_cache(maxsize=4096)(Form.plane)


def _copy(plan: Plan, tensor: Tensor, extents: Extents) -> Copy:
    """A tile that holds whole lines of a tensor is taken to be one run of memory."""
    across, along = _plane(plan.design.form, tensor)
    size, whole = tensor.dtype.itemsize, plan.sizes[along] if along else 1
    if grains := getattr(tensor, "grains", ()):
        extents = {**extents, **{axis: math.ceil(extents[axis] / grain) for axis, grain in grains}}
        whole = math.ceil(whole / dict(grains).get(along, 1))
    is_aligned = whole * size % chip.GM_LINE_BYTES == 0
    if across and any(across in table.dims for table in tables_of(tensor)):
        granule = plan.sizes.granule if getattr(in_memory(tensor), "paged", None) else 1
        count = math.ceil(extents[across] / (granule or chip.FRACTAL_ROWS))
        return Copy(tensor, extents[across], extents[along] * size, is_aligned, count)
    if extents[along] >= whole:
        return Copy(tensor, 1, extents[across] * whole * size)
    return Copy(tensor, extents[across], extents[along] * size, is_aligned)


def _matmul(plan: Plan, product: Product, extents: Extents) -> Matmul:
    design, k = plan.design, extents[product.summed]
    chunks = math.ceil(k / plan.value(product.k))
    chunk = {**extents, product.summed: k / chunks}
    loads: list[Copy] = []
    resident: list[Copy] = []
    for factor in (product.left, product.right):
        if factor.is_fed:
            continue
        if factor.operand:
            (resident if factor.resident else loads).append(_copy(plan, factor.operand, chunk))
        elif not (design.on_chip or factor.resident):
            loads.append(
                Copy(None, 1, math.prod(chunk[axis] for axis in factor.axes) * product.dtype.bits / 8)
            )
    m, n = (
        round_up(math.ceil(extents[axis]), chip.FRACTAL_ROWS)
        for axis in (product.left.axes[0], product.right.axes[1])
    )
    share = 1 if design.on_chip else 1 / design.passes
    return Matmul(product, m, n, k, share, tuple(loads), chunks, tuple(resident))


def _vector_work(plan: Plan, name: str, extents: Extents, share: float) -> VectorWork:
    design = plan.design
    routine, counts = design.routines[name], _count(design, name)
    frame = routine.frame
    lines, lanes = extents[frame.lines.axis], extents[frame.lanes.axis]
    loads = [_copy(plan, tensor, extents) for tensor in counts.loaded]
    stores = [_copy(plan, tensor, extents) for tensor in counts.stored]
    if not (design.on_chip or routine.ignores_tails):
        loads += [Copy(None, lines, lanes * 4)] * counts.received
        stores += [Copy(None, lines, lanes * counts.handed_bytes)] * bool(counts.handed_bytes)
    return VectorWork(
        lines,
        lanes / (2 if frame.weaves else 1),
        frame.transposed,
        counts.loops,
        counts.row_ops,
        bool(design.routines[name].kept),
        counts.tile_instructions,
        tuple(map(plan.shuffles, counts.turned)),
        tuple(loads),
        tuple(stores),
        lines * lanes * counts.handed_bytes * (design.on_chip or routine.ignores_tails),
        share,
    )


class _Counts(NamedTuple):
    loops: tuple[Loop, ...]
    row_ops: int
    tile_instructions: int
    turned: tuple[Tile, ...]
    loaded: tuple[Tensor, ...]
    stored: tuple[Tensor, ...]
    received: int  # tiles from the cube
    handed_bytes: int  # to the cube, for each element


@functools.lru_cache(maxsize=4096)
def _count(design: Design, name: str) -> _Counts:
    """The part that no tile size changes."""
    routine = design.routines[name]
    varies = variation(routine.stores.values())
    loops, saved = [], set[object]()
    for sweep in sweeps(routine.stores):
        nodes = swept(sweep.roots(routine.stores), varies, routine.kept.keys() & saved)
        computed = [
            node for node in nodes if node.op not in _LEAVES and not (node in routine.kept and node in saved)
        ]
        narrow = sum(tile.dtype.bits < 32 for tile in sweep.stores)
        widened = sum(node.op == "tile" and node.detail.dtype.bits < 32 for node in nodes)
        ops = len(computed) + len(sweep.reductions) + 3 * narrow + widened
        accesses = (
            len(nodes) - len(computed) + len(sweep.stores) + sum(node in routine.kept for node in computed)
        )
        ready: dict[Expr, int] = {}
        for node in nodes:
            before = max(ready.get(arg, 0) for arg in node.args) if node in computed and node.args else 0
            ready[node] = before + (_SLOW_LATENCY if node.op in SLOW_OPS else _LATENCY)
        path = max(ready.values(), default=0) + _LATENCY * (2 * bool(narrow) + bool(widened) + 1)
        slow, is_chained = (sum(node.op in ops for node in computed) for ops in (SLOW_OPS, ["cumsum"]))
        loops.append(Loop(ops, slow, accesses, len(sweep.reductions), path, bool(is_chained)))
        saved.update(nodes)
    row_ops = sum(each is Varies.HELD for each in varies.values())
    program = design.tile_programs.get(name)
    whole = [step for step in program.instructions if step.out.varies is Varies.BOTH] if program else []
    instructions = len(whole) + sum(loop.reductions for loop in loops) if program else 0

    inputs, outputs = design.inputs_of(name), design.outputs.get(name, [])
    handed = [each.tile for each in design.handoffs.values() if not each.to_vector]
    handed += [design.prologue.tile] if design.prologue else []
    handed += [each.tile for each in design.feeds.values()]
    return _Counts(
        tuple(loops),
        row_ops,
        instructions,
        (
            *(each.moved for each in inputs if each.moved != each.computed),
            *(each.computed for each in outputs if each.moved != each.computed),
        ),
        tuple(each.tensor for each in inputs),
        tuple(each.tensor for each in outputs),
        sum(tile.name in design.handoffs for tile in design.reads(name)),
        sum(tile.dtype.bits // 8 for tile in handed if tile in routine.stores),
    )
