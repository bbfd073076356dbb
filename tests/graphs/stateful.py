"""Checks that take more than one call. Each is given a function that compiles."""

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close


def _softmax(x):
    return (x * x + 1).softmax(-1)


def zero_tensor_as_gradient(compile):
    """The gradient of `sgn` is a ZeroTensor, whose address is null."""
    x = torch.randn(512, 1024, requires_grad=True)
    (gradient,) = torch.autograd.grad(compile(_softmax)(x).sgn().sum(), x)
    assert not gradient.any()


def dual_tensor_as_input(compile):
    x, direction = torch.randn(2, 8, 32)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, direction)
        got, wanted = (forward_ad.unpack_dual(f(dual)).tangent for f in (compile(_softmax), _softmax))
    assert got is not None, "the tangent is dropped"
    assert_close(got, wanted)


def mask_refilled_before_backward(compile):
    """Eager does not save an additive mask, so the caller may overwrite it."""
    q, k, v = (torch.randn(2, 40, 16, requires_grad=True) for _ in range(3))
    mask = torch.randn(40, 40)
    _refill_before_backward(
        compile, lambda q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-1) @ v, q, k, v, mask
    )
    _refill_before_backward(compile, F.scaled_dot_product_attention, q, k, v, torch.rand(40, 40) > 0.3)


def _refill_before_backward(compile, attend, *inputs):
    wanted = torch.autograd.grad(attend(*inputs).square().sum(), inputs[:3])
    out = compile(attend)(*inputs)
    inputs[3].zero_()
    assert_close(torch.autograd.grad(out.square().sum(), inputs[:3]), wanted, atol=1e-4, rtol=1e-4)


def negated_and_batched_gradients(compile):
    x, gradients = torch.randn(32, 64, requires_grad=True), torch.randn(3, 32, 64)
    for given, how in (torch._neg_view(gradients[0]), {}), (gradients, {"is_grads_batched": True}):
        assert_close(*(torch.autograd.grad(f(x), x, given, **how) for f in (compile(_softmax), _softmax)))


def jagged_nested_tensor(compile):
    def layer(x, weight):
        return F.gelu(F.linear(x, weight)).softmax(-1)

    x = torch.nested.nested_tensor([torch.randn(5, 32), torch.randn(9, 32)], layout=torch.jagged)
    weight = torch.randn(32, 32)
    assert_close(compile(layer)(x, weight).values(), layer(x, weight).values())


def clone_of_an_unsafe_chunk(compile):
    x = torch.randn(32, 64)
    compile(lambda x: x.unsafe_chunk(2)[0].clone())(x).zero_()
    assert x.all(), "the clone is a view of the input"


def causal_attention_on_meta_has_all_gradients(compile):
    inputs = [torch.empty(1, 4, 128, 64, device="meta", requires_grad=True) for _ in range(3)]
    compile(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True))(*inputs).sum().backward()
    assert all(each.grad is not None for each in inputs)


def masks_that_feed_each_other(compile):
    """As a tree, this expression doubles with each step."""

    def masks(x):
        a, b = x > 0.2, x < 0.8
        for _ in range(11):
            a, b = (a | b) & (x > 0.1), (a & b) | (x > 0.9)
        return torch.where(a, x, -x).softmax(-1)

    x = torch.rand(64, 64)
    assert_close(compile(masks)(x), masks(x))


CHECKS = [
    zero_tensor_as_gradient,
    dual_tensor_as_input,
    mask_refilled_before_backward,
    negated_and_batched_gradients,
    jagged_nested_tensor,
    clone_of_an_unsafe_chunk,
    causal_attention_on_meta_has_all_gradients,
    masks_that_feed_each_other,
]
