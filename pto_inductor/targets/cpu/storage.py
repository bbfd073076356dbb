"""Decides what stands for each slot at run time.

UB slots keep their bytes, and those that overlap share one buffer. Cube slots hold values instead: views of
whatever they were loaded from. So does a UB slot that only stages an NZ tile on its way to L1.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from pto_inductor.chip import DATA_BLOCK_BYTES
from pto_inductor.ir.nodes import Op, Slot, TileRef
from pto_inductor.ir.ops.common import tile_ref, tile_type
from pto_inductor.ir.ops.movement import is_mx_scale
from pto_inductor.ir.rewrite import tiles_of
from pto_inductor.ir.types import DType, Layout, Space, TileType

MOST_DEFERRED_INPUTS = 6  # of `Deferred` in runtime/block.h
# `Format` in runtime/view.h, for the tiles of the cube in their units.
FORMATS = {
    DType.FP32: "FLOAT",
    DType.FP16: "HALF",
    DType.BF16: "BFLOAT",
    DType.INT8: "INT8",
    DType.FP8E4M3FN: "E4M3",
    DType.FP8E5M2: "E5M2",
    DType.FP4E2M1: "E2M1",
    DType.FP4E1M2: "E1M2",
    DType.INT32: "INT32",
    DType.UINT16: "MX_SCALES",
    DType.INT64: "QUANTISERS",
    DType.UINT64: "QUANTISERS",
}


def in_units(type_: TileType) -> tuple[TileType, tuple[int, int]]:
    """A tile as it is held, and how many rows and columns of its elements share one of that.

    UB holds 4-bit elements as bytes. MX scales lie in pairs along K: seen so, ZZ is ZN and NN is NZ.
    """
    if is_mx_scale(type_):
        dtype, layout = DType.UINT16, Layout.ZN if type_.layout is Layout.ZZ else Layout.NZ
        unit = (1, 2) if type_.layout is Layout.ZZ else (2, 1)
    elif type_.dtype.bits == 4 and type_.space is Space.Vec:
        dtype, layout = DType.UINT8, type_.layout
        unit = (1, 2) if layout in (Layout.ND, Layout.NZ) else (2, 1)
    else:
        return type_, (1, 1)
    rows, columns = (-(-size // each) for size, each in zip(type_.shape, unit, strict=True))
    return replace(type_, shape=(rows, columns), dtype=dtype, layout=layout), unit


class Kind(Enum):
    BYTES = "BYTES"
    MATRIX = "MATRIX"
    PRODUCT = "PRODUCT"


@dataclass(frozen=True)
class Storage:
    kind: Kind
    space: Space
    begin: int
    end: int
    shape: tuple[int, int] = (0, 0)  # as an NZ tile: a ZN one is the same bytes, transposed
    dtype: DType = DType.UINT8

    @property
    def fractal_columns(self) -> int:
        return DATA_BLOCK_BYTES * 8 // (16 if self.kind is Kind.PRODUCT else self.dtype.bits)

    @property
    def format(self) -> str:
        """Of the pieces of a MATRIX."""
        return "E4M3" if self.dtype.bits == 4 else FORMATS.get(self.dtype, "INT8")

    def starts_around(self, other: Storage) -> bool:
        is_alike = (self.space, self.shape, self.dtype) == (other.space, other.shape, other.dtype)
        return is_alike and self.begin <= other.begin < self.end


class Layouts:
    """The tables of slots and storages of one kernel. `lent` are the bytes that L1 may refer to."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.slots: dict[Slot, int] = {}
        self.loaded = {
            slot for op in ops if op.record.form == "load" for slot in tile_ref(op, "dst_tile").slots
        }
        needs_bytes: set[Slot] = set()
        read: set[Slot] = set()
        for op in ops:
            for name, tile in tiles_of(op):
                for slot in tile.slots:
                    self.slots.setdefault(slot, len(self.slots))
                if tile.type.space is Space.Vec and not _only_stages(op, name, tile.type):
                    needs_bytes.update(tile.slots)
                if op.record.form not in ("load", "set_validshape"):
                    read.update(tile.slots)
        self.storage_of = {slot: _value_storage(slot) for slot in self.slots}
        # A slot of L1 that is only loaded, and starts inside a like one, fills a part of that.
        wholes = [self.storage_of[slot] for slot in self.slots if slot in read]
        for slot in (each for each in self.slots if each.type.space is Space.Mat and each not in read):
            own = self.storage_of[slot]
            self.storage_of[slot] = next((each for each in wholes if each.starts_around(own)), own)
        for cluster in _clusters(slot for slot in self.slots if slot.type.space is Space.Vec):
            if needs_bytes.intersection(cluster) or len({self.storage_of[slot] for slot in cluster}) > 1:
                storage = Storage(Kind.BYTES, Space.Vec, cluster[0].address, max(map(_end, cluster)))
                self.storage_of.update(dict.fromkeys(cluster, storage))
        self._agree_within_groups(ops)
        in_order = sorted(dict.fromkeys(self.storage_of.values()), key=lambda s: (s.space.name, s.begin))
        self.storages = {storage: number for number, storage in enumerate(in_order)}
        self.lent = {
            storage
            for op in ops
            if op.record.form == "move" and self.kind(tile_ref(op, "dst_tile")) is Kind.MATRIX
            for storage in self.storages_of(tile_ref(op, "src_tile"))
            if storage.kind is Kind.BYTES
        }

    def storages_of(self, tile: TileRef) -> set[Storage]:
        return {self.storage_of[slot] for slot in tile.slots}

    def stands_alone(self, tile: TileRef) -> bool:
        """Whether no other tile has any of the bytes of this one's slots."""
        storages = self.storages_of(tile)
        return all(
            (slot.type, slot.address) == (tile.type, storage.begin)
            for slot, storage in self.storage_of.items()
            if storage in storages
        )

    def kind(self, tile: TileRef) -> Kind:
        return self.storage_of[tile.slots[0]].kind

    def overlapping(self, storage: Storage) -> list[int]:
        return [
            number
            for other, number in self.storages.items()
            if other.space is storage.space and other.begin < storage.end and storage.begin < other.end
        ]

    def _agree_within_groups(self, ops: Sequence[Op]) -> None:
        """One op serves every slot that its index can pick, so they must all be of one kind."""
        groups = [tile.slots for op in ops for _, tile in tiles_of(op)]
        while mixed := next((g for g in groups if len({self.storage_of[slot].kind for slot in g}) > 1), None):
            values = {self.storage_of[slot] for slot in mixed if self.storage_of[slot].kind is Kind.MATRIX}
            for slot, storage in self.storage_of.items():
                if storage in values:
                    self.storage_of[slot] = Storage(Kind.BYTES, Space.Vec, storage.begin, storage.end)


