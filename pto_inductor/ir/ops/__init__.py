"""The op table: one record for each op of the language, by the name written after `pl.`."""

from pto_inductor.ir.ops import (
    compound,
    control,
    debug,
    elementwise,
    global_scalars,
    matmul,
    movement,
    reductions,
    shuffles,
    simt,
    system,
    tiles,
    vf,
)
from pto_inductor.ir.ops.common import main_dtype, pipe_of, primitives
from pto_inductor.ir.ops.record import OpRecord

FAMILIES: dict[str, tuple[OpRecord, ...]] = {
    "Movement": movement.RECORDS,
    "Matrix products": matmul.RECORDS,
    "Elementwise": elementwise.RECORDS,
    "Reductions and broadcasts": reductions.RECORDS,
    "Filling, elements and descriptors": tiles.RECORDS,
    "Compound": compound.RECORDS,
    "Gathering and sorting": shuffles.RECORDS,
    "Synchronisation and control": system.RECORDS,
    "Special registers": control.RECORDS,
    "Atomics and lists of tensors": global_scalars.RECORDS,
    "Debugging": debug.RECORDS,
    "Vector functions": vf.RECORDS,
    "SIMT": simt.RECORDS,
}
OPS: dict[str, OpRecord] = {record.name: record for family in FAMILIES.values() for record in family}

__all__ = ["FAMILIES", "OPS", "main_dtype", "pipe_of", "primitives"]
