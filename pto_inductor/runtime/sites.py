"""The statements of a wrapper that a script can take over, in terms of the wrapper's variables."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pto_inductor.report.extents import span
from pto_inductor.runtime.indices import quick_tests
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.targets.script import Kind, Region, Step

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Work(NamedTuple):
    """What a site does at some sizes. The slots of its steps count its windows, and then its allocations."""

    windows: list[tuple[str, int]]  # the variable that each looks into, and its first byte there
    allocations: list[tuple[int, torch.dtype]]  # each one's bytes, and the type of its elements
    made: dict[int, tuple[str, Layout]]  # the allocations that are results, with their variables
    steps: list[Step]
    writes_in_place: bool  # and not only to its allocations


class LaunchSite(NamedTuple):
    launcher: Launcher
    device: torch.device
    bases: tuple[str, ...]  # each operand is a window of one
    results: tuple[str, ...]  # one for each output
    # The source of three tuples: each window's shape, strides and offset; the scalars; each result's layout.
    numbers: str

    def work(self, symbols: Mapping[str, Any], cores: int) -> Work | None:
        """None unless the launcher has run at these sizes, and did only what a script can."""
        windows, scalars, results = eval(self.numbers, {"math": math, "torch": torch, **symbols})
        form, layouts = self.launcher.form, [(shape, strides) for shape, strides, _ in windows]
        native = self.launcher.native(self.device, cores, layouts, scalars)
        tests = quick_tests(form, layouts, self.device.type == "cpu")
        if native is None or tests is None:
            return None
        made = {
            at - len(windows): (name, layout)
            for at, name, layout in zip(native.results, self.results, results, strict=True)
            if layout
        }
        if any(native.allocations[at] != (span(*layout), layout[-1]) for at, (_, layout) in made.items()):
            return None
        dtypes = [operand.dtype for operand in form.operands]
        sizes = [span(*layout, dtype) for layout, dtype in zip(layouts, dtypes, strict=True)]
        sizes += (size for size, _ in native.allocations)
        steps = [
            Step(kind, [Region(at, 0, sizes[at]) for at in tested], b"", dtypes[tested[0]].itemsize, limit)
            for kind, tested, limit in tests
        ]
        steps += (
            Step(
                Kind.LAUNCH, [Region(at, start, max(sizes[at] - start, 0)) for at, start in pointers], request
            )
            for request, pointers in native.launches
        )
        starts = (offset * dtype.itemsize for (*_, offset), dtype in zip(windows, dtypes, strict=True))
        return Work(
            list(zip(self.bases, starts, strict=True)), native.allocations, made, steps, not all(results)
        )


class ArithmeticSite(NamedTuple):
    """An ATen op on a few integers, on the CPU. Its sizes never change."""

    bases: tuple[str, ...]  # what it reads, and then what it writes to if it has no layout
    results: tuple[str]
    layout: Layout | None  # of its result. Nothing reads that of a write
    request: bytes

    def work(self, symbols: Mapping[str, Any], cores: int) -> Work:
        made = {0: (self.results[0], self.layout)} if self.layout else {}
        regions = [Region(at, 0) for at in range(len(self.bases) + len(made))]
        allocations = [(span(*layout), layout[-1]) for _, layout in made.values()]
        steps = [Step(Kind.ARITHMETIC, regions, self.request)]
        return Work([(name, 0) for name in self.bases], allocations, made, steps, not made)


Site = LaunchSite | ArithmeticSite
