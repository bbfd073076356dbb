"""What the forward pass keeps for a backward pass that recomputes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import UNROUNDED, base_of, is_alias
from pto_inductor.scheduler.training.passes import SAVED_COPIES, is_backward

aten = torch.ops.aten


def as_saved(product: fx.Node, backward: Inserter, returned: Collection[fx.Node]) -> fx.Node:
    """Attention's output: the copy that the forward pass makes anyway, if that is in fp32."""
    moves = (aten.view.default, aten._unsafe_view.default, aten.transpose.int, aten.permute.default)
    if product.meta["val"].dtype.itemsize < 4:
        return _unrounded(product)
    path = [product]
    while True:
        users = [user for user in path[-1].users if user.target is not aten.sym_size.int]
        if len(users) != 1 or users[0].target not in (*moves, aten.clone.default, aten._to_copy.default):
            break
        was, becomes = path[-1].meta["val"], users[0].meta["val"]
        if not becomes.is_floating_point() or becomes.device != was.device or is_backward(users[0]):
            break
        if becomes.dtype.itemsize < was.dtype.itemsize:
            return _unrounded(product)
        if becomes.dtype != was.dtype:
            break
        path.append(users[0])
    while path[-1].target in moves:
        path.pop()
    out = path[-1]
    if out in returned:  # the caller may overwrite it, since in eager nothing saves it
        out = Inserter(out)(aten.clone.default, out)
        path[-1].append(out)
    for source, step in reversed(list(itertools.pairwise(path))):
        if step.target is aten.transpose.int:
            out = backward(step.target, out, *step.args[1:])
        elif step.target is aten.permute.default:
            order: Any = step.args[1]
            dims = [dim % len(order) for dim in order]
            out = backward(step.target, out, [dims.index(dim) for dim in range(len(dims))])
        elif step.target in moves:
            out = backward.view_as(out, source)
    return out


def _unrounded(product: fx.Node) -> fx.Node:
    """The output's sum is subtracted from terms of the same size, which would magnify a 16-bit rounding."""
    if known := next((user for user in product.users if UNROUNDED in user.meta), None):
        return known
    copy = Inserter(product)(aten._to_copy.default, product, dtype=torch.float32)
    copy.meta[UNROUNDED] = True
    product.append(copy)
    return copy


def copy_into_backward(
    graph: fx.Graph, recomputed: set[fx.Node], exposed: Collection[fx.Node]
) -> list[fx.Node]:
    """Gives the backward pass its own copy of each recomputed node, and of autograd's aliases of one.

    The caller may overwrite the `exposed` tensors in between, so both passes read a snapshot of those.
    Returns the copies.
    """
    copies: dict[fx.Node, fx.Node] = {}
    snapshots: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if node in recomputed and node not in copies:
            for source in node.all_input_nodes if not is_alias(node) else ():
                if base_of(source) in exposed and torch.is_tensor(source.meta.get("val")):
                    node.replace_input_with(source, snapshot(source))
            copies[node] = graph.node_copy(node, copy)
            copies[node].meta["partitioner_tag"] = "is_backward"
            for tag in ("recompute", "ac_graph_id"):
                copies[node].meta.pop(tag, None)
        return copies.get(node, node)

    def snapshot(source: fx.Node) -> fx.Node:
        if source not in snapshots:
            first = min(
                user
                for user in source.users
                if not is_backward(user) and torch.is_tensor(user.meta.get("val"))
            )
            snapshots[source] = _compact_clone(source, Inserter(first))
            recomputed.update([snapshots[source]] if is_alias(snapshots[source]) else [])
        return snapshots[source]

    for node in list(graph.nodes):
        if not is_backward(node):
            if node.target in SAVED_COPIES and node.all_input_nodes[0] in recomputed:
                recomputed.add(node)
        elif node.op == "call_function" and node.target is not aten.sym_size.int:
            with graph.inserting_before(node):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), copy)
    for source, clone in snapshots.items():  # a gradient reads the mask that it was made with
        source.replace_all_uses_with(clone, lambda user: is_backward(user) and not is_alias(user))
    return list(copies.values())


def copy_for_readers(shared: Collection[fx.Node], readers: Collection[fx.Node]) -> None:
    """Gives each reader its own copy of the `shared` nodes, so that no kernel stores one for another."""
    for reader in sorted(readers):
        with reader.graph.inserting_before(reader):
            copy = functools.partial(_private_copy, shared, {})
            reader.args, reader.kwargs = fx.map_arg((reader.args, reader.kwargs), copy)


def _private_copy(shared: Collection[fx.Node], copies: dict[fx.Node, fx.Node], node: fx.Node) -> fx.Node:
    if node in shared and node not in copies:
        copy = copies[node] = node.graph.node_copy(node, functools.partial(_private_copy, shared, copies))
        if node.target is aten._to_copy.default:  # casts of one node would be merged again
            copy.update_arg(0, Inserter(copy)(aten.alias.default, copy.args[0]))
    return copies.get(node, node)


def _compact_clone(source: fx.Node, insert: Inserter) -> fx.Node:
    """What is broadcast is copied once."""
    compact = source
    for dim, step in enumerate(source.meta["val"].stride()):
        if isinstance(step, int) and step == 0:
            compact = insert(aten.slice.Tensor, compact, dim, 0, 1)
    clone = insert(aten.clone.default, compact)
    return clone if compact is source else insert(aten.expand.default, clone, insert.shape(source))
