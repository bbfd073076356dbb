"""Puts writes back in place.

Tracing turns `cache[slots] = x` into a copy of the whole cache with those slots changed, and a write to a
view into that and a copy of each tensor that it is a view of. Where nothing reads the old contents any more,
the write goes to the tensor itself, and all those copies are dropped.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering import formulas
from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import (
    IN_PLACE,
    UNDECLARED_VIEWS,
    base_of,
    has_effect,
    is_alias,
    is_in_memory,
    is_size_query,
    op_name,
    owner_of,
)
from pto_inductor.torch_private import (
    enable_python_dispatcher,
    free_unbacked_symbols,
    is_contiguous_or_false,
    optimization_hint,
    statically_known_true,
)

aten = torch.ops.aten
_WRITES: dict[Any, Any] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
}
# Each gives its first argument with the part that this view shows replaced by its second.
_VIEW_OF: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def write_in_place(graph: fx.Graph) -> None:
    order = {node: position for position, node in enumerate(graph.nodes)}
    dropped: set[fx.Node] = set()
    for node in [each for each in order if each.target in (*_WRITES, *_VIEW_OF)]:
        if node in dropped:
            continue
        written = _written(node)
        versions = _versions(node)
        if versions and _is_old_content_dead(node, written, versions, order):
            _put_in_place(node, written, versions, order)
            dropped.update(versions)
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        _store_parts(cat)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))


def _store_parts(cat: fx.Node) -> None:
    """Has the kernels that compute the parts write them side by side. That takes no more launches."""
    parts: Any = cat.args[0]
    result = cat.meta["val"]
    if free_unbacked_symbols([result, *(part.meta["val"] for part in parts)]):
        return
    shapes = {tuple(map(optimization_hint, part.meta["val"].shape)) for part in parts}
    is_plain = all(
        each.layout == torch.strided
        and each.dim() == result.dim()
        and each.dtype == result.dtype
        and each.device == result.device
        for each in (part.meta["val"] for part in parts)
    )
    if not is_plain or (len(parts) == 2 and len(shapes) == 1):  # a kernel can compute two halves at once
        return
    if not is_contiguous_or_false(result) or result.dtype not in KERNEL_FLOATS:
        return
    if len(parts) < 2 or sum(not _is_computed_for(part, cat) for part in parts) > 1:
        return
    dim, insert = (*cat.args, cat.kwargs.get("dim", 0))[1] % result.dim(), Inserter(cat)
    lengths = [insert.size(part, dim) for part in parts]
    ends = list(
        itertools.accumulate(
            lengths, lambda a, b: a + b if type(a) is type(b) is int else insert(operator.add, a, b)
        )
    )
    shape = insert.shape(parts[0])
    shape[dim] = ends[-1]
    whole = insert(aten.empty.memory_format, shape, dtype=result.dtype, device=result.device)
    for part, start, end in zip(parts, (0, *ends), ends, strict=False):
        # The size of a part is taken as traced, since ATen's clamping of it would add a guard.
        place = insert(aten.alias.default, whole)
        place.target, place.args = aten.slice.Tensor, (whole, dim, start, end)
        first = start.meta["val"] if isinstance(start, fx.Node) else start
        with result.fake_mode:
            place.meta["val"] = whole.meta["val"].as_strided(
                part.meta["val"].shape, whole.meta["val"].stride(), first * whole.meta["val"].stride(dim)
            )
        insert(aten.copy_.default, place, part).meta[IN_PLACE] = True
    cat.replace_all_uses_with(whole)
    cat.graph.erase_node(cat)


def _is_computed_for(part: fx.Node, reader: fx.Node) -> bool:
    name = op_name(
        owner_of(part).all_input_nodes[0] if owner_of(part).target is operator.getitem else owner_of(part)
    )
    return _readers(part) == [reader] and (name in formulas.NAMES or name == "cat" or "norm" in name)


def _example(op: Any, first: torch.Tensor, args: Any, kwargs: Any) -> Any:
    rest, keywords = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
    with first.fake_mode, enable_python_dispatcher():  # type: ignore[attr-defined]
        return op(first, *rest, **keywords)


def _lie_alike(a: torch.Tensor, b: torch.Tensor, same_start: bool = True) -> bool:
    if a.dim() != b.dim() or a.dtype != b.dtype:
        return False
    pairs = [*zip(a.shape, b.shape, strict=True), *[(a.storage_offset(), b.storage_offset())] * same_start]
    long = (dim for dim, size in enumerate(a.shape) if not statically_known_true(size == 1))
    pairs += [(a.stride(dim), b.stride(dim)) for dim in long]
    return all(statically_known_true(x == y) for x, y in pairs)


def _written(write: fx.Node) -> list[fx.Node]:
    """What a write reads besides its target. Assigning to a slice is traced as a `copy` over the old one."""
    found: list[fx.Node] = []
    fx.map_arg((write.args[1:], write.kwargs), found.append)
    if (
        write.target in _VIEW_OF
        and found[0].target is aten.copy.default
        and torch.is_tensor(found[0].all_input_nodes[-1].meta["val"])
    ):
        found[0] = found[0].all_input_nodes[-1]
    return found


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_size_query(user)]


def _versions(write: fx.Node) -> dict[fx.Node, fx.Node]:
    """The write and the copies that put its result back, each with the tensor that it is a new version of."""
    target = write.all_input_nodes[0]
    versions, node, place = {write: target}, write, target.meta["val"]
    if place.layout != torch.strided or not is_in_memory(place):
        return {}
    last = write
    while len(readers := _readers(node)) == 1:
        (reader,) = readers
        if is_alias(reader) and torch.is_tensor(reader.meta["val"]) and reader.args[0] is node:
            try:
                place = _example(reader.target, place, reader.args[1:], reader.kwargs)
            except (RuntimeError, ValueError):  # only the copy can be viewed so
                break
        elif reader.target in _VIEW_OF and reader.args[1] is node and reader.args[0] is not node:
            whole = reader.all_input_nodes[0]
            part = _example(_VIEW_OF[reader.target], whole.meta["val"], reader.args[2:], reader.kwargs)
            if base_of(whole) is not base_of(target) or not _lie_alike(part, place):
                break
            versions[reader], place, last = whole, whole.meta["val"], reader
        else:
            break
        node = reader
    return versions if _lie_alike(last.meta["val"], versions[last].meta["val"], same_start=False) else {}


def _uses(tensor: fx.Node) -> Iterator[fx.Node]:
    """What reads a tensor's memory, through any view."""
    for reader in _readers(tensor):
        if (is_alias(reader) or reader.target in UNDECLARED_VIEWS) or (
            reader.op == "call_function" and owner_of(reader) is not reader
        ):
            yield from _uses(reader)
        else:
            yield reader


