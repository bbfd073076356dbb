import inspect
import linecache
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pto_inductor
import pto_inductor.language as pl
from pto_inductor.errors import LaunchError
from pto_inductor.language import load_module
from pto_inductor.targets.settings import CompilerMissing, Settings, Unsupported
from tests.language.support import HEADER, INTEGERS, integers, kernel, kernel_source, module

OUT = "out: pl.Tensor[[8], pl.DT_INT64]"


def zeros():
    return torch.zeros(8, dtype=torch.int64)


def test_every_spelling_of_a_launch():
    count = kernel("out[pl.get_block_idx() * 8] = pl.get_block_num() + n", f"{INTEGERS} = 10")
    out = torch.zeros(24, dtype=torch.int64)
    count[None, 3](out, 1)
    assert out[::8].tolist() == [4, 4, 4]
    count[2](n=np.int32(5), out=out)
    assert out[::8].tolist() == [7, 7, 4]
    count[1](out)
    assert out[::8].tolist() == [11, 7, 4]


@pytest.mark.parametrize(
    ("x", "n", "message"),
    [
        (torch.zeros(4), 0, r"`x` must have rank 2, but its shape is \[4\]"),
        (torch.zeros(2, 4).half(), 0, "`x` must have dtype float32"),
        (torch.zeros(2, 5), 0, "`x` must have size 4 on axis 1"),
        (torch.zeros(4, 2).T, 0, "`x` is not contiguous"),
        ([1.0], 0, "`x` must be a torch.Tensor"),
        (torch.zeros(2, 4), 0.5, "`n` is DT_INT32 and must be an integer"),
        (torch.zeros(2, 4), 2**40, "`n` is DT_INT32, which cannot hold"),
    ],
)
def test_a_wrong_argument_is_named(x, n, message):
    with pytest.raises(LaunchError, match=message):
        kernel("pass", "x: pl.Tensor[[pl.DYNAMIC, 4], pl.DT_FP32], n: pl.DT_INT32")(x, n)


def test_wrong_launches():
    plain = kernel("pass")
    for blocks in (0, -1, 1.0, True):
        with pytest.raises(LaunchError, match="positive integer"):
            plain[None, blocks]
    with pytest.raises(LaunchError, match="missing a required argument: 'n'"):
        plain(zeros())
    with pytest.raises(LaunchError, match=r"kernel\[stream, blocks\]"):
        plain[None, 1, {}]
    with pytest.raises(LaunchError, match="`out` is on meta"):
        kernel("pass", target="cpu")(zeros().to("meta"), 0)
    with pytest.raises(LaunchError, match="arch='a3'"):
        pl.jit(arch="a3")


def test_a_repeated_launch_of_pointers_still_checks_its_arguments():
    repeated = kernel("pl.make_tensor(p, [8])[0] = n", "p: pl.Ptr[pl.DT_INT64], n: pl.DT_INT64")
    out = zeros()
    for n in (1, 2):
        repeated(out, n)
        assert out[0] == n
    with pytest.raises(LaunchError, match="`n`"):
        repeated(out, 2.5)
    with pytest.raises(LaunchError, match="`n` is DT_INT64, which cannot hold"):
        repeated(out, 2**70)


def test_static_sizes_compile_once_each_and_dynamic_ones_never():
    params = f"x: pl.Tensor[[pl.DYNAMIC, pl.STATIC, ...], pl.DT_FP32], {OUT}"
    sized = kernel("out[0] = x.shape[0]\nout[1] = pl.constexpr(x.shape[1] * x.shape[-1])", params)
    out = zeros()
    sized(torch.empty(2, 3, 5), out)
    assert out[:2].tolist() == [2, 15]
    assert sized.parse(torch.empty(9, 3, 5), out) is sized.parse(torch.empty(2, 3, 5), out)
    sized(torch.empty(2, 4), out)
    assert out[:2].tolist() == [2, 16]


def test_pointers_views_and_none():
    body = """
    if extra is None:
        out[0] = -5
    else:
        out[0] = pl.make_tensor(pl.make_ptr(extra + 1, dtype=pl.DT_UINT8), [4])[1]
    """
    optional = kernel(body, f"extra: pl.Ptr[pl.DT_INT32], {OUT}")
    out = zeros()
    optional(None, out)
    assert out[0] == -5
    optional(torch.tensor([0, 0x0A0B], dtype=torch.int32), out)
    assert out[0] == 0x0A


TILING = """
@dataclass
class Tiling:
    rows: int
    scale: float
    on: bool
    starts: "int[3]"
"""


