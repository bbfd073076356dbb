"""Softmax over rows of any width, in two passes: one for each row's maximum and sum, and one to divide."""

from functools import cache

import torch

import pto_inductor.language as pl
from pto_inductor.kernels import host
from pto_inductor.kernels.narrowing import narrow

MATRIX = [pl.DYNAMIC, pl.DYNAMIC]
ROWS, COLUMNS = 32, 256
TILE_BYTES = ROWS * COLUMNS * 4
STATISTICS = 6 * TILE_BYTES
LOWEST = -3.4028234663852886e38  # finite, so that a stretch of -inf does not give exp(-inf + inf)
UB = pl.MemorySpace.Vec


def softmax_buffers(dtype):
    """The first two tiles of UB are left for the input. Only pipe V uses the tiles that have no mutex."""
    wide = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, target_memory=UB)
    # Reductions write a column, and elementwise ops need a row. The two are the same bytes.
    column = pl.TileType(shape=[ROWS, 1], dtype=pl.DT_FP32, target_memory=UB, layout=pl.DN)
    row = pl.TileType(shape=[1, ROWS], dtype=pl.DT_FP32, target_memory=UB)
    result = pl.TileType(shape=[ROWS, COLUMNS], dtype=dtype, target_memory=UB)
    results = pl.make_tile_group(type=result, addrs=2 * TILE_BYTES, mutex_ids=[22, 23])
    work = pl.make_tile(wide, addr=4 * TILE_BYTES)
    scratch = pl.make_tile(wide, addr=5 * TILE_BYTES)
    peak = pl.make_tile(row, addr=STATISTICS)
    peak_column = pl.make_tile(column, addr=STATISTICS)
    total = pl.make_tile(row, addr=STATISTICS + 256)
    total_column = pl.make_tile(column, addr=STATISTICS + 256)
    part = pl.make_tile(row, addr=STATISTICS + 512)
    part_column = pl.make_tile(column, addr=STATISTICS + 512)
    factor = pl.make_tile(row, addr=STATISTICS + 768)
    return pl.make_tuple(
        results=results,
        work=work,
        scratch=scratch,
        peak=peak,
        peak_column=peak_column,
        total=total,
        total_column=total_column,
        part=part,
        part_column=part_column,
        factor=factor,
    )


def absorb(vector, x, column, rows, columns):
    """The first pass: merges the fp32 tile `x` into its rows' running maxima and sums."""
    if column == 0:
        pl.expands(vector.peak, LOWEST)
        pl.expands(vector.total, 0.0)
    pl.set_validshape(vector.work, [rows, columns])
    pl.set_validshape(vector.part_column, [rows, 1])
    pl.maximum(vector.part_column, x, vector.scratch, dim=0)
    pl.maximum(vector.part, vector.part, vector.peak)
    pl.sub(vector.factor, vector.peak, vector.part)
    pl.exp(vector.factor, vector.factor)
    pl.move(vector.peak, vector.part)
    pl.expand_sub(vector.work, x, vector.peak_column, dim=0)
    pl.exp(vector.work, vector.work)
    pl.sum(vector.part_column, vector.work, vector.scratch, dim=0)
    pl.mul(vector.total, vector.total, vector.factor)
    pl.add(vector.total, vector.total, vector.part)


def emit(vector, x, out, dtype, row, column, rows, columns):
    """The second pass: stores the softmax of the fp32 tile `x`."""
    result = vector.results.next()
    pl.set_validshape(result, [rows, columns])
    pl.set_validshape(vector.work, [rows, columns])
    pl.expand_sub(vector.work, x, vector.peak_column, dim=0)
    pl.exp(vector.work, vector.work)
    if dtype == pl.DT_FP32:
        pl.expand_div(result, vector.work, vector.total_column, dim=0)
    else:
        pl.expand_div(vector.work, vector.work, vector.total_column, dim=0)
        narrow(result, vector.work, dtype, rows, columns, COLUMNS)
    pl.store(out, result, [row, column])


def softmax_rows(vector, inputs, source, source_dtype, source_row, out, dtype, row, rows):
    """Both passes over `rows` rows in global memory."""
    for second_pass in pl.range(0, 2):
        for column in pl.range(0, out.shape[1], COLUMNS):
            columns = pl.min(COLUMNS, out.shape[1] - column)
            loaded = inputs.next()
            pl.set_validshape(loaded, [rows, columns])
            pl.load(loaded, source, [source_row, column])
            if source_dtype == pl.DT_FP32:
                x = loaded
            else:
                x = vector.work
                pl.set_validshape(x, [rows, columns])
                pl.cast(x, loaded)
            if second_pass == 0:
                absorb(vector, x, column, rows, columns)
            else:
                emit(vector, x, out, dtype, row, column, rows, columns)


@cache
def build(dtype):
    @pl.jit()
    def softmax_kernel(x: pl.Tensor[MATRIX, dtype], out: pl.Tensor[MATRIX, dtype]):
        with pl.section_vector():
            loaded = pl.TileType(shape=[ROWS, COLUMNS], dtype=dtype, target_memory=UB)
            inputs = pl.make_tile_group(type=loaded, addrs=0, mutex_ids=[20, 21])
            vector = softmax_buffers(dtype)
            for row in pl.range(pl.get_block_idx() * ROWS, x.shape[0], pl.get_block_num() * ROWS):
                softmax_rows(vector, inputs, x, dtype, row, out, dtype, row, pl.min(ROWS, x.shape[0] - row))

    return softmax_kernel


def softmax(x: torch.Tensor) -> torch.Tensor:
    """`torch.softmax(x, -1)`, in fp32, fp16 or bf16. It computes in fp32."""
    (x,) = host.prepared("softmax", host.FLOATS, x=x)
    out = torch.empty_like(x)
    if out.numel():
        rows = x.view(-1, x.shape[-1] if x.dim() else 1)
        blocks = host.vector_blocks(host.tiles(len(rows), ROWS), rows.device)
        build(host.FLOATS[x.dtype])[None, blocks](rows, out.view_as(rows))
    return out
