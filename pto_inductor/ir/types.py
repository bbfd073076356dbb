"""Element types, memory spaces, layouts and tile types."""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass
from enum import Enum

import numpy as np

from pto_inductor.chip import DATA_BLOCK_BYTES


class DType(Enum):
    """An element type. `pl.DT_FP32` is `DType.FP32`."""

    BOOL = ("bool", 8, np.bool_)
    INT4 = ("int4", 4, "int4")
    INT8 = ("int8", 8, np.int8)
    INT16 = ("int16", 16, np.int16)
    INT32 = ("int32", 32, np.int32)
    INT64 = ("int64", 64, np.int64)
    UINT4 = ("uint4", 4, "uint4")
    UINT8 = ("uint8", 8, np.uint8)
    UINT16 = ("uint16", 16, np.uint16)
    UINT32 = ("uint32", 32, np.uint32)
    UINT64 = ("uint64", 64, np.uint64)
    FP16 = ("float16", 16, np.float16)
    BF16 = ("bfloat16", 16, "bfloat16")
    FP32 = ("float32", 32, np.float32)
    FP8E4M3FN = ("float8_e4m3fn", 8, "float8_e4m3fn")
    FP8E5M2 = ("float8_e5m2", 8, "float8_e5m2")
    FP8E8M0 = ("float8_e8m0fnu", 8, "float8_e8m0fnu")
    FP4E2M1 = ("float4_e2m1", 4, "float4_e2m1fn")
    # NumPy has no type for these two: their elements are held as bit patterns.
    FP4E1M2 = ("float4_e1m2", 4, np.uint8)
    HF8 = ("hifloat8", 8, np.uint8)

    def __init__(self, label: str, bits: int, numpy: type | str) -> None:
        self.label = label  # torch's name, where torch has the type
        self.bits = bits
        self._numpy = numpy  # a name is one of ml_dtypes, which takes a second to import

    @functools.cached_property
    def numpy(self) -> np.dtype:
        kind = self._numpy
        return np.dtype(
            getattr(importlib.import_module("ml_dtypes"), kind) if isinstance(kind, str) else kind
        )

    @property
    def is_float(self) -> bool:
        return "float" in self.label

    def __repr__(self) -> str:
        return f"DT_{self.name}"


class Space(Enum):
    """`pl.MemorySpace`. The names key the tables of `chip.py`."""

    Vec = "Vec"
    Mat = "Mat"
    Left = "Left"
    Right = "Right"
    Acc = "Acc"
    Bias = "Bias"
    Scaling = "Scaling"
    ScaleLeft = "ScaleLeft"
    ScaleRight = "ScaleRight"


class Layout(Enum):
    ND = "ND"
    DN = "DN"
    NZ = "NZ"
    ZN = "ZN"
    NN = "NN"
    ZZ = "ZZ"


class Pipe(Enum):
    """`pl.PipeType`."""

    S = "S"
    MTE1 = "MTE1"
    MTE2 = "MTE2"
    MTE3 = "MTE3"
    M = "M"
    V = "V"
    FIX = "FIX"
    ALL = "ALL"


class Pad(Enum):
    """`pl.TilePad`."""

    null = 0
    zero = 1
    max = 2
    min = 3


class Side(Enum):
    CUBE = "cube"
    VECTOR = "vector"


@dataclass(frozen=True)
class TileType:
    """A `pl.TileType` with every default filled in."""

    shape: tuple[int, int]
    dtype: DType
    space: Space
    layout: Layout
    valid_shape: tuple[int, int] = (-1, -1)  # -1 is set at run time, and starts as the full extent
    fractal: int = 512
    pad: Pad = Pad.null
    compact: int = 0

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.bits // 8

    @property
    def block_bytes(self) -> int:
        """The width of a fractal, in a tile that has them."""
        return DATA_BLOCK_BYTES * (2 if self.space is Space.Acc or self.fractal == 1024 else 1)


PUBLIC_NAMES: dict[type, str] = {
    Space: "MemorySpace",
    Pipe: "PipeType",
    Pad: "TilePad",
    Layout: "TensorLayout",
}


def spell(value: object) -> str:
    """A compile-time value as a kernel writes it."""
    if isinstance(value, DType):
        return f"pl.{value!r}"
    if isinstance(value, Layout):
        return f"pl.{value.name}"
    if isinstance(value, Enum):
        return f"pl.{PUBLIC_NAMES.get(type(value), type(value).__name__)}.{value.name}"
    return f"[{', '.join(map(spell, value))}]" if isinstance(value, tuple) else repr(value)
