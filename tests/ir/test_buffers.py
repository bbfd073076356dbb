import pytest
import torch

import pto_inductor
from pto_inductor import cli
from tests.targets.sim.harness import run, same, tile

COPY = "pl.load(t, x, [0, 0])\npl.store(out, t, [0, 0])"
SCRIPT = """\
import pypto_pro.language as pl
import torch

@pl.jit
def last(x: pl.Tensor[[8, 64], pl.DT_FP32], out: pl.Tensor[[8, 64], pl.DT_FP32]):
    tiles = pl.make_tile_group(type=pl.TileType(shape=[8, 64], dtype=pl.DT_FP32), addrs={}, mutex_ids=[0, 1])
    with pl.section_vector():
        pl.load(tiles[1], x, [0, 0])
        pl.store(out, tiles[1], [0, 0])

x, out = torch.randn(8, 64), torch.zeros(8, 64)
last[None, 1](x, out)
print(torch.equal(x, out), torch.npu.get_device_name(0), torch.npu.get_device_properties(0).cube_core_num)
"""


def test_the_map_has_tiles_gaps_and_overlaps():
    tiles = {"t": tile((8, 64), at=0), "alias": tile((8, 64), at=1024), "far": tile((1, 8), at=4096)}
    args = {"x": torch.randn(8, 64), "out": torch.zeros(8, 64)}
    with pto_inductor.explain() as report:
        same(run(args, tiles, vector=COPY), args["x"])
    title, _, *rows = report.kernels[0].buffer_map.splitlines()
    assert title == "UB: 3,104 of 253,952 bytes used, 250,848 left, at most 249,824 in one piece"
    assert [row.split()[:4] for row in rows] == [
        ["0x00000", "0x00800", "2,048", "t_group"],
        ["0x00400", "0x00c00", "2,048", "alias_group"],
        ["0x00c00", "0x01000", "1,024", "(free)"],
        ["0x01000", "0x01020", "32", "far_group"],
        ["0x01020", "0x3e000", "249,824", "(free)"],
    ]
    assert rows[0].endswith("alias_group") and rows[1].endswith("t_group")


def pto_run(tmp_path, capsys, address, *options):
    (tmp_path / "last.py").write_text(SCRIPT.format(address))
    return cli.main(["run", *options, str(tmp_path / "last.py")]), *capsys.readouterr()


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_the_last_8_kib_of_ub_can_be_allowed(tmp_path, capsys, target):
    status, out, err = pto_run(tmp_path, capsys, 252 * 1024, "--full-ub", "--map", "--target", target)
    assert status == 0 and out.startswith("True") and "of 262,144 bytes used" in err and "tiles[1]" in err
    status, _, err = pto_run(tmp_path, capsys, 252 * 1024, "--target", target)
    assert status == 1 and "`tiles[0]` does not fit UB" in err and "--full-ub" in err


def test_no_more_than_that(tmp_path, capsys):
    status, _, err = pto_run(tmp_path, capsys, 253 * 1024, "--full-ub")
    assert status == 1 and "262,144 are available" in err and "--full-ub" not in err


def test_the_chip_can_be_chosen(tmp_path, capsys):
    assert pto_run(tmp_path, capsys, 0, "--chip", "950DT_957x")[:2] == (0, "True Ascend950DT_957x 28\n")
    with pytest.raises(SystemExit):
        pto_run(tmp_path, capsys, 0, "--chip", "910B")
    assert "950PR_958x" in capsys.readouterr().err
