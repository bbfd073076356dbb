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


def stream(
    module: Module,
    per_work: Code,
    axis: str,
    size: str,
    start: str = "",
    end: str = "",
    to_and_fro: bool = False,
) -> Code:
    """Defines `steps`, the tiles along `axis` that the mask leaves alive. Returns the lines of one step."""
    live = module.plan.design.live
    if live or end:
        per_work.line("# What is wholly masked is skipped. One tile always runs, so that a result is stored.")
    end = end or f"{axis}_count"
    if live.last is not None:
        per_work.let("live_end", f"pl.min({to_source(live.last + 1)}, {end})")
        end = "live_end"
    if live.first is not None:
        start = f"pl.max({start}, {to_source(live.first)})" if start else to_source(live.first)
    if start:
        per_work.let("live_start", f"pl.min({start}, {end} - 1)")
        start = "live_start"
    per_work.let("steps", f"({end}{start and ' - ' + start} + {size} - 1) // {size}")
    per_step = Code()
    if to_and_fro:
        per_step.line("# Every other pass runs backwards, and starts on what is still in the cache.")
        per_step.let("tile", "step if work % column_tiles % 2 == 0 or step >= steps else steps - 1 - step")
    per_step.let(f"{axis}_start", f"{start and start + ' + '}{'tile' if to_and_fro else 'step'} * {size}")
    per_step.let(f"{axis}s", f"pl.min({size}, {end} - {axis}_start)")
    return per_step
