"""Reads a region's values at the indices of a kernel's loops, which turns them into expressions.

Views vanish here: each only changes the index that its source is read at. The expressions still speak of
loops and graph values; `binding` puts them in a kernel's own terms.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pto_inductor.lowering.expr import COLUMN, Expr, apply, postorder, rewrite, where
from pto_inductor.lowering.formulas import ONE, eq, simplify
from pto_inductor.lowering.indexing import (
    Axis,
    Index,
    NeedsSplit,
    NotAffine,
    combine,
    divide,
    flat_index,
    reshaped,
)
from pto_inductor.lowering.sizes import Size, at_most, product, quotient
from pto_inductor.lowering.values import (
    Concat,
    Iota,
    Matmul,
    Pick,
    Pointwise,
    Reduce,
    Reindex,
    Reshape,
    Value,
)
from pto_inductor.scheduler.grouping.region import MAX_OPS, TOO_BIG, Cut, Region, halfway

Run = tuple[Axis, ...]  # loops that count through one dimension, outermost first
Place = tuple[Index, ...]  # an index for each dimension of a value
T = TypeVar("T")


@dataclass(frozen=True)
class Access:
    """Elements of a stored value, by their offset in memory."""

    value: Value
    index: Index

    @classmethod
    def at(cls, value: Value, place: Place) -> Access:
        return cls(value, combine(place, value.strides))


@dataclass(frozen=True)
class Contraction:
    """The detail of a `matmul` node: the sum over `depth` of `left * right`."""

    left: Access
    right: Access
    depth: Run


@dataclass(frozen=True)
class Position:
    """The detail of a `position` node: an index, as a number."""

    index: Index


class Reader:
    def __init__(self, region: Region, splits: dict[Axis, Size]) -> None:
        self.region = region
        self.loops: list[Axis] = []
        self.columns: Run | None = None  # the loops that reductions run over
        self.readings: dict[Value, dict[Place, Expr]] = defaultdict(dict)
        self._splits = splits
        self._count = 0

    def run(self, name: Hashable, size: Size) -> Run:
        axis = Axis(name, size)
        if axis in self._splits:
            inner = self._splits[axis]
            return self.run((name, "outer"), quotient(size, inner)) + self.run((name, "inner"), inner)
        return () if size == 1 else (axis,)

    def enter(self, shape: Sequence[Size]) -> list[Run]:
        """Makes the loops that visit every element of a shape."""
        runs = [self.run(dim, size) for dim, size in enumerate(shape)]
        self.loops += [axis for run in runs for axis in run]
        return runs

    def read(self, value: Value, place: Place) -> Expr:
        if value not in self.region.members:
            return Expr("load", detail=Access.at(value, place))
        known = self.readings[value]
        if place not in known:
            self._count += 1
            if self._count > 4 * MAX_OPS:
                raise Cut(halfway(self.region), TOO_BIG)
            try:
                known[place] = self._compute(value, place)
            except NotAffine:
                raise Cut(value, "its elements are not evenly spaced along the kernel's loops") from None
        return known[place]

    def factor(self, value: Value, place: Place) -> tuple[Access, Expr]:
        """A matmul's factor, as a load and the number that scales it."""
        node, scale = self.read(value, place), ONE
        while node.op in ("mul", "div"):
            left, right = node.args
            if node.op == "mul" and _is_uniform(left) and not _is_uniform(right):
                left, right = right, left
            if not _is_uniform(right) or (right.op == "const" and not 0 < abs(right.detail) < math.inf):
                break
            node, scale = left, simplify(apply(node.op, scale, right))
        if node.op != "load":
            raise Cut(self._first_computed(value), "a matmul's factors must be in memory")
        return node.detail, scale

    def require_type(self, factor: Value, access: Access, like: Value) -> None:
        """Has a factor's cast stored, unless what was found behind it has the type of `like`."""
        if access.value.dtype != like.dtype:
            raise Cut(self._first_computed(factor), "a matmul's factors must have one type")

    def check_no_waste(self) -> None:
        """Refuses to compute a matmul or a reduction more often than eager does."""
        rows = [axis for axis in self.loops if axis not in (self.columns or ())]
        for value, places in self.readings.items():
            if isinstance(value, Matmul | Reduce | Pick):
                loops = self.loops if isinstance(value, Matmul) else rows
                work = len(places) * product(axis.size for axis in loops)
                is_trivial = not isinstance(value, Matmul) and value.source.numel == value.numel
                if not is_trivial and not at_most(work, value.numel):
                    raise Cut(self.reread() or value, "its result is used many times over")

    def reread(self) -> Value | None:
        """The last value that is computed at several places, as a rotary embedding's input is."""
        owned = [each for each in self.region.ordered(Value) if each.node and each in self.region.owned]
        return next((each for each in reversed(owned) if len(self.readings.get(each, ())) > 1), None)

    def _first_computed(self, value: Value) -> Value:
        while isinstance(value, Reshape | Reindex) and value.source in self.region.members:
            value = value.source
        return value

    def _compute(self, value: Value, place: Place) -> Expr:
        match value:
            case Reshape():
                return self.read(value.source, reshaped(place, value.shape, value.source.shape))
            case Reindex():
                return self.read(value.source, reindexed(value, place))
            case Pointwise():
                elements = [self.read(source, place) for source in value.sources]
                return rewrite(
                    [value.formula], lambda n: elements[n.detail] if n.op == "argument" else simplify(n)
                )[0]
            case Iota():
                return position(place[0])
            case Concat():
                half, within = divide(place[value.dim], value.source.shape[value.dim])
                inside = _replaced(place, value.dim, within)
                if not half.steps and isinstance(half.offset, int):
                    return self.read(value.sources[half.offset], inside)
                return where(eq(position(half), 0), *(self.read(source, inside) for source in value.sources))
            case Reduce():
                return self._reduce(value, place)
            case Pick():
                return self._pick(value, place)
            case Matmul():
                return self._matmul(value, place)
        raise AssertionError(f"{value} cannot be inside a kernel")

    def _along_row(self, value: Reduce | Pick, place: Place) -> Place:
        """The place of a reduction's source. The first reduction decides which loops are the columns."""
        size = value.source.shape[value.dim]
        used = {axis for index in place for axis in index.axes}
        if self.columns is None:
            spare = tuple(axis for axis in self.loops if axis not in used)
            if not spare:
                spare = self.run("column", size)
                self.loops += spare
            self.columns = spare
        if used & set(self.columns) or product(axis.size for axis in self.columns) != size:
            raise Cut(value, "it reduces another axis than the rest of the kernel")
        return _replaced(place, value.dim, flat_index(self.columns))

    def _reduce(self, value: Reduce, place: Place) -> Expr:
        if value.source.shape[value.dim] == 1 and self.columns != ():
            return self.read(value.source, place)
        row = self.read(value.source, self._along_row(value, place))
        if value.op == "mean":
            return apply("row_sum", row) / Expr("size", detail=COLUMN)
        return apply(f"row_{value.op}", row)

    def _pick(self, value: Pick, place: Place) -> Expr:
        inside = self._along_row(value, place)
        row = self.read(value.source, inside)
        # Picking from the logits, and subtracting afterwards, spares a second pass over a wide row.
        terms = []
        while row.op == "sub" and not self.varies_along_row(row.args[1]):
            row, term = row.args
            terms.append(term)
        chosen = eq(position(inside[value.dim]), self.read(value.sources[1], place))
        result = apply("row_sum", where(chosen, row, 0))
        for term in reversed(terms):
            result -= term
        return result

    def varies_along_row(self, node: Expr) -> bool:
        parts = postorder([node], lambda each: each.op in ("row_max", "row_sum"))
        return any(axis in (self.columns or ()) for index in indices_of(parts) for axis in index.axes)

    def _matmul(self, value: Matmul, place: Place) -> Expr:
        first, second = value.sources
        depth = self.run("depth", first.shape[-1])
        left, left_scale = self.factor(first, _replaced(place, len(place) - 1, flat_index(depth)))
        right, right_scale = self.factor(second, _replaced(place, len(place) - 2, flat_index(depth)))
        if left.value.dtype != right.value.dtype:
            self.require_type(first, left, first)
            self.require_type(second, right, second)
        return simplify(
            Expr("matmul", detail=Contraction(left, right, depth)) * simplify(left_scale * right_scale)
        )


def with_splits(region: Region, read: Callable[[Reader], T]) -> T:
    """Calls `read`, and again with finer loops for as long as a reshape asks for them."""
    splits: dict[Axis, Size] = {}
    while True:
        try:
            return read(Reader(region, splits))
        except NeedsSplit as split:
            splits[split.axis] = split.inner


def reindexed(value: Reindex, place: Place) -> Place:
    return tuple(
        Index(offset=start) if dim is None else combine([place[dim]], [step], start)
        for dim, step, start in value.reads
    )


def position(index: Index) -> Expr:
    return Expr("position", detail=Position(index))


def indices_of(nodes: Sequence[Expr]) -> list[Index]:
    """The index of every load, factor and position among `nodes`."""
    found = []
    for node in nodes:
        if node.op == "matmul":
            found += [node.detail.left.index, node.detail.right.index]
        elif node.op in ("load", "position"):
            found.append(node.detail.index)
    return found


def _is_uniform(node: Expr) -> bool:
    parts = postorder([node])
    return not any(index.steps for index in indices_of(parts)) and all(each.op != "matmul" for each in parts)


def _replaced(place: Place, dim: int, index: Index) -> Place:
    return (*place[:dim], index, *place[dim + 1 :])
