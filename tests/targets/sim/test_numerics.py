import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from pto_inductor.ir.types import DType, Pad
from pto_inductor.targets.sim.numerics import UNSIGNED, convert, decode, encode, pad_bits
from tests.language.support import kernel

MODES = ("CAST_RINT", "CAST_ROUND", "CAST_FLOOR", "CAST_CEIL", "CAST_TRUNC", "CAST_ODD")
SMALL = (DType.FP16, DType.BF16, DType.FP8E4M3FN, DType.FP8E5M2, DType.HF8, DType.FP4E2M1, DType.FP4E1M2)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def converted(values, dtype, mode="CAST_RINT", saturate=False, source=np.float32):
    return decode(convert(np.array(values, source), dtype, mode, saturate), dtype).tolist()


def every_value(dtype):
    return decode(np.arange(1 << dtype.bits, dtype=UNSIGNED[dtype.bits]), dtype)


@pytest.mark.parametrize("dtype", SMALL)
@pytest.mark.parametrize("mode", MODES)
def test_a_value_of_the_format_is_unchanged(dtype, mode):
    values = every_value(dtype)
    np.testing.assert_array_equal(converted(values, dtype, mode), values)


@pytest.mark.parametrize("dtype", [DType.FP16, DType.BF16, DType.FP8E4M3FN, DType.FP8E5M2, DType.FP4E2M1])
def test_nearest_even_agrees_with_numpy(dtype):
    finite = np.sort(every_value(dtype)[np.isfinite(every_value(dtype))]).astype(np.float64)
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    values = np.concatenate([ties, np.nextafter(ties, 0), ties * np.float32(1.001), [np.float32(3e38)]])
    np.testing.assert_array_equal(converted(values, dtype), values.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize("dtype", [DType.FP16, DType.BF16])
def test_round_takes_every_tie_away_from_zero(dtype):
    rungs = np.unique(np.abs(every_value(dtype)[np.isfinite(every_value(dtype))])).astype(np.float64)
    ties = ((rungs[1:] + rungs[:-1]) / 2).astype(np.float32)
    np.testing.assert_array_equal(converted(-ties, dtype, "CAST_ROUND"), -rungs[1:])
    np.testing.assert_array_equal(converted(np.nextafter(ties, 0), dtype, "CAST_ROUND"), rungs[:-1])


@pytest.mark.parametrize(
    ("mode", "expected"),
    list(
        zip(
            MODES,
            ([2, -2, 4, 0], [3, -3, 4, 0], [2, -3, 3, 0], [3, -2, 4, 1], [2, -2, 3, 0], [3, -3, 3, 1]),
            strict=True,
        )
    ),
)
def test_modes_to_an_integer(mode, expected):
    assert converted([2.5, -2.5, 3.5, 0.49999997], DType.INT32, mode) == expected


@pytest.mark.parametrize(
    ("mode", "round_"), [("CAST_RINT", round), ("CAST_FLOOR", math.floor), ("CAST_CEIL", math.ceil)]
)
def test_wide_integers_round_once(mode, round_):
    values = [2**24 + 1, -(2**24) - 3, 2**62 + 2**38 + 1, -(2**63), 5]
    gaps = [2 ** max(0, abs(value).bit_length() - 24) for value in values]
    expected = [round_(Fraction(value, gap)) * gap for value, gap in zip(values, gaps, strict=True)]
    assert converted(values, DType.FP32, mode, source=np.int64) == expected


def test_saturation_clamps_and_clears_nan():
    values = [1e6, -np.inf, np.nan]
    assert converted(values, DType.FP16, saturate=True) == [65504, -65504, 0]
    assert converted(values, DType.FP8E4M3FN, saturate=True) == [448, -448, 0]
    assert converted(values, DType.INT8, saturate=True) == [127, -128, 0]
    assert converted([300.0], DType.INT8) == [44]


def test_hifloat8_has_its_published_range():
    values = every_value(DType.HF8)
    positive = values[np.isfinite(values) & (values > 0)]
    assert (positive.min(), positive.max(), len(set(positive))) == (2.0**-22, 2.0**15, 126)
    assert decode(encode(np.float32([1, 1.125, -2]), DType.HF8), DType.HF8).tolist() == [1, 1.125, -2]


def test_pad_values():
    assert [
        pad_bits(Pad.min, DType.FP16),
        pad_bits(Pad.max, DType.INT16),
        pad_bits(Pad.zero, DType.FP32),
    ] == [0xFC00, 0x7FFF, 0]


@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("FP16", torch.float16)])
def test_a_scalar_copy_keeps_the_bits_of_a_nan(name, dtype):
    bits = torch.tensor([0x7F81, 0x7FC5, -1, 0x7C01], dtype=torch.int16)
    out = torch.zeros(4, dtype=dtype)
    tensor = f"pl.Tensor[[4], pl.DT_{name}]"
    kernel("for i in pl.range(4): out[i] = x[i]", f"x: {tensor}, out: {tensor}")[None, 1](
        bits.view(dtype), out
    )
    assert torch.equal(out.view(torch.int16), bits)
