"""Loads and stores of vector functions, and what the checker learns from them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pto_inductor import BoundsError, KernelError, RaceError
from tests.targets.sim.vector.running import SPACING, Function, evaluate

X = np.arange(1, 1025, dtype=np.int16)
WORDS = X.astype(np.int32)


def stored(body, source=X):
    return Function(body, x=source, out=np.zeros_like(source)).run()["out"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("x + 16, 32", X[48:176]),
        ("x, [2, 16]", X[144:272]),
        ("x, 3, dist=pl.LoadDist.BRC", np.full(128, 4)),
        ("x, 2, dist=pl.LoadDist.BRC_B32", np.tile([3, 4], 64)),
        ("x, 0, dist=pl.LoadDist.US", X[:64].repeat(2)),
        ("x, 0, dist=pl.LoadDist.DS", X[:256:2]),
        ("x, 0, dist=pl.LoadDist.UNPK", WORDS[:64].view(np.int16)),
        ("x, 0, dist=pl.LoadDist.UNPK4", X[:32].view(np.uint8).astype(np.int32).view(np.int16)),
        ("x, 16, dist=pl.LoadDist.BLK", np.tile(X[16:32], 8)),
        ("x, 8, dist=pl.LoadDist.E2B", X[8:16].repeat(16)),
        (
            "x, every, data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY, block_stride=3",
            X.reshape(-1, 16)[:24:3].ravel(),
        ),
    ],
)
def test_load_distributions(arguments, expected):
    result = stored(f"r = vf.load_align({arguments})\nvf.store_align(out, r, every)", X.reshape(16, 64))
    assert_array_equal(result.ravel()[:128], expected)


def test_two_registers_split_and_join():
    body = """
        even, odd = vf.load_align(x, 0, dist=pl.LoadDist.DINTLV_B16)
        vf.store_align(out, odd, even, every, dist=pl.StoreDist.INTLV)
    """
    assert_array_equal(stored(body)[:256], X[:256].reshape(-1, 2)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("call", "places", "values"),
    [
        ("store_align(out, r, ten, 16)", range(16, 26), X[:10]),
        ("store_align(out, r, thirds)", range(0, 128, 3), X[:128:3]),
        ("store_align(out + 5, r, ten, dist=pl.StoreDist.FIRST_ELEMENT)", [5], [1]),
        ("store_align(out, words, ten, dist=pl.StoreDist.PACK)", range(5), X[:10:2]),
        (
            "store_align(out, r, ten, dist=pl.StoreDist.PACK)",
            range(5),
            X[:10].astype(np.uint8).view(np.int16),
        ),
        (
            "store_align(out, r, half, 5, data_copy_mode=pl.DataCopyMode.DATA_BLOCK_COPY)",
            (X - 1).reshape(-1, 16)[:20:5].ravel(),
            X[:64],
        ),
        ("store_align(out, ten, dist=pl.StoreDist.PACK)", [0], [2**10 - 1]),
        ("store(out + 3, r, 7)", range(3, 10), X[:7]),
        ("scatter(out + 16, r, indices, ten)", range(17, 27), X[:10]),
    ],
)
def test_stores_touch_only_their_lanes(call, places, values):
    result = stored(f"""
        ten = vf.update_mask(10, dtype=pl.DT_INT16)
        half = vf.create_mask(pattern=pl.MaskPattern.H, dtype=pl.DT_INT16)
        thirds = vf.create_mask(pattern=pl.MaskPattern.M3, dtype=pl.DT_INT16)
        r = vf.load_align(x, 0)
        words = vf.bit_cast(r, dtype=pl.DT_UINT32)
        indices = vf.bit_cast(r, dtype=pl.DT_UINT16)
        vf.{call}
    """)
    expected = np.zeros_like(X)
    expected[list(places)] = values
    assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "body",
    [
        "r = vf.load_align(x, 128, post_update=True); vf.store_align(out, r, every, 128, post_update=True)",
        "at = vf.create_addr_reg(128, dtype=pl.DT_INT16); "
        "r = vf.load_align(x, at); vf.store_align(out, r, every, at)",
        "r = vf.load(x, 128)\n    vf.store(out, r)",
        "r = vf.load_unalign(loading, x, 128)\n    vf.store_unalign(out, r, storing, 128, post_update=True)",
    ],
)
def test_pointers_advance(body):
    start = "loading = vf.load_unalign_init()\nstoring = vf.unalign_reg_for_store()\n"
    start += "vf.load_unalign_pre(loading, x)"
    assert_array_equal(stored(f"{start}\nfor i in pl.range(0, 8):\n    {body}"), X)


def test_squeezed_lanes_are_appended():
    source = np.where(X % 5 == 0, X, -X)
    body = """
        storing = vf.unalign_reg_for_store()
        vf.clear_spr()
        for i in pl.range(0, 8):
            r = vf.load_align(x, i * 128)
            positive = vf.gt(r, 0, every)
            kept = vf.squeeze(r, positive, gather_mode=pl.SqueezeMode.STORE_REG)
            vf.store_unalign(out, kept, storing, post_update=True)
        vf.store_unalign_post(out, storing)
    """
    assert_array_equal(stored(body, source), np.pad(X[4::5], (0, 1024 - 204)))


def test_a_mask_is_loaded_into_a_mask_register():
    bits = np.resize(np.array([0x10], np.uint8), 256)
    body = "m = vf.create_mask()\nm = vf.load_align(b_tile)\nr = vf.full(1.0, m)"
    assert_array_equal(evaluate(body, np.float32, b=bits), np.arange(64) % 2)


def test_gather_reads_no_inactive_index():
    indices = np.where(np.arange(64) < 10, np.arange(64) * 100, 10**6).astype(np.uint32)
    body = "ten = vf.update_mask(10)\nr = vf.gather(x_tile, i, ten)"
    assert_array_equal(evaluate(body, np.int32, x=WORDS, i=indices), np.pad(WORDS[:1000:100], (0, 54)))


def test_the_footprint_has_only_active_bytes_inside_the_tiles():
    body = """
        three = vf.update_mask(3)
        for i in pl.range(0, 2):
            r = vf.load_align(x, 1000 + i * 8)
            vf.store_align(out + i * 8, r, three)
    """
    function = Function(body, x=WORDS, out=WORDS)
    function.run()
    assert function.reads == [(4000, 96, 0, 1)]
    assert function.writes == [(SPACING, 12, 32, 2)]


@pytest.mark.parametrize(
    ("body", "undefined"),
    [
        ("r = vf.adds(r, 1, every)", [3, 20]),
        ("r = vf.adds(r, 1, ten)", [3]),
        ("r = vf.reduce_sum(r, every)", [0]),
        ("r, odd = vf.de_interleave(r, r)", [10, 42]),
        ("m = vf.gt(r, 0, every)\nr = vf.full(1, m)", [3, 20]),
        ("h = vf.astype(r, ten, dtype=pl.DT_INT16)\nr = vf.astype(h, every, dtype=pl.DT_INT32)", [3]),
        ("fresh = vf.move(r, ten)\nr = vf.move(fresh)", [3, *range(10, 64)]),
    ],
)
def test_poison_follows_the_lanes(body, undefined):
    body = f"ten = vf.update_mask(10)\nr = vf.load_align(x, 0)\n{body}\nvf.store_align(out, r, every)"
    function = Function(body, x=WORDS, out=WORDS)
    function.run(poisoned=[("x", [3, 20])])
    assert np.flatnonzero(function.undefined["out"]).tolist() == undefined


CHAIN = """
    for i in pl.range(0, 15):
        r = vf.load_align(x, i * 64)
        vf.store_align(x + (i + 1) * 64, r, every)
        {}
