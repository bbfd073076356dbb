"""The tensors that a kernel is given: views where the chip can load them, copies, and tables of indices."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pto_inductor.lowering.expr import Expr
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.indexing import Index, Lookup
from pto_inductor.lowering.sizes import rounded_up
from pto_inductor.lowering.values import GroupedMatmul, Value, read_as
from pto_inductor.scheduler.form import (
    PART,
    Axis,
    Dims,
    Operand,
    batch_axes,
)
from pto_inductor.scheduler.recognition.feeds import Made
from pto_inductor.scheduler.recognition.fusion import Argument, Window
from pto_inductor.scheduler.recognition.places import Elements, Groups, Numbers, Run
from pto_inductor.scheduler.recognition.reader import Reader
from pto_inductor.scheduler.recognition.region import Cut, halfway
from pto_inductor.scheduler.recognition.runs import Along, length, stride, varies, window_of
from pto_inductor.torch_private import unset_fake_temporarily

Grains = tuple[tuple[Axis, int], ...]


class Operands:
    def __init__(self, reader: Reader, graph: Graph, batch: Sequence[Run], joined: Run) -> None:
        self.reader, self.graph = reader, graph
        self.batch = [Along(*each) for each in zip(batch_axes(len(batch)), batch, strict=True)]
        self.batch += [Along(PART, joined)] * bool(joined)
        self._operands: dict[Operand, Argument] = {}
        self._names: Counter[str] = Counter()
        self._making: tuple[str, Made] | None = None  # the factor whose tensors are being bound
        self._unread: dict[tuple[Operand, Argument], Operand] = {}

    def _batch_of(self, index: Index) -> list[Along | None]:
        """What is the same for all that is reduced lacks PART, so that a merge of the parts can take it."""
        return [None if each.axis == PART and not varies(index, each.run) else each for each in self.batch]

    def _name(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}{self._names[stem]}"

    def _operand(
        self, name: str, elements: Elements, last: tuple[Along | None, Along | None], grains: Grains = ()
    ) -> Expr:
        """Passes a view wherever the chip can load it, and else a contiguous copy."""
        value, index = elements.value, elements.index
        if index.lookups:
            return self._indexed(name, elements, last, grains).value
        runs = [each.run if varies(index, each.run) else () for each in self.batch]
        runs += [each.run if each else () for each in last]
        shape, steps = tuple(rounded_up(length(run)) for run in runs), [stride(index, run) for run in runs]
        dtype = read_as(value.dtype)
        present = [dim for dim in (-1, -2) if last[dim]]
        is_even = (
            None not in steps and dtype == value.dtype and all(steps[d] != 0 or not runs[d] for d in present)
        )
        dense = next((dim for dim in present[: 1 if grains else 2] if steps[dim] == 1 or not runs[dim]), None)
        if is_even and (dense or not present):
            for dim, other in (-1, -2), (-2, -1):  # a dimension of size 1 gets the stride of a dense tensor
                if not runs[dim]:
                    steps[dim] = 1 if dim == (dense or -1) else shape[other]
            argument = Argument(Window(value, shape, tuple(steps), index.offset), dtype)
        else:
            self.reader.require_whole((loop,) for run in runs if len(run) > 1 for loop in run)
            argument, dense = Argument(window_of(elements, runs), dtype, shape), next(iter(present), None)
        axes = [each.axis if each else None for each in (*self._batch_of(index), *last)]
        operand = Operand(self._name(name), dtype, tuple(axes), axes[dense] if dense else None, grains=grains)
        self._operands[operand] = argument
        return operand.value

    def _indexed(
        self, name: str, elements: Elements, last: tuple[Along | None, Along | None], grains: Grains
    ) -> Operand:
        """Tables may vary along the batch and the lines of a tile. Each line is then a run of memory."""
        index, groups = elements.index, self.reader.groups
        lookups = sorted(index.lookups, key=lambda each: -self.graph.hint(index.step(each)))
        origin: Any = lookups[0].name
        tables = [each for each in lookups if not isinstance(each.name, GroupedMatmul)]
        looked = {loop for each in tables for loop in each.index.loops}
        picked = [each for each in last if each and looked & set(each.run)]
        along = picked[0] if picked else None
        pages = along.run[: max(map(along.run.index, looked & set(along.run))) + 1] if along else ()
        slots = along.run[len(pages) :] if along else ()
        paged = along.axis if along and slots else None

        batch = [each.run if varies(index.direct, each.run) else () for each in self.batch]
        plane = [slots if each is along and slots else each.run if each else () for each in last]
        steps = [stride(index, run) for run in (*batch, *plane)]
        candidates = (dim for dim in (-1, -2) if last[dim] and last[dim] is not along)
        dense = next((dim for dim in candidates if steps[dim] == 1 or not plane[dim]), None)
        repeats = any(plane[dim] and steps[dim] == 0 for dim in (-1, -2))
        is_even = None not in steps and not (slots and (varies(index.direct, pages) or repeats))
        is_even = is_even and not (grains and (dense != -1 or (along and along.axis in dict(grains))))
        if len(picked) > 1 or not is_even or (any(last) and not dense):
            culprit = self.reader.fed_as(self._making[1]) if self._making and not tables else origin
            raise Cut(culprit, "its indices do not pick whole runs of memory")
        if dense:
            steps[dense] = 1

        shape = (
            *map(length, batch),
            *(each.size for each in lookups),
            *(rounded_up(length(run)) for run in plane),
        )
        strides = (*steps[:-2], *map(index.step, lookups), *steps[-2:])
        axes = [
            each.axis if each else None for each in (*self._batch_of(index), *[None] * len(lookups), *last)
        ]
        found = [
            self._ends(groups) if groups and each not in tables else self._table(each, along, pages, paged)
            for each in lookups
        ]
        operand = Operand(
            self._name(name),
            elements.value.dtype,
            tuple(axes),
            axes[dense] if dense else None,
            tuple(found),
            paged,
            grains=grains,
        )
        self._operands[operand] = Argument(
            Window(elements.value, shape, strides, index.offset), operand.dtype
        )
        if along and paged:
            self._ruler(
                tables[0].table, along
            )  # neither the pages nor the slots give the length of their axis
        return operand

    def _table(self, lookup: Lookup, along: Along | None, pages: Run, paged: Axis | None) -> Operand:
        index, origin = lookup.index, lookup.name
        along = along if varies(index, pages) else None
        runs = [
            *(each.run if varies(index, each.run) else () for each in self.batch),
            pages if along else (),
            (),
        ]
        steps = tuple(stride(index, run) for run in runs)
        if None in steps:
            raise Cut(origin, "its indices are not evenly spaced along the kernel's loops")
        window = Window(lookup.table, tuple(rounded_up(length(run)) for run in runs), steps, index.offset)
        axes = tuple(each.axis if each else None for each in (*self._batch_of(index), along, None))
        return self._scalars_of("table", window, axes, paged=paged if along else None, wraps=origin.wraps)

    def _codebook(self, numbers: Numbers) -> Expr:
        value, rank = numbers.value, len(self.batch) + 2
        operand = Operand(
            self._name("codebook"), read_as(value.dtype), (None,) * rank, None, codebook=numbers.count
        )
        window = Window(value, (*[1] * (rank - 1), numbers.count), (1,) * rank, numbers.index.offset)
        self._operands[operand] = Argument(
            window, operand.dtype, None if operand.dtype == value.dtype else window.shape
        )
        return operand.value

    def _constant_numbers(self, codebook: Operand) -> list[float] | None:
        window = self._operands[codebook].window
        tensor = self.graph.constant(window.value)
        if tensor is None or tensor.shape != (codebook.codebook,):
            return None
        with unset_fake_temporarily():
            return tensor.tolist()

    def _require_length(self, along: Along) -> None:
        """Where each element of every operand serves several positions, none gives the axis's length."""
        axis = along.axis
        if along.run and not any(
            axis in each.dims and each.paged != axis and each.grain(axis) == 1 for each in self._operands
        ):
            self._ruler(next(iter(self._operands.values())).window.value, along)

    def _ruler(self, value: Value, along: Along) -> None:
        """An operand that is only as long as an axis. Nothing reads it, so it may lie over any value."""
        rank = len(self.batch)
        window = Window(value, (*[1] * rank, length(along.run), 1), (0,) * (rank + 2))
        self._scalars_of("extent", window, (*[None] * rank, along.axis, None))

    def _ends(self, groups: Groups) -> Operand:
        ends, rank = groups.ends.value, len(self.batch)
        if ends.shape != (1,) and ends.strides != (1,):
            raise Cut(groups.matmul, "the ends of its groups are not side by side in memory")
        window = Window(ends, (*[1] * rank, *ends.shape, 1), (*[0] * rank, 1, 1))
        return self._scalars_of("ends", window, (None,) * (rank + 2))

    def _scalars_of(self, stem: str, window: Window, axes: Dims, **traits: Any) -> Operand:
        """An operand that no tile holds. Equal ones are passed once."""
        unnamed, argument = (
            Operand(stem, window.value.dtype, axes, None, **traits),
            Argument(window, window.value.dtype),
        )
        if (unnamed, argument) not in self._unread:
            operand = self._unread[unnamed, argument] = dataclasses.replace(unnamed, name=self._name(stem))
            self._operands[operand] = argument
        return self._unread[unnamed, argument]

    def _spanning_arguments(self) -> tuple[Argument, ...]:
        """The arguments, with any batch axis that none of them has given to one, by a stride of 0."""
        arguments = list(self._operands.values())
        missing = [dim for dim in range(len(self.batch)) if all(each.shape[dim] == 1 for each in arguments)]
        if missing:
            first = next((each for each in arguments if each.packed_shape is None), None)
            if first is None:
                raise Cut(halfway(self.reader.region), "no operand gives the length of one of its axes")
            window = first.window
            shape = [
                length(self.batch[dim].run) if dim in missing else n for dim, n in enumerate(window.shape)
            ]
            wider = Window(window.value, tuple(shape), window.strides, window.offset)
            arguments[arguments.index(first)] = Argument(wider, first.dtype)
        return tuple(arguments)
