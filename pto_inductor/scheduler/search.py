"""Lists the plans that fit the chip and the user's options, cheapest first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from pto_inductor import chip
from pto_inductor.errors import CapacityError
from pto_inductor.lowering.groups import AttentionGradientGroup, AttentionGroup, Group, RowGroup
from pto_inductor.options import OptionError, Options
from pto_inductor.scheduler import Unfit
from pto_inductor.scheduler.attention import design_attention
from pto_inductor.scheduler.cost import estimate
from pto_inductor.scheduler.design import Design, Style
from pto_inductor.scheduler.gradient import design_gradient
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.rows import design_rows
from pto_inductor.scheduler.sizes import LONGEST_RESIDENT_ROW, Sizes, has_reductions, matmuls

_SIDES = (256, 128, 64, 32)
_LONGEST_MATMUL_SIDE = 4080  # the instruction's limit, in whole fractals


def best_plan(group: Group, sizes: Sizes, options: Options, for_chip: bool) -> Plan:
    return _ranked(group, sizes, options, for_chip, False)[0]


def all_plans(group: Group, sizes: Sizes, options: Options, for_chip: bool) -> list[Plan]:
    """Also those in styles that are seldom best, for the autotuner to measure."""
    return _ranked(group, sizes, options, for_chip, True)


@functools.lru_cache(maxsize=256)
def _ranked(group: Group, sizes: Sizes, options: Options, for_chip: bool, widely: bool) -> list[Plan]:
    if (options.preload or 0) > chip.CROSS_CORE_COUNTER_LIMIT:
        limit = chip.CROSS_CORE_COUNTER_LIMIT
        raise OptionError(
            f"Option 'preload' cannot be {options.preload}: an event counts at most {limit} tiles."
        )
    plans: list[Plan] = []
    # Single buffers and a serial order fit where nothing else does, so they are the last resort.
    for wide in (True,) if widely else (False, True):
        for style, order, tile in _candidates(group, sizes, options, for_chip, wide):
            try:
                plans.append(
                    Plan.fit(_design(group, sizes, style), sizes, chip.CHIPS[options.chip], order, *tile)
                )
            except CapacityError as error:
                misfit = error  # the last one asks for the least
        if plans:
            return sorted(plans, key=estimate)
    if options.pins_plan:
        raise misfit
    raise Unfit(f"even the smallest tiles do not fit the chip: {misfit.message}")


@functools.lru_cache(maxsize=1024)
def _design(group: Group, sizes: Sizes, style: Style) -> Design:
    if isinstance(group, AttentionGroup):
        return design_attention(group, sizes, style)
    if isinstance(group, AttentionGradientGroup):
        return design_gradient(group, sizes, style)
    return design_rows(group, sizes, style)


def _candidates(
    group: Group, sizes: Sizes, options: Options, for_chip: bool, wide: bool
) -> Iterator[tuple[Style, str, tuple[int, int, int]]]:
    rows = isinstance(group, RowGroup)
    mixed = not isinstance(group, RowGroup) or bool(matmuls(group))
    reduces = isinstance(group, RowGroup) and has_reductions(group)

    def choices(pinned: object, usual: Sequence, others: Sequence = ()) -> Sequence:
        return [pinned] if pinned not in (None, "auto") else [*usual, *(others if wide else ())]

    preloads = (1,) if rows else (3, 2)
    handoffs = choices(options.handoff, ["onchip", "workspace"] if reduces else ["onchip"], ["workspace"])
    for tile, handoff, preload, vector, depth, order in itertools.product(
        _tiles(group, sizes, dict(options.tile), mixed, wide),
        dict.fromkeys(handoffs) if mixed else ["onchip"],
        dict.fromkeys(choices(options.preload, [*preloads, 0] if for_chip else [0], [1, 0]))
        if mixed
        else [0],
        choices(options.vector, ["vf"], ["tile"]),
        choices(options.depth, [2] if for_chip else [1], [1] if for_chip else []),
        choices(
            options.order,
            ["rows"],
            [] if reduces or isinstance(group, AttentionGradientGroup) else ["columns"],
        ),
    ):
        # A workspace that holds whole rows grows with them, so it is for rows that stay in L2.
        if reduces and handoff == "workspace" != options.handoff and sizes.columns > LONGEST_RESIDENT_ROW:
            continue
        single_tile = (reduces and tile[1] >= sizes.columns) if rows else tile[2] >= sizes.depths[0]
        sharers = _sharers(group, tile, for_chip)
        yield Style(handoff, preload, vector, depth, single_tile, for_chip, sharers), order, tile


def _sharers(group: Group, tile: tuple[int, int, int], for_chip: bool) -> int:
    """A CPU runs the vector cores in turn, and one full register is much faster there than two halves."""
    if for_chip or isinstance(group, RowGroup):
        return chip.VECTOR_CORES_PER_BLOCK
    lanes = tile[0] if isinstance(group, AttentionGroup) else tile[1]
    return 1 if lanes <= chip.REGISTER_BYTES // 4 else chip.VECTOR_CORES_PER_BLOCK


def _tiles(
    group: Group, sizes: Sizes, pinned: dict[str, int], mixed: bool, wide: bool
) -> Iterator[tuple[int, int, int]]:
    sides = sorted({*_SIDES, *((192, 96, 48, 16) if wide else ())}, reverse=True)
    if not isinstance(group, RowGroup):
        depth = sizes.depths[0]
        ms = [side for side in sides if side <= max(sizes.rows, 32)]
        ns = sides
        ks = [depth] if depth <= 256 or isinstance(group, AttentionGradientGroup) else [depth, 128]
    else:
        whole_row = (
            [sizes.columns]
            if sizes.columns <= (_LONGEST_MATMUL_SIDE if mixed else LONGEST_RESIDENT_ROW)
            else []
        )
        ms = sorted({*sides, 512, 384, 192, 96, 48, 16} if mixed else {*sides, 16, 8, 4, 2, 1}, reverse=True)
        ns = [
            *whole_row,
            *(side for side in ([512, *sides] if mixed else [1024, 512, *sides]) if side < sizes.columns),
        ]
        deepest = max(sizes.depths, default=0)
        ks = [k for k in (256, 128, 64) if k <= deepest] + [32] * wide if mixed else [0]
    for axis, size in pinned.items():
        if size % chip.FRACTAL_ROWS and (mixed or axis == "n"):
            raise OptionError(f"Tile size {axis!r} cannot be {size}. Give a multiple of {chip.FRACTAL_ROWS}.")
    if isinstance(group, AttentionGradientGroup):
        pinned.pop("k", None)  # the gradients of the queries and keys need the whole head in one tile
    return itertools.product(
        *([pinned[axis]] if axis in pinned else each for axis, each in zip("mnk", (ms, ns, ks), strict=True))
    )
