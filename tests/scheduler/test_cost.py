"""The analytic model ranks plans for the chip as the simulator's timing model does."""

import pytest
import torch

import pto_inductor
from pto_inductor.options import Options
from pto_inductor.runtime.loader import load, write
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.schedule import Problem, best_outline, schedule
from pto_inductor.scheduler.search import all_plans
from pto_inductor.scheduler.sizes import measure
from pto_inductor.targets.settings import Settings
from tests.templates import samples
from tests.templates.running import CHIP


def meta(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


CASES = {
    "attention": (samples.attention(4, 4, torch.float16), [meta(1, 4, 1024, 128)] * 3),
    "gelu": (samples.linear_gelu(4, 4, torch.float16), [meta(2048, 1024), meta(2048, 1024).T, meta(1, 2048)]),
    "softmax": (samples.matmul_softmax(4, 4, torch.float16), [meta(8192, 128), meta(128, 512)]),
}


def modelled_us(plan, args):
    with pto_inductor.explain() as report:
        options = Options.parse(None, {**plan.config, "split": "none"})
        outline = best_outline(Problem.of(plan.design.form, [arg.shape for arg in args]), options, CHIP)
        load(write(schedule(outline, options, CHIP)), Settings("sim")).module.launch(*args)
    return report.kernels[0].modelled_us


def ranks(values):
    return torch.tensor(values).argsort().argsort().float()


@pytest.mark.parametrize("name", CASES)
def test_estimates_follow_modelled_times(name):
    sample, args = CASES[name]
    sizes = measure(sample.form, [arg.shape for arg in args])
    plans = sorted(all_plans(sample.form, sizes, Options(order="rows"), CHIP), key=estimate)
    plans = [plan for plan in plans if estimate(plan) < 6 * estimate(plans[0])]
    spread = [plans[round((len(plans) - 1) * (step / 15) ** 2)] for step in range(16)]
    times = [modelled_us(plan, args) for plan in spread]
    assert torch.corrcoef(torch.stack([ranks(times), ranks(list(map(estimate, spread)))]))[0, 1] > 0.8
    assert times[0] < 1.15 * min(times)
