"""A vector function that widens codes for the cube may run late, or never store. No kernel can tell."""

import pytest

from pto_inductor.errors import BoundsError
from tests.targets.cpu import widening
from tests.targets.cpu.support import Both


@pytest.mark.parametrize("name", widening.STEPS)
def test_widened_weights(name):
    widening.check(name)


@pytest.mark.parametrize("name", widening.AFFINE_STEPS)
def test_shifts_and_scales_are_applied_to_sums(name):
    widening.check_affine(name)


def test_a_fault_in_a_function_that_runs_late_names_its_line():
    with pytest.raises(BoundsError, match=r"vf\.load_align"):
        Both(widening.source("int8 to fp32")).cpu(*widening.arguments("int8 to fp32", shift=-64))


def test_weights_near_the_largest_bf16_are_rounded_as_any_other():
    x, q, scales, *others = widening.arguments("int8 to bf16")
    Both(widening.source("int8 to bf16")).agree(x * 2.0**-110, q, scales * 2.0**110, *others)
