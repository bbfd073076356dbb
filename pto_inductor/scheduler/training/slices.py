"""Joins the gradients of a tensor's two halves, as a rotary embedding has them, without padding each."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.scheduler.training import layouts
from pto_inductor.scheduler.training.tensors import alike, is_dense, same_shape

aten = torch.ops.aten


def join_gradients(graph: fx.Graph) -> None:
    for padded in graph.find_nodes(op="call_function", target=aten.slice_backward.default):
        if same_shape(padded, padded.all_input_nodes[0]):  # with dynamic sizes, even `x[:]` is a slice
            insert = Inserter(padded)
            insert.replace_anchor(
                insert(aten.clone.default, padded.args[0], memory_format=torch.contiguous_format)
            )
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = _terms(total)
        if sum(map(_is_padded, terms)) == 1:  # autograd may have added another gradient to the first half's
            terms = [each for term in terms for each in (len(term.users) == 1 and _terms(term)) or [term]]
        for first, second in itertools.permutations(filter(_is_padded, terms), 2):
            if _are_end_to_end(first, second):
                insert = Inserter(total)
                joined = insert(aten.cat.default, [first.args[0], second.args[0]], first.args[2])
                terms.remove(first)
                terms.remove(second)
                for other in terms:
                    joined = insert(aten.add.Tensor, other, joined)
                layouts.replace(total, joined)
                break


def _terms(node: fx.Node) -> list[fx.Node]:
    """Of a sum of two tensors of its own shape and type."""
    terms: Any = node.args
    if node.target is not aten.add.Tensor or node.kwargs or not all(map(is_dense, terms)):
        return []
    dtype = node.meta["val"].dtype
    return list(terms) if all(same_shape(x, node) and x.meta["val"].dtype == dtype for x in terms) else []


def _is_padded(node: fx.Node) -> bool:
    return node.target is aten.slice_backward.default and alike(node.args[5], 1)


def _are_end_to_end(first: Any, second: Any) -> bool:
    whole = first.meta["val"]
    dim = first.args[2] % whole.dim()
    if dim != second.args[2] % whole.dim():
        return False
    before, after = (each.args[0].meta["val"].shape[dim] for each in (first, second))
    return (
        alike(first.args[3], 0) and alike(second.args[3], before) and alike(before + after, whole.shape[dim])
    )
