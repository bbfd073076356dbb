"""`vf` ops that compute each lane from the same lane of their sources, and the reductions.

A `meaning` takes the sources in order, after the old destination in form `vf.accumulate`. Scalars arrive
converted to the register's dtype. The target applies the mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Const, Op, Register, RegisterKind
from pto_inductor.ir.ops import arithmetic
from pto_inductor.ir.ops.arithmetic import Formula
from pto_inductor.ir.ops.record import Kind, OpRecord, Param
from pto_inductor.ir.ops.vf.common import (
    FLOATS,
    INTEGERS,
    MASK,
    NUMBERS,
    SIGNED,
    WIDE_INTEGERS,
    ZEROING,
    ZEROING_OR_MERGING,
    dtype_of,
    is_mask,
    is_vector,
    like_source,
    operand,
    option,
    record,
    require,
    same_types,
    sources,
    two_like_source,
)
from pto_inductor.ir.ops.vf.enums import MergeMode, VFRoundMode
from pto_inductor.ir.revisions import MERGING_ARITHMETIC, MULTIPLY_BY_INTEGER
from pto_inductor.ir.types import DType

UNARY = (operand("src"), MASK)
BINARY = (operand("src0"), operand("src1"), MASK)
WITH_SCALAR = (operand("src"), operand("scalar", Kind.SCALAR), MASK)
EITHER = (Kind.REGISTER, Kind.MASK)
PRECISION = option("precision")
MULTIPLIABLE = (*WIDE_INTEGERS, *FLOATS, DType.BF16)
WORDS = (DType.INT32, DType.UINT32)
TRUNCATE_MODES = {
    VFRoundMode.CAST_TRUNC: np.trunc,
    VFRoundMode.CAST_RINT: np.rint,
    VFRoundMode.CAST_FLOOR: np.floor,
    VFRoundMode.CAST_CEIL: np.ceil,
}


def _lanewise(
    name: str,
    summary: str,
    params: tuple[Param, ...],
    dtypes: tuple[DType, ...],
    formula: Formula,
    cost: str,
    form: str = "lanewise",
    mode: Param = ZEROING,
) -> OpRecord:
    return record(
        name,
        summary,
        form,
        (*params, mode),
        cost,
        results=like_source,
        dtypes=dtypes,
        meaning=formula.meaning,
        cpp=formula.cpp,
        check=same_types,
        depends_on=_merges,
    )


def _merges(op: Op) -> list[str]:
    return [MERGING_ARITHMETIC] if op.options["mode"] is MergeMode.MERGING else []


def _bitwise(name: str, summary: str, names: tuple[str, ...], formula: Formula) -> OpRecord:
    params = (*(operand(source, *EITHER) for source in names), MASK)
    return _lanewise(name, f"{summary} of vectors or of masks.", params, (), formula, "logic", "bitwise")


def _shift(name: str, summary: str, formula: Formula) -> OpRecord:
    def check(op: Op) -> None:
        shift = op.operands["shift"]
        require(not is_vector(shift) or dtype_of(shift) in SIGNED, op, "needs a signed shift register")
        require(dtype_of(op.operands["src"]) is op.results[0].dtype, op, "keeps the dtype of its source")

    params = (operand("src"), operand("shift", Kind.REGISTER, Kind.SCALAR), MASK, ZEROING)
    return record(
        name,
        summary,
        "lanewise",
        params,
        "logic",
        results=like_source,
        dtypes=INTEGERS,
        meaning=formula.meaning,
        cpp=formula.cpp,
        check=check,
    )


def _compare(name: str, symbol: str, formula: Formula) -> OpRecord:
    def results(op: Op) -> tuple[Register, ...]:
        return (Register("", RegisterKind.MASK, op.options["cmp_dtype"] or dtype_of(op.operands["a"])),)

    def check(op: Op) -> None:
        a, b = sources(op)
        require(is_mask(op.results[0]), op, "gives a mask, but its destination is a vector", "use a new name")
        if is_vector(b) and not op.options["cmp_dtype"]:
            require(dtype_of(a).bits == dtype_of(b).bits, op, "needs sources of one width, or `cmp_dtype=`")

    params = (
        operand("a"),
        operand("b", Kind.REGISTER, Kind.SCALAR),
        MASK,
        option("cmp_dtype", choices=DType),
    )
    summary = f"The mask of the active lanes where `a {symbol} b`."
    return record(
        name,
        summary,
        "compare",
        params,
        "compare",
        results=results,
        dtypes=NUMBERS,
        meaning=formula.meaning,
        cpp=formula.cpp,
        check=check,
    )


def _with_carry(name: str, summary: str, carry: str, meaning: Callable[..., Any]) -> OpRecord:
    def results(op: Op) -> tuple[Register, ...]:
        return Register("", RegisterKind.MASK, DType.UINT32), *like_source(op)

    params = (operand("src0"), operand("src1"), operand(carry, Kind.MASK), MASK, ZEROING)
    return record(name, summary, "carry", params, "add", results=results, dtypes=WORDS, meaning=meaning)


def _reduce(name: str, summary: str, formula: Formula) -> OpRecord:
    params = (
        *UNARY,
        option("datablock", False),
        option("merge_mode", MergeMode.ZEROING, (MergeMode.ZEROING,)),
    )
    return record(
        name,
        f"{summary} With `datablock=True`, one result for each 32 bytes, in the first eight lanes.",
        "reduce",
        params,
        "reduce_sum" if formula is arithmetic.ADD else "reduce_max",
        results=like_source,
        dtypes=(*WIDE_INTEGERS, *FLOATS),
        meaning=formula.meaning,
        cpp=formula.cpp,
        check=same_types,
    )


def _check_select(op: Op) -> None:
    widths = {None if is_mask(value) else dtype_of(value).bits for value in (*sources(op), *op.results)}
    require(len(widths) == 1, op, "needs sources and a destination of one kind and width")


def _integer_literal(op: Op) -> list[str]:
    scalar = op.operands["scalar"]
    return [MULTIPLY_BY_INTEGER] if isinstance(scalar, Const) and scalar.dtype is DType.INT64 else []


RECORDS = (
    _lanewise("add", "`src0 + src1`.", BINARY, NUMBERS, arithmetic.ADD, "add", mode=ZEROING_OR_MERGING),
    _lanewise("sub", "`src0 - src1`.", BINARY, NUMBERS, arithmetic.SUB, "add"),
    _lanewise("mul", "`src0 * src1`.", BINARY, MULTIPLIABLE, arithmetic.MUL, "mul"),
    _lanewise("div", "`src0 / src1`.", (*BINARY, PRECISION), (*INTEGERS, *FLOATS), arithmetic.DIV, "div"),
    _lanewise("max", "The larger source.", BINARY, NUMBERS, arithmetic.MAX, "max", mode=ZEROING_OR_MERGING),
    _lanewise("min", "The smaller source.", BINARY, NUMBERS, arithmetic.MIN, "max", mode=ZEROING_OR_MERGING),
    _lanewise("adds", "`src + scalar`.", WITH_SCALAR, NUMBERS, arithmetic.ADD, "add"),
    _lanewise("subs", "`src - scalar`.", WITH_SCALAR, NUMBERS, arithmetic.SUB, "add"),
    replace(
        _lanewise("muls", "`src * scalar`.", WITH_SCALAR, (*INTEGERS, *FLOATS), arithmetic.MUL, "mul"),
        depends_on=_integer_literal,
    ),
    _lanewise("maxs", "The larger of `src` and `scalar`.", WITH_SCALAR, NUMBERS, arithmetic.MAX, "max"),
    _lanewise("mins", "The smaller of `src` and `scalar`.", WITH_SCALAR, NUMBERS, arithmetic.MIN, "max"),
    _lanewise("abs", "The absolute value.", UNARY, (*SIGNED, *FLOATS), arithmetic.ABS, "logic"),
    _lanewise("neg", "`-src`.", UNARY, (*SIGNED, *FLOATS), arithmetic.NEG, "mul"),
    _lanewise(
        "relu",
        "`max(src, 0)`.",
        UNARY,
        (DType.INT32, DType.INT64, *FLOATS),
        arithmetic.RELU,
        "max",
    ),
    _lanewise(
        "leaky_relu",
        "`src`, times the scalar `alpha` where it is negative.",
        (operand("src"), operand("alpha", Kind.SCALAR), MASK),
        FLOATS,
        arithmetic.LEAKY_RELU,
        "mul",
    ),
    _lanewise(
        "prelu",
        "`src`, times `slope` where it is negative.",
        (operand("src"), operand("slope"), MASK),
        FLOATS,
        arithmetic.LEAKY_RELU,
        "mul",
    ),
    _lanewise("sqrt", "The square root.", (*UNARY, PRECISION), FLOATS, arithmetic.SQRT, "div"),
    _lanewise("exp", "`e ** src`.", (*UNARY, PRECISION), FLOATS, arithmetic.EXP, "exp"),
    _lanewise("ln", "The natural logarithm.", (*UNARY, PRECISION), FLOATS, arithmetic.LOG, "ln"),
    _lanewise("log", "The natural logarithm.", (*UNARY, PRECISION), FLOATS, arithmetic.LOG, "ln"),
    _lanewise(
        "log2",
        "`ln(src)` times `1 / ln(2)`.",
        (*UNARY, PRECISION),
        FLOATS,
        arithmetic.scaled_log(2),
        "scaled_ln",
    ),
    _lanewise(
        "log10",
        "`ln(src)` times `1 / ln(10)`.",
        (*UNARY, PRECISION),
        FLOATS,
        arithmetic.scaled_log(10),
        "scaled_ln",
    ),
    _lanewise("abs_sub", "`abs(src0 - src1)`.", BINARY, (*FLOATS, DType.INT64), arithmetic.ABS_SUB, "add"),
    _lanewise(
        "truncate",
        "Rounds to a whole number of the same dtype: toward zero, or as `round_mode` says.",
        (*UNARY, option("round_mode", VFRoundMode.CAST_TRUNC, tuple(TRUNCATE_MODES))),
        (*FLOATS, DType.BF16),
        Formula(lambda a, round_mode: TRUNCATE_MODES[round_mode](a)),
        "add",
        "truncate",
    ),
    _lanewise(
        "axpy",
        "`dst = src * scalar + dst`, rounded once.",
        WITH_SCALAR,
        (*FLOATS, DType.INT64, DType.UINT64),
        arithmetic.ADD_PRODUCT,
        "mul",
        "accumulate",
    ),
    _lanewise(
        "mul_add_dst",
        "`dst = src0 * src1 + dst`, rounded once.",
        BINARY,
        MULTIPLIABLE,
        arithmetic.ADD_PRODUCT,
        "mul",
        "accumulate",
    ),
    _lanewise(
        "mul_dst_add",
        "`dst = dst * src0 + src1`, rounded once.",
        BINARY,
        (*FLOATS, DType.BF16),
        arithmetic.MUL_ADD,
        "mul",
        "accumulate",
    ),
    _bitwise("and_", "The bitwise and", ("src0", "src1"), arithmetic.AND),
    _bitwise("or_", "The bitwise or", ("src0", "src1"), arithmetic.OR),
    _bitwise("xor", "The bitwise exclusive or", ("src0", "src1"), arithmetic.XOR),
    _bitwise("not_", "The complement", ("src",), arithmetic.NOT),
    _shift("shift_left", "`src << shift`.", arithmetic.SHIFT_LEFT),
    _shift("shift_right", "`src >> shift`, keeping the sign of a signed dtype.", arithmetic.SHIFT_RIGHT),
    *(_compare(name, *how) for name, how in arithmetic.COMPARISONS.items()),
    record(
        "select",
        "`src_true` in the active lanes and `src_false` in the others.",
        "select",
        (operand("src_true", *EITHER), operand("src_false", *EITHER), MASK, ZEROING_OR_MERGING),
        "logic",
        results=like_source,
        dtypes=(DType.BOOL, *(dtype for dtype in NUMBERS if dtype.bits < 64)),
        check=_check_select,
    ),
    record(
        "mull",
        "The low and the high word of `src0 * src1`.",
        "mull",
        (*BINARY, ZEROING),
        "mul",
        results=two_like_source,
        dtypes=WORDS,
        check=same_types,
    ),
    _with_carry(
        "addc", "The carry and the sum of `src0 + src1 + carry_in`.", "carry_in", lambda a, b, c: a + b + c
    ),
    _with_carry(
        "subc",
        "The borrow and the difference of `src0 - src1 - borrow_in`.",
        "borrow_in",
        lambda a, b, c: a - b - c,
    ),
    _reduce("reduce_sum", "The pairwise sum of the active lanes, in lane 0.", arithmetic.ADD),
    _reduce(
        "reduce_max",
        "The largest active lane, in lane 0, and the bits of its index in lane 1.",
        arithmetic.MAX,
    ),
    _reduce(
        "reduce_min",
        "The smallest active lane, in lane 0, and the bits of its index in lane 1.",
        arithmetic.MIN,
    ),
    _lanewise(
        "pair_reduce_sum",
        "The sums of neighbouring lanes, in the lower half.",
        UNARY,
        FLOATS,
        arithmetic.ADD,
        "add",
        "pair_reduce",
    ),
)
