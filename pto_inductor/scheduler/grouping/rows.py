"""Builds row groups: pointwise ops and row reductions, on the results of up to two matmuls."""

from __future__ import annotations

from collections.abc import Sequence

from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.groups import Operand, RowGroup
from pto_inductor.lowering.indexing import Index, flat_index
from pto_inductor.lowering.nodes import op_name
from pto_inductor.lowering.values import Matmul, Pointwise, Reduce, Value, is_copy
from pto_inductor.scheduler.grouping.binding import (
    Binder,
    Grid,
    in_memory_order,
    length,
    merge,
    stored_at,
    stride,
    varies,
)
from pto_inductor.scheduler.grouping.kernel import Kernel
from pto_inductor.scheduler.grouping.reader import Access, Contraction, Reader, Run, indices_of, with_splits
from pto_inductor.scheduler.grouping.region import Cut, Region

MAX_MATMULS = 2
GOOD_ROWS = GOOD_COLUMNS = 64  # tiles run well from about this size up
_CASTS = ("_to_copy", "convert_element_type")
_TOO_PLAIN_TO_NAME = frozenset({"add", "sub", "mul", "div", "neg", "pow", "where", "addmm", "baddbmm"})


def row_kernel(region: Region, graph: Graph) -> Kernel:
    return with_splits(region, lambda reader: _build(reader, graph))


def _build(reader: Reader, graph: Graph) -> Kernel:
    region, root = reader.region, reader.region.roots[0]
    place = tuple(map(flat_index, reader.enter(root.shape)))
    nodes = postorder([reader.read(root, place)])
    reader.check_no_waste()
    contractions = {
        node.detail: value
        for value in region.ordered(Matmul)
        for each in reader.readings[value].values()
        for node in postorder([each])
        if node.op == "matmul" and node in nodes
    }
    if len(contractions) > MAX_MATMULS:
        raise Cut(next(iter(contractions.values())), f"a kernel holds at most {MAX_MATMULS} matmuls")

    stores = {value: _store(reader, value) for value in region.outputs}
    grid = _choose_grid(reader, nodes, list(stores.values()), contractions, graph)
    binder = Binder(reader, grid, graph)
    factors: dict[tuple[str, Access], Operand] = {}
    for each in contractions:
        left, right = _oriented(each, grid.columns)
        for name, access, axes in (
            ("left", left, (grid.rows, each.depth)),
            ("right", right, (each.depth, grid.columns)),
        ):
            if (name, access) not in factors:
                factors[name, access] = binder.factor(name, access, *axes)
        binder.matmuls[each] = factors["left", left], factors["right", right]

    values = [next(iter(reader.readings[value].values())) for value in stores]
    for (value, access), raw, bound in zip(stores.items(), values, binder.translate(values), strict=True):
        per_row = bool(grid.columns) and not varies(access.index, grid.columns)
        result = binder.output("out", bound, access, grid.rows, None if per_row else grid.columns)
        if result.scatter and value is not root and not per_row:
            raise Cut(value, "it is laid out unlike the kernel's other outputs")
        assert not (per_row and reader.varies_along_row(raw))
    if not binder.operands:
        raise Cut(root, "it is arithmetic on single numbers")
    return binder.finish(RowGroup, _name(region))


def _store(reader: Reader, value: Value) -> Access:
    rows = [axis for axis in reader.loops if axis not in (reader.columns or ())]
    access = stored_at(reader, value, reader.loops) or stored_at(reader, value, rows)
    if access is None:
        raise Cut(value, "the kernel would not compute each of its elements once")
    return access


def _oriented(contraction: Contraction, columns: Run) -> tuple[Access, Access]:
    """The factors, with the one that runs along the columns last. Swapping them transposes the product."""
    left, right = contraction.left, contraction.right
    return (right, left) if varies(left.index, columns) else (left, right)


def _choose_grid(
    reader: Reader,
    nodes: list[Expr],
    stores: list[Access],
    contractions: dict[Contraction, Matmul],
    graph: Graph,
) -> Grid:
    root = reader.region.roots[0]
    loaded = indices_of([node for node in nodes if node.op != "position"])
    indices = [*indices_of(nodes), *(each.index for each in stores)]
    columns = reader.columns
    axes = in_memory_order(
        (axis for axis in reader.loops if axis not in (columns or ())), stores[0].index, graph
    )
    if columns is None:
        columns = merge(axes, indices)[-1] if axes else ()
        # Rows are what spreads a pointwise kernel over the cores, so some loops are left for them.
        while not contractions and columns and graph.hint(length(columns[1:])) >= GOOD_COLUMNS:
            columns = columns[1:]
        axes = axes[: len(axes) - len(columns)]
    if not contractions and not any(varies(index, columns) or not columns for index in loaded):
        raise Cut(root, "it fills rows from indices and single numbers alone")

    rights = []
    for each, value in contractions.items():
        left, right = _oriented(each, columns)
        if varies(left.index, columns):
            reason = "what follows it runs along neither its rows nor its columns"
            raise Cut(_before_reduction(reader.region, value), reason)
        rights.append(right.index)

    runs = merge(axes, indices)
    candidates = [
        run
        for run in runs
        if any(varies(index, run) for index in loaded) and not any(varies(index, run) for index in rights)
    ]
    rows = min(candidates, key=lambda run: _row_cost(run, columns, nodes, graph), default=())
    return Grid(tuple(run for run in runs if run != rows), rows, columns)


def _before_reduction(region: Region, matmul: Value) -> Value:
    """Where to stop so that a matmul keeps its pointwise epilogue: just before the first reduction of it."""
    follows = {matmul}
    for value in region.ordered(Value):
        if not follows.isdisjoint(value.sources):
            if isinstance(value, Reduce):
                source = value.source
                while source.origin is value.origin and source is not matmul:
                    source = next(each for each in source.sources if each in follows)
                return source
            follows.add(value)
    return matmul


def _row_cost(rows: Run, columns: Run, nodes: Sequence[Expr], graph: Graph) -> tuple[int, int, int]:
    """Ranks choices of rows: enough of them, then few operands to copy, then the most."""

    def is_copied(index: Index) -> bool:
        return varies(index, columns) and stride(index, columns) != 1 and stride(index, rows) != 1

    count = graph.hint(length(rows))
    loads = [node.detail.index for node in nodes if node.op == "load"]
    return -min(count, GOOD_ROWS), sum(map(is_copied, loads)), -count


def _name(region: Region) -> str:
    """A name from the ops that say most about the kernel, such as `matmul_gelu`."""
    computed = [
        each for each in region.ordered(Value) if isinstance(each, Pointwise | Reduce) and not is_copy(each)
    ]
    ops = list(dict.fromkeys(op_name(each.origin) for each in computed if each.dtype.is_floating_point))
    ops = [op for op in ops if op not in _CASTS]
    telling = [op for op in ops if op not in _TOO_PLAIN_TO_NAME] or ops
    words = ["bias" if op.endswith("mm") else op.strip("_").removeprefix("native_") for op in telling[-2:]]
    return "_".join(["matmul"] * bool(region.ordered(Matmul)) + words) or "pointwise"
