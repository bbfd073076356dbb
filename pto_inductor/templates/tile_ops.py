"""Spells a Tile program as lines of a stage. The auto pipeline would not see into a helper function."""

from __future__ import annotations

from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import REDUCTIONS, Expr
from pto_inductor.scheduler.vector.routines import Tile
from pto_inductor.scheduler.vector.tile_program import Instruction, TileProgram
from pto_inductor.templates.scalars import Scalars
from pto_inductor.templates.tree import Code

ROUND_MODES = {"floor": "CAST_FLOOR", "ceil": "CAST_CEIL", "trunc": "CAST_TRUNC", "round": "CAST_RINT"}


def write_tile_program(code: Code, program: TileProgram, scalars: Scalars) -> None:
    frame = program.frame
    code.comment(program.summary)
    steps = [step for step in program.instructions if step.op != "getval"]
    for tile in dict.fromkeys(
        each for step in steps for each in (step.out, *step.args) if isinstance(each, Tile)
    ):
        code.valid_shape(tile.name, *frame.valid_shape(tile.varies))
    for column in dict.fromkeys(filter(None, map(program.needs_column_view, steps))):
        code.valid_shape(f"{column.name}_dn", frame.valid_shape(column.varies)[1], 1)
    for step in program.instructions:
        _write(code, step, program, scalars)


def _write(code: Code, step: Instruction, program: TileProgram, scalars: Scalars) -> None:
    column = program.needs_column_view(step)

    def text(operand: Tile | Expr) -> str:
        if isinstance(operand, Tile):
            return f"{operand.name}_dn" if operand == column else operand.name
        return (
            operand.detail
            if operand.op == "variable"
            else scalars.in_stage(str(scalars.number(operand, step.op)))
        )

    op, out, args, mode = step.op, text(step.out), [text(arg) for arg in step.args], None
    if op == "getval":
        code.assign(out, f"{args[0]}[0, 0]")
        return
    if op == "fill_index":
        args = [program.frame.side(step.out.varies).valid.start]
    elif op == "select":
        args.append(out)  # the op takes a spare tile, and leaves it alone
    elif op in ROUND_MODES:
        op, mode = "cast", ROUND_MODES[op]
    elif op == "cast":  # the default rounds ties away from zero
        mode = "CAST_TRUNC" if step.out.dtype is DType.INT32 else "CAST_RINT"
    elif op in REDUCTIONS:
        op, args = ("maximum" if op == "max" else "sum"), args * 2
    dim = (0 if column else 1) if step.op in REDUCTIONS or op.startswith("expand_") else None
    code.call(f"pl.{op}", out, *args, mode=mode and f"pl.RoundMode.{mode}", dim=dim)
