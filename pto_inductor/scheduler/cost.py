"""Analytic estimates of a plan's time. They only have to rank plans, and take microseconds each."""

from __future__ import annotations

import math

from pto_inductor import chip
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.symbols import tile_size
from pto_inductor.scheduler.traits import sums_on_cube
from pto_inductor.scheduler.workload import Loop, Matmul, VectorWork, workload

_LANES = chip.REGISTER_BYTES // 4
# Round figures in cycles, chosen so that plans rank as they do in the timing model.
_LOAD_LATENCY, _COPY_START, _HANDOFF_LATENCY = 300, 30, 150
_VECTOR_START, _VECTOR_LATENCY = 50, 8
_OVERLAPPING_OPS = 12
_VECTOR_GM_BYTES_PER_CYCLE = 45
_ROWS_FOR_ALL_THREADS = 1024
_NEAR_ELEMENTS = 2**14  # a larger tile of scores pushes the keys and values out of L2
_CACHED_ELEMENTS = 2**21  # a CPU fetches a larger matrix from memory for each tile of rows


def estimate(plan: Plan) -> float:
    """In cycles of one core, or of one block of the chip."""
    return _with_pipes(plan) if plan.design.machine.has_pipes else _in_turn(plan)


def _with_pipes(plan: Plan) -> float:
    design, work = plan.design, workload(plan)
    pipes = dict.fromkeys(("M", "MTE1", "MTE2", "FIX", "V", "vector MTE2", "MTE3"), 0.0)
    cube = chain = 0.0  # the cube's time given its own stalls, and the latency of one task through all stages
    for matmul in work.matmuls:
        cycles = _cube_pipes(plan, matmul, work.fill)
        for pipe, each in cycles.items():
            pipes[pipe] += each * matmul.share
        product = matmul.product
        chunks = math.ceil(matmul.k / plan.value(product.k))
        steps = chunks * math.ceil(plan.value(product.k) / plan.value(product.step))
        loads = cycles["MTE2"] + _LOAD_LATENCY * chunks * bool(matmul.loaded_bytes)
        multiply = cycles["M"] + (cycles["MTE1"] if design.style.depth == 1 else 0)
        streamed = [
            factor.buffer
            for factor in (product.left, product.right)
            if factor.operand and not factor.resident
        ]
        prefetched = all(plan.slots[buffer] > 1 for buffer in streamed)
        stalled = max(multiply, (multiply + loads) / 2) if prefetched else multiply + loads
        drained = plan.slots[product.acc] > 1 or len(work.matmuls) > 1
        cube += (stalled + (0 if drained else cycles["FIX"])) * matmul.share
        chain += (stalled + cycles["MTE1"] / steps + cycles["FIX"]) * matmul.share

    transfers = [*design.inputs.values(), *(each for stored in design.outputs.values() for each in stored)]
    moving = [each.moved.name for each in transfers if design.buffers[each.moved.name].may_double]
    overlapped = design.style.depth > 1 and all(plan.slots[name] > 1 for name in moving)
    vector = prologue = 0.0
    for routine in filter(None, (*work.vector, work.prologue)):
        compute = _vector_cycles(routine, work.fill) * routine.share
        load = routine.loaded_bytes * work.fill / _VECTOR_GM_BYTES_PER_CYCLE * routine.share
        to_l1 = design.on_chip and bool(design.form.stages.late)
        rate = chip.UB_TO_L1_BYTES_PER_CYCLE if to_l1 else _VECTOR_GM_BYTES_PER_CYCLE
        store = routine.stored_bytes * work.fill / rate * routine.share
        latency = _LOAD_LATENCY * bool(routine.loaded_bytes) * routine.share
        if routine is work.prologue:  # the cube waits for all of it
            prologue = compute + load + latency
            continue
        for pipe, each in (("V", compute), ("vector MTE2", load), ("MTE3", store)):
            pipes[pipe] += each
        vector += compute + (0 if overlapped else load + latency + (0 if to_l1 else store))
        chain += compute + load + latency + store

    chain += len(design.handoffs) * (_HANDOFF_LATENCY + (0 if design.on_chip else _LOAD_LATENCY))
    # L0C holds one more tile, so even a serial kernel's cube runs a task ahead of a last vector stage.
    in_flight = design.style.preload + (2 if len(design.stages) < 3 else 1.2)
    period = max(*pipes.values(), cube, vector, chain / in_flight)
    cores = design.machine.blocks if design.products else design.machine.vector_cores
    if prologue:  # a block takes whole rows, and there may be too few to go round
        held = design.form.held
        cores = min(cores, math.ceil(plan.sizes[held] / plan.value(tile_size(held))) * plan.sizes.batch)
    return max(work.tasks / cores, 1) * (prologue + period + 0.05 * sum(pipes.values())) + chain


