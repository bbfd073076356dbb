"""What differs between later PyPTO, which is the default, and the August snapshot."""

import contextlib
import math
import warnings

import pytest
import torch

from pto_inductor import cli
from pto_inductor.errors import KernelError, RevisionWarning
from pto_inductor.ir.ops import OPS
from pto_inductor.ir.printer import to_source
from pto_inductor.ir.revisions import LATER, SNAPSHOT, chosen
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.language.support import HEADER, integers, kernel, kernel_source

TARGETS = ("sim", "cpu")
REALS = "out: pl.Tensor[[4], pl.DT_FP32], a: pl.DT_FP32, b: pl.DT_FP32"
SIGNS = """
out[0] = n // 2
out[1] = n % 4
for i in pl.range(1):
    out[2] = 1 if i - 1 < 0 else 0
    before = i - 1
    out[3] = before % 3
    out[4] = pl.min(i - 1, 5)
"""


@pytest.fixture
def snapshot(monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", "snapshot")


def reals(kernel, a=0.0, b=0.0):
    out = torch.zeros(4)
    kernel[None, 1](out, a, b)
    return out


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("language", "expected"), [("later", [-2, 1, 1, 2, -1]), ("snapshot", [-1, -3, 0, 0, -1])]
)
def test_division_and_counters_and_the_lines_at_which_sim_warns(target, language, expected, monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", language)
    signs = kernel(SIGNS, target=target)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RevisionWarning)
        out = torch.zeros(8, dtype=torch.int64)
        signs[None, 1](out, -3)
    assert out[:5].tolist() == expected
    first = signs.parse().span.line + 2
    assert [each.lineno - first for each in caught] == ([0, 1, 3, 5] if target == "sim" else [])


def test_negative_values_that_both_revisions_read_alike_do_not_warn():
    body = "total = n\nfor i in pl.range(2):\n    total = total + i\nout[0] = total < 0\nout[1] = n // 2"
    assert integers(kernel(body), -4)[:2] == [1, -2]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.filterwarnings("ignore:this result depends")
def test_integers_divide_and_count_as_in_python(target):
    body = """
    for i in pl.range(-7, 8, 2):
        out[i + 7] = i // n
        out[i + 8] = i % n
    """
    divide = kernel(body, target=target)
    for n in (3, -3, 1, -1):
        assert integers(divide, n, 16) == [part for i in range(-7, 8, 2) for part in divmod(i, n)]


@pytest.mark.parametrize("target", TARGETS)
def test_floats_divide_as_in_python(target):
    divide = kernel("out[0] = a // b\nout[1] = a % b", REALS, target=target)
    for a, b in ((7.5, 2.0), (-7.5, 2.0), (7.5, -2.0), (-7.5, -2.0), (4.0, -2.0)):
        quotient, rest = reals(divide, a, b)[:2].tolist()
        assert (quotient, rest) == divmod(a, b)
        assert math.copysign(1, rest) == math.copysign(1, b)


@pytest.mark.parametrize("target", TARGETS)
def test_float_constants_are_exact(target):
    body = 'out[0] = 1.0 / 1280\nout[1] = 1e-8\nout[2] = float("-inf")\nout[3] = float("nan")'
    written = kernel(body, REALS, target=target)
    printed = load_module(to_source(written.parse()), Settings(target)).kernel
    expected = torch.tensor([1 / 1280, 1e-8, -math.inf, math.nan])
    for each in (written, printed):
        torch.testing.assert_close(reals(each), expected, rtol=0, atol=0, equal_nan=True)


def test_the_snapshot_keeps_six_decimals(snapshot):
    with pytest.warns(RevisionWarning, match="rounds the constant 1e-07 to 0.0"):
        out = reals(kernel("out[0] = 1 / 768\nout[1] = 1e-7", REALS))
    assert torch.equal(out[:2], torch.tensor([0.001302, 0.0]))
    with pytest.raises(KernelError, match="cannot print the constant inf"):
        reals(kernel('out[0] = float("inf")', REALS))


