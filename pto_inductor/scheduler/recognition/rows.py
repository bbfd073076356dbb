"""Recognises pointwise ops and reductions along a row, on the results of up to two matmuls."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pto_inductor.lowering.expr import Expr, find, postorder
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.indexing import Index, NotAffine, flat_index, reshaped
from pto_inductor.lowering.values import Matmul, Pointwise, Rank, Reduce, Store, Value, is_rounding
from pto_inductor.scheduler.form import COLUMN, DEPTH, OTHER_DEPTH, ROW, Contraction
from pto_inductor.scheduler.recognition.binding import Binder
from pto_inductor.scheduler.recognition.fusion import Fusion
from pto_inductor.scheduler.recognition.naming import name_of
from pto_inductor.scheduler.recognition.places import Elements, Run, indices_of, with_tables
from pto_inductor.scheduler.recognition.reader import Reader, with_splits
from pto_inductor.scheduler.recognition.region import Cut, Region, deepest
from pto_inductor.scheduler.recognition.runs import (
    Along,
    in_memory_order,
    length,
    merge,
    stored_at,
    stride,
    varies,
)

MAX_MATMULS = 2
NARROW_ROW, MANY_ROWS = 32, 512
GOOD_ROWS = GOOD_COLUMNS = 64  # tiles run well from about this size up


def fuse_rows(region: Region, graph: Graph) -> Fusion:
    return with_splits(region, lambda reader: _build(reader, graph))


def _build(reader: Reader, graph: Graph) -> Fusion:
    region, root = reader.region, reader.region.roots[0]
    reader.read(root, tuple(map(flat_index, reader.enter(root.shape))))
    for other in region.roots[1:]:
        _read_beside(reader, other)
    reader.check_no_waste()
    if reader.groups and reader.columns is not None:
        raise Cut(
            _before_reduction(region, reader.groups.matmul), "only pointwise ops follow a grouped matmul"
        )
    stores = {value: _store(reader, value) for value in region.outputs}
    values = reader.relaxed(stores)
    if reader.ranks and any(varies(index, reader.ranks) for index in indices_of(postorder(values))):
        raise Cut(region.ordered(Rank)[0], "other tensors run along its ranks")
    contractions = find(values, "contract")
    if len(contractions) > MAX_MATMULS:
        raise Cut(_surplus(region, graph), f"a kernel holds at most {MAX_MATMULS} matmuls")

    batch, row_loops, column_loops, joined = _choose_axes(reader, values, list(stores.values()), graph)
    rows, columns = Along(ROW, row_loops), Along(COLUMN, column_loops[len(joined) :])
    binder = Binder(reader, graph, batch, (rows, columns), columns, joined)
    depths = list(dict.fromkeys(node.detail for node in contractions))
    for number, node in enumerate(contractions):
        depth = Along(OTHER_DEPTH if depths.index(node.detail) else DEPTH, node.detail)
        left, right = _oriented(node, column_loops)
        factors = binder.factor("left", left, rows, depth), binder.factor("right", right, depth, columns)
        name = f"product_{number}" if len(contractions) > 1 else "product"
        binder.contraction(node, *factors, Contraction(depth.axis, name))

    for (value, elements), formula in zip(stores.items(), values, strict=True):
        if varies(elements.index, reader.ranks or ()):
            if isinstance(value, Store):
                raise Cut(region.ordered(Rank)[0], "its ranks are stored through an index")
            binder.output("out", formula, elements, rows, Along(COLUMN, reader.ranks or ()))
            continue
        per_row = bool(column_loops) and not varies(elements.index, column_loops)
        # A matmul's result that is summed over its rows is stored the other way round: it runs along `rows`.
        is_turned = not per_row and stride(elements.index, row_loops) == 1 != stride(
            elements.index, columns.run
        )
        first, second = (columns, rows) if is_turned else (rows, None if per_row else columns)
        if isinstance(value, Store):
            binder.store(value, formula, elements, first, second)
            continue
        result = binder.output("out", formula, elements, first, second)
        if result.scatter and value is not root and not per_row:
            raise Cut(value, "it is laid out unlike the kernel's other outputs")
    form = binder.form(name_of(region, values))
    # Narrow rows leave lanes idle, and each rank waits for the last. Rows side by side in a register do not.
    width = length(column_loops)
    is_narrow = (
        form.streamed in form.reduced and not contractions and isinstance(width, int) and width <= NARROW_ROW
    )
    is_turned = bool(reader.ranks or is_narrow) and graph.hint(length(row_loops)) >= MANY_ROWS
    return binder.fusion(dataclasses.replace(form, is_turned=is_turned))


def _read_beside(reader: Reader, root: Value) -> None:
    """Reads one more root, element for element with a value of its size that the kernel computes."""
    if reader.readings[root]:
        return
    alike = [each for each in reader.readings if each.numel == root.numel and _is_met_once(reader, each)]
    # A reduction may read its source turned, so the values nearest to the loads are the best guide.
    beside = min(reversed(alike), key=lambda each: each.shape[-1:] != root.shape[-1:], default=None)
    if beside is None:
        raise Cut(root, "nothing else in the kernel has its size")
    (place,) = reader.readings[beside]
    try:
        reader.read(root, reshaped(place, beside.shape, root.shape))
    except NotAffine:
        raise Cut(root, "its elements are not evenly spaced along the kernel's loops") from None


def _is_met_once(reader: Reader, value: Value) -> bool:
    """Whether it is read at one place, which only the kernel's own loops move."""
    places = reader.readings[value]
    return len(places) == 1 and all(index.loops <= set(reader.loops) for place in places for index in place)


