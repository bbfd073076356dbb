"""Forms of every kind, each with inputs and the same computation in plain PyTorch."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from pto_inductor.lowering.expr import apply, cast, contract, reduce, where, widened
from pto_inductor.lowering.formulas import eq, ge, gt, lt
from pto_inductor.scheduler.form import (
    COLUMN,
    DEPTH,
    ROW,
    WIDTH,
    Contraction,
    Form,
    Operand,
    Output,
    Scalar,
    batch_axes,
)
from pto_inductor.scheduler.form.online import in_one_pass
from pto_inductor.scheduler.prologues import with_prologue

ROWS, COLUMNS = ROW.index, COLUMN.index
BATCH, HEADS = (1, 2), batch_axes(2)


@dataclass(frozen=True)
class Sample:
    form: Form
    args: tuple
    reference: Callable
    searches: bool = False  # whether a mask tensor is searched for its live keys

    def expected(self, dtype=None):
        """In `dtype`, or in the inputs' own."""
        args = [
            x.to(dtype) if dtype and torch.is_tensor(x) and x.is_floating_point() else x for x in self.args
        ]
        results = self.reference(*args)
        return results if isinstance(results, tuple) else (results,)


def operand(name, dtype, first, second, batch=(), turned=False):
    return Operand(name, dtype, (*batch, first, second), first if turned or not second else second)


def output(name, value, dtype, first=ROW, second=COLUMN, batch=(), nesting=None):
    return Output(name, cast(value, dtype), (*batch, first, second), second or first, nesting)


def rows_form(name, operands, outputs, scalars=(), batch=()):
    return Form(name, batch, ROW, COLUMN, tuple(operands), tuple(scalars), tuple(outputs))


def load(operand):
    return widened(operand.value)


def matmul(left, right, name="product", axis=DEPTH):
    return contract(left.value, right.value, Contraction(axis, name))


def row_max(x):
    return reduce("max", x, COLUMN)


def row_sum(x):
    return reduce("sum", x, COLUMN)


def softmax(x):
    weights = apply("exp", x - row_max(x))
    return weights * (1 / row_sum(weights))


def mean(x):
    return row_sum(x) / cast(COLUMN.size, torch.float32)


def randn(*shape, dtype=torch.float32, turned=False):
    if turned:
        return randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.randn(*shape).to(dtype)


def gaps(m, n):
    return torch.arange(m)[:, None] - torch.arange(n)


def _attention(m, n, dtype, weights, reference, extras=(), scalars=(), depth=24, width=40, turned=False):
    """`extras` are (operand, tensor) pairs, and `scalars` (scalar, number) pairs."""
    axes = {"query": (ROW, DEPTH), "key": (COLUMN, DEPTH), "value": (COLUMN, WIDTH)}
    q, k, v = (operand(name, dtype, *each, HEADS, turned) for name, each in axes.items())
    factor = cast(weights(matmul(q, k, "scores") * depth**-0.5), dtype)
    mixed = contract(factor, v.value, Contraction(COLUMN, "partial", "weights"))
    out = output("out", mixed, dtype, ROW, WIDTH, HEADS, nesting=(0, 2, 1, 3))
    operands = (q, k, v, *(each for each, _ in extras))
    form = in_one_pass(rows_form("attention", operands, [out], (each for each, _ in scalars), HEADS))
    shapes = ((*BATCH, m, depth), (1, 1, n, depth), (*BATCH, n, width))  # the heads share their keys
    tensors = [randn(*shape, dtype=dtype, turned=turned) for shape in shapes]
    args = (*tensors, *(value for _, value in (*extras, *scalars)))
    return Sample(form, args, lambda q, k, v, *rest: reference(q @ k.mT * depth**-0.5, *rest).to(v.dtype) @ v)


def attention(m, n, dtype, **sizes):
    return _attention(m, n, dtype, softmax, lambda s: s.softmax(-1), **sizes)


def attention_on_turned_inputs(m, n, dtype):
    return attention(m, n, dtype, turned=True)


def causal_attention(m, n, dtype, **sizes):
    return _attention(
        m,
        n,
        dtype,
        lambda s: softmax(where(ge(ROWS, COLUMNS), s, -math.inf)),
        lambda s: s.masked_fill(gaps(m, n) < 0, -math.inf).softmax(-1),
        **sizes,
    )


