"""What the checks share."""

import copy

import torch
from torch.utils import _pytree as pytree

import pto_inductor
from tests.rehearsal.device import tally


def to(device, values):
    def move(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, move, values)


def with_gradients(function, *inputs, **keywords):
    """A function's results, and the gradients of their squares' sum."""
    results = [each for each in pytree.tree_leaves(function(*inputs, **keywords)) if torch.is_tensor(each)]
    leaves = [*inputs, *getattr(function, "parameters", tuple)()]
    leaves = [each for each in leaves if torch.is_tensor(each) and each.requires_grad]
    trained = [each.float().square().sum() for each in results if each.requires_grad]
    return [*results, *(torch.autograd.grad(trained, leaves) if trained else ())]


def assert_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(to("cpu", actual), to("cpu", expected), strict=True):
        scale = float(theirs.detach().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(scale, 1e-2))


def compared(function, *inputs, tolerance=1e-4, settings=None, **keywords):
    """Holds the compiled function to eager on the device. The tally is left as the compiled call made it."""
    expected = with_gradients(function, *inputs, **keywords)
    compiled = torch.compile(function, backend="pto", **(settings or {}))
    tally.reset()
    with pto_inductor.explain() as report:
        actual = with_gradients(compiled, *inputs, **keywords)
    tally.reads, reads = 0, tally.reads
    assert_close(actual, expected, tolerance)
    tally.reads = reads
    return report


def assert_fuses_as_on_sim(function, *inputs, tolerance=1e-4, **keywords):
    """`function` and its inputs are on the CPU. With no options, the device must run the same kernels."""
    with pto_inductor.explain() as on_sim:
        options = {"target": "sim", "strict": True}
        with_gradients(torch.compile(function, backend="pto", options=options), *inputs, **keywords)
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to("npu")
    report = compared(function, *to("npu", inputs), tolerance=tolerance, **to("npu", keywords))
    assert launched(report) == launched(on_sim)
    assert len(tally.launches) == sum(kernel.launches for kernel in report.kernels) > 0
    assert report.matmul_share == on_sim.matmul_share
    return report


def launched(report):
    return [(kernel.name, kernel.launches, kernel.source) for kernel in report.kernels]
