"""Checks real models against eager: padded batches under both attention settings, and greedy generation."""

import torch
from torch.profiler import profile
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import pto_inductor

TEXTS = [
    "A kernel is a small program.",
    "The cube unit multiplies tiles, while two vector cores take the softmax.",
]
GPT2 = "distilbert/distilgpt2"


def compare(name, attention):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model = AutoModel.from_pretrained(name, attn_implementation=attention).eval()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="pto", options={"strict": True})
    expected, actual = model(**batch)[0], compiled(**batch)[0]
    with profile() as profiled, pto_inductor.explain() as report:
        compiled(**batch)
    left = {
        each.key
        for each in profiled.key_averages()
        if any(w in each.key for w in ("softmax", "bmm", "attention"))
    }
    error = (actual - expected).abs().max() / expected.abs().max()
    print(f"{name}, {attention}: error {error:.1e}, {len(report.kernels)} kernels, in ATen: {sorted(left)}")


def generate():
    prompt = AutoTokenizer.from_pretrained(GPT2)(TEXTS[1], return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(GPT2).eval()
    settings = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompt, **settings)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="pto", options={"strict": True})
    kernels = []
    with pto_inductor.explain() as report:
        model.register_forward_hook(lambda *_: kernels.append(len(report.kernels)))
        same = torch.equal(model.generate(**prompt, **settings), expected)
    print(f"Eager's 64 tokens: {same}. Kernels after steps 1, 2, 3, 64: {[*kernels[:3], kernels[-1]]}")


if __name__ == "__main__":
    with torch.no_grad():
        for name in "sentence-transformers/all-MiniLM-L6-v2", GPT2:
            for attention in "eager", "sdpa":
                compare(name, attention)
        generate()
