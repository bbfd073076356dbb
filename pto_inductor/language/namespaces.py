"""The ops and intrinsics as the functions of `pl`, `pl.system`, `pl.simt` and `pl.Vf`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from pto_inductor.ir.ops import OPS
from pto_inductor.language import (
    decorators,
    gemm,
    global_memory,
    scalar_functions,
    thread_groups,
    threads,
    views,
)
from pto_inductor.language.calls import KernelOnly, OpFunction
from pto_inductor.language.intrinsics import INTRINSICS

# These are imported for the intrinsics that they define.
del gemm, global_memory, scalar_functions, thread_groups, views

FUNCTIONS: dict[str, KernelOnly] = {
    **{name: OpFunction(record) for name, record in OPS.items()},
    **INTRINSICS,
}


def members(prefix: str) -> dict[str, KernelOnly]:
    return {
        function.__name__: function
        for name, function in FUNCTIONS.items()
        if name.rpartition(".")[0] == prefix
    }


def _namespace(name: str, doc: str, contents: dict[str, Any]) -> ModuleType:
    module = ModuleType(name, doc)
    vars(module).update(contents)
    return module


Vf = _namespace("vf", "The ops of a vector function, which work on registers.", members("vf"))
system = _namespace("pl.system", "Synchronisation between pipes and between cores.", members("system"))
simt = _namespace(
    "pl.simt", "Scalar code run by many threads.", members("simt") | {"function": threads.function}
)
mutex = _namespace(
    "pl.mutex",
    "Mutexes taken by hand.",
    {"mutex_lock": system.mutex_lock, "mutex_unlock": system.mutex_unlock},
)
pipeline = _namespace(
    "pl.pipeline",
    "The auto pipeline.",
    {"stage": decorators.stage, "PipelineConfig": decorators.PipelineConfig},
)
