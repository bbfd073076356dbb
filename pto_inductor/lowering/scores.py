"""Rewrites attention whose scores have extra columns or a second matmul, so that one kernel can hold them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import is_alias, op_name
from pto_inductor.torch_private import is_contiguous_or_false, optimization_hint, statically_known_true

aten = torch.ops.aten
FEW_QUERIES = 8  # with no more, storing their scores costs less than copying the keys
_MATMULS = (aten.mm.default, aten.bmm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.clone.default)
_ALIASES = (aten.detach.default, aten.alias.default)
_CAST = aten._to_copy.default


class Joined(NamedTuple):
    """`first + ratio * second` is `product`, whose left factor holds the ratio."""

    first: fx.Node
    second: fx.Node
    ratio: float
    product: fx.Node


class ExtraColumns(NamedTuple):
    """A softmax of `cat(scores, extra)`, in either order, of which only the scores' columns are `kept`."""

    joined: fx.Node
    scores: fx.Node
    extra: fx.Node
    kept: fx.Node


def simplify_scores(graph: fx.Graph) -> None:
    for softmax in plain_softmaxes(graph):
        join_matmuls(softmax, _is_copy_cheap)
        _separate_extra_columns(softmax)


def plain_softmaxes(graph: fx.Graph) -> list[fx.Node]:
    """Those along the last dimension, of a type that kernels take."""
    found = ((node, node.meta["val"]) for node in graph.nodes if node.target in _SOFTMAXES)
    return [
        node
        for node, weights in found
        if weights.dtype in KERNEL_FLOATS
        and not statically_known_true(weights.numel() == 0)
        and node.args[1] in (-1, weights.dim() - 1)
    ]


def _readers(node: fx.Node) -> list[fx.Node]:
    """In a joint graph, autograd's alias of a result that it saves does not count."""
    return [
        user
        for user in node.users
        if user.target is not aten.sym_size.int and not (user.target in _ALIASES and _is_only_saved(user))
    ]


def _is_only_saved(alias: fx.Node) -> bool:
    return all(user.meta.get("partitioner_tag") == "is_backward" for user in alias.users)


