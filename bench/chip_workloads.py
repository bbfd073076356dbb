"""Workloads at the sizes that an LLM runs them, on `meta`, each with the work that its floor counts.

The floors are worked out here from the sizes alone, so that no choice of the compiler can move them.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from workloads import plain

from pto_inductor import chip

CHIP = chip.CHIPS[chip.DEFAULT_CHIP]
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass
class Case:
    function: Callable
    inputs: tuple
    flops: float = 0  # of the matmuls, without what a causal mask throws away
    size: float | None = None  # the bytes that must move, if not those of the inputs and the results
    trains: bool = False  # a backward pass follows
    bits: int = 16  # of the factors that the cube multiplies

    def floor_us(self):
        size = self.size or bytes_of(self.inputs, self.function(*self.inputs))
        peak = 2 * chip.CUBE_MACS_PER_CYCLE[self.bits] * chip.CLOCK_MHZ * CHIP.blocks
        return max(self.flops / peak, size / CHIP.streamed_bytes_per_us) + CHIP.launch_us


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def bytes_of(*trees):
    return sum(each.nbytes for each in tree_leaves(trees) if torch.is_tensor(each))


def exact(size):
    return size


def awkward(size):
    """A nearby size that no tile divides."""
    return size - size // 50 - 3 if size > 4 else size


def _rms_norm(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-6)


def linear_norm(near, rows):
    m, k, n = map(near, (rows, 14336, 4096))
    inputs = meta(m, k), meta(n, k), meta(m, n), meta(n)
    return Case(lambda x, w, skip, gain: _rms_norm(F.linear(x, w) + skip, gain), inputs, 2 * m * k * n)


def linear_softmax(near, rows):
    m, k, n = map(near, (rows, 4096, 32000))
    return Case(lambda x, w: F.linear(x, w).softmax(-1), (meta(m, k), meta(n, k)), 2 * m * k * n)


def matmul_then(epilogue, sizes, near):
    m, k, n = map(near, sizes)
    return Case(lambda a, b: epilogue(a @ b), (meta(m, k), meta(k, n)), 2 * m * k * n)


def wide_layer_norm(near):
    rows, width = near(16), near(2**22)
    inputs = meta(rows, width), meta(width), meta(width)
    return Case(lambda x, gain, shift: F.layer_norm(x, gain.shape, gain, shift), inputs)


def weighted_sum(near):
    rows, terms, width = map(near, (1024, 8, 2048))
    return Case(lambda x, w: (x * w[..., None]).sum(1), (meta(rows, terms, width), meta(rows, terms)))


def mean_square(near):
    return Case(lambda x: x.square().mean(), (meta(near(2**26)),))


def attention(near, batch, heads, shared, queries, keys, is_causal=False, masked=False):
    queries, keys = near(queries), near(keys)
    inputs = [meta(batch, heads, queries, 128), *(meta(batch, shared, keys, 128) for _ in "kv")]
    inputs += [meta(batch, 1, queries, keys, dtype=torch.bool)] * masked
    attend = partial(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=heads != shared)
    flops = 4 * batch * heads * queries * keys * 128 / (2 if is_causal else 1)
    return Case(lambda *tensors: attend(*tensors), tuple(inputs), flops)


SHAPES = {
    **{f"Linear + RMSNorm, m={rows}": partial(linear_norm, rows=rows) for rows in (1, 32, 256, 4096)},
    **{f"Linear + softmax, m={rows}": partial(linear_softmax, rows=rows) for rows in (1, 32)},
    "Matmul + GELU + softmax": partial(matmul_then, lambda y: F.gelu(y).softmax(-1), (1024, 8192, 8192)),
    "Deep matmul + ReLU": partial(matmul_then, torch.relu, (128, 32768, 256)),
    "Wide LayerNorm": wide_layer_norm,
    "Weighted sum over the middle": weighted_sum,
    "Mean of squares": mean_square,
    "Attention, few queries": partial(attention, batch=1, heads=8, shared=8, queries=32, keys=32768),
    "Attention, full mask": partial(
        attention, batch=8, heads=32, shared=32, queries=1024, keys=1024, masked=True
    ),
}


def llama_layer(near, batch, tokens, cached=0, trains=False):
    """With the mask and the rotary table that the model builds, and the norm that follows a layer."""
    import transformers

    batch, tokens, cached = near(batch), near(tokens), near(cached)
    config = transformers.LlamaConfig(**LLAMA_3_8B, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    weights = list(model.train(trains).layers[0].parameters())
    x = meta(batch, tokens, config.hidden_size).requires_grad_(trains)
    cache = None
    if cached:
        cache = transformers.StaticCache(config, cached)
        cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, x.dtype, x.device)

    def layer(x):
        return model(inputs_embeds=x, past_key_values=cache, use_cache=bool(cached))[0]

    projections = 2 * batch * tokens * sum(each.numel() for each in weights if each.dim() == 2)
    scores = 4 * batch * tokens * (cached or tokens / 2) * config.hidden_size
    size = bytes_of(weights, x, x, [cache.layers[0].keys] * 2 if cache else ())
    if trains:  # attention's gradient has five matmuls for the forward pass's two
        return Case(layer, (x,), 3 * projections + 3.5 * scores, 2 * size, trains)
    return Case(layer, (x,), projections + scores, size)


LAYERS = {
    **{f"Prefill of {tokens}": partial(llama_layer, batch=1, tokens=tokens) for tokens in (256, 4096)},
    **{f"Decoding, batch {n}": partial(llama_layer, batch=n, tokens=1, cached=4096) for n in (1, 32)},
    "Training step on 4096": partial(llama_layer, batch=1, tokens=4096, trains=True),
}


def latent_decoding(near, batch):
    """The 128 heads share one cache, whose first 512 columns are also the values."""
    keys = near(2048)
    inputs = meta(batch, 128, 576), meta(batch, keys, 576)
    return Case(lambda q, cache: plain(q, cache, cache[..., :512]), inputs, 2 * batch * 128 * keys * 1088)


def rms_norm(near, rows, width):
    return Case(_rms_norm, (meta(near(rows), near(width)), meta(near(width))))


def swiglu(near):
    def gated(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    return Case(gated, (meta(near(1024), 2 * near(1024)),))


def _causal(batch, heads, tokens):
    return partial(attention, batch=batch, heads=heads, shared=8, queries=tokens, keys=tokens, is_causal=True)


def _decoding(batch, shared):
    return partial(attention, batch=batch, heads=32, shared=shared, queries=1, keys=2048)


# The vendor's library on a 950PR, in µs, from `tasks/metadata/950pr.json` of hicann/cann-bench.
LIBRARY = {
    "Causal attention, 4 x 1024, 32 heads on 8": (135.1, _causal(4, 32, 1024)),
    "Causal attention, 4 x 256, 64 heads on 8": (37.0, _causal(4, 64, 256)),
    "Decoding, batch 1, 32 heads": (35.9, _decoding(1, 32)),
    "Decoding, batch 16, 32 heads on 8": (105.6, _decoding(16, 8)),
    "MLA decoding, batch 1": (63.7, partial(latent_decoding, batch=1)),
    "MLA decoding, batch 16": (97.2, partial(latent_decoding, batch=16)),
    "RMSNorm, 4096 x 768": (9.8, partial(rms_norm, rows=4096, width=768)),
    "RMSNorm, 4096 x 4096": (27.2, partial(rms_norm, rows=4096, width=4096)),
    "RMSNorm, 1022 x 8192": (15.9, partial(rms_norm, rows=1022, width=8192)),
    "SwiGLU, 1024 x 2048": (6.4, swiglu),
}

# Each takes the product, a tensor of its shape, and one with an element for each column.
EPILOGUES = {
    "bias + ReLU": lambda y, other, column: torch.relu(y + column),
    "bias + GELU": lambda y, other, column: F.gelu(y + column),
    "SiLU gate": lambda y, other, column: F.silu(y) * other,
    "residual": lambda y, other, column: y + other,
    "softmax": lambda y, other, column: y.softmax(-1),
    "GELU + softmax": lambda y, other, column: F.gelu(y).softmax(-1),
    "residual + RMSNorm": lambda y, other, column: _rms_norm(y + other, column),
    "residual + LayerNorm": lambda y, other, column: F.layer_norm(y + other, column.shape, column),
    "logsumexp": lambda y, other, column: y.logsumexp(-1),
}


@dataclass(frozen=True)
class Product:
    """A matmul with an epilogue."""

    m: int
    k: int
    n: int
    is_linear: bool  # the weight is `[n, k]`
    epilogue: str

    def __str__(self):
        return f"{'Linear' if self.is_linear else 'Matmul'} {self.m} x {self.k} x {self.n}, {self.epilogue}"

    def multiply(self, x, w):
        return F.linear(x, w) if self.is_linear else x @ w

    def fused(self):
        def function(x, w, other, column):
            return EPILOGUES[self.epilogue](self.multiply(x, w), other, column)

        return Case(function, self._inputs(), 2 * self.m * self.k * self.n)

    def _inputs(self):
        weight = meta(self.n, self.k) if self.is_linear else meta(self.k, self.n)
        return meta(self.m, self.k), weight, meta(self.m, self.n), meta(self.n)


def random_products(count, seed=0):
    """Sizes are log-uniform. A third of the depths and widths are left as drawn, the rest rounded to 64."""
    generator = random.Random(seed)

    def size(least, most, multiples=(1, 64, 64)):
        drawn = math.exp(generator.uniform(math.log(least), math.log(most)))
        multiple = generator.choice(multiples)
        return round(drawn / multiple) * multiple

    return [
        Product(
            size(1, 16384, (1,)),
            size(64, 16384),
            size(64, 32768),
            generator.random() < 0.5,
            generator.choice(list(EPILOGUES)),
        )
        for _ in range(count)
    ]