def _surplus(region: Region, graph: Graph) -> Value:
    """What to store of a region with too many matmuls. Where several must go, the value that joins them."""
    matmuls = region.ordered(Matmul)
    surplus = set(matmuls[:-MAX_MATMULS])
    held: dict[Value, set[Value]] = {}  # the matmuls that each value is computed from
    for value in region.ordered(Value):
        held[value] = (
            {value} if value in matmuls else set().union(*(held.get(each, ()) for each in value.sources))
        )
        if len(surplus) > 1 and held[value] == surplus and value.node and value in region.owned:
            while len(value.users) == 1 and is_rounding(value.users[0]) and value.users[0].node:
                value = value.users[0]
            return value
    return deepest(matmuls, graph)


def _store(reader: Reader, value: Value) -> Elements:
    rows = [loop for loop in reader.loops if loop not in (reader.columns or ())]
    choices = reader.loops, rows, [*rows, *(reader.ranks or ())]
    elements = next(filter(None, (stored_at(reader, value, loops) for loops in choices)), None)
    if elements is None:
        raise Cut(value, "the kernel would not compute each of its elements once")
    return elements


def _oriented(contraction: Expr, columns: Run) -> tuple[Elements, Elements]:
    """The factors, with the one that runs along the columns last. Swapping them transposes the product."""
    left, right = (factor.detail for factor in contraction.args)
    return (right, left) if varies(left.index, columns) else (left, right)


