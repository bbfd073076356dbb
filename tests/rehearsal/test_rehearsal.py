"""Runs the `check_*.py` files on the rehearsal device. It changes torch, so it has its own process."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu owns the name `npu`")
@pytest.mark.first
def test_on_the_rehearsal_device():
    files = sorted(FOLDER.glob("check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.rehearsal.plugin", *files]
    result = subprocess.run(command, cwd=FOLDER.parent.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
