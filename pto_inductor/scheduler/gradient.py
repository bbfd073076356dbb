"""The design of attention's backward pass.

A block owns whole batch entries. For each tile of keys it streams the queries: the gradients of the keys
and values add up in L0C, and the queries' adds up in global memory, always in the same order.
"""

from __future__ import annotations

import dataclasses

from pto_inductor.lowering.expr import ROW, Expr, postorder
from pto_inductor.lowering.groups import KEY_GRADIENT, QUERY_GRADIENT, VALUE_GRADIENT, AttentionGradientGroup
from pto_inductor.scheduler.attention import split_spans
from pto_inductor.scheduler.bounds import live_range
from pto_inductor.scheduler.design import DTYPES, Design, Factor, Style, elements_per_block, loaded_operands
from pto_inductor.scheduler.routines import Frame
from pto_inductor.scheduler.sizes import Sizes
from pto_inductor.scheduler.symbols import TILE_K, TILE_M, TILE_N, symbol

GRADIENT_PRODUCTS = {QUERY_GRADIENT: "d_query", KEY_GRADIENT: "d_key", VALUE_GRADIENT: "d_value"}


def design_gradient(group: AttentionGradientGroup, sizes: Sizes, style: Style) -> Design:
    design = Design(group, style, stages=3)
    design.live = live_range(group.scores, ROW, symbol("column_start"), symbol("columns"))
    query, key, value, d_output = group.operands[:4]
    dtype = DTYPES[query.dtype]
    wanted = {output.value for output in group.outputs}
    weights = group.weights if VALUE_GRADIENT in wanted else None
    gradient = group.gradient if wanted - {VALUE_GRADIENT} else None
    half, queries = split_spans(
        design, TILE_N, TILE_M, elements_per_block(loaded_operands([weights, gradient]))
    )
    keys = half * style.sharers
    width = design.define("WIDTH", sizes.width, "of the values, padded")
    frame = Frame(False, queries, half, "rows", "core_columns", "row_start", "core_start")

    used = postorder(root for root in (weights, gradient) if root)
    leaves = {}
    for name, left, right, depth in (("scores", query, key, TILE_K), ("d_weights", d_output, value, width)):
        if (node := Expr("matmul", detail=(left, right))) in used:
            turned = Factor(f"{right.name}_turned_l1", right, transposed=True, resident=True)
            design.product(name, Factor(f"{left.name}_l1", left), turned, queries, keys, depth, dtype)
            leaves[node] = design.hand_to_vector(name, 0, frame, (queries, keys))

    received = list(leaves.values())
    stores = {}
    if weights:
        stores[design.hand_to_cube("weights", 1, frame, dtype, received.pop(0), turns=[True])] = weights
        rows = Factor(f"{d_output.name}_again_l1", d_output)
        design.product("d_value", Factor("weights_turned_l1"), rows, keys, width, queries, dtype)
    if gradient:
        turns = [
            turned for turned, output in ((False, QUERY_GRADIENT), (True, KEY_GRADIENT)) if output in wanted
        ]
        stores[
            design.hand_to_cube("d_scores", 1, frame, dtype, received[-1] if received else None, turns)
        ] = gradient
    if KEY_GRADIENT in wanted:
        rows = Factor(f"{query.name}_again_l1", query)
        design.product("d_key", Factor("d_scores_turned_l1"), rows, keys, TILE_K, queries, dtype)
    if QUERY_GRADIENT in wanted:
        rows = Factor(f"{key.name}_l1", key, resident=True)
        design.product("d_query", Factor("d_scores_l1"), rows, queries, TILE_K, keys, dtype)
    for name in {"d_key_acc", "d_value_acc"} & set(design.buffers):  # they stay put from step to step
        design.buffers[name] = dataclasses.replace(design.buffers[name], may_double=False)

    bound = dict(zip(stores, design.bind(stores.values(), frame, leaves), strict=True))
    design.routine("differentiate", "One tile's weights, and the gradient of its scores.", frame, bound)
    return design
