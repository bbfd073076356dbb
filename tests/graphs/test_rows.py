"""Matmuls fuse with what follows them, and what lies between matmuls fuses too."""

import math

import pytest
import torch
import torch.nn.functional as F

from pto_inductor.lowering.expr import postorder
from pto_inductor.runtime import machines
from pto_inductor.scheduler.form import COLUMN, ROW
from pto_inductor.scheduler.recognition import cost, region
from pto_inductor.targets.cpu import processor
from tests.graphs.harness import check, compiled, recording

ROWS, K, N = 10, 8, 12


def tensors(*shapes, dtype=torch.float32):
    return lambda: [torch.randn(shape).to(dtype) for shape in shapes]


def linear(*extras, **options):
    return tensors((2, ROWS, K), (N, K), *extras, **options)


def rotary(x, cos, sin):
    x = x.transpose(1, 2)
    return x * cos + torch.cat([-x[..., K // 2 :], x[..., : K // 2]], -1) * sin


def rms_norm(x, w, residual, scale):
    h = F.linear(x, w) + residual
    return h, scale * (h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def split_gate(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


ONE_KERNEL = {
    "bias and gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), linear((N,))),
    "gated pair": (lambda x, w, up: F.silu(F.linear(x, w)) * F.linear(x, up), linear((N, K))),
    "halves of one matmul": (split_gate, linear()),
    "glu": (lambda x, w: F.glu(F.linear(x, w)), linear()),
    "layer norm": (
        lambda x, w, r, g: F.layer_norm(F.linear(x, w) + r, (N,), g, g),
        linear((2, ROWS, N), (N,)),
    ),
    "pre-norm residual": (rms_norm, linear((2, ROWS, N), (N,), dtype=torch.bfloat16)),
    "norm spelled out": (
        lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1).sqrt(),
        tensors((ROWS, N)),
    ),
    "norm of two dimensions": (lambda x: F.layer_norm(x, (ROWS, N)), tensors((3, ROWS, N))),
    "normalize": (lambda x, w: F.normalize(F.linear(x, w), dim=-1), linear()),
    "log_softmax": (lambda x, w: F.linear(x, w).log_softmax(-1), linear()),
    "logsumexp": (lambda x, w: F.linear(x, w).logsumexp(-1), linear()),
    "softmax down the columns": (lambda a, b: (a @ b).softmax(0), tensors((ROWS, K), (K, N))),
    "matrix times vector": (lambda a, b: (a @ b).relu(), tensors((ROWS, K), (K,))),
    "einsum": (lambda x, w: torch.einsum("bik,nk->bni", x, w).tanh().contiguous(), linear()),
    "rotary embedding": (rotary, tensors((2, ROWS, 3, K), (ROWS, K), (ROWS, K))),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name):
    run = check(*ONE_KERNEL[name])
    assert len(run.forms) == 1 and not run.unfused


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matmul_and_the_sum_of_its_rows_are_one_kernel(dtype, target):
    def gradients(upstream, w, saved):
        gradient = upstream @ w * (saved > 0)
        return gradient, gradient.sum(0)

    run = check(gradients, tensors((300, 40), (40, 150), (300, 150), dtype=dtype), target=target, preload=1)
    assert len(run.forms) == 1 and not run.unfused
    assert run.forms[0].outputs[1].dense == ROW  # it is stored as eager lays it out, with no copy


def test_a_norm_before_a_rotary_embedding_stays_with_its_matmul():
    def heads(x, w, cos, sin):
        return rotary(F.rms_norm(F.linear(x, w).unflatten(-1, (2, K)), (K,)), cos, sin)

    run = check(heads, tensors((2, ROWS, K), (2 * K, K), (ROWS, K), (ROWS, K)))
    assert len(run.forms) == 2 and not run.unfused


SPECIAL = [
    0.0,
    -0.0,
    1e-6,
    -1e-6,
    0.1,
    -0.5,
    1.0,
    -1.0,
    2.5,
    -3.0,
    30.0,
    -30.0,
    math.inf,
    -math.inf,
    math.nan,
]
FORMULAS = [
    *(torch.log1p, torch.expm1, torch.log2, torch.log10, torch.ceil, torch.reciprocal, torch.sign),
    *(F.softplus, F.elu, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.hardswish, F.mish, F.silu, F.relu6),
    *(lambda x, power=power: x**power for power in (3, -2, 0.5, -0.5, 0.3)),
    lambda x: 1.5**x,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-1, 0.5),
    lambda x: torch.where(x.isnan() ^ x.isinf(), 1.0, x),
    lambda x: torch.addcmul(x, x, x, value=0.5),
]


def test_formulas_match_eager_on_special_values():
    x = torch.tensor(SPECIAL)
    with recording() as run:
        results = compiled(lambda x: [formula(x) for formula in FORMULAS])(x)
    assert not run.unfused
    for result, formula in zip(results, FORMULAS, strict=True):
        torch.testing.assert_close(result, formula(x), rtol=2e-5, atol=1e-9, equal_nan=True)


def labelled(classes=N):
    def make():
        labels = torch.randint(0, classes, (ROWS,))
        labels[2] = -100
        return torch.randn(ROWS, K), torch.randn(classes, K), torch.randn(classes), labels

    return make


LOSSES = {
    "mean": {},
    "none": {"reduction": "none"},
    "weighted": {"weight": torch.arange(1.0, N + 1)},
    "smoothed": {"label_smoothing": 0.1, "reduction": "sum"},
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_stores_no_logits_in_either_direction(name):
    def loss(x, w, b, labels):
        return F.cross_entropy(F.linear(x, w, b), labels, **LOSSES[name])

    run = check(loss, labelled(), grad=True)
    assert not run.left("mm", "softmax", "nll")
    assert run.names.count("chained_matmul") == 2
    if name == "smoothed":  # its forward pass stores them for a moment
        return
    assert all(each.shape[-2:] not in ((ROWS, N), (N, ROWS)) for given in run.arguments for each in given)


@pytest.mark.parametrize("grad", [False, True])
def test_logits_beside_the_loss_come_from_the_same_kernel(grad):
    def loss(x, w, b, labels):
        logits = F.linear(x, w, b)
        return F.cross_entropy(logits, labels), logits

    run = check(loss, labelled(), grad=grad)
    assert not run.left("softmax", "nll", "addmm")
    assert any(COLUMN in output.dims for output in run.forms[0].outputs)


@pytest.mark.parametrize("label", [N, -1, 2**40])
def test_a_bad_label_raises_as_in_eager(label):
    x, w, _, labels = labelled()()
    labels[0] = label
    with recording(), pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        compiled(lambda x, w, labels: F.cross_entropy(x @ w.T, labels))(x, w, labels)


def test_equal_layers_share_one_form():
    def layers(x, *weights):
        for weight in weights:
            x = F.layer_norm(F.linear(x, weight).relu() + x, (K,))
        return x

    run = check(layers, tensors((ROWS, K), *[(K, K)] * 3))
    assert len(run.forms) == 3 and len(set(run.forms)) == 1


def test_a_transposed_operand_is_passed_as_a_view_and_a_gappy_one_is_copied():
    transposed, gappy = torch.randn(N, ROWS).T, torch.randn(2 * ROWS, 2 * N)[::2, ::2]
    with recording() as run:
        compiled(lambda x, a, b: x * a + b)(torch.randn(ROWS, N), transposed, gappy)
    assert [each.dense for each in run.forms[0].operands] == [COLUMN, ROW, COLUMN]
    assert run.arguments[0][1].data_ptr() == transposed.data_ptr()
    assert run.arguments[0][2].is_contiguous()


def test_a_big_expression_is_split():
    def long(x, *others):
        for other in others * 4:
            x = torch.tanh(x * other + 0.5)
        return x

    run = check(long, tensors(*[(ROWS, N)] * 21))
    assert len(run.forms) > 1 and not run.unfused
    for form in run.forms:
        assert len(form.operands) <= region.MAX_INPUTS + 4
        assert len(postorder(form.values)) <= 2 * region.MAX_OPS


def test_a_rounding_that_the_user_asks_for_is_kept():
    x = torch.randn(ROWS, N)
    with recording():
        assert torch.equal(compiled(lambda x: x - x.half().float())(x), x - x.half().float())


def on_processor(monkeypatch, name, *features, threads=2):
    found = {"cpu_name": name, **dict.fromkeys(features, True)}
    native = processor.instruction_set()
    monkeypatch.setattr(processor, "instruction_set", lambda: native)
    monkeypatch.setattr(processor, "_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(machines, "_aten_on_this_processor", machines._aten_on_this_processor.__wrapped__)
    monkeypatch.setattr(processor, "cpu_capabilities", lambda: found)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)


def test_on_the_cpu_what_would_lose_stays_in_aten_and_says_why(monkeypatch):
    on_processor(monkeypatch, "Intel Xeon")

    def mixed(small, large, w, wide):
        return small.tanh() * 2, large.tanh() * 2 + 1, F.linear(large, w, w[0]), (small[:1] @ wide).relu()

    run = check(mixed, tensors((4, 64), (4096, 64), (64, 64), (64, 2048)), target="cpu")
    reasons = {each.op: each.reason for each in run.report.fallbacks}
    assert run.names == ["tanh"]
    assert "too small" in reasons["aten.tanh"]
    assert "its bias" in reasons["aten.addmm"]
    assert "one fp32 row" in reasons["aten.mm"]


@pytest.mark.parametrize(
    ("name", "features", "dtype", "rows", "activation", "kernels"),
    [
        ("AMD EPYC", [], torch.float32, 1024, torch.nn.Identity(), 1),
        ("Intel Xeon", [], torch.float32, 512, torch.nn.Identity(), 1),
        ("Intel Xeon", [], torch.float32, 1024, torch.nn.Identity(), 0),
        ("Intel Xeon", [], torch.bfloat16, 1024, torch.nn.Identity(), 1),
        ("AMD EPYC", ["avx512_bf16"], torch.bfloat16, 512, torch.relu, 1),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], torch.bfloat16, 512, torch.relu, 0),
    ],
)
def test_on_the_cpu_a_large_matmul_goes_where_it_is_faster(
    monkeypatch, name, features, dtype, rows, activation, kernels
):
    on_processor(monkeypatch, name, *features)
    x, w = torch.ones(rows, 512, dtype=dtype), torch.ones(512, 512, dtype=dtype)
    with recording() as run:
        compiled(lambda x, w: activation(x @ w), target="cpu")(x, w)
    assert len(run.forms) == kernels and bool(run.left("mm")) == (not kernels)


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_bare_matmul_in_a_kernel(monkeypatch, target):
    on_processor(monkeypatch, "AMD EPYC")
    monkeypatch.setattr(cost, "LARGE_MATMUL", 1)
    run = check(
        lambda a, b: (a.mT @ b).mT.contiguous(),
        tensors((2, 35, 19), (2, 35, 21)),
        target=target,
    )
    assert bool(run.left("mm")) == (target == "sim") and len(run.report.kernels) == (target == "cpu")


@pytest.mark.parametrize(
    ("threads", "names"), [(1, ["matmul_layer_norm"]), (8, ["matmul_bias", "layer_norm"])]
)
def test_on_the_cpu_a_norm_leaves_a_matmul_with_few_rows_for_each_thread(monkeypatch, threads, names):
    on_processor(monkeypatch, "AMD EPYC", threads=threads)
    make_inputs = tensors((200, 384), (384, 384), (384,))
    run = check(lambda x, w, b: F.layer_norm(F.linear(x, w, b) + x, [384]), make_inputs, target="cpu")
    assert run.names == names


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_costly_condition_that_two_sweeps_need(target):
    def centred(x, w):
        chosen = (x @ w).tanh() > 0.3
        y = torch.where(chosen, x, 2.0)
        return torch.where(chosen, y - y.mean(-1, True), -1.0)

    run = check(centred, lambda: [torch.randn(5, 7), torch.randn(7, 7)], target=target, preload=1)
    assert len(run.report.kernels) == 1


def test_a_product_with_alpha_zero_spreads_no_nan():
    check(
        lambda x, w, b: torch.addmm(b, x * math.nan, w, alpha=0).relu(), tensors((20, 20), (20, 20), (20, 1))
    )
