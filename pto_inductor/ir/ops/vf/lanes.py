"""`vf` ops that make masks, fill registers, change a lane's width or move data between lanes."""

from __future__ import annotations

from pto_inductor.ir.nodes import Op, RegisterKind
from pto_inductor.ir.ops import arithmetic
from pto_inductor.ir.ops.record import Kind
from pto_inductor.ir.ops.vf.common import (
    FLOATS,
    INTEGERS,
    MASK,
    ZEROING,
    ZEROING_OR_MERGING,
    dtype_of,
    is_mask,
    like_source,
    one,
    operand,
    option,
    record,
    require,
    same_types,
    sources,
    two_like_source,
)
from pto_inductor.ir.ops.vf.enums import (
    BinType,
    CastLayout,
    DuplicatePos,
    HistType,
    IndexOrder,
    MaskPattern,
    MaskWidth,
    MergeMode,
    PackPart,
    SaturateMode,
    SqueezeMode,
    VFRoundMode,
)
from pto_inductor.ir.types import DType

EITHER = (Kind.REGISTER, Kind.MASK)
HALF_LAYOUT = option("layout", CastLayout.ZERO, (CastLayout.ZERO, CastLayout.ONE))
FLOAT8 = (DType.FP8E4M3FN, DType.FP8E5M2, DType.HF8)

CONVERSIONS = {
    DType[source]: tuple(DType[target] for target in targets.split())
    for source, targets in {
        "INT4": "INT16 FP16 BF16",
        "INT8": "INT16 FP16 INT32",
        "UINT8": "UINT16 FP16 UINT32",
        "INT16": "INT4 UINT8 FP16 INT32 UINT32 FP32",
        "UINT16": "UINT8 UINT32",
        "INT32": "UINT8 INT16 UINT16 FP32 INT64",
        "UINT32": "UINT8 INT16 UINT16",
        "INT64": "INT32 FP32",
        "FP4E2M1": "BF16",
        "FP4E1M2": "BF16",
        "HF8": "FP16 FP32",
        "FP8E8M0": "BF16",
        "FP8E5M2": "FP32",
        "FP8E4M3FN": "FP32",
        "FP16": "INT4 INT8 UINT8 HF8 INT16 BF16 INT32 FP32",
        "BF16": "FP4E2M1 FP4E1M2 FP8E8M0 FP16 INT32 FP32",
        "FP32": "HF8 FP8E5M2 FP8E4M3FN INT16 FP16 BF16 INT32 INT64",
    }.items()
}


