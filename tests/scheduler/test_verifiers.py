"""Each stage ends in a verifier, which names the rule that was broken."""

import dataclasses

import pytest
import torch

from pto_inductor.lowering.expr import Expr, reduce
from pto_inductor.scheduler.form import ROW
from pto_inductor.scheduler.form.verify import verify_form
from pto_inductor.scheduler.verify import verify_plan
from tests.templates import samples
from tests.templates.running import plan_for

SAMPLE = samples.matmul_softmax(40, 50, torch.float32)
FORM = SAMPLE.form
(VALUE,) = FORM.values


@pytest.mark.parametrize(
    ("form", "rule"),
    [
        (FORM.with_values([Expr("add", torch.float32, (VALUE, ROW.index))]), "type"),
        (dataclasses.replace(FORM, operands=FORM.operands[:1]), "reads only its operands"),
        (FORM.with_values([reduce("sum", VALUE, ROW)]), "held axis"),
        (dataclasses.replace(FORM, outputs=FORM.outputs * 2), "names are unique"),
    ],
)
def test_a_broken_form(form, rule):
    with pytest.raises(AssertionError, match=rule):
        verify_form(form)


def test_a_broken_plan():
    plan = plan_for(SAMPLE)
    verify_plan(plan)
    with pytest.raises(AssertionError, match="inside its memory"):
        verify_plan(dataclasses.replace(plan, slots=dict.fromkeys(plan.slots, 64)))
    backwards = dataclasses.replace(plan.design, stages=plan.design.stages[::-1])
    with pytest.raises(AssertionError, match="only what has been written"):
        verify_plan(dataclasses.replace(plan, design=backwards))
