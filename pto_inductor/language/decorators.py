"""Decorators that say how a function called from a kernel is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from pto_inductor import chip
from pto_inductor.errors import KernelError
from pto_inductor.language import missing
from pto_inductor.language.values import is_integer

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(Enum):
    HELPER = auto()
    VECTOR = auto()
    SIMT = auto()
    STAGE = auto()


def role_of(function: object) -> Role:
    return getattr(function, "_pl_role", Role.HELPER)


def with_role(function: Function, role: Role) -> Function:
    function._pl_role = role  # type: ignore[attr-defined]
    return function


def vector_function(
    function: Callable[..., Any] | None = None, /, *, mode: str = "simd", max_threads: int | None = None
) -> Any:
    """Marks a function of `vf` ops. It works on registers, and runs as one instruction of the vector pipe.

    With `mode="simt"` it is the code of one thread instead. If it has `max_threads`, a kernel launches it as
    `function[threads](...)`; if not, other SIMT functions call it.
    """
    check_mode(mode, max_threads)
    mark = simt_function(max_threads) if mode == "simt" else functools.partial(with_role, role=Role.VECTOR)
    return mark if function is None else mark(function)


def check_mode(mode: str, max_threads: int | None) -> None:
    if mode == "aicpu_kernel":
        missing.not_covered(f'mode="{mode}"', missing.AICPU)
    if mode not in ("simd", "simt"):
        raise KernelError(f'`mode` must be "simd" or "simt", not {mode!r}')
    if max_threads is not None and mode != "simt":
        raise KernelError('`max_threads` goes only with mode="simt"')
    if max_threads is not None and not (is_integer(max_threads) and 1 <= max_threads <= chip.SIMT_THREADS):
        raise KernelError(f"`max_threads` must be from 1 to {chip.SIMT_THREADS}, not {max_threads!r}")


def simt_function(max_threads: int | None) -> Callable[[Any], Any]:
    check_mode("simt", max_threads)

    def mark(function: Any) -> Any:
        function._pl_max_threads = max_threads
        return with_role(function, Role.SIMT)

    return mark


def thread_limit(function: object) -> int | None:
    return getattr(function, "_pl_max_threads", None)


def inline(function: Function) -> Function:
    """Marks a helper that is inlined where it is called, as every plain function is."""
    return function


def stage(function: Function) -> Function:
    """Marks a function as one stage of the auto pipeline."""
    return with_role(function, Role.STAGE)


@dataclass(frozen=True)
class PipelineConfig:
    """Turns on the auto pipeline, which overlaps the stages of a loop and synchronises their cores.

    The stages run 0, 1, `preload`, `preload + 1`, ... tasks behind the first. A list has one value for each
    pipelined loop. `preload=0`, or `sync_only=True`, keeps the stages in order and only adds the events.
    """

    preload: int | list[int] | tuple[int, ...] = 2
    sync_only: bool = False

    def __post_init__(self) -> None:
        if not self.preloads or not all(
            is_integer(each) and 0 <= each <= MAX_PRELOAD for each in self.preloads
        ):
            raise KernelError(f"`preload` takes integers from 0 to {MAX_PRELOAD}, not {self.preload!r}")

    @property
    def preloads(self) -> tuple[int, ...]:
        if self.sync_only:
            return (0,)
        return tuple(self.preload) if isinstance(self.preload, list | tuple) else (self.preload,)


MAX_PRELOAD = 64
