"""Tunes the plan of a generated kernel."""

from __future__ import annotations

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor import report
from pto_inductor.errors import CapacityError
from pto_inductor.machine import Machine
from pto_inductor.options import OptionError, Options
from pto_inductor.runtime.executor import Executor
from pto_inductor.runtime.loader import load
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.form import Form, Operand
from pto_inductor.scheduler.form.digest import describe
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.schedule import Outline, schedule
from pto_inductor.scheduler.search import all_plans, best_plan
from pto_inductor.scheduler.sizes import Sizes, measure
from pto_inductor.targets import npu
from pto_inductor.targets.settings import Settings
from pto_inductor.tuning import records
from pto_inductor.tuning.search import (
    Config,
    Outcome,
    announce,
    can_time,
    host_timer,
    narrowest_float,
    power_of_two,
    require_close,
    search,
)

_HOPELESS = 2.0  # times the best estimate
_SMALL = 272  # on `sim`, answers are checked with no axis longer: a tail past the usual tiles


def tuned_plan(
    outline: Outline,
    named: Sizes,
    options: Options,
    settings: Settings,
    machine: Machine,
    cores: int,
    args: Sequence[Any],
) -> Plan:
    """The fastest plan for the outline's main kernel. Its record is kept under the sizes `named`."""
    form, planned = outline.kernels[0]
    key = record_key(form, planned, named, options, settings)

    def plan_of(config: Config) -> Plan:
        return best_plan(form, planned, Options.parse(None, {**config, "chip": options.chip}), machine)

    def executor(config: Config) -> Executor:
        return Executor(load(schedule(outline, options, machine, plan_of(config)), settings), cores)

    if record := records.find(key):
        try:
            return plan_of(record.config)
        except (OptionError, CapacityError) as error:
            warnings.warn(
                f"The tuning record {key.file_name} cannot be used, and is replaced: {error}", stacklevel=1
            )

    default = best_plan(form, planned, options, machine)
    if not can_time(form.name, settings.target):
        return default
    records.warn_of_unmatched(key)
    sizes = measure(outline.form, [tensor.shape for tensor in args[: len(outline.form.operands)]])
    plans = all_plans(form, planned, options, machine)
    costs = {plan: estimate(dataclasses.replace(plan, sizes=sizes)) for plan in plans}
    limit = _HOPELESS * min(costs.values())
    hopeful = [plan.config for plan in sorted(plans, key=costs.__getitem__) if costs[plan] <= limit]
    configs = [default.config, *(config for config in hopeful if config != default.config)]

    outcome = Outcome(configs)
    subject = _Subject(outline, default.config, executor, settings.target, args)
    search(form.name, subject, outcome, settings.target, exhaustive=False)
    if not outcome.times:
        warnings.warn(
            f"{form.name} is not tuned, since every trial failed: {outcome.failures[0]}", stacklevel=1
        )
        return default
    best = configs[outcome.best]
    announce(form.name, outcome, settings.target, f"options={best!r}".replace("'", '"'))
    if not outcome.interrupted:
        records.save(records.Record(key, best, round(outcome.times[outcome.best], 2)))
    return plan_of(best)


def record_key(form: Form, planned: Sizes, named: Sizes, options: Options, settings: Settings) -> records.Key:
    """Made of plain numbers and of the options' public values, so that it outlives the classes here."""
    axes = (form.held, form.streamed, *form.inner)
    pinned = [options.handoff, options.preload, options.vector, options.tile, options.depth, options.order]
    searched = json.dumps([describe(form), [planned[axis] for axis in axes], planned.large_scalars, pinned])
    lengths = "x".join(str(power_of_two(named[axis])) for axis in axes)
    return records.Key.here(
        form.name, searched, f"batch<={power_of_two(named.batch)} axes<={lengths}", settings
    )


class _Subject:
    """A launch allocates its results and only reads its arguments, so trials can share the user's tensors."""

    def __init__(
        self,
        outline: Outline,
        default: Config,
        executor: Callable[[Config], Executor],
        target: str,
        args: Sequence[Any],
    ) -> None:
        self._executor, self._target, self._device = executor, target, args[0].device
        self._names = [output.name for output in outline.form.outputs]
        self._checked = self._timed = args
        if target == "sim":
            self._checked = [_shrunk(arg) if torch.is_tensor(arg) else arg for arg in args]
            span = outline.kernels[0][0].span
            if not (span and isinstance(span.first, Operand)):  # then its loops depend on values
                self._timed = [_meta(arg) if torch.is_tensor(arg) else arg for arg in args]
        with report.aside():
            self._expected = executor(default)(*self._checked)
        self._bits = narrowest_float([*filter(torch.is_tensor, args), *self._expected])

    def check(self, config: Config) -> None:
        for each in zip(self._names, self._executor(config)(*self._checked), self._expected, strict=True):
            require_close(*each, self._bits)

    def launcher(self, config: Config) -> Callable[[], object]:
        return functools.partial(self._executor(config), *self._timed)

    def timer(self, launch: Callable[[], object]) -> Callable[[], float]:
        return npu.timer(launch, self._device) if self._target == "npu" else host_timer(launch)


def _shrunk(tensor: torch.Tensor) -> torch.Tensor:
    shape = [1] * (tensor.dim() - 2) + [min(size, _SMALL) for size in tensor.shape[-2:]]
    if not tensor.is_meta:
        return tensor.as_strided(shape, tensor.stride())
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    values = values > 0.2 if tensor.dtype is torch.bool else values.to(tensor.dtype)
    return values if tensor.stride(-1) == 1 else values.mT.contiguous().mT


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
