"""Gives a kernel's loops the names of axes, and makes what it reads and writes a form's tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import fx

from pto_inductor import chip
from pto_inductor.lowering.expr import (
    REDUCTIONS,
    Expr,
    cast,
    const,
    contract,
    find,
    postorder,
    rewrite,
    uncast,
)
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.indexing import Index, flat_index
from pto_inductor.lowering.nodes import op_name
from pto_inductor.lowering.rules.ranges import is_range
from pto_inductor.lowering.sizes import Size, contiguous_strides, quotient
from pto_inductor.lowering.values import Concat, Iota, Pick, Store, Value, read_as
from pto_inductor.scheduler.form import (
    COLUMN,
    DEPTH,
    LONGEST_AXIS,
    MEMBER,
    PAIR,
    ROW,
    Contraction,
    Division,
    Form,
    Operand,
    Output,
    Scalar,
    loads,
    opened,
)
from pto_inductor.scheduler.recognition.codes import by_bytes, microscaled, phase
from pto_inductor.scheduler.recognition.culprits import packed_beside
from pto_inductor.scheduler.recognition.feeds import Made
from pto_inductor.scheduler.recognition.fusion import Fusion, Labels, Result
from pto_inductor.scheduler.recognition.operands import Operands
from pto_inductor.scheduler.recognition.places import Elements, Groups, Numbers, Run
from pto_inductor.scheduler.recognition.reader import Reader
from pto_inductor.scheduler.recognition.region import MAX_INPUTS, TOO_BIG, Cut, halfway
from pto_inductor.scheduler.recognition.runs import Along, length, stride, varies, window_of, without_shared

_LANES = chip.REGISTER_BYTES // 4
_INDEXING = ("index", "index_select", "embedding", "index_put_", "index_copy_")


class Binder(Operands):
    """Collects a form's operands, scalars and outputs. Names follow from structure alone."""

    def __init__(
        self,
        reader: Reader,
        graph: Graph,
        batch: Sequence[Run],
        plane: tuple[Along, Along],
        streamed: Along,
        joined: Run = (),
    ) -> None:
        """The vector cores' operands have the axes of `plane` as their last two dimensions.

        Reductions run over the loops of `streamed`, and over those of `joined` too.
        """
        super().__init__(reader, graph, batch, joined)
        self.plane, self.streamed, self.joined = plane, streamed, joined
        self._scalars: dict[tuple[Size | Value, torch.dtype], Scalar] = {}
        self._outputs: dict[Output, Result] = {}
        self._known: dict[Expr, Expr] = {}
        self._spanned: list[Along] = []  # the axes of made factors
        self._superseded: set[Operand] = set()  # those of made factors that the cube takes as they are
        self._factors: dict[tuple[Elements | Made, Along, Along], Expr] = {}
        reader.require_whole(each.run for each in (*self.batch, *plane))
        if reader.groups and not self._takes_groups(reader.groups):
            raise Cut(reader.groups.matmul, "what follows it does not run along its groups")

    def _takes_groups(self, groups: Groups) -> bool:
        if groups.number is None:
            return not self.batch and self.plane[0].run == groups.divided
        return len(self.batch) <= 1 and groups.number == flat_index(self.batch[0].run if self.batch else ())

    def factor(self, name: str, elements: Elements | Made, first: Along, second: Along) -> Expr:
        """An operand of a matmul, which has both of its axes even where their length is 1."""
        key = elements, first, second
        if key not in self._factors:
            if isinstance(elements, Made):
                self._factors[key] = self._made(name, elements, first, second)
                return self._factors[key]
            self._factors[key] = self._operand(name, elements, (first, second))
            operand = self._factors[key].detail
            # The cube would copy a few bytes at a time, unless it reads the keys of attention.
            picked = {axis for table in operand.tables for axis in table.dims[-2:] if axis}
            if picked and not (self.reader.chained and picked == {COLUMN} == {self.streamed.axis}):
                raise Cut(elements.index.lookups[0].name, "a matmul's rows are gathered ahead of it")
        return self._factors[key]

    def _made(self, name: str, made: Made, first: Along, second: Along) -> Expr:
        """Its tiles lie as those of its main tensor do, and all that it reads is bound in that plane."""
        steps = [stride(made.index, without_shared(made.index, each.run)) for each in (first, second)]
        lines, lanes = (second, first) if steps[0] == 1 and steps[1] != 1 else (first, second)
        outside, self.plane, self._known = (self.plane, self._known), (lines, lanes), {}
        self._making = name, made
        formula = self.translate(made.formula)
        main = self._known[made.main].detail
        (self.plane, self._known), self._making = outside, None
        self._spanned += [lines, lanes]

        if found := by_bytes(formula, main):
            formula, as_bytes = found
            self._operands[as_bytes] = self._operands.pop(main)
        weaves = PAIR.index in postorder([formula])
        for operand in loads([formula]):
            grain = operand.grain(lanes.axis) / (1 + weaves) if lanes.axis in operand.dims else 1
            is_words = operand == main and operand.dtype == torch.int32 and grain == 8 and not weaves
            if not (grain % _LANES == 0 or grain in (1, 16, 32) or is_words):
                culprit = packed_beside(self.reader.region, self.reader.readings, made)
                reason = "its scales or codes are in groups that no register holds"
                raise Cut(culprit or self.reader.fed_as(made), reason)
        is_shared = weaves or any(each.grain(lanes.axis) > 1 for each in loads([formula]))
        starts_anywhere = (
            lanes == self.streamed
            if self.reader.chained
            else self.reader.groups and self.reader.groups.divided == lanes.run
        )
        if is_shared and starts_anywhere:
            raise Cut(self.reader.fed_as(made), "a tile could start inside a group of its scales or codes")
        if weaves and lanes.axis.index in postorder([formula]):
            raise Cut(self.reader.fed_as(made), "its packed codes are mixed with positions")
        dims = (*(each.axis for each in self.batch), first.axis, second.axis)
        return Operand(self._name(f"{name}_made"), formula.dtype, dims, lanes.axis, made_of=formula).value

    def contraction(self, node: Expr, left: Expr, right: Expr, over: Contraction) -> None:
        """Says what one of the reader's contractions is in the form."""
        is_made = all(each.op == "load" and each.detail.made_of for each in (left, right))
        if is_made and quotient(length(node.detail), 2 * chip.MX_GROUP) is not None:
            first, second = (microscaled(each, over.axis, self._constant_numbers) for each in (left, right))
            # The cube applies both sides' scales itself, but does not mix fp4 with fp8.
            if first and second and first[0].grains == second[0].grains:
                left, right = self._with_scales(left, *first), self._with_scales(right, *second)
        self._known[node] = contract(left, right, over)

    def _with_scales(self, factor: Expr, codes: Operand, scales: Operand) -> Expr:
        """The cube gets operands of its own, since another matmul may take the same factor widened."""
        own = dataclasses.replace(scales, name=f"{codes.name}_exponents")
        scaled = dataclasses.replace(codes, name=f"{codes.name}_codes", scales=own)
        self._operands |= {scaled: self._operands[codes], own: self._operands[scales]}
        self._superseded.update(loads([factor.detail.made_of]))
        return scaled.value

    def translate(self, root: Expr) -> Expr:
        return rewrite([root], self._translate, self._known)[0]

    def output(
        self, name: str, value: Expr, elements: Elements, first: Along, second: Along | None
    ) -> Result:
        """Adds an output over two axes, or over `first` alone."""
        value = self.translate(value)
        across = getattr(uncast(value).detail, "across", None)
        batch = (each if each and each.axis != across else None for each in self._batch_of(elements.index))
        dims = [*batch, first, second]
        runs = [each.run if each else () for each in dims]
        steps = [stride(elements.index, run) for run in runs]
        nesting = list(range(len(dims)))
        if second:
            nesting[:-1] = sorted(nesting[:-1], key=lambda dim: -self.graph.hint(steps[dim] or 0))
        dense = contiguous_strides([length(runs[dim]) for dim in nesting])
        fits = all(not runs[dim] or steps[dim] == step for dim, step in zip(nesting, dense, strict=True))
        result = Result(elements.value, None if fits else window_of(elements, runs))
        output = Output(
            self._name(name),
            value,
            tuple(each.axis if each else None for each in dims),
            (second or first).axis,
            tuple(nesting) if fits and nesting != sorted(nesting) else None,
            length=length(second.run) if second and second.run == self.reader.ranks != () else None,
        )
        self._outputs[output] = result
        return result

    def store(
        self, store: Store, value: Expr, elements: Elements, first: Along, second: Along | None
    ) -> None:
        """Adds an output that goes into a tensor which the kernel is given."""
        target = self._operand("target", elements, (first, second)).detail
        if self._operands[target].packed_shape or target.dense is None:
            raise Cut(store, "the chip cannot write to elements that are so far apart")
        output = Output(self._name("out"), self.translate(value), target.dims, target.dense, target=target)
        self._outputs[output] = Result(store)

    def form(self, name: str) -> Form:
        values = opened(each.value for each in self._outputs)
        for each in self._superseded.difference(node.detail for node in find(values, "load")):
            del self._operands[each]
        for along in self._spanned:
            self._require_length(along)
        groups = self.reader.groups
        grouped = Division(ROW if groups.number is None else DEPTH, self._ends(groups)) if groups else None
        if not self._operands:
            raise Cut(self.reader.region.roots[0], "it is arithmetic on single numbers")
        if len(self._operands) > MAX_INPUTS + 4:
            raise Cut(halfway(self.reader.region), TOO_BIG)
        (held,) = (each.axis for each in self.plane if each != self.streamed)
        return Form(
            name,
            tuple(each.axis for each in self.batch),
            held,
            self.streamed.axis,
            tuple(self._operands),
            tuple(self._scalars.values()),
            tuple(self._outputs),
            joined=bool(self.joined),
            groups=grouped,
        )

    def fusion(self, form: Form) -> Fusion:
        region = self.reader.region
        nodes = dict.fromkeys(
            node for each in region.ordered(Value) for node in (each.origin, each.node) if node
        )
        # Indexing by ranges reads no index, so the nodes that make those are only for ATen to fall back on.
        indices = (each for node in nodes if op_name(node) in _INDEXING for each in node.all_input_nodes[1:])
        waiting = [each for each in indices if is_range(self.graph.value_of[each])]
        while waiting:
            node = waiting.pop()
            if node not in nodes and isinstance(node.meta.get("val"), torch.Tensor):
                nodes[node] = None
                waiting += node.all_input_nodes
        nodes = dict.fromkeys(sorted(nodes, key=self.graph.position.__getitem__))
        inputs = dict.fromkeys(
            each
            for node in nodes
            for each in node.all_input_nodes
            if each not in nodes and isinstance(each.meta.get("val"), torch.Tensor)
        )
        labels = [
            Labels(_labels_node(each), each.source.shape[each.dim], each.ignored)
            for each in region.ordered(Pick)
        ]
        return Fusion(
            form,
            self._spanning_arguments(),
            tuple(number for number, _ in self._scalars),
            tuple(self._outputs.values()),
            tuple(labels),
            tuple(nodes),
            tuple(inputs),
        )

    def _translate(self, node: Expr) -> Expr:
        match node.op:
            case "load":
                self._known[node] = self._load(node.detail)
                return self._known[node]
            case "number":
                return self._number(node.detail, node.dtype)
            case "position":
                return self._position(node.detail)
            case "members":
                return MEMBER.size
            case "size" if self.joined:
                return self._number(length(node.detail), node.dtype)
            case op if op in ("size", "cumsum", *REDUCTIONS):
                return Expr(op, node.dtype, node.args, self.streamed.axis)
        return node

    def _number(self, number: Size | Value, dtype: torch.dtype) -> Expr:
        if isinstance(number, int):
            return const(number, dtype)
        if (number, dtype) not in self._scalars:
            self._scalars[number, dtype] = Scalar(self._name("scalar"), dtype)
        return self._scalars[number, dtype].value

    def _load(self, elements: Elements) -> Expr:
        value = elements.value
        if isinstance(elements, Numbers):
            return self._codebook(elements)
        # Python floats reach the graph as float64 tensors, which stay on the host whatever the device.
        is_number = not value.shape and _device(value).type == "cpu"
        if is_number and (value.dtype == torch.float64 or _device(self.reader.region.roots[0]).type != "cpu"):
            wide = torch.float32 if value.dtype.is_floating_point else torch.int64
            return cast(self._number(value, wide), read_as(value.dtype))
        first, second = (each if varies(elements.index, each.run) else None for each in self.plane)
        if self._making:
            return self._of_factor(elements, first, second)
        lone = first or second
        name = "x" if first and second else f"per_{lone.axis.name}" if lone else "uniform"
        return self._operand("mask" if value.dtype == torch.bool else name, elements, (first, second))

    def _of_factor(self, elements: Elements, first: Along | None, second: Along | None) -> Expr:
        assert self._making
        name, made = self._making
        own = [
            each and Along(each.axis, without_shared(elements.index, each.run)) for each in (first, second)
        ]
        grains = tuple(
            (each.axis, length(each.run[len(kept.run) :]))
            for each, kept in zip((first, second), own, strict=True)
            if each and kept and kept != each
        )
        if elements.index.lookups and first and not second:
            # A table picks whole lines of a tile, so a scale for each line is given a line of its own.
            own[1], grains = Along(self.plane[1].axis, ()), (*grains, (self.plane[1].axis, LONGEST_AXIS))
        if not all(isinstance(grain, int) for _, grain in grains):
            raise Cut(self.reader.fed_as(made), "the size of its groups of scales is not fixed")
        is_main = elements == made.main.detail
        node = self._operand(name if is_main else f"{name}_scale", elements, (own[0], own[1]), grains)
        if is_main and self._operands[node.detail].packed_shape:
            raise Cut(self.reader.fed_as(made), "its elements are not evenly spaced along the matmul")
        return node

    def _position(self, index: Index) -> Expr:
        last = self.plane[1].run[-1:]
        if (
            self._making
            and last
            and last[0].size == 2
            and index == flat_index(last) != flat_index(self.plane[1].run)
        ):
            return PAIR.index
        result = const(0, torch.int64)
        for each in (*self.batch, *self.plane):
            step = stride(index, each.run)
            if step is None:
                result += self._periodic(index, each)
            elif step != 0:
                result += each.axis.index * self._number(step, torch.int64)
        return result + self._number(index.offset, torch.int64)

    def _periodic(self, index: Index, along: Along) -> Expr:
        """A position within a word of packed codes."""
        result = const(0, torch.int64)
        for at, loop in enumerate(along.run):
            if step := index.step(loop):
                period, inner = length(along.run[at:]), length(along.run[at + 1 :])
                if not self._making or period not in (2, 4, 8, 16, 32):
                    raise Cut(self._source_of(index), "it is not evenly spaced along the kernel's rows")
                result += (phase(along.axis, period) >> (inner.bit_length() - 1)) * self._number(
                    step, torch.int64
                )
        return result

    def _source_of(self, index: Index) -> Value:
        """The value to store so that an uneven position is no longer needed."""
        readings = self.reader.readings
        ranges = [each for each in self.reader.region.ordered(Iota) if (index,) in readings[each]]
        others = [each for each in self.reader.region.ordered(Value) if isinstance(each, Concat | Pick)]
        return ranges[0] if ranges else self.reader.reread() or others[0]


def _device(value: Value) -> torch.device:
    return (value.node or value.origin).meta["val"].device


def _labels_node(pick: Pick) -> fx.Node:
    return pick.origin.all_input_nodes[1]
