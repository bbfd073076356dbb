"""The serving workloads and the expert layers on `meta`, each with the work that its floor counts."""

from functools import partial

import serving
import torch
import torch.nn.functional as F
from chip_workloads import Case, bytes_of, meta
from serving import HEADS, SIZE

META = serving.OnMeta()
QWEN3_30B = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def paged_decoding(near, page):
    inputs = serving.pages(near, META, page)
    return Case(serving.attend_to_pages, inputs, size=bytes_of(inputs, inputs[0]))


def cache_write(near):
    inputs = serving.new_keys(near, META)
    return Case(serving.rotate_and_cache, inputs, size=bytes_of(inputs[:3], inputs[0]))


def packed_documents(near):
    inputs = serving.documents(near, META)
    tokens, count = inputs[0].shape[2], len(inputs[3])
    return Case(
        serving.attend_to_documents, inputs, 2 * HEADS * SIZE * tokens**2 / count, bytes_of(inputs, inputs[0])
    )


def routed_experts(near, tokens):
    x, *weights, chosen, _ = inputs = serving.experts(near, META, tokens)
    count = len(weights[0])
    size = bytes_of(x, x) + bytes_of(weights) * min(chosen.numel() / count, 1)
    return Case(
        serving.route_to_experts,
        inputs,
        2 * chosen.numel() * sum(each.numel() for each in weights) / count,
        size,
    )


def greedy_token(near, rows):
    inputs = meta(near(rows), near(4096)), meta(near(128256), near(4096))
    return Case(serving.greedy_token, inputs, 2 * len(inputs[0]) * inputs[1].numel())


SERVING = {
    **{f"Paged decoding, pages of {page}": partial(paged_decoding, page=page) for page in (128, 16)},
    "Rotary + cache write": cache_write,
    "Packed documents": packed_documents,
    **{f"Experts, {tokens} tokens": partial(routed_experts, tokens=tokens) for tokens in (32, 4096)},
    **{f"Greedy token, m={rows}": partial(greedy_token, rows=rows) for rows in (1, 32)},
}


def expert_layer(near, name, batch, tokens, cached=0):
    """As `transformers` writes it, with its mask, its rotary table and the norm that follows a layer."""
    import transformers

    batch, tokens, cached = near(batch), near(tokens), near(cached)
    if name == "Qwen3":
        config = transformers.Qwen3MoeConfig(**QWEN3_30B, num_hidden_layers=1)
        width = 2 * config.head_dim
    else:
        config = transformers.DeepseekV3Config(num_hidden_layers=1, first_k_dense_replace=0)
        width = config.qk_head_dim + config.v_head_dim
    how = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, **how).eval()
    x, cache = (
        meta(batch, tokens, config.hidden_size),
        transformers.StaticCache(config, cached) if cached else None,
    )

    def layer(x):
        return model(inputs_embeds=x, past_key_values=cache, use_cache=bool(cached))[0]

    if cache:
        with torch.no_grad():
            layer(x)  # which allocates the cache
    dense, routed = ([each for each in model.layers[0].parameters() if each.dim() == n] for n in (2, 3))
    share = config.num_experts_per_tok / len(routed[0])
    used = sum(each.numel() for each in dense) + share * sum(each.numel() for each in routed)
    scores = 2 * batch * tokens * (cached or tokens / 2) * config.num_attention_heads * width
    size = bytes_of(dense, x, x, [cache.layers[0].keys, cache.layers[0].values] if cache else ())
    return Case(
        layer,
        (x,),
        2 * batch * tokens * used + scores,
        size + bytes_of(routed) * min(batch * tokens * share, 1),
    )


def expert_layers(name):
    return {
        f"{name}, prefill of 4096": partial(expert_layer, name=name, batch=1, tokens=4096),
        **{
            f"{name}, decoding, batch {n}": partial(expert_layer, name=name, batch=n, tokens=1, cached=4096)
            for n in (1, 32)
        },
    }


