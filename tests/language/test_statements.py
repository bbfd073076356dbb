"""What the language's statements and expressions mean, where that is not simply Python's meaning."""

import pytest
import torch

from tests.language.support import integers, kernel, module


@pytest.mark.parametrize(
    ("expression", "n", "expected"),
    [
        ("-3 // 2", 0, -2),  # folds as in Python
        ("n / 4 * 8", 3, 6),
        ("~n + (n << 2) - (n >> 1)", 5, 12),
        ("n in pl.range(1, 10, 3)", 7, 1),
        ("n not in (1, 2, 3, 4, 5)", 5, 0),
        ("(10, 20, 30)[n]", 2, 30),
        ("((1, 9), (4, 2), (0, 7))[n][1]", 1, 2),
        ("100 // n if n else 7", 0, 7),  # the branch not taken is not evaluated
        ("pl.const(300, pl.DT_UINT8) + n", 0, 44),
        ("len(SIZES) + sum([2**k for k in range(3)]) + SIZES[-1]", 0, 15),
        ("1 if pl.constexpr(pl.DT_FP16 != pl.DT_FP32) else undefined", 0, 1),
    ],
)
def test_expression(expression, n, expected):
    assert integers(kernel(f"out[0] = {expression}", before="SIZES = [4, 6]"), n)[0] == expected


def test_a_carried_variable_widens_to_what_the_loop_assigns():
    body = """
    total = 0
    for i in pl.range(n):
        total = total + 0.5
    out[0] = total * 10
    """
    assert integers(kernel(body), 3)[0] == 15


def test_loop_bounds_are_read_once():
    assert integers(kernel("for i in pl.range(n):\n    n = n + 1\nout[0] = n"), 3)[0] == 6


def test_each_side_keeps_its_own_variables():
    body = """
    value = 1
    with pl.section_cube():
        value = 20
        width = 64
    with pl.section_vector():
        width = 32
    doubled = value * 2
    with pl.section_cube():
        out[0] = doubled + pl.constexpr(width)
    with pl.section_vector():
        out[8 + 8 * pl.get_subblock_idx()] = doubled + pl.constexpr(width)
    """
    assert integers(kernel(body, section=None), size=24)[::8] == [104, 34, 34]


def test_index_functions_of_a_mixed_kernel():
    body = """
    code = pl.get_block_idx() * 100 + pl.get_subblock_num() * 10 + pl.get_block_num()
    with pl.section_cube():
        out[pl.get_block_idx() * 8] = code
    with pl.section_vector():
        out[16 + pl.get_block_idx() * 8] = code
    """
    out = torch.zeros(48, dtype=torch.int64)
    kernel(body, section=None)[None, 2](out, 0)
    assert out[::8].tolist() == [12, 112, 22, 122, 222, 322]


def test_a_group_starts_on_its_last_slot():
    body = """
    group = pl.make_tile_group(type=kind(1, 8, pl.DT_INT64), addrs=0, depth=3)
    for i in pl.range(3):
        group[i][0, 0] = i
    out[0] = group.current()[0, 0]
    out[1] = group.next()[0, 0]
    out[2] = group.previous()[0, 0]
    out[3] = group[1][0, 0]
    out[4] = group.next()[0, 0]
    """
    assert integers(kernel(body))[:5] == [2, 0, 2, 1, 1]


def test_helpers_return_tiles_and_structs_from_branches_and_loops():
    before = """
    def tile_at(address, value=5):
        for i in pl.range(2):
            tile = pl.make_tile(kind(1, 8, pl.DT_INT64), addr=address)
            tile[0, 0] = value
            return tile

    def point(flag):
        if flag:
            return pl.struct("P", x=1, y=[2, 3])
        return pl.struct("P", x=4, y=[5, 6])
    """
    body = "out[0] = tile_at(64)[0, 0]\np = point(n > 0)\nout[1] = p.x * 10 + p.y[1]"
    assert integers(kernel(body, before=before), 1)[:2] == [5, 13]
    assert integers(kernel(body, before=before), 0)[:2] == [5, 46]


def test_a_kernel_returns_early():
    early = kernel("out[0] = 1\nif n:\n    return\nout[1] = 2")
    assert integers(early, 1)[:2] == [1, -1]
    assert integers(early, 0)[:2] == [1, 2]


def test_a_view_of_a_tile_is_clipped_to_its_valid_shape():
    body = """
    tile = pl.make_tile_group(type=kind(), addrs=0, mutex_ids=[0]).current()
    pl.set_validshape(tile, [6, 64])
    pl.load(tile, x, [0, 0])
    pl.store(y, tile[2:8, n:n + 16], [0, 0])
    """
    params = "x: pl.Tensor[[8, 64], pl.DT_FP32], y: pl.Tensor[[8, 16], pl.DT_FP32], n: pl.DT_INT64"
    x, y = torch.randn(8, 64), torch.zeros(8, 16)
    kernel(body, params)(x, y, 24)
    assert torch.equal(y, torch.cat([x[2:6, 24:40], torch.zeros(4, 16)]))


def test_simt_threads_each_run_the_function():
    source = """
    @pl.simt.function
    def square(value):
        return value * value

    @pl.simt.function(max_threads=8)
    def fill(out, n):
        where = pl.simt.thread_idx()
        if where.x == n:
            return
        out[pl.simt.linear_thread_idx()] = square(where.x) + where.y * 100 + pl.simt.block_dim().y

    @pl.jit
    def kernel(out: pl.Tensor[[8], pl.DT_INT64], n: pl.DT_INT64):
        with pl.section_vector():
            pl.simt.launch(fill, threads=(4, 2), args=(out, n))
    """
    with pytest.warns(UserWarning, match="pl.simt.launch"):
        assert integers(module(source).kernel, 1) == [2, -1, 6, 11, 102, -1, 106, 111]
