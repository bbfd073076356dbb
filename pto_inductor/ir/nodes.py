"""The nodes of the kernel IR.

The parser inlines functions, folds constants and turns tuples, structs and group cursors into scalar
variables. What is left is structured control flow over scalars, and ops on tiles, tensors and registers.

One body describes all of a block's cores. Each core runs it with its own variables and its own valid
shapes, and skips the sections of the other side.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from pto_inductor.errors import Span
from pto_inductor.ir.revisions import LATER, Revision
from pto_inductor.ir.types import DType, Layout, Side, TileType

if TYPE_CHECKING:
    from pto_inductor.ir.ops.record import OpRecord

# Scalars. They have no side effects, and follow C: `//` and `%` truncate, and integers wrap.
# `floor_div` and `floor_mod` are Python's `//` and `%`.


@dataclass(frozen=True)
class Const:
    value: int | float | bool
    dtype: DType


@dataclass(frozen=True)
class Var:
    """A mutable scalar. Its name is an ASCII identifier, unique in the kernel. It starts as 0."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Array:
    """A mutable row of scalars: a field of a struct array or of tiling data. It starts as zeros."""

    name: str
    dtype: DType
    length: int


@dataclass(frozen=True)
class Element:
    array: Array
    index: Scalar
    dtype: DType


@dataclass(frozen=True)
class Apply:
    """An operator on scalars. The parser has already cast the operands to one type.

    `op` is one of `+ - * / // % floor_div floor_mod & | ^ << >> == != < <= > >= and or min max`,
    `neg ~ not cast`, `select` (condition, then, else),
    or `block_idx block_num subblock_idx subblock_num` with no operands.
    As in C, `select`, `and` and `or` evaluate only the operands that they need.
    """

    op: str
    args: tuple[Scalar, ...]
    dtype: DType


Scalar = Const | Var | Element | Apply

# Memory.


@dataclass(frozen=True)
class Pointer:
    """A kernel parameter that points into global memory."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class TensorRef:
    """A view of global memory. Strides count elements."""

    pointer: Pointer
    byte_offset: Scalar
    dtype: DType
    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    layout: Layout = Layout.ND
    name: str = ""  # tells apart the views that `make_tensor` makes, each of which has its own descriptor


@dataclass(frozen=True, eq=False)
class Slot:
    """One tile at a fixed address. Each core keeps a valid shape for it. Slots may overlap."""

    name: str  # an ASCII identifier, unique in the kernel
    type: TileType
    address: int
    mutex_ids: tuple[int, ...]
    span: Span
    base: Slot | None = None  # for a slice or a `reinterpret`, the declared slot whose bytes it sees
    sliced_from: Slot | None = None  # for a slice, the tile that the author sliced
    label: str = ""  # as the author would write it: `tile`, or `group[1]`

    def overlaps(self, other: Slot) -> bool:
        return (
            self.type.space is other.type.space
            and self.address < other.address + other.type.bytes
            and other.address < self.address + self.type.bytes
        )


@dataclass(frozen=True, eq=False)
class TileGroup:
    """What one `make_tile_group` or `make_tile` declares."""

    name: str
    slots: tuple[Slot, ...]
    fwd_ids: tuple[int, ...] = ()
    bwd_ids: tuple[int, ...] = ()

    @property
    def depth(self) -> int:
        return len(self.slots)

    @property
    def span(self) -> Span:
        return self.slots[0].span


@dataclass(frozen=True)
class Ring:
    """Slots in global memory that the auto pipeline hands between stages, as it does a group's tiles."""

    name: str  # of the `TensorRef`
    depth: int
    fwd_ids: tuple[int, ...]
    bwd_ids: tuple[int, ...]
    span: Span


@dataclass(frozen=True)
class TileRef:
    """`slots[index]`. All of the slots have one type."""

    slots: tuple[Slot, ...]
    index: Scalar
    byte_offset: Scalar | None = None  # set on a view, `tile[a:b, c:d]`, whose slots are its own

    @property
    def type(self) -> TileType:
        return self.slots[0].type


