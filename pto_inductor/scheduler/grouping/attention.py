"""Builds attention groups: a matmul whose factor is computed from another matmul, and never stored."""

from __future__ import annotations

from collections.abc import Collection

from pto_inductor.lowering.expr import Expr, postorder, rewrite
from pto_inductor.lowering.formulas import ONE
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.groups import PRODUCT, ROW_MAX, ROW_SUM, AttentionGroup
from pto_inductor.lowering.indexing import flat_index, reshaped
from pto_inductor.lowering.nodes import UNROUNDED
from pto_inductor.lowering.values import (
    Matmul,
    Opaque,
    Pick,
    Pointwise,
    Reduce,
    Reindex,
    Value,
    is_copy,
    is_view,
)
from pto_inductor.scheduler.grouping import cost
from pto_inductor.scheduler.grouping.binding import (
    Binder,
    Grid,
    in_memory_order,
    length,
    merge,
    stored_at,
    varies,
)
from pto_inductor.scheduler.grouping.dataflow import Dataflow
from pto_inductor.scheduler.grouping.kernel import Kernel
from pto_inductor.scheduler.grouping.reader import (
    Access,
    Place,
    Reader,
    Run,
    indices_of,
    reindexed,
    with_splits,
)
from pto_inductor.scheduler.grouping.region import MAX_VALUES, Cut, Declined, Policy, Region, with_cuts
from pto_inductor.scheduler.grouping.weights import Softmax, expose_mask, find_softmax, holds


def attention_kernel(
    product: Matmul, side: int, flow: Dataflow, stored: Collection[Value], softmax: bool
) -> Kernel:
    """Fuses `product` with its factor number `side`, which is a softmax or else holds no reduction."""
    weights = product.sources[side]
    path = copies_of(product)
    root = path[-1]
    recomputes = not softmax and is_gradient(product, side, flow)
    if (
        not softmax
        and not recomputes
        and not all(isinstance(each, Opaque | Matmul) for each in flow.readers[root])
    ):
        raise Declined("it is better fused with what follows it")

    def outsiders(value: Value, region: Region) -> list[Value]:
        return [each for each in flow.readers[value] if each not in region.members]

    def may_recompute(value: Value, region: Region) -> bool:
        is_scores = bool(flow.matmuls[value]) and value.numel == weights.numel
        if not is_scores or not softmax:
            return is_scores and recomputes
        return _only_reduced(outsiders(value, region), weights, side, flow)

    def is_excluded(value: Value) -> bool:
        return value in stored or (isinstance(value, Reduce | Pick) and not (softmax and flow.matmuls[value]))

    policy = Policy(
        is_settled=lambda reader: not _may_lead_to(reader, root),
        is_wanted=lambda value, region: bool(outsiders(value, region)),
        is_excluded=is_excluded,
        may_recompute=may_recompute,
        computed_factors=[weights],
    )

    def build(region: Region) -> Kernel:
        if product not in region.members or len(region.ordered(Matmul)) < 2:
            raise Declined("its factor is stored anyway")
        if softmax and not region.ordered(Reduce):
            raise Declined("its factor is no softmax")
        kernel = with_splits(region, lambda reader: _build(reader, path, side, softmax, flow.graph))
        if not softmax and not recomputes:
            cost.require_worthwhile_chain(kernel, flow.graph)
        return kernel

    unrounded = [each for each in product.users if _is_unrounded(each) and each is not root]
    return with_cuts([root, *unrounded], flow, policy, build)


def copies_of(product: Value) -> list[Value]:
    """A matmul, and the views and copies that are its only use, as far as the last one that is stored."""
    path = [product]
    while len(users := [each for each in path[-1].users if not _is_unrounded(each)] or path[-1].users) == 1:
        value, user = path[-1], users[0]
        moves = (
            is_view(user)
            and user.numel == value.numel
            and not (isinstance(user, Reindex) and user.broadcasts)
        )
        if not moves and not (is_copy(user) and user.dtype.itemsize <= value.dtype.itemsize):
            break
        path.append(user)
    while is_view(path[-1]):
        path.pop()
    return path


def _is_unrounded(value: Value) -> bool:
    return UNROUNDED in value.origin.meta


def is_gradient(product: Value, side: int, flow: Dataflow) -> bool:
    """Whether `product` multiplies a function of `a @ b` by `a` or `b`, as the gradient of the other does."""
    other = flow.original(product.sources[1 - side])
    return any(other in map(flow.original, inner.sources) for inner in flow.matmuls[product.sources[side]])


def _may_lead_to(value: Value, root: Value) -> bool:
    """Whether `root` is computed from `value`. A long search is given up, with the safe answer."""
    waiting, seen = [value], {value}
    while waiting and root not in seen and len(seen) < MAX_VALUES:
        waiting += [user for user in waiting.pop().users if user.order <= root.order and user not in seen]
        seen.update(waiting)
    return root in seen or bool(waiting)


def _only_reduced(readers: list[Value], weights: Value, side: int, flow: Dataflow) -> bool:
    """Whether readers keep only a number per row, for which the scores are not worth storing."""
    waiting, seen = list(readers), set(readers)
    while waiting and len(seen) < MAX_VALUES:
        value = waiting.pop()
        if isinstance(value, Pointwise):
            waiting += [each for each in flow.readers[value] if each not in seen]
            seen.update(waiting)
        elif not isinstance(value, Reduce) or value.source.shape[value.dim] != weights.shape[-1 - side]:
            return False
    return not waiting


