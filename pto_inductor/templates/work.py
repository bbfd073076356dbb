"""Scalar lines that turn a piece of work into positions."""

from __future__ import annotations

from pto_inductor.scheduler.symbols import to_source
from pto_inductor.templates.code import Code
from pto_inductor.templates.module import Module


def split_batch(module: Module, code: Code, flat: str) -> None:
    """Defines the position on each batch axis, from `flat`, the position on all of them together."""
    names = module.batch
    code.let("batch", flat)
    for axis, name in enumerate(names):
        inner = "".join(f" // {later}_count" for later in names[axis + 1 :])
        code.let(name, f"batch{inner}" + (f" % {name}_count" if axis else ""))


def count_tiles(code: Code, axis: str, size: str) -> None:
    code.let(f"{axis}_tiles", f"({axis}_count + {size} - 1) // {size}")


def enter_tile(code: Code, axis: str, tile: str, size: str) -> None:
    code.let(f"{axis}_start", f"({tile}) * {size}" if " " in tile else f"{tile} * {size}")
    code.let(f"{axis}s", f"pl.min({size}, {axis}_count - {axis}_start)")


def count_steps(module: Module, code: Code, axis: str, size: str) -> str:
    """Defines `steps`, the tiles along `axis` that the mask leaves alive. Returns the tile of a step."""
    live = module.plan.design.live
    last = f"{axis}_tiles - 1"
    if live:
        code.line("# Tiles that are wholly masked are skipped. One always runs, so that a result is stored.")
    if live.last is not None:
        code.let("last_live", to_source(live.last))
        code.let("last_tile", f"pl.min(last_live // {size}, {last})")
    if live.first is None:
        code.let("steps", "last_tile + 1" if live else f"{axis}_tiles")
        return "step"
    last = last if live.last is None else "last_tile"
    code.let("first_live", to_source(live.first))
    code.let("first_tile", f"pl.min(first_live // {size}, {last})")
    code.let("steps", f"{axis}_tiles - first_tile" if live.last is None else "last_tile + 1 - first_tile")
    return "first_tile + step"
