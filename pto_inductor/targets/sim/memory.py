"""The on-chip buffers with their tiles, and global memory with its tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pto_inductor import chip
from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir.nodes import Slot
from pto_inductor.ir.types import DType, Layout, Space
from pto_inductor.targets.sim.regions import RAW, Footprint, Geometry, Region, Shape, lay_out
from pto_inductor.unwritten import MARK, bytes_of, marked_words

NEVER_WRITTEN = 255  # as a poison code; as data, it is a NaN in most float formats
_CACHED_REGIONS = 256


class Memory:
    """Bytes, and while checking, a poison code for each: 0 if it is good."""

    def __init__(self, name: str, data: np.ndarray, poison: np.ndarray | None = None) -> None:
        self.name = name
        self.data = data
        self.poison = poison
        # Parts that are known to hold no poison, and need no search. Whatever writes poison empties it.
        self.clean: set[Footprint | Geometry] = set()

    def poison_unwritten(self) -> None:
        """Poisons what is as `torch.empty` left it."""
        marked = marked_words(self.data)
        if marked.any():
            self.poison = np.zeros(len(self.data), np.uint8)
            words = self.poison[: len(marked) * MARK.itemsize].view(MARK.dtype)
            np.multiply(marked, ~MARK.dtype.type(0), out=words)  # every byte becomes NEVER_WRITTEN

    def is_clean(self, footprints: Sequence[Footprint]) -> bool:
        if self.poison is not None and not self.clean.issuperset(footprints):
            if any(np.count_nonzero(each.of(self.poison)) for each in footprints):
                return False
            self.clean.update(footprints)
        return True

    def cleanse(self, footprints: Sequence[Footprint]) -> None:
        if self.poison is not None and not self.clean.issuperset(footprints):
            for each in footprints:
                each.of(self.poison).fill(0)
            self.clean.update(footprints)


class Buffer(Memory):
    def __init__(self, name: str, size: int, checked: bool) -> None:
        super().__init__(name, np.empty(size, np.uint8), np.empty(size, np.uint8) if checked else None)
        self.clear()

    def clear(self) -> None:
        self.data.fill(NEVER_WRITTEN)
        self.clean.clear()
        if self.poison is not None:
            self.poison.fill(NEVER_WRITTEN)


class Tile:
    """One core's handle on a slot."""

    def __init__(self, slot: Slot, memory: Buffer) -> None:
        self.slot = slot
        self.type = slot.type
        self.mutex_ids = slot.mutex_ids
        self.memory = memory
        self.fault: Callable[[KernelError], None] | None = None  # set while the core is checked
        self._regions: dict[tuple[object, ...], Region] = {}
        self.reset()

    def reset(self) -> None:
        (rows, columns), (valid_rows, valid_columns) = self.type.shape, self.type.valid_shape
        self.valid = (rows if valid_rows < 0 else valid_rows, columns if valid_columns < 0 else valid_columns)
        self.address = self.slot.address

    def at(self, byte_offset: int) -> Tile:
        """Moves the slot of a view, `tile[a:b, c:d]`."""
        self.address = self.slot.address + byte_offset
        return self

    def region(
        self,
        shape: Shape | None = None,
        origin: Shape = (0, 0),
        pitch: int = 0,
        raw: bool = False,
        memory: Buffer | None = None,
    ) -> Region:
        """`shape` elements from `origin`; by default the valid ones.

        `pitch` is the lines per fractal block that the instruction assumes, if not the tile's own.
        A `raw` region holds bits, not values. `memory` is the buffer of another core.
        """
        key = (shape, origin, pitch, raw, memory, self.valid, self.address)
        region = self._regions.get(key)
        if region is None:
            shape = shape or self.valid
            fits = self._check_fit(shape, origin)
            region = self._region(shape, origin, pitch, raw, memory)
            if len(self._regions) > _CACHED_REGIONS:
                self._regions.clear()
            if fits:
                self._regions[key] = region
        return region

    def _check_fit(self, shape: Shape, origin: Shape) -> bool:
        negative, (rows, columns) = min(*shape, *origin) < 0, self.type.shape
        if not negative and not (
            self.fault and (origin[0] + shape[0] > rows or origin[1] + shape[1] > columns)
        ):
            return True
        error = BoundsError(
            f"{list(shape)} elements at {list(origin)} do not fit the tile `{self.slot.label}`, "
            f"which is {[rows, columns]}",
            hint="check the valid shape of each operand: it is never copied from one tile to another",
        )
        if negative or not self.fault:
            raise error
        self.fault(error)
        return False

    def _region(self, shape: Shape, origin: Shape, pitch: int, raw: bool, memory: Buffer | None) -> Region:
        type_, valid = self.type, self.valid
        extent = (origin[0] + shape[0], origin[1] + shape[1])
        dtype, physical = RAW[type_.dtype.bits] if raw else type_.dtype, type_.shape
        turned = type_.layout in (Layout.DN, Layout.ZN, Layout.ZZ)
        if type_.layout in (Layout.ZZ, Layout.NN):
            # MX scales lie in pairs along K. Seen as 16-bit pairs, ZZ is ZN and NN is NZ.
            shape, origin, valid, physical = (
                in_pairs(each, turned) for each in (shape, origin, valid, physical)
            )
            dtype = DType.UINT16
        lines, width = physical[::-1] if turned else physical
        if type_.layout in (Layout.ND, Layout.DN):
            geometry = lay_out(self.address, shape, origin, dtype.bits, turned, width * dtype.bits // 8)
        else:
            block = chip.DATA_BLOCK_BYTES * (2 if type_.space is Space.Acc or type_.fractal == 1024 else 1)
            if origin[not turned] * dtype.bits % (8 * block):
                message = (
                    f"the offset {list(origin)} cuts a {block}-byte block of the tile `{self.slot.label}`"
                )
                raise BoundsError(message, hint=f"use a multiple of {8 * block // dtype.bits} elements")
            geometry = lay_out(
                self.address, shape, origin, dtype.bits, turned, block, (pitch or lines) * block
            )
        region = self._placed(geometry, dtype, shape, turned, memory)
        inside = (max(0, valid[0] - origin[0]), max(0, valid[1] - origin[1]))
        region.extent = extent
        if inside[0] < shape[0] or inside[1] < shape[1]:
            region.valid = inside
        return region

    def bytes_as(self, dtype: DType, shape: Shape, offset: int = 0, line_stride: int | None = None) -> Region:
        """Rows of `dtype` elements, `offset` bytes in, whatever the tile's own type and valid shape."""
        if line_stride is None:
            line_stride = self.type.shape[1] * self.type.dtype.bits // 8
        geometry = lay_out(self.address + offset, shape, (0, 0), dtype.bits, False, line_stride)
        stop = geometry.footprint().stop - self.address
        if offset < 0 or (self.fault and stop > self.type.bytes):
            name, size = self.slot.label, self.type.bytes
            error = BoundsError(f"bytes {offset} to {stop} are outside the tile `{name}`, which has {size}")
            if offset < 0 or not self.fault:
                raise error
            self.fault(error)
        return self._placed(geometry, dtype, shape, False, None)

    def _placed(
        self, geometry: Geometry, dtype: DType, shape: Shape, turned: bool, memory: Buffer | None
    ) -> Region:
        region = Region(self.slot.label, memory or self.memory, geometry, dtype, shape, turned)
        region.slot, region.address = self.slot, self.address
        if all(shape) and (geometry.start < 0 or region.footprint.stop > len(region.memory.data)):
            raise BoundsError(
                f"the tile `{self.slot.label}` is used up to byte {region.footprint.stop} of "
                f"{region.memory.name}, which has {len(region.memory.data)}"
            )
        return region


def in_pairs(shape: Shape, along_rows: bool) -> Shape:
    return (shape[0], -(-shape[1] // 2)) if along_rows else (-(-shape[0] // 2), shape[1])


class Argument(NamedTuple):
    """What a pointer parameter may reach: bytes `start` to `stop` of a tensor's storage."""

    name: str
    memory: Memory | None  # None for a null pointer
    start: int = 0
    stop: int = 0

    def region(self, geometry: Geometry, dtype: DType, shape: Shape, turned: bool = False) -> Region:
        if self.memory is None:
            raise BoundsError(f"`{self.name}` is None, but the kernel uses it")
        region = Region(self.name, self.memory, geometry, dtype, shape, turned)
        start, stop = region.footprint.start - self.start, region.footprint.stop - self.start
        if (start < 0 or stop > self.stop - self.start) and all(shape):
            raise BoundsError(
                f"{list(shape)} elements in bytes {start} to {stop} are outside `{self.name}`, "
                f"which has {self.stop - self.start} bytes",
                hint="nothing is clipped: give the tile of a tail its valid shape with pl.set_validshape",
            )
        return region


class Tensor(NamedTuple):
    """The run-time values of a `TensorRef`."""

    argument: Argument
    byte_offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def address(self, offsets: Sequence[int]) -> int:
        elements = sum(map(operator.mul, offsets, self.strides))
        # A pointer to 4-bit elements steps by whole bytes, so their offsets count pairs.
        return self.argument.start + self.byte_offset + elements * max(1, self.dtype.bits // 8)


def bind(tensors: dict[str, torch.Tensor | None]) -> dict[str, Argument]:
    """Tensors that share a storage share a `Memory`, so that races through either name are seen."""
    memories: dict[int, Memory] = {}
    arguments = {}
    for name, tensor in tensors.items():
        if tensor is None:
            arguments[name] = Argument(name, None)
            continue
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in memories:
            memories[storage.data_ptr()] = Memory(f"`{name}`", bytes_of(storage))
        reach = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start = int(tensor.storage_offset()) * tensor.element_size()
        stop = start + (reach * tensor.element_size() if tensor.numel() else 0)
        arguments[name] = Argument(name, memories[storage.data_ptr()], start, min(stop, storage.nbytes()))
    return arguments
