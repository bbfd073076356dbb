import numpy as np
import pytest
import torch

from pto_inductor.errors import DeadlockError, KernelWarning, PitchError, RaceError
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.numerics import encode
from tests.targets.sim.harness import OPERANDS, PRODUCT, cube_tiles, run, same, tile, whole

M, K, N = 64, 64, 64
STORE = "pl.store(out, acc, [0, 0])\n"


def operands(m=M, k=K, n=N, out=torch.float32):
    a, b = whole(m, k), whole(k, n)
    return {"a": a, "b": b, "out": torch.zeros(m, n, dtype=out)}, a.float() @ b.float()


def viewed_as(dtype, m, k, n):
    """The bytes `p` and `q` as the operands, since torch lacks some of their dtypes."""
    views = (("a", "p", [m, k]), ("b", "q", [k, n]))
    return "\n".join(
        f"{name} = pl.make_tensor({of}, {shape}, dtype=pl.DT_{dtype})" for name, of, shape in views
    )


def as_bits(values, dtype):
    bits = encode(values.float().numpy(), dtype)
    return torch.from_numpy(bits[:, 0::2] | bits[:, 1::2] << 4 if dtype.bits == 4 else bits)


@pytest.mark.parametrize("dtype", ["FP16", "BF16", "FP32", "INT8", "FP8E4M3FN", "FP8E5M2", "HF8"])
def test_every_input_dtype(dtype):
    args, expected = operands(32, 64, 96, out=torch.int32 if dtype == "INT8" else torch.float32)
    args |= {name: as_bits(args[name], DType[dtype]) for name in "ab"}
    body = viewed_as(dtype, 32, 64, 96)
    tiles = cube_tiles(32, 64, 96, dtype, "INT32" if dtype == "INT8" else "FP32")
    same(
        run({"p": args["a"], "q": args["b"], "out": args["out"]}, tiles, cube=body + PRODUCT + STORE),
        expected,
    )


@pytest.mark.parametrize("dtype", ["FP8E4M3FN", "FP4E2M1"])
def test_mx_scales_each_group_of_k(dtype):
    a, b = whole(32, 128).float(), whole(128, 64).float()
    a_powers, b_powers = torch.randint(-2, 3, (32, 4)), torch.randint(-2, 3, (4, 64))
    args = {
        "p": as_bits(a, DType[dtype]),
        "q": as_bits(b, DType[dtype]),
        "sa": (a_powers + 127).byte().view(32, 2, 2).view(torch.float8_e8m0fnu),
        "sb": (b_powers + 127).byte().view(2, 2, 64).mT.contiguous().view(torch.float8_e8m0fnu),
        "out": torch.zeros(32, 64),
    }
    tiles = cube_tiles(32, 128, 64, dtype) | {
        "sa1": tile((32, 4), "FP8E8M0", "Mat", layout="pl.ZZ"),
        "sb1": tile((4, 64), "FP8E8M0", "Mat", layout="pl.NN"),
        "sa0": tile((32, 4), "FP8E8M0", "ScaleLeft"),
        "sb0": tile((4, 64), "FP8E8M0", "ScaleRight"),
    }
    body = viewed_as(dtype, 32, 128, 64)
    body += (
        OPERANDS
        + "pl.load(sa1, sa, [0, 0, 0])\npl.load(sb1, sb, [0, 0, 0])\npl.move(sa0, sa1)\npl.move(sb0, sb1)\n"
    )
    body += "pl.matmul_mx(acc, left, right, sa0, sb0)\npl.system.bar_m()\n"
    body += "pl.matmul_mx_acc(acc, acc, left, right, sa0, sb0)\n" + STORE
    expected = (a * 2.0 ** a_powers.repeat_interleave(32, 1)) @ (b * 2.0 ** b_powers.repeat_interleave(32, 0))
    same(run(args, tiles, cube=body), 2 * expected)


def test_a_transposed_load_a_bias_and_a_split_k():
    args, expected = operands()
    args |= {"a": args["a"].T.contiguous(), "bias": whole(1, N)}
    tiles = cube_tiles(M, 32, N) | {
        "a1": tile((M, K), "FP16", "Mat", layout="pl.ZN"),
        "b1": tile((K, N), "FP16", "Mat"),
        "bias1": tile((1, N), "FP16", "Mat"),
        "bias0": tile((1, N), "FP32", "Bias"),
    }
    body = """
    pl.load(a1, a, [0, 0], order=[1, 0])
    pl.load(b1, b, [0, 0])
    pl.load(bias1, bias, [0, 0])
    pl.move(bias0, bias1)
    for k in pl.range(0, 64, 32):
        pl.move(left, a1, [0, k])
        pl.move(right, b1, [k, 0])
        if k == 0:
            pl.matmul(acc, left, right, bias0, phase=pl.AccPhase.Partial)
        else:
            pl.matmul_acc(acc, acc, left, right, phase=pl.AccPhase.Final)
    pl.store(out, acc, [0, 0], phase=pl.STPhase.Final)
    """
    same(run(args, tiles, cube=body), expected + args["bias"])


