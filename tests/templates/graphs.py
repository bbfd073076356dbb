"""Graphs for the kinds of kernel that only the recognisers, or large sizes, bring about."""

import functools

import torch
import torch.nn.functional as F

import pto_inductor
from tests.graphs import test_integers, test_quantised, test_serving
from tests.graphs.harness import compiled


def tensor(*shape, dtype=torch.bfloat16, trained=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def integers(*pairs):
    functions = test_integers.arithmetic, test_integers.division, test_integers.casts
    return [function(a, b) for a, b in pairs for function in functions]


def positions(x):
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x + (3 * columns + rows[:, None] * x.shape[1]) % 7


def truth_values(a, b, x):
    return (a & ~b) ^ (x > 0), a | x.isnan(), x.amax(-1) < 0


def whole_numbers_and_functions(x):
    steps = x.floor() + x.ceil() + x.round() + x.trunc()
    return steps, x.long(), x.to(torch.int8), x.exp2() + x.log2() + x.clamp(-1e-7, 1e12).abs().sqrt()


def loss(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight), labels)


def loss_inputs(hidden):
    return [*(tensor(rows, hidden, trained=True) for rows in (300, 1000)), tensor(300, dtype=torch.int64)]


def after_a_cache(q, seen):
    positions = torch.arange(q.shape[2], device=q.device)
    return F.scaled_dot_product_attention(q, q, q, positions <= positions[:, None] + seen)


def on_meta(tensors):
    return [each.to("meta") for each in tensors]


def packed(query, ends):
    document = torch.bucketize(torch.arange(query.shape[2], device=query.device), ends, right=True)
    return F.scaled_dot_product_attention(query, query, query, document[:, None] == document)


def by_positions(query, keys, positions):
    live = torch.arange(keys.shape[2], device=keys.device) <= positions[:, None]
    return F.scaled_dot_product_attention(query, *[keys.to(query.dtype)] * 2, live)


def route(logits):
    shares, chosen = logits.softmax(-1).topk(3)
    return shares / shares.sum(-1, True), chosen


def gathered_experts(x, order, weights, ends):
    return F.grouped_mm(x[order], weights, offs=ends).relu()


def cache_in_fp8(cache, slots, table, positions):
    cache[slots] = (table[positions] * 2).to(cache.dtype)


def integer(*shape):
    return tensor(*shape, dtype=torch.int64)


FP8, ENDS = test_quantised.FP8, tensor(4, dtype=torch.int32)
# Each has its function, its inputs, and a text that shows it to be of its kind.
GRAPHS = {
    "integers": (integers, [[tensor(5, 70, dtype=each)] * 2 for each in test_integers.WIDTHS], "vf.xor"),
    "positions": (positions, [tensor(50, 70)], "vf.arange"),
    "truth values": (truth_values, [*(tensor(5, 70, dtype=torch.bool) for _ in "ab"), tensor(5, 70)], "bool"),
    "whole numbers": (whole_numbers_and_functions, [tensor(5, 70, dtype=torch.float32)], "CAST_FLOOR"),
    "split keys": (F.scaled_dot_product_attention, [tensor(1, 2, n, 64) for n in (1, 4096, 4096)], "merge"),
    "gradient": (
        functools.partial(F.scaled_dot_product_attention, is_causal=True),
        [tensor(1, 2, 300, 64, trained=True) for _ in "qkv"],
        "attention_gradient",
    ),
    "loss": (loss, loss_inputs(128), "@pl.pipeline.stage"),
    "chunked loss": (loss, loss_inputs(1024), "matmul_of_chunk"),
    "matmul summed over rows": (lambda x, w: (x @ w).sum(0), [tensor(300, 70), tensor(70, 500)], "pl.matmul"),
    "split depth": (lambda x, w: (x @ w).relu(), [tensor(20, 4096), tensor(4096, 70)], "depth_start"),
    "stored product": (lambda x, w: (x @ w).softmax(-1), [tensor(20, 70), tensor(70, 9000)], "between_0"),
    "split row": (lambda x: F.layer_norm(x, x.shape[1:]), [tensor(2, 2**20)], "moments_0_count"),
    "columns": (lambda x: (x.max(0), x.cumsum(0)), [tensor(300, 5000)], "running_0 = vf.add"),
    "two reduced axes": (lambda x: F.batch_norm(x, None, None, training=True), [tensor(4, 6, 900)], "merge"),
    "offset": (after_a_cache, [tensor(1, 2, 300, 64), tensor(1, dtype=torch.int64)], "offsets_hold"),
    "pages": (test_serving.by_brackets, on_meta(test_serving.paged()), "GRANULE"),
    "narrow cache": (
        by_positions,
        [tensor(1, 2, 3, 64), tensor(1, 2, 300, 64, dtype=FP8), integer(3)],
        "_most",
    ),
    "indexed store": (
        cache_in_fp8,
        [tensor(9, 64, dtype=FP8), integer(70), tensor(9, 64), integer(70)],
        "_wanted",
    ),
    "documents": (packed, [tensor(1, 2, 300, 64, trained=True), integer(3)], "unmasked_end"),
    "experts": (gathered_experts, [tensor(9, 64), integer(40), tensor(4, 64, 48), ENDS], "prepare"),
    "experts' gradient": (
        lambda x, weights, ends: F.grouped_mm(x, weights, offs=ends),
        [tensor(40, 64, trained=True), tensor(4, 64, 48, trained=True), ENDS],
        "member_count",
    ),
    "router": (route, [tensor(5, 60, dtype=torch.float32)], "softmax_topk"),
    "many routers": (route, [tensor(600, 60, dtype=torch.float32)], "softmax_topk"),
    "int4": (
        test_quantised.int4,
        [tensor(5, 384), tensor(70, 192, dtype=torch.uint8), tensor(70, 12)],
        "woven",
    ),
    "int8": (
        lambda x, weight: torch._int_mm(test_quantised.to_int8(x)[0], weight),
        [tensor(40, 200), tensor(200, 72, dtype=torch.int8)],
        "CAST_RINT",
    ),
    "MX": (test_quantised.mx_linear, on_meta(test_quantised.microscaled(70, 2368)) * 2, "matmul_mx"),
    "MXFP4": (
        test_quantised.scaled_fp4,
        [*[tensor(128, 64, dtype=torch.uint8)] * 2, *[tensor(512, dtype=test_quantised.E8M0)] * 2],
        "DT_FP4E2M1",
    ),
    "codebook": (
        test_quantised.fp4_weights,
        [tensor(5, 160), *on_meta(test_quantised.fp4(75, 160)), tensor(16)],
        "vf.gather",
    ),
    "scales by token": (
        test_quantised.scaled_by_token,
        on_meta(test_quantised.int8_pages()),
        "CastLayout.ONE",
    ),
}
SPLITS = {"split depth": "depth", "stored product": "product", "matmul summed over rows": "none"}
SPLITS |= dict.fromkeys(("loss", "chunked loss"), "none")  # or the library takes these small matmuls


@functools.cache
def sources(name):
    function, inputs, sign = GRAPHS[name]
    torch.compiler.reset()
    with pto_inductor.explain() as report:
        result = compiled(lambda *args: function(*args), split=SPLITS.get(name, "auto"))(*inputs)
        if torch.is_tensor(result) and result.requires_grad:
            result.backward(torch.empty_like(result))
    found = list(dict.fromkeys(kernel.source for kernel in report.kernels))
    assert any(sign in source for source in found), (name, [kernel.name for kernel in report.kernels])
    return found
