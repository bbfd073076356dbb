"""What a compiled graph promises whatever it fuses: eager's semantics, fallbacks, and a readable report."""

import cProfile
import inspect
import logging
import os
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import pto_inductor
from pto_inductor import backend, machine
from pto_inductor.lowering import Refusal
from pto_inductor.options import OptionError, Options
from pto_inductor.runtime import graphs, wrapper
from pto_inductor.tuning import search
from tests.graphs.harness import check, compiled, recording


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def qkv(length=12, dim=8, **options):
    return [torch.randn(2, 3, length, dim, **options) for _ in range(3)]


@pytest.fixture
def failing_kernels(monkeypatch):
    def fail_with(error):
        def launch(*arguments):
            raise error

        torch._dynamo.reset()
        monkeypatch.setattr(wrapper.Launcher, "__call__", launch)

    return fail_with


def test_an_unfit_kernel_runs_its_original_nodes_and_says_why(failing_kernels):
    failing_kernels(Refusal("the head is too wide"))
    ours = qkv(requires_grad=True)
    with pto_inductor.explain() as report:
        gradients = torch.autograd.grad(compiled(attend, dynamic=True)(*ours).square().sum(), ours)
    eager = torch.autograd.grad(attend(*ours).square().sum(), ours)
    torch.testing.assert_close(gradients, eager)
    assert {each.op for each in report.fallbacks if each.reason == "the head is too wide"} >= {"attention"}
    assert report.matmul_share == 0


def test_an_internal_failure_warns_once_and_falls_back(failing_kernels):
    failing_kernels(KeyError("a bug"))
    inputs, function = qkv(), compiled(attend, strict=False)
    with pytest.warns(RuntimeWarning, match="a bug"):
        torch.testing.assert_close(function(*inputs), attend(*inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(function(*inputs), attend(*inputs))


@pytest.mark.parametrize(
    ("error", "strict"), [(KeyError("a bug"), True), (OptionError("a pinned tile"), False)]
)
def test_strict_and_pinned_options_let_errors_through(failing_kernels, error, strict):
    failing_kernels(error)
    with pytest.raises(type(error)):
        compiled(attend, strict=strict)(*qkv())


def test_a_failure_while_grouping_leaves_the_graph_to_aten(monkeypatch):
    monkeypatch.setattr(graphs, "group", lambda *args, **kwargs: 1 / 0)
    inputs = qkv()
    with recording() as run, pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        torch.testing.assert_close(compiled(attend, strict=False)(*inputs), attend(*inputs))
    assert "ZeroDivisionError" in run.report.fallbacks[0].reason


def test_fallbacks_are_reported_on_later_calls_with_their_line_and_their_work():
    def function(x, w):
        return (x @ w).relu() @ torch.sin(w)

    torch._dynamo.reset()
    inputs, ours = (torch.randn(16, 160), torch.randn(160, 160)), compiled(function)
    ours(*inputs)
    with pto_inductor.explain() as report:
        ours(*inputs)
    line = f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"
    assert [(each.op, each.source) for each in report.fallbacks] == [("aten.sin", line), ("aten.mm", line)]
    assert report.matmul_share == 0.5


def test_twenty_lengths_take_one_compilation_and_three_kernels_at_most():
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("pto")
    function = torch.compile(causal, backend=counter, dynamic=True)
    with pto_inductor.explain() as report:
        for length in (33, 2, 3, 5, 8, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 300, 511, 777, 1024, 2000):
            inputs = [torch.randn(1, 4, length, 32) for _ in range(3)]
            torch.testing.assert_close(function(*inputs), causal(*inputs))
    assert counter.frame_count == 1
    assert 1 <= len(report.kernels) <= 3 and sum(kernel.launches for kernel in report.kernels) == 20


def test_meta_tensors_are_timed_on_sim():
    torch._dynamo.reset()
    with pto_inductor.explain() as report:
        out = compiled(F.scaled_dot_product_attention)(*qkv(256, 64, device="meta", dtype=torch.float16))
    assert out.is_meta and out.shape == (2, 3, 256, 64)
    assert report.kernels[0].modelled_us > 0


def test_meta_tensors_train_through_the_kernels_of_real_ones():
    def loss(q, k, v):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out.sum() + F.cross_entropy(q[0, 0], torch.zeros(12, dtype=torch.int64, device=q.device))

    names = []
    for device in ("cpu", "meta"):
        inputs = qkv(device=device, requires_grad=True)
        with recording() as run:
            torch.autograd.grad(compiled(loss)(*inputs), inputs)
        names.append(run.names)
    assert names[0] == names[1] and "attention_gradient" in names[1]


def test_outputs_alias_as_in_eager():
    def function(x):
        y = (x * 2).tanh()
        return x.T, y, y[1:], y.clone(), x.clone()

    x = torch.randn(6, 4)
    with recording():
        view, y, part, copy, other = compiled(function)(x[1:])
    assert view.data_ptr() == x[1:].data_ptr() and part.data_ptr() == y[1:].data_ptr()
    assert len({each.untyped_storage().data_ptr() for each in (x, y, copy, other)}) == 4


@pytest.mark.parametrize("split", [torch.unsafe_chunk, lambda x, _: x.unsafe_split_with_sizes([3, 3])])
def test_a_clone_of_a_view_that_does_not_say_so_is_a_copy(split):
    def function(x):
        y = x.sin()
        return split(x, 2)[0].clone(), split(y, 2)[0], y.clone()

    x = torch.randn(6, 4)
    with recording():
        assert len({each.untyped_storage().data_ptr() for each in (x, *compiled(function)(x))}) == 4


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x * 2])
def test_sdpas_gradients_have_eagers_strides(scale):
    def function(q, k, v):
        return F.scaled_dot_product_attention(scale(q), scale(k), v)

    inputs = qkv(requires_grad=True)
    with recording() as run:
        ours, eager = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled(function), function))
    torch.testing.assert_close(ours, eager, check_stride=True)
    assert "attention_gradient" in run.names