def tail(m, k, n):
    shapes = {"a1": [m, k], "left": [m, k], "b1": [k, n], "right": [k, n], "acc": [m, n]}
    return (
        "".join(f"pl.set_validshape({name}, {shape})\n" for name, shape in shapes.items()) + PRODUCT + STORE
    )


@pytest.mark.parametrize("sizes", [(1, 1, 1), (17, 64, 64), (64, 33, 64), (40, 50, 23)])
def test_tails_with_compact_tiles(sizes):
    args, expected = operands(*sizes)
    same(run(args, cube_tiles(M, K, N, compact=1), cube=tail(*sizes)), expected)


def test_a_move_may_take_loaded_data_from_beyond_a_valid_shape_that_has_shrunk():
    args, _ = operands(60, 64, N)
    tiles = cube_tiles(M, 32, N) | {"a1": tile((M, K), "FP16", "Mat")}
    body = """
    pl.set_validshape(a1, [60, 64])
    pl.load(a1, a, [0, 0])
    pl.load(b1, b, [0, 0])
    pl.set_validshape(a1, [60, 32])
    pl.move(left, a1, [0, 32])
    pl.move(right, b1)
    pl.matmul(acc, left, right)
    pl.set_validshape(acc, [60, 64])
    pl.store(out, acc, [0, 0])
    """
    same(run(args, tiles, cube=body), args["a"][:, 32:].float() @ args["b"][:32].float())


def test_a_tail_without_compact_scrambles_and_is_reported(monkeypatch):
    args, expected = operands(17, 64, 64)
    assert torch.equal(run(args, cube_tiles(M, K, N), cube=tail(17, 64, 64)), expected)
    monkeypatch.setenv("PTO_LANGUAGE", "snapshot")
    with pytest.raises(
        PitchError, match=r"matmul reads `left\w*` with 32 (?s:.*)move wrote it with 64(?s:.*)compact=1"
    ):
        run(args, cube_tiles(M, K, N), cube=tail(17, 64, 64))
    assert not torch.equal(run(args, cube_tiles(M, K, N), cube=tail(17, 64, 64), check=False), expected)


def test_a_compact_accumulator_that_shrinks_before_its_store_is_reported():
    args, expected = operands()
    body = PRODUCT + "pl.set_validshape(acc, [17, 64])\n" + STORE
    with pytest.raises(PitchError, match="declare the tile with compact=0"):
        run(args, cube_tiles(M, K, N), cube=body)
    assert torch.equal(run(args, cube_tiles(M, K, N, compact=0), cube=body)[:17], expected[:17])


@pytest.mark.parametrize(
    ("options", "dtype", "finish"),
    [
        ("relu_pre_mode=pl.ReluPreMode.NormalRelu", torch.bfloat16, torch.relu),
        ("scale=2.5", torch.int8, lambda x: (2.5 * x).round().clamp(-128, 127)),
        ("scale=0.25", torch.float16, lambda x: x / 4),
    ],
)
def test_the_way_out_of_the_accumulator(options, dtype, finish):
    args, expected = operands(out=dtype)
    same(
        run(args, cube_tiles(M, K, N), cube=PRODUCT + f"pl.store(out, acc, [0, 0], {options})"),
        finish(expected),
    )


def test_a_scale_for_each_column():
    args, expected = operands(out=torch.int8)
    factors = 2.0 ** torch.randint(-2, 2, (1, N))
    args["words"] = factors.view(torch.int32).long() | 1 << 46
    tiles = cube_tiles(M, K, N) | {
        "w1": tile((1, N), "INT64", "Mat", layout="pl.ND"),
        "w0": tile((1, N), "INT64", "Scaling"),
    }
    body = "pl.load(w1, words, [0, 0])\npl.move(w0, w1)\npl.system.bar_fix()\n"
    body += "pl.store(out, acc, [0, 0], scale=w0)"
    same(run(args, tiles, cube=PRODUCT + body), (expected * factors).round().clamp(-128, 127))


