"""Reductions along any axis, and reduced axes that are split over blocks."""

import math

import pytest
import torch
import torch.nn.functional as F

import pto_inductor
from tests.graphs.harness import check, compiled

TARGETS = ("sim", "cpu")


def randn(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)


def _frozen(x, weight, bias):
    return F.batch_norm(x, bias * 2, weight.square() + 0.1, weight, bias).relu()


ANY_AXIS = {
    "a short middle axis": (lambda x, w: (x * w[..., None]).sum(1), randn((5, 3, 150), (5, 3))),
    "columns": (lambda x: x.square().mean(0), randn((70, 200), dtype=torch.bfloat16)),
    "softmax of columns": (lambda x: x.softmax(0), randn((37, 90), dtype=torch.float16)),
    "two axes apart": (lambda x: x.exp().sum((0, 2)), randn((5, 7, 33))),
    "group norm": (lambda x, w, b: F.silu(F.group_norm(x, 3, w, b)), randn((2, 12, 5, 9), 12, 12)),
    "instance norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), randn((3, 4, 50), 4, 4)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), randn((4, 6, 5, 7), 6, 6)),
    "batch norm of features": (lambda x: F.batch_norm(x, None, None, training=True), randn((40, 70))),
    "frozen batch norm": (_frozen, randn((4, 6, 5, 7), 6, 6)),
    "max with indices": (lambda x: x.max(-1), randn((9, 130), dtype=torch.bfloat16)),
    "min of columns": (lambda x: x.min(0, keepdim=True), randn((30, 70))),
    "argmax of everything": (lambda x: (x * 2).argmax(), randn((9, 130))),
    "argmin": (lambda x: x.argmin(1), randn((4, 11, 70), dtype=torch.float16)),
    "cumsum of rows": (lambda x: x.softmax(-1).cumsum(-1), randn((9, 130))),
    "cumsum of columns": (lambda x: x.cumsum(0) * 2, randn((70, 90), dtype=torch.bfloat16)),
    "mse": (lambda x, y: F.mse_loss(x, y), randn((30, 70), (30, 70))),
    "huber": (lambda x, y: F.huber_loss(x, y, "sum", 0.7), randn((30, 70), (30, 70))),
    "smooth l1": (lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0.5), randn(99, 99)),
    "kl": (
        lambda x, y: F.kl_div(x.log_softmax(-1), y.relu(), reduction="batchmean"),
        randn((30, 70), (30, 70)),
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ANY_AXIS)
def test_it_runs_in_kernels_with_no_copy(name, target):
    run = check(*ANY_AXIS[name], target=target, split="none")
    assert run.report.kernels and run.unfused <= {"div", "repeat"}


@pytest.mark.parametrize(
    "name", ["a short middle axis", "columns", "softmax of columns", "cumsum of columns"]
)
def test_lanes_run_along_the_dense_axis(name):
    (kernel,) = check(*ANY_AXIS[name]).report.kernels
    assert "_turned" not in kernel.source


@pytest.mark.parametrize("name", ["mse", "huber", "smooth l1", "max with indices"])
def test_gradients(name):
    assert not check(*ANY_AXIS[name], grad=True).left("loss", "max")


def test_batch_norm_moves_its_running_statistics():
    def normalise(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True), mean, variance

    run = check(normalise, lambda: (torch.randn(4, 6, 35) * 3 + 1, torch.randn(6), torch.rand(6)))
    assert not run.left("norm")


@pytest.mark.parametrize("options", [{}, {"vector": "tile"}, {"target": "cpu", "preload": 1}], ids=str)
def test_an_int64_result_that_is_turned_keeps_its_words_apart(options):
    def positions(x):
        total = x.cumsum(-1).long()
        return total - 1, total * -(2**33 + 1)

    run = check(positions, lambda: (torch.randint(3, (70, 100)).float(),), **options)
    assert run.forms and not run.left("cumsum", "copy")


SHIFTED = {
    "centred": lambda x: x - x.mean(-1, True),
    "squared gaps": lambda x: (x - x.mean(-1, True)).square(),
    "softmax's weights": lambda x: (x - x.amax(-1, True)).exp(),
}


@pytest.mark.parametrize("options", [{"tile": {"n": 64}}, {"split": "columns"}], ids=str)
@pytest.mark.parametrize("name", SHIFTED)
def test_a_variance_waits_for_the_reductions_that_its_values_need(name, options):
    def normalise(x):
        return F.layer_norm(SHIFTED[name](x + torch.arange(300) / 50), [300])

    assert not check(normalise, randn((3, 300)), **options).left("norm", "mean", "max")


def test_factors_whose_depths_are_equal_only_by_a_guard():
    def product(x, w):
        return (x[..., ::2] @ w).relu()

    run = check(product, randn((3, 20, 10), (3, 5, 33)), dynamic=True, handoff="onchip")
    assert run.report.matmul_share == 1


def test_group_norm_takes_a_dynamic_number_of_channels():
    run = check(lambda x: F.group_norm(x, 2).tanh(), randn((3, 4, 7, 5)), dynamic=True)
    assert run.names == ["group_norm_tanh"]


def test_a_standard_deviation_is_not_named_as_a_norm():
    assert check(lambda x: x.std(-1), randn((9, 70))).names == ["std"]


