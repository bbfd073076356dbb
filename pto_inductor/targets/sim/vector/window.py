"""One op's way into UB: where its tile lies, what it may touch, and the log of what it did."""

from __future__ import annotations

from typing import Any

import numpy as np

from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op, TileRef
from pto_inductor.ir.scalars import ZERO
from pto_inductor.targets.sim.vector.frame import Frame, Value
from pto_inductor.targets.sim.vector.scalars import evaluator


def _rows(memory: np.ndarray, width: int) -> np.ndarray:
    """Row `i` is the `width` bytes that start at `i`."""
    return np.ndarray((len(memory) - width + 1, width), np.uint8, memory, 0, (1, 1))


def _read(memory: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    try:
        return _rows(memory, width)[starts]
    except IndexError:  # a whole register from the last few bytes
        return _rows(np.pad(memory, (0, width)), width)[starts]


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
        base, places = self._locate(frame, offsets)
        if active is not None:
            places = places * active
        starts = base + places
        self._check(frame, starts, places, 1)
        lengths = np.minimum(width, len(frame.ub) - starts if frame.poison is None else self.bytes - places)
        frame.log(self.op, self.position, False, starts, lengths if active is None else lengths * active)

        def pieces(memory: np.ndarray) -> np.ndarray:
            rows = _read(memory, starts, width)
            if active is not None:
                rows = rows * active[..., None]
            return rows.reshape(*rows.shape[:-2], -1)

        poison = None if frame.poison is None else pieces(frame.poison)
        return Value(pieces(frame.ub), poison if poison is not None and poison.any() else None)

    def write(
        self, frame: Frame, offsets: Any, width: int, value: Value, active: np.ndarray | None = None
    ) -> None:
        base, places = self._locate(frame, offsets)
        count = value.data.shape[-1] // width
        shape = np.broadcast_shapes(places.shape, base.shape, (*value.data.shape[:-1], count))
        if value.poison is not None:
            shape = np.broadcast_shapes(shape, (*value.poison.shape[:-1], count))
        if active is not None:
            shape = np.broadcast_shapes(shape, active.shape)
            active = np.broadcast_to(active, shape)
        starts = base + places
        if starts.shape != shape:
            starts = np.broadcast_to(starts, shape)
        if active is None:
            self._check(frame, starts, places, width)
        else:
            self._check(frame, starts[active], np.broadcast_to(places, shape)[active], width)
        frame.log(self.op, self.position, True, starts, width if active is None else width * active)
        for memory, data in ((frame.ub, value.data), (frame.poison, value.poison)):
            if memory is None:
                continue
            rows = np.uint8(0) if data is None else data.reshape(*data.shape[:-1], count, width)
            if active is None:
                _rows(memory, width)[starts] = rows
            else:
                _rows(memory, width)[starts[active]] = np.broadcast_to(rows, (*shape, width))[active]

    def _locate(self, frame: Frame, offsets: Any) -> tuple[np.ndarray, np.ndarray]:
        index, offset = self.index(frame.values), self.offset(frame.values)
        if ((index < 0) | (index >= len(self.addresses))).any():
            raise BoundsError(f"{self._name} has no slot {np.max(index)}", self.op.span)
        if (misaligned := offset % self.alignment).any():
            raise BoundsError(
                f"{self.op.record.name} needs a multiple of {self.alignment} bytes, but is "
                f"at byte {np.extract(misaligned, offset)[0]} of {self._name}",
                self.op.span,
                "pad each row to 32 bytes, or use vf.load and vf.store, which take any address",
            )
        return np.asarray(self.addresses[index])[..., None], np.asarray(offset)[..., None] + offsets

    def _check(self, frame: Frame, starts: np.ndarray, places: np.ndarray, width: int) -> None:
        checked = frame.poison is not None
        positions, limit = (places, self.bytes) if checked else (starts, len(frame.ub))
        if not positions.size:
            return
        lowest, highest = int(positions.min()), int(positions.max()) + width - 1
        if lowest < 0 or highest >= limit:
            raise BoundsError(
                f"{self.op.record.name} reaches byte {lowest if lowest < 0 else highest} of "
                f"{self._name if checked else 'UB'}, which has {limit} bytes",
                self.op.span,
                "offsets count elements and ignore the valid shape; mask a tail with vf.update_mask",
            )

    @property
    def _name(self) -> str:
        return f"tile `{self.tile.slots[0].name}`"
