"""Compiles a sentence encoder with the pto backend, and compares it with eager PyTorch."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import pto_inductor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH = 8, 256


def load_model():
    """Returns a function of no arguments that runs the model on a padded batch."""
    real = torch.arange(LENGTH) < torch.linspace(LENGTH // 2, LENGTH, BATCH)[:, None]
    try:
        from transformers import AutoModel

        model = AutoModel.from_pretrained(MODEL).eval()
    except (ImportError, OSError) as error:
        print(f"{MODEL} could not be loaded ({type(error).__name__}). Using a small built-in transformer.")
        layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
        embedded = torch.randn(BATCH, LENGTH, 384)
        return lambda: encoder(embedded, src_key_padding_mask=~real)
    print(f"Model: {MODEL}, on {BATCH} padded sequences of {LENGTH} tokens")
    tokens = torch.randint(1000, 20000, (BATCH, LENGTH)) * real
    return lambda: model(input_ids=tokens, attention_mask=real.long()).last_hidden_state


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def main():
    torch.manual_seed(0)
    eager = load_model()
    compiled = torch.compile(eager, backend="pto")
    print(f"First call, with compilation: {seconds(compiled):.1f} s\n")
    with pto_inductor.explain() as report:
        result = compiled()
    print(report)

    print(f"\nLargest difference from eager: {(result - eager()).abs().max():.1e}")
    rounds = [(seconds(eager), seconds(compiled)) for _ in range(7)]
    before, after = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(
        f"Measured on this CPU: eager {before:.0f} ms, pto {after:.0f} ms, {before / after:.2f} times as fast"
    )

    folder = Path(tempfile.mkdtemp(prefix="pto-demo-"))
    for number, kernel in enumerate(report.kernels):
        (folder / f"{number}_{kernel.name}.py").write_text(kernel.source, encoding="utf-8")
    print(f"The kernels' source is in {folder}")


if __name__ == "__main__":
    main()
