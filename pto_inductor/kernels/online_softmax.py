"""The vector cores' arithmetic in attention, as vector functions.

Scores arrive transposed, with a key in each row and one of this core's 64 queries in each lane. So a maximum
or a sum over keys is elementwise. Weighing turns scores into unnormalised weights in fractal (NZ) order, and
gives the factor by which they shrink all that came before. Accumulating applies that factor to the output.
"""

import pto_inductor.language as pl
from pto_inductor.kernels.narrowing import LANES
from pto_inductor.language import Vf as vf

TILE = 128  # keys, and queries
PITCH = TILE + 1  # of the fractals that a vector function writes: odd, so that UB's banks do not conflict


@pl.vector_function
def stage_row(staged, weights, key, dtype, every, low_half):
    """A row of 64 weights is 32 bytes in each of four columns of fractals."""
    halves = vf.astype(weights, every, dtype=dtype)
    packed = vf.pack(vf.bit_cast(halves, dtype=pl.DT_UINT32), dtype=pl.DT_UINT16)
    vf.store_align(
        staged + key * 16,
        packed,
        low_half,
        data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY,
        block_stride=PITCH,
    )


@pl.vector_function
def weigh_in_registers(staged, scores, peaks, totals, factors, keys: pl.DT_INT64, scale: pl.DT_FP32, dtype):
    """Takes two keys at a time, since one chain of maxima or of sums would leave the unit half idle."""
    every = vf.create_mask(dtype=pl.DT_FP32)
    low_half = vf.update_mask(LANES, dtype=pl.DT_FP16)
    vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
    before = vf.load_align(peaks, 0)
    peak = vf.move(before)
    odd_peak = vf.move(before)
    for key in pl.range(0, keys, 2):
        paired = vf.update_mask((keys - key - 1) * LANES, dtype=pl.DT_FP32)  # empty past the last key
        even = vf.load_align(scores, key * LANES)
        odd = vf.load_align(scores, (key + 1) * LANES)
        even = vf.muls(even, scale, every)
        odd = vf.muls(odd, scale, every)
        peak = vf.max(peak, even, every)
        odd = vf.select(odd, even, paired)
        odd_peak = vf.max(odd_peak, odd, every)
    peak = vf.max(peak, odd_peak, every)
    factor = vf.exp_sub(before, peak, every)
    total = vf.load_align(totals, 0)
    total = vf.mul(total, factor, every)
    odd_total = vf.full(0.0, every, dtype=pl.DT_FP32)
    for key in pl.range(0, keys, 2):
        paired = vf.update_mask((keys - key - 1) * LANES, dtype=pl.DT_FP32)
        even = vf.load_align(scores, key * LANES)
        odd = vf.load_align(scores, (key + 1) * LANES)
        even = vf.muls(even, scale, every)
        odd = vf.muls(odd, scale, every)
        even = vf.exp_sub(even, peak, every)
        odd = vf.exp_sub(odd, peak, paired)
        total = vf.add(total, even, every)
        odd_total = vf.add(odd_total, odd, every)
        stage_row(staged, even, key, dtype, every, low_half)
        stage_row(staged, odd, key + 1, dtype, every, low_half)
    total = vf.add(total, odd_total, every)
    vf.store_align(peaks, peak, every)
    vf.store_align(totals, total, every)
    vf.store_align(factors, factor, every)


@pl.vector_function
def accumulate_in_registers(output, product, factors, head):
    every = vf.create_mask(dtype=pl.DT_FP32)
    vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
    for column in pl.range(0, head, LANES):
        for query in pl.range(0, LANES):
            factor = vf.load_align(factors, query, dist=pl.LoadDist.BRC_B32)
            total = vf.load_align(output, query * head + column)
            term = vf.load_align(product, query * head + column)
            total = vf.mul_dst_add(factor, term, every)
            vf.store_align(output + (query * head + column), total, every)
