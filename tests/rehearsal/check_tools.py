"""Tuning, the ready kernels and `pto info --check`, on the device."""

import json
import time
import uuid

import pytest
import torch
import torch_npu

import pto_inductor
from pto_inductor import cache, chip, cli, kernels, trial_run
from pto_inductor.targets import npu
from pto_inductor.targets.settings import Settings, use
from pto_inductor.tuning import search
from tests.rehearsal import vendor
from tests.rehearsal.device import tally
from tests.rehearsal.support import assert_close
from tests.rehearsal.vendor import machine
from tests.tuning.test_handwritten import WIDTH, double


@pytest.fixture(autouse=True)
def _no_records(monkeypatch):
    monkeypatch.setattr(cache, "RECORDS", f"records-{uuid.uuid4()}")


def records():
    return [json.loads(path.read_text()) for path in (cache.root() / cache.RECORDS).glob("*.json")]


def test_tuning_times_many_launches_on_the_tensors_device_and_leaves_builds_out(monkeypatch):
    def slow_build(name):
        waited.append(100 + waited[-1])

    waited, clock = [0], time.monotonic
    monkeypatch.setattr(search.time, "monotonic", lambda: clock() + waited[-1])
    machine.name, machine.refuses = "Ascend950DT_9582", slow_build
    tuned, x = pto_inductor.autotune({"ROWS": [16, 32]})(double), torch.ones(32, WIDTH, device="npu:1")
    tuned[None, 1](x)
    (record,) = records()
    with use(Settings("sim")), pto_inductor.explain() as report:
        double.with_constants(record["config"])[None, 1](x.cpu())
    assert x.cpu().eq(2).all() and len(tally.builds) == 3
    assert record["machine"] == "950DT_958x"
    # Each device's clock counts the modelled time of its kernels.
    assert record["measured_us"] == pytest.approx(report.kernels[0].modelled_us, abs=0.01)
    assert len(tally.launches) > tally.captures * npu.TIMED_LAUNCHES > 0 == machine.microseconds(0)


def test_a_generated_kernel_is_tuned_within_the_budget_but_not_during_a_capture():
    def function(x):
        return (x * 2).softmax(-1)

    options = {"autotune": True, "strict": True, "tile": {"m": 16, "n": 64}, "depth": 1, "order": "rows"}
    x, graph = torch.randn(48, 64, device="npu"), torch.npu.NPUGraph()
    with pytest.warns(UserWarning, match="not tuned"), torch.npu.graph(graph):
        out = torch.compile(function, backend="pto", options=options)(x)
    graph.replay()
    assert not records()
    torch.compiler.reset()
    machine.cube_cores = 1
    assert_close([out, torch.compile(function, backend="pto", options=options)(x)], [function(x)] * 2)
    assert records()[0]["measured_us"] > 0


def test_a_ready_kernel_keeps_to_the_budget_and_reads_nz_rightly():
    machine.cube_cores = 2
    a, b = (torch.randn(shape, device="npu", dtype=torch.float16) for shape in ((600, 32), (32, 48)))
    assert_close([kernels.matmul(a, torch_npu.npu_format_cast(b, 29))], [a @ b], tolerance=1e-3)
    assert tally.launches[0][1] == 2


def test_the_check_tells_right_from_wrong_from_unbuilt(monkeypatch, tmp_path, capsys):
    def spoiled(kernel, stream, blocks, args):
        launch(kernel, stream, blocks, args)
        if "rsqrt" in kernel._name or "norm" in kernel._name:
            [arg for arg in args if torch.is_tensor(arg)][-1].view(-1)[-1:].fill_(float("nan"))

    launch = vendor.Kernel._launch
    monkeypatch.setattr(vendor.Kernel, "_launch", spoiled)
    machine.refuses = lambda name: "softmax" in name
    names = ("softmax", "RMSNorm", "attention's gradient")
    monkeypatch.setattr(trial_run, "CASES", [case for case in trial_run.CASES if case.name in names])
    assert cli.main(["info", "--check", str(tmp_path / "check.json")]) == 1
    saved = json.loads((tmp_path / "check.json").read_text())
    unbuilt, wrong, right = saved["cases"]
    assert (saved["target"], saved["npu"]["device"]) == ("npu", machine.name)
    assert (unbuilt["status"], wrong["status"], right["status"]) == ("failed", "wrong", "ok")
    assert "refuses this" in unbuilt["error"] and "@pl.jit" in wrong["sources"][0]
    # The device's clock starts each launch with a cold L2, which the model of a whole call keeps warm.
    assert right["modelled_us"] <= right["measured_us"] < 1.1 * right["modelled_us"]
    assert "1 of 3 passed" in capsys.readouterr().out


def test_the_report_estimates_what_is_left_to_aten_and_models_no_kernel(tmp_path):
    def function(x, w):
        return torch.relu(x @ w).sort(-1).values

    compiled = torch.compile(function, backend="pto", mode="reduce-overhead")
    x, w = torch.randn(64, 32, device="npu"), torch.randn(32, 256, device="npu")
    with torch.no_grad(), pto_inductor.explain() as report:
        for _ in range(4):  # the later ones replay a capture
            assert_close(compiled(x, w), function(x, w), 1e-4)
    (kernel,), (sort,) = report.kernels, report.fallbacks
    one_sort = (4 + 4 + 8) * 64 * 256 / 1.6e6 + chip.CHIPS[chip.DEFAULT_CHIP].launch_us
    assert sort.estimated_us == pytest.approx(kernel.launches * one_sort) and kernel.launches >= 4
    assert report.modelled_us is kernel.modelled_us is kernel.floor_us is None and "odelled" not in str(
        report
    )
    assert kernel.origin == sort.source and kernel.origin.startswith(__file__)
    report.save_sources(tmp_path)
    assert (tmp_path / f"{kernel.name}.py").read_text() == kernel.source
