"""The template of a row group: any matmuls on the cube, then one vector stage."""

from __future__ import annotations

from pto_inductor import chip
from pto_inductor.lowering.groups import RowGroup
from pto_inductor.scheduler.sizes import has_reductions
from pto_inductor.templates import handoffs, work
from pto_inductor.templates.code import Code, call
from pto_inductor.templates.module import COLUMNS, CORE_ROWS, ROWS, Axis, Module, Stage, depth_of, whole
from pto_inductor.templates.pipeline import Loops

_BAND = 8  # row tiles that run side by side, and so share each tile of the right factor while it is in L2


def write_stages(module: Module) -> list[Stage]:
    if not module.plan.design.products:
        return [Stage("compute", "Loads, computes and stores one tile.", _compute(module, ROWS))]
    return [
        Stage("multiply", "One tile of each matmul.", _multiply(module)),
        Stage(
            "compute", "What follows the matmuls. Each vector core takes half of the rows.", _share(module)
        ),
    ]


def _multiply(module: Module) -> Code:
    code, design = Code(), module.plan.design
    if "prepare" in design.routines:
        code.valid_shape("prepared_l1", "[rows, depth]")
    with code.block("if sweep == 0" if design.passes > 1 and not design.on_chip else None):
        for name, product in design.products.items():
            module.multiply(code, product, ROWS, COLUMNS, whole(depth_of(design, name)), chunked=True)
            handoffs.send_to_vector(module, code, name, along_n=False)
    return code


def _share(module: Module) -> Code:
    code = Code()
    handoffs.take_slots(module, code, 1)
    handoffs.share(module, code, "row", along_n=False)
    with code.block("if core_rows > 0"):
        code.extend(_compute(module, CORE_ROWS))
    return code


def _compute(module: Module, rows: Axis) -> Code:
    code, design = Code(), module.plan.design
    if "compute" in design.routines:
        _load_run_store(module, code, "compute", rows)
        return code
    routines = [name for name in design.routines if name != "prepare"]
    tiles = [tile for name in routines for tile in (*design.reads(name), *design.routines[name].stores)]
    tiles += [source.loaded for source in design.inputs.values() if source.turned in tiles]
    tiles += [
        tile
        for name in routines
        if name in design.tile_programs
        for tile in design.tile_programs[name].scratch
    ]
    names = {tile.name for tile in tiles}
    module.hold(code, [name for name, buffer in design.buffers.items() if name in names and buffer.locked])
    with code.block("if step == 0"):
        module.run(code, "clear")
    for number in range(design.passes):
        with code.block(f"{'elif' if number else 'if'} sweep == {number}" if design.passes > 1 else None):
            _load_run_store(module, code, f"pass_{number}", rows)
    if "finish" in design.routines:
        with code.block("if step == steps - 1"):
            _load_run_store(module, code, "finish", rows)
    return code


def _load_run_store(module: Module, code: Code, name: str, rows: Axis) -> None:
    design = module.plan.design
    routine = design.routines[name]
    touched = {tile.name for tile in (*design.reads(name), *routine.stores)}
    for handoff in design.handoffs:
        if handoff in touched:
            handoffs.receive_on_vector(module, code, handoff, routine.frame, along_n=False)
    module.load_inputs(code, name, rows, COLUMNS)
    outputs = [output for output in design.group.outputs if design.output_tiles[output.name] in touched]
    for tile in (design.output_tiles[output.name] for output in outputs):
        if tile not in design.handoffs:
            module.pick(code, tile)
    module.run(code, name)
    for output in outputs:
        module.store(code, output, rows, COLUMNS)


def _write_prologue(module: Module) -> str:
    """Returns the call of a function in which the vector cores take strips of the left factor in turn."""
    code, routine = Code(), module.plan.design.routines["prepare"]
    turn = f"pl.get_subblock_idx() * STRIP, rows, {chip.VECTOR_CORES_PER_BLOCK} * STRIP"
    with code.block(f"for strip_offset in pl.range({turn})"):
        code.let("strip_start", "row_start + strip_offset")
        code.let("strip_rows", "pl.min(STRIP, rows - strip_offset)")
        module.load_inputs(code, "prepare", Axis("row_count", "strip_start", "strip_rows"), whole("depth"))
        module.pick(code, "prepared_nz")
        module.run(code, "prepare")
        (written,) = routine.stores
        handoffs.to_fractals(code, "prepared", written, "[STRIP, DEPTH]")
        code.call("pl.insert", "prepared_l1", "prepared_nz", "[strip_offset, 0]")
    module.functions.append(
        code.function("prepare", code.free_names(), "Fills L1 with a tile's rows of the left factor.")
    )
    return call("prepare", *code.free_names())


def _owns_whole_rows(module: Module) -> bool:
    group = module.plan.design.group
    assert isinstance(group, RowGroup)
    return has_reductions(group) or bool(group.prologue) or any(output.per_row for output in group.outputs)


def write_loops(module: Module) -> Loops:
    design = module.plan.design
    loops = Loops()
    code = loops.per_work
    work.count_tiles(loops.before, "row", "row_step")
    if not _owns_whole_rows(module):
        work.count_tiles(loops.before, "column", "column_step")
        _spread_tiles(module, code)
        return loops
    work.split_batch(module, code, "work // row_tiles")
    work.enter_tile(code, "row", "work % row_tiles", "row_step")
    if "prepare" in design.routines:
        loops.prologue = _write_prologue(module)
    if design.style.single_tile:
        loops.before.let("column_start", 0)
        loops.before.let("columns", "column_count")
        return loops
    work.count_tiles(loops.before, "column", "TILE_N")
    loops.before.let("steps", f"{design.passes} * column_tiles" if design.passes > 1 else "column_tiles")
    loops.per_step = Code()
    loops.per_step.let("sweep", "step // column_tiles")
    work.enter_tile(
        loops.per_step, "column", "step % column_tiles" if design.passes > 1 else "step", "TILE_N"
    )
    return loops


def _spread_tiles(module: Module, code: Code) -> None:
    work.split_batch(module, code, "work // (row_tiles * column_tiles)")
    code.let("tile", "work % (row_tiles * column_tiles)")
    if module.plan.order == "columns":
        row_tile, column_tile = "tile // column_tiles", "tile % column_tiles"
    else:
        code.let("band_start", f"tile // ({_BAND} * column_tiles) * {_BAND}")
        code.let("band_rows", f"pl.min({_BAND}, row_tiles - band_start)")
        code.let("in_band", "tile - band_start * column_tiles")
        row_tile, column_tile = "band_start + in_band % band_rows", "in_band // band_rows"
    work.enter_tile(code, "row", row_tile, "row_step")
    work.enter_tile(code, "column", column_tile, "column_step")


def write_work_count(module: Module, code: Code) -> None:
    grain = chip.FRACTAL_ROWS if module.plan.design.products else 1
    if _owns_whole_rows(module):
        code.let("row_step", f"even_step(row_count, TILE_M, {grain}, batch_count, cores)")
        code.let("works", "batch_count * ceil_div(row_count, row_step)")
        return
    code.let("row_step", f"even_step(row_count, TILE_M, {grain}, 1, 1)")
    code.let("strips", "batch_count * ceil_div(row_count, row_step)")
    code.let("column_step", "even_step(column_count, TILE_N, LANES, strips, cores)")
    code.let("works", "strips * ceil_div(column_count, column_step)")
