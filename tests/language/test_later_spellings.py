"""What later PyPTO has added. Each kernel runs on `sim`, on `cpu`, and from its printed source."""

import math

import pytest
import torch

import pto_inductor.language as pl
from pto_inductor.errors import BoundsError, KernelError, KernelWarning, LaunchError
from pto_inductor.ir.printer import to_source
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.language.support import integers, kernel, module

GROUP = """
def group(rows, columns, dtype=pl.DT_FP32, space=Space.Vec, depth=1, layout=None):
    type_ = pl.TileType(shape=[rows, columns], dtype=dtype, target_memory=space, layout=layout)
    return pl.make_tile_group(type=type_, mutex_ids="auto", depth=depth)
"""


def tensors(**dtypes):
    """Parameters of any size. A pair gives the rank as well."""
    pairs = {name: each if isinstance(each, tuple) else (each, 2) for name, each in dtypes.items()}
    return ", ".join(
        f"{name}: pl.Tensor[[{', '.join(['pl.DYNAMIC'] * rank)}], pl.DT_{dtype}]"
        for name, (dtype, rank) in pairs.items()
    )


@pytest.fixture(params=["sim", "cpu", "printed"])
def build(request):
    def build(body, *args, before="", **kwargs):
        target = "cpu" if request.param == "cpu" else "sim"
        written = kernel(body, *args, before=GROUP + before, target=target, **kwargs)
        if request.param == "printed":
            return load_module(to_source(written.parse()), Settings("sim")).kernel
        return written

    return build


def small(*shape, dtype=torch.float16):
    """Whole numbers, whose products are exact."""
    return torch.randint(-3, 4, shape).to(dtype)


def test_automatic_mutex_ids_avoid_the_listed_ones_and_those_locked_by_hand():
    body = """
    first = pl.make_tile_group(type=kind(), addrs=0, mutex_ids="auto", depth=2)
    second = pl.make_tile_group(type=kind(), addrs=4096, mutex_ids=[1, 2])
    pl.system.mutex_lock(pipe=pl.PipeType.V, mutex_id=0)
    pl.add(first.next(), second.next(), second.next())
    pl.system.mutex_unlock(pipe=pl.PipeType.V, mutex_id=0)
    """
    first, _ = kernel(body).parse().groups
    assert [slot.mutex_ids for slot in first.slots] == [(3,), (4,)]


def test_reinterpret_sees_the_same_bytes_and_shares_a_groups_turn(build):
    body = """
    floats = group(8, 64, pl.DT_FP32, Space.Vec, 2)
    words = pl.reinterpret(floats, dtype=pl.DT_INT32, shape=[16, 32])
    for i in pl.range(3):
        pl.load(floats.next(), x, [8 * i, 0])
        pl.store(out, words.current(), [16 * i, 0])
    """
    x, out = torch.randn(24, 64), torch.zeros(48, 32, dtype=torch.int32)
    build(body, tensors(x="FP32", out="INT32"))[None, 1](x, out)
    assert torch.equal(out, x.view(torch.int32).view(48, 32))


CUBE = """
a1 = group({}, {}, pl.DT_FP16, Space.Mat).next()
b1 = group({}, {}, pl.DT_FP16, Space.Mat).next()
acc = group({rows}, 64, pl.DT_FP32, Space.Acc).next()
pl.load(a1, a, [0, 0])
pl.load(b1, b, [0, 0])
"""
LOADED = CUBE.format(32, 64, 64, 64, rows=32)
PRODUCT = tensors(a="FP16", b="FP16", out="FP32")


@pytest.mark.parametrize(
    ("options", "depth", "width"),
    [("", 80, 64), ("splitk=32", 32, 64), ("splitn=48", 80, 48), ("trans_a=True, trans_b=True", 80, 64)],
)
def test_gemm(build, options, depth, width):
    a, b, out = small(64, 80), small(80, 64), torch.zeros(64, 64)
    factors = [each.T.contiguous() if "trans" in options else each for each in (a, b)]
    body = f"""
left = group(64, {depth}, pl.DT_FP16, Space.Left, 2)
right = group({depth}, {width}, pl.DT_FP16, Space.Right, 2)
pl.gemm(acc, a1, b1, l0a=left, l0b=right, {options})
pl.gemm(acc, a1, b1, l0a=left, l0b=right, init=False, {options})
pl.store(out, acc, [0, 0])
"""
    start = CUBE.format(*factors[0].shape, *factors[1].shape, rows=64)
    build(start + body, PRODUCT, section="cube")[None, 1](*factors, out)
    assert torch.equal(out, 2 * a.float() @ b.float())


