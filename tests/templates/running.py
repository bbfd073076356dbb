"""Plans a sample, and runs the one source on both targets."""

import torch

import pto_inductor
from pto_inductor import machine, templates
from pto_inductor.language import load_module
from pto_inductor.options import Options
from pto_inductor.scheduler.schedule import Problem, best_outline, schedule
from pto_inductor.targets.settings import Settings
from tests.graphs.harness import assert_like_eager

TARGETS = ("sim", "cpu")
CHIP, CPU = machine.ascend(), machine.processor(threads=2)


def program_for(sample, machine=CHIP, **options):
    count = len(sample.form.operands)
    shapes, scalars = [each.shape for each in sample.args[:count]], sample.args[count:]
    unknown = () if sample.searches else [each.name for each in sample.form.operands]
    problem = Problem.of(sample.form, shapes, scalars, unknown=unknown)
    parsed = Options.parse(None, options)
    return schedule(best_outline(problem, parsed, machine), parsed, machine)


def plan_for(sample, machine=CHIP, **options):
    return program_for(sample, machine, **options).main


def source_for(sample, machine=CHIP, **options):
    return templates.render(program_for(sample, machine, **options)).source


def launchers(source):
    """A kernel that `cpu` cannot compile raises, instead of running on `sim`."""
    return [load_module(source, Settings(target), reroute=False).launch for target in TARGETS]


def results(launch, sample, kernels=1):
    with pto_inductor.explain() as report:
        outputs = launch(*sample.args)
    assert len(report.kernels) == kernels
    return outputs if isinstance(outputs, tuple) else (outputs,)


def check(launch, sample, kernels=1):
    for actual, eager, exact in zip(
        results(launch, sample, kernels), sample.expected(), sample.expected(torch.float64), strict=True
    ):
        assert_like_eager(actual.contiguous(), eager.contiguous(), exact)
