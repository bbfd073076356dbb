"""However attention is spelled, it becomes one attention kernel, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pto_inductor.lowering.expr import postorder
from pto_inductor.scheduler.form import ROW
from tests.graphs.harness import check, compiled, recording

B, H, S, T, D = 2, 4, 9, 13, 8
LOWEST = torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def inputs(*extras, dtype=torch.float32, batch=(B, H), queries=S, key_heads=None):
    key_batch = (*batch[:-1], key_heads) if key_heads else batch
    shapes = (*batch, queries, D), (*key_batch, T, D), (*key_batch, T, D), *extras
    return lambda: [torch.randn(shape).to(dtype) for shape in shapes]


def gap(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def repeated(x):
    return x[:, :, None].expand(B, 2, 2, T, D).reshape(B, H, T, D)


def by_hand(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.max(-1, keepdim=True).values.detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def through_its_maximum(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def normalised_last(q, k, v):
    scores = q @ k.mT
    weights = torch.exp(scores - scores.amax(-1, True))
    return (weights @ v) / weights.sum(-1, True)


def zeroed_last(q, k, v):
    """The first rows are wholly masked, and their NaNs are replaced."""
    masked = gap(q, k) < 3
    return (q @ k.mT).masked_fill(masked, -math.inf).softmax(-1).masked_fill(masked, 0) @ v


def math_path(q, k, v):
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, is_causal=True)[0]


SPELLINGS = {
    "plain": (lambda q, k, v: (q @ k.mT / math.sqrt(D)).softmax(-1) @ v, inputs()),
    "scale on the query": (lambda q, k, v: ((q * 0.3) @ k.mT).softmax(-1) @ v, inputs()),
    "learned temperature": (lambda q, k, v, t: (q @ k.mT * t.exp()).softmax(-1) @ v, inputs(())),
    "soft cap": (lambda q, k, v: (5 * torch.tanh(q @ k.mT / 5)).softmax(-1) @ v, inputs()),
    "learned bias": (lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, inputs((1, H, S, T))),
    "alibi": (lambda q, k, v, slope: (q @ k.mT - slope * gap(q, k).abs()).softmax(-1) @ v, inputs((H, 1, 1))),
    "window": (
        lambda q, k, v: (q @ k.mT).masked_fill((gap(q, k) < 0) | (gap(q, k) > 3), -math.inf).softmax(-1) @ v,
        inputs(),
    ),
    "triu": (lambda q, k, v: (q @ k.mT + torch.full((S, T), -math.inf).triu(1)).softmax(-1) @ v, inputs()),
    "rows absorbed by finfo.min": (
        lambda q, k, v: (q @ k.mT + torch.where(gap(q, k) >= 3, 0.0, LOWEST)).softmax(-1) @ v,
        inputs(),
    ),
    "rows of -inf": (
        lambda q, k, v: (q @ k.mT).masked_fill(gap(q, k) < 3, -math.inf).softmax(-1) @ v,
        inputs(),
    ),
    "rows of -inf in sdpa": (lambda q, k, v: sdpa(q, k, v, gap(q, k) >= 3), inputs()),
    "einsum": (
        lambda q, k, v: torch.einsum("bhst,bhtd->bshd", torch.einsum("bhsd,bhtd->bhst", q, k).softmax(-1), v),
        inputs(),
    ),
    "baddbmm": (
        lambda q, k, v, mask: torch.baddbmm(mask.detach(), q, k.mT, alpha=0.3).softmax(-1).bmm(v),
        inputs((1, S, T), batch=(H,)),
    ),
    "matrices": (lambda q, k, v: (q @ k.T).softmax(-1) @ v, inputs(batch=())),
    "five dimensions": (lambda q, k, v: sdpa(q, k, v, is_causal=True), inputs(batch=(2, 3, 2))),
    "fp32 softmax in bf16": (
        lambda q, k, v: (q @ k.mT * 0.3).softmax(-1, dtype=torch.float32).to(q.dtype) @ v,
        inputs(dtype=torch.bfloat16),
    ),
    "sdpa in bf16": (lambda q, k, v: sdpa(q, k, v, is_causal=True), inputs(dtype=torch.bfloat16)),
    "sdpa's math path": (math_path, inputs()),
    "sdpa's CPU op": (
        lambda q, k, v: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)[0],
        inputs(key_heads=2),
    ),
    "repeated keys": (lambda q, k, v: (q @ repeated(k).mT).softmax(-1) @ repeated(v), inputs(key_heads=2)),
    "enable_gqa": (lambda q, k, v: sdpa(q, k, v, enable_gqa=True), inputs(key_heads=2)),
    "one key head": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, inputs(key_heads=1)),
    "one query": (sdpa, inputs(queries=1)),
    "dropout": (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.25) @ v, inputs()),
    "dropout in sdpa": (lambda q, k, v: sdpa(q, k, v, dropout_p=0.25), inputs()),
    "softmax by hand": (by_hand, inputs()),
    "through its maximum": (through_its_maximum, inputs()),
    "normalised after the matmul": (normalised_last, inputs()),
    "zeroed after the softmax": (zeroed_last, inputs()),
    "squares over their sum": (lambda q, k, v: (w := (q @ k.mT) ** 2) / w.sum(-1, True) @ v, inputs()),
    "steadied twice": (lambda q, k, v: ((s := q @ k.mT) - s.amax(-1, True)).softmax(-1) @ v, inputs()),
    "through log_softmax": (lambda q, k, v: (q @ k.mT).log_softmax(-1).exp() @ v, inputs()),
    "transposed": (lambda q, k, v: v.mT @ (k @ q.mT).softmax(-2), inputs()),
    "sigmoid for softmax": (lambda q, k, v: (q @ k.mT).sigmoid() @ v, inputs()),
}
FORWARD_SPELLINGS = {
    "head mask": (lambda q, k, v, on: ((q @ k.mT).softmax(-1) * on) @ v, inputs((H, 1, 1))),
    "logsumexp beside it": (lambda q, k, v: ((s := q @ k.mT).logsumexp(-1), s.softmax(-1) @ v), inputs()),
    "repeat": (lambda q, k, v: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)), inputs(key_heads=2)),
    "equal keys": (lambda q, k, v: sdpa(q, k[:, :, :1].expand(B, H, T, D), v), inputs()),
    "one key": (lambda q, k, v: sdpa(q, k[:, :, :1], v[:, :, :1]), inputs()),
}


def chains(run):
    """The launches of forward kernels that hold both matmuls."""
    return run.count("attention") + run.count("chained_matmul")


@pytest.mark.parametrize("name", [*SPELLINGS, *FORWARD_SPELLINGS])
def test_a_spelling_becomes_one_attention_kernel(name):
    run = check(*{**SPELLINGS, **FORWARD_SPELLINGS}[name])
    assert chains(run) == 1
    assert not run.left("mm", "softmax", "attention", "repeat")


def test_a_wholly_masked_row_spreads_no_nan_to_the_gradients_of_the_others():
    """This is a stated exception: in eager, that row's weights are NaN for every key."""
    (by_hand, make_inputs), (safe, _) = SPELLINGS["rows of -inf"], SPELLINGS["rows of -inf in sdpa"]
    q, k, v = (each.requires_grad_() for each in make_inputs())
    with recording() as run:
        results = compiled(by_hand)(q * D**-0.5, k, v), safe(q, k, v)
        ours, expected = (torch.autograd.grad(each[..., 3:, :].square().sum(), (k, v)) for each in results)
    torch.testing.assert_close(ours, expected)
    assert run.count("attention_gradient") == 1


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "rows of -inf"])
def test_a_spelling_trains_through_one_gradient_kernel(name):
    run = check(*SPELLINGS[name], grad=True)
    assert chains(run) == run.count("attention_gradient") == 1
    assert not run.left("mm", "softmax", "attention")
    square = [
        each
        for given in run.arguments
        for each in given
        if torch.is_tensor(each) and each.shape[-2:] in ((S, T), (T, S))
    ]
    assert all(each.dtype == torch.bool for each in square) or name in ("learned bias", "baddbmm")


