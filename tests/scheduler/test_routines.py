import pytest
import torch

from pto_inductor.lowering.expr import Expr, apply
from pto_inductor.lowering.groups import Operand, Order, Output, RowGroup
from tests.templates.running import check, launchers, source_for
from tests.templates.samples import Sample, load, matmul, mean, randn, softmax

X, W = (Operand(name, torch.float32, Order.ROW_MAJOR) for name in "xw")


def test_a_kept_value_does_not_overwrite_a_product_that_a_later_sweep_reads():
    squashed = apply("tanh", matmul(X, W))
    out = Output("out", (squashed - mean(squashed)) * softmax(matmul(X, W)), torch.float32)

    def reference(x, w):
        return ((x @ w).tanh() - (x @ w).tanh().mean(-1, keepdim=True)) * (x @ w).softmax(-1)

    sample = Sample(RowGroup("both", 0, (X, W), (), (out,)), (randn(20, 8), randn(8, 100)), reference)
    for launch in launchers(source_for(sample, for_chip=False, tile={"n": 128})):
        check(launch, sample)


@pytest.mark.parametrize("vector", ["tile", "vf"])
def test_arithmetic_on_scalars_scales_a_result_per_row(vector):
    out = Output("out", apply("row_sum", load(X)) * (Expr("scalar", detail="s") * 2.0), torch.float32, True)
    group = RowGroup("total", 0, (X,), ("s",), (out,))
    sample = Sample(group, (randn(20, 50), 0.75), lambda x, s: x.sum(-1, keepdim=True) * s * 2)
    check(launchers(source_for(sample, vector=vector))[0], sample)
