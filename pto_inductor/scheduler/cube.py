"""Adds a design's matmuls, and the tiles that pass between the cube and the vector cores."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from pto_inductor import chip
from pto_inductor.ir.types import DType, Layout, Space
from pto_inductor.lowering.expr import Expr, const, postorder, substitute
from pto_inductor.scheduler.buffers import Buffer, Factor, Feed, Handoff, Product, cube_type, storage_type
from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.form import PAIR, Axis, Output, loads
from pto_inductor.scheduler.symbols import (
    Extent,
    FloorDiv,
    Larger,
    Size,
    ceil_div,
    extent,
    round_up,
    tile_size,
)
from pto_inductor.scheduler.traits import WOVEN_LANES, depth_grain, paged_factors
from pto_inductor.scheduler.vector.routines import Frame, Side, Tile, Varies

_SCALED_DEPTH = 2048


def add_product(
    design: Design,
    contraction: Expr,
    result: tuple[Axis, Axis],
    spans: Mapping[Axis, Size],
    computed: str | None = None,
    output: Output | None = None,
) -> Product:
    """`spans` are the extents of the axes that a tile holds, and `computed` the L1 tile of such a factor."""
    form, style, name, summed = design.form, design.style, contraction.detail.name, contraction.detail.axis
    is_tiled = summed not in spans or (design.prologue is not None and summed in form.inner)
    m, n, k = spans[result[0]], spans[result[1]], tile_size(summed) if is_tiled else spans[summed]
    chunked = is_tiled and not style.whole_depth
    if is_tiled and not chunked:
        design.limits[summed] = k
    loaded = [factor.detail for factor in contraction.args if factor.op == "load"]
    dtype = cube_type(loaded[0])  # a computed factor has the same

    def factor(own: Axis, axes: tuple[Axis, Axis], shape: tuple[Size, Size]) -> Factor:
        operand = next((each for each in loaded if own in each.dims), None)
        if operand is None:
            assert computed
            return Factor(computed, axes, resident=summed in form.inner)
        buffer = (
            f"{operand.name}_l1"
            if f"{operand.name}_l1" not in design.buffers
            else f"{name}_{operand.name}_l1"
        )
        if operand.made_of:
            return _fed(design, Factor(buffer, axes, operand), shape)
        made = Factor(buffer, axes, operand, design.has_steps and not chunked and form.streamed not in axes)
        layout = Layout.ZN if made.loads_transposed else None
        whole = Buffer(
            buffer, Space.Mat, shape, cube_type(operand), layout=layout, may_double=style.depth > 1
        )
        design.add(whole)
        if operand not in paged_factors(form):
            return made
        # The snapshot cannot slice a tile of L1. A like tile that starts some lines further on does the same.
        granule = design.define("GRANULE", style.granule, "keys that are copied at a time: they share a page")
        count, shift = FloorDiv(spans[form.streamed], granule), style.granule * chip.DATA_BLOCK_BYTES
        parts = dataclasses.replace(whole, name=f"{buffer}_part", alias_of=buffer, parts=count, shift=shift)
        design.add(dataclasses.replace(parts, compact=0))
        return dataclasses.replace(made, parts=parts.name)

    left, right = (
        factor(result[0], (result[0], summed), (m, k)),
        factor(result[1], (summed, result[1]), (k, n)),
    )
    # The deepest step that L0 holds, then evened out over the steps that it takes.
    grain = depth_grain(form)
    room = chip.CAPACITY["Left"] // style.depth * 8 // dtype.bits // grain
    deepest = Larger(FloorDiv(room, Larger(m, n)), 1) * grain
    even = round_up(ceil_div(k, ceil_div(k, deepest)), grain)
    step = design.define(f"{name.upper()}_STEP", even, f"of K in L0, for {name.replace('_', ' ')}")
    types = [cube_type(each.operand) if each.operand else dtype for each in (left, right)]
    product = Product(name, left, right, m, n, k, step, types[0], chunked, output)

    sides = zip(product.l0, (Space.Left, Space.Right), ((m, step), (step, n)), types, strict=True)
    for buffer, space, shape, dtype in sides:
        first = next((each.name for each in design.buffers.values() if each.space is space), None)
        design.add(Buffer(buffer, space, shape, dtype, style.depth, compact=1, alias_of=first))
    if product.is_microscaled:
        _add_scales(design, product)
    stays_put = output is not None and summed == form.streamed  # it adds up from step to step
    may_double = style.depth > 1 and not stays_put
    design.add(Buffer(product.acc, Space.Acc, (m, n), product.sum_type, compact=1, may_double=may_double))
    return product


def _add_scales(design: Design, product: Product) -> None:
    """L1 takes those of several chunks at a time, since a chunk's own fill only part of a line of memory."""
    held = product.k * Larger(FloorDiv(_SCALED_DEPTH, product.k), 1) if product.chunked else product.k
    held = design.define(f"{product.name.upper()}_SCALED", held, "of K, whose scales L1 holds")
    sides = zip((product.left, product.right), product.l0, (product.m, product.n), strict=True)
    for (factor, l0, span), layout, space in zip(
        sides, (Layout.ZZ, Layout.NN), (Space.ScaleLeft, Space.ScaleRight), strict=True
    ):
        in_l1, in_l0 = (
            (span, groups) if layout is Layout.ZZ else (groups, span)
            for groups in (FloorDiv(held, chip.MX_GROUP), FloorDiv(product.step, chip.MX_GROUP))
        )
        design.add(
            Buffer(f"{factor.buffer}_scales", Space.Mat, in_l1, DType.FP8E8M0, design.style.depth, layout)
        )
        design.add(
            Buffer(f"{l0}_scales", space, in_l0, DType.FP8E8M0, design.style.depth, compact=1, scales_of=l0)
        )