def sdpa_ops(function, *inputs):
    """The results and gradients of a call, and ATen's ops for attention or its parts that it ran."""
    with torch.profiler.profile() as profile:
        out = function(*inputs)
        results = out, torch.autograd.grad(out.square().sum(), inputs)
    names = {event.name for event in profile.events()}
    return results, {name for name in names if "flash_attention" in name or "softmax" in name}


@pytest.mark.parametrize("fails", ["at launch", "while grouping"])
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.filterwarnings("ignore:pto_inductor failed internally")
def test_a_refused_sdpa_stays_sdpa(failing_kernels, monkeypatch, fails, hidden):
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True)

    def function(q, k, v):
        return (
            layer(q[0], k[0], v[0], need_weights=False)[0]
            if hidden
            else F.scaled_dot_product_attention(q, k, v)
        )

    failing_kernels(Refusal("the head is too wide"))
    if fails == "while grouping":
        monkeypatch.setattr(graphs, "group", lambda *args, **kwargs: 1 / 0)
    inputs, ours = qkv(requires_grad=True), compiled(function, strict=False)
    sdpa_ops(ours, *inputs)  # the profiler would show tracing too
    (actual, ops), (expected, eager_ops) = sdpa_ops(ours, *inputs), sdpa_ops(function, *inputs)
    torch.testing.assert_close(actual, expected)
    assert ops == eager_ops != set()


def test_attention_that_returns_its_weights_is_not_taken_for_a_refusal():
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval()
    weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
    run = check(lambda x: torch._native_multi_head_attention(x, x, x, 8, 2, *weights), lambda: qkv()[0][:1])
    assert not run.left("attention", "softmax")


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_inductors_modes_are_harmless_off_the_device(monkeypatch, mode, target):
    monkeypatch.setattr(search, "BUDGET_SECONDS", 0.01)
    torch._dynamo.reset()
    inputs, function = qkv(), torch.compile(attend, backend="pto", mode=mode)
    with pto_inductor.target(target), pto_inductor.explain() as report:
        torch.testing.assert_close([function(*inputs) for _ in range(3)], [attend(*inputs)] * 3)
    assert [kernel.launches for kernel in report.kernels] == [3]


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_each_launch_is_an_event_in_the_profiler(target):
    torch._dynamo.reset()
    inputs, function = qkv(), compiled(attend, target)
    function(*inputs)
    with torch.profiler.profile() as profile, pto_inductor.explain() as report:
        function(*inputs), function(*inputs)
    (kernel,) = report.kernels
    assert [event.name for event in profile.events()].count(kernel.name) == 2


def test_torch_logs_prints_the_wrapper_and_the_kernels():
    script = (
        "import torch; torch.compile(lambda x: (x * 2).softmax(-1).sin(), backend='pto')(torch.ones(4, 8))"
    )
    environment = {**os.environ, "TORCH_LOGS": "+pto_inductor", "PTO_TARGET": "sim"}
    text = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    ).stderr
    assert all(part in text for part in ("def run(", "aten_sin", "@pl.jit", "def launch("))


