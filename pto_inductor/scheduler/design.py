"""A design: a kernel's buffers, matmuls, routines and handoffs, over symbolic tile sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from pto_inductor import chip
from pto_inductor.ir.types import DType, Layout, Space
from pto_inductor.lowering.expr import Expr, postorder, rewrite
from pto_inductor.lowering.groups import Group, Operand, Order
from pto_inductor.scheduler.bounds import LiveRange
from pto_inductor.scheduler.primitives import to_primitives
from pto_inductor.scheduler.routines import Frame, Routine, Tile, Varies, can_hold, worth_keeping
from pto_inductor.scheduler.symbols import FloorDiv, Larger, Size, ceil_div, round_up, symbol
from pto_inductor.scheduler.tile_program import MASK, TileProgram, to_tile_program

DTYPES = {
    torch.float32: DType.FP32,
    torch.float16: DType.FP16,
    torch.bfloat16: DType.BF16,
    torch.bool: DType.INT8,
}
VARIES = {
    Order.ROW_MAJOR: Varies.BY_BOTH,
    Order.COLUMN_MAJOR: Varies.BY_BOTH,
    Order.PER_ROW: Varies.BY_ROW,
    Order.PER_COLUMN: Varies.BY_COLUMN,
    Order.UNIFORM: Varies.NEVER,
}


@dataclass(frozen=True)
class Style:
    """The choices that shape a kernel's text. Tile sizes only change its constants."""

    handoff: str
    preload: int
    vector: str
    depth: int  # of the buffers that only one core uses
    single_tile: bool  # one tile spans a whole row of a row group, or the whole head of attention
    for_chip: bool  # tuned for the chip's pipes, not for a CPU's caches
    sharers: int  # the vector cores among which a matmul's result is split


