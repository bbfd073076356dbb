"""Plans a sample, and runs the one source on both targets."""

import torch

import pto_inductor
from pto_inductor import templates
from pto_inductor.language import load_module
from pto_inductor.options import Options
from pto_inductor.scheduler.search import best_plan
from pto_inductor.scheduler.sizes import bucket, measure
from pto_inductor.targets.settings import Settings
from tests.graphs.harness import assert_like_eager

TARGETS = ("sim", "cpu")


def plan_for(sample, for_chip=True, **options):
    sizes = measure(sample.group, [arg.shape for arg in sample.args if torch.is_tensor(arg)])
    return best_plan(sample.group, bucket(sample.group, sizes, True), Options.parse(None, options), for_chip)


def source_for(sample, for_chip=True, **options):
    return templates.render(plan_for(sample, for_chip, **options))


def launchers(source):
    """A kernel that `cpu` cannot compile raises, instead of running on `sim`."""
    return [load_module(source, Settings(target), reroute=False).launch for target in TARGETS]


def results(launch, sample):
    with pto_inductor.explain() as report:
        outputs = launch(*sample.args)
    assert [kernel.launches for kernel in report.kernels] == [1]
    return outputs if isinstance(outputs, tuple) else (outputs,)


def check(launch, sample):
    for actual, eager, exact in zip(
        results(launch, sample), sample.expected(), sample.expected(torch.float64), strict=True
    ):
        assert_like_eager(actual.contiguous(), eager.contiguous(), exact)
