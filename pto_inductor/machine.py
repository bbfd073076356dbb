"""What the compiler knows of the machine that it plans for. `runtime/machines.py` resolves it, once."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from pto_inductor import chip


@dataclass(frozen=True)
class Library:
    """What ATen's ops cost on a CPU, to within a factor of two or so."""

    call_us: float
    launch_us: float  # of one of our kernels, in a script
    bytes_per_us: float
    slow_matmuls: frozenset[torch.dtype]  # a kernel beats even a bare matmul of these types
    even_matmuls: frozenset[torch.dtype]  # it multiplies these as fast as we do, but packs them more slowly
    fast_matmuls: frozenset[torch.dtype]  # it has instructions for these that are twice as fast as ours


@dataclass(frozen=True)
class Roofline:
    """A library that is taken to be perfect: at the cube's peak or at memory's bandwidth, after a launch."""

    call_cycles: float
    bytes_per_cycle: float


@dataclass(frozen=True)
class Machine:
    """Whichever machine a kernel is planned for, it is legal on an Ascend 950."""

    name: str
    blocks: int  # that run at the same time
    launch_cycles: float  # what one more kernel in a row adds
    memory_bytes_per_cycle: float  # for all blocks together
    # A block's pipes and cores work at the same time, and each instruction has a long latency. Otherwise one
    # core does their work in turn, out of order and through caches.
    has_pipes: bool
    has_banks: bool  # UB is banked, and a change of layout is a real copy
    queues_blocks: bool  # a launch may have more blocks than run at once, and a core that is free takes one
    library: Library | Roofline | None = None  # None: whatever can fuse is fused

    @property
    def vector_cores(self) -> int:
        """That share out a kernel with no matmul."""
        return self.blocks * (chip.VECTOR_CORES_PER_BLOCK if self.has_pipes else 1)


def ascend(name: str = chip.DEFAULT_CHIP) -> Machine:
    part = chip.CHIPS[name]
    return Machine(
        f"an Ascend {name}",
        part.blocks,
        chip.FITTED.launch_cycles,
        part.memory_bytes_per_us / chip.CLOCK_MHZ,
        has_pipes=True,
        has_banks=True,
        queues_blocks=False,
        library=Roofline(part.launch_us * chip.CLOCK_MHZ, part.streamed_bytes_per_us / chip.CLOCK_MHZ),
    )


def processor(threads: int, library: Library | None = None) -> Machine:
    return Machine(
        "a CPU",
        threads,
        launch_cycles=20_000,
        memory_bytes_per_cycle=8,
        has_pipes=False,
        has_banks=False,
        queues_blocks=True,
        library=library,
    )
