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

from pto_inductor.runtime.executor import Native, as_key
from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.indices import QuickTest, quick_tests
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.targets import settings
from pto_inductor.targets.cpu.script import Kind, Region, Step, compile_script
from pto_inductor.torch_private import empty_strided_cpu, is_profiling

_MOST_BYTES = 16 << 20  # that a script allocates. It frees nothing early, and larger launches gain little
_REMEMBERED_SIZES = 256
_ALIGNMENT = 64
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Call(NamedTuple):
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
    calls: list[int]  # for each step, the call that it is part of. One more is the call that comes after


class Replay:
    """Takes `inputs` and the values of `symbols`. Returns how many calls it made, and their `results`."""

    def __init__(
        self, calls: Sequence[Call], symbols: Sequence[str], last_use: Mapping[str, int], failures: Failures
    ) -> None:
        """`last_use` counts calls. It is past the last one for a result that is used after them."""
        self.calls, self.symbols, self.last_use = calls, symbols, last_use
        self._failures = failures
        self.results = [name for call in calls for name in call.results]
        made = set(self.results)
        self.inputs = list(dict.fromkeys(name for call in calls for name in call.bases if name not in made))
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
        if taken < len(script.calls) - 1:
            for place, (slot, offset, size), (shape, strides, dtype) in script.shared:
                results[place] = tensors[slot][offset : offset + size].view(dtype).as_strided(shape, strides)
        return script.calls[taken], results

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
    """A call at some sizes."""

    call: Call
    native: Native
    windows: list[tuple[int, int]]  # the first byte of each, and how many it spans
    tests: list[QuickTest]
    layouts: dict[int, tuple[str, Layout]]  # the allocations that are results, with their variables


class _ScriptWriter:
    def __init__(self, replay: Replay, symbols: Mapping[str, Any]) -> None:
        self.replay, self.sized = replay, list(_until_refused(replay.calls, symbols))
        self.regions = {name: Region(slot, 0) for slot, name in enumerate(replay.inputs)}
        self.places = {name: place for place, name in enumerate(replay.results)}
        self.script = _Script(len, [], [], [], [])
        self.steps: list[Step] = []
        self.shared_slot, self.shared_bytes, self.kept_bytes = len(replay.inputs), 0, 0
        self.unused: dict[int, list[Region]] = defaultdict(list)  # by size
        self.in_use: dict[int, list[Region]] = defaultdict(list)  # by the last call that needs them

    def write(self) -> _Script | None:
        needs_piece = any(
            not self._outlives(each, at) for each in self.sized for at in range(len(each.native.allocations))
        )
        self.script.allocations.extend([((0,), (1,), torch.uint8)] * needs_piece)
        for number, each in enumerate(self.sized):
            self._add(number, each)
        if not self.sized or self.shared_bytes + self.kept_bytes > _MOST_BYTES:
            return None
        if needs_piece:
            self.script.allocations[0] = (self.shared_bytes,), (1,), torch.uint8
        self.script.calls.append(len(self.sized))
        slots = len(self.replay.inputs) + len(self.script.allocations)
        return self.script._replace(run=compile_script(self.steps, slots))

    def _outlives(self, each: _Sized, allocation: int) -> bool:
        result = each.layouts.get(allocation)
        return result is not None and self.replay.last_use[result[0]] >= len(self.sized)

    def _add(self, number: int, each: _Sized) -> None:
        bases = (self.regions[name] for name in each.call.bases)
        regions = [
            Region(base.slot, base.offset + start, size)
            for base, (start, size) in zip(bases, each.windows, strict=True)
        ]
        regions += [self._allocate(number, each, at) for at in range(len(each.native.allocations))]
        operands = each.call.launcher.form.operands
        for kind, tested, limit in each.tests:
            width = operands[tested[0]].dtype.itemsize
            self.steps.append(Step(kind, [regions[at] for at in tested], width=width, limit=limit))
        for request, pointers in each.native.launches:
            given = [Region(regions[at].slot, regions[at].offset + offset) for at, offset in pointers]
            self.steps.append(Step(Kind.LAUNCH, given, request))
        self.script.calls.extend([number] * (len(self.steps) - len(self.script.calls)))
        for region in self.in_use.pop(number, ()):
            self.unused[region.size].append(region)

    def _allocate(self, number: int, each: _Sized, allocation: int) -> Region:
        size, result = each.native.allocations[allocation], each.layouts.get(allocation)
        if result and self._outlives(each, allocation):
            region = Region(len(self.replay.inputs) + len(self.script.allocations), 0)
            self.script.allocations.append(result[1])
            self.script.kept.append((self.places[result[0]], region.slot))
            self.kept_bytes += size
        else:
            if not self.unused[size]:
                self.unused[size].append(Region(self.shared_slot, self.shared_bytes, size))
                self.shared_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
            region = self.unused[size].pop()
            self.in_use[self.replay.last_use[result[0]] if result else number].append(region)
            if result:
                self.script.shared.append((self.places[result[0]], region, result[1]))
        if result:
            self.regions[result[0]] = region
        return region


def _until_refused(calls: Sequence[Call], symbols: Mapping[str, Any]) -> Iterator[_Sized]:
    for call in calls:
        windows, scalars, results = eval(call.numbers, {"math": math, "torch": torch, **symbols})
        form, layouts = call.launcher.form, [(shape, strides) for shape, strides, _ in windows]
        native, tests = call.launcher.native(layouts, scalars), quick_tests(form, layouts)
        if native is None or tests is None:
            return
        spans = [
            (offset * operand.dtype.itemsize, _span(shape, strides, operand.dtype))
            for operand, (shape, strides, offset) in zip(form.operands, windows, strict=True)
        ]
        made = {
            at - len(windows): (name, layout)
            for at, name, layout in zip(native.results, call.results, results, strict=True)
            if layout
        }
        if any(native.allocations[at] != _span(*layout) for at, (_, layout) in made.items()):
            return
        yield _Sized(call, native, spans, tests, made)


def _span(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize if all(shape) else 0
