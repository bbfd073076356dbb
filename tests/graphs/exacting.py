"""Small programs in which a last digit, a type or a hook decides the answer."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Case:
    fn: Callable[..., Any]
    make_inputs: Callable[[], tuple]  # seeded by the caller
    grad: bool = False  # also compare gradients of the floating inputs
    raises: bool = False  # eager raises, so the compiled function must too
    float64: bool = True  # False where a float64 run means something else, so eager is the only reference


CASES: dict[str, Case] = {}

NEG_INF = float("-inf")


def _case(make_inputs, **flags):
    def register(fn):
        CASES[fn.__name__] = Case(fn, make_inputs, **flags)
        return fn

    return register


def _qkv(n_q=40, n_k=56, dim=32, dtype=torch.float32):
    return tuple(torch.randn(1, 2, n, dim).to(dtype) for n in (n_q, n_k, n_k))


def _distance(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def _counting():
    return (torch.arange(512 * 1024.0).view(512, 1024) % 4096,)


# The backward pass is not the one that the forward pass implies.


@_case(_qkv, grad=True)
def hook_on_attention_weights(q, k, v):
    weights = (q @ k.mT / 6).softmax(-1)
    weights.register_hook(lambda gradient: gradient * 0.5)
    return weights @ v


@_case(_qkv, grad=True)
def hook_that_clips_the_weights_gradient(q, k, v):
    weights = (q @ k.mT / 6).softmax(-1)
    weights.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return weights @ v


@_case(_qkv, grad=True)
def hook_inside_a_softmax_by_hand(q, k, v):
    scores = q @ k.mT / 6
    weights = (scores - scores.amax(-1, True)).exp()
    weights.register_hook(lambda gradient: gradient + 1)
    return weights / weights.sum(-1, True) @ v


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@_case(_qkv, grad=True)
def gradient_reversed_on_the_weights(q, k, v):
    return _Reversed.apply((q @ k.mT / 6).softmax(-1)) @ v


@_case(_qkv, grad=True)
def weights_that_are_never_normalised(q, k, v):
    scores = q @ k.mT / 6
    return (scores - scores.amax(-1, True)).exp() @ v


# A step follows a result that eager gets exactly.


@_case(_counting)
def ceil_of_exact_quotient(days):
    return torch.ceil(days / 7) * 7 - days


@_case(lambda: ((2.0 ** torch.arange(-32, 32)).repeat(512, 16),))
def exponent_of_a_power_of_two(x):
    return x / torch.exp2(torch.floor(torch.log2(x)))


@_case(lambda: ((10.0 ** torch.arange(8)).repeat(64, 16),))
def digits_of_a_power_of_ten(x):
    return x.log10().floor() * 2 + 1


@_case(lambda: (torch.arange(64 * 100.0).view(64, 100) / 10,), float64=False)
def product_that_is_rounded_before_it_is_added_to(x):
    return (x * 0.7 + 0.3).trunc() + (x * 1.1 + x).round() + (x / 3 * 3 == x) + (x / 49 * 49).int()


@_case(lambda: (torch.randn(64, 100).bfloat16() * 50,), float64=False)
def steps_of_16_bit_arithmetic(x):
    return ((x * 0.37 + 0.1) / 1.7).floor() + (x * x > x * 20.3)


@_case(lambda: (7 * torch.randint(9, (40, 24)).float(), torch.randint(9, (24, 50)).float()))
def step_after_a_matmul_of_exact_quotients(x, w):
    return (x / 7 @ w).ceil()


# A 16-bit value has a second reader.


@_case(
    lambda: (torch.randn(32, 1).bfloat16(), torch.randn(64).bfloat16()),
    float64=False,
)
def top_k_of_an_outer_sum(rows, columns):
    scores = rows + columns
    return scores.masked_fill(scores < scores.topk(1).values, NEG_INF).softmax(-1)


@_case(lambda: (torch.randn(32, 64).bfloat16(), torch.randn(32, 64).bfloat16()), float64=False)
def difference_of_a_sum_and_its_stored_self(a, b):
    total = a + b
    return total, 1 / (total - total.amax(-1, True))


# An fp32 result depends on a cast.


@_case(lambda: (torch.randn(512, 1), torch.randn(1024)), float64=False)
def cast_of_an_outer_product(a, b):
    product = a * b
    return product - product.half().float()


@_case(lambda: (torch.randn(512, 1024), torch.arange(1024)), float64=False)
def cast_of_integers(x, positions):
    return (x + positions.bfloat16().float()).softmax(-1)


# Eager converts an operand first.


@_case(
    lambda: (torch.tensor([0.1, 0.2]).repeat(32, 32).bfloat16(), torch.tensor(0.1)),
    float64=False,
)
def threshold_is_a_0d_tensor(x, threshold):
    return torch.where(x <= threshold, NEG_INF, x).softmax(-1)


@_case(lambda: (torch.randn(32, 64), torch.randint(0, 100, (32, 64), dtype=torch.int8)))
def int8_against_a_number_out_of_range(x, levels):
    return (x * (levels < 200)).softmax(-1)


@_case(lambda: (torch.randn(32, 64),), raises=True)
def integers_to_a_negative_power(x):
    return (x + torch.arange(1, 65) ** -1).softmax(-1)


# A mask's constant is too large for a loop's bounds.


@_case(lambda: _qkv(300, 300, 16))
def window_of_maxsize(q, k, v):
    distance = _distance(q, k)
    return F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance <= sys.maxsize))


# A scale would overflow on the other side of a matmul.


def _half_values_times(factor):
    q, k, v = _qkv(40, 200, dtype=torch.float16)
    return q, k, v * factor


@_case(lambda: _half_values_times(1e-3))
def half_values_scaled_up(q, k, v):
    return (q @ k.mT / 6).softmax(-1) @ (v * 1e5)


# A rounded mean must not show as a variance.


@_case(lambda: (100 * torch.randn(64, 1).repeat(1, 768),))
def layer_norm_of_constant_rows(x):
    return F.layer_norm(x, (768,))


# Signed zeros, and saturation.


@_case(lambda: (torch.zeros(512, 1024),))
def ceil_of_zero(x):
    return 1 / torch.ceil(x)


@_case(lambda: (-0.9 * torch.rand(16, 40) - 0.05,))
def adding_zero_clears_a_negative_zero(x):
    return (
        1 / (x.ceil() + torch.zeros_like(x)),
        1 / (x.trunc() + 0),
        1 / (x.round() * 0 - 0),
        1 / (0 - x.ceil().abs()),
    )


# Tensors whose memory is not their value.


@_case(lambda: (torch.randn(32, 64),))
def negative_view(x):
    return torch._neg_view(x).softmax(-1)


# The error of a sum must not grow with its length.


@_case(lambda: (torch.full((2**21,), 0.1),))
def mean_of_two_million_equal_numbers(x):
    return (x * 3).mean()


@_case(lambda: (torch.tensor([0.0, -0.1]).repeat(2**20),))
def logsumexp_of_two_million_numbers(x):
    return x.softmax(-1).amax() * 2**21


# Gradients are laid out as eager's op lays them out.


@_case(_qkv, grad=True)
def strides_of_sdpa_gradients(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


# Forward-mode differentiation makes ZeroTensors.


@_case(_qkv, grad=True)
def gradient_of_a_jvp(q, k, v):
    return torch.func.jvp(lambda q: (q @ k.mT / 6).softmax(-1) @ v, (q,), (torch.ones_like(q),))[1]
