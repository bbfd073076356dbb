"""Graph capture: by the caller, and by `mode="reduce-overhead"`."""

import copy

import pytest
import torch
import transformers

import pto_inductor
from tests.graphs.models import tiny_model
from tests.rehearsal.device import tally
from tests.rehearsal.support import assert_close

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def captured(function, **settings):
    return torch.compile(function, backend="pto", mode="reduce-overhead", **settings)


def randn(*shape, **options):
    return torch.randn(*shape, device="npu", **options)


def tokens(*shape):
    return torch.randint(3, 96, shape).to("npu")


def test_the_device_refuses_a_read_during_a_capture_and_runs_nothing_until_the_replay():
    x, graph = torch.zeros(2, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x += 1
        for read in (x[0].item, x.cpu, x.nonzero):
            with pytest.raises(RuntimeError, match="during a capture"):
                read()
    assert x.tolist() == [0, 0]
    graph.replay()
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_caller_captures_a_decoding_step(mode):
    model = tiny_model("llama", "sdpa").to("npu")
    caches = [transformers.StaticCache(config=model.config, max_cache_len=16) for _ in range(2)]
    prompt, steps = tokens(2, 5), [tokens(2, 1) for _ in range(4)]
    compiled, graph = torch.compile(model, backend="pto", mode=mode), torch.npu.NPUGraph()
    with torch.no_grad():
        for cache in caches:
            model(prompt, past_key_values=cache)
        expected = [model(each, past_key_values=caches[0]).logits for each in steps]
        token = steps[0].clone()
        actual = [compiled(token, past_key_values=caches[1]).logits]
        tally.reset()
        with torch.npu.graph(graph):
            logits = compiled(token, past_key_values=caches[1]).logits
        for each in steps[1:]:
            token.copy_(each)
            graph.replay()
            actual.append(logits.clone())
    assert tally.launches and (tally.reads, tally.captures) == (0, 1)
    assert_close(actual, expected)


def test_the_caller_captures_a_training_step_with_its_loss():
    model = tiny_model("llama", "sdpa").to("npu").train()
    compiled, graph, inputs = torch.compile(model, backend="pto"), torch.npu.NPUGraph(), tokens(2, 9)

    def step(model):
        loss = model(inputs, labels=inputs, use_cache=False).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    step(compiled)
    tally.reset()
    with torch.npu.graph(graph):
        results = step(compiled)
    assert tally.launches and tally.reads == 0
    inputs.copy_(tokens(2, 9))
    graph.replay()
    assert_close(results, step(model))


def test_reduce_overhead_replays_both_passes_of_training():
    model = tiny_model("llama", "sdpa").to("npu").train()
    twin, batches, losses = copy.deepcopy(model), [tokens(2, 9) for _ in range(5)], []
    for each in (twin, captured(model)):
        optimiser = torch.optim.SGD(each.parameters(), lr=0.5, foreach=False)
        for inputs in batches:
            tally.reset()
            losses.append(each(inputs, labels=inputs, use_cache=False).loss)
            losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
    assert (tally.replays, tally.captures, tally.reads, tally.launches) == (2, 0, 0, [])
    assert_close([*losses[5:], *model.parameters()], [*losses[:5], *twin.parameters()])


def test_what_is_saved_for_a_backward_pass_is_not_overwritten_before_it():
    def function(x, w):
        return ((x @ w).tanh() @ w).sigmoid().sum()

    compiled, w = captured(function), torch.nn.Parameter(randn(16, 16))
    for _ in range(3):
        inputs = [randn(8, 16) for _ in range(3)]
        results = [torch.autograd.grad(sum(f(x, w) for x in inputs), w)[0] for f in (compiled, function)]
        assert_close(results[:1], results[1:])
    assert tally.replays


def test_results_outlive_later_calls_and_alias_as_in_eager():
    def function(x, total):
        y = (x * 2).tanh()
        total.add_(y.sum())
        return y, y[1:], x.T

    compiled, totals = captured(function), [torch.zeros((), device="npu") for _ in range(2)]
    inputs = [randn(7, 1, 8)[2:, 0] for _ in range(4)]
    with pto_inductor.explain() as report:
        results = [compiled(x, totals[0]) for x in inputs]
    assert (tally.captures, tally.replays) == (1, 3) and {kernel.launches for kernel in report.kernels} == {4}
    for x, (y, part, turned) in zip(inputs, results, strict=True):
        assert_close([y, part, turned], function(x, totals[1]))
        assert part.data_ptr() == y[1:].data_ptr() and turned.data_ptr() == x.data_ptr()
    assert_close(totals[:1], totals[1:])


def test_sizes_numbers_and_weights_that_change_get_their_own_recordings():
    class Layer(torch.nn.Linear):
        def forward(self, x, scale):
            return (super().forward(x) * scale).softmax(-1)

    layers = [Layer(16, 8).to("npu") for _ in range(2)]
    calls = [(0, 5, 2.0), (1, 5, 2.0), (0, 7, 2.0), (0, 5, 3.0)]
    compiled = [captured(layer, dynamic=True) for layer in layers]
    with torch.no_grad():
        for index, rows, scale in calls * 3:
            x = randn(1, 16).expand(rows, 16)
            assert_close([compiled[index](x, scale)], [layers[index](x, scale)])
    assert (tally.captures, tally.replays) == (4, 8)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_graph_that_reads_back_runs_without_capture_and_says_why():
    def function(x):
        return x[x[:, 0] > 0].softmax(-1).sum(0)

    compiled = captured(function, fullgraph=True)
    with pto_inductor.explain() as report:
        for x in (randn(9, 4) for _ in range(3)):
            assert_close([compiled(x)], [function(x)])
    assert tally.captures == 0
    assert "reads from the device" in next(
        each.reason for each in report.fallbacks if each.op == "graph capture"
    )


def test_a_capture_that_fails_warns_and_the_call_is_still_made_once():
    @torch.library.custom_op("rehearsal::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * x.max().item()

    def function(x, calls):
        calls.add_(1)
        return scaled(x + calls)

    scaled.register_fake(torch.empty_like)
    compiled, x, calls = captured(function), randn(4), torch.zeros(4, device="npu")
    with pytest.warns(RuntimeWarning, match="runs without capture"):
        results = [compiled(x, calls) for _ in range(3)]
    assert_close(results, [scaled(x + count) for count in (1, 2, 3)])
    assert tally.captures == 1
