import pytest
import torch

from pto_inductor.errors import BoundsError
from tests.targets.sim.harness import apply, same, tile

TMP = {"tmp": tile((4, 64), "INT32")}


def records(values, indices):
    return torch.stack([values, indices.int().view(torch.float32)], -1).flatten(-2)


def same_bits(actual, expected):
    same(actual.view(torch.int32), expected.view(torch.int32))


def test_gather_and_scatter_take_flat_indices():
    x, index = torch.randn(4, 16), torch.randperm(64).view(4, 16).int()
    gathered = apply("pl.gather(z, x, index, tmp)", x, TMP, x=x, index=index)
    same(gathered, x.flatten()[index])
    same(apply("pl.scatter(z, x, index)", x, x=gathered, index=index), x)
    with pytest.raises(BoundsError, match="index 64 is outside"):
        apply("pl.gather(z, x, index, tmp)", x, TMP, x=x, index=index + 1)


def test_gather_lists_the_positions_that_match():
    x, limit = torch.randperm(64)[None].int(), torch.full((1, 8), 59, dtype=torch.int32)
    tiles = {"found": tile((1, 64), "INT32"), **TMP}
    listed = apply("pl.gather(z, x, limit, found, tmp, cmp_mode=4, offset=100)", x, tiles, x=x, limit=limit)
    same(listed[0, :4], (x[0] > 59).nonzero()[:, 0] + 100)
    assert apply("pl.gather(found, x, limit, z, tmp, cmp_mode=4)", limit, tiles, x=x, limit=limit)[0, 0] == 16


def test_gatherb_takes_blocks_by_byte_offset():
    x, order = torch.randn(1, 64), torch.randperm(8)
    same(apply("pl.gatherb(z, x, at)", x, x=x, at=32 * order[None].int()), x.view(8, 8)[order].view(1, 64))


@pytest.mark.parametrize(("mode", "first", "step"), [(1, 0, 2), (2, 1, 2), (5, 2, 4), (7, 0, 1)])
def test_gathermask(mode, first, step):
    x = torch.randn(4, 32)
    same(
        apply(f"pl.gathermask(z, x, pattern_mode={mode})", torch.zeros(4, 32 // step), x=x), x[:, first::step]
    )


def test_sort32_then_mrgsort_sort_a_row():
    x, index = torch.randn(1, 128), torch.arange(128)[None].int()
    values, order = x.view(4, 32).sort(descending=True)
    groups = apply("pl.sort32(z, x, index)", torch.zeros(1, 256), x=x, index=index)
    same_bits(groups, records(values, order + 32 * torch.arange(4)[:, None]).view(1, 256))
    same_bits(apply("pl.mrgsort(z, x, block_len=64)", groups, x=groups), records(*x.sort(descending=True)))


def test_mrgsort2_keeps_the_largest():
    values = torch.randn(2, 16).sort(descending=True).values
    x, y = records(values, torch.arange(32).view(2, 16)).split(1)
    got = apply("pl.mrgsort2(x, y, z, tmp)", x, {"tmp": tile((1, 64))}, x=x, y=y)
    same_bits(got, records(*values.view(1, 32).topk(16)))


@pytest.mark.parametrize("is_msb", [True, False])
def test_histogram_is_cumulative(is_msb):
    x, wanted = torch.randint(0, 1024, (32, 64)), torch.full((32, 1), 2, dtype=torch.uint8)
    tiles = {"wanted": tile((32, 1), "UINT8", layout="pl.DN")}
    z = torch.zeros(32, 256, dtype=torch.uint32)
    got = apply(f"pl.histogram(z, x, wanted, is_msb={is_msb})", z, tiles, x=x.to(torch.uint16), wanted=wanted)
    rows = [row >> 8 if is_msb else row[row >> 8 == 2] & 255 for row in x]
    same(got.long(), torch.stack([row.bincount(minlength=256).cumsum(0) for row in rows]))
