"""Compiles a function, runs it, and holds it to eager's answer."""

import contextlib
import copy
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from pto_inductor import report
from pto_inductor.backend import compile_graph
from pto_inductor.runtime import wrapper

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float64: 1e-5}


class Inaccurate(AssertionError):
    """A finite result is further from the exact one than eager's error allows."""


@dataclass
class Run:
    """What one compiled call did."""

    forms: list  # one for each launch
    arguments: list
    report: report.Report

    @property
    def names(self):
        return [form.name for form in self.forms]

    def count(self, name):
        return self.names.count(name)

    @property
    def unfused(self):
        return {each.op.removeprefix("aten.") for each in self.report.fallbacks}

    def left(self, *words):
        """The ops in ATen whose names hold any of `words`."""
        return {op for op in self.unfused if any(word in op for word in words)}


@contextlib.contextmanager
def recording():
    """Records the launches of graphs compiled inside."""
    launched, given = [], []

    class Recorded(wrapper.Launcher):
        def __call__(self, *arguments):
            outputs = super().__call__(*arguments)
            launched.append(self.form)
            given.append(arguments)
            return outputs

    torch._dynamo.reset()
    with mock.patch.object(wrapper, "Launcher", Recorded), report.explain() as explained:
        yield Run(launched, given, explained)


def compiled(function, target="sim", dynamic=None, fullgraph=False, **options):
    options = {"target": target, "strict": True, **options}
    return torch.compile(
        function, backend=compile_graph, dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def check(function, make_inputs, *, grad=False, draws=1, precision=None, float64=True, **options):
    """Compares the compiled function with eager, gradients too if asked, and tells what it ran.

    `make_inputs` is called afresh for each run, since a function may write to its inputs. `precision` is the
    narrowest type inside the function, where that is narrower than its results. With several `draws` of the
    inputs, a row's error is its largest in any of them. Without `float64`, eager is the only reference.
    """
    seeds = range(draws)
    expected = [_call(function, make_inputs, seed, grad) for seed in seeds]
    wide = _in_float64(function)
    exact = [_call(wide, make_inputs, seed, grad, widen=True, like=expected[seed]) for seed in seeds]
    exact = exact if float64 else expected
    with recording() as run:
        actual = [_call(function, make_inputs, seed, grad, compile_with=options) for seed in seeds]
    actual, expected, exact = map(_side_by_side, (actual, expected, exact))
    assert len(actual) == len(expected)
    # A gradient may be small through cancellation, or zero, as a key bias's is. The others give it a scale.
    largest = max(map(_largest, exact)) if grad else 0
    for each in zip(actual, expected, exact, strict=True):
        is_zero = _largest(each[2]) < 1e-9 * largest
        assert_like_eager(*each, precision=precision, floor=largest if is_zero else 0.05 * largest)
    return run


def _side_by_side(draws):
    if len(draws) == 1:
        return draws[0]
    return [torch.cat(torch.atleast_1d(each), -1).contiguous() for each in zip(*draws, strict=True)]


def _largest(tensor):
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0


def _in_float64(function):
    return copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function


def _call(function, make_inputs, seed, grad, widen=False, like=None, compile_with=None):
    torch.manual_seed(seed)
    inputs = make_inputs()
    if widen:
        inputs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.double() if x.is_floating_point() and x.itemsize > 1 else x, inputs
        )
    leaves = [
        each for each in pytree.tree_leaves(inputs) if torch.is_tensor(each) and each.is_floating_point()
    ]
    leaves = [each.requires_grad_() for each in leaves] if grad else []
    if isinstance(function, torch.nn.Module):
        leaves += [each for each in function.parameters() if each.requires_grad]
    if compile_with is not None:
        function = compiled(function, **compile_with)
    try:
        with torch.set_grad_enabled(grad):
            outputs = function(**inputs) if isinstance(inputs, dict) else function(*inputs)
    except (RuntimeError, ValueError):
        if like is None:
            raise
        return like  # the function names its own types, so eager is the only reference
    outputs = [each for each in pytree.tree_leaves(outputs) if torch.is_tensor(each)]
    if not grad:
        return outputs
    generator = torch.Generator().manual_seed(seed)
    trained = [each for each in outputs if each.requires_grad]
    tangents = [torch.randn(each.shape, generator=generator).bfloat16().to(each.dtype) for each in trained]
    gradients = torch.autograd.grad(trained, leaves, tangents, allow_unused=True, materialize_grads=True)
    return [each.detach() for each in outputs] + [each.contiguous() for each in gradients]


def assert_like_eager(actual, eager, exact, precision=None, floor=0):
    """Eager's shape, type, strides and non-finite values, and no row much further from `exact`."""
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
    if not eager.numel():
        return
    assert all(
        size == 1 or a == b for size, a, b in zip(eager.shape, actual.stride(), eager.stride(), strict=True)
    )
    if not eager.is_floating_point():
        assert torch.equal(actual, eager)
        return
    finite = eager.isfinite()
    torch.testing.assert_close(actual[~finite], eager[~finite], equal_nan=True)
    assert actual[finite].isfinite().all()
    judged = exact.isfinite() | ~finite  # a mask of float64's minimum can overflow where eager's does not
    exact = torch.where(judged, exact.double(), eager.double()).masked_fill(~finite, 0)
    ours, theirs = (
        torch.atleast_1d((each.double() - exact).masked_fill(~finite, 0).abs()) for each in (actual, eager)
    )
    theirs = torch.where(judged, theirs, theirs.max())
    allowed = 2 * theirs.amax(-1) + max(TOLERANCE[eager.dtype], TOLERANCE.get(precision, 0)) * max(
        floor, _largest(exact)
    )
    if not (ours.amax(-1) <= allowed).all():
        raise Inaccurate(f"off by {ours.max():.3g}, where eager is off by {theirs.max():.3g}")
