"""Spells a routine as one `@pl.vector_function`.

The outer loop runs over rows and the inner loops, one per sweep, over columns. In a transposed frame a
register holds 64 rows of one column; otherwise it holds 64 columns of one row. Each value is computed in
the outermost scope that it can be.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import COMPARISONS, Expr, const, postorder
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.routines import Routine, Sweep, Tile, Varies, sweeps, swept, variation
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.templates.code import Code, call
from pto_inductor.templates.scalars import Scalars

LANES = chip.REGISTER_BYTES // 4
_SPELLING = {"maximum": "max", "minimum": "min", "log": "ln"}
_WITH_SCALAR = {"add": "adds", "mul": "muls", "maximum": "maxs", "minimum": "mins"}
_REDUCTION = {"row_max": ("max", -math.inf), "row_sum": ("add", 0.0)}
_UNPACK = {DType.FP16: "UNPK_B16", DType.BF16: "UNPK_B16", DType.INT8: "UNPK4"}
_FP32, _INT32 = "dtype=pl.DT_FP32", "dtype=pl.DT_INT32"
_BARRIER = "vf.mem_bar(mode=pl.MemBarMode.VST_VLD)"


@dataclass
class _Scope:
    code: Code
    line: str = "0"
    chunk: str = "0"
    lanes: str | None = None  # how many lanes of the chunk are valid; None for all
    registers: dict[Expr, str] = field(default_factory=dict)

    @property
    def mask(self) -> str:
        return "active" if self.lanes else "everything"

    @property
    def half_mask(self) -> str:
        return "active_halves" if self.lanes else "first_halves"


def write_vector_function(routine: Routine, plan: Plan, scalars: Scalars) -> tuple[str, str]:
    """Returns the function, and the call of it from a stage."""
    code = _Writer(routine, plan, scalars).write()
    names = code.free_names()
    tiles = [name for name in names if name in plan.design.buffers]
    others = [name for name in names if name not in tiles]
    typed = [f"{name}: pl.DT_{'FP32' if name in scalars.arguments else 'INT64'}" for name in others]
    name = f"{routine.name}_vf"
    text = code.function(name, [*tiles, *typed], routine.summary, "pl.vector_function")
    return text, call(name, *tiles, *map(scalars.in_stage, others))


class _Writer:
    def __init__(self, routine: Routine, plan: Plan, scalars: Scalars) -> None:
        self.routine, self.frame, self.plan, self.scalars = routine, routine.frame, plan, scalars
        self.varies = variation(routine.stores.values())
        self.counts: Counter[str] = Counter()
        self.saved: dict[Expr, Tile] = {}  # kept values that an earlier sweep has stored
        self.function = _Scope(Code())
        self.row = _Scope(Code())

    def write(self) -> Code:
        code = self.function.code
        code.line(_BARRIER)  # for what earlier functions stored
        code.let("everything", call("vf.create_mask", "pattern=pl.MaskPattern.ALL", _FP32))
        code.let("first_halves", call("vf.update_mask", "LANES", "dtype=pl.DT_FP16"))
        header: str | None
        if not self.frame.transposed:
            header, self.row.line = f"for row in pl.range(0, {self.frame.rows})", "row"
        elif self.plan.value(self.frame.lane_span) > LANES:
            header, self.row.chunk = f"for chunk in pl.range(0, {_chunks(self.frame.rows)})", "chunk"
            self.mask_lanes(self.row, f"{self.frame.rows} - chunk * LANES")
        else:
            header = None
            self.mask_lanes(self.row, self.frame.rows)
        for sweep in sweeps(self.routine.stores):
            self.sweep(sweep)
        self.store_all(
            [tile for tile in self.routine.stores if Varies.BY_COLUMN not in tile.varies], self.row
        )
        with code.block(header):
            code.extend(self.row.code)
        return code

    def mask_lanes(self, scope: _Scope, lanes: str) -> None:
        scope.lanes = lanes
        scope.code.let("active", call("vf.update_mask", lanes, _FP32))
        halves = lanes if self.plan.value(self.frame.lane_span) <= LANES else f"pl.min({lanes}, LANES)"
        scope.code.let("active_halves", call("vf.update_mask", halves, "dtype=pl.DT_FP16"))

    def sweep(self, sweep: Sweep) -> None:
        nodes = swept(sweep.roots(self.routine.stores), self.varies, self.saved)
        saving = {
            node: self.routine.kept[node] for node in nodes if node in self.routine.kept.keys() - self.saved
        }
        ways = self.ways(sweep, len(nodes))
        totals = {}
        for node in sweep.reductions:
            start = self.scalars.number(const(_REDUCTION[node.op][1]))
            totals[node] = [
                self.emit(self.row, node.op, "full", start, self.row.mask, _FP32) for _ in range(ways)
            ]

        loops = []
        for header, positions, masked in self.loops(ways):
            body = Code()
            for way, position in enumerate(positions):
                scope = self.inner_scope(body, position, masked)
                self.iteration(scope, sweep, saving, {node: each[way] for node, each in totals.items()})
            loops.append((header, body))
        if any(node in self.saved for node in nodes):
            self.row.code.line(_BARRIER)
        for header, body in loops:
            with self.row.code.block(header):
                self.row.code.extend(body)
        self.saved |= saving
        for node, partial in totals.items():
            self.row.registers[node] = self.combine(node, partial)

    def loops(self, ways: int) -> list[tuple[str | None, list[str], bool]]:
        """A sweep's loops: the header, the positions of one iteration, and whether a row may end in it."""
        columns, transposed = self.frame.columns, self.frame.transposed
        if not transposed and self.plan.value(self.frame.lane_span) <= LANES:
            return [(None, ["0"], True)]
        index, count = ("column", columns) if transposed else ("chunk", _chunks(columns))
        if ways == 1:
            return [(f"for {index} in pl.range(0, {count})", [index], True)]
        whole = f"{columns} // {ways if transposed else ways * LANES}"
        positions = [_sum(f"{index} * {ways}", str(way)) for way in range(ways)]
        # Hardware loops count from 0, so the rest is counted from where the whole steps end.
        rest = (
            f"for {index} in pl.range(0, {count} - {whole} * {ways})",
            [f"{whole} * {ways} + {index}"],
            True,
        )
        return [(f"for {index} in pl.range(0, {whole})", positions, False), rest]

    def ways(self, sweep: Sweep, size: int) -> int:
        """A short loop would wait for its one accumulator, so it gets several. A CPU needs no help."""
        if not sweep.reductions or not self.plan.design.style.for_chip:
            return 1
        steps = self.plan.value(self.frame.column_span) // (1 if self.frame.transposed else LANES)
        ways = 4 if size <= 8 else 2 if size <= 16 else 1
        return ways if ways <= steps else 1

    def inner_scope(self, code: Code, position: str, masked: bool) -> _Scope:
        if self.frame.transposed:
            return _Scope(code, position, self.row.chunk, self.row.lanes)
        scope = _Scope(code, self.row.line, position)
        if masked:
            self.mask_lanes(scope, f"{self.frame.columns} - {_times(position, 'LANES')}".removesuffix(" - 0"))
        return scope

    def iteration(
        self, scope: _Scope, sweep: Sweep, saving: dict[Expr, Tile], totals: dict[Expr, str]
    ) -> None:
        for node, total in totals.items():
            op, identity = _REDUCTION[node.op]
            value, mask = self.register(node.args[0], scope), scope.mask
            if scope.lanes and not self.frame.transposed:  # lanes past the row's end must not count
                value = self.emit(
                    scope, "counted", "select", value, self.register(const(identity), scope), mask
                )
                mask = "everything"
            scope.code.line(f"{total} = {call(f'vf.{op}', total, value, mask)}")
        waiting = {
            tile: self.register(node, scope) for node, tile in saving.items() if tile not in sweep.stores
        }
        self.store_all(list(sweep.stores), scope)
        for tile, register in waiting.items():
            self.store(tile, register, scope)

    def combine(self, node: Expr, partial: list[str]) -> str:
        op = _REDUCTION[node.op][0]
        while len(partial) > 1:
            pairs = zip(partial[::2], partial[1::2], strict=True)
            partial = [self.emit(self.row, node.op, op, a, b, self.row.mask) for a, b in pairs]
        if self.frame.transposed:
            return partial[0]
        reduce = "reduce_max" if op == "max" else "reduce_sum"
        first_lane = self.emit(self.row, node.op, reduce, partial[0], "everything")
        return self.emit(self.row, node.op, "full", first_lane, "everything")

    def emit(self, scope: _Scope, stem: str, op: str, *args: object) -> str:
        name = f"{stem}_{self.counts[stem]}"
        self.counts[stem] += 1
        scope.code.let(name, call(f"vf.{op}", *args))
        return name

    def scope_of(self, node: Expr, inner: _Scope) -> _Scope:
        varies = self.varies.get(node, Varies.NEVER)
        return inner if Varies.BY_COLUMN in varies else self.row if varies else self.function

    def register(self, root: Expr, inner: _Scope) -> str:
        def known(node: Expr) -> bool:
            return node in self.scope_of(node, inner).registers

        for node in postorder([root], lambda node: known(node) or node in self.saved):
            if not known(node):
                scope = self.scope_of(node, inner)
                scope.registers[node] = self.compute(node, scope, inner)
        return self.scope_of(root, inner).registers[root]

    def compute(self, node: Expr, scope: _Scope, inner: _Scope) -> str:
        """Registers that turn out not to be read, as after a fused `exp_sub`, are dropped by `Code`."""
        if node in self.saved:
            return self.load(self.saved[node], scope)
        if node.op == "tile":
            return self.load(node.detail, scope)
        if node.op in ("const", "scalar"):
            return self.emit(scope, "fill", "full", self.scalars.number(node), scope.mask, _FP32)
        if node.op in ("index", "size"):
            return self.position(node, scope)
        op, args = node.op, node.args
        if op == "exp" and args[0].op == "sub" and args[0] not in self.routine.kept:
            op, args = "exp_sub", args[0].args
        if op == "sub" and args[1].op == "const":  # later PyPTO has no `vf.subs`
            op, args = "add", (args[0], const(-args[1].detail))
        if op in ("add", "mul", "maximum", "minimum") and args[0].op in ("const", "scalar"):
            args = args[::-1]
        registers = [self.register(arg, inner) for arg in args]
        if op == "where":
            return self.emit(scope, "chosen", "select", registers[1], registers[2], registers[0])
        spelling = _SPELLING.get(op, op)
        if (op in _WITH_SCALAR or op in COMPARISONS) and (number := self.scalars.number(args[1])):
            spelling, registers[1] = _WITH_SCALAR.get(op, op), number
        return self.emit(scope, op, spelling, *registers, scope.mask)

    def position(self, node: Expr, scope: _Scope) -> str:
        varies = self.varies[node]
        start = self.frame.row_start if varies is Varies.BY_ROW else self.frame.column_start
        if varies is self.frame.by_lane:
            return self.emit(scope, "position", "arange", _sum(start, _times(scope.chunk, "LANES")), _FP32)
        integer = self.scalars.integer(node) or _sum(start, scope.line)
        whole = self.emit(scope, "integer", "full", integer, scope.mask, _INT32)
        return self.emit(scope, "position", "astype", whole, scope.mask, _FP32)

    def offset(self, tile: Tile, scope: _Scope) -> str:
        if tile.fractal:
            across = _times(scope.chunk, f"LANES * ({to_source(self.frame.line_span + 1)})")
            return _sum(_times(scope.line, chip.DATA_BLOCK_BYTES * 8 // tile.dtype.bits), across)
        lanes = _times(scope.chunk, "LANES") if self.frame.by_lane in tile.varies else "0"
        if tile.varies is Varies.BY_BOTH:
            return _sum(_times(scope.line, to_source(self.frame.lane_span)), lanes)
        return scope.line if tile.varies is self.frame.by_line else lanes

    def load(self, tile: Tile, scope: _Scope) -> str:
        stem = tile.name.removesuffix("_ub").removesuffix("_turned") + "_reg"
        spread = _UNPACK.get(tile.dtype) if self.frame.by_lane in tile.varies else f"BRC_B{tile.dtype.bits}"
        options = [f"dist=pl.LoadDist.{spread}"] if spread else []
        value = self.emit(scope, stem, "load_align", tile.name, self.offset(tile, scope), *options)
        if tile.dtype is DType.INT8:
            value = self.emit(scope, stem, "astype", value, scope.mask, _INT32)
        return (
            value if tile.dtype is DType.FP32 else self.emit(scope, stem, "astype", value, scope.mask, _FP32)
        )

    def store_all(self, tiles: list[Tile], scope: _Scope) -> None:
        """Every value is in a register before the first store, since tiles are updated in place."""
        for tile, register in [(tile, self.register(self.routine.stores[tile], scope)) for tile in tiles]:
            self.store(tile, register, scope)

    def store(self, tile: Tile, value: str, scope: _Scope) -> None:
        mask, by_lane = scope.mask, self.frame.by_lane in tile.varies
        options = [] if by_lane else ["dist=pl.StoreDist.FIRST_ELEMENT"]
        if tile.dtype is not DType.FP32:
            value = self.emit(scope, "narrow", "astype", value, mask, f"dtype=pl.DT_{tile.dtype.name}")
            if by_lane:  # the cast fills every other lane
                packed, gaps = value.replace("narrow", "packed"), value.replace("narrow", "_gaps")
                scope.code.line(f"{packed}, {gaps} = {call('vf.de_interleave', value, value)}")
                value, mask = packed, scope.half_mask
        if tile.fractal:
            pitch = to_source(self.frame.line_span + 1)
            options = ["data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY", f"block_stride={pitch}"]
        offset = self.offset(tile, scope)
        address = tile.name if offset == "0" else f"{tile.name} + ({offset})"
        scope.code.call("vf.store_align", address, value, mask, *options)


def _chunks(count: str) -> str:
    return f"({count} + LANES - 1) // LANES"


def _times(position: str, pitch: object) -> str:
    return (
        "0" if position == "0" else f"({position}) * {pitch}" if "+" in position else f"{position} * {pitch}"
    )


def _sum(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"
