"""The ops of `pl.simt`. Each thread runs them on scalars of its own."""

from dataclasses import replace

from pto_inductor.ir.ops.simt import atomics, bits, maths, warps
from pto_inductor.ir.revisions import SIMT_OPS

RECORDS = tuple(
    replace(record, depends_on=lambda op: (SIMT_OPS,))
    for family in (atomics, warps, maths, bits)
    for record in family.RECORDS
)
