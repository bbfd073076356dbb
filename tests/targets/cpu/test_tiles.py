"""Cube tiles are views and matmuls are deferred, but a kernel must never be able to tell."""

import pytest
import torch

import pto_inductor
from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings, Unsupported
from tests.targets.cpu import programs
from tests.targets.cpu.programs import F16, F32
from tests.targets.cpu.support import HEADER, Both, indented, load, tensor, tile


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def cube(*lines, compact=1):
    """A kernel on 32 by 32 tiles. `square()` multiplies what `mat` holds by itself."""
    return f"""
def square(acc, left, right, mat):
    pl.move(left, mat)
    pl.move(right, mat)
    pl.matmul(acc, left, right)

@pl.jit()
def kernel(x: {tensor(F32)}, out: {tensor(F32)}, n: pl.DT_INT64):
    with pl.section_cube():
        mat = {tile(32, 32, F32, 0, "Mat")}
        left = {tile(32, 32, F32, 0, "Left", f"compact={compact}")}
        right = {tile(32, 32, F32, 0, "Right", f"compact={compact}")}
        acc = {tile(32, 32, F32, 0, "Acc", f"compact={compact}")}
        {indented([line.replace("square()", "square(acc, left, right, mat)") for line in lines], 2)}
"""


def test_a_partial_load_leaves_the_rest_of_a_tile_and_pads_its_last_block():
    both = Both(
        cube(
            "for i in pl.range(0, n):",
            "    pl.set_validshape(mat, [32 - 2 * i, 32 - i * 5 % 23])",
            "    pl.load(mat, x, [i, i])",
            "square()",
            "pl.store(out, acc, [0, 0])",
        )
    )
    for loads in (1, 2, 5, 15):
        both.agree(integers(48, 48), torch.zeros(32, 32), loads)


def test_an_accumulator_can_be_read_between_many_unrelated_steps():
    both = Both(
        cube(
            "pl.load(mat, x, [0, 0])",
            "square()",
            "for i in pl.range(0, 40):",
            "    pl.load(mat, x, [i % 7, i % 3])",
            "    pl.move(left, mat)",
            "    pl.matmul_acc(acc, acc, left, right)",
            "    if i % n == 0:",
            "        pl.store(out, acc, [0, 0], atomic=pl.AtomicType.AtomicAdd)",
            "pl.store(out, acc, [32, 0], relu_pre_mode=pl.ReluPreMode.NormalRelu)",
            "pl.store(out, acc, [64, 0])",
        )
    )
    for every in (1, 39):
        both.agree(integers(48, 48), integers(96, 32), every)


def test_a_bias_and_a_transposed_alias():
    both = Both(
        cube(
            f"turned = {tile(32, 32, F32, 0, 'Mat', 'layout=pl.ZN')}",
            f"row = {tile(1, 32, F32, 0x8000, 'Mat')}",
            f"bias = {tile(1, 32, F32, 0, 'Bias')}",
            "pl.load(mat, x, [0, 0]); pl.load(row, x, [n, 0])",
            "pl.move(left, mat); pl.move(right, turned); pl.move(bias, row)",
            "pl.matmul(acc, left, right, bias)",
            "pl.store(out, acc, [0, 0])",
        )
    )
    x = integers(32, 32)
    assert torch.equal(both.agree(x, torch.zeros(32, 32), 3)[1], x @ x.T + x[3])


def test_a_tensor_that_is_passed_twice_is_not_taken_for_constant():
    kernel = load(
        cube("pl.load(mat, x, [0, 0])", "square()", *["pl.store(out, acc, [0, 0])", "square()"] * 2)
    )
    x = integers(32, 32)
    expected = x @ x
    kernel(x, x, 0)
    assert torch.equal(x, expected)


