"""Runs a host program.

Its arithmetic depends only on sizes, strides and scalars. So it is worked out once for each, which leaves a
list of allocations, views and launches. Between two large kernels Python runs from cold caches, and that
list is all that it has to go through.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from pto_inductor.report import is_recording
from pto_inductor.runtime.loader import Call, Loaded
from pto_inductor.runtime.reporting import record_copy
from pto_inductor.scheduler import host
from pto_inductor.scheduler.host_helpers import stride_of
from pto_inductor.scheduler.symbols import evaluate
from pto_inductor.torch_private import empty_strided_cpu

Tensors = list[torch.Tensor]  # the operands, then each tensor that a step has made
Action = Callable[[Tensors], object]
Picker = Callable[[Tensors], tuple[torch.Tensor, ...]]
_REMEMBERED_LAYOUTS = 16


class Native(NamedTuple):
    """The same for a script. Pieces of memory are numbered: operands, then allocations."""

    allocations: list[tuple[int, torch.dtype]]  # each one's bytes, and the type of its elements
    launches: list[tuple[Any, list[tuple[int, int]]]]  # a request, and each pointer's piece and offset
    results: list[int]


class Recording(NamedTuple):
    """What a program does for operands of one layout, and one value of each scalar."""

    actions: list[Action]
    results: Picker
    native: Native | None


class Executor:
    """For operands of one shape on one device. `cores` is how many blocks run there at the same time."""

    def __init__(self, loaded: Loaded, cores: int) -> None:
        self._loaded, self._cores = loaded, cores
        self._recordings: dict[Any, Recording] = {}

    def __call__(
        self, operands: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> tuple[torch.Tensor, ...]:
        tensors = list(operands)
        layout = (as_key(scalars), *[each.stride() for each in tensors])
        recording = self._recordings.get(layout)
        if recording is None:
            if len(self._recordings) >= _REMEMBERED_LAYOUTS:
                self._recordings.clear()
            first = _FirstRun(self._loaded, self._cores, tensors, scalars)
            recording = self._recordings[layout] = first.run()
        else:
            for action in recording.actions:
                action(tensors)
        return recording.results(tensors)

    def native(self, strides: Sequence[tuple[int, ...]], scalars: Sequence[float]) -> Native | None:
        """What an earlier run with these did, if it only allocated and launched, on `cpu` or an NPU."""
        recording = self._recordings.get((as_key(scalars), *strides))
        return recording.native if recording else None


def as_key(scalars: Sequence[float]) -> str:
    """As text, -0.0 differs from 0.0, and NaN equals itself."""
    return repr(tuple(scalars)) if scalars else ""


def _picker(places: Sequence[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    (place,) = places
    return lambda tensors: (tensors[place],)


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
        has_scripts = loaded.settings.target == "cpu" or self.device.type == "npu"
        self.native = Native([], [], []) if has_scripts else None
        self.pieces = {name: (place, 0) for name, place in self.places.items()}  # as `Native` has them

    def run(self) -> Recording:
        self.take(self.loaded.program.steps)
        outputs = self.loaded.program.form.outputs
        if self.native:
            self.native.results.extend(self.pieces[output.name][0] for output in outputs)
        return Recording(self.actions, _picker([self.places[each.name] for each in outputs]), self.native)

    def do(self, action: Action) -> None:
        action(self.tensors)
        self.actions.append(action)

    def make(self, name: str, append: Action) -> None:
        self.places[name] = len(self.tensors)
        self.do(append)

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
            self.make(step.name, lambda tensors: tensors.append(empty_strided_cpu(shape, strides, dtype)))
        else:
            empty = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
            self.make(step.name, lambda tensors: tensors.append(empty()))
        if self.native:
            self.pieces[step.name] = len(self.loaded.program.form.operands) + len(self.native.allocations), 0
            self.native.allocations.append((size * dtype.itemsize, dtype))

    def view(self, step: host.View) -> None:
        source = self.places[step.source]
        windows = [(dim, self.value(start), self.value(length)) for dim, start, length in step.windows]

        def narrowed(tensors: Tensors) -> None:
            tensor = tensors[source]
            for window in windows:
                tensor = tensor.narrow(*window)
            tensors.append(tensor)

        self.make(step.name, narrowed)
        if self.native:
            piece, offset = self.pieces[step.source]
            self.pieces[step.name] = (
                piece,
                offset + self.tensors[-1].data_ptr() - self.tensors[source].data_ptr(),
            )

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
        self.native = None

    def launch(self, step: host.Launch) -> None:
        written, blocks = self.loaded.kernels[step], self.value(step.blocks)
        kernel, args = getattr(self.loaded.module, written.name), list(map(self.argument, written.arguments))
        pointers = {
            at: self.places[each.tensor]
            for at, each in enumerate(written.arguments)
            if isinstance(each, host.Pointer)
        }
        if self.loaded.settings.target == "cpu":
            action, request = kernel.bind_on_cpu(blocks, tuple(args), _picker(list(pointers.values())))
            self.do(action)
            self.note_launch(written, request)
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
        if self.native:
            self.note_launch(written, kernel.bind_on_npu(blocks, tuple(args)))

    def note_launch(self, call: Call, request: Any) -> None:
        if self.native:
            names = (each.tensor for each in call.arguments if isinstance(each, host.Pointer))
            self.native.launches.append((request, [self.pieces[name] for name in names]))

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
