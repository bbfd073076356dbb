"""Every difference between the two revisions of the language: the August 2026 snapshot, and later PyPTO."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass

from pto_inductor.errors import KernelError, RevisionWarning, Span
from pto_inductor.ir.types import DType


@dataclass(frozen=True)
class Revision:
    """What the spellings that both revisions share mean in one of them."""

    name: str
    title: str  # as a message calls it
    literal_decimals: int | None  # how many survive in a float constant; None for all
    counter: DType  # of a loop outside vector functions
    counter_assigns_name: bool  # whether a scalar that was named as a counter has its last value afterwards
    quotient: str  # the operators of the IR that a run-time `//` and `%` become
    remainder: str
    compact: int  # the default of a `TileType`
    least_element_bits: int  # of an element, when the tiles of a group lie back to back
    widens_elements: bool  # whether an integer element is read as 64 bits
    bare_launch_fills_chip: bool  # `kernel(...)`, without a number of blocks
    pipeline_reads_text: bool  # whether the auto pipeline finds groups and their spaces by how they are spelt
    takes_older_spellings: bool  # whether we accept, with a warning, what only the other revision has

    def has(self, spelling: str) -> bool:
        return spelling not in ONE_SIDED or ONE_SIDED[spelling].revision is self

    def admit(self, spelling: str, span: Span) -> None:
        """Refuses, or warns of, a spelling that this revision lacks."""
        if self.has(spelling):
            return
        only = ONE_SIDED[spelling]
        message = f"{self.title} does not have {spelling}"
        if not self.takes_older_spellings:
            raise KernelError(message, span, only.instead or f"the language `{only.revision.name}` has it")
        warn(f"{message}: {only.instead}", span)


SNAPSHOT = Revision(
    "snapshot",
    "the August snapshot of PyPTO",
    literal_decimals=6,
    counter=DType.UINT64,
    counter_assigns_name=False,
    quotient="//",
    remainder="%",
    compact=0,
    least_element_bits=8,
    widens_elements=False,
    bare_launch_fills_chip=False,
    pipeline_reads_text=True,
    takes_older_spellings=False,
)
LATER = Revision(
    "later",
    "later PyPTO",
    literal_decimals=None,
    counter=DType.INT64,
    counter_assigns_name=True,
    quotient="floor_div",
    remainder="floor_mod",
    compact=1,
    least_element_bits=4,
    widens_elements=True,
    bare_launch_fills_chip=True,
    pipeline_reads_text=False,
    takes_older_spellings=True,
)
REVISIONS = {revision.name: revision for revision in (LATER, SNAPSHOT)}


@dataclass(frozen=True)
class Only:
    revision: Revision
    instead: str = ""  # what to write for the other revision
    printed_away: bool = False  # whether the printer writes something that both revisions have


# Spellings that are no plain name or keyword.
SPARE_ROWS_BY_DEFAULT = "a default of `compact` that keeps the spare rows of an NZ tile in UB"
FLOAT_DIVISION = "`//` and `%` on run-time floats"
FLOAT_TO_STAGE = "float arguments of a delayed stage"
ARRAY_TO_STAGE = "array arguments of a delayed stage"
HANDOFF_IN_HELPER = "helpers that use a tile which the auto pipeline hands between cores"
HANDOFF_IN_PLACE = "stages that both read and write a tile which is handed between cores"
HANDOFF_IN_ANY_OP = "events for a handed-over tile in this op, or as a scratch tile"
SCALED_TO_UINT8_OR_BF16 = "a scaled result of UINT8 or BF16"
SCALE_TILE_WITH_OPTIONS = "a scale tile together with relu_pre_mode, phase or order"
ACC_TO_MAT = "a move from Acc to Mat, or an insert from Acc"
PLAIN_L1_TILE = "ND and DN tiles in L1"
FRACTAL_SLICE = "slices of NZ, L1 and L0C tiles"
MERGED_ROWS = "an `order` of three axes"
SEVERAL_ORDERS = "copies of one tensor with different `order`s"
THREADS_BY_SUBSCRIPT = "`function[threads](...)`"
SIMT_KERNEL = 'jit(mode="simt")'
SIMT_OPS = "the barriers, atomics, maths and warp ops of pl.simt"
SIZED_STORE = "the members of pl.StoreDist that name a width, other than NORM_B16 and INTLV_B32"
MULTIPLY_BY_INTEGER = "vf.muls by an integer literal"
MERGING_ARITHMETIC = "MERGING in vf.add, vf.max and vf.min"
ADDRESS_BY_STRIDES = "vf.create_addr_reg(stride, ...)"
ADDRESS_BY_PAIRS = "vf.create_addr_reg(index, stride, ...)"
WHILE_IN_VECTOR_FUNCTION = "`while` in a vector function"
SCALAR_FROM_BRANCH = "a scalar that a run-time `if` of a vector function assigns, and that is read after it"
ARCH_ENUM = "NpuArch"
AUTOMATIC_MUTEXES = 'mutex_ids="auto"'

_NEW_NAMES = """
    system.enable_hf32 system.disable_hf32 system.set_hf32_round_mode astype ceil floor or_ not_ rem
    atomic_add atomic_sub atomic_max atomic_min atomic_and atomic_or atomic_xor atomic_exch atomic_cas
    atomic_inc atomic_dec atomic_load atomic_store dynamic_input_ptr dynamic_input_dim mark_stamp
    system.icache_preload system.dsb system.wait_pre_task_end system.set_next_task_start
    set_saturation_flag get_saturation_flag set_ctrl_spr get_ctrl_spr reset_ctrl_spr get_cycle
