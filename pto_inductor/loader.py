"""From a plan to a module whose `launch` runs it on a target."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from pto_inductor import templates
from pto_inductor.language import load_module
from pto_inductor.scheduler.plan import Plan
from pto_inductor.targets.settings import Settings

log = logging.getLogger(__name__)
_modules: weakref.WeakValueDictionary[tuple[str, Settings], ModuleType] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=512)
def load(plan: Plan, settings: Settings) -> ModuleType:
    """Plans that come to the same source share one module, and so one build."""
    source = templates.render(plan)
    module = _modules.get((source, settings))
    if module is None:
        config = {"target": settings.target, "chip": settings.chip, **plan.config}
        module = _modules[source, settings] = load_module(source, settings, config, reroute=False)
        log.debug("A kernel for %s, in %s:\n%s", settings.target, module.__file__, source)
    return module


def launch_on(module: ModuleType, blocks: int) -> Callable[..., Any]:
    """A module's `launch`, for a device or a stream with another number of blocks than the chip's."""
    return FunctionType(module.launch.__code__, {**vars(module), "BLOCKS": blocks})
