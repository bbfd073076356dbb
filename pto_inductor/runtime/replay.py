"""Runs neighbouring launches of a wrapper as one script, with none of the wrapper's Python between them.

A decoding step is hundreds of launches, each shorter than the Python around it. Once the wrapper's own code
has run them at some sizes, they become a script. Their views are then offsets, and what only they use shares
memory. The wrapper's code takes over at any launch that the script cannot do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pto_inductor.runtime.executor import as_key
from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.script_memory import Memory, Need, peak_rise
from pto_inductor.runtime.sites import Layout, Site, Work
from pto_inductor.targets import npu, settings
from pto_inductor.targets.cpu.script import compile_script
from pto_inductor.targets.script import Kind, Region, Script, Step
from pto_inductor.torch_private import empty_strided_cpu, is_profiling

# What a script may allocate beyond the peak of the wrapper's own code, on each device that has scripts.
SPARE_BYTES = {"cpu": 16 << 20, "npu": 128 << 20}
_MOST_GROWTH = 1.5  # or how many times that peak, if this is more
_REMEMBERED_SIZES = 256
_LARGEST_TEAM = 8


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
        """`last_use` has the site after which the wrapper's own code deletes a variable.

        It is past the last one for a result that is used after them.
        """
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
        script = self._scripts.get(key) or self._learn(key, tensors, symbols)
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

    def _learn(self, key: Any, tensors: Sequence[Tensor], symbols: Sequence[Any]) -> _Written | None:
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
                self._scripts[key] = _ScriptWriter(self, list(works)).write(tensors)
            except Exception as error:
                self.failures.excuse(error, "These kernels are launched one by one instead.")
        return self._scripts.get(key)


class _ScriptWriter:
    def __init__(self, replay: Replay, works: Sequence[Work]) -> None:
        self.replay, self.works, self.inputs = replay, works, len(replay.inputs)
        self.needs = [self._needs_of(number, work) for number, work in enumerate(works)]
        self.memory = Memory(itertools.chain(*self.needs), len(works), self.inputs, replay.on_cpu)
        self.regions = {name: Region(slot, 0) for slot, name in enumerate(replay.inputs)}
        self.steps: list[Step] = []
        self.sites: list[int] = []
        self.kept: dict[str, int] = {}
        self.shared: dict[str, tuple[Region, Layout]] = {}
        self.team: list[tuple[Sequence[Region], Sequence[Region]]] = []  # what each touches, and writes

    def write(self, tensors: Sequence[Tensor]) -> _Written | None:
        if not self._is_modest(tensors):
            return None
        for number, work in enumerate(self.works):
            self._add(number, work)
        if not any(step.kind == Kind.LAUNCH for step in self.steps):
            return None
        sites = [*self.sites, len(self.works)]
        return _Written(self._compiled(), self.memory.layouts, self.kept, self.shared, sites)

    def _needs_of(self, number: int, work: Work) -> list[Need]:
        needs = [Need(size, dtype, number, number) for size, dtype in work.allocations]
        for at, (name, layout) in work.made.items():
            needs[at] = Need(*work.allocations[at], number, self.replay.last_use[name], layout)
        return needs

    def _is_modest(self, tensors: Sequence[Tensor]) -> bool:
        """A script allocates everything first, and frees neither that nor its inputs until it ends."""
        freed = [
            (tensor.untyped_storage().nbytes(), self.replay.last_use[name])
            for name, tensor in zip(self.replay.inputs, tensors, strict=True)
            if name in self.replay.last_use and not isinstance(tensor, torch.nn.Parameter)
        ]
        rise = peak_rise(itertools.chain(*self.needs), freed)
        return self.memory.bytes <= max(rise + SPARE_BYTES[self.replay.device.type], rise * _MOST_GROWTH)

    def _compiled(self) -> Script:
        slots = self.inputs + len(self.memory.layouts)
        if self.replay.on_cpu:
            return compile_script(self.steps, slots)
        outcome = "The kernel is launched again, and runs in ATen if that fails too."
        excuse = functools.partial(self.replay.failures.excuse, outcome=outcome)
        return npu.DeviceScript(self.steps, self.inputs, slots, self.replay.device, excuse)

    def _add(self, number: int, work: Work) -> None:
        allocated = [self.memory.regions[need] for need in self.needs[number]]
        for at, (name, layout) in work.made.items():
            self.regions[name] = allocated[at]
            if self.replay.last_use[name] >= len(self.works):
                self.kept[name] = allocated[at].slot
            else:
                self.shared[name] = allocated[at], layout
        pieces = [_within(self.regions[name], start) for name, start in work.windows] + allocated
        for step in work.steps:
            regions = [_within(pieces[at], start, size) for at, start, size in step.regions]
            slots = {region.slot for region in regions}
            # What the script allocates is apart from every other tensor.
            if step.kind != Kind.APART or len(slots) == 1 or max(slots) < self.inputs:
                self.steps.append(step._replace(regions=regions))
                self.sites.append(number)
        # If one of a team fails, the wrapper runs them all again, so none may change what it reads.
        if [step.kind for step in work.steps] == [Kind.LAUNCH] and not work.writes_in_place:
            self._join_team(self.steps[-1].regions, allocated)
        else:
            self.team = []

    def _join_team(self, touched: Sequence[Region], written: Sequence[Region]) -> None:
        """Launches that need nothing of one another, such as projections of one input, share the threads."""
        if len(self.team) == _LARGEST_TEAM or any(
            _overlap(touched, changed) or _overlap(written, used) for used, changed in self.team
        ):
            self.team = []
        self.team.append((touched, written))
        leader = -len(self.team)
        self.steps[leader] = self.steps[leader]._replace(beside=len(self.team) - 1)


def _overlap(some: Sequence[Region], others: Sequence[Region]) -> bool:
    return any(a.slot == b.slot and -a.size < a.offset - b.offset < b.size for a in some for b in others)


def _within(region: Region, start: int, size: int = 0) -> Region:
    return Region(region.slot, region.offset + start, size)
