"""Gathers, scatters, sorts and histograms. Poison goes wherever its element goes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pto_inductor.chip import DATA_BLOCK_BYTES, REGISTER_BYTES
from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.shuffles import GREATER_THAN, MERGE_WAYS, PATTERNS, RECORD_BYTES, SORT_GROUP
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.memory import Tile
from pto_inductor.targets.sim.numerics import decode
from pto_inductor.targets.sim.ops.copies import padded
from pto_inductor.targets.sim.regions import RAW, Region, round_up


def _flat(tile: Tile, dtype: DType | None = None) -> Region:
    dtype = dtype or RAW[tile.type.dtype.bits]
    return tile.bytes_as(dtype, (1, tile.type.bytes * 8 // dtype.bits))


def _inside(indices: np.ndarray, region: Region) -> np.ndarray:
    if indices.max() >= region.shape[1]:
        raise BoundsError(
            f"index {indices.max()} is outside the tile `{region.name}`, which has {region.shape[1]}"
        )
    return indices


def _row_poison(_: object, *sources: np.ndarray) -> np.ndarray:
    """For an op in which every element of a row affects all of that row's results."""
    return np.maximum.reduce(np.broadcast_arrays(*(codes.max(axis=1, keepdims=True) for codes in sources)))


def _take(
    core: Core, out: Region, source: Region, indices: Region, widen: Callable[[np.ndarray], np.ndarray]
) -> None:
    """`widen` turns the stored indices into one for each element of `out`."""

    def spread(values: list[np.ndarray], codes: np.ndarray, index_codes: np.ndarray) -> np.ndarray:
        of_indices = index_codes.repeat(-(-out.shape[1] // index_codes.shape[1]), axis=1)[:, : out.shape[1]]
        return np.maximum(codes.take(widen(values[1]), mode="clip"), of_indices)

    core.execute(
        out, lambda bits, where: bits.take(_inside(widen(where), source)), source, indices, spread=spread
    )


def gather(op: Op) -> Run:
    if "cmp_tmp" in op.operands:
        return _gather_matches(op)

    def run(core: Core, out: Tile, src: Tile, idx: Tile, tmp: Tile | None = None) -> None:
        _take(core, out.region(raw=True), _flat(src), idx.region(out.valid, raw=True), lambda where: where)

    return run


def _gather_matches(op: Op) -> Run:
    compare = np.greater if op.options["cmp_mode"] == GREATER_THAN else np.equal

    def run(core: Core, out: Tile, src: Tile, idx: Tile, tmp: Tile, cmp_tmp: Tile) -> None:
        (rows, columns), target = src.valid, out.region((src.valid[0], out.valid[1]))
        sources = (
            src.region(),
            idx.bytes_as(idx.type.dtype, (rows, 1), line_stride=idx.type.dtype.bits // 8),
        )
        row_step = round_up(
            columns, 8 * REGISTER_BYTES // src.type.dtype.bits
        )  # positions run on across rows

        def positions(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
            misses = ~compare(values, limits)
            order = np.argsort(misses, axis=1, kind="stable") + np.arange(rows)[:, None] * row_step
            return padded(np.where(np.sort(misses), -1, order + op.options["offset"]), target.shape, -1)

        def counts(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
            return compare(values, limits).sum(axis=1, keepdims=True)

        core.execute(target, positions, *sources, spread=_row_poison)
        listed = tmp.bytes_as(DType.UINT32, (rows, 1), line_stride=4)
        core.execute(listed, lambda *values: 4 * counts(*values), *sources, spread=_row_poison)

    return run


def gatherb(op: Op) -> Run:
    def run(core: Core, out: Tile, src: Tile, offsets: Tile) -> None:
        rows, width = out.valid[0], out.valid[1] * out.type.dtype.bits // 8
        blocks = offsets.region((rows, -(-width // DATA_BLOCK_BYTES)), raw=True)

        def widen(starts: np.ndarray) -> np.ndarray:
            return (starts[:, :, None] + np.arange(DATA_BLOCK_BYTES)).reshape(rows, -1)[:, :width]

        _take(core, out.bytes_as(DType.UINT8, (rows, width)), _flat(src, DType.UINT8), blocks, widen)

    return run


def gathermask(op: Op) -> Run:
    first, step = PATTERNS[op.options["pattern_mode"]]

    def taken(elements: np.ndarray) -> np.ndarray:
        return elements[:, first::step].reshape(1, -1)

    def run(core: Core, out: Tile, src: Tile) -> None:
        rows, columns = src.valid
        target = out.bytes_as(RAW[out.type.dtype.bits], (1, rows * len(range(first, columns, step))))
        core.execute(target, taken, src.region(raw=True), spread=lambda _, codes: taken(codes))

    return run


def scatter(op: Op) -> Run:
    def run(core: Core, out: Tile, src: Tile, idx: Tile) -> None:
        target = _flat(out)

        def placed(elements: np.ndarray, where: np.ndarray) -> np.ndarray:
            result = np.zeros(target.shape, elements.dtype)
            result.put(_inside(where, target), elements)
            return result

        def spread(values: list[np.ndarray], codes: np.ndarray, index_codes: np.ndarray) -> np.ndarray:
            return np.maximum(placed(codes, values[1]), index_codes.max())

        core.execute(target, placed, src.region(idx.valid, raw=True), idx.region(raw=True), spread=spread)

    return run


def _records(tile: Tile, count: int | None = None) -> Region:
    rows, columns = tile.valid
    return tile.bytes_as(DType.UINT64, (rows, count or columns * tile.type.dtype.bits // 8 // RECORD_BYTES))


def _descending(records: np.ndarray, dtype: DType, group: int) -> np.ndarray:
    """The order that sorts each `group` records of a row. Equal values keep their order."""
    keys = decode(records.astype(RAW[dtype.bits].numpy), dtype)
    return np.lexsort((-keys, np.broadcast_to(np.arange(keys.shape[1]) // group, keys.shape)), axis=1)


def _sorted(records: np.ndarray, dtype: DType, group: int) -> np.ndarray:
    return np.take_along_axis(records, _descending(records, dtype, group), axis=1)


def sort32(op: Op) -> Run:
    def run(core: Core, dst: Tile, src: Tile, idx: Tile, tmp: Tile | None = None) -> None:
        rows, columns = src.valid
        if columns % SORT_GROUP and tmp is None:
            raise KernelError(
                f"sort32: {columns} columns are no multiple of {SORT_GROUP}", hint="pass a `tmp` tile"
            )

        def records(bits: np.ndarray, indices: np.ndarray) -> np.ndarray:
            return _sorted(indices.astype(np.uint64) << np.uint64(32) | bits, src.type.dtype, SORT_GROUP)

        indices = idx.region((1 if idx.valid[0] == 1 else rows, columns), raw=True)
        core.execute(
            dst.bytes_as(DType.UINT64, (rows, columns)),
            records,
            src.region(raw=True),
            indices,
            spread=_row_poison,
        )

    return run


def mrgsort(op: Op) -> Run:
    def run(core: Core, dst: Tile, src: Tile) -> None:
        dtype, source = src.type.dtype, _records(src)
        group = MERGE_WAYS * op.options["block_len"] * dtype.bits // 8 // RECORD_BYTES
        if source.shape[1] % group:
            raise KernelError(
                f"mrgsort: {src.valid[1]} columns are no multiple of {MERGE_WAYS} times `block_len`"
            )
        core.execute(
            _records(dst, source.shape[1]),
            lambda records: _sorted(records, dtype, group),
            source,
            spread=_row_poison,
        )

    return run


def mrgsort2(op: Op) -> Run:
    def run(core: Core, dst: Tile, tmp: Tile, **lists: Tile) -> None:
        sources = [_records(lists[name]) for name in sorted(lists)]
        ends = np.cumsum([source.shape[1] for source in sources])
        target = _records(dst, min(_records(dst).shape[1], int(ends[-1])))

        def merged(*values: np.ndarray) -> np.ndarray:
            positions = _descending(np.hstack(values), dst.type.dtype, int(ends[-1]))[0]
            if op.options["exhausted"]:
                positions = positions[: np.flatnonzero(np.isin(positions, ends - 1))[0] + 1]
            return padded(np.hstack(values)[:, positions], target.shape, np.iinfo(np.uint64).max)

        core.execute(target, merged, *sources, spread=_row_poison)

    return run


def histogram(op: Op) -> Run:
    def run(core: Core, dst: Tile, src: Tile, idx: Tile) -> None:
        rows, top = src.valid[0], src.type.dtype.bits - 8

        def counted(values: np.ndarray, filters: np.ndarray | None = None) -> np.ndarray:
            if filters is None:
                bins = [row >> top for row in values]
            else:  # a byte for each row of 16-bit data; three bytes, highest first, for all 32-bit data
                wanted = filters if top == 8 else int.from_bytes(filters.tobytes(), "big")
                bins = [row[keep] & 255 for row, keep in zip(values, values >> 8 == wanted, strict=True)]
            return np.array([np.bincount(row, minlength=256).cumsum() for row in bins])

        filters = () if op.options["is_msb"] else (idx.region((rows if top == 8 else 3, 1)),)
        core.execute(
            dst.region((rows, 256)),
            counted,
            src.region(),
            *filters,
            spread=lambda values, codes, *others: _row_poison(
                values, codes, *(each.max(keepdims=True) for each in others)
            ),
        )

    return run


EXECUTORS = {
    each.__name__: each
    for each in (gather, gatherb, gathermask, scatter, sort32, mrgsort, mrgsort2, histogram)
}
