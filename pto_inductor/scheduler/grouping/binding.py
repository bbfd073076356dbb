"""Lays a kernel's loops out as batch, rows and columns, and its accesses as operands and outputs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.expr import Expr, const, rewrite
from pto_inductor.lowering.formulas import ZERO, simplify
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.groups import Group, Operand, Order, Output
from pto_inductor.lowering.indexing import Axis, Index
from pto_inductor.lowering.sizes import Size, contiguous_strides, plain, product
from pto_inductor.lowering.values import KERNEL_FLOATS, Concat, Iota, Pick, Value
from pto_inductor.scheduler.grouping.kernel import Argument, Kernel, Labels, Result, Window
from pto_inductor.scheduler.grouping.reader import Access, Contraction, Reader, Run
from pto_inductor.scheduler.grouping.region import MAX_INPUTS, TOO_BIG, Cut, halfway

_NAMES = {Order.PER_ROW: "per_row", Order.PER_COLUMN: "per_column", Order.UNIFORM: "uniform"}


def length(run: Run) -> Size:
    return product(axis.size for axis in run)


def stride(index: Index, run: Run) -> Size | None:
    """The step of an index along a run, or None if it is not even."""
    for outer, inner in itertools.pairwise(run):
        if index.step(outer) != plain(index.step(inner) * inner.size):
            return None
    return index.step(run[-1]) if run else 0


def varies(index: Index, run: Iterable[Axis]) -> bool:
    return not index.axes.isdisjoint(run)


def merge(axes: Iterable[Axis], indices: Sequence[Index]) -> list[Run]:
    """Joins neighbouring loops wherever every index steps through both evenly."""
    runs: list[Run] = []
    for axis in axes:
        if runs and all(stride(index, (runs[-1][-1], axis)) is not None for index in indices):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def in_memory_order(axes: Iterable[Axis], index: Index, graph: Graph) -> list[Axis]:
    return sorted(axes, key=lambda axis: -graph.hint(index.step(axis)))


def stored_at(reader: Reader, value: Value, loops: Iterable[Axis]) -> Access | None:
    """Where an output goes, if `loops` compute each of its elements exactly once."""
    places = list(reader.readings[value])
    if len(places) != 1:
        return None
    access, loops = Access.at(value, places[0]), tuple(loops)
    return access if access.index.axes == set(loops) and length(loops) == value.numel else None


@dataclass(frozen=True)
class Grid:
    batch: tuple[Run, ...]
    rows: Run
    columns: Run


class Binder:
    """Collects a kernel's operands, scalars and outputs. Names follow from structure alone."""

    def __init__(self, reader: Reader, grid: Grid, graph: Graph) -> None:
        self.reader, self.grid, self.graph = reader, grid, graph
        self.operands: dict[Operand, Argument] = {}
        self.scalars: dict[Size | Value, str] = {}
        self.outputs: dict[Output, Result] = {}
        self.matmuls: dict[Contraction, tuple[Operand, Operand]] = {}
        self._loads: dict[Access, Expr] = {}
        self._names: Counter[str] = Counter()

    def factor(self, name: str, access: Access, rows: Run, columns: Run) -> Operand:
        """An operand of a matmul, which has both of its axes even where their size is 1."""
        order, argument = self._lay_out(access, rows, columns, is_factor=True)
        return self._add_operand(name, order, argument)

    def translate(self, roots: Sequence[Expr]) -> list[Expr]:
        return rewrite(roots, self._translate)

    def output(self, name: str, value: Expr, access: Access, rows: Run, columns: Run | None) -> Result:
        """Adds an output over `rows` and `columns`, or one per row where `columns` is None."""
        runs = [*self.grid.batch, rows, columns or ()]
        steps = [stride(access.index, run) for run in runs]
        nesting = sorted(
            range(len(runs) - 1), key=lambda dim: -self.graph.hint(steps[dim] or 0) if runs[dim] else 0
        )
        if columns is None:
            nesting.sort()
        nested = [runs[dim] for dim in nesting] + [runs[-1]]
        dense = contiguous_strides([length(run) for run in nested])
        fits = all(
            not run or stride(access.index, run) == step for run, step in zip(nested, dense, strict=True)
        )
        result = Result(
            access.value, None if fits else _window(access, [axis for run in runs for axis in run])
        )
        in_order = not fits or nesting == sorted(nesting)
        dtype = access.value.dtype
        output = Output(self._name(name), value, dtype, columns is None, None if in_order else tuple(nesting))
        self.outputs[output] = result
        return result

    def finish(self, kind: Callable[..., Group], name: str, **fields: Any) -> Kernel:
        operands, scalars = tuple(self.operands), tuple(self.scalars.values())
        group = kind(name, len(self.grid.batch), operands, scalars, tuple(self.outputs), **fields)
        region = self.reader.region
        if len(self.operands) > MAX_INPUTS + 4:
            raise Cut(halfway(region), TOO_BIG)
        members = region.ordered(Value)
        nodes = dict.fromkeys(node for each in members for node in (each.origin, each.node) if node)
        inputs = dict.fromkeys(
            each
            for node in nodes
            for each in node.all_input_nodes
            if each not in nodes and isinstance(each.meta.get("val"), torch.Tensor)
        )
        bounds = dict.fromkeys(each.bound for each in members if not isinstance(each.bound, int | None))
        labels = [
            Labels(_labels_node(each), each.source.shape[each.dim], each.ignored)
            for each in region.ordered(Pick)
        ]
        return Kernel(
            group,
            self._spanning_arguments(),
            tuple(self.scalars),
            tuple(self.outputs.values()),
            length(self.grid.columns),
            tuple(bounds),
            tuple(labels),
            tuple(nodes),
            tuple(inputs),
        )

    def _name(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}{self._names[stem]}"

    def _add_operand(self, name: str, order: Order, argument: Argument) -> Operand:
        operand = Operand(self._name(name), argument.dtype, order)
        self.operands[operand] = argument
        return operand

    def _translate(self, node: Expr) -> Expr:
        match node.op:
            case "load":
                if node.detail not in self._loads:
                    self._loads[node.detail] = self._load(node.detail)
                return self._loads[node.detail]
            case "scalar":
                return self._number(node.detail)
            case "position":
                return self._position(node.detail.index)
            case "matmul":
                return Expr("matmul", detail=self.matmuls[node.detail])
        return simplify(node)

    def _number(self, number: Size | Value) -> Expr:
        if isinstance(number, int):
            return const(number)
        if number not in self.scalars:
            self.scalars[number] = self._name("scalar")
        return Expr("scalar", detail=self.scalars[number])

    def _load(self, access: Access) -> Expr:
        value = access.value
        if not value.shape and _device(value).type == "cpu":
            # Python floats reach the graph as float64 tensors, which stay on the host whatever the device.
            elsewhere = _device(value) != _device(self.reader.region.roots[0])
            if elsewhere or value.dtype not in (*KERNEL_FLOATS, torch.bool):
                number = self._number(value)
                return Expr("ne", (number, ZERO)) if value.dtype == torch.bool else number
        order, argument = self._lay_out(access, self.grid.rows, self.grid.columns, is_factor=False)
        name = "mask" if value.dtype == torch.bool else _NAMES.get(order, "x")
        return Expr("load", detail=self._add_operand(name, order, argument))

    def _position(self, index: Index) -> Expr:
        runs = [*self.grid.batch, self.grid.rows, self.grid.columns]
        result = ZERO
        for axis, run in enumerate(runs, -len(runs)):
            step = stride(index, run)
            if step is None:
                raise Cut(self._source_of(index), "it is not evenly spaced along the kernel's rows")
            if step != 0:
                result = simplify(result + simplify(Expr("index", detail=axis) * self._number(step)))
        return simplify(result + self._number(index.offset))

    def _source_of(self, index: Index) -> Value:
        """The value to store so that an uneven position is no longer needed."""
        readings = self.reader.readings
        ranges = [each for each in self.reader.region.ordered(Iota) if (index,) in readings[each]]
        others = [each for each in self.reader.region.ordered(Value) if isinstance(each, Concat | Pick)]
        return ranges[0] if ranges else self.reader.reread() or others[0]

    def _lay_out(self, access: Access, rows: Run, columns: Run, is_factor: bool) -> tuple[Order, Argument]:
        """Passes a view wherever the chip can load it, and else a contiguous copy."""
        value, index = access.value, access.index
        runs = [run if varies(index, run) else () for run in (*self.grid.batch, rows, columns)]
        if is_factor:
            runs[-2:] = rows, columns
        shape = tuple(map(length, runs))
        steps = [stride(index, run) for run in runs]
        dtype = value.dtype if value.dtype in (*KERNEL_FLOATS, torch.bool) else torch.float32
        order = None if None in steps or dtype != value.dtype else _order(shape[-2:], steps[-2:], is_factor)
        if order is None:
            order = _order(shape[-2:], contiguous_strides(shape[-2:]), is_factor)
            assert order is not None
            return order, Argument(_window(access, [axis for run in runs for axis in run]), dtype, shape)
        # Dimensions of size 1 get the strides that the order promises.
        if shape[-1] == 1:
            steps[-1] = shape[-2] if order is Order.COLUMN_MAJOR else 1
        if shape[-2] == 1:
            steps[-2] = 1 if order is Order.COLUMN_MAJOR else shape[-1]
        return order, Argument(Window(value, shape, tuple(steps), index.offset), dtype)

    def _spanning_arguments(self) -> tuple[Argument, ...]:
        """The arguments, with any batch axis that none of them has given to one, by a stride of 0."""
        arguments = list(self.operands.values())
        shapes = [each.packed_shape or each.window.shape for each in arguments]
        missing = [dim for dim in range(len(self.grid.batch)) if all(shape[dim] == 1 for shape in shapes)]
        if missing:
            first = next((each for each in arguments if each.packed_shape is None), None)
            if first is None:
                raise Cut(halfway(self.reader.region), "no operand gives the length of one of its axes")
            window = first.window
            shape = [
                length(self.grid.batch[dim]) if dim in missing else n for dim, n in enumerate(window.shape)
            ]
            wider = Window(window.value, tuple(shape), window.strides, window.offset)
            arguments[arguments.index(first)] = Argument(wider, first.dtype)
        return tuple(arguments)


def _order(shape: Sequence[Size], steps: Sequence[Size], is_factor: bool) -> Order | None:
    """How the chip can load the last two dimensions as they are, if it can."""
    present = [size != 1 for size in shape]
    if any(here and step == 0 for here, step in zip(present, steps, strict=True)):
        return None
    unit = [not here or step == 1 for here, step in zip(present, steps, strict=True)]
    if is_factor or all(present):
        return Order.ROW_MAJOR if unit[1] else Order.COLUMN_MAJOR if unit[0] else None
    if not all(unit):
        return None
    return Order.PER_ROW if present[0] else Order.PER_COLUMN if present[1] else Order.UNIFORM


def _window(access: Access, axes: Sequence[Axis]) -> Window:
    index = access.index
    return Window(access.value, tuple(axis.size for axis in axes), tuple(map(index.step, axes)), index.offset)


def _device(value: Value) -> torch.device:
    return (value.node or value.origin).meta["val"].device


def _labels_node(pick: Pick) -> fx.Node:
    return pick.origin.all_input_nodes[1]
