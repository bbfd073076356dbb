"""Runs a host program.

Its arithmetic depends only on sizes, strides and scalars. So it is worked out once for each, which leaves a
list of allocations, views and launches. Between two large kernels Python runs from cold caches, and that
list is all that it has to go through.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from pto_inductor.report import is_recording
from pto_inductor.runtime.loader import Loaded
from pto_inductor.runtime.reporting import record_copy
from pto_inductor.scheduler import host
from pto_inductor.scheduler.host_helpers import stride_of
from pto_inductor.scheduler.symbols import evaluate
from pto_inductor.torch_private import empty_strided_cpu

Tensors = list[torch.Tensor]  # the operands, then each tensor that a step has made
Action = Callable[[Tensors], object]
_REMEMBERED_LAYOUTS = 16


class Executor:
    """For operands of one shape on one device. `cores` is how many blocks run there at the same time."""

    def __init__(self, loaded: Loaded, cores: int) -> None:
        self._loaded, self._cores, self._operands = loaded, cores, len(loaded.program.form.operands)
        self._recordings: dict[Any, tuple[list[Action], list[int]]] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors, scalars = list(args[: self._operands]), args[self._operands :]
        # As text, -0.0 differs from 0.0, and NaN equals itself.
        layout = (scalars and repr(scalars), *[each.stride() for each in tensors])
        recording = self._recordings.get(layout)
        if recording is None:
            if len(self._recordings) >= _REMEMBERED_LAYOUTS:
                self._recordings.clear()
            recording = self._recordings[layout] = _FirstRun(
                self._loaded, self._cores, tensors, scalars
            ).run()
        else:
            for action in recording[0]:
                action(tensors)
        return tuple([tensors[number] for number in recording[1]])


class _FirstRun:
    """Runs each step, and keeps what it did as an action on other tensors of the same layouts."""

    def __init__(self, loaded: Loaded, cores: int, tensors: Tensors, scalars: Sequence[float]) -> None:
        self.loaded, self.tensors, form = loaded, tensors, loaded.program.form
        self.places = {operand.name: number for number, operand in enumerate(form.operands)}
        self.numbers: dict[str, Any] = dict(zip((each.name for each in form.scalars), scalars, strict=True))
        self.numbers[str(host.CORES)] = cores
        for launch in loaded.kernels:
            self.numbers |= {
                launch.prefix.upper() + name: value for name, value in launch.plan.constants.items()
            }
        self.device = next((each for each in tensors if each.is_meta), tensors[0]).device
        self.actions: list[Action] = []

    def run(self) -> tuple[list[Action], list[int]]:
        self.take(self.loaded.program.steps)
        return self.actions, [self.places[output.name] for output in self.loaded.program.form.outputs]

    def do(self, action: Action) -> None:
        action(self.tensors)
        self.actions.append(action)

    def make(self, name: str, build: Callable[[Tensors], torch.Tensor]) -> None:
        self.places[name] = len(self.tensors)
        self.do(lambda tensors: tensors.append(build(tensors)))

    def value(self, size: Any) -> Any:
        return evaluate(size, self.numbers)

    def take(self, steps: Sequence[host.Step]) -> None:
        for step in steps:
            match step:
                case host.Measure(name, dims):
                    sizes = (self.tensors[self.places[tensor]].shape[dim] for tensor, dim in dims)
                    self.numbers[name] = max(sizes, default=1)
                case host.Let(name, value):
                    self.numbers[name] = self.value(value)
                case host.Require(value, limit, what) if self.value(value) > self.value(limit):
                    raise ValueError(f"{what} must be at most {self.value(limit)}")
                case host.Repeat(index, stop, size, body):
                    for position in range(0, self.value(stop), self.value(size)):
                        self.numbers[index] = position
                        self.take(body)
                case host.Allocate():
                    self.allocate(step)
                case host.View():
                    self.view(step)
                case host.Zero() | host.Copy():
                    self.fill(step)
                case host.Launch():
                    self.launch(step)

    def allocate(self, step: host.Allocate) -> None:
        shape, dtype = tuple(map(self.value, step.shape)), step.dtype
        device = self.tensors[self.places[step.like]].device if step.like else self.device
        steps, size = [0] * len(shape), 1
        for dim in reversed(step.nesting or range(len(shape))):
            steps[dim], size = size, size * shape[dim]
        strides = tuple(steps)
        if device.type == "cpu":
            self.make(step.name, lambda _: empty_strided_cpu(shape, strides, dtype))
        else:
            self.make(step.name, lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device))

    def view(self, step: host.View) -> None:
        source = self.places[step.source]
        windows = [(dim, self.value(start), self.value(length)) for dim, start, length in step.windows]

        def narrowed(tensors: Tensors) -> torch.Tensor:
            tensor = tensors[source]
            for window in windows:
                tensor = tensor.narrow(*window)
            return tensor

        self.make(step.name, narrowed)

    def fill(self, step: host.Zero | host.Copy) -> None:
        target = self.places[step.target]
        source = self.places[step.source] if isinstance(step, host.Copy) else None

        def run(tensors: Tensors) -> None:
            given = None if source is None else tensors[source]
            if given is None:
                tensors[target].zero_()
            else:
                tensors[target].copy_(given)
            if is_recording():
                record_copy(tensors[target], given, "it is a step between the kernels of a fused group")

        self.do(run)

    def launch(self, step: host.Launch) -> None:
        written, blocks = self.loaded.kernels[step], self.value(step.blocks)
        kernel, args = getattr(self.loaded.module, written.name), list(map(self.argument, written.arguments))
        pointers = {
            at: self.places[each.tensor]
            for at, each in enumerate(written.arguments)
            if isinstance(each, host.Pointer)
        }
        if self.loaded.settings.target == "cpu":
            bound, places = kernel.bind_on_cpu(blocks, tuple(args)), list(pointers.values())
            self.do(lambda tensors: bound([tensors[place] for place in places]))
            return
        start, numbers = (
            kernel[None, blocks],
            [None if at in pointers else each for at, each in enumerate(args)],
        )

        def run(tensors: Tensors) -> None:
            given = numbers.copy()
            for at, place in pointers.items():
                given[at] = tensors[place]
            start(*given)

        self.do(run)

    def argument(self, argument: host.Argument) -> Any:
        match argument:
            case host.Pointer(name):
                return self.tensors[self.places[name]]
            case host.Stride(name, dim, broadcasts):
                tensor = self.tensors[self.places[name]]
                return stride_of(tensor, dim) if broadcasts else tensor.stride(dim)
            case host.Float(value):
                return float(self.value(value) if isinstance(value, sympy.Expr) else value)
        return int(self.value(argument))
