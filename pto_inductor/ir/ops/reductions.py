"""Ops along one axis of a tile: reductions, and their inverse, the broadcasts.

`dim=0` works along each row, giving or taking an `[R, 1]` column. `dim=1` works down each column.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops import arithmetic
from pto_inductor.ir.ops.arithmetic import Formula
from pto_inductor.ir.ops.common import (
    FLOATS,
    INT8S,
    INT16S,
    INT32S,
    INT64S,
    INTEGERS,
    NUMBERS,
    call,
    composed,
    option,
    output,
    require,
    require_dtype,
    require_one_dtype,
    require_row_major,
    scratch,
    tile,
    tile_type,
)
from pto_inductor.ir.ops.record import OpRecord
from pto_inductor.ir.types import DType, Layout, Pipe

_DIM = option("dim", (0, 1), default=0)
_REDUCE = (output(), tile("src"), scratch())
_BROADCAST = (output(), tile("src"), tile("scalar"))


def _check_vector(op: Op, name: str) -> None:
    type_ = tile_type(op, name)
    if op.record.form.startswith("row"):
        legal = type_.layout is Layout.ND or (type_.layout is Layout.DN and type_.shape[1] == 1)
        require(op, legal, f"`{name}` holds one value per row", "declare it [R, 1] with layout=pl.DN")
    else:
        require_row_major(op, name)


def _check_reduce(op: Op) -> None:
    require_row_major(op, "src")
    _check_vector(op, "out")
    if "arg" in op.record.name:
        require_dtype(op, "out", INT32S)
    else:
        require_one_dtype(op)


def _check_broadcast(op: Op) -> None:
    require_one_dtype(op)
    if "scalar" in op.operands:
        require_row_major(op, "out", "src")
        _check_vector(op, "scalar")
    else:
        require_row_major(op, "out")
        _check_vector(op, "src")


def _folded(formula: Formula) -> Formula:
    ufunc: Any = formula.meaning
    return Formula(ufunc.reduce, formula.cpp)


def _reductions(
    name: str, what: str, formula: Formula, rows: tuple[DType, ...], columns: tuple[DType, ...]
) -> list[OpRecord]:
    return [
        OpRecord(
            f"{axis}_{name}",
            f"The {what} of each {line} of `src`'s valid region.",
            f"{axis}_reduce",
            _REDUCE,
            Pipe.V,
            dtypes,
            formula.meaning,
            check=_check_reduce,
            cpp=formula.cpp,
            exported=False,
        )
        for axis, line, dtypes in (("row", "row", rows), ("col", "column", columns))
    ]


def _broadcasts(name: str, text: str, formula: Formula, dtypes: tuple[DType, ...]) -> list[OpRecord]:
    return [
        OpRecord(
            f"{axis}_expand_{name}",
            f"`out = {text}`, with one value of `scalar` for each {line}.",
            f"{axis}_expand",
            _BROADCAST,
            Pipe.V,
            dtypes,
            formula.meaning,
            check=_check_broadcast,
            cpp=formula.cpp,
            cost="exp" if name in ("div", "expdif") else None,
            exported=False,
        )
        for axis, line in (("row", "row"), ("col", "column"))
    ]


_FORMULAS: dict[str, tuple[str, Formula]] = {
    "add": ("src + scalar", arithmetic.ADD),
    "sub": ("src - scalar", arithmetic.SUB),
    "mul": ("src * scalar", arithmetic.MUL),
    "div": ("src / scalar", arithmetic.DIV),
    "max": ("max(src, scalar)", arithmetic.MAX),
    "min": ("min(src, scalar)", arithmetic.MIN),
}
_EXPDIF = ("exp(src - scalar)", arithmetic.EXP_SUB)
_SUMMABLE = (*FLOATS, DType.INT16, DType.INT32)
_ORDERED = (*INTEGERS, *FLOATS)
_ANY = (*NUMBERS, *INT64S)
_PRIMITIVES = {
    record.name: record
    for record in (
        *_reductions("sum", "sum", _folded(arithmetic.ADD), (*_SUMMABLE, *INT64S), _ANY),
        *_reductions(
            "prod", "product", _folded(arithmetic.MUL), _SUMMABLE, (*FLOATS, DType.BF16, *INT16S, *INT32S)
        ),
        *_reductions("max", "largest value", _folded(arithmetic.MAX), (*_SUMMABLE, *INT8S, *INT64S), _ANY),
        *_reductions("min", "smallest value", _folded(arithmetic.MIN), (*_SUMMABLE, *INT8S, *INT64S), _ANY),
        *_reductions("argmax", "position of the first largest value", Formula(np.argmax), _ORDERED, _ORDERED),
        *_reductions(
            "argmin", "position of the first smallest value", Formula(np.argmin), _ORDERED, _ORDERED
        ),
        *(record for name, how in _FORMULAS.items() for record in _broadcasts(name, *how, _ANY)),
        *_broadcasts("expdif", *_EXPDIF, FLOATS),
        *(
            OpRecord(
                f"{axis}_expand",
                f"Fill each {line} of `out` with that {line}'s value in `src`.",
                f"{axis}_broadcast",
                (output(), tile("src")),
                Pipe.V,
                _ANY,
                check=_check_broadcast,
                exported=False,
            )
            for axis, line in (("row", "row"), ("col", "column"))
        ),
    )
}


def along_dim(name: str) -> Callable[[Op], tuple[Op, ...]]:
    """Expands an op that has a `dim` into `row_<name>` or `col_<name>`."""

    def expand(op: Op) -> tuple[Op, ...]:
        record = _PRIMITIVES[f"{'col' if op.options['dim'] else 'row'}_{name}"]
        return (call(record, op, *(op.operands[param.name] for param in op.record.params[:3])),)

    return expand


_AXES = (
    "`dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."
)
RECORDS = (
    *(
        composed(name, f"{what} over `src`'s valid region. {_AXES}", (*_REDUCE, _DIM), along_dim(name))
        for name, what in (
            ("sum", "Sum, in the tile's own dtype,"),
            ("prod", "Product, in the tile's own dtype,"),
            ("argmax", "Position of the first largest value"),
            ("argmin", "Position of the first smallest value"),
        )
    ),
    *(
        composed(
            f"expand_{name}",
            f"`out = {text}`, broadcasting the vector `scalar`. {_AXES}",
            (*_BROADCAST, _DIM),
            along_dim(f"expand_{name}"),
            dtypes=_PRIMITIVES[f"row_expand_{name}"].dtypes,
        )
        for name, (text, _) in (*_FORMULAS.items(), ("expdif", _EXPDIF))
    ),
    *_PRIMITIVES.values(),
)