def test_one_operand_packed_for_two_orientations():
    both = Both(f"""
    @pl.jit()
    def kernel(x: {tensor(F16)}, out: {tensor(F32)}):
        with pl.section_cube():
            mat = {tile(128, 128, F16, 0, "Mat")}
            turned = {tile(128, 128, F16, 0, "Mat", "layout=pl.ZN")}
            left = {tile(128, 128, F16, 0, "Left")}
            right = {tile(128, 128, F16, 0, "Right")}
            acc = {tile(128, 128, F32, 0, "Acc")}
            pl.load(mat, x, [0, 0])
            pl.move(right, mat)
            pl.move(left, mat)
            pl.matmul(acc, left, right)
            pl.move(left, turned)
            pl.matmul_acc(acc, acc, left, right)
            pl.store(out, acc, [0, 0])
    """)
    both.agree(integers(128, 128).half(), torch.zeros(128, 128))


def test_packed_operands_are_not_kept_between_launches():
    kernel = load(programs.matmul_source(F32))
    args, product = programs.matmul_arguments(64, 64, 64, F32, b_turned=1)
    for scale in (1, 2):
        args[1].mul_(scale)
        kernel(*args)
        assert torch.equal(args[2], scale * product)


def test_a_tile_in_l1_outlives_the_bytes_that_it_was_inserted_from():
    both = Both(f"""
    @pl.jit()
    def kernel(x: {tensor(F32)}, out: {tensor(F32)}):
        mat = {tile(32, 32, F32, 0, "Mat")}
        with pl.section_vector():
            row = pl.get_subblock_idx() * 16
            plain = {tile(16, 32, F32, 0)}
            staged = {tile(16, 32, F32, 2048, more="layout=pl.NZ")}
            pl.load(plain, x, [row, 0])
            pl.move(staged, plain)
            pl.set_validshape(plain, [3, 32])
            pl.expands(plain, 5.0)
            pl.insert(mat, staged, [row, 0])
            pl.set_validshape(plain, [16, 32])
            pl.store(out, plain, [32 + row, 0])
            pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
        with pl.section_cube():
            left = {tile(32, 32, F32, 0, "Left")}
            right = {tile(32, 32, F32, 0, "Right")}
            acc = {tile(32, 32, F32, 0, "Acc")}
            pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=0)
            pl.move(left, mat)
            pl.move(right, mat)
            pl.matmul(acc, left, right)
            pl.store(out, acc, [0, 0])
    """)
    x = integers(32, 32)
    assert torch.equal(both.agree(x, torch.zeros(64, 32))[1][:32], x @ x)


def test_a_pitch_that_would_scramble_a_tile_is_left_to_the_simulator():
    tail = ["pl.set_validshape(left, [n, 32])", "pl.set_validshape(acc, [n, 32])"]
    source = cube("pl.load(mat, x, [0, 0])", *tail, "square()", "pl.store(out, acc, [0, 0])", compact=0)
    both, x, out = Both(source), integers(32, 32), torch.zeros(32, 32)
    both.agree(x, out, 20)
    with pytest.raises(Unsupported, match="pitch of 32 rows is read with one of 16"):
        both.cpu(x, out, 10)
    with pto_inductor.explain() as report:
        load_module(HEADER + source, Settings("cpu", check=False)).kernel(x, out, 10)
    assert "pitch" in report.fallbacks[0].reason


def test_a_kernel_that_updates_a_tensor_is_never_run_twice():
    reinterpreted = [f"other = {tile(16, 64, F32, 0, 'Mat')}", "pl.load(other, x, [0, 0])", "square()"]
    kernel = load(cube(*reinterpreted, "pl.store(x, acc, [0, 0])"))
    with pytest.raises(KernelError, match=r"cannot start again.*written as another tile"):
        kernel(integers(32, 64), torch.zeros(1, 1), 0)


def test_an_op_that_cpu_lacks_is_named_with_its_line():
    with pytest.raises(Unsupported, match=r"cpu does not compile printf \(.*:\d+\)"):
        load(cube("pl.printf('%d', n)"))(integers(1, 1), integers(1, 1), 0)


