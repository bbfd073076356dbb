"""Models that call torch_npu's own ops."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.rehearsal.device import tally
from tests.rehearsal.support import assert_close, compared, with_gradients

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
npu = torch.ops.npu
STRICT = {"options": {"strict": True}}


def randn(*shape, dtype=torch.float32, trains=False):
    return torch.randn(shape).to("npu", dtype).requires_grad_(trains)


def vendors_ops():
    return {name for name in tally.ops if name.startswith("npu_")}


def launches(report):
    assert len(tally.launches) == sum(kernel.launches for kernel in report.kernels)
    return len(tally.launches)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gamma, table: npu.npu_add_rms_norm(x.tanh(), x, gamma, epsilon=1e-2),
        lambda x, gamma, table: npu.npu_rms_norm.default(x + 1, gamma.float())[0].relu(),
        lambda x, gamma, table: npu.npu_swiglu(x + gamma) * 3,
        lambda x, gamma, table: npu.npu_rotary_mul(x, table, r2=table.float() * 2) * 3,
    ],
)
def test_each_shares_one_kernel_with_its_neighbours(function):
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in ((2, 9, 64), (64,), (2, 1, 64))]
    report = compared(function, *inputs, tolerance=2e-2, settings=STRICT)
    assert launches(report) == 1 and not report.fallbacks and not vendors_ops()


def test_gradients_and_eagers_strides():
    def function(x, gamma, cos, sin):
        normed, rstd = npu.npu_rms_norm(x.transpose(0, 1), gamma, 1e-2)
        return npu.npu_rotary_mul(x.transpose(0, 1), cos, sin), npu.npu_swiglu(normed, 1), rstd

    inputs = [randn(*shape, trains=True) for shape in ((6, 5, 32), (6, 32), (5, 1, 32), (5, 1, 32))]
    assert launches(compared(function, *inputs, settings=STRICT)) and not vendors_ops()
    results = torch.compile(function, backend="pto", **STRICT)(*inputs)
    assert [(each.stride(), each.requires_grad) for each in results] == [
        (each.stride(), each.requires_grad) for each in function(*inputs)
    ]


def test_other_ops_and_other_calls_run_as_they_are_and_are_named():
    def function(x, table, rotate):
        x = npu.npu_rotary_mul(npu.fast_gelu(x), table, table, "interleave")
        return npu.npu_rotary_mul(x, table, table, rotate=rotate).tanh() + 1

    report = compared(function, randn(2, 9, 16), randn(1, 9, 16), randn(16, 16), settings=STRICT)
    assert {each.op for each in report.fallbacks} == {"npu.fast_gelu", "npu.npu_rotary_mul"}
    assert tally.ops["npu_rotary_mul"] == 2 and launches(report) == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: npu.npu_rms_norm(x, x[0, :1]), lambda x: npu.npu_swiglu(x[:, :3])],
)
def test_operands_that_the_vendor_refuses_are_not_broadcast(function):
    for each in function, torch.compile(function, backend="pto", **STRICT):
        with pytest.raises(RuntimeError, match=r"normalized_shape|must be even"):
            each(randn(4, 8))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch's cache holds only Inductor's results")
def test_a_graph_of_them_is_loaded_from_torchs_cache_and_captured(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, gamma = randn(4, 32, trains=True), torch.nn.Parameter(randn(32))

    def function(x, gamma):
        return npu.npu_swiglu(npu.npu_rms_norm(x, gamma)[0])

    counters.clear()
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(function, backend="pto", mode="reduce-overhead")
        tally.reset()
        for _ in range(4):
            assert_close(with_gradients(compiled, x, gamma), with_gradients(function, x, gamma))
        assert tally.captures >= 2 and tally.launches
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
