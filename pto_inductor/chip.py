"""Every number of the Ascend 950, once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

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
UB_SPILL_BYTES = 8 * KIB  # after the 248 KiB of UB, kept for spilled registers (`reg_tensor` page)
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
MATMUL_SIZE_LIMIT = 4095  # of M, K and N (`TMatmul.hpp`)
TABLE_ROW_BYTES = {"Bias": 64, "Scaling": 128}  # a row there is a multiple of this (`TMov.hpp`)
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


# The rest of the timing model. Times are cycles. A number marked "assumed" has no published source.
FP32_K_STEP = 8  # an fp32 matmul rounds K up to this (`mmad_perf`)
FIX_INSTRUCTION_CYCLES = 26  # `fixpipe_perf`
MOVE_CYCLES = 38  # for each move from L1, as the MTE1 time of the 8192³ matmul implies
TABLE_LOAD_BYTES_PER_CYCLE = 32  # L1 to Bias, Scaling and MX scales (the table of cube rates)
L2_BYTES_PER_US = 5.2e6  # for all cores together (`data_copy`)
L2_WRITE_BYTES_PER_CYCLE = 100  # for one cube core (platform files)
UB_TO_GM_BYTES_PER_CYCLE = 50  # the platform files say 42; MTE3 times of the matmul + GELU sample give 50
GM_LINE_BYTES = 128  # rows of global memory move in whole lines (`data_copy`)
ISSUE_CYCLES = 4  # of the scalar unit, for each instruction that it queues (assumed)
SCALAR_ACCESS_CYCLES = 20  # for one element read or written by the scalar unit (assumed)

# The vector unit, from pto-isa's `costmodel/a5/VfSim/params`.
VF_START_CYCLES = 23
VF_DRAIN_CYCLES = 12
VF_DISPATCH_WIDTH = 5  # instructions a cycle, in order, and at most one loop iteration
VF_PHYSICAL_REGISTERS = 68  # each result holds one from its dispatch until soon after its last reader starts
VF_RELEASE_CYCLES = 4
VF_QUEUE_DEPTH = 58  # instructions that are dispatched and have not started
VF_LOOP_ENTRY_CYCLES = 3
VF_SOFTWARE_LOOP_CYCLES = 10  # a turn, once a run-time condition rules out the hardware loop (assumed)
VF_FORWARDING_CYCLES = 3  # how much sooner than its latency a result can be used
VF_PORTS = {"compute": 2, "special": 2, "reduce": 1, "load": 2, "store": 1}
# For one register, from pypto-gym's `a5-roofline-and-levers`: 20 ns, 18 ns, and 16 for a trip through UB.
GATHER_CYCLES = 33
SCATTER_CYCLES = 30
VF_BARRIER_CYCLES = 11  # what the store's and the load's latencies leave of that trip
UB_BANK_GROUPS = 8
UB_CONFLICT_SLOWDOWN = 3.4  # of a strided access whose blocks are all in one group (`bank_conflict_3510`)
SIMT_THREADS = 2048  # of one launch
SIMT_UB_BYTES = 216 * KIB  # the most that the vendor's launcher asks for tiles; the rest is the threads'
WARP_SIZE = 32
SIMT_THREADS_PER_CYCLE = 128  # that each run one statement (assumed)


class VectorInstruction(NamedTuple):
    latency: int
    ports: dict[str, int]  # cycles that it holds one port of each kind, on 32-bit floats


VECTOR_INSTRUCTIONS = {
    "add": VectorInstruction(7, {"compute": 1}),
    "mul": VectorInstruction(8, {"compute": 1}),
    "max": VectorInstruction(6, {"compute": 1}),
    "logic": VectorInstruction(6, {"compute": 1}),
    "compare": VectorInstruction(6, {"compute": 1}),
    "convert": VectorInstruction(7, {"compute": 1}),
    "fill": VectorInstruction(6, {"compute": 1, "reduce": 1}),
    "exp": VectorInstruction(16, {"compute": 1, "special": 4}),
    "div": VectorInstruction(17, {"compute": 1, "special": 4}),
    "reduce_max": VectorInstruction(16, {"compute": 1, "reduce": 1}),
    "reduce_sum": VectorInstruction(22, {"compute": 1, "reduce": 1}),
    "load": VectorInstruction(9, {"load": 1}),
    "store": VectorInstruction(9, {"store": 1}),
    "strided_load": VectorInstruction(9, {"load": 2}),
    "strided_store": VectorInstruction(9, {"store": 2}),
    "gather": VectorInstruction(GATHER_CYCLES, {"load": GATHER_CYCLES * VF_PORTS["load"]}),
    "scatter": VectorInstruction(SCATTER_CYCLES, {"store": SCATTER_CYCLES}),
    # The rest are assumed, from the nearest instruction above.
    "exp_sub": VectorInstruction(18, {"compute": 1, "special": 4}),
    "ln": VectorInstruction(18, {"compute": 1, "special": 4}),
    "scaled_ln": VectorInstruction(23, {"compute": 2, "special": 4}),
    "mask": VectorInstruction(6, {"compute": 1}),
    "shuffle": VectorInstruction(8, {"compute": 1}),
    "interleave": VectorInstruction(8, {"compute": 2}),
}


class TileLoop(NamedTuple):
    """A Tile op takes `(per_register * registers in a row + per_row) * rows + fixed` cycles."""

    per_register: float
    per_row: float
    fixed: float


# A Tile op's loop row by row, and as one flat run. The fits are from pto-isa's `formula_params.csv`.
TILE_LOOPS = {
    "binary": (TileLoop(1.87, 2.9, 44), TileLoop(1.25, 0, 55)),
    "unary": (TileLoop(1.10, 4.5, 50), TileLoop(1.06, 0, 54)),
    "exp": (TileLoop(1.86, 2.5, 62), TileLoop(1.95, 0, 63)),
    "rsqrt": (TileLoop(4, 0, 76), TileLoop(4.03, 0, 76)),
    "cast": (TileLoop(2.26, 1, 55), TileLoop(1.32, 0, 52)),
    "select": (TileLoop(3.09, 36.1, 23),) * 2,
    # The rest are assumed, from the instructions that each loop needs.
    "row_reduce": (TileLoop(1.87, 4.5, 66),) * 2,
    "col_reduce": (TileLoop(4, 0, 55),) * 2,  # one chain of dependent additions
    "gather": (TileLoop(GATHER_CYCLES, 2.9, 66),) * 2,  # a transpose too (`TTrans.hpp`)
    "strided": (TileLoop(2, 0, 55),) * 2,
    "sort": (TileLoop(16, 2.9, 66),) * 2,
}


@dataclass(frozen=True)
class Fitted:
    """The constants that `bench/calibration.py --fit` finds. docs/timing.md says on which timings."""

    launch_cycles: float = 2140
    dispatch_cycles: float = 23  # between the starts of two blocks
    copy_cycles: float = 36.2  # the least that a copy to or from global memory holds its pipe
    l2_latency_cycles: float = 96.1
    memory_latency_cycles: float = 613
    memory_row_bytes: float = 10.7  # what each separate row costs in memory bandwidth
    missed_row_cycles: float = 5.44  # a core has only so many rows on their way from memory
    burst_cycles: float = 326  # for which a block can save up its share of a bandwidth
    matmul_cycles: float = 4.77  # on top of one for each fractal product
    pipe_signal_cycles: float = 3.75
    core_signal_cycles: float = 230


FITTED = Fitted()


@dataclass(frozen=True)
class Chip:
    name: str
    blocks: int  # one cube core and two vector cores each
    memory_bytes_per_us: float

    @property
    def streamed_bytes_per_us(self) -> float:
        """What the best published streams reach: 1.6 TB/s of the 950PR's 1.64 (`data_copy`)."""
        return self.memory_bytes_per_us * 1.6 / 1.64

    @property
    def launch_us(self) -> float:
        """Of an empty kernel on every block."""
        return (FITTED.launch_cycles + FITTED.dispatch_cycles * (self.blocks - 1)) / CLOCK_MHZ


DEFAULT_CHIP = "950PR_958x"
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("950PR_958x", 32, 1.64e6),
        Chip("950PR_957x", 28, 1.64e6),  # its platform file implies 1.43, but streams of 1.7 are published
        Chip("950DT_957x", 28, 3.7e6),
        Chip("950DT_958x", 32, 3.2e6),
        Chip("950DT_9581", 32, 4.2e6),
        Chip("950DT_9581x", 32, 4.2e6),
    )
}
