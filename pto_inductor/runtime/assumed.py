"""Values for the integers that steer a kernel, where they are on `meta` and have none.

Lengths are taken as full, and rows as spread evenly over pages, experts and documents.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pto_inductor.scheduler.bounds import full_offset, live_range
from pto_inductor.scheduler.form import Form, Operand
from pto_inductor.scheduler.schedule import Problem
from pto_inductor.scheduler.sizes import sources_of

_numbered: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def note_result(op: str, args: Sequence[Any], result: Any) -> None:
    """Remembers how many documents an ATen op has numbered the positions by. A `cumsum` gives one."""
    boundaries = {"bucketize": 1, "searchsorted": 0, "repeat_interleave": 0}.get(op)
    if (boundaries is not None or op == "cumsum") and result.is_meta and not result.is_floating_point():
        _numbered[result.untyped_storage()] = 1 if boundaries is None else args[boundaries].shape[-1]


def with_documents(form: Form, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Numbers the positions of a mask."""

    def numbers(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in _numbered:
            return tensor
        count = storage.nbytes() // tensor.itemsize
        whole = (torch.arange(count) * _numbered[storage] // count).to(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    given = zip(form.operands, tensors, strict=True)
    return [numbers(tensor) if form.stages.late and operand.dense else tensor for operand, tensor in given]


def with_values(problem: Problem, tensors: Sequence[Tensor]) -> list[Tensor]:
    form, sizes = problem.form, problem.sizes
    given = dict(zip(form.operands, with_documents(form, tensors), strict=True))
    for operand in form.operands:
        for table, dim in zip(operand.tables, operand.entry_dims, strict=True):
            given[table] = _filled(
                given[table], torch.arange(given[table].numel()) % given[operand].shape[dim]
            )
    if form.groups:
        count, total = given[form.groups.ends].numel(), _length(form, given)
        given[form.groups.ends] = _filled(
            given[form.groups.ends], torch.arange(1, count + 1) * total // count
        )
    if form.offsets:
        live = live_range(form, sizes.large_scalars)
        full = full_offset(form, live, sizes[form.held], sizes[form.streamed])
        for operand in form.offsets:
            given[operand] = _filled(given[operand], torch.full([given[operand].numel()], full))
    return list(given.values())


def _length(form: Form, tensors: dict[Operand, Tensor]) -> int:
    assert form.groups
    operand, dim = sources_of(form, form.groups.axis)[0]
    return tensors[operand].shape[dim]


def _filled(like: Tensor, values: Tensor) -> Tensor:
    return values.to(like.dtype).view(like.shape)
