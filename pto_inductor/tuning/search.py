"""Finds the fastest of a list of configurations, within a budget of time."""

from __future__ import annotations

import functools
import math
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from pto_inductor import report
from pto_inductor.targets import npu
from pto_inductor.tuning.isolation import Failure, attempt_all

Config = dict[str, Any]

BUDGET_SECONDS = 40.0
FIRST_TRIAL_SECONDS = 600.0
TRIAL_SECONDS = 10.0  # for the others, beyond five times what the first took
_OPENING = 8  # tilings tried in the given order, before the search turns to the best one's neighbours
_MARGIN = 0.99  # a measured time must beat the default by more than noise


class Subject(Protocol):
    """A kernel with its arguments."""

    def check(self, config: Config) -> None:
        """Raises if this configuration fails or gives a wrong answer."""

    def launcher(self, config: Config) -> Callable[[], object]:
        """What to time. It changes none of the user's tensors."""

    def timer(self, launch: Callable[[], object]) -> Callable[[], float]:
        """A function that measures a launch, in µs."""


@dataclass
class Outcome:
    configs: Sequence[Config]  # the default first
    times: dict[int, float] = field(default_factory=dict)  # in µs, by position in `configs`
    failures: dict[int, str] = field(default_factory=dict)
    seconds: float = 0.0
    seconds_in_trials: float = 0.0  # first launches, which build
    interrupted: bool = False

    @property
    def best(self) -> int:
        """Of equal times, the earliest."""
        return min(self.times, key=lambda index: (self.times[index], index))

    def untried(self) -> list[int]:
        return [index for index in range(len(self.configs)) if index not in self.times | self.failures]


def search(name: str, subject: Subject, outcome: Outcome, target: str, exhaustive: bool) -> None:
    """Unless `exhaustive`, it stops once nothing untried differs from the best in just one choice.

    And on `sim`, where an answer takes longer than a time, it then checks only candidates that would win.
    """
    from rich.console import Console
    from rich.progress import Progress
    from rich.text import Text

    start = time.monotonic()
    workers = 1 if target == "npu" else min(os.cpu_count() or 1, 8)
    patience = FIRST_TRIAL_SECONDS
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not sys.stderr.isatty()
    ) as progress:
        bar = progress.add_task(Text(f"Tuning {name}").markup, total=1.0)
        try:
            batch = outcome.untried()[:1]
            while batch:
                to_beat = math.inf if exhaustive else min(outcome.times.values(), default=math.inf)
                _try(subject, outcome, batch, target, patience, to_beat)
                spent = time.monotonic() - start
                patience = min(patience, TRIAL_SECONDS + 5 * spent)
                if target == "npu":  # one build of the vendor's could take the whole budget
                    spent -= outcome.seconds_in_trials
                tried = 1 - len(outcome.untried()) / len(outcome.configs)
                progress.update(bar, completed=max(spent / BUDGET_SECONDS, tried), refresh=True)
                batch = (
                    _next(outcome, exhaustive)[:workers]
                    if spent < BUDGET_SECONDS or not outcome.times
                    else []
                )
            if target != "sim" and len(outcome.times) > 1:
                _play_off(subject, outcome)
        except KeyboardInterrupt:
            if not outcome.times:
                raise
            outcome.interrupted = True
    outcome.seconds = time.monotonic() - start


def _next(outcome: Outcome, exhaustive: bool) -> list[int]:
    untried = outcome.untried()
    if exhaustive or not outcome.times:
        return untried
    first_of_tiling: dict[object, int] = {}
    for index, config in enumerate(outcome.configs):
        first_of_tiling.setdefault((config["split"], config.get("handoff"), *config["tile"].items()), index)
    if opening := [index for index in list(first_of_tiling.values())[:_OPENING] if index in untried]:
        return opening
    best = _choices(outcome.configs[outcome.best])
    distance = {index: len(_choices(outcome.configs[index]) - best) for index in untried}
    return [index for index in untried if distance[index] == 1]


def _choices(config: Config) -> set[tuple[str, Any]]:
    return {(name, value) for name, value in config.items() if name != "tile"} | config["tile"].items()