L0 = "l0a=group(32, 64, pl.DT_FP16, Space.Left), l0b=group(64, 64, pl.DT_FP16, Space.Right)"


def test_gemm_narrows_to_a_run_time_size(build):
    body = f"pl.gemm(acc, a1, b1, {L0}, m=rows, k=32)\npl.store(out, acc, [0, 0])"
    a, b, out = small(32, 64), small(64, 64), torch.zeros(32, 64)
    narrow = build(LOADED + body, f"{PRODUCT}, rows: pl.DT_INT64", section="cube")
    narrow[None, 1](a, b, out, 13)
    assert torch.equal(out[:13], a[:13, :32].float() @ b[:32].float()) and not out[13:].any()


def test_gemm_mx(build):
    body = """
    a1 = group(32, 64, pl.DT_FP8E4M3FN, Space.Mat).next()
    b1 = group(64, 32, pl.DT_FP8E4M3FN, Space.Mat).next()
    sa1 = group(32, 2, pl.DT_FP8E8M0, Space.Mat, 1, pl.ZZ).next()
    sb1 = group(2, 32, pl.DT_FP8E8M0, Space.Mat, 1, pl.NN).next()
    left, right = group(32, 64, pl.DT_FP8E4M3FN, Space.Left), group(64, 32, pl.DT_FP8E4M3FN, Space.Right)
    sa0 = pl.make_tile_group(type=kind(32, 2, pl.DT_FP8E8M0, Space.ScaleLeft), addrs=0, mutex_ids=[20])
    sb0 = pl.make_tile_group(type=kind(2, 32, pl.DT_FP8E8M0, Space.ScaleRight), addrs=0, mutex_ids=[21])
    acc = group(32, 32, pl.DT_FP32, Space.Acc).next()
    pl.load(a1, a, [0, 0])
    pl.load(b1, b, [0, 0])
    pl.load(sa1, sa, [0, 0, 0], order=[0, 1])
    pl.load(sb1, sb, [0, 0, 0], order=[0, 1])
    pl.gemm_mx(acc, a1, b1, sa1, sb1, l0a=left, l0b=right, scale_a=sa0, scale_b=sb0)
    pl.store(out, acc, [0, 0])
    """
    scales = "sa: pl.Tensor[[32, 1, 2], pl.DT_FP8E8M0], sb: pl.Tensor[[1, 32, 2], pl.DT_FP8E8M0]"
    params = f"{tensors(a='FP8E4M3FN', b='FP8E4M3FN', out='FP32')}, {scales}"
    a, b = (small(*shape, dtype=torch.float8_e4m3fn) for shape in ((32, 64), (64, 32)))
    sa, sb = (
        torch.full(shape, value).to(torch.float8_e8m0fnu)
        for shape, value in (((32, 1, 2), 2.0), ((1, 32, 2), 4.0))
    )
    out = torch.zeros(32, 32)
    build(body, params, section="cube")[None, 1](a, b, out, sa, sb)
    assert torch.equal(out, 8 * a.float() @ b.float())


def test_a_product_goes_back_to_l1_and_a_slice_of_that_is_a_factor(build):
    body = f"""
pl.gemm(acc, a1, b1, {L0})
again = group(32, 64, pl.DT_FP16, Space.Mat).next()
pl.move(again, acc, relu_pre_mode=pl.ReluPreMode.NormalRelu)
left = group(32, 32, pl.DT_FP16, Space.Left).next()
right = group(32, 64, pl.DT_FP16, Space.Right).next()
pl.move(left, again[:, 32:], [0, 0])
pl.move(right, b1[16:48, :], [0, 0])
pl.matmul(acc, left, right)
pl.store(out, acc, [0, 0])
"""
    a, b, out = small(32, 64), small(64, 64), torch.zeros(32, 64)
    build(LOADED + body, PRODUCT, section="cube")[None, 1](a, b, out)
    assert torch.equal(out, (a.float() @ b.float()).relu()[:, 32:] @ b[16:48].float())


