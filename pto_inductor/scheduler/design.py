"""A design: a kernel's buffers, stages and routines, over symbolic tile sizes. `designer.py` fills it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy

from pto_inductor import chip
from pto_inductor.ir.types import DType, Layout, Space
from pto_inductor.lowering.dtypes import FP8S
from pto_inductor.lowering.expr import Expr, postorder, rewrite
from pto_inductor.machine import Machine
from pto_inductor.scheduler.bounds import LiveRange
from pto_inductor.scheduler.buffers import (
    Buffer,
    CubeStage,
    Feed,
    Handoff,
    Product,
    Prologue,
    Transfer,
    VectorStage,
    storage_type,
    words_of,
)
from pto_inductor.scheduler.form import Axis, Form, Operand, Tensor
from pto_inductor.scheduler.symbols import Size, ceil_div, length, round_up, symbol
from pto_inductor.scheduler.traits import owns_streamed_axis
from pto_inductor.scheduler.vector.primitives import to_primitives
from pto_inductor.scheduler.vector.routines import (
    Frame,
    Position,
    Routine,
    Tile,
    Varies,
    can_hold,
    worth_keeping,
)
from pto_inductor.scheduler.vector.tile_program import MASK, TileProgram, fits_tile_api, to_tile_program


@dataclass(frozen=True)
class Style:
    """The choices that shape a kernel's text. Tile sizes only change its constants."""

    handoff: str
    preload: int
    vector: str
    depth: int  # of the buffers that only one core uses
    single_tile: bool  # one tile spans the streamed axis, so no state is carried
    whole_depth: bool  # L1 holds all of each early contraction's K
    sharers: int  # the vector cores among which a matmul's result is split
    granule: int = 0  # the keys of one copy, where the cube reads through tables


