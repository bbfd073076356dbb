"""Faults that users of other attention compilers reported, through real kernels."""

import pytest
import torch

from tests.graphs.harness import check, compiled, recording
from tests.graphs.reported import CASES

NEED_NOT_FUSE = {"softmax_over_another_axis", "empty_batch"}


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, target):
    case = CASES[name]
    if case.raises:
        with recording(), pytest.raises(RuntimeError, match="same dtype"), torch.no_grad():
            compiled(case.fn, target)(*case.make_inputs())
        return
    run = check(case.fn, case.make_inputs, grad=case.grad, target=target)
    if name not in NEED_NOT_FUSE:
        assert run.report.kernels and not run.left("softmax", "attention")
        assert run.report.matmul_share == 1 or name == "probabilities_are_also_returned"