def _place_of_product(path: list[Value], place: Place) -> Place:
    for value in reversed(path[1:]):
        if isinstance(value, Reindex):
            place = reindexed(value, place)
        elif is_view(value):
            place = reshaped(place, value.shape, value.source.shape)
    return place


def _build(reader: Reader, path: list[Value], side: int, has_softmax: bool, graph: Graph) -> Kernel:
    product, root = path[0], path[-1]
    root_place = tuple(map(flat_index, reader.enter(root.shape)))
    *batch, row, column = _place_of_product(path, root_place)
    keys = reader.run("key", product.sources[0].shape[-1])
    places = (*batch, row, flat_index(keys)), (*batch, flat_index(keys), column)
    width_axes = (column, row)[side].axes
    out = Access.at(root, root_place)
    width = tuple(in_memory_order(width_axes, out.index, graph))
    reader.loops = [*(axis for axis in reader.loops if axis not in width), *keys]
    reader.columns = keys

    weights = reader.read(product.sources[side], places[side])
    reader.check_no_waste()
    value_factor = product.sources[1 - side]
    value, value_scale = reader.factor(value_factor, places[1 - side])
    if value_scale is not ONE:
        weights = weights * value_scale
    softmax = find_softmax(weights) if has_softmax else None
    if has_softmax and softmax is None:
        raise Declined("its factor is no softmax")
    scores = rewrite([softmax.scores], expose_mask)[0] if softmax else weights

    inner = [each for each in reader.region.ordered(Matmul) if each is not product]
    nodes = postorder([weights])
    contractions = [node.detail for node in nodes if node.op == "matmul"]
    if len(contractions) > 1 and has_softmax:
        raise Cut(inner[-1], "attention's scores hold one matmul")
    if len(contractions) != 1 or not holds(scores, "matmul"):
        raise Declined("its factor does not come from one matmul")
    query, key, depth = contractions[0].left, contractions[0].right, contractions[0].depth
    if varies(query.index, keys):
        query, key = key, query
    if varies(query.index, keys):
        raise Declined("the two matmuls do not share an axis")

    # The weights are rounded to the value's type, which must not be seen in a wider result.
    is_wider = root.dtype.itemsize > value.value.dtype.itemsize and not _is_unrounded(root)
    if is_wider or len({each.value.dtype for each in (query, key, value)}) > 1:
        reader.require_type(value_factor, value, value_factor)
        for factor, access in zip(
            inner[0].sources, (contractions[0].left, contractions[0].right), strict=True
        ):
            reader.require_type(factor, access, factor)
        if query.value.dtype != value.value.dtype:
            raise Declined("its two matmuls have different types")

    statistics = _statistics(reader, softmax, keys)
    outs = [out, *(Access.at(each, (*batch, row, column)) for each in reader.region.roots[1:])]
    indices = [*indices_of(nodes), *(each.index for each in (value, *outs, *statistics.values()))]
    leader = next(iter(statistics.values()), query if root is product else out)
    axes = [axis for axis in reader.loops if axis not in keys]
    runs = merge(in_memory_order(axes, leader.index, graph), indices)
    candidates = [run for run in runs if not varies(key.index, run) and not varies(value.index, run)]
    rows = max(candidates, key=lambda run: graph.hint(length(run)), default=())
    grid = Grid(tuple(run for run in runs if run != rows), rows, keys)

    binder = Binder(reader, grid, graph)
    pair = binder.factor("query", query, rows, depth), binder.factor("key", key, keys, depth)
    binder.matmuls[contractions[0]] = pair
    binder.factor("value", value, keys, width)
    (scores,) = binder.translate([scores])
    scale = binder.translate([softmax.scale])[0] if softmax and softmax.scale else None
    for access in outs:
        binder.output("out", PRODUCT, access, rows, width)
    for statistic, access in statistics.items():
        binder.output("largest" if statistic is ROW_MAX else "total", statistic, access, rows, None)
    return binder.finish(
        AttentionGroup,
        "attention" if softmax else "chained_matmul",
        scores=scores,
        softmax=has_softmax,
        zero_masked_rows=bool(softmax and softmax.zero_masked_rows),
        weight_scale=scale,
    )


def _statistics(reader: Reader, softmax: Softmax | None, keys: Run) -> dict[Expr, Access]:
    """The outputs beside the product, which can only be the softmax's maximum and sum."""
    known = {softmax.largest: ROW_MAX, softmax.total: ROW_SUM} if softmax else {}
    if softmax and softmax.largest.args[0] is not softmax.scores:
        known = {}
    found = {}
    for value in reversed([each for each in reader.region.outputs if each not in reader.region.roots]):
        access = stored_at(reader, value, (axis for axis in reader.loops if axis not in keys))
        statistic = known.pop(next(iter(reader.readings[value].values())), None) if access else None
        if access is None or statistic is None:
            raise Cut(value, "it is also needed outside the attention")
        found[statistic] = access
    return found
