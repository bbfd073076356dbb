import pytest
import torch

from pto_inductor.errors import BoundsError, KernelWarning
from tests.targets.sim.harness import apply, run, same, tile, whole

TILE = {"t": tile((8, 16))}
COPY = "pl.load(t, x, [0, 0])\npl.store(out, t, [0, 0])"


def test_order_picks_axes_and_tile_forms_count_tiles():
    x, out = torch.randn(16, 3, 32), torch.zeros(2, 16, 16)
    run(
        {"x": x, "out": out},
        TILE,
        vector="pl.load_tile(t, x, [1, 2, 1], order=[0, 2])\npl.store_tile(out, t, [1, 1, 0])",
    )
    same(out[1, 8:], x[8:, 2, 16:])
    assert not out[0].any()


def test_atomic_stores_of_many_blocks_add_up_and_do_not_race():
    x, out = whole(8, 16, dtype=torch.float32), torch.ones(8, 16)
    body = "pl.load(t, x, [0, 0])\npl.store(out, t, [0, 0], atomic=pl.AtomicType.AtomicAdd)"
    same(run({"x": x, "out": out}, TILE, vector=body, blocks=70), 1 + 70 * x)


def test_a_view_may_be_strided_broadcast_or_offset():
    storage = torch.randn(20, 40)
    for x in (storage[2:18:2, 5:21], storage[3, :16].expand(8, 16)):
        body = "view = pl.make_tensor(x, [8, 16], [pitch, 1])\n" + COPY.replace(" x,", " view,")
        args = {"x": x, "pitch": x.stride(0), "out": torch.zeros(8, 16)}
        same(run(args, TILE, vector=body, types={"x": "pl.Ptr[pl.DT_FP32]"}), x)
        with pytest.raises(BoundsError, match="outside `x`"):
            run(
                args | {"pitch": x.stride(0) + 1},
                TILE,
                vector=body,
                types={"x": "pl.Ptr[pl.DT_FP32]"},
                check=False,
            )


def test_the_innermost_stride_is_ignored():
    x = torch.randn(8, 32)
    with pytest.warns(KernelWarning, match="ignores the innermost stride"):
        body = "view = pl.make_tensor(x, [8, 16], [32, 2])\n" + COPY.replace(" x,", " view,")
        same(run({"x": x, "out": torch.zeros(8, 16)}, TILE, vector=body), x[:, :16])


def test_set_stride_changes_the_row_pitch():
    x = torch.randn(16, 16)
    same(run({"x": x, "out": torch.zeros(8, 16)}, TILE, vector="pl.set_stride(x, [32, 1])\n" + COPY), x[::2])


@pytest.mark.parametrize("check", [True, False])
def test_a_store_outside_a_tensor_touches_nothing(check):
    storage = torch.zeros(16, 16)
    with pytest.raises(BoundsError, match=r"outside `out`(?s:.*)pl\.store"):
        run({"x": torch.ones(8, 16), "out": storage[:5]}, TILE, vector=COPY, check=check)
    assert not storage.any()


def test_a_copy_that_wraps_into_the_next_row_is_refused():
    with pytest.raises(BoundsError, match="elements 0 to 16 are outside axis 1 of `x`"):
        run({"x": torch.ones(20, 12), "out": torch.zeros(8, 16)}, TILE, vector=COPY)


@pytest.mark.parametrize(("compact", "rows", "pitch"), [(0, 32, 32), (1, 10, 16), (2, 10, 17)])
def test_nz_bytes_are_packed_by_the_valid_rows(compact, rows, pitch):
    x, z = torch.randn(32, 16), torch.zeros(64, 8)
    tiles = {"nz": tile((32, 16), at=2048, mutex=1, layout="pl.NZ", compact=compact)}
    body = f"pl.set_validshape(x, [{rows}, 16])\npl.set_validshape(nz, [{rows}, 16])\npl.move(nz, x)"
    expected = z.clone()
    expected[:rows], expected[pitch : pitch + rows] = x[:rows, :8], x[:rows, 8:]
    same(apply(body, z, tiles, x=x), expected)


def test_a_move_with_an_offset_extracts_or_inserts():
    large, small = torch.randn(8, 32), torch.randn(4, 16)
    same(apply("pl.move(z, x, [2, 8])", small, x=large), large[2:6, 8:24])
    expected = large.clone()
    expected[2:6, 8:24] = small
    same(apply("pl.move(z, x, [2, 8])", large, x=small), expected)


def test_offsets_into_a_4_bit_tensor_count_bytes():
    x = torch.randint(0, 256, (2, 64), dtype=torch.uint8)
    body = """
    pl.load(t, pl.make_tensor(x, [2, 128], dtype=pl.DT_FP4E2M1), [0, 32])
    pl.store(pl.make_tensor(out, [2, 64], dtype=pl.DT_FP4E2M1), t, [0, 0])
    """
    same(run({"x": x, "out": x[:, :32].clone()}, {"t": tile((2, 64), "FP4E2M1")}, vector=body), x[:, 32:])


def test_a_load_pads_its_last_block():
    x, z = torch.randn(8, 16), torch.ones(8, 16)
    body = (
        "pl.neg(z, z)\npl.set_validshape(z, [8, 5])\npl.load(z, x_gm, [0, 0])\npl.set_validshape(z, [8, 16])"
    )
    got = apply(body, z, {"z": tile((8, 16), pad="pl.TilePad.zero")}, x=x)
    same(got, torch.cat([x[:, :5], torch.zeros(8, 3), -z[:, 8:]], 1))
