"""`pl.simt`: scalar code that many threads of a vector core run at once. Its ops are in `ir/ops/simt`."""

from __future__ import annotations

import ast
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from pto_inductor import chip
from pto_inductor.errors import KernelError
from pto_inductor.ir import revisions, scalars
from pto_inductor.ir.names import identifier
from pto_inductor.ir.nodes import Apply, Const, For, Op, Scalar, Section, VectorFunction
from pto_inductor.ir.ops.simt.atomics import AS_SUBSCRIPT
from pto_inductor.ir.types import DType, Side
from pto_inductor.language import values
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.calls import OpFunction, emit_op
from pto_inductor.language.decorators import Role, role_of, simt_function, thread_limit
from pto_inductor.language.intrinsics import intrinsic
from pto_inductor.language.values import NamedTuple, Value, describe

AXES = ("x", "y", "z")
GRID_PARAMETERS = tuple(f"thread_blocks_{axis}" for axis in AXES)  # which precede a SIMT kernel's own


@dataclass(frozen=True)
class Launch:
    """`function[threads]`, and its arguments where `pl.simt.launch` gives them."""

    function: FunctionType
    threads: tuple[int, int, int]
    args: tuple[Value, ...] = ()


def function(target: Callable[..., Any] | None = None, *, max_threads: int | None = None) -> Any:
    """The snapshot's spelling of `@pl.vector_function(mode="simt")`."""
    mark = simt_function(max_threads)
    return mark if target is None else mark(target)


def three_sizes(sizes: Value, what: str) -> tuple[int, int, int]:
    counts = values.plain(sizes if isinstance(sizes, tuple) else (sizes,))
    if not 1 <= len(counts) <= len(AXES) or not all(values.is_integer(n) and n > 0 for n in counts):
        raise KernelError(f"{what} must be one to three positive constants, not {describe(sizes)}")
    x, y, z = (*counts, 1, 1)[:3]
    return x, y, z


def thread_shape(threads: Value, limit: int) -> tuple[int, int, int]:
    shape = three_sizes(threads, "the threads")
    if math.prod(shape) > limit:
        raise KernelError(f"{math.prod(shape)} threads are more than the function's max_threads, {limit}")
    return shape


def _launch_of(builder: Builder, function: Value, threads: Value) -> Launch:
    limit = thread_limit(function)
    if role_of(function) is not Role.SIMT or limit is None:
        raise KernelError(
            f"{describe(function)} cannot be launched",
            hint='decorate it with @pl.vector_function(mode="simt", max_threads=...)',
        )
    if builder.region is not Region.KERNEL:
        raise KernelError(
            f"a {builder.region.value} cannot launch threads", hint="launch them from the kernel"
        )
    return Launch(function, thread_shape(threads, limit))


def subscripted(builder: Builder, function: FunctionType, threads: Value) -> Launch:
    builder.uses(revisions.THREADS_BY_SUBSCRIPT)
    return _launch_of(builder, function, threads)


@intrinsic("simt.launch")
def launch(builder: Builder, function: Value, /, *, threads: Value, args: Value = ()) -> Launch:
    """The snapshot's spelling of `function[threads](*args)`."""
    if not isinstance(args, tuple):
        raise KernelError(f"`args` must be a tuple, not {describe(args)}")
    return replace(_launch_of(builder, function, threads), args=args)


@contextlib.contextmanager
def across_grid(
    builder: Builder, name: str, threads: tuple[int, int, int], parameters: Mapping[str, Value]
) -> Iterator[None]:
    """Makes what is parsed inside the code of one thread. The cores take the thread blocks in turn."""
    builder.uses(revisions.SIMT_KERNEL)
    span, (x, y, z) = builder.span, (parameters[each] for each in GRID_PARAMETERS)
    block, plane = builder.variable("thread_block", DType.INT64), scalars.binary("*", x, y)
    row = scalars.binary("//", block, x)
    place = scalars.binary("%", block, x), scalars.binary("%", row, y), scalars.binary("//", block, plane)
    with builder.block() as turn:
        builder.grid = builder.freeze(place, "block_index"), (x, y, z)
        builder.region, builder.threads, builder.side = Region.SIMT, threads, Side.VECTOR
        with builder.block() as body:
            yield
        builder.emit(VectorFunction(identifier(f"{name}_threads"), tuple(body), span, threads=threads))
    first, step = (Apply(each, (), DType.INT64) for each in ("block_idx", "block_num"))
    builder.sides.add(Side.VECTOR)
    loop = For(block, first, scalars.binary("*", plane, z), step, tuple(turn), span)
    builder.emit(Section(Side.VECTOR, (loop,), span))


def with_target_split(function: Value, call: ast.Call) -> ast.Call | None:
    """`atomic_add(t[i, j], value)` as `atomic_add(t, [i, j], value)`, so that the element is not read."""
    if not isinstance(function, OpFunction) or function.record.form != "simt.atomic":
        return None
    if len(call.args) + len(call.keywords) >= len(function.record.params):
        return None
    target = next((each.value for each in call.keywords if each.arg == "target"), [*call.args, None][0])
    if not isinstance(target, ast.Subscript):
        hint = f"call it as {function.spelling}(tile[row, column], ...)"
        raise KernelError(f"{function.spelling} needs an element of a tile or a tensor", hint=hint)
    indices = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    others = [each for each in call.keywords if each.arg != "target"]
    return ast.Call(call.func, [target.value, ast.List(indices, ast.Load()), *call.args[1:]], others)


def emit_split_atomic(
    builder: Builder, function: OpFunction, args: Sequence[Value], kwargs: Mapping[str, Value]
) -> Value:
    result = emit_op(builder, function.record, function.bind(args, kwargs))
    op = builder.body[-1]
    assert isinstance(op, Op)
    builder.body[-1] = replace(op, options={AS_SUBSCRIPT: True})
    return result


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
    """This thread block's place in the grid of a SIMT kernel. In any other kernel, `.x` is the core."""
    core = Apply("block_idx", (), DType.INT64), scalars.ZERO, scalars.ZERO
    return _axes(builder, *(builder.grid[0] if builder.grid else core))


@intrinsic("simt.grid_dim")
def grid_dim(builder: Builder) -> NamedTuple:
    """The sizes of the grid of a SIMT kernel. In any other kernel, `.x` is the number of blocks."""
    blocks = Apply("block_num", (), DType.INT64), scalars.ONE, scalars.ONE
    return _axes(builder, *(builder.grid[1] if builder.grid else blocks))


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
    return Const(chip.WARP_SIZE, DType.INT32)
