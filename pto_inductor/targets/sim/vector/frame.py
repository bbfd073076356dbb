"""The state of one call of a vector function.

Iterations of a loop run together where they can. A scalar then has one axis for each such loop, the innermost
first, and a register has those axes and then its bytes. What does not vary along an axis broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.errors import KernelError, Span
from pto_inductor.ir.nodes import For, Op, Var
from pto_inductor.targets.sim.vector.tape import Traced, apply, contiguous

UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
UNWRITTEN = 255  # the poison of a register that nothing wrote


class Value:
    """The contents of a register, never changed in place. A mask holds each of its bits in a byte."""

    __slots__ = ("_active", "data", "poison")

    def __init__(self, lanes: np.ndarray, poison: np.ndarray | None = None) -> None:
        self.data = contiguous(lanes).view(np.uint8)
        self.poison = None if poison is None else contiguous(poison).view(np.uint8)
        self._active: dict[int, np.ndarray | None] = {}

    def active(self, size: int) -> np.ndarray | None:
        """Which lanes of `size` bytes this mask turns on, or None for all of them."""
        if size not in self._active:
            lanes = self.data[..., ::size].view(np.bool_)
            self._active[size] = None if not isinstance(lanes, Traced) and lanes.all() else contiguous(lanes)
        return self._active[size]

    def lane_poison(self, size: int) -> np.ndarray | None:
        """One byte for each lane, not 0 where any byte of the lane is poisoned."""
        return None if self.poison is None else apply(_largest_bytes, self.poison, size)

    def shadow(self) -> np.ndarray:
        return np.zeros(REGISTER_BYTES, np.uint8) if self.poison is None else self.poison


def _largest_bytes(poison: np.ndarray, size: int) -> np.ndarray:
    lanes = poison[..., ::size]
    for byte in range(1, size):
        lanes = np.maximum(lanes, poison[..., byte::size])
    return lanes


def merge(*poisons: np.ndarray | None) -> np.ndarray | None:
    merged = None
    for poison in poisons:
        if poison is not None:
            merged = poison if merged is None else np.maximum(merged, poison)
    return merged


def spread(lanes: np.ndarray | None, size: int) -> np.ndarray | None:
    """A byte for each lane, copied to every byte of the lane."""
    if lanes is None:
        return None
    ones = UNSIGNED[size](int.from_bytes(b"\1" * size, "little"))
    return (lanes.astype(UNSIGNED[size], order="C") * ones).view(np.uint8)


def as_mask(lanes: np.ndarray, size: int, poison: np.ndarray | None = None) -> Value:
    """The mask that turns on these lanes of `size` bytes."""
    return Value(lanes.astype(UNSIGNED[size], order="C"), spread(poison, size))


def choose(mask: Value | None, size: int, on: Value, off: Value | None = None) -> Value:
    """`on` in the active lanes, and `off` or zero in the others."""
    if mask is None:
        return on
    active, lane = mask.active(size), UNSIGNED[size]
    data, poison = on.data, on.poison
    if active is not None and off is None:
        data = data.view(lane) * active
        poison = None if poison is None else (poison.view(lane) * active).view(np.uint8)
    elif active is not None and off is not None:
        data = np.where(active, data.view(lane), off.data.view(lane))
        if poison is not None or off.poison is not None:
            poison = np.where(active, on.shadow().view(lane), off.shadow().view(lane)).view(np.uint8)
    elif mask.poison is None:
        return on
    return Value(data, merge(poison, spread(mask.lane_poison(size), size)))


class Unbatchable(Exception):
    """The iterations of this loop have to run one by one."""

    def __init__(self, loop: For) -> None:
        self.loop = loop


def identity(loop: For) -> tuple[Span, Var]:
    return loop.span, loop.var


class Turn(NamedTuple):
    """Where a running loop is: at iteration `first`, or at that many `together`."""

    position: int  # of the loop, in source order
    first: int
    together: int | None


@dataclass(slots=True)
class Access:
    """Pieces of UB that one op moved, over every iteration that ran together. A barrier has no pieces."""

    op: Op
    position: int
    turns: tuple[Turn, ...]
    loops: tuple[For, ...]  # those around it whose iterations did not run strictly in order
    writes: bool = False
    starts: np.ndarray | None = None  # [..., pieces]
    lengths: Any = 0  # broadcasts against `starts`, as `slot` does
    slot: Any = 0  # the index into the slots of the op's tile
    width: int = 0  # of each piece. A load takes that many bytes even where its tile ends sooner


@dataclass
class CoreState:
    """What a vector core keeps from one function to the next."""

    vec_mask: tuple[int, int] = (-1, -1)  # the high and the low word, from `set_vec_mask`
    appended: int = 0  # bytes that `store_unalign` has appended since `clear_spr`


@dataclass
class Frame:
    ub: np.ndarray
    poison: np.ndarray | None
    state: CoreState
    in_order: set[tuple[Span, Var]]  # the `identity` of each loop that must not be batched
    values: dict[Any, Any]  # scalars by name, and registers by "%" and their name
    squeezed: int = 0
    turns: tuple[Turn, ...] = ()
    batched: tuple[For, ...] = ()  # one for each axis, outermost first
    reordered: tuple[For, ...] = ()
    accesses: list[Access] = field(default_factory=list)
    faults: list[KernelError] = field(default_factory=list)  # that the chip would run through

    def register(self, key: str) -> Value:
        value = self.values.get(key)
        if value is None:
            poison = None if self.poison is None else np.full(REGISTER_BYTES, UNWRITTEN, np.uint8)
            return Value(np.zeros(REGISTER_BYTES, np.uint8), poison)
        return value

    def uniform(self, value: Any) -> Any:
        """A scalar that steers control flow, which all of a batch must agree on."""
        for axis, length in enumerate(value.shape):
            if length > 1 and (value != value.take([0], axis)).any():
                raise Unbatchable(self.batched[value.ndim - 1 - axis])
        return value.item(0)

    def require_order(self) -> None:
        if self.reordered:
            raise Unbatchable(self.reordered[0])

    def log(self, op: Op, position: int, *details: Any) -> None:
        self.accesses.append(Access(op, position, self.turns, self.reordered, *details))


Step = Callable[[Frame], None]


def key(register: Any) -> str:
    return f"%{register.name}"
