"""A four-stage kernel, relu(a @ b) @ b, under the simulator's race checker."""

from types import SimpleNamespace

import pytest
import torch

from pto_inductor import KernelError, RaceError
from pto_inductor.errors import KernelWarning, RevisionWarning
from pto_inductor.ir.nodes import Stage, walk
from pto_inductor.ir.pipeline import expand_pipeline
from pto_inductor.ir.printer import to_source
from pto_inductor.ir.stages import find_pipelines
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.language.support import module

SOURCE = """
SPLIT = pl.AccToVecMode.DualModeSplitM

def group(rows, space, address, ids):
    return pl.make_tile_group(type=kind(rows, 32, pl.DT_FP32, space), addrs=address, mutex_ids=ids)

@pl.pipeline.stage
def first(row, a, b_tile, cube, scores):
    a_tile = cube.a.next()
    score = scores.next()
    pl.load(a_tile, a, [row, 0])
    pl.move(cube.left, a_tile)
    pl.move(cube.right, b_tile)
    pl.matmul(cube.acc, cube.left, cube.right)
    pl.move(score, cube.acc, acc_to_vec_mode=SPLIT)

@pl.pipeline.stage
def rectify(scores, work, staging, hiddens):
    score = scores.next()
    hidden = hiddens.next()
    pl.relu(work, score)
    pl.move(staging, work)
    pl.insert(hidden, staging, [pl.get_subblock_idx() * 16, 0])

@pl.pipeline.stage
def second(b_tile, cube, hiddens, products):
    hidden = hiddens.next()
    product = products.next()
    pl.move(cube.left, hidden)
    pl.move(cube.right, b_tile)
    pl.matmul(cube.acc, cube.left, cube.right)
    pl.move(product, cube.acc, acc_to_vec_mode=SPLIT)

@pl.pipeline.stage
def finish(task, out, products):
    product = products.next()
    pl.store(out, product, [task.row + pl.get_subblock_idx() * 16, 0])

@pl.jit(pipeline=pl.pipeline.PipelineConfig(preload=2))
def kernel(
    a: pl.Tensor[[pl.DYNAMIC, 32], pl.DT_FP32], b: pl.Tensor[[pl.DYNAMIC, 32], pl.DT_FP32],
    out: pl.Tensor[[pl.DYNAMIC, 32], pl.DT_FP32], outer: pl.DT_INT64, inner: pl.DT_INT64,
):
    scores = pl.make_tile_group(
        type=pl.TileType(shape=[16, 32], dtype=pl.DT_FP32, target_memory=Space.Vec),
        addrs=0, mutex_ids=[0, 1], fwd_ids=[0, 1], bwd_ids=[2, 3])
    hiddens = pl.make_tile_group(
        type=pl.TileType(shape=[32, 32], dtype=pl.DT_FP32, target_memory=Space.Mat),
        addrs=0, mutex_ids=[2, 3, 4], fwd_ids=[4, 5, 6], bwd_ids=[7])
    products = pl.make_tile_group(
        type=pl.TileType(shape=[16, 32], dtype=pl.DT_FP32, target_memory=Space.Vec),
        addrs=0x1000, mutex_ids=[5, 6], fwd_ids=[8, 9], bwd_ids=[10, 11])
    work = group(16, Space.Vec, 0x2000, [7])[0]
    staging = pl.make_tile_group(
        type=pl.TileType(shape=[16, 32], dtype=pl.DT_FP32, layout=pl.NZ), addrs=0x3000, mutex_ids=[8])[0]
    b_tiles = group(32, Space.Mat, 0x8000, [9, 10, 11, 12])
    cube = pl.make_tuple(
        a=group(32, Space.Mat, 0x4000, [13, 14]), left=group(32, Space.Left, 0, [15])[0],
        right=group(32, Space.Right, 0, [16])[0], acc=group(32, Space.Acc, 0, [17])[0])
    task = pl.struct("Task", row=0)
    for i in pl.range(outer):
        with pl.section_cube():
            b_tile = b_tiles.next()
            pl.load(b_tile, b, [i * 32, 0])
        for j in pl.range(inner):
            task.row = (i * inner + j) * 32
            with pl.section_cube():
                first(task.row, a, b_tile, cube, scores)
            with pl.section_vector():
                rectify(scores, work, staging, hiddens)
            with pl.section_cube():
                second(b_tile, cube, hiddens, products)
            with pl.section_vector():
                finish(task, out, products)
"""


