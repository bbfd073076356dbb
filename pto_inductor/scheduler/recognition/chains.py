"""Recognises a matmul whose factor is computed from another matmul, and never stored. Attention is one."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.expr import REDUCTIONS, Expr, find, postorder
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.indexing import flat_index
from pto_inductor.lowering.nodes import UNROUNDED
from pto_inductor.lowering.values import (
    Gather,
    Matmul,
    Opaque,
    Pick,
    Pointwise,
    Rank,
    Reduce,
    Reindex,
    Value,
    is_copy,
    is_view,
)
from pto_inductor.scheduler.form import COLUMN, DEPTH, OTHER_DEPTH, ROW, WIDTH, Contraction, computed_factor
from pto_inductor.scheduler.form.carry import carried
from pto_inductor.scheduler.form.online import in_one_pass
from pto_inductor.scheduler.form.patterns import has_softmax
from pto_inductor.scheduler.recognition.binding import Binder
from pto_inductor.scheduler.recognition.cost import Costs
from pto_inductor.scheduler.recognition.dataflow import Dataflow
from pto_inductor.scheduler.recognition.feeds import Made
from pto_inductor.scheduler.recognition.fusion import Fusion
from pto_inductor.scheduler.recognition.places import Elements, Run, indices_of
from pto_inductor.scheduler.recognition.reader import Reader, with_splits
from pto_inductor.scheduler.recognition.region import (
    MAX_VALUES,
    Cut,
    Policy,
    Region,
    reduction_behind,
    with_cuts,
)
from pto_inductor.scheduler.recognition.runs import Along, in_memory_order, length, merge, stored_at, varies


def fuse_chain(
    product: Matmul, side: int, flow: Dataflow, stored: Collection[Value], costs: Costs, reduces: bool
) -> Fusion:
    """Fuses `product` with its factor number `side`, which holds reductions of its rows or else none."""
    weights = product.sources[side]
    root = end_of(product, side, flow) if reduces else copies_of(product, flow)[-1]
    recomputes = not reduces and is_gradient(product, side, flow)
    if not (reduces or recomputes or all(isinstance(each, Opaque | Matmul) for each in flow.readers[root])):
        raise Refusal("it is better fused with what follows it")

    def outsiders(value: Value, region: Region) -> list[Value]:
        return [
            each for each in flow.readers[value] if each not in region.members and not _is_unrounded(each)
        ]

    def may_recompute(value: Value, region: Region) -> bool:
        is_scores = bool(flow.matmuls[value]) and value.numel == weights.numel and value.order < product.order
        if not is_scores or not reduces:
            return is_scores and recomputes
        return _only_reduced(outsiders(value, region), weights, side, flow)

    def is_excluded(value: Value) -> bool:
        if value.dtype == torch.bool and value.numel != weights.numel and _tests_stored_integers(value, flow):
            return True  # a mask of padding is narrowed once, and not again for each score
        is_reduction = isinstance(value, Reduce | Pick) and not (reduces and flow.matmuls[value])
        return value in stored or is_reduction or isinstance(value, Rank)

    policy = Policy(
        is_settled=lambda reader: not _may_lead_to(reader, root, flow),
        is_wanted=lambda value, region: bool(outsiders(value, region)),
        is_excluded=is_excluded,
        may_recompute=may_recompute,
        computed_factors=[weights],
        feeds=lambda value: reduces and (flow.is_widened(value) or value in flow.gathered),
    )

    def build(region: Region) -> Fusion:
        if product not in region.members or len(region.ordered(Matmul)) < 2:
            raise Refusal("its factor is stored anyway")
        if reduces and not region.ordered(Reduce):
            raise Refusal("its factor holds no reduction")
        fusion = with_splits(region, lambda reader: _build(reader, product, side, flow.graph))
        if not recomputes:
            costs.require_worthwhile_chain(fusion)
        return fusion

    unrounded = [each for each in product.users if _is_unrounded(each) and each is not root]
    return with_cuts([root, *unrounded], flow, policy, build)


def _tests_stored_integers(value: Value, flow: Dataflow) -> bool:
    bases = [flow.base[each] for each in value.sources]
    return len(bases) == 1 and isinstance(bases[0], Opaque) and bases[0].dtype == torch.int64


def copies_of(value: Value, flow: Dataflow) -> list[Value]:
    """A value, and the views and copies that are its only use, as far as the last one that is stored."""
    path = [value]
    while (
        len(
            users := [each for each in flow.users(path[-1]) if not _is_unrounded(each)]
            or flow.users(path[-1])
        )
        == 1
    ):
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


def end_of(product: Value, side: int, flow: Dataflow) -> Value:
    """The last value of a chain's kernel. Its rows may be normalised after the matmul, not before."""
    scores, end = set(flow.matmuls[product.sources[side]]), copies_of(product, flow)[-1]

    def normalises(reader: Value) -> bool:
        if (
            not isinstance(reader, Pointwise)
            or reader.numel != end.numel
            or reader.dtype not in KERNEL_FLOATS
        ):
            return False
        others = [reduction_behind(source) for source in reader.sources if flow.base[source] is not end]
        return bool(others) and all(
            isinstance(each, Reduce) and not scores.isdisjoint(flow.matmuls[each]) for each in others
        )

    while following := next(filter(normalises, flow.readers[end]), None):
        end = copies_of(following, flow)[-1]
    return end


