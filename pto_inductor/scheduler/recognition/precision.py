"""The one pass that trades eager's exact bits for speed.

It drops 16-bit roundings between ops, turns division into multiplication, and moves a factor's scale behind
its matmul. Each changes a value by about an ulp, so all three keep one rule: **never where the difference
could be seen**, which is

- ahead of a step: a `floor` or its like, a comparison, or a cast to an integer or to fp8;
- at a cast that the user wrote, if a wider result depends on it;
- where a second reader gets the same value from memory.

A step sees back as far as the nearest matmul, whose sum is in another order than eager's anyway.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import torch

from pto_inductor.lowering.dtypes import FP8S, KERNEL_FLOATS, converted
from pto_inductor.lowering.expr import (
    COMPARISONS,
    WHOLE_NUMBERS,
    Expr,
    apply,
    cast,
    const,
    contract,
    find,
    postorder,
    simplify,
    uncast,
    widened,
)
from pto_inductor.lowering.indexing import Loop
from pto_inductor.lowering.nodes import op_name
from pto_inductor.lowering.sizes import at_most, product
from pto_inductor.lowering.values import Matmul, Opaque, Pointwise, Value, is_view
from pto_inductor.scheduler.form.patterns import softmax_weight
from pto_inductor.scheduler.recognition.feeds import narrowest_type

_HALVES = frozenset(KERNEL_FLOATS[1:])
_LONGEST_INT8_SUM = 2**17 - 1  # of products, that int32 holds
_STEPS = frozenset(
    {*WHOLE_NUMBERS, *COMPARISONS, "sign", "sgn", "threshold", "heaviside", "frac"}
    | {"floor_divide", "remainder", "fmod", "bucketize", "searchsorted", "histc", "isin"}
    | {"argmax", "argmin", "sort", "topk"}
)
_TESTS_OF_FINITENESS = frozenset({"isnan", "isinf", "isneginf", "isposinf"})
_EXACT_AT_ROUND_NUMBERS = frozenset({"exp", "expm1", "log", "log10", "log1p", "pow"})


def seen_by_steps(values: Sequence[Value]) -> set[Value]:
    """The steps of a graph, and the values that they see."""
    seen: set[Value] = set()
    for value in reversed(values):
        if _is_step(value) or (value in seen and not isinstance(value, Matmul | Opaque)):
            seen.update((value, *value.sources))
    matmuls = [each for each in seen if isinstance(each, Matmul)]
    return seen.union(*(_divided_by_constant(factor) for each in matmuls for factor in each.sources))


def _divided_by_constant(factor: Value) -> list[Value]:
    """Whole numbers add up exactly in any order, so the quotients that give them must be exact too."""
    while is_view(factor):
        factor = factor.source
    formula = uncast(factor.formula) if isinstance(factor, Pointwise) else None
    return [factor] if formula and formula.op == "div" and formula.args[1].op == "const" else []


def _is_step(value: Value) -> bool:
    if not any(each.dtype.is_floating_point for each in value.sources):
        return False
    node, name = value.origin, op_name(value.origin)
    if name in _TESTS_OF_FINITENESS or any(isinstance(arg, float) and math.isinf(arg) for arg in node.args):
        return False
    to_codes = isinstance(value, Pointwise) and (not value.dtype.is_floating_point or value.dtype in FP8S)
    return name in _STEPS or to_codes or node.kwargs.get("rounding_mode") is not None


def is_approximate(value: Value) -> bool:
    """Whether a kernel may be an ulp off where eager is exact, as `log10(1000)` is."""
    is_candidate = isinstance(value, Pointwise) and op_name(value.origin) in _EXACT_AT_ROUND_NUMBERS
    return is_candidate and bool(find([value.formula], "exp", "log"))  # type: ignore[attr-defined]


def relaxed(
    roots: Sequence[Expr],
    seen: Collection[Expr],
    stored: Collection[Expr],
    is_uniform: Callable[[Expr], bool],
    takes_bytes: bool,
) -> list[Expr]:
    """`seen` values keep all that leads to them. `stored` ones keep their own rounding."""
    exact = set(postorder(seen, lambda node: node.op == "contract"))
    done: dict[Expr, Expr] = {}
    fits: dict[Expr, frozenset[torch.dtype]] = {}  # the 16-bit types that hold a value as it is

    def unrounded(node: Expr) -> Expr:
        """A 16-bit value in fp32, without its rounding where that changes nothing or cannot be seen."""
        if node.op != "cast":
            return widened(done[node])
        (source,) = node.args
        before = unrounded(source) if source.dtype in _HALVES else cast(done[source], torch.float32)
        for each in postorder([before], fits.__contains__):
            if each not in fits:
                fits[each] = _types_that_hold(each, fits)
        is_kept = (node in exact or node in stored) and node.dtype not in fits[before]
        return widened(done[node]) if is_kept else before

    for node in postorder(roots):
        new = simplify(node.with_args(done[arg] for arg in node.args))
        if node.op == "cast" and node.dtype == torch.float32 and node.args[0].dtype in _HALVES:
            new = unrounded(node.args[0])
        elif node.op == "contract" and node.args[0].dtype in KERNEL_FLOATS:
            factors = [unrounded(arg) if arg.dtype in _HALVES else done[arg] for arg in node.args]
            new = (takes_bytes and _in_eight_bits(factors, node.detail)) or _with_scales_behind(
                factors, node, is_uniform
            )
        elif node.dtype == torch.float32:
            new = _without_fused_product(new) if node in exact else _without_division(new)
        done[node] = new
    return [done[root] for root in roots]


def _types_that_hold(node: Expr, known: dict[Expr, frozenset[torch.dtype]]) -> frozenset[torch.dtype]:
    if node.dtype != torch.float32:
        return _HALVES & {node.dtype}
    if node.op == "const":
        return frozenset(
            dtype for dtype in _HALVES if repr(converted(node.detail, dtype)) == repr(node.detail)
        )
    if node.op in ("cast", "where", "maximum", "minimum", "neg", "abs", "max", *WHOLE_NUMBERS):
        return _HALVES.intersection(*(known[arg] for arg in node.args if arg.dtype != torch.bool))
    return frozenset()


def _without_fused_product(node: Expr) -> Expr:
    """A CPU may add a product without rounding it first, but never subtracts one so."""
    if node.op == "add" and any(arg.op == "mul" for arg in node.args):
        return node.args[0] - -node.args[1]
    return node


def _without_division(node: Expr) -> Expr:
    """Division is a quarter as fast. The reciprocal must be in range, as that of a softmax's sum is."""
    if node.op != "div":
        return node
    x, divisor = node.args
    if divisor.op == "const" and 1e-30 < abs(divisor.detail) < 1e30:
        return x * (1 / divisor.detail)
    if divisor.op == "sum" and softmax_weight(divisor.args[0], divisor.detail) is divisor.args[0]:
        return x * (1 / divisor)
    return node


