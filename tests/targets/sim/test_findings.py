"""Going on past a finding, leaving some out, and checking only some blocks."""

import contextlib
import runpy
import threading
import warnings

import pytest
import torch

import pto_inductor
from pto_inductor import BoundsError, DeadlockError, RaceError, UninitializedError, checking, cli, report
from pto_inductor.errors import KernelWarning
from tests.targets.sim.harness import run, same, tile

SCRIPT = """\
import pto_inductor.language as pl
import torch

@pl.jit
def faulty(x: pl.Tensor[[32, 16], pl.DT_FP32], padded: pl.Tensor[[32, 16], pl.DT_FP32],
           out: pl.Tensor[[32, 16], pl.DT_FP32]):
    kind = pl.TileType(shape=[8, 16], dtype=pl.DT_FP32)
    sg = pl.make_tile_group(type=kind, addrs=0, depth=2)
    padding = pl.make_tile(kind, addr=4096)
    with pl.section_vector():
        row = pl.get_block_idx() * 8
        pl.store(padded, padding, [row, 0])
        tile = sg[1]
        pl.load(tile, x, [row, 0])
        if pl.get_block_idx() < 2:
            pl.system.bar_all()
        pl.store(out, tile, [row, 0])

def launch():
    x, out = torch.randn(32, 16), torch.empty(32, 16)
    faulty[None, 4](x, torch.zeros(32, 16), out)
    assert torch.equal(out, x)

if __name__ == "__main__":
    launch()
    launch()
    print("finished")
"""
PADDING, LOAD, STORE = 12, 14, 17  # lines. The race of the last two is only in blocks 2 and 3


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "faulty.py"
    path.write_text(SCRIPT)
    return path


@pytest.fixture
def launch(script):
    with pto_inductor.target("sim"):
        yield runpy.run_path(str(script))["launch"]


def found(launch, **options):
    with contextlib.suppress(pto_inductor.KernelError), checking(keep_going=True, **options) as findings:
        launch()
    return [(each.kind, each.span.line, each.count) for each in findings]


def test_the_first_finding_stops_the_run_and_has_the_authors_names(launch):
    with pytest.raises(RaceError, match=r"load writes `sg\[1\]`") as raised:
        launch()
    assert raised.value.span.line == STORE


def test_keep_going_lists_all_by_line_at_the_end_of_the_block(launch):
    finished = False
    with pytest.raises(UninitializedError) as raised, checking(keep_going=True):
        launch()
        launch()
        finished = True
    text = str(raised.value)
    assert finished and text.startswith("the checker found 2 errors\n")
    assert text.index(f"faulty.py:{PADDING}: pl.store(padded") < text.index("[race]")
    assert "(8 times)" in text and "(4 times)" in text


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("uninitialized", ["race"]),
        (PADDING, ["race"]),
        (f"faulty.py:{STORE}", ["uninitialized"]),
        (f"race@{LOAD}", ["uninitialized"]),
        (["race", f"uninitialized@faulty.py:{PADDING}"], []),
        ([f"race@{PADDING}", f"aulty.py:{STORE}", "bounds", 1], ["uninitialized", "race"]),
    ],
)
def test_ignore(launch, ignore, left):
    assert [kind for kind, _, _ in found(launch, ignore=ignore)] == left


def test_ignore_without_keep_going_raises_what_is_left(launch):
    with pytest.raises(UninitializedError), checking(ignore="race"):
        launch()
    with checking(ignore=["race", "uninitialized"]):
        launch()
    with pytest.raises(RaceError):
        launch()


def test_other_blocks_run_unchecked(launch):
    assert found(launch, blocks=range(2)) == [("uninitialized", PADDING, 2)]
    assert found(launch, blocks=3) == [("uninitialized", PADDING, 1), ("race", STORE, 1)]
    with pytest.warns(KernelWarning, match="`faulty` is not checked: it has 4 block"), checking(blocks=[4]):
        launch()


def test_an_unchecked_block_still_writes_and_orders():
    body = """
        if pl.get_block_idx() == 0:
            pl.load(t, x, [0, 0])
            pl.store(workspace, t, [0, 0])
        pl.system.sync_all()
        if pl.get_block_idx() == 1:
            pl.load(t, workspace, [0, 0])
            pl.store(out, t, [0, 0])
    """
    with checking(blocks=[1]):
        args = {"x": torch.randn(8, 16), "workspace": torch.empty(8, 16), "out": torch.zeros(8, 16)}
        same(run(args, {"t": tile((8, 16))}, vector=body, blocks=2), args["x"])


