"""Whatever goes wrong, a model is no worse off than without the backend."""

import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.utils.checkpoint import checkpoint

import pto_inductor
from pto_inductor.errors import DeviceError
from pto_inductor.runtime import loader
from tests.graphs.models import batch, tiny_model
from tests.rehearsal.device import tally
from tests.rehearsal.support import assert_close, compared, to, with_gradients
from tests.rehearsal.vendor import machine

STRICT = {"options": {"strict": True}}


@pytest.fixture(autouse=True)
def _nothing_built():
    loader.load.cache_clear()
    loader._modules.clear()


def randn(*shape, **options):
    return torch.randn(*shape, device="npu", **options)


def attend(q, k, v):
    return (F.scaled_dot_product_attention(q, k, v, is_causal=True) * 2).tanh()


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    return result, [str(each.message) for each in caught if each.category is RuntimeWarning]


@pytest.mark.parametrize("trains", [False, True])
def test_a_broken_compiler_warns_once_and_leaves_the_vendors_attention(trains):
    machine.refuses = lambda name: True
    model, inputs = tiny_model("llama", "sdpa").to("npu"), to("npu", batch("llama"))
    with torch.set_grad_enabled(trains):
        report, (warning,) = warnings_of(compared, model, **inputs, use_cache=False)
    assert "the rehearsal's compiler refuses this" in warning
    assert (tally.ops["npu_fusion_attention"], tally.ops["npu_fusion_attention_grad"]) == (1, trains)
    assert not report.kernels and len(set(tally.builds)) == len(tally.builds)
    assert "refuses this" in next(each.reason for each in report.fallbacks if "fusion_attention" in each.op)


@pytest.mark.parametrize("function", [attend, lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False)])
def test_the_rest_still_fuses_and_nothing_is_built_twice(function):
    machine.refuses = lambda name: name.startswith("attention")
    compiled = torch.compile(function, backend="pto", dynamic=True)
    with pytest.warns(RuntimeWarning, match="refuses this"):
        for length in (20, 30, 20):
            inputs = [randn(2, 3, length, 24, requires_grad=True) for _ in range(3)]
            expected = with_gradients(attend, *inputs)
            tally.reset()
            assert_close(with_gradients(compiled, *inputs), expected)
            assert tally.launches and tally.ops["npu_fusion_attention_grad"] == 1 and "bmm" not in tally.ops
    assert not tally.builds


def test_after_a_refused_gradient_later_steps_use_the_vendors():
    machine.refuses = lambda name: "gradient" in name
    compiled, inputs = (
        torch.compile(attend, backend="pto"),
        [randn(1, 2, 20, 40, requires_grad=True) for _ in range(3)],
    )
    expected = with_gradients(attend, *inputs)
    with pytest.warns(RuntimeWarning, match="refuses this"):
        for step in range(2):
            tally.reset()
            assert_close(with_gradients(compiled, *inputs), expected)
            assert tally.ops["npu_fusion_attention_grad"] == step


def test_what_a_graph_has_added_to_an_input_is_not_added_twice():
    def function(counts, at, q):
        counts.index_put_((at,), torch.ones_like(at), accumulate=True)
        return attend(q, q, q * counts[0])

    machine.refuses = lambda name: name.startswith("attention")
    counts, at = torch.zeros(4, dtype=torch.int64, device="npu"), torch.arange(2, device="npu")
    compiled = torch.compile(function, backend="pto")
    with pytest.warns(RuntimeWarning, match="refuses this"):
        for _ in range(2):
            compiled(counts, at, randn(1, 2, 20, 56))
    assert counts.tolist() == [2, 2, 0, 0] and tally.ops["npu_fusion_attention"] == 1


def test_only_the_attention_that_does_not_fit_is_left():
    def both(narrow, wide):
        return attend(narrow, narrow, narrow), attend(wide, wide, wide)

    report = compared(both, randn(1, 2, 20, 16), randn(1, 1, 20, 1040), settings=STRICT)
    assert tally.ops["npu_fusion_attention"] == 1 and "bmm" not in tally.ops
    assert any("attention" in kernel.name for kernel in report.kernels)


