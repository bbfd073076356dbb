"""Fused groups of every kind, each with inputs and the same computation in plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from pto_inductor.lowering.expr import COLUMN, ROW, Expr, apply, where
from pto_inductor.lowering.groups import (
    KEY_GRADIENT,
    PRODUCT,
    QUERY_GRADIENT,
    ROW_MAX,
    ROW_SUM,
    VALUE_GRADIENT,
    AttentionGradientGroup,
    AttentionGroup,
    Group,
    Operand,
    Order,
    Output,
    RowGroup,
)
from pto_inductor.scheduler.prologues import with_prologue

ROWS, COLUMNS = Expr("index", detail=ROW), Expr("index", detail=COLUMN)
BATCH = (1, 2)


@dataclass(frozen=True)
class Sample:
    group: Group
    args: tuple
    reference: Callable

    def expected(self, dtype=None):
        """In `dtype`, or in the inputs' own."""
        args = [
            x.to(dtype) if dtype and torch.is_tensor(x) and x.is_floating_point() else x for x in self.args
        ]
        results = self.reference(*args)
        return results if isinstance(results, tuple) else (results,)


def load(operand):
    return Expr("load", detail=operand)


def matmul(left, right):
    return Expr("matmul", detail=(left, right))


def softmax(x):
    weights = apply("exp", x - apply("row_max", x))
    return weights / apply("row_sum", weights)


def mean(x):
    return apply("row_sum", x) / Expr("size", detail=COLUMN)


def randn(*shape, dtype=torch.float32, turned=False):
    if turned:
        return randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.randn(*shape).to(dtype)


def gaps(m, n):
    return torch.arange(m)[:, None] - torch.arange(n)


def _attention(
    m, n, dtype, scores, reference, extras=(), scalars=(), depth=24, width=40, turned=False, **flags
):
    """`extras` are (operand, tensor) pairs, and `scalars` (name, number) pairs."""
    order = Order.COLUMN_MAJOR if turned else Order.ROW_MAJOR
    q, k, v = (Operand(name, dtype, order) for name in ("query", "key", "value"))
    group = AttentionGroup(
        "attention",
        2,
        (q, k, v, *(operand for operand, _ in extras)),
        tuple(name for name, _ in scalars),
        (Output("out", PRODUCT, dtype, nesting=(0, 2, 1)),),
        scores(matmul(q, k) * depth**-0.5),
        **flags,
    )
    shapes = ((*BATCH, m, depth), (1, 1, n, depth), (*BATCH, n, width))  # the heads share their keys
    tensors = [randn(*shape, dtype=dtype, turned=turned) for shape in shapes]
    args = (*tensors, *(value for _, value in (*extras, *scalars)))
    return Sample(
        group, args, lambda q, k, v, *rest: reference(q @ k.mT * depth**-0.5, *rest).to(v.dtype) @ v
    )


def attention(m, n, dtype, **sizes):
    return _attention(m, n, dtype, lambda s: s, lambda s: s.softmax(-1), **sizes)


def attention_on_turned_inputs(m, n, dtype):
    return attention(m, n, dtype, turned=True)


def causal_attention(m, n, dtype, **sizes):
    return _attention(
        m,
        n,
        dtype,
        lambda s: where(apply("ge", ROWS, COLUMNS), s, -math.inf),
        lambda s: s.masked_fill(gaps(m, n) < 0, -math.inf).softmax(-1),
        **sizes,
    )


def capped_window_attention(m, n, dtype):
    """With more queries than keys, the last rows are wholly masked and so NaN."""
    gap, window = ROWS - COLUMNS, Expr("scalar", detail="window")
    outside = apply("or", apply("lt", gap, 0.0), apply("gt", gap, window))
    return _attention(
        m,
        n,
        dtype,
        lambda s: where(outside, -math.inf, apply("tanh", s / 3.0) * 3.0),
        lambda s, w: (
            (3 * (s / 3).tanh()).masked_fill((gaps(m, n) < 0) | (gaps(m, n) > w), -math.inf).softmax(-1)
        ),
        scalars=[("window", 20)],
    )


def masked_attention(m, n, dtype):
    """A bool mask with empty rows, a bias per key, and a slope per head."""
    keep = torch.rand(1, 1, m, n) > 0.4
    keep[..., ::5, :] = False
    mask, bias = Operand("mask", torch.bool, Order.ROW_MAJOR), Operand("bias", dtype, Order.PER_COLUMN)
    slope = Operand("slope", dtype, Order.UNIFORM)

    def reference(s, keep, bias, slope):
        scores = (s + bias + slope * gaps(m, n)).masked_fill(~keep, -math.inf)
        return scores.softmax(-1).masked_fill(~keep.any(-1, keepdim=True), 0)

    return _attention(
        m,
        n,
        dtype,
        lambda s: where(load(mask), s + load(bias) + load(slope) * (ROWS - COLUMNS), -math.inf),
        reference,
        [
            (mask, keep),
            (bias, randn(*BATCH, 1, n, dtype=dtype)),
            (slope, randn(*BATCH, 1, 1, dtype=dtype) / 64),
        ],
        zero_masked_rows=True,
    )


