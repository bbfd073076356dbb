"""Factors of matmuls that the vector cores make from tensors, a tile at a time, such as widened weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pto_inductor import chip
from pto_inductor.lowering.dtypes import FP8S, KERNEL_FLOATS, POWER_OF_TWO, holds_all
from pto_inductor.lowering.expr import Expr, find, rewrite
from pto_inductor.lowering.indexing import Index
from pto_inductor.lowering.sizes import Size, quotient
from pto_inductor.lowering.values import Value
from pto_inductor.scheduler.form import Axis, Operand


@dataclass(frozen=True)
class Made:
    """It stands where a factor's `Elements` would."""

    formula: Expr

    @property
    def main(self) -> Expr:
        """The load that varies along the most loops."""
        return max(
            find([self.formula], "load"),
            key=lambda node: (len(node.detail.index.loops), -node.dtype.itemsize),
        )

    @property
    def index(self) -> Index:
        return self.main.detail.index

    @property
    def value(self) -> Value:
        return self.main.detail.value


def with_made_factors(roots: Sequence[Expr]) -> list[Expr]:
    def loaded(factor: Expr) -> Expr:
        is_made = factor.op != "load" and not find([factor], "contract")
        return Expr("load", factor.dtype, detail=Made(factor)) if is_made else factor

    return rewrite(
        roots, lambda node: node.with_args(map(loaded, node.args)) if node.op == "contract" else node
    )


def narrowest_type(factor: Expr) -> torch.dtype:
    """The one that the program rounds a factor to, behind any casts that only widen it."""
    while (
        factor.op == "cast"
        and factor.args[0].dtype in KERNEL_FLOATS
        and holds_all(factor.dtype, factor.args[0].dtype)
    ):
        (factor,) = factor.args
    return factor.dtype


def microscaled(factor: Expr, depth: Axis, length: Size) -> tuple[Operand, Operand] | None:
    """The codes and the scales of a factor that is fp8 times a power of two for each 32 along the depth."""
    made = factor.detail.made_of if factor.op == "load" else None
    if made is None or made.dtype == torch.float16 or quotient(length, 2 * chip.MX_GROUP) is None:
        return None
    product = _before_casts(made)
    terms = sorted(map(_before_casts, product.args), key=lambda each: each.dtype == POWER_OF_TWO)
    if product.op != "mul" or any(each.op != "load" for each in terms):
        return None
    codes, scales = (each.detail for each in terms)
    is_plain = (
        codes.dtype in FP8S
        and not codes.grains
        and codes.dims[-2:] == scales.dims[-2:]
        and all(codes.dims[-2:])
    )
    is_mx = (
        scales.dtype == POWER_OF_TWO and scales.grains == ((depth, chip.MX_GROUP),) and scales.dense == depth
    )
    by_lines = any(any(table.dims[-2:]) for each in (codes, scales) for table in each.tables)
    return (codes, scales) if is_plain and is_mx and not by_lines else None


def _before_casts(value: Expr) -> Expr:
    while value.op == "cast" and value.dtype in (torch.float32, torch.bfloat16):
        (value,) = value.args
    return value
