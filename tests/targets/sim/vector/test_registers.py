"""Each family of ops on registers, against values worked out here."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pto_inductor import KernelError
from pto_inductor.ir.ops import vf
from pto_inductor.targets.sim.vector import CoreState, control, transfers
from tests.targets.sim.vector.running import Function, evaluate

RANDOM = np.random.default_rng(0)
A, B, C = RANDOM.standard_normal((3, 64)).astype(np.float32)
WIDE_A = A.astype(np.float64)
M, N = RANDOM.integers(-(2**31), 2**31, (2, 64)).astype(np.int32)
HALVES = RANDOM.standard_normal(128).astype(np.float16)
LANE = np.arange(64)
FIRST_TEN = "ten = vf.update_mask(10, dtype=pl.DT_FP32)\n"


def spaced(values, start, step):
    result = np.zeros(len(values) * step, values.dtype)
    result[start::step] = values
    return result


def test_every_op_has_an_executor():
    forms = {*control.REGISTER_FORMS, *transfers.FORMS, "vf.create_addr_reg"}
    assert len(vf.RECORDS) == 82
    assert {record.form for record in vf.RECORDS} <= forms


FLOAT_OPS = {
    "add(a, b, ten)": WIDE_A + B,
    "sub(a, b, ten)": WIDE_A - B,
    "mul(a, b, ten)": WIDE_A * B,
    "div(a, b, ten)": WIDE_A / B,
    "max(a, b, ten)": np.where(A > B, A, B),
    "min(a, b, ten)": np.where(A < B, A, B),
    "adds(a, 2, ten)": WIDE_A + 2,
    "subs(a, 0.5, ten)": WIDE_A - 0.5,
    "muls(a, -3.0, ten)": WIDE_A * -3,
    "maxs(a, 0.25, ten)": A.clip(0.25),
    "mins(a, 0.25, ten)": A.clip(None, 0.25),
    "abs(a, ten)": abs(A),
    "neg(a, ten)": -A,
    "relu(a, ten)": A * (A > 0),
    "leaky_relu(a, 0.5, ten)": np.where(A > 0, A, A / 2),
    "prelu(a, b, ten)": np.where(A > 0, A, A * B),
    "sqrt(c, ten)": abs(WIDE_A) ** 0.5,
    "exp(a, ten)": np.e**WIDE_A,
    "ln(c, ten)": np.log(abs(WIDE_A)),
    "log2(c, ten)": np.log2(abs(WIDE_A)),
    "log10(c, ten)": np.log10(abs(WIDE_A)),
    "exp_sub(a, b, ten)": np.exp(WIDE_A - B),
    "abs_sub(a, b, ten)": abs(WIDE_A - B),
    "truncate(a, ten)": A.astype(int),
    "axpy(a, 3.0, ten)": WIDE_A * 3 + C,
    "mul_add_dst(a, b, ten)": WIDE_A * B + C,
    "mul_dst_add(a, b, ten)": WIDE_A * C + B,
    "full(1.5, ten)": 1.5,
    "full(a, ten)": A[0],
    "full(a, ten, pos=pl.DuplicatePos.HIGHEST)": A[-1],
}


@pytest.mark.parametrize("call", FLOAT_OPS)
@pytest.mark.filterwarnings("ignore:later PyPTO does not have vf.subs")
def test_arithmetic_clears_inactive_lanes(call):
    result = evaluate(f"{FIRST_TEN}r = vf.{call}", np.float32, a=A, b=B, c=abs(A), r=C)
    assert_allclose(result, np.where(LANE < 10, FLOAT_OPS[call], 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "active"),
    [("add(a, b, ten, mode=pl.MergeMode.MERGING)", A + B), ("move(a, ten)", A), ("select(a, r, ten)", A)],
)
def test_merging_keeps_inactive_lanes(call, active):
    result = evaluate(f"{FIRST_TEN}r = vf.{call}", np.float32, a=A, b=B, r=C)
    assert_array_equal(result, np.where(LANE < 10, active, C))


def test_a_fused_multiply_add_rounds_once():
    a = np.full(64, 1 + 2.0**-12, np.float32)
    assert evaluate("r = vf.mul_add_dst(a, a, every)", np.float32, a=a, r=-(a * a))[0] == 2.0**-24


@pytest.mark.parametrize(
    ("body", "meaning"),
    [
        ("r = vf.add(m, n, every)", lambda m, n: m + n),
        ("r = vf.div(m, n, every)", lambda m, n: int(m / n)),
        ("r = vf.and_(m, n, every)", lambda m, n: m & n),
        ("r = vf.or_(m, n, every)", lambda m, n: m | n),
        ("r = vf.xor(m, n, every)", lambda m, n: m ^ n),
        ("r = vf.not_(m, every)", lambda m, n: ~m),
        ("r = vf.shift_left(m, 5, every)", lambda m, n: m << 5),
        ("r = vf.shift_right(m, 40, every)", lambda m, n: m >> 40),
        ("r, high = vf.mull(m, n, every)", lambda m, n: m * n),
        ("low, r = vf.mull(m, n, every)", lambda m, n: m * n >> 32),
        ("out_bit, r = vf.addc(m, n, every, every)", lambda m, n: m + n + 1),
        ("out_bit, r = vf.subc(m, n, every, every)", lambda m, n: m - n - 1),
        (
            "bit, s = vf.addc(m, n, every, every)\nr = vf.full(1, bit, dtype=pl.DT_INT32)",
            lambda m, n: (m % 2**32 + n % 2**32 + 1) >> 32,
        ),
    ],
)
def test_integers_wrap(body, meaning):
    expected = [meaning(int(m), int(n)) % 2**32 for m, n in zip(M, N, strict=True)]
    assert evaluate(body, np.int32, m=M, n=N).view(np.uint32).tolist() == expected


@pytest.mark.parametrize(
    ("body", "active"),
    [
        ("m = vf.create_mask(pattern=pl.MaskPattern.VL3)", LANE < 3),
        ("m = vf.create_mask(pattern=pl.MaskPattern.M3)", LANE % 3 == 0),
        ("m = vf.create_mask(pattern=pl.MaskPattern.Q)", LANE < 16),
        ("m = vf.create_mask(pattern=pl.MaskPattern.ALLF)", LANE < 0),
        ("m = vf.update_mask(-1)", LANE >= 0),
        ("m = vf.update_mask(9, dtype=pl.DT_FP16)", LANE < 5),
        ("m = vf.gt(a, b, ten)", (A > B) & (LANE < 10)),
        ("m = vf.le(a, 0.5, every)", A <= 0.5),
        ("m = vf.ne(a, a, every)", LANE < 0),
        ("m = vf.not_(ten, every)", LANE >= 10),
        ("p = vf.lt(a, b, every)\nm = vf.xor(p, ten, every)", (A < B) ^ (LANE < 10)),
        ("m, upper = vf.interleave(ten, ten)", LANE < 20),
        ("p = vf.update_mask(10, dtype=pl.DT_FP16)\nm = vf.unpack(p)", LANE < 10),
        (
            "m = vf.mask_gen_with_reg_tensor(a, offset=1)",
            np.unpackbits(A[2:4].view(np.uint8), bitorder="little"),
        ),
    ],
)
def test_masks(body, active):
    result = evaluate(f"{FIRST_TEN}{body}\nr = vf.full(1.0, m, dtype=pl.DT_FP32)", np.float32, a=A, b=B)
    assert_array_equal(result, active)


def test_the_mask_of_tile_ops_can_be_read():
    function = Function("m = vf.get_mask_spr()\nr = vf.full(1.0, m)\nvf.store_align(out, r, every)", out=A)
    assert np.flatnonzero(function.run(state=CoreState(vec_mask=(1, 0b1010)))["out"]).tolist() == [1, 3]


def test_reductions():
    total = evaluate(f"{FIRST_TEN}r = vf.reduce_sum(a, ten)", np.float32, a=A)
    assert_allclose(total, np.where(LANE == 0, WIDE_A[:10].sum(), 0), rtol=1e-6)
    largest = evaluate(f"{FIRST_TEN}r = vf.reduce_max(a, ten)", np.float32, a=-abs(A))
    assert (largest[0], largest.view(np.int32)[1]) == (-abs(A[:10]).min(), abs(A[:10]).argmin())
    blocks = evaluate("r = vf.reduce_min(a, every, datablock=True)", np.float32, a=A)
    assert_array_equal(blocks, np.pad(A.reshape(8, 8).min(1), (0, 56)))
    pairs = evaluate("r = vf.pair_reduce_sum(a, every)", np.float32, a=A)
    assert_array_equal(pairs, np.pad(A[::2] + A[1::2], (0, 32)))
    cancelling = np.array([60000] * 64 + [-60000] * 64, np.float16)  # the partial sums are fp32
    assert evaluate("r = vf.reduce_sum(h, every)", np.float16, h=cancelling)[0] == 0


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("astype(a, every, dtype=pl.DT_FP16)", spaced(A.astype(np.float16), 0, 2)),
        (
            "astype(a, ten, dtype=pl.DT_BF16, layout=pl.CastLayout.ONE)",
            spaced(np.where(LANE < 10, A, 0).astype(ml_dtypes.bfloat16), 1, 2),
        ),
        (
            "astype(a, every, dtype=pl.DT_FP8E5M2, layout=pl.CastLayout.THREE)",
            spaced(A.astype(ml_dtypes.float8_e5m2), 3, 4),
        ),
        ("astype(h, every, dtype=pl.DT_FP32, layout=pl.CastLayout.ONE)", HALVES[1::2].astype(np.float32)),
        # The mask goes by the source's lanes, and one made for fp32 has no odd 16-bit lane on.
        ("astype(h, ten, dtype=pl.DT_FP32, layout=pl.CastLayout.ONE)", np.zeros(64, np.float32)),
        (
            "astype(a, every, dtype=pl.DT_INT32, round_mode=pl.VFRoundMode.CAST_FLOOR)",
            np.floor(A).astype(np.int32),
        ),
        ("astype(m, every, dtype=pl.DT_INT16)", spaced(M.astype(np.int16), 0, 2)),
        (
            "astype(m, every, dtype=pl.DT_INT16, saturate=pl.SaturateMode.ON)",
            spaced(M.clip(-32768, 32767).astype(np.int16), 0, 2),
        ),
        ("muls_cast(a, 2.0, every, dtype=pl.DT_FP16)", spaced((2 * A).astype(np.float16), 0, 2)),
        ("exp_sub(h, h, every, dtype=pl.DT_FP32)", np.ones(64, np.float32)),
        ("bit_cast(a, dtype=pl.DT_INT32)", A.view(np.int32)),
        ("pack(m, dtype=pl.DT_UINT16, part=pl.PackPart.UPPER)", np.pad(M.astype(np.uint16), (64, 0))),
        ("unpack(m, dtype=pl.DT_INT64, part=pl.PackPart.UPPER)", M[32:].astype(np.int64)),
        ("arange(5, dtype=pl.DT_INT32)", np.arange(5, 69, dtype=np.int32)),
        (
            "arange(5, dtype=pl.DT_INT16, index_order=pl.IndexOrder.DECREASE_ORDER)",
            np.arange(132, 4, -1, dtype=np.int16),
        ),
        ("gather(a, m)", A[M % 64]),
        ("unsqueeze(ten, dtype=pl.DT_INT32)", np.minimum(LANE, 10).astype(np.int32)),
    ],
)
def test_conversions_and_lanes(call, expected):
    result = evaluate(f"{FIRST_TEN}r = vf.{call}", expected.dtype, a=A, h=HALVES, m=M)
    assert_array_equal(result.view(np.uint8), expected.view(np.uint8))


def test_four_bit_elements_go_in_pairs():
    values = (np.arange(128) % 16 - 8).astype(np.float16)
    body = """
        small = vf.astype(h, every, dtype=pl.DT_INT4, layout=pl.CastLayout.TWO)
        r = vf.astype(small, every, dtype=pl.DT_FP16, layout=pl.CastLayout.TWO)
    """
    assert_array_equal(evaluate(body, np.float16, h=values), values)


def test_shuffles():
    both = np.concatenate([A, B])
    assert_array_equal(evaluate("even, r = vf.de_interleave(a, b)", np.float32, a=A, b=B), both[1::2])
    assert_array_equal(
        evaluate("low, r = vf.interleave(a, b)", np.float32, a=A, b=B), np.stack([A, B], 1)[32:].ravel()
    )
    squeezed = evaluate("m = vf.gt(a, 0.0, every)\nr = vf.squeeze(a, m)", np.float32, a=A)
    assert_array_equal(squeezed, np.pad(A[A > 0], (0, (A <= 0).sum())))


@pytest.mark.parametrize("kind", ["FREQUENCY", "ACCUMULATE"])
def test_histograms(kind):
    data, before = M.view(np.uint8), np.arange(128, dtype=np.uint16)
    counts = np.bincount(data, minlength=256)
    body = f"r = vf.histograms(x, every, bin_type=pl.BinType.BIN1, hist_type=pl.HistType.{kind})"
    expected = before + (counts if kind == "FREQUENCY" else counts.cumsum())[128:]
    assert_array_equal(evaluate(body, np.uint16, x=data, r=before), expected)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("r = vf.add(a, m, every)", "one dtype"),
        ("r = vf.exp(m, every)", "INT32"),
        ("r = vf.sub(a, a, every, mode=pl.MergeMode.MERGING)", "ZEROING"),
        ("r = vf.astype(a, every)", "needs `dtype=`"),
        ("a = vf.astype(a, every, dtype=pl.DT_FP16)", "first assignment"),
        ("r = vf.astype(a, every, dtype=pl.DT_UINT8)", "cannot convert"),
        ("r = vf.astype(a, every, dtype=pl.DT_FP16, layout=pl.CastLayout.TWO)", "no layout TWO"),
        ("r = vf.astype(a, every, dtype=pl.DT_BF16, round_mode=pl.VFRoundMode.CAST_ODD)", "no CAST_ODD"),
        ("r = vf.load_align(a_tile, dist=pl.LoadDist.BRC)", "needs an offset"),
        ("r = vf.gather(a_tile, a, every)", "integer indices"),
        ("vf.store_align(out, a)", "needs a mask"),
    ],
)
def test_wrong_calls_are_refused(body, words):
    with pytest.raises(KernelError, match=words):
        evaluate(f"{body}\nr = vf.move(a)", np.float32, a=A, m=M)