@pytest.mark.parametrize(("name", "dtype"), [("UINT8", torch.uint8), ("BF16", torch.bfloat16)])
def test_a_scaled_store_to_the_new_dtypes(build, name, dtype):
    body = f"pl.gemm(acc, a1, b1, {L0})\npl.store(out, acc, [0, 0], scale=4.0)"
    a, b, out = small(32, 64), small(64, 64), torch.zeros(32, 64, dtype=dtype)
    params = tensors(a="FP16", b="FP16", out=name)
    build(LOADED + body, params, section="cube")[None, 1](a, b, out)
    exact = 4 * a.float() @ b.float()
    assert torch.equal(out, (exact.clamp(0, 255) if name == "UINT8" else exact).to(dtype))


@pytest.mark.parametrize(("ties", "expected"), [("NEAREST_EVEN", 1.0), ("NEAREST_AWAY", 1 + 2**-10)])
def test_hf32_rounds_the_factors_while_it_is_on(build, ties, expected):
    body = f"""
    x1, y1 = group(16, 16, pl.DT_FP32, Space.Mat).next(), group(16, 16, pl.DT_FP32, Space.Mat).next()
    left, right = group(16, 16, pl.DT_FP32, Space.Left), group(16, 16, pl.DT_FP32, Space.Right)
    acc = group(16, 16, pl.DT_FP32, Space.Acc).next()
    pl.load(x1, x, [0, 0])
    pl.load(y1, y, [0, 0])
    pl.system.enable_hf32()
    pl.system.set_hf32_round_mode(pl.HF32RoundMode.{ties})
    for i in pl.range(2):
        pl.gemm(acc, x1, y1, l0a=left, l0b=right)
        pl.store(out, acc, [16 * i, 0])
        pl.system.disable_hf32()
    """
    x, out = torch.full((16, 16), 1 + 2**-11), torch.zeros(32, 16)
    build(body, tensors(x="FP32", y="FP32", out="FP32"), section="cube")[None, 1](x, torch.eye(16), out)
    assert (out[0, 0].item(), out[16, 0].item()) == (expected, 1 + 2**-11)


def test_an_order_of_three_axes_merges_the_outer_two(build):
    body = LOADED.replace("a, [0, 0]", "a, [2, 1, 0, 0], order=[0, 2, 3]")
    body += f"pl.gemm(acc, a1, b1, {L0})\npl.store(out, acc, [0, 0])"
    a, b, out = small(10, 3, 4, 64), small(64, 64), torch.zeros(32, 64)
    build(body, tensors(a=("FP16", 4), b="FP16", out="FP32"), section="cube")[None, 1](a, b, out)
    assert torch.equal(out, a[2:, 1].reshape(32, 64).float() @ b.float())


def test_a_tensor_is_read_in_two_orders(build):
    body = """
    tiles = group(8, 16, pl.DT_FP32, Space.Vec, 2)
    pl.load(tiles[0], x, [1, 0, 0], order=[1, 2])
    pl.load(tiles[1], x, [0, 2, 0], order=[0, 2])
    pl.add(tiles[0], tiles[0], tiles[1])
    pl.store(out, tiles[0], [0, 0])
    """
    x, out = torch.randn(8, 8, 16), torch.zeros(8, 16)
    build(body, tensors(x=("FP32", 3), out="FP32"))[None, 1](x, out)
    assert torch.equal(out, x[1] + x[:, 2])


@pytest.mark.parametrize(("n", "expected"), [(0, [9, 9, 0]), (4, [3, 2, 1])])
def test_a_name_that_is_set_before_it_counts_keeps_the_last_count(build, n, expected):
    body = """
    i, j = 9, 9
    for i in pl.range(n):
        for j in pl.range(5):
            if j == 2:
                break
    k, turns = 0, 0
    while k < n:
        for k in pl.range(n + 1):
            pass
        turns += 1
    out[0], out[1], out[2] = i, j, turns
    """
    assert integers(build(body), n)[:3] == expected


