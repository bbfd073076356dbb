"""Runs kernels on an Ascend 950, through the vendor's `pypto_pro` compiler and `torch_npu`.

This has never run on a device. It follows the vendor's source, and is tested with the stand-ins of `pto run`.
"""

from pto_inductor.targets.npu.launch import DeviceKernel
from pto_inductor.targets.npu.platform import describe, is_stand_in, platform_info, require

__all__ = ["DeviceKernel", "describe", "is_stand_in", "platform_info", "require"]
