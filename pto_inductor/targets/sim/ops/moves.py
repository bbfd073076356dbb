"""Copies from tile to tile. Each instruction has its own idea of a fractal tile's pitch."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from pto_inductor.chip import FRACTAL_ROWS
from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import tile_type
from pto_inductor.ir.ops.enums import AccToVecMode
from pto_inductor.ir.ops.movement import lands_transposed
from pto_inductor.ir.types import Layout, Space
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.memory import Tile
from pto_inductor.targets.sim.ops import fixpipe
from pto_inductor.targets.sim.regions import RAW, Shape, round_up

_ORIGIN = (0, 0)


def transposed_poison(_: object, codes: np.ndarray) -> np.ndarray:
    return codes.T


@lru_cache(maxsize=1024)
def _part_of(source: Shape, shape: Shape, offset: Shape) -> Shape:
    """Moves into L0 copy whole tiles. What lies past the source's edge can only be padding."""
    rows, columns = (
        min(size, max(1, limit - at)) for size, limit, at in zip(shape, source, offset, strict=True)
    )
    return rows, columns


def _to_cube_operand(op: Op) -> Run:
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")
    is_scale = dst.space in (Space.ScaleLeft, Space.ScaleRight)
    compact = dst.compact == 1 or (dst.layout is not src.layout and dst.dtype.bits <= 8 and not is_scale)
    line_axis, source_axis = int(dst.layout in (Layout.ZN, Layout.ZZ)), int(src.layout is Layout.ZN)

    def run(core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape = _ORIGIN) -> None:
        shape, pitch = dst.shape, 0
        if compact:
            shape = dst_tile.valid
            pitch = -(-shape[line_axis] // 2) if is_scale else round_up(shape[line_axis], FRACTAL_ROWS)
        if not is_scale and offset[source_axis] % FRACTAL_ROWS:
            message = f"the offset {list(offset)} cuts a fractal of the tile `{src_tile.slot.label}`"
            raise BoundsError(message, hint=f"use multiples of {FRACTAL_ROWS}")
        shape = _part_of(src.shape, shape, offset)
        core.execute(
            dst_tile.region(shape, pitch=pitch, raw=True), None, src_tile.region(shape, offset, raw=True)
        )

    return run


def _to_table(op: Op) -> Run:
    """The bias table and the fixpipe buffer take the whole of a one-row tile."""
    src = tile_type(op, "src_tile")

    def run(core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape = _ORIGIN) -> None:
        shape = _part_of(src.shape, dst_tile.type.shape, offset)
        target = dst_tile.bytes_as(dst_tile.type.dtype, shape)
        core.execute(target, None, src_tile.region(shape, offset))

    return run


def _acc_to_ub(op: Op) -> Run:
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")
    mode = op.options["acc_to_vec_mode"]
    static_tail = 0 < src.valid_shape[0] < src.shape[0]

    def run(
        core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape | None = None, scale: Any = None
    ) -> None:
        rows, columns = valid = src_tile.valid
        # A split rounds the accumulator's valid shape up, for good, so that the halves are equal.
        if mode is AccToVecMode.DualModeSplitM:
            valid = (round_up(rows, 2), columns)
            half = src.shape[0] // 2 if dst.layout is Layout.NZ else valid[0] // 2
            parts = [(1, (half, columns), _ORIGIN), (2, (half, columns), (half, 0))]
        elif mode is AccToVecMode.DualModeSplitN:
            valid = (rows, round_up(columns, 2 * FRACTAL_ROWS))
            half = valid[1] // 2
            parts = [(1, (rows, half), _ORIGIN), (2, (rows, min(half, src.shape[1] - half)), (0, half))]
        else:
            parts = [
                (
                    2 if mode is AccToVecMode.SingleModeVec1 else 1,
                    dst_tile.valid if offset else valid,
                    _ORIGIN,
                )
            ]
        if offset:
            pitch = fixpipe.compact_pitch(src_tile)
        else:
            pitch = 0 if static_tail or dst.layout is Layout.NZ else round_up(valid[0], FRACTAL_ROWS)
        whole = src_tile.region(pitch=pitch)
        row, column = offset or _ORIGIN
        for part in parts:
            number, shape, origin = part
            source = src_tile.region(shape, (row + origin[0], column + origin[1]), pitch)
            target = dst_tile.region(shape, memory=core.block.hardware.buffer(Space.Vec, number))
            function, sources = fixpipe.conversion(op, source, dst.dtype, scale, column)
            core.execute(
                target, function, *sources, gate=fixpipe.unit_flag_gate(core, op, whole, part is parts[-1])
            )
        src_tile.valid = valid

    return run


def _from_acc(op: Op, inserts: bool) -> Run:
    """An accumulator into L1, or into a part of a tile. `offset` is in the larger of the two."""
    dst = tile_type(op, "dst_tile")

    def run(
        core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape | None = None, scale: Any = None
    ) -> None:
        extracts, pitch = offset and not inserts, fixpipe.compact_pitch(src_tile)
        shape = dst_tile.valid if extracts else src_tile.valid
        origin, place = (offset or _ORIGIN, _ORIGIN) if extracts else (_ORIGIN, offset or _ORIGIN)
        memory = core.block.hardware.buffer(Space.Vec, 1) if dst.space is Space.Vec else None
        function, sources = fixpipe.conversion(op, src_tile.region(shape, origin, pitch), dst.dtype, scale)
        gate = fixpipe.unit_flag_gate(core, op, src_tile.region(pitch=pitch))
        core.execute(dst_tile.region(shape, place, memory=memory), function, *sources, gate=gate)

    return run


def _packed_pitch(lines: int, compact: int) -> int:
    """`compact=2` adds a line, so that neighbouring blocks fall in different banks."""
    return round_up(lines, FRACTAL_ROWS) + (compact == 2)


def _within_ub(op: Op) -> Run:
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")

    def run(core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape | None = None) -> None:
        (rows, columns), (source_rows, source_columns), pitch = dst_tile.valid, src_tile.valid, 0
        if offset is None and (src.layout, dst.layout) == (Layout.ND, Layout.NZ):
            rows, pitch = source_rows, _packed_pitch(rows, dst.compact)
        elif offset is None and (src.layout, dst.layout) == (Layout.ND, Layout.ZN):
            pitch = columns
        elif offset is None:
            rows, columns = min(rows, source_rows), min(columns, source_columns)
        source = src_tile.region((rows, columns), offset or _ORIGIN, raw=True)
        core.execute(dst_tile.region((rows, columns), pitch=pitch, raw=True), None, source)

    return run


def _ub_to_l1(op: Op) -> Run:
    """Copies bytes, by the destination's valid shape. A source that is not NZ is not laid out again."""
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")

    def run(core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape = _ORIGIN) -> None:
        rows, columns = shape = dst_tile.valid
        if src.layout is Layout.NZ:
            pitch = round_up(rows, FRACTAL_ROWS)
            source = src_tile.region(shape, offset, pitch + src.shape[0] - dst.shape[0], raw=True)
            target = dst_tile.region(shape, pitch=pitch, raw=True)
        else:
            start = (offset[0] * src_tile.valid[1] + offset[1]) * src.dtype.bits // 8
            source = src_tile.bytes_as(RAW[src.dtype.bits], (1, rows * columns), start)
            target = dst_tile.bytes_as(RAW[src.dtype.bits], (1, rows * columns))
        core.execute(target, None, source)

    return run


def move(op: Op) -> Run:
    source, target = tile_type(op, "src_tile").space, tile_type(op, "dst_tile").space
    if source is Space.Acc:
        return _acc_to_ub(op) if target is Space.Vec else _from_acc(op, inserts=False)
    if source is Space.Vec:
        return _within_ub(op) if target is Space.Vec else _ub_to_l1(op)
    return _to_table(op) if target in (Space.Bias, Space.Scaling) else _to_cube_operand(op)


def insert(op: Op) -> Run:
    dst, src = tile_type(op, "dst_tile"), tile_type(op, "src_tile")
    if src.space is Space.Acc:
        return _from_acc(op, inserts=True)
    turned, size = lands_transposed(dst, src), src.dtype.bits

    def run(core: Core, dst_tile: Tile, src_tile: Tile, offset: Shape) -> None:
        shape = src_tile.valid
        packed = src.compact and src.layout in (Layout.NZ, Layout.ZN)
        pitch = _packed_pitch(shape[src.layout is Layout.ZN], src.compact) if packed else 0
        source = src_tile.region(pitch=pitch, raw=True)
        if turned:
            target = dst_tile.region(shape[::-1], offset[::-1], raw=True)
            core.execute(target, np.transpose, source, spread=transposed_poison)
        elif src.layout is Layout.ND and dst.layout is not Layout.ND:  # the rows land as they are
            start = (offset[0] * dst.shape[1] + offset[1]) * size // 8
            core.execute(dst_tile.bytes_as(RAW[size], shape, start), None, source)
        else:
            core.execute(dst_tile.region(shape, offset, raw=True), None, source)

    return run


EXECUTORS = {"move": move, "insert": insert}