def test_a_trial_of_the_autotuner_does_not_keep_going(launch):
    with checking(keep_going=True, ignore="race"), report.aside(), pytest.raises(UninitializedError):
        launch()


def test_launches_of_other_threads_are_included(launch):
    def on_sim():
        with pto_inductor.target("sim"):
            launch()

    thread = threading.Thread(target=on_sim)
    assert len(found(lambda: (thread.start(), thread.join()))) == 2


FLAG = "pl.system.sync_{}(set_pipe=Pipe.V, wait_pipe=Pipe.MTE3, event_id=0)\n"


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("pl.set_validshape(t, [9 + pl.get_block_idx(), 16])\npl.load(t, x, [0, 0])", ["bounds", "bounds"]),
        ("pl.load(t, x, [0, 8])", ["bounds"]),
        ("out[0, 0] = t[0, 0]", ["uninitialized"]),
        (FLAG.format("src") * 2 + FLAG.format("dst"), ["signal", "deadlock"]),
    ],
)
def test_faults_that_the_run_survives(body, kinds):
    args = {"x": torch.randn(16, 16), "out": torch.zeros(8, 16)}
    body += "\nout[1, 0] = 5.0"
    findings = found(lambda: run(args, {"t": tile((8, 16))}, vector=body))
    assert sorted(kind for kind, _, _ in findings) == sorted(kinds) and args["out"][1, 0] == 5


@pytest.mark.parametrize(
    ("body", "error"), [("pl.load(t, x, [4, 0])", BoundsError), (FLAG.format("dst"), DeadlockError)]
)
def test_faults_that_end_the_run_cannot_be_ignored(body, error):
    with pytest.raises(error), checking(keep_going=True, ignore=["bounds", "deadlock"]):
        run({"x": torch.randn(8, 16)}, {"t": tile((8, 16))}, vector=body)


def test_a_failure_inside_the_block_is_the_cause_of_the_list(launch):
    with pytest.raises(UninitializedError) as raised, checking(keep_going=True):
        launch()
        raise AssertionError("wrong values")
    assert isinstance(raised.value.__cause__, AssertionError)


def test_warnings_alone_stay_warnings():
    with warnings.catch_warnings(record=True) as caught, checking(keep_going=True):
        warnings.simplefilter("always")
        run({"x": torch.ones(1)}, vector=FLAG.format("src"))
    assert ["nothing waits" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    "options", [{"ignore": "races"}, {"ignore": ["speed@3"]}, {"ignore": 0}, {"blocks": []}, {"blocks": [-1]}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"cannot ignore|block number"), checking(**options):
        pass


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--keep-going"], 1, "the checker found 2 errors"),
        (["--keep-going", "--ignore", "race,uninitialized"], 0, "the checker found nothing"),
        (["--blocks", "0-1", "--ignore", f"faulty.py:{PADDING}"], 0, ""),
    ],
)
def test_the_command_line(script, capsys, options, status, words):
    assert cli.main(["run", *options, str(script)]) == status
    out, err = capsys.readouterr()
    assert out == "finished\n" and words in err


def test_a_run_that_dies_is_not_called_clean(script, capsys):
    script.write_text(SCRIPT.replace("* 8\n", "* 8 + 32\n"))
    assert cli.main(["run", "--keep-going", "--ignore", "uninitialized", str(script)]) == 1
    errors = capsys.readouterr().err
    assert "BoundsError" in errors and "found nothing" not in errors


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ignore", "racy"], "give a kind (race, "),
        (["--blocks", "3-1"], "'3-1' is neither"),
        (["--blocks", "0,"], "'' is neither"),
        (["--keep-going", "--no-check"], "need the checker"),
        (["--blocks", "0", "--target", "cpu"], "need the checker"),
    ],
)
def test_a_bad_command_line(script, capsys, options, words):
    with pytest.raises(SystemExit):
        cli.main(["run", *options, str(script)])
    assert words in capsys.readouterr().err