@pytest.mark.parametrize("trained", ["q", "k", "v", "qv"])
def test_frozen_inputs_get_no_gradient(trained):
    def attend(*tensors):
        return sdpa(
            *(each if name in trained else each.detach() for name, each in zip("qkv", tensors, strict=True))
        )

    run = check(attend, inputs(), grad=True)
    assert len(run.forms[-1].outputs) == len(trained)
    assert not run.left("mm", "softmax")


def test_gradients_where_the_value_has_the_shape_of_the_output():
    check(lambda q, k, v: (q @ k.T).softmax(-1) @ v, lambda: [torch.randn(1, D) for _ in range(3)], grad=True)


def two_terms(q, k, v, a, b):
    return ((q @ k.mT + a @ b) * 0.3).masked_fill(gap(q, k) < 0, -math.inf).softmax(-1) @ v


def three_scaled_terms(q, k, v, a, b):
    return (q @ k.mT / 4 + 0.5 * (a @ b) + q[..., :4] @ b).softmax(-1) @ v


def sink(q, k, v, sinks, *_):
    scores = (q @ k.mT * 0.3).masked_fill(gap(q, k) < 2, -math.inf)
    joined = torch.cat([scores, sinks[..., :1, :1].expand(*scores.shape[:-1], 1)], -1)
    joined = joined - joined.max(-1, keepdim=True).values
    return joined.softmax(-1)[..., :-1] @ v


