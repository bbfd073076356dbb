"""The vector cores' side of a factor that they make, a chunk at a time, and put in L1."""

from __future__ import annotations

from pto_inductor.scheduler.buffers import Factor, Product
from pto_inductor.scheduler.form import Axis
from pto_inductor.scheduler.symbols import Extent, to_source
from pto_inductor.templates import handoffs
from pto_inductor.templates.cube_stage import chunks_of, first_pass_only
from pto_inductor.templates.links import feed_link
from pto_inductor.templates.scope import Scope
from pto_inductor.templates.tree import Code
from pto_inductor.templates.vector_stage import load_inputs, run_routine


def write_feeds(scope: Scope, code: Code, product: Product) -> None:
    if fed := [each for each in (product.left, product.right) if each.is_fed]:
        with first_pass_only(scope, code), chunks_of(scope, code, product) as extents:
            for factor in fed:
                _write_feed(scope, code, factor, extents)


def _write_feed(scope: Scope, code: Code, factor: Factor, extents: dict[Axis, Extent]) -> None:
    design = scope.design
    feed, link = design.feeds[factor.buffer], feed_link(design, factor.buffer)
    frame = design.routines[feed.routine].frame
    (lines, all_lines), (lanes, all_lanes) = (
        (side.valid, extents[side.axis]) for side in (frame.lines, frame.lanes)
    )
    half, offset = to_source(frame.lines.span), f"{feed.routine}_offset"
    code.let(offset, f"pl.get_subblock_idx() * {half}")
    code.let(lines.start, f"{all_lines.start} + {offset}")
    code.let(lines.count, f"pl.min({half}, pl.max({all_lines.count}, {offset}) - {offset})")
    positions = frame.weaves or lanes
    code.let(positions.start, all_lanes.start)
    code.let(positions.count, all_lanes.count)
    if frame.weaves:
        code.let(lanes.start, f"{positions.start} // 2")
        code.let(lanes.count, f"({positions.count} + 1) // 2")
    scope.pick(code, factor.buffer)
    link.event(code, "wait", producing=True)
    with code.when(f"{lines.count} > 0"):
        load_inputs(scope, code, feed.routine)
        scope.pick(code, feed.staging)
        run_routine(scope, code, feed.routine)
        handoffs.to_fractals(code, feed.staging, feed.tile, half, to_source(feed.lanes))
        code.call("pl.insert", factor.buffer, feed.staging, f"[{offset}, 0]")
    link.event(code, "set", producing=True)
