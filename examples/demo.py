"""Compiles a sentence encoder with the pto backend, compares it with eager, and models it on the chip."""

import logging
import statistics
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

import torch

import pto_inductor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH = 8, 256
WIDTH, MOST_ROWS = 100, 10


def load_model():
    """Returns the model, a function that runs it on a padded batch, and that batch."""
    real = torch.arange(LENGTH) < torch.linspace(LENGTH // 2, LENGTH, BATCH)[:, None]
    try:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained(MODEL).eval()
    except (ImportError, OSError) as error:
        print(f"{MODEL} could not be loaded ({type(error).__name__}).")
        print(f"Model: a small built-in transformer, on {BATCH} padded sequences of {LENGTH} tokens")
        layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
        embedded = torch.randn(BATCH, LENGTH, 384)
        return model, lambda x, real: model(x, src_key_padding_mask=~real), [embedded, real]
    print(f"Model: {MODEL}, on {BATCH} padded sequences of {LENGTH} tokens")
    tokens = torch.randint(1000, 20000, (BATCH, LENGTH)) * real
    return model, lambda ids, real: model(ids, real).last_hidden_state, [tokens, real.long()]


def seconds(function, inputs):
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


def print_steps(report):
    """The kernels by name, the dearest first where they have modelled times, and what is left to ATen."""
    launches, modelled_us = Counter(), Counter()
    for kernel in report.kernels:
        launches[kernel.name] += kernel.launches
        modelled_us[kernel.name] += kernel.modelled_us or 0
    print(f"  {report.matmul_share:.0%} of the matmul work ran in {launches.total()} launches of pl kernels:")
    for name, us in modelled_us.most_common(MOST_ROWS):
        print(f"  {launches[name]:5} × {name:50}{f'{us:8,.0f} µs modelled' if us else ''}".rstrip())
    if len(launches) > MOST_ROWS:
        print(f"  and {len(launches) - MOST_ROWS} more")
    ops = ", ".join(dict.fromkeys(each.op.removeprefix("aten.") for each in report.fallbacks))
    print(f"  Left to ATen: {textwrap.shorten(ops or 'nothing', WIDTH - 16, placeholder=' ...')}")


def measure_here(eager, inputs):
    print("\nMeasured on this CPU, in fp32")
    compiled = torch.compile(eager, backend="pto")
    print(f"  First call, with compilation: {seconds(compiled, inputs):.1f} s")
    with pto_inductor.explain() as report:
        result = compiled(*inputs)
    rounds = [(seconds(eager, inputs), seconds(compiled, inputs)) for _ in range(7)]
    before, after = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(f"  Eager {before:.0f} ms, pto {after:.0f} ms: {before / after:.2f} times as fast")
    print(f"  Largest difference from eager: {(result - eager(*inputs)).abs().max():.1e}")
    print_steps(report)
    return report


def model_on_the_chip(model, eager, inputs):
    """On `meta` tensors the simulator times the kernels without computing them."""
    print("\nModelled on an Ascend 950, in bf16, with no padding skipped. Nothing ran on a chip")
    model.to("meta", torch.bfloat16)
    inputs = [each.to("meta", torch.bfloat16 if each.is_floating_point() else None) for each in inputs]
    with pto_inductor.explain() as report:
        torch.compile(eager, backend="pto", options={"target": "sim"})(*inputs)
    print(f"  {report.modelled_us:,.0f} µs modelled, and the chip's floor is {report.floor_us:,.0f} µs")
    print_steps(report)
    return report


@torch.no_grad()
def main():
    torch.manual_seed(0)
    logging.disable(logging.WARNING)  # of the packages that transformers imports
    model, eager, inputs = load_model()
    logging.disable(logging.NOTSET)
    reports = {"cpu": measure_here(eager, inputs), "chip": model_on_the_chip(model, eager, inputs)}
    folder = Path(tempfile.mkdtemp(prefix="pto-demo-"))
    for name, report in reports.items():
        report.save_sources(folder / name)
        (folder / f"{name}.txt").write_text(f"{report}\n", encoding="utf-8")
    print(f"\nThe full reports and the kernels' source are in {folder}")


if __name__ == "__main__":
    main()