def leading_columns(q, k, v, extra, *_):
    return torch.cat([extra, q @ k.mT], -1).softmax(-1, dtype=torch.float32).to(v.dtype)[..., 4:] @ v


def kept_columns_overlap_the_extra_ones(q, k, v, extra, *_):
    return torch.cat([extra, q @ k.mT], -1).softmax(-1)[..., 3:-1] @ v


def with_extras(**options):
    return inputs((B, H, options.get("queries", S), 4), (B, H, 4, T), **options)


@pytest.mark.parametrize("function", [two_terms, three_scaled_terms, sink, leading_columns])
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_extra_terms_and_columns_store_no_scores(function, dtype, dynamic):
    run = check(function, with_extras(dtype=dtype), dynamic=dynamic)
    assert chains(run) == 1 and not run.left("mm", "softmax")
    assert all(
        each.shape[-2:] != (S, T) for launch in run.arguments for each in launch if torch.is_tensor(each)
    )


@pytest.mark.parametrize("function", [two_terms, sink, kept_columns_overlap_the_extra_ones])
@pytest.mark.parametrize("grad", [False, True])
def test_extra_terms_and_columns_that_are_stored_leave_no_softmax_in_aten(function, grad):
    assert not check(function, with_extras(queries=3), grad=grad).left("softmax")


def test_summed_matmuls_of_another_rank_or_layout():
    def broadcast(q, k, v, a, b):
        return (q[0, 0] @ k[0, 0].T + a[0, :1] @ b[0, 0]).softmax(-1).sum(0)

    def channels_last(q, k, v, a, b):
        scores = (q @ k.mT).contiguous(memory_format=torch.channels_last) + a @ b
        return scores.permute(0, 2, 3, 1).softmax(-1)

    check(broadcast, with_extras())
    check(channels_last, with_extras())


def test_a_sink_beside_a_number_of_keys_that_turns_out_to_be_zero():
    def attend(q, k, v):
        k, v = (each[0, 0][k[0, 0, :, 0] > 100] for each in (k, v))
        return torch.cat([q[0, 0] @ k.T, q[0, 0, :, :1]], -1).softmax(-1)[:, : k.shape[0]] @ v

    check(attend, inputs(), fullgraph=True)


@pytest.mark.parametrize("extra", [0, 1])
def test_a_rounding_of_the_weights_that_fp32_shows_is_kept(extra):
    def attend(q, k, v):
        scores = torch.cat([q @ k.mT, q[..., :1]], -1) if extra else q @ k.mT
        return scores.softmax(-1)[..., :T].bfloat16().float() @ v

    check(attend, inputs())


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_sink_that_is_not_finite(value):
    check(lambda q, k, v: sink(q, k, v, q.new_full((1, 1), value)), inputs())


