"""Routines: what a vector core computes on one tile, before it is spelled as `vf` code or as Tile ops.

A routine's expressions are the form's in the chip's primitives. Each tensor, contraction and state is a
`tile` leaf, and each `index` has a `Position`. Its reductions run over the tile at hand.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag

import sympy
import torch

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import REDUCTIONS, Expr, postorder
from pto_inductor.scheduler.form import Axis, Dims, Operand
from pto_inductor.scheduler.symbols import Extent, Size, round_up

SLOW_OPS = ("exp", "log", "sqrt", "div")
_WORTH_KEEPING = 4  # in plain ops: more than this, and a store and a load are cheaper than computing it again


class Varies(Flag):
    """Along which of a frame's two axes."""

    NEVER = 0
    HELD = 1
    SWEPT = 2
    BOTH = 3


@dataclass(frozen=True)
class Tile:
    """A buffer in UB, as a routine sees it."""

    name: str
    dtype: DType
    varies: Varies
    fractal: bool = False  # NZ, with a spare line that keeps strided stores off one bank
    words: tuple[int, int] = (1, 1)  # the lines and the lanes that one element takes: an int64 takes two
    grains: tuple[int, int] = (1, 1)  # the lines and the lanes that one element serves
    parity: int | None = None  # in a frame that weaves, of bytes: whether the even or the odd ones are read
    is_codebook: bool = False  # it does not vary, but each lane of its register has a number of its own

    @property
    def value(self) -> Expr:
        return Expr("tile", torch.float32 if self.dtype.is_float else torch.int32, detail=self)


@dataclass(frozen=True)
class Position:
    """Along an axis. That of a batch axis never varies within a tile."""

    axis: Axis
    varies: Varies


@dataclass(frozen=True)
class Side:
    """One axis of a frame."""

    axis: Axis
    span: Size  # the physical extent
    valid: Extent


@dataclass(frozen=True)
class Frame:
    """How two axes lie in UB. A tile is a stack of lines, and a line is a run of lanes."""

    held: Side
    swept: Side  # the one that reductions run over
    transposed: bool  # lanes run along the held axis
    weaves: Extent | None = None  # each lane stands for two positions, and these are the positions

    @property
    def lanes(self) -> Side:
        return self.held if self.transposed else self.swept

    @property
    def lines(self) -> Side:
        return self.swept if self.transposed else self.held

    @property
    def by_lane(self) -> Varies:
        return Varies.HELD if self.transposed else Varies.SWEPT

    @property
    def by_line(self) -> Varies:
        return ~self.by_lane

    def side(self, varies: Varies) -> Side:
        return self.held if varies is Varies.HELD else self.swept

    def varies(self, dims: Dims) -> Varies:
        return Varies((self.held.axis in dims) + 2 * (self.swept.axis in dims))

    def grains(self, operand: Operand) -> tuple[int, int]:
        return operand.grain(self.lines.axis), max(
            operand.grain(self.lanes.axis) // (2 if self.weaves else 1), 1
        )

    def shape(self, varies: Varies) -> tuple[Size, Size]:
        """A value that varies along one axis only is a single line, whichever axis that is."""
        if varies is Varies.BOTH:
            return self.lines.span, self.lanes.span
        if varies is self.by_lane:
            return sympy.S.One, self.lanes.span
        return sympy.S.One, round_up(self.lines.span if varies else 1, chip.DATA_BLOCK_BYTES)

    def valid_shape(self, varies: Varies) -> tuple[str, str]:
        if varies is Varies.BOTH:
            return self.lines.valid.count, self.lanes.valid.count
        return "1", self.side(varies).valid.count if varies else "1"


@dataclass(frozen=True)
class Routine:
    """Reads tiles, then writes tiles: every value sees the contents from before the routine."""

    name: str
    summary: str
    frame: Frame
    stores: Mapping[Tile, Expr]
    kept: Mapping[Expr, Tile] = field(default_factory=dict)  # where a value waits for a later sweep
    ignores_tails: bool = False  # it runs on whole registers, since nothing uses what lies past a line's end


@dataclass(frozen=True)
class Sweep:
    """One loop along the swept axis."""

    reductions: tuple[Expr, ...]
    stores: tuple[Tile, ...]

    def roots(self, stores: Mapping[Tile, Expr]) -> list[Expr]:
        return [*(node.args[0] for node in self.reductions), *(stores[tile] for tile in self.stores)]


def variation(roots: Iterable[Expr]) -> dict[Expr, Varies]:
    varies: dict[Expr, Varies] = {}
    for node in postorder(roots):
        if isinstance(node.detail, Tile | Position):
            varies[node] = node.detail.varies
        elif node.op in REDUCTIONS:
            varies[node] = Varies.HELD
        elif node.op == "cumsum":
            varies[node] = Varies.BOTH
        else:
            varies[node] = Varies(0)
            for arg in node.args:
                varies[node] |= varies[arg]
    return varies


def sweeps_before(roots: Iterable[Expr]) -> dict[Expr, int]:
    """For each node, how many sweeps must end before it is known."""
    ready: dict[Expr, int] = {}
    for node in postorder(roots):
        ready[node] = max((ready[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
    return ready


def sweeps(stores: Mapping[Tile, Expr]) -> list[Sweep]:
    """The fewest loops that compute `stores`."""
    ready = sweeps_before(stores.values())
    reductions = [(node, level - 1) for node, level in ready.items() if node.op in REDUCTIONS]
    tiles = [(tile, ready[value]) for tile, value in stores.items() if Varies.SWEPT in tile.varies]
    count = max((level + 1 for _, level in (*reductions, *tiles)), default=0)
    return [
        Sweep(tuple(node for node, at in reductions if at == i), tuple(tile for tile, at in tiles if at == i))
        for i in range(count)
    ]


def swept(roots: Iterable[Expr], varies: Mapping[Expr, Varies], known: Iterable[Expr] = ()) -> list[Expr]:
    """The nodes that a sweep evaluates in each step. Those in `known` are listed but not entered."""
    known = set(known)
    nodes = postorder(roots, lambda node: node in known or Varies.SWEPT not in varies[node])
    return [node for node in nodes if Varies.SWEPT in varies[node]]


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
        seen.update(
            node for node in nodes if node.dtype == torch.float32
        )  # the type of the tiles that keep them
    return kept


def can_hold(tile: Tile, value: Expr, stores: Mapping[Tile, Expr], kept: Sequence[Expr]) -> bool:
    """Whether `value` may wait in `tile`, which the routine also reads or writes."""
    if tile.dtype is not DType.FP32 or tile.fractal or tile.varies is not Varies.BOTH:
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
