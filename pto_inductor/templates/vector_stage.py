"""A stage on the vector cores: each routine gets its tiles, runs, and sends off what it wrote."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence

from pto_inductor import chip
from pto_inductor.scheduler.buffers import Call, Handoff, Prologue, Transfer, VectorStage, When
from pto_inductor.scheduler.form import Output
from pto_inductor.scheduler.symbols import Extent, to_source
from pto_inductor.scheduler.vector.routines import Frame
from pto_inductor.templates import handoffs
from pto_inductor.templates.lookups import entries_at, looks_up_along, slots_of
from pto_inductor.templates.scope import Scope, plus, times
from pto_inductor.templates.tile_ops import write_tile_program
from pto_inductor.templates.tree import Code
from pto_inductor.templates.turning import write_turn
from pto_inductor.templates.vector_function import write_vector_function

_CONDITIONS = {When.ALWAYS: None, When.FIRST: "step == 0", When.LAST: "step == steps - 1"}


def write_vector_stage(scope: Scope, stage: VectorStage, number: int) -> Code:
    code, design = Code(), scope.design
    if not stage.calls:
        return code
    frame = design.routines[stage.calls[0].routine].frame
    handoffs.take_slots(scope, code, number)
    for name in design.rotating:
        if scope.plan.slots[name] > 1:
            code.let(name, f"{name}_tiles[task % {scope.plan.slots[name]}]")
    if design.products:
        handoffs.share(scope, code, frame)
    with code.when(f"{frame.held.valid.count} > 0" if design.products else None):
        scope.hold(code, _picked_in_several_branches(scope, stage))
        for call in stage.calls:
            is_pass = call.sweep is not None
            condition = f"sweep == {call.sweep}" if is_pass else _CONDITIONS[call.when]
            with code.block(condition and ("elif" if call.sweep else "if"), condition):
                _write_call(scope, code, call)
    scope.held.clear()
    return code


def _picked_in_several_branches(scope: Scope, stage: VectorStage) -> list[str]:
    design, uses = scope.design, Counter[str]()
    for call in stage.calls:
        received, _ = _handoffs(scope, call.routine)
        uses.update(each.moved.name for each in design.inputs_of(call.routine))
        uses.update(each.name for each in received if not design.on_chip)
        for routine in filter(None, (call.routine, call.unmasked)):
            program = design.tile_programs.get(routine)
            uses.update(tile.name for tile in (program.scratch if program else ()))
    return [name for name, count in uses.items() if count > 1]


def _handoffs(scope: Scope, routine: str) -> tuple[list[Handoff], list[Handoff]]:
    """Those that a routine reads, and those that it writes."""
    design = scope.design
    read, written = design.reads(routine), design.routines[routine].stores
    received = [each for each in design.handoffs.values() if each.to_vector and each.tile in read]
    return received, [
        each for each in design.handoffs.values() if not each.to_vector and each.tile in written
    ]


def _write_call(scope: Scope, code: Code, call: Call) -> None:
    design, frame = scope.design, scope.design.routines[call.routine].frame
    received, sent = _handoffs(scope, call.routine)
    outputs = design.outputs.get(call.routine, [])
    for handoff in received:
        handoffs.receive_on_vector(scope, code, handoff)
    # A tile that is loaded and not read would race with its next load.
    always = design.inputs_of(call.unmasked or call.routine)
    load_inputs(scope, code, call.routine, always)
    for handoff in sent:
        scope.pick(code, handoff.staging or handoff.name)
    for output in outputs:
        if output.moved.name not in design.handoffs:
            scope.pick(code, output.moved.name)
    if call.unmasked:
        with code.when(" and ".join(f"{to_source(a)} >= {to_source(b)}" for a, b in design.unmasked_when)):
            run_routine(scope, code, call.unmasked)
    with code.block("else" if call.unmasked else None):
        load_inputs(
            scope, code, call.routine, [each for each in design.inputs_of(call.routine) if each not in always]
        )
        run_routine(scope, code, call.routine)
    for handoff in sent:
        handoffs.send_to_cube(scope, code, handoff)
    for output in outputs:
        extents = _set_shapes(scope, code, output, frame)
        if output.computed != output.moved:
            write_turn(scope, code, output.moved, output.computed)
        _copy(scope, code, output, *extents)


def load_inputs(scope: Scope, code: Code, routine: str, only: Sequence[Transfer] | None = None) -> None:
    for source in scope.design.inputs_of(routine) if only is None else only:
        scope.pick(code, source.moved.name)
        extents = _set_shapes(scope, code, source, scope.design.routines[routine].frame)
        _copy(scope, code, source, *extents)
        if source.computed != source.moved:
            write_turn(scope, code, source.computed, source.moved)


def _set_shapes(scope: Scope, code: Code, transfer: Transfer, frame: Frame) -> tuple[Extent, Extent]:
    """Sets the valid shapes of a transfer's tiles. Returns its lines, and its words along them."""
    extents = {side.axis: side.valid for side in (frame.held, frame.swept)}
    if frame.weaves and transfer.moved.parity is not None:
        extents[frame.lanes.axis] = frame.weaves
    for side, grain in zip((frame.lines, frame.lanes), transfer.moved.grains, strict=True):
        if grain > 1:
            start, count = side.valid.start, side.valid.count
            extents[side.axis] = Extent(
                "", f"{start} // {grain}", f"({start} % {grain} + {count} + {grain - 1}) // {grain}"
            )
    across, along = (
        extents[axis] if axis else scope.extent(None) for axis in scope.design.form.plane(transfer.tensor)
    )
    words = getattr(transfer.tensor, "codebook", 0) or transfer.moved.words[1]
    along = Extent(along.length, times(along.start, words), times(along.count, words))
    code.valid_shape(transfer.moved.name, across.count, along.count)
    if transfer.computed != transfer.moved:
        code.valid_shape(transfer.computed.name, along.count, across.count)
    return across, along


