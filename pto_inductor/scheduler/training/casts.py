"""Tidies the casts that autocast leaves before every matmul."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import base_of
from pto_inductor.scheduler.training.passes import Passes, is_backward
from pto_inductor.scheduler.training.tensors import CAST, RESHAPES, elements, is_float_cast, layout

aten = torch.ops.aten
_MOVES = (*RESHAPES, aten.clone.default, aten.transpose.int, aten.permute.default)


def narrow_before_repeating(passes: Passes) -> None:
    """A rounded tensor is stored. Grouped keys are rounded first, so that their repeats need not be."""
    for cast in _casts(passes):
        path = [cast.all_input_nodes[0]]
        if cast.meta["val"].itemsize >= path[0].meta["val"].itemsize:
            continue
        while path[-1].target in _MOVES:
            path.append(path[-1].all_input_nodes[0])
        *copied, repeats = path
        if (
            repeats.target is not aten.expand.default
            or not copied
            or copied[-1].target is not aten.clone.default
        ):
            continue
        if elements(repeats.all_input_nodes[0]) < elements(repeats):
            insert = Inserter(cast)
            moved = insert.cast(repeats.all_input_nodes[0], cast.meta["val"].dtype)
            for step in reversed(path):
                moved = insert(step.target, moved, *step.args[1:], **step.kwargs)
            if layout(moved.meta["val"]) == layout(cast.meta["val"]):
                cast.replace_all_uses_with(moved)


def drop_round_trips(passes: Passes) -> None:
    """`peft` widens an adapter's input to the type of its weights, and autocast narrows it again."""
    returned = set(map(base_of, passes.graph.output_node().all_input_nodes))
    barred = passes.exposed | passes.overwritten  # the cast is a snapshot of these
    for cast in passes.graph.find_nodes(op="call_function", target=CAST):
        wide = cast.all_input_nodes[0]
        if cast in returned or not (is_float_cast(cast) and is_float_cast(wide)):
            continue
        source = wide.all_input_nodes[0]
        is_exact = wide.meta["val"].dtype == torch.float32
        is_same = layout(source.meta["val"]) == layout(cast.meta["val"])
        if is_exact and is_same and (is_backward(source) or base_of(source) not in barred):
            cast.replace_all_uses_with(source)


def share(passes: Passes) -> None:
    """A tensor is cast anew for each matmul that reads it, and each of those would be saved."""
    known: dict[Any, fx.Node] = {}
    for cast in _casts(passes):
        region = cast.meta.get("ac_graph_id")  # a checkpoint's results are not to be saved
        first = known.setdefault((cast.args, tuple(cast.kwargs.items()), region), cast)
        if first is not cast:
            cast.replace_all_uses_with(first)


def _casts(passes: Passes) -> list[fx.Node]:
    """Of the forward pass. One that is returned has to be a tensor of its own."""
    returned = set(map(base_of, passes.graph.output_node().all_input_nodes))
    found = passes.graph.find_nodes(op="call_function", target=CAST)
    return [
        each
        for each in found
        if each.users and is_float_cast(each) and not is_backward(each) and each not in returned
    ]
