"""The ops across the 32 lanes of a warp.

A meaning here takes which lanes are active, and then its operands, all with one row for each warp.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pto_inductor.chip import WARP_SIZE
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import INT32S, INT64S, constant, require, scalar
from pto_inductor.ir.ops.record import OpRecord
from pto_inductor.ir.ops.simt.common import FLOATS, check_dtypes, function
from pto_inductor.ir.types import DType

_LANES = np.arange(WARP_SIZE)
_DATA = (*INT32S, *INT64S, *FLOATS)
_across = partial(function, form="simt.warp")


def _ballot(active: np.ndarray, predicate: Any = True) -> np.ndarray:
    return ((active & (predicate != 0)) << _LANES).sum(-1, keepdims=True)


def _lane_mask(name: str, words: str, compare: Callable[..., Any]) -> OpRecord:
    masks = _ballot(compare(_LANES, _LANES[:, None])).T
    return _across(f"lanemask_{name}", f"A bit for {words}.", "", (), lambda active: masks, DType.INT32)


def _check_shuffle(op: Op) -> None:
    check_dtypes(op)
    width = constant(op.operands["width"])
    legal = width is None or (0 < width <= WARP_SIZE and width.bit_count() == 1)
    require(op, legal, f"`width` must be a power of two up to {WARP_SIZE}, not {width}")


def _shuffle(name: str, summary: str, control: str, source: Callable[..., np.ndarray]) -> OpRecord:
    """`source` takes the first lane of each part, the operand and the width, and gives the lane to read."""

    def meaning(active: np.ndarray, value: np.ndarray, operand: np.ndarray, width: np.ndarray) -> np.ndarray:
        width = width.astype(np.int64).clip(1, WARP_SIZE)
        first = _LANES - _LANES % width
        # An inactive lane gives an undefined value. Like unwritten memory, it has every bit set here.
        value = np.where(active, value, np.full(value.itemsize, 255, np.uint8).view(value.dtype))
        lanes = source(first, operand.astype(np.int64), width)
        return np.take_along_axis(value, np.where((lanes >= 0) & (lanes < first + width), lanes, _LANES), 1)

    width = replace(scalar("width"), default=WARP_SIZE)
    record = _across(name, summary, f"value {control}", _DATA, meaning, more=(width,))
    return replace(record, check=_check_shuffle)


def _reduction(name: str, words: str, combine: np.ufunc) -> OpRecord:
    def meaning(active: np.ndarray, value: np.ndarray) -> np.ndarray:
        any_active = np.take_along_axis(value, active.argmax(1)[:, None], 1)
        filler = np.zeros_like(value) if combine is np.add else any_active
        return combine.reduce(np.where(active, value, filler), 1, keepdims=True)

    return _across(f"warp_reduce_{name}", f"The {words} over the active lanes.", "value", _DATA, meaning)


RECORDS = (
    _across("lane_id", "This thread's place in its warp.", "", (), lambda active: _LANES, DType.INT32),
    _lane_mask("eq", "this lane", operator.eq),
    _lane_mask("lt", "each lane below this one", operator.lt),
    _lane_mask("le", "this lane and each below it", operator.le),
    _lane_mask("gt", "each lane above this one", operator.gt),
    _lane_mask("ge", "this lane and each above it", operator.ge),
    _across("warp_active_mask", "A bit for each active lane.", "", (), _ballot, DType.UINT32),
    _across(
        "warp_ballot", "A bit for each active lane where it holds.", "predicate", (), _ballot, DType.UINT32
    ),
    _across(
        "warp_any",
        "1 if it holds on any active lane, else 0.",
        "predicate",
        (),
        lambda active, predicate: _ballot(active, predicate) != 0,
        DType.INT32,
    ),
    _across(
        "warp_all",
        "1 if it holds on every active lane, else 0.",
        "predicate",
        (),
        lambda active, predicate: _ballot(active, predicate) == _ballot(active),
        DType.INT32,
    ),
    _shuffle(
        "warp_shfl",
        "The value of another lane, within parts of `width` lanes.",
        "src_lane",
        lambda first, lane, width: first + lane % width,
    ),
    _shuffle(
        "warp_shfl_up",
        "The value `delta` lanes below, or this lane's own.",
        "delta",
        lambda first, delta, width: np.where(_LANES - delta >= first, _LANES - delta, _LANES),
    ),
    _shuffle(
        "warp_shfl_down",
        "The value `delta` lanes above, or this lane's own.",
        "delta",
        lambda first, delta, width: _LANES + delta,
    ),
    _shuffle(
        "warp_shfl_xor",
        "The value of the lane whose number differs in the bits of `lane_mask`.",
        "lane_mask",
        lambda first, mask, width: _LANES ^ mask,
    ),
    _reduction("add", "sum", np.add),
    _reduction("max", "maximum", np.fmax),
    _reduction("min", "minimum", np.fmin),
)
