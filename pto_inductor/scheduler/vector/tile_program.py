"""A routine as a list of Tile-API instructions, with the scratch tiles that they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import (
    ARITHMETIC,
    COMPARISONS,
    REDUCTIONS,
    WHOLE_NUMBERS,
    Expr,
    const,
    postorder,
)
from pto_inductor.scheduler.buffers import storage_type
from pto_inductor.scheduler.vector.routines import Frame, Routine, Tile, Varies

MASK = DType.UINT8
_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "eq", "ne")
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_EXPANDED = {"mul": "expand_mul", "sub": "expand_sub", "div": "expand_div"} | {
    "maximum": "expand_max",
    "minimum": "expand_min",
}
_OVERFLOWS_AT = {DType.FP16: 65520.0, DType.BF16: 3.3961775292304e38}
_SPELLED = (
    ARITHMETIC
    | COMPARISONS
    | REDUCTIONS
    | WHOLE_NUMBERS
    | {
        *(
            "const",
            "scalar",
            "index",
            "size",
            "tile",
            "where",
            "cast",
            "round_to",
            "neg",
            "abs",
            "exp",
            "log",
            "sqrt",
        )
    }
)
_HUGE = 1e38  # a saturating cast makes it a number whose square is infinite, in both 16-bit types


@dataclass(frozen=True)
class Instruction:
    """`pl.<op>(out, *args)`, or with op `getval`, the scalar `out` read from a tile."""

    op: str
    out: Tile
    args: tuple[Tile | Expr, ...]  # an Expr is a scalar


@dataclass
class TileProgram:
    summary: str
    frame: Frame
    instructions: list[Instruction] = field(default_factory=list)
    scratch: list[Tile] = field(default_factory=list)

    def needs_column_view(self, instruction: Instruction) -> Tile | None:
        """The operand that the instruction takes as a DN `[lines, 1]` tile, if there is one."""
        if instruction.op in REDUCTIONS:
            vector: Tile | Expr = instruction.out
        elif instruction.op in _EXPANDED.values():
            vector = instruction.args[1]
        else:
            return None
        return vector if isinstance(vector, Tile) and vector.varies is self.frame.by_line else None


@dataclass(frozen=True)
class _Kind:
    """The `detail` of an instruction's node."""

    varies: Varies
    dtype: DType


def _step(op: str, args: Sequence[Expr], varies: Varies, dtype: DType | None = None) -> Expr:
    """An instruction. Its result has the type of its last tile or scalar, unless `dtype` is given."""
    kind = _Kind(varies, dtype or _dtype(args[-1]))
    return Expr(op, torch.float32 if kind.dtype.is_float else torch.int32, tuple(args), kind)


def _dtype(value: Expr) -> DType:
    kind = _kind(value)
    return kind.dtype if kind else storage_type(value.dtype)


def _kind(value: Expr) -> _Kind | None:
    """None for a scalar."""
    if isinstance(value.detail, Tile):
        return _Kind(value.detail.varies, value.detail.dtype)
    return value.detail if isinstance(value.detail, _Kind) and value.op != "getval" else None


def _varies(value: Expr) -> Varies:
    kind = _kind(value)
    return kind.varies if kind else Varies.NEVER


