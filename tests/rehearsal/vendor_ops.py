"""The composite ATen ops for which torch_npu has kernels, at its keys, and its own ops that they call.

The lists follow `npu_native_functions_by_codegen.yaml` of torch_npu 2.13.0. Its generator puts a composite op
at the autograd key too, unless the op has a derivative of its own or is `isclose` or `isfinite`.
"""

import functools
import math

import numpy
import torch
import torch.nn.functional as F

from tests.rehearsal import device

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
WHOLE = ("matmul", "matmul_backward", "silu_backward", "mish_backward", "isclose", "isfinite")
AT_BOTH_KEYS = (
    *("contiguous", "log_sigmoid", "one_hot", "where", "argsort", "argsort.stable"),
    *("repeat_interleave.self_int", "_weight_norm"),
)
_aten, _npu = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "DEF")


def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _kernel(op, function=None):
    return lambda *args, **kwargs: device.run(op, args, kwargs, function)


def _at_both_keys(name, function):
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _aten.impl(name, function, key)


def _define(schema, function, fake):
    name = _npu.define(schema)
    _npu.impl(name, _kernel(getattr(torch.ops.npu, name).default, function), "PrivateUse1")
    _npu.impl(name, fake, "Meta")
    return f"npu::{name}"


def _with_gradient(function, inputs, gradient):
    """`function`'s gradients. A kernel runs below autograd, so that is turned on again."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set().remove(keys.AutogradFunctionality)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        leaves = [each.detach().clone().requires_grad_() for each in inputs]
        return tuple(each.contiguous() for each in torch.autograd.grad(function(*leaves), leaves, gradient))


def _matmul_backward(gradient, left, right, wanted):
    return _with_gradient(torch.matmul, (left, right), gradient)


for _name in WHOLE:
    _aten.impl(_name, _kernel(_op(_name), {"matmul_backward": _matmul_backward}.get(_name)), "PrivateUse1")
_aten.impl("matmul_backward", lambda _, a, b, wanted: (a.new_empty(a.shape), b.new_empty(b.shape)), "Meta")
for _name in AT_BOTH_KEYS:
    _at_both_keys(_name, functools.partial(_op(_name)._op_dk, COMPOSITE))


# `softmax(dtype=...)` casts with an op of the vendor's. Two losses have derivatives of the vendor's.

torch.library.register_autograd(
    _define(
        "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
        lambda x, dtype: x.to(dtype, copy=True),
        lambda x, dtype: x.new_empty(x.shape, dtype=dtype),
    ),
    lambda context, gradient: (torch.ops.npu._npu_dtype_cast(gradient, context.dtype), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "dtype", inputs[0].dtype),
)


def _softmax(x, dim, dtype=None):
    return aten._softmax(
        x if dtype in (None, x.dtype) else torch.ops.npu._npu_dtype_cast(x, dtype), dim, False
    )


_at_both_keys("softmax.int", _softmax)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context, op, rest, kwargs, x, target):
        context.loss = lambda x, target: op._op_dk(COMPOSITE, x, target, *rest, **kwargs)
        context.save_for_backward(x, target)
        return op(x, target, *rest, **kwargs)

    @staticmethod
    def backward(context, gradient):
        return None, None, None, *_with_gradient(context.loss, context.saved_tensors, gradient)


def _loss(op, x, target, *rest, **kwargs):
    if torch.is_grad_enabled() and (x.requires_grad or target.requires_grad):
        return _Loss.apply(op, rest, kwargs, x, target)
    with torch._C._AutoDispatchBelowAutograd():
        return op(x, target, *rest, **kwargs)


for _name in ("l1_loss", "kl_div"):
    _aten.impl(_name, _kernel(_op(_name)), "PrivateUse1")
    _aten.impl(_name, functools.partial(_loss, _op(_name)), "AutogradPrivateUse1")


# Dropout packs its mask in bits, though tracing is told that it has the input's shape.


def _dropout(x, p, train):
    out, kept = aten.native_dropout(x, p, train)
    return out, torch.from_numpy(numpy.packbits(kept.numpy()))


def _dropout_backward(gradient, bits, scale):
    kept = torch.from_numpy(numpy.unpackbits(bits.numpy(), count=gradient.numel()))
    return gradient * kept.view(gradient.shape) * scale


for _name, _function in ("native_dropout", _dropout), ("native_dropout_backward", _dropout_backward):
    _aten.impl(_name, _kernel(_op(_name), _function), "PrivateUse1")


# SDPA, which calls the vendor's flash attention. Only that op's leading parameters are here. Its dropout's
# seed reaches the backward pass as a plain integer, which tracing takes for a constant.

UNLIMITED, CAUSAL, TRIANGLE = 2**31 - 1, 2, 2048


def _attend(query, key, value, dropped, scale, keep_prob, sparse_mode, seed):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.float().mT * scale
    if sparse_mode == CAUSAL:
        dropped = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    scores = scores if dropped is None else scores.masked_fill(dropped, -math.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) < keep_prob
    return (torch._safe_softmax(scores, -1) * kept / keep_prob @ value.float()).to(query.dtype).contiguous()


def _flash(query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, *rest):
    scale, keep_prob, *_, sparse_mode = (*rest, *_LATER_DEFAULTS[len(rest) :])
    assert input_layout == "BNSD"
    seed = int(torch.randint(2**31, ())) if keep_prob < 1 else 0
    return _attend(query, key, value, atten_mask, scale, keep_prob, sparse_mode, seed), *_statistics(
        query, seed
    )


def _statistics(query, seed=0):
    rows = [query.new_zeros((*query.shape[:3], 8), dtype=torch.float32) for _ in range(2)]
    return *rows, query.new_empty(0), seed, 0, 0


_LATER_DEFAULTS = (1.0, 1.0, UNLIMITED, UNLIMITED, 0, None, None, None, 0)
_define(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, Tensor? atten_mask, "
    "float scale, float keep_prob, int sparse_mode, int seed) -> (Tensor, Tensor, Tensor)",
    lambda q, k, v, dy, *rest: _with_gradient(lambda *qkv: _attend(*qkv, *rest), (q, k, v), dy),
    lambda *args: tuple(each.new_empty(each.shape) for each in args[:3]),
)


def _save_for_flash(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3], inputs[7])
    ctx.rest = inputs[8], inputs[9], inputs[16], output[4]


def _flash_backward(context, gradient, *unused):
    query, key, value, mask = context.saved_tensors
    gradients = torch.ops.npu.npu_fusion_attention_grad(query, key, value, gradient, mask, *context.rest)
    return *gradients, *[None] * 14


torch.library.register_autograd(
    _define(
        "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
        "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
        f"float keep_prob=1., int pre_tockens={UNLIMITED}, int next_tockens={UNLIMITED}, "
        "int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, "
        "int sparse_mode=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
        _flash,
        lambda q, k, v, *rest: (q.new_empty((*q.shape[:3], v.shape[3])), *_statistics(q)),
    ),
    _flash_backward,
    setup_context=_save_for_flash,
)


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Unlike the vendor's, this flash attention takes heads of any width."""
    has_bias = attn_mask is not None and attn_mask.dtype is not torch.bool
    if query.dim() != 4 or has_bias:
        if attn_mask is not None and not has_bias:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    dropped = None if attn_mask is None else ~attn_mask
    if is_causal:
        dropped = query.new_ones((TRIANGLE, TRIANGLE), dtype=torch.bool).triu(1)
    return torch.ops.npu.npu_fusion_attention(
        *(query, key, value, int(query.shape[1]), "BNSD"),
        atten_mask=dropped,
        scale=int(query.shape[-1]) ** -0.5 if scale is None else scale,
        keep_prob=1 - dropout_p,
        sparse_mode=CAUSAL if is_causal else 0,
    )[0]


