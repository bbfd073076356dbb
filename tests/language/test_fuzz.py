"""PTO_FUZZ_CASES=100000 makes this a long run."""

import os
import warnings

from pto_inductor import KernelError
from pto_inductor.ir.mutex import insert_mutexes
from pto_inductor.ir.pipeline import expand_pipeline
from pto_inductor.language import load_module
from pto_inductor.language.kernels import JitKernel
from pto_inductor.targets.settings import Settings
from tests.language.mutations import mutate, tutorial_kernels
from tests.language.programs import Writer
from tests.language.support import HEADER


def accepts(source):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for value in vars(load_module(source, Settings("sim"))).values():
                if isinstance(value, JitKernel):
                    insert_mutexes(expand_pipeline(value.parse()))
    except KernelError as error:
        assert error.span is not None, error
        return False
    return True


def test_a_damaged_kernel_is_accepted_or_gets_a_kernel_error():
    sources = [*tutorial_kernels(), HEADER + Writer(3).source()]
    assert all(map(accepts, sources))
    cases = range(int(os.environ.get("PTO_FUZZ_CASES", "200")))
    verdicts = [accepts(mutate(sources[seed % len(sources)], seed)) for seed in cases]
    assert 0.02 < sum(verdicts) / len(verdicts) < 0.5
