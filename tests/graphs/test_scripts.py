"""From their second call on, neighbouring launches on `cpu` run as one script."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import pto_inductor
from pto_inductor.backend import compile_graph
from pto_inductor.runtime import replay, wrapper
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.runtime.script_memory import Memory, Need


@contextlib.contextmanager
def launches_from_python():
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as spy:
        yield spy


@contextlib.contextmanager
def ops_from_python():
    """The names of the ATen ops that are called by the wrappers that the block compiles."""
    called = []

    def counted(op):
        return lambda *args, **kwargs: (called.append(op.__name__), op(*args, **kwargs))[1]

    torch.compiler.reset()
    with mock.patch.object(wrapper, "quickest_call", counted):
        yield called


def step(x, weight, cache, places, length):
    """The hidden rows are needed on both sides of the write, and the position's arithmetic lies between."""
    hidden = (x @ weight).sigmoid()
    cache[places + length] = (hidden @ weight).sigmoid()
    return ((hidden @ weight).sigmoid() @ weight).sigmoid()


def inputs(places=(1, 4, 2), rows=3):
    return (
        torch.randn(rows, 40),
        torch.randn(40, 40),
        torch.zeros(9, 40),
        torch.tensor(places),
        torch.tensor(1),
    )


def check(compiled, given):
    copies = [each.clone() for each in given]
    result = compiled(*given)
    torch.testing.assert_close((result, given), (step(*copies), tuple(copies)))
    return result


@pytest.fixture
def compiled():
    torch.compiler.reset()
    function = torch.compile(step, backend="pto", options={"strict": True, "preload": 0})
    with launches_from_python() as spy:
        check(function, inputs())
    assert spy.call_count >= 3
    return function


def test_a_script_takes_new_tensors_and_leaves_earlier_results_alone(compiled):
    with launches_from_python() as spy:
        first = check(compiled, inputs())
        kept = first.clone()
        check(compiled, inputs((7, 0, 3)))
    assert not spy.called and torch.equal(first, kept)


@pytest.mark.parametrize("places", [(1, -3, 2), (4, 2, 4)])
def test_the_wrapper_takes_over_at_odd_indices(compiled, places):
    check(compiled, inputs())
    with launches_from_python() as spy:
        check(compiled, inputs(places))
    assert spy.called


def test_an_index_out_of_range_raises_eagers_error_and_writes_nothing_beside_the_tensor(compiled):
    check(compiled, inputs())
    x, weight, _, places, length = inputs((1, 8, 2))
    memory = torch.zeros(10, 40)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x, weight, memory[:9], places, length)
    assert not memory[9].any()


def test_each_size_has_a_script_of_its_own(compiled):
    for rows in (5, 4, 5, 4):
        check(compiled, inputs(range(rows), rows))
    with launches_from_python() as spy:
        for rows in (5, 4):
            check(compiled, inputs(range(rows), rows))
    assert not spy.called


def test_a_report_and_a_profile_still_see_every_launch(compiled):
    check(compiled, inputs())
    with pto_inductor.explain() as report:
        check(compiled, inputs())
    with torch.profiler.profile() as profile:
        check(compiled, inputs())
    named = sum(each.count for each in profile.key_averages() if each.key.endswith("_kernel"))
    assert named == sum(kernel.launches for kernel in report.kernels) >= 3


def test_threads_do_not_share_a_scripts_memory(compiled):
    check(compiled, inputs())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda given: check(compiled, given), [inputs() for _ in range(40)]))


def test_the_wrapper_takes_over_where_the_ends_of_groups_overrun_their_tensor():
    def experts(x, weights, ends):
        return torch.nn.functional.grouped_mm(x, weights, offs=ends).relu()

    fast = torch.compile(experts, backend="pto", options={"strict": True})
    x, weights = torch.randn(9, 16).bfloat16(), torch.randn(3, 16, 32).bfloat16()
    ends = torch.tensor([2, 2, 9], dtype=torch.int32)
    fast(x, weights, ends)
    with launches_from_python() as spy:
        torch.testing.assert_close(fast(x, weights, ends), experts(x, weights, ends))
        assert not spy.called
        torch.testing.assert_close(fast(x, weights, ends + 1), experts(x, weights, ends + 1))
        assert spy.called


def projections(x, a, b, c):
    q, k, v = (x @ a).sigmoid(), (x @ b).tanh(), (x @ c).relu()
    return (q @ k.T).sigmoid() @ v


def test_launches_that_need_nothing_of_one_another_run_together():
    fast = torch.compile(projections, backend="pto", options={"strict": True, "preload": 0})
    with mock.patch.object(replay, "compile_script", side_effect=replay.compile_script) as spy:
        for _ in range(4):
            given = [torch.randn(shape) / 8 for shape in ((300, 40), (40, 96), (40, 96), (40, 70))]
            torch.testing.assert_close(fast(*given), projections(*given))
    assert [step.beside for step in spy.call_args.args[0]][:4] == [2, 0, 0, 0]


