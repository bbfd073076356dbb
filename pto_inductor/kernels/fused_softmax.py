"""`softmax(a @ b)` in one kernel, with each of the two ways from the cube core to the vector cores.

Both have two slots. The cube signals READY when it has filled one, and the vector cores signal FREE when they
are done with it. Each vector core takes half of a band of rows, and signals even if its half is empty.
"""

from functools import cache

import torch

import pto_inductor.language as pl
from pto_inductor.kernels import host
from pto_inductor.kernels.product import MATRIX, STEP_BYTES, cube_buffers, multiply
from pto_inductor.kernels.row_softmax import COLUMNS, ROWS, UB, absorb, emit, softmax_buffers, softmax_rows

BAND = 2 * ROWS
READY, FREE = 0, 2  # the events of slot 0; those of slot 1 follow


def own_half(row, rows):
    """This vector core's first row and number of rows, as a split move shares them out."""
    first_half = (rows + 1) // 2
    own = first_half if pl.get_subblock_idx() == 0 else rows - first_half
    return row + pl.get_subblock_idx() * first_half, own


def signal_both_free(pipe):
    pl.system.set_cross_core(pipe=pipe, event_id=FREE)
    pl.system.set_cross_core(pipe=pipe, event_id=FREE + 1)


def await_both_free():
    """A signal that nothing takes would be found by the next kernel."""
    pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=FREE)
    pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=FREE + 1)


@cache
def build_onchip(dtype, size):
    """Tiles go straight from the accumulator to UB. A row is never whole, so the cube computes it twice."""
    tile_k = STEP_BYTES // size

    @pl.jit()
    def matmul_softmax_onchip(
        a: pl.Tensor[MATRIX, dtype], b: pl.Tensor[MATRIX, dtype], out: pl.Tensor[MATRIX, dtype]
    ):
        first = pl.get_block_idx() // pl.get_subblock_num() * BAND
        column_tiles = (b.shape[1] + COLUMNS - 1) // COLUMNS
        wide = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, target_memory=UB)
        scores = pl.make_tile_group(type=wide, addrs=0, mutex_ids=[20, 21])
        with pl.section_cube():
            cube = cube_buffers(dtype, BAND, tile_k, COLUMNS, [12, 13])
            for row in pl.range(first, a.shape[0], pl.get_block_num() * BAND):
                rows = pl.min(BAND, a.shape[0] - row)
                for turn in pl.range(0, 2 * column_tiles):
                    column = turn % column_tiles * COLUMNS
                    acc = cube.accs.next()
                    multiply(cube, acc, a, b, row, column, rows, pl.min(COLUMNS, b.shape[1] - column), tile_k)
                    pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=FREE + turn % 2)
                    pl.move(scores[turn % 2], acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
                    pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=READY + turn % 2)
            await_both_free()
        with pl.section_vector():
            vector = softmax_buffers(dtype)
            signal_both_free(pl.PipeType.V)
            for band in pl.range(first, a.shape[0], pl.get_block_num() * BAND):
                own_row, own_rows = own_half(band, pl.min(BAND, a.shape[0] - band))
                for step in pl.range(0, 2 * column_tiles):
                    start = step % column_tiles * COLUMNS
                    columns = pl.min(COLUMNS, b.shape[1] - start)
                    x = scores[step % 2]
                    pl.system.wait_cross_core(pipe=pl.PipeType.V, event_id=READY + step % 2)
                    if own_rows > 0:
                        pl.set_validshape(x, [own_rows, columns])
                        if step < column_tiles:
                            absorb(vector, x, start, own_rows, columns)
                        else:
                            emit(vector, x, out, dtype, own_row, start, own_rows, columns)
                    pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=FREE + step % 2)

    return matmul_softmax_onchip


@cache
def build_workspace(dtype, size):
    """The cube stores a whole band in global memory, once, and the vector cores read it twice."""
    tile_k = STEP_BYTES // size

    @pl.jit()
    def matmul_softmax_workspace(
        a: pl.Tensor[MATRIX, dtype],
        b: pl.Tensor[MATRIX, dtype],
        out: pl.Tensor[MATRIX, dtype],
        workspace: pl.Tensor[MATRIX, pl.DT_FP32],
    ):
        block = pl.get_block_idx() // pl.get_subblock_num()
        stride = pl.get_block_num() * BAND
        with pl.section_cube():
            cube = cube_buffers(dtype, BAND, tile_k, COLUMNS, [12, 13])
            for row in pl.range(block * BAND, a.shape[0], stride):
                filled = row // stride % 2
                rows = pl.min(BAND, a.shape[0] - row)
                pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=FREE + filled)
                for column in pl.range(0, b.shape[1], COLUMNS):
                    acc = cube.accs.next()
                    multiply(cube, acc, a, b, row, column, rows, pl.min(COLUMNS, b.shape[1] - column), tile_k)
                    pl.store(workspace, acc, [filled * stride + block * BAND, column])
                pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=READY + filled)
            await_both_free()
        with pl.section_vector():
            wide = pl.TileType(shape=[ROWS, COLUMNS], dtype=pl.DT_FP32, target_memory=UB)
            inputs = pl.make_tile_group(type=wide, addrs=0, mutex_ids=[20, 21])
            vector = softmax_buffers(dtype)
            signal_both_free(pl.PipeType.MTE2)
            for band in pl.range(block * BAND, a.shape[0], stride):
                slot = band // stride % 2
                own_row, own_rows = own_half(band, pl.min(BAND, a.shape[0] - band))
                pl.system.wait_cross_core(pipe=pl.PipeType.MTE2, event_id=READY + slot)
                if own_rows > 0:
                    softmax_rows(
                        vector,
                        inputs,
                        workspace,
                        pl.DT_FP32,
                        own_row % (2 * stride),
                        out,
                        dtype,
                        own_row,
                        own_rows,
                    )
                pl.system.set_cross_core(pipe=pl.PipeType.MTE2, event_id=FREE + slot)

    return matmul_softmax_workspace


def matmul_softmax(a: torch.Tensor, b: torch.Tensor, *, handoff: str = "onchip") -> torch.Tensor:
    """`torch.softmax(a @ b, -1)`, for two matrices in fp32, fp16 or bf16. The product stays in fp32.

    `handoff` is "onchip" or "workspace".
    """
    host.require_choice("matmul_softmax", "handoff", handoff, "onchip", "workspace")
    a, b = host.prepared("matmul_softmax", host.FLOATS, a=a, b=b)
    host.require_matrices("matmul_softmax", a, b)
    rows, columns = a.shape[0], b.shape[1]
    if not a.numel() or not b.numel():
        return a.new_full((rows, columns), 1 / max(columns, 1))
    out, blocks = a.new_empty(rows, columns), host.mixed_blocks(host.tiles(rows, BAND), a.device)
    element = (host.FLOATS[a.dtype], a.element_size())
    if handoff == "onchip":
        build_onchip(*element)[None, blocks](a, b, out)
    else:
        workspace = a.new_empty(min(rows, 2 * blocks * BAND), columns, dtype=torch.float32)
        build_workspace(*element)[None, blocks](a, b, out, workspace)
    return out
