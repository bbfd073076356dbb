"""The vector functions of the attention series. Scores have a key in each row and a query in each lane."""

import pto_inductor.language as pl
from pto_inductor.language import Vf as vf

SIZE, LANES = 128, 64  # of a tile, and of a head
SCALE = 0.088388  # 1 / sqrt(SIZE), in the six decimals that the vendor's compiler keeps
PITCH = SIZE + 1  # of the NZ staging tile: odd, to avoid bank conflicts


@pl.vector_function
def exponentials(scores, peaks, sums, factors):
    """One chain of maxima, then one of sums. The result replaces the scores."""
    every = vf.create_mask(dtype=pl.DT_FP32)
    largest = vf.load_align(peaks, 0)
    before = vf.move(largest)
    for key in pl.range(0, SIZE):
        x = vf.load_align(scores, key * LANES)
        x = vf.muls(x, SCALE, every)
        largest = vf.max(largest, x, every)
    total = vf.full(0.0, every, dtype=pl.DT_FP32)
    for key in pl.range(0, SIZE):
        x = vf.load_align(scores, key * LANES)
        x = vf.muls(x, SCALE, every)
        x = vf.exp_sub(x, largest, every)
        total = vf.add(total, x, every)
        vf.store_align(scores + key * LANES, x, every)
    keep_statistics(peaks, sums, factors, before, largest, total, every)


@pl.vector_function
def keep_statistics(peaks, sums, factors, before, largest, total, every):
    factor = vf.exp_sub(before, largest, every)
    running = vf.load_align(sums, 0)
    running = vf.mul_dst_add(factor, total, every)
    vf.store_align(peaks, largest, every)
    vf.store_align(factors, factor, every)
    vf.store_align(sums, running, every)


@pl.vector_function
def stage_row(staged, x, key, every, half):
    narrow = vf.astype(x, every, dtype=pl.DT_BF16)
    packed = vf.pack(vf.bit_cast(narrow, dtype=pl.DT_UINT32), dtype=pl.DT_UINT16)
    vf.store_align(
        staged + key * 16, packed, half, data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY, block_stride=PITCH
    )


@pl.vector_function
def to_fractals(staged, scores):
    every = vf.create_mask(dtype=pl.DT_FP32)
    half = vf.create_mask(pattern=pl.MaskPattern.H, dtype=pl.DT_BF16)
    for key in pl.range(0, SIZE):
        x = vf.load_align(scores, key * LANES)
        stage_row(staged, x, key, every, half)


@pl.vector_function
def fused_exponentials(staged, scores, peaks, sums, factors):
    """`exponentials` and `to_fractals` in one, with two chains of each kind."""
    every = vf.create_mask(dtype=pl.DT_FP32)
    half = vf.create_mask(pattern=pl.MaskPattern.H, dtype=pl.DT_BF16)
    before = vf.load_align(peaks, 0)
    largest = vf.move(before)
    other = vf.move(before)
    for key in pl.range(0, SIZE, 2):
        x = vf.load_align(scores, key * LANES)
        y = vf.load_align(scores, (key + 1) * LANES)
        x = vf.muls(x, SCALE, every)
        y = vf.muls(y, SCALE, every)
        largest = vf.max(largest, x, every)
        other = vf.max(other, y, every)
    largest = vf.max(largest, other, every)
    total = vf.full(0.0, every, dtype=pl.DT_FP32)
    other = vf.full(0.0, every, dtype=pl.DT_FP32)
    for key in pl.range(0, SIZE, 2):
        x = vf.load_align(scores, key * LANES)
        y = vf.load_align(scores, (key + 1) * LANES)
        x = vf.muls(x, SCALE, every)
        y = vf.muls(y, SCALE, every)
        x = vf.exp_sub(x, largest, every)
        y = vf.exp_sub(y, largest, every)
        total = vf.add(total, x, every)
        other = vf.add(other, y, every)
        stage_row(staged, x, key, every, half)
        stage_row(staged, y, key + 1, every, half)
    total = vf.add(total, other, every)
    keep_statistics(peaks, sums, factors, before, largest, total, every)


@pl.vector_function
def accumulate(output, product, factors):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(0, LANES):
        factor = vf.load_align(factors, row, dist=pl.LoadDist.BRC_B32)
        for column in pl.range(0, SIZE, LANES):
            old = vf.load_align(output, row * SIZE + column)
            new = vf.load_align(product, row * SIZE + column)
            old = vf.mul(old, factor, every)
            old = vf.add(old, new, every)
            vf.store_align(output + (row * SIZE + column), old, every)


@pl.vector_function
def fused_accumulate(output, product, factors):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(0, LANES):
        factor = vf.load_align(factors, row, dist=pl.LoadDist.BRC_B32)
        low = vf.load_align(output, row * SIZE)
        high = vf.load_align(output, row * SIZE + LANES)
        new_low = vf.load_align(product, row * SIZE)
        new_high = vf.load_align(product, row * SIZE + LANES)
        low = vf.mul_dst_add(factor, new_low, every)
        high = vf.mul_dst_add(factor, new_high, every)
        vf.store_align(output + row * SIZE, low, every)
        vf.store_align(output + (row * SIZE + LANES), high, every)
