"""Random programs give eager's values and gradients."""

import pytest

from tests.graphs.random_graphs import Program


@pytest.mark.parametrize("seed", [*range(14), 197, 536])
def test_through_the_evaluator(seed):
    Program(seed).check()


@pytest.mark.parametrize("seed", range(30, 33))
def test_through_kernels_on_sim(seed):
    Program(seed).check(kernels=True)
