"""Decides how each variable of the IR is written in source, which has neither declarations nor casts."""

from __future__ import annotations

from collections import Counter, defaultdict

from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import (
    Apply,
    Array,
    Assign,
    Body,
    If,
    Kernel,
    Op,
    Scalar,
    Section,
    Slot,
    TileRef,
    Var,
    VectorFunction,
    children,
    walk,
)
from pto_inductor.ir.rewrite import assigned_by, tiles_of, variables_read, written
from pto_inductor.ir.types import DType, Side


def written_type(value: Scalar) -> DType:
    """The type that `value` has when it is parsed again without its casts."""
    if not isinstance(value, Apply) or not value.args:
        return value.dtype
    if value.op == "cast":
        return written_type(value.args[0])
    if value.dtype is DType.BOOL or value.dtype.is_float or value.op in ("min", "max", "select"):
        return value.dtype
    return scalars.promote(written_type(value.args[0]), written_type(value.args[-1]))


class Variables:
    def __init__(self, kernel: Kernel) -> None:
        self.writes: Counter[Var | Array] = Counter()
        reads: Counter[Var | Array] = Counter()
        as_index: dict[Var, list[tuple[Slot, ...]]] = defaultdict(list)
        converted: dict[Var | Array, None] = {}
        results: set[Var] = set()
        threaded = (each for each in walk(kernel.body) if isinstance(each, VectorFunction) and each.threads)
        without_structs = {id(statement) for function in threaded for statement in walk(function.body)}
        for statement in walk(kernel.body):
            reads.update(variables_read(statement))
            for tile in _tiles(statement):
                if isinstance(tile.index, Var) and tile.byte_offset is None:
                    as_index[tile.index].append(tile.slots)
            if isinstance(statement, Assign):
                self.writes[written(statement)] += 1
                converts = written_type(statement.value) is not statement.target.dtype
                if converts and id(statement) not in without_structs:
                    converted[written(statement)] = None
            else:
                results.update(assigned_by(statement))
        self.assigned = set(self.writes)  # by a statement of their own, not as an op's result
        self.writes.update(results)
        self.reads = reads
        self.unset: dict[Var, None] = {}  # may be read while they still hold their first 0
        for side in kernel.sides or [Side.VECTOR]:
            self._find_unset(kernel.body, side, {param for param in kernel.params if isinstance(param, Var)})
        # A variable that only ever picks from one set of slots is written as the tile that it picks.
        self.tiles = {
            variable: uses[0]
            for variable, uses in as_index.items()
            if len(uses) == reads[variable] and len(set(uses)) == 1
            if variable in self.writes and variable not in results and variable not in self.unset
        }
        # Only a struct's fields have a fixed type, and only they can be arrays.
        arrays = dict.fromkeys(each for each in (*reads, *self.writes) if isinstance(each, Array))
        self.fields = [
            each for each in converted | arrays if each not in self.tiles and each not in kernel.params
        ]

    def _find_unset(self, body: Body, side: Side, assigned: set[Var]) -> None:
        for statement in body:
            for read in variables_read(statement):
                if isinstance(read, Var) and read not in assigned:
                    self.unset[read] = None
            inner = set(assigned_by(statement))
            if isinstance(statement, Section | VectorFunction):
                if not isinstance(statement, Section) or statement.side is side:
                    self._find_unset(statement.body, side, assigned)
            elif children(statement):
                after = [assigned | inner for _ in children(statement)]
                for child, known in zip(children(statement), after, strict=True):
                    self._find_unset(child, side, known)
                if isinstance(statement, If):
                    assigned |= after[0] & after[1]
            else:
                assigned |= inner


def _tiles(statement: object) -> list[TileRef]:
    if isinstance(statement, VectorFunction):
        return list(statement.tiles)
    return [tile for _, tile in tiles_of(statement)] if isinstance(statement, Op) else []
