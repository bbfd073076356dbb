import pytest
import torch

from pto_inductor.errors import KernelError
from tests.targets.sim.harness import apply, run, same, tile, whole

SHAPE = (8, 32)
FLOATS = {
    "add(z, x, y)": lambda x, y, z: x + y,
    "sub(z, x, 1.5)": lambda x, y, z: x - 1.5,
    "mul(z, x, y)": lambda x, y, z: x * y,
    "muls(z, x, 2)": lambda x, y, z: x * 2,
    "div(z, x, y)": lambda x, y, z: x / y,
    "maximum(z, x, y)": lambda x, y, z: x.maximum(y),
    "minimum(z, x, 0.5)": lambda x, y, z: x.clamp(max=0.5),
    "neg(z, x)": lambda x, y, z: -x,
    "abs(z, x)": lambda x, y, z: x.abs(),
    "exp(z, x)": lambda x, y, z: x.exp(),
    "log(z, x)": lambda x, y, z: x.log(),
    "sqrt(z, x)": lambda x, y, z: x.sqrt(),
    "rsqrt(z, x)": lambda x, y, z: x.rsqrt(),
    "recip(z, x)": lambda x, y, z: 1 / x,
    "relu(z, x)": lambda x, y, z: x.relu(),
    "expands(z, 3)": lambda x, y, z: torch.full_like(x, 3),
    "move(z, x)": lambda x, y, z: x,
    "add_relu(z, x, y)": lambda x, y, z: (x + y).relu(),
    "sub_relu(z, x, y)": lambda x, y, z: (x - y).relu(),
    "addc(z, x, y, y)": lambda x, y, z: x + y + y,
    "mul_add_dst(z, x, y)": lambda x, y, z: x * y + z,
    "fused_mul_add(z, x, y)": lambda x, y, z: x * z + y,
    "fused_mul_add_relu(z, x, y)": lambda x, y, z: (x * z + y).relu(),
    "axpy(z, x, 2.0)": lambda x, y, z: z + 2 * x,
}
INTEGERS = {
    "and_(z, x, y)": lambda x, y: x & y,
    "xor(z, x, y, tmp)": lambda x, y: x ^ y,
    "shl(z, x, y)": lambda x, y: x << y,
    "shr(z, x, y)": lambda x, y: x >> y,
    "div(z, x, y)": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "mul(z, x, 1000)": lambda x, y: x * 1000,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("call", FLOATS)
@pytest.mark.filterwarnings("ignore:later PyPTO does not have pl.addc")
def test_float_ops(call, dtype):
    x, y, z = torch.randn(3, *SHAPE).to(dtype)
    torch.testing.assert_close(apply(f"pl.{call}", z, x=x, y=y), FLOATS[call](x, y, z), equal_nan=True)


@pytest.mark.parametrize("call", INTEGERS)
def test_integer_ops_truncate_and_wrap(call):
    x, y = torch.randint(-900, 900, SHAPE, dtype=torch.int16), torch.randint(1, 9, SHAPE, dtype=torch.int16)
    same(apply(f"pl.{call}", x, {"tmp": tile(SHAPE, "INT16")}, x=x, y=y), INTEGERS[call](x, y))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("add_relu_cast", lambda x, y: (x + y).relu()),
        ("sub_relu_cast", lambda x, y: (x - y).relu()),
        ("mul_cast", torch.mul),
    ],
)
def test_compound_casts(name, expected):
    x, y = whole(2, *SHAPE, dtype=torch.float32)
    same(apply(f"pl.{name}(z, x, y, target_type=pl.DT_FP16)", x.half(), x=x, y=y), expected(x, y))


def test_a_compound_op_overwrites_its_left_operand():
    x, y = torch.randn(2, *SHAPE)
    same(apply("pl.add_relu(z, x, y)\npl.move(z, x)", x, x=x, y=y), x + y)


def test_cast_rounds_ties_away_and_saturates():
    x = torch.tensor([[2049, -2049, 2051, 1e9, -torch.inf, torch.nan, 0.25, 1] * 2])
    same(
        apply("pl.cast(z, x)", x.half(), x=x)[0, :8],
        torch.tensor([2050, -2050, 2052, 65504, -65504, 0, 0.25, 1]),
    )
    assert apply("pl.cast(z, x, mode=pl.RoundMode.CAST_RINT)", x.half(), x=x)[0, :3].tolist() == [
        2048,
        -2048,
        2052,
    ]


def test_only_the_destinations_valid_region_is_written():
    x, z = torch.randn(2, *SHAPE)
    expected = z.clone()
    expected[:3, :5] = -x[:3, :5]
    same(apply("pl.set_validshape(z, [3, 5])\npl.neg(z, x)\npl.set_validshape(z, [8, 32])", z, x=x), expected)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_compare_and_select(name):
    x, y = whole(2, *SHAPE, dtype=torch.float32)
    tiles = {"mask": tile(SHAPE, "UINT8"), "tmp": tile(SHAPE)}
    got = apply(f"pl.{name}(mask, x, y)\npl.select(z, mask, x, 9.0, tmp)", x, tiles, x=x, y=y)
    same(got, torch.where(getattr(x, name)(y), x, 9))


