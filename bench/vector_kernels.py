"""Vector-heavy kernels for `simulator_speed.py`, written as a vendor's script that any release can run.

pto run bench/vector_kernels.py NAME
"""

import sys

import pypto_pro.language as pl
import torch
from pypto_pro.language import Vf as vf

import pto_inductor

ROWS, WIDTH, LANES, BLOCKS = 8, 1024, 64, 8


@pl.vector_function
def rms_norm(source, result, rows, width):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(0, rows):
        squares = vf.full(0.0, every, dtype=pl.DT_FP32)
        for part in pl.range(0, width // LANES):
            x = vf.load_align(source, row * WIDTH + part * LANES)
            square = vf.mul(x, x, every)
            squares = vf.add(squares, square, every)
        total = vf.reduce_sum(squares, every)
        total = vf.full(total, every)
        mean = vf.muls(total, 0.125, every)
        mean = vf.muls(mean, 0.125, every)
        mean = vf.muls(mean, 0.0625, every)
        root = vf.sqrt(mean, every)
        for part in pl.range(0, width // LANES):
            x = vf.load_align(source, row * WIDTH + part * LANES)
            y = vf.div(x, root, every)
            vf.store_align(result + (row * WIDTH + part * LANES), y, every)


@pl.vector_function
def softmax(source, result, rows, width):
    every = vf.create_mask(dtype=pl.DT_FP32)
    parts = (width + LANES - 1) // LANES
    for row in pl.range(0, rows):
        peak = vf.full(-1e30, every, dtype=pl.DT_FP32)
        for part in pl.range(0, parts):
            live = vf.update_mask(width - part * LANES, dtype=pl.DT_FP32)
            x = vf.load_align(source, row * WIDTH + part * LANES)
            peak = vf.max(peak, x, live, mode=pl.MergeMode.MERGING)
        peak = vf.reduce_max(peak, every)
        peak = vf.full(peak, every)
        total = vf.full(0.0, every, dtype=pl.DT_FP32)
        for part in pl.range(0, parts):
            live = vf.update_mask(width - part * LANES, dtype=pl.DT_FP32)
            x = vf.load_align(source, row * WIDTH + part * LANES)
            weight = vf.exp_sub(x, peak, live)
            total = vf.add(total, weight, every)
        total = vf.reduce_sum(total, every)
        total = vf.full(total, every)
        for part in pl.range(0, parts):
            live = vf.update_mask(width - part * LANES, dtype=pl.DT_FP32)
            x = vf.load_align(source, row * WIDTH + part * LANES)
            weight = vf.exp_sub(x, peak, live)
            y = vf.div(weight, total, live)
            vf.store_align(result + (row * WIDTH + part * LANES), y, live)


def silu(source, result, rows, width):
    pl.neg(result, source)
    pl.exp(result, result)
    pl.add(result, result, 1.0)
    pl.div(result, source, result)


def by_rows(compute):
    @pl.jit
    def kernel(
        x: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
        out: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32],
    ):
        kind = pl.TileType(shape=[ROWS, WIDTH], dtype=pl.DT_FP32, valid_shape=[-1, -1])
        sources = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1])
        results = pl.make_tile_group(type=kind, addrs=0x10000, mutex_ids=[2, 3])
        with pl.section_vector():
            for row in pl.range(pl.get_block_idx() * ROWS, x.shape[0], pl.get_block_num() * ROWS):
                rows = pl.min(ROWS, x.shape[0] - row)
                source = sources.next()
                result = results.next()
                pl.set_validshape(source, [rows, x.shape[1]])
                pl.set_validshape(result, [rows, x.shape[1]])
                pl.load(source, x, [row, 0])
                compute(source, result, rows, x.shape[1])
                pl.store(out, result, [row, 0])

    return kernel


def check(compute, reference, width):
    x, out = torch.randn(8191, width), torch.zeros(8191, width)
    by_rows(compute)[None, BLOCKS](x, out)
    torch.testing.assert_close(out, reference(x))


def attention():
    q, k, v = torch.randn(3, 1, 2, 2048, 128).half()
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(pto_inductor.kernels.attention(q, k, v).float(), expected, atol=2e-3, rtol=0)


WORKLOADS = {
    "rms_norm": lambda: check(rms_norm, lambda x: x / x.square().mean(1, keepdim=True).sqrt(), WIDTH),
    "softmax_with_tails": lambda: check(softmax, lambda x: x.softmax(1), 1000),
    "silu_in_tile_ops": lambda: check(silu, torch.nn.functional.silu, WIDTH),
    "flash_attention": attention,
}

if __name__ == "__main__":
    WORKLOADS[sys.argv[1]]()
