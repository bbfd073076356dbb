"""Autograd's features and `torch.distributed` work around fused attention."""

import copy
import datetime
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from pto_inductor import chip
from tests.graphs.harness import check, compiled, recording

HEAD = 8


class Block(torch.nn.Module):
    def __init__(self, width=4 * HEAD):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def qkv():
    return [torch.randn(2, 2, 11, HEAD) for _ in range(3)]


def capped(q, k, v):
    return (3 * torch.tanh(q @ k.mT / 3)).softmax(-1) @ v


def is_fused_backward(run):
    return run.count("attention_gradient") and not run.left("bmm", "softmax")


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_checkpointing(dropout):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.sin(), k, v, dropout_p=dropout) * 2

    run = check(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False), qkv, grad=True)
    assert is_fused_backward(run) and run.names.count("attention") == 2


def test_a_checkpointed_result_that_its_own_gradient_needs():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).tanh()

    run = check(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False), qkv, grad=True)
    assert is_fused_backward(run)


def test_sdpa_is_one_kernel_in_each_pass():
    run = check(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=True).tanh(), qkv, grad=True
    )
    assert run.names[0] == "attention" and is_fused_backward(run)


def test_logits_and_shifted_labels_are_both_saved():
    def loss(x, w, labels):
        logits = x @ w
        return logits, F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].contiguous().flatten())

    run = check(
        loss, lambda: (torch.randn(2, 9, 8), torch.randn(8, 20), torch.randint(20, (2, 10))), grad=True
    )
    assert not run.left("softmax", "nll")


def test_autocast():
    def attend(*inputs):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return capped(*inputs)

    run = check(attend, qkv, grad=True, precision=torch.bfloat16)
    assert is_fused_backward(run) and run.forms[-1].operands[0].dtype == torch.bfloat16


def test_a_derivative_with_no_kernel_form_is_left_to_aten_with_a_reason():
    run = check(lambda q, k, v: (q @ k.mT).sin().softmax(-1) @ v, qkv, grad=True)
    assert run.forms and {"aten.cos": "the chip has no instruction for it"}.items() <= {
        (each.op, each.reason) for each in run.report.fallbacks
    }


def test_collectives_keep_their_order():
    calls = []
    with torch.library._scoped_library("_c10d_functional", "FRAGMENT") as library:
        library.define("logged(Tensor x, str name) -> Tensor")
        library.impl("logged", lambda x, name: calls.append(name) or x.clone(), "CPU")
        library.impl("logged", lambda x, name: torch.empty_like(x), "Meta")
        logged = torch.ops._c10d_functional.logged

        def attend(q, k, v):
            v, k = logged(v, "first"), logged(k, "second")
            scores = q @ k.mT
            between = logged(q, "third")
            return logged(scores.softmax(-1) @ v, "last"), between

        with recording() as run:
            compiled(attend)(*qkv())
    assert run.names == ["attention"] and calls == ["first", "second", "third", "last"]


def test_a_factor_that_is_the_last_step_of_another_op():
    def function(x, k, v):
        return (x.var(-1, keepdim=True) @ k.mT).square().softmax(-1) @ v

    run = check(function, lambda: (torch.randn(20, 9), torch.randn(30, 1), torch.randn(30, 8)), grad=True)
    assert "attention" in run.names


def test_dynamic_lengths():
    assert is_fused_backward(check(capped, qkv, grad=True, dynamic=True))


def test_gradients_accumulate_over_a_retained_graph_and_repeat_exactly():
    inputs = [each.requires_grad_() for each in qkv()]
    with recording() as run:
        loss = compiled(capped)(*inputs).square().sum()
        loss.backward(retain_graph=True)
        first = [each.grad.clone() for each in inputs]
        loss.backward()
    assert is_fused_backward(run)
    assert all(torch.equal(each.grad, 2 * once) for each, once in zip(inputs, first, strict=True))
    torch.testing.assert_close(tuple(first), torch.autograd.grad(capped(*inputs).square().sum(), inputs))


def test_double_backward_raises_torchs_error():
    inputs = [each.requires_grad_() for each in qkv()]
    with recording(), pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        (gradient,) = torch.autograd.grad(
            compiled(capped)(*inputs).square().sum(), inputs[0], create_graph=True
        )
        gradient.sum().backward()


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    block = Block()
    with recording(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss = compiled(block)(torch.randn(2, 5, 4 * HEAD)).sum()
        with torch.no_grad():
            block.out.weight.mul_(2)
        loss.backward()


def test_the_caller_may_overwrite_attentions_output_as_in_eager():
    inputs = [each.requires_grad_() for each in qkv()]
    with recording():
        ours, eager = (
            torch.autograd.grad(f(*inputs).mul_(3).square().sum(), inputs) for f in (compiled(capped), capped)
        )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-5)


def _data_parallel(block, x, rank):
    return compiled(torch.nn.parallel.DistributedDataParallel(block)), x[rank : rank + 1]


def _fully_sharded(block, x, rank):
    from torch.distributed.fsdp import fully_shard

    block.forward = compiled(block.forward)
    return fully_shard(block, mesh=dist.device_mesh.init_device_mesh("cpu", (2,))), x[rank : rank + 1]


def _tensor_parallel(block, x, rank):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
    return compiled(parallelize_module(block, dist.device_mesh.init_device_mesh("cpu", (2,)), plan)), x


