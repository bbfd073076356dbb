"""Builds attention's backward kernel from the matmuls that autograd wrote, on recomputed scores."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from pto_inductor.lowering.expr import Expr, postorder, rewrite
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.groups import KEY_GRADIENT, QUERY_GRADIENT, VALUE_GRADIENT, AttentionGradientGroup
from pto_inductor.lowering.indexing import flat_index
from pto_inductor.lowering.values import Matmul, Pick, Reduce, Reindex, Value, is_view
from pto_inductor.scheduler.grouping.attention import is_gradient
from pto_inductor.scheduler.grouping.binding import Binder, Grid, length, merge, varies
from pto_inductor.scheduler.grouping.dataflow import Dataflow
from pto_inductor.scheduler.grouping.kernel import Kernel
from pto_inductor.scheduler.grouping.reader import Access, Contraction, Reader, Run, indices_of, with_splits
from pto_inductor.scheduler.grouping.region import MAX_VALUES, Declined, Policy, Region, with_cuts
from pto_inductor.scheduler.grouping.weights import expose_mask, holds, is_multiple


@dataclass(frozen=True)
class _Use:
    """A matmul that sums a function of the scores, over their columns or else over their rows."""

    product: Matmul
    side: int
    over_columns: bool

    @property
    def factor(self) -> Value:
        return self.product.sources[self.side]

    @property
    def transposed(self) -> bool:
        return self.over_columns == bool(self.side)


def gradient_kernel(product: Matmul, side: int, flow: Dataflow, stored: Collection[Value]) -> Kernel:
    """Fuses `product`, a query's or a key's gradient, with the other two gradients of its attention."""
    inner = [
        each for each in flow.matmuls[product.sources[side]] if each.numel == product.sources[side].numel
    ]
    if len(inner) != 2 or not is_gradient(product, side, flow):
        raise Declined("it is not a gradient of attention")
    uses = _uses(inner, flow, stored)
    if all(use.product is not product for use in uses):
        raise Declined("it is not a gradient of attention")
    policy = Policy(
        is_settled=lambda reader: False,
        is_wanted=lambda value, region: False,
        is_excluded=lambda value: (
            value in stored or isinstance(value, Reduce | Pick) or _is_other(value, inner)
        ),
        may_recompute=lambda value, region: value.numel == inner[0].numel and bool(flow.matmuls[value]),
        computed_factors=[use.factor for use in uses],
        hoists_scales=False,
    )

    def build(region: Region) -> Kernel:
        return with_splits(region, lambda reader: _build(reader, uses, inner, flow.graph))

    return with_cuts([use.product for use in uses], flow, policy, build)


def _is_other(value: Value, inner: list[Value]) -> bool:
    return isinstance(value, Matmul) and value not in inner


def _uses(inner: list[Value], flow: Dataflow, stored: Collection[Value]) -> list[_Use]:
    """The matmuls that take a function of the `inner` ones, and share their other factor with one of them."""
    originals = [flow.original(factor) for each in inner for factor in each.sources]
    uses: list[_Use] = []
    waiting, seen = list(inner), set(inner)
    while waiting:
        if len(seen) > MAX_VALUES or len(uses) > 3:
            raise Declined("it is not a gradient of attention")
        value = waiting.pop()
        for reader in flow.readers[value]:
            if not isinstance(reader, Matmul):
                if reader not in seen and reader.numel == value.numel and flow.matmuls[reader]:
                    seen.add(reader)
                    waiting.append(reader)
                continue
            side = int(flow.base[reader.sources[1]] is value)
            if reader.node and reader not in stored and flow.original(reader.sources[1 - side]) in originals:
                uses.append(_Use(reader, side, _is_transposed(reader.sources[side]) == bool(side)))
    return sorted(uses, key=lambda use: use.product.order)


def _is_transposed(factor: Value) -> bool:
    """Whether the views that lead to a factor swap its last two dimensions."""
    swapped = False
    while is_view(factor) and len(factor.shape) == len(factor.source.shape):
        if isinstance(factor, Reindex) and len(factor.reads) > 1:
            swapped ^= factor.reads[-1][0] == len(factor.shape) - 2
        factor = factor.source
    return swapped


@dataclass(frozen=True)
class _Reading:
    """A use, at the kernel's loops."""

    over_columns: bool
    factor: Expr
    other: Access
    result: Access
    depth: Run