def test_nz_tensors():
    def fractal(x, width):
        return x.view(len(x), -1, width).transpose(0, 1).contiguous().view(x.shape)

    args, expected = operands()
    args["a"] = fractal(args["a"], 16)
    types = {"a": "pl.Tensor[[64, 64], pl.DT_FP16, pl.NZ]", "out": "pl.Tensor[[64, 64], pl.DT_FP32, pl.NZ]"}
    same(run(args, cube_tiles(M, K, N), cube=PRODUCT + STORE, types=types), fractal(expected, 8))


@pytest.mark.parametrize(
    ("mode", "sizes", "parts"),
    [
        ("SingleModeVec1", (64, 64), [None, np.s_[:, :]]),
        ("DualModeSplitM", (37, 64), [np.s_[:19], np.s_[19:]]),
        ("DualModeSplitN", (64, 40), [np.s_[:, :32], np.s_[:, 32:]]),
    ],
)
def test_a_split_halves_the_valid_extent(mode, sizes, parts):
    args, expected = operands(sizes[0], K, sizes[1])
    args["out"] = torch.zeros(2, 64, 64)
    cube = (
        tail(sizes[0], K, sizes[1]).removesuffix(STORE)
        + f"pl.move(ub, acc, acc_to_vec_mode=pl.AccToVecMode.{mode})\n"
    )
    vector = "pl.system.wait_cross_core(pipe=Pipe.MTE3, event_id=0)\n"
    wanted = torch.zeros(2, 64, 64)
    for core, part in enumerate(parts):
        if part is not None:
            rows, columns = expected[part].shape
            wanted[core, :rows, :columns] = expected[part]
            vector += f"if pl.get_subblock_idx() == {core}:\n    pl.set_validshape(ub, {[rows, columns]})\n"
            vector += f"    pl.store(out, ub, [{core}, 0, 0])\n"
    tiles = cube_tiles(M, K, N, compact=1) | {"ub": tile((64, 64))}
    same(
        run(args, tiles, cube=cube + "pl.system.set_cross_core(pipe=Pipe.FIX, event_id=0)", vector=vector),
        wanted,
    )


@pytest.mark.parametrize("layout", ["NZ", "ZN"])
def test_both_vector_cores_insert_into_l1(layout):
    args, expected = operands()
    args["a"] = args["a"].T.contiguous() if layout == "ZN" else args["a"]
    tiles = cube_tiles(M, K, N) | {
        "a1": tile((M, K), "FP16", "Mat", layout=f"pl.{layout}"),
        "nd": tile((32, K), "FP16"),
        "nz": tile((32, K), "FP16", layout="pl.NZ"),
    }
    vector = """
    row = 32 * pl.get_subblock_idx()
    pl.load(nd, a, [row, 0])
    pl.move(nz, nd)
    pl.insert(a1, nz, [row, 0])
    pl.system.set_cross_core(pipe=Pipe.MTE3, event_id=0)
    """
    cube = (
        PRODUCT.replace("pl.load(a1, a, [0, 0])", "pl.system.wait_cross_core(pipe=Pipe.MTE1, event_id=0)")
        + STORE
    )
    same(run(args, tiles, cube=cube, vector=vector), expected)


@pytest.mark.parametrize(
    ("matmul", "store", "error", "message"),
    [
        ("pl.AccPhase.Partial", "pl.STPhase.Final", DeadlockError, "AccPhase.Final"),
        ("pl.AccPhase.Final", "pl.STPhase.Partial", DeadlockError, "STPhase.Final"),
        ("pl.AccPhase.Final", "None", RaceError, "L0C"),
    ],
)
def test_a_misused_unit_flag(matmul, store, error, message):
    once = f"pl.matmul(acc, left, right, phase={matmul})\n"
    once += f"pl.store(out, acc, [0, 0], phase={store})\npl.system.bar_fix()\n"
    with pytest.raises(error, match=message):
        run(operands()[0], cube_tiles(M, K, N), cube=OPERANDS + 2 * once)


def test_small_matmuls_into_one_accumulator_want_a_barrier():
    args, expected = operands(32, 32, 32)
    with pytest.warns(KernelWarning, match=r"possible race(?s:.*)bar_m"):
        run(args, cube_tiles(32, 32, 32), cube=PRODUCT + "pl.matmul_acc(acc, acc, left, right)\n" + STORE)
    same(args["out"], 2 * expected)
