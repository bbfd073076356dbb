"""Many launches in one call, each after the tests that its tensors must pass. See runtime/script.cpp."""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.cpu.launch import threads


class Kind(enum.IntEnum):
    LAUNCH = 0
    APART = 1  # two regions do not overlap
    IN_RANGE = 2  # a table's entries are from 0 up, and below the limit
    DISTINCT = 3  # and no two are the same
    RISING = 4  # and none is less than the one before


class Region(NamedTuple):
    slot: int  # which of the tensors that a script is given
    offset: int  # in bytes
    size: int = 0  # a launch has no use for it


class Step(NamedTuple):
    kind: Kind
    regions: Sequence[Region]
    request: bytes = b""
    width: int = 0  # the bytes of a table's entry
    limit: int = 0


def compile_script(steps: Sequence[Step], slots: int) -> Callable[[Sequence[torch.Tensor]], int]:
    """Given a tensor for each slot, the result takes steps until one fails, and returns how many it took."""
    script, count = b"".join(map(_packed, steps)), len(steps)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)
    run = prototype(("pto_run_script", toolchain.find().runtime()))
    pack, address = struct.Struct(f"=q{slots}Q").pack, torch.Tensor.data_ptr
    return lambda tensors: run(script, count, pack(threads(), *map(address, tensors)))


def _packed(step: Step) -> bytes:
    words = [step.kind, len(step.regions), len(step.request), step.width, step.limit]
    words += (word for region in step.regions for word in region)
    return struct.pack(f"={len(words)}q", *words) + step.request
