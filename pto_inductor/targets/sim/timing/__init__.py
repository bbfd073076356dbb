"""The timing model. It runs a kernel's control flow again, without data, when somebody asks for a time."""

from __future__ import annotations

import contextlib
import gc
import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pto_inductor import chip as hardware
from pto_inductor.chip import CLOCK_MHZ, FITTED, VECTOR_CORES_PER_BLOCK, Chip, Fitted
from pto_inductor.errors import KernelError, Span
from pto_inductor.ir.nodes import Kernel
from pto_inductor.ir.types import Pipe, Side
from pto_inductor.report.extents import Extent
from pto_inductor.report.residue import Resident
from pto_inductor.report.roofline import Work
from pto_inductor.targets.sim.cores import CUBE
from pto_inductor.targets.sim.memory import Argument
from pto_inductor.targets.sim.timing.lockstep import Irregular, Lockstep, survey_in_lockstep
from pto_inductor.targets.sim.timing.memory import Misses
from pto_inductor.targets.sim.timing.profile import Profile
from pto_inductor.targets.sim.timing.program import (
    DatalessCore,
    MatmulTally,
    ScalarReader,
    full_program,
    matmul_program,
    reading_program,
    survey_program,
)
from pto_inductor.targets.sim.timing.recorder import Recorder
from pto_inductor.targets.sim.timing.replay import BlockRun, Link, Replay, label
from pto_inductor.targets.sim.timing.survey import Survey, Surveyor, gathered
from pto_inductor.targets.sim.translate import Program

REPLAYED_OPS = 5_000  # with more ops than this in a launch, only its heaviest blocks are replayed
BOUND_SHARE = 0.7  # of the time, from which a pipe is called the bottleneck
WORK = {
    "cube M": "matrix products",
    "cube MTE1": "moves from L1 to L0",
    "cube MTE2": "loads into L1",
    "cube FIX": "copies out of the accumulator",
    "cube S": "the cube core's scalar accesses",
    "vector V": "vector arithmetic",
    "vector MTE2": "loads into UB",
    "vector MTE3": "copies out of UB",
    "vector S": "a vector core's scalar accesses",
    "L2": "L2 bandwidth",
    "memory": "memory bandwidth",
}


class Model:
    """What the launches of one kernel share."""

    def __init__(self, kernel: Kernel, as_written: Kernel) -> None:
        """In `kernel`, the pipeline and the mutexes are expanded."""
        self.kernel, self._as_written = kernel, as_written
        sides = kernel.sides or {Side.VECTOR}
        vectors = 0 if Side.VECTOR not in sides else VECTOR_CORES_PER_BLOCK if Side.CUBE in sides else 1
        self.cores = [CUBE] * (Side.CUBE in sides) + list(range(1, 1 + vectors))
        self._sides = sides

    @cached_property
    def lockstep(self) -> dict[Side, Lockstep] | None:
        """A pipeline only delays copies, and would tie each turn of its loop to the one before."""
        try:
            return {side: Lockstep(self._as_written, side) for side in self._sides}
        except Irregular:
            return None

    @cached_property
    def surveys(self) -> dict[Side, Program]:
        return {side: survey_program(self.kernel, side) for side in self._sides}

    @cached_property
    def readers(self) -> dict[Side, Program]:
        return {side: reading_program(self.kernel, side) for side in self._sides}

    @cached_property
    def matmuls(self) -> Program:
        return matmul_program(self.kernel)

    @cached_property
    def programs(self) -> dict[Side, Program]:
        return {side: full_program(self.kernel, side) for side in self._sides}


@dataclass(frozen=True)
class Timeline:
    runs: dict[int, BlockRun]  # the blocks that were replayed
    starts: dict[int, float]  # of those, in cycles from the launch
    cycles: float

    @property
    def slowest(self) -> int:
        return max(self.runs, key=lambda block: self.runs[block].cycles)


