"""Has the backward pass of a loss compute its logits again, or work from those that are stored anyway.

A loss is any function of the logits, row by row, that holds a softmax and of which only reductions are read.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from pto_inductor.lowering.nodes import base_of, op_name
from pto_inductor.lowering.scores import keeps_rows
from pto_inductor.scheduler.training import labels, row_sums, saving, siblings, softmaxes
from pto_inductor.scheduler.training.passes import (
    SAVED_COPIES,
    Passes,
    drop_unread,
    is_backward,
    is_compared_later,
    readers_of,
    with_aliases,
)
from pto_inductor.scheduler.training.planes import Plane, find_planes, plane_around
from pto_inductor.scheduler.training.tensors import MATMULS, elements, is_elementwise

aten = torch.ops.aten
MOST_MATMULS = 2  # a student's and a teacher's. With more it is a residual stream


def recompute(passes: Passes, in_attention: Collection[fx.Node]) -> None:
    for plane in [each for each in find_planes(passes, in_attention) if _is_loss(each)]:
        labels.compare_in_place_of_scattering(plane)
        for each in plane.reductions:
            if op_name(each) in ("sum", "mean"):
                row_sums.sum_rows_first(each)
        reader, untrained = _spell_out(plane)
        drop_unread(passes.graph)
        _recompute(plane_around(reader, passes, in_attention), untrained, passes)


def _recompute(plane: Plane, untrained: set[fx.Node], passes: Passes) -> None:
    matmuls = [each for each in _trained(plane) if not passes.reads_overwritten(each)]
    stored = plane.stored - passes.unwatched
    steps = {*plane.steps, *untrained, *matmuls, *_from_statistics(plane)} - stored
    steps = {each for each in steps if not is_compared_later(each)}
    views = {each for each in with_aliases(steps) if not is_backward(each)}
    # A snapshot of the logits would take as much room as all this saves. Autograd notices a write instead.
    watched = (plane.leaves | stored) - passes.unwatched
    copies = saving.copy_into_backward(passes.graph, views, passes.exposed - watched - steps)
    siblings.gather(plane.reductions - untrained)

    count = max(map(elements, plane.steps))
    gradient = _steps_of_gradient(copies, count)
    readers = (each for step in gradient if elements(step) == count for each in readers_of(step))
    sums = {each for each in readers if each.target is aten.sum.dim_IntList}
    # A kernel computes again what comes from its own matmul, but not what comes from a teacher's logits.
    if len(plane.leaves) > 1 and any(each.target in MATMULS for each in copies):
        shared = set(with_aliases(gradient))
        saving.copy_for_readers(shared, {user for node in shared for user in node.users} - shared)
        drop_unread(passes.graph)
    siblings.gather(sums)


def _is_loss(plane: Plane) -> bool:
    if not plane.reductions or len(plane.matmuls) > MOST_MATMULS or plane.stored & plane.weights:
        return False
    return bool(_trained(plane)) or any(each.target is aten._log_softmax.default for each in plane.steps)


def _trained(plane: Plane) -> list[fx.Node]:
    """The matmul that gets a gradient. A kernel for that gradient has no room for a teacher's too."""
    return [
        matmul
        for matmul in sorted(plane.matmuls)
        if any(
            reader.target in MATMULS and is_backward(reader)
            for factor in matmul.all_input_nodes[-2:]
            for reader in readers_of(base_of(factor))
        )
    ][-1:]


def _spell_out(plane: Plane) -> tuple[fx.Node, set[fx.Node]]:
    """Softmaxes of the same logits share their statistics.

    Returns a node that reads the plane, and the statistics of logits that get no gradient, as a teacher's.
    The backward pass has to go over those rows anyway, so they are not saved.
    """
    known: dict[fx.Node, softmaxes.Statistics] = {}
    trained, reader = set(), plane.softmaxes[0]
    for softmax in plane.softmaxes:
        if softmax.target is not aten.exp.default:
            logits = _same_rows(softmax.all_input_nodes[0])
            if softmax.target is aten.logsumexp.default or softmaxes.gradients_of(softmax):
                trained.add(logits)
            known[logits] = softmaxes.spell_out(softmax, known.get(logits), labels.row_total)
            reader = known[logits].largest
    return reader, {each for logits in known.keys() - trained for each in known[logits]}


def _same_rows(node: fx.Node) -> fx.Node:
    """Skips reshapes, and casts that round nothing."""
    while keeps_rows(node) or node.target in SAVED_COPIES:
        source = node.all_input_nodes[0]
        if node.meta["val"].dtype not in (source.meta["val"].dtype, torch.float32):
            break
        node = source
    return node


def _from_statistics(plane: Plane) -> set[fx.Node]:
    """What follows from each row's maximum and sum alone. A kernel stores only so many results."""
    found = {each for each in plane.reductions if any(step in plane.steps for step in readers_of(each))}
    found |= {each for each in plane.reductions if each.all_input_nodes[0].target is aten.exp.default}
    statistics, waiting = set(found), list(found)
    while waiting:
        for reader in readers_of(waiting.pop()):
            is_own = is_elementwise(reader) and found.issuperset(map(base_of, reader.all_input_nodes))
            if is_own and not is_backward(reader) and reader not in found:
                found.add(reader)
                waiting.append(reader)
    return found - statistics


def _steps_of_gradient(copies: list[fx.Node], count: int) -> set[fx.Node]:
    """The steps of the backward pass around the `copies` that have the logits' `count` of elements.

    With them go the smaller steps that they are made from.
    """
    found: set[fx.Node] = set()
    waiting = list(copies)
    while waiting:
        node = waiting.pop()
        if node not in found and is_backward(node) and is_elementwise(node) and elements(node) <= count:
            found.add(node)
            waiting += map(base_of, node.all_input_nodes)
            waiting += readers_of(node) if elements(node) == count else ()
    return found
