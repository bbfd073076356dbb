import pytest

from pto_inductor.ir.printer import to_source
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.language.programs import Writer, run_as_python
from tests.language.support import integers, module


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_and_its_printed_form_compute_what_python_does(seed):
    source = Writer(seed).source()
    kernel = module(source).kernel
    printed = load_module(to_source(kernel.parse()), Settings("sim")).kernel
    for n in (0, 2, 7):
        expected = run_as_python(source, n)
        assert integers(kernel, n) == expected
        assert integers(printed, n) == expected
