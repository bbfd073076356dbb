"""The text of generated modules."""

import ast
import importlib.util
import itertools
import re
import runpy
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from pto_inductor.errors import KernelError, RevisionWarning
from pto_inductor.ir.literals import round_literals
from pto_inductor.ir.nodes import Op, walk
from pto_inductor.ir.revisions import SNAPSHOT
from pto_inductor.language import load_module
from pto_inductor.language.kernels import JitKernel
from pto_inductor.targets.settings import Settings
from tests.templates import graphs, samples
from tests.templates.running import CPU, source_for

GOLDEN = Path(__file__).parent / "golden"
DTYPES = torch.bfloat16, torch.float16, torch.float32
KERNELS = {
    "attention_vf": (samples.causal_attention, torch.bfloat16, {}),
    "attention_tile": (samples.masked_attention, torch.float16, {"vector": "tile"}),
    "attention_workspace": (
        samples.attention,
        torch.float32,
        {"handoff": "workspace", "machine": CPU, "preload": 2},
    ),
    "attention_backward": (samples.attention_gradient, torch.float32, {"machine": CPU}),
    "matmul_softmax": (samples.matmul_softmax, torch.float16, {"vector": "tile", "preload": 1}),
    "linear_gelu": (samples.linear_gelu, torch.bfloat16, {}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_golden(name, request):
    """These show a change in a diff. `test_kernels.py` shows that the values are right."""
    make, dtype, options = KERNELS[name]
    source = source_for(make(200, 300, dtype), tile={"m": 64, "n": 128}, **options)
    if request.config.getoption("--update-golden"):
        (GOLDEN / f"{name}.txt").write_text(source)
    assert source == (GOLDEN / f"{name}.txt").read_text()


def every_source(*dtypes):
    """The types take turns."""
    dtypes = itertools.cycle(dtypes)
    for make in samples.SAMPLES:
        for options in ({}, {"vector": "tile"}, {"vector": "tile", "handoff": "workspace"}, {"machine": CPU}):
            yield source_for(make(200, 300, next(dtypes)), tile={"m": 32, "n": 128}, **options)
    yield from (source_for(make(next(dtypes))) for make in samples.PAIRS.values())
    yield from (source for name in graphs.GRAPHS for source in graphs.sources(name))


def assert_stands_alone_with_no_dead_line_or_lossy_literal(source):
    assert set(re.findall(r"^(?:import|from) (\S+)", source, re.MULTILINE)) == {"pypto_pro.language", "torch"}
    for function in ast.parse(source).body:
        if not isinstance(function, ast.FunctionDef) or not function.decorator_list:
            continue
        nodes = list(ast.walk(function))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        defined = {name.id for name in names} | {arg.arg for arg in function.args.args}
        assert not {name for name in defined - read if not name.startswith("_unused_")}, function.name
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, float):
                assert np.float32(f"{node.value:.6f}") == np.float32(node.value)


def kernels_in(source, language, monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", language)
    module = load_module(source, Settings("sim"))
    return [value.parse() for value in vars(module).values() if isinstance(value, JitKernel)]


def assert_both_revisions_read_alike(source, monkeypatch):
    """The signs of integers are left to `sim`, whose warning fails any test that runs the kernel."""
    later, snapshot = (kernels_in(source, language, monkeypatch) for language in ("later", "snapshot"))
    assert later
    for one, other in zip(later, snapshot, strict=True):
        assert one.one_sided == ()
        places = [[(s.type, s.address) for g in each.groups for s in g.slots] for each in (one, other)]
        assert places[0] == places[1]
        round_literals(one.body, SNAPSHOT, tolerance=0)  # warns of a constant that would change
        for op in (
            each for each in walk(one.body) if isinstance(each, Op) and each.record.name == "vf.astype"
        ):
            given, made = op.operands["src"].dtype, op.results[0].dtype
            assert given.is_float or made.bits <= 2 * given.bits, "the snapshot has no such cast"


def test_modules_stand_alone_and_stay_within_what_both_revisions_read_alike(monkeypatch):
    for source in every_source(*DTYPES):
        assert_stands_alone_with_no_dead_line_or_lossy_literal(source)
        assert_both_revisions_read_alike(source, monkeypatch)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"(addr=\w+)", r"\1, size=128"),
        (r"vf\.muls", "vf.subs"),
        (r"(vf\.muls\(\w+), scale", r"\1, 2"),
        (r"compact=1,", ""),
        (r"weights_nz = weights_nz_tiles.next\(\)", r"\g<0>; pl.exp(temp_kept_0, scores)"),
        (
            r"vf\.muls\((\w+), scale, active\)",
            r"vf.truncate(\1, active, round_mode=pl.VFRoundMode.CAST_FLOOR)",
        ),
        (r"vf\.full\(1\.0", "vf.full(1.0 / 768"),
        (r"mutex_ids=\[0, 1\]", "depth=2, mutex_ids='auto'"),
    ],
)
def test_a_kernel_that_leaves_the_intersection_is_noticed(old, new, monkeypatch):
    source = (GOLDEN / "attention_vf.txt").read_text()
    changed = re.sub(old, new, source)
    assert changed != source
    with pytest.raises((AssertionError, KernelError, RevisionWarning)):
        assert_both_revisions_read_alike(changed, monkeypatch)


@pytest.mark.skipif(not importlib.util.find_spec("pypto_pro"), reason="needs the vendor's pypto_pro")
def test_the_vendors_front_end_accepts_them(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTOPRO_JIT_ARCH", "a5")
    monkeypatch.chdir(tmp_path)
    from pypto_pro.runtime.jit import _codegen

    for number, source in enumerate(dict.fromkeys(each for dtype in DTYPES for each in every_source(dtype))):
        path = tmp_path / f"kernel_{number}.py"
        path.write_text(source)
        kernels = [value for name, value in runpy.run_path(str(path)).items() if name.endswith("_kernel")]
        folders = (tempfile.mkdtemp(dir=tmp_path) for _ in kernels)
        printed = "".join(
            _codegen(kernel.to_kernel_def(), "a5", False, out_dir=folder).content
            for kernel, folder in zip(kernels, folders, strict=True)
        )
        literals = set(re.findall(r"\d+\.\d+", source[: source.index("@pl.jit")]))
        assert set(map(np.float32, literals)) <= set(map(np.float32, re.findall(r"(\d+\.\d+)f", printed)))
