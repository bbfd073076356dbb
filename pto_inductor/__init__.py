"""A `torch.compile` backend that writes fused PyPTO Pro kernels for the Ascend 950."""

from pto_inductor.errors import (
    BoundsError,
    CapacityError,
    DeadlockError,
    KernelError,
    RaceError,
    UninitializedError,
)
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
    "explain",
    "target",
]
