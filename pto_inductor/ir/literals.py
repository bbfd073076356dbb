"""Float constants, as a revision that prints only some of their decimals reads them."""

from __future__ import annotations

import math

import numpy as np

from pto_inductor.errors import KernelError, Span
from pto_inductor.ir import revisions
from pto_inductor.ir.nodes import Body, Const, Op, Scalar, Statement
from pto_inductor.ir.rewrite import rewrite, with_scalars

_HINT = "pass the value as a pl.DT_FP32 argument of the kernel"


def round_literals(body: Body, revision: revisions.Revision, tolerance: float = 1e-3) -> Body:
    """Warns of each constant that changes by more than `tolerance` of its value."""
    if revision.literal_decimals is None:
        return body

    def rounded(value: Scalar, span: Span) -> Scalar:
        if not isinstance(value, Const) or not value.dtype.is_float:
            return value
        if not math.isfinite(value.value):
            raise KernelError(f"{revision.title} cannot print the constant {value.value}", span, _HINT)
        if abs(value.value) >= 2**24:  # it has no decimals in fp32
            return value
        printed = round(value.value, revision.literal_decimals)
        held, meant = np.float32(printed), np.float32(value.value)
        if abs(held - meant) > tolerance * abs(meant):
            revisions.warn(f"{revision.title} rounds the constant {value.value} to {printed}: {_HINT}", span)
        return Const(printed, value.dtype)

    def change(statement: Statement) -> Body:
        if isinstance(statement, Op) and "scale" in statement.operands:
            return (statement,)  # the vendor passes a scale's bits, so all of its digits survive
        return (with_scalars(statement, lambda value: rounded(value, statement.span)),)

    return rewrite(body, change)