def active_lanes(pattern: MaskPattern, lanes: int) -> range:
    """The lanes that `create_mask` turns on."""
    name = pattern.name
    if name.startswith("VL"):
        return range(min(lanes, int(name[2:])))
    if name.startswith("M"):
        return range(0, lanes, int(name[1:]))
    return range({"ALL": lanes, "ALLF": 0, "H": lanes // 2, "Q": lanes // 4}[name])


def rounding(op: Op) -> tuple[VFRoundMode, bool]:
    """How `astype` rounds, and whether it saturates: the defaults depend on the dtypes."""
    source, target = dtype_of(op.operands["src"]), op.results[0].dtype
    default = VFRoundMode.CAST_ROUND if target is DType.HF8 else VFRoundMode.CAST_RINT
    always = (source is DType.FP32 and target in FLOAT8) or (source, target) == (DType.INT16, DType.UINT32)
    return op.options["round_mode"] or default, always or op.options["saturate"] is SaturateMode.ON


def _check_declared(op: Op) -> None:
    wanted, result = op.options["dtype"], op.results[0]
    require(wanted, op, "needs `dtype=`")
    require(
        wanted is result.dtype,
        op,
        f"cannot put {wanted!r} in a register of {result.dtype!r}",
        "a register keeps the dtype of its first assignment, so use a new name",
    )


def _check_astype(op: Op) -> None:
    _check_declared(op)
    source, target = dtype_of(op.operands["src"]), op.results[0].dtype
    targets = CONVERSIONS.get(source, ())
    require(
        target in targets,
        op,
        f"cannot convert {source!r} to {target!r}",
        f"go through one of {list(targets)}",
    )
    positions = max(source.bits, target.bits) // min(source.bits, target.bits)
    layout = op.options["layout"]
    require(layout.value < positions, op, f"has no layout {layout.name} from {source!r} to {target!r}")
    modes = {VFRoundMode.CAST_RINT}
    if target is DType.HF8:
        modes = {VFRoundMode.CAST_ROUND, VFRoundMode.CAST_HYBRID}
    elif target not in FLOAT8 and _can_round(source, target):
        modes = set(VFRoundMode) - {VFRoundMode.CAST_HYBRID}
        if (source, target) != (DType.FP32, DType.FP16):
            modes.remove(VFRoundMode.CAST_ODD)
    mode, _ = rounding(op)
    names = ", ".join(sorted(legal.name for legal in modes))
    require(mode in modes, op, f"has no {mode.name} from {source!r} to {target!r}", f"one of {names}")
    if op.options["saturate"] is SaturateMode.ON:
        cannot_overflow = target.is_float and (not source.is_float or target.bits > source.bits)
        require(not cannot_overflow, op, f"takes no `saturate=` from {source!r} to {target!r}")


def _can_round(source: DType, target: DType) -> bool:
    if target.is_float:
        return target.bits <= source.bits
    return source.is_float


def _check_exp_sub(op: Op) -> None:
    source, other = sources(op)
    require(dtype_of(source) is dtype_of(other), op, "needs two sources of one dtype")
    require(op.results[0].dtype is DType.FP32, op, "gives DT_FP32", "pass `dtype=pl.DT_FP32`")


def _check_muls_cast(op: Op) -> None:
    _check_declared(op)
    require(op.results[0].dtype is DType.FP16, op, "gives DT_FP16 only", "use vf.muls, then vf.astype")


def _check_resize(op: Op) -> None:
    source, result = op.operands["src"], op.results[0]
    if not is_mask(source):
        _check_declared(op)
        narrow, wide = (result, source) if op.record.name == "vf.pack" else (source, result)
        require(dtype_of(wide).bits == 2 * dtype_of(narrow).bits, op, "halves or doubles a lane's width")


def _check_mask_source(op: Op) -> None:
    bits = dtype_of(op.operands["src"]).bits
    require(bits in (16, 32), op, "needs a source of 16 or 32 bits")
    require(0 <= op.options["offset"] < bits, op, f"needs an offset from 0 to {bits - 1}")


def _check_histograms(op: Op) -> None:
    require(op.results[0].dtype is DType.UINT16, op, "adds to a DT_UINT16 register", "start it with vf.full")


RECORDS = (
    record(
        "create_mask",
        "A mask with a fixed pattern, for lanes of `dtype`.",
        "create_mask",
        (option("pattern", MaskPattern.ALL),),
        "mask",
        results=one(RegisterKind.MASK),
    ),
    record(
        "update_mask",
        "A mask of the first `scalar` lanes of `dtype`. The count is unsigned, and is left as it was.",
        "update_mask",
        (operand("scalar", Kind.SCALAR),),
        "mask",
        results=one(RegisterKind.MASK),
    ),
    record(
        "get_mask_spr",
        "The mask that `pl.set_vec_mask` set.",
        "get_mask_spr",
        (option("width", MaskWidth.B32),),
        "mask",
        results=one(RegisterKind.MASK),
    ),
    record(
        "mask_gen_with_reg_tensor",
        "A mask from the bits of a register: one bit for each lane, from group number `offset`.",
        "mask_from_bits",
        (operand("src"), option("offset", 0)),
        "shuffle",
        results=one(RegisterKind.MASK),
        check=_check_mask_source,
    ),
    record(
        "full",
        "A scalar, or the lowest or highest lane of a register, in every active lane.",
        "full",
        (
            operand("scalar_or_src", Kind.SCALAR, Kind.REGISTER),
            operand("mask", Kind.MASK, optional=True),
            ZEROING_OR_MERGING,
            option("pos", DuplicatePos.LOWEST),
        ),
        "fill",
        results=like_source,
    ),
    record(
        "arange",
        "`start + lane`, or the same numbers in reverse.",
        "arange",
        (operand("start", Kind.SCALAR), option("index_order", IndexOrder.INCREASE_ORDER)),
        "fill",
        results=like_source,
        check=lambda op: require(
            op.results[0].dtype in (*INTEGERS, *FLOATS), op, "gives integers, DT_FP16 or DT_FP32"
        ),
    ),
    record(
        "move",
        "A copy. Inactive lanes of a vector keep their values, and those of a mask are cleared.",
        "move",
        (
            operand("src", *EITHER),
            operand("mask", Kind.MASK, optional=True),
            option("mode", MergeMode.MERGING, (MergeMode.MERGING,)),
        ),
        "logic",
        results=like_source,
        check=same_types,
    ),
    record(
        "bit_cast",
        "The same bytes, seen as `dtype`.",
        "bit_cast",
        (operand("src"),),
        None,
        results=like_source,
        check=_check_declared,
    ),
    record(
        "astype",
        "Converts to `dtype`. The narrower type takes every second or fourth lane, starting at `layout`.",
        "astype",
        (
            operand("src"),
            MASK,
            option("layout", CastLayout.ZERO),
            option("round_mode", choices=VFRoundMode),
            option("saturate", SaturateMode.OFF),
            ZEROING,
        ),
        "convert",
        results=like_source,
        check=_check_astype,
    ),
    record(
        "exp_sub",
        "`exp(src - max_val)` in fp32. Of fp16 sources it takes every second lane, starting at `layout`.",
        "exp_sub",
        (operand("src"), operand("max_val"), MASK, HALF_LAYOUT),
        "exp_sub",
        results=like_source,
        dtypes=FLOATS,
        check=_check_exp_sub,
        cpp=arithmetic.EXP_SUB.cpp,
    ),
    record(
        "muls_cast",
        "`src * scalar` as fp16, ties away from zero, in every second lane starting at `layout`.",
        "muls_cast",
        (operand("src"), operand("scalar", Kind.SCALAR), MASK, HALF_LAYOUT),
        "convert",
        results=like_source,
        dtypes=(DType.FP32,),
        check=_check_muls_cast,
    ),
    record(
        "interleave",
        "The lanes of the two sources in turn, over two registers.",
        "interleave",
        (operand("src0", *EITHER), operand("src1", *EITHER)),
        "interleave",
        results=two_like_source,
    ),
    record(
        "de_interleave",
        "The even lanes of both sources, and their odd lanes.",
        "de_interleave",
        (operand("src0", *EITHER), operand("src1", *EITHER)),
        "interleave",
        results=two_like_source,
    ),
    record(
        "pack",
        "The low half of every lane, gathered in one half of the result.",
        "pack",
        (operand("src", *EITHER), option("part", PackPart.LOWER)),
        "shuffle",
        results=like_source,
        check=_check_resize,
    ),
    record(
        "unpack",
        "One half of the lanes, extended to twice their width.",
        "unpack",
        (operand("src", *EITHER), option("part", PackPart.LOWER)),
        "shuffle",
        results=like_source,
        check=_check_resize,
    ),
    record(
        "squeeze",
        "The active lanes, moved to the front. A following `store_unalign` stores just those.",
        "squeeze",
        (operand("src"), MASK, option("gather_mode", SqueezeMode.STORE_REG)),
        "reduce_max",
        results=like_source,
    ),
    record(
        "unsqueeze",
        "For each lane, the number of active lanes before it.",
        "unsqueeze",
        (MASK,),
        "reduce_max",
        results=one(RegisterKind.VECTOR, DType.UINT32),
    ),
    record(
        "histograms",
        "Adds to each lane of the destination how many active bytes equal that bin, or are at most it.",
        "histograms",
        (operand("src"), MASK, option("bin_type", BinType.BIN0), option("hist_type", HistType.ACCUMULATE)),
        "reduce_sum",
        results=one(RegisterKind.VECTOR, DType.UINT16),
        check=_check_histograms,
    ),
)
