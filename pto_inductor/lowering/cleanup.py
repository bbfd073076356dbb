"""Removes the copies that tracing leaves in an ATen graph, and that neither a kernel nor ATen needs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.nodes import has_effect, owner_of
from pto_inductor.lowering.scores import simplify_scores
from pto_inductor.lowering.signed_codes import restore_signed_codes
from pto_inductor.lowering.writes import write_in_place
from pto_inductor.torch_private import is_contiguous_or_false, run_with_rng_state, statically_known_true

aten = torch.ops.aten
# Autocast casts a tensor anew for each use, and each layer of a cache counts its positions anew.
_REPEATED = (aten._to_copy.default, torch.ops.prims.convert_element_type.default, aten.arange.default)
_EMPTY = (
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.new_empty.default,
)


def clean_up(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        _skip_empty_parts(node)
    simplify_scores(graph)
    restore_signed_codes(graph)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))
    returned = {owner_of(node) for node in graph.output_node().all_input_nodes}
    earlier: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if _is_clone(node) and _is_needless_clone(node, returned):
            if node in returned:
                returned.add(owner_of(node.all_input_nodes[0]))
            _replace(node, node.all_input_nodes[0])
        elif node.target in _REPEATED and node not in returned:
            key = node.target, node.args, tuple(node.kwargs.items()), node.meta["val"].dtype  # since 8 == 8.0
            first = earlier.setdefault(key, node)
            if first is not node:
                _replace(node, first)
        elif node.target is run_with_rng_state and "val" not in node.meta:
            _describe_replayed_draw(node)
        elif "_all_bases" in node.kwargs:
            _mutate_in_place(node, returned)
    write_in_place(graph)


def _replace(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _layout(node: fx.Node) -> list[Any] | None:
    """Sizes, strides and offset, in a form that compares without adding a guard."""
    tensor = node.meta["val"]
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    return [str(each) for each in (*tensor.shape, *tensor.stride(), tensor.storage_offset())]


def _skip_empty_parts(cat: fx.Node) -> None:
    """A cache that is still empty is joined to the first keys, which only copies them."""
    result = cat.meta["val"]
    given: Any = cat.args[0]
    parts = [part for part in given if not statically_known_true(part.meta["val"].numel() == 0)]
    if len(parts) == 1 and parts[0].meta["val"].dtype == result.dtype and is_contiguous_or_false(result):
        cat.target, cat.args, cat.kwargs = (
            aten.clone.default,
            (parts[0],),
            {"memory_format": torch.contiguous_format},
        )


def _describe_replayed_draw(node: fx.Node) -> None:
    """Checkpointing draws a dropout mask again, by a node that comes without its sizes."""
    if node.args[1] is aten.bernoulli.p:
        node.meta["val"] = node.all_input_nodes[-1].meta["val"]


def _is_clone(node: fx.Node) -> bool:
    """A rotary table is scaled, nearly always by 1."""
    if node.target is aten.mul.Tensor and isinstance(node.args[1], int | float) and node.args[1] == 1:
        return node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype
    return node.target is aten.clone.default


def _is_needless_clone(clone: fx.Node, returned: set[fx.Node]) -> bool:
    """Dropout leaves such clones outside training."""
    source = clone.all_input_nodes[0]
    base = owner_of(source)
    if base.op != "call_function" or has_effect(base) or (clone in returned and base in returned):
        return False
    same_memory = str(base.meta["val"].numel()) == str(clone.meta["val"].numel())
    return same_memory and _layout(source) is not None and _layout(source) == _layout(clone)


def _mutate_in_place(call: fx.Node, returned: set[fx.Node]) -> None:
    """A custom op, such as a kernel's launch, gets copies of what it mutates. Some tensors can do without."""
    bases: Any = call.kwargs["_all_bases"]
    others: list[fx.Node] = []
    fx.map_arg({name: value for name, value in call.kwargs.items() if name != "_all_bases"}, others.append)
    is_returned = call in returned or not returned.isdisjoint(call.users)

    def needs_copy(base: fx.Node) -> bool:
        readers = base.users.keys() - {call}
        if base in others or base.target in _EMPTY:
            return base in others or bool(readers)
        write_backs = [each for each in readers if each.target is aten.copy_.default and each.args[0] is base]
        is_updated = len(readers) == len(write_backs) == 1 and write_backs[0].args[1] in call.users
        return base.op != "placeholder" or not is_updated or is_returned

    copied = tuple(index for index, base in enumerate(bases) if needs_copy(base))
    call.update_kwarg("_only_clone_these_bases", copied)
