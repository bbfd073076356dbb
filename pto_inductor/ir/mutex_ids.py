"""`mutex_ids="auto"`: gives tiles ids such that any two which overlap have one in common."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from pto_inductor import chip
from pto_inductor.ir.nodes import Kernel, Op, Slot, walk
from pto_inductor.ir.ops.common import constant
from pto_inductor.ir.rewrite import with_slots
from pto_inductor.ir.types import Space

UNASSIGNED = (-1,)  # the ids of such a tile while the kernel is being parsed


def assign_mutex_ids(kernel: Kernel) -> Kernel:
    declared = [slot for group in kernel.groups for slot in group.slots if not slot.base]
    waiting = [slot for slot in declared if slot.mutex_ids == UNASSIGNED]
    if not waiting:
        return kernel
    ids = {slot: slot.mutex_ids for slot in declared if slot.mutex_ids not in ((), UNASSIGNED)}
    locks = (op for op in walk(kernel.body) if isinstance(op, Op) and op.record.name == "system.mutex_lock")
    by_hand = {constant(op.operands["mutex_id"]) for op in locks}
    # Small tiles first, so that the parts of a large one get an id each, and can be in use at once.
    for slot in sorted(waiting, key=lambda slot: slot.type.bytes):
        inherited = sorted({each for other, held in ids.items() if slot.overlaps(other) for each in held})
        ids[slot] = tuple(inherited) or (_least_used(ids, slot, by_hand),)
    for group in kernel.groups:
        if group.slots[0] in waiting:  # the tiles of a group need equally many
            everyones = [each for slot in group.slots for each in ids[slot]]
            count = max(len(ids[slot]) for slot in group.slots)
            ids |= {slot: tuple(dict.fromkeys((*ids[slot], *everyones)))[:count] for slot in group.slots}
    return with_slots(kernel, lambda slot: replace(slot, mutex_ids=ids.get(slot.base or slot, ())))


def _least_used(ids: dict[Slot, tuple[int, ...]], slot: Slot, by_hand: set[int | None]) -> int:
    """Each core has its own mutexes, so the other side's ids are taken first. Sharing only costs time."""
    anywhere = Counter(each for held in ids.values() for each in held)
    in_ub = slot.type.space is Space.Vec
    on_this_side = Counter(
        each for other, held in ids.items() if (other.type.space is Space.Vec) == in_ub for each in held
    )
    return min(range(chip.MUTEX_IDS), key=lambda each: (each in by_hand, on_this_side[each], anywhere[each]))
