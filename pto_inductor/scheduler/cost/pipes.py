"""The time on the chip, where a block's pipes and cores work at once, and all blocks share L2 and memory.

It follows the simulator's timing model in closed form: the first task goes through every stage, and each
later one adds the time of whatever is busiest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pto_inductor import chip
from pto_inductor.scheduler.cost.workload import Copy, Loop, Matmul, VectorWork, Workload
from pto_inductor.scheduler.form import PART, Output, Tensor
from pto_inductor.scheduler.grid import BAND
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import Sizes
from pto_inductor.scheduler.vector.shuffles import Shuffles

_LANES = chip.REGISTER_BYTES // 4
_FITTED = chip.FITTED
_L2_BYTES_PER_CYCLE = chip.L2_BYTES_PER_US / chip.CLOCK_MHZ
_KEPT_BYTES = 0.7 * chip.L2_BYTES  # what L2 holds on to, while the rest streams through it
_VECTOR_START = chip.VF_START_CYCLES + chip.VF_DRAIN_CYCLES
# Round figures that make vector functions take what they do in the timing model.
_LINK, _REDUCING, _OVERLAP = 4, 18, 260
_RIVALS = 0.04  # pipes that are nearly as busy as the busiest make it wait now and then


class _Stage(NamedTuple):
    """For one task."""

    period: float  # from one task to the next
    latency: float  # from its start to its end
    handing: float  # for which it holds a tile that is handed over


@dataclass
class _Links:
    """L2 and memory. A block has the share of them that it has of the traffic."""

    rivals: float  # all the traffic, over the busiest block's
    memory_bytes_per_cycle: float
    misses: dict[Tensor, float]  # the bytes that come from memory, for each that is copied

    def time(self, copies: Iterable[Copy], rate: float, cores: int = 1) -> float:
        """A pipe waits for each copy, so one that hits in L2 leaves memory idle."""
        cycles = 0.0
        for copy in copies:
            is_load = not isinstance(copy.tensor, Output)
            missed = copy.size * self.misses[copy.tensor] if copy.tensor and is_load else 0
            shared = max(_moved(copy) / _L2_BYTES_PER_CYCLE, missed / self.memory_bytes_per_cycle)
            rows = missed / copy.line_bytes * _FITTED.missed_row_cycles
            cycles += max(
                _moved(copy) / rate,
                rows,
                shared * self.rivals * cores,
                _FITTED.copy_cycles * copy.instructions,
            )
        return cycles

    def latency(self, copies: Iterable[Copy]) -> float:
        waits = (
            _FITTED.memory_latency_cycles
            if copy.tensor and self.misses[copy.tensor]
            else _FITTED.l2_latency_cycles
            for copy in copies
        )
        return max(waits, default=0)


def cycles(plan: Plan, work: Workload, cached: Collection[str]) -> float:
    design, rounds = plan.design, math.ceil(work.works / work.workers)
    tasks, copies = rounds * work.tasks, list(_copies(plan, work))
    misses = _misses(plan, work, copies, cached)
    links = _Links(work.works / rounds, design.machine.memory_bytes_per_cycle, misses)
    # A store does not wait for memory, but the loads behind it do.
    loaded, stored = (
        sum(
            copy.size * count * misses[copy.tensor]
            for copy, count in copies
            if copy.tensor and isinstance(copy.tensor, Output) == is_output
        )
        for is_output in (False, True)
    )
    behind = max(1 - 1.5 / tasks, 0) * bool(loaded)
    in_memory = max(loaded + stored * behind, stored - _KEPT_BYTES / work.works / work.tasks)
    in_l2 = sum(_moved(copy) * count for copy, count in copies if not isinstance(copy.tensor, Output))
    shared = links.rivals * max(in_l2 / _L2_BYTES_PER_CYCLE, in_memory / links.memory_bytes_per_cycle)

    cube, vector = _cube(plan, work, links), _vector(plan, work.vector, links)
    signals = len(design.handoffs) * (
        _FITTED.core_signal_cycles + _FITTED.l2_latency_cycles * (not design.on_chip)
    )
    periods = [cube.period, vector.period, shared]
    if design.products:  # a handoff's slot is taken from the stage that fills it until the next is done
        slots = min(each.slots for each in design.handoffs.values())
        periods.append((cube.handing + vector.handing + 2 * signals) / (slots * len(design.handoffs)))
        if design.form.stages.late and design.style.preload < 2:
            periods.append((cube.period + vector.period + signals) / (design.style.preload + 1.1))
    *rivals, busiest = sorted(periods)
    period = busiest + _RIVALS * sum(each**2 for each in rivals) / busiest
    prologue = _vector(plan, [work.prologue], links).latency * tasks if work.prologue else 0
    busy = max(cube.latency + vector.latency + signals + (tasks - 1) * period, shared * tasks)
    return _FITTED.dispatch_cycles * (min(work.works, work.workers) - 1) + prologue + busy


def _moved(copy: Copy) -> float:
    """Memory moves in whole lines."""
    spare = 0 if copy.is_aligned else chip.GM_LINE_BYTES - 1
    return copy.lines * math.ceil((copy.line_bytes + spare) / chip.GM_LINE_BYTES) * chip.GM_LINE_BYTES


def _copies(plan: Plan, work: Workload) -> Iterator[tuple[Copy, float]]:
    """Each with how many of it a block makes in an average task."""
    for matmul in work.matmuls:
        yield from ((copy, matmul.chunks * matmul.share) for copy in matmul.loads)
        yield from ((copy, 1 / work.tasks) for copy in matmul.resident)
        if matmul.product.output or not plan.design.on_chip:
            yield Copy(None, matmul.m, matmul.n * 4), _leaving_share(plan, work, matmul)
    cores = plan.design.style.sharers if work.matmuls else 1
    for routine in filter(None, (*work.vector, work.prologue)):
        yield from ((copy, routine.share * cores) for copy in (*routine.loads, *routine.stores))


def _leaving_share(plan: Plan, work: Workload, matmul: Matmul) -> float:
    stays = matmul.product.output and matmul.product.summed == plan.design.form.streamed
    return 1 / work.tasks if stays else matmul.share


def _misses(
    plan: Plan, work: Workload, copies: list[tuple[Copy, float]], cached: Collection[str]
) -> dict[Tensor, float]:
    """Each tensor comes from memory once, and again for each round of work if L2 cannot keep it."""
    design, copied = plan.design, defaultdict[Tensor, float](float)
    for copy, count in copies:
        if copy.tensor:
            copied[copy.tensor] += copy.size * count * work.tasks * work.works
    rounds, misses = math.ceil(work.works / work.workers), {}
    for copy, tensor in ((copy, copy.tensor) for copy, _ in copies if copy.tensor):
        size = _bytes(tensor, plan, plan.sizes)
        reads, times = max(copied[tensor] / size, 1), float(tensor.name not in cached or size > _KEPT_BYTES)
        if design.form.held not in tensor.dims and size / plan.sizes.batch > _KEPT_BYTES:
            # Tiles of rows that run side by side share one read of it.
            times = rounds * design.passes if design.has_steps else math.ceil(reads / BAND)
        elif size / rounds > _KEPT_BYTES:
            times = design.passes
        misses[tensor] = min(times / reads, 1) * (1 + _FITTED.memory_row_bytes / copy.line_bytes)
    return misses


def _bytes(tensor: Tensor, plan: Plan, sizes: Sizes) -> int:
    form = plan.design.form
    grains = dict(getattr(tensor, "grains", ()))
    plane = math.prod(
        -(-sizes[axis] // grains.get(axis, 1)) for axis in tensor.dims if axis and axis not in form.batch
    )
    batch = (
        sizes.batch // dict(sizes.repeats).get(tensor.name, 1) * (sizes.parts if PART in tensor.dims else 1)
    )
    return plane * batch * tensor.dtype.itemsize


def _cube(plan: Plan, work: Workload, links: _Links) -> _Stage:
    design = plan.design
    pipes = dict.fromkeys(("M", "MTE1", "MTE2", "FIX"), 0.0)
    stalled = latency = handing = 0.0
    for matmul in work.matmuls:
        product, width = matmul.product, matmul.product.dtype.bits / 8
        depth = math.ceil(matmul.k / matmul.chunks / chip.FRACTAL_ROWS) * chip.FRACTAL_ROWS
        steps = math.ceil(depth / plan.value(product.step))
        multiply = matmul.m * matmul.n * depth / chip.CUBE_MACS_PER_CYCLE[product.dtype.bits]
        multiply += _FITTED.matmul_cycles * steps
        move = (matmul.m + matmul.n) * depth * width / chip.L1_TO_L0_BYTES_PER_CYCLE
        move += 2 * chip.MOVE_CYCLES * steps
        load = links.time(matmul.loads, chip.L2_READ_BYTES_PER_CYCLE)
        once = links.time(matmul.resident, chip.L2_READ_BYTES_PER_CYCLE) / work.tasks
        is_split = design.on_chip and product.name in design.handoffs
        rate = chip.FIX_BYTES_PER_CYCLE * design.style.sharers if is_split else chip.L2_WRITE_BYTES_PER_CYCLE
        drain = matmul.m * matmul.n * 4 / rate + chip.FIX_INSTRUCTION_CYCLES
        drain *= _leaving_share(plan, work, matmul) / matmul.share

        # A chunk's slots in L1 are free once its last step is in L0.
        turn = (multiply + move + 2 * _FITTED.pipe_signal_cycles * steps) / steps
        use = turn * steps if design.style.depth == 1 else max(multiply, move, turn * steps / 2)
        held = max(use - multiply / steps, move)
        loaded = [
            each.buffer
            for each in (product.left, product.right)
            if each.operand and not (each.resident or each.is_fed)
        ]
        slots = min((plan.slots[name] for name in loaded), default=2)
        chunk = max(load, use, (load + links.latency(matmul.loads) + held) / slots)
        overlaps = plan.slots[product.acc] > 1 or len(work.matmuls) > 1
        ahead = 0 if overlaps else max(drain - (chunk - use) * (slots - 1), 0)
        stalled += (chunk * matmul.chunks + ahead + once) * matmul.share
        first = (
            load + once * work.tasks + links.latency((*matmul.loads, *matmul.resident)) + move / steps + use
        )
        latency += (first + chunk * (matmul.chunks - 1) + drain) * matmul.share
        for pipe, each in (("M", multiply), ("MTE1", move), ("MTE2", load)):
            pipes[pipe] += each * matmul.chunks * matmul.share
        pipes["FIX"] += drain * matmul.share
        handing += drain * matmul.share
    # The matmuls of different stages fill each other's waits.
    overlapped = design.form.stages.late and design.style.preload and design.style.depth > 1
    return _Stage(max(*pipes.values(), stalled / 2 if overlapped else stalled), latency, handing)


def _vector(plan: Plan, routines: Iterable[VectorWork], links: _Links) -> _Stage:
    design = plan.design
    cores = design.style.sharers if design.products else 1
    loading = computing = storing = waiting = 0.0
    for routine in routines:
        load = links.time(routine.loads, chip.L2_READ_BYTES_PER_CYCLE, cores)
        store = links.time(routine.stores, chip.UB_TO_GM_BYTES_PER_CYCLE, cores)
        loading += load * routine.share
        waiting += links.latency(routine.loads) * routine.share
        computing += _arithmetic(routine) * routine.share
        storing += (store + routine.handed_bytes / chip.UB_TO_L1_BYTES_PER_CYCLE) * routine.share

    def slots(names: Iterable[str]) -> int:
        return min(
            (plan.slots[name] for name in names if design.buffers[name].may_double),
            default=design.style.depth,
        )

    inputs = slots(each.moved.name for each in design.inputs.values())
    outputs = slots(each.moved.name for stored in design.outputs.values() for each in stored)
    period = max(
        loading, computing, storing, (loading + waiting + computing) / inputs, (computing + storing) / outputs
    )
    # Loads go ahead while the cube works.
    fetching = 0 if design.products and not design.prologue and design.on_chip else loading + waiting
    return _Stage(period, fetching + computing + storing + _FITTED.l2_latency_cycles, computing)


def _arithmetic(routine: VectorWork) -> float:
    chunks = math.ceil(routine.lanes / _LANES)
    turning = sum(_turning(routine, each) for each in routine.turned)
    if routine.tile_instructions:
        loop = chip.TILE_LOOPS["binary"][0]
        each = routine.lines * (loop.per_register * chunks + loop.per_row) + loop.fixed
        return turning + (routine.tile_instructions + 1) * each + routine.row_ops * loop.fixed
    # Each line of a plain frame, and each chunk of a transposed one, goes through all the sweeps in turn.
    outer, inner = (chunks, routine.lines) if routine.transposed else (routine.lines, chunks)
    each = (
        inner
        * sum(_issue_cycles(loop, not (routine.transposed or loop.reductions)) for loop in routine.loops)
        + routine.row_ops / 2
    )
    ends = (
        sum(loop.path / 2 + _REDUCING * bool(loop.reductions) for loop in routine.loops) + routine.row_ops * 2
    )
    # The end of a reduction is hidden by as much of the next line as the queue holds, but for a barrier.
    instructions = inner * sum(loop.ops + loop.accesses for loop in routine.loops) + routine.row_ops
    exposed = 1.1 if routine.has_barrier else 0.85 * instructions / (instructions + chip.VF_QUEUE_DEPTH)
    waits = any(loop.reductions for loop in routine.loops) * exposed * ends
    return turning + _VECTOR_START + ends + outer * each + (outer - 1) * waits


def _turning(routine: VectorWork, shuffles: Shuffles | None) -> float:
    if shuffles:
        return _VECTOR_START + sum(
            shuffles.registers * max(each / 2, 1) + _VECTOR_START for each in shuffles.passes
        )
    loop = chip.TILE_LOOPS["gather"][0]
    return (loop.per_register * math.ceil(routine.lanes / _LANES) + loop.per_row) * routine.lines + loop.fixed


def _issue_cycles(loop: Loop, makes_masks: bool) -> float:
    """Two ops a cycle, and more as a loop gets too long for its iterations to overlap."""
    ports = max(
        (loop.ops + makes_masks) / 2, 2 * loop.slow_ops, loop.accesses / 2, 1, _LINK * loop.is_chained
    )
    return ports + loop.path * max(loop.ops + loop.accesses - 4, 0) / _OVERLAP
