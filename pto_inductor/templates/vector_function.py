"""Spells a routine as one `@pl.vector_function`.

The outer loop runs along the held axis, and the inner loops, one per sweep, along the swept one. In a
transposed frame a register holds 64 positions of the held axis, and otherwise 64 of the swept one. Each
value is computed in the outermost loop that it can be.
"""

from __future__ import annotations

import ast
import math

import torch

from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import COMPARISONS, Expr, const, postorder
from pto_inductor.scheduler.vector.routines import Routine, Sweep, Tile, Varies, sweeps, swept, variation
from pto_inductor.templates.registers import FP32, LANES, Level, Registers, of_type
from pto_inductor.templates.scope import Scope, plus, times
from pto_inductor.templates.tile_ops import ROUND_MODES
from pto_inductor.templates.tree import Code, Function, call, parsed

_SPELLING = {"maximum": "max", "minimum": "min", "log": "ln", "and": "and_", "or": "or_", "not": "not_"}
# Later PyPTO has no `vf.subs`.
_WITH_SCALAR = {"add": "adds", "mul": "muls", "maximum": "maxs", "minimum": "mins"}
_TAKE_A_SCALAR = {*_WITH_SCALAR, *COMPARISONS, "shift_left", "shift_right"}
_REDUCTION = {"max": ("max", -math.inf), "sum": ("add", 0.0)}


def write_vector_function(scope: Scope, routine: Routine) -> ast.Call:
    """Defines the function, and returns the call of it from a stage."""
    code, scalars = _Writer(routine, scope).write(), scope.scalars
    names = scope.free_names(code)
    params: dict[str, str | None] = {name: None for name in names if name in scope.design.buffers}
    params |= {
        name: FP32 if name in scalars.floats else "pl.DT_INT64" for name in names if name not in params
    }
    function = Function(
        f"{routine.name}_vf", params, routine.summary, code.needed(), parsed("pl.vector_function")
    )
    scope.functions.append(function)
    return call(function.name, *map(scalars.in_stage, params))


def _chunks(count: str) -> str:
    return f"({count} + LANES - 1) // LANES"


def _barrier(code: Code) -> None:
    code.call("vf.mem_bar", mode="pl.MemBarMode.VST_VLD")


