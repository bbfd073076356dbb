"""The timing model, on kernels small enough to time by hand."""

import json

import pytest
import torch

import pto_inductor
import pto_inductor.language as pl
from pto_inductor import DeadlockError, chip, kernels
from pto_inductor.chip import FITTED
from pto_inductor.language import Vf as vf
from pto_inductor.targets import settings
from pto_inductor.targets.sim import timing as model

MATRIX = [pl.DYNAMIC, pl.DYNAMIC]
SQUARE = pl.TileType(shape=[128, 64], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
ROW = pl.TileType(shape=[1, 8192], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
MIB = 2**20


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def reported(call, *args, chip_name=chip.DEFAULT_CHIP, **options):
    with settings.use(settings.Settings("sim", chip_name)), pto_inductor.explain() as report:
        call(*args, **options)
    return report


def timed(call, *args, **options):
    return reported(call, *args, **options).kernels[0]._timings[0]


def slices(timing, core, pipe):
    return timing.timeline.runs[timing.timeline.slowest].slices[core, pipe]


def lengths(timing, core, pipe):
    return [each.stop - each.start for each in slices(timing, core, pipe)]


@pytest.mark.parametrize(
    ("dtype", "k", "cycles"),
    [(torch.float16, 64, 3 * 2 * 4), (torch.float16, 17, 3 * 2 * 2), (torch.float32, 9, 3 * 2 * 16)],
)
def test_a_matmul_takes_a_cycle_for_each_fractal_product(dtype, k, cycles):
    timing = timed(kernels.matmul, meta(33, k, dtype=dtype), meta(k, 32, dtype=dtype))
    assert lengths(timing, 0, pl.PipeType.M) == pytest.approx([cycles + FITTED.matmul_cycles])


def test_real_and_meta_tensors_take_the_same_time():
    real = timed(kernels.matmul_softmax, torch.ones(70, 40), torch.ones(40, 300))
    assert "timeline" not in vars(real)  # nobody has asked yet
    assert real.total_us == timed(kernels.matmul_softmax, meta(70, 40), meta(40, 300)).total_us


def test_a_stream_runs_at_the_bandwidth_of_its_chip():
    for name in ("950PR_958x", "950DT_958x"):
        timing = timed(kernels.add, meta(16 * MIB), meta(16 * MIB), chip_name=name)
        assert timing.total_us == pytest.approx(3 * 64 * MIB / chip.CHIPS[name].memory_bytes_per_us, rel=0.07)
        assert timing.bottleneck == "Bound by memory bandwidth."


def test_a_large_matmul_is_bound_by_the_cube():
    timing = timed(
        kernels.matmul, meta(2048, 4096, dtype=torch.float16), meta(4096, 1024, dtype=torch.float16)
    )
    assert 0.85 < timing.busy["cube M"] <= 1
    assert timing.bottleneck.startswith("Bound by matrix products, most of all at product.py:")


def test_a_tiny_kernel_is_bound_by_its_launch():
    assert "launch" in timed(kernels.add, meta(8), meta(8)).bottleneck


@pl.jit()
def reread(x: pl.Tensor[MATRIX, pl.DT_FP32], passes: pl.DT_INT64):
    row = pl.make_tile(ROW, addr=0)
    with pl.section_vector():
        for _ in pl.range(0, passes):
            for index in pl.range(pl.get_block_idx(), x.shape[0], pl.get_block_num()):
                pl.load(row, x, [index, 0])


@pytest.mark.parametrize(("size", "rate"), [(64 * MIB, chip.L2_BYTES_PER_US), (192 * MIB, 1.64e6)])
def test_a_second_pass_hits_l2_if_the_first_fitted(size, rate):
    once, twice = (timed(reread[None, 64], meta(size // 32768, 8192), passes).total_us for passes in (1, 2))
    assert twice - once == pytest.approx(size / rate, rel=0.05)


@pl.jit()
def rewrite(x: pl.Tensor[MATRIX, pl.DT_FP32], out: pl.Tensor[MATRIX, pl.DT_FP32], out_rows: pl.DT_INT64):
    rows = pl.make_tile_group(type=ROW, addrs=0, mutex_ids=[0, 1, 2, 3])
    with pl.section_vector():
        for index in pl.range(pl.get_block_idx(), x.shape[0], pl.get_block_num()):
            row = rows.next()
            pl.load(row, x, [index, 0])
            pl.store(out, row, [index % out_rows, 0])


def test_a_store_reaches_memory_once_even_where_it_was_just_read():
    x, passing = meta(8192, 8192), 256 * MIB / 1.64e6
    assert timed(rewrite[None, 64], x, x, 8192).total_us == pytest.approx(2 * passing, rel=0.04)
    assert timed(rewrite[None, 64], x, meta(64, 8192), 64).total_us == pytest.approx(passing, rel=0.04)


@pytest.mark.parametrize(
    ("size", "between", "rate"),
    [(64, 0, chip.L2_BYTES_PER_US), (64, 32, chip.L2_BYTES_PER_US), (64, 128, 1.64e6), (192, 0, 1.64e6)],
)
def test_a_launch_finds_in_l2_what_earlier_ones_left(size, between, rate):
    x, other = (meta(mib * MIB // 32768, 8192) for mib in (size, between or 1))
    report = reported(lambda: [reread[None, 64](each, 1) for each in (x, other, other, other, x)])
    first, *_, last = (timing.total_us for timing in report.kernels[0]._timings)
    assert first - last == pytest.approx(size * MIB * (1 / 1.64e6 - 1 / rate), abs=1)
    assert timed(reread[None, 64], x, 1).total_us == first  # another report starts cold


def test_only_the_part_that_was_touched_is_left_in_l2():
    x = meta(2048, 8192)
    report = reported(lambda: [reread[None, 64](each, 1) for each in (x[:1024], x[1024:], x[512:1536])])
    first, second, middle = (timing.total_us for timing in report.kernels[0]._timings)
    assert first == second > 2 * middle


@pytest.mark.parametrize("blocks", [4, 8])
def test_narrow_rows_come_from_memory_at_a_fixed_rate_for_each_core(blocks):
    @pl.jit()
    def columns(x: pl.Tensor[MATRIX, pl.DT_FP32]):
        strip = pl.make_tile(
            pl.TileType(shape=[512, 32], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec), addr=0
        )
        with pl.section_vector():
            for _ in pl.range(0, 2):
                pl.load(strip, x, [0, 32 * pl.get_block_idx()])

    missing, hitting = lengths(timed(columns[None, blocks], meta(512, 4096)), 1, pl.PipeType.MTE2)
    assert missing == pytest.approx(512 * FITTED.missed_row_cycles)
    assert hitting == pytest.approx(512 * 128 / chip.L2_READ_BYTES_PER_CYCLE)


def test_mx_scales_move_in_pairs_and_each_move_has_a_fixed_cost():
    def scales(space, **more):
        return pl.TileType(shape=[8, 256], dtype=pl.DT_FP8E8M0, target_memory=space, **more)

    in_l1, in_l0 = scales(pl.MemorySpace.Mat, layout=pl.NN), scales(pl.MemorySpace.ScaleRight)

    @pl.jit()
    def kernel(x: pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC, 2], pl.DT_FP8E8M0]):
        with pl.section_cube():
            staged = pl.make_tile(in_l1, addr=0)
            pl.load(staged, x, [0, 0, 0])
            pl.move(pl.make_tile(in_l0, addr=0), staged)

    timing = timed(kernel, meta(4, 256, 2, dtype=torch.float8_e8m0fnu))
    assert timing.reads[0][1:] == (0, 2048, 2048)
    assert lengths(timing, 0, pl.PipeType.MTE1) == [2048 / 32 + chip.MOVE_CYCLES]


@pl.jit()
def exponentials(
    x: pl.Tensor[MATRIX, pl.DT_FP32], counts: pl.Tensor[[1, pl.DYNAMIC], pl.DT_INT32], slots: pl.DT_INT64
):
    rows = pl.make_tile_group(type=ROW, addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        for index in pl.range(0, counts[0, pl.get_block_idx()]):
            row = rows[index % slots]
            pl.load(row, x, [0, 0])
            pl.exp(row, row)


def run_exponentials(counts, slots):
    return timed(
        exponentials[None, len(counts)],
        torch.zeros(1, 8192),
        torch.tensor([counts], dtype=torch.int32),
        slots,
    )


def test_two_slots_overlap_a_load_with_arithmetic():
    single, double = run_exponentials([20], 1), run_exponentials([20], 2)
    assert lengths(single, 1, pl.PipeType.V) == pytest.approx([1.95 * 128 + 63] * 20)
    assert slices(single, 1, pl.PipeType.MTE2)[5].start > slices(single, 1, pl.PipeType.V)[4].stop
    assert slices(double, 1, pl.PipeType.MTE2)[5].start < slices(double, 1, pl.PipeType.V)[4].stop
    assert double.total_us < 0.7 * single.total_us


def test_replaying_only_the_heaviest_block_gives_the_same_time(monkeypatch):
    whole = run_exponentials([3, 1, 30, 2], 2)
    assert list(whole.timeline.runs) == [0, 1, 2, 3]
    monkeypatch.setattr(model, "REPLAYED_OPS", 0)
    sampled = run_exponentials([3, 1, 30, 2], 2)
    assert list(sampled.timeline.runs) == [2]
    assert sampled.total_us == whole.total_us


def test_surplus_blocks_wait_for_a_core():
    one_round, two_rounds = (run_exponentials([10] * blocks, 2).timeline for blocks in (64, 65))
    assert two_rounds.starts[64] == pytest.approx(two_rounds.starts[0] + two_rounds.runs[0].cycles)
    assert two_rounds.cycles > one_round.cycles + two_rounds.runs[64].cycles / 2


@pl.jit()
def handshake(x: pl.Tensor[MATRIX, pl.DT_FP32], signals: pl.DT_INT64):
    row = pl.make_tile(ROW, addr=0)
    with pl.section_cube():
        pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=0)
        pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=1)
    with pl.section_vector():
        if pl.get_subblock_idx() == 1:
            pl.expands(row, 0.0)
        if pl.get_subblock_idx() < signals:
            pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=0)
        pl.system.wait_cross_core(pipe=pl.PipeType.V, event_id=1)
        pl.system.bar_all()
        pl.expands(row, 1.0)


def test_the_cube_waits_for_both_vector_cores():
    timing = timed(handshake, meta(1, 1), 2)
    gap = slices(timing, 1, pl.PipeType.V)[0].start - slices(timing, 2, pl.PipeType.V)[0].stop
    assert gap == pytest.approx(2 * FITTED.core_signal_cycles, rel=0.1)


def test_a_wait_that_never_ends_has_no_time():
    with pytest.raises(DeadlockError, match=r"(?s)never signalled.*wait_cross_core"):
        _ = timed(handshake, meta(1, 1), 1).total_us


def cycles_per_turn(kind, stride=1):
    @pl.vector_function
    def function(tile, turns: pl.DT_INT64):
        every = vf.create_mask()
        total = vf.full(0.0, every)
        order = vf.arange(0, dtype=pl.DT_UINT32)
        for turn in pl.range(0, turns):
            x = vf.load_align(tile, turn * 64)
            if kind == "chain":
                total = vf.add(total, x, every)
            elif kind == "gather":
                x = vf.gather(tile, order, every)
            elif kind == "condition":
                if turn == turns:
                    x = vf.exp(x, every)
            elif kind == "exp":
                x = vf.exp(x, every)
            elif kind == "arithmetic":
                x = vf.mul(x, x, every)
                x = vf.adds(x, 1.0, every)
                x = vf.maxs(x, 1.0, every)
            vf.store_align(tile, x, every)
            if kind == "strided":
                vf.store_align(tile, x, every, stride, data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY)

    @pl.jit()
    def kernel(x: pl.Tensor[MATRIX, pl.DT_FP32]):
        tile = pl.make_tile(SQUARE, addr=0)
        with pl.section_vector():
            for turns in pl.range(64, 129, 64):
                function(tile, turns)

    short, long = lengths(timed(kernel, meta(1, 1)), 1, pl.PipeType.V)
    return (long - short) / 64


@pytest.mark.parametrize(
    ("kind", "stride", "cycles"),
    [
        ("copy", 1, 1),
        ("chain", 1, 4),
        ("exp", 1, 2),
        ("condition", 1, 1 + chip.VF_SOFTWARE_LOOP_CYCLES),
        ("gather", 1, 33),
        ("arithmetic", 1, 1.5),
        ("strided", 9, 1 + 2),
        ("strided", 8, 1 + 7),
    ],
)
def test_a_vector_loop_runs_at_the_rate_of_its_scarcest_resource(kind, stride, cycles):
    assert cycles_per_turn(kind, stride) == pytest.approx(cycles, rel=0.05)


def test_trace_and_picture(tmp_path):
    report = reported(lambda: [kernels.softmax(meta(40, 300)), kernels.add(meta(9), meta(9))])
    report.save_trace(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    work = [event for event in events if event["ph"] == "X"]
    assert {"vector 0 V", "block 1 (modelled)"} <= {
        event["args"]["name"] for event in events if event["ph"] == "M"
    }
    (addition,) = (event for event in work if event["args"]["source"] == "pl.add(total, left, right)")
    assert addition["ts"] > report.kernels[0].modelled_us
    assert max(event["ts"] + event["dur"] for event in work) <= sum(
        each.modelled_us for each in report.kernels
    )
    pytest.importorskip("matplotlib")
    report.save_plot(tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
