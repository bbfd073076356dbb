"""The device fuses what `sim` fuses, whatever kernels torch_npu has for composite ops."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import pto_inductor
from tests.graphs.models import batch, tiny_model
from tests.rehearsal.device import tally
from tests.rehearsal.support import (
    assert_close,
    assert_fuses_as_on_sim,
    compared,
    launched,
    to,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def overridden(x, w):
    scores = F.linear(x, w).softmax(-1, dtype=torch.float64).float() @ w
    wide = F.logsigmoid(scores).repeat_interleave(2, 1).mT.contiguous()
    return (
        torch.where(wide.isfinite(), F.silu(wide), 0),
        F.l1_loss(x, scores),
        F.kl_div(x, scores.exp(), reduction="sum"),
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_ops_that_torch_npu_overrides(mode):
    with mode():
        inputs = [
            torch.randn(shape, requires_grad=mode is torch.enable_grad) for shape in ((2, 9, 16), (24, 16))
        ]
        assert_fuses_as_on_sim(overridden, *inputs)
    assert not {"matmul", "matmul_backward", "_npu_dtype_cast", "l1_loss", "kl_div"} & set(tally.ops)


def test_the_fast_path_of_an_encoder_layer():
    with torch.no_grad():
        layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
        assert not assert_fuses_as_on_sim(layer, torch.randn(2, 19, 32)).fallbacks


def test_dropout_fuses_and_its_gradient_has_the_same_mask():
    def function(q, k, v):
        return F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.25).contiguous(), 0.5).tanh()

    inputs, results, reports = [torch.randn(1, 2, 20, 16, requires_grad=True) for _ in range(3)], [], []
    for device, target in ("cpu", "sim"), ("npu", "auto"):
        torch.manual_seed(1)  # the rehearsal device draws from the CPU's generator
        compiled = torch.compile(function, backend="pto", options={"target": target, "strict": True})
        with pto_inductor.explain() as report:
            results.append(with_gradients(compiled, *to(device, inputs)))
        reports.append([kernel.name for kernel in report.kernels if "attention" in kernel.name])
    assert reports[0] == reports[1] != [] and not {"native_dropout", "bmm"} & set(tally.ops)
    assert_close(*results)


def test_eager_keeps_the_devices_own_kernels():
    x = torch.randn(2, 2, 16, 16, device="npu", requires_grad=True)

    def function(x):
        return F.scaled_dot_product_attention(x, x, x) @ x

    torch.compile(function, backend="pto")(x)
    for traced in (function, torch.compile(lambda x: function(x), backend="aot_eager")):
        tally.reset()
        traced(x).sum().backward()
        assert {"matmul_backward", "npu_fusion_attention"} <= set(tally.ops)


def test_sdpa_inside_a_module_that_dynamo_does_not_open():
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True)
    x = torch.randn(2, 19, 32, device="npu", requires_grad=True)

    report = compared(layer.to("npu"), x, x, x, need_weights=False)
    assert "npu_fusion_attention" not in tally.ops and not any("bmm" in each.op for each in report.fallbacks)


@pytest.mark.parametrize(("attention", "trains"), [("sdpa", False), ("eager", True), ("sdpa", True)])
def test_a_llama(attention, trains):
    model, inputs = tiny_model("llama", attention).train(trains), batch("llama")
    labels = {"labels": inputs["input_ids"]} if trains else {}
    with torch.set_grad_enabled(trains):
        report = assert_fuses_as_on_sim(model, **inputs, **labels, use_cache=False)
    assert report.matmul_share > 0.3 and not {"bmm", "matmul", "npu_fusion_attention"} & set(tally.ops)
    assert tally.reads == 0
    assert len(set(tally.builds)) == len(tally.builds)  # no two share a name, and so a build folder


def test_a_llama_in_bf16_whose_softmax_casts():
    with torch.no_grad():
        model = tiny_model("llama").bfloat16()
        assert_fuses_as_on_sim(model, **batch("llama"), use_cache=False, tolerance=3e-2)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate(attention):
    settings = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": "static",
    }
    model, prompt, reports = tiny_model("llama", attention), batch("llama", length=7), {}
    expected = model.generate(**prompt, **settings)
    for device, target in ("cpu", "sim"), ("npu", "auto"):
        config = transformers.CompileConfig(backend="pto")
        config._compile_all_devices = True
        model = tiny_model("llama", attention).to(device)
        with pto_inductor.target(target), pto_inductor.explain() as reports[device]:
            tokens = model.generate(**to(device, prompt), **settings, compile_config=config)
        assert torch.equal(tokens.cpu(), expected)
    assert launched(reports["npu"]) == launched(reports["cpu"]) != []
    assert (tally.captures, tally.replays) == (1, 3)  # the first step of decoding builds the kernels
