"""Passing tiles between the cube and the vector cores, on chip or through the workspace."""

from __future__ import annotations

from pto_inductor.ir.types import Layout
from pto_inductor.scheduler.routines import Frame, Tile, Varies
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.templates.code import Code, listed
from pto_inductor.templates.module import Module, load


def share(module: Module, code: Code, axis: str, along_n: bool) -> None:
    """Defines this vector core's part of `axis`, "row" or "column", just as the hardware splits a tile."""
    count = f"{axis}s"
    if module.plan.design.style.sharers == 1:
        code.line("# The first vector core takes the whole tile.")
        code.let("half", f"({count} + 15) // 16 * 16")
    else:
        code.let("half", f"({count} + 31) // 32 * 16" if along_n else f"({count} + 1) // 2")
    code.let("core_offset", "pl.get_subblock_idx() * half")
    code.let("core_start", f"{axis}_start + core_offset")
    code.let(f"core_{count}", f"pl.min(half, pl.max({count}, core_offset) - core_offset)")


def _region(module: Module, name: str, line: str = "0", lane: str = "0") -> tuple[str, str]:
    design = module.plan.design
    slots = design.handoffs[name].slots
    # A row that takes several passes stays in its region until the last one.
    turn = "work // blocks" if design.passes > 1 else "task"
    lane = "column_start" if design.passes > 1 else lane
    return f"{name}_gm", listed("block", f"{turn} % {slots}" if slots > 1 else 0, line, lane)


def send_to_vector(module: Module, code: Code, name: str, along_n: bool) -> None:
    if module.plan.design.on_chip:
        module.pick(code, name)
        split = "DualModeSplitN" if along_n else "DualModeSplitM"
        mode = "SingleModeVec0" if module.plan.design.style.sharers == 1 else split
        code.call("pl.move", name, f"{name}_acc", f"acc_to_vec_mode=pl.AccToVecMode.{mode}")
    else:
        workspace, offsets = _region(module, name)
        code.call("pl.store", workspace, f"{name}_acc", offsets)


def take_slots(module: Module, code: Code, stage: int) -> None:
    """A vector core moves on to the next shared slots even when it has no part in the tile."""
    design = module.plan.design
    for handoff in design.handoffs.values() if design.on_chip else ():
        if stage - handoff.producer == handoff.to_vector:
            for landing in handoff.landings:
                module.pick(code, landing)


def receive_on_vector(module: Module, code: Code, name: str, frame: Frame, along_n: bool) -> None:
    if not module.plan.design.on_chip:
        module.pick(code, name)
        code.valid_shape(name, listed(*frame.valid_shape(Varies.BY_BOTH)))
        code.call(
            "pl.load",
            name,
            *_region(module, name, *(("0", "core_offset") if along_n else ("core_offset", "0"))),
        )


def open_to_cube(module: Module, code: Code, name: str) -> None:
    """Picks the tile that a vector stage's result leaves from."""
    module.pick(code, f"{name}_nz" if module.plan.design.on_chip else name)


def send_to_cube(module: Module, code: Code, name: str, written: Tile, frame: Frame) -> None:
    design = module.plan.design
    lines, lanes = frame.valid_shape(Varies.BY_BOTH)
    if not design.on_chip:
        workspace, offsets = _region(module, name, lane="core_offset")
        code.valid_shape(name, listed(lines, lanes))
        code.call("pl.store", workspace, name, offsets)
        return
    to_fractals(code, name, written, listed(to_source(frame.line_span), "half"))
    for landing in design.handoffs[name].landings:
        code.call("pl.insert", landing, f"{name}_nz", "[0, core_offset]")


def to_fractals(code: Code, name: str, written: Tile, valid: str) -> None:
    """`valid` must hold all lines: the vendor's revisions disagree on the pitch of a tile with fewer."""
    code.valid_shape(f"{name}_nz", valid)
    if not written.fractal:
        code.valid_shape(written.name, valid)
        code.call("pl.move", f"{name}_nz", written.name)


def receive_on_cube(module: Module, code: Code, name: str, lines: str, lanes: str) -> None:
    design = module.plan.design
    for landing in design.handoffs[name].landings:
        turned = design.buffers[landing].layout is Layout.ZN
        module.pick(code, landing)
        code.valid_shape(landing, listed(lanes, lines) if turned else listed(lines, lanes))
        if not design.on_chip:
            load(code, landing, *_region(module, name), rank=4, transposed=turned)
