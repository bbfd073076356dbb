import uuid

import pytest
import torch

import pto_inductor
import pto_inductor.language as pl
from pto_inductor import cache
from pto_inductor.tuning import handwritten, search

ROWS = 8
STEP = 1
SCALE = 2.0
WIDTH = 64


@pl.jit
def double(x: pl.Tensor[[pl.DYNAMIC, WIDTH], pl.DT_FP32]):
    kind = pl.TileType(shape=[ROWS, WIDTH], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
    tiles = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1])
    with pl.section_vector():
        row = pl.get_block_idx() * ROWS
        while row < x.shape[0]:
            tile = tiles.next()
            pl.load(tile, x, [row, 0])
            pl.mul(tile, tile, SCALE * STEP + 1 - STEP)
            pl.store(x, tile, [row, 0])
            row = row + pl.get_block_num() * ROWS * STEP


@pytest.fixture(autouse=True)
def _no_records(monkeypatch):
    monkeypatch.setattr(cache, "RECORDS", f"records-{uuid.uuid4()}")


def launch(kernel, target, rows=512, blocks=1):
    x = torch.randn(rows, WIDTH)
    expected = 2 * x
    with pto_inductor.target(target), pto_inductor.explain() as report:
        kernel[None, blocks](x)
    assert torch.equal(x, expected)  # doubled once, however many trials ran
    assert [each.launches for each in report.kernels] == [1]


def test_picks_the_fastest_and_says_why_others_were_skipped(capfd, monkeypatch):
    configs = [{"ROWS": 16}, {"ROWS": 128}, {"ROWS": 1024}, {"ROWS": 256, "SCALE": 3.0}]
    tuned = pto_inductor.autotune(configs)(double)
    launch(tuned, "sim")
    assert tuned.best_config == {"ROWS": 128, "SCALE": 2.0}
    printed = capfd.readouterr().err
    assert "ROWS = 128" in printed and "`x` differs" in printed and "UB" in printed

    monkeypatch.setattr(handwritten, "search", None)
    launch(tuned, "sim", rows=384)  # the same bucket
    launch(pto_inductor.autotune(configs)(double), "sim")  # as a second process would


def test_a_candidate_that_hangs_costs_only_itself(capfd, monkeypatch):
    monkeypatch.setattr(search, "TRIAL_SECONDS", 4.0)
    tuned = pto_inductor.autotune({"STEP": [0, 1]}, key=[])(double)
    launch(tuned, "cpu")
    assert tuned.best_config == {"STEP": 1}
    assert "did not finish" in capfd.readouterr().err


def test_the_number_of_blocks_may_depend_on_the_constants():
    seen = []
    tuned = pto_inductor.autotune({"ROWS": [64]})(double)
    launch(tuned, "sim", blocks=lambda config: seen.append(config) or 512 // config["ROWS"])
    assert seen[-1] == tuned.best_config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"configs": {"ROWS": 8}}, "a list of values for 'ROWS'"),
        ({"configs": []}, "at least one constant"),
        ({"configs": {"ROWS": [[8]]}}, "numbers and strings"),
        ({"configs": {"ROWS": [8]}, "key": ["y"]}, "`y`, which is not a parameter"),
        ({"configs": {"RWOS": [8]}}, "`RWOS`, which double does not use"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(pto_inductor.KernelError, match=message):
        launch(pto_inductor.autotune(**arguments)(double), "sim")


def test_when_nothing_runs_the_error_lists_the_reasons():
    with pytest.raises(pto_inductor.KernelError, match=r"(?s)no configuration of double runs.*'ROWS': 1024"):
        launch(pto_inductor.autotune({"ROWS": [1024]})(double), "sim", rows=3)


@pytest.mark.parametrize("name", ["blocks", "CORES"])
def test_the_number_of_blocks_is_tuned_alone(name):
    tuned = pto_inductor.autotune({name: [1, 16, 2]})(double)
    x = torch.ones(1024, WIDTH)
    with pto_inductor.target("sim"):
        (tuned if name == "blocks" else tuned[None, lambda config: config[name]])(x)
    assert tuned.best_config == {name: 16}
    assert x.eq(2).all()


def test_blocks_that_the_launch_would_ignore_are_refused():
    with pytest.raises(pto_inductor.KernelError, match="lambda c: c\\['blocks'\\]"):
        launch(pto_inductor.autotune({"blocks": [1, 2]})(double), "sim", blocks=4)
