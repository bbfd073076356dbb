"""Runs neighbouring launches of a wrapper on `cpu` in one call, with no Python between them.

A decoding step is hundreds of launches, each shorter than the Python around it. Once the wrapper's own code
has run them at some sizes, they become a script. Their views are then offsets, and what only they use shares
one piece of memory. The wrapper's code takes over at any launch that the script cannot do.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pto_inductor.report.extents import span
from pto_inductor.runtime.executor import Native, as_key
from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.indices import QuickTest, quick_tests
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.targets import settings
from pto_inductor.targets.cpu.script import compile_script
from pto_inductor.targets.script import Kind, Region, Step
from pto_inductor.torch_private import empty_strided_cpu, is_profiling

_MOST_BYTES = 16 << 20  # that a script allocates. It frees nothing early, and larger launches gain little
_REMEMBERED_SIZES = 256
_ALIGNMENT = 64
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Site(NamedTuple):
    """A launch, in terms of the wrapper's variables."""

    launcher: Launcher
    bases: tuple[str, ...]  # each operand is a window of one
    results: tuple[str, ...]  # one for each output
    # The source of three tuples: each window's shape, strides and offset; the scalars; each result's layout.
    numbers: str


class _Script(NamedTuple):
    run: Callable[[Sequence[Tensor]], int]
    allocations: list[Layout]  # the shared piece, if it has one, and each result that outlives the script
    kept: list[tuple[int, int]]  # the place of each such result among the results, and its slot
    shared: list[tuple[int, Region, Layout]]  # likewise, for the others
    sites: list[int]  # for each step, the site that it is part of. One more is the site that comes after


class Replay:
    """Takes `inputs` and the values of `symbols`. Returns how many sites it ran, and their `results`."""

    def __init__(
        self, sites: Sequence[Site], symbols: Sequence[str], last_use: Mapping[str, int], failures: Failures
    ) -> None:
        """`last_use` counts sites. It is past the last one for a result that is used after them."""
        self.sites, self.symbols, self.last_use = sites, symbols, last_use
        self._failures = failures
        self.results = [name for site in sites for name in site.results]
        made = set(self.results)
        self.inputs = list(dict.fromkeys(name for site in sites for name in site.bases if name not in made))
        self._scripts: dict[Any, _Script | None] = {}
        self._seen: set[Any] = set()

    def __call__(self, tensors: list[Tensor], *symbols: Any) -> tuple[int, list[Any]]:
        key = (settings.current().target, torch.get_num_threads(), as_key(symbols))
        script = self._scripts.get(key) or self._learn(key, symbols)
        if not script or is_profiling():  # a profile names each kernel
            return self.decline()
        tensors += [empty_strided_cpu(*layout) for layout in script.allocations]
        taken = script.run(tensors)
        results: list[Any] = [None] * len(self.results)
        for place, slot in script.kept:
            results[place] = tensors[slot]
        if taken < len(script.sites) - 1:
            for place, (slot, offset, size), (shape, strides, dtype) in script.shared:
                results[place] = tensors[slot][offset : offset + size].view(dtype).as_strided(shape, strides)
        return script.sites[taken], results

    def decline(self, *_: Any) -> tuple[int, list[Any]]:
        return 0, [None] * len(self.results)

    def _learn(self, key: Any, symbols: Sequence[Any]) -> _Script | None:
        """Sizes that come once, as those of a growing cache do, are not worth a script."""
        if len(self._seen) >= _REMEMBERED_SIZES:
            self._seen, self._scripts = set(), {}
        if key not in self._seen:
            self._seen.add(key)
        elif key not in self._scripts:
            self._scripts[key] = None
            try:
                self._scripts[key] = _ScriptWriter(
                    self, dict(zip(self.symbols, symbols, strict=True))
                ).write()
            except Exception as error:
                self._failures.excuse(error, "These kernels are launched one by one instead.")
        return self._scripts.get(key)


class _Sized(NamedTuple):
    """A site at some sizes."""

    site: Site
    native: Native
    windows: list[tuple[int, int]]  # the first byte of each, and how many it spans
    tests: list[QuickTest]
    layouts: dict[int, tuple[str, Layout]]  # the allocations that are results, with their variables