def _train_on_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=200)
    )
    torch.manual_seed(0)
    original, x = Block(), torch.randn(2, 11, 4 * HEAD)
    expected = torch.autograd.grad(original(x).square().mean(), list(original.parameters()))
    for distribute in _data_parallel, _fully_sharded, _tensor_parallel:
        block = copy.deepcopy(original)
        with recording() as run:
            model, share = distribute(block, x, rank)
            model(share).square().mean().backward()
        gradients = [each.grad for each in block.parameters()]
        whole = tuple(each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients)
        torch.testing.assert_close(whole, expected)
        assert is_fused_backward(run), distribute.__name__
    dist.destroy_process_group()


def test_two_processes_give_the_gradients_of_one(tmp_path):
    torch.multiprocessing.spawn(_train_on_a_rank, (str(tmp_path),), nprocs=2)


@pytest.mark.parametrize("between", [torch.sigmoid, lambda x: x.sort(-1).values])
def test_a_reader_of_attentions_row_sums_leaves_its_inputs_alone(between):
    def function(q, k, v):
        scores = q @ k.mT
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        total, value = weights.sum(-1, keepdim=True), v.tanh()
        return value * total, (weights / total) @ between(value)

    assert check(function, qkv).count("attention") == 1


def grouped(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def repeated(q, k, v):
    k, v = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def heads(batch, tokens, *counts, dtype=torch.float32):
    return [torch.randn(batch, tokens, count, HEAD).to(dtype).transpose(1, 2) for count in counts]


def launches(run, name):
    return sum(kernel.launches for kernel in run.report.kernels if kernel.name.endswith(f"{name}_kernel"))


@pytest.mark.parametrize(
    ("function", "groups", "dtype", "target", "split"),
    [
        (grouped, 2, torch.float32, "sim", "none"),
        (grouped, 1, torch.bfloat16, "cpu", "none"),
        (repeated, 2, torch.bfloat16, "sim", "product"),
    ],
)
def test_grouped_heads_are_summed_by_the_gradients_own_kernels(function, groups, dtype, target, split):
    def inputs():
        return heads(2, 40, 6, groups, groups, dtype=dtype)

    run = check(function, inputs, grad=True, target=target, split=split, tile={"m": 32, "n": 32})
    assert run.forms[-1].members and not run.left("sum")
    assert launches(run, "sum_gradients") == (2 if split == "product" else 0)


def test_the_keys_of_a_single_head_are_shared_out():
    with mock.patch("torch.get_num_threads", return_value=4):
        run = check(grouped, lambda: heads(1, 800, 1, 1, 1), grad=True, target="cpu", split="columns")
    assert is_fused_backward(run) and launches(run, "sum_gradients") == 1


def test_the_gradient_skips_what_a_mask_tensor_excludes():
    gap = torch.arange(300)[:, None] - torch.arange(520)
    mask = (gap.abs() < 70) & (torch.arange(300)[:, None] > 4)

    def inputs():
        return *heads(1, 300, 2), *heads(1, 520, 1, 1), mask

    run = check(grouped, inputs, grad=True, split="columns")
    assert launches(run, "find_key_ranges") == 2 and launches(run, "sum_gradients") == 3


def with_added_mask(q, k, v, mask, dropout=0.0):
    return F.dropout((q @ k.mT + mask).softmax(-1), dropout) @ v


def padded_causal_mask(low):
    """The first entry is padded on the left, so that its first rows are wholly masked."""
    position = torch.arange(260)
    kept = (position[:, None] >= position) & torch.stack([position >= 7, position < 200])[:, None, None]
    return torch.zeros(kept.shape).masked_fill(~kept, low)


def test_a_row_that_finfo_min_covers_keeps_all_its_keys_in_the_gradient():
    mask = padded_causal_mask(torch.finfo().min)
    run = check(lambda *qkv: with_added_mask(*qkv, mask), lambda: heads(2, 260, 2, 2, 2), grad=True)
    assert launches(run, "find_masked_rows") == 1 and launches(run, "find_key_ranges") == 2


@pytest.mark.parametrize(("low", "dropout"), [(torch.finfo().min, 0.2), (-math.inf, 0.0)])
def test_the_gradient_does_not_read_rows_that_an_added_mask_excludes(low, dropout):
    mask, (q, k, v) = padded_causal_mask(low)[1:], heads(1, 260, 1, 1, 1)
    gradient = torch.randn(q.shape)
    gradient[:, :, :10] = math.nan
    with recording():
        attend = compiled(with_added_mask, tile={"m": 64, "n": 64})
        result = attend(*(each.requires_grad_() for each in (q, k, v)), mask, dropout)
        (found,) = torch.autograd.grad(result, v, gradient)
    assert found[:, :, :10].isnan().all() and found[:, :, 64:192].isfinite().all()


@pytest.mark.parametrize(("count", "groups", "share"), [(32, 8, 0.8), (4, 4, 0.7)])
def test_the_gradient_is_modelled_near_the_cubes_peak(count, groups, share):
    with torch.device("meta"):
        inputs = [torch.empty(1, n, 4096, 128, dtype=torch.bfloat16) for n in (count, groups, groups)]
    with recording() as run:
        result = compiled(grouped)(*(each.requires_grad_() for each in inputs))
        result.backward(torch.empty_like(result))
    (kernel,) = (each for each in run.report.kernels if each.name == "attention_gradient_kernel")
    peak = 2 * chip.CUBE_MACS_PER_CYCLE[16] * chip.CLOCK_MHZ * chip.CHIPS[chip.DEFAULT_CHIP].blocks
    assert 5 * count * 4096**2 * 128 / peak > share * kernel.modelled_us