@dataclass(frozen=True)
class Timing:
    """The modelled time of one launch. Nothing is computed until a property is read."""

    model: Model
    blocks: int
    chip: Chip
    arguments: Sequence[Any]  # a pointer's is the extent of its tensor
    scalar_reads: Mapping[tuple[int, int], list[Any]]  # by block and core; missing ones read as 0
    shapes: tuple[tuple[int, ...], ...]  # of its tensors
    residue: tuple[Resident, ...] = ()  # what is in L2 at the launch
    shared: dict[Hashable, Any] = field(default_factory=dict)  # with equal launches on other tensors

    def after(self, residue: tuple[Resident, ...], shared: dict[Hashable, Any]) -> Timing:
        return replace(self, residue=residue, shared=shared)

    def reading(self, arguments: Mapping[str, Argument]) -> Timing:
        """For a launch that computed nothing, though these of its tensors have values."""
        places = [(block, core) for block in range(self.blocks) for core in self.model.cores]
        reads = {at: self._execute(self.model.readers, ScalarReader(arguments), *at).found for at in places}
        return replace(self, scalar_reads=reads)

    @property
    def total_us(self) -> float:
        return self.timeline.cycles / CLOCK_MHZ

    @cached_property
    def reads(self) -> tuple[Extent, ...]:
        return self._touched(loads=True)

    @cached_property
    def writes(self) -> tuple[Extent, ...]:
        return self._touched(loads=False)

    @cached_property
    def work(self) -> Work:
        """What the kernel itself says has to be done: every matmul that it runs, and each byte once."""
        cycles = 0.0
        for block in range(self.blocks) if CUBE in self.model.cores else ():
            tally = MatmulTally(self._reads(block, CUBE))
            cycles += self._execute({Side.CUBE: self.model.matmuls}, tally, block, CUBE).cycles
        return Work(self.reads, self.writes, cube_cycles=cycles, shapes=self.shapes)

    def _touched(self, loads: bool) -> tuple[Extent, ...]:
        storages = list(self._storages)
        return tuple(each._replace(storage=storages[each.storage]) for each in self._survey.touched[loads])

    @cached_property
    def busy_by_core(self) -> dict[tuple[int, Pipe], float]:
        """For each pipe, the share of the slowest block's time, launch included, that it is busy."""
        return {
            place: self._share(sum(each.stop - each.start for each in slices))
            for place, slices in self._slowest.slices.items()
        }

    @cached_property
    def busy(self) -> dict[str, float]:
        """The same for each kind of pipe, by the busier of two vector cores, and for the links."""
        run = self._slowest
        shares = dict.fromkeys(WORK, 0.0) | {
            "L2": self._share(max(run.l2_reads.busy, run.l2_writes.busy)),
            "memory": self._share(run.memory.busy),
        }
        for place, share in self.busy_by_core.items():
            shares[label(*place)] = max(shares.get(label(*place), 0), share)
        return {name: share for name, share in shares.items() if share}

    def _share(self, cycles: float) -> float:
        return min(1.0, cycles / (self._slowest.cycles + FITTED.launch_cycles))

    @cached_property
    def profile(self) -> Profile:
        return Profile(self)

    @cached_property
    def bottleneck(self) -> str:
        launching = FITTED.launch_cycles + FITTED.dispatch_cycles * (self.blocks - 1)
        if launching >= self.timeline.cycles / 2 or not self.busy:
            return "Bound by the launch: there is little work."
        # A copy that waits for bandwidth holds its pipe, so a full link explains a busy pipe.
        name = max(self.busy, key=lambda name: self.busy[name] + 0.1 * (name in ("L2", "memory")))
        lines: dict[Span, float] = defaultdict(float)
        for place, slices in self._slowest.slices.items():
            for each in slices if label(*place) == name else ():
                lines[each.site.span] += each.stop - each.start
        span = max(lines, key=lines.__getitem__, default=None)
        where = f", most of all at {Path(span.file).name}:{span.line}" if span else ""
        if self.busy[name] >= BOUND_SHARE:
            return f"Bound by {WORK[name]}{where}."
        return f"Bound by waiting between pipes; the largest share goes to {WORK[name]}{where}."

    @property
    def _slowest(self) -> BlockRun:
        return self.timeline.runs[self.timeline.slowest]

    @cached_property
    def timeline(self) -> Timeline:
        return self._once((self._key, self.chip, self._residue), lambda: self.replay(FITTED))

    @cached_property
    def _storages(self) -> dict[int, int]:
        """Numbered anew, so that the layers of a model make equal launches."""
        storages = dict.fromkeys(each.storage for each in self.arguments if isinstance(each, Extent))
        return {storage: number for number, storage in enumerate(storages)}

    def _renumbered(self, value: Any) -> Any:
        if isinstance(value, Extent):
            return value._replace(storage=self._storages[value.storage])
        return tuple(value) if isinstance(value, list) else value

    @cached_property
    def _arguments(self) -> tuple[Any, ...]:
        return tuple(map(self._renumbered, self.arguments))

    @cached_property
    def _residue(self) -> tuple[Resident, ...]:
        own = (each for each in self.residue if each.extent.storage in self._storages)
        return tuple(each._replace(extent=self._renumbered(each.extent)) for each in own)

    @cached_property
    def _key(self) -> Hashable:
        reads = tuple((place, tuple(values)) for place, values in self.scalar_reads.items())
        return self.model, self.blocks, self._arguments, reads

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self.shared:
            with _without_collections():
                self.shared[key] = compute()
        return self.shared[key]

    def _indices(self, block: int, core: int) -> tuple[int, ...]:
        subblocks = len(self.model.cores) - 1 if core != CUBE and CUBE in self.model.cores else 1
        subblock = max(0, core - 1)
        return block * subblocks + subblock, self.blocks, subblock, subblocks

    def _execute(self, programs: dict[Side, Program], target: DatalessCore, block: int, core: int) -> Any:
        try:
            with np.errstate(all="ignore"):
                for _ in programs[_side(core)].run(target, self._indices(block, core), self._arguments):
                    pass
        except KernelError as error:
            raise error.with_traceback(None) from None
        return target

    def _reads(self, block: int, core: int) -> list[Any]:
        return self.scalar_reads.get((block, core), [])

    @property
    def _together(self) -> int:
        """How many blocks run at once."""
        return min(
            self.blocks, self.chip.blocks * (1 if CUBE in self.model.cores else VECTOR_CORES_PER_BLOCK)
        )

    @property
    def _survey(self) -> Survey:
        return self._once(self._key, self._take_survey)

    def _take_survey(self) -> Survey:
        places = [(block, core) for block in range(self.blocks) for core in self.model.cores]
        if not any(self.scalar_reads.values()) and self.model.lockstep:
            cores = {place: (_side(place[1]), self._indices(*place)) for place in places}
            arguments = dict(zip(self.model.kernel.params, self._arguments, strict=True))
            with contextlib.suppress(Irregular):
                return survey_in_lockstep(self.model.lockstep, cores, arguments)
        programs = self.model.surveys
        return gathered({at: self._execute(programs, Surveyor(self._reads(*at)), *at) for at in places})

    @cached_property
    def _misses(self) -> Misses:
        return Misses(self._survey, self._together, self._residue)

    def replay(self, fitted: Fitted, kind: type[Replay] = Replay) -> Timeline:
        cores, together = self.model.cores, self._together
        counts, sizes = self._survey.ops_by_block, self._survey.bytes_by_block
        chosen = list(range(self.blocks))
        if sum(counts) > REPLAYED_OPS:
            by_count = max(chosen, key=lambda block: (counts[block], sizes[block]))
            chosen = sorted({by_count, max(chosen, key=lambda block: (sizes[block], counts[block]))})
        places = [(block, core) for block in chosen for core in cores]
        recorders = [
            self._execute(
                self.model.programs,
                Recorder(place, places, fitted, self._misses.of(*place), self._reads(*place)),
                *place,
            )
            for place in places
        ]
        runs = {}
        for block in chosen:
            wave = sizes[block - block % together :][:together]
            runs[block] = self._block_run(max(1 / len(wave), sizes[block] / max(1, sum(wave))), fitted)
        kind(recorders, runs, fitted).run()
        heaviest = max(chosen, key=counts.__getitem__)
        per_op = runs[heaviest].cycles / max(1, counts[heaviest])
        lengths = [
            runs[block].cycles if block in runs else per_op * counts[block] for block in range(self.blocks)
        ]
        starts = _dispatch(lengths, together, fitted)
        end = max(start + length for start, length in zip(starts, lengths, strict=True))
        return Timeline(runs, {block: starts[block] for block in chosen}, end)

    def _block_run(self, share: float, fitted: Fitted) -> BlockRun:
        """A block gets the share of each bandwidth that it has of the traffic."""
        l2, memory = hardware.L2_BYTES_PER_US / CLOCK_MHZ, self.chip.memory_bytes_per_us / CLOCK_MHZ
        reads, writes, to_memory = (Link(share * rate, fitted.burst_cycles) for rate in (l2, l2, memory))
        return BlockRun(reads, writes, to_memory, hardware.L2_BYTES / memory)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A replay's many short-lived objects would set off collections that walk all of torch, for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _side(core: int) -> Side:
    return Side.CUBE if core == CUBE else Side.VECTOR


def _dispatch(lengths: list[float], together: int, fitted: Fitted) -> list[float]:
    """When each block starts: one after another, and each on the first core that is free."""
    free, starts = [0.0] * together, []
    for block, length in enumerate(lengths):
        starts.append(max(heapq.heappop(free), fitted.launch_cycles + block * fitted.dispatch_cycles))
        heapq.heappush(free, starts[-1] + length)
    return starts