def test_inputs_are_read_before_they_are_overwritten():
    def function(x, y):
        before = x.clone()
        x.mul_(y).tanh_()
        y.copy_(before.softmax(-1))
        return x, y, before @ y.T

    check(function, lambda: [torch.randn(5, 7), torch.randn(5, 7)])


def test_backward_does_not_recompute_from_an_overwritten_input():
    def function(q, k, v, mask):
        out = (q @ k.mT + mask).softmax(-1) @ v
        mask.mul_(0)
        return out

    check(function, lambda: [*qkv(), torch.randint(-3, 3, (12, 12))], grad=True)


def test_an_op_whose_real_strides_differ_from_the_traced_ones():
    @torch.library.custom_op("pto_tests::transposed_copy", mutates_args=())
    def transposed_copy(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T

    transposed_copy.register_fake(torch.empty_like)
    check(lambda x: transposed_copy(x).softmax(-1), lambda: [torch.randn(5, 7)])


@pytest.mark.parametrize("shapes", [((0, 4), (4, 5)), ((3, 0), (0, 5)), ((3, 4), (4, 0))])
def test_empty_tensors(shapes):
    run = check(lambda a, b: (a @ b + 1).softmax(-1), lambda: [torch.randn(shape) for shape in shapes])
    assert "a tensor is empty" in {each.reason for each in run.report.fallbacks}


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_data():
    def function(x, w):
        return (x[x[:, 0] > 0] @ w).softmax(-1).sum(0).tanh() * x.sum().item()

    check(function, lambda: [torch.randn(9, 4), torch.randn(4, 5)], fullgraph=True)


def test_control_flow_and_random_numbers_run_as_in_eager():
    def function(x):
        noise = torch.rand(5, 7)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]).tanh() + noise, torch.rand(2)

    check(function, lambda: [torch.randn(5, 7)])


def test_temporaries_are_freed_as_soon_as_they_are_dead():
    alive, counts = weakref.WeakSet(), []

    @torch.library.custom_op("pto_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        counts.append(len(alive))
        alive.add(result := x + 1)
        return result

    counted.register_fake(torch.empty_like)
    with recording():
        compiled(lambda x: counted(counted(counted(counted(x)))))(torch.zeros(3))
    assert counts == [0, 1, 1, 1]


def test_users_names_and_strings_never_reach_the_generated_python(caplog):
    name = 'x"); 层 = (\n'
    model = torch.nn.Sequential()
    model.add_module("window", torch.nn.Linear(4, 4))
    model.add_module("层-1 v1", torch.nn.ReLU())

    def function(inputs):
        torch.ops.aten._assert_async.msg(inputs.sum() > -1e9, name)
        return model(inputs)

    with caplog.at_level(logging.DEBUG, "pto_inductor.runtime.wrapper"):
        assert check(function, lambda: [torch.randn(3, 4)]).forms
    assert "def run" in caplog.text and "层" not in caplog.text


def test_compile_work_grows_linearly():
    def calls_to_compile(layers):
        graph = torch.fx.Graph()
        x, w = graph.placeholder("x"), graph.placeholder("w")
        aten = torch.ops.aten
        for _ in range(layers):
            y = graph.call_function(aten.tanh.default, (graph.call_function(aten.mm.default, (x, w)),))
            x = graph.call_function(aten.add.Tensor, (x, graph.call_function(aten.t.default, (y,))))
        graph.output([x])
        for node in graph.nodes:
            node.meta["val"] = torch.empty(4, 4)
        module = torch.fx.GraphModule({}, graph)
        with cProfile.Profile() as profile:
            backend.Compiler(Options(strict=True), machine.ascend()).compile_aten(module, [])
        return sum(each.callcount for each in profile.getstats())

    calls_to_compile(40)  # each distinct kernel is planned once, whatever the depth
    # A layer is four nodes. The larger graph is also deeper than Python may recurse.
    assert calls_to_compile(600) < 11 * calls_to_compile(60)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: (x @ w).sin().relu(), "the chip has no instruction for it"),
        (lambda x, w: (x @ w).relu().sort().values, "no form of this op"),
    ],
)
def test_what_may_stay_in_aten_says_why(function, reason):
    run = check(function, lambda: [torch.randn(32, 16), torch.randn(16, 8)])
    assert run.forms and any(reason in each.reason for each in run.report.fallbacks)
