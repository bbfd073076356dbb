"""One side of a kernel, reduced to the arithmetic that says where each copy goes."""

from __future__ import annotations

from dataclasses import replace

from pto_inductor.ir.nodes import (
    Assign,
    Body,
    For,
    If,
    Kernel,
    Op,
    Pointer,
    Scalar,
    Section,
    Slot,
    Stage,
    Statement,
    TileRef,
    Var,
    VectorFunction,
    While,
    walk,
)
from pto_inductor.ir.ops import primitives
from pto_inductor.ir.ops.common import scalar_list, tile_ref
from pto_inductor.ir.ops.record import OpRecord
from pto_inductor.ir.rewrite import assigned_by, prune
from pto_inductor.ir.scalars import ZERO, binary, cast, choose, integer, reads, select
from pto_inductor.ir.types import DType, Side
from pto_inductor.targets.sim.timing.program import (
    COPIES,
    COUNTED,
    SYNCHRONISATION,
    Tile,
    copied_tile,
    region_of,
)

COPIED = OpRecord("copied", "Stands for a load or a store. Its operand is the region.", "copied", (), None)
Known = dict[TileRef, tuple[Var, Var]]  # valid shapes that are certain here, whichever slot the tile is


class Addressing:
    """`body` holds assignments, control flow, and ops that are `COPIED` or `COUNTED`. Memory reads as 0."""

    def __init__(self, kernel: Kernel, side: Side) -> None:
        self.channels: dict[tuple[Pointer, bool], int] = {}
        self._side, self._variables = side, 0
        self._valid: dict[Slot, tuple[Var, Var]] = {}
        body = self._body(kernel.body, {})
        declared = [
            Assign(variable, integer(size), kernel.span)
            for slot, variables in self._valid.items()
            for variable, size in zip(variables, Tile(slot).valid, strict=True)
        ]
        self.body = prune((*declared, *body))

    def _body(self, body: Body, known: Known) -> Body:
        return tuple(part for statement in body for part in self._statement(statement, known))

    def _statement(self, node: Statement, known: Known) -> Body:
        if isinstance(node, Section):
            return self._body(node.body, known) if node.side is self._side else ()
        if isinstance(node, Stage):
            return self._body((*(Assign(*each, node.span) for each in node.inputs), *node.body), known)
        if isinstance(node, VectorFunction):
            return (Op(COUNTED, {}, {}, node.span),)
        _forget(known, node)
        if isinstance(node, If):
            then, otherwise = (self._body(part, dict(known)) for part in (node.then, node.otherwise))
            return (replace(node, then=then, otherwise=otherwise),)
        if isinstance(node, For | While):
            return (replace(node, body=self._body(node.body, dict(known))),)
        return self._op(node, known) if isinstance(node, Op) else (node,)

    def _op(self, op: Op, known: Known) -> Body:
        if op.record.form == "set_validshape":
            return self._set_valid_shape(op, known)
        if op.record.form in SYNCHRONISATION:
            return ()
        values = [ZERO] * len(op.results)
        if op.record.form == "valid_shape":
            values = [self._valid_shape(tile_ref(op, "tile"), known)[op.options["axis"]]]
        results = zip(assigned_by(op), values, strict=False)
        parts: list[Statement] = [Assign(each, cast(value, each.dtype), op.span) for each, value in results]
        for part in primitives(op):
            if part.record.form in COPIES:
                pointer, region = region_of(part, self._valid_shape(copied_tile(part), known))
                channel = self.channels.setdefault((pointer, part.record.form == "load"), len(self.channels))
                parts.append(Op(COPIED, {"region": (integer(channel), *region)}, {}, op.span))
            else:
                parts.append(Op(COUNTED, {}, {}, op.span))
        return tuple(parts)

    def _pair(self) -> tuple[Var, Var]:
        self._variables += 1
        return Var(f"rows {self._variables}", DType.INT64), Var(f"columns {self._variables}", DType.INT64)

    def _of_slot(self, slot: Slot) -> tuple[Var, Var]:
        if slot not in self._valid:
            self._valid[slot] = self._pair()
        return self._valid[slot]

    def _set_valid_shape(self, op: Op, known: Known) -> Body:
        """If no copy needs the slots' own variables, they are pruned, and the group's cursor with them."""
        tile = tile_ref(op, "tile")
        known[tile] = shape = self._pair()
        sizes = zip(shape, scalar_list(op, "shape"), strict=True)
        steps = [Assign(variable, cast(size, DType.INT64), op.span) for variable, size in sizes]
        for number, slot in enumerate(tile.slots):
            is_meant = binary("==", tile.index, integer(number))
            for own, new in zip(self._of_slot(slot), shape, strict=True):
                steps.append(
                    Assign(own, new if len(tile.slots) == 1 else select(is_meant, new, own), op.span)
                )
        return tuple(steps)

    def _valid_shape(self, tile: TileRef, known: Known) -> tuple[Scalar, ...]:
        def size(axis: int) -> Scalar:
            return choose(tile.index, [self._of_slot(slot)[axis] for slot in tile.slots])

        return known.get(tile) or (size(0), size(1))


def _forget(known: Known, statement: Statement) -> None:
    """Drops what `statement` may make untrue."""
    inside = list(walk((statement,))) if known else []
    assigned: set[object] = {variable for node in inside for variable in assigned_by(node)}
    assigned |= {variable for node in inside if isinstance(node, Stage) for variable, _ in node.inputs}
    resized = (node for node in inside if isinstance(node, Op) and node.record.form == "set_validshape")
    slots = {slot for op in resized for slot in tile_ref(op, "tile").slots}
    for tile in list(known):
        steering = list(reads(tile.index))
        is_plain = all(isinstance(each, Var) for each in steering)
        if not is_plain or assigned.intersection(steering) or slots.intersection(tile.slots):
            del known[tile]
