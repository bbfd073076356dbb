"""Tunes the plan of a generated kernel."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor import report
from pto_inductor.errors import CapacityError
from pto_inductor.loader import launch_on, load
from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.lowering.groups import Group, Prologue
from pto_inductor.options import OptionError, Options
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.plan import Plan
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
    group: Group, planned: Sizes, named: Sizes, options: Options, settings: Settings, args: Sequence[Any]
) -> Plan:
    """The fastest plan for the bucket `planned`. Its record is kept under the sizes `named`."""
    for_chip = settings.target != "cpu"
    key = records.Key.here(group.name, _describe(group, planned, options), _bucket(named), settings)

    def plan_of(config: Config) -> Plan:
        return best_plan(group, planned, Options.parse(None, {**config, "chip": options.chip}), for_chip)

    if record := records.find(key):
        try:
            return plan_of(record.config)
        except (OptionError, CapacityError) as error:
            warnings.warn(
                f"The tuning record {key.file_name} cannot be used, and is replaced: {error}", stacklevel=1
            )

    default = best_plan(group, planned, options, for_chip)
    if not can_time(group.name, settings.target):
        return default
    sizes = measure(group, [tensor.shape for tensor in args[: len(group.operands)]])
    plans = all_plans(group, planned, options, for_chip)
    costs = {plan: estimate(dataclasses.replace(plan, sizes=sizes)) for plan in plans}
    limit = _HOPELESS * min(costs.values())
    hopeful = [plan.config for plan in sorted(plans, key=costs.__getitem__) if costs[plan] <= limit]
    configs = [default.config, *(config for config in hopeful if config != default.config)]

    outcome = Outcome(configs)
    search(group.name, _Subject(default, plan_of, settings, args), outcome, settings.target, exhaustive=False)
    if not outcome.times:
        warnings.warn(
            f"{group.name} is not tuned, since every trial failed: {outcome.failures[0]}", stacklevel=1
        )
        return default
    best = configs[outcome.best]
    announce(group.name, outcome, settings.target, f"options={best!r}".replace("'", '"'))
    if not outcome.interrupted:
        records.save(records.Record(key, best, round(outcome.times[outcome.best], 2)))
    return plan_of(best)


class _Subject:
    """A launch allocates its results and only reads its arguments, so trials can share the user's tensors."""

    def __init__(
        self, default: Plan, plan_of: Callable[[Config], Plan], settings: Settings, args: Sequence[Any]
    ) -> None:
        self._plan_of, self._settings = plan_of, settings
        self._names = [output.name for output in default.design.group.outputs]
        self._checked = self._timed = args
        self._device = args[0].device
        if settings.target == "sim":
            self._checked = [_shrunk(arg) if torch.is_tensor(arg) else arg for arg in args]
            self._timed = [
                _meta(arg) if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args
            ]
            if any(torch.is_tensor(arg) and arg.dtype is torch.int64 for arg in args):
                self._timed = args  # its loops depend on these values
        with report.aside():
            self._expected = self._results(default)
        self._bits = narrowest_float([*filter(torch.is_tensor, args), *self._expected])

    def _launch(self, plan: Plan) -> Callable[..., Any]:
        module = load(plan, self._settings)
        return (
            launch_on(module, npu.blocks(self._device)) if self._settings.target == "npu" else module.launch
        )

    def _results(self, plan: Plan) -> tuple[torch.Tensor, ...]:
        results = self._launch(plan)(*self._checked)
        return results if isinstance(results, tuple) else (results,)

    def check(self, config: Config) -> None:
        for each in zip(self._names, self._results(self._plan_of(config)), self._expected, strict=True):
            require_close(*each, self._bits)

    def launcher(self, config: Config) -> Callable[[], object]:
        return functools.partial(self._launch(self._plan_of(config)), *self._timed)

    def timer(self, launch: Callable[[], object]) -> Callable[[], float]:
        return npu.timer(launch, self._device) if self._settings.target == "npu" else host_timer(launch)


def _shrunk(tensor: torch.Tensor) -> torch.Tensor:
    shape = [1] * (tensor.dim() - 2) + [min(size, _SMALL) for size in tensor.shape[-2:]]
    if tensor.dtype is torch.int64:  # a range of keys
        return tensor.as_strided(shape, tensor.stride()).clamp(max=_SMALL)
    if not tensor.is_meta:
        return tensor.as_strided(shape, tensor.stride())
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    values = values > 0.2 if tensor.dtype is torch.bool else values.to(tensor.dtype)
    return values if tensor.stride(-1) == 1 else values.mT.contiguous().mT


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _bucket(sizes: Sizes) -> str:
    batch, rows, columns, *depths = map(power_of_two, (sizes.batch, sizes.rows, sizes.columns, *sizes.depths))
    return f"batch<={batch} rows<={rows} columns<={columns} k<={depths} width<={power_of_two(sizes.width)}"


def _describe(group: Group, planned: Sizes, options: Options) -> str:
    """Text that is equal for equal searches, and as long as the expressions' graph, not their tree."""
    fields = [getattr(group, field.name) for field in dataclasses.fields(group) if field.name != "outputs"]
    fields = [each.value if isinstance(each, Prologue) else each for each in fields]
    fields += [each for output in group.outputs for each in (output.value, output.dtype, output.per_row)]
    numbers = {
        node: number
        for number, node in enumerate(postorder(each for each in fields if isinstance(each, Expr)))
    }
    nodes = [(node.op, [numbers[arg] for arg in node.args], node.detail) for node in numbers]
    pinned = (options.handoff, options.preload, options.vector, options.tile, options.depth, options.order)
    return repr(
        ([numbers[each] if isinstance(each, Expr) else each for each in fields], nodes, planned, pinned)
    )