@dataclass(frozen=True)
class Address:
    """`tile + offset` inside a vector function, in elements."""

    tile: TileRef
    offset: Scalar


class RegisterKind(Enum):
    VECTOR = "vector"
    MASK = "mask"
    UNALIGN = "unalign"
    ADDRESS = "address"


@dataclass(frozen=True)
class Register:
    """A mutable register of a vector function. The name identifies it; `dtype` is how this use sees it."""

    name: str
    kind: RegisterKind
    dtype: DType


Operand = Scalar | TileRef | TensorRef | Address | Register | tuple[Scalar, ...]

# Statements.


@dataclass(frozen=True)
class Assign:
    target: Var | Element
    value: Scalar
    span: Span


@dataclass(frozen=True, eq=False)
class Op:
    """A call of one op. Both mappings are keyed by the record's parameter names."""

    record: OpRecord
    operands: Mapping[str, Operand]  # run-time values; an optional one that was left out is absent
    options: Mapping[str, Any]  # compile-time values, with defaults filled in
    span: Span
    results: tuple[Var | Register, ...] = ()
    locks: tuple[TileRef, ...] = ()  # tiles whose mutexes the op holds, once `auto_mutex` is expanded


@dataclass(frozen=True)
class If:
    condition: Scalar
    then: Body
    otherwise: Body
    span: Span


@dataclass(frozen=True)
class For:
    """`for (var = start; var < stop; var += step)`, in the counter's type."""

    var: Var
    start: Scalar
    stop: Scalar
    step: Scalar
    body: Body
    span: Span


@dataclass(frozen=True)
class While:
    condition: Scalar
    body: Body
    span: Span


@dataclass(frozen=True)
class Jump:
    kind: str  # "break", "continue", or "return" from the kernel
    span: Span


@dataclass(frozen=True)
class Section:
    side: Side
    body: Body
    span: Span


@dataclass(frozen=True)
class Stage:
    """An inlined `@pl.pipeline.stage` call. `inputs` hold its arguments that can change between tasks."""

    name: str
    inputs: tuple[tuple[Var, Scalar], ...]  # assigned before the body, and saved for a delayed stage
    body: Body
    span: Span


@dataclass(frozen=True)
class VectorFunction:
    """An inlined `@pl.vector_function` call: one instruction of pipe V."""

    name: str
    body: Body
    span: Span
    locks: tuple[TileRef, ...] = ()
    threads: tuple[int, int, int] | None = None  # set for a SIMT function: each thread runs the body
    tiles: tuple[TileRef, ...] = ()  # the call's tile arguments


Statement = Assign | Op | If | For | While | Jump | Section | Stage | VectorFunction
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Tiling:
    """A tiling-data parameter: the name of its class, and the kernel parameter that holds each field."""

    name: str
    class_name: str
    fields: tuple[tuple[str, Var | Array], ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A whole kernel. Dynamic dimensions and tiling fields have become parameters of their own."""

    name: str
    params: tuple[Pointer | Var | Array, ...]
    groups: tuple[TileGroup, ...]
    body: Body
    span: Span
    auto_mutex: bool = True
    # One for each pipelined loop, or one for all. (): no auto pipeline. 0: events only, in program order.
    preloads: tuple[int, ...] = ()
    sides: frozenset[Side] = field(default_factory=frozenset)  # the kinds of section that it has
    signature: tuple[Pointer | TensorRef | Var | Tiling, ...] = ()  # the parameters as they were declared
    null_flags: tuple[tuple[Var, Pointer], ...] = ()  # the last of `params`: whether each pointer is None
    revision: Revision = LATER  # that it was read in
    one_sided: tuple[tuple[str, Span], ...] = ()  # the spellings in it that only one revision has
    rings: tuple[Ring, ...] = ()
    placed_by_us: bool = False  # whether its source leaves out some addresses


def children(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    if isinstance(statement, For | While | Section | Stage | VectorFunction):
        return (statement.body,)
    return ()


def walk(body: Body) -> Iterator[Statement]:
    """Every statement of `body`, at any depth, in source order."""
    for statement in body:
        yield statement
        for child in children(statement):
            yield from walk(child)
