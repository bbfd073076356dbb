"""Sets the rehearsal device up for pytest: `pytest -p tests.rehearsal.plugin tests/rehearsal/check_*.py`."""

import pytest
import torch

from tests.rehearsal import device, vendor

vendor.install()


@pytest.fixture(autouse=True)
def _fresh_machine():
    torch.compiler.reset()
    vendor.machine.reset()
    device.tally.reset()
