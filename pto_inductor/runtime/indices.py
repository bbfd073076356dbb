"""Checks where a kernel will load and store, as far as the host can tell without waiting for a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pto_inductor.lowering import Refusal
from pto_inductor.report.extents import span_of
from pto_inductor.scheduler.form import Form, Operand
from pto_inductor.scheduler.sizes import sources_of
from pto_inductor.targets.script import Kind

QuickTest = tuple[Kind, tuple[int, ...], int]  # with the places of the operands that it tests, and its limit


class OddIndices(Refusal):
    """The values of this one call are for ATen, which raises its own error or has its own order."""


class _Dim(NamedTuple):
    operand: int
    dim: int


class _Risks(NamedTuple):
    """What a form trusts of its operands, which go by their places."""

    apart: list[tuple[int, int]]  # one that it writes, and one that it reads
    picks: dict[int, list[_Dim]]  # each table, and what it picks from
    scatters: dict[int, list[tuple[int, int]]]  # each target of tables: those, and the dimension of each
    ends: dict[int, _Dim]  # the ends of groups, and what they divide


def _risks(form: Form) -> _Risks:
    place = form.operands.index
    written = [place(each.target) for each in form.outputs if each.target]
    risks = _Risks(
        [(a, b) for a in written for b in range(len(form.operands)) if b not in written], {}, {}, {}
    )
    if form.groups:
        divided, along = sources_of(form, form.groups.axis)[0]
        risks.ends[place(form.groups.ends)] = _Dim(place(divided), along)
    for number, operand in enumerate(form.operands):
        for table, dim in zip(map(place, operand.tables), operand.entry_dims, strict=True):
            if table not in risks.ends:
                risks.picks.setdefault(table, []).append(_Dim(number, dim))
            if number in written:
                risks.scatters.setdefault(number, []).append((table, dim))
    return risks


def checker(form: Form) -> Callable[[Sequence[Tensor]], None] | None:
    """A function of the form's operands, or None if there is nothing to check."""
    risks = _risks(form)

    def check(tensors: Sequence[Tensor]) -> None:
        if any(_overlap(tensors[a], tensors[b]) for a, b in risks.apart):
            raise OddIndices("it would write to memory that it also reads")
        if not tensors[0].is_cpu:
            return
        for table, picked in risks.picks.items():
            lowest, highest = tensors[table].aminmax()
            size = min(tensors[operand].shape[dim] for operand, dim in picked)
            if lowest.item() < -size * form.operands[table].wraps or highest.item() >= size:
                raise OddIndices("an index is out of range")
        for target, tables in risks.scatters.items():
            _require_distinct(form.operands[target], tensors[target], [tensors[at] for at, _ in tables])
        for ends, (divided, along) in risks.ends.items():
            given = [0, *tensors[ends].flatten().tolist(), tensors[divided].shape[along]]
            if given != sorted(given):
                raise OddIndices("the ends of the groups decrease, or overrun the tensor")

    return check if any(risks) else None


def quick_tests(
    form: Form, layouts: Sequence[tuple[Sequence[int], Sequence[int]]], is_cpu: bool
) -> list[QuickTest] | None:
    """Tests for a script, given each operand's shape and strides. What passes them passes `checker`'s."""
    risks, shapes = _risks(form), [shape for shape, _ in layouts]
    tests: list[QuickTest] = [(Kind.APART, pair, 0) for pair in risks.apart]
    if not is_cpu:
        return tests
    for table, picked in risks.picks.items():
        tests.append((Kind.IN_RANGE, (table,), min(shapes[operand][dim] for operand, dim in picked)))
    for target, tables in risks.scatters.items():
        if (writes := math.prod(torch.broadcast_shapes(*(shapes[at] for at, _ in tables)))) > 1:
            # It is enough that one table, with an entry of its own for each write, has no two alike.
            table, dim = max(tables, key=lambda each: math.prod(shapes[each[0]]))
            if math.prod(shapes[table]) != writes or not _is_dense(*layouts[table]):
                return None
            tests.append((Kind.DISTINCT, (table,), shapes[target][dim]))
    for ends, (divided, along) in risks.ends.items():
        tests.append((Kind.RISING, (ends,), shapes[divided][along] + 1))
    if any(kind != Kind.APART and form.operands[tested[0]].dtype.itemsize < 4 for kind, tested, _ in tests):
        return None
    return list(dict.fromkeys(tests))


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dims = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    return all(stride == math.prod(size for _, size in dims[:at]) for at, (stride, _) in enumerate(dims))


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Inputs that were apart when a graph was traced need not be so in a later call."""
    if a.untyped_storage() is not b.untyped_storage():
        return False
    return a.data_ptr() < b.data_ptr() + span_of(b) and b.data_ptr() < a.data_ptr() + span_of(a)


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
