"""Names a kernel for what it does, such as `rms_norm` or `matmul_gelu`."""

from __future__ import annotations

from pto_inductor.lowering.expr import Expr, find, uncast
from pto_inductor.lowering.nodes import op_name
from pto_inductor.lowering.values import (
    Concat,
    Gather,
    GroupedMatmul,
    Matmul,
    Pick,
    Pointwise,
    Rank,
    Reduce,
    Scan,
    Store,
    Value,
    is_copy,
)
from pto_inductor.scheduler.form.patterns import softmax_weight
from pto_inductor.scheduler.recognition.region import CASTS, Region

_TOO_PLAIN = frozenset({"add", "sub", "mul", "div", "neg", "pow", "where", "addmm", "baddbmm"})
_CONSTANTS = ("scalar_tensor", "full", "zeros", "ones")


def name_of(region: Region, values: list[Expr]) -> str:
    computed = [
        each
        for each in region.ordered(Value)
        if isinstance(each, Pointwise | Reduce | Scan | Rank) and not is_copy(each) and each not in region.fed
    ]
    floats = [each for each in computed if each.dtype.is_floating_point] or computed
    ops = [
        op for op in dict.fromkeys(op_name(each.origin) for each in floats) if op not in CASTS + _CONSTANTS
    ]
    telling = [op for op in ops if op not in _TOO_PLAIN] or ops
    words = ["bias" if op.endswith("mm") else _plain(op) for op in telling[-2:]]
    words = [word for word in words if f"{word}_backward" not in words]
    pattern = _pattern(region, values, ops)
    if pattern and not any(pattern in word or word.endswith("_norm") for word in words):
        words = [pattern]
    words += ["topk"] * bool(region.ordered(Rank) and "topk" not in words)
    if region.ordered(Matmul):
        words.insert(0, "grouped_matmul" if region.ordered(GroupedMatmul) else "matmul")
    elif region.ordered(Gather) and not words:
        words = ["gather"]
    return "_".join(words + ["store"] * bool(region.ordered(Store))) or "cast"


def _plain(op: str) -> str:
    return op.strip("_").removeprefix("native_").partition("_legit")[0]


def _pattern(region: Region, values: list[Expr], ops: list[str]) -> str | None:
    """What several plain ops spell together."""
    if any(softmax_weight(each.args[0], each.detail) is each.args[0] for each in find(values, "sum")):
        return "cross_entropy" if region.ordered(Pick) else None if "logsumexp" in ops else "softmax"
    results = set(map(uncast, values))  # a standard deviation normalises nothing
    for root in (*find(values, "rsqrt"), *(each for each in find(values, "sqrt") if each not in results)):
        for term in (each.args[0] for each in find([root], "sum")):
            term = term.args[0] if term.op == "add" else term  # of two halves
            if term.op == "mul" and term.args[0] is term.args[1] and find([root], "size"):
                return "layer_norm" if find([term], "sum") else "rms_norm"
    return (
        "rotary" if not region.fed and region.ordered(Concat) and {"mul"} < set(ops) <= _TOO_PLAIN else None
    )
