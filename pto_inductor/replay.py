"""A thin launch path for `cpu`.

A generated module's `launch` checks layouts, allocates results and works out the kernel's scalars. Between
two large kernels that Python runs from cold caches, and takes a tenth of a millisecond. What it does depends
only on sizes, strides and scalars, so it is recorded once for each, and later calls fill in new addresses.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from pto_inductor.language.kernels import JitKernel
from pto_inductor.torch_private import empty_strided_cpu

_REMEMBERED_LAYOUTS = 16


@dataclass(frozen=True)
class _Recording:
    """Tensors are numbered: first the operands, then those that are allocated."""

    allocations: list[tuple[Sequence[int], Sequence[int], torch.dtype]]
    passed: list[int]
    returned: list[int]
    run: Callable[[list[torch.Tensor]], None]


class Replay:
    """Stands for `module.launch` on operands of one shape. `launch` must write to no tensor by itself."""

    def __init__(self, module: ModuleType, operands: Sequence[str]) -> None:
        self._module, self._operands = module, operands
        self._recordings: dict[Any, _Recording] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors, scalars = list(args[: len(self._operands)]), args[len(self._operands) :]
        # As text, -0.0 differs from 0.0, and NaN equals itself.
        layout = (torch.get_num_threads(), scalars and repr(scalars), *[each.stride() for each in tensors])
        recording = self._recordings.get(layout)
        if recording is None:
            if len(self._recordings) >= _REMEMBERED_LAYOUTS:
                self._recordings.clear()
            recording = self._recordings[layout] = self._record(args)
        tensors += [empty_strided_cpu(*each) for each in recording.allocations]
        recording.run([tensors[number] for number in recording.passed])
        return tuple([tensors[number] for number in recording.returned])

    def _record(self, args: Sequence[Any]) -> _Recording:
        names = vars(self._module)
        ((name, kernel),) = ((name, each) for name, each in names.items() if isinstance(each, JitKernel))
        listener = _Listener()
        results = FunctionType(self._module.launch.__code__, {**names, name: listener})(*args)
        numbers = {f"{operand}_ptr": number for number, operand in enumerate(self._operands)}
        given = zip(inspect.signature(kernel).parameters, listener.args, strict=True)
        tensors = {parameter: arg for parameter, arg in given if isinstance(arg, torch.Tensor)}
        allocated = {parameter: tensor for parameter, tensor in tensors.items() if parameter not in numbers}
        numbers |= {parameter: number for number, parameter in enumerate(allocated, len(numbers))}
        by_identity = {id(tensor): numbers[parameter] for parameter, tensor in allocated.items()}
        return _Recording(
            [(tuple(each.shape), each.stride(), each.dtype) for each in allocated.values()],
            [numbers[parameter] for parameter in tensors],
            [by_identity[id(each)] for each in (results if isinstance(results, tuple) else [results])],
            kernel.bind_on_cpu(listener.blocks, listener.args),
        )


class _Listener:
    """Takes a kernel's place, and keeps what it is launched with."""

    def __getitem__(self, grid: tuple[None, int]) -> _Listener:
        self.blocks = grid[1]
        return self

    def __call__(self, *args: Any) -> None:
        self.args = args
