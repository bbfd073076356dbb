"""From a plan to a module whose `launch` runs it on a target."""

from __future__ import annotations

import functools
import weakref
from types import ModuleType

from pto_inductor import templates
from pto_inductor.language import load_module
from pto_inductor.scheduler.plan import Plan
from pto_inductor.targets import npu
from pto_inductor.targets.settings import Settings

_modules: weakref.WeakValueDictionary[tuple[str, Settings], ModuleType] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=512)
def load(plan: Plan, settings: Settings) -> ModuleType:
    """Plans that come to the same source share one module, and so one build."""
    source = templates.render(plan)
    module = _modules.get((source, settings))
    if module is None:
        config = {"target": settings.target, "chip": settings.chip, **plan.config}
        module = _modules[source, settings] = load_module(source, settings, config, reroute=False)
        if settings.target == "npu":
            vars(module)["BLOCKS"] = npu.platform_info().cube_core_num
    return module
