"""Runs a fused group: plans for the sizes at hand, writes the kernel, and launches it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from pto_inductor import chip, report
from pto_inductor.errors import DeviceError
from pto_inductor.loader import launch_on, load
from pto_inductor.lowering.expr import Expr
from pto_inductor.lowering.groups import AttentionGradientGroup, AttentionGroup, Group
from pto_inductor.options import Options
from pto_inductor.replay import Replay
from pto_inductor.scheduler import Unfit
from pto_inductor.scheduler.chunks import Chunks, needs_chunks
from pto_inductor.scheduler.key_ranges import KeyRanges, excluded_keys
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.search import best_plan
from pto_inductor.scheduler.sizes import Sizes, bucket, flops, measure
from pto_inductor.scheduler.split_keys import Run, SplitKeys, count_parts
from pto_inductor.targets import npu
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import CompilerMissing, Settings

_REMEMBERED_SHAPES = 1024  # a growing cache of keys brings a new length with every token


class FusedKernel:
    """Called with one tensor per operand, then the scalars. Raises `Unfit` before it changes anything."""

    def __init__(self, group: Group, options: Options, static_columns: bool = True) -> None:
        self.group = group
        self.options = options
        self.static_columns = static_columns
        self._tensors = len(group.operands)
        self._prepared: dict[Any, tuple[Run, int]] = {}
        self._tuned: dict[tuple[Sizes, Settings], Plan] = {}
        self._key_ranges: dict[Expr, KeyRanges] = {}

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        results, work = self._run(args)
        if report.is_recording():
            report.record_fused_flops(work)
        return results

    def _run(self, args: Sequence[Any]) -> tuple[tuple[torch.Tensor, ...], int]:
        tensors = args[: self._tensors]
        device = tensors[0].device
        budget = None if device.type != "npu" else _budget(tensors)
        ambient = target_settings.current()
        key = (ambient, device, budget, *[tensor.shape for tensor in tensors])
        try:
            prepared = self._prepared.get(key)
            if prepared is None:
                if len(self._prepared) >= _REMEMBERED_SHAPES:
                    self._prepared.clear()
                prepared = self._prepared[key] = self._prepare(ambient, budget, args)
            results = prepared[0](*args)
        except CompilerMissing as error:
            _warn_once(str(error))
            raise Unfit(str(error)) from None
        return results if isinstance(results, tuple) else (results,), prepared[1]

    def _prepare(self, ambient: Settings, budget: int | None, args: Sequence[Any]) -> tuple[Any, int]:
        group, tensors = self.group, args[: self._tensors]
        settings = _settings(self.options, ambient, tensors[0].device)
        sizes = measure(group, [tensor.shape for tensor in tensors])
        work = flops(group, sizes)
        cores = (
            torch.get_num_threads()
            if settings.target == "cpu"
            else budget or chip.CHIPS[settings.chip].blocks
        )
        if (parts := count_parts(group, sizes, cores)) > 1:
            return functools.partial(self._split_keys, parts), work
        if needs_chunks(group, sizes):
            return self._chunks, work
        if excluded := excluded_keys(group, sizes, tensors, self.static_columns):
            assert isinstance(group, AttentionGroup)
            if excluded not in self._key_ranges:
                self._key_ranges[excluded] = KeyRanges(group, excluded, self._part)
            return self._key_ranges[excluded], work
        module = load(self._plan(settings, sizes, args), settings)
        if settings.target == "cpu" and not isinstance(group, AttentionGradientGroup):  # it zeroes a result
            return Replay(module, [operand.name for operand in group.operands]), work
        return launch_on(module, budget) if budget else module.launch, work

    def _plan(self, settings: Settings, sizes: Sizes, args: Sequence[Any]) -> Plan:
        planned = bucket(self.group, sizes, self.static_columns)
        if not self.options.autotune:
            return best_plan(self.group, planned, self.options, for_chip=settings.target != "cpu")
        # Only the first call of a bucket tunes, so a new length never stalls a running model.
        if (planned, settings) not in self._tuned:
            from pto_inductor.tuning.generated import tuned_plan

            named = sizes if self.static_columns else planned
            self._tuned[planned, settings] = tuned_plan(
                self.group, planned, named, self.options, settings, args
            )
        return self._tuned[planned, settings]

    @functools.cached_property
    def _split_keys(self) -> SplitKeys:
        assert isinstance(self.group, AttentionGroup)
        return SplitKeys(self.group, self._part)

    @functools.cached_property
    def _chunks(self) -> Chunks:
        assert isinstance(self.group, AttentionGroup)
        return Chunks(self.group, self._part)

    def _part(self, group: Group) -> Run:
        """One of the kernels that this group is run as. Pinned tiles are meant for the attention itself."""
        options = (
            self.options if isinstance(group, AttentionGroup) else dataclasses.replace(self.options, tile=())
        )
        kernel = FusedKernel(group, options, self.static_columns)
        return lambda *args: kernel._run(args)[0]


def _budget(tensors: Sequence[torch.Tensor]) -> int:
    """The blocks that a launch on these NPU tensors may use."""
    if not all(map(npu.is_plain, tensors)):
        raise Unfit("a tensor is in one of the device's own formats, such as NZ")
    if not (blocks := npu.blocks(tensors[0].device)):
        raise Unfit("the stream's limit leaves less than one block of cores")
    return blocks


def _settings(options: Options, ambient: Settings, device: torch.device) -> Settings:
    target = ambient.target if options.target == "auto" else options.target
    if target == "npu":
        npu.require()
    elif target == "auto" and device.type == "npu":
        target = "npu"
        try:
            npu.require()
        except DeviceError as error:  # nobody asked for this target by name, so the model still runs
            raise npu.VendorFailure(error.message, hint=error.hint) from None
    elif device.type != "cpu" and (target, device.type) != ("sim", "meta"):
        raise Unfit(f"its tensors are on {device}, which the target {target!r} cannot reach")
    return dataclasses.replace(ambient, target="cpu" if target == "auto" else target, chip=options.chip)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, the model runs in ATen.", stacklevel=1)