@dataclass(eq=False)
class Design:
    form: Form
    style: Style
    machine: Machine
    large_scalars: bool
    stages: list[CubeStage | VectorStage] = field(default_factory=list)
    prologue: Prologue | None = None
    feeds: dict[str, Feed] = field(default_factory=dict)  # by the buffer in L1
    passes: int = 1  # over the tiles of the streamed axis
    live: LiveRange = field(default_factory=LiveRange)
    unmasked_when: list[tuple[Size, Size]] = field(default_factory=list)  # each pair has a >= b
    definitions: dict[str, tuple[Size, str]] = field(default_factory=dict)  # name: (value, comment)
    limits: dict[Axis, Size] = field(default_factory=dict)  # the longest that some axes may be
    buffers: dict[str, Buffer] = field(default_factory=dict)
    handoffs: dict[str, Handoff] = field(default_factory=dict)
    inputs: dict[tuple[Tensor, Frame], Transfer] = field(default_factory=dict)
    outputs: dict[str, list[Transfer]] = field(default_factory=dict)  # by the routine after which they leave
    rotating: list[str] = field(
        default_factory=list
    )  # tiles for a stage that lags, with a slot for each task
    routines: dict[str, Routine] = field(default_factory=dict)
    tile_programs: dict[str, TileProgram] = field(default_factory=dict)  # the routines that use the Tile API

    @property
    def products(self) -> list[Product]:
        return [each for stage in self.stages if isinstance(stage, CubeStage) for each in stage.products]

    @property
    def on_chip(self) -> bool:
        return self.style.handoff == "onchip"

    @property
    def has_steps(self) -> bool:
        """Whether a piece of work is several tasks."""
        return owns_streamed_axis(self.form) and not self.style.single_tile

    @property
    def explicit_events(self) -> bool:
        """The auto pipeline is never serial, skips global memory and prologues, and takes two ids a slot.

        In later PyPTO it also refuses most Tile ops on a tile that it hands over.
        """
        if (
            self.may_overwrite_handoffs
            or self.prologue is not None
            or self.feeds
            or self.style.vector == "tile"
        ):
            return True
        ids = sum(2 * handoff.slots * len(handoff.landings) for handoff in self.handoffs.values())
        return ids > chip.CROSS_CORE_IDS

    @property
    def may_overwrite_handoffs(self) -> bool:
        """The auto pipeline adds no event for a stage that writes to a tile that it was handed."""
        return self.style.preload == 0 or not self.on_chip

    def workspace_shape(self, handoff: Handoff) -> tuple[Size, ...]:
        """A region for each block and slot. One that later passes read holds all the streamed axis."""
        sides = zip((handoff.frame.lines, handoff.frame.lanes), handoff.shape, strict=True)
        whole = length(self.form, self.form.streamed)
        tile = [
            whole if self.passes > 1 and side.axis == self.form.streamed else size for side, size in sides
        ]
        return symbol("blocks"), sympy.Integer(handoff.slots), *tile

    def define(self, name: str, value: Size | int, comment: str) -> sympy.Symbol:
        self.definitions[name] = (sympy.sympify(value), comment)
        return symbol(name)

    def add(self, buffer: Buffer) -> None:
        known = self.buffers.setdefault(buffer.name, buffer)
        assert known.shape == buffer.shape, f"two tiles are called {buffer.name}"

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

    def transfer(self, tensor: Tensor, frame: Frame, name: str, computed: Tile | None = None) -> Transfer:
        """The tiles that a tensor passes through. If it must be turned, `computed` may serve in the frame."""
        varies, dtype, words = frame.varies(tensor.dims), storage_type(tensor.dtype), words_of(tensor.dtype)
        lines, lanes = frame.shape(varies)
        if tensor.dtype in FP8S and not isinstance(tensor, Operand):  # its codes are made as integers
            dtype = DType.UINT8
        if isinstance(tensor, Operand) and tensor.codebook:
            tile = self.moving_tile(f"{name}_ub", (lines, lanes), varies, dtype)
            return Transfer(tensor, *[dataclasses.replace(tile, is_codebook=True)] * 2)
        if (
            isinstance(tensor, Operand)
            and frame.weaves
            and frame.by_lane in varies
            and tensor.grain(frame.lanes.axis) == 1
        ):
            tile = self.moving_tile(f"{name}_ub", (lines, 2 * lanes), varies, dtype)
            return Transfer(tensor, *[dataclasses.replace(tile, parity=0)] * 2)
        if isinstance(tensor, Operand) and tensor.grains and (grains := frame.grains(tensor)) != (1, 1):
            return self._coarse(tensor, frame, name, grains)
        turns = varies is Varies.BOTH and tensor.dense != frame.lanes.axis
        shape = (lanes, lines * words) if turns else (lines, lanes * words)
        moved = dataclasses.replace(self.moving_tile(f"{name}_ub", shape, varies, dtype), words=(1, words))
        if not turns:
            return Transfer(tensor, moved, moved)
        if computed is None:
            computed = Tile(f"{name}_turned", dtype, varies, words=(words, 1))
            self.add(Buffer(computed.name, Space.Vec, shape[::-1], dtype, locked=False))
        return Transfer(tensor, moved, computed)

    def _coarse(self, operand: Operand, frame: Frame, name: str, grains: tuple[int, int]) -> Transfer:
        """A tile need not start where an element does, so it has room for one more."""
        varies, dtype = frame.varies(operand.dims), storage_type(operand.dtype)
        lines, lanes = (
            ceil_div(side.span, grain) + int(grain > 1) if side.axis in operand.dims else sympy.S.One
            for side, grain in zip((frame.lines, frame.lanes), grains, strict=True)
        )
        lines, lanes = (lines, lanes) if frame.by_lane in varies else (sympy.S.One, lines)
        tile = self.moving_tile(
            f"{name}_ub", (lines, round_up(lanes, 8 * chip.DATA_BLOCK_BYTES // dtype.bits)), varies, dtype
        )
        return Transfer(operand, *[dataclasses.replace(tile, grains=grains)] * 2)

    def bind(self, roots: Iterable[Expr], frame: Frame, leaves: Mapping[Expr, Tile]) -> list[Expr]:
        """`roots` in the chip's ops, with tiles in the place of `leaves` and of tensors."""

        def in_frame(node: Expr) -> Expr:
            if node.op == "load":
                key = node.detail, frame
                if key not in self.inputs:
                    again = any(tensor == node.detail for tensor, _ in self.inputs)
                    self.inputs[key] = self.transfer(*key, node.detail.name + "_again" * again)
                return Expr("tile", node.dtype, detail=self.inputs[key].computed)
            if node.op == "odd":
                return Expr("tile", node.dtype, detail=dataclasses.replace(node.args[0].detail, parity=1))
            if node.op == "index":
                return Expr("index", node.dtype, detail=Position(node.detail, frame.varies((node.detail,))))
            return node

        known = {node: tile.value for node, tile in leaves.items()}
        return to_primitives(rewrite(roots, in_frame, known), self.large_scalars)

    def routine(
        self,
        name: str,
        summary: str,
        frame: Frame,
        stores: Mapping[Tile, Expr],
        spare: Sequence[Tile] = (),
        bounded: bool = False,
        ignores_tails: bool = False,
    ) -> None:
        """`spare` tiles may be overwritten. `bounded` promises that 16-bit results cannot overflow."""
        routine = Routine(name, summary, frame, stores, ignores_tails=ignores_tails)
        # A fill is one line as a Tile op. On the chip it is slow, though, unless the tile is a single line.
        fills = all(value.op == "const" and tile.dtype is DType.FP32 for tile, value in stores.items())
        slow = self.machine.has_pipes and any(tile.varies is Varies.BOTH for tile in stores)
        if (self.style.vector == "vf" and (slow or not fills)) or not fits_tile_api(routine):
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
            shape = (round_up(frame.lines.span, chip.DATA_BLOCK_BYTES // 4), sympy.S.One)
            view = Buffer(f"{column.name}_dn", Space.Vec, shape, column.dtype, layout=Layout.DN, locked=False)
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
                f"{self._pool(routine.frame)}_kept_{len(kept)}", routine.frame, Varies.BOTH
            )
        return kept

    def reads(self, routine: str) -> set[Tile]:
        nodes = postorder(self.routines[routine].stores.values())
        return {node.detail for node in nodes if isinstance(node.detail, Tile)}

    def inputs_of(self, routine: str) -> list[Transfer]:
        read = self.reads(routine)
        return [each for each in self.inputs.values() if each.computed in read]