@pytest.mark.parametrize("rows", [3, 16])
def test_the_config_of_a_kernel_after_the_librarys_matmul_leads_to_the_same_source(rows):
    function, inputs = lambda x, w: (x @ w / 25).softmax(-1), randn((rows, 600), (600, 700))
    first = check(function, inputs)
    (kernel,) = first.report.kernels
    assert first.left("mm")
    assert [each.source for each in check(function, inputs, **kernel.config).report.kernels] == [
        kernel.source
    ]


@pytest.mark.parametrize("grad", [False, True])
def test_every_matmul_can_be_left_to_the_library(grad):
    def attend(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    run = check(attend, randn(*[(2, 70, 16)] * 3), grad=grad, handoff="library")
    assert run.forms and run.report.matmul_share == 0


def _norm(y, gain):
    return F.layer_norm(y, gain.shape, gain)


def _attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def _with_residual(x, w, skip):
    y = x @ w + skip
    return y, y * y.square().mean(-1, True).add(1e-6).rsqrt()


SPLIT = {
    "a sum of everything": ("columns", 2, lambda x: x.square().mean(), randn(9001)),
    "a sum of columns": ("columns", 2, lambda x: x.sum(0), randn((1000, 40), dtype=torch.bfloat16)),
    "softmax": ("columns", 3, lambda x: x.softmax(-1), randn((2, 4100))),
    "layer norm": ("columns", 3, lambda x, g: _norm(x * 0.01 + 30, g), randn((2, 4100), 4100)),
    "two rounds": ("columns", 5, lambda x, g: _norm(x, g).softmax(-1), randn((2, 3000), 3000)),
    "argmax": ("columns", 2, lambda x, w: (x @ w).argmax(-1), randn((3, 16), (16, 1100))),
    "logsumexp": ("columns", 2, lambda x, w: (x @ w).logsumexp(-1), randn((3, 16), (16, 1100))),
    "tiles of columns": ("columns", 3, lambda x, w: F.gelu(x @ w).softmax(-1), randn((3, 16), (16, 1100))),
    "keys": ("columns", 2, _attend, randn((1, 1, 40, 16), *[(1, 1, 1100, 16)] * 2)),
    "depth": ("depth", 2, lambda x, w, b: (x @ w + b).relu(), randn((20, 1100), (1100, 40), 40)),
    "depth of two": (
        "depth",
        2,
        lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v),
        randn((2, 3, 700), (40, 700), (40, 700), dtype=torch.bfloat16),
    ),
    "depth, then a norm": ("depth", 3, _with_residual, randn((5, 1100), (1100, 40), (5, 40))),
    "product": ("product", 2, _with_residual, randn((5, 70), (70, 300), (5, 300), dtype=torch.bfloat16)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_gives_eagers_answer(name, target):
    split, kernels, *case = SPLIT[name]
    run = check(*case, target=target, split=split)
    assert len(run.report.kernels) == kernels and not run.unfused


@pytest.mark.parametrize("options", [{"split": "columns"}, {"tile": {"n": 64}}], ids=["parts", "tiles"])
def test_ties_nan_and_masked_parts(options):
    def inputs():
        x = torch.randn(5, 3000)
        x[0, [70, 2900]] = 9
        x[1, [1500, 2500]] = math.nan
        x[2, :2000] = x[3] = -math.inf
        x[4] = 7.3
        return (x,)

    for function in (
        lambda x: x.max(-1),
        lambda x: x.softmax(-1),
        lambda x: x.var(-1),
        lambda x: x[4].cumsum(0),
    ):
        assert check(function, inputs, **options).report.kernels


def test_a_variance_takes_one_pass_with_its_mean():
    (kernel,) = check(_norm, randn((2, 300), 300), tile={"n": 64}).report.kernels
    assert "pass_1_vf" in kernel.source and "pass_2" not in kernel.source


@pytest.mark.parametrize(
    ("function", "shapes", "split"),
    [
        (lambda x: x.square().mean(), [(2**26,)], "columns"),
        (_norm, [(16, 2**22), (2**22,)], "columns"),
        (_norm, [(4096, 4096), (4096,)], "none"),
        (_attend, [(1, 8, 32, 128), *[(1, 8, 32768, 128)] * 2], "columns"),
    ],
)
def test_the_sizes_choose_the_split(function, shapes, split):
    torch._dynamo.reset()
    with pto_inductor.explain() as report:
        compiled(function)(*(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes))
    assert report.kernels[0].config["split"] == split


@pytest.mark.parametrize(("rows", "depth", "is_fused"), [(1, 14336, False), (8192, 128, True)])
def test_a_matmul_is_left_to_the_library_where_fusing_would_lose(rows, depth, is_fused):
    shapes = (rows, depth), (depth, 1024), (rows, 1024)
    torch._dynamo.reset()
    with pto_inductor.explain() as report:
        compiled(_with_residual)(
            *(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
        )
    assert report.kernels and report.matmul_share == is_fused


def test_the_logits_of_a_large_loss_are_not_stored():
    x, w = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (4096, 128256))
    labels = torch.empty(4096, dtype=torch.int64, device="meta")
    torch._dynamo.reset()
    with pto_inductor.explain() as report:
        compiled(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels))(x, w, labels)
    assert report.matmul_share == 1 and report.kernels[0].config["split"] != "product"
