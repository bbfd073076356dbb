"""C++ for the `vf` ops that move data between lanes, and so work on whole registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pto_inductor.chip import DATA_BLOCK_BYTES, REGISTER_BYTES
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import DuplicatePos, PackPart
from pto_inductor.targets.cpu.code import Code, element_type, expression, unsupported
from pto_inductor.targets.cpu.lanes import reduction
from pto_inductor.targets.cpu.vector.passes import Uses, mask_size
from pto_inductor.targets.cpu.vector.strip import WORD, Prepared, Strip, array_of, choose

# For a load of lanes of `size` bytes: the lane in memory that lane `i` of each result takes.
_SPREADS = {
    "US": ("i / 2",),
    "DS": ("2 * i",),
    "UNPK": ("i % 2 ? -1 : i / 2",),
    "BLK": ("i % (32 / {size})",),
    "E2B": ("i / (32 / {size})",),
    "DINTLV": ("2 * i", "2 * i + 1"),
}


@dataclass(frozen=True)
class Across:
    code: Code
    prepared: Prepared
    uses: Uses

    def gathered(self, *registers: Any) -> str:
        """A copy of registers, side by side. Indexing the originals would force them into memory."""
        copy = self.code.name("registers")
        self.code.line(f"Register {copy}[{len(registers)}];")
        with self.code.block("EACH_STRIP"):
            strip = Strip(self.code, self.prepared, {})
            for number, register in enumerate(registers):
                self.code.line(f"{copy}[{number}][s] = {strip.read(register).bits};")
        return copy

    def pick(self, size: int, origin: str, source: str) -> str:
        picked = self.code.name("picked")
        self.code.line(f"Register {picked};")
        self.code.line(
            f"pick_lanes<u{8 * size}>({picked}, {origin}, [](int i) LAMBDA {{ return {source}; }});"
        )
        return picked

    def assign(self, register: Any, strip: str) -> None:
        self.code.line(f"EACH_STRIP {array_of(register)}[s] = {strip};")


def _reads_only_first_lane(op: Op) -> bool:
    if op.record.form == "vf.store":
        return op.options["dist"].kind == "FIRST_ELEMENT"
    return op.record.form == "vf.full" and op.options["pos"] is DuplicatePos.LOWEST


def _reduce(across: Across, op: Op) -> None:
    code, result = across.code, op.results[0]
    if lane_bytes(result.dtype) != WORD or op.options["datablock"]:
        unsupported(op, "by blocks, or on other than 32-bit lanes")
    type_, active = element_type(op, result.dtype), code.name("active")
    identity, combine = reduction(op, type_)
    code.line(f"Register {active};")
    with code.block("EACH_STRIP"):
        strip = Strip(code, across.prepared, {})
        bits, flag = strip.read(op.operands["src"]).bits, strip.active(op, 0)
        code.line(f"{active}[s] = {choose(flag, bits, f'(Words){identity}')};")
    total = code.let("total", f"reduce_register<{type_}>({active}, {combine})")
    first = f"(Words){total}"
    if not all(map(_reads_only_first_lane, across.uses.readers[result.name])):
        place = "Words{}" if op.record.meaning is np.add else f"first_lane_of<{type_}>({active}, {total})"
        first = code.let(
            "first", f"lane_numbers() == 0 ? {first} : lane_numbers() == 1 ? {place} : Words{{}}"
        )
    across.assign(result, f"s ? Words{{}} : {first}")


def _two_way(across: Across, op: Op) -> None:
    size = mask_size(op) if is_mask(op.results[0]) else lane_bytes(op.results[0].dtype)
    both, lanes = across.gathered(*sources(op)), REGISTER_BYTES // size
    for half, result in enumerate(op.results):
        interleaved = f"i % 2 * {lanes} + i / 2 + {half * lanes // 2}"
        source = interleaved if op.record.form == "vf.interleave" else f"2 * i + {half}"
        across.assign(result, f"{across.pick(size, both, source)}[s]")


def _pack(across: Across, op: Op) -> None:
    size = 1 if is_mask(op.results[0]) else lane_bytes(op.results[0].dtype)
    half, part = REGISTER_BYTES // size // 2, int(op.options["part"] is PackPart.UPPER)
    picked = across.pick(
        size, across.gathered(op.operands["src"]), f"i / {half} == {part} ? i % {half} * 2 : -1"
    )
    across.assign(op.results[0], f"{picked}[s]")


def _unpack(across: Across, op: Op) -> None:
    source = op.operands["src"]
    size = 1 if is_mask(source) else lane_bytes(dtype_of(source))
    first = REGISTER_BYTES // size // 2 * (op.options["part"] is PackPart.UPPER)
    strip = f"{across.pick(size, across.gathered(source), f'i % 2 ? -1 : {first} + i / 2')}[s]"
    if not is_mask(source) and dtype_of(source).numpy.kind == "i":
        strip = (
            f"(Words)((Vector<i{16 * size}, VECTOR_BYTES / {2 * size}>){strip} << {8 * size} >> {8 * size})"
        )
    across.assign(op.results[0], strip)


def _gather(across: Across, op: Op) -> None:
    if "tile" in op.operands or lane_bytes(op.results[0].dtype) != WORD:
        unsupported(op, "from a tile, or on other than 32-bit lanes")
    both = across.gathered(op.operands["src"], op.operands["indices"])
    across.assign(op.results[0], f"gather_strip({both}[0], {both}[1][s])")


def _load(across: Across, op: Op) -> None:
    dist, (window, offset, site) = op.options["dist"], across.prepared.places[op]
    if dist.kind == "BLOCKS":
        across.assign(op.results[0], f"{_move_blocks(across, op, 'false', op.operands['mask'])}[0][s]")
        return
    alignment = min(DATA_BLOCK_BYTES, 8 * dist.lane_bytes if dist.kind == "E2B" else REGISTER_BYTES)
    origin = across.code.let("origin", f"{window}.at({offset}, 1, {alignment}, {site})")
    for result, source in zip(op.results, _SPREADS[dist.kind], strict=True):
        across.assign(
            result, f"{across.pick(dist.lane_bytes, origin, source.format(size=dist.lane_bytes))}[s]"
        )


def _move_blocks(across: Across, op: Op, stores: str, value: Any) -> str:
    window, offset, site = across.prepared.places[op]
    copy, stride = across.gathered(value, op.operands["mask"]), expression(op.operands["block_stride"])
    across.code.line(f"{window}.move_blocks<{stores}>({offset}, {stride}, {copy}[0], {copy}[1], {site});")
    return copy


def _store(across: Across, op: Op) -> None:
    code, dist, (window, offset, site) = across.code, op.options["dist"], across.prepared.places[op]
    size = dist.lane_bytes
    if dist.kind == "BLOCKS":
        _move_blocks(across, op, "true", op.operands["src"])
    elif dist.kind == "FIRST_ELEMENT":
        copy = across.gathered(op.operands["src"])
        code.line(f"write({window}.at({offset}, {size}, {size}, {site}), read<u{8 * size}>({copy}));")
    elif dist.kind == "UNALIGNED":
        copy, count = (
            across.gathered(op.operands["src"]),
            code.let("count", expression(op.operands["count"]), "i64"),
        )
        code.refuse_unless(f"u64({count}) <= REGISTER_BYTES", "it stores more than a register")
        code.line(
            f"if ({count}) __builtin_memcpy({window}.at({offset}, {count}, 1, {site}), {copy}, {count});"
        )
    elif dist.kind == "INTLV":  # the chip ignores the mask here
        both, lanes = across.gathered(op.operands["src"], op.operands["src1"]), REGISTER_BYTES // size
        to = code.let("to", f"{window}.at({offset}, 2 * REGISTER_BYTES, {DATA_BLOCK_BYTES}, {site})")
        for half in (0, 1):
            picked = across.pick(size, both, f"i % 2 * {lanes} + i / 2 + {half * lanes // 2}")
            code.line(f"__builtin_memcpy({to} + {half} * REGISTER_BYTES, {picked}, REGISTER_BYTES);")
    else:
        unsupported(op, f"as {dist.kind} of {8 * size}-bit lanes")


FORMS: dict[str, Callable[[Across, Op], None]] = {
    "vf.reduce": _reduce,
    "vf.interleave": _two_way,
    "vf.de_interleave": _two_way,
    "vf.pack": _pack,
    "vf.unpack": _unpack,
    "vf.gather": _gather,
    "vf.load": _load,
    "vf.store": _store,
}
