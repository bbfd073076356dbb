"""A `torch.compile` backend that writes fused PyPTO Pro kernels for the Ascend 950."""

import importlib
from types import ModuleType

from pto_inductor.errors import (
    BoundsError,
    CapacityError,
    DeadlockError,
    KernelError,
    RaceError,
    UninitializedError,
)
from pto_inductor.findings import checking
from pto_inductor.report import explain
from pto_inductor.targets.settings import target
from pto_inductor.tuning.handwritten import autotune

__all__ = [
    "BoundsError",
    "CapacityError",
    "DeadlockError",
    "KernelError",
    "RaceError",
    "UninitializedError",
    "autotune",
    "checking",
    "explain",
    "target",
]


def __getattr__(name: str) -> ModuleType:
    """Compiling a model does not need the ready kernels, so they load when they are first named."""
    if name == "kernels":
        return importlib.import_module(f"{__name__}.kernels")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