COPY = f"""
@pl.jit()
def kernel(
    x: pl.Ptr[pl.DT_FP16], y: pl.Ptr[pl.DT_FP16],
    rows: pl.DT_INT64, pitch: pl.DT_INT64, i: pl.DT_INT64, j: pl.DT_INT64,
):
    with pl.section_vector():
        t = {tile(2, 16, F16, 0)}
        pl.load(t, pl.make_tensor(x, [rows, 16], [pitch, 1]), [i, 0])
        pl.store(pl.make_tensor(y, [4, 16], [16, 1]), t, [j, 0])
"""


@pytest.mark.parametrize(
    ("rows", "pitch", "i", "j", "line"),
    [
        (4, 16, 3, 0, "load"),
        (4, 16, -1, 0, "load"),
        (9, 16, 3, 0, "load"),
        (4, -16, 0, 0, "load"),
        (4, 2**40, 0, 0, "load"),
        (4, 16, 0, 3, "store"),
        (4, 16, 0, 2, "store"),
    ],
)
def test_a_copy_outside_a_tensor_raises_and_touches_nothing(rows, pitch, i, j, line):
    memory = torch.zeros(8, 16, dtype=F16)
    with pytest.raises(BoundsError, match=rf"pl\.{line}\("):
        load(COPY)(torch.ones(4, 16, dtype=F16), memory[:3], rows, pitch, i, j)
    assert not memory.any()


@pytest.mark.parametrize("x", [None, torch.empty(0, dtype=F16)], ids=["None", "empty"])
def test_a_tensor_without_elements_cannot_be_read(x):
    with pytest.raises(BoundsError):
        load(COPY)(x, torch.zeros(4, 16, dtype=F16), 4, 16, 0, 0)


def test_offsets_past_two_to_the_31_elements():
    pitch, out = 2**31 + 16, torch.zeros(4, 16, dtype=F16)
    x = torch.empty(pitch + 16, dtype=F16)  # only two of its pages are ever touched
    x[:16], x[pitch:] = 1, 2
    load(COPY)(x, out, 2, pitch, 0, 0)
    assert out[:, 0].tolist() == [1, 2, 0, 0]


def test_faults_inside_a_core_name_their_line():
    kernel = load(f"""
    @pl.vector_function
    def fill(t, at: pl.DT_INT64, n: pl.DT_INT64):
        mask = vf.update_mask(n, dtype=pl.DT_FP32)
        vf.store_align(t + at, vf.full(1.0, mask, dtype=pl.DT_FP32), mask)

    @pl.jit()
    def kernel(at: pl.DT_INT64, n: pl.DT_INT64, rows: pl.DT_INT64, columns: pl.DT_INT64):
        with pl.section_vector():
            t = {tile(2, 40, F32, 0)}
            fill(t, at, n)
            pl.set_validshape(t, [2 // rows, columns])
    """)
    kernel(72, 8, 1, 8)
    for args, error, text in [
        ((72, 9, 1, 8), BoundsError, "vf.store_align"),
        ((24, 64, 1, 8), BoundsError, "vf.store_align"),
        ((3, 1, 1, 8), BoundsError, "misaligned"),
        ((0, 1, 1, 41), BoundsError, "valid shape of"),
        ((0, 1, 0, 8), KernelError, "division by zero"),
    ]:
        with pytest.raises(error, match=text):
            kernel(*args)