def _try(
    subject: Subject, outcome: Outcome, batch: list[int], target: str, patience: float, to_beat: float
) -> None:
    trials = [functools.partial(_trial, subject, outcome.configs[index], target, to_beat) for index in batch]
    start = time.monotonic()
    results = attempt_all(trials, target, patience)
    outcome.seconds_in_trials += time.monotonic() - start
    sound = []
    for index, result in zip(batch, results, strict=True):
        if isinstance(result, Failure):
            outcome.failures[index] = result.reason
        elif result is None:
            sound.append(index)
        else:
            outcome.times[index] = result
    if not sound:
        return
    # A machine's speed drifts, so each is timed beside the best so far, and kept as a ratio to it.
    known = [outcome.best] if outcome.times else []
    times = _measure(subject, outcome, [*known, *sound], seconds=0.25)
    scale = outcome.times[known[0]] / times[known[0]] if known else 1.0
    outcome.times |= {index: times[index] * scale for index in sound}


def _trial(subject: Subject, config: Config, target: str, to_beat: float) -> float | None:
    """The modelled time on `sim`. Elsewhere None: a clock is read only once the machine is idle again."""
    modelled = None
    if target == "sim":
        with report.aside() as launches:
            subject.launcher(config)()
        modelled = sum(kernel.modelled_us or 0.0 for kernel in launches.kernels)
    if modelled is None or modelled <= to_beat:
        with report.aside():
            subject.check(config)
    return modelled


def _play_off(subject: Subject, outcome: Outcome) -> None:
    """The lowest of many noisy times is partly luck, so the leaders and the default run again."""
    leaders = sorted(outcome.times, key=outcome.times.__getitem__)[:4]
    default = min(outcome.times)
    times = _measure(subject, outcome, list(dict.fromkeys([default, *leaders])), seconds=2.0)
    slowest = max(times.values())
    outcome.times = {index: max(each, slowest) for index, each in outcome.times.items()} | times
    if times[outcome.best] > _MARGIN * times[default]:
        outcome.times = {index: max(each, times[default]) for index, each in outcome.times.items()}


def _measure(subject: Subject, outcome: Outcome, indices: list[int], seconds: float) -> dict[int, float]:
    samples: dict[int, list[float]] = {index: [] for index in indices}
    with report.aside():
        timers = {index: subject.timer(subject.launcher(outcome.configs[index])) for index in indices}
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(samples[indices[0]]) < 3:
            for index, microseconds in timers.items():
                samples[index].append(microseconds())
    return {index: statistics.median(each) for index, each in samples.items()}


def host_timer(launch: Callable[[], object]) -> Callable[[], float]:
    def microseconds() -> float:
        start = time.perf_counter()
        launch()
        return (time.perf_counter() - start) * 1e6

    launch()
    return microseconds


def can_time(name: str, target: str) -> bool:
    """Warns if it cannot."""
    if target == "npu" and npu.is_capturing():
        warnings.warn(
            f"{name} is not tuned, since its first launch is being captured. Run it once before.",
            stacklevel=1,
        )
        return False
    return True


def announce(name: str, outcome: Outcome, target: str, pasteable: str) -> None:
    verb = "Stopped tuning" if outcome.interrupted else "Tuned"
    kind = "modelled" if target == "sim" else "measured"
    default = f", the default {outcome.times[0]:.1f}" if 0 in outcome.times else ""
    lines = [
        f"  skipped {outcome.configs[index]}: {reason}" for index, reason in sorted(outcome.failures.items())
    ]
    lines.insert(
        0,
        f"{verb} {name} on {target} after {outcome.seconds:.0f} s "
        f"and {len(outcome.times) + len(outcome.failures)} of {len(outcome.configs)} candidates. "
        f"The best takes {outcome.times[outcome.best]:.1f} µs ({kind}){default}.",
    )
    print(*lines, f"  {pasteable}", sep="\n", file=sys.stderr)


def require_close(name: str, actual: torch.Tensor, expected: torch.Tensor, bits: int) -> None:
    """`bits` is the width of the kernel's narrowest floats. Another tiling only rounds in another order."""
    if actual.is_floating_point():
        actual, expected = actual.float(), expected.float()
        largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
        tolerance = largest * (1e-4 if bits >= 32 else 2e-2)
        same = torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    else:
        same = torch.equal(actual, expected)
    if not same:
        raise ValueError(f"`{name}` differs from what the default configuration gives")


def narrowest_float(tensors: Sequence[torch.Tensor]) -> int:
    return min((tensor.dtype.itemsize * 8 for tensor in tensors if tensor.is_floating_point()), default=32)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length() if size > 1 else size
