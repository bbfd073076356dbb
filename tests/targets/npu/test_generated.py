"""Generated kernels on the `npu` target: through the stand-ins, and on a device when there is one."""

import runpy

import pytest
import torch

import pto_inductor
from pto_inductor import compat
from pto_inductor.options import Options
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.targets.settings import Settings
from tests.graphs.harness import assert_like_eager
from tests.templates import samples


def compiled_for_npu(function):
    torch.compiler.reset()
    return torch.compile(function, backend="pto", options={"target": "npu", "strict": True})


def test_a_small_transformer_through_the_stand_ins():
    with compat.stand_ins(Settings("sim")), torch.no_grad(), pto_inductor.explain() as report:
        layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, activation="gelu", batch_first=True)
        layer, x = layer.to("npu"), torch.randn(2, 19, 32, device="npu")
        torch.testing.assert_close(compiled_for_npu(layer)(x), layer(x), atol=1e-5, rtol=1e-4)
    assert "attention_kernel" in [kernel.name for kernel in report.kernels]
    assert {kernel.config["target"] for kernel in report.kernels} == {"npu"}


def test_an_exported_source_runs_by_itself(tmp_path):
    def scores(x, w):
        return (x @ w).softmax(-1)

    with compat.stand_ins(Settings("sim")):
        with pto_inductor.explain() as report:
            compiled_for_npu(scores)(torch.randn(40, 24), torch.randn(24, 50))
        (kernel,) = report.kernels
        path = tmp_path / "exported.py"
        path.write_text(kernel.source)
        x, w = torch.randn(33, 24, device="npu"), torch.randn(24, 50, device="npu")
        torch.testing.assert_close(runpy.run_path(str(path))["launch"](x, w), scores(x, w))


def check_on_the_device(make, dtype, vector):
    sample = make(100, 70, dtype)
    kernel = Launcher(sample.form, Options.parse(None, {"target": "npu", "vector": vector}))
    outputs = kernel(*(arg.to("npu") if torch.is_tensor(arg) else arg for arg in sample.args))
    for actual, eager, exact in zip(outputs, sample.expected(), sample.expected(torch.float64), strict=True):
        assert_like_eager(actual.cpu().contiguous(), eager.contiguous(), exact)


def test_the_device_test_itself_through_the_stand_ins():
    with compat.stand_ins(Settings("sim")):
        check_on_the_device(samples.causal_attention, torch.float16, "vf")


@pytest.mark.npu
@pytest.mark.parametrize("vector", ["tile", "vf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("make", samples.SAMPLES)
def test_every_kind_of_kernel_on_a_device(make, dtype, vector):
    check_on_the_device(make, dtype, vector)