def capped_window_attention(m, n, dtype):
    """With more queries than keys, the last rows are wholly masked and so NaN."""
    gap, window = ROWS - COLUMNS, Scalar("window", torch.int64)
    outside = lt(gap, 0) | gt(gap, window.value)
    return _attention(
        m,
        n,
        dtype,
        lambda s: softmax(where(outside, -math.inf, apply("tanh", s / 3.0) * 3.0)),
        lambda s, w: (
            (3 * (s / 3).tanh()).masked_fill((gaps(m, n) < 0) | (gaps(m, n) > w), -math.inf).softmax(-1)
        ),
        scalars=[(window, 20)],
    )


def masked_attention(m, n, dtype):
    """A bool mask with empty rows, a bias per key, and a slope per head."""
    keep = torch.rand(1, 1, m, n) > 0.4
    keep[..., ::5, :] = False
    mask, bias = operand("mask", torch.bool, ROW, COLUMN, HEADS), operand("bias", dtype, None, COLUMN, HEADS)
    slope = operand("slope", dtype, None, None, HEADS)

    def weights(s):
        scores = where(
            mask.value, s + load(bias) + load(slope) * cast(ROWS - COLUMNS, torch.float32), -math.inf
        )
        return where(eq(row_max(scores), -math.inf), 0, softmax(scores))

    def reference(s, keep, bias, slope):
        scores = (s + bias + slope * gaps(m, n)).masked_fill(~keep, -math.inf)
        return scores.softmax(-1).masked_fill(~keep.any(-1, keepdim=True), 0)

    extras = [
        (mask, keep),
        (bias, randn(*BATCH, 1, n, dtype=dtype)),
        (slope, randn(*BATCH, 1, 1, dtype=dtype) / 64),
    ]
    return _attention(m, n, dtype, weights, reference, extras)


def dropout_attention(m, n, dtype):
    """With a scale for each head, which leaves the sum over the keys."""
    kept = operand("kept", torch.bool, ROW, COLUMN, HEADS, turned=True)
    scale = operand("scale", dtype, None, None, HEADS)
    return _attention(
        m,
        n,
        dtype,
        lambda s: softmax(s) * cast(kept.value, torch.float32) * load(scale),
        lambda s, kept, scale: s.softmax(-1) * kept * scale,
        [(kept, (torch.rand(*BATCH, n, m) > 0.2).mT), (scale, randn(*BATCH, 1, 1, dtype=dtype))],
    )


def relu_chain(m, n, dtype, **sizes):
    return _attention(m, n, dtype, lambda s: apply("maximum", s, 0.0), torch.relu, **sizes)


