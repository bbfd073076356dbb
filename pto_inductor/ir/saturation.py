"""Gives each `vf.astype` the saturation that the kernel's flags ask for at that place."""

from __future__ import annotations

import warnings
from dataclasses import replace

from pto_inductor.errors import KernelError, KernelWarning
from pto_inductor.ir.nodes import Body, For, If, Op, Statement, While, walk
from pto_inductor.ir.ops.common import constant
from pto_inductor.ir.ops.control import CONTROL_DEFAULT, GLOBAL_SATURATION_BIT, flag_bit
from pto_inductor.ir.ops.enums import SaturationFlagMode
from pto_inductor.ir.ops.vf.common import dtype_of
from pto_inductor.ir.ops.vf.enums import SaturateMode
from pto_inductor.ir.rewrite import rewrite

_MODES = {mode.value: mode for mode in SaturationFlagMode}


def _written(statement: Statement) -> dict[int, int | None]:
    """The bits about saturation that `statement` writes; None for one that it computes at run time."""
    form = statement.record.form if isinstance(statement, Op) else ""
    if not isinstance(statement, Op) or form not in ("set_saturation_flag", "set_ctrl_spr", "reset_ctrl_spr"):
        return {}
    options = statement.options
    if form == "set_saturation_flag":
        return {options["mode"].value: flag_bit(options["mode"], options["enable"])}
    start = options["start_bit"]
    value = CONTROL_DEFAULT >> start if form == "reset_ctrl_spr" else constant(statement.operands["value"])
    bits = (bit for bit in range(start, options["end_bit"] + 1) if bit in (*_MODES, GLOBAL_SATURATION_BIT))
    return {bit: None if value is None else value >> (bit - start) & 1 for bit in bits}


def _is_conversion(statement: Statement) -> bool:
    return isinstance(statement, Op) and statement.record.name == "vf.astype"


def apply_saturation(body: Body) -> Body:
    """A flag that the kernel never sets leaves `saturate=` in charge."""
    writes = [statement for statement in walk(body) if _written(statement)]
    for write in writes:
        if _written(write).get(SaturationFlagMode.INT.value):
            text = "integer arithmetic wraps here, although the chip would now saturate"
            warnings.warn_explicit(text, KernelWarning, write.span.file, write.span.line)
    if not writes or not any(map(_is_conversion, walk(body))):
        return body
    nested = [each for outer in walk(body) if isinstance(outer, If | For | While) for each in walk((outer,))]
    for write in writes:
        if None in _written(write).values() or any(write is each for each in nested):
            message = (
                "saturation is followed here only if it is set to a constant, outside branches and loops"
            )
            raise KernelError(message, write.span, "pass `saturate=` to vf.astype")
    bits: dict[int, int | None] = {GLOBAL_SATURATION_BIT: 1}

    def change(statement: Statement) -> Body:
        bits.update(_written(statement))
        if not isinstance(statement, Op) or not _is_conversion(statement):
            return (statement,)
        source, target = dtype_of(statement.operands["src"]), statement.results[0].dtype
        mode = SaturationFlagMode.FLOAT if target.is_float else SaturationFlagMode.CAST
        can_overflow = (source.is_float and not target.is_float) or target.bits < source.bits
        if not (bits[GLOBAL_SATURATION_BIT] and mode.value in bits and can_overflow):
            return (statement,)
        saturate = SaturateMode.ON if bits[mode.value] == flag_bit(mode, True) else SaturateMode.OFF
        return (replace(statement, options={**statement.options, "saturate": saturate}),)

    return rewrite(body, change)
