"""Every function of `pl.simt`, against torch or Python."""

import math

import pytest
import torch
from torch import special

from pto_inductor.ir.ops import OPS
from tests.language.support import module

INF, NAN = math.inf, math.nan
NAMES = {
    torch.float32: "FP32",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.int32: "INT32",
    torch.uint32: "UINT32",
    torch.int64: "INT64",
    torch.uint64: "UINT64",
}


def each_thread(call, dtype, *operands):
    """`pl.simt.call` on the items `a`, `b`, ... of the operands."""
    tensors = {"out": torch.zeros(len(operands[0]), dtype=dtype), **dict(zip("abcd", operands, strict=False))}
    params = ", ".join(f"{n}_: pl.Tensor[[pl.DYNAMIC], pl.DT_{NAMES[t.dtype]}]" for n, t in tensors.items())
    reads = "; ".join(f"{name} = {name}_[t]" for name in list(tensors)[1:])
    body = f"t = pl.simt.thread_idx().x; {reads}; out_[t] = pl.simt.{call}"
    module(f'@pl.jit(mode="simt")\ndef kernel({params}):\n    {body}').kernel[1, len(operands[0])](
        *tensors.values()
    )
    return tensors["out"]


def arguments(name):
    return ", ".join("abcd"[: sum(param.name != "dtype" for param in OPS[f"simt.{name}"].params)])


def norm(*sides):
    return torch.stack(sides).square().sum(0).sqrt()


def unordered(compare):
    return lambda a, b: compare(a, b) | (a + b).isnan() & ~(a.isinf() & b.isinf())