def dropout_attention(m, n, dtype):
    kept = Operand("kept", torch.bool, Order.COLUMN_MAJOR)
    return _attention(
        m,
        n,
        dtype,
        lambda s: s,
        lambda s, kept: s.softmax(-1) * kept * 1.25,
        [(kept, (torch.rand(*BATCH, n, m) > 0.2).mT)],
        weight_scale=where(load(kept), 1.25, 0.0),
    )


def relu_chain(m, n, dtype):
    return _attention(m, n, dtype, lambda s: apply("maximum", s, 0.0), torch.relu, softmax=False)


def attention_with_statistics(m, n, dtype):
    plain = attention(m, n, dtype)
    statistics = Output("peak", ROW_MAX, torch.float32, True), Output("mass", ROW_SUM, torch.float32, True)
    group = AttentionGroup(**{**vars(plain.group), "outputs": (*plain.group.outputs, *statistics)})

    def reference(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = q.to(wide) @ k.to(wide).mT * q.shape[-1] ** -0.5
        peak = scores.amax(-1, keepdim=True)
        return plain.reference(q, k, v), peak, (scores - peak).exp().sum(-1, keepdim=True)

    return Sample(group, plain.args, reference)


def attention_gradient(m, n, dtype, depth=24, width=40):
    q, k, v, grad = (Operand(name, dtype, Order.ROW_MAJOR) for name in ("query", "key", "value", "grad"))
    shift = Operand("shift", torch.float32, Order.PER_ROW)
    scores = where(apply("ge", ROWS, COLUMNS), matmul(q, k) * 0.125, -math.inf)
    weights = apply("exp", scores - 2.0)
    values = {"d_q": QUERY_GRADIENT, "d_k": KEY_GRADIENT, "d_v": VALUE_GRADIENT}
    outputs = tuple(Output(name, value, dtype) for name, value in values.items())
    gradient = weights * (matmul(grad, v) - load(shift))
    group = AttentionGradientGroup(
        "backward", 2, (q, k, v, grad, shift), (), outputs, scores, weights, gradient
    )

    def reference(q, k, v, grad, shift):
        weights = (q @ k.mT * 0.125 - 2).exp().masked_fill(gaps(m, n) < 0, 0)
        gradient = (weights * (grad @ v.mT - shift)).to(q.dtype)
        return gradient @ k, gradient.mT @ q, weights.mT @ grad

    sizes = ((m, depth), (n, depth), (n, width), (m, width))
    return Sample(
        group, (*(randn(*BATCH, *each, dtype=dtype) for each in sizes), randn(*BATCH, m, 1)), reference
    )


def _factors(m, n, dtype, depth, turned=False, name="w"):
    x = Operand("x", dtype, Order.ROW_MAJOR)
    w = Operand(name, dtype, Order.COLUMN_MAJOR if turned else Order.ROW_MAJOR)
    return x, w, randn(m, depth, dtype=dtype), randn(depth, n, dtype=dtype, turned=turned) * depth**-0.5


def matmul_softmax(m, n, dtype, depth=150):
    x, w, *args = _factors(m, n, dtype, depth)
    group = RowGroup("matmul_softmax", 0, (x, w), (), (Output("out", softmax(matmul(x, w) * 1.5), dtype),))
    return Sample(group, tuple(args), lambda x, w: (x @ w * 1.5).softmax(-1))


def linear_gelu(m, n, dtype, depth=150):
    x, w, *args = _factors(m, n, dtype, depth, turned=True)
    bias = Operand("bias", dtype, Order.PER_COLUMN)
    y = matmul(x, w) + load(bias)
    out = Output("out", y * 0.5 * (apply("erf", y * 0.5**0.5) + 1.0), dtype)
    group = RowGroup("linear_gelu", 0, (x, w, bias), (), (out,))
    return Sample(group, (*args, randn(1, n, dtype=dtype)), lambda x, w, b: F.gelu(x @ w + b))


def gated_linear(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 70, turned=True)
    _, u, _, up = _factors(m, n, dtype, 70, name="u")
    gate = matmul(x, w)
    out = Output("out", gate * apply("sigmoid", gate) * matmul(x, u), dtype)
    return Sample(
        RowGroup("gated", 0, (x, w, u), (), (out,)), (*args, up), lambda x, w, u: F.silu(x @ w) * (x @ u)
    )


def linear_layer_norm(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 70, turned=True)
    skip, gain = Operand("skip", dtype, Order.ROW_MAJOR), Operand("gain", dtype, Order.PER_COLUMN)
    y = matmul(x, w) + load(skip)
    centred = y - mean(y)
    normed = centred * apply("rsqrt", mean(centred * centred) + 1e-7) * load(gain)
    outputs = Output("total", y, dtype), Output("out", normed, dtype)

    def reference(x, w, skip, gain):
        return x @ w + skip, F.layer_norm(x @ w + skip, (n,), gain[0], eps=1e-7)

    args += [randn(m, n, dtype=dtype), randn(1, n, dtype=dtype)]
    return Sample(RowGroup("linear_norm", 0, (x, w, skip, gain), (), outputs), tuple(args), reference)


def cross_entropy(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 70, turned=True)
    label = Operand("label", torch.float32, Order.PER_ROW)
    logits = matmul(x, w)
    peak = apply("row_max", logits)
    picked = apply("row_sum", where(apply("eq", COLUMNS, load(label)), logits, 0.0))
    loss = Output(
        "loss", apply("log", apply("row_sum", apply("exp", logits - peak))) + peak - picked, dtype, True
    )
    return Sample(
        RowGroup("cross_entropy", 0, (x, w, label), (), (loss,)),
        (*args, torch.randint(n, (m, 1)).float()),
        lambda x, w, label: F.cross_entropy(x @ w, label[:, 0].long(), reduction="none")[:, None],
    )


def vector_only(m, n, dtype):
    """A norm of a turned tensor, with a floor, a batch position, and a scale per row."""
    x, scale = Operand("x", dtype, Order.COLUMN_MAJOR), Operand("scale", dtype, Order.PER_ROW)
    value = load(x) * apply("rsqrt", mean(load(x) * load(x)) + 1e-6) * load(scale)
    value = value + apply("floor", (COLUMNS - 5.0) * 0.25) / 64.0 - Expr("index", detail=-3)

    def reference(x, scale):
        steps = ((torch.arange(n) - 5) // 4 / 64 - torch.arange(2)[:, None, None]).to(x.dtype)
        return F.rms_norm(x, (n,), eps=1e-6) * scale + steps

    group = RowGroup("norm", 1, (x, scale), (), (Output("out", value, dtype),))
    return Sample(group, (randn(2, m, n, dtype=dtype, turned=True), randn(1, m, 1, dtype=dtype)), reference)


def norm_into_gated_linear(m, n, dtype):
    """A norm of fp32 rows and a cast, as the prologue of two matmuls."""
    x, gain = Operand("x", torch.float32, Order.ROW_MAJOR), Operand("gain", torch.float32, Order.PER_COLUMN)
    normed = load(x) * apply("rsqrt", mean(load(x) * load(x)) + 1e-6) * load(gain)
    norm, gated = (
        RowGroup("norm", 0, (x, gain), (), (Output("out", normed, dtype),)),
        gated_linear(m, n, dtype),
    )

    def reference(x, gain, w, u):
        return gated.reference(F.rms_norm(x, (70,), gain[0], 1e-6).to(w.dtype), w, u)

    return Sample(with_prologue(norm, gated.group), (randn(m, 70), randn(1, 70), *gated.args[1:]), reference)


def scaled_product(dtype):
    """Results that are NaN, infinite, or too large for `dtype`."""
    x, scale = Operand("x", dtype, Order.ROW_MAJOR), Operand("scale", torch.float32, Order.PER_COLUMN)
    largest = torch.finfo(dtype).max
    values = torch.tensor([[1.0, -1.5, 0.0, math.nan, math.inf, -math.inf, largest, -largest]]).T.repeat(1, 4)
    group = RowGroup("scale", 0, (x, scale), (), (Output("out", load(x) * load(scale), dtype),))
    return Sample(
        group, (values.to(dtype), torch.tensor([[1.0, 1.0001, 1.004, 0.0]])), lambda x, s: (x * s).to(x.dtype)
    )


def masked_softmax(m, n):
    x = Operand("x", torch.float32, Order.ROW_MAJOR)
    values = randn(m, n)
    values[0], values[1, : n // 2], values[2, n // 2 :] = -math.inf, -math.inf, -math.inf
    group = RowGroup("softmax", 0, (x,), (), (Output("out", softmax(load(x)), torch.float32),))
    return Sample(group, (values,), lambda x: x.softmax(-1))


SAMPLES = [
    attention,
    attention_on_turned_inputs,
    causal_attention,
    capped_window_attention,
    masked_attention,
    dropout_attention,
    relu_chain,
    attention_with_statistics,
    attention_gradient,
    matmul_softmax,
    linear_gelu,
    gated_linear,
    linear_layer_norm,
    cross_entropy,
    vector_only,
    norm_into_gated_linear,
]
