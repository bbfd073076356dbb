"""The special registers of a core: modes of rounding and saturation, and counters."""

from __future__ import annotations

from dataclasses import replace

from pto_inductor.ir.nodes import Op, Var
from pto_inductor.ir.ops.common import option, require, scalar
from pto_inductor.ir.ops.enums import SaturationFlagMode
from pto_inductor.ir.ops.record import OpRecord, Param
from pto_inductor.ir.types import DType, Pipe

CONTROL_DEFAULT = 0x1000000000000008
GLOBAL_SATURATION_BIT = 60  # while it is set, the saturation flags override `vf.astype`'s `saturate=`
_WRITABLE = {*range(6, 11), 45, 48, 50, 53, 59, 60}
_BITS = tuple(
    replace(option(name, tuple(range(64))), keyword_only=False) for name in ("start_bit", "end_bit")
)
_FORCE = option("force", (False, True), default=False)
_MODE = option("mode", SaturationFlagMode)


def flag_bit(mode: SaturationFlagMode, enabled: bool) -> int:
    """What the control register holds for a saturation flag: 0 saturates, except in integer arithmetic."""
    return int(enabled == (mode is SaturationFlagMode.INT))


def _check_bits(op: Op) -> None:
    start, end = op.options["start_bit"], op.options["end_bit"]
    require(op, start <= end, f"`start_bit` is {start}, after `end_bit`, which is {end}")
    if not op.record.results:
        legal = _WRITABLE.issuperset(range(start, end + 1))
        require(
            op, legal, f"bits {start} to {end} are not all writable", "use 6 to 10, 45, 48, 50, 53, 59 or 60"
        )


def _record(name: str, summary: str, *params: Param, gives: DType | None = None) -> OpRecord:
    return OpRecord(
        name,
        summary,
        name.removeprefix("system."),
        params,
        Pipe.S if name == "get_spr" else None,
        results=None if gives is None else lambda op: (Var("", gives),),
        check=_check_bits if params[:2] == _BITS else None,
    )


def _hint(name: str, summary: str, *params: Param) -> OpRecord:
    params = tuple(replace(each, keyword_only=False) for each in params)
    return OpRecord(name, f"{summary} It does nothing here.", "hint", params, None)


RECORDS = (
    _record("system.enable_hf32", "From now on the cube rounds FP32 factors to 10 bits of mantissa."),
    _record("system.disable_hf32", "From now on the cube takes FP32 factors as they are."),
    _record(
        "system.set_hf32_round_mode",
        "How those ties round: a `HF32RoundMode`, or its number.",
        scalar("mode"),
    ),
    _record(
        "set_saturation_flag",
        "Turn saturation on or off. Here it acts on the `vf.astype` calls that follow, not on arithmetic.",
        _MODE,
        option("enable", (False, True)),
    ),
    _record("get_saturation_flag", "Whether that saturation is on.", _MODE, gives=DType.BOOL),
    _record("set_ctrl_spr", "Write bits of the control register.", *_BITS, scalar("value")),
    _record("get_ctrl_spr", "Read bits of the control register.", *_BITS, gives=DType.INT64),
    _record("reset_ctrl_spr", "Give bits of the control register their defaults.", *_BITS),
    _record(
        "get_spr", "The bytes that squeezing stores have appended since `vf.clear_spr`.", gives=DType.INT64
    ),
    _record(
        "get_cycle",
        "The cycle counter. On `sim` it rises by one with each read, and is no time.",
        gives=DType.INT64,
    ),
    _hint("mark_stamp", "A mark for the vendor's profiler.", option("pipe", Pipe), option("id")),
    _hint("system.icache_preload", "Fetch instructions ahead, in units of 2 KiB.", scalar("length")),
    _hint("system.dsb", "Wait for the scalar unit's own accesses to memory."),
    _hint("system.wait_pre_task_end", "Wait for the launch before, in a fused launch.", _FORCE),
    _hint("system.set_next_task_start", "Let the next launch start, in a fused launch.", _FORCE),
)