SAME_IN_TORCH = """
    sqrt rsqrt exp exp2 log log2 log10 sin cos tanh floor ceil trunc expm1 log1p tan asin acos atan sinh cosh
    asinh acosh atanh erf erfc erfinv lgamma abs isnan isinf isfinite signbit pow fmod atan2 copysign hypot
"""
ON_FLOATS = {name: getattr(torch, name) for name in SAME_IN_TORCH.split()} | {
    "exp10": lambda a: 10**a,
    "rcp": torch.reciprocal,
    "rint": torch.round,
    "round": lambda a: a.sign() * (a.abs() + 0.5).floor(),
    "cbrt": lambda a: a.sign() * a.abs() ** (1 / 3),
    "rcbrt": lambda a: (a.abs() ** (-1 / 3)).copysign(a),
    "logb": lambda a: torch.where(a.isfinite() & (a != 0), a.frexp().exponent - 1, a.abs().log()),
    "sinpi": lambda a: (math.pi * a).sin(),
    "cospi": lambda a: (math.pi * a).cos(),
    "tanpi": lambda a: torch.where(a % 1 == 0.5, (math.pi * a).sin() * INF, (math.pi * a).tan()),
    "saturate": lambda a: a.clamp(0, 1).nan_to_num(),
    "erfcx": special.erfcx,
    "erfcinv": lambda a: (1 - a).erfinv(),
    "normcdf": special.ndtr,
    "normcdfinv": lambda a: (2 * a - 1).erfinv() * 2**0.5,
    "min": torch.fmin,
    "max": torch.fmax,
    "min_nan": torch.minimum,
    "max_nan": torch.maximum,
    **{f"{name}u": unordered(getattr(torch, name)) for name in ("eq", "lt", "le", "gt", "ge")},
    "fma": lambda a, b, c: c.addcmul(a, b),
    "fma_relu": lambda a, b, c: c.addcmul(a, b).relu(),
    "fdim": lambda a, b: (a - b).relu(),
    "nextafter": lambda a, b: a.float().nextafter(b.float()),
    "norm3d": norm,
    "norm4d": norm,
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / norm(*sides)),
}
AT_POINTS = [
    ("tgamma", [(5.0, 24), (-0.5, -2 * math.pi**0.5), (0.0, INF), (-1.0, NAN)]),
    ("remainder", [(5.0, 2.0, 1), (7.0, 2.0, -1), (1.0, 0.0, NAN), (3.0, INF, 3)]),
    ("ilogb", [(10.0, 3), (-0.3, -2), (0.0, -(2**31)), (NAN, -(2**31)), (INF, 2**31)]),
    ("ldexp", [(3.0, 4, 48), (1.0, 2**30, INF), (0.0, 2**30, 0)]),
    ("scalbn", [(3.0, -1, 1.5)]),
    # Abramowitz and Stegun, chapter 9.
    ("j0", [(1.0, 0.76519769), (INF, 0)]),
    ("j1", [(1.0, 0.44005059)]),
    ("jn", [(2, 1.0, 0.11490348), (0, 1.0, 0.76519769)]),
    ("y0", [(1.0, 0.08825696), (0.0, -INF), (-1.0, NAN)]),
    ("y1", [(1.0, -0.78121282)]),
    ("yn", [(2, 1.0, -1.65068261)]),
    ("cyl_bessel_i0", [(1.0, 1.26606588), (-INF, INF)]),
    ("cyl_bessel_i1", [(1.0, 0.56515910), (-INF, -INF)]),
]
ON_INTEGERS = [
    ("popcount", torch.uint64, [(2**64 - 1, 64), (5, 2)]),
    ("clz", torch.int32, [(0, 32), (1, 31), (-1, 0)]),
    ("ffs", torch.int64, [(0, 0), (12, 3), (-(2**63), 64)]),
    ("brev", torch.uint32, [(1, 2**31), (0xF0, 0x0F000000)]),
    ("byte_perm", torch.uint32, [(0x33221100, 0x77665544, 0x7052, 0x77005522)]),
    ("mul_hi", torch.int64, [(2**62, 8, 2), (-1, 1, -1)]),
    ("mul_hi", torch.uint32, [(2**32 - 1, 2**32 - 1, 2**32 - 2)]),
    ("mul_i32_to_i64", torch.int32, [(-(2**31), 4, -(2**33))]),
    ("mul24", torch.int32, [(2**24 + 3, 5, 15), (2**24 - 1, 7, -7)]),
    ("hadd", torch.int32, [(2**31 - 1, 2**31 - 1, 2**31 - 1), (-1, 0, -1)]),
    ("rhadd", torch.int32, [(-1, 0, 0), (2, 5, 4)]),
    ("sad", torch.int32, [(-3, 4, 10, 17)]),
    ("min", torch.int64, [(2**62 + 1, 2**62, 2**62)]),
]


def test_every_function_is_checked_here():
    tested = {*ON_FLOATS, *(case[0] for case in AT_POINTS + ON_INTEGERS)}
    assert {name[5:] for name, record in OPS.items() if record.form == "simt.function"} == tested


@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_function_of_floats(name):
    values = torch.tensor([0.0, 0.25, -0.7, 0.5, 1.0, -1.5, 2.5, 3.3, -20.0, 1e-3, INF, -INF, NAN])
    if name in ("norm3d", "norm4d", "rhypot", "rnorm3d", "rnorm4d"):
        values = values[:-1]  # where C lets an infinity win over a NaN
    names = arguments(name)
    for dtype in (each for each in NAMES if each.is_floating_point):
        if NAMES[dtype] in [each.name for each in OPS[f"simt.{name}"].dtypes]:
            operands = [values.roll(3 * shift).to(dtype) for shift in range(names.count(",") + 1)]
            expected = ON_FLOATS[name](*(each.double() for each in operands)).to(dtype)
            got = each_thread(f"{name}({names})", dtype, *operands)
            torch.testing.assert_close(got, expected, rtol=2e-7, atol=1e-13, equal_nan=True)


