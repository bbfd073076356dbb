"""The time on a CPU, where one core does a block's work in turn, out of order and through caches.

The figures are for a core with two 16-lane FMA ports. Narrower ones rank plans alike.
"""

from __future__ import annotations

import math

from pto_inductor import chip
from pto_inductor.scheduler.cost.workload import Matmul, VectorWork, Workload
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.symbols import tile_size
from pto_inductor.scheduler.traits import sums_on_cube

_LANES = chip.REGISTER_BYTES // 4
_ROWS_FOR_ALL_THREADS = 1024
_NEAR_ELEMENTS = 2**14  # a larger tile of results pushes the factors out of L2
_FAR_ELEMENT_CYCLES = 0.7
_STRAGGLING = 0.3  # threads differ in speed, so the first to end waits for this much of a piece of work
_MOST_STRAGGLING = 0.08  # of all its work
_STREAMED_ROWS = 16  # up to here a matmul reads its weights once, where they lie
_STREAM_START_CYCLES = 6000  # the weights have flushed the caches, and the prefetcher starts anew
CACHED_ELEMENTS = 2**21  # a CPU fetches a larger matrix from memory for each tile of rows
_ROWS_OF_ONE_PASS = 512  # and a smaller one too, if this few rows use it
_SHORT_RUN_CYCLES = 600  # to start on a row of codes in memory, and to add up its dot product
_SAVED_BY_A_MISSING_ROW = 0.6  # of a row's time, in a last tile that is not full
_CACHE_BYTES_PER_CYCLE = 24
_SLICE_DEPTH = 1024  # the runtime takes so much of K at a time
_L2_ELEMENTS = 2**17
_L3_BYTES = 2**25  # a launch that moves more is at memory's speed


def cycles(plan: Plan, work: Workload) -> float:
    design, form = plan.design, plan.design.form
    rows, sharers = plan.sizes[form.held], design.style.sharers if design.products else 1
    task = 300.0 * len(design.stages) * design.style.sharers
    task += sum(_multiplying(plan, work, matmul) * matmul.share for matmul in work.matmuls)
    for routine in filter(None, (*work.vector, work.prologue)):
        share = routine.share * sharers
        task += _computing(plan, routine, runs=share * work.tasks * work.works) * share
    for feed in work.vector[len(work.vector) - len(design.feeds) :]:
        task += max((copy.lines for copy in feed.loads), default=0) * _SHORT_RUN_CYCLES * feed.share * sharers
    # With a prologue a thread takes whole strips of rows, and a few rows would leave the others idle.
    idle = max(_ROWS_FOR_ALL_THREADS / rows, 1) if design.prologue else 1
    side = plan.value(tile_size(form.held))
    if form.stages.late and rows > side:  # the last tile of rows is not evened out with the others
        missing = -rows % side
        task *= 1 - _SAVED_BY_A_MISSING_ROW * missing / (rows + missing)
    rounds = math.ceil(work.works / work.workers)
    if rows <= _STREAMED_ROWS and not form.stages.late:
        task += _STREAM_START_CYCLES * len(work.matmuls)  # memory sets the pace, alike for all threads
    elif work.workers > 1:
        task *= 1 + min(_STRAGGLING / rounds, _MOST_STRAGGLING)
    return rounds * work.tasks * task * idle


def _multiplying(plan: Plan, work: Workload, matmul: Matmul) -> float:
    design, form, lanes = plan.design, plan.design.form, work.vector[0].lanes
    narrow = 1 + 0.4 * (math.ceil(lanes / _LANES) * _LANES / lanes - 1)  # the micro-kernel is a register wide
    arithmetic = matmul.m * matmul.n * (matmul.k + 8) / 32 * narrow
    # The right factor is packed unless a vector stage wrote it. The left is read where it lies.
    right = matmul.product.right
    is_reused = form.stages.late or plan.sizes[form.held] > _ROWS_OF_ONE_PASS
    cached = is_reused and plan.sizes[form.streamed] * matmul.k <= CACHED_ELEMENTS
    packing = matmul.n * matmul.k * (0.15 if cached else 0.6) * bool(right.operand and not right.resident)
    spilled = 0 if design.on_chip else matmul.m * matmul.n * design.passes
    loading = sum(each.size for each in matmul.loads) * matmul.chunks / 64
    far = max(matmul.m * matmul.n - _NEAR_ELEMENTS, 0)
    if form.stages.late and not sums_on_cube(form):  # each vector core's part is multiplied by itself
        loading = loading * design.style.sharers + far / 8
    elif form.streamed not in form.reduced:  # a split that spares a row's tile would store all of them
        spilled += far * _FAR_ELEMENT_CYCLES
        if plan.order == "columns" and matmul.m * min(matmul.k, _SLICE_DEPTH) > _L2_ELEMENTS:
            loading *= 2  # the rows were to stay in L2, from one tile to the next
    return arithmetic + packing + spilled + loading


def _computing(plan: Plan, routine: VectorWork, runs: float) -> float:
    """For one of its `runs` in the launch."""
    vectors = routine.lines * math.ceil(routine.lanes / 16)
    each = sum((loop.ops + 10 * loop.slow_ops + loop.accesses) / 2 for loop in routine.loops)
    each += routine.tile_instructions
    rows = routine.row_ops * (1 if routine.transposed else routine.lines) * 6
    moved = sum(copy.size for copy in (*routine.loads, *routine.stores))
    rate = _CACHE_BYTES_PER_CYCLE if moved * runs <= _L3_BYTES else plan.design.machine.memory_bytes_per_cycle
    return vectors * each + rows + moved / rate + routine.handed_bytes / _CACHE_BYTES_PER_CYCLE
