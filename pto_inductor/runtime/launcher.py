"""Runs a form: schedules it for the sizes and the machine at hand, writes its module, and executes that."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.options import Options
from pto_inductor.runtime import assumed
from pto_inductor.runtime.executor import Executor, Native
from pto_inductor.runtime.indices import checker
from pto_inductor.runtime.loader import load
from pto_inductor.runtime.machines import budget_for, machine_for, settings_for
from pto_inductor.runtime.stored_programs import written_for
from pto_inductor.scheduler.form import Axis, Form
from pto_inductor.scheduler.schedule import Outline, Problem, best_outline
from pto_inductor.scheduler.sizes import are_large
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import CompilerMissing, Settings

_REMEMBERED_SHAPES = 1024  # a growing cache of keys brings a new length with every token


class Launcher:
    """Called with one tensor per operand, then the scalars. It changes only an output's target."""

    def __init__(
        self,
        form: Form,
        options: Options,
        dynamic: frozenset[Axis] = frozenset(),
        origins: tuple[str, ...] = (),
    ) -> None:
        """`dynamic` are the axes whose lengths may change from launch to launch."""
        self.form, self.options, self.dynamic, self.origins = form, options, dynamic, origins
        self._tensors = len(form.operands)
        self._takes_integers = any(scalar.dtype == torch.int64 for scalar in form.scalars)
        self._check = checker(form)
        self._prepared: dict[Any, tuple[Executor, Problem]] = {}
        self._tuned: dict[tuple[Outline, Settings], Options] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        try:
            return self._launch(args[: self._tensors], args[self._tensors :])
        except CompilerMissing as error:
            _warn_once(str(error))
            raise Refusal(str(error)) from None

    def native(
        self, device: torch.device, cores: int, layouts: Sequence[tuple[Any, Any]], scalars: Sequence[Any]
    ) -> Native | None:
        """What an earlier launch did, if its operands had these shapes and strides."""
        shapes, strides = zip(*layouts, strict=True)
        prepared = self._prepared.get(self._key(device, cores, shapes, scalars))
        return prepared[0].native(strides, scalars) if prepared else None

    def _key(self, device: torch.device, cores: int, shapes: Any, scalars: Sequence[Any]) -> Any:
        large = self._takes_integers and are_large(self.form, scalars)
        return target_settings.current(), device, cores, large, *shapes

    def _launch(self, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        device = tensors[0].device
        budget = budget_for(list(tensors)) if device.type == "npu" else None
        shapes = [tensor.shape for tensor in tensors]
        key = self._key(device, budget or torch.get_num_threads(), shapes, scalars)
        if self._check and device.type != "meta":
            self._check(tensors)
        prepared = self._prepared.get(key)
        if prepared is None:
            if len(self._prepared) >= _REMEMBERED_SHAPES:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(key[0], budget, tensors, scalars)
        executor, problem = prepared
        return executor(_with_values(problem, tensors), scalars)

    def _prepare(
        self, ambient: Settings, budget: int | None, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]
    ) -> tuple[Executor, Problem]:
        settings = settings_for(self.options, ambient, tensors[0].device)
        # The plan and its source are for the whole chip. A stream's budget only changes the blocks.
        machine = machine_for(settings.target, self.options)
        cores, shapes = budget or machine.blocks, [tensor.shape for tensor in tensors]
        known = assumed.with_documents(self.form, tensors) if tensors[0].is_meta else tensors
        unknown = [
            operand.name for operand, each in zip(self.form.operands, known, strict=True) if each.is_meta
        ]
        problem = Problem.of(self.form, shapes, scalars, self.dynamic, unknown)
        options = self.options
        if options.autotune:
            outline = best_outline(problem, options, machine)
            # Only the first call of a bucket tunes, so a new length never stalls a running model.
            if (outline, settings) not in self._tuned:
                from pto_inductor.runtime.autotune import tuned_options

                self._tuned[outline, settings] = tuned_options(
                    problem, options, settings, machine, cores, _with_values(problem, tensors), scalars
                )
            options = self._tuned[outline, settings]
        return Executor(load(written_for(problem, options, machine, self.origins), settings), cores), problem


def _with_values(problem: Problem, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return assumed.with_values(problem, tensors) if tensors[0].is_meta else tensors


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, the model runs in ATen.", stacklevel=1)