class _Writer:
    def __init__(self, routine: Routine, scope: Scope) -> None:
        self.routine, self.frame, self.plan, self.scalars = routine, routine.frame, scope.plan, scope.scalars
        self.varies = variation(routine.stores.values())
        self.is_one_chunk = self.plan.value(self.frame.lanes.span) <= LANES
        self.registers = Registers(self.frame, self.is_one_chunk, scope.design.buffers)
        self.emit = self.registers.emit
        self.saved: dict[Expr, Tile] = {}  # kept values that an earlier sweep has stored
        self.running: dict[Expr, str] = {}  # the registers of the running sums of the sweep at hand
        self.function, self.outer = Level(Code()), Level(Code())

    def write(self) -> Code:
        code, held = self.function.code, self.frame.held.valid.count
        _barrier(code)  # for what earlier functions stored
        self.registers.declare_masks(code)
        if not self.frame.transposed:
            self.outer.line, loop = "line", code.loop("line", 0, held)
        elif self.is_one_chunk:
            loop = code.block(None)
            self.registers.mask_lanes(self.outer, held)
        else:
            self.outer.chunk, loop = "chunk", code.loop("chunk", 0, _chunks(held))
            self.registers.mask_lanes(self.outer, f"{held} - chunk * LANES")
        for sweep in sweeps(self.routine.stores):
            self.sweep(sweep)
        self.store_all([tile for tile in self.routine.stores if Varies.SWEPT not in tile.varies], self.outer)
        with loop:
            code.extend(self.outer.code)
        return code

    def sweep(self, sweep: Sweep) -> None:
        nodes = swept(sweep.roots(self.routine.stores), self.varies, self.saved)
        saving = {
            node: self.routine.kept[node] for node in nodes if node in self.routine.kept.keys() - self.saved
        }
        self.running = {
            node: self.emit(self.outer, "running", "full", "0.0", self.outer.mask, dtype=FP32)
            for node in nodes
            if node.op == "cumsum"
        }
        ways = self.ways(sweep, len(nodes))
        totals = {}
        for node in sweep.reductions:
            start = str(self.scalars.number(const(_REDUCTION[node.op][1])))
            totals[node] = [
                self.emit(self.outer, node.op, "full", start, self.outer.mask, dtype=FP32)
                for _ in range(ways)
            ]

        loops = Code()
        index = "line" if self.frame.transposed else "chunk"
        for count, positions, masked in self.loops(index, ways):
            body = Code()
            for way, position in enumerate(positions):
                level = self.inner_level(body, position, masked)
                self.iteration(level, sweep, saving, {node: each[way] for node, each in totals.items()})
            with loops.loop(index, 0, count) if count else loops.block(None):
                loops.extend(body)
        if any(node in self.saved for node in nodes):
            _barrier(self.outer.code)
        self.outer.code.extend(loops)
        self.saved |= saving
        for node, partial in totals.items():
            self.outer.registers[node] = self.combine(node, partial)

    def loops(self, index: str, ways: int) -> list[tuple[str | None, list[str], bool]]:
        """A sweep's loops: the count, the positions of one iteration, and whether a line may end in it."""
        length, transposed = self.frame.swept.valid.count, self.frame.transposed
        has_tail = not self.routine.ignores_tails or self.plan.value(self.frame.lanes.span) % LANES != 0
        if not transposed and self.is_one_chunk:
            return [(None, ["0"], has_tail)]
        count = length if transposed else _chunks(length)
        if ways == 1:
            return [(count, [index], has_tail)]
        whole = f"{length} // {ways if transposed else ways * LANES}"
        positions = [plus(f"{index} * {ways}", str(way)) for way in range(ways)]
        # Hardware loops count from 0, so the rest is counted from where the whole steps end.
        return [
            (whole, positions, False),
            (f"{count} - {whole} * {ways}", [f"{whole} * {ways} + {index}"], True),
        ]

    def ways(self, sweep: Sweep, size: int) -> int:
        """Where each instruction takes long, a short loop would wait for its one accumulator."""
        if not sweep.reductions or not self.plan.design.machine.has_pipes:
            return 1
        steps = self.plan.value(self.frame.swept.span) // (1 if self.frame.transposed else LANES)
        ways = 4 if size <= 8 else 2 if size <= 16 else 1
        return ways if ways <= steps else 1

    def inner_level(self, code: Code, position: str, masked: bool) -> Level:
        if self.frame.transposed:
            return Level(code, position, self.outer.chunk, self.outer.lanes)
        level, length = Level(code, self.outer.line, position), self.frame.swept.valid.count
        if masked:
            self.registers.mask_lanes(
                level, length if position == "0" else f"{length} - {times(position, 'LANES')}"
            )
        return level

    def iteration(
        self, level: Level, sweep: Sweep, saving: dict[Expr, Tile], totals: dict[Expr, str]
    ) -> None:
        for node, total in totals.items():
            op, identity = _REDUCTION[node.op]
            value, mask = self.register(node.args[0], level), level.mask
            if level.lanes and not self.frame.transposed:  # lanes past the line's end must not count
                value = self.emit(
                    level, "counted", "select", value, self.register(const(identity), level), mask
                )
                mask = "everything"
            level.code.assign(total, call(f"vf.{op}", total, value, mask))
        waiting = {
            tile: self.register(node, level) for node, tile in saving.items() if tile not in sweep.stores
        }
        self.store_all(list(sweep.stores), level)
        for tile, register in waiting.items():
            self.registers.store(tile, [register], level)

    def combine(self, node: Expr, partial: list[str]) -> str:
        op = _REDUCTION[node.op][0]
        while len(partial) > 1:
            pairs = zip(partial[::2], partial[1::2], strict=True)
            partial = [self.emit(self.outer, node.op, op, a, b, self.outer.mask) for a, b in pairs]
        if self.frame.transposed:
            return partial[0]
        first_lane = self.emit(self.outer, node.op, f"reduce_{node.op}", partial[0], "everything")
        return self.emit(self.outer, node.op, "full", first_lane, "everything")

    def store_all(self, tiles: list[Tile], level: Level) -> None:
        """Every value is in a register before the first store, since tiles are updated in place."""
        values = [self.routine.stores[tile] for tile in tiles]
        words = [
            [
                self.register(each, level)
                for each in (value.args if value.op in ("pair", "weave") else [value])
            ]
            for value in values
        ]
        for tile, registers in zip(tiles, words, strict=True):
            self.registers.store(tile, registers, level)

    def level_of(self, node: Expr, inner: Level) -> Level:
        varies = self.varies.get(node, Varies.NEVER)
        return inner if Varies.SWEPT in varies else self.outer if varies else self.function

    def register(self, root: Expr, inner: Level, reader: str = "") -> str:
        def is_known(node: Expr) -> bool:
            return node in self.level_of(node, inner).registers

        # A leaf waits for its reader, which may take it as a scalar.
        for node in postorder([root], lambda node: is_known(node) or node in self.saved):
            if not is_known(node) and (node.args or node is root):
                level = self.level_of(node, inner)
                level.registers[node] = self.compute(node, level, inner, reader)
        return self.level_of(root, inner).registers[root]

    def compute(self, node: Expr, level: Level, inner: Level, reader: str) -> str:
        """Registers that turn out not to be read, as after a fused `exp_sub`, are dropped by `Code`."""
        if node in self.saved:
            return self.registers.load(self.saved[node], level)
        if isinstance(node.detail, Tile):
            return self.registers.load(node.detail, level, word=int(node.op == "tile_high"))
        if number := self.scalars.number(node, reader):
            return self.emit(level, "fill", "full", number, level.mask, dtype=of_type(node.dtype))
        if node.op == "index":
            return self.position(node.detail.varies, level)
        op, args = node.op, node.args
        if args[0].op == "tile" and args[0].detail.dtype is DType.INT8:
            if op == "cast":
                return self.registers.load(args[0].detail, level, wanted=DType.FP32)
            if op in ("eq", "ne") and args[1].is_const(0):  # a truth value needs no sign
                bits = self.registers.load(args[0].detail, level, wanted=DType.UINT8)
                return self.emit(level, op, op, bits, "0", level.mask)
        if op == "exp" and args[0].op == "sub" and args[0] not in self.routine.kept:
            op, args = "exp_sub", args[0].args
        if op in _WITH_SCALAR and args[0].op in ("const", "scalar"):
            args = args[::-1]
        # The vendor's snapshot multiplies by neither a size nor an integer literal.
        needs_registers = op == "mul" and not node.dtype.is_floating_point
        if op in _TAKE_A_SCALAR and args[1].op in ("const", "scalar") and not needs_registers:
            operands = self.register(args[0], inner, op), str(self.scalars.number(args[1], op))
            return self.emit(level, op, _WITH_SCALAR.get(op, op), *operands, level.mask)
        registers = [self.register(arg, inner, op) for arg in args]
        if op == "cumsum":  # its frame is transposed, so each lane has a sum of its own
            level.code.assign(self.running[node], call("vf.add", self.running[node], *registers, level.mask))
            return self.running[node]
        if op == "decode":
            return self.emit(level, "decoded", "gather", *registers)
        if op == "where":
            return self.emit(level, "chosen", "select", registers[1], registers[2], registers[0])
        if op in ROUND_MODES or op in ("cast", "bit_cast", "round_to", "to_code", "from_code"):
            return self.convert(node, registers[0], level)
        return self.emit(level, op, _SPELLING.get(op, op), *registers, level.mask)

    def convert(self, node: Expr, value: str, level: Level) -> str:
        dtype = of_type(node.dtype)
        if node.op in ROUND_MODES:
            return self.whole_number(node.op, value, level)
        if node.op == "bit_cast":
            return self.emit(level, "bits", "bit_cast", value, dtype=dtype)
        if node.op == "to_code":
            code = self.emit(level, "code", "astype", value, level.mask, dtype=of_type(node.detail))
            return self.emit(level, "bits", "bit_cast", code, dtype=dtype)
        if node.op == "from_code":
            value = self.emit(level, "code", "bit_cast", value, dtype=of_type(node.detail))
        if node.op == "round_to":
            value = self.emit(level, "rounded", "astype", value, level.mask, dtype=of_type(node.detail))
        mode = f"pl.VFRoundMode.{ROUND_MODES[node.detail or 'trunc']}" if node.dtype == torch.int32 else None
        return self.emit(level, "cast", "astype", value, level.mask, dtype=dtype, round_mode=mode)

    def whole_number(self, op: str, value: str, level: Level) -> str:
        """By way of an integer, since the revisions disagree on `vf.truncate`. A zero keeps its sign."""
        mask, mode = level.mask, f"pl.VFRoundMode.{ROUND_MODES[op]}"
        integer = self.emit(level, "integer", "astype", value, mask, dtype="pl.DT_INT32", round_mode=mode)
        whole = self.emit(level, "whole", "astype", integer, mask, dtype=FP32)
        is_zero = self.emit(level, "is_zero", "eq", whole, "0.0", mask)
        zero = self.emit(level, "zero", "muls", value, "0.0", mask)
        whole = self.emit(level, "whole", "select", zero, whole, is_zero)
        size = self.emit(level, "abs", "abs", value, mask)
        has_fraction = self.emit(level, "has_fraction", "lt", size, repr(2.0**23), mask)
        return self.emit(level, op, "select", whole, value, has_fraction)

    def position(self, varies: Varies, level: Level) -> str:
        start, dtype = self.frame.side(varies).valid.start, of_type(torch.int32)
        if varies is self.frame.by_lane:
            return self.emit(
                level, "position", "arange", plus(start, times(level.chunk, "LANES")), dtype=dtype
            )
        return self.emit(level, "position", "full", plus(start, level.line), level.mask, dtype=dtype)
