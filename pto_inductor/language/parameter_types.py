"""The types with which a kernel's parameters are annotated."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from types import EllipsisType
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir.types import DType, Layout
from pto_inductor.language.values import is_integer


class Size(Enum):
    DYNAMIC = "read at run time"
    STATIC = "read at launch, and compiled in"


class Direction(Enum):
    """A last item of `pl.Tensor[...]` or `pl.Ptr[...]`, for the vendor's profiler. It has no effect."""

    Input = "read"
    Output = "written"


def _undirected(items: Any) -> tuple[Any, ...]:
    return tuple(
        each for each in (items if isinstance(items, tuple) else (items,)) if not isinstance(each, Direction)
    )


@dataclass(frozen=True)
class Tensor:
    """`pl.Tensor[[sizes], dtype]`: a contiguous tensor in global memory. A third item gives its layout.

    A size is an integer that must match, `pl.DYNAMIC`, or `pl.STATIC`, which compiles the kernel once for
    each value. A final `...` stands for any number of static sizes.
    """

    shape: tuple[int | Size | EllipsisType, ...]
    dtype: DType
    layout: Layout = Layout.ND

    def __class_getitem__(cls, items: Any) -> Tensor:
        example = "pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP16]"
        items = _undirected(items)
        shape, dtype, *layout = items if len(items) in (2, 3) else (None, None)
        if not isinstance(shape, list | tuple) or not isinstance(dtype, DType):
            raise KernelError("pl.Tensor takes a list of sizes and a dtype", hint=example)
        if layout and not isinstance(layout[0], Layout):
            raise KernelError(f"the third item of pl.Tensor is a layout, such as pl.NZ, not {layout[0]!r}")
        for size in shape[:-1] if shape and shape[-1] is ... else shape:
            if not isinstance(size, Size) and not (is_integer(size) and size > 0):
                message = (
                    f"a size is a positive integer, pl.DYNAMIC, pl.STATIC or a final `...`, not {size!r}"
                )
                raise KernelError(message, hint=example)
        return cls(tuple(shape), dtype, *layout)


@dataclass(frozen=True)
class Ptr:
    """`pl.Ptr[dtype]`: the address of any tensor's first element, or None. View it with `pl.make_tensor`."""

    dtype: DType

    def __class_getitem__(cls, items: Any) -> Ptr:
        dtype, *others = _undirected(items) or (None,)
        if others or not isinstance(dtype, DType):
            raise KernelError(f"pl.Ptr takes a dtype, not {items!r}", hint="pl.Ptr[pl.DT_FP16]")
        return cls(dtype)


class Tile:
    """`pl.Tile[[rows, columns], dtype]`: documents a helper's tile parameter."""

    def __class_getitem__(cls, items: Any) -> type[Tile]:
        return cls


class Scalar:
    """`pl.Scalar[dtype]`: the same as the dtype alone."""

    def __class_getitem__(cls, dtype: DType) -> DType:
        return dtype
