"""Modules that earlier releases exported still run."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings

EXPORTS = {
    "0_1_attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(2, 150, 32)] * 3,
    ),
    "0_1_matmul_softmax": (lambda x, w: (x @ w - 1.5).softmax(-1), [(70, 24), (24, 50)]),
}


@pytest.mark.filterwarnings("ignore::pto_inductor.errors.RevisionWarning")
@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_runs(name, target):
    function, shapes = EXPORTS[name]
    source = (Path(__file__).parent / f"exported_by_{name}.txt").read_text()
    inputs = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(load_module(source, Settings(target)).launch(*inputs), function(*inputs))
