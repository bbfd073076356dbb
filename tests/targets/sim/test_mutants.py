"""A sample of the mutation test. `bench/mutants.py` runs all of it."""

from pathlib import Path

import pytest
import torch

from pto_inductor.options import Options
from pto_inductor.runtime.launcher import Launcher
from tests.targets.sim.mutation import launches_of, launches_of_script, verdicts
from tests.templates.samples import causal_attention

TUTORIAL = Path(__file__).parents[3] / "examples/tutorial"


def require_caught(launches, every):
    wrong = [
        (caught, kind, span.text)
        for launch in launches
        for kind, span, caught, bad in verdicts(launch, every)
        if bad
    ]
    assert len(wrong) >= 5
    assert [mutant for mutant in wrong if not mutant[0]] == []


@pytest.mark.parametrize(("script", "every"), [("1_add.py", 1), ("4_fused.py", 2), ("5_pipeline.py", 3)])
def test_the_tutorials_kernels(script, every):
    require_caught(launches_of_script(TUTORIAL / script), every)


def test_a_generated_attention_kernel():
    sample = causal_attention(40, 70, torch.float16)
    options = Options.parse(None, {"target": "sim", "tile": {"m": 32, "n": 32}, "vector": "tile"})
    require_caught(launches_of(lambda: Launcher(sample.form, options)(*sample.args)), every=23)