"""
_NEW_KEYWORDS = """
    move(phase=) insert(phase=) insert(scale=) insert(relu_pre_mode=) dump_data(logical_order=)
    load(l2_cache_mode=) load_tile(l2_cache_mode=) store(l2_cache_mode=) store_tile(l2_cache_mode=)
"""
_NEW_VECTOR_NAMES = """
    squeeze_store_unalign squeeze_store_unalign_post div(precision=) log2(precision=) log10(precision=)
    truncate(round_mode=)
"""
_NEW_SHORTHANDS = """
    reinterpret gemm gemm_mx tensor_view init_output ceildiv scalar_abs array prod expand_add expand_expdif
    make_tensor(depth=) make_tensor(fwd_ids=) make_tensor(bwd_ids=)
"""

# The Tile ops in which later PyPTO's auto pipeline lets a stage use a tile that is handed between cores.
HANDOFF_OPS = """
    getval setval load load_tile store store_tile move insert transpose set_validshape expands fill_index
    matmul matmul_acc matmul_mx matmul_mx_acc add sub mul div and_ xor maximum add_relu axpy neg abs relu
    cast select eq quant dequant sum
""".split()  # noqa: SIM905

# What only one revision has: `pl.name`, `vf.name`, `pl.name(keyword=)`, or one of the phrases above.
ONE_SIDED: dict[str, Only] = {
    "pl.make_tile(size=)": Only(SNAPSHOT, "leave it out, since the size follows from the type", True),
    "vf.subs": Only(SNAPSHOT, "use vf.adds with the negated scalar", True),
    "pl.addc": Only(SNAPSHOT, "use pl.add twice", True),
    "PipelineConfig(sync_only=)": Only(SNAPSHOT, "use preload=0", True),
    **{
        f"vf.{name}(cmp_dtype=)": Only(SNAPSHOT, "give both sources that type with vf.bit_cast")
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    SPARE_ROWS_BY_DEFAULT: Only(SNAPSHOT, "they are kept here, but write compact=0", True),
    **{f"pl.{name}": Only(LATER) for name in (_NEW_NAMES + _NEW_KEYWORDS).split()},
    **{f"pl.{name}": Only(LATER, printed_away=True) for name in _NEW_SHORTHANDS.split()},
    **{f"vf.{name}": Only(LATER) for name in _NEW_VECTOR_NAMES.split()},
    SIZED_STORE: Only(LATER, "leave the width out, and give the register that width with vf.bit_cast"),
    MULTIPLY_BY_INTEGER: Only(LATER, "write a float, or use vf.full and vf.mul"),
    MERGING_ARITHMETIC: Only(SNAPSHOT, "keep the old lanes with vf.select"),
    ADDRESS_BY_STRIDES: Only(LATER, "put each loop's counter before its stride", True),
    ADDRESS_BY_PAIRS: Only(SNAPSHOT, "give only the strides, one for each loop around it", True),
    FLOAT_DIVISION: Only(LATER, "use integers"),
    FLOAT_TO_STAGE: Only(LATER, "pass it inside pl.make_tuple(...), or it is truncated to an integer", True),
    ARRAY_TO_STAGE: Only(LATER, "pass its items one by one", True),
    HANDOFF_IN_HELPER: Only(LATER, "use it in the stage itself, or in a vector function", True),
    HANDOFF_IN_PLACE: Only(LATER, "compute in a tile of the stage's own", True),
    HANDOFF_IN_ANY_OP: Only(SNAPSHOT, "move it to a tile of the stage's own, or use a vector function", True),
    SCALED_TO_UINT8_OR_BF16: Only(LATER, "scale to INT8 or FP16"),
    SCALE_TILE_WITH_OPTIONS: Only(
        LATER,
        "use a scalar scale: a tile cannot be used together with relu_pre_mode, "
        "and cannot be combined with phase or order",
    ),
    ACC_TO_MAT: Only(LATER, "go through UB"),
    PLAIN_L1_TILE: Only(LATER, "use pl.NZ or pl.ZN"),
    FRACTAL_SLICE: Only(LATER, "pass an `offset` to pl.move"),
    MERGED_ROWS: Only(LATER, "load one matrix at a time"),
    SEVERAL_ORDERS: Only(LATER),
    "pl.simt.launch": Only(SNAPSHOT, "write function[threads](...)", printed_away=True),
    THREADS_BY_SUBSCRIPT: Only(LATER, "use pl.simt.launch", printed_away=True),
    SIMT_KERNEL: Only(LATER, "launch a SIMT function from a vector section", printed_away=True),
    SIMT_OPS: Only(LATER),
    WHILE_IN_VECTOR_FUNCTION: Only(SNAPSHOT, "loop over pl.range"),
    SCALAR_FROM_BRANCH: Only(SNAPSHOT, "choose it outside the function, and pass it in"),
    ARCH_ENUM: Only(LATER),
    AUTOMATIC_MUTEXES: Only(LATER, "list the ids", True),
}

# Keywords that the vendor renamed before either revision, and that older kernels still have.
RENAMED_KEYWORDS = {"tile_dims": "order"}


def spelling_of(name: str, keyword: str | None = None) -> str:
    """How `ONE_SIDED` lists the function that the op table calls `name`, or one of its keywords."""
    function = name if name.startswith("vf.") else f"pl.{name}"
    return f"{function}({keyword}=)" if keyword else function


def chosen() -> Revision:
    """The revision that `PTO_LANGUAGE` asks for."""
    name = os.environ.get("PTO_LANGUAGE") or LATER.name
    if name not in REVISIONS:
        raise ValueError(f"unknown language {name!r} in PTO_LANGUAGE: choose one of {', '.join(REVISIONS)}")
    return REVISIONS[name]


def of_package(language: object) -> Revision:
    """The revision of the vendor's own `pypto_pro.language`, which has no version of its own."""
    return LATER if hasattr(language, "reinterpret") else SNAPSHOT


def warn(text: str, span: Span) -> None:
    warnings.warn_explicit(text, RevisionWarning, span.file, span.line)