def test_tiling_data():
    body = "out[0] = tiling.starts[tiling.rows] + tiling.scale * 4 if tiling.on else -1.0"
    loaded = module(kernel_source(body, f"{OUT}, tiling: Tiling", before=TILING))
    out = zeros()
    loaded.kernel(out, loaded.Tiling(2, 0.5, True, [10, 20, 30]))
    assert out[0] == 32
    with pytest.raises(LaunchError, match=r"`tiling\.starts` must be a sequence of 3"):
        loaded.kernel(out, loaded.Tiling(2, 0.5, True, [10]))
    with pytest.raises(pto_inductor.KernelError, match="last parameter"):
        kernel("pass", f"tiling: Tiling, {OUT}", before=TILING).parse()


def test_tiling_keys_and_dtypes_are_compile_time_names():
    before = """
    class Key:
        Width = TilingKeyField(bits=2, values=[8, 16, 32])

        def is_valid(self, key):
            return key != (32,)

    def width():
        return Width
    """
    body = "out[0] = pl.constexpr(width())\nout[1] = 1 if element == pl.DT_FP16 else 2"
    options = "tiling_key=Key, datatype={'p': 'element'}"
    keyed = kernel(body, f"p: pl.Ptr[pl.DT_UINT8], {OUT}", before=before, options=options)
    out = zeros()
    for width, dtype, code in ((8, pl.DT_FP16, 1), (16, pl.DT_FP32, 2)):
        keyed[None, 1, {"Width": width}, {"p": dtype}](None, out)
        assert out[:2].tolist() == [width, code]
    for key, message in (({"Width": 9}, "cannot be 9"), ({"Width": 32}, "is_valid"), ({}, "dict of Width")):
        with pytest.raises(LaunchError, match=message):
            keyed[None, 1, key, {"p": pl.DT_FP16}]


def test_constants_are_captured_where_the_kernel_is_defined_and_can_be_replaced():
    size = 3

    @pl.jit
    def local(out: pl.Tensor[[8], pl.DT_INT64], n: pl.DT_INT64):
        with pl.section_vector():
            out[0] = size

    size = 4
    with pto_inductor.target("sim"):
        assert integers(local)[0] == 3
        assert integers(local.with_constants({"size": 9}))[0] == 9


def test_a_notebook_cell(monkeypatch):
    """IPython keeps a cell's text in linecache, under a name that is no file."""
    cell = "import pto_inductor.language as pl\n" + kernel_source("out[0] = n * 2")
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))
    namespace = {}
    exec(compile(cell, "<cell-1>", "exec"), namespace)
    monkeypatch.setenv("PTO_TARGET", "sim")
    assert integers(namespace["kernel"], 4)[0] == 8
    with pytest.raises(pto_inductor.KernelError, match="cannot read the source"):
        exec(cell, {})


def test_load_module_leaves_the_vendors_names_alone_and_reports_its_config():
    source = HEADER + kernel_source("out[0] = 1")
    before = sys.modules.get("pypto_pro")
    loaded = load_module(source, Settings("sim"), {"preload": 2})
    with pto_inductor.explain() as report:
        integers(loaded.kernel)
    assert sys.modules.get("pypto_pro") is before
    assert [(k.source, k.config, k.launches) for k in report.kernels] == [(source, {"preload": 2}, 1)]


@pytest.mark.parametrize("refusal", [Unsupported("it is odd"), CompilerMissing("Install g++ for this test.")])
def test_what_cpu_declines_runs_on_sim_with_the_reason(monkeypatch, recwarn, refusal):
    def decline(kernel):
        raise refusal

    monkeypatch.setitem(sys.modules, "pto_inductor.targets.cpu", SimpleNamespace(compile_kernel=decline))
    source = HEADER + kernel_source("out[0] = 1")
    with pto_inductor.explain() as report:
        for _ in range(2):
            assert integers(load_module(source, Settings("cpu")).kernel)[0] == 1
    assert [each.reason for each in report.fallbacks] == [f"ran on sim: {refusal}"]
    assert len(recwarn) == isinstance(refusal, CompilerMissing)
    with pytest.raises(Unsupported):
        integers(load_module(source, Settings("cpu"), reroute=False).kernel)


def test_an_unknown_target_lists_the_choices():
    with pytest.raises(ValueError, match="cpu, sim, npu"):
        pto_inductor.target("gpu")


def test_ops_show_signatures_and_docstrings():
    assert (
        str(inspect.signature(pl.load))
        == "(dst_tile, src_tensor, offsets, *, order=None, l2_cache_mode=None)"
    )
    assert list(inspect.signature(pl.make_tile).parameters) == ["tile_type", "addr", "size"]
    assert all(inspect.getdoc(each) for each in (pl.load, pl.Vf.add, pl.system.sync_src, pl.range, pl.jit))
