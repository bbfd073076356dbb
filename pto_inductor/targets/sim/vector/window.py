"""One op's way into UB: where its tile lies, what it may touch, and the log of what it did."""

from __future__ import annotations

from typing import Any

import numpy as np

from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op, TileRef
from pto_inductor.ir.scalars import ZERO
from pto_inductor.targets.sim.regions import opaque
from pto_inductor.targets.sim.vector.frame import Frame, Value
from pto_inductor.targets.sim.vector.scalars import evaluator
from pto_inductor.targets.sim.vector.tape import Traced, Untraceable, apply


def _pieces(memory: np.ndarray, piece: np.dtype) -> np.ndarray:
    """Element `i` is the piece that starts at byte `i`."""
    return np.ndarray(len(memory) - piece.itemsize + 1, piece, memory, 0, (1,))


def _gather(memory: np.ndarray, piece: np.dtype, starts: np.ndarray) -> np.ndarray:
    try:
        return _pieces(memory, piece)[starts]
    except IndexError:  # a whole register from the last few bytes
        return _pieces(np.pad(memory, (0, piece.itemsize)), piece)[starts]


def _scatter(memory: np.ndarray, starts: np.ndarray, pieces: np.ndarray) -> None:
    _pieces(memory, pieces.dtype)[starts] = pieces


def _flat(pieces: np.ndarray, shape: tuple[int, ...], chosen: np.ndarray | None) -> np.ndarray:
    pieces = (pieces if pieces.shape == shape else np.broadcast_to(pieces, shape)).reshape(-1)
    return pieces if chosen is None else pieces.take(chosen)


def _extremes(numbers: np.ndarray) -> tuple[int, int]:
    if numbers.size == 1:
        return numbers.item(), numbers.item()
    return int(numbers.min()), int(numbers.max())


class Window:
    """Moves pieces of one width. Their `offsets` count from the op's address, along the last axis.

    Under the checker, a store must stay inside its tile and a load must start there: it fills a whole
    register, so lanes past a tail may come from whatever lies next. Otherwise, as on the chip, only UB ends.
    """

    def __init__(self, op: Op, position: int, tile: Any, alignment: int) -> None:
        assert isinstance(tile, TileRef)
        self.op, self.position, self.tile, self.alignment = op, position, tile, alignment
        self.addresses = np.array([slot.address for slot in tile.slots])
        self.index, self.offset = evaluator(tile.index), evaluator(tile.byte_offset or ZERO)
        self.bytes = (tile.slots[0].base or tile.slots[0]).type.bytes

    def read(self, frame: Frame, offsets: Any, width: int, active: np.ndarray | None = None) -> Value:
        """The pieces side by side, with zeros for the inactive ones."""
        slot, base, places = self._locate(frame, offsets)
        if active is not None:
            places = places * active
        starts = np.ascontiguousarray(base + places)
        self._check(frame, starts, places, 1, slot)
        lengths = np.minimum(width, len(frame.ub) - starts if frame.poison is None else self.bytes - places)
        lengths = lengths.clip(1) if frame.faults else lengths
        lengths = lengths if active is None else lengths * active
        frame.log(self.op, self.position, False, starts, lengths, slot, width)

        def pieces(memory: np.ndarray) -> np.ndarray:
            data = apply(_gather, memory, opaque(width), starts).view(np.uint8)
            return data if active is None else data * active.repeat(width, -1)

        poison = None if frame.poison is None else pieces(frame.poison)
        clean = poison is None or not (isinstance(poison, Traced) or np.count_nonzero(poison))
        return Value(pieces(frame.ub), None if clean else poison)

    def write(
        self, frame: Frame, offsets: Any, width: int, value: Value, active: np.ndarray | None = None
    ) -> None:
        slot, base, places = self._locate(frame, offsets)
        piece, starts = opaque(width), base + places
        data = value.data.view(piece)
        poison = np.zeros(1, piece) if value.poison is None else value.poison.view(piece)
        shape = np.broadcast_shapes(
            starts.shape, data.shape, poison.shape, () if active is None else active.shape
        )
        chosen = None if active is None else np.flatnonzero(np.broadcast_to(active, shape))
        targets = _flat(starts, shape, chosen)
        self._check(frame, targets, places if active is None else _flat(places, shape, chosen), width, slot)
        starts = starts if starts.shape == shape else np.broadcast_to(starts, shape)
        frame.log(self.op, self.position, True, starts, width if active is None else width * active, slot)
        apply(_scatter, frame.ub, targets, apply(_flat, data, shape, chosen))
        if frame.poison is not None:
            if isinstance(poison, Traced) and not isinstance(frame.poison, Traced):
                raise Untraceable
            codes = poison if value.poison is None else apply(_flat, poison, shape, chosen)
            apply(_scatter, frame.poison, targets, codes)

    def _locate(self, frame: Frame, offsets: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slot, its address, and each piece's offset in it."""
        index, offset = np.asarray(self.index(frame.values)), np.asarray(self.offset(frame.values))
        lowest, highest = _extremes(index)
        if lowest < 0 or highest >= len(self.addresses):
            message = f"the group of {self._name(0)} has no slot {lowest if lowest < 0 else highest}"
            raise BoundsError(message, self.op.span)
        if np.count_nonzero(misaligned := offset % self.alignment):
            raise BoundsError(
                f"{self.op.record.name} needs a multiple of {self.alignment} bytes, but is "
                f"at byte {np.extract(misaligned, offset)[0]} of {self._name(index)}",
                self.op.span,
                "pad each row to 32 bytes, or use vf.load and vf.store, which take any address",
            )
        slot = index[..., None]
        return slot, self.addresses[slot], offset[..., None] + np.asarray(offsets)

    def _check(self, frame: Frame, starts: np.ndarray, places: np.ndarray, width: int, slot: Any) -> None:
        if not starts.size:
            return
        overrun = None if frame.poison is None else self._overrun(places, width, self.bytes, slot)
        if overrun or frame.poison is None:
            if fatal := self._overrun(starts, width, len(frame.ub), None):
                raise overrun or fatal
            frame.faults += [overrun] if overrun else []

    def _overrun(self, positions: np.ndarray, width: int, limit: int, slot: Any) -> BoundsError | None:
        lowest, highest = _extremes(positions)
        if lowest >= 0 and highest + width <= limit:
            return None
        return BoundsError(
            f"{self.op.record.name} reaches byte {lowest if lowest < 0 else highest + width - 1} of "
            f"{'UB' if slot is None else self._name(slot)}, which has {limit} bytes",
            self.op.span,
            "offsets count elements and ignore the valid shape; mask a tail with vf.update_mask",
        )

    def _name(self, slot: Any) -> str:
        return f"tile `{self.tile.slots[int(np.ravel(slot)[0])].label}`"
