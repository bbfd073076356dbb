"""Launches under `torch.compile`, and what autograd sees of them."""

from dataclasses import dataclass

import pytest
import torch

import pto_inductor
import pto_inductor.language as pl

ROWS = 8


def affine_rows(x, out, rows, scale, shift):
    kind = pl.TileType(shape=[ROWS, 64], dtype=pl.DT_FP32)
    tiles = pl.make_tile_group(type=kind, mutex_ids="auto", depth=2)
    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * ROWS, rows, pl.get_block_num() * ROWS):
            tile = tiles.next()
            pl.set_validshape(tile, [pl.min(ROWS, rows - row), 64])
            pl.load(tile, x, [row, 0])
            pl.mul(tile, tile, scale)
            pl.add(tile, tile, shift)
            pl.store(out, tile, [row, 0])


@pl.jit
def scaled(
    x: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32],
    out: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32],
    scale: pl.DT_FP32 = 2.0,
):
    affine_rows(x, out, x.shape[0], scale, 0.0)


@dataclass
class Tiling:
    rows: int
    shift: float


class Key:
    Scale = pl.TilingKeyField(bits=2, values=[2, 3])


@pl.jit(tiling_key=Key, datatype={"x": "kind"})
def keyed(
    x: pl.Ptr[pl.DT_UINT8],
    unused: pl.Ptr[pl.DT_FP32],
    out: pl.Tensor[[pl.STATIC, 64], pl.DT_FP32],
    tiling: Tiling,
):
    source = pl.make_tensor(x, [tiling.rows, 64], dtype=kind)  # noqa: F821
    affine_rows(source, out, tiling.rows, Scale, tiling.shift)  # noqa: F821


@pl.jit(mode="simt")
def count(x: pl.Tensor[[pl.DYNAMIC, 64], pl.DT_FP32], positives: pl.Tensor[[64], pl.DT_FP32]):
    if x[pl.simt.block_idx().x, pl.simt.thread_idx().x] > 0:
        pl.simt.atomic_add(positives[pl.simt.thread_idx().x], 1.0)


tuned = pto_inductor.autotune({"ROWS": [8, 16, 4096]}, key=[])(scaled)


def between_ops(x):
    out = torch.empty_like(x)
    scaled[None, (x.shape[0] + 7) // 8](x.relu(), out)
    return out + 1


def bare_with_keywords(x):
    out = torch.empty_like(x)
    scaled(x, scale=0.5, out=out)
    return out


def on_an_input(x):
    scaled[2](x, x, 3.0)
    return x.sum()


def on_a_view(x):
    before = x.cos()
    scaled[1](x[:2], before[3:5])
    return before


def with_keys_and_tiling(x):
    out = torch.zeros_like(x)
    keyed[None, 2, {"Scale": 3}, {"x": pl.DT_FP32}](x, None, out, Tiling(x.shape[0] - 1, 0.25))
    return out


def with_threads(x):
    positives = x.new_zeros(64)
    count[x.shape[0], 64](x, positives)
    return positives


def with_tuning(x):
    out = torch.empty_like(x)
    tuned[None, lambda config: (x.shape[0] + config["ROWS"] - 1) // config["ROWS"]](x, out)
    return out


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (between_ops, lambda x: 2 * x.relu() + 1),
        (bare_with_keywords, lambda x: x / 2),
        (on_an_input, lambda x: x.mul_(3).sum()),
        (on_a_view, lambda x: torch.cat([x[:3].cos(), 2 * x[:2], x[5:].cos()])),
        (with_keys_and_tiling, lambda x: torch.cat([3 * x[:-1] + 0.25, 0 * x[-1:]])),
        (with_threads, lambda x: (x > 0).sum(0).float()),
        (with_tuning, lambda x: 2 * x),
    ],
    ids=lambda each: each.__name__.strip("<>"),
)
def test_a_launch_traces_under_fullgraph(layer, reference):
    compiled = torch.compile(layer, backend="pto", fullgraph=True, dynamic=True, options={"strict": True})
    for rows in (11, 20):
        x, twin = torch.randn(rows, 64).expand(2, -1, -1).clone()
        x = x.clone()
        with pto_inductor.target("sim"):
            torch.testing.assert_close(compiled(x), reference(twin))
        assert torch.equal(x, twin)


def test_it_is_one_op_that_mutates_only_what_it_stores_to():
    from functorch.compile import aot_module_simplified, make_boxed_func

    graphs = []

    def backend(module, inputs):
        return aot_module_simplified(
            module, inputs, lambda graph, _: graphs.append(graph) or make_boxed_func(graph)
        )

    compiled = torch.compile(between_ops, backend=backend, fullgraph=True, dynamic=True)
    with pto_inductor.target("sim"):
        compiled(torch.randn(20, 64))
        compiled(torch.randn(33, 64))
    (graph,) = graphs
    (launch,) = (node for node in graph.graph.nodes if node.args[:1] == (torch.ops.pto.launch.default,))
    assert [each.target for each in launch.kwargs["read"]] == [torch.ops.aten.relu.default]
    assert len(launch.kwargs["_all_bases"]) == 1


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        scaled[2](x, out, 3.0)
        return out

    @staticmethod
    def backward(ctx, gradient):
        out = torch.empty(gradient.shape)
        scaled[2](gradient.contiguous(), out, 3.0)
        return out


@pytest.mark.parametrize("backend", ["pto", "aot_eager", "eager"])
def test_inside_an_autograd_function(backend):
    def loss(x, triple=Tripled.apply):
        return triple(x.sin()).square().sum()

    x = torch.randn(12, 64, requires_grad=True)
    with pto_inductor.target("sim"), pto_inductor.explain() as report:
        (gradient,) = torch.autograd.grad(torch.compile(loss, backend=backend, fullgraph=True)(x), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(x, lambda y: 3 * y), x)[0])
    assert [each.launches for each in report.kernels if each.name == "scaled"] == [2]


def test_a_wrong_argument_is_named_while_tracing():
    with pytest.raises(Exception, match="`x` must have size 64 on axis 1"):
        torch.compile(between_ops, backend="pto", fullgraph=True)(torch.randn(8, 32))


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_autograd_sees_that_a_saved_tensor_was_overwritten(target):
    hidden = torch.full((8, 64), 3.0, requires_grad=True) * 1
    loss = (hidden * hidden).sum()
    with pto_inductor.target(target):
        scaled[1](hidden, torch.empty(8, 64))
        loss.backward(retain_graph=True)  # reading it does no harm
        scaled[1](hidden, hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_can_be_written():
    with pto_inductor.target("sim"), torch.inference_mode():
        x = torch.ones(8, 64)
        scaled[1](x, x)
    assert x.eq(2).all()


@pytest.mark.parametrize(("layer", "copies"), [(between_ops, 0), (on_an_input, 0), (on_a_view, 1)])
def test_a_new_tensor_or_an_input_is_written_without_a_copy(layer, copies):
    compiled, x = torch.compile(layer, backend="pto", fullgraph=True), torch.randn(8, 64)
    with pto_inductor.target("sim"):
        compiled(x)
        with torch.profiler.profile() as profile:
            compiled(x)
    assert sum(event.name == "aten::clone" for event in profile.events()) == copies
