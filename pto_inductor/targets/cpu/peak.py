"""The processor's fp32 multiply-add rate, against which the benchmarks quote their speed."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable

from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.cpu.launch import parallel_entry, threads

_SOURCE = """
#include "block.h"
using namespace pto;

// Enough independent sums to hide the latency, and few enough to stay in registers.
constexpr int SUMS = VECTOR_BYTES == 64 ? 24 : 12, STEPS = 200000;
static volatile float factor = 0.5f, sink;

static void spin(void*) {
  Floats sums[SUMS], x = splat(factor);
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = splat(factor + i);
  for (int step = 0; step < STEPS; step++)
    _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * x + x;
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) x += sums[i];
  sink = fold_lanes(x, [](Floats a, Floats b) { return a + b; })[0];
}

EXPORT double count_flops(void (*parallel)(void (*)(void*), void*, unsigned, unsigned), unsigned threads) {
  if (parallel) parallel(spin, nullptr, threads, 0);
  else spin(nullptr), threads = 1;
  return 2.0 * SUMS * LANES * STEPS * threads;
}
"""


@functools.cache
def _probe() -> Callable[[int, int], float]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_uint)
    return prototype(("count_flops", toolchain.find().load_alone(_SOURCE)))


def spin() -> float:
    """Does nothing but multiply-adds on torch's threads for a millisecond or two. Returns how many FLOP."""
    return _probe()(parallel_entry(), threads())


def peak_flops(rounds: int = 200) -> float:
    """FLOP per second on torch's threads: the best of `rounds`."""
    rates = []
    for _ in range(rounds):
        start = time.perf_counter()
        rates.append(spin() / (time.perf_counter() - start))
    return max(rates)
