"""The records of the ops inside a vector function.

A vector register is 256 bytes. A mask has one bit for each of those bytes, and a lane is active when the bit
of its first byte is set. A register keeps the kind and dtype of its first assignment.
"""

from pto_inductor.ir.ops.vf import arithmetic, lanes, memory

RECORDS = (*arithmetic.RECORDS, *lanes.RECORDS, *memory.RECORDS)
