"""relu(a @ b): the cube hands each product to the vector cores on chip, with events written by hand."""

import torch

import pto_inductor.language as pl

M, K, N = 128, 64, 128
HALF = M // 2
READY, FREE = 0, 1
Space, Pipe = pl.MemorySpace, pl.PipeType


def single(shape, dtype, space, address):
    kind = pl.TileType(shape=shape, dtype=dtype, target_memory=space)
    return pl.make_tile_group(type=kind, addrs=address, mutex_ids="auto", depth=1).current()


@pl.jit
def matmul_relu(
    a: pl.Tensor[[pl.DYNAMIC, K], pl.DT_FP16],
    b: pl.Tensor[[K, N], pl.DT_FP16],
    out: pl.Tensor[[pl.DYNAMIC, N], pl.DT_FP32],
):
    a_l1 = single([M, K], pl.DT_FP16, Space.Mat, 0x0000)
    b_l1 = single([K, N], pl.DT_FP16, Space.Mat, 0x4000)
    left = single([M, K], pl.DT_FP16, Space.Left, 0)
    right = single([K, N], pl.DT_FP16, Space.Right, 0)
    total = single([M, N], pl.DT_FP32, Space.Acc, 0)
    product = single([HALF, N], pl.DT_FP32, Space.Vec, 0x0000)
    result = single([HALF, N], pl.DT_FP32, Space.Vec, 0x8000)
    first_row = pl.get_block_idx() // pl.get_subblock_num() * M
    step = pl.get_block_num() * M

    with pl.section_cube():
        pl.load(b_l1, b, [0, 0])
        pl.move(right, b_l1)
        for row in pl.range(first_row, a.shape[0], step):
            pl.load(a_l1, a, [row, 0])
            pl.move(left, a_l1)
            pl.matmul(total, left, right)
            pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=FREE)
            pl.move(product, total, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
            pl.system.set_cross_core(pipe=Pipe.FIX, event_id=READY)
        pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=FREE)

    with pl.section_vector():
        pl.system.set_cross_core(pipe=Pipe.V, event_id=FREE)
        for row in pl.range(first_row, a.shape[0], step):
            pl.system.wait_cross_core(pipe=Pipe.V, event_id=READY)
            pl.relu(result, product)
            pl.system.set_cross_core(pipe=Pipe.V, event_id=FREE)
            pl.store(out, result, [row + pl.get_subblock_idx() * HALF, 0])


a, b = torch.randn(1024, K).half(), torch.randn(K, N).half()
out = torch.empty(1024, N)
matmul_relu[None, 2](a, b, out)
torch.testing.assert_close(out, (a.float() @ b.float()).relu(), atol=1e-4, rtol=1e-4)
print("matmul_relu is right")
