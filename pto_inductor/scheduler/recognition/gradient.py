"""Recognises attention's backward pass in the matmuls that autograd wrote, on recomputed scores."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import Expr, cast, find, postorder, uncast, widened
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.indexing import Index, NotAffine, flat_index, reshaped
from pto_inductor.lowering.nodes import op_name
from pto_inductor.lowering.values import Matmul, Pick, Reduce, Reindex, Value, is_copy, is_view
from pto_inductor.scheduler.form import COLUMN, DEPTH, ROW, WIDTH, Contraction, computed_factor
from pto_inductor.scheduler.form.online import in_one_pass
from pto_inductor.scheduler.recognition.binding import Binder
from pto_inductor.scheduler.recognition.chains import copies_of, is_gradient
from pto_inductor.scheduler.recognition.cost import WIDEST_CHAIN
from pto_inductor.scheduler.recognition.dataflow import Dataflow
from pto_inductor.scheduler.recognition.fusion import Fusion
from pto_inductor.scheduler.recognition.places import Elements, Place, Run, indices_of, replaced
from pto_inductor.scheduler.recognition.reader import Reader, with_splits
from pto_inductor.scheduler.recognition.region import MAX_VALUES, Policy, Region, with_cuts
from pto_inductor.scheduler.recognition.runs import Along, length, merge, stride, varies
from pto_inductor.scheduler.sizes import WIDEST_HEAD

# The two contractions that are computed again, each with its factor along the rows and along the columns.
_NAMES = (("scores", "query", "key"), ("d_weights", "out_gradient", "value"))


@dataclass(frozen=True)
class _Use:
    """A matmul that sums a function of the scores, over their columns or else over their rows."""

    product: Matmul
    side: int
    over_columns: bool
    copies: list[Value]  # from the product to the tensor that is stored, which may be the product

    @property
    def total(self) -> Reduce | None:
        """The sum over grouped heads that lies on that way."""
        return next((each for each in self.copies if isinstance(each, Reduce)), None)

    @property
    def factor(self) -> Value:
        return self.product.sources[self.side]

    @property
    def result(self) -> Value:
        return self.copies[-1]

    @property
    def transposed(self) -> bool:
        return self.over_columns == bool(self.side)


def fuse_gradient(product: Matmul, side: int, flow: Dataflow, stored: Collection[Value]) -> Fusion:
    """Fuses `product`, a query's or a key's gradient, with the other two gradients of its attention."""
    inner = [
        each for each in flow.matmuls[product.sources[side]] if each.numel == product.sources[side].numel
    ]
    if len(inner) != 2 or not is_gradient(product, side, flow):
        raise Refusal("it is not a gradient of attention")
    uses = _uses(inner, flow, stored)
    if all(use.product is not product for use in uses):
        raise Refusal("it is not a gradient of attention")
    if any(use.over_columns for use in uses):  # then one block takes all of a head's keys
        with contextlib.suppress(Refusal):
            summed = [use if use.over_columns else _with_sum(use, flow, stored) for use in uses]
            if summed != uses:
                return _fuse(inner, sorted(summed, key=lambda use: use.result.order), flow, stored)
    return _fuse(inner, uses, flow, stored)


def _with_sum(use: _Use, flow: Dataflow, stored: Collection[Value]) -> _Use:
    """Goes on through a sum that is the gradient's only use, as where heads share their keys."""
    path = list(use.copies)
    while len(users := flow.users(path[-1])) == 1 and _only_moves(users[0]):
        path += users
    if len(users) != 1 or not isinstance(users[0], Reduce) or users[0].op != "sum":
        return use
    path += copies_of(users[0], flow)
    while path[-1].node is None:
        path.append(flow.users(path[-1])[0])
    is_free = all(each not in stored for each in path) and (is_view(path[-1]) or is_copy(path[-1]))
    return dataclasses.replace(use, copies=path) if is_free else use


def _only_moves(value: Value) -> bool:
    is_whole = is_view(value) and value.numel == value.source.numel
    return is_whole and not (isinstance(value, Reindex) and value.broadcasts)