def edited(*replacements):
    source = SOURCE
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    return module(source).kernel


def check(kernel, outer, inner):
    a, b = torch.randn(outer, inner * 32, 32), torch.randn(outer, 32, 32)
    out = torch.zeros_like(a)
    kernel[None, 1](a.view(-1, 32), b.view(-1, 32), out.view(-1, 32), outer, inner)
    torch.testing.assert_close(out, (a @ b).relu() @ b, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("config", ["preload=0", "preload=1", "preload=2", "preload=3"])
def test_tasks_run_across_loops_however_few_they_are(config):
    kernel = edited(("preload=2", config))
    assert not any(isinstance(each, Stage) for each in walk(expand_pipeline(kernel.parse()).body))
    for outer, inner in ((1, 0), (1, 1), (5, 1), (3, 3)):
        check(kernel, outer, inner)


@pytest.mark.parametrize(("preload", "delays"), [(0, [0, 0, 0, 0]), (1, [0, 1, 1, 2]), (3, [0, 1, 3, 4])])
def test_delays(preload, delays):
    (pipeline,) = find_pipelines(edited(("preload=2", f"preload={preload}")).parse())
    assert [step.delay for step in pipeline.steps] == delays


def test_the_expanded_kernel_prints_as_ordinary_source():
    source = to_source(edited().parse())
    assert "set_cross_core" in source and "pipeline" not in source
    check(load_module(source, Settings("sim")).kernel, 2, 3)


def test_a_group_that_the_snapshot_would_not_find_by_its_name(monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", "snapshot")
    own_group = "type=pl.TileType(shape=[32, 32], dtype=pl.DT_FP32, target_memory=Space.Acc), addrs=0x1000"
    changes = [
        (
            "    task = pl.struct",
            f"    sums = pl.make_tile_group({own_group}, mutex_ids=[18])\n    task = pl.struct",
        ),
        ("    second(b_tile, cube,", "    second(b_tile, sums, cube,"),
        (
            "def second(b_tile, cube, hiddens, products):",
            "def second(b_tile, sums, cube, hiddens, products):",
        ),
        (
            "products.next()\n    pl.move(cube.left",
            "products.next()\n    acc = sums.next()\n    pl.move(cube.left",
        ),
        (
            "cube.acc, cube.left, cube.right)\n    pl.move(product, cube.acc",
            "acc, cube.left, cube.right)\n    pl.move(product, acc",
        ),
    ]
    check(edited(*changes), 1, 2)
    with pytest.warns(KernelWarning, match="`sums` is called `accs` here"):
        edited(
            *changes,
            (
                "second(b_tile, sums, cube, hiddens, products):",
                "second(b_tile, accs, cube, hiddens, products):",
            ),
            ("sums.next", "accs.next"),
        ).parse()


def test_leaving_out_a_direction_leaves_out_its_events():
    with pytest.raises(RaceError):
        check(edited((", fwd_ids=[8, 9]", "")), 1, 6)


@pytest.mark.filterwarnings("error")
def test_overlapping_groups_spend_spare_events():
    overlap = ("addrs=0x1000, mutex_ids=[5, 6]", "addrs=0, mutex_ids=[0, 1]")
    for preload in (0, 1):  # with 1, the first stage waits for the last one of the same beat
        check(edited(overlap, ("preload=2", f"preload={preload}")), 2, 3)
    with pytest.raises(KernelError, match="would overwrite"):
        edited(overlap).parse()


@pytest.mark.filterwarnings("error")
def test_loops_in_sequence_take_a_preload_each():
    loop = SOURCE[SOURCE.index("    for i in") :]
    kernel = edited(("preload=2", "preload=[1, 3]"), (loop, loop + loop))
    assert [each.steps[-1].delay for each in find_pipelines(kernel.parse())] == [2, 4]
    check(kernel, 2, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("preload=2", "preload=4", "`hiddens` has 3 tile"),
        ("preload=2", "preload=[1, 2]", "2 values for 1"),
        ("preload=2", "preload=-1", "`preload` takes"),
        ("@pl.pipeline.stage\n", "", "calls no stage"),
        ("fwd_ids=[4, 5, 6]", "fwd_ids=[4, 5]", "2 event ids"),
        ("fwd_ids=[4, 5, 6]", "fwd_ids=[4, 5, 16]", "from 0 to 15"),
        ("addrs=0x1000, mutex_ids=[5, 6]", "addrs=0, mutex_ids=[5, 6]", "same slots and mutex ids"),
        ("  finish(task, out, products)", "  if j: finish(task, out, products)", "run-time condition"),
        (
            "with pl.section_vector():\n                rectify",
            "if False:\n                rectify",
            "alternate",
        ),
        ("pl.relu(work, score)", "pl.relu(work, work)", "one cube stage and one vector stage"),
        ("pl.relu(work, score)", "return work", "returns nothing"),
        ("pl.relu(work, score)", "finish(1, 2, 3)", "from another stage"),
        ("  finish(task,", "  finish(pl.make_tuple(row=task.row),", "changes from task to task"),
    ],
)
def test_a_restriction(old, new, message):
    with pytest.raises(KernelError, match=message):
        edited((old, new)).parse()


def test_tiling_data_reaches_a_stage_untouched():
    kernel = edited(
        ("SPLIT =", "@dataclass\nclass Tiling:\n    floor: float\n\nSPLIT ="),
        ("inner: pl.DT_INT64,", "inner: pl.DT_INT64, tiling: Tiling,"),
        ("rectify(scores,", "rectify(tiling, scores,"),
        ("pl.relu(work, score)", "pl.maximum(work, score, tiling.floor)"),
    )
    a, b, out = torch.randn(3, 32, 32)
    kernel(a, b, out, 1, 1, SimpleNamespace(floor=0.5))
    torch.testing.assert_close(out, (a @ b).clamp(min=0.5) @ b, atol=1e-4, rtol=1e-4)


def test_sync_only_is_preload_0():
    with pytest.warns(KernelWarning, match="use preload=0"):
        check(edited(("preload=2", "sync_only=True")), 2, 2)


HELPER = [("    pl.relu(work", "    relu(work"), ("SPLIT =", "def relu(a, b):\n    pl.relu(a, b)\n\nSPLIT =")]
FLOAT = [
    ("rectify(scores, work, staging, hiddens):", "rectify(floor, scores, work, staging, hiddens):"),
    ("  rectify(scores,", "  rectify(j * 0.0, scores,"),
    ("pl.relu(work, score)", "pl.maximum(work, score, floor)"),
]
IN_PLACE = [("pl.relu(work, score)", "pl.relu(score, score)\n    pl.move(work, score)")]
NAMED_TYPE = [
    (
        "type=pl.TileType(shape=[32, 32], dtype=pl.DT_FP32, target_memory=Space.Mat)",
        "type=kind(32, 32, pl.DT_FP32, Space.Mat)",
    )
]


@pytest.mark.parametrize(
    ("changes", "message"),
    [(HELPER, "helpers"), (FLOAT, "float arguments"), (IN_PLACE, "read and write"), (NAMED_TYPE, "must see")],
)
def test_what_only_the_later_pipeline_takes(changes, message, monkeypatch):
    check(edited(*changes), 2, 3)
    monkeypatch.setenv("PTO_LANGUAGE", "snapshot")
    with pytest.raises(KernelError, match=message):
        edited(*changes).parse()


@pytest.mark.parametrize(
    "line",
    ["pl.exp(work, score)", "pl.maximum(work, score, score, dim=1)", "pl.sum(work, score, score, dim=1)"],
)
def test_what_only_the_snapshots_pipeline_takes(line):
    with pytest.warns(RevisionWarning, match="later PyPTO does not have events for a handed-over tile"):
        edited(("pl.relu(work, score)", line)).parse()