def _write_backs(tensor: fx.Node) -> list[fx.Node]:
    copies = (each for each in tensor.users if each.target is aten.copy_.default and each.args[0] is tensor)
    return [each for each in copies if IN_PLACE not in each.meta]


def _is_old_content_dead(
    write: fx.Node, written: list[fx.Node], versions: dict[fx.Node, fx.Node], order: dict[fx.Node, int]
) -> bool:
    base = owner_of(versions[write])
    write_backs = _write_backs(base)
    if base.op == "placeholder":
        # The caller sees the tensor, so it must be changed anyway, and not be taken for another result.
        escapes = (
            each.op == "output" or (has_effect(each) and IN_PLACE not in each.meta)
            for each in _uses(list(versions)[-1])
            if each not in write_backs
        )
        if not write_backs or any(escapes):
            return False
    elif base.op != "call_function" or not _is_fresh(base):
        return False
    if base is not base_of(versions[write]) or (
        base in map(owner_of, written) and not _changes_nothing(write, written)
    ):
        return False
    return all(each in versions or each in write_backs or order[each] < order[write] for each in _uses(base))


def _changes_nothing(write: fx.Node, written: list[fx.Node]) -> bool:
    """`x[1:] += 1` ends by assigning the slice to itself."""
    whole = write.all_input_nodes[0]
    if write.target not in _VIEW_OF or base_of(written[0]) is not base_of(whole):
        return False
    part = _example(_VIEW_OF[write.target], whole.meta["val"], write.args[2:], write.kwargs)
    return _lie_alike(part, written[0].meta["val"])


def _is_fresh(node: fx.Node) -> bool:
    """Only ATen's schemas are trusted to say that a result shares no memory."""
    op = node.all_input_nodes[0] if not hasattr(node.target, "namespace") and node.all_input_nodes else node
    return getattr(op.target, "namespace", None) == "aten" and not has_effect(op)


def _put_in_place(
    write: fx.Node, written: list[fx.Node], versions: dict[fx.Node, fx.Node], order: dict[fx.Node, int]
) -> None:
    base = base_of(versions[write])
    if not _changes_nothing(write, written):
        _insert_write(write, written, base, order)
    for version, tensor in reversed(versions.items()):
        version.replace_all_uses_with(tensor)
        version.graph.erase_node(version)
    _look_again(list(versions.values())[-1])
    for write_back in _write_backs(base):
        source = write_back.all_input_nodes[-1]
        if base_of(source) is base and _lie_alike(source.meta["val"], base.meta["val"]):
            write_back.replace_all_uses_with(base)
            write_back.graph.erase_node(write_back)


def _insert_write(write: fx.Node, written: list[fx.Node], base: fx.Node, order: dict[fx.Node, int]) -> None:
    earlier = (each for each in _uses(base) if order[each] < order[write])
    was_read = any(each.users and each.target is not aten.copy.default for each in earlier)
    insert = Inserter(write)
    if write.target in _VIEW_OF:
        part = insert(_VIEW_OF[write.target], write.args[0], *write.args[2:], **write.kwargs)
        done = insert(aten.copy_.default, part, written[0])
    else:
        done = insert(_WRITES[write.target], *write.args, **write.kwargs)
    adds = write.target is aten.index_add.default or (
        write.target is aten.index_put.default and any(write.args[3:])
    )
    done.meta[IN_PLACE] = base.op != "placeholder" or not (adds or was_read or write.kwargs)
    order.update(dict.fromkeys(insert.added, order[write]))


def _look_again(tensor: fx.Node) -> None:
    """Views of what was a copy now start where the tensor itself does."""
    for view in (each for each in tensor.users if is_alias(each) and each.args[0] is tensor):
        whole = tensor.meta["val"]
        is_pick = isinstance(whole, list | tuple)
        view.meta["val"] = (
            whole[view.args[1]] if is_pick else _example(view.target, whole, view.args[1:], view.kwargs)
        )
        _look_again(view)
