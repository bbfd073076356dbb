"""`vf` ops that move data between UB and registers. `addressing.py` gives their many spellings one form."""

from __future__ import annotations

from pto_inductor.ir.nodes import Address, Op, Register, RegisterKind
from pto_inductor.ir.ops.record import Access, Kind, Param
from pto_inductor.ir.ops.vf.common import (
    MASK,
    address,
    dtype_of,
    is_mask,
    is_vector,
    lane_bytes,
    like_source,
    one,
    operand,
    option,
    record,
    require,
)
from pto_inductor.ir.ops.vf.enums import DataCopyMode, LoadDist, MemBarMode, StoreDist
from pto_inductor.ir.revisions import SIZED_STORE
from pto_inductor.ir.types import DType, Space

POST_UPDATE = option("post_update", False)
COPY_MODE = option("data_copy_mode", DataCopyMode.NORM)
STRIDE = operand("stride", Kind.SCALAR, optional=True)
BLOCK_STRIDES = (option("block_stride", 0), option("repeat_stride", 0))
OFFSET = operand("offset", Kind.SCALAR, Kind.SCALARS, Kind.REGISTER, Kind.MASK, optional=True)


def moves_blocks(op: Op) -> bool:
    return op.options["data_copy_mode"] is not DataCopyMode.NORM


def interleaves(op: Op) -> bool:
    return op.options["dist"].name.startswith("INTLV")


def _loaded(op: Op) -> tuple[Register, ...]:
    return like_source(op) * (2 if op.options["dist"].name.startswith("DINTLV") else 1)


def _loaded_unaligned(op: Op) -> tuple[Register, ...]:
    return (Register("", RegisterKind.VECTOR, op.options["dtype"] or dtype_of(op.operands["src_ptr"])),)


def _check_load(op: Op) -> None:
    offset, dist = op.operands.get("offset"), op.options["dist"]
    require(
        is_mask(offset) == moves_blocks(op),
        op,
        "takes a mask in place of the offset with `data_copy_mode=`, and only then",
    )
    require(not is_vector(offset), op, "cannot take a vector as its offset", "use vf.gather")
    if is_mask(op.results[0]):
        require(dist.name in ("NORM", "US", "DS"), op, f"cannot load a mask with {dist.name}")
    elif offset is None:
        require(dist is LoadDist.NORM, op, f"needs an offset with {dist.name}", "pass 0")


def _check_store(op: Op) -> None:
    third, fourth = op.operands.get("mask"), op.operands.get("offset")
    if is_mask(op.operands["src"]):
        dist = op.options["dist"]
        require(dist in (StoreDist.NORM, StoreDist.PACK), op, f"cannot store a mask with {dist.name}")
    elif interleaves(op):
        require(is_vector(third) and is_mask(fourth), op, "needs two registers and then a mask to interleave")
        require(not op.options["post_update"] and not moves_blocks(op), op, "cannot interleave with a stride")
    else:
        require(is_mask(third), op, "needs a mask as its third argument")
        require(not is_mask(fourth) and not is_vector(fourth), op, "needs a number as its offset")
        require(
            not (moves_blocks(op) and isinstance(fourth, tuple)), op, "needs a number as its block stride"
        )


def _sized_store(op: Op) -> list[str]:
    name = op.options["dist"].name
    return [SIZED_STORE] if "_B" in name and name not in ("NORM_B16", "INTLV_B32") else []


def _check_indices(op: Op, data: DType, indices: DType) -> None:
    widths = {1: (16,), 2: (16, 32), 4: (32,), 8: (32, 64)}[lane_bytes(data)]
    require(
        not indices.is_float and indices.bits in widths,
        op,
        f"needs integer indices of {' or '.join(map(str, widths))} bits for {data!r}, not {indices!r}",
    )


def _check_gather(op: Op) -> None:
    source, indices = op.operands["src"], dtype_of(op.operands["indices"])
    if not isinstance(source, Address):
        require(indices.bits == dtype_of(source).bits, op, "needs indices as wide as the register's lanes")
        return
    require("mask" in op.operands, op, "needs a mask to read a tile")
    _check_indices(
        op,
        DType.UINT32 if op.options["data_copy_mode"] is DataCopyMode.DATA_BLOCK_LOAD else dtype_of(source),
        indices,
    )


