"""Faults that users of other attention compilers reported, through real kernels."""

import pytest
import torch

from tests.graphs.harness import check, compiled, recording
from tests.graphs.reported import CASES

NEED_NOT_FUSE = {"softmax_over_another_axis", "empty_batch"}
# The cpu target leaves ops this small to ATen.
OF_ROWS = ("class_weights_smoothing_and_ignored_rows", "two_norms_share_one_modulation_table")


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize("name", [name for name in CASES if name not in OF_ROWS])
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


@pytest.mark.parametrize("name", OF_ROWS)
def test_a_loss_or_a_norm_leaves_aten_no_pass_over_its_rows(name):
    run = check(CASES[name].fn, CASES[name].make_inputs, grad=True)
    assert run.report.kernels and not run.left("softmax", "exp", "nll", "norm", "mm", "where")
