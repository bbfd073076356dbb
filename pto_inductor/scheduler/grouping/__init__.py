"""Decides which values of the fusion IR form a kernel."""

from pto_inductor.scheduler.grouping.joining import join_prologues
from pto_inductor.scheduler.grouping.kernel import Argument, Kernel, Result, Window
from pto_inductor.scheduler.grouping.recompute import recompute_scores
from pto_inductor.scheduler.grouping.sweep import Grouping, group, kernel_position

__all__ = [
    "Argument",
    "Grouping",
    "Kernel",
    "Result",
    "Window",
    "group",
    "join_prologues",
    "kernel_position",
    "recompute_scores",
]