def test_a_ring_in_global_memory_passes_tasks_between_the_stages(build):
    before = """
@pl.pipeline.stage
def multiply(i, a, b, ring, a1, b1, acc, left, right):
    pl.load(a1, a, [32 * i, 0])
    pl.load(b1, b, [0, 0])
    pl.gemm(acc, a1, b1, l0a=left, l0b=right)
    pl.store(ring, acc, [0, 0])

@pl.pipeline.stage
def negate(i, ring, out, tile):
    half = 16 * pl.get_subblock_idx()
    pl.load(tile, ring, [half, 0])
    pl.neg(tile, tile)
    pl.store(out, tile, [32 * i + half, 0])
"""
    body = """
    ring = pl.make_tensor(work, [32, 64], depth=2, fwd_ids=[0, 1], bwd_ids=[2, 3])
    a1, b1 = group(32, 64, pl.DT_FP16, Space.Mat), group(64, 64, pl.DT_FP16, Space.Mat)
    left, right = group(32, 64, pl.DT_FP16, Space.Left), group(64, 64, pl.DT_FP16, Space.Right)
    acc, tiles = group(32, 64, pl.DT_FP32, Space.Acc), group(16, 64)
    for i in pl.range(5):
        with pl.section_cube():
            multiply(i, a, b, ring, a1[0], b1[0], acc[0], left, right)
        with pl.section_vector():
            negate(i, ring, out, tiles[0])
    """
    options = "pipeline=pl.pipeline.PipelineConfig(preload=1)"
    staged = build(body, f"{PRODUCT}, work: pl.Ptr[pl.DT_FP32]", before=before, section=None, options=options)
    a, b, out, work = small(160, 64), small(64, 64), torch.zeros(160, 64), torch.zeros(64, 64)
    staged[None, 1](a, b, out, work)
    assert torch.equal(out, -a.float() @ b.float())
    assert torch.equal(work, -torch.cat([out[128:], out[96:128]]))


def test_init_output_fills_a_range_longer_than_its_tile(build):
    out = torch.zeros(3, 2000)
    fill = build(
        "pl.init_output(out, offset=5, size=n, value=-1.5)", f"{tensors(out='FP32')}, n: pl.DT_INT64"
    )
    fill[None, 1](out, 4500)
    assert out.flatten().tolist() == [0] * 5 + [-1.5] * 4500 + [0] * 1495


def test_a_tensor_view_with_cache_hints_and_directions(build):
    body = """
    tile = group(8, 16).next()
    part = pl.tensor_view(x, [4, 8], [8, 16])
    pl.load(tile, part, [0, 0], l2_cache_mode=pl.TLoadL2Hint.NotAllocKeep)
    pl.store(out, tile, [0, 0], l2_cache_mode=pl.TStoreL2Hint.NormalFirstVictim)
    """
    params = "x: pl.Tensor[[16, 32], pl.DT_FP32, pl.Input], out: pl.Tensor[[8, 16], pl.DT_FP32, pl.Output]"
    x, out = torch.randn(16, 32), torch.zeros(8, 16)
    build(body, params)[None, 1](x, out)
    assert torch.equal(out, x[4:12, 8:24])


def test_atomics_from_several_cores_give_each_a_ticket_of_its_own(build):
    body = """
    ticket = pl.atomic_add(shared, 0, 1)
    pl.atomic_max(shared, 1, 10 * ticket)
    pl.atomic_or(shared, 2, 1 << ticket)
    pl.atomic_cas(shared, 3, 0, 7)
    pl.atomic_store(shared, 4 + ticket, pl.atomic_load(shared, 3))
    """
    shared = torch.zeros(8, dtype=torch.int32)
    build(body, tensors(shared=("INT32", 1)))[None, 4](shared)
    assert shared.tolist() == [4, 30, 15, 7, 7, 7, 7, 7]


LISTS = """
tile = group(1, 64).next()
for i in pl.range(n):
    width = pl.dynamic_input_dim(sources, i, 1)
    pl.set_validshape(tile, [1, width])
    pl.load(tile, pl.make_tensor(pl.dynamic_input_ptr(sources, i), [1, width]), [0, 0])
    pl.store(pl.make_tensor(pl.dynamic_input_ptr(copies, i), [1, width]), tile, [0, 0])
"""
LIST_PARAMS = "sources: pl.Ptr[pl.DT_FP32], copies: pl.Ptr[pl.DT_FP32], n: pl.DT_INT64"


def described(items):
    return pl.make_list_tensor_desc([each.data_ptr() for each in items], [list(each.shape) for each in items])


def test_lists_of_tensors(build):
    sources = [torch.randn(1, 8), torch.randn(2, 40)[1:]]
    copies = [torch.zeros(each.shape) for each in sources]
    build(LISTS, LIST_PARAMS)[None, 1](described(sources), described(copies), 2)
    assert all(map(torch.equal, sources, copies))


def test_lists_work_while_a_tensor_with_no_storage_is_alive():
    escaped = []
    torch.vmap(lambda x: escaped.append(x) or x)(torch.ones(2, 3))
    source, copy = torch.randn(1, 8), torch.zeros(1, 8)
    kernel(LISTS, LIST_PARAMS, GROUP)[None, 1](described([source]), described([copy]), 1)
    assert torch.equal(source, copy)


