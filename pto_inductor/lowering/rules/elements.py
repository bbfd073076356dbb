"""Rules for views, constants, pointwise ops and matmuls."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pto_inductor.lowering import Refusal, formulas, promotion
from pto_inductor.lowering.dtypes import INTEGERS, KERNEL_TYPES, overflows
from pto_inductor.lowering.pointwise import converted_to, pointwise
from pto_inductor.lowering.rules.table import RULES, Result, rule
from pto_inductor.lowering.sizes import Size, quotient
from pto_inductor.lowering.values import (
    Concat,
    Iota,
    Value,
    expand,
    matmul,
    permute,
    reindex,
    reshape,
)

# Views.


@rule("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach")
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    if out.dtype != x.dtype:
        raise Refusal("it reads a tensor's bytes as another type")
    return reshape(x, out.shape)


@rule("permute")
def _permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return permute(x, dims)


@rule("t", "transpose")
def _transpose(out: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


@rule("expand")
def _expand(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return expand(x, out.shape)


def _part(out: Result, x: Value, dim: int, step: Size = 1) -> Value:
    """A slice or a selection. Its place in memory gives its start, with ATen's clamping already done."""
    dim %= len(x.shape)
    start = quotient(out.offset, x.strides[dim]) if out.offset != 0 else 0
    if start is None:
        raise Refusal("the start of its slice is not known")
    dropped = len(x.shape) - len(out.shape)
    reads: list[tuple[int | None, Size, Size]] = [
        (d - dropped * (d > dim), 1, 0) for d in range(len(x.shape))
    ]
    reads[dim] = (None if dropped else dim, step, start)
    return reindex(x, out.shape, reads)


@rule("slice", "select")
def _slice(out: Result, x: Value, dim: int = 0, start: Size = 0, end: Size = None, step: Size = 1) -> Value:
    return _part(out, x, dim, step)


