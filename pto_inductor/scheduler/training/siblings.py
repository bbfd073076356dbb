"""Has one kernel compute several reductions of the same rows, so that those rows are not stored.

A kernel grows backwards from one result, and stores on its way whatever later ops read. So the last reduction
is made to depend on the others, by a choice that always goes one way and that no kernel spells, and their
readers are moved behind it.
"""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import has_effect
from pto_inductor.scheduler.training.tensors import alike, has_rows, width

aten = torch.ops.aten


def gather(reductions: Collection[fx.Node]) -> None:
    by_rows = sorted(each for each in reductions if _is_by_rows(each, each.all_input_nodes[0]))
    if len(by_rows) < 2:
        return
    first, *_, last = by_rows
    rows, insert = last.all_input_nodes[0], Inserter(last)
    for other in reversed(by_rows[:-1]):
        if _is_by_rows(other, rows) and other not in _ancestors(last, first):
            result = insert.cast(_result(other), rows.meta["val"].dtype)
            always = insert(aten.full.default, [], True, dtype=torch.bool, device=rows.meta["val"].device)
            per_row = insert.reshape(result, [*insert.shape(rows)[:-1], 1])
            last.update_arg(0, insert(aten.where.self, always, last.args[0], per_row))

    _move_readers_behind(by_rows)


def _move_readers_behind(reductions: list[fx.Node]) -> None:
    node, *_, last = reductions
    needed, follows, later = _ancestors(last, node), set(reductions), []
    while (node := node.next) is not last:
        if not follows.isdisjoint(node.all_input_nodes):
            follows.add(node)
            later += [node] * (node not in needed)
    if not any(map(has_effect, later)):
        for node in reversed(later):
            _result(last).append(node)


def _result(reduction: fx.Node) -> fx.Node:
    """The first that is read, if it has several."""
    return min((user for user in reduction.users if user.target is operator.getitem), default=reduction)


def _is_by_rows(reduction: fx.Node, rows: fx.Node) -> bool:
    result = _result(reduction).meta["val"]
    if not has_rows(rows) or not torch.is_tensor(result):
        return False
    return alike(result.numel() * width(rows), rows.meta["val"].numel())


def _ancestors(node: fx.Node, earliest: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    waiting = [node]
    while waiting:
        sources = {each for each in waiting.pop().all_input_nodes if each >= earliest} - found
        found |= sources
        waiting += sources
    return found
