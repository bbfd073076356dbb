"""Factors of matmuls that the vector cores make from tensors, a tile at a time, such as widened weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pto_inductor.lowering.dtypes import KERNEL_FLOATS, holds_all
from pto_inductor.lowering.expr import Expr, find, rewrite
from pto_inductor.lowering.indexing import Index
from pto_inductor.lowering.values import Value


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
