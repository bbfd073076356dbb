"""Runs a form: schedules it for the sizes and the machine at hand, writes its module, and executes that."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.options import Options
from pto_inductor.runtime.executor import Executor
from pto_inductor.runtime.loader import load
from pto_inductor.runtime.machines import budget_for, machine_for, settings_for
from pto_inductor.scheduler.form import Form
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.schedule import Outline, outline_for, schedule
from pto_inductor.scheduler.sizes import are_large, measure
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import CompilerMissing, Settings

_REMEMBERED_SHAPES = 1024  # a growing cache of keys brings a new length with every token


class Launcher:
    """Called with one tensor per operand, then the scalars. It changes none of them, whatever it raises."""

    def __init__(
        self, form: Form, options: Options, static_length: bool = True, origins: tuple[str, ...] = ()
    ) -> None:
        """`static_length` says that the streamed axis is as long at every launch."""
        self.form, self.options, self.static_length, self.origins = form, options, static_length, origins
        self._tensors = len(form.operands)
        self._takes_integers = any(scalar.dtype == torch.int64 for scalar in form.scalars)
        self._prepared: dict[Any, Executor] = {}
        self._tuned: dict[tuple[Outline, Settings], Plan] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors = list(args[: self._tensors])
        device, ambient = tensors[0].device, target_settings.current()
        cores = budget_for(tensors) if device.type == "npu" else torch.get_num_threads()
        large = self._takes_integers and are_large(self.form, args[self._tensors :])
        key = (ambient, device, cores, large, *[tensor.shape for tensor in tensors])
        try:
            prepared = self._prepared.get(key)
            if prepared is None:
                if len(self._prepared) >= _REMEMBERED_SHAPES:
                    self._prepared.clear()
                prepared = self._prepared[key] = self._prepare(
                    ambient, cores if device.type == "npu" else None, args
                )
            results = prepared(*args)
        except CompilerMissing as error:
            _warn_once(str(error))
            raise Refusal(str(error)) from None
        return results

    def _prepare(self, ambient: Settings, budget: int | None, args: Sequence[Any]) -> Executor:
        tensors, scalars = args[: self._tensors], args[self._tensors :]
        settings = settings_for(self.options, ambient, tensors[0].device)
        # The plan and its source are for the whole chip. A stream's budget only changes the blocks.
        machine = machine_for(settings.target, self.options)
        cores, shapes = budget or machine.blocks, [tensor.shape for tensor in tensors]
        outline = outline_for(self.form, shapes, scalars, cores, self.static_length, not tensors[0].is_meta)
        sizes = measure(self.form, shapes)
        # Only the first call of a bucket tunes, so a new length never stalls a running model.
        if self.options.autotune and (outline, settings) not in self._tuned:
            from pto_inductor.runtime.autotune import tuned_plan

            named = sizes if self.static_length else outline.kernels[0][1]
            self._tuned[outline, settings] = tuned_plan(
                outline, named, self.options, settings, machine, cores, args
            )
        program = schedule(outline, self.options, machine, self._tuned.get((outline, settings)))
        return Executor(load(program, settings, self.origins), cores)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, the model runs in ATen.", stacklevel=1)
