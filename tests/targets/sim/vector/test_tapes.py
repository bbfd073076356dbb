"""Repeated calls are played from a tape. `running.Function` checks a tape of every op."""

from unittest import mock

import numpy as np
import pytest
import torch

from pto_inductor import UninitializedError
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from pto_inductor.targets.sim.vector.tape import Recording, Tape, Untraceable
from tests.targets.sim.harness import same

ROWS = 12
SOURCE = """
import pypto_pro.language as pl
from pypto_pro.language import Vf as vf

@pl.vector_function
def step(source, result, row):
    every = vf.create_mask(dtype=pl.DT_FP32)
    x = vf.load_align(source, 0)
    lanes = vf.arange(row, dtype=pl.DT_INT32)
    {body}

@pl.jit()
def kernel(x: pl.Tensor[[12, 64], pl.DT_FP32], out: pl.Tensor[[12, 64], pl.DT_FP32], short: pl.DT_INT64):
    kind = pl.TileType(shape=[1, 64], dtype=pl.DT_FP32)
    sources = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0, 1])
    results = pl.make_tile_group(type=kind, addrs=1024, mutex_ids=[2])
    spare = pl.make_tile(kind, addr=2048)
    with pl.section_vector():
        for row in pl.range(12):
            source = sources.next()
            result = results.next()
            pl.load(source, x, [row, 0])
            if row == short:
                pl.add(source, source, spare)
            pl.expands(result, 0.0)
            step(source, result, row)
            pl.store(out, result, [row, 0])
"""
POSITIONS = torch.arange(ROWS)[:, None] + torch.arange(64)


def launch(body, short=-1):
    """Gives the input, the result, and how many calls were played."""
    x, out = torch.randn(ROWS, 64), torch.zeros(ROWS, 64)
    kernel = load_module(SOURCE.format(body=body), Settings("sim")).kernel
    with mock.patch.object(Tape, "play", autospec=True, side_effect=Tape.play) as play:
        kernel[None, 1](x, out, short)
    return x, out, play.call_count


def test_a_tape_takes_new_data_and_new_scalars():
    body = "kept = vf.lt(lanes, 40, every); y = vf.adds(x, row, kept); vf.store_align(result, y, every)"
    x, out, played = launch(body)
    same(out, (x + torch.arange(ROWS)[:, None]) * (POSITIONS < 40))
    assert played >= ROWS // 2


@pytest.mark.parametrize(
    ("mask", "expected"),
    [("vf.gt(x, 0.0, every)", lambda x: x > 0), ("vf.lt(lanes, 40, every)", lambda x: POSITIONS < 40)],
)
def test_a_store_whose_lanes_change_is_never_played(mask, expected):
    x, out, played = launch(f"kept = {mask}; vf.store_align(result, x, kept)")
    same(out, torch.where(expected(x), x, 0))
    assert not played


def test_poison_that_arrives_after_the_recording_is_followed():
    body = "y = vf.exp(x, every); vf.store_align(result, y, every)"
    with pytest.raises(UninitializedError, match="spare"):
        launch(body, short=ROWS - 1)


@pytest.mark.parametrize(
    "use",
    [bool, int, np.asarray, np.count_nonzero, lambda x: x.item(), lambda x: np.ones(4)[x], lambda x: x[x]],
)
def test_a_recording_cannot_look_at_its_data(use):
    with pytest.raises(Untraceable):
        use(Recording([np.ones(1, np.int64)]).inputs[0])
