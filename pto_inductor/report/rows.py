"""A report and its rows, as the user sees them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pto_inductor.errors import KernelError
from pto_inductor.ir.buffers import buffer_map
from pto_inductor.ir.nodes import Kernel
from pto_inductor.report.steps import Cost, Steps


@dataclass
class KernelRecord:
    """One kernel, over all of its launches."""

    name: str
    source: str = field(repr=False)
    config: dict[str, Any]
    launches: int = 0
    origin: str | None = None  # the user's module and line
    _kernel: Kernel | None = field(default=None, repr=False)
    _steps: Steps = field(default_factory=Steps, repr=False, compare=False)

    @property
    def modelled_us(self) -> float | None:
        """The modelled time of all launches on `sim`, or None if it ran elsewhere."""
        timings = self._timings
        return float(sum(timing.total_us for timing in timings)) if timings else None

    @property
    def floor_us(self) -> float | None:
        """The roofline of those launches. The kernels of one fused group share its floor, by their times."""
        costs = self._costs
        return float(sum(cost.floor_us for cost in costs)) if costs else None

    @property
    def buffer_map(self) -> str:
        """Each on-chip buffer, with its tiles by name and the bytes left."""
        assert self._kernel
        return buffer_map(self._kernel)

    @property
    def profile(self) -> Any:
        """The longest launch's modelled time by source line, or None if it did not run on `sim`."""
        timings = self._timings
        return max(timings, key=lambda timing: timing.total_us).profile if timings else None

    @property
    def _timings(self) -> list[Any]:
        steps = zip(self._steps.all, self._steps.timings(), strict=False)
        return [timing for step, timing in steps if step.row == (self.name, self.source)]

    @property
    def _costs(self) -> list[Cost]:
        return self._steps.costs().get((self.name, self.source), [])


@dataclass(frozen=True)
class Fallback:
    """Work that did not run the way it was first meant to."""

    op: str
    reason: str
    source: str | None = None  # the user's line
    estimated_us: float | None = field(default=None, compare=False)  # on the chip, over all of its calls


class Kept(NamedTuple):
    """Scores or logits that a forward pass saved for its backward pass."""

    what: str
    reason: str
    source: str | None
    size: int  # in bytes


class Report:
    def __init__(self) -> None:
        self._kernels: dict[tuple[str, str], KernelRecord] = {}
        self._fallbacks: Counter[Fallback] = Counter()  # with the number of calls
        self._steps = Steps()
        self._graphs: dict[Hashable, bool] = {}  # those that ran, and whether each is a backward one
        self._kept: dict[Hashable, list[Kept]] = {}  # by the graph's latest call
        self._fused_flops = 0
        self._unfused_flops = 0
        self._has_untimed_launches = False
        self._lacks_values = False

    @property
    def kernels(self) -> list[KernelRecord]:
        return list(self._kernels.values())

    @property
    def fallbacks(self) -> list[Fallback]:
        estimates = self._steps.estimates()
        return [replace(each, estimated_us=estimates.get(each)) for each in self._fallbacks]

    @property
    def matmul_share(self) -> float | None:
        """The share of compiled matmul work that ran in our kernels, or None if there was none."""
        total = self._fused_flops + self._unfused_flops
        return self._fused_flops / total if total else None

    @property
    def modelled_us(self) -> float | None:
        """All that was recorded, one step after another, or None unless every kernel ran on `sim`."""
        if not self._is_modelled:
            return None
        return float(sum(cost.us for costs in self._steps.costs().values() for cost in costs))

    @property
    def floor_us(self) -> float | None:
        """The least that the chip could take over the same, or None as for `modelled_us`."""
        return float(self._steps.floor_us()) if self._is_modelled else None

    @property
    def _is_modelled(self) -> bool:
        return bool(self._steps.all) and not self._has_untimed_launches

    def save_sources(self, folder: str | os.PathLike[str]) -> None:
        """Saves each kernel's module as `name.py`. Later ones of the same name get `_2`, `_3` and so on."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        taken: set[str] = set()
        for kernel in self.kernels:
            name, number = kernel.name, 1
            while name.lower() in taken:  # some file systems ignore case
                number += 1
                name = f"{kernel.name}_{number}"
            taken.add(name.lower())
            (Path(folder) / f"{name}.py").write_text(kernel.source, encoding="utf-8")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Saves the modelled timeline as a trace that Perfetto opens."""
        from pto_inductor.targets import sim

        sim.save_trace(self._named_timings(), path)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Saves the modelled timeline as a picture, with one row per pipe per core."""
        from pto_inductor.targets import sim

        sim.save_plot(self._named_timings(), path)

    def _named_timings(self) -> list[tuple[str, Any]]:
        timings = [(kernel.name, timing) for kernel in self.kernels for timing in kernel._timings]
        if not timings:
            raise KernelError("No kernel ran on sim, so there is no timeline.", hint='use the target "sim"')
        return timings

    def __str__(self) -> str:
        from pto_inductor.report.text import as_text

        return as_text(self)
