"""Vector ops that move elements by index, sort them or count them.

A sort works on 8-byte records: a value, padded to 4 bytes, and then its 32-bit index.
"""

from __future__ import annotations

from collections.abc import Callable

from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import (
    FLOATS,
    INT16S,
    INT32S,
    STORABLE,
    option,
    output,
    require,
    require_dtype,
    require_one_dtype,
    require_row_major,
    scratch,
    tile,
    tile_type,
)
from pto_inductor.ir.ops.record import Access, OpRecord, Param
from pto_inductor.ir.types import DType, Pipe

SORT_GROUP = 32
RECORD_BYTES = 8
MERGE_WAYS = 4
GREATER_THAN = 4  # `gather`'s `cmp_mode`; any other means equal
# `gathermask`'s `pattern_mode`: the first column taken, and the step.
PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}
_WHOLE_BYTES = tuple(dtype for dtype in STORABLE if dtype.bits >= 8)


def _check_same_size(op: Op) -> None:
    require_row_major(op, "out", "src")
    sizes = {tile_type(op, name).dtype.bits for name in ("out", "src")}
    require(op, len(sizes) == 1, "`out` and `src` must have elements of one size")


def _check_gather(op: Op) -> None:
    if "cmp_tmp" in op.operands:
        require_dtype(op, "out", INT32S)
        require_dtype(op, "tmp", INT32S)
    else:
        _check_same_size(op)
        require_dtype(op, "idx", (*INT16S, *INT32S))


def _check_gatherb(op: Op) -> None:
    _check_same_size(op)
    require_dtype(op, "offsets", INT32S)


def _check_scatter(op: Op) -> None:
    _check_same_size(op)
    require_dtype(op, "idx", INT32S if tile_type(op, "src").dtype.bits >= 32 else INT16S)


def _check_sort(op: Op) -> None:
    require_row_major(op)
    require_one_dtype(op, "dst", "src")
    require_dtype(op, "idx", INT32S)


def _check_merge(op: Op) -> None:
    require_one_dtype(op)
    require(op, tile_type(op, "dst").shape[0] == 1, "merges tiles of one row")
    if "block_len" in op.options:
        length, size = op.options["block_len"], tile_type(op, "dst").dtype.bits // 8
        legal = type(length) is int and length > 0 and length * size % RECORD_BYTES == 0
        require(op, legal, f"`block_len` counts the elements of whole records, and cannot be {length!r}")


def _check_histogram(op: Op) -> None:
    require_dtype(op, "dst", (DType.UINT32,))
    require_dtype(op, "idx", (DType.UINT8,))
    require(op, tile_type(op, "dst").shape[1] >= 256, "`dst` needs 256 columns, one for each value of a byte")


def _record(
    name: str, summary: str, dtypes: tuple[DType, ...], check: Callable[[Op], None], *params: Param
) -> OpRecord:
    return OpRecord(name, summary, name, params, Pipe.V, dtypes, check=check)


RECORDS = (
    _record(
        "gather",
        "`out = src.flat[idx]`. Given five tiles, each row of `out` lists the positions where `src` equals "
        "(with `cmp_mode=4`, exceeds) that row's entry of `idx`, and `tmp` gets the bytes listed.",
        _WHOLE_BYTES,
        _check_gather,
        output(),
        tile("src"),
        tile("idx"),
        tile("tmp", access=Access.WRITE, default=None),
        scratch("cmp_tmp", default=None),
        option("cmp_mode", tuple(range(6)), default=0),
        option("offset", default=0),
    ),
    _record(
        "gatherb",
        "Fill each 32-byte block of `out` from the byte of `src` that `offsets` gives.",
        _WHOLE_BYTES,
        _check_gatherb,
        output(),
        tile("src"),
        tile("offsets"),
    ),
    _record(
        "gathermask",
        "Take every second column of `src` (`pattern_mode` 1 and 2), every fourth (3 to 6), or all (7).",
        _WHOLE_BYTES,
        _check_same_size,
        output(),
        tile("src"),
        option("pattern_mode", tuple(PATTERNS)),
    ),
    _record(
        "scatter",
        "Clear `out`, then `out.flat[idx] = src`.",
        _WHOLE_BYTES,
        _check_scatter,
        output(),
        tile("src"),
        tile("idx"),
    ),
    _record(
        "sort32",
        "Sort each 32 columns of `src`, largest first, into 8-byte records of a value and its `idx`.",
        FLOATS,
        _check_sort,
        output("dst"),
        tile("src"),
        tile("idx"),
        scratch(default=None),
    ),
    _record(
        "mrgsort",
        "Merge each four sorted lists of records, `block_len` elements long, into one.",
        FLOATS,
        _check_merge,
        output("dst"),
        tile("src"),
        option("block_len"),
    ),
    _record(
        "mrgsort2",
        "Merge two to four sorted lists of records. With `exhausted`, stop when one of them runs out.",
        FLOATS,
        _check_merge,
        tile("src0"),
        tile("src1"),
        output("dst"),
        scratch(),
        tile("src2", default=None),
        tile("src3", default=None),
        option("exhausted", (False, True), default=False),
    ),
    _record(
        "histogram",
        "Each row's running count of its highest bytes; or of the lowest, where the others equal `idx`.",
        (DType.UINT16, DType.UINT32),
        _check_histogram,
        output("dst"),
        tile("src"),
        tile("idx"),
        option("is_msb", (False, True)),
    ),
)
