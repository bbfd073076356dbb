"""Queues a script's launches, whose numbers are all bound, through the vendor's own launcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor.targets.npu.device import current_stream, is_plain, on_device
from pto_inductor.targets.npu.launch import Bound, VendorFailure
from pto_inductor.targets.script import Kind, Region, Step
from pto_inductor.torch_private import as_strided_from


class DeviceScript:
    """A `Script`, whose first `inputs` slots are not its own. It reads nothing back from the device."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: int,
        slots: int,
        device: torch.device,
        on_failure: Callable[[VendorFailure], object],
    ) -> None:
        self._inputs, self._device, self._on_failure, self._steps = inputs, device, on_failure, len(steps)
        self._apart = [step.regions for step in steps if step.kind == Kind.APART]
        launches = {number: step for number, step in enumerate(steps) if step.kind == Kind.LAUNCH}
        # The vendor takes only a tensor's address, so a region at the start of one needs no view.
        views = dict.fromkeys(each for step in launches.values() for each in step.regions if each.offset)
        self._views = {region: place for place, region in enumerate(views, slots)}
        self._numbers: list[Any] = []
        places: dict[str, int] = {}  # by their text, since 1 == 1.0 and 0.0 == -0.0

        def place(argument: Any) -> int:
            if isinstance(argument, Region):
                return self._views.get(argument, argument.slot)
            if repr(argument) not in places:
                places[repr(argument)] = slots + len(views) + len(self._numbers)
                self._numbers.append(argument)
            return places[repr(argument)]

        self._launches = []
        for number, step in launches.items():
            bound: Bound = step.request
            regions = iter(step.regions)
            arguments = [place(next(regions) if each is None else each) for each in bound.arguments]
            self._launches.append((number, bound.kernel, bound.kernel.function, bound.blocks, arguments))

    def __call__(self, tensors: Sequence[torch.Tensor]) -> int:
        device = self._device
        if not all(each.device == device and is_plain(each) for each in tensors[: self._inputs]):
            return 0
        for a, b in self._apart:
            gap = tensors[b.slot].data_ptr() + b.offset - tensors[a.slot].data_ptr() - a.offset
            if -b.size < gap < a.size:
                return 0
        views = [_view(tensors[slot], offset, size) for slot, offset, size in self._views]
        argument = [*tensors, *views, *self._numbers].__getitem__
        with on_device(device):
            stream = current_stream(device)
            for number, kernel, function, blocks, places in self._launches:
                try:
                    function[stream, blocks](*map(argument, places))
                except Exception as error:  # perhaps that of earlier work, which would not be raised again
                    self._on_failure(kernel.failure(error))
                    return number
        return self._steps


def _view(tensor: torch.Tensor, offset: int, size: int) -> torch.Tensor:
    return as_strided_from(tensor, (size // tensor.itemsize,), (1,), offset // tensor.itemsize)