def test_a_mask_has_one_bit_per_element():
    x = torch.zeros(SHAPE)
    x[:, [0, 9]] = 1
    mask = apply("pl.gt(z, x, 0.0)", torch.full(SHAPE, 7, dtype=torch.uint8), x=x)
    assert mask[5, :5].tolist() == [1, 2, 0, 0, 7]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("name", "reduce"),
    [
        ("sum", torch.sum),
        ("maximum", torch.amax),
        ("minimum", torch.amin),
        ("argmax", torch.argmax),
        ("argmin", torch.argmin),
    ],
)
def test_reductions_use_the_valid_region_and_dim_0_is_the_last_axis(name, reduce, dim):
    x = torch.randperm(256).view(SHAPE).float()
    dtype = torch.int32 if "arg" in name else torch.float32
    z = torch.zeros(1, 32 if dim else 8, dtype=dtype)
    tiles = {
        "tmp": tile(SHAPE),
        "column": tile((8, 1), "INT32" if "arg" in name else "FP32", at=1024, mutex=1, layout="pl.DN"),
    }
    got = apply(
        f"pl.set_validshape(x, [5, 20])\npl.{name}({'z' if dim else 'column'}, x, tmp, dim={dim})",
        z,
        tiles,
        x=x,
    )
    expected = reduce(x[:5, :20], dim=1 - dim)
    same(got[0, : len(expected)], expected)


def test_a_half_column_sum_accumulates_in_half():
    x = torch.ones(16, 16, dtype=torch.float16)
    x[0] = 2048
    assert apply("pl.sum(z, x, x, dim=1)", x[:1], x=x)[0, 0] == 2048


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("name", "combine"),
    [
        ("sub", torch.sub),
        ("mul", torch.mul),
        ("div", torch.div),
        ("max", torch.maximum),
        ("min", torch.minimum),
    ],
)
def test_broadcasts(name, combine, dim):
    x, v = torch.randn(SHAPE), torch.randn((1, 32) if dim else (8, 1))
    tiles = {} if dim else {"v": tile((8, 1), layout="pl.DN")}
    same(apply(f"pl.expand_{name}(z, x, v, dim={dim})", x, tiles, x=x, v=v), combine(x, v))


@pytest.mark.parametrize(("pad", "value"), [("zero", 0), ("min", -torch.inf), ("max", torch.inf)])
def test_fillpad(pad, value):
    x = torch.randn(SHAPE)
    got = apply(
        "pl.set_validshape(x, [3, 5])\npl.fillpad(z, x)", x, {"z": tile(SHAPE, pad=f"pl.TilePad.{pad}")}, x=x
    )
    same(got, torch.nn.functional.pad(x[:3, :5], (0, 27, 0, 5), value=value))


def test_transpose_and_fill_index():
    x = torch.randn(SHAPE)
    same(apply("pl.transpose(z, x)", torch.zeros(32, 8), x=x), x.T)
    same(apply("pl.fill_index(z, -3)", torch.zeros(1, 16, dtype=torch.int32))[0], torch.arange(-3, 13))


@pytest.mark.parametrize(
    ("name", "combine"),
    [("add", torch.add), ("mul", torch.mul), ("max", torch.maximum), ("min", torch.minimum)],
)
def test_partial_ops_copy_where_one_source_is_valid(name, combine):
    x, y = torch.randn(2, *SHAPE)
    got = apply(f"pl.set_validshape(y, [3, 32])\npl.part{name}(z, x, y)", x, x=x, y=y)
    same(got, torch.cat([combine(x, y)[:3], x[3:]]))


def test_quant_and_dequant():
    x, scale, offset = 50 * torch.randn(SHAPE), torch.rand(8, 1) + 1, torch.full((8, 1), 100.0)
    tiles = {name: tile((8, 1), layout="pl.DN") for name in ("scale", "offset")}
    inputs = {"scale": scale, "offset": offset}
    signed = apply("pl.quant(z, x, scale)", x.to(torch.int8), tiles, x=x, **inputs)
    same(signed, (x * scale).round().clamp(-128, 127))
    got = apply(
        "pl.quant(z, x, scale, mode=pl.QuantMode.ASYM, offset=offset)", x.byte(), tiles, x=x, **inputs
    )
    same(got, ((x * scale).round() + 100).clamp(0, 255))
    same(apply("pl.dequant(z, x, scale, offset)", x, tiles, x=signed, **inputs), (signed - offset) * scale)


def test_elements_and_views():
    x = torch.randn(SHAPE)
    expected = x.clone()
    expected[1, 2], expected[4:6, 8:16] = x[3, 4] + 1, -x[0:2, 0:8]
    same(apply("z[1, 2] = x[3, 4] + 1.0\npl.neg(z[4:6, 8:16], x[0:2, 0:8])", x, x=x), expected)


@pytest.mark.filterwarnings("ignore:this result depends")
def test_the_snapshots_run_time_integers_follow_c(monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", "snapshot")
    body = """
    out[0] = n // 2
    out[1] = n % 2
    out[2] = n * 4611686018427387904
    for i in pl.range(0, 1):
        out[3] = 1 if i - 1 < 0 else 0
    """
    assert run({"out": torch.ones(4, dtype=torch.int64), "n": -3}, vector=body).tolist() == [-1, -1, 2**62, 0]
    with pytest.raises(KernelError, match=r"division by zero(?s:.*)7 // n"):
        run({"out": torch.ones(4, dtype=torch.int64), "n": 0}, vector="out[0] = 7 // n")
