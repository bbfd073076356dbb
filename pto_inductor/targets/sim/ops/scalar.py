"""What the scalar unit does itself: single elements, valid shapes, the shared mailbox and printing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pto_inductor.errors import BoundsError, KernelError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import scalar_list
from pto_inductor.ir.ops.debug import CONVERSION
from pto_inductor.ir.types import DType, Pipe
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.expressions import scalar_value
from pto_inductor.targets.sim.memory import Tensor, Tile
from pto_inductor.targets.sim.numerics import scalar_as
from pto_inductor.targets.sim.ops import fixpipe
from pto_inductor.targets.sim.ops.sync import drain_pipes
from pto_inductor.targets.sim.pipes import Lane, Site, Step
from pto_inductor.targets.sim.regions import Geometry, Region, Shape, lay_out, round_up


def _one(start: int, dtype: DType) -> Geometry:
    return Geometry(start, 1, 1, dtype.bits // 8, dtype.bits // 8)


def element(container: Tile | Tensor, offset: int) -> Region:
    if isinstance(container, Tile):
        dtype = container.type.dtype
        return container.bytes_as(dtype, (1, 1), offset * dtype.bits // 8)
    start = container.argument.start + container.byte_offset + offset * container.dtype.bits // 8
    return container.argument.region(_one(start, container.dtype), container.dtype, (1, 1))


def _read(core: Core, regions: Sequence[Region]) -> None:
    def action(lane: Lane, site: Site) -> None:
        if core.checker:
            for region in regions:
                core.checker.access(
                    lane, site, region.name, region.memory, region.footprint, False, slot=region.slot
                )
                core.checker.poison.require_defined(region, site)
        core.results = tuple(scalar_value(region.scalar(), region.dtype) for region in regions)

    core.issue(action)


def _write(core: Core, region: Region, value: Any) -> None:
    needs_no_conversion = region.dtype.is_float and type(value) is region.dtype.numpy.type
    core.execute(
        region, lambda: np.full((1, 1), value if needs_no_conversion else scalar_as(value, region.dtype))
    )


def getval(op: Op) -> Run:
    return lambda core, container, offset: _read(core, (element(container, offset),))


def setval(op: Op) -> Run:
    return lambda core, container, offset, value: _write(core, element(container, offset), value)


def _fields(core: Core, op: Op, offset: int) -> list[Region]:
    """The fields of a struct in SSBuf, laid out as C does."""
    memory, regions, position = core.block.hardware.buffer(None), [], 0
    for field in scalar_list(op, "struct_var"):
        position = round_up(position, field.dtype.bits // 8)
        regions.append(
            Region("the struct", memory, _one(offset + position, field.dtype), field.dtype, (1, 1))
        )
        position += field.dtype.bits // 8
    if offset < 0 or offset + position > len(memory.data):
        raise BoundsError(
            f"bytes {offset} to {offset + position} are outside SSBuf, which has {len(memory.data)}"
        )
    return regions


def ssbuf_load(op: Op) -> Run:
    return lambda core, struct_var, offset: _read(core, _fields(core, op, offset))


def ssbuf_store(op: Op) -> Run:
    def run(core: Core, struct_var: tuple[Any, ...], offset: int) -> None:
        for region, value in zip(_fields(core, op, offset), struct_var, strict=True):
            _write(core, region, value)

    return run


def set_validshape(op: Op) -> Run:
    def run(core: Core, tile: Tile, shape: Shape) -> None:
        rows, columns = tile.type.shape
        if core.checker and (shape[0] > rows or shape[1] > columns):
            message = f"the valid shape {list(shape)} does not fit the tile `{tile.slot.label}`"
            core.fault(BoundsError(message, hint=f"clamp it to {[rows, columns]} with pl.min"))
        tile.valid = shape

    return run


def valid_shape(op: Op) -> Run:
    def run(core: Core, tile: Tile) -> None:
        core.results = (tile.valid[op.options["axis"]],)

    return run


def _formatted(op: Op, values: Sequence[Any]) -> str:
    """Only the checked conversions are expanded. Everything else in the format stays text."""
    remaining = iter(values)

    def convert(match: Any) -> str:
        (flags, letter), value = match.groups(), next(remaining)
        if letter == "p":
            return hex(value.argument.start + value.byte_offset)
        return f"%{flags}{letter}" % (
            float(value) if letter == "f" else int(value) % 2**64 if letter in "ux" else int(value)
        )

    return CONVERSION.sub(convert, op.options["format_str"] or "")


def _location(op: Op) -> str:
    return f"[{Path(op.span.file).name}:{op.span.line}] " if op.options["loc"] else ""


def printf(op: Op) -> Run:
    return lambda core, args=(): print(_location(op) + _formatted(op, args), end="")


def check_assertion(op: Op) -> Run:
    def run(core: Core, condition: bool, args: Sequence[Any] = ()) -> None:
        if not condition:
            print(
                f"{_location(op)}Assertion failed on {core}: {op.span.text}\n{_formatted(op, args)}".rstrip()
            )

    return run


def trap(op: Op) -> Run:
    def run(core: Core) -> None:
        raise KernelError(f"{core} reached pl.trap()")

    return run


def _rows_of(
    data: Tile | Tensor, offsets: Sequence[int] | None, shapes: Sequence[int] | None
) -> list[Region]:
    if isinstance(data, Tile):
        shape, origin = shapes or data.valid, offsets or (0, 0)
        return [data.region((origin[0] + shape[0], origin[1] + shape[1]), pitch=fixpipe.compact_pitch(data))]
    *outer, width = shapes or data.shape
    corner = np.array(offsets or (0,) * len(data.shape))
    starts = (data.address(np.add(corner, (*index, 0)).tolist()) for index in np.ndindex(*outer))
    rows = (lay_out(start, (1, width), (0, 0), data.dtype.bits, False, 0) for start in starts)
    return [data.argument.region(row, data.dtype, (1, width)) for row in rows]


def dump(op: Op) -> Run:
    def run(
        core: Core, data: Tile | Tensor, offsets: Any = None, shapes: Any = None, workspace: Any = None
    ) -> None:
        regions = _rows_of(data, offsets, shapes)

        def show() -> None:
            values = np.vstack([region.read() for region in regions]) if regions else np.empty(0)
            if isinstance(data, Tile):
                name, values = data.slot.label, values[offsets[0] :, offsets[1] :] if offsets else values
            else:
                name, values = data.argument.name, values.reshape(shapes or data.shape)
            title = " ".join(filter(None, (op.options["flag"], f"`{name}` {list(values.shape)} on {core}")))
            print(f"{_location(op)}{title}")
            print(np.array2string(values, threshold=sys.maxsize if shapes else None))

        drain_pipes(core)
        core.submit(core.lanes[Pipe.S], Step(core.site, show))

    return run


EXECUTORS = {
    **{
        each.__name__: each for each in (getval, setval, ssbuf_load, ssbuf_store, set_validshape, valid_shape)
    },
    **{each.__name__: each for each in (printf, trap, dump)},
    "assert": check_assertion,
}
