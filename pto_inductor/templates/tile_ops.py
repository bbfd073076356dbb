"""Spells a Tile program as lines of a stage. The auto pipeline would not see into a helper function."""

from __future__ import annotations

from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import Expr
from pto_inductor.scheduler.routines import REDUCTIONS, Tile, Varies
from pto_inductor.scheduler.tile_program import Instruction, TileProgram
from pto_inductor.templates.code import Code, listed
from pto_inductor.templates.scalars import Scalars


def write_tile_program(code: Code, program: TileProgram, scalars: Scalars) -> None:
    frame = program.frame
    if program.summary:
        code.line(f"# {program.summary}")
    steps = [step for step in program.instructions if step.op != "getval"]
    for tile in dict.fromkeys(
        each for step in steps for each in (step.out, *step.args) if isinstance(each, Tile)
    ):
        code.valid_shape(tile.name, listed(*frame.valid_shape(tile.varies)))
    for column in dict.fromkeys(filter(None, map(program.needs_column_view, steps))):
        code.valid_shape(f"{column.name}_dn", listed(frame.valid_shape(column.varies)[1], 1))
    for step in program.instructions:
        code.line(_spell(step, program, scalars))


def _spell(step: Instruction, program: TileProgram, scalars: Scalars) -> str:
    column = program.needs_column_view(step)

    def text(operand: Tile | Expr) -> str:
        if isinstance(operand, Tile):
            return f"{operand.name}_dn" if operand == column else operand.name
        if operand.op == "variable":
            return operand.detail
        number = scalars.number(operand)
        return scalars.in_stage(number) if number else f"{scalars.integer(operand)} * 1.0"

    op, out, args = step.op, text(step.out), [text(arg) for arg in step.args]
    if op == "getval":
        return f"{out} = {args[0]}[0, 0]"
    if op == "fill_index":
        args = [program.frame.row_start if step.out.varies is Varies.BY_ROW else program.frame.column_start]
    elif op == "select":
        args.append(out)  # the op takes a spare tile, and leaves it alone
    elif op == "cast" and step.out.dtype is not DType.FP32:
        args.append("mode=pl.RoundMode.CAST_RINT")  # the default rounds ties away from zero
    elif op in REDUCTIONS:
        op, args = ("maximum" if op == "row_max" else "sum"), args * 2
    if step.op in REDUCTIONS or op.startswith("expand_"):
        args.append(f"dim={0 if column else 1}")
    return f"pl.{op}({', '.join([out, *args])})"
