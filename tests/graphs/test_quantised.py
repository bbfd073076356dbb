"""Narrow weights, 8-bit matmuls, quantising, and narrow caches."""

import math

import pytest
import torch
import torch.nn.functional as F

import pto_inductor
from tests.graphs.harness import check, compiled, recording
from tests.graphs.test_serving import BOTH, attend, ends, paged, rand

BF16, FP8, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
FP8S = [FP8, torch.float8_e5m2]


def codes(*shape, dtype=torch.int8):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def assert_one_kernel(run):
    assert len(run.names) == 1 and not run.unfused


def source(run):
    return "".join(kernel.source for kernel in run.report.kernels)


# Narrow weights.


@BOTH
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, *FP8S])
def test_weights_with_a_scale_after_the_matmul(dtype, target):
    def layer(x, weight, scales):
        return F.silu(F.linear(x, weight.to(x.dtype)) * scales)

    assert_one_kernel(
        check(layer, lambda: (rand(5, 301), codes(75, 301, dtype=dtype), rand(75) / 500), target=target)
    )


def by_channel(x, weight, scales, zeros):
    return F.linear(x, (weight.to(x.dtype) - zeros.view(-1, 1)[:256]) * scales.view(-1, 1)[:256])


def by_groups(size):
    def layer(x, weight, scales, zeros):
        scales, zeros = (each[:, : 384 // size, None] for each in (scales, zeros))
        return F.linear(x, ((weight.unflatten(1, (-1, size)).to(x.dtype) - zeros) * scales).flatten(1))

    return layer


def by_blocks(x, weight, scales, zeros):
    spread = scales[:2, :3].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return F.linear(x, weight.to(x.dtype) * spread)


def depth_first(x, weight, scales, zeros):
    turned = weight.view(384, -1)
    return x @ (turned.to(x.dtype) * scales.view(-1, 256)[:6].repeat_interleave(64, 0))


@pytest.mark.parametrize("layer", [by_channel, *map(by_groups, (16, 32, 128, 192)), by_blocks, depth_first])
def test_scales_ahead_of_the_matmul(layer):
    def inputs():
        return rand(3, 384), codes(256, 384), rand(256, 24) / 300, codes(256, 24).to(BF16) // 8

    assert_one_kernel(check(layer, inputs))


def int4(x, packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    return F.linear(x, (nibbles.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1))


@BOTH
@pytest.mark.parametrize(
    ("depth", "group", "dtype"), [(384, 128, BF16), (96, 32, torch.float16), (192, 64, torch.float32)]
)
def test_two_weights_to_a_byte(depth, group, dtype, target):
    def inputs():
        scales = torch.rand(75, depth // group) / 40
        return rand(19, depth).to(dtype), codes(75, depth // 2, dtype=torch.uint8), scales.to(dtype)

    assert_one_kernel(check(int4, inputs, target=target))


@pytest.mark.parametrize(
    "options",
    [
        {"split": "depth"},
        {"vector": "tile"},
        {"handoff": "workspace", "preload": 1},
        {"tile": {"m": 16, "n": 48, "k": 128}, "depth": 1},
    ],
    ids=str,
)
def test_every_kind_of_plan_takes_a_factor_that_is_made(options):
    inputs = lambda: (rand(19, 640), codes(100, 320, dtype=torch.uint8), rand(100, 5) / 40)  # noqa: E731
    assert_one_kernel(check(int4, inputs, **options))


def in_groups(codes, scales):
    return (codes.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def by_a_range(x, words, scales):
    nibbles = (words[..., None] >> torch.arange(0, 32, 4, device=x.device)) & 15
    return F.linear(x, in_groups((nibbles.flatten(1) - 8).to(x.dtype), scales))


def by_a_stack(x, words, scales):
    nibbles = torch.stack([(words >> 4 * place) & 15 for place in range(8)], -1)
    return F.linear(x, in_groups(nibbles.flatten(1).to(x.dtype) - 8, scales))


def last_first(x, words, scales):
    nibbles = (words[..., None] >> torch.arange(28, -4, -4, device=x.device)) & 15
    return F.linear(x, in_groups(nibbles.flatten(1).to(x.dtype), scales))


def by_halves(x, words, scales):
    packed = words.view(torch.uint8)
    return F.linear(x, in_groups(torch.cat([packed & 15, packed >> 4], -1).to(x.dtype) - 8, scales))


@pytest.mark.parametrize(
    ("layer", "groups", "target"),
    [
        (by_a_range, 3, "cpu"),
        (by_a_stack, 6, "sim"),
        (last_first, 3, "sim"),
        (by_halves, 2, "sim"),
        (by_halves, 6, "sim"),
    ],
)
def test_other_packings_of_four_bits(layer, groups, target):
    inputs = lambda: (rand(5, 384), codes(75, 48, dtype=torch.int32), rand(75, groups) / 40)  # noqa: E731
    run = check(layer, inputs, target=target)
    assert len(run.names) == 1 and run.unfused == ({"copy_"} if groups == 2 else set())  # of a half's scales
    assert ("E2B" in source(run)) == (layer is last_first)  # the others are read as bytes


def test_gptq_packs_along_the_depth_and_its_zero_points_too():
    def layer(x, words, zeros, scales, shifts):
        zeros = ((zeros[..., None] >> shifts).to(torch.int8) & 15).flatten(1) + 1
        nibbles = (words[:, None] >> shifts[:, None]).to(torch.int8) & 15
        return x @ (scales[:, None] * (nibbles.view(3, 128, -1) - zeros[:, None])).flatten(0, 1)

    def inputs():
        packed = (codes(*shape, dtype=torch.int32) for shape in ((48, 72), (3, 9)))
        return rand(5, 384), *packed, rand(3, 72) / 40, torch.arange(0, 32, 4).int()

    run = check(layer, inputs)
    assert run.names[-1] == "matmul" and run.unfused <= {"copy_"}
    assert max(each.numel() for given in run.arguments for each in given) == 48 * 72


def cut_off_blocks(x, weight, scales):
    spread = scales.to(x.dtype).repeat_interleave(128, 0).repeat_interleave(128, 1)
    return F.linear(x, weight.to(x.dtype) * spread[: weight.shape[0], : weight.shape[1]])


def test_blocks_of_scales_may_be_cut_off():
    inputs = lambda: (rand(5, 300), codes(200, 300, dtype=FP8), torch.rand(2, 3))  # noqa: E731
    assert_one_kernel(check(cut_off_blocks, inputs))


FP4 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def fp4(rows, depth):
    exponents = torch.randint(120, 130, (rows, depth // 32), dtype=torch.uint8)
    return codes(rows, depth // 32, 16, dtype=torch.uint8), exponents


def by_ldexp(blocks, exponents, numbers):
    values = torch.stack([numbers[(blocks & 15).int()], numbers[(blocks >> 4).int()]], -1).flatten(-2)
    # An older torch takes `ldexp` apart, into a power that ATen computes.
    ldexp = torch.ldexp if torch.__version__ >= "2.13" else lambda x, exponent: x * exponent.exp2()
    return ldexp(values, exponents[..., None].int() - 127).flatten(-2).to(BF16)


def by_powers(blocks, exponents, numbers):
    values = numbers[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()]
    return (values * (2 ** (exponents[..., None].float() - 127)).to(BF16)).flatten(-2)


def fp4_weights(x, blocks, exponents, numbers):
    return F.linear(x, by_ldexp(blocks, exponents, numbers))


@BOTH
def test_codes_pick_from_a_codebook(target):
    assert_one_kernel(check(fp4_weights, lambda: (rand(5, 160), *fp4(75, 160), rand(16)), target=target))


def test_codes_that_are_overwritten_may_be_anything():
    def edited(packed, numbers):
        picks = (packed & 15).long()
        picks[0] = -1
        return numbers[picks] * 2 + 1

    assert check(edited, lambda: (codes(5, 64, dtype=torch.uint8), rand(16))).names


def test_a_codebook_that_is_overwritten_is_not_taken_for_fp4():
    def product(a, a_scales, b, b_scales):
        numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
        numbers[7] = 5.0

        def widened(packed, scales):
            values = numbers[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]
            return (values.unflatten(1, (-1, 32)) * (scales.float() - 127).exp2()[..., None]).flatten(1)

        return widened(a, a_scales) @ widened(b, b_scales).T

    def side(rows):
        return codes(rows, 64, dtype=torch.uint8), torch.randint(125, 129, (rows, 4), dtype=torch.uint8)

    assert check(product, lambda: (*side(32), *side(48))).names


def test_codes_that_could_miss_their_codebook_are_checked():
    with pytest.raises(IndexError):
        compiled(lambda packed, numbers: numbers[(packed >> 3).long()] * 2)(
            codes(90, 90, dtype=torch.uint8), rand(16)
        )


def test_groups_that_no_register_holds_are_widened_first():
    run = check(by_groups(24), lambda: (rand(3, 384), codes(200, 384), rand(200, 24) / 300, rand(200, 24)))
    assert run.names and "mm" in run.unfused


def test_rows_may_be_dynamic():
    weight, scales = codes(70, 96, dtype=torch.uint8), rand(70, 3) / 40
    layer = torch.nn.Module()
    layer.packed, layer.scales = (torch.nn.Parameter(each, False) for each in (weight, scales))
    assert_one_kernel(
        check(lambda x: int4(x, layer.packed, layer.scales), lambda: (rand(9, 192),), dynamic=True)
    )


# Both sides narrow.


@BOTH
@pytest.mark.parametrize("turned", [False, True])
def test_integer_products_are_exact(turned, target):
    def inputs():
        weight = torch.full((1100, 45), -128, dtype=torch.int8).index_copy(
            1, torch.arange(40), codes(1100, 40)
        )
        return codes(37, 1100).abs() | 64, weight.T.contiguous().T if turned else weight

    assert_one_kernel(check(lambda x, w: torch._int_mm(x, w) + 1, inputs, target=target))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="`_int_mm` takes no uint8 in this torch")
@pytest.mark.parametrize(("added", "taken_off"), [(128, 128), (127, 128), (128, 127)])
def test_a_detour_through_unsigned_codes_is_undone_if_it_cancels(added, taken_off):
    """As torchao multiplies on a processor with VNNI."""

    def product(x, weight):
        sums = torch._int_mm((x.int() + added).byte(), weight)
        return sums.sub_(weight.sum(0, keepdim=True, dtype=torch.int32) * taken_off) + 1

    run = check(product, lambda: (codes(5, 64), codes(64, 24) // 2))
    if added == taken_off:
        assert_one_kernel(run)
    else:
        assert "_int_mm" in run.unfused


def to_int8(x):
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / step).round().clamp(-128, 127).to(torch.int8), step


@BOTH
def test_a_norm_stores_codes_and_scales_together(target):
    def layer(x, gain, weight, scales):
        x, step = to_int8(F.rms_norm(x, gain.shape, gain).float())
        return F.gelu(torch._int_mm(x, weight.T) * step * scales).to(BF16)

    run = check(
        layer, lambda: (rand(41, 200), rand(200), codes(72, 200), torch.rand(72) / 500), target=target
    )
    assert run.names == ["rms_norm", "matmul_gelu"] and not run.unfused


@BOTH
def test_rows_of_zeros_nans_and_infinities_get_eagers_codes(target):
    def inputs():
        x = torch.randn(400, 150)
        x[0], x[1, 3], x[2, 5], x[3, 7] = 0, math.nan, math.inf, -math.inf
        return (x,)

    assert_one_kernel(check(to_int8, inputs, target=target))


@BOTH
@pytest.mark.parametrize("dtype", FP8S)
def test_every_cast_to_and_from_fp8_is_eagers(dtype, target):
    every = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    between = (every[1:] + every[:-1]) / 2
    edges = torch.tensor([464, 465, 480, 61439, 61440, 1e30, math.inf, -math.inf, math.nan, 1e-30])
    x = torch.cat([every, between, between.nextafter(between * 2), edges, -edges]).repeat(100, 1)

    def there_and_back(x):
        narrow = (x * 0.5).to(dtype)
        return narrow, narrow.float() * 3

    with pto_inductor.explain() as report:
        actual = compiled(there_and_back, target)(x * 2)
    assert report.kernels and not report.fallbacks
    for ours, theirs in zip(actual, there_and_back(x * 2), strict=True):
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


@BOTH
def test_scaled_matmuls_by_tensor_and_by_row(target):
    def layers(x, weight, one, rows, columns, bias):
        by_tensor = torch._scaled_mm(x, weight.T, one, one, bias, out_dtype=BF16)
        return by_tensor, torch._scaled_mm(x, weight.T, rows, columns, out_dtype=torch.float32)

    def inputs():
        factors = codes(37, 176, dtype=FP8S[1]), codes(80, 176, dtype=FP8)
        return *factors, torch.tensor(0.3), torch.rand(37, 1), torch.rand(1, 80), rand(80)

    run = check(layers, inputs, target=target)
    assert len(run.names) == 2 and not run.unfused


def widened(values, scales):
    return (values.to(BF16).unflatten(1, (-1, 32)) * scales.to(BF16)[..., None]).flatten(1)


def microscaled(rows, depth):
    return codes(rows, depth, dtype=FP8), torch.randint(
        120, 130, (rows, depth // 32), dtype=torch.uint8
    ).view(E8M0)


def mx_linear(x, x_scales, weight, scales):
    return F.linear(widened(x, x_scales), widened(weight, scales))


@BOTH
@pytest.mark.parametrize(
    ("depth", "options"), [(192, {}), (2368, {"tile": {"k": 128}, "split": "none"}), (96, {})]
)
def test_values_times_powers_of_two_are_an_mx_matmul(depth, options, target):
    run = check(
        mx_linear, lambda: (*microscaled(21, depth), *microscaled(50, depth)), target=target, **options
    )
    assert_one_kernel(run)
    assert ("matmul_mx" in source(run)) == (depth % 64 == 0)


@pytest.mark.parametrize(
    ("depth", "numbers", "target"),
    [(2368, FP4, "sim"), (192, FP4, "cpu"), (96, FP4, "sim"), (64, FP4[::-1], "sim")],
)
def test_fp4_on_both_sides_is_an_mx_matmul(depth, numbers, target):
    def layer(x, x_exponents, weight, exponents):
        codebook = torch.tensor(numbers, dtype=BF16)
        return F.linear(by_powers(x, x_exponents, codebook), by_ldexp(weight, exponents, codebook))

    run = check(layer, lambda: (*fp4(21, depth), *fp4(50, depth)), target=target, tile={"m": 16, "n": 32})
    assert_one_kernel(run)
    assert ("matmul_mx" in source(run)) == (depth % 64 == 0 and numbers is FP4)


def swizzled(scales):
    scales = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten().view(E8M0)


def scaled_fp4(x, weight, x_scales, scales):
    x, weight = (each.flatten(1).view(torch.float4_e2m1fn_x2) for each in (x, weight))
    return torch._scaled_mm(x, weight.T, x_scales, scales, out_dtype=torch.float32)


def test_scaled_matmul_in_fp4():
    """Eager on a CPU has no such kernel, so the reference is written out."""
    (x, x_exponents), (weight, exponents) = fp4(21, 192), fp4(144, 192)
    with pto_inductor.explain() as report:
        ours = compiled(scaled_fp4)(x, weight, swizzled(x_exponents), swizzled(exponents))
    assert report.matmul_share == 1 and all("DT_FP4E2M1" in each.source for each in report.kernels)
    factors = (by_powers(*each, torch.tensor(FP4)) for each in ((x, x_exponents), (weight, exponents)))
    torch.testing.assert_close(ours, F.linear(*factors), rtol=1e-5, atol=1e-3)


@pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="this torch has no F.scaled_mm")
def test_block_scales_by_recipe():
    """Eager on a CPU has no such kernel, so the reference is written out."""
    kinds = F.ScalingType
    (x, x_scales), (weight, scales) = microscaled(128, 512), microscaled(256, 512)
    rows, blocks = torch.rand(4, 128).T, torch.rand(2, 4).T

    def layers(x, weight, x_scales, scales, rows, blocks):
        recipe, layout = kinds.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
        mx = F.scaled_mm(x, weight.T, x_scales, recipe, scales, recipe, layout, layout)
        return mx, F.scaled_mm(x, weight.T, rows, kinds.BlockWise1x128, blocks, kinds.BlockWise128x128)

    with pto_inductor.explain() as report:
        mx, blocked = compiled(layers)(x, weight, swizzled(x_scales), swizzled(scales), rows, blocks)
    assert report.matmul_share == 1 and any("matmul_mx" in each.source for each in report.kernels)
    spread = blocks.T.repeat_interleave(128, 0).repeat_interleave(128, 1)
    by_blocks = F.linear(x.float() * rows.repeat_interleave(128, 1), weight.float() * spread)
    for ours, exact in (mx, mx_linear(x, x_scales, weight, scales)), (blocked, by_blocks):
        assert (ours - exact).abs().max() < 0.01 * exact.abs().max()


def test_a_scaled_matmul_whose_last_blocks_are_cut_off():
    x, weight = codes(21, 304, dtype=FP8), codes(208, 304, dtype=FP8)
    rows, blocks = torch.rand(21, 3), torch.rand(3, 2)
    with recording() as run:
        ours = compiled(lambda *given: torch._scaled_mm(*given, out_dtype=BF16))(x, weight.T, rows, blocks)
    assert run.report.matmul_share == 1
    exact = cut_off_blocks(x.float() * rows.repeat_interleave(128, 1)[:, :304], weight, blocks.T)
    assert (ours - exact).abs().max() < 0.01 * exact.abs().max()


def test_quantising_to_mx_is_exact():
    def quantised(x):
        blocks = x.float().unflatten(1, (-1, 32))
        exponents = (blocks.abs().amax(-1).log2().floor() - 8).clamp(-126, 127)
        values = (blocks * (-exponents).exp2()[..., None]).clamp(-448, 448).to(FP8)
        return values.flatten(1).view(torch.uint8), (exponents + 127).to(torch.uint8)

    run = check(
        quantised, lambda: (rand(150, 128) * 2.0 ** torch.randint(-9, 9, (150, 1)).bfloat16(),), float64=False
    )
    assert run.names and not run.left("amax", "log2", "exp2", "copy")


# Caches and experts.


@BOTH
@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_a_narrow_paged_cache(dtype, target):
    def decode(query, keys, values, table, lengths, scales):
        key, value = (
            (each[table].to(BF16) * scales[:, None]).flatten(1, 2).transpose(1, 2) for each in (keys, values)
        )
        live = torch.arange(key.shape[2]) < lengths.view(-1, 1, 1, 1)
        return F.scaled_dot_product_attention(query, key, value, live, enable_gqa=True)

    def inputs():
        query, keys, _, table, lengths = paged(24, 7)
        scales = torch.tensor([0.5, 0.7]).bfloat16() / (1 if dtype == FP8 else 64)
        return query, *(codes(*keys.shape, dtype=dtype) for _ in "kv"), table, lengths, scales

    run = check(decode, inputs, target=target, tile={"n": 64})
    assert run.names == ["attention"] and not run.left("index", "copy", "mul")


def scaled_by_token(query, keys, values, table, lengths, key_scales, value_scales):
    caches = (keys, key_scales), (values, value_scales)
    widened = ((cache[table] * scales[table][..., None]).to(query.dtype) for cache, scales in caches)
    return attend(query, *(each.flatten(1, 2).transpose(1, 2) for each in widened), lengths)


def int8_pages():
    query, keys, _, table, lengths = paged(24, 7)
    scales = (torch.rand(keys.shape[:3]) / 64 for _ in "kv")
    return query, codes(*keys.shape), codes(*keys.shape), table, lengths, *scales


def test_a_paged_cache_with_a_scale_for_each_token():
    run = check(scaled_by_token, int8_pages, tile={"n": 64})
    assert run.names == ["attention"] and not run.unfused


def test_a_cache_is_written_in_fp8():
    def write(cache, slots, key, scale):
        cache[slots] = (key / scale).to(FP8)

    ours, *others = codes(9, 2, 64, dtype=FP8), torch.tensor([7, 1]), rand(2, 2, 64), torch.tensor(0.1)
    write(eagers := ours.clone(), *others)
    with recording() as run:
        compiled(write)(ours, *others)
    assert torch.equal(ours.float(), eagers.float())
    assert_one_kernel(run)


@BOTH
@pytest.mark.parametrize("narrow_rows", [False, True])
def test_quantised_experts(narrow_rows, target):
    def layer(x, weights, scales, offsets):
        gate, up = F.grouped_mm(x.to(BF16), (weights.to(BF16) * scales[..., None]).mT, offs=offsets).chunk(
            2, -1
        )
        return F.silu(gate) * up

    def inputs():
        x = codes(45, 160) // 40 if narrow_rows else rand(45, 160)
        return x, codes(4, 96, 160), rand(4, 96) / 900, ends(20, 20, 27, 45)

    run = check(layer, inputs, target=target)
    assert_one_kernel(run)
    assert ("dtype=pl.DT_INT32, target_memory=pl.MemorySpace.Acc" in source(run)) == narrow_rows


@pytest.mark.parametrize(
    "config",
    [
        lambda kinds: kinds.Int8WeightOnlyConfig(),
        lambda kinds: kinds.Int8DynamicActivationInt8WeightConfig(),
        lambda kinds: kinds.Float8WeightOnlyConfig(),
        lambda kinds: kinds.IntxWeightOnlyConfig(torch.int4, kinds.PerGroup(32)),
    ],
    ids=["int8", "int8 dynamic", "float8", "int4"],
)
def test_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(192, 80), torch.nn.GELU()).bfloat16().requires_grad_(False)
    quantization.quantize_(model, config(quantization))
    weight, bias = model[0].weight.dequantize().double(), model[0].bias.double()

    def layer(x):
        return F.gelu(F.linear(x, weight, bias)) if x.dtype == torch.float64 else model(x)

    run = check(layer, lambda: (rand(21, 192),))
    assert run.report.matmul_share == 1 and not run.left("mm")
    assert any(
        each.dtype.itemsize == 1 and each.numel() == 192 * 80 for given in run.arguments for each in given
    )


@pytest.mark.parametrize("granularity", ["PerTensor", "PerRow"])
def test_torchao_float8_on_both_sides(granularity):
    """Its configuration asks for a GPU, so the weight is made as that would make it."""
    kinds = pytest.importorskip("torchao.quantization")
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    scales, layer = getattr(kinds, granularity)(), torch.nn.Linear(192, 80).bfloat16().requires_grad_(False)
    dynamic = QuantizeTensorToFloat8Kwargs(FP8, scales)
    weight = kinds.Float8Tensor.from_hp(layer.weight, FP8, scales, Float8MMConfig(), act_quant_kwargs=dynamic)
    layer.weight = torch.nn.Parameter(weight, False)
    run = check(lambda x: F.gelu(layer(x.to(BF16))), lambda: (rand(21, 192),), float64=False)
    assert run.report.matmul_share == 1 and not run.left("mm", "amax", "clamp", "_to_copy")
    assert {each.dtype for each in run.forms[-1].factors} == {FP8}
