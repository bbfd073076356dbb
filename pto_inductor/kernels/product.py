"""A matmul: each block computes whole tiles of the result, with K in steps through L1 and L0."""

from functools import cache

import torch

import pto_inductor.language as pl
from pto_inductor.kernels import host

MATRIX = [pl.DYNAMIC, pl.DYNAMIC]
TILE_M = TILE_N = 256  # the whole of L0C, for the most arithmetic per byte loaded
STEP_BYTES = 128  # of a row of A in one step: half of L0A and of L0B
BAND = 4  # rows of tiles that the blocks walk together, so that L2 serves most of their loads
L1_BANK = 256 * 1024


def cube_buffers(dtype, tile_m, tile_k, tile_n, acc_ids):
    """`compact=1` packs a tail's fractals as the matmul reads them."""
    a_l1 = pl.make_tile_group(
        type=pl.TileType(shape=[tile_m, tile_k], dtype=dtype, target_memory=pl.MemorySpace.Mat),
        addrs=[0, L1_BANK, 0x10000, L1_BANK + 0x10000],
        mutex_ids=[0, 1, 2, 3],
    )
    b_l1 = pl.make_tile_group(
        type=pl.TileType(shape=[tile_k, tile_n], dtype=dtype, target_memory=pl.MemorySpace.Mat),
        addrs=[0x8000, L1_BANK + 0x8000, 0x18000, L1_BANK + 0x18000],
        mutex_ids=[4, 5, 6, 7],
    )
    lefts = pl.make_tile_group(
        type=pl.TileType(shape=[tile_m, tile_k], dtype=dtype, target_memory=pl.MemorySpace.Left, compact=1),
        addrs=0,
        mutex_ids=[8, 9],
    )
    rights = pl.make_tile_group(
        type=pl.TileType(shape=[tile_k, tile_n], dtype=dtype, target_memory=pl.MemorySpace.Right, compact=1),
        addrs=0,
        mutex_ids=[10, 11],
    )
    accs = pl.make_tile_group(
        type=pl.TileType(
            shape=[tile_m, tile_n], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Acc, compact=1
        ),
        addrs=0,
        mutex_ids=acc_ids,
    )
    return pl.make_tuple(a_l1=a_l1, b_l1=b_l1, lefts=lefts, rights=rights, accs=accs)


def multiply(cube, acc, a, b, row, column, rows, columns, tile_k):
    """`acc = a[row : row + rows] @ b[:, column : column + columns]`."""
    pl.set_validshape(acc, [rows, columns])
    for start in pl.range(0, a.shape[1], tile_k):
        depth = pl.min(tile_k, a.shape[1] - start)
        a_tile = cube.a_l1.next()
        b_tile = cube.b_l1.next()
        left = cube.lefts.next()
        right = cube.rights.next()
        pl.set_validshape(a_tile, [rows, depth])
        pl.set_validshape(left, [rows, depth])
        pl.set_validshape(b_tile, [depth, columns])
        pl.set_validshape(right, [depth, columns])
        pl.load(a_tile, a, [row, start])
        pl.load(b_tile, b, [start, column])
        pl.move(left, a_tile)
        pl.move(right, b_tile)
        if start == 0:
            pl.matmul(acc, left, right)
        else:
            if (rows // 16) * (columns // 16) < 10:  # so small a product can overtake the one before it
                pl.system.bar_m()
            pl.matmul_acc(acc, acc, left, right)


@cache
def build(dtype, size):
    tile_k = STEP_BYTES // size

    @pl.jit()
    def matmul_kernel(
        a: pl.Tensor[MATRIX, dtype], b: pl.Tensor[MATRIX, dtype], out: pl.Tensor[MATRIX, dtype]
    ):
        row_tiles = (a.shape[0] + TILE_M - 1) // TILE_M
        column_tiles = (b.shape[1] + TILE_N - 1) // TILE_N
        with pl.section_cube():
            cube = cube_buffers(dtype, TILE_M, tile_k, TILE_N, [12])
            acc = cube.accs.current()
            for work in pl.range(pl.get_block_idx(), row_tiles * column_tiles, pl.get_block_num()):
                first = work // (BAND * column_tiles) * BAND
                inside = work % (BAND * column_tiles)
                height = pl.min(BAND, row_tiles - first)
                row = (first + inside % height) * TILE_M
                column = inside // height * TILE_N
                rows = pl.min(TILE_M, a.shape[0] - row)
                columns = pl.min(TILE_N, b.shape[1] - column)
                multiply(cube, acc, a, b, row, column, rows, columns, tile_k)
                pl.store(out, acc, [row, column])

    return matmul_kernel


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, for two matrices in fp32, fp16 or bf16. It accumulates in fp32."""
    a, b = host.prepared("matmul", host.FLOATS, a=a, b=b)
    host.require_matrices("matmul", a, b)
    shape = (a.shape[0], b.shape[1])
    if not a.numel() or not b.numel():
        return a.new_zeros(shape)
    out = a.new_empty(shape)
    blocks = host.mixed_blocks(host.tiles(shape[0], TILE_M) * host.tiles(shape[1], TILE_N), a.device)
    build(host.FLOATS[a.dtype], a.element_size())[None, blocks](a, b, out)
    return out
