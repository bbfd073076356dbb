"""One launch: what its blocks share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from pto_inductor.chip import CHIPS, VECTOR_CORES_PER_BLOCK
from pto_inductor.ir.types import Pipe, Side
from pto_inductor.targets.settings import Settings
from pto_inductor.targets.sim.checker import Checker, SharedChecks
from pto_inductor.targets.sim.events import Barrier, Events
from pto_inductor.targets.sim.pipes import LANES_PER_BLOCK, PIPES, Lane


class Launch:
    def __init__(
        self,
        blocks: int,
        sides: frozenset[Side],
        settings: Settings,
        checks: SharedChecks | None,
        joins_blocks: bool,
        ub_bytes: int,
    ) -> None:
        self.blocks = blocks
        self.mixed = len(sides) == 2
        self.core_numbers = (0, 1, 2) if self.mixed else (0,) if Side.CUBE in sides else (1,)
        self.capacity = CHIPS[settings.chip].blocks * (
            VECTOR_CORES_PER_BLOCK if self.core_numbers == (1,) else 1
        )
        self.shuffled = settings.shuffle is not None
        self.checks = checks
        self.ub_bytes = ub_bytes
        self.scalar_reads: dict[tuple[int, int], list[Any]] = defaultdict(list)
        # Blocks that never wait for each other are never ordered, so each keeps a narrow clock of its own.
        self._clock_blocks = blocks if joins_blocks else 1
        self._events: dict[tuple[int, int], Events] = defaultdict(Events)
        self._barriers: dict[Hashable, Barrier] = {}

    def is_checked(self, block: int) -> bool:
        return self.checks is not None and self.checks.checks_block(block)

    def new_checker(self, block: int) -> Checker | None:
        return Checker(self.checks) if self.checks and self.is_checked(block) else None

    def new_lane(self, block: int, core: int, pipe: Pipe) -> Lane:
        index = block % self._clock_blocks * LANES_PER_BLOCK + core * len(PIPES) + PIPES.index(pipe)
        # An unchecked block can still be what orders two checked ones.
        timed = self.is_checked(block) or (self.checks is not None and self._clock_blocks > 1)
        return Lane(block, core, pipe, index, self._clock_blocks * LANES_PER_BLOCK if timed else 0)

    def events(self, block: int, core: int) -> Events:
        return self._events[block, core]

    def barrier(self, blocks: range, cores: Sequence[int], counter: Hashable) -> Barrier:
        key = (blocks, tuple(cores), counter)
        if key not in self._barriers:
            self._barriers[key] = Barrier(
                [self.events(block, core) for block in blocks for core in cores], counter
            )
        return self._barriers[key]
