"""The design of attention: scores, online softmax, values, and the running output.

Everything is transposed, so that lanes are queries: `Sᵀ = K·Qᵀ` and `Oᵀ = Vᵀ·Pᵀ`. Maxima, sums and
corrections are then plain elementwise ops, and both matmuls split between the vector cores in the same way.
"""

from __future__ import annotations

import dataclasses
import math

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import COLUMN, Expr, apply, const, where
from pto_inductor.lowering.groups import PRODUCT, ROW_MAX, ROW_SUM, AttentionGroup
from pto_inductor.scheduler.bounds import live_range, without_masks
from pto_inductor.scheduler.design import DTYPES, Design, Factor, Style, elements_per_block, loaded_operands
from pto_inductor.scheduler.primitives import LOWEST, to_primitives
from pto_inductor.scheduler.routines import Frame, Tile, Varies
from pto_inductor.scheduler.sizes import Sizes
from pto_inductor.scheduler.symbols import TILE_K, TILE_M, TILE_N, Size, ceil_div, round_up, symbol


def split_spans(design: Design, split: Size, other: Size, align: int) -> tuple[Size, Size]:
    """The physical extents of a vector core's half of the axis `split`, and of the whole axis `other`."""
    align = max(align, chip.FRACTAL_ROWS)
    half = round_up(ceil_div(split, design.style.sharers), align)
    half = design.define(str(split).replace("TILE", "HALF"), half, "each vector core's share")
    if align > chip.FRACTAL_ROWS:
        other = design.define(
            str(other).replace("TILE", "SPAN"), round_up(other, align), "padded to 32 bytes"
        )
    return half, other


def design_attention(group: AttentionGroup, sizes: Sizes, style: Style) -> Design:
    design = Design(group, style, stages=4)
    query, key, value = group.operands[:3]
    dtype = DTYPES[query.dtype]
    align = elements_per_block(loaded_operands([group.scores, group.weight_scale]))
    half, keys = split_spans(design, TILE_M, TILE_N, align)
    queries = half * style.sharers
    width = design.define("WIDTH", sizes.width, "of the values, padded")
    score_frame = Frame(True, half, keys, "core_rows", "columns", "core_start", "column_start")
    output_frame = dataclasses.replace(score_frame, column_span=width, columns="width")

    query_factor = Factor(f"{query.name}_l1", query, transposed=True, resident=style.single_tile)
    design.product("scores", Factor(f"{key.name}_l1", key), query_factor, keys, queries, TILE_K, dtype)
    scores = design.hand_to_vector("scores", 0, score_frame, (keys, queries))
    weights = design.hand_to_cube("weights", 1, score_frame, dtype, over=scores)
    value_factor = Factor(f"{value.name}_l1", value, transposed=True)
    design.product("partial", value_factor, Factor("weights_l1"), width, queries, keys, dtype)
    partial = design.hand_to_vector("partial", 2, output_frame, (width, queries))
    total = design.tile("total", output_frame, Varies.BY_BOTH)

    versions = {"weigh": group.scores}
    if group.softmax and style.for_chip:  # there the vector cores have no time to spare
        unmasked, design.unmasked_when = without_masks(group.scores)
        versions |= {"weigh_unmasked": unmasked} if design.unmasked_when else {}
    leaves = {Expr("matmul", detail=(query, key)): scores}
    scale, *bound = design.bind([group.weight_scale or const(1.0), *versions.values()], score_frame, leaves)
    spare = [scores] if design.may_overwrite_handoffs else []
    if group.softmax:
        design.live = live_range(group.scores, COLUMN, symbol("row_start"), symbol("rows"))
        for name, modified in zip(versions, bound, strict=True):
            state = _softmax(design, name, score_frame, modified, scale, weights, spare)
        results = _normalise(design, group, output_frame, total, partial, state)
    else:
        summary = "Turns a tile of scores into weights."
        design.routine("weigh", summary, score_frame, {weights: to_primitives([bound[0] * scale])[0]}, spare)
        design.routine("clear_output", "Starts the running output at 0.", output_frame, {total: const(0.0)})
        summary = "Adds one tile's product to the running output."
        design.routine("accumulate", summary, output_frame, {total: total.value + partial.value}, [total])
        results = {PRODUCT: total.value}
    _finish(design, group, output_frame, total, results)
    return design


def _softmax(
    design: Design, name: str, frame: Frame, scores: Expr, scale: Expr, weights: Tile, spare: list[Tile]
) -> dict[str, Tile]:
    """Returns what the last stage needs of this one. It lags, so those tiles rotate."""
    running_max = design.tile("running_max", frame, Varies.BY_ROW)
    # Starting from the lowest finite number keeps `-inf - -inf` out of rows that are masked so far.
    design.routine("clear_max", "", frame, {running_max: const(LOWEST)})
    new_max = apply("maximum", running_max.value, apply("row_max", scores))
    unscaled = apply("exp", scores - new_max)
    passed = {"correction": apply("exp", running_max.value - new_max), "tile_sum": apply("row_sum", unscaled)}
    if any(output.value is ROW_MAX for output in design.group.outputs):
        passed["max_so_far"] = new_max
    slots = design.style.preload + 1
    state = {each: design.tile(each, frame, Varies.BY_ROW, slots=slots) for each in passed}
    stores = {weights: unscaled * scale, running_max: new_max} | {
        state[name]: passed[name] for name in passed
    }
    lowered = dict(zip(stores, to_primitives(stores.values()), strict=True))
    summary = "Online softmax: one tile's weights, and the correction that its maximum causes."
    design.routine(name, summary, frame, lowered, spare, bounded=scale is const(1.0))
    return state


def _normalise(
    design: Design, group: AttentionGroup, frame: Frame, total: Tile, partial: Tile, state: dict[str, Tile]
) -> dict[Expr, Expr]:
    running_sum = design.tile("running_sum", frame, Varies.BY_ROW)
    design.routine(
        "clear_output", "Starts the running output at 0.", frame, {total: const(0.0), running_sum: const(0.0)}
    )
    correction = state["correction"].value
    stores = {
        total: total.value * correction + partial.value,
        running_sum: running_sum.value * correction + state["tile_sum"].value,
    }
    design.routine(
        "accumulate", "Rescales the running output and adds one tile's product.", frame, stores, [total]
    )
    # The sum is at least 1, unless the whole row is masked.
    divisor = apply("maximum", running_sum.value, 0.5) if group.zero_masked_rows else running_sum.value
    results = {PRODUCT: total.value * (1.0 / divisor), ROW_SUM: running_sum.value}
    if "max_so_far" in state:
        results[ROW_MAX] = where(apply("eq", running_sum.value, 0.0), -math.inf, state["max_so_far"].value)
    return results


def _finish(
    design: Design, group: AttentionGroup, frame: Frame, total: Tile, results: dict[Expr, Expr]
) -> None:
    stores = {}
    for output in group.outputs:
        name, dtype = f"{output.name}_ub", DTYPES[output.dtype]
        design.output_tiles[output.name] = name
        if output.per_row:
            tile = design.moving_tile(name, frame.shape(Varies.BY_ROW), Varies.BY_ROW, dtype)
        else:
            design.moving_tile(name, (frame.row_span, frame.column_span), Varies.BY_BOTH, dtype)
            tile = (
                total
                if dtype is DType.FP32
                else design.tile(f"{output.name}_turned", frame, Varies.BY_BOTH, dtype)
            )
        if results[output.value] is not tile.value:
            stores[tile] = results[output.value]
    if stores:
        design.routine("finish", "Turns the running output into the result.", frame, stores, [total])
