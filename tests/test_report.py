import functools
import re
import runpy
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import pto_inductor
from pto_inductor import chip
from pto_inductor import report as reporting
from pto_inductor.report.extents import bytes_in
from pto_inductor.runtime.op_work import work_of

aten, CHIP = torch.ops.aten, chip.CHIPS[chip.DEFAULT_CHIP]


def function(x, w):
    return (x @ w).softmax(-1).sort(-1).values


def run(**options):
    compiled = torch.compile(function, backend="pto", options={"strict": True, **options})
    inputs = torch.randn(40, 32), torch.randn(32, 48)
    with pto_inductor.explain() as report:
        compiled(*inputs)
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
    return report


def test_kernels_fallbacks_and_the_table():
    report = run(target="sim")
    (kernel,), (fallback,) = report.kernels, report.fallbacks
    assert (kernel.launches, report.matmul_share, fallback.op) == (2, 1.0, "aten.sort")
    assert kernel.modelled_us > 0 and "def launch(" in kernel.source
    assert all(
        text in str(report) for text in (kernel.name, "Modelled µs", "aten.sort", "100% of the matmul")
    )
    assert run(**kernel.config).kernels[0].source == kernel.source


def test_a_run_on_the_cpu_has_no_modelled_time(tmp_path):
    report = run(target="cpu", tile={"m": 32})
    assert report.modelled_us is report.floor_us is report.kernels[0].floor_us is None
    assert report.fallbacks[0].estimated_us is None
    assert report.kernels[0].modelled_us is None and "odelled" not in str(report)
    with pytest.raises(pto_inductor.KernelError, match="No kernel ran on sim"):
        report.save_trace(tmp_path / "run.json")


def test_reports_nest_see_other_threads_and_print_text_as_it_is():
    with pto_inductor.explain() as outer:
        with pto_inductor.explain() as inner:
            thread = threading.Thread(target=reporting.record_fallback, args=("[bold]op", "[/] :smile:"))
            thread.start()
            thread.join()
        reporting.record_fallback("later", "reason")
    assert [len(each.fallbacks) for each in (outer, inner)] == [2, 1]
    assert "[bold]op" in str(inner) and "[/] :smile:" in str(inner)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def modelled(function, *inputs, **options):
    compiled = torch.compile(
        function, backend="pto", dynamic=False, options={"strict": True, "target": "sim", **options}
    )
    with torch.no_grad(), pto_inductor.explain() as report:
        compiled(*inputs)
    return report


def floor(flops=0, size=0, bits=16):
    peak = 2 * 32 * 1650 * {32: 256, 16: 4096, 8: 8192}[bits]
    return pytest.approx(max(flops / peak, size / 1.6e6) + CHIP.launch_us, rel=0.005)


class Block(torch.nn.Module):
    def forward(self, x, w, v):
        return torch.relu(x @ w).sort(-1).values @ v


def test_the_total_is_the_sum_of_the_rows_and_the_floor_leaves_intermediates_out():
    block = Block()
    report = modelled(lambda *inputs: block(*inputs), meta(4096, 64), meta(64, 1024), meta(1024, 32))
    (kernel,), (sort, mm) = report.kernels, report.fallbacks
    x, w, v, hidden, out = 2 * 4096 * 64, 2 * 64 * 1024, 2 * 1024 * 32, 2 * 4096 * 1024, 2 * 4096 * 32
    assert kernel.floor_us == floor(2 * 4096 * 64 * 1024, x + w + hidden)
    assert sort.estimated_us == floor(size=6 * hidden)  # its indices take four times as much
    assert mm.estimated_us == floor(size=hidden + v + out)
    assert report.modelled_us == pytest.approx(kernel.modelled_us + sort.estimated_us + mm.estimated_us)
    assert report.floor_us == floor(size=x + w + v + out + 4 * hidden)
    assert kernel.origin == f"Block, {__file__}:{Block.forward.__code__.co_firstlineno + 1}"


def test_a_kernel_finds_the_result_of_an_aten_op_in_l2():
    x = meta(4096, 2048)
    cold, warm = (modelled(f, x).kernels[0] for f in (lambda x: x.amax(-1), lambda x: x.erfinv().amax(-1)))
    assert warm.modelled_us < 0.7 * cold.modelled_us


