"""The design of a row group: matmuls on the cube, then pointwise ops and row reductions.

A row that fits one tile is finished by one routine. A wider one takes several passes over its tiles, with
the reductions running from tile to tile. A later pass reads the matmul's result again from the workspace,
or with on-chip handoff, computes it again.
"""

from __future__ import annotations

import dataclasses
import math

from pto_inductor import chip
from pto_inductor.ir.types import DType, Space
from pto_inductor.lowering.expr import COLUMN, Expr, apply, const, postorder, substitute
from pto_inductor.lowering.groups import Output, Prologue, RowGroup
from pto_inductor.scheduler.design import (
    DTYPES,
    Buffer,
    Design,
    Factor,
    Style,
    elements_per_block,
    loaded_operands,
    needs_turning,
)
from pto_inductor.scheduler.primitives import LOWEST, is_shifted_by_max
from pto_inductor.scheduler.routines import REDUCTIONS, Frame, Tile, Varies, sweeps
from pto_inductor.scheduler.sizes import Sizes, has_reductions, matmuls
from pto_inductor.scheduler.symbols import TILE_K, TILE_M, TILE_N, FloorDiv, Size, round_up


def design_rows(group: RowGroup, sizes: Sizes, style: Style) -> Design:
    products = matmuls(group)
    design = Design(group, style, stages=2 if products else 1)
    frame, rows = _frame(design, group, bool(products))
    if group.prologue:
        _prologue(design, group.prologue, rows, sizes.depths[0])
    leaves = {}
    for number, node in enumerate(products):
        name = "product" if len(products) == 1 else f"product_{number}"
        left, right = Factor(f"{name}_left_l1", node.detail[0]), Factor(f"{name}_right_l1", node.detail[1])
        left = Factor("prepared_l1", resident=True) if group.prologue else left
        design.product(name, left, right, rows, frame.column_span, TILE_K, DTYPES[node.detail[0].dtype])
        leaves[node] = design.hand_to_vector(name, 0, frame, (rows, frame.column_span))

    values = design.bind((output.value for output in group.outputs), frame, leaves)
    one_routine = style.single_tile or not has_reductions(group)
    # On a CPU, writing over the product halves what a tile needs of the cache.
    in_place = (
        one_routine and design.on_chip and not (style.for_chip or style.preload or style.vector == "tile")
    )
    last = _last_whole_fp32(group, values) if in_place and leaves else None
    stores = {}
    for output, value in zip(group.outputs, values, strict=True):
        varies = Varies.BY_ROW if output.per_row else Varies.BY_BOTH
        if output is last:
            tile = next(iter(leaves.values()))
            design.buffers[tile.name] = dataclasses.replace(design.buffers[tile.name], locked=True)
        else:
            tile = design.moving_tile(f"{output.name}_ub", frame.shape(varies), varies, DTYPES[output.dtype])
        design.output_tiles[output.name], stores[tile] = tile.name, value
    if one_routine:
        spare = list(leaves.values()) if design.may_overwrite_handoffs else []
        design.routine("compute", "Computes one tile of the results.", frame, stores, spare)
    else:
        _stream(design, frame, stores)
    return design


def _prologue(design: Design, prologue: Prologue, rows: Size, depth: int) -> None:
    """The vector cores compute the left factor in strips of rows, and it stays in L1 for a row of tiles."""
    dtype = DTYPES[prologue.result.dtype]
    turned = [operand for operand in loaded_operands([prologue.value]) if needs_turning(operand, False)]
    strip = max(chip.FRACTAL_ROWS, elements_per_block(turned))
    strip_size = design.define("STRIP", strip, "rows of the left factor that are computed at a time")
    span = design.define("DEPTH", depth, "of the matmuls, padded")
    frame = Frame(False, strip_size, span, "strip_rows", "depth", "strip_start", "0")
    design.add(Buffer("prepared_l1", Space.Mat, (round_up(rows, strip), span), dtype, locked=False))
    value = substitute(prologue.value, {Expr("size", detail=COLUMN): Expr("size", detail="depth")})
    stores = {design.stage_for_l1("prepared", frame, dtype): design.bind([value], frame, {})[0]}
    design.routine("prepare", "Computes a strip of the left factor.", frame, stores)


