"""Rewrites a vector function so that each load and store says plainly which bytes it moves.

Afterwards there is no `Address`, no address register and no `post_update`: pointers that advance are scalar
variables. An op of form `vf.load` or `vf.store` has these operands and options, and no others:

- `tile`: a `TileRef` whose `byte_offset` is the whole offset. `vf.gather` and `vf.scatter` get one too.
- `src`, `src1` (to interleave), `mask`, `block_stride` (in 32-byte blocks) and `count` (bytes), if used.
- the option `dist`, a `Distribution`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pto_inductor.chip import DATA_BLOCK_BYTES, REGISTER_BYTES
from pto_inductor.ir.nodes import (
    Address,
    Apply,
    Assign,
    Body,
    Const,
    Element,
    For,
    If,
    Op,
    Register,
    Scalar,
    Statement,
    TileRef,
    Var,
    VectorFunction,
    While,
    walk,
)
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.memory import interleaves, moves_blocks
from pto_inductor.ir.types import DType


@dataclass(frozen=True)
class Distribution:
    """How bytes are laid out between UB and a register.

    Loads: NORM, BRC, US, DS, UNPK, UNPK4, BLK, E2B, DINTLV. Stores: NORM, FIRST_ELEMENT, PACK, PACK4, INTLV,
    APPEND (after a squeeze). Both: BLOCKS (strided), UNALIGNED.
    """

    kind: str
    lane_bytes: int  # the width that `kind` works on. PACK keeps the low half of such a lane


def resolve_addresses(function: VectorFunction) -> VectorFunction:
    return replace(function, body=_Resolver().top_level(function.body))


def variables(value: Any) -> Iterator[Var]:
    """The variables that a scalar or an operand reads."""
    if isinstance(value, Var):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from variables(item)
    elif isinstance(value, Apply):
        yield from variables(value.args)
    elif isinstance(value, Element):
        yield from variables(value.index)
    elif isinstance(value, TileRef):
        yield from variables((value.index, value.byte_offset))
    elif isinstance(value, Address):
        yield from variables((value.tile, value.offset))


def assigned(body: Body) -> set[Var]:
    """The variables that `body` changes."""
    targets = (
        s.target if isinstance(s, Assign) else s.var for s in walk(body) if isinstance(s, Assign | For)
    )
    return {target for target in targets if isinstance(target, Var)}


def _number(value: int) -> Const:
    return Const(value, DType.INT64)


def _wide(value: Scalar) -> Scalar:
    if isinstance(value, Const):
        return _number(int(value.value))
    return value if value.dtype is DType.INT64 else Apply("cast", (value,), DType.INT64)


def _plus(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Const) and isinstance(b, Const):
        return _number(int(a.value + b.value))
    if _number(0) in (a, b):
        return b if a == _number(0) else a
    return Apply("+", (a, b), DType.INT64)


def _times(value: Any, factor: int) -> Scalar:
    value = _wide(value)
    if isinstance(value, Const):
        return _number(int(value.value) * factor)
    return value if factor == 1 else Apply("*", (value, _number(factor)), DType.INT64)


def _address_variable(register: Any) -> Var:
    return Var(f"{register.name}_bytes", DType.INT64)


def _bytes(offset: Any, place: Address) -> Scalar:
    """An offset argument, in any of its spellings."""
    size = lane_bytes(dtype_of(place))
    if offset is None:
        return _number(0)
    if isinstance(offset, Register):
        return _address_variable(offset)
    if isinstance(offset, tuple):
        return _plus(_times(offset[0], place.tile.type.shape[1] * size), _times(offset[1], size))
    return _times(offset, size)


def _distribution(op: Op, register: Any) -> Distribution:
    if moves_blocks(op):
        return Distribution("BLOCKS", lane_bytes(register.dtype))
    kind, _, bits = op.options["dist"].name.partition("_B")
    size = int(bits) // 8 if bits else lane_bytes(register.dtype)
    limits = {
        "NORM": (1, 8),
        "US": (1, 2),
        "DS": (1, 2),
        "UNPK4": (1, 1),
        "E2B": (2, 4),
        "PACK": (2, 8),
        "PACK4": (4, 4),
    }
    low, high = limits.get(kind, (1, 4))
    return Distribution(kind, min(max(size, low), high))


@dataclass
class _Transfer:
    """One load or store. With `advance`, it goes through the address's cursor and then moves that."""

    place: Address
    dist: Distribution
    operands: dict[str, Any]
    offset: Scalar | None = None
    advance: Scalar | None = None


def _aligned(op: Op) -> _Transfer:
    given: Any = op.operands
    loading = op.record.form == "vf.load"
    place, register = (given["src"], op.results[0]) if loading else (given["dst"], given["src"])
    offset, post_update = given.get("offset"), op.options["post_update"]
    transfer = _Transfer(place, _distribution(op, register), {} if loading else {"src": register})
    if moves_blocks(op):
        stride = _number(op.options["block_stride"]) if loading or offset is None else _wide(offset)
        transfer.operands |= {"mask": offset if loading else given["mask"], "block_stride": stride}
        if post_update:
            transfer.advance = _times(
                given.get("stride", _number(op.options["repeat_stride"])), DATA_BLOCK_BYTES
            )
        return transfer
    if is_mask(register):
        # The offset of a mask counts bytes, and a store drops a number that is no post-update's step.
        offset = offset if loading else given.get("mask")
        if isinstance(offset, Register):
            transfer.offset = _address_variable(offset)
        elif offset is not None and post_update:
            transfer.advance = _wide(offset)
        elif offset is not None and loading:
            transfer.offset = _wide(offset)
        return transfer
    if not loading and interleaves(op):
        transfer.operands |= {"src1": given["mask"], "mask": offset}
        return transfer
    if not loading:
        transfer.operands["mask"] = given["mask"]
    if post_update and not isinstance(offset, Register):
        transfer.advance = _bytes(offset, place)
    else:
        transfer.offset = _bytes(offset, place)
    return transfer