def _fed(design: Design, factor: Factor, shape: tuple[Size, Size]) -> Factor:
    """Adds the routine that makes a factor. Its lines lie as those of its main tensor do."""
    operand, turned = factor.operand, factor.loads_transposed
    assert operand is not None and operand.made_of is not None
    name, dtype = factor.buffer.removesuffix("_l1"), storage_type(operand.dtype)
    (across, along), (lines, lanes) = (each[::-1] if turned else each for each in (factor.axes, shape))
    by_lane = [each for each in loads([operand.made_of]) if along in each.dims]
    single = [each for each in by_lane if each.grain(along) == 1]
    # The even and the odd positions of a line fill one register of 16-bit lanes with no shuffle.
    may_weave = all(each.dtype.itemsize == 1 and each.dense == along and not each.grains for each in single)
    may_weave &= (
        dtype.bits == 16 and design.machine.has_pipes and along.index not in postorder([operand.made_of])
    )
    weaves = PAIR.index in postorder([operand.made_of]) or (
        may_weave
        and all(each.grain(along) in (1, 32, 64) or not each.grain(along) % WOVEN_LANES for each in by_lane)
    )
    half = round_up(ceil_div(lines, chip.VECTOR_CORES_PER_BLOCK), chip.FRACTAL_ROWS)
    half = design.define(f"{name.upper()}_LINES", half, f"of {name} that each vector core makes")
    narrowest = min(each.dtype.itemsize for each in by_lane)
    width = round_up(lanes, chip.DATA_BLOCK_BYTES // narrowest * (1 + (weaves and not single)))
    width = design.define(f"{name.upper()}_LANES", width, "padded to 32 bytes")
    whole = (half * chip.VECTOR_CORES_PER_BLOCK, width)
    layout = Layout.ZN if turned else None
    design.add(
        Buffer(
            factor.buffer,
            Space.Mat,
            whole[::-1] if turned else whole,
            dtype,
            design.style.depth,
            layout,
            locked=False,
        )
    )

    def side(axis: Axis, span: Size, word: str) -> Side:
        return Side(
            axis, span, Extent(extent(design.form, axis).length, f"{name}_first_{word}", f"{name}_{word}s")
        )

    frame = Frame(side(across, half, "line"), side(along, width, "lane"), False)
    tile, staging = stage_for_l1(design, f"{name}_made", frame, dtype)
    value = operand.made_of
    if weaves:
        frame = dataclasses.replace(
            frame, swept=side(along, FloorDiv(width, 2), "pair"), weaves=frame.swept.valid
        )
        even, odd = ({PAIR.index: const(number, torch.int64)} for number in (0, 1))
        odd |= {each.value: Expr("odd", each.dtype, (each.value,)) for each in single}
        value = Expr("weave", value.dtype, (substitute(value, even), substitute(value, odd)))
    stores = {tile: design.bind([value], frame, {})[0]}
    design.routine(
        f"make_{name}", "Makes some lines of a matmul's factor.", frame, stores, ignores_tails=True
    )
    design.feeds[factor.buffer] = Feed(f"make_{name}", tile, staging, width)
    return factor


def hand_to_vector(design: Design, product: Product, stage: int, frame: Frame) -> Tile:
    """Splits a product between the vector cores."""
    name, slots, shape = product.name, 2 if design.style.preload else 1, frame.shape(Varies.BOTH)
    if design.on_chip:
        design.add(Buffer(name, Space.Vec, shape, product.sum_type, slots, locked=False))
    else:
        design.moving_tile(name, shape, Varies.BOTH, product.sum_type)
    tile, whole = Tile(name, product.sum_type, Varies.BOTH), (product.m, product.n)
    design.handoffs[name] = Handoff(name, stage, True, slots, product.sum_type, whole, frame, tile, (name,))
    return tile


def landing_of(name: str, turned: bool) -> str:
    return f"{name}_turned_l1" if turned else f"{name}_l1"


def hand_to_cube(
    design: Design,
    name: str,
    stage: int,
    frame: Frame,
    dtype: DType,
    over: Tile | None,
    turns: Sequence[bool],
) -> Tile:
    """Returns the tile to write: `over`, if that may be overwritten. It lands in L1 once for each turn."""
    style = design.style
    lines, lanes = frame.shape(Varies.BOTH)
    whole, slots = (lines, lanes * style.sharers), max(style.preload, 2) if style.preload else 1
    landings = tuple(landing_of(name, turned) for turned in turns)
    for landing, turned in zip(landings, turns, strict=True):
        shape, layout = (whole[::-1], Layout.ZN) if turned else (whole, None)
        if design.on_chip:
            design.add(Buffer(landing, Space.Mat, shape, dtype, slots, layout, locked=False))
        else:
            design.add(Buffer(landing, Space.Mat, shape, dtype, 1, layout, may_double=style.depth > 1))
    if design.on_chip:
        tile, staging = stage_for_l1(
            design, name, frame, dtype, over if design.may_overwrite_handoffs else None
        )
    else:
        tile, staging = design.moving_tile(name, (lines, lanes), Varies.BOTH, dtype), None
    design.handoffs[name] = Handoff(name, stage, False, slots, dtype, whole, frame, tile, landings, staging)
    return tile


def stage_for_l1(
    design: Design, name: str, frame: Frame, dtype: DType, over: Tile | None = None
) -> tuple[Tile, str]:
    """Returns the tile for a routine to write, and the name of the NZ tile that `insert` reads."""
    lines, lanes = frame.shape(Varies.BOTH)
    may_double = design.style.depth > 1
    staging = Buffer(f"{name}_nz", Space.Vec, (lines, lanes), dtype, 1, Layout.NZ, 0, may_double=may_double)
    if design.machine.has_banks and design.style.vector == "vf":  # the routine stores fractals itself
        design.add(dataclasses.replace(staging, shape=(lines + 1, lanes), compact=2))
        return Tile(staging.name, dtype, Varies.BOTH, fractal=True), staging.name
    design.add(staging)
    written = over if over and dtype is over.dtype else design.tile(name, frame, Varies.BOTH, dtype)
    return written, staging.name