def test_causal_attention_counts_half():
    q, k, v = meta(3, 1, 4, 2048, 128)
    flops = 4 * 4 * 2048**2 * 128
    for is_causal, useful in (False, flops), (True, flops / 2):
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal)
        assert modelled(attend, q, k, v).kernels[0].floor_us == floor(useful)


def test_a_hand_written_kernel_has_a_floor_from_what_it_does():
    with pto_inductor.target("sim"), pto_inductor.explain() as report:
        pto_inductor.kernels.matmul(
            meta(1000, 2000, dtype=torch.float16), meta(2000, 900, dtype=torch.float16)
        )
        pto_inductor.kernels.add(meta(2**20, dtype=torch.float32), meta(2**20, dtype=torch.float32))
    product, addition = report.kernels
    assert product.floor_us == floor(2 * 1000 * 2000 * 900)
    assert addition.floor_us == floor(size=3 * 4 * 2**20)
    assert "product.py:" in product.origin


INT8, FP8, ONE = {"dtype": torch.int8}, {"dtype": torch.float8_e4m3fn}, meta(1, dtype=torch.float32)
HEADS = meta(2, 4, 512, 64)


@pytest.mark.parametrize(
    ("op", "args", "flops", "useful", "bits"),
    [
        (aten.addmm, (meta(30), meta(10, 20), meta(20, 30)), 12000, 1, 16),
        (aten._int_mm, (meta(32, 64, **INT8), meta(64, 16, **INT8)), 65536, 1, 8),
        (aten._scaled_mm, (meta(32, 64, **FP8), meta(16, 64, **FP8).T, ONE, ONE), 65536, 1, 8),
        (aten._grouped_mm, (meta(32, 64), meta(4, 64, 16), meta(4, dtype=torch.int32)), 65536, 1, 16),
        (aten._grouped_mm, (meta(32, 64), meta(64, 16), meta(4, dtype=torch.int32)), 65536, 1, 16),
        (
            aten.convolution,
            (meta(2, 6, 10, 10), meta(8, 3, 3, 3), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 2),
            2 * 2 * 8 * 100 * 27,
            1,
            16,
        ),
        (aten._scaled_dot_product_flash_attention_for_cpu, (HEADS,) * 3 + (0.0, True), 2**29, 0.5, 16),
    ],
)
def test_every_kind_of_matmul_counts(op, args, flops, useful, bits):
    work = work_of(op.default, args, {}, op.default(*args))
    assert (work.flops, work.cube_cycles) == (flops, flops * useful / 2 / (65536 // bits))


def test_only_what_an_op_touches_must_move():
    def moved(op, *args):
        work = work_of(op, args, {}, op(*args))
        return work and (bytes_in(work.reads), bytes_in(work.writes))

    table, rows, chosen = meta(1000, 64), meta(3, 64), meta(3, dtype=torch.int64)
    assert moved(aten.embedding.default, table, chosen) == (384 + 24, 384)
    assert moved(aten.index_copy_.default, table, 0, chosen, rows) == (384 + 24, 384)
    assert moved(aten.add.Tensor, rows, table[0].expand(3, 64)) == (384 + 128, 384)
    assert moved(aten.copy_.default, table[:, :8], meta(1000, 8)) == (16000, 16000)
    experts = meta(8, 64, 16)
    assert (
        moved(aten._grouped_mm.default, rows[:2], experts, meta(8, dtype=torch.int32))[0] == 256 + 4096 + 32
    )
    assert moved(aten.t.default, table) is moved(aten.empty_like.default, table) is None


def test_a_convolution_in_aten_counts_against_the_share():
    def layer(x, w, filters):
        return torch.relu(x @ w), torch.conv1d(x.T[None], filters)

    report = modelled(layer, meta(64, 32), meta(32, 32), meta(32, 32, 3))
    assert report.matmul_share == pytest.approx(64 / (64 + 3 * 62))


def test_a_copy_that_lays_an_operand_out_is_a_row():
    report = modelled(lambda x: (x * 2).softmax(-1), meta(512, 2048)[:, ::2])
    (copy,) = report.fallbacks
    assert copy.op == "aten.copy_" and "layout" in copy.reason and copy.source.startswith(__file__)
    assert copy.estimated_us == floor(size=2 * 2 * 512 * 1024)


def test_rows_are_sorted_and_folded_and_trivia_take_one_line():
    def layers(xs, w, small):
        products = [torch.relu(x @ w) for x in xs]
        return products, w[:1024].sort(-1).values, small.sort().values, small.erfinv(), small.median()

    text = str(modelled(layers, [meta(8192, 2048) for _ in range(3)], meta(2048, 2048), meta(8)))
    rows = [line.split() for line in text.splitlines() if "test_report.py" in line]
    assert rows[0][3:5] == ["3", "matmul_relu_kernel"]
    assert len(rows) == 2 and "aten.sort" in rows[1] and "1024×2048" in rows[1]
    assert re.search(r"^And .* in 3 calls .*aten.erfinv", text, re.MULTILINE)


def test_a_kernel_has_a_row_for_each_line_that_uses_it():
    def layers(x, narrow, wide):
        first = torch.relu(x @ narrow)
        return first, torch.relu(x @ wide)

    report = modelled(layers, meta(8192, 2048), meta(2048, 2048), meta(2048, 4096))
    rows = [line for line in str(report).splitlines() if "test_report.py" in line]
    line = layers.__code__.co_firstlineno
    assert "2048×4096" in rows[0] and rows[0].endswith(f":{line + 2}") and rows[1].endswith(f":{line + 1}")
    assert "On meta" in str(report) and "On meta" not in str(run(target="sim"))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(230, 3400, 21000), (13000, 2000, 64)])
