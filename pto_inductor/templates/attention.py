"""The attention template: four stages, on the cube and the vector cores in turn."""

from __future__ import annotations

from pto_inductor.ir.types import DType
from pto_inductor.lowering.groups import AttentionGroup
from pto_inductor.scheduler.routines import Varies
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.templates import handoffs, work
from pto_inductor.templates.code import Code, listed
from pto_inductor.templates.module import COLUMNS, CORE_ROWS, ROWS, Module, Stage, whole
from pto_inductor.templates.pipeline import Loops

_PASSED_ON = ("correction", "tile_sum", "max_so_far")


def write_stages(module: Module) -> list[Stage]:
    return [
        Stage("score", "Scores, transposed: keys by queries.", _score(module)),
        Stage("weigh", "Scores to weights. Each vector core takes half of the queries.", _weigh(module)),
        Stage("mix", "The weighted sum of one tile of values, transposed: width by queries.", _mix(module)),
        Stage("accumulate", "Adds up the tiles, and stores the result after the last.", _accumulate(module)),
    ]


def _score(module: Module) -> Code:
    code, design = Code(), module.plan.design
    chunked = not design.style.single_tile
    module.multiply(code, design.products["scores"], COLUMNS, ROWS, whole("depth"), chunked)
    handoffs.send_to_vector(module, code, "scores", along_n=True)
    return code


def _enter_vector_stage(module: Module, code: Code, stage: int) -> None:
    handoffs.take_slots(module, code, stage)
    for name in _PASSED_ON:
        if module.plan.slots.get(name, 1) > 1:
            code.let(name, f"{name}_tiles[task % {module.plan.slots[name]}]")
    handoffs.share(module, code, "row", along_n=True)


def _weigh(module: Module) -> Code:
    code, design = Code(), module.plan.design
    routine = design.routines["weigh"]
    _enter_vector_stage(module, code, 1)
    with code.block("if core_rows > 0"):
        handoffs.receive_on_vector(module, code, "scores", routine.frame, along_n=True)
        module.load_inputs(code, "weigh", CORE_ROWS, COLUMNS)
        if "clear_max" in design.routines:
            with code.block("if step == 0"):
                module.run(code, "clear_max")
        handoffs.open_to_cube(module, code, "weights")
        whole_tile = " and ".join(f"{to_source(a)} >= {to_source(b)}" for a, b in design.unmasked_when)
        if whole_tile:
            programs = [design.tile_programs.get(name) for name in ("weigh", "weigh_unmasked")]
            module.hold(code, dict.fromkeys(tile.name for each in programs if each for tile in each.scratch))
            with code.block(f"if {whole_tile}"):
                module.run(code, "weigh_unmasked")
        with code.block("else" if whole_tile else None):
            module.run(code, "weigh")
        weights = next(tile for tile in routine.stores if tile.varies is Varies.BY_BOTH)
        handoffs.send_to_cube(module, code, "weights", weights, routine.frame)
    return code


def _mix(module: Module) -> Code:
    code = Code()
    handoffs.receive_on_cube(module, code, "weights", "columns", "rows")
    module.multiply(code, module.plan.design.products["partial"], whole("width"), ROWS, COLUMNS)
    handoffs.send_to_vector(module, code, "partial", along_n=True)
    return code


def _accumulate(module: Module) -> Code:
    code, design = Code(), module.plan.design
    _enter_vector_stage(module, code, 3)
    with code.block("if core_rows > 0"):
        handoffs.receive_on_vector(module, code, "partial", design.routines["accumulate"].frame, along_n=True)
        with code.block("if step == 0"):
            module.run(code, "clear_output")
        module.run(code, "accumulate")
        with code.block("if step == steps - 1"):
            for output in design.group.outputs:
                module.pick(code, f"{output.name}_ub")
            if "finish" in design.routines:
                module.run(code, "finish")
            for output in design.group.outputs:
                if not output.per_row:
                    turned = f"{output.name}_turned" if f"{output.name}_turned" in design.buffers else "total"
                    code.valid_shape(turned, listed("width", "core_rows"))
                    code.valid_shape(f"{output.name}_ub", listed("core_rows", "width"))
                    code.call("pl.transpose", f"{output.name}_ub", turned)
                module.store(code, output, CORE_ROWS, whole("width"))
    return code


def write_loops(module: Module) -> Loops:
    design = module.plan.design
    loops = Loops()
    work.count_tiles(loops.before, "row", "TILE_M")
    code, item = loops.per_work, "work"
    if design.live and design.style.for_chip:
        code.line("# Every other round is dealt backwards, which evens out long and short rows.")
        code.let("round_start", "work - block")
        code.let("round_end", "pl.min(round_start + blocks, works)")
        code.let("item", "work if work // blocks % 2 == 0 else round_end - 1 - block")
        item = "item"
    if module.plan.order == "rows":
        batch, row_tile = f"{item} // row_tiles", f"{item} % row_tiles"
    else:
        loops.before.let("batch_count", "works // row_tiles")
        batch, row_tile = f"{item} % batch_count", f"{item} // batch_count"
    work.split_batch(module, code, batch)
    longest_first = design.live.last is not None
    work.enter_tile(code, "row", f"row_tiles - 1 - {row_tile}" if longest_first else row_tile, "TILE_M")
    first, end = _read_key_range(module, code)
    loops.per_step = work.stream(module, code, "column", "TILE_N", first, end)
    return loops


def _read_key_range(module: Module, code: Code) -> tuple[str, str]:
    """The keys that any row of the tile needs, where a mask tensor has been searched for them."""
    group = module.plan.design.group
    assert isinstance(group, AttentionGroup)
    if not group.key_range:
        return "", ""
    code.line("first_key = column_count")
    code.line("end_key = 1")
    with code.block("for row in pl.range(row_start, row_start + rows)"):
        for operand, name, pick in zip(
            group.key_range, ("first_key", "end_key"), ("min", "max"), strict=True
        ):
            tensor, _, _ = module.access(operand.name, DType.INT64, operand.order, ROWS, COLUMNS)
            steps = [f"{batch} * {operand.name}_stride_{axis}" for axis, batch in enumerate(module.batch)]
            code.line(f"{name} = pl.{pick}({name}, pl.getval({tensor}, {' + '.join([*steps, 'row'])}))")
    return "first_key", "end_key"


def write_work_count(module: Module, code: Code) -> None:
    code.let("works", "batch_count * ceil_div(row_count, TILE_M)")