def _with_scales_behind(factors: list[Expr], node: Expr, is_uniform: Callable[[Expr], bool]) -> Expr:
    """A factor that comes from another contraction keeps its scale, and takes the other's type."""
    parts = [
        (each, const(1)) if find([each], "contract") else split_scale(each, is_uniform) for each in factors
    ]
    (left, left_scale), (right, right_scale) = parts
    loaded = [each.dtype for each in (left, right) if each.op == "load" and each.dtype in KERNEL_FLOATS]
    dtype, *_ = loaded or [narrowest_type(each) for each in node.args if not find([each], "contract")]
    return contract(cast(left, dtype), cast(right, dtype), node.detail) * (left_scale * right_scale)


def _in_eight_bits(factors: list[Expr], depth: Sequence[Loop]) -> Expr | None:
    """Of factors that are widened bytes, times scales that the depth shares, the cube takes the bytes."""

    def is_shared(scale: Expr) -> bool:
        leaves = [node for node in postorder([scale]) if not node.args or node.op == "contract"]
        return all(
            node.op == "const" or (node.op == "load" and node.detail.index.loops.isdisjoint(depth))
            for node in leaves
        )

    (left, left_scale), (right, right_scale) = (split_scale(each, is_shared) for each in factors)
    left, right = uncast(left), uncast(right)
    is_exact = left.dtype == right.dtype == torch.int8 and at_most(
        product(loop.size for loop in depth), _LONGEST_INT8_SUM
    )
    if left.op == right.op == "load" and (is_exact or {left.dtype, right.dtype} <= set(FP8S)):
        return cast(contract(left, right, depth), torch.float32) * left_scale * right_scale
    return None


def split_scale(factor: Expr, is_uniform: Callable[[Expr], bool]) -> tuple[Expr, Expr]:
    """A factor without its casts and its scale, and that scale."""
    scale = const(1)
    while factor.op in ("cast", "mul", "div") and factor.args[0].dtype.is_floating_point:
        if factor.op == "cast":
            (factor,) = factor.args
            continue
        left, right = factor.args
        if factor.op == "mul" and is_uniform(left) and not is_uniform(right):
            left, right = right, left
        if not is_uniform(right) or (right.op == "const" and not 0 < abs(right.detail) < math.inf):
            break
        factor, scale = left, apply(factor.op, scale, right)
    return factor, scale
