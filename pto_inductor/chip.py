"""Every number of the Ascend 950, once."""

from __future__ import annotations

from dataclasses import dataclass

KIB = 1024

# Buffers by `MemorySpace` name, from the vendor's platform files (`950PR_957x.ini`) and `make_tile` page.
CAPACITY = {
    "Vec": 248 * KIB,
    "Mat": 512 * KIB,
    "Left": 64 * KIB,
    "Right": 64 * KIB,
    "Acc": 256 * KIB,
    "Bias": 4 * KIB,
    "Scaling": 4 * KIB,
    "ScaleLeft": 4 * KIB,
    "ScaleRight": 4 * KIB,
}
ALIGNMENT = dict.fromkeys(CAPACITY, 32) | {"Left": 512, "Right": 512, "Acc": 64}
BUFFER_NAME = {name: name for name in CAPACITY} | {
    "Vec": "UB",
    "Mat": "L1",
    "Left": "L0A",
    "Right": "L0B",
    "Acc": "L0C",
}

VECTOR_CORES_PER_BLOCK = 2
CLOCK_MHZ = 1650
DATA_BLOCK_BYTES = 32  # the unit of every on-chip address and row
FRACTAL_ROWS = 16
MX_GROUP = 32  # elements along K that share one scale
REGISTER_BYTES = 256
VECTOR_REGISTERS = 32
MASK_REGISTERS = 8
L1_BANK_BYTES = 256 * KIB  # a read and a write overlap only on opposite sides of this address

MUTEX_IDS = 32
PIPE_FLAG_IDS = 8
CROSS_CORE_IDS = 16
CROSS_CORE_COUNTER_LIMIT = 15
UNIT_FLAG_BYTES = 512  # of L0C for each unit flag
SELF_ORDERED_FRACTALS = 10  # matmuls with fewer result fractals need a barrier between them (`Mmad` page)
SCALAR_BUFFER_BYTES = 3 * KIB  # SSBuf, which the scalar units of a block share

L2_BYTES = 128 * KIB * KIB

# Peak rates, from the vendor's tables of theoretical performance and its platform files.
CUBE_MACS_PER_CYCLE = {32: 256, 16: 4096, 8: 8192, 4: 16384}  # by the bits of an input element
L1_TO_L0_BYTES_PER_CYCLE = 256
FIX_BYTES_PER_CYCLE = 128  # to each destination
UB_TO_L1_BYTES_PER_CYCLE = 128
L2_READ_BYTES_PER_CYCLE = 100  # for one core


@dataclass(frozen=True)
class Chip:
    name: str
    blocks: int  # one cube core and two vector cores each
    memory_bytes_per_us: float


DEFAULT_CHIP = "950PR_958x"
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("950PR_958x", 32, 1.64e6),
        Chip("950PR_957x", 28, 1.43e6),
        Chip("950DT_957x", 28, 3.7e6),
        Chip("950DT_958x", 32, 3.2e6),
        Chip("950DT_9581", 32, 4.2e6),
        Chip("950DT_9581x", 32, 4.2e6),
    )
}
