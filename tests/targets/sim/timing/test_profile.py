import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import pto_inductor
from pto_inductor import cli
from tests.targets.sim.harness import run, tile

PIPELINE = Path(__file__).parents[4] / "examples/tutorial/5_pipeline.py"
LOAD, EXP, STORE = "pl.load(t, x, [0, 0])\n", "pl.exp(u, t)\n", "pl.store(out, u, [0, 0])\n"
FLAG = "pl.system.sync_{}(set_pipe=Pipe.MTE2, wait_pipe=Pipe.V, event_id=3)\n"


def profile_of(body, mutex=True):
    args = {"x": torch.randn(64, 128), "out": torch.zeros(64, 128)}
    with pto_inductor.explain() as report:
        run(args, {"t": tile((64, 128), mutex=mutex), "u": tile((64, 128))}, vector=body)
    return report.kernels[0]


def longest_wait(profile, text):
    waits = next(line for line in profile if line.span.text.startswith(text)).waits_us
    return max(waits, key=waits.get)


def test_lines_have_their_work_and_their_waits():
    kernel = profile_of(f"for i in pl.range(3):\n    {LOAD}    {EXP}    {STORE}")
    load, exp, store = profile = kernel.profile
    assert [(line.pipe, line.calls) for line in profile] == [
        ("vector MTE2", 3),
        ("vector V", 3),
        ("vector MTE3", 3),
    ]
    assert re.fullmatch(
        rf"exp at .*:{exp.span.line} on vector V, by a mutex", longest_wait(profile, "pl.load")
    )
    assert f":{load.span.line} on vector MTE2, by a mutex" in " ".join(exp.waits_us)
    assert profile.total_us == pytest.approx(kernel.modelled_us)
    # The last store ends the kernel, so its pipe is busy or waiting for all but the launch and a latency.
    assert 1.3 < profile.total_us - store.busy_us - sum(store.waits_us.values()) < 1.4


@pytest.mark.parametrize(
    ("between", "waiter", "cause"),
    [
        (
            FLAG.format("src") + FLAG.format("dst"),
            "pl.system.sync_dst",
            "load at .* on vector MTE2, by flag 3",
        ),
        ("pl.system.bar_all()\n", "pl.exp", "the scalar unit, after system.bar_all at .*"),
    ],
)
def test_other_means_of_waiting(between, waiter, cause):
    assert re.fullmatch(cause, longest_wait(profile_of(LOAD + between + EXP + STORE, False).profile, waiter))


def test_the_report_the_profile_and_the_plot_agree(tmp_path, capsys):
    figures = pytest.importorskip("matplotlib.figure")
    with mock.patch.object(figures.Figure, "savefig", autospec=True) as saved:
        assert (
            cli.main(["run", "--report", "--profile", "--plot", str(tmp_path / "p.png"), str(PIPELINE)]) == 0
        )
    text = " ".join(capsys.readouterr().err.split())
    axes = saved.call_args.args[0].axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    shares = [label.get_text().split()[0] for label in axes.child_axes[0].get_yticklabels()]
    for name, share in zip(names, shares, strict=True):
        pipe = re.sub(r"vector \d", "vector", name.partition("\n")[0])
        assert f"{pipe} {share}" in text
    assert re.search(r"on cube FIX, by event \d", text)
    assert any(re.fullmatch(r"silu:\d+", label.get_text()) for label in axes.texts)
