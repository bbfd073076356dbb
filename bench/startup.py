"""In a fresh process, soft-capped attention's first call and SmolLM2's first token; and a tiny call.

A first time includes the import of the backend, so `measuring`, which imports ours, is only for the parent.

python bench/startup.py
"""

import compileall
import functools
import os
import subprocess
import sys
import tempfile
import time

import torch
import workloads

BACKENDS = ("pto", "inductor")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def first_call(backend):
    inputs = [torch.randn(1, 8, 1024, 64) for _ in range(3)]
    start = time.perf_counter()
    torch.compile(workloads.soft_cap, backend=backend)(*inputs)
    return time.perf_counter() - start


def first_token(backend):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    expected = model.generate(**prompt, max_new_tokens=1, do_sample=False)
    start = time.perf_counter()
    model.compile(backend=backend)
    tokens = model.generate(**prompt, max_new_tokens=1, do_sample=False)
    seconds = time.perf_counter() - start
    assert torch.equal(tokens, expected)
    return seconds


FIRSTS = {"First call": first_call, "First token of SmolLM2": first_token}


def in_fresh_process(first, backend, folder):
    caches = {
        "PTO_CACHE_DIR": f"{folder}/pto",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TMPDIR": folder,
    }
    return float(subprocess.check_output([sys.executable, __file__, first, backend], env=os.environ | caches))


def tiny_calls():
    from measuring import median_seconds, require_kernels

    inputs = [torch.randn(1, 1, 4, 8) for _ in range(3)]
    calls = {
        name: functools.partial(torch.compile(workloads.soft_cap, backend=name), *inputs) for name in BACKENDS
    }
    require_kernels(calls["pto"])
    return median_seconds(calls)


def main():
    from measuring import print_table

    import pto_inductor

    # Pip gives Inductor its bytecode. Under PYTHONDONTWRITEBYTECODE, a checkout never gets any.
    compileall.compile_dir(os.path.dirname(pto_inductor.__file__), quiet=1)
    rows = {}
    for first in FIRSTS:
        with tempfile.TemporaryDirectory() as folder:
            for caches in ("empty", "warm"):
                times = {backend: in_fresh_process(first, backend, folder) for backend in BACKENDS}
                rows[f"{first}, {caches} caches, s"] = times
    rows["Call on tiny inputs, µs"] = {name: seconds * 1e6 for name, seconds in tiny_calls().items()}
    print_table(
        ["", "pto", "Inductor", "Ratio"],
        [
            [name, *(f"{each[b]:.1f}" for b in BACKENDS), f"{each['pto'] / each['inductor']:.2f}"]
            for name, each in rows.items()
        ],
    )


if __name__ == "__main__":
    print(FIRSTS[sys.argv[1]](sys.argv[2])) if len(sys.argv) > 1 else main()
