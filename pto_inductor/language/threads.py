"""`pl.simt`: scalar code that many threads of a vector core run at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Apply, Const, Scalar
from pto_inductor.ir.types import DType
from pto_inductor.language import values
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.decorators import Role, role_of, with_role
from pto_inductor.language.intrinsics import intrinsic
from pto_inductor.language.values import NamedTuple, Value, describe

MAX_THREADS = 2048
WARP_SIZE = 32
AXES = ("x", "y", "z")


@dataclass(frozen=True)
class Launch:
    function: FunctionType
    threads: tuple[int, int, int]
    args: tuple[Value, ...]


def function(target: Callable[..., Any] | None = None, *, max_threads: int | None = None) -> Any:
    """Marks a SIMT function. With `max_threads` it can be launched; without, other SIMT functions call it."""
    if max_threads is not None and not (values.is_integer(max_threads) and 1 <= max_threads <= MAX_THREADS):
        raise KernelError(f"`max_threads` must be from 1 to {MAX_THREADS}, not {max_threads!r}")

    def mark(marked: Any) -> Any:
        marked._pl_max_threads = max_threads
        return with_role(marked, Role.SIMT)

    return mark if target is None else mark(target)


@intrinsic("simt.launch")
def launch(builder: Builder, function: Value, /, *, threads: Value, args: Value = ()) -> Launch:
    """Run a SIMT function on `threads` threads: a number, or up to three for the axes x, y and z."""
    limit = getattr(function, "_pl_max_threads", None)
    if role_of(function) is not Role.SIMT or limit is None or builder.region is not Region.KERNEL:
        raise KernelError("a kernel can launch only a function marked @pl.simt.function(max_threads=...)")
    counts = values.plain(threads if isinstance(threads, tuple) else (threads,))
    if not 1 <= len(counts) <= len(AXES) or not all(values.is_integer(n) and n > 0 for n in counts):
        raise KernelError(f"`threads` takes one to three positive constants, not {describe(threads)}")
    if math.prod(counts) > limit:
        raise KernelError(f"{math.prod(counts)} threads are more than the function's max_threads, {limit}")
    if not isinstance(args, tuple):
        raise KernelError(f"`args` must be a tuple, not {describe(args)}")
    x, y, z = (*counts, 1, 1)[:3]
    return Launch(function, (x, y, z), args)


def _axes(builder: Builder, *parts: Scalar) -> NamedTuple:
    if builder.region is not Region.SIMT:
        raise KernelError("thread and grid indices exist only in a SIMT function")
    return NamedTuple(AXES, tuple(scalars.cast(part, DType.UINT32) for part in parts))


@intrinsic("simt.thread_idx")
def thread_idx(builder: Builder) -> NamedTuple:
    """This thread's place in its launch, as `.x`, `.y` and `.z`."""
    return _axes(builder, *(Apply(f"thread_idx_{axis}", (), DType.UINT32) for axis in AXES))


@intrinsic("simt.block_dim")
def block_dim(builder: Builder) -> NamedTuple:
    """The number of threads along `.x`, `.y` and `.z`."""
    return _axes(builder, *map(scalars.integer, builder.threads))


@intrinsic("simt.block_idx")
def block_idx(builder: Builder) -> NamedTuple:
    """This core's number, as `.x`."""
    return _axes(builder, Apply("block_idx", (), DType.INT64), scalars.ZERO, scalars.ZERO)


@intrinsic("simt.grid_dim")
def grid_dim(builder: Builder) -> NamedTuple:
    """The number of blocks, as `.x`."""
    return _axes(builder, Apply("block_num", (), DType.INT64), scalars.ONE, scalars.ONE)


@intrinsic("simt.linear_thread_idx")
def linear_thread_idx(builder: Builder) -> Scalar:
    """This thread's number, counting along x, then y, then z."""
    total: Scalar = Const(0, DType.UINT32)
    for axis, (index, count) in enumerate(
        zip(thread_idx.handler(builder).items, builder.threads, strict=True)
    ):
        if count > 1:
            stride = Const(math.prod(builder.threads[:axis]), DType.UINT32)
            total = scalars.binary("+", total, scalars.binary("*", index, stride))
    return total


@intrinsic("simt.warp_size")
def warp_size(builder: Builder) -> Scalar:
    """The number of threads that run in step."""
    return Const(WARP_SIZE, DType.INT32)
