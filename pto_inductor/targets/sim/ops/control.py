"""The special registers of a core."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.control import CONTROL_DEFAULT, flag_bit
from pto_inductor.ir.ops.enums import HF32RoundMode
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.ops.sync import drain_pipes
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.vector import CoreState

_HF32_DROPPED_BITS = 13


@dataclass
class Registers:
    control: int = CONTROL_DEFAULT
    hf32: bool = False
    hf32_ties: HF32RoundMode = HF32RoundMode.NEAREST_EVEN
    cycles: int = 0

    def read(self, start: int, end: int) -> int:
        return self.control >> start & (1 << end - start + 1) - 1

    def write(self, start: int, end: int, value: int) -> None:
        mask = (1 << end + 1) - (1 << start)
        self.control = self.control & ~mask | value << start & mask


def to_hf32(values: np.ndarray, ties: HF32RoundMode) -> np.ndarray:
    bits, half = np.ascontiguousarray(values).view(np.uint32), np.uint32(1 << _HF32_DROPPED_BITS - 1)
    nudge = half if ties is HF32RoundMode.NEAREST_AWAY else half - 1 + (bits >> _HF32_DROPPED_BITS & 1)
    rounded = ((bits + nudge) >> _HF32_DROPPED_BITS << _HF32_DROPPED_BITS).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)


def switch_hf32(op: Op) -> Run:
    def run(core: Core) -> None:
        core.state_of(Registers).hf32 = op.record.form == "enable_hf32"

    return run


def set_hf32_round_mode(op: Op) -> Run:
    def run(core: Core, mode: int) -> None:
        if mode not in tuple(HF32RoundMode):
            raise KernelError(f"{mode} is no HF32 rounding mode", hint="0 rounds ties away, and 1 to even")
        core.state_of(Registers).hf32_ties = HF32RoundMode(mode)

    return run


def set_saturation_flag(op: Op) -> Run:
    mode = op.options["mode"]
    bit = flag_bit(mode, op.options["enable"])
    return lambda core: core.state_of(Registers).write(mode.value, mode.value, bit)


def get_saturation_flag(op: Op) -> Run:
    mode = op.options["mode"]

    def run(core: Core) -> None:
        core.results = (core.state_of(Registers).read(mode.value, mode.value) == flag_bit(mode, True),)

    return run


def write_control(op: Op) -> Run:
    start, end = op.options["start_bit"], op.options["end_bit"]
    return lambda core, value=CONTROL_DEFAULT >> start: core.state_of(Registers).write(start, end, int(value))


def get_ctrl_spr(op: Op) -> Run:
    def run(core: Core) -> None:
        core.results = (core.state_of(Registers).read(op.options["start_bit"], op.options["end_bit"]),)

    return run


def get_spr(op: Op) -> Run:
    def run(core: Core) -> None:
        def action(lane: Lane, site: Site) -> None:
            core.results = (core.state_of(CoreState).appended,)

        drain_pipes(core)
        core.issue(action)

    return run


def get_cycle(op: Op) -> Run:
    def run(core: Core) -> None:
        registers = core.state_of(Registers)
        registers.cycles += 1
        core.results = (registers.cycles,)

    return run


EXECUTORS = {
    **dict.fromkeys(("enable_hf32", "disable_hf32"), switch_hf32),
    **dict.fromkeys(("set_ctrl_spr", "reset_ctrl_spr"), write_control),
    **{
        each.__name__: each
        for each in (
            set_hf32_round_mode,
            set_saturation_flag,
            get_saturation_flag,
            get_ctrl_spr,
            get_spr,
            get_cycle,
        )
    },
}