def _last_whole_fp32(group: RowGroup, values: list[Expr]) -> Output | None:
    """An fp32 output that is written in the last sweep, after which nothing reads the product."""
    tiles = {
        Tile(output.name, DTYPES[output.dtype], Varies.BY_ROW if output.per_row else Varies.BY_BOTH): output
        for output in group.outputs
    }
    last = sweeps(dict(zip(tiles, values, strict=True)))[-1]
    return next((tiles[tile] for tile in last.stores if tile.dtype is DType.FP32), None)


def _frame(design: Design, group: RowGroup, mixed: bool) -> tuple[Frame, Size]:
    """The vector cores' frame, and the physical rows of a block's tile."""
    operands = loaded_operands(output.value for output in group.outputs)
    row_align = elements_per_block(operand for operand in operands if needs_turning(operand, False))
    column_align = elements_per_block(operands)
    columns: Size = TILE_N
    if column_align > chip.FRACTAL_ROWS:
        columns = design.define("SPAN_N", round_up(TILE_N, column_align), "padded to 32 bytes")
    if mixed:
        half = round_up(FloorDiv(TILE_M, chip.VECTOR_CORES_PER_BLOCK), row_align)
        half = design.define("HALF_M", half, "each vector core's share")
        frame = Frame(False, half, columns, "core_rows", "columns", "core_start", "column_start")
        return frame, half * chip.VECTOR_CORES_PER_BLOCK
    rows = (
        design.define("SPAN_M", round_up(TILE_M, row_align), "padded to 32 bytes")
        if row_align > 1
        else TILE_M
    )
    return Frame(False, rows, columns, "rows", "columns", "row_start", "column_start"), rows


def _stream(design: Design, frame: Frame, stores: dict[Tile, Expr]) -> None:
    reductions = [node for node in postorder(stores.values()) if node.op in REDUCTIONS]
    online = {node: shift for node in reductions if (shift := _maximum_of_softmax(node))}
    running = {
        node: design.tile(f"running_{node.op.removeprefix('row_')}_{number}", frame, Varies.BY_ROW)
        for number, node in enumerate(reductions)
    }
    start = {running[node]: const(-math.inf if node.op == "row_max" else 0.0) for node in reductions}
    design.routine("clear", "", frame, start)

    finished: dict[Expr, Expr] = {}
    passes = sweeps(stores, alongside=online)
    design.passes = len(passes)
    for number, sweep in enumerate(passes):
        updates = {tile: substitute(stores[tile], finished) for tile in sweep.stores}
        for node in sweep.reductions:  # a maximum comes before the sum that it shifts
            so_far = running[node].value
            if node in online:
                maximum = running[online[node]]
                x = node.args[0].args[0].args[0]
                before, after = (
                    _shift(node, online[node], each) for each in (maximum.value, updates[maximum])
                )
                after = apply("maximum", after, LOWEST)  # a row may be all -inf so far
                part = apply("row_sum", apply("exp", substitute(x, finished) - after))
                updates[running[node]] = so_far * apply("exp", before - after) + part
            else:
                part = apply(node.op, substitute(node.args[0], finished))
                updates[running[node]] = apply("maximum" if node.op == "row_max" else "add", so_far, part)
        design.routine(
            f"pass_{number}", f"Pass {number + 1} of {len(passes)} over a row's tiles.", frame, updates
        )
        for node in sweep.reductions:
            finished[node] = running[node].value
            if node in online:  # the sum of a row that is all -inf is NaN, not 0
                maximum_value = running[online[node]].value
                finished[node] += maximum_value - maximum_value
    per_row = {
        tile: substitute(value, finished) for tile, value in stores.items() if tile.varies is Varies.BY_ROW
    }
    if per_row:
        design.routine("finish", "Computes the results that are one number per row.", frame, per_row)


def _maximum_of_softmax(node: Expr) -> Expr | None:
    """For `row_sum(exp(x - row_max(x)))`, that `row_max` node: the two can share a pass."""
    if node.op != "row_sum" or node.args[0].op != "exp":
        return None
    difference = node.args[0].args[0]
    if difference.op != "sub" or not is_shifted_by_max(difference):
        return None
    return next(each for each in reversed(postorder([difference.args[1]])) if each.op == "row_max")


def _shift(total: Expr, maximum: Expr, value: Expr) -> Expr:
    """What `total` subtracts inside its `exp`, with `value` as the maximum. A scale may stand between."""
    return substitute(total.args[0].args[0].args[1], {maximum: value})
