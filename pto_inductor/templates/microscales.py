"""What only an MX matmul loads: 4-bit codes, and scales, which move in pairs through L1 to the cube."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pto_inductor import chip
from pto_inductor.scheduler.buffers import Factor, Product
from pto_inductor.scheduler.form import Axis
from pto_inductor.scheduler.symbols import Extent
from pto_inductor.templates.declarations import strides_of
from pto_inductor.templates.lookups import entries_at
from pto_inductor.templates.scope import Scope, plus, times
from pto_inductor.templates.tree import Code, call, listed

_PAIR = 2 * chip.MX_GROUP


def _held(product: Product) -> str:
    return f"{product.name.upper()}_SCALED"


def load_fp4(
    scope: Scope, code: Code, factor: Factor, entries: Sequence[str], extents: Mapping[Axis, Extent]
) -> None:
    """Through a view that starts at the tile, since a view's offsets count bytes but its strides elements."""
    operand, turned = factor.operand, factor.loads_transposed
    assert operand is not None
    lines, depth = (extents[axis] for axis in (factor.axes[::-1] if turned else factor.axes))
    view, strides = f"{operand.name}_tile_gm", list(strides_of(scope, operand))
    starts = [*(scope.extent(axis).start for axis in scope.batch_of(operand)), *entries, lines.start]
    first = plus(scope.pointer(operand), *map(times, starts, strides), f"({depth.start}) // 2")
    layout = listed(lines.count, depth.count), listed(f"2 * {strides[-1]}", 1)
    code.let(view, call("pl.make_tensor", first, *layout, dtype="pl.DT_FP4E2M1"))
    code.call("pl.load", factor.buffer, view, "[0, 0]", order="[1, 0]" if turned else None)


def load_scales(scope: Scope, code: Code, product: Product) -> None:
    depth, start = scope.extent(product.summed), "k_start" if product.chunked else "0"
    count = f"pl.min({_held(product)}, {depth.count} - {start}) // {chip.MX_GROUP}"
    for side, factor in enumerate((product.left, product.right)):
        assert factor.operand and factor.operand.scales
        scales, name, lines = (
            factor.operand.scales,
            f"{factor.buffer}_scales",
            scope.extent(factor.axes[side]),
        )
        rank = len(scope.batch_of(scales)) + len(scales.tables) + 2
        with code.when(f"k_start % {_held(product)} == 0" if product.chunked else None):
            scope.pick(code, name)
            code.valid_shape(name, *(lines.count, count)[:: -1 if side else 1])
            with entries_at(scope, code, scales, lines.start) as (entries, line):
                place = scope.offsets(scales, line, f"({plus(depth.start, start)}) // {_PAIR}", entries)
                order = listed(rank - 1, rank - 2) if side else None
                code.call(
                    "pl.load", name, scope.view(scales, bool(side)), listed(*place.elts, 0), order=order
                )
        if product.chunked:
            code.assign(name, f"{name}_tiles.current()")


def move_scales(
    scope: Scope,
    code: Code,
    product: Product,
    sizes: tuple[str, str, str],
    stepped: bool,
    slot: int | str | None,
) -> list[str]:
    """Returns the tiles that the matmul takes."""
    *spans, k = sizes
    skipped = plus(f"k_start % {_held(product)}" if product.chunked else "0", "k_offset" if stepped else "0")
    tiles = [f"{each}_scales" for each in product.l0]
    for side, (tile, factor, span) in enumerate(
        zip(tiles, (product.left, product.right), spans, strict=True)
    ):
        order = -1 if side else 1
        scope.pick(code, tile, slot)
        code.valid_shape(tile, *(span, f"{k} // {chip.MX_GROUP}")[::order])
        code.call(
            "pl.move",
            tile,
            f"{factor.buffer}_scales",
            offset=listed(*("0", f"({skipped}) // {chip.MX_GROUP}")[::order]),
        )
    return tiles