@pytest.mark.parametrize("page", [8, 32])
def test_a_tile_that_is_filled_page_by_page_serves_as_either_factor(page):
    pages = 256 // page
    page_type = (
        f"pl.TileType(shape=[256, 64], dtype=pl.DT_FP16, target_memory=Space.Mat, valid_shape=[{page}, 64])"
    )
    both = Both(f"""
    @pl.jit()
    def kernel(
        cache: {tensor(F16)}, table: {tensor(torch.int32, 1)}, x: {tensor(F16)}, out: {tensor(F32)},
        n: pl.DT_INT64,
    ):
        with pl.section_cube():
            keys = {tile(256, 64, F16, 0, "Mat")}
            parts = pl.make_tile_group(
                type={page_type}, addrs={[32 * page * i for i in range(pages)]}, mutex_ids={[1] * pages}
            )
            mat = {tile(64, 256, F16, 0x20000, "Mat")}
            tall = {tile(256, 32, F16, 0, "Left", "compact=1")}
            query = {tile(32, 32, F16, 0, "Right", "compact=1")}
            weights = {tile(32, 256, F16, 0x8000, "Left", "compact=1")}
            values = {tile(256, 64, F16, 0x8000, "Right", "compact=1")}
            scores = {tile(256, 32, F32, 0, "Acc", "compact=1")}
            sums = {tile(32, 64, F32, 0x10000, "Acc", "compact=1")}
            pl.load(mat, x, [0, 0])
            pl.set_validshape(query, [32, n]); pl.set_validshape(scores, [256, n])
            pl.set_validshape(weights, [n, 256]); pl.set_validshape(sums, [n, 64])
            pl.move(weights, mat, [0, 0])
            for turn in pl.range(0, 6):
                for i in pl.range(0, {pages} - turn % 3):
                    pl.load(parts[i], cache, [table[turn * {pages} + i] * {page}, 0])
                for k in pl.range(0, 64, 32):
                    pl.move(tall, keys, [0, k]); pl.move(query, mat, [k, 0])
                    if k == 0:
                        pl.matmul(scores, tall, query)
                    else:
                        pl.matmul_acc(scores, scores, tall, query)
                pl.store(out, scores, [32 + turn * 256, 0])
                pl.move(values, keys)
                if turn == 0:
                    pl.matmul(sums, weights, values)
                else:
                    pl.matmul_acc(sums, sums, weights, values)
            pl.store(out, sums, [0, 0])
    """)
    table = torch.randint(40, (6 * pages,), dtype=torch.int32)
    for count in (1, 7, 20):
        both.agree(
            integers(40 * page, 64).half(), table, integers(64, 256).half(), torch.zeros(1568, 64), count
        )


def test_a_vector_function_keeps_what_it_does_not_store_of_a_tile_that_l1_refers_to():
    both = Both(f"""
    @pl.vector_function
    def scatter(to, source, first: pl.DT_INT64, step: pl.DT_INT64, n: pl.DT_INT64):
        mask = vf.update_mask(n, dtype=pl.DT_FP32)
        for i in pl.range(0, 4):
            vf.store_align(to + (first + i * step) * 64, vf.load_align(source, (first + i) * 64), mask)

    @pl.jit()
    def kernel(x: {tensor(F32)}, out: {tensor(F32)}, step: pl.DT_INT64, n: pl.DT_INT64):
        mat = {tile(32, 64, F32, 0, "Mat")}
        with pl.section_vector():
            source = {tile(16, 64, F32, 0)}
            plain = {tile(16, 64, F32, 0x1000)}
            staged = {tile(16, 64, F32, 0x2000, more="layout=pl.NZ")}
            pl.load(source, x, [32, 0]); pl.load(plain, x, [pl.get_subblock_idx() * 16, 0])
            for turn in pl.range(0, 3):
                if turn > 0:
                    scatter(plain, source, 4 + turn, step, n)
                    pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=1)
                pl.move(staged, plain)
                pl.insert(mat, staged, [pl.get_subblock_idx() * 16, 0])
                pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
        with pl.section_cube():
            other = {tile(64, 64, F32, 0x8000, "Mat")}
            left = {tile(32, 64, F32, 0, "Left")}
            right = {tile(64, 64, F32, 0, "Right")}
            acc = {tile(32, 64, F32, 0, "Acc")}
            pl.load(other, x, [0, 0]); pl.move(right, other)
            for turn in pl.range(0, 3):
                pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=0)
                pl.move(left, mat)
                if turn == 0:
                    pl.matmul(acc, left, right)
                else:
                    pl.matmul_acc(acc, acc, left, right)
                if turn < 2:
                    pl.system.set_cross_core(pipe=pl.PipeType.MTE1, event_id=1)
            pl.store(out, acc, [0, 0])
    """)
    for step, count in ((1, 64), (3, 64), (-1, 64), (2, 21)):
        both.agree(integers(64, 64), torch.zeros(32, 64), step, count)
