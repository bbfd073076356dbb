"""A plan: a design with numbers in it. This is all that a template needs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.placement import Place, count_slots, place
from pto_inductor.scheduler.sizes import Sizes
from pto_inductor.scheduler.symbols import Size, evaluate
from pto_inductor.scheduler.vector.routines import Tile
from pto_inductor.scheduler.vector.shuffles import Shuffles, shuffles_for


@dataclass(frozen=True, eq=False)
class Plan:
    design: Design
    sizes: Sizes  # the bucket that it was made for
    order: str  # which axis changes from one piece of work to the next
    constants: dict[str, int]
    slots: dict[str, int]

    @classmethod
    def fit(cls, design: Design, sizes: Sizes, order: str, tile: Mapping[str, int]) -> Plan:
        """Raises `CapacityError` if these tile sizes overflow a buffer."""
        constants = {f"TILE_{key.upper()}": size for key, size in tile.items()}
        for name, (value, _) in design.definitions.items():
            constants[name] = evaluate(value, constants)
        return cls(design, sizes, order, constants, count_slots(design, constants))

    @functools.cached_property
    def places(self) -> dict[str, Place]:
        return place(self.design, self.constants, self.slots)

    def value(self, size: Size | int) -> int:
        return evaluate(size, self.constants)

    def shuffles(self, tile: Tile) -> Shuffles | None:
        """How to turn a tile, where that is faster than `pl.transpose`."""
        if not self.design.machine.has_pipes or self.design.style.vector != "vf":
            return None
        lines, lanes = map(self.value, self.design.buffers[tile.name].shape)
        return shuffles_for(lines, lanes, tile.dtype.bits)

    @property
    def config(self) -> dict[str, Any]:
        """The options that lead to this plan."""
        style = self.design.style
        tile = {
            axis: self.constants[name] for axis in "mnk" if (name := f"TILE_{axis.upper()}") in self.constants
        }
        # Without "library", the pinned tile would draw a matmul into a kernel that has none.
        mixed = {"handoff": style.handoff, "preload": style.preload}
        pipeline = mixed if self.design.products else {"handoff": "library"}
        return {"tile": tile, **pipeline, "vector": style.vector, "depth": style.depth, "order": self.order}
