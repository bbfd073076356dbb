"""The parts of a design: its buffers, and the stages that fill and read them. All are plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import torch

from pto_inductor.ir.types import DType, Layout, Space
from pto_inductor.lowering.dtypes import POWER_OF_TWO, label
from pto_inductor.scheduler.form import Axis, Operand, Output, Tensor
from pto_inductor.scheduler.symbols import Size
from pto_inductor.scheduler.vector.routines import Frame, Tile

_BY_LABEL = {dtype.label: dtype for dtype in DType}


def pointer_type(dtype: torch.dtype) -> DType:
    return _BY_LABEL[label(dtype)]


def storage_type(dtype: torch.dtype) -> DType:
    """What a kernel sees a tensor as. An int64 is two int32 words."""
    return pointer_type(
        {torch.bool: torch.int8, torch.int64: torch.int32, POWER_OF_TWO: torch.uint8}.get(dtype, dtype)
    )


def cube_type(operand: Operand) -> DType:
    return DType.FP4E2M1 if operand.is_fp4 else storage_type(operand.dtype)


def words_of(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.int64 else 1


@dataclass(frozen=True)
class Buffer:
    name: str
    space: Space
    shape: tuple[Size, Size]
    dtype: DType
    slots: int = 1
    layout: Layout | None = None  # None: the space's default
    compact: int | None = None  # the revisions of the language differ in its default
    locked: bool = True  # two pipes of one core use it; events order what two cores share
    may_double: bool = False  # it takes a second slot if there is room
    alias_of: str | None = None  # it shares that buffer's addresses and mutexes
    parts: Size | int = 1  # of such an alias: it starts at so many places in each slot, `shift` bytes apart
    shift: int = 0
    scales_of: str | None = None  # the cube finds these scales at a sixteenth of that buffer's addresses


@dataclass(frozen=True)
class Factor:
    """One side of a matmul, in L1."""

    buffer: str
    axes: tuple[Axis, Axis]
    operand: Operand | None = None  # None: the vector cores compute it
    resident: bool = False  # it arrives once, for all steps of a piece of work
    parts: str | None = None  # the buffer through which each granule of a paged operand lands in its place

    @property
    def is_fed(self) -> bool:
        return self.operand is not None and self.operand.made_of is not None

    @property
    def loads_transposed(self) -> bool:
        return self.operand is not None and self.operand.dense != self.axes[1]


@dataclass(frozen=True)
class Product:
    """`[m, k] @ [k, n]`, from L1 through L0 into an Acc tile."""

    name: str
    left: Factor
    right: Factor
    m: Size
    n: Size
    k: Size  # as much as L1 holds
    step: Size  # as much as L0 holds
    dtype: DType  # of the left factor. Only two kinds of fp8 can be mixed
    chunked: bool  # K is longer than what L1 holds
    output: Output | None  # stored from the Acc tile; None: handed to the vector cores, under `name`

    @property
    def summed(self) -> Axis:
        return self.left.axes[1]

    @property
    def acc(self) -> str:
        return f"{self.name}_acc"

    @property
    def sum_type(self) -> DType:
        return DType.INT32 if self.dtype is DType.INT8 else DType.FP32

    @property
    def is_microscaled(self) -> bool:
        return bool(self.left.operand and self.left.operand.scales)

    @property
    def l0(self) -> tuple[str, str]:
        return f"{self.name}_l0a", f"{self.name}_l0b"


@dataclass(frozen=True)
class Handoff:
    """A tile that one stage passes to the next, on the other side of the block."""

    name: str
    producer: int  # the number of the stage
    to_vector: bool
    slots: int
    dtype: DType
    shape: tuple[Size, Size]  # of both vector cores' parts together
    frame: Frame
    tile: Tile  # as the routine reads or writes it
    landings: tuple[str, ...]  # the consumer's buffers
    staging: str | None = None  # the NZ tile that goes to L1


@dataclass(frozen=True)
class Transfer:
    """A tensor that the vector cores load or store."""

    tensor: Tensor
    moved: Tile  # in the order of memory
    computed: Tile  # in the frame; another tile where that is the other way round


class When(Enum):
    """In which steps of a piece of work."""

    ALWAYS = "every step"
    FIRST = "the first"
    LAST = "the last"


@dataclass(frozen=True)
class Call:
    """A routine's place in a vector stage."""

    routine: str
    when: When = When.ALWAYS
    sweep: int | None = None  # the one pass over the streamed axis that runs it
    unmasked: str | None = None  # runs instead on a tile where `Design.unmasked_when` holds


@dataclass(frozen=True)
class CubeStage:
    name: str
    summary: str
    products: tuple[Product, ...]


@dataclass(frozen=True)
class VectorStage:
    name: str
    summary: str
    calls: tuple[Call, ...]
    feeds: tuple[Product, ...] = ()  # it makes their factors, for the next stage


@dataclass(frozen=True)
class Feed:
    """The vector cores each make half the lines of a factor's tile, a chunk of K at a time."""

    routine: str
    tile: Tile
    staging: str
    lanes: Size  # of the tile in L1


@dataclass(frozen=True)
class Prologue:
    """The vector cores compute a factor in strips, and it stays in L1 for a piece of work."""

    routine: str
    tile: Tile
    staging: str
    landing: str