def test_sdpa_and_written_out_attention_share_a_kernel():
    def both(q, k, v):
        return sdpa(q, k, v, scale=0.5), torch.ops.aten._safe_softmax(q @ k.mT * 0.5, -1) @ v

    first, second = check(both, inputs()).forms
    assert first == second


def test_a_causal_mask_stays_index_arithmetic():
    (form,) = check(*SPELLINGS["triu"]).forms
    assert len(form.operands) == 3 and ROW.index in postorder(form.values)


def test_grouped_heads_are_the_rows_when_decoding_and_keys_are_not_copied():
    q, k, v = inputs(queries=1, key_heads=2)()
    with recording() as run:
        compiled(lambda q, k, v: (q @ repeated(k).mT).softmax(-1) @ repeated(v))(q, k, v)
    query, key, _ = run.arguments[0]
    assert query.shape[-2:] == (2, D)
    assert key.data_ptr() == k.data_ptr() and key.numel() == k.numel()


def test_the_result_is_written_in_its_readers_layout():
    run = check(lambda q, k, v: sdpa(q, k, v).transpose(1, 2).reshape(B, S, H * D), inputs())
    assert run.forms[0].outputs[0].nesting == (0, 2, 1, 3) and not run.unfused


def test_what_is_saved_for_backward_is_linear_in_the_length():
    def saved_elements(length):
        q, k, v = (torch.randn(1, 2, length, D, requires_grad=True) for _ in range(3))
        sizes = []
        with (
            recording(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x),
        ):
            compiled(SPELLINGS["window"][0])(q, k, v)
        return sum(sizes)

    assert saved_elements(128) == 2 * saved_elements(64)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_with_score_and_mask_functions():
    block_mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 5), None, None, S, T, device="cpu")

    def attend(q, k, v, slopes):
        def score(score, b, h, i, j):
            return torch.tanh(score) + slopes[h] * (j - i)

        return flex_attention(q, k, v, score, block_mask, enable_gqa=True, return_lse=True)

    run = check(attend, inputs((H,), key_heads=2))
    assert chains(run) == 1
    assert not run.left("mm", "softmax", "attention")


class SelfAttention(torch.nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(16, 2, batch_first=True)
        self.need_weights = need_weights

    def forward(self, x, padding):
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=self.need_weights)


def padded_tokens():
    return torch.randn(B, S, 16), torch.arange(S) >= torch.tensor([[S], [5]])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights, grad):
    run = check(SelfAttention(need_weights).train(grad), padded_tokens, grad=grad)
    assert not run.left("softmax", "attention")
    assert chains(run) == (not need_weights)
    assert run.count("attention_gradient") == (grad and not need_weights)


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder_layer(norm_first):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()

    def make_inputs():
        x, padding = padded_tokens()
        return x, None, padding if norm_first else None

    run = check(layer, make_inputs)
    assert chains(run) == 1 and not run.left("softmax", "transformer", "norm", "mm")


def _npu_attention(q, k, v, heads, layout, pse=None, padding=None, mask=None, scale=1.0):
    """What `torch_npu.npu_fusion_attention` computes, for the few arguments that these tests give."""
    q, k, v = (each.transpose(1, 2) if layout == "BSND" else each for each in (q, k, v))
    out = sdpa(q, k, v, None if mask is None else ~mask, scale=scale, enable_gqa=True)
    return (out.transpose(1, 2) if layout == "BSND" else out).contiguous(), q.new_zeros(1)


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
def test_a_direct_call_of_torch_npus_attention(layout):
    def attend(q, k, v):
        mask = gap(q, k) < 0
        q, k, v = (each.transpose(1, 2) if layout == "BSND" else each for each in (q, k, v))
        return torch.ops.npu.npu_fusion_attention(q, k, v, H, layout, atten_mask=mask, scale=0.3)[0]

    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define(
            "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
            "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.) "
            "-> (Tensor, Tensor)"
        )
        library.impl("npu_fusion_attention", _npu_attention, "CompositeExplicitAutograd")
        run = check(attend, inputs(key_heads=2))
    assert run.names == ["attention"] and not run.unfused


def test_float64_attention_stays_in_aten():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        run = check(sdpa, inputs(dtype=torch.float64))
    assert not run.forms and run.left("attention")
