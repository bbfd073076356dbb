"""Kernels that stream data through one kind of core: nothing at all, add, copies, GELU and softmax."""

import pto_inductor.language as pl
from pto_inductor.language import Vf as vf
from schedules import MATRIX, ids, tile

LANES = 64
CUBIC, SLOPE = 0.044715, -1.595769  # gelu(x) = x / (1 + exp(SLOPE * (x + CUBIC * x**3)))


@pl.jit()
def empty(unused: pl.Tensor[MATRIX, pl.DT_FP16]):
    with pl.section_vector():
        pass


def add(width, slots):
    row, size = tile([1, width], pl.DT_FP16), 2 * width * slots

    @pl.jit()
    def add_rows(
        a: pl.Tensor[MATRIX, pl.DT_FP16], b: pl.Tensor[MATRIX, pl.DT_FP16], out: pl.Tensor[MATRIX, pl.DT_FP16]
    ):
        lefts = pl.make_tile_group(type=row, addrs=0, mutex_ids=ids(0, slots))
        rights = pl.make_tile_group(type=row, addrs=size, mutex_ids=ids(2, slots))
        sums = pl.make_tile_group(type=row, addrs=2 * size, mutex_ids=ids(4, slots))
        with pl.section_vector():
            for index in pl.range(pl.get_block_idx(), a.shape[0], pl.get_block_num()):
                left, right, total = lefts.next(), rights.next(), sums.next()
                pl.load(left, a, [index, 0])
                pl.load(right, b, [index, 0])
                pl.add(total, left, right)
                pl.store(out, total, [index, 0])

    return add_rows


@pl.vector_function
def gelu_rows(dst, src, registers: pl.DT_INT64):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for index in pl.range(0, registers):
        x = vf.load_align(src, index * LANES)
        y = vf.mul(x, x, every)
        y = vf.mul(y, x, every)
        y = vf.muls(y, CUBIC, every)
        y = vf.add(y, x, every)
        y = vf.muls(y, SLOPE, every)
        y = vf.exp(y, every)
        y = vf.adds(y, 1.0, every)
        y = vf.div(x, y, every)
        vf.store_align(dst + index * LANES, y, every)


