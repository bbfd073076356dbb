"""Random programs give eager's values and gradients."""

import pytest

from tests.graphs.random_graphs import TARGETS, Program


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(10, 22))
def test_on_real_kernels(seed, target):
    assert Program(seed).check(**TARGETS[target]).report.kernels
