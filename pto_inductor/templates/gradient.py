"""The template of attention's backward pass: recompute, differentiate, and multiply out."""

from __future__ import annotations

from pto_inductor.ir.types import DType
from pto_inductor.lowering.groups import QUERY_GRADIENT, VALUE_GRADIENT, Order
from pto_inductor.scheduler.gradient import GRADIENT_PRODUCTS
from pto_inductor.templates import handoffs, work
from pto_inductor.templates.code import Code
from pto_inductor.templates.module import COLUMNS, ROWS, Axis, Module, Stage, whole
from pto_inductor.templates.pipeline import Loops

_CORE_COLUMNS = Axis("column_count", "core_start", "core_columns")


def write_stages(module: Module) -> list[Stage]:
    return [
        Stage("recompute", "The scores again, and the gradient of the weights.", _recompute(module)),
        Stage("differentiate", "Each vector core takes half of the keys.", _differentiate(module)),
        Stage("propagate", "Adds one tile's share to each gradient.", _propagate(module)),
    ]


def _handed(module: Module, to_vector: bool) -> list[str]:
    return [name for name, handoff in module.plan.design.handoffs.items() if handoff.to_vector == to_vector]


def _recompute(module: Module) -> Code:
    code = Code()
    for name in _handed(module, to_vector=True):
        depth = whole("depth" if name == "scores" else "width")
        module.multiply(code, module.plan.design.products[name], ROWS, COLUMNS, depth)
        handoffs.send_to_vector(module, code, name, along_n=True)
    return code


def _differentiate(module: Module) -> Code:
    code = Code()
    routine = module.plan.design.routines["differentiate"]
    handoffs.take_slots(module, code, 1)
    handoffs.share(module, code, "column", along_n=True)
    with code.block("if core_columns > 0"):
        for name in _handed(module, to_vector=True):
            handoffs.receive_on_vector(module, code, name, routine.frame, along_n=True)
        module.load_inputs(code, "differentiate", ROWS, _CORE_COLUMNS)
        results = _handed(module, to_vector=False)
        for name in results:
            handoffs.open_to_cube(module, code, name)
        module.run(code, "differentiate")
        for name, tile in zip(results, routine.stores, strict=True):
            handoffs.send_to_cube(module, code, name, tile, routine.frame)
    return code


def _propagate(module: Module) -> Code:
    code, design = Code(), module.plan.design
    for name in _handed(module, to_vector=False):
        handoffs.receive_on_cube(module, code, name, "rows", "columns")
    for output in design.group.outputs:
        product = design.products[GRADIENT_PRODUCTS[output.value]]
        lines = ROWS if output.value is QUERY_GRADIENT else COLUMNS
        head = whole("width" if output.value is VALUE_GRADIENT else "depth")
        tensor, _, offsets = module.access(output.name, DType.FP32, Order.ROW_MAJOR, lines, head)
        code.line()
        if output.value is QUERY_GRADIENT:
            module.multiply(code, product, ROWS, head, COLUMNS)
            with code.block("if step == 0"):
                code.line(
                    "pl.system.bar_fix()  # the last tile of keys adds first, so that every run is alike"
                )
            code.call("pl.store", tensor, f"{product.name}_acc", offsets, "atomic=pl.AtomicType.AtomicAdd")
        else:
            module.multiply(code, product, COLUMNS, head, ROWS, first=["step == 0"])
            with code.block("if step == steps - 1"):
                code.call("pl.store", tensor, f"{product.name}_acc", offsets)
    return code


def write_loops(module: Module) -> Loops:
    loops = Loops(start="first_work", stop="end_work", stride="1")
    work.count_tiles(loops.before, "column", "TILE_N")
    loops.before.let("first_work", "block * works // blocks * column_tiles")
    loops.before.let("end_work", "(block + 1) * works // blocks * column_tiles")
    work.split_batch(module, loops.per_work, "work // column_tiles")
    work.enter_tile(loops.per_work, "column", "work % column_tiles", "TILE_N")
    loops.per_step = work.stream(module, loops.per_work, "row", "TILE_M", to_and_fro=True)
    return loops


def write_work_count(module: Module, code: Code) -> None:
    code.let("works", "batch_count")
