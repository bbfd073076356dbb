"""How a launch is cut into pieces of work. The host program works this out, and so does the cost model."""

from __future__ import annotations

import functools

import sympy

from pto_inductor import chip
from pto_inductor.scheduler.form import Axis, Form
from pto_inductor.scheduler.symbols import FloorDiv, Size, ceil_div, length, symbol, tile_size
from pto_inductor.scheduler.traits import lanes_along_held, owns_streamed_axis

ENTRIES, WORKERS = symbol("entries"), symbol("workers")  # of the batch; the cores that take pieces of work
GROUPS = symbol("groups")
BAND = 8  # tiles of the held axis that run side by side, and so share the other factor while it is in L2
_LANES = chip.REGISTER_BYTES // 4
_even_step = sympy.Function("even_step")


def step_of(form: Form, axis: Axis) -> sympy.Symbol:
    """From one tile to the next. It is evened out over the cores, where a shorter tile gains anything."""
    is_fixed = bool(form.stages.late) if axis == form.held else owns_streamed_axis(form)
    return tile_size(axis) if is_fixed else symbol(f"{axis.name}_step")


@functools.lru_cache(maxsize=512)
def grid(form: Form) -> dict[str, Size]:
    """The steps that are evened out, then `works`: in terms of lengths, tile sizes, ENTRIES and WORKERS."""
    if form.held in form.reduced:
        return {"works": FloorDiv(ENTRIES, length(form, form.members))}
    held, streamed = (length(form, axis) for axis in (form.held, form.streamed))
    held_step, streamed_step = (step_of(form, axis) for axis in (form.held, form.streamed))
    strips = ENTRIES * ceil_div(held, held_step)
    if form.stages.late:
        return {"works": strips}
    lines = chip.FRACTAL_ROWS if form.stages.early else 1
    held_grain, streamed_grain = (_LANES, lines) if lanes_along_held(form) else (lines, _LANES)
    if owns_streamed_axis(form):
        return {
            held_step.name: _even_step(held, tile_size(form.held), held_grain, ENTRIES, WORKERS),
            "works": strips,
        }
    return {
        held_step.name: _even_step(held, tile_size(form.held), held_grain, 1, 1),
        "strips": strips,
        streamed_step.name: _even_step(
            streamed, tile_size(form.streamed), streamed_grain, symbol("strips"), WORKERS
        ),
        "works": symbol("strips") * ceil_div(streamed, streamed_step),
    }
