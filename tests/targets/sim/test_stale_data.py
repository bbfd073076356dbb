"""Data that looks fine and is not: what `torch.empty` left, and a tile that another has overwritten."""

import pytest
import torch

from pto_inductor import UninitializedError, checking, cli
from pto_inductor.errors import KernelWarning
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.targets.sim.harness import DTYPES, run, same, tile

HALF_WRITTEN = """
    pl.set_validshape(first, [4, 64])
    pl.load(first, x, [0, 0])
    pl.store(workspace, first, [0, 0])
    pl.system.bar_all()
    pl.set_validshape(second, [rows, 64])
    pl.load(second, workspace, [0, 0])
    pl.store(out, second, [0, 0])
"""


def through(workspace, rows=8):
    x = torch.ones(8, 64, dtype=workspace.dtype)
    tiles = {name: tile((8, 64), DTYPES[x.dtype].name) for name in ("first", "second")}
    args = {"x": x, "workspace": workspace, "out": torch.empty_like(x), "rows": rows}
    return run(args, tiles, vector=HALF_WRITTEN)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(8, 64),
        lambda: torch.empty(8, 64, dtype=torch.int8),
        lambda: torch.empty_like(torch.ones(8, 64).bfloat16()),
        lambda: torch.ones(1).new_empty(3, 8, 64)[1],
        lambda: torch.empty_strided((8, 64), (64, 1)).clone(),
    ],
)
def test_unwritten_rows_of_an_empty_workspace_are_found(make):
    with checking():
        same(through(make(), rows=4)[:4], torch.ones(4, 64))
        with pytest.raises(UninitializedError, match=r"(?s)first at \[4, 0\].*`workspace`.*torch\.empty"):
            through(make())


def test_any_write_defines_an_empty_tensor():
    with checking():
        by_torch, by_numpy = torch.empty(8, 64), torch.empty(8, 64)
        by_torch[4:] = torch.nan
        by_numpy.numpy()[4:] = 2
        assert through(by_torch)[4:].isnan().all()
        same(through(by_numpy)[4:], torch.full((4, 64), 2))
        by_a_kernel = through(torch.zeros(8, 64))
        same(through(by_a_kernel)[4:], torch.zeros(4, 64))


def test_an_atomic_add_to_an_empty_tensor_is_found():
    body = "pl.load(t, x, [0, 0])\npl.store(out, t, [0, 0], atomic=pl.AtomicType.AtomicAdd)"
    with pytest.raises(UninitializedError, match=r"torch\.empty"), checking():
        run({"x": torch.ones(8, 64), "out": torch.empty(8, 64)}, {"t": tile((8, 64))}, vector=body)


def test_empty_tensors_still_serve_torch():
    def double(x):
        return torch.empty_like(x).copy_(x) * 2

    with checking():
        x = torch.randn(3, 4)
        same(torch.vmap(double)(x), x * 2)
        same(torch.compile(double, backend="eager", fullgraph=True)(x), x * 2)
        assert torch.empty(3, device="meta").is_meta and torch.empty(8).resize_(64).numel() == 64


def test_pto_run_marks_what_the_device_allocates(tmp_path, capsys):
    script = tmp_path / "script.py"
    script.write_text("""\
import pypto_pro.language as pl
import torch

@pl.jit
def first(x: pl.Tensor[[8], pl.DT_INT64], out: pl.Tensor[[8], pl.DT_INT64]):
    with pl.section_vector():
        out[0] = x[0]

first[None, 1](torch.empty(8, dtype=torch.int64, device="npu:0"), torch.zeros(8, dtype=torch.int64))
""")
    assert cli.main(["run", str(script)]) == 1
    assert "since torch.empty made it" in capsys.readouterr().err
    assert cli.main(["run", "--no-check", str(script)]) == 0


FUNCTIONS = """
import pypto_pro.language as pl
from pypto_pro.language import Vf as vf

@pl.vector_function
def add(result, left, right):
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(8):
        a = vf.load_align(left, row * 64)
        b = vf.load_align(right, 0)
        total = vf.add(a, b, every)
        vf.store_align(result + row * 64, total, every)

@pl.jit
def kernel(x: pl.Tensor[[8, 64], pl.DT_FP32], out: pl.Tensor[[8, 64], pl.DT_FP32]):
    kind = pl.TileType(shape=[8, 64], dtype=pl.DT_FP32)
    sources = pl.make_tile_group(type=kind, addrs=0, mutex_ids=[0])
    results = pl.make_tile_group(type=kind, addrs=8192, mutex_ids=[1])
    tens = pl.make_tile(kind, addr={address})
    with pl.section_vector():
        source = sources.next()
        result = results.next()
        pl.load(source, x, [0, 0])
        pl.expands(result, 0.0)
        pl.add(result, result, source)
        {fill}
        {call}
        pl.store(out, result, [0, 0])
"""


def add_tens(address, call, fill="pl.expands(tens, 10.0)"):
    source = FUNCTIONS.format(address=address, call=call, fill=fill)
    load_module(source, Settings("sim")).kernel[None, 1](torch.ones(8, 64), torch.zeros(8, 64))


@pytest.mark.parametrize("call", ["pl.add(result, source, tens)", "add(result, source, tens)"])
def test_a_live_tile_that_another_half_overwrites_is_found(call):
    add_tens(2048, call)
    with pytest.warns(
        KernelWarning, match="reads `sources` after `tens` has overwritten bytes 0x400 to 0x800"
    ):
        add_tens(1024, call)


def test_a_vector_function_is_blamed_at_its_load():
    with pytest.raises(UninitializedError, match=r"a part of `tens` that .*\n.*b = vf\.load_align\(right"):
        add_tens(2048, "add(result, source, tens)", fill="")


def outer_and_inner(inner, body):
    tiles = {"outer": tile((8, 64), at=0, mutex=0), "inner": inner, "result": tile((8, 64), at=8192, mutex=2)}
    run({"out": torch.zeros(8, 64)}, tiles, vector=body + "pl.store(out, result, [0, 0])")


FILL, PATCH, READ = "pl.expands(outer, 1.0)\n", "pl.expands(inner, 2.0)\n", "pl.neg(result, outer)\n"
STRADDLING = tile((8, 64), at=1024, mutex=0)


@pytest.mark.parametrize(
    "inner",
    [STRADDLING, tile((2, 64), at=0, mutex=1), tile((8, 8), at=1792, mutex=False)],
    ids=["across its end", "with a mutex of its own", "of another shape"],
)
def test_overlaps_that_look_mistaken(inner):
    with pytest.warns(KernelWarning, match="`outer_group` after `inner_group`"):
        outer_and_inner(inner, FILL + PATCH + READ)


@pytest.mark.parametrize(
    ("inner", "body"),
    [
        (tile((16, 32), at=0, mutex=1), FILL + PATCH + READ),
        (tile((8, 8), at=1792, mutex=0), FILL + PATCH + READ),
        (tile((2, 64), at=512, mutex=False), FILL + PATCH + READ),
        (STRADDLING, FILL + "rows = outer[2:4, :]\npl.expands(rows, 3.0)\n" + READ),
        (STRADDLING, (FILL + READ + PATCH + "pl.neg(result, inner)\n") * 2),
        (
            STRADDLING,
            FILL + PATCH + "pl.set_validshape(result, [4, 64])\n" + READ,
        ),
    ],
    ids=["the same bytes", "one mutex", "whole rows", "a slice", "taking turns", "reading the rest"],
)
def test_deliberate_aliases_raise_no_alarm(inner, body):
    with checking(keep_going=True) as findings:
        outer_and_inner(inner, body)
    assert not findings
