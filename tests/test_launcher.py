"""What is decided at launch: buckets, split keys, and the keys that a mask tensor leaves."""

import math

import pytest
import torch
import torch.nn.functional as F

import pto_inductor
from pto_inductor.options import Options
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.scheduler.host import chunks
from tests.graphs.harness import assert_like_eager, check
from tests.templates import samples


def kernel_names(run):
    return [kernel.name for kernel in run.report.kernels]


@pytest.mark.parametrize(
    "make", [samples.attention, samples.masked_attention, samples.causal_attention, samples.dropout_attention]
)
def test_decoding_splits_the_keys_over_blocks(make):
    sample = make(6, 1543, torch.float32)
    with pto_inductor.explain() as report:
        (actual,) = Launcher(sample.form, Options(target="sim", split="columns"))(*sample.args)
    assert [kernel.name for kernel in report.kernels] == ["attention_kernel", "merge_attention_kernel"]
    assert actual.transpose(1, 2).is_contiguous()
    assert_like_eager(actual.contiguous(), *sample.expected(), *sample.expected(torch.float64))


@pytest.mark.parametrize(("target", "dtype"), [("sim", torch.bfloat16), ("cpu", torch.float32)])
def test_a_wide_loss_trains_in_chunks(monkeypatch, target, dtype):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 32)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 32 * 20)

    def make_inputs():
        x, w, bias = torch.randn(33, 1030), torch.randn(45, 1030) / 32, torch.randn(45)
        return x.to(dtype), w.to(dtype), bias.to(dtype), torch.randint(45, (33,))

    def loss(x, w, bias, labels):
        return F.cross_entropy(F.linear(x, w, bias), labels)

    run = check(loss, make_inputs, grad=True, target=target, split="none")
    assert "chunk_of_weights_kernel" in kernel_names(run) and not run.left("mm", "softmax", "chained")
    assert all(
        each.numel() != 33 * 45 for launch in run.arguments for each in launch if torch.is_tensor(each)
    )


def test_chunks_of_weights_vary_along_an_axis_that_only_the_value_has():
    def chain(q, k, v):
        heads = torch.arange(len(v))[:, None, None]
        return (q.expand(len(v), -1, -1) @ k.expand(len(v), -1, -1).mT + heads).relu() @ v

    compiled = torch.compile(chain, backend="pto", dynamic=True, options={"strict": True, "target": "sim"})
    with pto_inductor.explain() as report:
        for width in (256, 520):  # in one bucket, so the chain is still fused when it has grown too wide
            inputs = torch.randn(1, 33, 16), torch.randn(1, 1030, 16), torch.randn(3, 1030, width)
            torch.testing.assert_close(compiled(*inputs), chain(*inputs), atol=1e-3, rtol=1e-4)
    assert "chunk_of_weights_kernel" in [kernel.name for kernel in report.kernels]


def _padded(length=300):
    """Right padding, left padding, and a sequence that is all padding."""
    positions = torch.arange(length)
    real = torch.stack([positions < 40, positions >= 250, positions < 0])[:, None, None, :]
    keep = real & (positions[:, None] >= positions)
    return *(torch.randn(3, 2, length, 16) for _ in range(3)), keep


def _with_sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=keep)


def _with_lowest(q, k, v, keep):
    return (q @ k.mT / 4 + torch.where(keep, 0.0, torch.finfo(q.dtype).min).to(q.dtype)).softmax(-1) @ v


def _with_both(q, k, v, keep):
    """A row whose only keys that are not padding lie in its future gives its weight to the padding."""
    padding = torch.where(keep.any(-2, keepdim=True), 0.0, torch.finfo(q.dtype).min).to(q.dtype)
    future = torch.arange(q.shape[-2])[:, None] < torch.arange(k.shape[-2])
    return ((q @ k.mT / 4).masked_fill(future, -math.inf) + padding).softmax(-1) @ v


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("function", [_with_sdpa, _with_lowest, _with_both])
def test_a_mask_tensor_is_searched_for_its_live_keys(function, target):
    run = check(function, _padded, target=target)
    assert "find_key_ranges_kernel" in kernel_names(run)


def test_keys_that_a_mask_tensor_excludes_are_not_read():
    q, k, v = (torch.randn(1, 2, 300, 16) for _ in range(3))
    mask = torch.zeros(1, 1, 1, 300).masked_fill(torch.arange(300) >= 100, torch.finfo(torch.float32).min)

    def attend(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    expected = attend(q, k, v, mask)
    v[..., 100:, :] = math.nan
    compiled = torch.compile(attend, backend="pto", options={"strict": True, "target": "sim"})
    torch.testing.assert_close(compiled(q, k, v, mask), expected)


@pytest.mark.parametrize("masked", [False, True])
def test_twenty_lengths_take_one_compilation_and_at_most_three_kernels(masked):
    def attend(q, k, v, mask):
        return (q @ k.mT * 0.25 + (mask if masked else 0)).softmax(-1) @ v

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(attend, backend="pto", dynamic=True, options={"strict": True})
    lengths = [37, *(round(2 * 1000 ** (step / 18)) for step in range(19))]
    with pto_inductor.explain() as report:
        for length in lengths:
            inputs = [*(torch.randn(1, 3, length, 16) for _ in range(3)), torch.randn(1, 1, 1, length)]
            torch.testing.assert_close(compiled(*inputs), attend(*inputs))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert len(report.kernels) <= 3
    assert sum(kernel.launches for kernel in report.kernels if "attention" in kernel.name) == len(lengths)


def test_meta_tensors_get_the_source_of_real_ones():
    sample = samples.causal_attention(70, 90, torch.bfloat16)
    with pto_inductor.explain() as report:
        for args in (sample.args, [arg.to("meta") for arg in sample.args]):
            Launcher(sample.form, Options(target="sim"))(*args)
    assert [kernel.launches for kernel in report.kernels] == [2]


def test_a_repeated_launch_follows_the_target_and_reaches_a_report(monkeypatch):
    sample = samples.vector_only(5, 70, torch.float32)
    launcher = Launcher(sample.form, Options())

    def is_modelled():
        with pto_inductor.explain() as report:
            launcher(*sample.args)
        (kernel,) = report.kernels
        return kernel.modelled_us is not None

    assert not is_modelled() and not is_modelled()
    with pto_inductor.target("sim"):
        assert is_modelled()
    assert not is_modelled()
    monkeypatch.setenv("PTO_TARGET", "sim")
    assert is_modelled()


def test_a_repeated_launch_follows_new_tensors_strides_and_scalars():
    def scaled(x, w, scale):
        return (x @ w / scale).sigmoid()

    compiled = torch.compile(scaled, backend="pto", dynamic=True, options={"strict": True, "preload": 0})
    with pto_inductor.explain() as report:
        cases = [(12, 2.0), (12, 2.0), (15, 2.0), (12, 3.0), (12, 2.0)]
        inputs = [(torch.randn(7, pitch)[:, :9], torch.randn(9, 5), scale) for pitch, scale in cases]
        results = [compiled(*each) for each in inputs]
    assert sum(kernel.launches for kernel in report.kernels) == len(cases)
    torch.testing.assert_close(results, [scaled(*each) for each in inputs])