@rule("split", "split_with_sizes")
def _split(outs: Sequence[Result], x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    return [_part(out, x, dim) for out in outs]


@rule("unbind")
def _unbind(outs: Sequence[Result], x: Value, dim: int = 0) -> list[Value]:
    return [_part(out, x, dim) for out in outs]


# Copies, constants and index arithmetic.


@rule("clone", "_to_copy", "convert_element_type", "lift_fresh_copy")
def _copy(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return converted_to(x, out.dtype)


@rule("scalar_tensor")
def constant(out: Result, fill: Any, **_: Any) -> Value:
    if isinstance(fill, complex) or (isinstance(fill, int | float) and overflows(fill, out.dtype)):
        raise Refusal(f"{fill} does not fit {out.dtype}")
    return pointwise(lambda element: element, fill, dtype=out.dtype, shape=out.shape)


@rule("full")
def _full(out: Result, shape: Any, fill: Any, **_: Any) -> Value:
    return constant(out, fill)


RULES["zeros"] = functools.partial(_full, fill=0)
RULES["ones"] = functools.partial(_full, fill=1)


def _iota(size: Size) -> Value:
    return Iota((size,), torch.int64, ())


def _is_whole(number: Size) -> bool:
    if isinstance(number, float):
        return number.is_integer() and not overflows(number, torch.int32)
    return isinstance(number, int) or bool(number.is_integer)


@rule("arange")
def _arange(out: Result, first: Size, end: Size = None, step: Size = 1, **_: Any) -> Value:
    start = 0 if end is None else first
    if not all(map(_is_whole, (start, step))):
        raise Refusal("a range is fused only where its start and step are whole")
    if out.dtype.itemsize < 4:
        raise Refusal(f"a range in {out.dtype} is not exact")
    positions = _iota(out.shape[0])
    return pointwise(lambda i, a, b: i * b + a, positions, start, step, dtype=out.dtype, common=torch.int64)


def _triangle(keeps: Callable[..., Any], out: Result, x: Value, diagonal: Size = 0) -> Value:
    rows, columns = x.shape[-2:]
    limit = pointwise(operator.add, reshape(_iota(rows), (rows, 1)), diagonal, dtype=torch.int64)
    kept = pointwise(keeps, _iota(columns), limit, dtype=torch.bool, common=torch.int64)
    if out.dtype == torch.bool:
        return pointwise(operator.and_, kept, x, dtype=out.dtype)
    return pointwise(formulas.formula_of("where", out.dtype), kept, x, 0, dtype=out.dtype)


RULES["tril"] = functools.partial(_triangle, formulas.le)
RULES["triu"] = functools.partial(_triangle, formulas.ge)


@rule("repeat")
def _repeat(out: Result, x: Value, counts: Sequence[Size]) -> Value:
    sizes = (1,) * (len(counts) - len(x.shape)) + x.shape
    spaced = reshape(x, [each for size in sizes for each in (1, size)])
    repeated = expand(spaced, [each for pair in zip(counts, sizes, strict=True) for each in pair])
    return _copy(out, reshape(repeated, out.shape))


@rule("cat")
def _cat(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    if len(parts) == 1:
        return _copy(out, parts[0])
    if out.dtype not in KERNEL_TYPES:
        raise Refusal(f"generated kernels do not compute in {out.dtype}")
    if len(parts) > 2 or parts[0].shape != parts[1].shape:
        raise Refusal("a concatenation is fused only where it joins two equal halves")
    alike = tuple(each if each.dtype == out.dtype else _copy(out, each) for each in parts)
    return Concat(out.shape, out.dtype, alike, dim % len(out.shape))


@rule("stack")
def _stack(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(out.shape)
    parts = [reshape(each, (*each.shape[:dim], 1, *each.shape[dim:])) for each in parts]
    # The codes of a packed word are joined two by two.
    while len(parts) in (4, 8) and dim and out.dtype in INTEGERS:
        shape = (*out.shape[:dim], 2 * parts[0].shape[dim], *out.shape[dim + 1 :])
        pair = dataclasses.replace(out, shape=shape)
        parts = [_cat(pair, parts[at : at + 2], dim) for at in range(0, len(parts), 2)]
    return _cat(out, parts, dim)


# Pointwise ops.


def pointwise_op(name: str, out: Result, *args: Any, **kwargs: Any) -> Value:
    common = promotion.common_type(name, out.dtype, args)
    formula = formulas.formula_of(name, common)
    promotion.require_numbers_in_range(name, common, args, kwargs)
    unrounded = promotion.unrounded_operands(name, args, kwargs)
    return pointwise(
        formula, *args, dtype=out.dtype, common=common, unrounded=unrounded, shape=out.shape, **kwargs
    )


for _name in formulas.NAMES:
    RULES[_name] = functools.partial(pointwise_op, _name)


# Matmuls.


@rule("mm", "bmm")
def _matmul(out: Result, left: Value, right: Value, out_dtype: torch.dtype | None = None) -> Value:
    if out_dtype is not None:
        raise Refusal("a matmul with `out_dtype` is not fused")
    return matmul(left, right, out.dtype)


@rule("mv")
def _matrix_times_vector(out: Result, matrix: Value, vector: Value) -> Value:
    return reshape(matmul(reshape(vector, (1, *vector.shape)), permute(matrix, (1, 0)), out.dtype), out.shape)


@rule("addmm", "baddbmm")
def _add_matmul(out: Result, bias: Value, *factors: Any, beta: Any = 1, alpha: Any = 1) -> Value:
    result = _matmul(dataclasses.replace(out, dtype=torch.float32), *factors)
    if bias.dtype != result.source.dtype:
        raise Refusal(f"it adds {bias.dtype} to a product in {result.source.dtype}")
    if alpha == 0:
        raise Refusal("with alpha=0, ATen does not multiply at all")
    if beta == 0:  # the addend is not read, so its NaNs do not spread
        return pointwise(operator.mul, result, alpha)
    return pointwise(lambda p, b, alpha, beta: p * alpha + b * beta, result, bias, alpha, beta)
