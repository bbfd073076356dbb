"""A matrix product on the cube cores, with K split into steps. Sizes are multiples of the tile's."""

import torch

import pto_inductor.language as pl

M, K, N = 128, 64, 128
Space = pl.MemorySpace


def pair(shape, dtype, space, address):
    kind = pl.TileType(shape=shape, dtype=dtype, target_memory=space)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids="auto", depth=2)


@pl.jit
def matmul(
    a: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP16],
    b: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP16],
    out: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
):
    a_l1 = pair([M, K], pl.DT_FP16, Space.Mat, 0x0000)
    b_l1 = pair([K, N], pl.DT_FP16, Space.Mat, 0x8000)
    lefts = pair([M, K], pl.DT_FP16, Space.Left, 0)
    rights = pair([K, N], pl.DT_FP16, Space.Right, 0)
    totals = pair([M, N], pl.DT_FP32, Space.Acc, 0)

    with pl.section_cube():
        for i in pl.range(pl.get_block_idx(), a.shape[0] // M, pl.get_block_num()):
            for j in pl.range(b.shape[1] // N):
                total = totals.next()
                for k in pl.range(a.shape[1] // K):
                    a_tile, b_tile, left, right = a_l1.next(), b_l1.next(), lefts.next(), rights.next()
                    pl.load_tile(a_tile, a, [i, k])
                    pl.load_tile(b_tile, b, [k, j])
                    pl.move(left, a_tile)
                    pl.move(right, b_tile)
                    if k == 0:
                        pl.matmul(total, left, right)
                    else:
                        pl.matmul_acc(total, total, left, right)
                pl.store_tile(out, total, [i, j])


a, b = torch.randn(256, 192).half(), torch.randn(192, 384).half()
out = torch.empty(256, 384)
matmul[None, 2](a, b, out)
torch.testing.assert_close(out, a.float() @ b.float(), atol=1e-4, rtol=1e-4)
print("matmul is right")