@pytest.mark.parametrize(("name", "points"), AT_POINTS, ids=[name for name, _ in AT_POINTS])
def test_a_function_at_known_points(name, points):
    *operands, expected = map(torch.tensor, zip(*points, strict=True))
    got = each_thread(f"{name}({arguments(name)})", torch.float32, *operands)
    torch.testing.assert_close(got, expected.float(), equal_nan=True)


@pytest.mark.parametrize(("name", "dtype", "points"), ON_INTEGERS, ids=[case[0] for case in ON_INTEGERS])
def test_a_function_of_integers(name, dtype, points):
    *operands, expected = zip(*points, strict=True)
    operands = [torch.tensor(each, dtype=dtype) for each in operands]
    assert each_thread(f"{name}({arguments(name)})", torch.int64, *operands).tolist() == list(expected)


@pytest.mark.parametrize(
    ("source", "values", "target", "mode", "expected"),
    [
        (torch.float32, [-2.5, 2.7, 1e30, NAN], torch.int32, "NONE", [-2, 2, 2**31 - 1, 0]),
        (torch.float32, [-2.5, 0.5, 1.5], torch.int32, "RINT", [-2, 0, 2]),
        (torch.float16, [-2.5, 0.5], torch.int32, "ROUND", [-3, 1]),
        (torch.float32, [-1.0, 2.0**63, 1e30], torch.uint64, "RINT", [0, 2**63, 2**64 - 1]),
        (torch.float32, [1.0001, 1e9], torch.float16, "NONE", [1, INF]),
        (torch.float32, [1.0001], torch.float16, "ODD", [1 + 2**-10]),
        (torch.float32, [1.001, -1.001], torch.bfloat16, "FLOOR", [1, -1 - 2**-7]),
        (torch.int32, [2**24 + 1], torch.float32, "CEIL", [2**24 + 2]),
        (torch.uint64, [2**64 - 1, 3], torch.float32, "TRUNC", [2**64 - 2**40, 3]),
        (torch.int64, [2**32 + 5, -1], torch.uint32, "NONE", [5, 2**32 - 1]),
    ],
)
def test_a_cast(source, values, target, mode, expected):
    call = f"cast(a, pl.DT_{NAMES[target]}, mode=pl.RoundMode.CAST_{mode})"
    assert each_thread(call, target, torch.tensor(values, dtype=source)).tolist() == expected


def test_a_bitcast_keeps_every_bit():
    bits = torch.tensor([0x7FC00001, -(2**31), 0x3F800000], dtype=torch.int32)
    assert torch.equal(each_thread("bitcast(a, pl.DT_FP32)", torch.float32, bits).view(torch.int32), bits)


def test_a_literal_takes_the_other_operands_dtype_and_rounding_can_give_an_integer():
    assert each_thread("max(a, 0.1)", torch.float32, torch.zeros(1).half()) == torch.tensor(0.1).half()
    rounded = each_thread("round(a, dtype=pl.DT_INT64)", torch.int64, torch.tensor([-2.5, 1e30]))
    assert rounded.tolist() == [-3, 2**63 - 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.uint64])
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("warp_reduce_add(a)", [10] * 4),
        ("warp_reduce_max(a)", [4] * 4),
        ("warp_shfl_xor(a, 1)", [4, 1, 2, 3]),
    ],
)
def test_a_warp_op_keeps_its_dtype(call, expected, dtype):
    assert each_thread(call, dtype, torch.tensor([1, 4, 3, 2]).to(dtype)).tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_atomics_on_floats(dtype):
    body = "; ".join(
        f"pl.simt.atomic_{each}" for each in ("add(x[0], 0.5)", "add(x[1 + t % 2], 1)", "min(x[3], -2)")
    )
    source = f'@pl.jit(mode="simt")\ndef kernel(x: pl.Tensor[[4], pl.DT_{NAMES[dtype]}]):\n'
    x = torch.zeros(4, dtype=dtype)
    module(f"{source}    t = pl.simt.lane_id(); {body}").kernel[2, 9](x)
    assert x.tolist() == [9, 10, 8, -2]