def counting(x, weight, a, b, counter, counters):
    first = (x @ weight).sigmoid()
    results = [a + b, a - 3, 5 - a, a.add(b, alpha=3), a * b, -a, a.abs(), ~a, a.maximum(b), a.clamp(max=9)]
    results += [a & b, a | b, a ^ b, a << b, a >> b, a // 7, a % 3, a.to(torch.int8), a.long(), a.bool()]
    results += [
        a < b,
        a <= b,
        a > b,
        a >= b,
        a == b,
        ~(a != b),
        torch.where(a > 0, a, b),
        a[1::2].mT * b[:, None, 2],
    ]
    results.append(torch.arange(4, 9, 2) + counter)
    counter += 1
    counters[:] = counters * 3 + b[0]
    return (first @ weight).sigmoid(), results


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8])
def test_arithmetic_on_a_few_integers_is_part_of_the_script_and_wraps_as_in_eager(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    numbers = torch.tensor([least, least + 1, most, most - 1, 0, 1, -1, 7, -8, 15, 16, 63, 64]).to(dtype)
    with ops_from_python() as called:
        fast = torch.compile(counting, backend="pto", options={"strict": True, "preload": 0})
        for call in range(12):
            a, b, counters = (numbers[torch.randint(len(numbers), shape)] for shape in ((4, 5), (1, 5), (5,)))
            given = [*inputs()[:2], a, b, torch.tensor(2**63 - 1 - call), counters]
            copies, versions = [each.clone() for each in given], [each._version for each in given[-2:]]
            called.clear()
            torch.testing.assert_close((fast(*given), given), (counting(*copies), copies))
            assert bool(called) == (call == 0), called
            assert all(each._version > version for each, version in zip(given[-2:], versions, strict=True))
        with pto_inductor.explain() as report:
            fast(*given)
    assert {"aten.add", "aten.copy_"} <= {each.op for each in report.fallbacks}


def test_a_tiny_op_waits_for_the_arithmetic_and_the_writes_that_it_reads():
    def function(x, weight, length, marks):
        hidden = (x @ weight).sigmoid()
        angle = (length + 1).float().cos()
        marks[1:] = length * marks[:1]
        return (hidden @ weight).sigmoid(), angle, marks.float().sin(), hidden.argmax(-1) + length

    fast = torch.compile(function, backend="pto", options={"strict": True, "preload": 0})
    for length in range(4):
        given = [*inputs()[:2], torch.tensor(length), torch.tensor([2, 5, 7])]
        copies = [each.clone() for each in given]
        torch.testing.assert_close((fast(*given), given), (function(*copies), copies))


def test_without_dynamos_guards_other_strides_are_still_read_and_written_rightly():
    torch.compiler.reset()
    graphs = []

    def backend(module, examples):
        graphs.append((compile_graph(module, examples, options={"strict": True, "preload": 0}), examples))
        return graphs[0][0]

    given = inputs()
    torch.compile(step, backend=backend)(*given)
    graph, examples = graphs[0]
    order = [next(at for at, each in enumerate(given) if each is example) for example in examples]
    for turned in (None, None, 1, 2):
        given = list(inputs())
        if turned:
            given[turned] = given[turned].mT.contiguous().mT
        check(lambda *tensors: graph(*(tensors[at] for at in order))[0], tuple(given))


def layers(x, weights):
    for weight in weights:
        x = (x @ weight).sigmoid()
    return x


@pytest.mark.parametrize("spare", [0, 1 << 20])
def test_a_large_script_is_used_only_where_it_adds_little_to_the_peak_of_memory(spare):
    """The backward pass frees a saved tensor at each launch, which a script could not."""
    torch.compiler.reset()
    fast = torch.compile(layers, backend="pto", options={"strict": True, "preload": 0})
    x = torch.nn.Parameter(torch.randn(40, 40))
    weights = [torch.nn.Parameter(torch.randn(40, 40), requires_grad=False) for _ in range(8)]
    expected = layers(x, weights)
    gradients = torch.autograd.grad(expected, x, x.detach())
    with mock.patch.dict(replay.SPARE_BYTES, cpu=spare):
        for call in range(2):
            with launches_from_python() as forward, torch.no_grad():
                torch.testing.assert_close(fast(x, weights), expected)
            with launches_from_python() as saving:
                result = fast(x, weights)
            with launches_from_python() as backward:
                torch.testing.assert_close(torch.autograd.grad(result, x, x.detach()), gradients)
            assert forward.called == saving.called == (call == 0)
    assert backward.called == (not spare)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_tensors_that_are_needed_together_never_share_memory(on_cpu):
    draw, sites, needs = random.Random(0), 40, []
    for first in [*range(sites)] * 3:
        count, dtype = draw.choice([1, 17, 400, 1 << 19, 3 << 19]), draw.choice([torch.float32, torch.int8])
        needs.append(
            Need(count * dtype.itemsize, dtype, first, first + draw.randrange(4), ((count,), (1,), dtype))
        )
    memory = Memory(needs, sites, 0, on_cpu)
    sizes = [count * dtype.itemsize for (count,), _, dtype in memory.layouts]
    assert memory.bytes == sum(sizes) < sum(need.size for need in needs) / 2
    for need, (slot, start, _) in memory.regions.items():
        assert start % 64 == 0 and start + need.size <= sizes[slot]
    for (a, here), (b, there) in itertools.combinations(memory.regions.items(), 2):
        if here.slot == there.slot and -a.size < here.offset - there.offset < b.size:
            assert (a.last < b.first or b.last < a.first) and max(a.last, b.last) < sites
