"""Names a vector function's registers, and moves tiles of any type into and out of 32-bit lanes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.expr import Expr
from pto_inductor.scheduler.buffers import Buffer, storage_type
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.scheduler.vector.routines import Frame, Tile, Varies
from pto_inductor.templates.scope import plus, times
from pto_inductor.templates.tree import Code, Expression, call

LANES = chip.REGISTER_BYTES // 4
FP32, _INT32 = "pl.DT_FP32", "pl.DT_INT32"
_UNPACK = {16: "UNPK_B16", 8: "UNPK4"}
_BY_WAY_OF = {DType.INT8: ("INT16", "INT32"), DType.UINT8: ("UINT16", "UINT32"), DType.FP32: ("FP16", "FP32")}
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
    def __init__(self, frame: Frame, is_one_chunk: bool, buffers: Mapping[str, Buffer]) -> None:
        self.frame, self.is_one_chunk, self._buffers = frame, is_one_chunk, buffers
        self._counts: Counter[str] = Counter()

    def name(self, stem: str) -> str:
        self._counts[stem] += 1
        name = f"{stem}_{self._counts[stem] - 1}"
        return self.name(stem) if name in self._buffers else name

    def emit(self, level: Level, stem: str, op: str, *args: Expression, **keywords: Expression | None) -> str:
        name = self.name(stem)
        level.code.let(name, call(f"vf.{op}", *args, **keywords))
        return name

    def declare_masks(self, code: Code) -> None:
        code.let("everything", call("vf.create_mask", pattern="pl.MaskPattern.ALL", dtype=FP32))
        code.let("first_halves", call("vf.update_mask", "LANES", dtype="pl.DT_FP16"))
        for count in range(16, LANES, 16):
            code.let(f"first_{count}_lanes", call("vf.update_mask", count, dtype=FP32))
        code.let("all_bytes", call("vf.create_mask", pattern="pl.MaskPattern.ALL", dtype="pl.DT_UINT8"))
        code.let("all_halves", call("vf.create_mask", pattern="pl.MaskPattern.ALL", dtype="pl.DT_FP16"))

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

    def load(self, tile: Tile, level: Level, word: int = 0, wanted: DType | None = None) -> str:
        """An int8 is quicker to get where it is `wanted` as fp32, or as the bits of a uint8."""
        by_lane = self.frame.by_lane in tile.varies
        if tile.is_codebook:
            value, by_lane = self._load(tile, level, "0", True), True
        elif tile.grains != (1, 1):
            value, by_lane = self._load_coarse(tile, level), by_lane and tile.grains[1] == 1
        elif tile.parity is not None:
            value = self._load(tile, level, times(self._offset(tile, level), 2), True)
        else:
            value = self._load(tile, level, self._offset(tile, level, word), by_lane, word)
        if tile.dtype.bits == 8 and not tile.dtype.is_float:
            return self._from_bytes(tile, level, value, by_lane, wanted or tile.dtype)
        if tile.dtype.bits == 32:
            return value
        mask, layout = ("all_bytes", "pl.CastLayout.TWO") if tile.parity else (level.mask, None)
        dtype = FP32 if tile.dtype.is_float else _INT32
        return self.emit(level, f"{tile.name}_reg", "astype", value, mask, dtype=dtype, layout=layout)

    def _from_bytes(self, tile: Tile, level: Level, value: str, is_unpacked: bool, wanted: DType) -> str:
        """The vendor's snapshot has no cast of integers to four times their width."""
        stem, is_unsigned = f"{tile.name}_reg", wanted is DType.UINT8
        if is_unsigned and is_unpacked and tile.parity is None:  # the load has put zeros above each
            return self.emit(level, stem, "bit_cast", value, dtype=_INT32)
        half, whole = (f"pl.DT_{each}" for each in _BY_WAY_OF[wanted])
        first, second = ("all_bytes", "all_halves") if tile.parity is not None else (level.mask, level.mask)
        if is_unsigned and (is_unpacked or tile.dtype is not wanted):
            value = self.emit(level, stem, "bit_cast", value, dtype=half)
        else:
            value = self.emit(level, stem, "astype", value, first, dtype=half)
        layout = "pl.CastLayout.ONE" if tile.parity else None
        value = self.emit(level, stem, "astype", value, second, dtype=whole, layout=layout)
        return self.emit(level, stem, "bit_cast", value, dtype=_INT32) if is_unsigned else value

    def _load_coarse(self, tile: Tile, level: Level) -> str:
        """An element serves several lines, or lanes. A register may span a few such elements."""
        frame, (lines, lanes) = self.frame, tile.grains
        line = (
            level.line if lines == 1 else f"({frame.lines.valid.start} % {lines} + {level.line}) // {lines}"
        )
        pitch = to_source(self._buffers[tile.name].shape[1]) if frame.by_lane in tile.varies else 1
        start = times(line, pitch) if frame.by_line in tile.varies else "0"
        if lanes == 1:
            by_lane = frame.by_lane in tile.varies
            return self._load(
                tile, level, plus(start, times(level.chunk, "LANES") if by_lane else "0"), by_lane
            )
        first = plus(
            start, f"({plus(f'{frame.lanes.valid.start} % {lanes}', times(level.chunk, 'LANES'))}) // {lanes}"
        )
        if (tile.dtype.bits, lanes) == (32, 8):  # each element fills a block
            return self.emit(
                level, f"{tile.name}_reg", "load_align", tile.name, first, dist="pl.LoadDist.E2B_B32"
            )
        values = [
            self._load(tile, level, plus(first, str(each)), False) for each in range(-(-LANES // lanes))
        ]
        if len(values) == 1:
            return values[0]
        # They are chosen as bits, so that one cast serves them all.
        *others, result = (self.emit(level, "bits", "bit_cast", each, dtype=_INT32) for each in values)
        for number, value in reversed(list(enumerate(others, 1))):
            result = self.emit(level, "spread", "select", value, result, f"first_{number * lanes}_lanes")
        return self.emit(level, "spread", "bit_cast", result, dtype=f"pl.DT_{tile.dtype.name}")

    def _load(self, tile: Tile, level: Level, offset: str, by_lane: bool, word: int = 0) -> str:
        """In the tile's own type, with an element at the bottom of each 32-bit lane."""
        stem, bits = f"{tile.name}_reg", tile.dtype.bits
        if by_lane and tile.words[1] > 1:
            words = [self.name(stem if each == word else "_unused") for each in (0, 1)]
            level.code.assign(words, call("vf.load_align", tile.name, offset, dist="pl.LoadDist.DINTLV_B32"))
            return words[word]
        spread = "UNPK_B8" if tile.parity is not None else _UNPACK.get(bits) if by_lane else f"BRC_B{bits}"
        return self.emit(
            level, stem, "load_align", tile.name, offset, dist=spread and f"pl.LoadDist.{spread}"
        )

    def store(self, tile: Tile, words: Sequence[str], level: Level) -> None:
        by_lane, dtype = self.frame.by_lane in tile.varies, f"pl.DT_{tile.dtype.name}"
        if self.frame.weaves and len(words) == 2:
            self._store_woven(tile, words, level)
            return
        if by_lane and tile.words[1] > 1:
            offset = self._offset(tile, level)
            self._store_pairs(tile, words, level, (offset, plus(offset, "LANES")))
            return
        for word, value in enumerate(words):
            mask, dist = level.mask, None if by_lane else "FIRST_ELEMENT"
            if tile.dtype.bits == 16 and tile.dtype.is_float:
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

    def _store_woven(self, tile: Tile, values: Sequence[str], level: Level) -> None:
        """The even and the odd positions of two registers' worth."""
        line = times(
            level.line,
            chip.DATA_BLOCK_BYTES * 8 // tile.dtype.bits
            if tile.fractal
            else to_source(2 * self.frame.lanes.span),
        )
        step = f"LANES * ({to_source(self.frame.lines.span + 1)})" if tile.fractal else "LANES"
        offset = plus(line, times(times(level.chunk, 2), step))
        if tile.dtype.bits == 32:
            self._store_pairs(tile, values, level, (offset, plus(offset, step)))
            return
        dtype, bits = f"pl.DT_{tile.dtype.name}", []
        for value, layout in zip(
            values, ("ZERO", "ONE"), strict=True
        ):  # each cast leaves the other's lanes 0
            narrow = self.emit(
                level, "narrow", "astype", value, level.mask, dtype=dtype, layout=f"pl.CastLayout.{layout}"
            )
            bits.append(self.emit(level, "bits", "bit_cast", narrow, dtype="pl.DT_UINT16"))
        woven = self.emit(
            level, "woven", "bit_cast", self.emit(level, "both", "or_", *bits, "all_halves"), dtype=dtype
        )
        count = f"2 * pl.min({level.lanes}, LANES)"
        mask = (
            self.emit(level, "filled", "update_mask", count, dtype="pl.DT_FP16")
            if level.lanes
            else "all_halves"
        )
        self._store(tile, offset, woven, mask, level, None)

    def _store_pairs(self, tile: Tile, words: Sequence[str], level: Level, places: tuple[str, str]) -> None:
        """The two words of each lane lie side by side, over two registers."""
        halves = [self.name("pairs") for _ in words]
        level.code.assign(halves, call("vf.interleave", *words))
        counts = f"2 * pl.min({level.lanes}, LANES)", f"2 * pl.max({level.lanes}, LANES // 2) - LANES"
        for value, count, place in zip(halves, counts, places, strict=True):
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
