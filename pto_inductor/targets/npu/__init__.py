"""Runs kernels on an Ascend 950, through the vendor's `pypto_pro` compiler and `torch_npu`.

This has never run on a device. It follows the vendor's source, and is tested in `tests/rehearsal`.
"""

from pto_inductor.targets.npu.device import (
    TIMED_LAUNCHES,
    as_plain,
    blocks,
    capture,
    chip_of,
    graph_pool,
    is_capturing,
    is_plain,
    timer,
)
from pto_inductor.targets.npu.launch import Bound, DeviceKernel, VendorFailure
from pto_inductor.targets.npu.platform import describe, is_stand_in, platform_info, require
from pto_inductor.targets.npu.script import DeviceScript

__all__ = [
    "TIMED_LAUNCHES",
    "Bound",
    "DeviceKernel",
    "DeviceScript",
    "VendorFailure",
    "as_plain",
    "blocks",
    "capture",
    "chip_of",
    "describe",
    "graph_pool",
    "is_capturing",
    "is_plain",
    "is_stand_in",
    "platform_info",
    "require",
    "timer",
]
