"""Lists the plans that fit the chip and the user's options, and picks the cheapest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from pto_inductor import chip
from pto_inductor.errors import CapacityError
from pto_inductor.lowering import Refusal
from pto_inductor.machine import Machine
from pto_inductor.options import OptionError, Options
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.cost.in_turn import CACHED_ELEMENTS
from pto_inductor.scheduler.design import Style
from pto_inductor.scheduler.designer import design_for
from pto_inductor.scheduler.form import Form
from pto_inductor.scheduler.form.carry import carried
from pto_inductor.scheduler.form.verify import verify_form
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import Sizes, round_up
from pto_inductor.scheduler.traits import (
    WOVEN_LANES,
    depth_grain,
    lanes_along_held,
    owns_streamed_axis,
    paged_factors,
)

_SIDES = (256, 128, 64, 32)
_LONGEST_MATMUL_SIDE = chip.MATMUL_SIZE_LIMIT // chip.FRACTAL_ROWS * chip.FRACTAL_ROWS
_LONGEST_VECTOR_SIDE = 16384
_LANES = chip.REGISTER_BYTES // 4
_MOST_COPIES = 32  # into one tile. Each has an address of its own in the source
_ROWS_WORTH_A_PACKING = 1024
_design = functools.lru_cache(maxsize=1024)(design_for)


@functools.lru_cache(maxsize=1024)
def best_plan(form: Form, sizes: Sizes, options: Options, machine: Machine) -> Plan:
    return min(_fitting(form, sizes, options, machine, False), key=estimate)


def all_plans(form: Form, sizes: Sizes, options: Options, machine: Machine) -> list[Plan]:
    """Also those in styles that are seldom best, for the autotuner. Each tile's usual style is first."""
    return _fitting(form, sizes, options, machine, True)


def _fitting(form: Form, sizes: Sizes, options: Options, machine: Machine, widely: bool) -> list[Plan]:
    verify_form(form)
    if (options.preload or 0) > chip.CROSS_CORE_COUNTER_LIMIT:
        limit = chip.CROSS_CORE_COUNTER_LIMIT
        raise OptionError(
            f"Option 'preload' cannot be {options.preload}: an event counts at most {limit} tiles."
        )
    plans: list[Plan] = []
    # These are all the sizes that a design depends on, so launches of other sizes share it.
    widths = tuple(
        round_up(sizes[axis], chip.FRACTAL_ROWS if form.stages.late else 64) for axis in form.whole
    )
    # Single buffers and a serial order fit where nothing else does, so they are the last resort.
    for wide in (True,) if widely else (False, True):
        for style, order, tile in _candidates(form, sizes, options, machine, wide):
            try:
                plans.append(
                    Plan.fit(_design(form, widths, sizes.large_scalars, style, machine), sizes, order, tile)
                )
            except CapacityError as error:
                misfit = error  # the last one asks for the least
        if plans:
            return plans
    if options.pins_plan:
        raise misfit
    raise Refusal(f"even the smallest tiles do not fit the chip: {misfit.message}")


def _candidates(
    form: Form, sizes: Sizes, options: Options, machine: Machine, wide: bool
) -> Iterator[tuple[Style, str, dict[str, int]]]:
    def choices(pinned: object, usual: Sequence, others: Sequence = ()) -> Sequence:
        if pinned not in (None, "auto"):
            return [pinned]
        return list(dict.fromkeys([*usual, *(others if wide else ())]))

    mixed, late = bool(form.stages.early), bool(form.stages.late)
    may_take_passes = form.streamed in form.reduced and not late
    preloads = [*((3, 2) if late else (1,)), 0] if machine.has_pipes else [0]
    handoffs = ["onchip", "workspace"] if may_take_passes and carried(form).passes > 1 else ["onchip"]
    # Where documents differ in length, a block gets some tiles of each, and not the same tile of every head.
    has_documents = form.span and getattr(form.span.end, "grains", None) and form.held not in form.reduced
    by_columns = (
        _keeps_weights_packed(form, sizes, options, machine) if machine.queues_blocks else has_documents
    )
    for tile, handoff, preload, vector, depth, order in itertools.product(
        _tiles(form, sizes, dict(options.tile), machine, wide),
        choices(options.handoff, handoffs, ["workspace"]) if mixed else ["onchip"],
        choices(options.preload, preloads, [1, 0]) if mixed else [0],
        choices(options.vector, ["vf"], ["tile"]),
        choices(options.depth, [2 if machine.has_pipes else 1], [1]),
        choices(
            options.order,
            ["columns" if by_columns else "rows"],
            [] if may_take_passes or form.held in form.reduced else ["columns"],
        ),
    ):
        length = sizes[form.streamed]
        # A workspace that holds whole rows grows with them, so it is for rows that stay in L2.
        is_cached = tile[str(form.held.tile)] * length * 4 * chip.CHIPS[options.chip].blocks <= chip.L2_BYTES
        if may_take_passes and handoff == "workspace" != options.handoff and not is_cached:
            continue
        if any(each.length and tile[str(form.streamed.tile)] < each.length for each in form.outputs):
            continue
        single_tile = may_take_passes and not form.span and tile[str(form.streamed.tile)] >= length
        whole_depth = all(tile.get(str(axis.tile), sizes[axis]) >= sizes[axis] for axis in form.inner)
        whole_depth = whole_depth and not (form.groups and form.groups.axis in form.inner)
        sharers = _sharers(form, tile[str(form.held.tile)], machine)
        granule = math.gcd(sizes.granule, tile[str(form.streamed.tile)]) if paged_factors(form) else 0
        yield Style(handoff, preload, vector, depth, single_tile, whole_depth, sharers, granule), order, tile


