"""Whether this machine has an Ascend 950 and the software to drive it."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from pto_inductor.errors import DeviceError
from pto_inductor.ir import revisions
from pto_inductor.targets.npu import device

_PACKAGES = {"torch_npu": "torch_npu", "pypto_pro": "pypto_pro.language"}
_DEVICE_NAME = "Ascend950"


def _missing() -> list[str]:
    problems = {}
    for package, module in _PACKAGES.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            own = error.name == package
            problems[package] = (
                f"{package} is not installed" if own else f"{package} cannot be imported: {error}"
            )
        except Exception as error:  # without CANN they fail in their native libraries, in many ways
            problems[package] = f"{package} cannot be imported: {error}"
    if "torch_npu" not in problems:
        npu = sys.modules["torch_npu"].npu
        if not npu.is_available():
            problems["device"] = "torch_npu finds no device"
        elif _DEVICE_NAME not in npu.get_device_name():
            problems["device"] = f"the device is an {npu.get_device_name()}, not an Ascend 950"
    return list(problems.values())


def require() -> None:
    """Raises a `DeviceError` that lists all that is missing."""
    if problems := _missing():
        hint = 'install CANN, torch_npu and PyPTO on an Ascend 950, or use the target "cpu" or "sim"'
        raise DeviceError(f"cannot use an NPU: {'; '.join(problems)}", hint=hint)


def is_stand_in() -> bool:
    """Whether `pto run` supplies the vendor's packages."""
    return hasattr(sys.modules.get("torch_npu"), "STAND_IN")


def revision() -> revisions.Revision:
    """The installed revision of the language."""
    language = importlib.import_module("pypto_pro.language")
    return revisions.chosen() if is_stand_in() else revisions.of_package(language)


def platform_info() -> Any:
    require()
    return importlib.import_module("pypto_pro.runtime.platform").get_platform_info()


def describe() -> dict[str, str]:
    require()
    return {
        "device": sys.modules["torch_npu"].npu.get_device_name(),
        "chip": device.chip_of(None),
        "blocks": str(device.blocks(None)),
        "PyPTO": revision().title,
    }
