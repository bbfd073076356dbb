"""Torch's private names live in one module, and a missing one costs at most a feature."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import pto_inductor
from pto_inductor import torch_private

PRIVATE = re.compile(r"\btorch(\.(?!ops\b)\w+)*\._[a-zA-Z]|\bfunctorch\b|torch\.fx\.experimental")
WITHOUT = """
import sys, warnings
import torch
import pto_inductor
from pto_inductor import torch_private

names = list(torch_private._SUBSTITUTES if sys.argv[1] == "substitutes" else torch_private._PLACES)
torch_private._PLACES.update(dict.fromkeys(names, "torch:_gone"))
torch_private._find.cache_clear()

def attend(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).relu()

inputs = [torch.randn(2, 3, 20, 16, requires_grad=True) for _ in range(3)]
with pto_inductor.explain() as report, warnings.catch_warnings(record=True) as caught:
    results = [f(*inputs) for f in (torch.compile(attend, backend="pto", dynamic=True), attend)]
    torch.testing.assert_close(*[(each, torch.autograd.grad(each.sum(), inputs)) for each in results])
print(report.matmul_share, *[each.message for each in caught if each.category is RuntimeWarning])
"""


def test_no_other_module_names_one():
    files = set(Path(pto_inductor.__file__).parent.rglob("*.py")) - {Path(torch_private.__file__)}
    assert [(path.name, found[0]) for path in files if (found := PRIVATE.search(path.read_text()))] == []


@pytest.mark.parametrize(("missing", "expected"), [("substitutes", r"1\.0$"), ("all", "has no torch._gone")])
def test_a_model_runs_without_them(missing, expected):
    result = subprocess.run([sys.executable, "-c", WITHOUT, missing], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(expected, result.stdout), result.stdout