def _copy(scope: Scope, code: Code, transfer: Transfer, across: Extent, along: Extent) -> None:
    """Loads an operand's tile, or stores an output's: at once, or else by the lines that a table picks."""
    tensor, tile = transfer.tensor, transfer.moved.name

    def copy(tile: str, start: str) -> None:
        with entries_at(scope, code, tensor, start) as (entries, line):
            ends = (scope.view(tensor), tile) if isinstance(tensor, Output) else (tile, scope.view(tensor))
            place = scope.offsets(tensor, line, along.start, entries)
            code.call("pl.store" if isinstance(tensor, Output) else "pl.load", *ends, place)

    if isinstance(tensor, Output) and tensor.length:
        words = tensor.length * transfer.moved.words[1]
        with code.when(f"{along.start} == 0"):  # every tile has room for these few
            code.valid_shape(tile, across.count, words)
            copy(tile, across.start)
        return
    if not looks_up_along(tensor, scope.design.form.plane(tensor)[0]):
        copy(tile, across.start)
        return
    slots, part, first, count = slots_of(tensor), f"{tile}_part", f"{tile}_line", f"{tile}_lines"
    end = plus(across.start, across.count)
    if slots:
        loop = code.loop(f"{tile}_page", f"{across.start} // {slots}", f"({end} + {slots} - 1) // {slots}")
    else:
        loop = code.loop(first, 0, across.count)
    with loop:
        if slots:
            code.let(first, f"pl.max({tile}_page * {slots}, {across.start}) - {across.start}")
            code.let(count, f"pl.min(({tile}_page + 1) * {slots}, {end}) - {across.start} - {first}")
        code.assign(part, f"{tile}[{first}:{first} + {count if slots else 1}, 0:{along.count}]")
        copy(part, plus(across.start, first))


def run_routine(scope: Scope, code: Code, routine: str) -> None:
    program = scope.design.tile_programs.get(routine)
    if program is None:
        code.do(write_vector_function(scope, scope.design.routines[routine]))
        return
    for tile in program.scratch:
        scope.pick(code, tile.name)
    write_tile_program(code, program, scope.scalars)


def write_prologue(scope: Scope, prologue: Prologue) -> ast.Call:
    """Returns the call of a function in which the vector cores take strips of a factor in turn."""
    code, frame = Code(), scope.design.routines[prologue.routine].frame
    tile, strip, size = scope.extent(frame.held.axis), frame.held.valid, to_source(frame.held.span)
    step = f"{chip.VECTOR_CORES_PER_BLOCK} * {size}"
    with code.loop("strip_offset", f"pl.get_subblock_idx() * {size}", tile.count, step):
        code.let(strip.start, f"{tile.start} + strip_offset")
        code.let(strip.count, f"pl.min({size}, {tile.count} - strip_offset)")
        load_inputs(scope, code, prologue.routine)
        scope.pick(code, prologue.staging)
        run_routine(scope, code, prologue.routine)
        handoffs.to_fractals(code, prologue.staging, prologue.tile, size, to_source(frame.swept.span))
        code.call("pl.insert", prologue.landing, prologue.staging, "[strip_offset, 0]")
    return scope.define(prologue.routine, "Fills L1 with a tile's rows of the computed factor.", code)