class _ScriptWriter:
    def __init__(self, replay: Replay, symbols: Mapping[str, Any]) -> None:
        self.replay, self.sized = replay, list(_until_refused(replay.sites, symbols))
        self.regions = {name: Region(slot, 0) for slot, name in enumerate(replay.inputs)}
        self.places = {name: place for place, name in enumerate(replay.results)}
        self.kept: list[tuple[int, int]] = []
        self.shared: list[tuple[int, Region, Layout]] = []
        self.sites: list[int] = []
        self.allocations: list[Layout] = []
        self.steps: list[Step] = []
        self.shared_slot, self.shared_bytes, self.kept_bytes = len(replay.inputs), 0, 0
        self.unused: dict[int, list[Region]] = defaultdict(list)  # by size
        self.in_use: dict[int, list[Region]] = defaultdict(list)  # by the last site that needs them

    def write(self) -> _Script | None:
        needs_piece = any(
            not self._outlives(each, at) for each in self.sized for at in range(len(each.native.allocations))
        )
        self.allocations.extend([((0,), (1,), torch.uint8)] * needs_piece)
        for number, each in enumerate(self.sized):
            self._add(number, each)
        if not self.sized or self.shared_bytes + self.kept_bytes > _MOST_BYTES:
            return None
        if needs_piece:
            self.allocations[0] = (self.shared_bytes,), (1,), torch.uint8
        run = compile_script(self.steps, len(self.replay.inputs) + len(self.allocations))
        return _Script(run, self.allocations, self.kept, self.shared, [*self.sites, len(self.sized)])

    def _outlives(self, each: _Sized, allocation: int) -> bool:
        result = each.layouts.get(allocation)
        return result is not None and self.replay.last_use[result[0]] >= len(self.sized)

    def _add(self, number: int, each: _Sized) -> None:
        bases = (self.regions[name] for name in each.site.bases)
        regions = [
            Region(base.slot, base.offset + start, size)
            for base, (start, size) in zip(bases, each.windows, strict=True)
        ]
        regions += [self._allocate(number, each, at) for at in range(len(each.native.allocations))]
        operands = each.site.launcher.form.operands
        for kind, tested, limit in each.tests:
            width = operands[tested[0]].dtype.itemsize
            self.steps.append(Step(kind, [regions[at] for at in tested], width=width, limit=limit))
        for request, pointers in each.native.launches:
            given = [Region(regions[at].slot, regions[at].offset + offset) for at, offset in pointers]
            self.steps.append(Step(Kind.LAUNCH, given, request))
        self.sites.extend([number] * (len(self.steps) - len(self.sites)))
        for region in self.in_use.pop(number, ()):
            self.unused[region.size].append(region)

    def _allocate(self, number: int, each: _Sized, allocation: int) -> Region:
        size, result = each.native.allocations[allocation], each.layouts.get(allocation)
        if result and self._outlives(each, allocation):
            region = Region(len(self.replay.inputs) + len(self.allocations), 0)
            self.allocations.append(result[1])
            self.kept.append((self.places[result[0]], region.slot))
            self.kept_bytes += size
        else:
            if not self.unused[size]:
                self.unused[size].append(Region(self.shared_slot, self.shared_bytes, size))
                self.shared_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
            region = self.unused[size].pop()
            self.in_use[self.replay.last_use[result[0]] if result else number].append(region)
            if result:
                self.shared.append((self.places[result[0]], region, result[1]))
        if result:
            self.regions[result[0]] = region
        return region


def _until_refused(sites: Sequence[Site], symbols: Mapping[str, Any]) -> Iterator[_Sized]:
    for site in sites:
        windows, scalars, results = eval(site.numbers, {"math": math, "torch": torch, **symbols})
        form, layouts = site.launcher.form, [(shape, strides) for shape, strides, _ in windows]
        native, tests = site.launcher.native(layouts, scalars), quick_tests(form, layouts)
        if native is None or tests is None:
            return
        spans = [
            (offset * operand.dtype.itemsize, span(shape, strides, operand.dtype))
            for operand, (shape, strides, offset) in zip(form.operands, windows, strict=True)
        ]
        made = {
            at - len(windows): (name, layout)
            for at, name, layout in zip(native.results, site.results, results, strict=True)
            if layout
        }
        if any(native.allocations[at] != span(*layout) for at, (_, layout) in made.items()):
            return
        yield _Sized(site, native, spans, tests, made)