def _is_unrounded(value: Value) -> bool:
    return UNROUNDED in value.origin.meta


def is_gradient(product: Value, side: int, flow: Dataflow) -> bool:
    """Whether `product` multiplies a function of `a @ b` by `a` or `b`, as the gradient of the other does."""
    other = flow.original(product.sources[1 - side])
    return any(other in map(flow.original, inner.sources) for inner in flow.matmuls[product.sources[side]])


def _may_lead_to(value: Value, root: Value, flow: Dataflow) -> bool:
    """Whether `root` is computed from `value`. A long search is given up, with the safe answer."""
    waiting, seen = [value], {value}
    while waiting and root not in seen and len(seen) < MAX_VALUES:
        waiting += [
            user for user in flow.users(waiting.pop()) if user.order <= root.order and user not in seen
        ]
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


def _read(reader: Reader, product: Matmul, side: int, graph: Graph) -> tuple[Run, Run]:
    """Reads the roots. Returns the loops of the keys, and those of the values' width."""
    root, *unrounded = reader.region.roots
    keys = reader.columns = reader.run("key", product.source.shape[-1])
    reader.chained[product] = side, keys
    root_place = tuple(map(flat_index, reader.enter(root.shape)))
    reader.read(root, root_place)
    if len(reader.readings[product]) != 1:
        raise Refusal("its result is used many times over")
    (place,) = reader.readings[product]
    for each in unrounded:
        reader.read(each, place)
    width = tuple(in_memory_order(place[-1 - side].loops, Elements.at(root, root_place).index, graph))
    reader.loops = [*(loop for loop in reader.loops if loop not in width), *keys]
    reader.check_no_waste()
    return keys, width


