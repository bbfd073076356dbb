"""Collects the statements, variables and tiles of the kernel that is being parsed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum

from pto_inductor.errors import LimitError, Span
from pto_inductor.ir import scalars
from pto_inductor.ir.names import Names
from pto_inductor.ir.nodes import (
    Array,
    Assign,
    Element,
    Ring,
    Scalar,
    Statement,
    TensorRef,
    TileGroup,
    TileRef,
    Var,
)
from pto_inductor.ir.revisions import ONE_SIDED, Revision, spelling_of
from pto_inductor.ir.types import DType, Side
from pto_inductor.language.values import Value, map_scalars

MAX_STEPS = 1_000_000  # expressions and statements, after inlining


class Region(Enum):
    """What kind of function the statements belong to, once plain helpers are inlined."""

    KERNEL = "kernel"
    VECTOR = "vector function"
    SIMT = "SIMT function"


class Builder:
    def __init__(
        self,
        span: Span,
        specialised: Mapping[str, Value],
        preload: int | None,
        auto_mutex: bool,
        revision: Revision,
    ) -> None:
        self.revision = revision
        self.one_sided: dict[tuple[str, Span], None] = {}  # in source order
        self.specialised = specialised  # tiling-key fields and dtype names, which every function sees
        self.preload = preload
        self.auto_mutex = auto_mutex
        self.span = span
        self.place: Hashable = None  # the call being parsed
        self.nesting = 0
        self._steps = 0
        self.names = Names()
        self.name_hint = "value"  # the name being assigned, for whatever the right-hand side declares
        self.body: list[Statement] = []
        self.side: Side | None = None
        self.sides: set[Side] = set()
        self.region = Region.KERNEL
        self.threads = (1, 1, 1)  # of the SIMT launch being parsed
        self.grid: tuple[Value, Value] | None = None  # in a SIMT kernel: its thread block, and its sizes
        self.loop_depth = 0
        self.vector_loops: list[
            tuple[Var, Scalar, Scalar]
        ] = []  # the counter, start and step of each open one
        self.call_path: tuple[Hashable, ...] = ()
        self.groups: dict[Hashable, TileGroup] = {}  # by place, since a loop's body may be parsed twice
        self.rings: dict[str, Ring] = {}  # by the name of their tensor
        self.valid_shapes: dict[TileRef, Value] = {}  # the last set in source order, which bounds a view
        self.parameters: set[TensorRef] = set()  # the kernel's own tensors, which nothing can change
        self.mutable: set[Var] = set()  # may change while another name still needs the present value
        self.shared: set[Var] = set()  # held by a second name, so never assigned again
        self.per_iteration: set[Var] = set()  # made inside a loop

    def spend(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            message = f"with its functions inlined, the kernel has more than {MAX_STEPS:,} parts"
            raise LimitError(message, hint="use loops rather than repeated calls")

    def uses(self, spelling: str) -> None:
        """Notes a spelling, if only one revision of the language has it."""
        if spelling in ONE_SIDED and (spelling, self.span) not in self.one_sided:
            self.one_sided[spelling, self.span] = None
            self.revision.admit(spelling, self.span)

    def calls(self, name: str, arguments: Mapping[str, Value]) -> None:
        self.uses(spelling_of(name))
        for keyword, value in arguments.items():
            if value is not None:
                self.uses(spelling_of(name, keyword))

    def is_handed_over(self, tile: TileRef) -> bool:
        """Whether the auto pipeline hands the tile between cores."""
        slot = tile.slots[0].base or tile.slots[0]
        return any(slot in group.slots for group in self.groups.values() if group.fwd_ids + group.bwd_ids)

    def declare(self, description: Hashable, make: Callable[[str], TileGroup]) -> TileGroup:
        key = self.call_path, self.span, self.place, description
        if key not in self.groups:
            self.groups[key] = make(self.names.fresh(self.name_hint))
        return self.groups[key]

    def emit(self, statement: Statement) -> None:
        self.spend()
        self.body.append(statement)

    @contextmanager
    def block(self, body: list[Statement] | None = None) -> Iterator[list[Statement]]:
        """Send statements to `body`, or to a new list."""
        outer, self.body = self.body, [] if body is None else body
        try:
            yield self.body
        finally:
            self.body = outer

    def variable(self, name: str, dtype: DType, *, mutable: bool = False) -> Var:
        variable = Var(self.names.fresh(name), dtype)
        if mutable:
            self.mutable.add(variable)
        if self.loop_depth:
            self.per_iteration.add(variable)
        return variable

    def array(self, name: str, dtype: DType, length: int) -> Array:
        return Array(self.names.fresh(name), dtype, length)

    def assign(self, target: Var | Element, value: Scalar) -> None:
        if target != value:
            self.emit(Assign(target, scalars.cast(value, target.dtype), self.span))

    def save(self, name: str, value: Scalar) -> Var:
        variable = self.variable(name, value.dtype)
        self.assign(variable, value)
        return variable

    def freeze(self, value: Value, name: str) -> Value:
        """`value` as it is now, whatever is assigned later."""

        if isinstance(value, TensorRef) and value in self.parameters:
            return value

        name += "_index" * isinstance(value, TileRef)

        def hold(scalar: Scalar) -> Scalar:
            variable = (
                scalar if isinstance(scalar, Var) and scalar not in self.mutable else self.save(name, scalar)
            )
            self.shared.add(variable)
            return variable

        return map_scalars(value, hold)

    def protect(self, value: Value) -> Value:
        """`value`, with whatever it reads of structs and loop-carried variables saved first."""

        def hold(scalar: Scalar) -> Scalar:
            unsafe = any(isinstance(read, Array) or read in self.mutable for read in scalars.reads(scalar))
            return self.save(self.name_hint, scalar) if unsafe else scalar

        return map_scalars(value, hold)

    def changes_in_loop(self, scalar: Scalar) -> bool:
        changing = self.mutable, self.per_iteration
        return any(
            isinstance(read, Array) or any(read in variables for variables in changing)
            for read in scalars.reads(scalar)
        )