def _alike(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def keeps_rows(node: fx.Node) -> bool:
    """Whether a node is its input again, in the same order and with rows as long."""
    if node.target not in (*_RESHAPES, _CAST):
        return False
    was, becomes = node.all_input_nodes[0].meta["val"], node.meta["val"]
    is_float = was.dtype in KERNEL_FLOATS and becomes.dtype in KERNEL_FLOATS and was.device == becomes.device
    return is_float and was.dim() > 0 and _alike(was.numel(), becomes.numel()) and _same_width(was, becomes)


def _same_width(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _alike(a.shape[-1], b.shape[-1])


def _only_reader(node: fx.Node, skip: Callable[[fx.Node], bool]) -> tuple[fx.Node, fx.Node | None]:
    """The last of the nodes to `skip` that follow `node` in one line, and its reader if it has just one."""
    while len(readers := _readers(node)) == 1 and skip(readers[0]):
        node = readers[0]
    return node, readers[0] if len(readers) == 1 else None


def _is_copy_cheap(matmul: fx.Node) -> bool:
    """A kernel can also add two products, and so reads a cache where it lies."""
    queries, keys = matmul.all_input_nodes[0], matmul.all_input_nodes[-1]
    while is_alias(keys) or keys.target in (*_RESHAPES, _CAST):
        keys = keys.all_input_nodes[0]
    rows, depth = map(optimization_hint, queries.meta["val"].shape[-2:])
    return rows > depth and op_name(keys) not in ("index", "index_select", "gather", "embedding")


def join_matmuls(softmax: fx.Node, is_wanted: Callable[[fx.Node], bool] = lambda _: True) -> list[Joined]:
    """`a @ b + c @ d` is one product of joined factors, which are far smaller than the scores."""
    count = softmax.meta["val"].numel()

    def is_scores(node: fx.Node) -> bool:
        value = node.meta.get("val")
        return torch.is_tensor(value) and _alike(value.numel(), count) and len(_readers(node)) == 1

    waiting, sums = [softmax], []
    while waiting:
        node = waiting.pop()
        sums += [node] * (node.target is aten.add.Tensor and not node.kwargs)
        if node.target not in _MATMULS:
            waiting += filter(is_scores, node.all_input_nodes)
    joined = []
    for total in reversed(sums):
        first, second = (_scaled_matmul(term) for term in total.args)
        if first and second and first[0] is not second[0] and is_wanted(first[0]) and is_wanted(second[0]):
            joined.append(_join(total, *first, *second))
    return [each for each in joined if each]


def without_scale(node: fx.Node, may_skip: Callable[[fx.Node], bool]) -> tuple[fx.Node, float]:
    """What a node is a constant multiple of, in any shape with the same rows, and that constant."""
    scale = 1.0
    while may_skip(node):
        number = node.args[1] if node.target in (aten.mul.Tensor, aten.div.Tensor) else None
        if isinstance(number, int | float) and number:
            scaled = scale * (number if node.target is aten.mul.Tensor else 1 / number)
            if not 0 < abs(scaled) < math.inf:
                break
            scale = scaled
        elif node.target is _CAST or not keeps_rows(node):
            break
        node = node.all_input_nodes[0]
    return node, scale


def _scaled_matmul(term: Any) -> tuple[fx.Node, float] | None:
    if not isinstance(term, fx.Node):
        return None
    node, scale = without_scale(term, lambda each: len(_readers(each)) == 1)
    return (node, scale) if node.target in _MATMULS and len(_readers(node)) == 1 else None


def _join(
    total: fx.Node, first: fx.Node, scale: float, second: fx.Node, second_scale: float
) -> Joined | None:
    x, y, result = (each.meta["val"] for each in (first, second, total))
    term = total.all_input_nodes[0]
    fits = str(x.shape) == str(y.shape) and x.dtype == y.dtype == result.dtype
    fits = fits and term.meta["val"].dim() == result.dim() and is_contiguous_or_false(result)
    if not fits or not _alike(x.numel(), result.numel()) or optimization_hint(x.shape[-2]) <= FEW_QUERIES:
        return None
    if abs(second_scale) > abs(scale):  # a factor is only ever made smaller, so it cannot overflow
        first, scale, second, second_scale = second, second_scale, first, scale
    insert = Inserter(total)
    (a, b), (c, d) = first.args, second.args
    if second_scale != scale:
        c = insert(aten.mul.Tensor, c, second_scale / scale)
    keys = insert(aten.cat.default, [insert(aten.transpose.int, each, -1, -2) for each in (b, d)], -1)
    product = insert(
        first.target, insert(aten.cat.default, [a, c], -1), insert(aten.transpose.int, keys, -1, -2)
    )
    joined = insert(aten.view.default, product, insert.shape(term))
    total.replace_all_uses_with(insert(aten.mul.Tensor, joined, scale) if scale != 1 else joined)
    total.graph.erase_node(total)
    return Joined(first, second, second_scale / scale, product)


def extra_columns(softmax: fx.Node) -> ExtraColumns | None:
    """Columns that only take part in the softmax, as attention sinks do."""
    joined = _before_steadying(softmax.all_input_nodes[0])
    _, kept = _only_reader(softmax, keeps_rows)
    if softmax.target is not aten._softmax.default or joined.target is not aten.cat.default or not kept:
        return None
    parts = _kept_and_extra(joined, kept)
    return ExtraColumns(joined, *parts, kept) if parts else None


class Beside:
    """The softmax in fp32. Its `weights` are `exp(x - max(x))` of the scores, times a number for each row."""

    def __init__(self, columns: ExtraColumns, insert: Inserter) -> None:
        dtype = columns.joined.meta["val"].dtype
        scores, self.extra = (
            insert.cast(insert.cast(each, dtype)) for each in (columns.scores, columns.extra)
        )
        is_single = _alike(self.extra.meta["val"].shape[-1], 1)
        self._as_one = self.extra if is_single else insert(aten.logsumexp.default, self.extra, [-1], True)
        self._largest = insert(aten.amax.default, scores, [-1], True)
        exponentials = insert(aten.exp.default, insert(aten.sub.Tensor, scores, self._largest))
        self._total = insert(aten.sum.dim_IntList, exponentials, [-1], True)
        self.weights = insert(
            aten.mul.Tensor, self._unless_masked(exponentials, insert), self.weight_of(self._largest, insert)
        )

    def weight_of(self, score: fx.Node, insert: Inserter) -> fx.Node:
        peak = insert(aten.maximum.default, self._largest, self._as_one)
        own, others, weight = (
            insert(aten.exp.default, insert(aten.sub.Tensor, each, peak))
            for each in (self._largest, self._as_one, score)
        )
        mass = insert(aten.mul.Tensor, own, self._unless_masked(self._total, insert))
        return insert(aten.div.Tensor, weight, insert(aten.add.Tensor, mass, others))

    def _unless_masked(self, node: fx.Node, insert: Inserter) -> fx.Node:
        return insert(aten.masked_fill.Scalar, node, insert(aten.eq.Scalar, self._largest, -math.inf), 0)


def _separate_extra_columns(softmax: fx.Node) -> None:
    columns = extra_columns(softmax)
    if not columns:
        return
    weights, product = _only_reader(columns.kept, keeps_rows)
    if not product or product.target not in _MATMULS or product.args[1] is weights:
        return
    node = weights
    while node is not columns.joined:  # a rounding that an fp32 result would show must stay
        if node.meta["val"].itemsize < product.meta["val"].itemsize:
            return
        node = node.all_input_nodes[0]
    insert = Inserter(product)
    own = insert.cast(Beside(columns, insert).weights, product.meta["val"].dtype)
    # Sizes are asked of tensors that stay, so that the old softmax is left with no reader.
    value = product.all_input_nodes[1]
    product.update_arg(0, insert.reshape(own, [*insert.shape(value)[:-2], -1, insert.size(value, -2)]))


def _before_steadying(node: fx.Node) -> fx.Node:
    """Skips casts to fp32, and the subtraction of each row's maximum, which a softmax does anyway."""
    if node.target is _CAST and keeps_rows(node) and node.meta["val"].dtype == torch.float32:
        return _before_steadying(node.all_input_nodes[0])
    if node.target is aten.sub.Tensor and not node.kwargs and len(node.all_input_nodes) == 2:
        scores, largest = node.all_input_nodes
        if largest.target is operator.getitem and largest.args[1] == 0:
            largest = largest.all_input_nodes[0]
        last = node.meta["val"].dim() - 1
        along_rows = [(scores, dim, True) for dim in (-1, last, [-1], [last])]
        if largest.target in (aten.amax.default, aten.max.dim) and largest.args in along_rows:
            return _before_steadying(scores)
    return node


def _has_columns(part: fx.Node) -> bool:
    return part.meta["val"].dim() > 1 and statically_known_true(part.meta["val"].shape[-1] > 0)


def _kept_and_extra(joined: fx.Node, kept: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The two parts of `joined`, if `kept` slices out just the columns of one."""
    parts: Any = joined.args[0]
    last = (-1, joined.meta["val"].dim() - 1)
    if len(parts) != 2 or (*joined.args, 0)[1] not in last or not all(map(_has_columns, parts)):
        return None
    if kept.target is not aten.slice.Tensor or len(kept.args) != 4:
        return None
    dim, start = kept.args[1:3]
    if dim not in (-1, kept.meta["val"].dim() - 1):
        return None
    for offset, (scores, extra) in ((0, parts), (parts[0].meta["val"].shape[-1], parts[::-1])):
        if (
            isinstance(start, int)
            and _alike(start, offset)
            and _same_width(kept.meta["val"], scores.meta["val"])
        ):
            return scores, extra
    return None
