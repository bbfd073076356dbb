"""Turns a form into a design. This is the one planner: what it does follows from the form's stages.

A row that fits one tile is finished by one routine. Otherwise its reductions are carried from tile to tile,
in as few passes as they allow. A later pass reads an early contraction again from the workspace, or with
on-chip handoff, computes it again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import torch

from pto_inductor import chip
from pto_inductor.ir.types import Space
from pto_inductor.lowering.expr import REDUCTIONS, Expr, const, find, postorder, rewrite, uncast
from pto_inductor.machine import Machine
from pto_inductor.scheduler import cube
from pto_inductor.scheduler.bounds import live_range, without_masks
from pto_inductor.scheduler.buffers import (
    Buffer,
    Call,
    CubeStage,
    Prologue,
    Transfer,
    VectorStage,
    When,
    storage_type,
)
from pto_inductor.scheduler.design import Design, Style
from pto_inductor.scheduler.form import Axis, Form, Output, Tensor, axes_of, computed_factor, loads
from pto_inductor.scheduler.form.carry import State, carried
from pto_inductor.scheduler.symbols import Extent, Size, ceil_div, extent, round_up, tile_size
from pto_inductor.scheduler.traits import adds_in_memory, lanes_along_held, sums_on_cube
from pto_inductor.scheduler.vector.routines import Frame, Side, Tile, Varies, sweeps_before

_PASSED_ON = {
    "exp": "correction",
    "sum": "tile_sum",
    "maximum": "max_so_far",
}  # names for what one vector stage leaves to the next


def design_for(
    form: Form, widths: Sequence[int], large_scalars: bool, style: Style, machine: Machine
) -> Design:
    """`widths` are the padded lengths of the axes that stay on chip whole."""
    return _Designer(Design(form, style, machine, large_scalars), widths).run()


def _elements_per_block(tensors: Iterable[Tensor]) -> int:
    """A physical line of any of these tensors is a multiple of this many elements."""
    return max((chip.DATA_BLOCK_BYTES // tensor.dtype.itemsize for tensor in tensors), default=1)


class _Designer:
    def __init__(self, design: Design, widths: Sequence[int]) -> None:
        self.design, self.form, self.style = design, design.form, design.style
        self.spans: dict[Axis, Size] = {}  # the physical extents of a block's tile
        self.frame = self.plane_frame()
        for axis, width in zip(self.form.whole, widths, strict=True):
            self.spans[axis] = design.define(axis.name.upper(), width, "all of that axis, padded")
            design.limits[axis] = self.spans[axis]
        self.leaves: dict[Expr, Tile] = {}  # where contractions and states are

    def run(self) -> Design:
        form = self.form
        for factor in form.stages.prologue:
            self.add_prologue(factor)
        if form.stages.early:
            self.multiply("multiply", "One tile of each matmul.", form.stages.early, self.frame)
        if form.stages.late:
            self.design.live = live_range(form, self.design.large_scalars)
        if sums_on_cube(form):
            self.sum_on_cube()
        elif form.stages.late:
            self.sum_on_vector_cores()
        elif form.streamed in form.reduced and not self.style.single_tile:
            self.reduce_in_passes()
        else:
            self.compute_at_once()
        return self.design

    # Frames.

    def plane_frame(self) -> Frame:
        """The vector cores share out the held axis of a matmul's result, and else each has a tile."""
        form, design, transposed = self.form, self.design, lanes_along_held(self.form)
        roots = [*form.values, *map(computed_factor, form.stages.late)]
        stored = [each for each in form.outputs if set(each.dims).isdisjoint(form.inner)]
        moved: list[Tensor] = [*loads(roots), *stored]
        lines, lanes = (form.streamed, form.held) if transposed else (form.held, form.streamed)
        lanes_align = max(_elements_per_block(moved), chip.FRACTAL_ROWS)
        lines_align = _elements_per_block(each for each in moved if form.plane(each) == (lanes, lines))
        if transposed:
            held_align, streamed_align = lanes_align, lanes_align if form.stages.early else lines_align
        else:
            held_align, streamed_align = lines_align, lanes_align
        held, streamed = tile_size(form.held), tile_size(form.streamed)
        is_whole_fractals = form.stages.early or not transposed  # the search sees to that
        if streamed_align > (chip.FRACTAL_ROWS if is_whole_fractals else 1):
            streamed = self.padded(form.streamed, streamed_align)
        valid = extent(form, form.held)
        if form.stages.early:
            half = round_up(ceil_div(held, self.style.sharers), held_align)
            held = design.define(f"HALF_{str(form.held.tile).upper()}", half, "each vector core's share")
            valid = Extent(valid.length, "core_start", f"core_{valid.count}")
        elif held_align > 1:
            held = self.padded(form.held, held_align)
        self.spans |= {
            form.held: held * (self.style.sharers if form.stages.early else 1),
            form.streamed: streamed,
        }
        swept = Side(form.streamed, streamed, extent(form, form.streamed))
        return Frame(Side(form.held, held, valid), swept, transposed)

    def padded(self, axis: Axis, multiple: int) -> Size:
        name = f"SPAN_{str(axis.tile).upper()}"
        return self.design.define(name, round_up(tile_size(axis), multiple), "padded to 32 bytes")

    def whole_side(self, contraction: Expr) -> Side:
        """The inner axis of the factor that a contraction loads."""
        loaded = next(factor.detail for factor in contraction.args if factor.op == "load")
        (axis,) = (each for each in self.form.whole if each in loaded.dims)
        return Side(axis, self.spans[axis], extent(self.form, axis))

    # The cube.

    def add_prologue(self, factor: Expr) -> None:
        design, form, dtype = self.design, self.form, storage_type(factor.dtype)
        depth = self.whole_side(form.stages.early[0])
        turned = (each for each in loads([factor]) if form.plane(each) == (depth.axis, form.held))
        rows = max(chip.FRACTAL_ROWS, _elements_per_block(turned))
        strip = design.define("STRIP", rows, "rows of the computed factor that are made at a time")
        held = Side(form.held, strip, Extent(extent(form, form.held).length, "strip_start", "strip_rows"))
        frame, shape = Frame(held, depth, False), (round_up(self.spans[form.held], rows), depth.span)
        design.add(Buffer("prepared_l1", Space.Mat, shape, dtype, locked=False))
        tile, staging = cube.stage_for_l1(design, "prepared", frame, dtype)
        self.routine("prepare", "Computes a strip of a matmul's factor.", frame, {tile: factor})
        design.prologue = Prologue("prepare", tile, staging, "prepared_l1")

    def multiply(self, name: str, summary: str, contractions: Sequence[Expr], frame: Frame) -> None:
        """Adds a stage whose results go to the vector cores, and lie there in `frame`."""
        design, products = self.design, []
        is_fed = any(each.op == "load" and each.detail.made_of for node in contractions for each in node.args)
        if is_fed and not design.stages:
            design.stages.append(VectorStage("feed", "Makes the factors that the cube cannot load.", ()))
        for node in contractions:
            prepared = design.prologue.landing if design.prologue else None
            is_late = node.detail.axis == self.form.streamed
            computed = cube.landing_of(node.detail.factor_name, False) if is_late else prepared
            products.append(
                cube.add_product(design, node, (frame.lines.axis, frame.lanes.axis), self.spans, computed)
            )
            self.leaves[node] = cube.hand_to_vector(design, products[-1], len(design.stages), frame)
        if is_fed:
            feeding = design.stages[-1]
            assert isinstance(feeding, VectorStage)
            design.stages[-1] = dataclasses.replace(feeding, feeds=tuple(products))
        design.stages.append(CubeStage(name, summary, tuple(products)))

    def hand_factors(self, turns: Mapping[Expr, list[bool]], beside: Sequence[Expr]) -> dict[Tile, Expr]:
        """The tiles for the computed factors of contractions. `beside` is what else the routine computes."""
        received = self.received()
        factors: dict[Expr, tuple[str, list[bool]]] = {}
        for node, turned in turns.items():
            factors.setdefault(computed_factor(node), (node.detail.factor_name, []))[1].extend(turned)
        stores = {}
        for factor, (name, turned) in factors.items():
            over = (
                received.pop(0)
                if received and _is_written_last(factor, [*factors, *beside], self.form.streamed)
                else None
            )
            dtype, stage = storage_type(factor.dtype), len(self.design.stages)
            stores[
                cube.hand_to_cube(self.design, name, stage, self.frame, dtype, over, sorted(set(turned)))
            ] = factor
        return stores

    def received(self) -> list[Tile]:
        return [self.leaves[node] for node in self.form.stages.early]

    # The vector cores.

    def routine(
        self,
        name: str,
        summary: str,
        frame: Frame,
        stores: Mapping[Tile, Expr],
        spare: Sequence[Tile] = (),
        bounded: bool = False,
    ) -> None:
        bound = dict(zip(stores, self.design.bind(stores.values(), frame, self.leaves), strict=True))
        self.design.routine(name, summary, frame, bound, spare, bounded)

    def spare(self) -> list[Tile]:
        return self.received() if self.design.may_overwrite_handoffs else []

    def stores_of(
        self, routine: str, frame: Frame, outputs: Iterable[tuple[Output, Expr]], reused: Sequence[Tile] = ()
    ) -> dict[Tile, Expr]:
        """The tiles of outputs that leave after a routine. One that must be turned may lie in `reused`."""
        stores, free = {}, list(reused)
        for output, value in outputs:
            may_reuse = free and output.dtype == torch.float32 and frame.varies(output.dims) is Varies.BOTH
            transfer = self.design.transfer(output, frame, output.name, free.pop() if may_reuse else None)
            self.design.outputs.setdefault(routine, []).append(transfer)
            stores[transfer.computed] = value
        return stores

    def compute_at_once(self) -> None:
        design, form, style = self.design, self.form, self.style
        outputs, stores = list(form.outputs), {}
        if style.single_tile:
            design.limits[form.streamed] = tile_size(form.streamed)
        # Where tiles pass through caches, writing over the product halves what they need of them.
        if (
            self.leaves
            and design.on_chip
            and not (design.machine.has_pipes or style.preload or style.vector == "tile")
        ):
            plane = self.frame.lines.axis, self.frame.lanes.axis
            fitting = (
                each
                for each in outputs
                if each.dtype == torch.float32 == form.stages.early[0].dtype and form.plane(each) == plane
            )
            if last := next(
                (each for each in fitting if _is_written_last(each.value, form.values, form.streamed)), None
            ):
                tile = self.received()[0]
                design.buffers[tile.name] = dataclasses.replace(design.buffers[tile.name], locked=True)
                design.outputs["compute"], stores[tile] = [Transfer(last, tile, tile)], last.value
                outputs.remove(last)
        stores |= self.stores_of("compute", self.frame, ((each, each.value) for each in outputs))
        self.routine("compute", "Computes one tile of the results.", self.frame, stores, self.spare())
        design.stages.append(
            VectorStage("compute", "Loads, computes and stores one tile.", (Call("compute"),))
        )

    def start(self, name: str, frame: Frame, states: Iterable[State]) -> Call:
        tiles = {each: self.design.tile(each.name, frame, frame.varies(each.dims)) for each in states}
        self.leaves |= {state.value: tile for state, tile in tiles.items()}
        starts = {tile: const(state.start) for state, tile in tiles.items()}
        self.routine(name, "Starts what is carried from tile to tile.", frame, starts)
        return Call(name, When.FIRST)

    def updating(self, updates: Mapping[State, Expr]) -> dict[Tile, Expr]:
        return {self.leaves[state.value]: value for state, value in updates.items()}

    def reduce_in_passes(self) -> None:
        design, form, frame, work = self.design, self.form, self.frame, carried(self.form)
        design.passes = work.passes
        calls = [self.start("clear", frame, (state for carry in work.carries for state in carry.updates))]
        outputs = list(zip(form.outputs, work.outputs, strict=True))
        for sweep in range(work.passes):
            name = f"pass_{sweep}"
            ready = (each for each, at in zip(outputs, work.ready, strict=True) if at == sweep)
            stores = self.stores_of(name, frame, (each for each in ready if form.streamed in each[0].dims))
            for carry in work.carries:
                stores |= self.updating(carry.updates) if carry.sweep == sweep else {}
            self.routine(name, f"Pass {sweep + 1} of {work.passes} over the tiles.", frame, stores)
            calls.append(Call(name, sweep=sweep if work.passes > 1 else None))
        if stores := self.stores_of(
            "finish", frame, (each for each in outputs if form.streamed not in each[0].dims)
        ):
            self.routine("finish", "Computes the results that the reductions give.", frame, stores)
            calls.append(Call("finish", When.LAST))
        design.stages.append(VectorStage("compute", "Carries the reductions over one tile.", tuple(calls)))

    def weigh(self, stores: Mapping[Tile, Expr], first: Sequence[Call] = (), bounded: bool = False) -> None:
        """Adds the stage between the early and the late contractions."""
        design, summary = self.design, "Turns a tile of the early products into the factors of the late ones."
        self.routine("weigh", summary, self.frame, stores, self.spare(), bounded)
        call = Call("weigh")
        if design.machine.has_pipes:  # then the vector cores must keep up with the cube
            values, design.unmasked_when = without_masks(
                self.form, list(stores.values()), design.large_scalars
            )
            if design.unmasked_when:
                plain, call = dict(zip(stores, values, strict=True)), Call("weigh", unmasked="weigh_unmasked")
                self.routine(
                    "weigh_unmasked",
                    "The same, where nothing is masked.",
                    self.frame,
                    plain,
                    self.spare(),
                    bounded,
                )
        design.stages.append(VectorStage("weigh", summary, (*first, call)))

    def sum_on_cube(self) -> None:
        form, lanes = self.form, self.frame.lanes.axis
        results = {output: uncast(output.value) for output in form.outputs}
        turns = {}
        for output, node in results.items():
            across = form.plane(output)[0]  # if that is a head, the computed factor is the right one
            turns[node] = [(node.detail.axis if across in form.inner else across) == lanes]
        self.weigh(self.hand_factors(turns, ()))
        products = []
        for output, node in results.items():
            across, along = form.plane(output)
            assert across and along
            landing = cube.landing_of(node.detail.factor_name, *turns[node])
            # The host narrows what adds up in memory. It narrows to fp16 too, where a store may saturate.
            is_direct = output.dtype == torch.bfloat16 and not adds_in_memory(form, node)
            sums = output if is_direct else dataclasses.replace(output, value=node)
            products.append(cube.add_product(self.design, node, (across, along), self.spans, landing, sums))
        self.design.stages.append(
            CubeStage("propagate", "Adds one tile's share to each result.", tuple(products))
        )

    def sum_on_vector_cores(self) -> None:
        """The last stage lags, so it gets what it needs of the first vector stage through rotating tiles."""
        design, work = self.design, carried(self.form)
        updates = {state: value for carry in work.carries for state, value in carry.updates.items()}
        (late,) = (node for node in find(updates.values(), "contract") if node not in self.leaves)
        on_tile = find(updates.values(), *REDUCTIONS)
        ahead = {node.detail: updates[node.detail] for node in find([late, *on_tile], "state")}
        behind = {state: value for state, value in updates.items() if state not in ahead}
        results = rewrite(work.outputs, known={state.value: value for state, value in ahead.items()})

        frame = dataclasses.replace(self.frame, swept=self.whole_side(late))
        first = [self.start("clear", self.frame, ahead)] if ahead else []
        passed = {}
        final = [ahead[node.detail] for node in find(work.outputs, "state") if node.detail in ahead]
        for number, node in enumerate(
            dict.fromkeys([*_known_early(list(behind.values()), late, ahead), *final])
        ):
            name = f"{_PASSED_ON.get(node.op, node.op)}_{number}"
            passed[node] = design.tile(name, self.frame, Varies.HELD, slots=self.style.preload + 1)
            design.rotating.append(name)
        stores = self.hand_factors({late: [False]}, [*passed, *ahead.values()]) | self.updating(ahead)
        is_bounded = bool(ahead) and uncast(computed_factor(late)).op == "exp"
        self.weigh(stores | {tile: node for node, tile in passed.items()}, first, is_bounded)

        self.multiply("mix", "One tile's share of the late matmul.", [late], frame)
        self.leaves |= passed
        calls = [self.start("clear_output", frame, behind), Call("accumulate"), Call("finish", When.LAST)]
        running = [tile for tile in self.updating(behind) if tile.varies is Varies.BOTH]
        self.routine(
            "accumulate", "Adds one tile to the running sums.", frame, self.updating(behind), running
        )
        stores = self.stores_of("finish", frame, zip(self.form.outputs, results, strict=True), running)
        self.routine("finish", "Turns the running sums into the results.", frame, stores, running)
        design.stages.append(
            VectorStage("accumulate", "Adds up the tiles, and stores after the last.", tuple(calls))
        )


def _known_early(roots: Sequence[Expr], late: Expr, ahead: Iterable[State]) -> list[Expr]:
    """The largest parts of `roots` that come from the first vector stage alone."""
    early, waits = {state.value for state in ahead}, {late}
    for node in postorder(roots, lambda node: node is late or node.op in REDUCTIONS):
        if node.op in REDUCTIONS or not early.isdisjoint(node.args):
            early.add(node)
        if (node.op == "state" and node not in early) or not waits.isdisjoint(node.args):
            waits.add(node)
    parts = early - waits
    return [node for node in postorder(roots, lambda node: node is late or node in parts) if node in parts]


def _is_written_last(value: Expr, values: Sequence[Expr], swept: Axis) -> bool:
    """Whether no sweep of the routine follows the one that stores `value`."""
    ready, axes = sweeps_before(values), axes_of(values)
    in_sweeps = [
        *(each for each in values if swept in axes[each]),
        *(node.args[0] for node in find(values, *REDUCTIONS)),
    ]
    return all(ready[each] <= ready[value] for each in in_sweeps)
