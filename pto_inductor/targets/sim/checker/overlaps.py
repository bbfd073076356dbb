"""Finds a tile that is read after another tile, which is no alias of it, has overwritten its data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from pto_inductor.errors import KernelError
from pto_inductor.ir.buffers import declared
from pto_inductor.ir.nodes import Kernel, Slot
from pto_inductor.ir.types import Space
from pto_inductor.targets.sim.checker.history import overlap
from pto_inductor.targets.sim.checker.reporter import Reporter
from pto_inductor.targets.sim.memory import Memory
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.regions import Footprint

Rivals = Mapping[Slot, list[Slot]]
_REMEMBERED_WRITES = 64


def rivals_in(kernel: Kernel) -> Rivals:
    """For each declared tile, those that share bytes with it and do not look like its aliases."""
    rivals = defaultdict(list)
    for space in Space:
        slots = declared(kernel, space)
        for number, first in enumerate(slots, 1):
            for second in takewhile(first.overlaps, slots[number:]):
                if not _look_like_aliases(first, second):
                    rivals[first].append(second)
                    rivals[second].append(first)
    return dict(rivals)


def _look_like_aliases(first: Slot, second: Slot) -> bool:
    inner, outer = sorted((first, second), key=lambda slot: slot.type.bytes)
    offset = inner.address - outer.address
    if not 0 <= offset <= outer.type.bytes - inner.type.bytes:
        return False
    if inner.type.bytes == outer.type.bytes or set(inner.mutex_ids) & set(outer.mutex_ids):
        return True
    if inner.mutex_ids and outer.mutex_ids:
        return False  # their author takes them for two buffers
    row_bytes = outer.type.bytes // outer.type.shape[0]
    whole_rows = inner.type.shape[1] == outer.type.shape[1] and offset % row_bytes == 0
    return offset == 0 or (whole_rows and inner.type.dtype is outer.type.dtype)


class _Damage(NamedTuple):
    site: Site
    rival: Slot


@dataclass
class _Contents:
    """What a tile has been given since it was last read, and which of that has been overwritten."""

    written: dict[Footprint, None] = field(default_factory=dict)
    damaged: dict[Footprint, _Damage] = field(default_factory=dict)
    was_read: bool = False


class Overlaps:
    """Tiles may take turns at the same bytes: only data that is read after its turn has passed counts."""

    def __init__(self, rivals: Rivals, reporter: Reporter) -> None:
        self._rivals = rivals
        self._reporter = reporter
        self._contents: dict[tuple[Memory, Slot], _Contents] = defaultdict(_Contents)

    def note(self, site: Site, memory: Memory, slot: Slot, footprint: Footprint, writes: bool) -> None:
        slot = slot.base or slot
        if slot in self._rivals:
            (self._write if writes else self._read)(site, memory, slot, footprint)

    def _write(self, site: Site, memory: Memory, slot: Slot, footprint: Footprint) -> None:
        contents = self._contents[memory, slot]
        if contents.was_read or len(contents.written) >= _REMEMBERED_WRITES:
            contents = self._contents[memory, slot] = _Contents()
        contents.written[footprint] = None
        for mended in [each for each in contents.damaged if overlap(each, footprint)]:
            del contents.damaged[mended]
        for rival in self._rivals[slot]:
            theirs = self._contents[memory, rival]
            if len(theirs.damaged) < _REMEMBERED_WRITES and any(
                overlap(each, footprint) for each in theirs.written
            ):
                theirs.damaged[footprint] = _Damage(site, slot)

    def _read(self, site: Site, memory: Memory, slot: Slot, footprint: Footprint) -> None:
        contents = self._contents[memory, slot]
        contents.was_read = True
        for theirs, damage in contents.damaged.items():
            if shared := overlap(theirs, footprint):
                self._report(site, memory, slot, damage, shared)

    def _report(
        self, site: Site, memory: Memory, slot: Slot, damage: _Damage, shared: tuple[int, int]
    ) -> None:
        def describe() -> KernelError:
            writer, rival = damage
            lines = [
                f"{site.name} reads `{slot.label}` after `{rival.label}` has overwritten "
                f"bytes {shared[0]:#x} to {shared[1]:#x} of {memory.name}, where the two overlap",
                f"  {writer.name} writes `{rival.label}`\n    at {writer.span}: {writer.span.text}",
            ]
            lines += [
                f"  `{each.label}` is {each.address:#x} to {each.address + each.type.bytes:#x}, "
                f"declared at {each.span}"
                for each in (slot, rival)
            ]
            hint = "move one of them; if they are meant to share data, make one a slice or a pl.reinterpret"
            return KernelError("\n".join(lines), site.span, hint)

        self._reporter.report("overlap", (site.span, damage.site.span), describe, is_warning=True)
