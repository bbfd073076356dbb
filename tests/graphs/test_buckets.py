"""What fuses is decided for the sizes of each launch, and says where it comes from."""

import inspect

import pytest
import torch

from tests.graphs.harness import check, compiled, recording
from tests.graphs.test_rows import rotary, tensors


@pytest.mark.parametrize("lengths", [(5, 600, 6), (600, 5, 700)])
def test_the_first_shape_does_not_freeze_what_fuses(lengths):
    function = compiled(lambda x: x.tanh() * 2, "cpu", dynamic=True)
    with recording() as run:
        for rows in lengths:
            x, before = torch.randn(rows, 384), run.count("tanh")
            torch.testing.assert_close(function(x), x.tanh() * 2)
            assert run.count("tanh") - before == (rows > 100)


def rms_norm_by_hand(x):
    squares = x * x
    return x * torch.rsqrt(squares.mean(-1, True) + 1e-6)


@pytest.mark.parametrize(
    ("function", "make_inputs", "name"),
    [
        (rms_norm_by_hand, tensors((5, 40)), "rms_norm"),
        (rotary, tensors((2, 10, 3, 8), (10, 8), (10, 8)), "rotary"),
        (lambda x, w: (x @ w * 2).softmax(-1), tensors((5, 8), (8, 9)), "matmul_softmax"),
    ],
)
def test_kernels_are_named_for_what_they_do(function, make_inputs, name):
    assert [kernel.name for kernel in check(function, make_inputs).report.kernels] == [f"{name}_kernel"]


def test_a_kernel_names_the_users_lines():
    (kernel,), first = (
        check(rms_norm_by_hand, tensors((5, 40))).report.kernels,
        inspect.getsourcelines(rms_norm_by_hand)[1],
    )
    assert f"# From 'test_buckets.py:{first + 1}', 'test_buckets.py:{first + 2}'" in kernel.source