@dataclass(frozen=True)
class Buffer:
    name: str
    space: Space
    shape: tuple[Size, Size]
    dtype: DType
    slots: int = 1
    layout: Layout | None = None  # None: the space's default
    compact: int = 0
    locked: bool = True  # two pipes of one core use it; events order what two cores share
    may_double: bool = False  # it takes a second slot if there is room
    alias_of: str | None = None  # it shares that buffer's addresses and mutexes

    @property
    def bytes(self) -> Size:
        return self.shape[0] * self.shape[1] * (self.dtype.bits // 8)


@dataclass(frozen=True)
class Factor:
    """One side of a matmul, in L1."""

    buffer: str
    operand: Operand | None = None  # None: a vector stage hands it over
    transposed: bool = False  # the factor is the transpose of the operand as it is passed
    resident: bool = False  # it arrives once, for all steps of a piece of work

    @property
    def loads_transposed(self) -> bool:
        return self.operand is not None and self.transposed != (self.operand.order is Order.COLUMN_MAJOR)


@dataclass(frozen=True)
class Product:
    """`[m, k] @ [k, n]` into the Acc buffer `<name>_acc`, through `<name>_l0a` and `<name>_l0b`."""

    name: str
    left: Factor
    right: Factor
    m: Size
    n: Size
    k: Size  # as much as L1 holds
    step: sympy.Symbol  # as much as L0 holds
    dtype: DType


@dataclass(frozen=True)
class Handoff:
    """A tile that one stage passes to the next, on the other side of the block."""

    name: str
    producer: int  # stages alternate, starting on the cube
    slots: int
    dtype: DType
    shape: tuple[Size, Size]  # of both vector cores' parts together
    landings: tuple[str, ...]  # the consumer's buffers

    @property
    def to_vector(self) -> bool:
        return self.producer % 2 == 0


@dataclass(frozen=True)
class Input:
    """An operand that the vector cores load."""

    operand: Operand
    loaded: Tile
    turned: Tile | None  # its transpose, where memory has it the other way round from the frame


@dataclass(eq=False)
class Design:
    group: Group
    style: Style
    stages: int
    passes: int = 1  # over the column tiles of a row
    live: LiveRange = field(default_factory=LiveRange)
    unmasked_when: list[tuple[Size, Size]] = field(default_factory=list)  # each pair has a >= b
    definitions: dict[str, tuple[Size, str]] = field(default_factory=dict)  # name: (value, comment)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    products: dict[str, Product] = field(default_factory=dict)
    handoffs: dict[str, Handoff] = field(default_factory=dict)
    inputs: dict[Operand, Input] = field(default_factory=dict)
    output_tiles: dict[str, str] = field(default_factory=dict)  # the buffer that each is stored from
    routines: dict[str, Routine] = field(default_factory=dict)
    tile_programs: dict[str, TileProgram] = field(default_factory=dict)  # the routines that use the Tile API

    @property
    def on_chip(self) -> bool:
        return self.style.handoff == "onchip"

    @property
    def explicit_events(self) -> bool:
        """The auto pipeline is never serial, skips global memory and prologues, and takes two ids a slot."""
        ids = sum(2 * handoff.slots * len(handoff.landings) for handoff in self.handoffs.values())
        return self.may_overwrite_handoffs or ids > chip.CROSS_CORE_IDS or "prepare" in self.routines

    @property
    def may_overwrite_handoffs(self) -> bool:
        """The auto pipeline adds no event for a stage that writes to a tile that it was handed."""
        return self.style.preload == 0 or not self.on_chip

    @property
    def delays(self) -> list[int]:
        preload = self.style.preload
        return [stage // 2 * preload + stage % 2 if preload else 0 for stage in range(self.stages)]

    def define(self, name: str, value: Size | int, comment: str) -> sympy.Symbol:
        self.definitions[name] = (sympy.sympify(value), comment)
        return symbol(name)

    def add(self, buffer: Buffer) -> None:
        known = self.buffers.setdefault(buffer.name, buffer)
        assert buffer.space is not Space.Vec or known.shape == buffer.shape, (
            f"two tiles are called {buffer.name}"
        )

    def tile(
        self, name: str, frame: Frame, varies: Varies, dtype: DType = DType.FP32, slots: int = 1
    ) -> Tile:
        """A tile that only pipe V uses."""
        self.add(Buffer(name, Space.Vec, frame.shape(varies), dtype, slots, locked=False))
        return Tile(name, dtype, varies)

    def moving_tile(self, name: str, shape: tuple[Size, Size], varies: Varies, dtype: DType) -> Tile:
        """A tile that is loaded or stored."""
        self.add(Buffer(name, Space.Vec, shape, dtype, may_double=self.style.depth > 1))
        return Tile(name, dtype, varies)

    def product(
        self, name: str, left: Factor, right: Factor, m: Size, n: Size, k: Size, dtype: DType
    ) -> None:
        depth = self.style.depth
        # The deepest step that L0 holds, then evened out over the steps that it takes.
        room = chip.CAPACITY["Left"] // depth * 8 // dtype.bits // chip.FRACTAL_ROWS
        deepest = Larger(FloorDiv(room, Larger(m, n)), 1) * chip.FRACTAL_ROWS
        even = round_up(ceil_div(k, ceil_div(k, deepest)), chip.FRACTAL_ROWS)
        step = self.define(f"{name.upper()}_STEP", even, f"of K in L0, for {name.replace('_', ' ')}")
        for factor, shape in ((left, (m, k)), (right, (k, n))):
            layout = Layout.ZN if factor.loads_transposed else None
            self.add(Buffer(factor.buffer, Space.Mat, shape, dtype, layout=layout, may_double=depth > 1))
        first = next(iter(self.products), None)
        for suffix, space, shape in (("l0a", Space.Left, (m, step)), ("l0b", Space.Right, (step, n))):
            alias = first and f"{first}_{suffix}"
            self.add(Buffer(f"{name}_{suffix}", space, shape, dtype, depth, compact=1, alias_of=alias))
        self.add(Buffer(f"{name}_acc", Space.Acc, (m, n), DType.FP32, compact=1, may_double=depth > 1))
        self.products[name] = Product(name, left, right, m, n, k, step, dtype)

    def hand_to_vector(self, name: str, stage: int, frame: Frame, whole: tuple[Size, Size]) -> Tile:
        """Splits the product `name`, of shape `whole`, between the vector cores."""
        slots = 2 if self.style.preload else 1
        self.handoffs[name] = Handoff(name, stage, slots, DType.FP32, whole, (name,))
        shape = frame.shape(Varies.BY_BOTH)
        if not self.on_chip:
            return self.moving_tile(name, shape, Varies.BY_BOTH, DType.FP32)
        self.add(Buffer(name, Space.Vec, shape, DType.FP32, slots, locked=False))
        return Tile(name, DType.FP32, Varies.BY_BOTH)

    def hand_to_cube(
        self,
        name: str,
        stage: int,
        frame: Frame,
        dtype: DType,
        over: Tile | None,
        turns: Sequence[bool] = (False,),
    ) -> Tile:
        """Returns the tile to write: `over`, if that may be overwritten. It lands in L1 once per turn."""
        lines, lanes = frame.shape(Varies.BY_BOTH)
        whole = (lines, lanes * self.style.sharers)
        slots = max(self.style.preload, 2) if self.style.preload else 1
        landings = tuple(f"{name}_turned_l1" if turned else f"{name}_l1" for turned in turns)
        self.handoffs[name] = Handoff(name, stage, slots, dtype, whole, landings)
        for landing, turned in zip(landings, turns, strict=True):
            shape, layout = ((whole[1], whole[0]), Layout.ZN) if turned else (whole, None)
            if self.on_chip:
                self.add(Buffer(landing, Space.Mat, shape, dtype, slots, layout, locked=False))
            else:
                self.add(Buffer(landing, Space.Mat, shape, dtype, 1, layout, may_double=self.style.depth > 1))
        if not self.on_chip:
            return self.moving_tile(name, (lines, lanes), Varies.BY_BOTH, dtype)
        return self.stage_for_l1(name, frame, dtype, over if self.may_overwrite_handoffs else None)

    def stage_for_l1(self, name: str, frame: Frame, dtype: DType, over: Tile | None = None) -> Tile:
        """Adds the NZ tile that `insert` reads, and returns the tile for a routine to write."""
        lines, lanes = frame.shape(Varies.BY_BOTH)
        staging = Buffer(
            f"{name}_nz", Space.Vec, (lines, lanes), dtype, 1, Layout.NZ, may_double=self.style.depth > 1
        )
        if self.style.for_chip and self.style.vector == "vf":  # the routine stores fractals itself
            self.add(dataclasses.replace(staging, shape=(lines + 1, lanes), compact=2))
            return Tile(staging.name, dtype, Varies.BY_BOTH, fractal=True)
        self.add(staging)
        return over if over and dtype is over.dtype else self.tile(name, frame, Varies.BY_BOTH, dtype)

    def bind(self, roots: Iterable[Expr], frame: Frame, leaves: Mapping[Expr, Tile]) -> list[Expr]:
        """`roots` in the chip's ops, with tiles in the place of `leaves` and of tensors."""

        def to_tile(node: Expr) -> Expr:
            if node.op == "load":
                source = self._input(node.detail, frame)
                return (source.turned or source.loaded).value
            return leaves[node].value if node in leaves else node

        return to_primitives(rewrite(roots, to_tile))

    def _input(self, operand: Operand, frame: Frame) -> Input:
        varies, dtype = VARIES[operand.order], DTYPES[operand.dtype]
        lines, lanes = frame.shape(varies)
        turn = needs_turning(operand, frame.transposed)
        loaded = self.moving_tile(
            f"{operand.name}_ub", (lanes, lines) if turn else (lines, lanes), varies, dtype
        )
        turned = self.tile(f"{operand.name}_turned", frame, varies, dtype) if turn else None
        return self.inputs.setdefault(operand, Input(operand, loaded, turned))

    def routine(
        self,
        name: str,
        summary: str,
        frame: Frame,
        stores: Mapping[Tile, Expr],
        spare: Sequence[Tile] = (),
        bounded: bool = False,
    ) -> None:
        """`spare` tiles may be overwritten. `bounded` promises that 16-bit results cannot overflow."""
        routine = Routine(name, summary, frame, stores)
        # A fill is one line as a Tile op. On the chip it is slow, though, unless the tile is a single line.
        fills = all(value.op == "const" and tile.dtype is DType.FP32 for tile, value in stores.items())
        slow = self.style.for_chip and any(tile.varies is Varies.BY_BOTH for tile in stores)
        if self.style.vector == "vf" and (slow or not fills):
            self.routines[name] = dataclasses.replace(routine, kept=self._keep(routine, [*stores, *spare]))
            return
        self.routines[name] = routine
        program = to_tile_program(routine, self._pool(frame), spare, bounded)
        self.tile_programs[name] = program
        for tile in program.scratch:
            lines, lanes = frame.shape(tile.varies)
            lanes = round_up(lanes, chip.DATA_BLOCK_BYTES) if tile.dtype is MASK else lanes
            self.add(Buffer(tile.name, Space.Vec, (lines, lanes), tile.dtype, locked=not tile.varies))
        for column in filter(None, map(program.needs_column_view, program.instructions)):
            shape = (round_up(frame.line_span, chip.DATA_BLOCK_BYTES // 4), sympy.S.One)
            view = Buffer(f"{column.name}_dn", Space.Vec, shape, DType.FP32, layout=Layout.DN, locked=False)
            self.add(dataclasses.replace(view, alias_of=column.name))

    def _pool(self, frame: Frame) -> str:
        """Routines of one frame share their scratch tiles, whose names start with this."""
        frames = list(dict.fromkeys([*(each.frame for each in self.routines.values()), frame]))
        return "temp" + "_out" * frames.index(frame)

    def _keep(self, routine: Routine, spare: Sequence[Tile]) -> dict[Expr, Tile]:
        values = worth_keeping(routine.stores)
        kept: dict[Expr, Tile] = {}
        for value in values:
            own_first = sorted(spare, key=lambda tile: routine.stores.get(tile) is not value)
            free = (tile for tile in own_first if tile not in kept.values())
            holder = next((tile for tile in free if can_hold(tile, value, routine.stores, values)), None)
            kept[value] = holder or self.tile(
                f"{self._pool(routine.frame)}_kept_{len(kept)}", routine.frame, Varies.BY_BOTH
            )
        return kept

    def reads(self, routine: str) -> set[Tile]:
        return {
            node.detail for node in postorder(self.routines[routine].stores.values()) if node.op == "tile"
        }


def needs_turning(operand: Operand, transposed: bool) -> bool:
    return operand.order is (Order.ROW_MAJOR if transposed else Order.COLUMN_MAJOR)


def loaded_operands(roots: Iterable[Expr | None]) -> list[Operand]:
    return [node.detail for node in postorder(root for root in roots if root) if node.op == "load"]


def elements_per_block(operands: Iterable[Operand]) -> int:
    """A physical line of any of these operands is a multiple of this many elements."""
    return max((chip.DATA_BLOCK_BYTES // operand.dtype.itemsize for operand in operands), default=1)
