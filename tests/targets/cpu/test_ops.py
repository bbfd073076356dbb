"""Ops, one family at a time, against the simulator."""

import pytest
import torch

from tests.targets.cpu import programs
from tests.targets.cpu.programs import BF16, F16, F32, I32
from tests.targets.cpu.support import Both, load, tensor, tile


@pytest.mark.parametrize("dtype", programs.TILE_OPS, ids=str)
def test_tile_ops(dtype):
    programs.check_tile_ops(dtype)


@pytest.mark.parametrize(
    ("source", "target"),
    [(F32, F16), (F32, BF16), (F32, I32), (F16, torch.uint8), (I32, F32), (I32, torch.int16)],
    ids=str,
)
def test_casts_round_and_saturate_as_the_chip_does(source, target):
    programs.check_casts(source, target)


@pytest.mark.parametrize("dtype", programs.REGISTER_OPS, ids=str)
def test_register_ops(dtype):
    programs.check_register_ops(dtype)


@pytest.mark.parametrize(
    "dtype", [F32, F16, BF16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_matmul(dtype):
    programs.check_matmul(load(programs.matmul_source(dtype)), dtype)


def test_exp_and_log_are_accurate_over_their_whole_range():
    kernel = load(f"""
    @pl.jit()
    def kernel(x: {tensor(F32)}, out: {tensor(F32)}):
        with pl.section_vector():
            a = {tile(2, 8192, F32, 0)}
            b = {tile(2, 8192, F32, 0x10000)}
            pl.load(a, x, [0, 0])
            pl.exp(b, a)
            pl.log(a, a)
            pl.store(out, b, [0, 0])
            pl.store(out, a, [2, 0])
    """)
    x, out = (
        torch.stack([torch.linspace(-86.9, 88.7, 8192), torch.logspace(-44, 38, 8192)]),
        torch.empty(4, 8192),
    )
    kernel(x, out)
    torch.testing.assert_close(out[0].double(), x[0].double().exp(), rtol=4e-7, atol=0)
    torch.testing.assert_close(out[3].double(), x[1].double().log(), rtol=2e-7, atol=0)


@pytest.mark.filterwarnings("ignore:.* rounds the constant")
@pytest.mark.filterwarnings("ignore:this result depends")
@pytest.mark.parametrize("language", ["later", "snapshot"])
def test_scalars_agree_with_sim(language, monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", language)
    both = Both("""
    @pl.jit()
    def kernel(out: pl.Tensor[[12], pl.DT_INT64], a: pl.DT_INT64, b: pl.DT_INT64, x: pl.DT_FP32):
        with pl.section_vector():
            out[0] = a // b
            out[1] = a % b
            out[2] = (a << b) ^ (a >> b)
            out[3] = x * 1000
            out[9] = a // 4 * 100 + a % 4
            out[4] = 1 if x * 1e-7 == 0 else 2
            out[5] = pl.min(a * a, b) if a > 0 or not b < 0 else -a
            for i in pl.range(0, 5):
                if i == 3:
                    continue
                out[6 + i] = i - 1 < 0
            while out[11] < 7:
                out[11] = out[11] + 3
    """)
    (out,) = both.agree(torch.zeros(12, dtype=torch.int64), -7, 2, -2.5)
    assert out.tolist()[:2] == {"later": [-4, 1], "snapshot": [-3, -1]}[language]
    for a, b, x in ((7, -2, 1e30), (-(2**63), -1, float("nan")), (2**62, 70, 0.9999)):
        both.agree(torch.zeros(12, dtype=torch.int64), a, b, x)


def test_fused_ops_see_each_others_results_through_overlapping_tiles():
    both = Both(f"""
    @pl.jit()
    def kernel(x: {tensor(F32)}):
        with pl.section_vector():
            whole = {tile(9, 16, F32, 0)}
            upper = {tile(8, 16, F32, 0)}
            lower = {tile(8, 16, F32, 64)}
            first = {tile(1, 16, F32, 0)}
            other = {tile(8, 16, F32, 1024)}
            pl.load(whole, x, [0, 0])
            pl.add(upper, upper, 1.0)
            pl.mul(other, lower, 2.0)
            pl.sum(first, other, lower, dim=1)
            pl.expand_sub(other, other, first, dim=1)
            pl.store(x, other, [0, 0])
    """)
    both.agree(torch.randint(9, (9, 16)).float())


def test_strips_keep_the_order_of_overlapping_loads_and_stores():
    both = Both(f"""
    @pl.vector_function
    def shift(t, n: pl.DT_INT64):
        mask = vf.update_mask(n, dtype=pl.DT_FP32)
        for i in pl.range(0, 2):
            a = vf.load_align(t, 0)
            vf.store_align(t + 24, vf.add(a, vf.load_align(t, 25, dist=pl.LoadDist.BRC), mask), mask)
            vf.mem_bar(mode=pl.MemBarMode.VST_VLD)
            vf.store_align(t + 8, vf.load_align(t, 48), mask)
            vf.mem_bar(mode=pl.MemBarMode.VST_VLD)

    @pl.jit()
    def kernel(x: {tensor(F32)}, n: pl.DT_INT64):
        with pl.section_vector():
            t = {tile(1, 128, F32, 0)}
            pl.load(t, x, [0, 0])
            shift(t, n)
            pl.store(x, t, [0, 0])
    """)
    for count in (64, 50, 2):
        both.agree(torch.randn(1, 128), count)


def test_a_de_interleaved_store_writes_both_halves():
    both = Both(f"""
    @pl.vector_function
    def narrow(a, b, n: pl.DT_INT64):
        halves = vf.update_mask(n, dtype=pl.DT_FP16)
        every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
        x = vf.astype(vf.load_align(a, 0), every, dtype=pl.DT_FP16)
        even, odd = vf.de_interleave(x, x)
        vf.store_align(b, even, halves)

    @pl.jit()
    def kernel(x: {tensor(F32)}, out: {tensor(F16)}, n: pl.DT_INT64):
        with pl.section_vector():
            a = {tile(1, 64, F32, 0)}
            b = {tile(1, 128, F16, 256)}
            pl.load(a, x, [0, 0])
            pl.expands(b, 9.0)
            narrow(a, b, n)
            pl.store(out, b, [0, 0])
    """)
    for count in (0, 5, 64, 70, 128, -1):
        both.agree(torch.randn(1, 64), torch.zeros(1, 128, dtype=F16), count)
