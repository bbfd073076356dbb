"""Stand-ins for the vendor's packages and device, so that its scripts run unchanged under `pto run`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace

from pto_inductor.chip import CHIPS
from pto_inductor.compat import device, npu_modules
from pto_inductor.compat.streams import Streams
from pto_inductor.language.dispatch import Home
from pto_inductor.language.launches import stand_in_queue
from pto_inductor.language.modules import package_tree, vendor_modules
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import Settings

_VENDOR_PACKAGES = ("pypto", "pypto_pro", "torch_npu")


class _LackingModules:
    """Python asks it for a module only if no stand-in has that name."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in _VENDOR_PACKAGES:
            raise ModuleNotFoundError(npu_modules.lacking(name), name=name)


@contextlib.contextmanager
def stand_ins(settings: Settings) -> Iterator[None]:
    """Inside the block, the vendor's imports give our modules, and "npu" tensors live on the CPU."""

    def on_device() -> Settings:
        """What plays the device: `settings`, unless a `target` block asks for `cpu` or `sim`."""
        asked = target_settings.chosen()
        return (
            replace(settings, target=asked.target) if asked and asked.target in ("cpu", "sim") else settings
        )

    streams = Streams(CHIPS[settings.chip].blocks)
    modules = vendor_modules(Home(on_device)) | package_tree(npu_modules.contents(settings, streams))
    hidden = {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in _VENDOR_PACKAGES
    }
    sys.modules.update(modules)
    sys.meta_path.append(_LackingModules)
    token = stand_in_queue.set(streams)
    try:
        with device.mapped_to_cpu(modules["torch_npu.npu"]):
            yield
    finally:
        stand_in_queue.reset(token)
        sys.meta_path.remove(_LackingModules)
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)