def _fuse(inner: list[Value], uses: list[_Use], flow: Dataflow, stored: Collection[Value]) -> Fusion:
    if _one_needs_another(uses, flow):
        raise Refusal("one of its gradients is computed from another")
    matmuls, totals = [*inner, *(use.product for use in uses)], [use.total for use in uses]
    policy = Policy(
        is_settled=lambda reader: False,
        is_wanted=lambda value, region: False,
        is_excluded=lambda value: (
            value in stored
            or (isinstance(value, Reduce | Pick) and value not in totals)
            or _is_other(value, matmuls)
        ),
        may_recompute=lambda value, region: value.numel == inner[0].numel and bool(flow.matmuls[value]),
        computed_factors=[use.factor for use in uses],
        hoists_scales=False,
    )

    def build(region: Region) -> Fusion:
        # A checkpointed MLP has this form too, but no softmax. Its limit is that of its forward pass.
        widest = (
            WIDEST_HEAD if any(op_name(each.origin) == "exp" for each in region.members) else WIDEST_CHAIN
        )
        if any(flow.graph.hint(each.source.shape[-1]) > widest for each in inner):
            raise Refusal("its factors are too wide to stay on chip")
        return with_splits(region, lambda reader: _build(reader, uses, flow.graph))

    return with_cuts([use.result for use in uses], flow, policy, build)


def _one_needs_another(uses: list[_Use], flow: Dataflow) -> bool:
    products: set[Value] = {use.product for use in uses}
    last, waiting = max(each.order for each in products), list(products)
    follows: set[Value] = set()
    while waiting:
        users = {user for user in flow.users(waiting.pop()) if user.order <= last} - follows
        follows |= users
        waiting += users
    return not follows.isdisjoint(products)


def _is_other(value: Value, matmuls: list[Value]) -> bool:
    return isinstance(value, Matmul) and value not in matmuls


def _uses(inner: list[Value], flow: Dataflow, stored: Collection[Value]) -> list[_Use]:
    """The matmuls that take a function of the `inner` ones, and share their other factor with one of them."""
    originals = [flow.original(factor) for each in inner for factor in each.sources]
    uses: list[_Use] = []
    waiting, seen = list(inner), set(inner)
    while waiting:
        if len(seen) > MAX_VALUES or len(uses) > 3:
            raise Refusal("it is not a gradient of attention")
        value = waiting.pop()
        for reader in flow.readers[value]:
            if not isinstance(reader, Matmul):
                if reader not in seen and reader.numel == value.numel and flow.matmuls[reader]:
                    seen.add(reader)
                    waiting.append(reader)
                continue
            side = int(flow.base[reader.sources[1]] is value)
            if reader.node and reader not in stored and flow.original(reader.sources[1 - side]) in originals:
                over_columns = _is_transposed(reader.sources[side]) == bool(side)
                uses.append(_Use(reader, side, over_columns, copies_of(reader, flow)))
    return sorted(uses, key=lambda use: use.result.order)


def _is_transposed(factor: Value) -> bool:
    """Whether the views that lead to a factor swap its last two dimensions."""
    swapped = False
    while is_view(factor) and len(factor.shape) == len(factor.source.shape):
        if isinstance(factor, Reindex) and len(factor.reads) > 1:
            swapped ^= factor.reads[-1][0] == len(factor.shape) - 2
        factor = factor.source
    return swapped


def _read(reader: Reader, use: _Use, batch: list[Run], rows: Run, columns: Run) -> tuple[Elements, Index]:
    """Returns where the use's result goes, and the position among the heads that it sums."""
    summed, kept = (columns, rows) if use.over_columns else (rows, columns)
    head = reader.run("depth", use.product.shape[-1 - use.side])

    def runs(first: Run, second: Run) -> list[Run]:
        return [*batch, second, first] if use.side else [*batch, first, second]

    if tuple(map(length, runs(kept, summed))) != use.factor.shape:
        raise Refusal("its gradients are batched in different ways")
    reader.chained[use.product] = use.side, summed
    place = tuple(map(flat_index, runs(kept, head)))
    member = Index()
    for copy in use.copies[1:]:
        if isinstance(copy, Reduce):  # the contraction takes this sum over
            term, member = reader.read(copy.source, place), place[copy.dim]
            place = replaced(place, copy.dim, Index())
            reader.readings[copy][place] = widened(term)
        else:
            place = _moved(place, copy)
    reader.read(use.result, place)
    return Elements.at(use.result, place), member


