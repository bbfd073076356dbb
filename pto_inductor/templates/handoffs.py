"""Passing tiles between the cube and the vector cores, on chip or through the workspace."""

from __future__ import annotations

import ast

from pto_inductor.ir.types import Layout
from pto_inductor.scheduler.buffers import Handoff, Product
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.scheduler.vector.routines import Frame, Tile, Varies
from pto_inductor.templates.scope import Scope
from pto_inductor.templates.tree import Code, listed


def share(scope: Scope, code: Code, frame: Frame) -> None:
    """Defines this vector core's part of the held axis, just as the hardware splits a tile."""
    tile, own = scope.extent(frame.held.axis), frame.held.valid
    if scope.design.style.sharers == 1:
        code.comment("The first vector core takes the whole tile.")
        code.let("half", f"({tile.count} + 15) // 16 * 16")
    else:
        code.let(
            "half", f"({tile.count} + 31) // 32 * 16" if frame.transposed else f"({tile.count} + 1) // 2"
        )
    code.let("core_offset", "pl.get_subblock_idx() * half")
    code.let(own.start, f"{tile.start} + core_offset")
    code.let(own.count, f"pl.min(half, pl.max({tile.count}, core_offset) - core_offset)")


def _region(scope: Scope, handoff: Handoff, held: str = "0") -> ast.List:
    """Where in the workspace a tile lies, or the part of it from `held` on."""
    design, frame = scope.design, handoff.frame
    # A row that takes several passes stays in its region until the last one.
    turn, swept = ("work // blocks", frame.swept.valid.start) if design.passes > 1 else ("task", "0")
    place = (swept, held) if frame.transposed else (held, swept)
    return listed("block", f"{turn} % {handoff.slots}" if handoff.slots > 1 else 0, *place)


def send_to_vector(scope: Scope, code: Code, product: Product) -> None:
    handoff = scope.design.handoffs[product.name]
    if scope.design.on_chip:
        scope.pick(code, handoff.name)
        split = "DualModeSplitN" if handoff.frame.transposed else "DualModeSplitM"
        mode = "SingleModeVec0" if scope.design.style.sharers == 1 else split
        code.call("pl.move", handoff.name, product.acc, acc_to_vec_mode=f"pl.AccToVecMode.{mode}")
    else:
        code.call("pl.store", f"{handoff.name}_gm", product.acc, _region(scope, handoff))


def take_slots(scope: Scope, code: Code, stage: int) -> None:
    """A vector core moves on to the next shared slots even when it has no part in the tile."""
    for handoff in scope.design.handoffs.values() if scope.design.on_chip else ():
        if stage - handoff.producer == handoff.to_vector:
            for landing in handoff.landings:
                scope.pick(code, landing)


def receive_on_vector(scope: Scope, code: Code, handoff: Handoff) -> None:
    if not scope.design.on_chip:
        scope.pick(code, handoff.name)
        code.valid_shape(handoff.name, *handoff.frame.valid_shape(Varies.BOTH))
        code.call("pl.load", handoff.name, f"{handoff.name}_gm", _region(scope, handoff, "core_offset"))


def send_to_cube(scope: Scope, code: Code, handoff: Handoff) -> None:
    if handoff.staging is None:
        code.valid_shape(handoff.name, *handoff.frame.valid_shape(Varies.BOTH))
        code.call("pl.store", f"{handoff.name}_gm", handoff.name, _region(scope, handoff, "core_offset"))
        return
    to_fractals(code, handoff.staging, handoff.tile, to_source(handoff.frame.lines.span), "half")
    for landing in handoff.landings:
        code.call("pl.insert", landing, handoff.staging, "[0, core_offset]")


def to_fractals(code: Code, staging: str, written: Tile, lines: str, lanes: str) -> None:
    """`lines` must be all of them: the vendor's revisions disagree on the pitch of a tile with fewer."""
    code.valid_shape(staging, lines, lanes)
    if not written.fractal:
        code.valid_shape(written.name, lines, lanes)
        code.call("pl.move", staging, written.name)


def receive_on_cube(scope: Scope, code: Code, handoff: Handoff) -> None:
    shape = [scope.extent(side.axis).count for side in (handoff.frame.lines, handoff.frame.lanes)]
    for landing in handoff.landings:
        turned = scope.design.buffers[landing].layout is Layout.ZN
        scope.pick(code, landing)
        code.valid_shape(landing, *(shape[::-1] if turned else shape))
        if not scope.design.on_chip:
            view = f"{handoff.name}_turned_gm" if turned else f"{handoff.name}_gm"
            code.call("pl.load", landing, view, _region(scope, handoff), order="[3, 2]" if turned else None)
