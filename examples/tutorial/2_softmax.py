"""A softmax over rows of up to 512 values: reductions and broadcasts in the Tile API."""

import torch

import pto_inductor.language as pl

ROWS, MAX_WIDTH = 16, 512


def softmax_in_place(values, statistic, scratch):
    pl.maximum(statistic, values, scratch, dim=0)
    pl.expand_sub(values, values, statistic, dim=0)
    pl.exp(values, values)
    pl.sum(statistic, values, scratch, dim=0)
    pl.expand_div(values, values, statistic, dim=0)


@pl.jit
def softmax(
    x: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
    out: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
):
    block = pl.TileType(shape=[ROWS, MAX_WIDTH], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
    column = pl.TileType(shape=[ROWS, 1], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec, layout=pl.DN)
    blocks = pl.make_tile_group(type=block, addrs=0x00000, mutex_ids="auto", depth=2)
    scratch = pl.make_tile(block, addr=0x10000)
    statistic = pl.make_tile(column, addr=0x18000)
    height, width = x.shape

    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * ROWS, height, pl.get_block_num() * ROWS):
            values = blocks.next()
            rows = pl.min(ROWS, height - row)
            pl.set_validshape(values, [rows, width])
            pl.set_validshape(statistic, [rows, 1])
            pl.load(values, x, [row, 0])
            softmax_in_place(values, statistic, scratch)
            pl.store(out, values, [row, 0])


x = torch.randn(70, 333)
out = torch.empty_like(x)
softmax[None, 2](x, out)
torch.testing.assert_close(out, x.softmax(-1))
print("softmax is right")