def test_bad_lists_are_refused():
    copy, row = kernel(LISTS, LIST_PARAMS, GROUP), torch.zeros(1, 8)
    with pytest.raises(BoundsError, match="has 1 tensors, and so no tensor 1"):
        copy[None, 1](described([row]), described([row]), 2)
    with pytest.raises(LaunchError, match="`copies` describes no list"):
        copy[None, 1](described([row]), row, 1)
    with pytest.raises(LaunchError, match="where no tensor is"):
        copy[None, 1](described([row]), pl.make_list_tensor_desc([64]), 1)


@pytest.mark.parametrize("x", [-2.5, -0.0, 3.0, 0.25, 3e9, -math.inf])
def test_scalar_functions_of_a_float(build, x):
    body = "out[0] = pl.floor(x)\nout[1] = pl.ceil(x)\nout[2] = pl.scalar_abs(x)"
    out, x = torch.zeros(3), torch.tensor(x)
    build(body, f"{tensors(out=('FP32', 1))}, x: pl.DT_FP32")[None, 1](out, x.item())
    assert torch.equal(out, torch.stack([x.floor(), x.ceil(), x.abs()]))


@pytest.mark.filterwarnings("ignore::pto_inductor.errors.RevisionWarning")
def test_scalar_functions_of_an_integer_and_arrays(build):
    body = """
    row = pl.array(4, dtype=pl.DT_INT8)
    same = row
    for i in pl.range(4):
        same[i] = pl.astype(100 * i, pl.DT_INT8)
    out[0] = pl.ceildiv(n, 4)
    out[1] = pl.ceildiv(-n, 4)
    out[2] = pl.scalar_abs(n)
    out[3] = pl.astype(pl.astype(n, pl.DT_FP32) / 2.0, pl.DT_INT32)
    out[4] = row[3] + row[2]
    """
    assert integers(build(body), -7)[:5] == [-1, 2, 7, -3, 44 - 56]


@pytest.mark.parametrize(
    ("call", "dtype", "reference"),
    [
        ("or_(t, t, u)", "INT32", torch.bitwise_or),
        ("not_(t, t)", "INT32", lambda x, y: ~x),
        ("shl(t, t, 2)", "INT32", lambda x, y: x << 2),
        ("rem(t, t, u)", "FP32", torch.fmod),
        ("adds(t, t, 2.0)", "FP32", lambda x, y: x + 2),
        ("subs(t, t, 2.0)", "FP32", lambda x, y: x - 2),
        ("muls(t, t, 2.0)", "FP32", lambda x, y: x * 2),
        ("expand_add(t, t, row, dim=1)", "FP32", lambda x, y: x + y[0]),
        ("expand_expdif(t, t, row, dim=1)", "FP32", lambda x, y: (x - y[0]).exp()),
    ],
)
def test_tile_ops(build, call, dtype, reference):
    body = f"""
    t, u = group(8, 64, pl.DT_{dtype}).next(), group(8, 64, pl.DT_{dtype}).next()
    row = group(1, 64, pl.DT_{dtype}).next()
    pl.load(t, x, [0, 0])
    pl.load(u, y, [0, 0])
    pl.load(row, y, [0, 0])
    pl.{call}
    pl.store(x, t, [0, 0])
    """
    x = small(8, 64, dtype=torch.int32 if dtype == "INT32" else torch.float32) * 3
    y = x.flip(0).abs() + 2
    expected = reference(x, y)
    build(body, tensors(x=dtype, y=dtype))[None, 1](x, y)
    torch.testing.assert_close(x, expected)


def test_the_control_register(build):
    body = """
    out[0] = pl.get_ctrl_spr(60, 60)
    pl.set_ctrl_spr(6, 8, n)
    out[1] = pl.get_ctrl_spr(7, 8)
    pl.reset_ctrl_spr(6, 8)
    out[2] = pl.get_ctrl_spr(6, 8)
    pl.set_saturation_flag(mode=pl.SaturationFlagMode.CAST, enable=False)
    out[3] = 1 if pl.get_saturation_flag(mode=pl.SaturationFlagMode.CAST) else 0
    earlier = pl.get_cycle()
    out[4] = 1 if pl.get_cycle() > earlier else 0
    """
    assert integers(build(body), 5)[:5] == [1, 2, 0, 0, 1]


NARROW = """
@pl.vector_function
def narrow(wide, halves):
    everything = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    value = vf.load_align(wide, 0)
    half = vf.astype(value, everything, dtype=pl.DT_FP16)
    vf.store_align(halves, half, everything, dist=pl.StoreDist.PACK_B32)
"""


