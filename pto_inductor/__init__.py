"""A `torch.compile` backend that writes fused PyPTO Pro kernels for the Ascend 950."""

from pto_inductor.errors import (
    BoundsError,
    CapacityError,
    DeadlockError,
    KernelError,
    RaceError,
    UninitializedError,
)

__all__ = ["BoundsError", "CapacityError", "DeadlockError", "KernelError", "RaceError", "UninitializedError"]