def test_a_group_is_no_slower_than_its_parts_where_the_library_would_take_them_all(rows, depth, columns):
    def finish(y):
        return F.gelu(y).softmax(-1)

    x, w, y = meta(rows, depth), meta(columns, depth), meta(rows, columns)
    apart = modelled(lambda x, w: F.linear(x, w), x, w).modelled_us + modelled(finish, y).modelled_us
    assert modelled(lambda x, w: finish(F.linear(x, w)), x, w).modelled_us <= 1.05 * apart


def test_an_attention_that_is_kept_whole_counts_against_the_share():
    def layer(q, w):
        return torch.relu(F.scaled_dot_product_attention(q, q, q) @ w)

    report = modelled(layer, torch.randn(1, 2, 8, 1088), torch.randn(1088, 48), handoff="onchip")
    assert "attention" in report.fallbacks[0].op
    assert report.matmul_share == pytest.approx(48 / (48 + 2 * 8))


@pytest.mark.parametrize(("mode", "passes"), [(["--decode"], 1), (["--train"], 3)])
def test_the_example_estimates_a_model_from_its_config(mode, passes, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 2**16}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    arguments = [str(tmp_path / "config.json"), "--layers", "1", "--batch", "2", "--length", "2048", *mode]
    monkeypatch.setattr(sys, "argv", ["estimate.py", *arguments, "--sources", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "estimate.py"), run_name="__main__")
    found = re.search(r"([\d,.]+) µs modelled, and the floor is ([\d,.]+)", capsys.readouterr().out)
    total, least = (float(each.replace(",", "")) for each in found.groups())
    head = 2**16 * 128
    useful = 2 * head / 1.6e6 if passes == 1 else passes * 2 * 4096 * head / (2 * 32 * 1650 * 4096)
    assert useful < least < min(total, 1.5 * useful)
    assert list(tmp_path.glob("*attention*.py"))


def test_sources_are_saved_under_their_names(tmp_path):
    report = modelled(
        lambda x, y: (x.softmax(-1), y.softmax(-1)), meta(8, 64), meta(8, 64, dtype=torch.float32)
    )
    report.save_sources(tmp_path / "new" / "folder")
    name = report.kernels[0].name
    saved = [(tmp_path / "new" / "folder" / f"{name}{end}.py").read_text() for end in ("", "_2")]
    assert saved == [kernel.source for kernel in report.kernels]
