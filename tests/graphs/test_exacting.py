"""Eager's answer where a last digit, a type or a hook decides it, through real kernels."""

import pytest
import torch

from tests.graphs import stateful
from tests.graphs.exacting import CASES
from tests.graphs.harness import check, compiled, recording

# A pinned option has even small kernels built on cpu.
WAYS = {"sim": {"target": "sim"}, "cpu": {"target": "cpu"}, "cpu, forced": {"target": "cpu", "preload": 0}}
LEFT_TO_ATEN = {"negative_view"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_case(name, way):
    case = CASES[name]
    if case.raises:
        with recording(), pytest.raises(RuntimeError, match="negative integer powers"):
            compiled(case.fn, **WAYS[way])(*case.make_inputs())
        return
    run = check(case.fn, case.make_inputs, grad=case.grad, float64=case.float64, **WAYS[way])
    assert run.report.kernels or way == "cpu" or name in LEFT_TO_ATEN


@pytest.mark.parametrize("way", WAYS)
def test_sdpas_gradients_have_eagers_strides(way):
    attend = CASES["strides_of_sdpa_gradients"].fn
    inputs = [each.requires_grad_() for each in CASES["strides_of_sdpa_gradients"].make_inputs()]
    with recording():
        ours, eager = (
            torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled(attend, **WAYS[way]), attend)
        )
    assert [each.stride()[1:] for each in ours] == [each.stride()[1:] for each in eager]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("run", stateful.CHECKS)
def test_over_several_calls(run, way):
    with recording():
        run(lambda function: compiled(function, **WAYS[way]))
