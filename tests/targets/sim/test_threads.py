import pytest
import torch

import pto_inductor
import pto_inductor.language as pl

TILE = pl.TileType(shape=[4, 8], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)


@pl.simt.function(max_threads=32)
def mirror(out: pl.Tensor[[4, 8], pl.DT_FP32], tile: pl.Tile[[4, 8], pl.DT_FP32]):
    thread = pl.simt.thread_idx()
    out[thread.y, thread.x] = tile[thread.y, 7 - thread.x] + pl.simt.linear_thread_idx()


def launch(auto_mutex):
    @pl.jit(auto_mutex=auto_mutex)
    def kernel(x: pl.Tensor[[4, 8], pl.DT_FP32], out: pl.Tensor[[4, 8], pl.DT_FP32]):
        tile = pl.make_tile_group(type=TILE, addrs=0, mutex_ids=[0]).current()
        with pl.section_vector():
            pl.load(tile, x, [0, 0])
            pl.simt.launch(mirror, threads=(8, 4), args=(out, tile))

    x, out = torch.randn(4, 8), torch.zeros(4, 8)
    with pto_inductor.target("sim"), pto_inductor.explain() as report:
        kernel(x, out)
    return x, out, report


def test_each_thread_runs_the_body():
    x, out, report = launch(auto_mutex=True)
    assert torch.equal(out, x.flip(1) + torch.arange(32).view(4, 8))
    assert "vector V" in str(report)


def test_threads_race_with_a_load_that_nothing_orders():
    with pytest.raises(pto_inductor.RaceError, match="pipe V"):
        launch(auto_mutex=False)
