"""A quick part of `bench/calibration.py`, so that a change to the model cannot drift unseen."""

import importlib
import statistics
from pathlib import Path

import pytest
import torch

import pto_inductor


@pytest.fixture
def calibration(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "bench")
    return importlib.import_module("calibration")


def test_timings_that_were_not_fitted(calibration):
    words = ("2048³", "5504", "GELU, one function", "Softmax", "V prefetched", "depth 4, fused", "one block")
    rows = [row for row in calibration.all_rows() if any(word in row.name for word in words)]
    errors = {row.name: abs(row.measure(row.timing().timeline) / row.published - 1) for row in rows}
    assert len(errors) >= 10
    assert not any(row.fitted for row in rows)
    assert statistics.median(errors.values()) < 0.15, errors
    assert max(errors.values()) < 0.35, errors


def test_timings_that_a_rule_of_the_model_rests_on(calibration):
    words = ("pipe MTE1", "N tile", "4 slots", "backward", "1 KB", "1,000 registers", "Add, 8 KiB", "81920")
    rows = [row for row in calibration.all_rows() if any(word in row.name for word in words)]
    errors = {row.name: abs(row.measure(row.timing().timeline) / row.published - 1) for row in rows}
    assert len(errors) == 12
    assert max(errors.values()) < 0.15, errors


@pytest.mark.parametrize("name", ["all via GM", "L0 double-buffered", "depth 3, fused"])
def test_the_attention_schedules_compute_attention(calibration, name):
    tensors = [torch.randn(shape).to(dtype) for shape, dtype in calibration.attention_tensors(256, 512, 1)]
    with pto_inductor.target("sim"):
        calibration.attention(calibration.ATTENTION_STEPS[name][1])[None, 1](*tensors)
    q, k, v, out = (tensor.float() for tensor in tensors[:4])
    torch.testing.assert_close(out, (q @ k.T * 128**-0.5).softmax(-1) @ v, rtol=0, atol=5e-3)