def attention_with_statistics(m, n, dtype):
    plain = attention(m, n, dtype)
    scores = matmul(*plain.form.operands[:2], "scores") * 24**-0.5
    values = {"peak": row_max(scores), "mass": row_sum(apply("exp", scores - row_max(scores)))}
    statistics = (output(name, value, torch.float32, ROW, None, HEADS) for name, value in values.items())

    def reference(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = q.to(wide) @ k.to(wide).mT * q.shape[-1] ** -0.5
        peak = scores.amax(-1, keepdim=True)
        return plain.reference(q, k, v), peak, (scores - peak).exp().sum(-1, keepdim=True)

    form = dataclasses.replace(plain.form, outputs=(*plain.form.outputs, *statistics))
    return Sample(form, plain.args, reference)


def attention_gradient(m, n, dtype, depth=24, width=40):
    axes = {"query": (ROW, DEPTH), "key": (COLUMN, DEPTH), "value": (COLUMN, WIDTH), "grad": (ROW, WIDTH)}
    q, k, v, grad = (operand(name, dtype, *each, HEADS) for name, each in axes.items())
    shift = operand("shift", torch.float32, ROW, None, HEADS)
    weights = apply("exp", where(ge(ROWS, COLUMNS), matmul(q, k, "scores") * 0.125, -math.inf) - 2.0)
    gradient = weights * (matmul(grad, v, "d_weights", WIDTH) - load(shift))

    def summed(name, factor, factor_name, other, like):
        product = contract(cast(factor, dtype), other.value, Contraction(other.dims[-2], name, factor_name))
        return output(f"{name}_out", product, dtype, *like.dims[-2:], HEADS)

    outputs = (
        summed("d_query", gradient, "d_scores", k, q),
        summed("d_key", gradient, "d_scores", q, k),
        summed("d_value", weights, "weights", grad, v),
    )

    def reference(q, k, v, grad, shift):
        weights = (q @ k.mT * 0.125 - 2).exp().masked_fill(gaps(m, n) < 0, 0)
        gradient = (weights * (grad @ v.mT - shift)).to(q.dtype)
        return gradient @ k, gradient.mT @ q, weights.mT @ grad

    sizes = ((m, depth), (n, depth), (n, width), (m, width))
    args = (*(randn(*BATCH, *each, dtype=dtype) for each in sizes), randn(*BATCH, m, 1))
    return Sample(Form("backward", HEADS, COLUMN, ROW, (q, k, v, grad, shift), (), outputs), args, reference)


def _factors(m, n, dtype, depth, turned=False, name="w"):
    x, w = operand("x", dtype, ROW, DEPTH), operand(name, dtype, DEPTH, COLUMN, turned=turned)
    return x, w, randn(m, depth, dtype=dtype), randn(depth, n, dtype=dtype, turned=turned) * depth**-0.5


def bare_matmul(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 150)
    return Sample(rows_form("matmul", (x, w), [output("out", matmul(x, w), dtype)]), tuple(args), torch.mm)


def matmul_softmax(m, n, dtype, depth=150):
    x, w, *args = _factors(m, n, dtype, depth)
    form = rows_form("matmul_softmax", (x, w), [output("out", softmax(matmul(x, w) * 1.5), dtype)])
    return Sample(form, tuple(args), lambda x, w: (x @ w * 1.5).softmax(-1))


def linear_gelu(m, n, dtype, depth=150):
    x, w, *args = _factors(m, n, dtype, depth, turned=True)
    bias = operand("bias", dtype, None, COLUMN)
    y = matmul(x, w) + load(bias)
    out = output("out", y * 0.5 * (apply("erf", y * 0.5**0.5) + 1.0), dtype)
    form = rows_form("linear_gelu", (x, w, bias), [out])
    return Sample(form, (*args, randn(1, n, dtype=dtype)), lambda x, w, b: F.gelu(x @ w + b))


def gated_linear(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 70, turned=True)
    _, u, _, up = _factors(m, n, dtype, 70, name="u")
    gate = matmul(x, w, "gate")
    out = output("out", gate * apply("sigmoid", gate) * matmul(x, u, "up"), dtype)
    return Sample(rows_form("gated", (x, w, u), [out]), (*args, up), lambda x, w, u: F.silu(x @ w) * (x @ u))


def linear_layer_norm(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 70, turned=True)
    skip, gain = operand("skip", dtype, ROW, COLUMN), operand("gain", dtype, None, COLUMN)
    y = matmul(x, w) + load(skip)
    centred = y - mean(y)
    normed = centred * apply("rsqrt", mean(centred * centred) + 1e-7) * load(gain)
    outputs = output("total", y, dtype), output("out", normed, dtype)

    def reference(x, w, skip, gain):
        return x @ w + skip, F.layer_norm(x @ w + skip, (n,), gain[0], eps=1e-7)

    args += [randn(m, n, dtype=dtype), randn(1, n, dtype=dtype)]
    return Sample(rows_form("linear_norm", (x, w, skip, gain), outputs), tuple(args), reference)


def cross_entropy(m, n, dtype):
    x, w, *args = _factors(m, n, dtype, 70, turned=True)
    label = operand("label", torch.int64, ROW, None)
    logits = matmul(x, w)
    peak, picked = row_max(logits), row_sum(where(eq(COLUMNS, label.value), logits, 0.0))
    loss = output(
        "loss", apply("log", row_sum(apply("exp", logits - peak))) + peak - picked, dtype, ROW, None
    )
    return Sample(
        rows_form("cross_entropy", (x, w, label), [loss]),
        (*args, torch.randint(n, (m, 1))),
        lambda x, w, label: F.cross_entropy(x @ w, label[:, 0], reduction="none")[:, None],
    )


def vector_only(m, n, dtype):
    """A norm of a turned tensor, with a floor, a batch position, a rounding, and a scale per row."""
    batch = batch_axes(1)
    x, scale = operand("x", dtype, ROW, COLUMN, batch, turned=True), operand("scale", dtype, ROW, None, batch)
    value = load(x) * apply("rsqrt", mean(load(x) * load(x)) + 1e-6) * load(scale)
    steps = apply("floor", cast(COLUMNS - 5, torch.float32) * 0.25) / 67.0 - cast(
        batch[0].index, torch.float32
    )
    out = output("out", value + widened(cast(steps, torch.bfloat16)), dtype, batch=batch)

    def reference(x, scale):
        steps = ((torch.arange(n) - 5) // 4 / 67 - torch.arange(2)[:, None, None]).bfloat16().to(x.dtype)
        return F.rms_norm(x, (n,), eps=1e-6) * scale + steps

    args = randn(2, m, n, dtype=dtype, turned=True), randn(1, m, 1, dtype=dtype)
    return Sample(rows_form("norm", (x, scale), [out], batch=batch), args, reference)


def integers(m, n, dtype):
    """Every width is loaded and stored, each way that a tile can lie."""
    long, turned = (
        operand("long", torch.int64, ROW, COLUMN),
        operand("turned", torch.int64, ROW, COLUMN, turned=True),
    )
    byte, short = operand("byte", torch.uint8, ROW, None), operand("short", torch.int16, None, COLUMN)
    x = operand("x", dtype, ROW, COLUMN)
    whole = long.value * turned.value + cast(load(x) * 100, torch.int64)
    small = cast(byte.value, torch.int16) * short.value
    outputs = [
        output("whole", whole, torch.int64),
        output("small", small, torch.int16),
        output("smaller", small >> 3, torch.int8),
        output("is_less", lt(long.value, turned.value), torch.bool),
        output("peak", row_max(load(x)) * 1e10, torch.int64, ROW, None),
        output("is_high", gt(row_max(load(x)), 2), torch.bool, ROW, None),
    ]

    def reference(long, turned, byte, short, x):
        small, peak = byte * short, x.float().amax(-1, True)
        whole = long * turned + (x.float() * 100).long()
        return whole, small, (small >> 3).char(), long < turned, (peak * 1e10).long(), peak > 2

    wide = [torch.randint(-(2**62), 2**62, shape) for shape in ((m, n), (n, m))]
    narrow = (
        torch.randint(256, (m, 1), dtype=torch.uint8),
        torch.randint(-(2**15), 2**15, (1, n), dtype=torch.int16),
    )
    args = wide[0], wide[1].T, *narrow, randn(m, n, dtype=dtype)
    return Sample(rows_form("integers", (long, turned, byte, short, x), outputs), args, reference)


def norm_into_gated_linear(m, n, dtype):
    """A norm of fp32 rows and a cast, as the prologue of two matmuls."""
    x, gain = operand("x", torch.float32, ROW, COLUMN), operand("gain", torch.float32, None, COLUMN)
    normed = load(x) * apply("rsqrt", mean(load(x) * load(x)) + 1e-6) * load(gain)
    norm, gated = rows_form("norm", (x, gain), [output("out", normed, dtype)]), gated_linear(m, n, dtype)

    def reference(x, gain, w, u):
        return gated.reference(F.rms_norm(x, (70,), gain[0], 1e-6).to(w.dtype), w, u)

    return Sample(with_prologue(norm, gated.form), (randn(m, 70), randn(1, 70), *gated.args[1:]), reference)


def scaled_product(dtype):
    """Results that are NaN, infinite, or too large for `dtype`."""
    x, scale = operand("x", dtype, ROW, COLUMN), operand("scale", torch.float32, None, COLUMN)
    largest = torch.finfo(dtype).max
    values = torch.tensor([[1.0, -1.5, 0.0, math.nan, math.inf, -math.inf, largest, -largest]]).T.repeat(1, 4)
    form = rows_form("scale", (x, scale), [output("out", load(x) * load(scale), dtype)])
    return Sample(
        form, (values.to(dtype), torch.tensor([[1.0, 1.0001, 1.004, 0.0]])), lambda x, s: (x * s).to(x.dtype)
    )


def masked_softmax(m, n):
    x = operand("x", torch.float32, ROW, COLUMN)
    values = randn(m, n)
    values[0], values[1, : n // 2], values[2, n // 2 :] = -math.inf, -math.inf, -math.inf
    form = rows_form("softmax", (x,), [output("out", softmax(load(x)), torch.float32)])
    return Sample(form, (values,), lambda x: x.softmax(-1))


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
    integers,
    norm_into_gated_linear,
    bare_matmul,
]

# Forms that run as two kernels.
PAIRS = {
    "split keys": lambda dtype: dropout_attention(6, 1543, dtype),
    "split keys under a mask": lambda dtype: capped_window_attention(6, 1543, dtype),
    "key ranges": lambda dtype: dataclasses.replace(masked_attention(40, 300, dtype), searches=True),
    "chunks": lambda dtype: relu_chain(33, 45, dtype, width=520),
}
