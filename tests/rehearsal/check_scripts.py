"""From their second call on, neighbouring launches are queued by a script."""

import contextlib
from unittest import mock

import pytest
import torch
import torch_npu

from pto_inductor.errors import DeviceError
from tests.graphs.test_scripts import launches_from_python
from tests.rehearsal import vendor
from tests.rehearsal.device import tally
from tests.rehearsal.support import assert_close, to

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def step(x, weights, cache, places):
    cache[places] = x * 2
    first = x = (x @ weights[0]).sigmoid()
    for layer in range(3):
        x = (x @ weights[layer]).sigmoid()
    return (x @ weights[1]).sigmoid() + first


def inputs(device="npu"):
    tensors = [torch.randn(3, 32), torch.randn(3, 32, 32) / 4, torch.zeros(9, 32), torch.randperm(9)[:3]]
    return to(device, tensors)


def check(compiled, given):
    """Returns how many launches the wrapper's own code began."""
    copies = [each.cpu() for each in given]
    tally.reset()
    with launches_from_python() as spy:
        result = compiled(*given)
    assert not tally.reads
    assert_close([result, given[2]], [step(*copies), copies[2]])
    return spy.call_count


def warm(device="npu", **options):
    compiled = torch.compile(step, backend="pto", options={"preload": 0, **options})
    launches = check(compiled, inputs(device))
    assert launches >= 5 and check(compiled, inputs(device)) == 0 and len(tally.launches) == launches
    return compiled, launches


@contextlib.contextmanager
def vendors_launches(failing=()):
    """The stream and the arguments of each. Those with these numbers raise an error."""
    seen, launch = [], vendor.Kernel._launch

    def spy(kernel, stream, blocks, args):
        seen.append((stream, args))
        if len(seen) - 1 in failing:
            raise RuntimeError("the queue is broken")
        launch(kernel, stream, blocks, args)

    with mock.patch.object(vendor.Kernel, "_launch", spy):
        yield seen


def test_a_script_reuses_memory_within_a_call_and_follows_the_stream_and_its_limit():
    (compiled, launches), stream, given = warm("npu:1"), torch.npu.Stream(1), inputs("npu:1")
    with torch.npu.stream(stream):
        with vendors_launches() as seen:
            assert check(compiled, given) == 0
        assert [each for each, _ in seen] == [stream] * launches
        storages = {arg.untyped_storage() for _, args in seen for arg in filter(torch.is_tensor, args)}
        assert len(storages) < len(given) + launches - 1  # all but the write have a result

        torch.npu.set_stream_limit(stream, cube_num=1)
        assert [check(compiled, inputs("npu:1")) for _ in range(2)] == [launches, 0]
        torch.npu.set_stream_limit(stream, vector_num=1)
        for _ in range(2):
            check(compiled, inputs("npu:1"))
            assert not tally.launches


def test_a_script_can_be_captured_and_leaves_what_it_cannot_launch_to_the_wrapper():
    (compiled, launches), given, graph = warm(), inputs(), torch.npu.NPUGraph()
    with launches_from_python() as spy, torch.npu.graph(graph):
        result = compiled(*given)
    fresh = inputs("cpu")
    for tensor, values in zip(given, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_close([result, given[2]], [step(*fresh), fresh[2]])
    assert not spy.called

    given = inputs()
    given[1] = torch_npu.npu_format_cast(given[1], 29)
    assert check(compiled, given) == launches and len(tally.launches) < launches

    given = inputs()
    given[0] = given[2][:3]  # the write would race with its own reads
    with launches_from_python() as spy:
        compiled(*given)
    assert spy.call_count == launches


@pytest.mark.parametrize(("failing", "in_aten"), [({3}, 0), ({3, 4}, 1)])
def test_the_wrapper_takes_over_at_a_launch_that_fails(failing, in_aten):
    compiled, launches = warm()
    with vendors_launches(failing), pytest.warns(RuntimeWarning, match="the queue is broken"):
        assert check(compiled, inputs()) == launches - 3
    assert len(tally.launches) == launches - in_aten
    assert check(compiled, inputs()) == 0


def test_strict_raises_a_failure_that_would_not_come_again():
    compiled, _ = warm(strict=True)
    with vendors_launches({2}), pytest.raises(DeviceError, match="the queue is broken"):
        compiled(*inputs())