class _Selector:
    """Rewrites expressions so that each node is one instruction with legal operands."""

    smallest = Varies.HELD  # arithmetic on scalars needs a tile, and every result varies along the held axis

    def __init__(self, frame: Frame, bounded: bool) -> None:
        self.frame = frame
        self.bounded = bounded

    def select(self, roots: list[Expr]) -> list[Expr]:
        done: dict[Expr, Expr] = {}
        for node in postorder(roots):
            done[node] = self.instruction(node, [done[arg] for arg in node.args])
        return [done[root] for root in roots]

    def instruction(self, node: Expr, args: list[Expr]) -> Expr:
        if node.op == "tile":
            return self.in_lanes(node)
        if node.op == "index" and node.detail.varies:
            return _step("fill_index", (), node.detail.varies, DType.INT32)
        if not args:
            return node
        if node.op in COMPARISONS:
            return node.with_args(args)  # the `where` that reads it decides its shape
        if node.op == "where":
            return self.where(*args)
        if node.op in REDUCTIONS:
            return _step(node.op, [self.widen(args[0], Varies.BOTH)], Varies.HELD)
        varies = (_varies(args[0]) | _varies(args[-1])) or self.smallest
        if node.op == "round_to":
            rounded = self.narrowed(self.widen(args[0], varies), storage_type(node.detail), bounded=False)
            return _step("cast", [rounded], varies, DType.FP32)
        if len(args) == 1:
            return _step(node.op, [self.widen(args[0], varies)], varies, storage_type(node.dtype))
        return self.binary(node.op, args[0], args[1], varies)

    def in_lanes(self, value: Expr) -> Expr:
        tile, dtype = value.detail, storage_type(value.dtype)
        if tile.dtype is not dtype:
            value = _step("cast", [value], tile.varies, dtype)
        return value if tile.varies else _step("getval", [value], Varies.NEVER)

    def binary(self, op: str, left: Expr, right: Expr, varies: Varies) -> Expr:
        if _varies(left) is not varies and _varies(right) is varies:
            if op in _COMMUTATIVE:
                left, right = right, left
            elif op == "sub":
                return self.binary("add", _step("neg", [right], varies), left, varies)
        left = self.widen(left, varies)
        if _varies(right) in (varies, Varies.NEVER):
            return _step(op, [left, right], varies)
        if op == "add":  # there is no expand_add
            op, right = "sub", _step("neg", [right], _varies(right))
        if right.op == "tile" and right.detail.varies is self.frame.by_line:
            right = _step("move", [right], _varies(right))  # only scratch tiles have a column view
        return _step(_EXPANDED[op], [left, right], varies)

    def where(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        op, (left, right) = condition.op, condition.args
        varies = (_varies(left) | _varies(right) | _varies(then) | _varies(otherwise)) or self.smallest
        if not _kind(left):
            op, left, right = _MIRRORED[op], right, left
        right, otherwise = (self.widen(x, varies) if _kind(x) else x for x in (right, otherwise))
        mask = _step(op, [self.widen(left, varies), right], varies, MASK)
        return _step("select", [mask, self.widen(then, varies), otherwise], varies)

    def widen(self, value: Expr, varies: Varies) -> Expr:
        if not _kind(value):
            return _step("expands", [value], varies)
        if _varies(value) is varies:
            return value
        ones = self.widen(const(1, value.dtype), varies)
        return self.binary("mul", ones, value, varies)  # there is no broadcast copy

    def stored(self, tile: Tile, value: Expr) -> Expr:
        value = self.widen(value, tile.varies)
        return value if tile.dtype is _dtype(value) else self.narrowed(value, tile.dtype, self.bounded)

    def narrowed(self, value: Expr, dtype: DType, bounded: bool) -> Expr:
        varies = _varies(value)
        saturated = _step("cast", [value], varies, dtype)
        if bounded:
            return saturated
        # The cast turns NaN into 0 and clamps infinities. Multiplying just those by infinity undoes both.
        in_range = Expr("lt", torch.bool, (_step("abs", [value], varies), const(_OVERFLOWS_AT[dtype])))
        root = _step("cast", [self.where(in_range, const(1.0), const(_HUGE))], varies, dtype)
        return _step("mul", [saturated, _step("mul", [root, root], varies)], varies)


def fits_tile_api(routine: Routine) -> bool:
    """It has no ops on the bits of integers, and casts only some integer types."""
    nodes = postorder(routine.stores.values())
    read = [node.detail for node in nodes if node.op == "tile"]
    if any(
        tile.words != (1, 1)
        or tile.grains != (1, 1)
        or tile.parity is not None
        or (tile.dtype.bits == 8 and tile.dtype is not DType.INT8)
        for tile in read
    ):
        return False
    is_stored = all(
        (tile.dtype.is_float and tile.dtype.bits > 8) or tile.dtype is DType.INT32 for tile in routine.stores
    )
    return is_stored and all(
        node.op in _SPELLED and not (node.op == "cast" and node.detail) for node in nodes
    )


def to_tile_program(routine: Routine, pool: str, spare: Sequence[Tile], bounded: bool) -> TileProgram:
    """`pool` prefixes the names of new scratch tiles. A `spare` tile is scratch once it has been read."""
    selector = _Selector(routine.frame, bounded)
    values = selector.select(list(routine.stores.values()))
    results = {tile: selector.stored(tile, value) for tile, value in zip(routine.stores, values, strict=True)}
    program = TileProgram(routine.summary, routine.frame)
    _Allocator(program, results, pool, spare).run()
    return program


class _Allocator:
    """A linear scan. A result goes straight to its tile unless what is there is still to be read."""

    def __init__(
        self, program: TileProgram, results: dict[Tile, Expr], pool: str, spare: Sequence[Tile]
    ) -> None:
        self.program, self.results, self.pool, self.spare = program, results, pool, spare
        self.nodes = postorder(results.values())
        self.uses = Counter([*(arg for node in self.nodes for arg in node.args), *results.values()])
        self.place: dict[Expr, Tile | Expr] = {}
        self.holds = {node.detail: node for node in self.nodes if node.op == "tile"}
        self.columns = {node.args[1] for node in self.nodes if node.op in _EXPANDED.values()}

    def run(self) -> None:
        program = self.program
        for node in self.nodes:
            if not isinstance(node.detail, _Kind):
                self.place[node] = node.detail if node.op == "tile" else node
                continue
            self.uses.subtract(node.args)
            if node.op == "getval":
                out = Tile(f"{self.pool}_scalar_{len(program.instructions)}", node.detail.dtype, Varies.NEVER)
                self.place[node] = Expr("variable", node.dtype, detail=out.name)
            else:
                out = self.place[node] = self.tile_for(node)
                self.holds[out] = node
            program.instructions.append(
                Instruction(node.op, out, tuple(self.place[arg] for arg in node.args))
            )
        sources = {tile: self.place[value] for tile, value in self.results.items()}
        moves = [Instruction("move", tile, (source,)) for tile, source in sources.items() if source != tile]
        # A plain copy of another tile goes first, before that tile's own new value lands.
        program.instructions += sorted(moves, key=lambda move: move.args[0] in program.scratch)

    def is_free(self, tile: Tile) -> bool:
        return tile not in self.holds or not self.uses[self.holds[tile]]

    def tile_for(self, node: Expr) -> Tile:
        kind = node.detail
        own = [tile for tile, value in self.results.items() if value is node]
        # Only scratch tiles have a column view.
        as_column = kind.varies is self.program.frame.by_line and (
            node.op in REDUCTIONS or node in self.columns
        )
        for tile in (*(() if as_column else own or self.spare), *self.program.scratch):
            if _kind(tile.value) == kind and self.is_free(tile):
                return tile
        role = {Varies.BOTH: "tile", Varies.HELD: "held", Varies.SWEPT: "swept"}.get(kind.varies, "one")
        suffix = {DType.FP32: "", MASK: "_mask"}.get(kind.dtype, f"_{kind.dtype.name.lower()}")
        number = sum(_kind(tile.value) == kind for tile in self.program.scratch)
        self.program.scratch.append(Tile(f"{self.pool}_{role}{suffix}_{number}", kind.dtype, kind.varies))
        return self.program.scratch[-1]