def _build(reader: Reader, product: Matmul, side: int, graph: Graph) -> Fusion:
    region = reader.region
    keys, width = _read(reader, product, side, graph)
    others = [loop for loop in reader.loops if loop not in keys]
    stores = {}
    for each in region.outputs:
        whole = stored_at(reader, each, [*others, *width]) if each.dtype in KERNEL_FLOATS else None
        elements = whole or stored_at(reader, each, others)
        if elements is None:
            raise Cut(each, "it is also needed outside the attention")
        stores[each] = elements
    values = reader.relaxed(stores)
    formulas = dict(zip(stores, values, strict=True))
    scores, late = _contractions(reader, product, values)
    pairs = [_query_and_key(reader, node, keys) for node in scores]
    (value,), query = (factor.detail for factor in late.args if factor.op == "load"), pairs[0][0]
    _require_one_type(reader, scores, late)

    def is_wide(each: Value) -> bool:
        return late in postorder([formulas[each]])

    indices = [*indices_of(postorder(values)), *(each.index for each in stores.values())]
    statistics = [stores[each] for each in stores if not is_wide(each)]
    leader = (
        statistics[-1] if statistics else query if region.roots[0] is product else stores[region.roots[0]]
    )
    runs = merge(in_memory_order(others, leader.index, graph), indices)
    candidates = [
        run
        for run in runs
        if not any(varies(each.index, run) for each in (value, *(key for _, key in pairs)))
    ]
    row_loops = max(candidates, key=lambda run: graph.hint(length(run)), default=())

    rows, columns = Along(ROW, row_loops), Along(COLUMN, keys)
    wide = Along(WIDTH, width)
    binder = Binder(reader, graph, [run for run in runs if run != row_loops], (rows, columns), columns)
    for node, (query, key), axis, name in zip(
        scores, pairs, (DEPTH, OTHER_DEPTH), ("scores", "more_scores"), strict=False
    ):
        depth = Along(axis, node.detail)
        factors = binder.factor("query", query, rows, depth), binder.factor("key", key, columns, depth)
        binder.contraction(node, *factors, Contraction(axis, name))
    loaded = binder.factor("value", value, columns, wide)
    weights = binder.translate(computed_factor(late))
    binder.contraction(late, weights, loaded, Contraction(COLUMN, "partial", "weights"))
    for each in sorted(stores, key=is_wide, reverse=True):
        _require_only_rows(formulas[each], scores, late, width, each)
        name, second = ("out", wide) if is_wide(each) else ("statistic", None)
        binder.output(name, formulas[each], stores[each], rows, second)
    form = in_one_pass(binder.form("chained_matmul"))
    if not region.ordered(Reduce) and region.ordered(Gather):  # it may run in chunks, which are plain views
        raise Cut(region.ordered(Gather)[-1], "only attention reads pages")
    if carried(form).passes > 1:
        raise Refusal("its factor needs a pass of its own over the rows")
    return binder.fusion(dataclasses.replace(form, name="attention") if has_softmax(form) else form)


def _query_and_key(reader: Reader, scores: Expr, keys: Run) -> tuple[Elements, Elements]:
    query, key = sorted((factor.detail for factor in scores.args), key=lambda each: varies(each.index, keys))
    if varies(query.index, keys):
        raise Refusal("the two matmuls do not share an axis")
    if isinstance(query, Made):
        raise Cut(reader.fed_as(query), "the queries must be in memory")
    return query, key


def _contractions(reader: Reader, product: Matmul, values: list[Expr]) -> tuple[list[Expr], Expr]:
    """The one or two that give the scores, and the one that takes the weights."""
    contractions = find(values, "contract")
    late = [node for node in contractions if len(find([node], "contract")) > 1]
    most = 3 if reader.region.ordered(Reduce) else 2
    if len(contractions) > most == 3:
        inner = [each for each in reader.region.ordered(Matmul) if each is not product]
        raise Cut(inner[-1], "attention's scores hold at most two matmuls")
    if not 2 <= len(contractions) <= most or len(late) != 1:
        raise Refusal("its factor does not come from one matmul")
    return [node for node in contractions if node not in late], late[0]


def _require_only_rows(formula: Expr, scores: list[Expr], late: Expr, width: Run, output: Value) -> None:
    """Outside its sums over the keys, a result may vary along the rows alone."""
    outside = postorder([formula], lambda node: node is late or node.op in REDUCTIONS)
    if not set(scores).isdisjoint(outside) or any(varies(index, width) for index in indices_of(outside)):
        raise Cut(output, "it is also needed outside the attention")


def _require_one_type(reader: Reader, scores: list[Expr], late: Expr) -> None:
    """The weights are rounded to the value's type, which must not be seen in a wider result."""
    root, first, second = reader.region.roots[0], {node.args[0].dtype for node in scores}, late.args[0].dtype
    is_wider = root.dtype.itemsize > second.itemsize and not _is_unrounded(root)
    if is_wider or first != {second}:
        for matmul in reversed(reader.region.ordered(Matmul)):
            reader.require_own_types(matmul)
        if first != {second}:
            raise Refusal("its two matmuls have different types")
