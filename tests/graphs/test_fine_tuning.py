"""Models from `transformers` train under autocast, with LoRA or checkpoints, and save nothing square.

`python -m tests.graphs.test_fine_tuning` checks every combination, which takes minutes.
"""

import itertools
import runpy
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.graphs.harness import check
from tests.graphs.models import MUST_FUSE, tiny_model
from tests.graphs.saved import saving

LENGTH, VOCABULARY = 13, 101  # primes, so that the size of a tensor shows how often it has each


class Trained(torch.nn.Module):
    def __init__(self, model, dtype):
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, tokens):
        with torch.autocast("cpu", dtype=self.dtype, enabled=self.dtype is not None):
            return self.model(input_ids=tokens, labels=tokens, use_cache=False)[:2]


def causal_model(kind, attention, **changes):
    model = tiny_model(kind, attention, **{"vocab_size": VOCABULARY, **changes})
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a message, which breaks the graph
    return model


def tokens():
    return [torch.randint(3, VOCABULARY, (3, LENGTH))]


def with_lora(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False))


@pytest.mark.parametrize(
    ("kind", "attention", "lora", "dtype"),
    [("llama", "sdpa", False, torch.bfloat16), ("gpt2", "eager", True, torch.float16)],
)
def test_a_model_trains_under_autocast(kind, attention, lora, dtype):
    model = causal_model(kind, attention)
    with saving() as saved:
        run = check(Trained(with_lora(model) if lora else model, dtype), tokens, grad=True, precision=dtype)
    assert run.count("attention") == run.count("attention_gradient") == 1
    assert not run.left(*MUST_FUSE, "nll", "exp", "slice_backward")
    # What is saved grows linearly with the length, and of the logits' size there are only the logits.
    assert not saved.multiples_of(LENGTH**2)
    assert saved.multiples_of(LENGTH * VOCABULARY) == [dtype]
    if lora:
        products = [len(form.stages.early) for form in run.forms[: run.names.index("attention")]]
        assert products.count(2) == {"llama": 2, "gpt2": 1}[kind]  # one for each adapter


def test_checkpointed_layers_are_captured_whole_as_the_docs_say():
    model, graphs = with_lora(causal_model("llama", "sdpa")).train(), []
    model.activation_checkpointing_enable()
    model.disable_input_require_grads()
    torch._dynamo.reset()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        capture = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        capture(Trained(model, None))(*tokens())
    (graph,) = graphs
    assert "scaled_dot_product_attention" in graph.print_readable(print_output=False)


def check_checkpointed_layers():
    model = with_lora(causal_model("llama", "eager")).train()
    model.activation_checkpointing_enable()
    trained = Trained(model, torch.bfloat16)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        run = check(trained, tokens, grad=True, precision=torch.bfloat16)
    assert run.names.count("attention") == 2 and run.count("attention_gradient")


def test_the_example_follows_eagers_losses(tmp_path, monkeypatch, capsys):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    causal_model("gpt2", "sdpa", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path), "--steps", "3", "--length", "16"])
    torch._dynamo.reset()
    runpy.run_path(str(Path(__file__).parents[2] / "examples/fine_tune.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "attention_gradient" in printed
    assert float(printed.split("Largest difference: ")[1].split()[0]) < 0.02


if __name__ == "__main__":
    check_checkpointed_layers()
    for case in itertools.product(
        ("llama", "gpt2"), ("eager", "sdpa"), (False, True), (torch.bfloat16, torch.float16)
    ):
        test_a_model_trains_under_autocast(*case)
        print(*case, "passes", flush=True)
