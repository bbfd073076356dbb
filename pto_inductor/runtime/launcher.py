"""Runs a form: schedules it for the sizes and the machine at hand, writes its module, and executes that."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal
from pto_inductor.options import Options
from pto_inductor.runtime import assumed
from pto_inductor.runtime.executor import Executor
from pto_inductor.runtime.indices import checker
from pto_inductor.runtime.loader import load
from pto_inductor.runtime.machines import budget_for, machine_for, settings_for
from pto_inductor.scheduler.form import Axis, Form
from pto_inductor.scheduler.schedule import Outline, Problem, best_outline, schedule
from pto_inductor.scheduler.sizes import are_large
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import CompilerMissing, Settings

Run = Callable[..., tuple[torch.Tensor, ...]]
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
        self._prepared: dict[Any, Run] = {}
        self._tuned: dict[tuple[Outline, Settings], Options] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        tensors = list(args[: self._tensors])
        device, ambient = tensors[0].device, target_settings.current()
        cores = budget_for(tensors) if device.type == "npu" else torch.get_num_threads()
        large = self._takes_integers and are_large(self.form, args[self._tensors :])
        key = (ambient, device, cores, large, *[tensor.shape for tensor in tensors])
        if self._check and device.type == "cpu":
            self._check(tensors)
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

    def _prepare(self, ambient: Settings, budget: int | None, args: Sequence[Any]) -> Run:
        tensors, scalars = args[: self._tensors], args[self._tensors :]
        settings = settings_for(self.options, ambient, tensors[0].device)
        # The plan and its source are for the whole chip. A stream's budget only changes the blocks.
        machine = machine_for(settings.target, self.options)
        cores, shapes = budget or machine.blocks, [tensor.shape for tensor in tensors]
        is_meta = tensors[0].is_meta
        known = assumed.with_documents(self.form, tensors) if is_meta else tensors
        unknown = [
            operand.name for operand, each in zip(self.form.operands, known, strict=True) if each.is_meta
        ]
        problem = Problem.of(self.form, shapes, scalars, self.dynamic, unknown)

        def with_values(*given: Any) -> Sequence[Any]:
            return (
                [*assumed.with_values(problem, given[: self._tensors]), *given[self._tensors :]]
                if is_meta
                else given
            )

        options, outline = self.options, best_outline(problem, self.options, machine)
        if options.autotune:
            # Only the first call of a bucket tunes, so a new length never stalls a running model.
            if (outline, settings) not in self._tuned:
                from pto_inductor.runtime.autotune import tuned_options

                self._tuned[outline, settings] = tuned_options(
                    problem, options, settings, machine, cores, with_values(*args)
                )
            options = self._tuned[outline, settings]
            outline = best_outline(problem, options, machine)
        program = schedule(outline, options, machine)
        executor = Executor(load(program, settings, self.origins), cores)
        return (lambda *given: executor(*with_values(*given))) if is_meta else executor


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, the model runs in ATen.", stacklevel=1)
