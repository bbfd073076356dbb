"""8- and 4-bit types, against the simulator."""

import pytest
import torch

from pto_inductor.ir.types import DType
from tests.targets.cpu import narrow
from tests.targets.cpu.programs import BF16, F16, F32, I32
from tests.targets.cpu.support import NAMES, Both, indented, tensor, tile

I8, U8, E4M3, E8M0 = torch.int8, torch.uint8, torch.float8_e4m3fn, DType.FP8E8M0


def test_astype_rounds_and_saturates_as_the_chip_does():
    narrow.check_register_conversions()


def test_widening_loads_and_packing_stores():
    narrow.check_widening_loads_and_packing_stores()


def test_casts_of_tiles():
    narrow.check_tile_conversions()


def product(left, right, sums):
    """The lines that load the factors of an `m` by 64 by `n` product."""
    return [
        f"a1 = {tile(64, 64, left, 0, 'Mat')}",
        f"b1 = {tile(64, 64, right, 0x4000, 'Mat')}",
        f"left = {tile(64, 64, left, 0, 'Left', 'compact=1')}",
        f"right = {tile(64, 64, right, 0, 'Right', 'compact=1')}",
        f"acc = {tile(64, 64, sums, 0, 'Acc', 'compact=1')}",
        "pl.set_validshape(left, [m, 64]); pl.set_validshape(right, [64, n]); pl.set_validshape(acc, [m, n])",
        "pl.load(a1, a, [0, 0]); pl.load(b1, b, [0, 0]); pl.move(left, a1); pl.move(right, b1)",
    ]


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=I8)


def test_integer_sums_with_a_bias_reach_the_vector_cores_in_every_mode():
    modes = ("SingleModeVec0", "SingleModeVec1", "DualModeSplitM", "DualModeSplitN")
    moves = [f"pl.move(ub{i}, acc, acc_to_vec_mode=pl.AccToVecMode.{mode})" for i, mode in enumerate(modes)]
    both = Both(f"""
    @pl.jit()
    def kernel(
        a: {tensor(I8)}, b: {tensor(I8)}, c: {tensor(I32)}, out: {tensor(I32, 3)},
        m: pl.DT_INT64, n: pl.DT_INT64,
    ):
        {indented([f"ub{i} = {tile(64, 64, I32, i * 0x4000)}" for i in range(4)], 2)}
        everything = {tile(256, 64, I32, 0)}
        with pl.section_vector():
            pl.expands(everything, 7)
            pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=1)
        with pl.section_cube():
            {indented(product(I8, I8, I32), 3)}
            row = {tile(1, 64, I32, 0x8000, "Mat")}
            bias = {tile(1, 64, I32, 0, "Bias")}
            pl.load(row, c, [0, 0]); pl.move(bias, row)
            pl.matmul(acc, left, right, bias)
            pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=1)
            {indented(moves, 3)}
            pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=0)
        with pl.section_vector():
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
            pl.store(out, everything, [pl.get_subblock_idx(), 0, 0])
    """)
    bias = torch.randint(-(2**30), 2**30, (1, 64), dtype=I32)  # too long for fp32
    for sizes in ((64, 64), (2, 64), (38, 32)):
        both.agree(codes(64, 64), codes(64, 64), bias, torch.zeros(2, 256, 64, dtype=I32), *sizes)


@pytest.mark.parametrize(
    ("left", "right", "sums", "results"),
    [(I8, I8, I32, (I8, U8, F16)), (E4M3, torch.float8_e5m2, F32, (I8, E4M3, BF16))],
    ids=["int8", "fp8"],
)
def test_scales_on_the_way_out_of_the_accumulator(left, right, sums, results):
    ways = ("scale=0.013", "scale=factor, relu_pre_mode=pl.ReluPreMode.NormalRelu", "scale=words0")
    stores = [f"pl.store(out{i}, acc, [{j}, 0, 0], {way})" for i in range(3) for j, way in enumerate(ways)]
    both = Both(f"""
    @pl.jit()
    def kernel(
        a: {tensor(left)}, b: {tensor(right)}, words: {tensor(torch.int64)},
        {", ".join(f"out{i}: {tensor(dtype, 3)}" for i, dtype in enumerate(results))},
        factor: pl.DT_FP32, m: pl.DT_INT64, n: pl.DT_INT64,
    ):
        with pl.section_cube():
            {indented(product(left, right, sums), 3)}
            words1 = {tile(1, 64, torch.int64, 0x8000, "Mat", "layout=pl.ND")}
            words0 = {tile(1, 64, torch.int64, 0, "Scaling")}
            pl.load(words1, words, [0, 0]); pl.move(words0, words1)
            pl.matmul(acc, left, right)
            {indented(stores, 3)}
    """)
    a, b = (torch.randint(-8, 9, (64, 64)).to(dtype) for dtype in (left, right))
    words = torch.rand(1, 64).view(I32).long() | torch.randint(1024, (1, 64)) << 37
    for sizes in ((64, 64), (3, 37)):
        both.agree(a, b, words, *(torch.zeros(3, 64, 64, dtype=each) for each in results), 1.7, *sizes)


