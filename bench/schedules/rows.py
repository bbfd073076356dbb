"""Vector kernels on long rows: a copy, cross-entropy, RMSNorm with quantisation, and loops across lanes."""

import pto_inductor.language as pl
from pto_inductor.language import Vf as vf
from schedules import MATRIX, ids, tile
from schedules.streams import LANES

FP16, FP32 = pl.DT_FP16, pl.DT_FP32


def copy(width):
    """With one buffer."""
    row = tile([1, width], FP16)

    @pl.jit()
    def copy_pieces(source: pl.Tensor[MATRIX, FP16], out: pl.Tensor[MATRIX, FP16]):
        piece = pl.make_tile_group(type=row, addrs=0, mutex_ids=[0]).current()
        with pl.section_vector():
            for index in pl.range(pl.get_block_idx(), source.shape[0], pl.get_block_num()):
                pl.load(piece, source, [index, 0])
                pl.store(out, piece, [index, 0])

    return copy_pieces


@pl.vector_function
def _online_softmax(statistics, src, registers: pl.DT_INT64):
    every = vf.create_mask(dtype=FP32)
    before = vf.load_align(statistics, 0)
    largest = vf.load_align(statistics, 0)
    for index in pl.range(0, registers):
        x = vf.load_align(src, index * LANES)
        largest = vf.max(largest, x, every)
    total = vf.load_align(statistics, LANES)
    correction = vf.exp_sub(before, largest, every)
    total = vf.mul(total, correction, every)
    for index in pl.range(0, registers):
        x = vf.load_align(src, index * LANES)
        x = vf.exp_sub(x, largest, every)
        total = vf.add(total, x, every)
    vf.store_align(statistics, largest, every)
    vf.store_align(statistics + LANES, total, every)


def cross_entropy(width, backward):
    """In place. Forward, a pass for each row's statistics and one for its gradient. Backward, a scaling."""
    piece = tile([1, width], FP32)

    @pl.jit()
    def loss(logits: pl.Tensor[MATRIX, FP32]):
        inputs = pl.make_tile_group(type=piece, addrs=0, mutex_ids=[0, 1])
        outputs = pl.make_tile_group(type=piece, addrs=8 * width, mutex_ids=[2, 3])
        statistics = pl.make_tile(piece, addr=16 * width)
        with pl.section_vector():
            if not backward:
                for row in pl.range(pl.get_block_idx(), logits.shape[0], pl.get_block_num()):
                    for column in pl.range(0, logits.shape[1], width):
                        x = inputs.next()
                        pl.load(x, logits, [row, column])
                        _online_softmax(statistics, x, width // LANES)
                pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)
            for row in pl.range(pl.get_block_idx(), logits.shape[0], pl.get_block_num()):
                for column in pl.range(0, logits.shape[1], width):
                    x, y = inputs.next(), outputs.next()
                    pl.load(x, logits, [row, column])
                    if not backward:
                        pl.sub(x, x, statistics)
                        pl.exp(x, x)
                    pl.mul(y, x, 0.5)
                    pl.store(logits, y, [row, column])

    return loss


@pl.vector_function
def _norm_and_quantise(dst, src, gain, rows: pl.DT_INT64, width: pl.DT_INT64):
    every = vf.create_mask(dtype=FP32)
    for row in pl.range(0, rows):
        total = vf.full(0.0, every, dtype=FP32)
        for column in pl.range(0, width, LANES):
            narrow = vf.load_align(src, row * width + column, dist=pl.LoadDist.UNPK_B16)
            x = vf.astype(narrow, every, dtype=FP32)
            x = vf.mul(x, x, every)
            total = vf.add(total, x, every)
        total = vf.reduce_sum(total, every)
        total = vf.muls(total, 1 / 8192, every)
        total = vf.adds(total, 1e-6, every)
        total = vf.sqrt(total, every)
        total = vf.full(total, every)
        for column in pl.range(0, width, LANES):
            narrow = vf.load_align(src, row * width + column, dist=pl.LoadDist.UNPK_B16)
            factor = vf.load_align(gain, column)
            x = vf.astype(narrow, every, dtype=FP32)
            x = vf.div(x, total, every)
            x = vf.mul(x, factor, every)
            x = vf.muls(x, 20.0, every)
            x = vf.adds(x, 1.0, every)
            narrow = vf.astype(x, every, dtype=FP16)
            codes = vf.astype(narrow, every, dtype=pl.DT_INT8)
            vf.store_align(dst + (row * width + column), codes, every, dist=pl.StoreDist.PACK4_B32)


def norm_and_quantise(fused, slots=1, rows=1, width=8192):
    halves, codes = tile([rows, width], FP16), tile([rows, width], pl.DT_INT8)
    floats, one = tile([1, width], FP32), tile([8, 1], FP32, layout=pl.DN, valid_shape=[1, 1])
    free = 3 * slots * rows * width

    @pl.jit()
    def quantise(source: pl.Tensor[MATRIX, FP16], out: pl.Tensor[MATRIX, pl.DT_INT8]):
        inputs = pl.make_tile_group(type=halves, addrs=0, mutex_ids=ids(0, slots))
        outputs = pl.make_tile_group(type=codes, addrs=2 * slots * rows * width, mutex_ids=ids(2, slots))
        gain = pl.make_tile(floats, addr=free)
        with pl.section_vector():
            for row in pl.range(pl.get_block_idx() * rows, source.shape[0], pl.get_block_num() * rows):
                x, y = inputs.next(), outputs.next()
                pl.load(x, source, [row, 0])
                if fused:
                    _norm_and_quantise(y, x, gain, rows, width)
                else:
                    wide, root = (
                        pl.make_tile(floats, addr=free + 4 * width),
                        pl.make_tile(floats, addr=free + 8 * width),
                    )
                    scratch, total = (
                        pl.make_tile(floats, addr=free + 12 * width),
                        pl.make_tile(one, addr=free + 16 * width),
                    )
                    pl.cast(wide, x)
                    pl.mul(root, wide, wide)
                    pl.sum(total, root, scratch, dim=0)
                    pl.expands(root, 1.0)
                    pl.mul(root, root, 1 / width)
                    pl.add(root, root, 1e-6)
                    pl.sqrt(root, root)
                    pl.div(wide, wide, root)
                    pl.mul(root, wide, gain)
                    pl.mul(root, root, 20.0)
                    pl.add(root, root, 1.0)
                    narrow = pl.make_tile(halves, addr=free + 4 * width)
                    pl.cast(narrow, root)
                    pl.cast(y, narrow)
                pl.store(out, y, [row, 0])

    return quantise


def across_lanes(means, turns):
    """A loop that moves one register's lanes by "gather", by "scatter", or through "UB"."""
    row = tile([1, 2 * LANES], FP32)

    @pl.vector_function
    def move_lanes(data):
        every = vf.create_mask(dtype=FP32)
        order = vf.arange(0, dtype=pl.DT_UINT32)
        x = vf.full(0.0, every, dtype=FP32)
        for _ in pl.range(0, turns):
            if means == "gather":
                x = vf.gather(data, order, every)
            elif means == "scatter":
                vf.scatter(data, x, order, every)
            else:
                vf.store_align(data, x, every)
                vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
                x = vf.load_align(data, 8)

    @pl.jit()
    def lanes(unused: pl.Tensor[MATRIX, FP32]):
        with pl.section_vector():
            move_lanes(pl.make_tile(row, addr=0))

    return lanes
