"""Tunes the split and the plan of a generated kernel."""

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
from pto_inductor.runtime.loader import load, write
from pto_inductor.scheduler.form.digest import describe
from pto_inductor.scheduler.host import HostProgram
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.schedule import Outline, Problem, best_outline, cycles_of, outlines, schedule
from pto_inductor.scheduler.search import all_plans
from pto_inductor.scheduler.sizes import bucket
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

# Times the best estimate. Estimates follow the timing model far more closely than they follow a clock.
_HOPELESS = {"sim": 1.12, "cpu": 2.0, "npu": 2.0}
_STYLE_GAIN = 1.2  # the most that a seldom used style is taken to gain over the usual one
_SMALL = 272  # on `sim`, answers are checked with no axis longer: a tail past the usual tiles


def tuned_options(
    problem: Problem,
    options: Options,
    settings: Settings,
    machine: Machine,
    cores: int,
    tensors: Sequence[torch.Tensor],
    scalars: Sequence[float],
) -> Options:
    """`options`, with the fastest split and plan pinned."""
    name, key = problem.form.name, record_key(problem, options, settings)

    def pinning(config: Config) -> Options:
        return Options.parse(None, {**config, "chip": options.chip})

    def program_of(pinned: Options) -> HostProgram:
        return schedule(best_outline(problem, pinned, machine), pinned, machine)

    def executor(config: Config) -> Executor:
        return Executor(load(write(program_of(pinning(config))), settings), cores)

    if record := records.find(key):
        try:
            program_of(pinning(record.config))
            return pinning(record.config)
        except (OptionError, CapacityError) as error:
            warnings.warn(
                f"The tuning record {key.file_name} cannot be used, and is replaced: {error}", stacklevel=1
            )

    default = program_of(options).config
    if not can_time(name, settings.target):
        return options
    records.warn_of_unmatched(key)
    hopeful = _hopeful_configs(problem, options, machine, _HOPELESS[settings.target])
    configs = [default, *(each for each in hopeful if each != default)]

    outcome = Outcome(configs)
    subject = _Subject(problem, default, executor, settings.target, tensors, scalars)
    search(name, subject, outcome, settings.target, exhaustive=False)
    if not outcome.times:
        warnings.warn(f"{name} is not tuned, since every trial failed: {outcome.failures[0]}", stacklevel=1)
        return options
    best = configs[outcome.best]
    announce(name, outcome, settings.target, f"options={best!r}".replace("'", '"'))
    if not outcome.interrupted:
        records.save(records.Record(key, best, round(outcome.times[outcome.best], 2)))
    return pinning(best)


def _hopeful_configs(problem: Problem, options: Options, machine: Machine, within: float) -> list[Config]:
    """The best of each split first, so that the search opens with all of them. Then the rest, by estimate."""

    @functools.cache
    def cycles(outline: Outline, plan: Plan) -> float:
        return cycles_of(outline, problem, options, machine, main=plan)

    def plans(outline: Outline, **pinned: Any) -> list[Plan]:
        narrowed = dataclasses.replace(options, **pinned)
        return all_plans(outline.pieces[0].form, outline.buckets[0], narrowed, machine)

    # Thousands of plans fit. Those with the same tiles and handoff are first judged by the usual one.
    usual: dict[tuple[Outline, tuple[tuple[str, int], ...], str], Plan] = {}
    for outline in outlines(problem, options, machine):
        default = outline.plans(options, machine)[0]
        for plan in plans(outline, vector=default.design.style.vector, order=default.order):
            usual.setdefault((outline, tuple(plan.config["tile"].items()), plan.design.style.handoff), plan)
    limit = within * min(cycles(outline, plan) for (outline, *_), plan in usual.items())
    hopeful = [
        (outline, plan)
        for (outline, tile, handoff), first in usual.items()
        if cycles(outline, first) <= _STYLE_GAIN * limit
        for plan in plans(outline, tile=tile, handoff=handoff)
        if cycles(outline, plan) <= limit
    ]
    hopeful.sort(key=lambda each: cycles(*each))
    best_of_split = dict(reversed(hopeful))
    hopeful.sort(key=lambda each: each not in best_of_split.items())
    return [{**plan.config, "split": outline.split} for outline, plan in hopeful]


def record_key(problem: Problem, options: Options, settings: Settings) -> records.Key:
    """Made of plain numbers and of the options' public values, so that it outlives the classes here."""
    form, planned = problem.form, bucket(problem.form, problem.sizes, problem.dynamic)
    lengths = [planned[axis] for axis in (form.held, form.streamed, *form.inner)]
    pinned = [
        getattr(options, name) for name in ("handoff", "preload", "vector", "tile", "depth", "order", "split")
    ]
    traits = [planned.large_scalars, problem.excluded is not None]
    searched = json.dumps([describe(form), lengths, traits, pinned])
    named = "x".join(str(power_of_two(length)) for length in lengths)
    batch = power_of_two(planned.batch * planned.parts)
    return records.Key.here(form.name, searched, f"batch<={batch} axes<={named}", settings)


class _Subject:
    """A launch writes to no tensor that it reads, so trials can share the user's tensors."""

    def __init__(
        self,
        problem: Problem,
        default: Config,
        executor: Callable[[Config], Executor],
        target: str,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[float],
    ) -> None:
        self._executor, self._target, self._device = executor, target, tensors[0].device
        self._names = [output.name for output in problem.form.outputs]
        self._checked = self._timed = tensors
        self._scalars = scalars
        form = problem.form
        # A smaller tensor would not fit its indices, and the loops depend on their values.
        is_steered = form.groups or any(each.tables or each.grains for each in form.operands)
        is_steered = is_steered or any(output.target for output in form.outputs)
        self._has_answers = not (is_steered and any(each.is_meta for each in tensors))
        if target == "sim" and not is_steered:
            self._checked = list(map(_shrunk, tensors))
            if problem.excluded is None and not form.offsets:  # else its loops depend on values
                self._timed = list(map(_meta, tensors))
        with report.aside():
            self._expected = [each.clone() for each in executor(default)(self._checked, scalars)]
        self._bits = narrowest_float([*tensors, *self._expected])

    def check(self, config: Config) -> None:
        if not self._has_answers:
            return
        results = self._executor(config)(self._checked, self._scalars)
        for each in zip(self._names, results, self._expected, strict=True):
            require_close(*each, self._bits)

    def launcher(self, config: Config) -> Callable[[], object]:
        return functools.partial(self._executor(config), self._timed, self._scalars)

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