def _choose_axes(
    reader: Reader, values: list[Expr], stores: list[Elements], graph: Graph
) -> tuple[list[Run], Run, Run, Run]:
    """The loops of the batch, the rows and the columns, and those of the columns that are joined."""
    nodes, contractions = postorder(values), find(values, "contract")
    loaded = indices_of(node for node in nodes if node.op == "load")
    indices = [*indices_of(nodes), *with_tables(each.index for each in stores)]
    columns = reader.columns
    root = reader.region.roots[0]
    # The steps of a lookup are not known, so a store's loops keep the order of what is stored.
    loops = [each for each in reader.loops if each not in (columns or ())]
    loops = loops if isinstance(root, Store) else in_memory_order(loops, stores[0].index, graph)
    if groups := reader.groups:  # they decide: the rows are those that they divide, or else a group's own
        _, row, column = ((Index(),) * 3 + next(iter(reader.readings[groups.matmul])))[-3:]
        rows, columns = (tuple(loop for loop in reader.loops if loop in each.loops) for each in (row, column))
        return merge((each for each in loops if each not in (*rows, *columns)), indices), rows, columns, ()
    if columns is None:
        # Scales that several columns share do not part them.
        main = [*indices_of(nodes, inside_factors=False), *with_tables(each.index for each in stores)]
        columns = merge(loops, main)[-1] if loops else ()
        # Rows are what spreads a pointwise kernel over the cores, so some loops are left for them.
        while not contractions and columns and graph.hint(length(columns[1:])) >= GOOD_COLUMNS:
            columns = columns[1:]
        loops = loops[: len(loops) - len(columns)]
    if not contractions and not any(varies(index, columns) or not columns for index in loaded):
        raise Cut(root, "it fills rows from indices and single numbers alone")

    factors = [_oriented(node, columns) for node in contractions]
    for left, _ in factors:
        if varies(left.index, columns):
            reason = "what follows it runs along neither its rows nor its columns"
            raise Cut(_before_reduction(reader.region, _matmul_of(reader, left)), reason)

    runs = merge(loops, indices)
    candidates = [
        run
        for run in runs
        if any(varies(index, run) for index in loaded)
        and not any(varies(right.index, run) for _, right in factors)
    ]
    by_vector_cores = indices_of(n for n in postorder(values, contractions.__contains__) if n.op == "load")
    # Reduced loops that are two evenly spaced runs, and not one, would otherwise take a copy.
    outer, *inner = merge(columns, indices) or [()]
    is_pair = len(inner) == 1 and all(any(varies(index, run) for index in loaded) for run in (outer, *inner))
    joined = outer if is_pair and not reader.ranks and not find(values, "contract", "cumsum") else ()
    costs = {
        run: _row_cost(run, columns[len(joined) :], by_vector_cores, graph, bool(joined))
        for run in candidates
    }
    rows = min(costs, key=costs.__getitem__, default=())
    return [run for run in runs if run != rows], rows, columns, joined


def _matmul_of(reader: Reader, factor: Elements) -> Matmul:
    return next(
        matmul
        for matmul in reader.region.ordered(Matmul)
        if any(node.detail.index == factor.index for node in find(reader.readings[matmul].values(), "load"))
    )


def _before_reduction(region: Region, matmul: Value) -> Value:
    """Where to stop so that a matmul keeps its pointwise epilogue: just before the first reduction of it."""
    follows = {matmul}
    for value in region.ordered(Value):
        if not follows.isdisjoint(value.sources):
            if isinstance(value, Reduce):
                source = value.source
                while source.origin is value.origin and source is not matmul:
                    source = next(each for each in source.sources if each in follows)
                # What the reduction alone reads is cheaper to compute again than to store beside its source.
                while (
                    isinstance(source, Pointwise)
                    and len(source.sources) == 1
                    and len(source.users) == 1
                    and len(source.source.users) > 1
                    and source.source.node
                ):
                    source = source.source
                return source
            follows.add(value)
    return matmul


def _row_cost(
    rows: Run, columns: Run, loads: Sequence[Index], graph: Graph, is_joined: bool
) -> tuple[int, ...]:
    """Ranks choices of rows: enough of them, then few operands to copy, then the most.

    Joined loops spread over the cores too, so with them any number of rows is enough.
    """

    def is_copied(index: Index) -> bool:
        steps = [stride(index, run) for run in (rows, columns) if varies(index, run)]
        return bool(steps) and 1 not in steps

    count = graph.hint(length(rows))
    return 0 if is_joined else -min(count, GOOD_ROWS), sum(map(is_copied, loads)), -count
