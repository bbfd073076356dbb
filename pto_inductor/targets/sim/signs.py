"""Warns where an integer result depends on the revision of the language, which it does only below zero."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace

from pto_inductor.ir import revisions
from pto_inductor.ir.nodes import (
    Apply,
    Assign,
    Body,
    Const,
    For,
    Scalar,
    Statement,
    Var,
    VectorFunction,
    walk,
)
from pto_inductor.ir.rewrite import assigned_by, rewrite, with_scalars
from pto_inductor.ir.scalars import DIVISIONS

_KEEP_UNSIGNED = ("+", "-", "*", "&", "|", "^", "<<", ">>", "neg", "~", "watch_sign", *DIVISIONS)
_READ_THE_SIGN = ("<", "<=", ">", ">=", ">>", *DIVISIONS)


def watch_signs(body: Body) -> Body:
    """`body`, with `watch_` operators wherever a negative value would matter."""
    writes = Counter(variable for statement in walk(body) for variable in assigned_by(statement))
    in_vector_functions = {
        variable
        for function in walk(body)
        if isinstance(function, VectorFunction)
        for statement in walk(function.body)
        for variable in assigned_by(statement)
    }
    unsigned: set[Var] = set()  # in the snapshot: the loop counters, and what is computed from them

    def is_unsigned(value: Scalar) -> bool:
        if isinstance(value, Apply):
            keeps = value.op in _KEEP_UNSIGNED and not value.dtype.is_float
            return keeps and any(map(is_unsigned, value.args))
        return value in unsigned

    for statement in walk(body):
        for variable in assigned_by(statement):
            stored = isinstance(statement, Assign) and writes[variable] == 1 and is_unsigned(statement.value)
            if (stored or isinstance(statement, For)) and variable not in in_vector_functions:
                unsigned.add(variable)

    def watched(value: Scalar) -> Scalar:
        if not isinstance(value, Apply):
            return value
        to_float = value.op == "cast" and value.dtype.is_float
        if (value.op in _READ_THE_SIGN or to_float) and any(map(is_unsigned, value.args)):
            return replace(value, args=tuple(map(_watch_sign, value.args)))
        if value.op in DIVISIONS and not value.dtype.is_float:
            return replace(value, op=f"watch_{value.op}")
        return value

    def change(statement: Statement) -> Body:
        statement = with_scalars(statement, watched)
        if isinstance(statement, For):
            statement = replace(
                statement, start=_watch_sign(statement.start), stop=_watch_sign(statement.stop)
            )
        return (statement,)

    return rewrite(body, change, enter_vector_functions=False)


def _watch_sign(value: Scalar) -> Scalar:
    if isinstance(value, Const) and 0 <= value.value < 2**63:
        return value
    return Apply("watch_sign", (value,), value.dtype)


def _warn(text: str) -> None:
    """Two calls up is the generated code, whose globals hold the kernel's line for each of its own."""
    frame = sys._getframe(2)
    span = frame.f_globals["spans"][frame.f_lineno - 1]
    if span not in (warned := frame.f_globals["warned"]):
        warned.add(span)
        revisions.warn(f"this result depends on the revision of PyPTO: {text}", span)


def watch_sign(value: int) -> int:
    if not 0 <= value < 2**63:
        signed = value - 2**64 * (value > 0)
        _warn(f"{signed} meets a loop counter, which is signed in later PyPTO and unsigned in the snapshot")
    return value


def watch_division(left: int, right: int) -> tuple[int, int]:
    if right and (left < 0) != (right < 0) and left % right:
        _warn(f"later PyPTO rounds {left} / {right} down, and the snapshot towards zero")
    return left, right
