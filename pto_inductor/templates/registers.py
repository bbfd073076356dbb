"""Names a vector function's registers, and moves tiles of any type into and out of 32-bit lanes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import Expr
from pto_inductor.scheduler.buffers import storage_type
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.scheduler.vector.routines import Frame, Tile, Varies
from pto_inductor.templates.scope import plus, times
from pto_inductor.templates.tree import Code, Expression, call

LANES = chip.REGISTER_BYTES // 4
FP32, _INT32 = "pl.DT_FP32", "pl.DT_INT32"
_UNPACK = {16: "UNPK_B16", 8: "UNPK4"}
_PACK = {16: "PACK", 8: "PACK4"}


def of_type(dtype: torch.dtype) -> str:
    return f"pl.DT_{storage_type(dtype).name}"


@dataclass
class Level:
    """The body of a function or of one of its loops."""

    code: Code
    line: str = "0"
    chunk: str = "0"
    lanes: str | None = None  # how many lanes of the chunk are valid; None for all
    registers: dict[Expr, str] = field(default_factory=dict)

    @property
    def mask(self) -> str:
        return "active" if self.lanes else "everything"

    @property
    def half_mask(self) -> str:
        return "active_halves" if self.lanes else "first_halves"


class Registers:
    def __init__(self, frame: Frame, is_one_chunk: bool, taken: Collection[str]) -> None:
        """`taken` are the names of tiles."""
        self.frame, self.is_one_chunk, self._taken = frame, is_one_chunk, taken
        self._counts: Counter[str] = Counter()

    def name(self, stem: str) -> str:
        self._counts[stem] += 1
        name = f"{stem}_{self._counts[stem] - 1}"
        return self.name(stem) if name in self._taken else name

    def emit(self, level: Level, stem: str, op: str, *args: Expression, **keywords: Expression | None) -> str:
        name = self.name(stem)
        level.code.let(name, call(f"vf.{op}", *args, **keywords))
        return name

    def declare_masks(self, code: Code) -> None:
        code.let("everything", call("vf.create_mask", pattern="pl.MaskPattern.ALL", dtype=FP32))
        code.let("first_halves", call("vf.update_mask", "LANES", dtype="pl.DT_FP16"))

    def mask_lanes(self, level: Level, lanes: str) -> None:
        level.lanes = lanes
        level.code.let("active", call("vf.update_mask", lanes, dtype=FP32))
        halves = lanes if self.is_one_chunk else f"pl.min({lanes}, LANES)"
        level.code.let("active_halves", call("vf.update_mask", halves, dtype="pl.DT_FP16"))

    def _offset(self, tile: Tile, level: Level, word: int = 0) -> str:
        frame, (lines, lanes) = self.frame, tile.words
        if tile.fractal:
            across = times(level.chunk, f"LANES * ({to_source(frame.lines.span + 1)})")
            return plus(times(level.line, chip.DATA_BLOCK_BYTES * 8 // tile.dtype.bits), across)
        if frame.by_lane not in tile.varies:
            return plus(times(level.line, lanes) if tile.varies else "0", str(word))
        line = plus(times(level.line, lines), str(word * (lines - 1))) if tile.varies is Varies.BOTH else "0"
        return plus(
            times(line, to_source(frame.lanes.span * lanes)), times(times(level.chunk, "LANES"), lanes)
        )

    def load(self, tile: Tile, level: Level, word: int = 0) -> str:
        stem, offset, bits = f"{tile.name}_reg", self._offset(tile, level, word), tile.dtype.bits
        by_lane = self.frame.by_lane in tile.varies
        if by_lane and tile.words[1] > 1:
            words = [self.name(stem if each == word else "_unused") for each in (0, 1)]
            level.code.assign(words, call("vf.load_align", tile.name, offset, dist="pl.LoadDist.DINTLV_B32"))
            return words[word]
        spread = _UNPACK.get(bits) if by_lane else f"BRC_B{bits}"
        value = self.emit(
            level, stem, "load_align", tile.name, offset, dist=spread and f"pl.LoadDist.{spread}"
        )
        if bits == 32:
            return value
        if tile.dtype is DType.UINT8:
            value = self.emit(level, stem, "astype", value, level.mask, dtype="pl.DT_UINT32")
            return self.emit(level, stem, "bit_cast", value, dtype=_INT32)
        return self.emit(
            level, stem, "astype", value, level.mask, dtype=FP32 if tile.dtype.is_float else _INT32
        )

    def store(self, tile: Tile, words: Sequence[str], level: Level) -> None:
        by_lane, dtype = self.frame.by_lane in tile.varies, f"pl.DT_{tile.dtype.name}"
        if by_lane and tile.words[1] > 1:
            self._store_pairs(tile, words, level)
            return
        for word, value in enumerate(words):
            mask, dist = level.mask, None if by_lane else "FIRST_ELEMENT"
            if tile.dtype.bits < 32 and tile.dtype.is_float:
                value = self.emit(level, "narrow", "astype", value, mask, dtype=dtype)
                if by_lane:  # the cast fills every other lane
                    packed = self.name("packed")
                    level.code.assign((packed, self.name("_unused")), call("vf.de_interleave", value, value))
                    value, mask = packed, level.half_mask
            elif tile.dtype.bits < 32 and by_lane:
                value, dist = (
                    self.emit(level, "bits", "bit_cast", value, dtype="pl.DT_UINT32"),
                    _PACK[tile.dtype.bits],
                )
            elif tile.dtype.bits < 32:
                value = self.emit(level, "bits", "bit_cast", value, dtype=dtype)
            self._store(tile, self._offset(tile, level, word), value, mask, level, dist)

    def _store_pairs(self, tile: Tile, words: Sequence[str], level: Level) -> None:
        """The two words of each lane lie side by side, over two registers."""
        halves, offset = [self.name("pairs") for _ in words], self._offset(tile, level)
        level.code.assign(halves, call("vf.interleave", *words))
        counts = f"2 * pl.min({level.lanes}, LANES)", f"2 * pl.max({level.lanes}, LANES // 2) - LANES"
        for value, count, place in zip(halves, counts, (offset, plus(offset, "LANES")), strict=True):
            mask = self.emit(level, "filled", "update_mask", count, dtype=FP32) if level.lanes else level.mask
            self._store(tile, place, value, mask, level, None)

    def _store(self, tile: Tile, offset: str, value: str, mask: str, level: Level, dist: str | None) -> None:
        address = tile.name if offset == "0" else f"{tile.name} + ({offset})"
        blocks = {
            "data_copy_mode": "pl.DataCopyMode.DATA_BLOCK_COPY",
            "block_stride": to_source(self.frame.lines.span + 1),
        }
        options = blocks if tile.fractal else {"dist": f"pl.StoreDist.{dist}"} if dist else {}
        level.code.call("vf.store_align", address, value, mask, **options)
