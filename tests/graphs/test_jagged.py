"""SDPA on jagged nested tensors."""

import pytest
import torch
import torch.nn.functional as F

from pto_inductor.lowering import Refusal
from pto_inductor.runtime import wrapper
from tests.graphs.harness import check, compiled, recording

OFFSETS = (0, 5, 5, 26, 27, 40)  # with an empty document, and one of a single token


def nested(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)


def attention(q, k, v, query_offsets, key_offsets, **options):
    """Torch has no causal attention for jagged tensors on a CPU, so eager takes each document alone."""
    if torch.compiler.is_compiling():
        operands = nested(q, query_offsets), nested(k, key_offsets), nested(v, key_offsets)
        return F.scaled_dot_product_attention(*operands, **options).transpose(1, 2).values()
    offsets = query_offsets, key_offsets, key_offsets
    documents = [
        x.transpose(0, 1).split(at.diff().tolist(), 1) for x, at in zip((q, k, v), offsets, strict=True)
    ]
    outs = [F.scaled_dot_product_attention(*each, **options) for each in zip(*documents, strict=True)]
    return torch.cat([each.transpose(0, 1) for each in outs]).contiguous()


def tokens(count, heads=2):
    return torch.randn(count, heads, 16)


def assert_fused(run):
    assert "attention" in " ".join(run.names) and not run.left("attention", "softmax", "mm", "item", "scalar")


def test_causal_attention_inside_documents_with_gradients():
    run = check(
        lambda q, k, v, offsets: attention(q, k, v, offsets, offsets, is_causal=True, scale=0.3),
        lambda: [tokens(40), tokens(40), tokens(40), torch.tensor(OFFSETS)],
        grad=True,
        fullgraph=True,
    )
    assert_fused(run)
    assert "attention_gradient" in run.names


def test_causal_attention_to_other_documents_with_fewer_heads():
    offsets = [torch.tensor(each, dtype=torch.int32) for each in (OFFSETS, (0, 9, 12, 20, 23, 30))]
    run = check(
        lambda *inputs: attention(*inputs, is_causal=True, enable_gqa=True),
        lambda: [tokens(40, heads=4), tokens(30), tokens(30), *offsets],
        fullgraph=True,
        target="cpu",
    )
    assert_fused(run)


def layer(x, weight):
    q, k, v = (F.linear(x, each).unflatten(-1, (2, 16)).transpose(1, 2) for each in weight)
    return x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(-2)


def batch(*lengths):
    parts = [torch.randn(length, 32) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True)


def assert_layer_is_eagers(function, x, weight):
    ours, eager = function(x, weight), layer(x, weight)
    assert ours.shape == eager.shape and ours.offsets() is x.offsets()
    results = []
    for out in ours, eager:
        for_x, for_weight = torch.autograd.grad(out.values().square().mean(), (x, weight))
        results.append((out.values(), for_x.values(), for_weight))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_layer_takes_and_gives_nested_tensors_of_any_lengths_in_one_graph():
    weight = (torch.randn(3, 32, 32) / 6).requires_grad_()
    with recording() as run, torch._dynamo.config.patch(error_on_recompile=True):
        function = compiled(layer, fullgraph=True)
        for lengths in (5, 19, 9), (21, 2, 14):
            assert_layer_is_eagers(function, batch(*lengths), weight)
    assert run.count("attention") == run.count("attention_gradient") == 2


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_where_the_kernel_is_refused_the_devices_sdpa_takes_the_packed_tokens(monkeypatch):
    def refuse(*arguments):
        raise Refusal("the head is too wide")

    monkeypatch.setattr(wrapper.Launcher, "__call__", refuse)
    x = nested(tokens(14), torch.tensor([0, 5, 14]))

    def function(x):
        return F.scaled_dot_product_attention(x, x, x)

    with recording() as run:
        torch.testing.assert_close(compiled(function)(x).values(), function(x).values())
    assert run.left("flash_attention")


def test_eager_and_other_backends_keep_torchs_own():
    def causal(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    torch._dynamo.reset()
    for function in causal, torch.compile(causal, backend="eager"):
        with pytest.raises(RuntimeError, match=r"No viable backend|CUDA driver"):
            function(nested(tokens(40), torch.tensor(OFFSETS)))
