"""A rectangle of elements, and the bytes that hold it."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pto_inductor.ir.nodes import Slot
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.numerics import UNSIGNED, decode, encode

if TYPE_CHECKING:
    from pto_inductor.targets.sim.memory import Memory

Shape = tuple[int, int]
RAW = {4: DType.UINT4, 8: DType.UINT8, 16: DType.UINT16, 32: DType.UINT32, 64: DType.UINT64}

_NATIVE = (DType.UINT16, DType.FP32, DType.UINT32, DType.UINT8, DType.INT32, DType.UINT64)


@cache
def opaque(size: int) -> np.dtype:
    """An element of `size` bytes."""
    return np.dtype(f"V{size}")


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Footprint(NamedTuple):
    """`runs` runs of `length` bytes, `stride` apart."""

    start: int
    length: int
    stride: int = 0
    runs: int = 1

    @property
    def stop(self) -> int:
        return self.start + (self.runs - 1) * self.stride + self.length

    def of(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray((self.runs, self.length), np.uint8, memory, self.start, (self.stride, 1))


class Geometry(NamedTuple):
    """Lines of adjacent elements. A fractal layout cuts each line into blocks, `pitch` bytes apart."""

    start: int
    lines: int
    width: int  # in elements, with a pair of 4-bit ones counted as one
    size: int  # bytes per element
    line_stride: int
    pitch: int = 0  # 0 for ND and DN. Otherwise a block is `line_stride` bytes

    def footprint(self) -> Footprint:
        start, lines, width, size, line_stride, pitch = self
        if pitch:
            length, stride, runs = lines * line_stride, pitch, -(-width * size // line_stride)
        else:
            length, stride, runs = width * size, abs(line_stride), lines
            start += min(0, (lines - 1) * line_stride)
        if stride <= length or runs == 1:
            return Footprint(start, (runs - 1) * stride + length)
        return Footprint(start, length, stride, runs)


class Grid:
    """A strided NumPy view of the elements of a `Geometry`, as unsigned integers."""

    __slots__ = ("blocks", "view", "width")

    def __init__(self, memory: np.ndarray, geometry: Geometry) -> None:
        start, lines, self.width, size, line_stride, pitch = geometry
        shape: tuple[int, ...] = (lines, self.width)
        strides: tuple[int, ...] = (line_stride, size)
        self.blocks: np.ndarray | None = None  # a fractal block as one element, which NumPy moves far faster
        if pitch:
            block = line_stride // size
            shape, strides = (lines, -(-self.width // block), block), (line_stride, pitch, size)
            self.blocks = np.ndarray(shape[:2], opaque(line_stride), memory, start, strides[:2])
        self.view: np.ndarray = np.ndarray(shape, UNSIGNED[8 * size], memory, start, strides)

    def get(self) -> np.ndarray:
        if self.blocks is None:
            return self.view
        elements = self.blocks.copy().view(self.view.dtype)
        return elements if elements.shape[1] == self.width else elements[:, : self.width]

    def put(self, elements: np.ndarray) -> None:
        view, blocks = self.view, self.blocks
        if blocks is None:
            view[...] = elements
            return
        lines, _, block = view.shape
        whole, rest = divmod(self.width, block)
        if elements.shape != (lines, self.width):
            elements = np.broadcast_to(elements, (lines, self.width))
        if elements.strides[1] != view.itemsize or elements.dtype != view.dtype:
            elements = np.ascontiguousarray(elements, view.dtype)
        if rest:
            view[:, whole, :rest] = elements[:, whole * block :]
            blocks, elements = blocks[:, :whole], elements[:, : whole * block]
        blocks[...] = elements.view(blocks.dtype)


class Region:
    """What one instruction reads or writes of one operand. Its bounds have been checked."""

    __slots__ = (
        "_data",
        "_native",
        "_poison",
        "address",
        "dtype",
        "extent",
        "footprint",
        "geometry",
        "memory",
        "name",
        "shape",
        "slot",
        "turned",
        "valid",
    )

    def __init__(
        self, name: str, memory: Memory, geometry: Geometry, dtype: DType, shape: Shape, turned: bool = False
    ) -> None:
        self.name = name
        self.memory = memory
        self.geometry = geometry
        self.footprint = geometry.footprint()
        self.dtype = dtype
        self.shape = shape
        self.turned = turned  # whether its lines are columns
        self.slot: Slot | None = None  # for a region of a tile
        self.address = geometry.start  # of the whole tile
        self.extent = shape  # the rows and columns of the tile up to its far corner
        self.valid: Shape | None = None  # the part inside the tile's valid shape, unless that is all of it
        # NumPy's type for the elements, if they are computed on as they are stored.
        self._native = dtype.numpy if dtype in _NATIVE else None
        self._data: Grid | None = None
        self._poison: Grid | None = None

    def read(self) -> np.ndarray:
        """The values, which may be a view of the memory."""
        bits = (self._data or self._data_grid()).get()
        if self._native is not None:
            return bits.view(self._native).T if self.turned else bits.view(self._native)
        if self.dtype.bits == 4:
            bits = np.stack((bits & 15, bits >> 4), -1).reshape(len(bits), -1)[
                :, : self.shape[not self.turned]
            ]
        values = decode(bits, self.dtype)
        return values.T if self.turned else values

    def scalar(self) -> Any:
        """The one element. A float keeps its bits, which Python's would not for a NaN."""
        if self.dtype.is_float and self.dtype.bits >= 16:
            return self._data_grid().get().view(self.dtype.numpy)[0, 0]
        return self.read().item()

    def write(self, values: np.ndarray) -> None:
        grid = self._data or self._data_grid()
        if values.dtype is self._native:
            grid.put((values.T if self.turned else values).view(grid.view.dtype))
        else:
            grid.put(self._stored(values))

    def holds(self, values: np.ndarray) -> bool:
        """Whether writing `values` would change no bit."""
        return bool((self._data_grid().get() == self._stored(values)).all())

    def _stored(self, values: np.ndarray) -> np.ndarray:
        bits = encode(values.T if self.turned else values, self.dtype)
        if self.dtype.bits == 4:
            low, high = self._in_pairs(bits)
            return low | high << 4
        return bits

    def poison(self) -> np.ndarray | None:
        """A copy of each element's poison code, or None if all of them are good."""
        memory = self.memory
        if memory.poison is None or self.geometry in memory.clean:
            return None
        codes = self._poison_grid().get()
        if not np.count_nonzero(codes.view(np.uint8)):
            memory.clean.add(self.geometry)
            return None
        for shift in (32, 16, 8):
            if codes.itemsize * 8 > shift:  # any poisoned byte spoils its element
                half = UNSIGNED[shift]
                codes = np.maximum(codes.astype(half), (codes >> codes.dtype.type(shift)).astype(half))
        if self.dtype.bits == 4:
            codes = codes.repeat(2, axis=1)[:, : self.shape[not self.turned]]
        return (codes.T if self.turned else codes).copy()

    def set_poison(self, codes: np.ndarray | None) -> None:
        memory, geometry = self.memory, self.geometry
        if memory.poison is None:
            return
        if codes is None:
            if geometry not in memory.clean:
                if geometry.pitch and geometry.width * geometry.size % geometry.line_stride:
                    self._poison_grid().put(np.zeros((), np.uint8))
                else:
                    self.footprint.of(memory.poison).fill(0)
                memory.clean.add(geometry)
            return
        memory.clean.clear()
        grid = self._poison_grid()
        codes = codes.T if self.turned else codes
        if self.dtype.bits == 4:
            codes = np.maximum(*self._in_pairs(codes))
        every_byte = np.frombuffer(b"\1" * grid.view.itemsize, grid.view.dtype)[0]
        grid.put(codes * every_byte)

    def _in_pairs(self, elements: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.zeros((self.geometry.lines, 2 * self.geometry.width), np.uint8)
        padded[:, : self.shape[not self.turned]] = elements
        return padded[:, 0::2], padded[:, 1::2]

    def _data_grid(self) -> Grid:
        if self._data is None:
            self._data = Grid(self.memory.data, self.geometry)
        return self._data

    def _poison_grid(self) -> Grid:
        if self._poison is None:
            assert self.memory.poison is not None
            self._poison = Grid(self.memory.poison, self.geometry)
        return self._poison


def lay_out(
    start: int, shape: Shape, origin: Shape, bits: int, turned: bool, line_stride: int, pitch: int = 0
) -> Geometry:
    """The geometry of `shape` elements, beginning at element `origin` of a matrix at byte `start`."""
    (lines, width), (line, element) = (shape[::-1], origin[::-1]) if turned else (shape, origin)
    across = element * bits // 8
    if pitch:
        across = across // line_stride * pitch + across % line_stride
    size = max(1, bits // 8)
    return Geometry(
        start + line * line_stride + across, lines, -(-width * bits // (8 * size)), size, line_stride, pitch
    )
