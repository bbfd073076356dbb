"""What happens to an accumulator on its way out: ReLU, scaling, narrowing, and the unit flag."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.chip import FRACTAL_ROWS
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.enums import STPhase
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.cores import Core
from pto_inductor.targets.sim.events import UnitFlagGate
from pto_inductor.targets.sim.memory import Tile
from pto_inductor.targets.sim.numerics import convert, decode
from pto_inductor.targets.sim.regions import Region, round_up

# A quantisation word holds an FP32 factor, of which the chip keeps 19 bits, a 9-bit offset and a sign flag.
_FACTOR_BITS = 0xFFFFE000
_OFFSET_SHIFT = 37
_SIGNED = 1 << 46


def compact_pitch(acc: Tile) -> int:
    return round_up(acc.valid[0], FRACTAL_ROWS) if acc.type.compact == 1 else 0


def unit_flag_gate(core: Core, op: Op, acc: Region, last: bool = True) -> UnitFlagGate | None:
    phase = op.options["phase"]
    if phase in (None, STPhase.Unspecified):
        return None
    return UnitFlagGate(core.block.unit_flags, acc.footprint, False, last and phase is STPhase.Final)


def _quantise(values: np.ndarray, words: np.ndarray, target: DType) -> np.ndarray:
    scaled = values.astype(np.float32) * (words & _FACTOR_BITS).astype(np.uint32).view(np.float32)
    if target in (DType.INT8, DType.UINT8):
        offsets = ((words >> _OFFSET_SHIFT) + 256) % 512 - 256
        whole = np.rint(np.nan_to_num(scaled)).clip(-256, 255) + offsets
        return np.where(words & _SIGNED, whole.clip(-128, 127), whole.clip(0, 255)).astype(np.int64)
    if target.bits == 8:
        return decode(
            convert(scaled, target, "CAST_ROUND" if target is DType.HF8 else "CAST_RINT", False), target
        )
    return scaled


def conversion(
    op: Op, acc: Region, target: DType, scale: Any, column: int = 0
) -> tuple[Callable[..., np.ndarray], tuple[Region, ...]]:
    """The function from accumulator values to those of `target`, and the regions that it takes."""
    rectifies = op.options["relu_pre_mode"] is not None
    sources: tuple[Region, ...] = (acc,)
    word = None
    if isinstance(scale, Tile):
        sources += (scale.region((1, acc.shape[1]), (0, column)),)
    elif scale is not None:  # an integer already holds the bits
        bits = scale if isinstance(scale, int) else int(np.float32(scale).view(np.uint32))
        word = np.array([bits % _SIGNED | _SIGNED * (target is not DType.UINT8)])

    def function(values: np.ndarray, words: np.ndarray | None = word) -> np.ndarray:
        if rectifies:
            values = np.maximum(values, 0)
        return values if words is None else _quantise(values, words.astype(np.int64), target)

    return function, sources
