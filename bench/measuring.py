"""What the benchmarks share: the allocator's settings, interleaved timing, and tables."""

import contextlib
import math
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import torch

import pto_inductor
from pto_inductor.runtime import autotune
from pto_inductor.tuning import search

_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def keep_freed_memory():
    """Restarts the script if need be. Page faults on large temporaries would slow eager, and flatter us."""
    if not _KEEP_FREED_MEMORY.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | _KEEP_FREED_MEMORY)


def ours(function, **options):
    return torch.compile(function, backend="pto", dynamic=False, options={"strict": True, **options})


def inductor(function):
    return torch.compile(function, dynamic=False)


def require_kernels(call):
    """Returns the result of `call`, which must launch a kernel of ours."""
    with pto_inductor.explain() as report:
        result = call()
    assert report.kernels, f"no kernel ran:\n{report}"
    return result


@contextlib.contextmanager
def exhaustive_tuning(checks_answers, within=math.inf):
    """The autotuner with no budget, early stop or record, on estimates `within` times the best."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PTO_CACHE_DIR=folder),
        mock.patch.object(search, "BUDGET_SECONDS", math.inf),
        mock.patch.object(search, "_next", lambda outcome, _: outcome.untried()),
        mock.patch.dict(autotune._HOPELESS, dict.fromkeys(autotune._HOPELESS, within)),
        contextlib.nullcontext() if checks_answers else mock.patch.object(autotune._Subject, "check"),
    ):
        yield


def median_seconds(calls, seconds=2.0, least_rounds=7):
    """Times the calls in turn, so that they all meet the same noise."""
    for call in calls.values():
        call()
        call()
    samples = {name: [] for name in calls}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, samples.values())) < least_rounds:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in samples.items()}


def geometric_mean(values):
    return math.exp(statistics.mean(map(math.log, values)))


def print_table(headers, rows):
    """As Markdown, ready for the docs."""
    rows = [[str(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)
