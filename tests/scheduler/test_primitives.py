import math

import pytest
import torch

from pto_inductor.lowering.expr import apply
from pto_inductor.scheduler.form import COLUMN, ROW
from tests.templates.running import launchers, results, source_for
from tests.templates.samples import Sample, load, operand, output, rows_form

FUNCTIONS = ("tanh", "erf", "sigmoid", "rsqrt", "floor", "ceil", "trunc", "round", "exp2", "log2")


@pytest.mark.parametrize(("vector", "names"), [("tile", FUNCTIONS[:-2]), ("vf", FUNCTIONS)])
def test_composed_functions_keep_their_relative_accuracy_and_their_limits(vector, names):
    x = operand("x", torch.float32, ROW, COLUMN)
    outputs = tuple(output(f"{name}_out", apply(name, load(x)), torch.float32) for name in names)
    magnitudes = torch.cat(
        [torch.logspace(-20, 20, 500), torch.linspace(0, 12, 1500), torch.tensor([math.inf, math.nan])]
    )
    values = torch.stack([magnitudes, -magnitudes])
    sample = Sample(rows_form("functions", (x,), outputs), (values,), None)
    for launch in launchers(source_for(sample, vector=vector)):
        actual = dict(zip(names, results(launch, sample), strict=True))
        for name, result in actual.items():
            expected = getattr(torch, name)(values.double()).float()
            torch.testing.assert_close(result, expected, rtol=1e-6, atol=1e-37, equal_nan=True)
        far = values.abs() > 10
        for name in ("tanh", "erf"):
            assert torch.equal(actual[name][far], values[far].sign())
