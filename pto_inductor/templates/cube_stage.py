"""A stage on the cube: each product is loaded, multiplied, and handed over or stored."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pto_inductor import chip
from pto_inductor.lowering.expr import uncast
from pto_inductor.scheduler.buffers import CubeStage, Factor, Product
from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.form import Axis
from pto_inductor.scheduler.symbols import Extent, to_source
from pto_inductor.scheduler.traits import adds_in_memory
from pto_inductor.templates import handoffs
from pto_inductor.templates.links import feed_link
from pto_inductor.templates.lookups import entries_at
from pto_inductor.templates.microscales import load_fp4, load_scales, move_scales
from pto_inductor.templates.scope import Scope, plus
from pto_inductor.templates.tree import Code, call, listed


def write_cube_stage(scope: Scope, stage: CubeStage, number: int) -> Code:
    code, design = Code(), scope.design
    if design.prologue:
        frame = design.routines[design.prologue.routine].frame
        code.valid_shape(
            design.prologue.landing, *(scope.extent(side.axis).count for side in (frame.held, frame.swept))
        )
    for handoff in design.handoffs.values():
        if handoff.producer == number - 1:
            handoffs.receive_on_cube(scope, code, handoff)
    with first_pass_only(scope, code):
        for product in stage.products:
            code.comment()
            if product.output:
                _add_to_output(scope, code, product)
            else:
                _multiply(scope, code, product)
                handoffs.send_to_vector(scope, code, product)
    return code


def _add_to_output(scope: Scope, code: Code, product: Product) -> None:
    """A sum over the streamed axis stays in L0C. One over the held axis, or over heads, adds up in memory."""
    output, form = product.output, scope.design.form
    assert output is not None
    place = scope.offsets(output, *(scope.extent(axis).start for axis in form.plane(output)))
    stays, adds = product.summed == form.streamed, adds_in_memory(form, uncast(output.value))
    _multiply(scope, code, product, first=["step == 0"] * stays)
    with code.when("step == steps - 1" if stays else None):
        if adds:
            with code.when(None if stays else "step == 0"):
                why = "the last piece of work adds first, so that every run is alike"
                code.do(call("pl.system.bar_fix"), why)
        atomic = "pl.AtomicType.AtomicAdd" if adds else None
        code.call("pl.store", scope.view(output), product.acc, place, atomic=atomic)


def first_pass_only(scope: Scope, code: Code) -> contextlib.AbstractContextManager[None]:
    """Later passes read a product again from the workspace."""
    return code.when("sweep == 0" if scope.design.passes > 1 and not scope.design.on_chip else None)


@contextlib.contextmanager
def chunks_of(scope: Scope, code: Code, product: Product) -> Iterator[dict[Axis, Extent]]:
    """Goes through K by what L1 holds, and gives the extents of the chunk at hand."""
    extents = {axis: scope.extent(axis) for axis in (*product.left.axes, *product.right.axes)}
    depth, chunk = extents[product.summed], to_source(product.k)
    with code.loop("k_start", 0, depth.count, chunk) if product.chunked else code.block(None):
        if product.chunked:
            code.let("k_count", f"pl.min({chunk}, {depth.count} - k_start)")
            extents[product.summed] = Extent(depth.length, plus(depth.start, "k_start"), "k_count")
        yield extents


def _multiply(scope: Scope, code: Code, product: Product, first: Sequence[str] = ()) -> None:
    """Leaves the product in its Acc tile. It adds to what is there unless all of `first` hold."""
    scope.pick(code, product.acc)
    code.valid_shape(
        product.acc, *(scope.extent(axis).count for axis in (product.left.axes[0], product.right.axes[1]))
    )
    depth, chunk, turn = scope.extent(product.summed), to_source(product.k), "task"
    if product.chunked:
        turn, first = (
            f"task * (({depth.count} + {chunk} - 1) // {chunk}) + k_start // {chunk}",
            [*first, "k_start == 0"],
        )
    fed = [each for each in (product.left, product.right) if each.is_fed]
    with chunks_of(scope, code, product) as extents:
        for factor in (each for each in (product.left, product.right) if each.operand and each not in fed):
            with code.when("step == 0" if factor.resident else None):
                _load(scope, code, factor, extents, turn)
            if factor.resident:
                code.assign(factor.buffer, f"{factor.buffer}_tiles.current()")
        if product.is_microscaled:
            load_scales(scope, code, product)
        for factor in fed:
            scope.pick(code, factor.buffer)
            code.valid_shape(factor.buffer, *(extents[axis].count for axis in factor.axes))
            feed_link(scope.design, factor.buffer).event(code, "wait", producing=False)
        _multiply_in_steps(scope, code, product, extents, first)
        for factor in fed:
            feed_link(scope.design, factor.buffer).event(code, "set", producing=False)


def _load(scope: Scope, code: Code, factor: Factor, extents: dict[Axis, Extent], turn: str) -> None:
    """`turn` counts the loads of this factor."""
    operand, turned = factor.operand, factor.loads_transposed
    assert operand is not None
    across, along = factor.axes[::-1] if turned else factor.axes
    rank = len(scope.batch_of(operand)) + len(operand.tables) + 2
    order = listed(rank - 1, rank - 2) if turned else None

    def copy(tile: str, start: str) -> None:
        with entries_at(scope, code, operand, start) as (entries, line):
            if operand.is_fp4:
                load_fp4(scope, code, factor, entries, extents)
                return
            place = scope.offsets(operand, line, extents[along].start, entries)
            code.call("pl.load", tile, scope.view(operand, turned), place, order=order)

    if factor.parts is None:
        scope.pick(code, factor.buffer)
        code.valid_shape(factor.buffer, *(extents[axis].count for axis in factor.axes))
        copy(factor.buffer, extents[across].start)
        return
    slot, parts = f"{factor.buffer}_slot", to_source(scope.design.buffers[factor.parts].parts)
    code.let(slot, f"({turn}) % {scope.plan.slots[factor.buffer]}")
    code.assign(factor.buffer, f"{factor.buffer}_tiles[{slot}]")
    code.valid_shape(factor.buffer, *(extents[axis].count for axis in factor.axes))
    with code.loop("key_offset", 0, extents[across].count, "GRANULE"):
        code.assign(factor.parts, f"{factor.parts}_tiles[{slot} * ({parts}) + key_offset // GRANULE]")
        keys = f"pl.min(GRANULE, {extents[across].count} - key_offset)"
        code.valid_shape(
            factor.parts, *(keys if axis == across else extents[axis].count for axis in factor.axes)
        )
        copy(factor.parts, f"{extents[across].start} + key_offset")


def _turn_in_l0(design: Design, product: Product) -> int | str | None:
    """Matmuls share L0, and each takes the slot after that of the one before, so that they overlap.

    An odd number of them starts on another slot in each beat of the pipeline, where late ones lag.
    """
    products = design.products
    if len(products) == 1:
        return None
    turn = products.index(product)
    if len(products) % 2 == 0:
        return turn
    lag = design.style.preload if product.summed not in design.form.inner else 0
    return plus("task", str((turn + lag) % 2))


def _multiply_in_steps(
    scope: Scope, code: Code, product: Product, extents: dict[Axis, Extent], first: Sequence[str]
) -> None:
    plan, depth = scope.plan, extents[product.summed]
    m, n, k = extents[product.left.axes[0]].count, extents[product.right.axes[1]].count, depth.count
    stepped = plan.value(product.step) < plan.value(product.k)
    slot = None if stepped else _turn_in_l0(scope.design, product)
    with code.loop("k_offset", 0, k, str(product.step)) if stepped else code.block(None):
        if stepped:
            code.let("k_valid", f"pl.min({product.step}, {k} - k_offset)")
            k, first = "k_valid", [*first, "k_offset == 0"]
        for tile, factor, valid in zip(
            product.l0, (product.left, product.right), ((m, k), (k, n)), strict=True
        ):
            holds_all = factor.resident and not factor.operand  # as a prologue leaves it
            skipped = plus(depth.start if holds_all else "0", "k_offset" if stepped else "0")
            offset = [skipped if axis == product.summed else 0 for axis in factor.axes]
            scope.pick(code, tile, slot)
            code.valid_shape(tile, *valid)
            is_part = skipped != "0" or holds_all or factor.is_fed
            code.call("pl.move", tile, factor.buffer, offset=listed(*offset) if is_part else None)
        op, tiles = "pl.matmul", list(product.l0)
        if product.is_microscaled:
            op, tiles = "pl.matmul_mx", tiles + move_scales(scope, code, product, (m, n, k), stepped, slot)
        with code.when(" and ".join(first) or None):
            code.call(op, product.acc, *tiles)
        if first:
            with code.block("else"):
                with code.when(f"{m} * {n} < {chip.SELF_ORDERED_FRACTALS * chip.FRACTAL_ROWS**2}"):
                    code.do(call("pl.system.bar_m"), "small matmuls into one accumulator overtake each other")
                code.call(f"{op}_acc", product.acc, product.acc, *tiles)
