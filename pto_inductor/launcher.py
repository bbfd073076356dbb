"""Runs a fused group: plans for the sizes at hand, writes the kernel, and launches it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from pto_inductor import report, templates
from pto_inductor.language import load_module
from pto_inductor.lowering.groups import Group
from pto_inductor.options import Options
from pto_inductor.scheduler import Unfit
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.search import best_plan
from pto_inductor.scheduler.sizes import bucket, flops, measure
from pto_inductor.targets import npu
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import CompilerMissing, Settings

Launch = Callable[..., Any]

_modules: weakref.WeakValueDictionary[tuple[str, Settings], ModuleType] = weakref.WeakValueDictionary()


class FusedKernel:
    """Called with one tensor per operand, then the scalars. Raises `Unfit` before it changes anything."""

    def __init__(self, group: Group, options: Options, static_columns: bool = True) -> None:
        self.group = group
        self.options = options
        self.static_columns = static_columns
        self._tensors = len(group.operands)
        self._prepared: dict[Any, tuple[Launch, int]] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors = args[: self._tensors]
        key = (target_settings.current(), tensors[0].device, *[tensor.shape for tensor in tensors])
        prepared = self._prepared.get(key)
        if prepared is None:
            if len(self._prepared) >= 1024:  # a growing cache brings a new length with every token
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(key[0], args)
        launch, work = prepared
        try:
            results = launch(*args)
        except CompilerMissing as error:
            _warn_once(str(error))
            raise Unfit(str(error)) from None
        if report.is_recording():
            report.record_fused_flops(work)
        return results if isinstance(results, tuple) else (results,)

    def _prepare(self, ambient: Settings, args: Sequence[Any]) -> tuple[Launch, int]:
        tensors = args[: self._tensors]
        settings = _settings(self.options, ambient, tensors[0].device)
        sizes = measure(self.group, [tensor.shape for tensor in tensors])
        planned = bucket(self.group, sizes, self.static_columns)
        plan = best_plan(self.group, planned, self.options, for_chip=settings.target != "cpu")
        return load(plan, settings).launch, flops(self.group, sizes)


def _settings(options: Options, ambient: Settings, device: torch.device) -> Settings:
    target = ambient.target if options.target == "auto" else options.target
    if target == "auto":
        target = "npu" if device.type == "npu" else "cpu"
    if target == "npu":
        npu.require()
    elif device.type != "cpu" and (target, device.type) != ("sim", "meta"):
        raise Unfit(f"its tensors are on {device}, which the target {target!r} cannot reach")
    return dataclasses.replace(ambient, target=target, chip=options.chip)


@functools.lru_cache(maxsize=512)
def load(plan: Plan, settings: Settings) -> ModuleType:
    """Buckets that come to the same source share one module, and so one build."""
    source = templates.render(plan)
    module = _modules.get((source, settings))
    if module is None:
        config = {"target": settings.target, "chip": settings.chip, **plan.config}
        module = _modules[source, settings] = load_module(source, settings, config, reroute=False)
        if settings.target == "npu":
            vars(module)["BLOCKS"] = npu.platform_info().cube_core_num
    return module


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, the model runs in ATen.", stacklevel=1)