def _read(reader: Reader, use: _Use, batch: list[Run], rows: Run, columns: Run) -> _Reading:
    summed, kept = (columns, rows) if use.over_columns else (rows, columns)
    other = use.product.sources[1 - use.side]
    depth = reader.run("depth", other.shape[-1 - use.side])

    def runs(first: Run, second: Run) -> list[Run]:
        return [*batch, second, first] if use.side else [*batch, first, second]

    if tuple(map(length, runs(kept, summed))) != use.factor.shape:
        raise Declined("its gradients are batched in different ways")
    factor = reader.read(use.factor, tuple(map(flat_index, runs(kept, summed))))
    access, _ = reader.factor(other, tuple(map(flat_index, runs(summed, depth))))
    result = Access.at(use.product, tuple(map(flat_index, runs(kept, depth))))
    return _Reading(use.over_columns, factor, access, result, depth)


def _build(reader: Reader, uses: list[_Use], inner: list[Value], graph: Graph) -> Kernel:
    shape = uses[0].factor.shape
    *batch, rows, columns = reader.enter((*shape[:-2], shape[-1], shape[-2]) if uses[0].transposed else shape)
    readings = [_read(reader, use, batch, rows, columns) for use in uses]
    nodes = postorder(each.factor for each in readings)
    scores = _exponential(nodes, [each.factor for each in readings]).args[0].args[0]
    contractions: list[Contraction] = [node.detail for node in nodes if node.op == "matmul"]
    in_scores = [node.detail for node in postorder([scores]) if node.op == "matmul"]
    if len(contractions) != 2 or len(in_scores) != 1:
        raise Declined("its scores and their gradient are not one matmul each")
    forward, backward = in_scores[0], next(each for each in contractions if each != in_scores[0])
    query, key = _by_rows(forward, rows, columns)
    out_gradient, value = _by_rows(backward, rows, columns)
    if query.value.dtype != value.value.dtype:
        narrow = min(query, value, key=lambda each: each.value.dtype.itemsize)
        for factor in (factor for each in inner for factor in each.sources):
            reader.require_type(factor, narrow, factor)
        raise Declined("its matmuls have different types")

    roles = {(True, key): QUERY_GRADIENT, (False, query): KEY_GRADIENT, (False, out_gradient): VALUE_GRADIENT}
    by_role = {roles.get((each.over_columns, each.other)): each for each in readings}
    gradients = {by_role[role].factor for role in (QUERY_GRADIENT, KEY_GRADIENT) if role in by_role}
    if None in by_role or len(by_role) < len(readings) or len(gradients) != 1:
        raise Declined("its matmuls are not the gradients of one attention")

    indices = [*indices_of(nodes), *(each.result.index for each in readings)]
    grid = Grid(tuple(merge((axis for run in batch for axis in run), indices)), rows, columns)
    binder = Binder(reader, grid, graph)
    binder.matmuls[forward] = (
        binder.factor("query", query, rows, forward.depth),
        binder.factor("key", key, columns, forward.depth),
    )
    values = binder.factor("value", value, columns, backward.depth)
    binder.matmuls[backward] = binder.factor("out_gradient", out_gradient, rows, backward.depth), values

    def translated(node: Expr) -> Expr:
        return binder.translate(rewrite([node], expose_mask))[0]

    scores, gradient = translated(scores), translated(gradients.pop())
    weights = translated(by_role[VALUE_GRADIENT].factor) if VALUE_GRADIENT in by_role else None
    for role in roles.values():
        if reading := by_role.get(role):
            binder.output(
                role.op, role, reading.result, rows if reading.over_columns else columns, reading.depth
            )
    return binder.finish(
        AttentionGradientGroup, "attention_gradient", scores=scores, weights=weights, gradient=gradient
    )


def _exponential(nodes: list[Expr], factors: list[Expr]) -> Expr:
    """The `exp(scores - per row)` that every factor is a multiple of, so that masked tiles add nothing."""
    for node in nodes:
        if node.op == "exp" and node.args[0].op == "sub":
            is_shifted = [holds(each, "matmul") for each in node.args[0].args] == [True, False]
            if is_shifted and all(is_multiple(each, node) for each in factors):
                return node
    raise Declined("it is not the gradient of a softmax")


def _by_rows(contraction: Contraction, rows: Run, columns: Run) -> tuple[Access, Access]:
    """A contraction's factors: the one that runs along the rows, then the one along the columns."""
    left, right = contraction.left, contraction.right
    for first, second in (left, right), (right, left):
        if not varies(first.index, columns) and not varies(second.index, rows):
            return first, second
    raise Declined("its matmuls do not share their axes")
