import warnings

import pytest

from pto_inductor.errors import KernelWarning


@pytest.fixture(autouse=True)
def _no_false_alarms():
    with warnings.catch_warnings(action="error", category=KernelWarning):
        yield
