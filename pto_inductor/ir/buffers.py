"""How much of each on-chip buffer a kernel may use, and a map of what it does use."""

from __future__ import annotations

import os
from pathlib import Path

from pto_inductor import chip
from pto_inductor.ir.nodes import Kernel, Slot
from pto_inductor.ir.types import Space
from pto_inductor.tables import aligned

FULL_UB = chip.CAPACITY["Vec"] + chip.UB_SPILL_BYTES
_HEADERS = ("Start", "End", "Bytes", "Tile", "Type", "Mutex", "Declared", "Overlaps")


def allowed_bytes(space: Space) -> int:
    """With `PTO_FULL_UB=1`, tiles may also take the end of UB, which is documented as reserved."""
    full = space is Space.Vec and os.environ.get("PTO_FULL_UB", "") not in ("", "0")
    return FULL_UB if full else chip.CAPACITY[space.name]


def size_for(kernel: Kernel, space: Space) -> int:
    """The buffer as a verified kernel sees it."""
    usual = chip.CAPACITY[space.name]
    return FULL_UB if any(_end(slot) > usual for slot in declared(kernel, space)) else usual


def declared(kernel: Kernel, space: Space) -> list[Slot]:
    """The tiles in one buffer, without their views, by address."""
    slots = [slot for group in kernel.groups for slot in group.slots]
    own = [slot for slot in slots if slot.type.space is space and slot.base is None]
    return sorted(own, key=lambda slot: (slot.address, -slot.type.bytes))


def _end(slot: Slot) -> int:
    return slot.address + slot.type.bytes


def buffer_map(kernel: Kernel) -> str:
    """For each buffer that the kernel uses: its tiles, the gaps between them, and the bytes left."""
    maps = [_map_of(kernel, space) for space in Space if declared(kernel, space)]
    return "\n\n".join(maps) or "no tiles"


def _map_of(kernel: Kernel, space: Space) -> str:
    slots, size = declared(kernel, space), size_for(kernel, space)
    rows, gaps, reach = [_HEADERS], [], 0

    def free_up_to(address: int) -> None:
        if address > reach:
            gaps.append(address - reach)
            rows.append((*_extent(reach, address), "(free)", "", "", "", ""))

    for slot in slots:
        free_up_to(slot.address)
        reach, type_ = max(reach, _end(slot)), slot.type
        rows.append(
            (
                *_extent(slot.address, _end(slot)),
                slot.label,
                f"{type_.dtype.name} {list(type_.shape)} {type_.layout.name}",
                ", ".join(map(str, slot.mutex_ids)),
                f"{Path(slot.span.file).name}:{slot.span.line}",
                ", ".join(other.label for other in slots if other is not slot and other.overlaps(slot)),
            )
        )
    free_up_to(size)
    title = f"{chip.BUFFER_NAME[space.name]}: {size - sum(gaps):,} of {size:,} bytes used, {sum(gaps):,} left"
    largest = f", at most {max(gaps):,} in one piece" if len(gaps) > 1 else ""
    return "\n".join([title + largest, *aligned(rows, numbers={2})])


def _extent(start: int, end: int) -> tuple[str, str, str]:
    return f"{start:#07x}", f"{end:#07x}", f"{end - start:,}"
