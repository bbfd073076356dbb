import pytest
import torch
import torch.nn.functional as F

from pto_inductor.lowering import Refusal
from tests.graphs.harness import check


def norm_into_gelu(x, gain, w):
    return F.gelu(F.rms_norm(x, gain.shape, gain, 1e-6) @ w)


def inputs(rows=70, columns=96):
    return torch.randn(2, rows, 64), torch.randn(64), torch.randn(64, columns) / 8


def test_a_norm_joins_the_matmul_that_it_feeds():
    assert len(check(norm_into_gelu, inputs).report.kernels) == 1


def test_a_cast_joins_the_matmul_that_it_feeds():
    def function(x, gain, w):
        return F.relu((x * gain).bfloat16() @ w.bfloat16())

    assert sum(bool(form.stages.prologue) for form in check(function, inputs).forms) == 1


def test_both_halves_keep_values_of_their_own_width():
    def function(x, w):
        return (x.softmax(-1) @ w).softmax(-1)

    run = check(function, lambda: (torch.randn(64, 64).half(), torch.randn(64, 256).half()))
    assert [bool(form.stages.prologue) for form in run.forms] == [True]


def test_on_the_cpu_too():
    run = check(norm_into_gelu, lambda: inputs(8192, 128), target="cpu", tile={"m": 128})
    assert [bool(form.stages.prologue) for form in run.forms] == [True]


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        (norm_into_gelu, 20000),
        (lambda x, gain, w: (y := F.rms_norm(x, (64,), gain, 1e-6), F.gelu(y @ w)), 96),
    ],
    ids=["too few rows for the blocks", "the norm is needed elsewhere"],
)
def test_otherwise_they_stay_apart(function, columns):
    assert [bool(form.stages.prologue) for form in check(function, lambda: inputs(8, columns)).forms] == [
        False
    ] * 2


def test_a_joined_kernel_falls_back_to_both_halves(monkeypatch):
    def refuse(*_):
        raise Refusal("refused")

    monkeypatch.setattr("pto_inductor.runtime.launcher.written_for", refuse)
    run = check(norm_into_gelu, inputs)
    assert [each.reason for each in run.report.fallbacks] == ["refused"]