"""


@pytest.mark.parametrize("barrier", ["pass", "vf.mem_bar(mode=pl.MemBarMode.VST_VST)"])
def test_a_load_of_stored_bytes_needs_a_barrier(barrier):
    with pytest.raises(RaceError, match=r"(?s)\[0x100, 0x200\).*vf.store_align.*vf.load_align.*VST_VLD"):
        Function(CHAIN.format(barrier), x=WORDS).run()


def test_iterations_that_depend_through_memory_run_in_order():
    assert_array_equal(Function(CHAIN.format("vf.mem_bar()"), x=WORDS).run()["x"], np.tile(WORDS[:64], 16))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("r = vf.load_align(x, 4)", "multiple of 32 bytes, but is at byte 16"),
        ("r = vf.load_align(x, 1024)", "byte 4096 of tile `x"),
        ("vf.store_align(x + 968, r, every)", "byte 4127 of tile `x"),
        ("vf.store(x, r, 65)", "260 bytes"),
    ],
)
def test_bad_addresses(call, words):
    with pytest.raises(BoundsError, match=words):
        Function(f"r = vf.load_align(x, 0)\n{call}", x=WORDS).run()


def test_without_the_checker_a_store_may_leave_its_tile_but_not_ub():
    body = "r = vf.load_align(x, 0)\nvf.store_align(x + {}, r, every)"
    assert Function(body.format(SPACING // 4), x=WORDS, out=-WORDS).run(checked=False)["out"][63] == 64
    with pytest.raises(BoundsError, match="of UB"):
        Function(body.format(62 * 1024), x=WORDS).run(checked=False)


def test_a_counter_has_sixteen_bits():
    with pytest.raises(KernelError, match="never ends"):
        Function("for i in pl.range(0, 65535, 4096):\n    r = vf.load_align(x, 0)", x=WORDS).run()