_at_both_keys("scaled_dot_product_attention", _sdpa)


# Small fused ops that models call by name. Schemas and derivatives follow op-plugin's
# `op_plugin_functions.yaml` and `derivatives.yaml`, where `npu_add_rms_norm` has none. Their results are
# contiguous, though tracing is told that they are laid out like the input.


def _rms_norm(x, gamma, epsilon=1e-6):
    rows = x.double().flatten(-gamma.dim())
    rstd = (torch.linalg.vecdot(rows, rows) / gamma.numel() + epsilon).pow(-0.5)
    y = F.rms_norm(x.double(), gamma.shape, gamma.double(), epsilon)
    return y.to(x.dtype).contiguous(), rstd.float().reshape(_statistic_shape(x, gamma)).contiguous()


def _statistic_shape(x, gamma):
    return (*x.shape[: x.dim() - gamma.dim()], *[1] * gamma.dim())


def _traced_rms_norm(x, gamma, epsilon=1e-6):
    return torch.empty_like(x), x.new_empty(_statistic_shape(x, gamma), dtype=torch.float32)


def _swiglu(x, dim=-1):
    gate = x.double().narrow(dim, 0, x.shape[dim] // 2)
    return (gate * F.glu(x.double().roll(x.shape[dim] // 2, dim), dim)).to(x.dtype).contiguous()


def _traced_swiglu(x, dim=-1):
    return x.new_empty([size // 2 if at == dim % x.dim() else size for at, size in enumerate(x.shape)])


def _rotary_mul(x, cos, sin, rotary_mode="half", rotate=None):
    if rotate is None:
        half, quarter_turn = torch.eye(x.shape[-1] // 2), torch.tensor([[0.0, 1], [-1, 0]])
        rotate = torch.kron(*{"half": (quarter_turn, half), "interleave": (half, quarter_turn)}[rotary_mode])
    cos, sin = (each.to(x.dtype).double() for each in (cos, sin))
    return (x.double() * cos + x.double() @ rotate.double() * sin).to(x.dtype).contiguous()


def _define_with_gradient(schema, function, fake, tensors):
    """The op's first result has gradients for its first `tensors` arguments, by an op of its own."""
    name, _, parameters = schema.partition(" -> ")[0].partition("(")

    def gradients(gradient, *inputs):
        def first(*leaves):
            result = function(*leaves, *inputs[tensors:])
            return result[0] if isinstance(result, tuple) else result

        return list(_with_gradient(first, inputs[:tensors], gradient))

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:tensors])
        ctx.rest = inputs[tensors:]
        ctx.mark_non_differentiable(*output[1:] if isinstance(output, tuple) else ())

    def backward(context, gradient, *unused):
        op = getattr(torch.ops.npu, f"{name}_backward")
        return *op(gradient, *context.saved_tensors, *context.rest), *[None] * len(context.rest)

    _define(
        f"{name}_backward(Tensor grad, {parameters} -> Tensor[]",
        gradients,
        lambda gradient, *inputs: [each.new_empty(each.shape) for each in inputs[:tensors]],
    )
    torch.library.register_autograd(_define(schema, function, fake), backward, setup_context=save)


_define_with_gradient(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    _rms_norm,
    _traced_rms_norm,
    tensors=2,
)
_define_with_gradient("npu_swiglu(Tensor self, int dim=-1) -> Tensor", _swiglu, _traced_swiglu, tensors=1)
_define_with_gradient(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None)"
    " -> Tensor",
    _rotary_mul,
    lambda x, *rest: torch.empty_like(x),
    tensors=3,
)
_define(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    lambda x1, x2, *rest: (*_rms_norm(x1 + x2, *rest), (x1 + x2).contiguous()),
    lambda x1, x2, *rest: (*_traced_rms_norm(x1, *rest), torch.empty_like(x1)),
)
_define("fast_gelu(Tensor self) -> Tensor", lambda x: x * torch.sigmoid(1.702 * x), torch.empty_like)
