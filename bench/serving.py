"""Serving and quantised workloads in plain PyTorch. Each maker takes `near`, and a maker of tensors."""

import torch
import torch.nn.functional as F

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
HEADS, SHARED, SIZE = 32, 8, 128


class OnMeta:
    """Makes tensors with no values."""

    def __init__(self, dtype=BF16):
        self.dtype = dtype

    def numbers(self, *shape, dtype=None, scale=1.0):
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")

    def given(self, tensor):
        return tensor.to("meta")


class OnCpu(OnMeta):
    def numbers(self, *shape, dtype=None, scale=1.0):
        dtype = dtype or self.dtype
        if not dtype.is_floating_point:
            return torch.randint(0 if dtype == torch.uint8 else -127, 128, shape, dtype=dtype)
        return torch.randn(shape).mul_(scale).to(dtype)

    def given(self, tensor):
        return tensor


def attend_to_pages(query, keys, values, table, lengths):
    key, value = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    live = torch.arange(key.shape[2], device=key.device) < lengths.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(query, key, value, live, enable_gqa=True)


def pages(near, make, page, batch=32, length=4096):
    batch, length = near(batch), near(length)
    count = -(-length // page)
    table = torch.randperm(batch * count, dtype=torch.int32).view(batch, count)
    caches = (make.numbers(batch * count, page, SHARED, SIZE) for _ in "kv")
    lengths = make.given(torch.full([batch], length))
    return make.numbers(batch, HEADS, 1, SIZE), *caches, make.given(table), lengths


def rotate_and_cache(key, cos, sin, keys, slots):
    first, second = key.chunk(2, -1)
    rotated = key * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    keys.flatten(0, 1)[slots] = rotated
    return keys


def new_keys(near, make):
    batch = near(32)
    tables = (make.numbers(batch, SIZE) for _ in "cs")
    slots = make.given(torch.arange(batch) * 4096)
    return make.numbers(batch, SHARED, SIZE), *tables, make.numbers(batch * 32, 128, SHARED, SIZE), slots


def attend_to_documents(query, key, value, ends):
    position = torch.arange(query.shape[2], device=query.device)
    document = torch.bucketize(position, ends, right=True)
    keep = (document[:, None] == document) & (position[:, None] >= position)
    return F.scaled_dot_product_attention(query, key, value, keep, enable_gqa=True)


def documents(near, make, count=8, length=512):
    length = near(length)
    heads = (make.numbers(1, each, count * length, SIZE) for each in (HEADS, SHARED, SHARED))
    return *heads, make.given(torch.arange(1, count + 1) * length)


def route_to_experts(x, gate_and_up, down, chosen, shares):
    experts, order = chosen.flatten().sort(stable=True)
    counts = (experts == torch.arange(len(down), device=x.device)[:, None]).sum(1)
    ends = counts.cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // chosen.shape[1]], gate_and_up.mT, offs=ends).chunk(2, -1)
    results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)[order.argsort()]
    return (results.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)


def experts(near, make, tokens, count=128, hidden=2048, inner=768, top=8):
    tokens = near(tokens)
    weights = (
        make.numbers(count, 2 * inner, hidden, scale=0.02),
        make.numbers(count, hidden, inner, scale=0.03),
    )
    shares, chosen = map(make.given, torch.rand(tokens, count).topk(top))
    return make.numbers(tokens, hidden), *weights, chosen, shares


def greedy_token(x, head):
    return F.linear(x, head).argmax(-1)


# Quantised layers. Each takes activations and weights that `linear_inputs` makes.


def narrow_weights(x, weight, scales):
    return F.linear(x, weight.to(x.dtype)) * scales


def int4_weights(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    return F.linear(x, (codes.unflatten(1, (-1, 128)) * scales[..., None]).flatten(1))


def int8_both(x, weight, scales):
    step = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (torch._int_mm((x / step).round().to(torch.int8), weight.T) * step * scales).to(x.dtype)


def fp8_both(x, weight, scale):
    step = x.abs().amax().float().clamp(min=1e-12) / 448
    return torch._scaled_mm((x / step).to(FP8), weight.T, step, scale, out_dtype=x.dtype)


def widened(codes, scales):
    return (codes.to(BF16).unflatten(1, (-1, 32)) * scales.to(BF16)[..., None]).flatten(1)


def mxfp8_both(x, weight, scales):
    blocks = x.float().unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1).log2().floor() - 8).clamp(-126, 127)
    codes = (blocks * (-exponents).exp2()[..., None]).clamp(-448, 448).to(FP8).flatten(1)
    powers = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return F.linear(widened(codes, powers), widened(weight, scales))


def linear_inputs(make, function, dtype, m, k, n):
    scales = {
        int4_weights: lambda: make.numbers(n, k // 128, scale=0.01),
        fp8_both: lambda: make.numbers(dtype=torch.float32),
        mxfp8_both: lambda: make.given(torch.full((n, k // 32), 120, dtype=torch.uint8)).view(
            torch.float8_e8m0fnu
        ),
    }.get(function, lambda: make.numbers(n, scale=0.01))
    return make.numbers(m, k), make.numbers(n, k // (1 + (function is int4_weights)), dtype=dtype), scales()


def attend_to_cache(query, keys, values, scale):
    key, value = (
        each if each.dtype == query.dtype else each.to(query.dtype) * scale for each in (keys, values)
    )
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def norm_to_int8(x, gain):
    x = F.rms_norm(x, gain.shape, gain).float()
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / step).round().to(torch.int8), step


def int8_experts(x, steps, weights, scales, ends):
    """Torch has no grouped matmul of integers, so both sides are widened, which is exact."""
    both = F.grouped_mm(x.to(BF16), (weights.to(BF16) * scales[..., None]).mT, offs=ends)
    gate, up = (both * steps).chunk(2, -1)
    hidden = F.silu(gate) * up
    step = hidden.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (hidden / step).round().to(torch.int8), step
