"""The benchmark's attention workloads through real kernels, forward and backward, at lengths with tails."""

import pytest
import torch
from torch.profiler import profile

from bench import workloads
from tests.graphs.harness import check, compiled

FUNCTIONS = [workloads.plain, workloads.causal, workloads.soft_cap, workloads.alibi, workloads.window]


def inputs_of(function):
    slopes = [torch.tensor([0.5, 0.03])] if function is workloads.alibi else []
    return [torch.randn(1, 2, length, 40) for length in (193, 257, 257)] + slopes


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_match_eager_with_no_attention_op_left_in_aten(function, target):
    run = check(function, lambda: inputs_of(function), grad=True, target=target)
    assert {"attention_kernel", "attention_gradient_kernel"} <= {each.name for each in run.report.kernels}

    torch.compiler.reset()
    fused, inputs = compiled(function, target=target), [each.requires_grad_() for each in inputs_of(function)]
    fused(*inputs).sum().backward()
    with profile() as profiled:
        fused(*inputs).sum().backward()
    ops = [each.key for each in profiled.key_averages() if each.key.startswith("aten::")]
    assert ops and not [op for op in ops if any(word in op for word in ("softmax", "bmm", "attention"))]
