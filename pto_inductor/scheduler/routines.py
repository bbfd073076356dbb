"""Routines: what a vector core computes on one tile, before it is spelled as `vf` code or as Tile ops.

A routine's expressions are the group's, with each tensor and matmul replaced by a `tile` leaf. Its
reductions run over the columns of the tile at hand.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag

import sympy

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import COLUMN, COMPARISONS, ROW, Expr, postorder
from pto_inductor.scheduler.symbols import Size, round_up

REDUCTIONS = ("row_max", "row_sum")
SLOW_OPS = ("exp", "log", "sqrt", "div")
_WORTH_KEEPING = 4  # in plain ops: more than this, and a store and a load are cheaper than computing it again


class Varies(Flag):
    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2
    BY_BOTH = 3


@dataclass(frozen=True)
class Tile:
    """A buffer in UB, as a routine sees it."""

    name: str
    dtype: DType
    varies: Varies
    fractal: bool = False  # NZ, with a spare line that keeps strided stores off one bank

    @property
    def value(self) -> Expr:
        return Expr("tile", detail=self)


@dataclass(frozen=True)
class Frame:
    """How rows and columns lie in UB. A tile is a stack of lines, and a line is a run of lanes."""

    transposed: bool  # lanes run along rows, so that a reduction never crosses lanes
    row_span: Size  # the physical extents
    column_span: Size
    rows: str  # the variables that hold the valid extents
    columns: str
    row_start: str  # the variables that hold the position of the first element
    column_start: str

    @property
    def by_lane(self) -> Varies:
        return Varies.BY_ROW if self.transposed else Varies.BY_COLUMN

    @property
    def by_line(self) -> Varies:
        return ~self.by_lane

    @property
    def lane_span(self) -> Size:
        return self.row_span if self.transposed else self.column_span

    @property
    def line_span(self) -> Size:
        return self.column_span if self.transposed else self.row_span

    def shape(self, varies: Varies) -> tuple[Size, Size]:
        """A value that varies along one axis only is a single line, whichever axis that is."""
        if varies is Varies.BY_BOTH:
            return self.line_span, self.lane_span
        if varies is self.by_lane:
            return sympy.S.One, self.lane_span
        return sympy.S.One, round_up(self.line_span if varies else 1, chip.DATA_BLOCK_BYTES)

    def valid_shape(self, varies: Varies) -> tuple[str, str]:
        if varies is Varies.BY_BOTH:
            return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        return "1", {Varies.BY_ROW: self.rows, Varies.BY_COLUMN: self.columns, Varies.NEVER: "1"}[varies]


@dataclass(frozen=True)
class Routine:
    """Reads tiles, then writes tiles: every value sees the contents from before the routine."""

    name: str
    summary: str
    frame: Frame
    stores: Mapping[Tile, Expr]
    kept: Mapping[Expr, Tile] = field(default_factory=dict)  # where a value waits for a later sweep


@dataclass(frozen=True)
class Sweep:
    """One loop over the columns."""

    reductions: tuple[Expr, ...]
    stores: tuple[Tile, ...]

    def roots(self, stores: Mapping[Tile, Expr]) -> list[Expr]:
        return [*(node.args[0] for node in self.reductions), *(stores[tile] for tile in self.stores)]


def variation(roots: Iterable[Expr]) -> dict[Expr, Varies]:
    varies: dict[Expr, Varies] = {}
    for node in postorder(roots):
        if node.op == "tile":
            varies[node] = node.detail.varies
        elif node.op == "index":
            varies[node] = {ROW: Varies.BY_ROW, COLUMN: Varies.BY_COLUMN}.get(node.detail, Varies.NEVER)
        elif node.op in REDUCTIONS:
            varies[node] = Varies.BY_ROW
        else:
            varies[node] = Varies(0)
            for arg in node.args:
                varies[node] |= varies[arg]
    return varies


def sweeps(stores: Mapping[Tile, Expr], alongside: Mapping[Expr, Expr] | None = None) -> list[Sweep]:
    """The fewest loops that compute `stores`. `alongside` puts a reduction in the same loop as another."""
    ready: dict[Expr, int] = {}  # how many sweeps must end before the value is known
    for node in postorder(stores.values()):
        ready[node] = max((ready[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        if alongside and node in alongside:
            ready[node] = ready[alongside[node]]
    reductions = [(node, level - 1) for node, level in ready.items() if node.op in REDUCTIONS]
    tiles = [(tile, ready[value]) for tile, value in stores.items() if Varies.BY_COLUMN in tile.varies]
    count = max((level + 1 for _, level in (*reductions, *tiles)), default=0)
    return [
        Sweep(tuple(node for node, at in reductions if at == i), tuple(tile for tile, at in tiles if at == i))
        for i in range(count)
    ]


def swept(roots: Iterable[Expr], varies: Mapping[Expr, Varies], known: Iterable[Expr] = ()) -> list[Expr]:
    """The nodes that a sweep evaluates for each column. Those in `known` are listed but not entered."""
    known = set(known)
    nodes = postorder(roots, lambda node: node in known or Varies.BY_COLUMN not in varies[node])
    return [node for node in nodes if Varies.BY_COLUMN in varies[node]]


def worth_keeping(stores: Mapping[Tile, Expr]) -> list[Expr]:
    """The values that two sweeps need, and that cost too much to compute twice."""
    varies = variation(stores.values())
    seen: set[Expr] = set()
    kept: list[Expr] = []
    for sweep in sweeps(stores):
        nodes = swept(sweep.roots(stores), varies, seen)
        for node in nodes:
            again = swept([node], varies, kept)
            cost = sum(_WORTH_KEEPING + 1 if each.op in SLOW_OPS else 1 for each in again if each not in kept)
            if node in seen and cost > _WORTH_KEEPING:
                kept.append(node)
        seen.update(node for node in nodes if node.op not in COMPARISONS)  # a tile cannot hold a mask
    return kept


def can_hold(tile: Tile, value: Expr, stores: Mapping[Tile, Expr], kept: Sequence[Expr]) -> bool:
    """Whether `value` may wait in `tile`, which the routine also reads or writes."""
    if tile.dtype is not DType.FP32 or tile.fractal or tile.varies is not Varies.BY_BOTH:
        return False
    if stores.get(tile) is value:
        return True
    varies = variation(stores.values())
    loops = sweeps(stores)
    visits = [swept(sweep.roots(stores), varies) for sweep in loops]
    first = {each: next(i for i, nodes in enumerate(visits) if each in nodes) for each in kept}
    read_later = any(
        tile.value in swept(sweep.roots(stores), varies, [each for each in kept if first[each] < i])
        for i, sweep in enumerate(loops)
        if i > first[value]
    )
    return not read_later and not any(tile in sweep.stores for sweep in loops[:-1])
