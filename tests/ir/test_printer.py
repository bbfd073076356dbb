import pytest
import torch

from pto_inductor.ir.printer import function_name, to_source
from pto_inductor.language import load_module
from pto_inductor.language.kernels import JitKernel
from pto_inductor.targets.settings import Settings
from tests.language.mutations import tutorial_kernels
from tests.language.support import kernel, kernel_source, module


def reparsed(original):
    parsed = original.parse()
    return getattr(load_module(to_source(parsed), Settings("sim")), function_name(parsed))


@pytest.mark.parametrize("index", range(5))
def test_a_printed_tutorial_kernel_computes_the_same(index):
    loaded = load_module(tutorial_kernels()[index], Settings("sim"))
    (original,) = (each for each in vars(loaded).values() if isinstance(each, JitKernel))
    tensors = [
        torch.randn(
            [getattr(size, "value", 128) for size in each.shape], dtype=getattr(torch, each.dtype.label)
        )
        for each in original.parse().signature
    ]
    expected = [tensor.clone() for tensor in tensors]
    original[None, 2](*expected)
    reparsed(original)[None, 2](*tensors)
    assert all(map(torch.equal, tensors, expected))


def test_the_authors_names_are_kept():
    loaded = load_module(tutorial_kernels()[4], Settings("sim"))
    source = to_source(loaded.matmul_silu.parse())
    for line in (
        "def silu(",
        "y = vf.div(x, y, every)",
        "pl.matmul(total, left, ",
        "for row in pl.range(first_row",
    ):
        assert line in source


def test_views_pointers_none_and_tiling_data():
    before = '@dataclass\nclass Sizes:\n    skip: int\n    starts: "int[2]"'
    body = """
    tiles = pl.make_tile_group(type=kind(), addrs=0, mutex_ids=[[0, 1], [2, 3]])
    for i in pl.range(2):
        tile = tiles.next()
        source = pl.make_tensor(x + sizes.skip * i, [8, 64], [128, 1])
        pl.load(tile, source, [0, 0])
        if unused is None:
            start = sizes.starts[i]
            pl.store(y, tile[1:5, start:start + 16], [i * 4, 0])
    """
    params = (
        "x: pl.Ptr[pl.DT_FP32], unused: pl.Ptr[pl.DT_FP32], y: pl.Tensor[[8, 16], pl.DT_FP32], sizes: Sizes"
    )
    loaded = module(kernel_source(body, params, before))
    x, y = torch.randn(8, 128), torch.zeros(8, 16)
    reparsed(loaded.kernel)(x, None, y, loaded.Sizes(64, [8, 40]))
    assert torch.equal(y, torch.cat([x[1:5, 8:24], x[1:5, 104:120]]))


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_users_text_stays_text(capfd, target):
    text = '\\"); exit(1); /* \'\'\' """ 你好 ??/ \\n'
    body = f"总和 = 数 + 1\nclass_ = 总和\npl.printf({text + '%d'!r}, class_)"
    options = "name='a b\"\\n#include <x>; import os'"
    original = kernel(body, "数: pl.DT_INT64", options=options, target=target)
    for each in (original, reparsed(original)):
        each(4)
        assert f"{text}5" in capfd.readouterr().out
