import pytest
import torch

from pto_inductor.lowering.expr import apply
from pto_inductor.scheduler.form import COLUMN, DEPTH, ROW, Scalar
from tests.templates.running import CPU, check, launchers, source_for
from tests.templates.samples import (
    Sample,
    load,
    matmul,
    mean,
    operand,
    output,
    randn,
    row_sum,
    rows_form,
    softmax,
)

X, W = operand("x", torch.float32, ROW, DEPTH), operand("w", torch.float32, DEPTH, COLUMN)


def test_a_kept_value_does_not_overwrite_a_product_that_a_later_sweep_reads():
    squashed = apply("tanh", matmul(X, W))
    out = output("out", (squashed - mean(squashed)) * softmax(matmul(X, W)), torch.float32)

    def reference(x, w):
        return ((x @ w).tanh() - (x @ w).tanh().mean(-1, keepdim=True)) * (x @ w).softmax(-1)

    sample = Sample(rows_form("both", (X, W), [out]), (randn(20, 8), randn(8, 100)), reference)
    for launch in launchers(source_for(sample, CPU, tile={"n": 128})):
        check(launch, sample)


@pytest.mark.parametrize("vector", ["tile", "vf"])
def test_arithmetic_on_scalars_scales_a_result_per_row(vector):
    x, scale = operand("x", torch.float32, ROW, COLUMN), Scalar("s")
    out = output("out", row_sum(load(x)) * (scale.value * 2.0), torch.float32, ROW, None)
    form = rows_form("total", (x,), [out], [scale])
    sample = Sample(form, (randn(20, 50), 0.75), lambda x, s: x.sum(-1, keepdim=True) * s * 2)
    check(launchers(source_for(sample, vector=vector))[0], sample)
