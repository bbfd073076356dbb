"""Checks where a kernel will load and store, as far as the host can tell without waiting for a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pto_inductor.lowering import Refusal
from pto_inductor.scheduler.form import Form, Operand
from pto_inductor.scheduler.sizes import sources_of
from pto_inductor.targets.cpu.script import Kind

QuickTest = tuple[Kind, tuple[int, ...], int]  # with the places of the operands that it tests, and its limit


class OddIndices(Refusal):
    """The values of this one call are for ATen, which raises its own error or has its own order."""


def checker(form: Form) -> Callable[[Sequence[Tensor]], None] | None:
    """A function of the form's operands, or None if there is nothing to check."""
    ends = form.groups and form.groups.ends
    place = {operand: number for number, operand in enumerate(form.operands)}
    tables: dict[Operand, list[tuple[int, int]]] = {}  # with each tensor and dimension that it picks from
    for operand in form.operands:
        for table, dim in zip(operand.tables, operand.entry_dims, strict=True):
            if table != ends:
                tables.setdefault(table, []).append((place[operand], dim))
    scans = [(place[table], table.wraps, picked) for table, picked in tables.items()]
    targets = [each.target for each in form.outputs if each.target and each.target.tables]
    written = [place[each.target] for each in form.outputs if each.target]
    read = [number for number in place.values() if number not in written]
    if form.groups:
        divided, along = sources_of(form, form.groups.axis)[0]

    def check(tensors: Sequence[Tensor]) -> None:
        if any(_overlap(tensors[a], tensors[b]) for a in written for b in read):
            raise OddIndices("it would write to memory that it also reads")
        if not tensors[0].is_cpu:
            return
        for table, wraps, picked in scans:
            lowest, highest = tensors[table].aminmax()
            size = min(tensors[tensor].shape[dim] for tensor, dim in picked)
            if lowest.item() < -size * wraps or highest.item() >= size:
                raise OddIndices("an index is out of range")
        for target in targets:
            _require_distinct(
                target, tensors[place[target]], [tensors[place[each]] for each in target.tables]
            )
        if ends:
            given = [0, *tensors[place[ends]].flatten().tolist(), tensors[place[divided]].shape[along]]
            if given != sorted(given):
                raise OddIndices("the ends of the groups decrease, or overrun the tensor")

    return check if tables or ends or written else None


def quick_tests(form: Form, layouts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[QuickTest] | None:
    """Tests for a script, given each operand's shape and strides. What passes them passes `checker`'s."""
    ends = form.groups and form.groups.ends
    layout = dict(zip(form.operands, layouts, strict=True))
    shape = {operand: each[0] for operand, each in layout.items()}
    written = [each.target for each in form.outputs if each.target]
    tests: list[tuple[Kind, tuple[Operand, ...], int]] = [
        (Kind.APART, (a, b), 0) for a in written for b in form.operands if b not in written
    ]
    for operand in form.operands:
        picks = list(zip(operand.tables, (shape[operand][dim] for dim in operand.entry_dims), strict=True))
        tests += [(Kind.IN_RANGE, (table,), size) for table, size in picks if table != ends]
        spread = torch.broadcast_shapes(*(shape[each] for each in operand.tables if operand in written))
        if (writes := math.prod(spread)) > 1:
            # It is enough that one table, with an entry of its own for each write, has no two alike.
            table, size = max(picks, key=lambda pick: math.prod(shape[pick[0]]))
            if math.prod(shape[table]) != writes or not _is_dense(*layout[table]):
                return None
            tests.append((Kind.DISTINCT, (table,), size))
    if form.groups:
        divided, along = sources_of(form, form.groups.axis)[0]
        tests.append((Kind.RISING, (form.groups.ends,), shape[divided][along] + 1))
    if any(kind != Kind.APART and tested[0].dtype.itemsize < 4 for kind, tested, _ in tests):
        return None
    place = form.operands.index
    return [(kind, tuple(map(place, tested)), limit) for kind, tested, limit in dict.fromkeys(tests)]


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dims = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    return all(stride == math.prod(size for _, size in dims[:at]) for at, (stride, _) in enumerate(dims))


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Inputs that were apart when a graph was traced need not be so in a later call."""

    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return a.untyped_storage() is b.untyped_storage() and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _require_distinct(target: Operand, tensor: Tensor, tables: list[Tensor]) -> None:
    """Blocks would race for an entry that is written twice."""
    if all(table.numel() == 1 for table in tables):
        return
    entries = zip(tables, target.entry_dims, strict=True)
    starts: Tensor = sum((table.long() % tensor.shape[dim]) * tensor.stride(dim) for table, dim in entries)  # type: ignore[assignment]
    for dim, axis in enumerate(target.tables[0].dims[:-2]):
        if axis and starts.shape[dim] > 1 and tensor.shape[dim] > 1:
            starts = starts + _steps(starts, dim) * tensor.stride(dim)
    if lines := next((table.dims[-2] for table in target.tables if table.dims[-2] and not table.paged), None):
        starts = starts + _steps(starts, starts.dim() - 2) * tensor.stride(target.dims.index(lines))
    if len(set(starts.flatten().tolist())) < starts.numel():
        raise OddIndices("an index is given twice, and the last write counts")


def _steps(like: Tensor, dim: int) -> Tensor:
    return torch.arange(like.shape[dim]).view(-1, *[1] * (like.dim() - dim - 1))