@pytest.mark.parametrize(("enable", "expected"), [(True, 65504), (False, math.inf)])
def test_a_saturation_flag_rules_the_conversions_after_it(build, enable, expected):
    body = f"""
    wide, halves = group(1, 64).next(), group(1, 64, pl.DT_FP16).next()
    pl.expands(wide, 1e6)
    pl.set_saturation_flag(mode=pl.SaturationFlagMode.FLOAT, enable={enable})
    narrow(wide, halves)
    pl.store(out, halves, [0, 0])
    """
    out = torch.zeros(1, 64, dtype=torch.float16)
    build(body, tensors(out="FP16"), before=NARROW)[None, 1](out)
    assert set(out[0].tolist()) == {expected}


def test_an_address_register_follows_its_loops_and_squeezed_lanes_are_appended(build):
    before = """
@pl.vector_function
def keep_positive(source, kept):
    every = vf.create_mask(dtype=pl.DT_FP32)
    storing = vf.unalign_reg_for_store()
    vf.clear_spr()
    for half in pl.range(2):
        for row in pl.range(3, 9, 2):
            at = vf.create_addr_reg(64, 128, dtype=pl.DT_FP32)
            value = vf.load_align(source, at)
            positive = vf.gt(value, 0.0, every)
            packed = vf.squeeze(value, positive)
            vf.squeeze_store_unalign(kept, packed, storing)
    vf.squeeze_store_unalign_post(kept, storing)
"""
    body = """
    pl.system.icache_preload(2)
    source, kept = group(3, 128).next(), group(1, 384).next()
    pl.load(source, x, [0, 0])
    keep_positive(source, kept)
    pl.set_validshape(kept, [1, pl.get_spr() // 4])
    pl.store(out, kept, [0, 0])
    """
    x, out = torch.randn(3, 128), torch.zeros(1, 384)
    build(body, tensors(x="FP32", out="FP32"), before=before)[None, 1](x, out)
    visited = torch.cat(x.chunk(2, 1))
    assert torch.equal(out[out != 0], visited[visited > 0])


def test_saturating_integer_arithmetic_is_not_modelled_and_says_so():
    with pytest.warns(KernelWarning, match="wraps here"):
        kernel("pl.set_saturation_flag(mode=pl.SaturationFlagMode.INT, enable=True)").parse()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pl.reinterpret(tile, shape=[16, 64])", "would have 4,096 bytes, but `tile` has only 2,048"),
        ("pl.reinterpret(tile, dtype=pl.DT_INT32)", "needs `shape`"),
        ("pl.gemm(tile, tile, tile, l0a=tile, l0b=tile)", "`acc` must be a tile in MemorySpace.Acc"),
        ("pl.make_tensor(out, [8], fwd_ids=[0])", "needs `depth`"),
        ("pl.init_output(out, size=0)", "a positive `size`"),
        ("pl.set_ctrl_spr(0, 3, 1)", "not all writable"),
        ("pl.atomic_inc(out, 0, 5)", "not of INT64"),
        ("pl.array(4, dtype=pl.DT_FP8E5M2)", "only for storage"),
        ("pl.img2col(tile)", "is for convolution"),
        ("pl.distribute.put(tile)", "`distribute`"),
        ("pl.MemRef(tile)", "the vendor's PyPTO has pl.MemRef, but pto_inductor does not"),
    ],
)
def test_bad_input_says_what_is_wrong(line, message):
    with pytest.raises(KernelError, match=message):
        kernel(f"tile = pl.make_tile(kind(), addr=0)\n{line}").parse()


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("pl.NC1HWC0", "convolution"),
        ("pl.jit(mode='aicpu_kernel')", "AICPU"),
        ("from pypto_pro.language.distribute import put", "`distribute`"),
        ("from pypto_pro import ir; ir.IRVerifier.create_default()", "part of the vendor's compiler"),
    ],
)
def test_a_script_for_a_part_that_we_do_not_cover_names_it(line, part):
    with pytest.raises(KernelError, match=part):
        module(line)


@pytest.mark.parametrize(("name", "hint"), [("matmull", "matmul"), ("gemv2d", None), ("softmax", None)])
def test_only_a_close_name_is_suggested(name, hint):
    with pytest.raises(KernelError) as caught:
        kernel(f"pl.{name}(n)").parse()
    assert hint in caught.value.hint if hint else not caught.value.hint