def _moved(place: Place, copy: Value) -> Place:
    """Where an element of its source lies in a copy, or in a view of all of it."""
    if isinstance(copy, Reindex):
        by_dim = {dim: index for (dim, _, _), index in zip(copy.reads, place, strict=True)}
        return tuple(by_dim.get(dim, Index()) for dim in range(len(copy.shape)))
    try:
        return reshaped(place, copy.source.shape, copy.shape)
    except NotAffine:
        raise Refusal("its gradients are not evenly spaced along the kernel's loops") from None


def _build(reader: Reader, uses: list[_Use], graph: Graph) -> Fusion:
    shape = uses[0].factor.shape
    *batch, row_loops, column_loops = reader.enter(
        (*shape[:-2], shape[-1], shape[-2]) if uses[0].transposed else shape
    )
    stores, members = zip(*(_read(reader, use, batch, row_loops, column_loops) for use in uses), strict=True)
    late = [uncast(each) for each in reader.relaxed(use.result for use in uses)]
    early = [node for node in find(late, "contract") if node not in late]
    if (
        len(early) != 2
        or any(each.op != "contract" for each in late)
        or len(set(late)) < len(late)
        or any(len(find([each], "contract")) < 2 for each in late)
    ):
        raise Refusal("its scores and their gradient are not one matmul each")
    if len({node.args[0].dtype for node in (*early, *late)}) > 1:
        for matmul in reader.region.ordered(Matmul):
            reader.require_own_types(matmul)
        raise Refusal("its matmuls have different types")

    indices = [*indices_of(postorder(late)), *(elements.index for elements in stores)]
    rows, columns = Along(ROW, row_loops), Along(COLUMN, column_loops)
    binder = Binder(
        reader, graph, merge((loop for run in batch for loop in run), indices), (rows, columns), rows
    )
    # The scores are the contraction that more of the factors hold, or else the one that is read first.
    early.sort(key=lambda node: -sum(node in postorder([each]) for each in late))
    gradients: dict[tuple[Elements, Along], tuple[str, Along]] = {}  # by the factor that each is summed with
    for node, axis, (name, *roles) in zip(early, (DEPTH, WIDTH), _NAMES, strict=True):
        head = Along(axis, node.detail)
        sides = list(zip(_by_rows(node, row_loops, column_loops), (rows, columns), strict=True))
        left, right = (binder.factor(role, *side, head) for role, side in zip(roles, sides, strict=True))
        binder.contraction(node, left, right, Contraction(axis, name))
        gradients |= {side: (role, head) for role, side in zip(reversed(roles), sides, strict=True)}

    for use, node, elements, member in zip(uses, late, stores, members, strict=True):
        if use.total and not (binder.batch and member == flat_index(binder.batch[-1].run)):
            raise Refusal("it is not summed over neighbouring heads")
        summed, kept = (columns, rows) if use.over_columns else (rows, columns)
        (other,) = (factor.detail for factor in node.args if factor.op == "load")
        if (other, summed) not in gradients:
            raise Refusal("its matmuls are not the gradients of one attention")
        role, head = gradients.pop((other, summed))
        factor = computed_factor(node)
        factor_name = "d_scores" if early[1] in postorder([factor]) else "weights"
        across = binder.batch[-1].axis if use.total else None
        over = Contraction(summed.axis, f"d_{role}", factor_name, across)
        binder.contraction(node, binder.translate(factor), binder.factor(role, other, summed, head), over)
        # Autograd leaves the keys' gradient transposed, and the cube can make it either way round.
        is_turned = stride(elements.index, kept.run) == 1 != stride(elements.index, head.run) and head.run
        first, second = (head, kept) if is_turned else (kept, head)
        binder.output(f"{role}_gradient", cast(node, use.result.dtype), elements, first, second)
    return binder.fusion(in_one_pass(binder.form("attention_gradient")))


def _by_rows(contraction: Expr, rows: Run, columns: Run) -> tuple[Elements, Elements]:
    """A contraction's factors: the one that runs along the rows, then the one along the columns."""
    left, right = (factor.detail for factor in contraction.args)
    for first, second in (left, right), (right, left):
        if not varies(first.index, columns) and not varies(second.index, rows):
            return first, second
    raise Refusal("its matmuls do not share their axes")
