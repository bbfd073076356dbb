"""Gives a design's buffers their slots, addresses, mutex ids and event ids, or says what does not fit."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from pto_inductor import chip
from pto_inductor.errors import CapacityError
from pto_inductor.ir.types import Space
from pto_inductor.scheduler.buffers import Buffer
from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.symbols import evaluate

_USABLE_MUTEX_IDS = chip.MUTEX_IDS - 4  # the vendor's C++ library reserves the last four


@dataclass(frozen=True)
class Place:
    addresses: tuple[int, ...]
    mutex_ids: tuple[int, ...]
    fwd_ids: tuple[int, ...] = ()
    bwd_ids: tuple[int, ...] = ()


def slot_bytes(design: Design, constants: Mapping[str, int]) -> dict[str, int]:
    """For each buffer that owns its memory, the aligned size of a slot, its aliases included."""
    sizes: dict[str, int] = {}
    for buffer in (each for each in design.buffers.values() if not each.scales_of):
        alignment = chip.ALIGNMENT[buffer.space.name]
        size = (
            evaluate(buffer.shape[0], constants)
            * evaluate(buffer.shape[1], constants)
            * buffer.dtype.bits
            // 8
        ) + buffer.shift * (evaluate(buffer.parts, constants) - 1)
        owner = buffer.alias_of or buffer.name
        sizes[owner] = max(sizes.get(owner, 0), -(-size // alignment) * alignment)
    return sizes


def count_slots(design: Design, constants: Mapping[str, int]) -> dict[str, int]:
    """The slots of each buffer. Raises `CapacityError` if even the fewest do not fit."""
    sizes = slot_bytes(design, constants)
    slots = {name: design.buffers[name].slots for name in sizes}
    used = dict.fromkeys(Space, 0)
    # A load reads whole registers, on past the end of a short line. That of an int64 reads two.
    used[Space.Vec] = chip.REGISTER_BYTES * max(
        (each.moved.words[1] for each in design.inputs.values()), default=1
    )
    for name, size in sizes.items():
        used[design.buffers[name].space] += size * slots[name]
    for space, needed in used.items():
        if needed > chip.CAPACITY[space.name]:
            raise _overflow(design, space, needed, {name: size * slots[name] for name, size in sizes.items()})
    for name, size in sizes.items():
        buffer = design.buffers[name]
        if buffer.may_double and used[buffer.space] + size <= chip.CAPACITY[buffer.space.name]:
            used[buffer.space] += size
            slots[name] += 1
    return {name: slots[_owner(design, name)] for name in design.buffers}


def _owner(design: Design, name: str) -> str:
    buffer = design.buffers[name]
    return _owner(design, other) if (other := buffer.alias_of or buffer.scales_of) else name


def _overflow(design: Design, space: Space, needed: int, totals: Mapping[str, int]) -> CapacityError:
    names = sorted((name for name in totals if design.buffers[name].space is space), key=lambda n: -totals[n])
    largest = ", ".join(f"{name} {totals[name]:,}" for name in names[:4])
    return CapacityError(
        f"{design.form.name} needs {needed:,} bytes of {chip.BUFFER_NAME[space.name]}, and "
        f"{chip.CAPACITY[space.name]:,} are available. The largest buffers are {largest}.",
        hint="a smaller tile or preload, or leave them to the scheduler",
    )


def place(design: Design, constants: Mapping[str, int], slots: Mapping[str, int]) -> dict[str, Place]:
    sizes = slot_bytes(design, constants)
    owners = [design.buffers[name] for name in sizes]
    addresses: dict[str, list[int]] = {}
    for space in Space:
        here = [buffer for buffer in owners if buffer.space is space]
        banked = _across_banks(here, sizes, slots) if space is Space.Mat else None
        addresses |= banked or _packed(here, sizes, slots)
    shared = (
        [name for handoff in design.handoffs.values() for name in handoff.landings] if design.on_chip else []
    )
    mutex_ids = _mutex_ids(owners, slots)
    event_ids = itertools.count()
    parts = {name: range(evaluate(buffer.parts, constants)) for name, buffer in design.buffers.items()}

    def events(name: str) -> tuple[int, ...]:
        automatic = name in shared and not design.explicit_events
        return tuple(itertools.islice(event_ids, slots[name] if automatic else 0))

    return {
        name: Place(
            tuple(
                (at >> 4 if buffer.scales_of else at) + part * buffer.shift
                for at in addresses[_owner(design, name)]
                for part in parts[name]
            ),
            tuple(each for each in mutex_ids[_owner(design, name)] for _ in parts[name]),
            events(name),
            events(name),
        )
        for name, buffer in design.buffers.items()
    }


def _packed(
    buffers: list[Buffer], sizes: Mapping[str, int], slots: Mapping[str, int]
) -> dict[str, list[int]]:
    addresses, end = {}, 0
    for name in (buffer.name for buffer in buffers):
        addresses[name] = [end + slot * sizes[name] for slot in range(slots[name])]
        end += slots[name] * sizes[name]
    return addresses


def _across_banks(
    buffers: list[Buffer], sizes: Mapping[str, int], slots: Mapping[str, int]
) -> dict[str, list[int]] | None:
    """Puts neighbouring slots in different banks of L1, so that filling one does not stall the other."""
    addresses: dict[str, list[int]] = {}
    used = [0, 0]
    for name in (buffer.name for buffer in buffers):
        emptier = used.index(min(used))
        for slot in range(slots[name]):
            bank = (emptier + slot) % 2
            addresses.setdefault(name, []).append(bank * chip.L1_BANK_BYTES + used[bank])
            used[bank] += sizes[name]
    return addresses if max(used) <= chip.L1_BANK_BYTES else None


def _mutex_ids(buffers: list[Buffer], slots: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Each core has its own ids. Where they run out buffers share, which only costs some overlap."""
    cube, vector = (itertools.cycle(range(_USABLE_MUTEX_IDS)) for _ in range(2))
    ids = {}
    for buffer in buffers:
        source = vector if buffer.space is Space.Vec else cube
        ids[buffer.name] = tuple(itertools.islice(source, slots[buffer.name] if buffer.locked else 0))
    return ids
