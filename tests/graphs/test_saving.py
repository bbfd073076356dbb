"""What the backward pass computes again: logits, scores with sinks or two matmuls, norms and activations."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

from tests.graphs.harness import check, compiled, recording
from tests.graphs.saved import saving

ROWS, CLASSES, KEYS = 14, 37, 11


def with_z_loss(logits, labels, teacher):
    capped = 5 * torch.tanh(logits / 5)
    return 0.01 * capped.logsumexp(-1).square().mean() + F.cross_entropy(capped, labels)


def spelled_out(logits, labels, teacher):
    shifted = logits - logits.max(-1, keepdim=True).values
    return (shifted.exp().sum(-1, keepdim=True).log() - shifted.gather(1, labels[:, None])).mean()


def distilled(logits, labels, teacher):
    return F.kl_div((logits / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")


def classes_second(logits, labels, teacher):
    turned = logits.view(2, -1, CLASSES).mT.to(logits.dtype, copy=True)  # as autocast does
    return F.cross_entropy(turned, labels.view(2, -1), label_smoothing=0.1)


def picked_second(logits, labels, teacher):
    return F.nll_loss(logits.view(2, -1, CLASSES).log_softmax(-1).mT, labels.view(2, -1))


LOSSES = {
    "z-loss and soft cap": with_z_loss,
    "spelled out": spelled_out,
    "KL": distilled,
    "cross-entropy and KL": lambda *given: F.cross_entropy(*given[:2]) + distilled(*given),
    "probabilities": lambda logits, labels, teacher: F.cross_entropy(logits, teacher.abs()),
    "smoothing, with the classes second": classes_second,
    "log-probabilities with the classes second": picked_second,
}


def projected():
    labels, teacher = torch.randint(CLASSES, (ROWS,)), torch.randint(-4, 4, (ROWS, CLASSES), dtype=torch.int8)
    return torch.randn(ROWS, 8), torch.randn(CLASSES, 8), labels, teacher


def stores_its_plane(form):
    return any({form.held, form.streamed} <= set(output.dims) for output in form.outputs)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_stores_no_logits_in_either_pass(name):
    with saving() as saved:
        run = check(lambda x, w, y, t: LOSSES[name](x @ w.T, y, t.float()), projected, grad=True)
    assert set(saved.multiples_of(ROWS * CLASSES)) <= {torch.int8}  # the teacher's, which the caller holds
    assert run.names.count("chained_matmul") == 2 and run.report.matmul_share == 1
    assert not run.left("softmax", "exp", "nll", "scatter")
    assert not [form.name for form in run.forms if form.stages.early and stores_its_plane(form)]


def test_attention_straight_into_a_loss_keeps_its_gradient_kernel():
    def loss(q, k, v, labels):
        return F.cross_entropy(F.scaled_dot_product_attention(q, k, v).flatten(0, 2), labels)

    run = check(loss, lambda: (*torch.randn(3, 1, 2, KEYS, 8), torch.randint(8, (2 * KEYS,))), grad=True)
    assert run.count("attention_gradient") and not run.left("attention", "bmm", "softmax")


def with_sinks(q, k, v, a, b, sinks):
    scores = q @ k.mT + torch.full((KEYS, KEYS), -math.inf).triu(1)
    joined = torch.cat([scores, sinks.expand(-1, KEYS, -1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :KEYS] @ v


def with_two_matmuls(q, k, v, a, b, sinks):
    return ((0.5 * (a @ b.mT) + q @ k.mT) * 0.3).softmax(-1) @ v


@pytest.mark.parametrize("attend", [with_sinks, with_two_matmuls])
def test_sinks_and_summed_matmuls_train_without_scores(attend):
    def inputs():
        return *torch.randn(3, 2, KEYS, 8), *torch.randn(2, 2, KEYS, 4), torch.randn(2, 1, 2)

    with saving() as saved:
        run = check(attend, lambda: [each.clone() for each in inputs()], grad=True)
    assert run.count("attention") == run.count("attention_gradient") == 1 and run.report.matmul_share == 1
    assert not saved.multiples_of(KEYS**2) and not saved.multiples_of(KEYS * (KEYS + 2))


def test_a_norm_an_activation_and_their_casts_are_not_saved():
    def block(x, gain, up, down):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            gate, value = (F.rms_norm(x, (8,), gain) @ up).chunk(2, -1)
            return (F.silu(gate) * value) @ down

    def inputs():
        return torch.randn(CLASSES, 8), torch.randn(8), torch.randn(8, 48), torch.randn(24, 8)

    with saving() as saved:
        run = check(block, inputs, grad=True, precision=torch.bfloat16)
    by_rows = sorted(each for each in saved.values() if each[0] % CLASSES == 0)
    assert by_rows == [(CLASSES, torch.float32), (CLASSES * 8, torch.float32), (CLASSES * 48, torch.bfloat16)]
    assert run.report.kernels and not run.left("silu", "norm", "mul")


@pytest.mark.parametrize("as_view", [False, True])
def test_returned_logits_that_are_overwritten_never_give_a_wrong_gradient(as_view):
    def loss(x, w, labels):
        logits = x @ w.T
        return F.cross_entropy(logits, labels), logits.view(2, -1, CLASSES) if as_view else logits

    x, w, labels, _ = projected()
    (expected,) = torch.autograd.grad(loss(x.requires_grad_(), w, labels)[0], x)
    noticed = pytest.raises(RuntimeError, match="modified by an inplace operation")
    with recording(), contextlib.nullcontext() if as_view else noticed:
        total, logits = compiled(loss)(x, w, labels)
        logits.detach().zero_()
        torch.testing.assert_close(torch.autograd.grad(total, x)[0], expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_that_are_not_differentiated_get_no_zeros_and_the_report_says_what_is_kept(dynamic):
    def loss(x, w, labels):
        logits = x @ w.T
        return F.cross_entropy(logits, labels), logits, x.cumsum(0)  # the last one's zeros have to be made

    x, w, labels, _ = projected()
    with recording() as run:
        ours, eager = (f(x.requires_grad_(), w, labels)[0] for f in (compiled(loss, dynamic=dynamic), loss))
        launched = len(run.forms)
        torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (ours, eager)))
    read = [each for given in run.arguments[launched:] for each in given if torch.is_tensor(each)]
    logits_sized = [each for each in read if each.numel() == ROWS * CLASSES]
    assert logits_sized and all(each.any() for each in logits_sized)
    text = " ".join(str(run.report).split())
    assert "1 forward and 1 backward" in text
    assert f"keeps {4 * ROWS * CLASSES:,} bytes of logits" in text and "Return only the loss" in text


def test_both_passes_round_the_logits_alike_under_autocast():
    def loss(x, w, labels, teacher):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return F.kl_div((x @ w.T).log_softmax(-1), teacher.float().softmax(-1), reduction="batchmean")

    check(loss, projected, grad=True, precision=torch.bfloat16)


def test_the_report_names_the_op_that_has_scores_saved():
    q, k, v = (torch.randn(KEYS, 8, requires_grad=True) for _ in range(3))
    with recording() as run:
        compiled(lambda q, k, v: (q @ k.T).sin().softmax(-1) @ v)(q, k, v)
    text = " ".join(str(run.report).split())
    assert f"keeps {2 * 4 * KEYS**2} bytes of scores" in text and "attention with sin" in text


def randoms(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def backward_forms(run, forward):
    """For each kernel after the first so many: its matmuls, its whole results and its sums."""
    whole = [[form.streamed in each.dims for each in form.outputs] for form in run.forms]
    counts = zip(run.forms, whole, strict=True)
    return [(len(form.stages.early), sum(each), each.count(False)) for form, each in counts][forward:]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bias_and_an_activation_get_their_gradients_from_the_matmuls_kernel(dynamic):
    def mlp(x, up, bias, down):
        return F.gelu(F.linear(x, up, bias)) @ down

    inputs = randoms((3, ROWS, 136), (40, 136), (40,), (40, 136))
    run = check(mlp, inputs, grad=True, dynamic=dynamic)
    assert backward_forms(run, 1) == [(1, 2, 1)] and not run.left("sum", "gelu")


def test_a_gates_two_gradients_and_its_result_share_a_kernel():
    def gated(gate, up, down):
        return (F.silu(gate) * up) @ down

    run = check(gated, randoms((ROWS, 40), (ROWS, 40), (40, 24)), grad=True)
    assert backward_forms(run, 1) == [(1, 3, 0)]


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_gain_and_its_bias_are_summed_together(target):
    def norm(x, gain, bias):
        return F.layer_norm(x, gain.shape, gain, bias)

    run = check(norm, randoms((2, CLASSES, 24), 24, 24), grad=True, target=target, tile={"m": 16, "n": 64})
    assert sorted(backward_forms(run, 1)) == [(0, 0, 2), (0, 1, 0)]


def test_kernels_do_not_merge_across_a_write():
    def function(x, cache, slots, rows):
        early, old = (2 * x + 1).sin(), cache.sin()
        cache.index_copy_(0, slots, rows)
        return early, old, x * cache + 1

    def inputs():
        return torch.randn(ROWS, 40), torch.randn(ROWS, 40), torch.tensor([1]), torch.randn(1, 40)

    assert check(function, inputs).names[0] == "mul_add"


def test_kernels_do_not_merge_around_an_op_that_joins_them():
    def function(x):
        first = 2 * x + 1
        return first, x * first.sin()

    assert len(check(function, randoms((ROWS, 40))).forms) == 2


def test_adapters_store_neither_their_products_nor_a_scaled_gradient():
    def adapted(x, frozen, a, b):
        return x @ frozen.detach() + x @ a @ b * 0.5

    def gated(x, *weights):
        return F.silu(adapted(x, *weights[:3])) * adapted(x, *weights[3:])

    run = check(gated, randoms((CLASSES, 136), *[(136, 144), (136, 4), (4, 144)] * 2), grad=True)
    paired = [each for each in backward_forms(run, 0) if each[0] == 2]
    assert len(paired) == 4 and (0, 2, 0) in backward_forms(run, 2) and not run.left("mul", "add.")
