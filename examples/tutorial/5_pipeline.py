"""silu(a @ b): the auto pipeline writes the events, and one vector function does all of the arithmetic."""

import torch

import pto_inductor.language as pl
from pto_inductor.language import Vf as vf

M, K, N = 128, 64, 128
HALF = M // 2
LANES = 64  # float32 values in a register


@pl.vector_function
def silu(source, target):
    every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    for start in pl.range(0, HALF * N, LANES):
        x = vf.load_align(source, start)
        y = vf.neg(x, every)
        y = vf.exp(y, every)
        y = vf.adds(y, 1.0, every)
        y = vf.div(x, y, every)
        vf.store_align(target + start, y, every)


@pl.pipeline.stage
def multiply(row, a, a_tiles, lefts, rights, totals, products):
    a_l1 = a_tiles.next()
    left = lefts.next()
    total = totals.next()
    product = products.next()
    pl.load(a_l1, a, [row, 0])
    pl.move(left, a_l1)
    pl.matmul(total, left, rights.current())
    pl.move(product, total, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)


@pl.pipeline.stage
def activate(row, out, products, results):
    product = products.next()
    result = results.next()
    silu(product, result)
    pl.store(out, result, [row + pl.get_subblock_idx() * HALF, 0])


@pl.jit(pipeline=pl.pipeline.PipelineConfig(preload=1))
def matmul_silu(
    a: pl.Tensor[[pl.DYNAMIC, K], pl.DT_FP16],
    b: pl.Tensor[[K, N], pl.DT_FP16],
    out: pl.Tensor[[pl.DYNAMIC, N], pl.DT_FP32],
):
    a_tiles = pl.make_tile_group(
        type=pl.TileType(shape=[M, K], dtype=pl.DT_FP16, target_memory=pl.MemorySpace.Mat),
        addrs=0x0000,
        mutex_ids="auto",
        depth=2,
    )
    b_tiles = pl.make_tile_group(
        type=pl.TileType(shape=[K, N], dtype=pl.DT_FP16, target_memory=pl.MemorySpace.Mat),
        addrs=0x8000,
        mutex_ids="auto",
        depth=1,
    )
    lefts = pl.make_tile_group(
        type=pl.TileType(shape=[M, K], dtype=pl.DT_FP16, target_memory=pl.MemorySpace.Left),
        addrs=0,
        mutex_ids="auto",
        depth=2,
    )
    rights = pl.make_tile_group(
        type=pl.TileType(shape=[K, N], dtype=pl.DT_FP16, target_memory=pl.MemorySpace.Right),
        addrs=0,
        mutex_ids="auto",
        depth=1,
    )
    totals = pl.make_tile_group(
        type=pl.TileType(shape=[M, N], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Acc),
        addrs=0,
        mutex_ids="auto",
        depth=2,
    )
    products = pl.make_tile_group(
        type=pl.TileType(shape=[HALF, N], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec),
        addrs=0,
        mutex_ids="auto",
        depth=2,
        fwd_ids=[0, 1],
        bwd_ids=[2, 3],
    )
    results = pl.make_tile_group(
        type=pl.TileType(shape=[HALF, N], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec),
        addrs=0x10000,
        mutex_ids="auto",
        depth=2,
    )
    first_row = pl.get_block_idx() // pl.get_subblock_num() * M

    with pl.section_cube():
        b_l1 = b_tiles.current()
        pl.load(b_l1, b, [0, 0])
        pl.move(rights.current(), b_l1)

    for row in pl.range(first_row, a.shape[0], pl.get_block_num() * M):
        with pl.section_cube():
            multiply(row, a, a_tiles, lefts, rights, totals, products)
        with pl.section_vector():
            activate(row, out, products, results)


a, b = torch.randn(1024, K).half(), torch.randn(K, N).half()
out = torch.empty(1024, N)
matmul_silu[None, 2](a, b, out)
torch.testing.assert_close(out, torch.nn.functional.silu(a.float() @ b.float()), atol=1e-4, rtol=1e-4)
print("matmul_silu is right")