@pytest.mark.parametrize(
    ("left", "right", "turned"),
    [(E4M3, torch.float8_e5m2, False), (E4M3, E4M3, True), (DType.FP4E2M1, DType.FP4E1M2, True)],
    ids=["fp8", "fp8 turned", "fp4 turned"],
)
def test_microscaled_products(left, right, turned):
    """Two steps along K. With `turned`, the right factor and its scales are stored as `[N, K]`."""
    order, layout = (", order=[1, 0]", "layout=pl.ZN") if turned else ("", "")
    scales = f"pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC, 2], {NAMES[E8M0]}]"
    both = Both(f"""
    @pl.jit()
    def kernel(
        p: {tensor(U8)}, q: {tensor(U8)}, sa: {scales}, sb: {scales}, out: {tensor(F32)},
        m: pl.DT_INT64, n: pl.DT_INT64,
    ):
        a = pl.make_tensor(p, [64, 256], dtype={NAMES[left]})
        b = pl.make_tensor(q, {[64, 256] if turned else [256, 64]}, dtype={NAMES[right]})
        with pl.section_cube():
            a1 = {tile(64, 256, left, 0, "Mat")}
            b1 = {tile(256, 64, right, 0x4000, "Mat", layout)}
            sa1 = {tile(64, 8, E8M0, 0x8000, "Mat", "layout=pl.ZZ")}
            sb1 = {tile(8, 64, E8M0, 0x9000, "Mat", "layout=pl.NN")}
            left = {tile(64, 128, left, 0, "Left", "compact=1")}
            right = {tile(128, 64, right, 0, "Right", "compact=1")}
            sa0 = {tile(64, 4, E8M0, 0, "ScaleLeft", "compact=1")}
            sb0 = {tile(4, 64, E8M0, 0, "ScaleRight", "compact=1")}
            acc = {tile(64, 64, F32, 0, "Acc", "compact=1")}
            pl.set_validshape(a1, [m, 256]); pl.set_validshape(sa1, [m, 8])
            pl.set_validshape(b1, [256, n]); pl.set_validshape(sb1, [8, n])
            pl.set_validshape(left, [m, 128]); pl.set_validshape(sa0, [m, 4])
            pl.set_validshape(right, [128, n]); pl.set_validshape(sb0, [4, n])
            pl.set_validshape(acc, [m, n])
            pl.load(a1, a, [0, 0]); pl.load(sa1, sa, [0, 0, 0])
            pl.load(b1, b, [0, 0]{order}); pl.load(sb1, sb, [0, 0, 0]{order})
            for k in pl.range(0, 256, 128):
                pl.move(left, a1, [0, k]); pl.move(sa0, sa1, [0, k // 32])
                pl.move(right, b1, [k, 0]); pl.move(sb0, sb1, [k // 32, 0])
                if k == 0:
                    pl.matmul_mx(acc, left, right, sa0, sb0)
                else:
                    pl.matmul_mx_acc(acc, acc, left, right, sa0, sb0)
            pl.store(out, acc, [0, 0])
    """)
    p, q = (
        torch.randint(-4, 5, (64, 256)).to(each) if isinstance(each, torch.dtype) else codes(64, 128)
        for each in (left, right)
    )
    sa, sb = (
        torch.randint(125, 130, shape, dtype=U8).view(torch.float8_e8m0fnu)
        for shape in ((64, 4, 2), (64, 4, 2) if turned else (4, 64, 2))
    )
    sa.view(U8)[2, 1, 1] = 255  # NaN
    for sizes in ((64, 64), (1, 64), (37, 21)):
        both.agree(p.view(U8), q.view(U8), sa, sb, torch.zeros(64, 64), *sizes)
