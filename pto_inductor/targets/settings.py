"""Where a kernel runs, and how a target declines one."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from pto_inductor.chip import CHIPS, DEFAULT_CHIP
from pto_inductor.targets import npu

TARGETS = ("auto", "cpu", "sim", "npu")


class Unsupported(Exception):
    """`cpu` cannot compile this kernel faithfully. The launch runs it on `sim`, and the report says why."""


class CompilerMissing(Unsupported):
    """There is no working C++ compiler. The message says what to install, and is shown once."""


class BuildFailed(Unsupported):
    """A working C++ compiler failed on what we wrote, which is a bug of ours."""


@dataclass(frozen=True)
class Settings:
    target: str = "auto"  # `npu` for NPU tensors, else `cpu`
    chip: str = DEFAULT_CHIP
    check: bool = True  # whether `sim` looks for races and uninitialised data
    shuffle: int | None = None  # for testing the checker: the seed of another legal schedule on `sim`

    def __post_init__(self) -> None:
        for name, value, choices in (("target", self.target, TARGETS), ("chip", self.chip, tuple(CHIPS))):
            if value not in choices:
                raise ValueError(f"unknown {name} {value!r}: choose one of {', '.join(choices)}")


_chosen: ContextVar[Settings | None] = ContextVar("pto_inductor.settings", default=None)
# `os.environ.get` would take a fifth of a launch's time. The dictionary behind it sees the same changes.
_environment = getattr(os.environ, "_data", os.environ)
_VARIABLE = "PTO_TARGET" if _environment is os.environ else os.environ.encodekey("PTO_TARGET")


def resolved(target: str, devices: Iterable[torch.device]) -> str:
    """What "auto" means for tensors on these devices."""
    if target != "auto":
        return target
    return "npu" if any(device.type == "npu" for device in devices) else "cpu"


def for_devices(settings: Settings, devices: Sequence[torch.device]) -> Settings:
    """`settings` with the target resolved and, on an NPU, with the chip that is there."""
    target = resolved(settings.target, devices)
    if target != "npu":
        return replace(settings, target=target)
    return replace(settings, target=target, chip=npu.chip_of(_npu_among(devices)))


def blocks(settings: Settings, devices: Sequence[torch.device]) -> int:
    """How many blocks of a cube core and two vector cores a launch may use."""
    if resolved(settings.target, devices) == "npu":
        return npu.blocks(_npu_among(devices))
    return CHIPS[settings.chip].blocks


def _npu_among(devices: Sequence[torch.device]) -> torch.device | None:
    """None is the current device."""
    npu.require()
    return next((device for device in devices if device.type == "npu"), None)


def chosen() -> Settings | None:
    """The settings of the innermost `target` block."""
    return _chosen.get()


def current() -> Settings:
    """The settings of the innermost `target` block, else those that `PTO_TARGET` asks for."""
    return _chosen.get() or _default(_environment.get(_VARIABLE))


@functools.cache
def _default(target: str | bytes | None) -> Settings:
    return Settings(os.fsdecode(target or "auto"))


@contextmanager
def use(settings: Settings) -> Iterator[None]:
    token = _chosen.set(settings)
    try:
        yield
    finally:
        _chosen.reset(token)


def target(name: str) -> AbstractContextManager[None]:
    """Run the kernels launched inside the block on `name`: "cpu", "sim" or "npu"."""
    return use(replace(_chosen.get() or Settings(), target=name))
