"""The smallest useful kernel: load, add, store. Two slots for each tile let the three overlap."""

from functools import cache

import torch

import pto_inductor.language as pl
from pto_inductor.kernels import host

WIDTH = 8192
SLOTS_BYTES = 2 * WIDTH * 4
DTYPES = host.FLOATS | {torch.int32: pl.DT_INT32}


@cache
def build(dtype):
    @pl.jit()
    def add_kernel(
        a: pl.Tensor[[1, pl.DYNAMIC], dtype],
        b: pl.Tensor[[1, pl.DYNAMIC], dtype],
        out: pl.Tensor[[1, pl.DYNAMIC], dtype],
    ):
        row = pl.TileType(shape=[1, WIDTH], dtype=dtype, target_memory=pl.MemorySpace.Vec)
        lefts = pl.make_tile_group(type=row, addrs=0, mutex_ids=[0, 1])
        rights = pl.make_tile_group(type=row, addrs=SLOTS_BYTES, mutex_ids=[2, 3])
        totals = pl.make_tile_group(type=row, addrs=2 * SLOTS_BYTES, mutex_ids=[4, 5])
        with pl.section_vector():
            for start in pl.range(pl.get_block_idx() * WIDTH, a.shape[1], pl.get_block_num() * WIDTH):
                left = lefts.next()
                right = rights.next()
                total = totals.next()
                count = pl.min(WIDTH, a.shape[1] - start)
                pl.set_validshape(left, [1, count])
                pl.set_validshape(right, [1, count])
                pl.set_validshape(total, [1, count])
                pl.load(left, a, [0, start])
                pl.load(right, b, [0, start])
                pl.add(total, left, right)
                pl.store(out, total, [0, start])

    return add_kernel


def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a + b`, for two tensors of one shape in fp32, fp16, bf16 or int32."""
    a, b = host.prepared("add", DTYPES, a=a, b=b)
    if a.shape != b.shape:
        raise ValueError(f"add does not broadcast, but the shapes are {list(a.shape)} and {list(b.shape)}")
    out = torch.empty_like(a)
    if out.numel():
        blocks = host.vector_blocks(host.tiles(out.numel(), WIDTH), out.device)
        build(DTYPES[a.dtype])[None, blocks](a.view(1, -1), b.view(1, -1), out.view(1, -1))
    return out
