"""The chip's arithmetic on NumPy arrays, where it differs from NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np


def divide(lhs: np.ndarray, rhs: Any) -> np.ndarray:
    """Integers divide as in C, towards zero."""
    if lhs.dtype.kind in "iu":
        return (lhs - np.fmod(lhs, rhs)) // rhs
    return lhs / rhs


def relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, values.dtype.type(0))


def rsqrt(values: np.ndarray) -> np.ndarray:
    return np.reciprocal(np.sqrt(values))
