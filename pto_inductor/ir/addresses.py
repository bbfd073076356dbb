"""Places the tiles whose addresses are left to us. They overlap no other tile."""

from __future__ import annotations

import warnings
from dataclasses import replace

from pto_inductor import chip
from pto_inductor.errors import KernelError, KernelWarning
from pto_inductor.ir.nodes import Kernel, Slot, VectorFunction, walk
from pto_inductor.ir.rewrite import with_slots
from pto_inductor.ir.types import Space

UNPLACED = -1  # the address of such a tile while the kernel is being parsed


def place_tiles(kernel: Kernel) -> Kernel:
    """In the order of their declarations, each takes the lowest free address."""
    declared = [slot for group in kernel.groups for slot in group.slots if not slot.base]
    placed = {slot: slot for slot in declared if slot.address != UNPLACED}
    if len(placed) == len(declared):
        _check_room_for_threads(kernel, declared)
        return kernel
    for slot in declared:
        if slot not in placed:
            placed[slot] = _first_fit(slot, sorted(placed.values(), key=lambda each: each.address))
    _check_room_for_threads(kernel, list(placed.values()))
    kernel = with_slots(kernel, lambda slot: replace(slot, address=placed[slot.base or slot].address))
    return replace(kernel, placed_by_us=True)


def _check_room_for_threads(kernel: Kernel, slots: list[Slot]) -> None:
    """Only a warning, since the vendor's compiler accepts such a kernel."""
    limit = chip.SIMT_UB_BYTES
    beyond = [
        each for each in slots if each.type.space is Space.Vec and each.address + each.type.bytes > limit
    ]
    if beyond and any(isinstance(each, VectorFunction) and each.threads for each in walk(kernel.body)):
        slot = beyond[0]
        text = (
            f"`{slot.label}` ends past {limit:#x}, where the UB of a kernel that launches SIMT threads ends"
        )
        warnings.warn_explicit(text, KernelWarning, slot.span.file, slot.span.line)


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
