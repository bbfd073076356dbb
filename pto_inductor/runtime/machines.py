"""Resolves where a launch runs, and the `Machine` to plan it for."""

from __future__ import annotations

import dataclasses
import functools

import torch

from pto_inductor import machine
from pto_inductor.errors import DeviceError
from pto_inductor.lowering import Refusal
from pto_inductor.machine import Library, Machine
from pto_inductor.options import Options
from pto_inductor.targets import npu
from pto_inductor.targets.cpu import processor
from pto_inductor.targets.settings import Settings, resolved


def target_of(options: Options, ambient: Settings, devices: list[torch.device]) -> str:
    return resolved(ambient.target if options.target == "auto" else options.target, devices)


def machine_for(target: str, options: Options) -> Machine:
    if target == "cpu":
        found = machine.processor(torch.get_num_threads(), _aten_on_this_processor())
    else:
        found = machine.ascend(options.chip)
    return dataclasses.replace(found, library=None) if options.pins_kernel else found


@functools.cache
def _aten_on_this_processor() -> Library:
    return Library(
        call_us=4,
        launch_us=3,
        bytes_per_us=10_000,
        slow_matmuls=processor.slow_aten_matmuls(),
        even_matmuls=processor.even_aten_matmuls(),
        fast_matmuls=processor.fast_aten_matmuls(),
    )


def budget_for(tensors: list[torch.Tensor]) -> int:
    """The blocks that a launch on these NPU tensors may use."""
    if not all(map(npu.is_plain, tensors)):
        raise Refusal("a tensor is in one of the device's own formats, such as NZ")
    if not (blocks := npu.blocks(tensors[0].device)):
        raise Refusal("the stream's limit leaves less than one block of cores")
    return blocks


def settings_for(options: Options, ambient: Settings, device: torch.device) -> Settings:
    target = target_of(options, ambient, [device])
    if target == "npu":
        try:
            npu.require()
        except DeviceError as error:
            if "npu" in (options.target, ambient.target):
                raise
            # Nobody asked for this target by name, so the model still runs.
            raise npu.VendorFailure(error.message, hint=error.hint) from None
    elif device.type != "cpu" and (target, device.type) != ("sim", "meta"):
        raise Refusal(f"its tensors are on {device}, which the target {target!r} cannot reach")
    return dataclasses.replace(ambient, target=target, chip=options.chip)
