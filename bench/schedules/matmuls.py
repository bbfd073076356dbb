"""Large matmuls with L1 and L0 double-buffered, alone or followed by GELU."""

import pto_inductor.language as pl
from schedules import MATRIX, tile
from schedules.streams import LANES, gelu_rows

Space, Pipe = pl.MemorySpace, pl.PipeType
STEPS = 4  # L0 tiles along K in one L1 tile
BAND = 4  # rows of tiles that the blocks walk together, to share their loads in L2
READY, FREE = 0, 1


def corner(index, rows, columns, m, n):
    """Of the `index`-th of `rows` × `columns` tiles."""
    first = index // (BAND * columns) * BAND
    height, inside = pl.min(BAND, rows - first), index % (BAND * columns)
    return (first + inside % height) * m, inside // height * n


def matmul(m, k, n, dtype=pl.DT_FP16, result=pl.DT_FP16, unit_flag=True, gelu=None):
    """`gelu` is None, "gm" or "ub": the way by which the product reaches the vector cores."""
    a_bytes, b_bytes = m * k * dtype.bits // 8, k * n * dtype.bits // 8
    bank = 256 * 1024
    partial, final = (pl.AccPhase.Partial, pl.AccPhase.Final) if unit_flag else (pl.AccPhase.Unspecified,) * 2
    reading = pl.STPhase.Final if unit_flag else pl.STPhase.Unspecified
    half_type = tile([m // 2, n], pl.DT_FP32)
    a_type = tile([m, k * STEPS], dtype, Space.Mat)
    b_type = tile([k * STEPS, n], dtype, Space.Mat)
    left_type = tile([m, k], dtype, Space.Left)
    right_type = tile([k, n], dtype, Space.Right)
    acc_type = tile([m, n], pl.DT_FP32, Space.Acc, valid_shape=[-1, -1])

    @pl.jit()
    def product(a: pl.Tensor[MATRIX, dtype], b: pl.Tensor[MATRIX, dtype], out: pl.Tensor[MATRIX, result]):
        rows, columns, depth = a.shape[0] // m, b.shape[1] // n, a.shape[1]
        block = pl.get_block_idx() // pl.get_subblock_num()
        half = pl.make_tile_group(type=half_type, addrs=0, mutex_ids=[0]).current()
        with pl.section_cube():
            a_l1 = pl.make_tile_group(type=a_type, addrs=[0, bank], mutex_ids=[1, 2])
            b_l1 = pl.make_tile_group(
                type=b_type, addrs=[a_bytes * STEPS, bank + a_bytes * STEPS], mutex_ids=[3, 4]
            )
            lefts = pl.make_tile_group(type=left_type, addrs=[0, a_bytes], mutex_ids=[5, 6])
            rights = pl.make_tile_group(type=right_type, addrs=[0, b_bytes], mutex_ids=[7, 8])
            acc = pl.make_tile_group(type=acc_type, addrs=0, mutex_ids=[9]).current()
            for index in pl.range(block, rows * columns, pl.get_block_num()):
                row, column = corner(index, rows, columns, m, n)
                for outer in pl.range(0, depth, k * STEPS):
                    a_tile, b_tile = a_l1.next(), b_l1.next()
                    pl.load(a_tile, a, [row, outer])
                    pl.load(b_tile, b, [outer, column])
                    for inner in pl.range(0, k * STEPS, k):
                        left, right = lefts.next(), rights.next()
                        pl.move(left, a_tile, [0, inner])
                        pl.move(right, b_tile, [inner, 0])
                        if outer + inner == 0:
                            pl.matmul(acc, left, right, phase=partial)
                        elif outer + inner + k < depth:
                            pl.matmul_acc(acc, acc, left, right, phase=partial)
                        else:
                            pl.matmul_acc(acc, acc, left, right, phase=final)
                if gelu == "ub":
                    if index != block:
                        pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=FREE)
                    pl.move(half, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
                else:
                    pl.store(out, acc, [row, column], phase=reading)
                if gelu is not None:
                    pl.system.set_cross_core(pipe=Pipe.FIX, event_id=READY)
        if gelu is not None:
            with pl.section_vector():
                for index in pl.range(block, rows * columns, pl.get_block_num()):
                    row, column = corner(index, rows, columns, m, n)
                    place = [row + pl.get_subblock_idx() * (m // 2), column]
                    pl.system.wait_cross_core(pipe=Pipe.V if gelu == "ub" else Pipe.MTE2, event_id=READY)
                    if gelu == "gm":
                        pl.load(half, out, place)
                    gelu_rows(half, half, m // 2 * n // LANES)
                    pl.store(out, half, place)
                    if gelu == "ub" and index + pl.get_block_num() < rows * columns:
                        pl.system.set_cross_core(pipe=Pipe.MTE3, event_id=FREE)

    return product
