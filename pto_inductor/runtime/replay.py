"""Runs neighbouring launches of a wrapper as one script, with none of the wrapper's Python between them.

A decoding step is hundreds of launches, each shorter than the Python around it. Once the wrapper's own code
has run them at some sizes, they become a script. Their views are then offsets, and what only they use shares
memory. The wrapper's code takes over at any launch that the script cannot do.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pto_inductor.runtime.executor import as_key
from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.sites import Layout, Site, Work
from pto_inductor.targets import npu, settings
from pto_inductor.targets.cpu.script import compile_script
from pto_inductor.targets.script import Kind, Region, Script, Step
from pto_inductor.torch_private import empty_strided_cpu, is_profiling

# What a script may allocate, on each device that has them. It frees nothing early.
MOST_BYTES = {"cpu": 16 << 20, "npu": 128 << 20}
_REMEMBERED_SIZES = 256
_ALIGNMENT = 64


class _Written(NamedTuple):
    run: Script
    allocations: list[Layout]  # their slots follow those of the inputs
    kept: dict[str, int]  # the slot of each result that outlives the script
    shared: dict[str, tuple[Region, Layout]]  # where the others lie
    sites: list[int]  # for each step, the site that it is part of. One more is the site that comes after


class Replay:
    """Takes `inputs` and the values of `symbols`. Returns how many sites it ran, and their `results`.

    If it ran them all, it returns only those that are `lasting`.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        device: torch.device,
        symbols: Sequence[str],
        last_use: Mapping[str, int],
        failures: Failures,
    ) -> None:
        """`last_use` counts sites. It is past the last one for a result that is used after them."""
        self.sites, self.device, self.symbols, self.last_use = sites, device, symbols, last_use
        self.failures, self.on_cpu = failures, device.type == "cpu"
        self.results = [name for site in sites for name in site.results]
        self.lasting = [name for name in self.results if last_use[name] == len(sites)]
        made = set(self.results)
        self.inputs = list(dict.fromkeys(name for site in sites for name in site.bases if name not in made))
        self._empty = empty_strided_cpu if self.on_cpu else self._empty_on_device
        self._cores = torch.get_num_threads if self.on_cpu else self._budget
        self._scripts: dict[Any, _Written | None] = {}
        self._seen: set[Any] = set()

    def __call__(self, tensors: list[Tensor], *symbols: Any) -> tuple[int, list[Any]]:
        key = (settings.current().target, self._cores(), as_key(symbols))
        script = self._scripts.get(key) or self._learn(key, symbols)
        if not script or is_profiling():  # a profile names each kernel
            return self.decline()
        tensors += [self._empty(*layout) for layout in script.allocations]
        replayed = script.sites[script.run(tensors)]
        if replayed == len(self.sites):
            return replayed, [tensors[script.kept[name]] for name in self.lasting]
        results = {name: tensors[slot] for name, slot in script.kept.items()}
        for name, ((slot, offset, size), (shape, strides, dtype)) in script.shared.items():
            if self.last_use[name] >= replayed:
                memory = tensors[slot].view(torch.uint8)[offset : offset + size]
                results[name] = memory.view(dtype).as_strided(shape, strides)
        return replayed, list(map(results.get, self.results))

    def decline(self, *_: Any) -> tuple[int, list[Any]]:
        return 0, [None] * len(self.results)

    def _empty_on_device(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _budget(self) -> int:
        try:
            return npu.blocks(self.device)
        except Exception:  # each launch asks too, and knows what to do without an answer
            return 0

    def _learn(self, key: Any, symbols: Sequence[Any]) -> _Written | None:
        """Sizes that come once, as those of a growing cache do, are not worth a script."""
        if len(self._seen) >= _REMEMBERED_SIZES:
            self._seen, self._scripts = set(), {}
        if key not in self._seen:
            self._seen.add(key)
        elif key not in self._scripts:
            self._scripts[key] = None
            values = dict(zip(self.symbols, symbols, strict=True))
            try:
                works: Any = itertools.takewhile(bool, (site.work(values, key[1]) for site in self.sites))
                self._scripts[key] = _ScriptWriter(self, list(works)).write()
            except Exception as error:
                self.failures.excuse(error, "These kernels are launched one by one instead.")
        return self._scripts.get(key)


class _ScriptWriter:
    def __init__(self, replay: Replay, works: Sequence[Work]) -> None:
        self.replay, self.works, self.inputs = replay, works, len(replay.inputs)
        self.regions = {name: Region(slot, 0) for slot, name in enumerate(replay.inputs)}
        self.steps: list[Step] = []
        self.sites: list[int] = []
        self.allocations: list[Layout] = []
        self.kept: dict[str, int] = {}
        self.shared: dict[str, tuple[Region, Layout]] = {}
        self.bytes = 0
        self.piece: Region | None = None  # on `cpu`, all that is shared
        self.unused: dict[tuple[int, torch.dtype], list[Region]] = defaultdict(list)
        # By the last site that needs them.
        self.in_use: dict[int, list[tuple[Region, torch.dtype]]] = defaultdict(list)

    def write(self) -> _Written | None:
        for number, work in enumerate(self.works):
            self._add(number, work)
        launches = any(step.kind == Kind.LAUNCH for step in self.steps)
        if not launches or self.bytes > MOST_BYTES[self.replay.device.type]:
            return None
        return _Written(
            self._compiled(), self.allocations, self.kept, self.shared, [*self.sites, len(self.works)]
        )

    def _compiled(self) -> Script:
        slots = self.inputs + len(self.allocations)
        if self.replay.on_cpu:
            return compile_script(self.steps, slots)
        outcome = "The kernel is launched again, and runs in ATen if that fails too."
        excuse = functools.partial(self.replay.failures.excuse, outcome=outcome)
        return npu.DeviceScript(self.steps, self.inputs, slots, self.replay.device, excuse)

    def _add(self, number: int, work: Work) -> None:
        pieces = [
            (self.regions[name].slot, self.regions[name].offset + start) for name, start in work.windows
        ]
        pieces += [self._allocate(number, work, at)[:2] for at in range(len(work.allocations))]
        for step in work.steps:
            regions = [Region(pieces[at][0], pieces[at][1] + start, size) for at, start, size in step.regions]
            slots = {region.slot for region in regions}
            # What the script allocates is apart from every other tensor.
            if step.kind != Kind.APART or len(slots) == 1 or max(slots) < self.inputs:
                self.steps.append(step._replace(regions=regions))
                self.sites.append(number)
        for region, dtype in self.in_use.pop(number, ()):
            self.unused[region.size, dtype].append(region)

    def _allocate(self, number: int, work: Work, allocation: int) -> Region:
        (size, dtype), result = work.allocations[allocation], work.made.get(allocation)
        last_use = self.replay.last_use[result[0]] if result else number
        if result and last_use >= len(self.works):
            region = self._new_tensor(result[1], size)
            self.kept[result[0]] = region.slot
        else:
            unused = self.unused[size, dtype]
            region = unused.pop() if unused else self._new_temporary(size, dtype)
            self.in_use[last_use].append((region, dtype))
            if result:
                self.shared[result[0]] = region, result[1]
        if result:
            self.regions[result[0]] = region
        return region

    def _new_tensor(self, layout: Layout, size: int) -> Region:
        self.allocations.append(layout)
        self.bytes += size
        return Region(self.inputs + len(self.allocations) - 1, 0, size)

    def _new_temporary(self, size: int, dtype: torch.dtype) -> Region:
        if not self.replay.on_cpu:  # the vendor takes tensors, and a view would cost what an allocation does
            return self._new_tensor(((size // dtype.itemsize,), (1,), dtype), size)
        slot, _, start = self.piece or self._new_tensor(((0,), (1,), torch.uint8), 0)
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        self.piece, self.bytes = Region(slot, 0, start + padded), self.bytes + padded
        self.allocations[slot - self.inputs] = (start + padded,), (1,), torch.uint8
        return Region(slot, start, size)