RECORDS = (
    record(
        "load_align",
        "Loads a register from a 32-byte boundary. `dist` broadcasts, unpacks or splits on the way.",
        "load",
        (
            address("src", Access.READ),
            OFFSET,
            option("dist", LoadDist.NORM),
            COPY_MODE,
            *BLOCK_STRIDES,
            POST_UPDATE,
        ),
        "load",
        results=_loaded,
        check=_check_load,
    ),
    record(
        "store_align",
        "Stores the active lanes at a 32-byte boundary. To interleave, pass two before the mask. "
        "With `data_copy_mode`, the arguments after the mask are the block stride and the repeat stride.",
        "store",
        (
            address("dst", Access.WRITE),
            operand("src", Kind.REGISTER, Kind.MASK),
            operand("mask", Kind.MASK, Kind.REGISTER, Kind.SCALAR, optional=True),
            OFFSET,
            STRIDE,
            option("dist", StoreDist.NORM),
            COPY_MODE,
            *BLOCK_STRIDES,
            POST_UPDATE,
        ),
        "store",
        check=_check_store,
        depends_on=_sized_store,
    ),
    record(
        "load",
        "Loads a register from any address, which then advances by `stride`.",
        "load",
        (address("src_ptr", Access.READ), STRIDE, POST_UPDATE, option("repeat_stride"), option("count")),
        "strided_load",
        results=like_source,
    ),
    record(
        "store",
        "Stores the first `count` lanes at any address, which then advances past them.",
        "store",
        (
            address("dst_ptr", Access.WRITE),
            operand("src"),
            operand("count", Kind.SCALAR, optional=True),
            POST_UPDATE,
            option("repeat_stride"),
        ),
        "strided_store",
    ),
    record(
        "load_unalign_init",
        "The state of a run of unaligned loads.",
        "declare",
        (),
        None,
        results=one(RegisterKind.UNALIGN),
    ),
    record(
        "load_unalign_pre",
        "Starts a run of unaligned loads.",
        "declare",
        (operand("ureg"), address("src_ptr", Access.READ)),
        "load",
    ),
    record(
        "load_unalign",
        "Loads a register from any address, which then advances by `stride`.",
        "load",
        (operand("ureg"), address("src_ptr", Access.READ), STRIDE, POST_UPDATE),
        "load",
        results=_loaded_unaligned,
    ),
    record(
        "unalign_reg_for_store",
        "The state of a run of unaligned stores.",
        "declare",
        (),
        None,
        results=one(RegisterKind.UNALIGN),
    ),
    record(
        "store_unalign",
        "Stores `stride` lanes at any address. With no stride, appends the lanes of the last `squeeze`.",
        "store",
        (
            address("dst_ptr", Access.WRITE),
            operand("src", Kind.REGISTER, Kind.MASK),
            operand("align_reg"),
            STRIDE,
            POST_UPDATE,
        ),
        "store",
    ),
    record(
        "store_unalign_post",
        "Ends a run of unaligned stores.",
        "declare",
        (address("dst_ptr", Access.WRITE), operand("align_reg"), STRIDE, POST_UPDATE),
        "store",
    ),
    record(
        "squeeze_store_unalign",
        "Appends the lanes of the last `squeeze`.",
        "store",
        (address("dst_ptr", Access.WRITE), operand("src"), operand("align_reg")),
        "store",
    ),
    record(
        "squeeze_store_unalign_post",
        "Ends a run of such stores.",
        "declare",
        (address("dst_ptr", Access.WRITE), operand("align_reg")),
        "store",
    ),
    record(
        "gather",
        "Picks elements of a tile, or lanes of a register, by index. `DATA_BLOCK_LOAD` picks 32-byte blocks.",
        "gather",
        (
            Param("src", (Kind.ADDRESS, Kind.REGISTER), spaces=(Space.Vec,)),
            operand("indices"),
            operand("mask", Kind.MASK, optional=True),
            COPY_MODE,
        ),
        "gather",
        results=like_source,
        check=_check_gather,
    ),
    record(
        "scatter",
        "Stores each active lane at its own index.",
        "scatter",
        (address("base_ptr", Access.WRITE), operand("src"), operand("index"), MASK),
        "scatter",
        check=lambda op: _check_indices(op, dtype_of(op.operands["src"]), dtype_of(op.operands["index"])),
    ),
    record(
        "create_addr_reg",
        "The offset `index0 * stride0 + ...` for `load_align` and `store_align`. Later PyPTO takes only the "
        "strides: the indices count the turns of the loops around it, the outermost first.",
        "create_addr_reg",
        tuple(
            operand(f"{name}{axis}", Kind.SCALAR, optional=(name, axis) != ("index", 0))
            for axis in range(4)
            for name in ("index", "stride")
        ),
        None,
        results=one(RegisterKind.ADDRESS),
    ),
    record("clear_spr", "Restarts the position at which `store_unalign` appends.", "clear_spr", (), "mask"),
    record(
        "mem_bar",
        "Makes later accesses wait for earlier ones. Loading what this function stored needs `VST_VLD`.",
        "mem_bar",
        (option("mode", MemBarMode.VST_VLD),),
        None,
    ),
)
