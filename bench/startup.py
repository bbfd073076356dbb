"""The first call of soft-capped attention in a fresh process, and the cost of a call on tiny inputs.

python bench/startup.py
"""

import functools
import os
import subprocess
import sys
import tempfile
import time

import torch
import workloads
from measuring import median_seconds, print_table, require_kernels

BACKENDS = ("pto", "inductor")


def first_call(backend):
    inputs = [torch.randn(1, 8, 1024, 64) for _ in range(3)]
    start = time.perf_counter()
    torch.compile(workloads.soft_cap, backend=backend)(*inputs)
    return time.perf_counter() - start


def in_fresh_process(backend, folder):
    caches = {
        "PTO_CACHE_DIR": f"{folder}/pto",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TMPDIR": folder,
    }
    return float(subprocess.check_output([sys.executable, __file__, backend], env=os.environ | caches))


def tiny_calls():
    inputs = [torch.randn(1, 1, 4, 8) for _ in range(3)]
    calls = {
        name: functools.partial(torch.compile(workloads.soft_cap, backend=name), *inputs) for name in BACKENDS
    }
    require_kernels(calls["pto"])
    return median_seconds(calls)


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            name: {backend: in_fresh_process(backend, folder) for backend in BACKENDS}
            for name in ("First call, empty caches, s", "First call, warm caches, s")
        }
    rows["Call on tiny inputs, µs"] = {name: seconds * 1e6 for name, seconds in tiny_calls().items()}
    print_table(
        ["", "pto", "Inductor", "Ratio"],
        [
            [name, *(f"{each[b]:.1f}" for b in BACKENDS), f"{each['pto'] / each['inductor']:.2f}"]
            for name, each in rows.items()
        ],
    )


if __name__ == "__main__":
    print(first_call(sys.argv[1])) if len(sys.argv) > 1 else main()