def _keeps_weights_packed(form: Form, sizes: Sizes, options: Options, machine: Machine) -> bool:
    """Then a CPU's thread stays on its rows, and the weights pass by: they are fetched in good time."""
    is_plain = sizes.batch == 1 and not form.groups and not any(each.made_of for each in form.factors)
    if not (form.stages.early and is_plain) or owns_streamed_axis(form) or form.held in form.reduced:
        return False
    weights = sizes[form.streamed] * sum(sizes[axis] for axis in form.inner)
    packings = 1 if options.freezing else machine.blocks
    return weights <= CACHED_ELEMENTS and sizes[form.held] >= _ROWS_WORTH_A_PACKING * packings


def _sharers(form: Form, held: int, machine: Machine) -> int:
    """Where the vector cores run in turn, one full register is much faster than two halves."""
    is_one_register = lanes_along_held(form) and held <= chip.REGISTER_BYTES // 4
    return 1 if is_one_register and not machine.has_pipes else chip.VECTOR_CORES_PER_BLOCK


def _tiles(
    form: Form, sizes: Sizes, pinned: dict[str, int], machine: Machine, wide: bool
) -> Iterator[dict[str, int]]:
    mixed, late, turned = bool(form.stages.early), bool(form.stages.late), lanes_along_held(form)
    held, streamed = sizes[form.held], sizes[form.streamed]
    sides = [*_SIDES, *((192, 96, 48, 16) if wide else ())]
    if form.groups:  # some are longer than the mean
        held *= 2
    if late:
        most = _MOST_COPIES * sizes.granule if paged_factors(form) else streamed
        options = {"m": _up_to(max(held, 32), sides), "n": _up_to(min(streamed, most), sides)}
    elif mixed:
        if depth_grain(form) > chip.FRACTAL_ROWS:
            held, streamed = (
                round_up(size, 32 if any(each.dense == axis for each in form.factors) else 1)
                for size, axis in ((held, form.held), (streamed, form.streamed))
            )
        if any(each.grain(form.streamed) > 1 and each.dense == form.streamed for each in form.operands):
            streamed = round_up(streamed, WOVEN_LANES)
        whole = [round_up(streamed, chip.FRACTAL_ROWS)] * (streamed <= _LONGEST_MATMUL_SIDE)
        options = {
            "m": _up_to(held, [*sides, 512, 384, 192, 96, 48, 16]),
            "n": _up_to(streamed, [*sides, 512, *whole]),
        }
    else:
        lines, lanes = [*sides, 16, 8, 4, 2, 1], [64 * 2**power for power in range(9)]
        whole = [streamed if turned else round_up(streamed, 64)] * (streamed <= _LONGEST_VECTOR_SIDE)
        options = {
            "m": _up_to(held, lanes if turned else lines),
            "n": _up_to(streamed, [*(lines if turned else lanes), *whole]),
        }
    # A prologue's result stays whole, but the cube still takes the other factor in chunks.
    depths = [sizes[axis] for axis in form.inner if form.stages.prologue or axis not in form.whole]
    if depths:
        depth = round_up(max(depths), 64 if form.stages.prologue else depth_grain(form))
        chunks = [128] * (depth > 256) if late else [1024, 512, 256, 128, 64, *[32] * wide]
        if not late and not machine.has_pipes and any(each.made_of for each in form.factors):
            chunks.append(2048)  # a CPU streams codes best in long runs
        options["k"] = _up_to(depth, [*chunks, *[depth] * (late or depth <= 512)])
    for key, size in pinned.items():
        if size % chip.FRACTAL_ROWS and (mixed or (key == "n" and not turned)):
            raise OptionError(f"Tile size {key!r} cannot be {size}. Give a multiple of {chip.FRACTAL_ROWS}.")
    tiles = itertools.product(*([pinned[key]] if key in pinned else options[key] for key in options))
    candidates = [dict(zip(options, tile, strict=True)) for tile in tiles]
    if not (candidates := [tile for tile in candidates if _keeps_grains(form, sizes, tile)]):
        raise OptionError(
            f"The tile {pinned} would cut 8-bit factors or their scales. Give multiples of {WOVEN_LANES}."
        )
    # The last is the smallest. It is tried even if it cannot fit, so that there is an error to report.
    room = chip.CAPACITY["Acc"] // 4 if mixed else chip.CAPACITY["Vec"]
    yield from (tile for tile in candidates if tile["m"] * tile["n"] <= room or tile is candidates[-1])


def _keeps_grains(form: Form, sizes: Sizes, tile: dict[str, int]) -> bool:
    """Where an element serves several lanes, each register must start at one, or lie within one."""
    lines = (each.dense for each in form.factors if each.dtype.itemsize == 1 and each.dense)
    if tile.get("k", 0) % depth_grain(form) or any(
        tile[str(axis.tile)] % chip.DATA_BLOCK_BYTES for axis in lines
    ):
        return False
    return all(
        tile[axis.tile] % math.gcd(grain, WOVEN_LANES) == 0
        or (axis in form.inner and tile[axis.tile] >= sizes[axis])
        for operand in form.operands
        for axis, grain in operand.grains
        if axis == operand.dense and axis.tile in tile
    )


def _up_to(length: int, sides: Sequence[int]) -> list[int]:
    """Largest first. A side that is longer than the first to hold all of `length` would only take room."""
    enough = min((side for side in sides if side >= length), default=max(sides))
    return sorted({side for side in sides if side <= enough}, reverse=True)