def _unaligned(op: Op) -> _Transfer:
    given: Any = op.operands
    if op.record.form == "vf.load":
        size = lane_bytes(op.results[0].dtype)
        advance = _times(given["stride"], size) if "stride" in given else None
        return _Transfer(given["src_ptr"], Distribution("UNALIGNED", size), {}, advance=advance)
    place, source = given["dst_ptr"], given["src"]
    if is_mask(source):  # one bit for each lane of the tile's width
        size = max(2, lane_bytes(dtype_of(place)))
        count: Scalar = _number(REGISTER_BYTES // size // 8)
        return _Transfer(place, Distribution("UNALIGNED", size), {"src": source}, advance=count)
    size = lane_bytes(source.dtype)
    if op.record.name.endswith("store_unalign") and "stride" not in given:
        return _Transfer(place, Distribution("APPEND", size), {"src": source})
    count = _times(given.get("stride") or given.get("count") or _number(REGISTER_BYTES // size), size)
    advance = count if op.record.name == "vf.store" or op.options["post_update"] else _number(0)
    return _Transfer(place, Distribution("UNALIGNED", size), {"src": source, "count": count}, advance=advance)


class _Resolver:
    def __init__(self) -> None:
        self.cursors: dict[Address, Var] = {}  # as on the chip: one for each way of writing an address
        self.pending: list[Assign] = []  # first values of cursors, on their way out of the loops

    def top_level(self, body: Body) -> Body:
        resolved: list[Statement] = []
        for statement in body:
            replacement = self.statement(statement)
            resolved += [*self.pending, *replacement]
            self.pending = []
        return tuple(resolved)

    def nested(self, body: Body, changing: set[Var]) -> Body:
        """A cursor starts outside every statement that leaves its first value alone."""
        resolved: list[Statement] = []
        for statement in body:
            earlier = len(self.pending)
            replacement = self.statement(statement)
            stuck = [start for start in self.pending[earlier:] if changing & set(variables(start.value))]
            self.pending = [start for start in self.pending if start not in stuck]
            resolved += [*stuck, *replacement]
        return tuple(resolved)

    def statement(self, node: Statement) -> list[Statement]:
        if isinstance(node, Op):
            return self.op(node)
        changing = assigned((node,))
        if isinstance(node, If):
            return [
                replace(
                    node,
                    then=self.nested(node.then, changing),
                    otherwise=self.nested(node.otherwise, changing),
                )
            ]
        if isinstance(node, For | While):
            return [replace(node, body=self.nested(node.body, changing))]
        if isinstance(node, VectorFunction):
            return list(self.nested(node.body, changing))
        return [node]

    def op(self, op: Op) -> list[Statement]:
        form = op.record.form
        given: Any = op.operands
        if form == "vf.create_addr_reg":
            terms: list[Any] = sources(op)
            total: Scalar = _number(0)
            for index, stride in zip(terms[::2], terms[1::2], strict=False):
                total = _plus(total, Apply("*", (_wide(index), _wide(stride)), DType.INT64))
            return [
                Assign(
                    _address_variable(op.results[0]), _times(total, lane_bytes(op.results[0].dtype)), op.span
                )
            ]
        if form == "vf.declare":
            declared = replace(op, operands={}, results=())
            if op.record.name == "vf.store_unalign_post" and op.options["post_update"] and "stride" in given:
                return [
                    declared,
                    self.advance(given["dst_ptr"], _bytes(given["stride"], given["dst_ptr"]), op),
                ]
            return [declared]
        if form in ("vf.gather", "vf.scatter"):
            operands = {name: value for name, value in given.items() if not isinstance(value, Address)}
            place = given.get("base_ptr", given["src"])
            if isinstance(place, Address):
                operands["tile"] = replace(place.tile, byte_offset=_start(place))
            return [replace(op, operands=operands)]
        if form not in ("vf.load", "vf.store"):
            return [op]
        transfer = _aligned(op) if op.record.name.endswith("_align") else _unaligned(op)
        place = transfer.place
        start = _start(place) if transfer.advance is None else self.cursor(place, op)
        tile = replace(place.tile, byte_offset=_plus(start, transfer.offset or _number(0)))
        moved = replace(op, operands={"tile": tile, **transfer.operands}, options={"dist": transfer.dist})
        return [moved] if transfer.advance is None else [moved, self.advance(place, transfer.advance, op)]

    def cursor(self, place: Address, op: Op) -> Var:
        if place not in self.cursors:
            self.cursors[place] = Var(f"_vf_cursor_{len(self.cursors)}", DType.INT64)
            self.pending.append(Assign(self.cursors[place], _start(place), op.span))
        return self.cursors[place]

    def advance(self, place: Address, step: Scalar, op: Op) -> Assign:
        cursor = self.cursor(place, op)
        return Assign(cursor, Apply("+", (cursor, step), DType.INT64), op.span)


def _start(place: Address) -> Scalar:
    return _plus(_wide(place.tile.byte_offset or _number(0)), _bytes(place.offset, place))