def padded(*shape):
    """`grouped_mm` takes only rows that start 16 bytes apart."""
    return meta(*shape[:-1], -(-shape[-1] // 8) * 8)[..., : shape[-1]]


def grouped_matmul(near, m, k, n, count=8):
    m, k, n = map(near, (m, k, n))
    inputs = padded(m, k), padded(count, k, n), meta(count, dtype=torch.int32)
    return Case(lambda x, w, ends: F.grouped_mm(x, w, offs=ends), inputs, 2 * m * k * n)


def linear(near, function, dtype, m, k=4096, n=14336, bits=16):
    m, k, n = near(m), k if near(k) == k else near(k) // 128 * 128, near(n)  # groups of scales stay whole
    if function is serving.fp8_both:  # torch takes no other width
        n -= n % 16
    return Case(function, serving.linear_inputs(META, function, dtype, m, k, n), 2 * m * k * n, bits=bits)


def cache_decoding(near, dtype):
    batch, length = near(32), near(4096)
    caches = (meta(batch, serving.SHARED, length, SIZE, dtype=dtype) for _ in "kv")
    return Case(serving.attend_to_cache, (meta(batch, HEADS, 1, SIZE), *caches, meta(dtype=torch.float32)))


_WEIGHTS = {
    "int8": (serving.narrow_weights, torch.int8),
    "fp8": (serving.narrow_weights, serving.FP8),
    "int4": (serving.int4_weights, torch.uint8),
}
_BOTH = {
    "int8": (serving.int8_both, torch.int8),
    "fp8": (serving.fp8_both, serving.FP8),
    "MXFP8": (serving.mxfp8_both, serving.FP8),
}
QUANTISED = {
    **{
        f"{name} weights, m={m}": partial(linear, function=function, dtype=dtype, m=m)
        for name, (function, dtype) in _WEIGHTS.items()
        for m in (1, 32)
    },
    **{
        f"{name} on both sides": partial(linear, function=function, dtype=dtype, m=4096, bits=8)
        for name, (function, dtype) in _BOTH.items()
    },
    "Decoding, bf16 cache": partial(cache_decoding, dtype=serving.BF16),
    "Decoding, fp8 cache": partial(cache_decoding, dtype=serving.FP8),
}


def int8_matmul(near, m, k=4096, n=4096):
    m, k, n = map(near, (m, k, n))
    inputs = meta(m, k, dtype=torch.int8), meta(n, k, dtype=torch.int8), meta(n, dtype=torch.float32)
    return Case(lambda x, w, scales: (torch._int_mm(x, w.T) * scales).bfloat16(), inputs)


def int8_experts(near, m, k=7168, n=4096, count=8):
    m = near(m)
    weights = meta(count, n, k, dtype=torch.int8), meta(count, n), meta(count, dtype=torch.int32)
    return Case(
        serving.int8_experts, (meta(m, k, dtype=torch.int8), meta(m, 1, dtype=torch.float32), *weights)
    )


def norm_to_int8(near):
    return Case(
        serving.norm_to_int8,
        (meta(near(4096), near(8192), dtype=torch.float16), meta(near(8192), dtype=torch.float16)),
    )


_int8_weights = partial(linear, function=serving.narrow_weights, dtype=torch.int8)
# From the source of `chip_workloads.LIBRARY`.
LIBRARY = {
    "Grouped matmul, 256 x 512 x 1024": (10.6, partial(grouped_matmul, m=256, k=512, n=1024)),
    "Grouped matmul, 2047 x 1023 x 2047": (41.2, partial(grouped_matmul, m=2047, k=1023, n=2047)),
    "int8 weights, 1 x 4096 x 4096": (14.6, partial(_int8_weights, m=1, n=4096)),
    "int8 weights, 32 x 11008 x 4096": (36.4, partial(_int8_weights, m=32, k=11008, n=4096)),
    **{
        f"int8 matmul, {m} x 4096 x 4096": (us, partial(int8_matmul, m=m))
        for m, us in ((1, 14.2), (1024, 45.3), (4096, 165.9))
    },
    **{
        f"int8 experts + SwiGLU + quantise, m={m}": (us, partial(int8_experts, m=m))
        for m, us in ((128, 156.7), (2048, 206.4))
    },
    "RMSNorm + int8 quantise, 4096 x 8192": (
        49.0,
        norm_to_int8,
    ),  # from `rms_norm_quant_story` of hicann/cann-samples
}
