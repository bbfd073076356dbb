"""Tiny versions of well-known transformers, with padded batches."""

import itertools
import sys

import torch
import transformers

from tests.graphs.harness import check

MODES = ("fp32", "bf16", "autocast", "dynamic")
MUST_FUSE = ("softmax", "attention", "bmm", "addmm", "norm", "rsqrt", "mean", "gelu", "relu", "silu", "tanh")
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
_DECODER = {**_SIZES, "vocab_size": 96, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_SWIN = {"depths": [2], "num_heads": [2], "window_size": 4}
CONFIGS = {
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 32, "n_layer": 1, "n_head": 4, **_TOKENS}),
    "bert": ("AutoModel", {**_SIZES, "vocab_size": 96}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, **_TOKENS},
    ),
    "vit": ("AutoModel", {**_SIZES, "image_size": 16, "patch_size": 4}),
    "llama": ("AutoModelForCausalLM", _DECODER),
    "gemma2": ("AutoModelForCausalLM", {**_DECODER, "num_hidden_layers": 2, "sliding_window": 6}),
    "qwen3": ("AutoModelForCausalLM", _DECODER),
    "bloom": ("AutoModelForCausalLM", {"hidden_size": 32, "n_layer": 1, "n_head": 4, **_TOKENS}),
    "bart": ("AutoModelForSeq2SeqLM", {"d_model": 32, **_BART, **_TOKENS}),
    "swin": ("AutoModel", {"image_size": 16, "patch_size": 2, "embed_dim": 16, **_SWIN}),
}


def tiny_model(kind, attention="eager", **changes):
    torch.manual_seed(0)
    auto_class, settings = CONFIGS[kind]
    config = transformers.AutoConfig.for_model(kind, **{**settings, **changes})
    return getattr(transformers, auto_class).from_config(config, attn_implementation=attention).eval()


def batch(kind, dtype=torch.float32, length=19):
    """Two sequences, one of them padded. On the left, padding leaves rows with every key masked."""
    if kind in ("vit", "swin"):
        return {"pixel_values": torch.randn(2, 3, 16, 16).to(dtype)}
    tokens = torch.randint(3, 96, (2, length))
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    return inputs | {"decoder_input_ids": torch.randint(3, 96, (2, 11))} if kind in ("t5", "bart") else inputs


def check_model(kind, attention, mode, **options):
    """Holds a model to eager's answer, in one of `MODES`."""
    dtype = torch.bfloat16 if mode == "bf16" else torch.float32
    model = Wrapped(tiny_model(kind, attention).to(dtype), autocast=mode == "autocast")
    precision = torch.bfloat16 if mode == "autocast" else None
    return check(model, lambda: batch(kind, dtype), dynamic=mode == "dynamic", precision=precision, **options)


class Wrapped(torch.nn.Module):
    """A model's main output, under autocast if asked."""

    def __init__(self, model, autocast=False):
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, **inputs):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.autocast):
            return self.model(**inputs)[0]


def main(target, *kinds):
    """Checks every attention and mode of each model, on "cpu" or on "sim"."""
    for kind, attention, mode in itertools.product(kinds or CONFIGS, ("eager", "sdpa"), MODES):
        try:
            run = check_model(kind, attention, mode, target=target)
            verdict = f"{len(run.forms)} launches; left in ATen: {sorted(run.left(*MUST_FUSE))}"
        except Exception as error:
            verdict = f"{type(error).__name__}: {str(error)[:300]}"
        print(kind, attention, mode, verdict, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
