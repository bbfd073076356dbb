"""`explain()`: what was launched, what was left to ATen and why, and what each would cost on the chip."""

from pto_inductor.report.recording import (
    Launched,
    aside,
    explain,
    is_aside,
    is_recording,
    record_again,
    record_chip,
    record_fallback,
    record_graph,
    record_group,
    record_launch,
    record_op,
)
from pto_inductor.report.rows import Fallback, Kept, KernelRecord, Report

__all__ = [
    "Fallback",
    "Kept",
    "KernelRecord",
    "Launched",
    "Report",
    "aside",
    "explain",
    "is_aside",
    "is_recording",
    "record_again",
    "record_chip",
    "record_fallback",
    "record_graph",
    "record_group",
    "record_launch",
    "record_op",
]
