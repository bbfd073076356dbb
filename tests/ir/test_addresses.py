import itertools

import pytest
import torch

import pto_inductor
from pto_inductor.errors import CapacityError, KernelError
from tests.language.support import FLOATS, kernel


def slots(body, section="vector"):
    return [slot for group in kernel(body, FLOATS, section=section).parse().groups for slot in group.slots]


def test_tiles_go_round_those_with_an_address_wherever_they_are_declared():
    placed = slots("""
        pair = pl.make_tile_group(type=kind(), depth=2)
        small = pl.make_tile(kind(1, 8))
        fixed = pl.make_tile(kind(), addr=3072)
    """)
    assert [slot.address for slot in placed] == [0, 5120, 2048, 3072]


def test_each_buffer_is_filled_from_0_at_its_own_alignment():
    placed = slots(
        """
        rows = pl.make_tile_group(type=kind(1, 16, pl.DT_FP16, Space.Left), depth=2)
        l1 = pl.make_tile(kind(16, 16, pl.DT_FP16, Space.Mat))
        """,
        "cube",
    )
    assert [slot.address for slot in placed] == [0, 512, 0]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(placed, 2))


def test_the_reported_source_has_the_addresses_and_runs():
    doubling = kernel(
        """
        first = pl.make_tile(kind(), addr=0)
        tile = pl.make_tile_group(type=kind(), mutex_ids="auto", depth=1).current()
        pl.load(tile, x, [0, 0])
        pl.add(tile[4:8, 0:64], tile[4:8, 0:64], 1.0)
        pl.store(x, tile, [0, 0])
        """,
        FLOATS,
    )
    x = torch.zeros(64, 64)
    with pto_inductor.explain() as report:
        doubling[None, 1](x, 0)
    source = report.kernels[0].source
    assert "addrs=[0x800]" in source
    pto_inductor.language.load_module(source, pto_inductor.targets.settings.Settings("sim")).kernel[1](x, 0)
    assert x[4:8].eq(2).all() and x.sum() == 2 * 4 * 64


def test_tiles_that_cannot_fit_are_named():
    with pytest.raises(CapacityError, match=r"`tiles\[3\]` does not fit UB"):
        slots("tiles = pl.make_tile_group(type=kind(256, 64), depth=4)")


def test_mx_scales_need_an_address():
    with pytest.raises(KernelError, match="`scales` needs an address"):
        slots("scales = pl.make_tile(kind(16, 2, pl.DT_FP8E8M0, Space.ScaleLeft))", "cube")