@pytest.mark.parametrize("width", [16, 1040])  # refused by the vendor's compiler, and by us
@pytest.mark.filterwarnings("ignore:pypto_pro failed")
def test_the_vendors_attention_with_dropout_keeps_its_seed(width):
    def function(q):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.3).sin()

    machine.refuses = lambda name: name.startswith("attention")
    compiled = torch.compile(function, backend="pto", fullgraph=True)
    q, results = randn(1, 2, 20, width, requires_grad=True), []
    for each in compiled, function, compiled:
        torch.manual_seed(0)
        with pto_inductor.explain() as report:
            results.append(with_gradients(each, q))
    assert_close(*results[1:])
    assert next(each.source for each in report.fallbacks if each.op == "aten.sin").startswith(__file__)


def test_unfused_dropout_uses_one_mask_in_both_passes():
    machine.refuses = lambda name: True
    x = randn(4, 9, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="refuses this"):
        out = torch.compile(lambda x: F.dropout(x.mT, 0.5).mT, backend="pto")(x)
        assert_close(torch.autograd.grad(out.sum(), x), [out / x])


def test_strict_raises_the_vendors_text():
    machine.refuses = lambda name: True
    with pytest.raises(DeviceError, match="refuses this"):
        torch.compile(lambda x: (x * 3.25).cos().exp().softmax(-1), backend="pto", **STRICT)(randn(4, 8))


def test_without_pypto_only_a_target_that_was_named_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypto_pro.language", None)
    inputs = [randn(1, 2, 20, 16) for _ in range(3)]
    _, (warning,) = warnings_of(compared, attend, *inputs)
    assert "pypto_pro cannot be imported" in warning and tally.ops["npu_fusion_attention"] == 1
    with pytest.raises(DeviceError, match="pypto_pro cannot be imported"):
        torch.compile(attend, backend="pto", options={"target": "npu"})(*inputs)


def test_a_weight_in_nz_is_never_read_as_nd():
    compiled = torch.compile(lambda x, w: F.linear(x, w).softmax(-1), backend="pto", **STRICT)
    x, w = randn(20, 32), randn(48, 32)
    with pto_inductor.explain() as report:
        results = [compiled(x, each) for each in (w, torch_npu.npu_format_cast(w, 29), w)]
    assert_close(results, [F.linear(x, w).softmax(-1)] * 3)
    assert len(tally.launches) == 2 and "NZ" in report.fallbacks[0].reason


def test_a_label_out_of_range_fails_on_the_device_without_a_read_back():
    compiled = torch.compile(lambda x, w, labels: F.cross_entropy(x @ w, labels), backend="pto", **STRICT)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        compiled(randn(4, 16), randn(16, 9), torch.tensor([0, 9, -100, 1]).to("npu"))
    assert tally.reads == 0


@pytest.mark.parametrize(
    ("name", "cores", "chip"),
    [
        ("Ascend950PR_9579", 28, "950PR_957x"),
        ("Ascend950DT_9581", 32, "950DT_9581"),
        ("Ascend950DT_9581X", 32, "950DT_9581x"),
        ("Ascend950DT_9582", 32, "950DT_958x"),
        ("Ascend950DT_9552", 24, "950DT_957x"),
    ],
)
def test_the_chip_comes_from_the_device(name, cores, chip):
    machine.name, machine.cube_cores = name, cores
    (kernel,) = compared(lambda x, w: (x @ w).relu(), randn(640, 16), randn(16, 16), settings=STRICT).kernels
    assert kernel.config["chip"] == chip and tally.launches[0][1] <= cores


def test_a_launch_keeps_to_the_budget_of_its_devices_stream():
    def function(x, w):
        return (x @ w).relu(), (x * 2).softmax(-1)

    compiled, inputs = (
        torch.compile(function, backend="pto", **STRICT),
        to("npu:1", (randn(640, 16), randn(16, 16))),
    )
    limited = torch.npu.Stream("npu:1")
    torch.npu.set_stream_limit(limited, cube_num=4, vector_num=6)
    compiled(*inputs)
    assert min(blocks for _, blocks, _ in tally.launches) > 3 and {index for *_, index in tally.launches} == {
        1
    }
    tally.reset()
    with torch.npu.stream(limited):
        assert_close(compiled(*inputs), function(*inputs))
    assert sorted(blocks for _, blocks, _ in tally.launches) == [3, 6] and not tally.builds
