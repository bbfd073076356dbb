"""From a host program to a module whose kernels run on a target."""

from __future__ import annotations

import functools
import logging
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from pto_inductor import templates
from pto_inductor.language import load_module
from pto_inductor.scheduler.host import Argument, HostProgram, Launch
from pto_inductor.targets.settings import Settings

log = logging.getLogger(__name__)
_modules: weakref.WeakValueDictionary[tuple[str, Settings], ModuleType] = weakref.WeakValueDictionary()


class Call(NamedTuple):
    """How a launch calls its kernel."""

    name: str
    arguments: list[Argument]


@dataclass(frozen=True, eq=False)
class Written:
    program: HostProgram
    source: str
    kernels: dict[Launch, Call]


@dataclass(frozen=True)
class Loaded:
    program: HostProgram
    settings: Settings
    module: ModuleType
    kernels: dict[Launch, Call]


@functools.lru_cache(maxsize=512)
def write(program: HostProgram, origins: tuple[str, ...] = ()) -> Written:
    printed = templates.render(program, origins)
    calls = {launch: Call(kernel.name, kernel.arguments) for launch, kernel in printed.kernels.items()}
    return Written(program, printed.source, calls)


@functools.lru_cache(maxsize=512)
def load(written: Written, settings: Settings) -> Loaded:
    """Programs that come to the same source share one module, and so one build."""
    module = _modules.get((written.source, settings))
    if module is None:
        config = {"target": settings.target, "chip": settings.chip, **written.program.config}
        module = _modules[written.source, settings] = load_module(
            written.source, settings, config, reroute=False
        )
        log.debug("A kernel for %s, in %s:\n%s", settings.target, module.__file__, written.source)
    return Loaded(written.program, settings, module, written.kernels)
