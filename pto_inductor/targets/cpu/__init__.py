"""The `cpu` target: an optimising compiler from kernel IR to C++."""

from __future__ import annotations

import contextlib
import threading

from pto_inductor.ir.nodes import Kernel
from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.cpu.launch import CompiledKernel, parallel_entry, threads
from pto_inductor.targets.settings import Unsupported


def compile_kernel(kernel: Kernel) -> CompiledKernel:
    """Raises `Unsupported` if only `sim` can run the kernel faithfully, or it cannot be built."""
    return CompiledKernel(kernel)


def prepare() -> None:
    """Starts to build the runtime, so that a caller who has a kernel to write first need not wait for it."""

    def build() -> None:
        with contextlib.suppress(Unsupported):  # `compile_kernel` will say so
            toolchain.find().runtime()

    threading.Thread(target=build, name="pto_inductor runtime build").start()


def describe() -> dict[str, str]:
    found = toolchain.find()
    return {
        "compiler": found.version,
        "instruction set": found.instruction_set,
        "threads": str(threads()) if parallel_entry() else "1 (this torch has no OpenMP)",
    }
