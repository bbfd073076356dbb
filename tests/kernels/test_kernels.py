import warnings

import pytest
import torch

import pto_inductor
from pto_inductor import kernels

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(params=["sim", "cpu"])
def check(request):
    """Compares a kernel with PyTorch in float64. It must run on the target asked for, with no warning."""

    def run(function, reference, *tensors, **options):
        with pto_inductor.target(request.param), pto_inductor.explain() as report, warnings.catch_warnings():
            warnings.simplefilter("error")
            result = function(*tensors, **options)
        assert [kernel.launches for kernel in report.kernels] == [1]
        assert not report.fallbacks
        assert result.dtype == tensors[0].dtype
        expected = reference(*(tensor.double() for tensor in tensors))
        limit = TOLERANCES.get(result.dtype, 0) * expected.nan_to_num(0, 0, 0).abs().max()
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=limit, equal_nan=True)

    return run


def random(dtype, *shapes):
    return [(torch.randn(shape) * (1 if dtype.is_floating_point else 1000)).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_add(check, dtype):
    for shape in [(), (8191,), (3, 2731), (65, 8193)]:
        check(kernels.add, torch.add, *random(dtype, shape, shape))
    a, b = random(dtype, (5, 7), (7, 5))
    check(kernels.add, torch.add, a, b.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_matmul(check, dtype):
    for m, k, n in [(1, 1, 1), (17, 200, 9), (256, 64, 256), (257, 65, 255), (1300, 8, 520)]:
        check(kernels.matmul, torch.matmul, *random(dtype, (m, k), (k, n)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_softmax(check, dtype):
    for shape in [(), (1, 1), (31, 255), (3, 11, 257), (2100, 5)]:
        check(kernels.softmax, lambda x: x.softmax(-1), *random(dtype, shape))
    (x,) = random(dtype, (4, 600))
    x[0, :300], x[1], x[2, 400] = -torch.inf, -torch.inf, torch.nan
    check(kernels.softmax, lambda x: x.softmax(-1), x)


@pytest.mark.parametrize("handoff", ["onchip", "workspace"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_matmul_softmax(check, dtype, handoff):
    for m, k, n in [(1, 1, 1), (63, 70, 255), (65, 16, 600), (4200, 3, 10)]:
        a, b = random(dtype, (m, k), (k, n))
        check(kernels.matmul_softmax, lambda a, b: (a @ b).softmax(-1), a, b, handoff=handoff)


@pytest.mark.parametrize("vector", ["vf", "tile"])
@pytest.mark.parametrize(("dtype", "features"), [(torch.float16, 128), (torch.bfloat16, 40)])
def test_attention(check, dtype, features, vector):
    for batch, queries, keys, scale in [
        ((), 1, 1, None),
        ((2,), 129, 127, -0.1),
        ((1, 1), 70, 770, None),
        ((3,), 8, 129, 0.2),
    ]:
        q, k, v = random(dtype, *((*batch, tokens, features) for tokens in (queries, keys, keys)))
        factor = features**-0.5 if scale is None else scale

        def reference(q, k, v, factor=factor):
            return (q @ k.mT * factor).softmax(-1) @ v

        check(kernels.attention, reference, q, k, v, scale=scale, vector=vector)


def test_attention_keeps_many_short_heads_apart(check):
    """Each block has several query tiles in flight at once, each with one key tile."""
    q, k, v = random(torch.float16, *[(130, 3, 128)] * 3)
    q[5, 1, 0] = torch.nan
    check(kernels.attention, lambda q, k, v: (q @ k.mT * 128**-0.5).softmax(-1) @ v, q, k, v)


def test_empty_tensors():
    empty = torch.ones(3, 0)
    assert kernels.add(empty, empty).shape == kernels.softmax(empty).shape == (3, 0)
    assert torch.equal(kernels.matmul(empty, empty.T), torch.zeros(3, 3))
    assert torch.equal(kernels.matmul_softmax(empty, torch.ones(0, 4)), torch.full((3, 4), 0.25))
    q, none = torch.ones(2, 8).half(), torch.ones(0, 8).half()
    assert torch.equal(kernels.attention(q, none, none), torch.zeros_like(q))


X, H = torch.ones(2, 3), torch.ones(2, 8).half()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: kernels.add(X, 1), TypeError, "`b` must be a tensor"),
        (lambda: kernels.add(X, X.T), ValueError, "does not broadcast"),
        (lambda: kernels.add(X, X.half()), TypeError, "one dtype"),
        (lambda: kernels.softmax(X.double()), TypeError, "`x` is torch.float64"),
        (lambda: kernels.matmul(X, X), ValueError, r"not \[2, 3\] and \[2, 3\]"),
        (lambda: kernels.matmul_softmax(X, X.T, handoff="gm"), ValueError, "'onchip' or 'workspace'"),
        (lambda: kernels.attention(X, X, X), TypeError, "torch.float16"),
        (lambda: kernels.attention(H, H, H[:1]), ValueError, r"\[2, 8\], \[2, 8\], \[1, 8\]"),
        (lambda: kernels.attention(*[torch.ones(1, 129).half()] * 3), ValueError, "up to 128"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
