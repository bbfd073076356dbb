"""Keeps NumPy's BLAS and torch to one thread while a simulation runs.

A tile is too small to share out, and their idle threads spin between tiles. That takes a whole core, and on
a busy machine makes the simulation several times slower.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_running = 0
_blas_limit = contextlib.ExitStack()


@functools.cache
def _pools() -> tuple[ThreadpoolController, ThreadpoolController]:
    pools = ThreadpoolController()
    return pools.select(user_api="blas"), pools.select(user_api="openmp")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """OpenMP's limit is the calling thread's. BLAS's is the process's, so the last to leave lifts it."""
    global _running
    blas, openmp = _pools()
    torch.get_num_threads()  # on its first use in a thread, torch sets OpenMP's limit itself
    with _lock:
        if not _running:
            _blas_limit.enter_context(blas.limit(limits=1))
        _running += 1
    try:
        with openmp.limit(limits=1):
            yield
    finally:
        with _lock:
            _running -= 1
            if not _running:
                _blas_limit.close()
