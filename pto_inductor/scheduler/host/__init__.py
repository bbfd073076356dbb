"""Host programs: the allocations, views, zeroings and launches of one fused group.

`runtime/executor.py` runs one, and `templates/launch.py` prints it as the module's `launch`. Tensors go by
name. Numbers are SymPy expressions of the form's scalars, of earlier steps' names, of each kernel's constants
behind its prefix, and of `CORES`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pto_inductor.scheduler.form import Form
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.symbols import Size, symbol

CORES = symbol("cores")  # the blocks that run at the same time


@dataclass(frozen=True)
class Measure:
    """The largest size among some dimensions of tensors, or 1."""

    name: str
    dims: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Let:
    name: str
    value: Size


@dataclass(frozen=True)
class Require:
    value: Size
    limit: Size
    what: str


@dataclass(frozen=True)
class Allocate:
    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    nesting: tuple[int, ...] | None = None  # its dimensions, outermost in memory first; None: in order
    like: str | None = None  # it goes beside this tensor, which may have values in a launch on `meta`


@dataclass(frozen=True)
class View:
    name: str
    source: str
    windows: tuple[tuple[int, Size, Size], ...]  # a dimension, and the start and the length along it


@dataclass(frozen=True)
class Zero:
    target: str


@dataclass(frozen=True)
class Copy:
    target: str
    source: str


@dataclass(frozen=True, eq=False)
class Launch:
    plan: Plan
    prefix: str  # sets this kernel's constants and functions apart from those of the module's others
    blocks: Size
    tensors: Mapping[str, str]  # for each of the kernel's
    numbers: Mapping[str, Size]  # for each of its scalars, and each integer that it may ask for


@dataclass(frozen=True)
class Repeat:
    index: str
    stop: Size
    step: Size
    body: tuple[Step, ...]


Step = Measure | Let | Require | Allocate | View | Zero | Copy | Launch | Repeat


@dataclass(frozen=True, eq=False)
class HostProgram:
    """It takes the operands and the scalars of `form`, and leaves a tensor under each output's name."""

    form: Form
    steps: tuple[Step, ...]
    main: Plan  # of the kernel that does most of the work
    split: str  # the value of that option

    @property
    def config(self) -> dict[str, Any]:
        """The options that lead to this program."""
        return {**self.main.config, "split": self.split}

    @property
    def launches(self) -> list[Launch]:
        return [step for step in walk(self.steps) if isinstance(step, Launch)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from walk(step.body)


@dataclass(frozen=True)
class Pointer:
    tensor: str


@dataclass(frozen=True)
class Stride:
    tensor: str
    dim: int
    broadcasts: bool  # then it is 0 where the dimension has size 1


@dataclass(frozen=True)
class Float:
    value: Size | float


Argument = Pointer | Stride | Float | Size  # what one parameter of a kernel is given; a `Size` is an integer
