"""Places the tiles whose addresses are left to us. They overlap no other tile."""

from __future__ import annotations

from dataclasses import replace

from pto_inductor import chip
from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import Kernel, Slot
from pto_inductor.ir.rewrite import with_slots
from pto_inductor.ir.types import Space

UNPLACED = -1  # the address of such a tile while the kernel is being parsed


def place_tiles(kernel: Kernel) -> Kernel:
    """In the order of their declarations, each takes the lowest free address."""
    declared = [slot for group in kernel.groups for slot in group.slots if not slot.base]
    placed = {slot: slot for slot in declared if slot.address != UNPLACED}
    if len(placed) == len(declared):
        return kernel
    for slot in declared:
        if slot not in placed:
            placed[slot] = _first_fit(slot, sorted(placed.values(), key=lambda each: each.address))
    kernel = with_slots(kernel, lambda slot: replace(slot, address=placed[slot.base or slot].address))
    return replace(kernel, placed_by_us=True)


def _first_fit(slot: Slot, others: list[Slot]) -> Slot:
    space = slot.type.space
    if space in (Space.ScaleLeft, Space.ScaleRight):
        message = f"`{slot.label}` needs an address, since the chip finds MX scales by that of their operand"
        raise KernelError(message, slot.span, "give the operand an address, and its scales a sixteenth of it")
    slot = replace(slot, address=0)
    for other in others:
        if slot.overlaps(other):
            end = other.address + other.type.bytes
            slot = replace(slot, address=end + -end % chip.ALIGNMENT[space.name])
    return slot
