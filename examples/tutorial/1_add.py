"""Adds two matrices of any size, one tile at a time, on the vector cores."""

import torch

import pto_inductor.language as pl

ROWS, COLUMNS = 32, 128


@pl.jit
def add(
    x: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
    y: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
    out: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
):
    tile = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
    x_tiles = pl.make_tile_group(type=tile, addrs=0x00000, mutex_ids="auto", depth=2)
    y_tiles = pl.make_tile_group(type=tile, addrs=0x08000, mutex_ids="auto", depth=2)
    sum_tiles = pl.make_tile_group(type=tile, addrs=0x10000, mutex_ids="auto", depth=2)
    height, width = x.shape

    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * ROWS, height, pl.get_block_num() * ROWS):
            for column in pl.range(0, width, COLUMNS):
                a, b, total = x_tiles.next(), y_tiles.next(), sum_tiles.next()
                valid = [pl.min(ROWS, height - row), pl.min(COLUMNS, width - column)]
                pl.set_validshape(a, valid)
                pl.set_validshape(b, valid)
                pl.set_validshape(total, valid)
                pl.load(a, x, [row, column])
                pl.load(b, y, [row, column])
                pl.add(total, a, b)
                pl.store(out, total, [row, column])


x, y = torch.randn(2, 100, 300)
out = torch.empty_like(x)
add[None, 4](x, y, out)
torch.testing.assert_close(out, x + y)
print("add is right")