def overlap(a: Slot, b: Slot) -> bool:
    return a.type.space is b.type.space and a.address < _end(b) and b.address < _end(a)


def _end(slot: Slot) -> int:
    return slot.address + slot.type.bytes


def _only_stages(op: Op, name: str, type_: TileType) -> bool:
    form = op.record.form
    if type_.layout is not Layout.NZ or type_.dtype not in FORMATS or type_.dtype.bits == 4:
        return False
    if form in ("move", "insert") and name == "src_tile":
        return tile_type(op, "dst_tile").space is Space.Mat
    if form == "move":
        return tile_type(op, "src_tile").space is Space.Vec and tile_type(op, "src_tile").layout is Layout.ND
    return form in ("set_validshape", "valid_shape")


def _value_storage(slot: Slot) -> Storage:
    type_ = in_units(slot.type)[0]
    rows, columns = type_.shape
    return Storage(
        Kind.PRODUCT if type_.space is Space.Acc else Kind.MATRIX,
        type_.space,
        slot.address,
        _end(slot),
        (columns, rows) if type_.layout is Layout.ZN else (rows, columns),
        type_.dtype,
    )


def _clusters(slots: Iterable[Slot]) -> list[list[Slot]]:
    """The sets of slots that overlap, directly or through others, each in order of address."""
    clusters: list[list[Slot]] = []
    end = 0
    for slot in sorted(slots, key=lambda slot: slot.address):
        if not clusters or slot.address >= end:
            clusters.append([])
        clusters[-1].append(slot)
        end = max(end, _end(slot))
    return clusters