@pytest.mark.parametrize(("language", "compact"), [("later", 1), ("snapshot", 0)])
def test_the_default_of_compact_survives_printing_for_the_other_revision(language, compact, monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", language)
    parsed = kernel(
        "left = pl.make_tile(kind(16, 16, pl.DT_FP32, Space.Left), addr=0)", section="cube"
    ).parse()
    assert parsed.groups[0].slots[0].type.compact == compact
    for revision in (LATER, SNAPSHOT):
        assert f"compact={compact}" in to_source(parsed, revision)


OLD = """
@pl.vector_function
def lower(tile):
    everything = vf.create_mask()
    values = vf.load_align(tile, 0)
    values = vf.subs(values, 2.0, everything)
    vf.store_align(tile, values, everything)
"""
OLD_BODY = """
spare = pl.make_tile(kind(1), addr=256, size=256)
tile = pl.make_tile_group(type=kind(1), addrs=0, mutex_ids=[0]).current()
pl.load(tile, x, [0, 0])
lower(tile)
pl.store(x, tile, [0, 0])
"""


def test_old_spellings_run_with_a_warning_and_are_printed_away():
    old = kernel(OLD_BODY, "x: pl.Tensor[[1, 64], pl.DT_FP32]", OLD)
    x = torch.ones(1, 64)
    with pytest.warns(RevisionWarning) as caught:
        old[None, 1](x)
    assert [str(each.message).partition(":")[0] for each in caught] == [
        "later PyPTO does not have pl.make_tile(size=)",
        "later PyPTO does not have vf.subs",
    ]
    assert OPS["vf.subs"].revisions == (SNAPSHOT,)
    load_module(to_source(old.parse(), LATER), Settings("sim")).kernel[None, 1](x)
    assert x.unique().tolist() == [-3]


def test_arithmetic_that_merges_is_the_snapshots_alone():
    merging = OLD.replace("subs(values, 2.0, everything", "max(values, values, everything, mode=MERGING")
    merging = f"MERGING = pl.MergeMode.MERGING\n{merging}"
    with pytest.warns(RevisionWarning, match="MERGING in vf.add, vf.max and vf.min: .*vf.select"):
        kernel(OLD_BODY.replace(", size=256", ""), "x: pl.Tensor[[1, 64], pl.DT_FP32]", merging).parse()


def test_the_snapshot_refuses_what_only_later_has(snapshot):
    with pytest.raises(KernelError, match="snapshot of PyPTO does not have `//` and `%` on run-time floats"):
        kernel("out[0] = a // b", REALS).parse()


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ("while n < 2: n += 1", "`while` in a vector function"),
        ("if n < 2: n = n + 1", "that is read after it"),
        ("if n < 2: m = n + 1; vf.store_align(tile, vf_zero, mask, m)", None),
    ],
)
def test_control_flow_that_later_refuses_in_a_vector_function(lines, warning):
    helper = f"""
    @pl.vector_function
    def fill(tile, n):
        mask = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
        vf_zero = vf.full(0.0, mask, dtype=pl.DT_FP32)
        {lines}
        vf.store_align(tile, vf_zero, mask, n)
    """
    tile = "pl.TileType(shape=[8, 64], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)"
    with pytest.warns(RevisionWarning, match=warning) if warning else contextlib.nullcontext():
        kernel(f"fill(pl.make_tile({tile}, addr=0), n)", before=helper).parse()


def test_the_snapshot_has_labelled_dumps_and_the_squeeze_counter(snapshot):
    kernel('pl.dump_data(out, flag="here"); out[0] = pl.get_spr()', REALS).parse()


def test_the_printer_refuses_what_the_installed_revision_cannot_say():
    with pytest.raises(KernelError, match="snapshot of PyPTO does not have `//`"):
        to_source(kernel("out[0] = a // b", REALS).parse(), SNAPSHOT)
    with pytest.warns(RevisionWarning, match="rounds the constant"):
        to_source(kernel("out[0] = 1 / 1280", REALS).parse(), SNAPSHOT)


@pytest.mark.parametrize(
    ("language", "section", "blocks"),
    [("later", "vector", 64), ("later", "cube", 32), ("snapshot", "cube", 1)],
)
def test_a_bare_launch_fills_the_chip(language, section, blocks, monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", language)
    out = torch.full((1040,), -1)
    kernel("out[pl.get_block_idx() * 16] = pl.get_block_num()", section=section)(out, 0)
    assert out[::16].tolist() == [blocks] * blocks + [-1] * (65 - blocks)


def test_a_bare_launch_that_never_asks_for_its_block_keeps_one_and_warns():
    out = torch.ones(8, dtype=torch.int64)
    with pytest.warns(RevisionWarning, match=r"write kernel\[None, 1\]"):
        kernel("out[0] = out[0] + 5")(out, 0)
    assert out[0] == 6


@pytest.mark.parametrize(("options", "expected"), [((), "-2"), (("--language", "snapshot"), "-1")])
def test_pto_run_takes_the_language(options, expected, tmp_path, capsys):
    script = tmp_path / "halve.py"
    launch = (
        "import torch\nout = torch.zeros(1, dtype=torch.int64)\nkernel[None, 1](out, -3)\nprint(out.item())"
    )
    script.write_text(HEADER + kernel_source("out[0] = n // 2") + launch)
    assert cli.main(["run", "--target", "cpu", *options, str(script)]) == 0
    assert capsys.readouterr().out.strip() == expected
    assert chosen() is LATER


def test_an_unknown_language_is_named(monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", "august")
    with pytest.raises(ValueError, match=r"'august' in PTO_LANGUAGE: choose one of later, snapshot"):
        kernel("out[0] = 1")
