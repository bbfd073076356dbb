"""A script: many launches in one call, each after the tests that its tensors must pass."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

# Given a tensor for each slot, it takes steps until one fails, and returns how many it took.
Script = Callable[[Sequence[torch.Tensor]], int]


class Kind(enum.IntEnum):
    LAUNCH = 0
    APART = 1  # two regions do not overlap
    # The others read values, so only `cpu` has them.
    IN_RANGE = 2  # a table's entries are from 0 up, and below the limit
    DISTINCT = 3  # and no two are the same
    RISING = 4  # and none is less than the one before
    ARITHMETIC = 5  # computes a few integers in the last region, from those in the others


class Region(NamedTuple):
    slot: int  # which of the tensors that a script is given
    offset: int  # in bytes
    size: int = 0


class Step(NamedTuple):
    kind: Kind
    regions: Sequence[Region]
    request: Any = b""  # what to launch or compute, in the target's own terms
    width: int = 0  # the bytes of a table's entry
    limit: int = 0
    beside: int = 0  # how many of the next steps are launches that may run together with this one
