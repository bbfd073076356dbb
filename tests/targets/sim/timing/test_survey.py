"""The quick ways to a time give what the slow ones do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pto_inductor
import pto_inductor.language as pl
from pto_inductor import kernels
from pto_inductor.language import Vf as vf
from pto_inductor.targets.sim.timing import Model, Timing, functions, lockstep

MATRIX = [pl.DYNAMIC, pl.DYNAMIC]
PIECE = pl.TileType(shape=[8, 64], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec, valid_shape=[-1, -1])


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(call, *args):
    with pto_inductor.target("sim"), torch.no_grad(), pto_inductor.explain() as report:
        call(*args)
    return [step.timing for step in report._steps.all if step.timing]


def sequences(survey):
    """The regions of each core and channel, in their order."""
    found, copies = {}, survey.copies.take(np.argsort(survey.copies.position, kind="stable"))
    for place, _, channel, *region in np.stack(copies).T.tolist():
        found.setdefault((survey.places[place], survey.channels[channel]), []).append(region)
    return found


def core_by_core(timing):
    model = Model(timing.model.kernel, timing.model.kernel)
    model.lockstep = None
    return Timing(model, timing.blocks, timing.chip, timing.arguments, {}, timing.shapes)._survey


@pl.jit()
def wandering(x: pl.Tensor[MATRIX, pl.DT_FP32], step: pl.DT_INT64):
    tiles = pl.make_tile_group(type=PIECE, addrs=0, mutex_ids=[0, 1, 2])
    with pl.section_vector():
        block, carried = pl.get_block_idx(), 0
        for outer in pl.range(block, 11, 3):
            tile = tiles.next()
            if outer % 2 == 0:  # otherwise the slot keeps the shape that it had three turns ago
                pl.set_validshape(tile, [1 + outer % 8, 8 * (1 + block)])
                carried = carried + outer
            for inner in pl.range(-outer, outer * block, step):
                if inner % 3 == -1:
                    pl.store(x, tile, [carried, 64 + inner // 2])
                else:
                    pl.load(tile, x, [inner + 20, carried])
        last = 5
        for each in pl.range(0, block):
            last = each * each
        pl.load(tiles.next(), x, [last, carried])


def compiled(function):
    return torch.compile(function, backend="pto", dynamic=False, options={"strict": True})


HALF = {"dtype": torch.float16}
CALLS = {
    "carried values": (wandering[None, 5], meta(200, 200), 2),
    "matmul": (kernels.matmul, meta(700, 300, **HALF), meta(300, 1100, **HALF)),
    "softmax": (kernels.softmax, meta(150, 9000)),
    "causal attention": (
        compiled(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
        *meta(3, 2, 5, 700, 64, **HALF),
    ),
}


@pytest.mark.parametrize("most_lanes", [lockstep._MOST_LANES, 20])
@pytest.mark.parametrize("name", CALLS)
def test_all_blocks_at_once_copy_what_each_does_alone(name, most_lanes, monkeypatch):
    monkeypatch.setattr(lockstep, "_MOST_LANES", most_lanes)
    (timing,) = launches(*CALLS[name])
    alone = core_by_core(timing)
    monkeypatch.delattr(Model, "surveys")
    assert sequences(timing._survey) == sequences(alone)
    if not timing.model._as_written.preloads:
        positions = (
            np.lexsort((each.copies.position, each.copies.place)) for each in (timing._survey, alone)
        )
        starts = (
            each.copies.start[order] for each, order in zip((timing._survey, alone), positions, strict=True)
        )
        assert np.array_equal(*starts)


@pl.jit()
def until(x: pl.Tensor[MATRIX, pl.DT_FP32]):
    tile = pl.make_tile(PIECE, addr=0)
    with pl.section_vector():
        for row in pl.range(0, x.shape[0], 8):
            if row > 8 * pl.get_block_idx():
                break
            pl.load(tile, x, [row, 0])


def test_a_loop_with_a_jump_is_surveyed_core_by_core():
    (timing,) = launches(until[None, 3], meta(80, 64))
    assert timing._survey.bytes_by_block == [2048, 4096, 6144]


def test_equal_launches_on_other_tensors_are_modelled_once():
    with pto_inductor.target("sim"), pto_inductor.explain() as report:
        for width in (300, 300, 301):
            kernels.softmax(meta(40, width))
    first, second, third = report._steps.timings()
    assert first.timeline is second.timeline is not third.timeline
    assert first.reads[0].storage != second.reads[0].storage


@pl.vector_function
def row_sums(tile, rows: pl.DT_INT64, registers: pl.DT_INT64, ragged: pl.DT_INT64):
    every = vf.create_mask()
    for row in pl.range(0, rows):
        total = vf.full(0.0, every)
        for column in pl.range(0, registers):
            x = vf.load_align(tile, column * 64)
            x = vf.exp(x, every)
            total = vf.add(total, x, every)
        total = vf.reduce_sum(total, every)
        vf.store_align(tile + row * 64, total, every)
    for row in pl.range(0, ragged):
        for column in pl.range(0, row):
            x = vf.load_align(tile, column * 64)
            vf.store_align(tile, x, every)


@pytest.mark.parametrize("sizes", [(1, 1000, 0), (400, 1, 0), (150, 3, 0), (9, 200, 0), (0, 0, 90)])
def test_a_steady_vector_loop_is_extrapolated(sizes, monkeypatch):
    def cycles():
        @pl.jit()
        def kernel(
            x: pl.Tensor[MATRIX, pl.DT_FP32], rows: pl.DT_INT64, width: pl.DT_INT64, more: pl.DT_INT64
        ):
            tile = pl.make_tile(PIECE, addr=0)
            with pl.section_vector():
                row_sums(tile, rows, width, more)

        return launches(kernel, meta(1, 1), *sizes)[0].timeline.runs[0].cycles

    quick = cycles()
    monkeypatch.setattr(functions, "_is_steady", lambda loop: False)
    assert quick == pytest.approx(cycles(), rel=0.015)
