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
from pto_inductor.runtime.executor import Action, Executor, Picker, as_key
from pto_inductor.runtime.indices import checker
from pto_inductor.runtime.loader import load
from pto_inductor.runtime.machines import budget_for, machine_for, settings_for
from pto_inductor.scheduler.form import Axis, Form
from pto_inductor.scheduler.schedule import Outline, Problem, best_outline, schedule
from pto_inductor.scheduler.sizes import are_large
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import CompilerMissing, Settings
from pto_inductor.torch_private import layout_test

# A test of the operands' layouts, the scalars, the settings, the threads, and the fields of a `Recording`.
_Recent = tuple[Callable[..., bool], str, Settings, int, list[Action], Picker]
_RECENT_LAUNCHES = 8  # one form may serve several projections of a layer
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
        self._recent: list[_Recent] = []

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        ambient, threads = target_settings.current(), torch.get_num_threads()
        tensors, scalars = args[: self._tensors], args[self._tensors :]
        text = as_key(scalars) if scalars else ""
        for fits, its_text, its_ambient, its_threads, actions, results in self._recent:
            if fits(*tensors) and its_text == text and its_ambient is ambient and its_threads == threads:
                held = [*tensors]
                if self._check:
                    self._check(held)
                for action in actions:
                    action(held)
                return results(held)
        try:
            return self._launch(ambient, threads, tensors, scalars)
        except CompilerMissing as error:
            _warn_once(str(error))
            raise Refusal(str(error)) from None

    def _launch(
        self, ambient: Settings, threads: int, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]
    ) -> tuple[torch.Tensor, ...]:
        device = tensors[0].device
        budget = budget_for(list(tensors)) if device.type == "npu" else None
        large = self._takes_integers and are_large(self.form, scalars)
        key = (ambient, device, budget or threads, large, *[tensor.shape for tensor in tensors])
        if self._check and device.type != "meta":
            self._check(tensors)
        prepared = self._prepared.get(key)
        if prepared is None:
            if len(self._prepared) >= _REMEMBERED_SHAPES:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(ambient, budget, tensors, scalars)
        executor, problem = prepared
        held = _with_values(problem, tensors)
        recording = executor.run(held, scalars)
        if device.type == "cpu":  # elsewhere a stream's budget or a tensor's format can change unseen
            latest = (layout_test(tensors), as_key(scalars), ambient, threads, *recording)
            self._recent = [latest, *self._recent[: _RECENT_LAUNCHES - 1]]
        return recording.results(held)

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
        options, outline = self.options, best_outline(problem, self.options, machine)
        if options.autotune:
            # Only the first call of a bucket tunes, so a new length never stalls a running model.
            if (outline, settings) not in self._tuned:
                from pto_inductor.runtime.autotune import tuned_options

                self._tuned[outline, settings] = tuned_options(
                    problem, options, settings, machine, cores, [*_with_values(problem, tensors), *scalars]
                )
            options = self._tuned[outline, settings]
            outline = best_outline(problem, options, machine)
        program = schedule(outline, options, machine)
        return Executor(load(program, settings, self.origins), cores), problem


def _with_values(problem: Problem, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(assumed.with_values(problem, tensors) if tensors[0].is_meta else tensors)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, the model runs in ATen.", stacklevel=1)