def _cube_pipes(plan: Plan, matmul: Matmul, fill: float) -> dict[str, float]:
    product, design = matmul.product, plan.design
    steps = math.ceil(matmul.k / plan.value(product.step))
    chunks = math.ceil(matmul.k / plan.value(product.k))
    macs = matmul.m * matmul.n * matmul.k * fill
    split = design.on_chip and product.name in design.handoffs
    fix_rate = (
        chip.FIX_BYTES_PER_CYCLE * chip.VECTOR_CORES_PER_BLOCK if split else chip.L2_READ_BYTES_PER_CYCLE
    )
    leaves_each_task = product.output is None or product.summed == design.form.held
    return {
        "M": macs / chip.CUBE_MACS_PER_CYCLE[product.dtype.bits] + 8 * steps,
        "MTE1": (matmul.m + matmul.n) * matmul.k * product.dtype.bits / 8 / chip.L1_TO_L0_BYTES_PER_CYCLE
        + _COPY_START * steps,
        "MTE2": matmul.loaded_bytes / chip.L2_READ_BYTES_PER_CYCLE + _COPY_START * 2 * chunks,
        "FIX": (matmul.m * matmul.n * 4 * fill / fix_rate + _COPY_START) * leaves_each_task,
    }


def _vector_cycles(routine: VectorWork, fill: float) -> float:
    chunks = math.ceil(routine.lanes / _LANES)
    registers = routine.lines * chunks * fill
    if routine.tile_instructions:
        each = routine.lines * fill * (2 * chunks + 3) + _VECTOR_START
        return (routine.tile_instructions + 1) * each + routine.row_ops * _VECTOR_START
    issue = sum(max(_issue_cycles(loop), loop.accesses / 2, 1) for loop in routine.loops)
    # Work on a whole row is a chain of latencies. Unless the frame is transposed, rows overlap each other.
    waits = routine.row_ops + 4 * sum(loop.reductions for loop in routine.loops)
    rows = chunks * _VECTOR_LATENCY if routine.transposed else routine.lines * 2
    return _VECTOR_START + registers * issue + waits * rows


def _issue_cycles(loop: Loop) -> float:
    """Two ops a cycle, until the loop is too long for its iterations to overlap."""
    return (loop.ops + loop.slow_ops + max(loop.ops - _OVERLAPPING_OPS, 0)) / 2


def _in_turn(plan: Plan) -> float:
    """For a core with two 16-lane FMA ports. Narrower ones rank plans alike."""
    design, work = plan.design, workload(plan)
    sharers = design.style.sharers if design.products else 1
    cycles = 300.0 * len(design.stages) * design.style.sharers
    lanes = work.vector[0].lanes
    narrow = 1 + 0.4 * (math.ceil(lanes / _LANES) * _LANES / lanes - 1)  # the micro-kernel is a register wide
    for matmul in work.matmuls:
        arithmetic = matmul.m * matmul.n * (matmul.k + 8) / 32 * narrow
        # The right factor is packed unless a vector stage wrote it. The left is read where it lies.
        right = matmul.product.right
        cached = plan.sizes[design.form.streamed] * matmul.k <= _CACHED_ELEMENTS
        packing = (
            matmul.n * matmul.k * (0.15 if cached else 0.6) if right.operand and not right.resident else 0
        )
        spilled = 0 if design.on_chip else matmul.m * matmul.n * design.passes
        loading = matmul.loaded_bytes / 64
        if design.form.stages.late and not sums_on_cube(
            design.form
        ):  # each vector core's part is multiplied by itself
            loading = loading * sharers + max(matmul.m * matmul.n - _NEAR_ELEMENTS, 0) / 8
        cycles += (arithmetic + packing + spilled + loading) * work.fill * matmul.share
    for routine in filter(None, (*work.vector, work.prologue)):
        vectors = routine.lines * routine.lanes * work.fill / 16
        each = sum((loop.ops + 10 * loop.slow_ops + loop.accesses) / 2 for loop in routine.loops)
        each += routine.tile_instructions
        rows = routine.row_ops * (1 if routine.transposed else routine.lines) * 6
        copies = (routine.loaded_bytes + routine.stored_bytes) * work.fill / 24
        cycles += (vectors * each + rows + copies) * routine.share * sharers
    # With a prologue a thread takes whole strips of rows, and a few rows would leave the others idle.
    idle = max(_ROWS_FOR_ALL_THREADS / plan.sizes[design.form.held], 1) if design.prologue else 1
    return work.tasks * cycles * idle
