"""Fine-tunes distilgpt2 under autocast for thirty steps, in eager and compiled, and compares the losses."""

import argparse
import copy
import inspect
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pto_inductor


def train(model, batches, backend=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

    def loss_of(tokens):
        # Only the loss is returned, so the logits are not saved.
        with torch.autocast(tokens.device.type, dtype=torch.bfloat16):
            logits = model(tokens[:, :-1], use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    step = torch.compile(loss_of, backend=backend, options={"strict": True}) if backend else loss_of
    losses, seconds = [], []
    for tokens in batches:
        start = time.perf_counter()
        loss = step(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, sorted(seconds)[len(seconds) // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128, help="tokens in a step")
    arguments = parser.parse_args()

    name = arguments.model
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.eval()  # which only switches dropout off
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    text = tokenizer(
        inspect.getsource(argparse), return_tensors="pt"
    ).input_ids  # some text that everybody has
    batches = text.split(arguments.length + 1, dim=1)[:-1][: arguments.steps]

    expected, eager_seconds = train(copy.deepcopy(model), batches)
    with pto_inductor.explain() as report:
        losses, seconds = train(model, batches, backend="pto")

    print(report, "\n\nstep     eager  compiled")
    for step, (eager, ours) in enumerate(zip(expected, losses, strict=True), 1):
        print(f"{step:4}  {eager:8.4f}  {ours:8.4f}")
    print(f"Largest difference: {max(abs(a - b) for a, b in zip(expected, losses, strict=True)):.1e}")
    print(f"Median step: {eager_seconds:.2f} s in eager, {seconds:.2f} s compiled")


if __name__ == "__main__":
    main()
