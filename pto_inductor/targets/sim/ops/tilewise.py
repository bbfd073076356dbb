"""The Tile ops of the vector core that compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import tile_type
from pto_inductor.ir.ops.elementwise import WRAPPING_CASTS
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.memory import Tile
from pto_inductor.targets.sim.numerics import convert, encode, pad_bits, round_to_integer, scalar_as
from pto_inductor.targets.sim.ops.copies import padded
from pto_inductor.targets.sim.ops.moves import transposed_poison
from pto_inductor.targets.sim.regions import Region, Shape, round_up


def _meaning(op: Op) -> Callable[..., np.ndarray]:
    assert op.record.meaning
    return op.record.meaning


def _with(
    function: Callable[..., np.ndarray], other: Tile | Any, like: Tile, shape: Shape
) -> tuple[Any, ...]:
    """A function and its regions, for a last operand that is a tile or a scalar."""
    if isinstance(other, Tile):
        return function, like.region(shape), other.region(shape)
    value = scalar_as(other, like.type.dtype)
    return lambda *values: function(*values, value), like.region(shape)


def unary(op: Op) -> Run:
    meaning = _meaning(op)
    return lambda core, out, src: core.execute(out.region(), meaning, src.region(out.valid))


def binary(op: Op) -> Run:
    meaning = _meaning(op)
    return lambda core, out, lhs, rhs, tmp=None: core.execute(
        out.region(), *_with(meaning, rhs, lhs, out.valid)
    )


def _mask(tile: Tile, shape: Shape) -> Region:
    return tile.bytes_as(DType.UINT8, (shape[0], -(-shape[1] // 8)))


def compare(op: Op) -> Run:
    meaning = _meaning(op)

    def packed(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        return np.packbits(meaning(lhs, rhs), axis=1, bitorder="little")

    def spread(_: object, *sources: np.ndarray) -> np.ndarray:
        """A byte of the mask is poisoned only if all its bits are, so that padding spoils no neighbour."""
        codes = np.maximum.reduce(sources)
        return (
            padded(codes, (len(codes), round_up(codes.shape[1], 8)), 255)
            .reshape(len(codes), -1, 8)
            .min(axis=2)
        )

    def run(core: Core, out: Tile, lhs: Tile, rhs: Any) -> None:
        core.execute(_mask(out, lhs.valid), *_with(packed, rhs, lhs, lhs.valid), spread=spread)

    return run


def select(op: Op) -> Run:
    def chosen(mask: np.ndarray, lhs: np.ndarray, rhs: Any = 0) -> np.ndarray:
        return np.where(np.unpackbits(mask, axis=1, count=lhs.shape[1], bitorder="little"), lhs, rhs)

    def spread(values: list[np.ndarray], mask: np.ndarray, *sides: np.ndarray) -> np.ndarray:
        return np.maximum(chosen(values[0], *sides), mask.repeat(8, axis=1)[:, : sides[0].shape[1]])

    def run(core: Core, out: Tile, mask: Tile, lhs: Tile, rhs: Any, tmp: Tile) -> None:
        function, *sides = _with(chosen, rhs, lhs, out.valid)
        core.execute(out.region(), function, _mask(mask, out.valid), *sides, spread=spread)

    return run


def cast(op: Op) -> Run:
    source, target, mode = tile_type(op, "src").dtype, tile_type(op, "out").dtype, op.options["mode"].name
    saturate = (source, target) not in WRAPPING_CASTS

    def converted(values: np.ndarray) -> np.ndarray:
        if source is target:  # FP32 to FP32 rounds to a whole number
            return encode(round_to_integer(values, mode), target)
        return convert(values, target, mode, saturate)

    return lambda core, out, src: core.execute(out.region(raw=True), converted, src.region(out.valid))


def _half_row_sums(values: np.ndarray, axis: int) -> np.ndarray:
    """Each register is summed pairwise, and the registers one after another, rounding at every step."""
    lanes = REGISTER_BYTES // 2
    shape = (len(values), round_up(values.shape[1], lanes))
    sums = padded(values.astype(np.float16), shape, 0).reshape(len(values), -1, lanes)
    while sums.shape[2] > 1:
        sums = sums[:, :, 0::2] + sums[:, :, 1::2]
    return np.add.accumulate(sums[:, :, 0], axis=1)[:, -1]


def reduction(op: Op) -> Run:
    axis, meaning, dtype = int(op.record.form == "row_reduce"), _meaning(op), tile_type(op, "src").dtype
    rounds_each_step = dtype in (DType.FP16, DType.BF16) and op.record.name.endswith(("sum", "prod"))
    if rounds_each_step and op.record.name == "row_sum":
        meaning = _half_row_sums

    def reduced(values: np.ndarray) -> np.ndarray:
        result = meaning(values.astype(dtype.numpy) if rounds_each_step else values, axis=axis)
        return result[:, None] if axis else result[None, :]

    def spread(_: object, codes: np.ndarray) -> np.ndarray:
        return codes.max(axis=axis, keepdims=True)

    def run(core: Core, out: Tile, src: Tile, tmp: Tile) -> None:
        core.execute(_vector(out, src.valid, axis), reduced, src.region(), spread=spread)

    return run


def _vector(tile: Tile, shape: Shape, along_rows: bool | int) -> Region:
    """One value for each row, or each column, of `shape`."""
    return tile.region((shape[0], 1) if along_rows else (1, shape[1]))


def expand(op: Op) -> Run:
    meaning, along_rows = _meaning(op), op.record.form == "row_expand"

    def run(core: Core, out: Tile, src: Tile, scalar: Tile) -> None:
        core.execute(out.region(), meaning, src.region(out.valid), _vector(scalar, out.valid, along_rows))

    return run


def broadcast(op: Op) -> Run:
    along_rows = op.record.form == "row_broadcast"
    return lambda core, out, src: core.execute(out.region(), None, _vector(src, out.valid, along_rows))


def fill(op: Op) -> Run:
    dtype = tile_type(op, "out").dtype
    return lambda core, out, scalar: core.execute(
        out.region(), lambda: np.full((1, 1), scalar_as(scalar, dtype))
    )


def fill_index(op: Op) -> Run:
    def run(core: Core, out: Tile, start: int) -> None:
        count = out.valid[1]
        core.execute(out.region((1, count)), lambda: np.arange(count)[None] + int(start) % 2**32)

    return run


def fillpad(op: Op) -> Run:
    type_ = tile_type(op, "out")
    filler = pad_bits(type_.pad, type_.dtype)

    def run(core: Core, out: Tile, src: Tile) -> None:
        target = out.region(type_.shape, raw=True)
        if 0 in src.valid:
            core.execute(target, lambda: np.full((1, 1), filler))
            return
        core.execute(
            target,
            lambda bits: padded(bits, type_.shape, filler),
            src.region(raw=True),
            spread=lambda _, codes: padded(codes, type_.shape, 0),
        )

    return run


def transpose(op: Op) -> Run:
    def run(core: Core, out: Tile, src: Tile) -> None:
        core.execute(
            out.region(src.valid[::-1], raw=True),
            np.transpose,
            src.region(raw=True),
            spread=transposed_poison,
        )

    return run


def partial(op: Op) -> Run:
    meaning = _meaning(op)

    def run(core: Core, out: Tile, src0: Tile, src1: Tile) -> None:
        shape = out.valid
        sources = [tile.region(_smaller(tile.valid, shape)) for tile in (src0, src1) if 0 not in tile.valid]

        def merged(combine: Callable[..., np.ndarray], *parts: np.ndarray) -> np.ndarray:
            result = padded(parts[0], shape, 0)
            for part in parts[1:]:
                rows, columns = _smaller(parts[0].shape, part.shape)
                result[: len(part), : part.shape[1]] = part
                result[:rows, :columns] = combine(parts[0][:rows, :columns], part[:rows, :columns])
            return result

        if sources:
            core.execute(
                out.region(),
                lambda *values: merged(meaning, *values),
                *sources,
                spread=lambda _, *codes: merged(np.maximum, *codes),
            )

    return run


def _smaller(a: tuple[int, ...], b: tuple[int, ...]) -> Shape:
    return min(a[0], b[0]), min(a[1], b[1])


def axpy(op: Op) -> Run:
    def run(core: Core, out: Tile, src: Tile, alpha: Any) -> None:
        factor, target = np.float64(scalar_as(alpha, src.type.dtype)), out.region()
        core.execute(target, lambda old, values: old + factor * values, target, src.region(out.valid))

    return run


def quant(op: Op) -> Run:
    dtype = tile_type(op, "out").dtype

    def quantised(values: np.ndarray, scale: np.ndarray, offset: Any = 0) -> np.ndarray:
        return convert(np.rint(values * scale) + offset, dtype, "CAST_RINT", saturate=True)

    def run(core: Core, out: Tile, src: Tile, scale: Tile, offset: Tile | None = None) -> None:
        vectors = (scale, offset) if offset and dtype is DType.UINT8 else (scale,)
        per_row = (_vector(tile, out.valid, True) for tile in vectors)
        core.execute(out.region(raw=True), quantised, src.region(out.valid), *per_row)

    return run


def dequant(op: Op) -> Run:
    def run(core: Core, out: Tile, src: Tile, scale: Tile, offset: Tile) -> None:
        per_row = (_vector(tile, out.valid, True) for tile in (scale, offset))
        core.execute(
            out.region(),
            lambda values, scale, offset: (values - offset) * scale,
            src.region(out.valid),
            *per_row,
        )

    return run


EXECUTORS = {
    **{each.__name__: each for each in (unary, binary, compare, select, cast, fill, fill_index, fillpad)},
    **{each.__name__: each for each in (transpose, partial, axpy, quant, dequant)},
    **dict.fromkeys(("row_reduce", "col_reduce"), reduction),
    **dict.fromkeys(("row_expand", "col_expand"), expand),
    **dict.fromkeys(("row_broadcast", "col_broadcast"), broadcast),
}
