"""The benchmark workloads, written as a user would write them, with each one's rewritten peers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

WINDOW = 128
CAP = 50.0
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@dataclass
class Workload:
    name: str
    function: Callable
    inputs: tuple
    flops: float  # of the matmuls, without what a mask excludes
    rewritten: dict[str, Callable] = field(default_factory=dict)  # peers that need another source


def _gaps(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def plain(q, k, v):
    return _scores(q, k).softmax(-1) @ v


def causal(q, k, v):
    return _scores(q, k).masked_fill(_gaps(q, k) < 0, -math.inf).softmax(-1) @ v


def soft_cap(q, k, v):
    return (torch.tanh(_scores(q, k) / CAP) * CAP).softmax(-1) @ v


def alibi(q, k, v, slopes):
    return (_scores(q, k) - slopes[:, None, None] * _gaps(q, k).abs()).softmax(-1) @ v


def window(q, k, v):
    gaps = _gaps(q, k)
    return _scores(q, k).masked_fill((gaps < 0) | (gaps >= WINDOW), -math.inf).softmax(-1) @ v


def _flex(score_mod=None, mask_mod=None, length=None):
    """Masks and biases that do not change are built ahead, as a careful user would."""
    block_mask = mask_mod and create_block_mask(mask_mod, None, None, length, length, device="cpu")
    compiled = torch.compile(lambda q, k, v: flex_attention(q, k, v, score_mod, block_mask), dynamic=False)
    return lambda q, k, v, *_: compiled(q, k, v)


def _sdpa(**options):
    return lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v, **options)


def attention_group(awkward=False, dtype=torch.float32):
    heads, length, size = (7, 1003, 72) if awkward else (8, 1024, 64)
    qkv = tuple(torch.randn(1, heads, length, size).to(dtype) for _ in range(3))
    slopes = (2.0 ** -torch.arange(1, heads + 1)).to(dtype)
    gaps = _gaps(*qkv[:2])
    near = (gaps >= 0) & (gaps < WINDOW)
    per_score = 4 * heads * size

    def flex(score_mod=None, mask_mod=None):
        return _flex(score_mod, mask_mod, length)

    return [
        Workload("plain", plain, qkv, per_score * length**2, {"SDPA": _sdpa(), "Flex": flex()}),
        Workload(
            "causal",
            causal,
            qkv,
            per_score * int((gaps >= 0).sum()),
            {"SDPA": _sdpa(is_causal=True), "Flex": flex(mask_mod=lambda b, h, i, j: i >= j)},
        ),
        Workload(
            "soft cap",
            soft_cap,
            qkv,
            per_score * length**2,
            {"Flex": flex(lambda s, b, h, i, j: torch.tanh(s / CAP) * CAP)},
        ),
        Workload(
            "ALiBi",
            alibi,
            (*qkv, slopes),
            per_score * length**2,
            {
                "SDPA": _sdpa(attn_mask=-slopes[None, :, None, None] * gaps.abs()),
                "Flex": flex(lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()),
            },
        ),
        Workload(
            "window",
            window,
            qkv,
            per_score * int(near.sum()),
            {
                "SDPA": _sdpa(attn_mask=near),
                "Flex": flex(mask_mod=lambda b, h, i, j: (i >= j) & (i - j < WINDOW)),
            },
        ),
    ]


def decode(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def decoding_group(awkward=False):
    heads, shared, keys, size = (35, 7, 4001, 120) if awkward else (32, 8, 4096, 128)
    inputs = (
        torch.randn(1, heads, 1, size),
        torch.randn(1, shared, keys, size),
        torch.randn(1, shared, keys, size),
    )
    return [Workload("decoding", decode, inputs, 4 * heads * keys * size)]


def matmul_softmax(x, w):
    return (x @ w).softmax(-1)


def cross_entropy(x, w, labels):
    return F.cross_entropy(x @ w, labels)


def linear_norm(x, w, bias, residual, gain, shift):
    return F.layer_norm(F.linear(x, w, bias) + residual, gain.shape, gain, shift)


def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def gated_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def matmul_group(awkward=False):
    def size(usual):
        return usual - usual // 50 - 3 if awkward else usual

    def weight(*shape):
        return torch.randn(shape) / math.sqrt(min(shape))

    rows, many, model, small = size(1024), size(8192), size(768), size(576)
    depth, vocabulary, wide, inner, tokens = size(64), size(32000), size(3072), size(1536), size(2048)
    hidden, vector = size(512), torch.randn
    return [
        Workload(
            "softmax", matmul_softmax, (vector(many, depth), weight(depth, rows)), 2 * many * depth * rows
        ),
        Workload(
            "cross-entropy",
            cross_entropy,
            (vector(rows, hidden), weight(hidden, vocabulary), torch.randint(vocabulary, (rows,))),
            2 * rows * hidden * vocabulary,
        ),
        Workload(
            "LayerNorm",
            linear_norm,
            (
                vector(tokens, model),
                weight(model, model),
                vector(model),
                vector(tokens, model),
                *vector(2, model),
            ),
            2 * tokens * model**2,
        ),
        Workload(
            "GELU",
            linear_gelu,
            (vector(rows, model), weight(wide, model), vector(wide)),
            2 * rows * model * wide,
        ),
        Workload(
            "gated MLP",
            gated_mlp,
            (vector(rows, small), weight(inner, small), weight(inner, small), weight(small, inner)),
            6 * rows * small * inner,
        ),
    ]


DECODED = ("fp32", "bf16", "int8", "int4")


def _quantise(model, weights):
    from torchao import quantization

    in_groups = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(64))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig() if weights == "int8" else in_groups)


def weight_bytes(model):
    """What a decoding step must read. Of the embeddings it takes one row."""

    def stored(tensor):
        if not hasattr(tensor, "__tensor_flatten__"):
            return tensor.nbytes
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])

    layers = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
    return sum(stored(each) for layer in layers for each in layer.parameters(recurse=False))


def decoding_step(weights, cached):
    """SmolLM2-135M, and one step of it through `forward`, on a static cache that is half full."""
    import transformers

    dtype = torch.float32 if weights == "fp32" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).eval()
    if weights.startswith("int"):
        _quantise(model, weights)
    cache, prompt = transformers.StaticCache(model.config, cached), cached // 2
    ids = torch.randint(model.config.vocab_size, (1, prompt + 1))
    model(input_ids=ids[:, :-1], past_key_values=cache)
    token, lengths = ids[:, -1:].clone(), [layer.cumulative_length for layer in cache.layers]
    prefilled = [each.clone() for each in lengths]

    def step(forward):
        torch._foreach_copy_(lengths, prefilled)  # every step is at the same position
        return forward(input_ids=token, past_key_values=cache).logits

    return model, step


PRECISIONS = {"fp32": None, "bf16 autocast": torch.bfloat16}


def fine_tuning(precision, tokens=1024):
    """SmolLM2-135M, and a step of it through `forward`, which is the model or a compiled form of it."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).train()
    ids, dtype = torch.randint(model.config.vocab_size, (1, tokens)), PRECISIONS[precision]

    def step(forward):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    return model, step