def gelu(width, fused):
    row = tile([1, width], pl.DT_FP32)

    @pl.jit()
    def gelu_tiles(source: pl.Tensor[MATRIX, pl.DT_FP32], out: pl.Tensor[MATRIX, pl.DT_FP32]):
        inputs = pl.make_tile_group(type=row, addrs=0, mutex_ids=[0, 1])
        outputs = pl.make_tile_group(type=row, addrs=8 * width, mutex_ids=[2, 3])
        with pl.section_vector():
            for index in pl.range(pl.get_block_idx(), source.shape[0], pl.get_block_num()):
                x, y = inputs.next(), outputs.next()
                pl.load(x, source, [index, 0])
                if fused:
                    gelu_rows(y, x, width // LANES)
                else:
                    pl.mul(y, x, x)
                    pl.mul(y, y, x)
                    pl.mul(y, y, CUBIC)
                    pl.add(y, y, x)
                    pl.mul(y, y, SLOPE)
                    pl.exp(y, y)
                    pl.add(y, y, 1.0)
                    pl.div(y, x, y)
                pl.store(out, y, [index, 0])

    return gelu_tiles


def read(rows, columns, space, passes=1, parts=1):
    """Reads each of `parts` bands of a matrix `passes` times. Nothing waits for the data."""
    block = tile([rows, columns], pl.DT_FP16, space, valid_shape=[-1, -1])

    def read_bands(source, target):
        band = source.shape[0] // parts
        share = band // pl.get_block_num()
        for turn in pl.range(0, parts * passes):
            first = turn // passes * band + pl.get_block_idx() * share
            for row in pl.range(0, share, rows):
                for column in pl.range(0, source.shape[1], columns):
                    pl.set_validshape(
                        target, [pl.min(rows, share - row), pl.min(columns, source.shape[1] - column)]
                    )
                    pl.load(target, source, [first + row, column])

    @pl.jit()
    def read_tiles(source: pl.Tensor[MATRIX, pl.DT_FP16]):
        target = pl.make_tile(block, addr=0)
        if space == pl.MemorySpace.Vec:
            with pl.section_vector():
                read_bands(source, target)
        else:
            with pl.section_cube():
                read_bands(source, target)

    return read_tiles


@pl.vector_function
def softmax_in_passes(dst, src, statistics, rows: pl.DT_INT64, width: pl.DT_INT64):
    """The three passes of the vendor's `softmax_regbase_story`, for rows of any width."""
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(0, rows):
        largest = vf.full(-1e30, every, dtype=pl.DT_FP32)
        for column in pl.range(0, width, LANES):
            inside = vf.update_mask(width - column, dtype=pl.DT_FP32)
            x = vf.load_align(src, row * width + column)
            largest = vf.max(largest, x, inside, mode=pl.MergeMode.MERGING)
        largest = vf.reduce_max(largest, every)
        vf.store_align(statistics + row, largest, every, dist=pl.StoreDist.FIRST_ELEMENT)
    vf.mem_bar()
    for row in pl.range(0, rows):
        largest = vf.load_align(statistics, row, dist=pl.LoadDist.BRC_B32)
        total = vf.full(0.0, every, dtype=pl.DT_FP32)
        for column in pl.range(0, width, LANES):
            inside = vf.update_mask(width - column, dtype=pl.DT_FP32)
            x = vf.load_align(src, row * width + column)
            x = vf.sub(x, largest, inside)
            x = vf.exp(x, inside)
            vf.store_align(dst + (row * width + column), x, inside)
            total = vf.add(total, x, inside, mode=pl.MergeMode.MERGING)
        total = vf.reduce_sum(total, every)
        vf.store_align(statistics + row, total, every, dist=pl.StoreDist.FIRST_ELEMENT)
    vf.mem_bar()
    for row in pl.range(0, rows):
        total = vf.load_align(statistics, row, dist=pl.LoadDist.BRC_B32)
        for column in pl.range(0, width, LANES):
            inside = vf.update_mask(width - column, dtype=pl.DT_FP32)
            x = vf.load_align(dst, row * width + column)
            x = vf.div(x, total, inside)
            vf.store_align(dst + (row * width + column), x, inside)


@pl.vector_function
def softmax_in_registers(dst, src, rows: pl.DT_INT64):
    """For rows of two registers."""
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(0, rows):
        low = vf.load_align(src, row * 2 * LANES)
        high = vf.load_align(src, (row * 2 + 1) * LANES)
        largest = vf.max(low, high, every)
        largest = vf.reduce_max(largest, every)
        largest = vf.full(largest, every)
        low = vf.exp_sub(low, largest, every)
        high = vf.exp_sub(high, largest, every)
        total = vf.add(low, high, every)
        total = vf.reduce_sum(total, every)
        total = vf.full(total, every)
        low = vf.div(low, total, every)
        high = vf.div(high, total, every)
        vf.store_align(dst + row * 2 * LANES, low, every)
        vf.store_align(dst + (row * 2 + 1) * LANES, high, every)


def softmax(style, size=128):
    square, row = tile([size, size], pl.DT_FP32), tile([1, size], pl.DT_FP32)
    column = tile([8, 1], pl.DT_FP32, layout=pl.DN, valid_shape=[1, 1])

    @pl.jit()
    def softmax_tile(source: pl.Tensor[MATRIX, pl.DT_FP32], out: pl.Tensor[MATRIX, pl.DT_FP32]):
        x = pl.make_tile_group(type=square, addrs=0, mutex_ids=[0]).current()
        y = pl.make_tile_group(type=square, addrs=0x10000, mutex_ids=[1]).current()
        line = pl.make_tile_group(type=row, addrs=0x20000, mutex_ids=[2]).current()
        scratch = pl.make_tile(row, addr=0x21000)
        reduced = pl.make_tile(column, addr=0x22000)
        with pl.section_vector():
            if style == "ops":
                for index in pl.range(0, size):
                    pl.load(line, source, [index, 0])
                    pl.maximum(reduced, line, scratch, dim=0)
                    pl.expand_sub(line, line, reduced, dim=0)
                    pl.exp(line, line)
                    pl.sum(reduced, line, scratch, dim=0)
                    pl.expand_div(line, line, reduced, dim=0)
                    pl.store(out, line, [index, 0])
            else:
                pl.load(x, source, [0, 0])
                if style == "passes":
                    softmax_in_passes(y, x, scratch, size, size)
                else:
                    softmax_in_registers(y, x, size)
                pl.store(out, y, [0, 0])

    return softmax_tile
