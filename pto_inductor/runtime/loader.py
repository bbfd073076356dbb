"""From a host program to a module whose kernels run on a target."""

from __future__ import annotations

import functools
import logging
import weakref
from dataclasses import dataclass
from types import ModuleType

from pto_inductor import templates
from pto_inductor.language import load_module
from pto_inductor.scheduler.host import HostProgram, Launch
from pto_inductor.targets.settings import Settings
from pto_inductor.templates.kernel import KernelSource

log = logging.getLogger(__name__)
_modules: weakref.WeakValueDictionary[tuple[str, Settings], ModuleType] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Loaded:
    program: HostProgram
    settings: Settings
    module: ModuleType
    kernels: dict[Launch, KernelSource]


@functools.lru_cache(maxsize=512)
def load(program: HostProgram, settings: Settings, origins: tuple[str, ...] = ()) -> Loaded:
    """Programs that come to the same source share one module, and so one build."""
    written = templates.render(program, origins)
    module = _modules.get((written.source, settings))
    if module is None:
        config = {"target": settings.target, "chip": settings.chip, **program.config}
        module = _modules[written.source, settings] = load_module(
            written.source, settings, config, reroute=False
        )
        log.debug("A kernel for %s, in %s:\n%s", settings.target, module.__file__, written.source)
    return Loaded(program, settings, module, written.kernels)
