"""Turns one tile into another."""

from __future__ import annotations

import itertools

from pto_inductor import chip
from pto_inductor.scheduler.vector.routines import Tile
from pto_inductor.scheduler.vector.shuffles import Shuffles
from pto_inductor.templates.scope import Scope, plus
from pto_inductor.templates.tree import Code, Function, call, parsed


def write_turn(scope: Scope, code: Code, target: Tile, source: Tile) -> None:
    """It may overwrite the source."""
    shuffles = scope.plan.shuffles(source)
    if shuffles is None:
        code.call("pl.transpose", target.name, source.name)
        return
    name, body = f"turn_{source.name}_vf", Code()
    if all(function.name != name for function in scope.functions):
        dtype = f"pl.DT_{source.dtype.name}"
        body.let("everything", call("vf.create_mask", pattern="pl.MaskPattern.ALL", dtype=dtype))
        for number in range(len(shuffles.passes)):
            tiles = ("target", "source") if number % 2 else ("source", "target")
            _write_pass(body, shuffles, number, *tiles, 8 * chip.REGISTER_BYTES // source.dtype.bits)
        summary = "Transposes a whole tile by perfect shuffles, to and fro between the two."
        params = dict.fromkeys(("target", "source"))
        scope.functions.append(Function(name, params, summary, body.needed(), parsed("pl.vector_function")))
    code.call(name, target.name, source.name)


def _write_pass(code: Code, shuffles: Shuffles, number: int, source: str, target: str, lanes: int) -> None:
    """A step takes a register from each segment of the tile and sets them side by side, or the reverse."""
    count = 2 ** shuffles.passes[number]
    steps, names = shuffles.registers // count, (f"part_{number}_{each}" for each in itertools.count())
    apart = [plus(f"step * {lanes}", str(each * steps * lanes)) for each in range(count)]
    together = [plus(f"step * {count * lanes}", str(each * lanes)) for each in range(count)]
    loaded, stored = (together, apart) if shuffles.undoes else (apart, together)
    code.call("vf.mem_bar", mode="pl.MemBarMode.VST_VLD")
    with code.loop("step", 0, steps):
        registers = [next(names) for _ in loaded]
        for register, offset in zip(registers, loaded, strict=True):
            code.assign(register, call("vf.load_align", source, offset))
        for _ in range(shuffles.passes[number]):
            before, registers = registers, [next(names) for _ in registers]
            for half in range(count // 2):
                beside, across = slice(2 * half, 2 * half + 2), slice(half, None, count // 2)
                if shuffles.undoes:
                    code.assign(registers[across], call("vf.de_interleave", *before[beside]))
                else:
                    code.assign(registers[beside], call("vf.interleave", *before[across]))
        for register, offset in zip(registers, stored, strict=True):
            code.call("vf.store_align", f"{target} + ({offset})", register, "everything")
