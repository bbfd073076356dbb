"""Whole models: everything but plain matmuls and bookkeeping is fused."""

import pytest
import torch

from tests.graphs.harness import check, recording
from tests.graphs.models import MUST_FUSE, Wrapped, batch, check_model, tiny_model


# Each model, attention and mode is here at least once. `python -m tests.graphs.models` runs them all.
@pytest.mark.parametrize(
    ("kind", "attention", "mode"),
    [
        ("gpt2", "eager", "fp32"),
        ("bert", "sdpa", "dynamic"),
        ("bert", "eager", "autocast"),
        ("t5", "sdpa", "bf16"),
        ("vit", "sdpa", "autocast"),
        ("llama", "sdpa", "fp32"),
        ("gemma2", "eager", "bf16"),
    ],
)
def test_a_model_matches_eager_and_leaves_only_plain_matmuls(kind, attention, mode):
    run = check_model(kind, attention, mode)
    assert not run.left(*MUST_FUSE) and run.report.matmul_share > 0.5
    assert all("nothing to fuse" in each.reason for each in run.report.fallbacks if each.op == "aten.mm")


def test_a_model_trains_with_dropout_as_in_eager():
    run = check(Wrapped(tiny_model("gpt2").train()), lambda: batch("gpt2"), grad=True)
    assert run.count("attention_gradient")
    assert not run.left("softmax", "bmm")


def test_generation_with_a_static_cache_gives_eagers_tokens_and_soon_needs_no_new_group():
    model, prompt = tiny_model("llama", "sdpa"), batch("llama", length=7)
    settings = {
        "max_new_tokens": 8,
        "min_new_tokens": 8,
        "do_sample": False,
        "cache_implementation": "static",
    }
    expected = model.generate(**prompt, **settings)
    with recording() as run:
        known = []
        model.register_forward_hook(lambda *_: known.append(len(set(run.forms))))
        model.forward = torch.compile(model.forward, backend="pto", options={"strict": True})
        assert torch.equal(model.generate(**prompt, **settings), expected)
    assert run.names.count("attention") == 8
    assert known[2] == known[-1]
