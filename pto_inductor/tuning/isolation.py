"""Runs trials in child processes, so that one that crashes or hangs costs only itself."""

from __future__ import annotations

import gc
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

import torch

Trial = Callable[[], float | None]


@dataclass(frozen=True)
class Failure:
    reason: str


def _attempt(trial: Trial) -> float | Failure | None:
    try:
        return trial()
    except Exception as error:
        return Failure(str(error).partition("\n")[0] or type(error).__name__)


def attempt_all(trials: Sequence[Trial], target: str, seconds: float) -> list[float | Failure | None]:
    """All at once, each in a fork of this process. What they build reaches us through the disk cache."""
    if target == "npu":  # a device's context does not survive a fork
        return [_attempt(trial) for trial in trials]
    children: list[tuple[int, Connection]] = []
    try:
        children.extend(_start(trial) for trial in trials)
        deadline = time.monotonic() + seconds
        return [_result(answer, deadline, seconds) for _, answer in children]
    finally:
        for pid, answer in children:
            answer.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _start(trial: Trial) -> tuple[int, Connection]:
    answer, reply = Pipe(duplex=False)
    pid = os.fork()
    if pid == 0:
        try:
            gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
            torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
            reply.send(_attempt(trial))
        finally:
            os._exit(0)
    reply.close()
    return pid, answer


def _result(answer: Connection, deadline: float, seconds: float) -> float | Failure | None:
    if not answer.poll(max(deadline - time.monotonic(), 0)):
        return Failure(f"it did not finish in {seconds:.0f} s")
    try:
        return answer.recv()
    except EOFError:
        return Failure("its process crashed")
