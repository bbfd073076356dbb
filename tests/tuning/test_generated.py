import ast
import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch

import pto_inductor
from pto_inductor import cache, templates
from pto_inductor.cli import main
from pto_inductor.options import Options
from pto_inductor.runtime import autotune
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.scheduler.schedule import Problem
from pto_inductor.targets.settings import Settings
from pto_inductor.tuning import search
from tests.templates import samples

PINNED = {
    "vector": "vf",
    "handoff": "onchip",
    "preload": 0,
    "depth": 1,
    "order": "rows",
    "tile": {"n": 64, "k": 64},
}


@pytest.fixture(autouse=True)
def _no_records(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "RECORDS", str(tmp_path / "records"))  # the built libraries stay shared


def run(sample, **options):
    with pto_inductor.explain() as report:
        (result,) = Launcher(sample.form, Options.parse(None, options))(*sample.args)
    torch.testing.assert_close(result, *sample.expected())
    (kernel,) = report.kernels
    assert kernel.launches == 1  # trials stay out of the user's report
    return kernel


def test_on_sim_the_winner_beats_the_default_is_pasteable_and_is_remembered(capfd, monkeypatch):
    sample = samples.matmul_softmax(40, 200, torch.float32, depth=64)
    inputs, random_state = [arg.clone() for arg in sample.args], torch.get_rng_state()
    pinned = {
        "target": "sim",
        "vector": "vf",
        "depth": 2,
        "handoff": "onchip",
        "preload": 0,
        "tile": {"m": 16, "k": 64},
    }
    default, tuned = run(sample, **pinned), run(sample, **pinned, autotune=True)
    assert tuned.modelled_us <= default.modelled_us
    assert all(map(torch.equal, inputs, sample.args)) and torch.equal(random_state, torch.get_rng_state())

    printed = capfd.readouterr().err
    assert "(modelled)" in printed and "\x1b" not in printed
    pasted = ast.literal_eval(re.search(r"options=(.*)", printed)[1])
    assert run(sample, target="sim", **pasted).source == tuned.source

    (record,) = (cache.root() / cache.RECORDS).iterdir()
    assert json.loads(record.read_text())["config"] == pasted
    monkeypatch.setattr(autotune, "search", None)
    assert run(sample, **pinned, autotune=True).source == tuned.source


def test_on_cpu_a_wrong_candidate_is_dropped_and_a_later_length_does_not_tune(capfd, monkeypatch):
    render, rendered = templates.render, []

    def sabotaged(program, origins):
        rendered.append(program.main.config)
        module = render(program, origins)
        wrong = dataclasses.replace(module, source=module.source.replace("vf.adds(", "vf.muls("))
        return module if rendered[-1] == rendered[0] else wrong

    monkeypatch.setattr("pto_inductor.templates.render", sabotaged)
    monkeypatch.setattr(autotune, "all_plans", lambda *args, every=autotune.all_plans: every(*args)[:2])
    options = Options.parse(None, {**PINNED, "target": "cpu", "autotune": True})
    form = samples.linear_gelu(1, 1, torch.float32).form
    kernel = Launcher(form, options, dynamic=frozenset([form.held]))
    for rows in (2000, 70):
        sample = samples.linear_gelu(rows, 90, torch.float32)
        torch.testing.assert_close(*kernel(*sample.args), *sample.expected())
    printed = capfd.readouterr().err
    assert printed.count("Tuned") == 1 and "(measured)" in printed
    assert "`out` differs" in printed


def test_ctrl_c_keeps_the_best_so_far_and_saves_no_record(capfd, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "_next", interrupted)
    run(samples.linear_gelu(40, 90, torch.float32), **PINNED, target="sim", autotune=True)
    assert "Stopped tuning" in capfd.readouterr().err
    assert not (cache.root() / cache.RECORDS).exists()


def test_the_key_of_a_record_is_pinned():
    """Users' records are filed under it. It may change only with a new format, and a migration."""
    sample = samples.causal_attention(40, 200, torch.bfloat16)
    shapes = [arg.shape for arg in sample.args]
    key = autotune.record_key(Problem.of(sample.form, shapes), Options(), Settings("sim"))
    assert (key.digest, key.bucket) == ("3ecf0b5d483093e8d63cbdcb", "batch<=2 axes<=64x256x32x64")
    renamed = dataclasses.replace(sample.form, outputs=(dataclasses.replace(*sample.form.outputs, name="y"),))
    assert autotune.record_key(Problem.of(renamed, shapes), Options(), Settings("sim")) == key


def test_a_record_of_the_first_release_says_that_it_cannot_serve(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "RECORDS", "records")
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path))
    assert main(["cache", "import", str(Path(__file__).parent / "record_format_1.json")]) == 0
    with pytest.warns(UserWarning, match="made by pto_inductor 0.1, and cannot be matched"):
        run(
            samples.linear_gelu(40, 90, torch.float32),
            **{**PINNED, "tile": dict.fromkeys("mnk", 64)},
            target="sim",
            autotune=True,
        )
    assert main(["cache", "list"]) == 0 and "pass it as `options=`" in capsys.readouterr().out
