"""The scalar lines that turn a block's pieces of work, and their steps, into positions."""

from __future__ import annotations

from dataclasses import dataclass, field

from pto_inductor.scheduler.bounds import OFFSETS_HOLD, UNMASKED, offset_ends, offset_symbol
from pto_inductor.scheduler.buffers import words_of
from pto_inductor.scheduler.form import LONGEST_AXIS, MEMBER, PART, Axis, Operand
from pto_inductor.scheduler.grid import BAND, GROUPS, step_of
from pto_inductor.scheduler.symbols import Size, tile_size, to_source
from pto_inductor.scheduler.traits import owns_streamed_axis
from pto_inductor.templates.declarations import strides_of
from pto_inductor.templates.lookups import read_word
from pto_inductor.templates.scope import Scope, plus, times
from pto_inductor.templates.tree import Code


@dataclass
class Loops:
    """A block takes pieces of `work`, and each piece takes `steps`. One step is one task of the pipeline."""

    before: Code = field(default_factory=Code)
    per_group: tuple[Code, Code] | None = None  # ahead of a group's work, and after it
    bounds: tuple[str, str, str] = ("block", "works", "blocks")
    per_work: Code = field(default_factory=Code)
    per_step: Code | None = None  # None: a piece of work is a single task


def write_loops(scope: Scope) -> Loops:
    form, loops = scope.design.form, Loops()
    step = str(step_of(form, form.held))
    if form.groups and form.groups.axis == form.held:
        tiles = _deal_groups(scope, loops, step)
    else:
        tiles = _count_tiles(scope, loops.before, form.held, step)
    if not owns_streamed_axis(form):
        _take_single_tiles(scope, loops, tiles, step)
        return loops
    batch, tile = (_deal_entries if form.held in form.reduced else _deal)(scope, loops, tiles)
    _split_batch(scope, loops.per_work, batch)
    _enter_tile(scope, loops.per_work, form.held, tile, step)
    if scope.design.has_steps:
        loops.per_step = _stream(scope, loops.per_work, tiles)
    else:
        whole = scope.extent(form.streamed)
        loops.before.let(whole.start, 0)
        loops.before.let(whole.count, whole.length)
    return loops


def _deal_groups(scope: Scope, loops: Loops, step: str) -> str:
    """Each block goes through all the groups. The dealing of work goes on from one group to the next."""
    form, before, after = scope.design.form, Code(), Code()
    rows, tile = scope.extent(form.held), tile_size(form.held)
    loops.before.assign("dealt", "blocks - blocks")
    loops.before.assign("group_end", f"{rows.length} - {rows.length}")
    before.assign("group_start", "group_end")
    before.comment("Rows past the last end go with the last group, so that every result is written.")
    given = f"pl.max(pl.min({_end_of_group(scope, 'group')}, {rows.length}), group_start)"
    before.assign("group_end", f"{rows.length} if group + 1 == {GROUPS} else {given}")
    before.let("members", "group_end - group_start")
    before.let("group_tiles", f"(members + {tile} - 1) // {tile}")
    before.let(step, "(members + 16 * pl.max(group_tiles, 1) - 1) // (16 * pl.max(group_tiles, 1)) * 16")
    columns = "" if owns_streamed_axis(form) else f" * {form.streamed.name}_tiles"
    before.let("works", f"group_tiles{columns}")
    after.assign("dealt", "(dealt + works) % blocks")
    loops.per_group, loops.bounds = (before, after), ("(block + blocks - dealt) % blocks", "works", "blocks")
    return "group_tiles"


def _end_of_group(scope: Scope, number: str) -> str:
    groups = scope.design.form.groups
    assert groups
    return f"pl.getval({scope.view(groups.ends)}, {number})"


def _enter_group(scope: Scope, code: Code, axis: Axis) -> None:
    """Along a matmul's depth. An empty group still multiplies one element, whose product is not used."""
    form, part = scope.design.form, scope.extent(axis)
    group = scope.extent(form.batch[0]).start if form.batch else "0"
    code.let("earlier_end", f"pl.max({_end_of_group(scope, f'pl.max({group}, 1) - 1')}, 0)")
    code.let("group_start", f"pl.min(earlier_end, {part.length}) * pl.min({group}, 1)")
    end = f"pl.max(pl.min({_end_of_group(scope, group)}, {part.length}), group_start)"
    code.let(scope.extent(MEMBER).length, f"{end} - group_start")
    code.let(part.start, f"pl.min(group_start, {part.length} - 1)")
    code.let(part.count, f"pl.max({scope.extent(MEMBER).length}, 1)")


def _count_tiles(scope: Scope, code: Code, axis: Axis, size: str) -> str:
    code.let(f"{axis.name}_tiles", f"({scope.extent(axis).length} + {size} - 1) // {size}")
    return f"{axis.name}_tiles"


def _enter_tile(scope: Scope, code: Code, axis: Axis, tile: str, size: str) -> None:
    extent, groups = scope.extent(axis), scope.design.form.groups
    start, end = ("group_start", "group_end") if groups and groups.axis == axis else ("0", extent.length)
    code.let(extent.start, plus(start, f"({tile}) * {size}"))
    code.let(extent.count, f"pl.min({size}, {end} - {extent.start})")


def _split_batch(scope: Scope, code: Code, flat: str) -> None:
    """Defines the position on each batch axis, from `flat`, the position on all of them together."""
    extents = [scope.extent(axis) for axis in scope.design.form.batch]
    code.let("batch", flat)
    for number, extent in enumerate(extents):
        inner = "".join(f" // {later.length}" for later in extents[number + 1 :])
        code.let(extent.start, f"batch{inner}" + (f" % {extent.length}" if number else ""))


def _take_single_tiles(scope: Scope, loops: Loops, held_tiles: str, held_step: str) -> None:
    form, code = scope.design.form, loops.per_work
    step = str(step_of(form, form.streamed))
    tiles = _count_tiles(scope, loops.before, form.streamed, step)
    _split_batch(scope, code, f"work // ({held_tiles} * {tiles})")
    code.let("tile", f"work % ({held_tiles} * {tiles})")
    if scope.plan.order == "columns":
        held, streamed = f"tile // {tiles}", f"tile % {tiles}"
    else:
        code.let("band_start", f"tile // ({BAND} * {tiles}) * {BAND}")
        code.let("band_rows", f"pl.min({BAND}, {held_tiles} - band_start)")
        code.let("in_band", f"tile - band_start * {tiles}")
        held, streamed = "band_start + in_band % band_rows", "in_band // band_rows"
    _enter_tile(scope, code, form.held, held, held_step)
    _enter_tile(scope, code, form.streamed, streamed, step)
    if form.groups and form.groups.axis in form.inner:
        _enter_group(scope, code, form.groups.axis)
    if form.span:
        part = scope.extent(form.span.axis)
        code.let(part.start, to_source(form.span.first))
        code.let(part.count, f"{to_source(form.span.end)} - {part.start}")


def _deal_entries(scope: Scope, loops: Loops, tiles: str) -> tuple[str, str]:
    """A block takes all the tiles that add to the same elements, so that they add in one order."""
    form, code = scope.design.form, loops.per_work
    parts = scope.extent(PART).length if PART in form.batch else None
    each = f"{tiles} * {scope.extent(form.members).length}" if form.members else tiles
    for name, block in ("first_work", "block"), ("end_work", "(block + 1)"):
        loops.before.let(name, f"{block} * works // blocks * {each}" + (f" // {parts}" if parts else ""))
    loops.bounds = "first_work", "end_work", "1"
    if not parts:
        return f"work // {tiles}", f"work % {tiles}"
    code.comment("Tiles come from both ends in turn, so that a causal mask leaves each part as much.")
    code.let("turn", f"work % {tiles}")
    batch = f"work // {tiles} * {parts} + ((turn + 1) * {parts} - 1) // {tiles}"
    return batch, f"turn // 2 if turn % 2 == 0 else {tiles} - 1 - turn // 2"


def _deal(scope: Scope, loops: Loops, tiles: str) -> tuple[str, str]:
    """The entry of the batch and the tile of the held axis that a piece of work is."""
    design, code, item = scope.design, loops.per_work, "work"
    if design.live and not design.machine.queues_blocks:
        code.comment("Every other round is dealt backwards, which evens out long and short rows.")
        code.let("round_start", "work - block")
        code.let("round_end", "pl.min(round_start + blocks, works)")
        code.let("item", "work if work // blocks % 2 == 0 else round_end - 1 - block")
        item = "item"
    if scope.plan.order == "rows":
        batch, tile = f"{item} // {tiles}", f"{item} % {tiles}"
    else:
        loops.before.let("entries", f"works // {tiles}")
        batch, tile = f"{item} % entries", f"{item} // entries"
    longest_first = design.live.last is not None
    return batch, f"{tiles} - 1 - {tile}" if longest_first else tile


def _stream(scope: Scope, per_work: Code, held_tiles: str) -> Code:
    """Defines `steps`, and returns the lines of one."""
    design, form = scope.design, scope.design.form
    extent, size = scope.extent(form.streamed), str(tile_size(form.streamed))
    start, end = _live_part(scope, per_work)
    per_step, tile = Code(), "step"
    per_work.let("tiles", f"({end}{'' if start == '0' else f' - {start}'} + {size} - 1) // {size}")
    per_work.let("steps", f"{design.passes} * tiles" if design.passes > 1 else "tiles")
    if design.passes > 1:
        per_step.let("sweep", "step // tiles")
        tile = "step % tiles"
    elif form.held in form.reduced:
        per_step.comment(
            "Every other piece of work runs backwards, and starts on what is still in the cache."
        )
        per_step.let("tile", f"step if work % {held_tiles} % 2 == 0 or step >= steps else steps - 1 - step")
        tile = "tile"
    per_step.let(extent.start, plus(start, f"({tile}) * {size}"))
    per_step.let(extent.count, f"pl.min({size}, {end} - {extent.start})")
    return per_step


def _live_part(scope: Scope, code: Code) -> tuple[str, str]:
    """Of the streamed axis: the form's span, less what a mask wholly covers."""
    form, live = scope.design.form, scope.design.live
    start, end = "0", scope.extent(form.streamed).length
    if form.span:
        start = _end_of_span(scope, code, "span_start", form.span.first, "min", end)
        end = _end_of_span(scope, code, "span_end", form.span.end, "max", "1")
    if form.span and form.span.unmasked:
        _end_of_span(scope, code, UNMASKED[0].name, form.span.unmasked[0], "max", "0")
        _end_of_span(
            scope, code, UNMASKED[1].name, form.span.unmasked[1], "min", scope.extent(form.streamed).length
        )
    if live:
        code.comment("What is wholly masked is skipped. One tile always runs, so that a result is stored.")
    _read_offsets(scope, code)

    def proved(bound: Size, otherwise: str) -> str:
        return (
            f"{to_source(bound)} if {OFFSETS_HOLD} == 1 else {otherwise}"
            if form.offsets
            else to_source(bound)
        )

    if live.last is not None:
        last = f"pl.min({proved(live.last + 1, end)}, {end})"
        code.let("live_end", f"pl.max({last}, {start} + 1)" if form.span else last)
        end = "live_end"
    if live.first is not None:
        first = f"pl.max({start}, {proved(live.first, '0')})" if form.span else proved(live.first, "0")
        code.let("live_start", f"pl.min({first}, {end} - 1)")
        start = "live_start"
    if scope.design.style.granule > 1 and start != "0":
        code.let("first_key", f"{start} // GRANULE * GRANULE")
        start = "first_key"
    return start, end


def _read_offsets(scope: Scope, code: Code) -> None:
    """What is proved of a mask holds for offsets from 0 to LONGEST_AXIS. An int64 is read as two words."""
    conditions = []
    for operand in scope.design.form.offsets:
        name, words = offset_symbol(operand).name, words_of(operand.dtype)
        if scope.design.form.held in operand.dims:
            conditions += _read_offsets_of_rows(scope, code, operand)
            continue
        code.let(f"{name}_low", read_word(scope, operand))
        code.let(f"{name}_high", read_word(scope, operand, word=1))
        code.let(name, f"pl.max({name}_low, 0)")
        conditions += [
            f"{name}_low >= 0",
            f"{name}_low <= {LONGEST_AXIS}",
            *[f"{name}_high == 0"] * (words - 1),
        ]
    if conditions:
        code.let(OFFSETS_HOLD.name, f"1 if {' and '.join(conditions)} else 0")


def _read_offsets_of_rows(scope: Scope, code: Code, operand: Operand) -> list[str]:
    """Returns the conditions under which they are in range."""
    rows, words = scope.extent(scope.design.form.held), words_of(operand.dtype)
    (least, most), odd = offset_ends(operand), f"{operand.name}_odd"
    for name, start in ((least.name, LONGEST_AXIS), (most.name, 0), (odd, 0)):
        code.assign(name, start)
    with code.loop("position", rows.start, f"{rows.start} + {rows.count}"):
        place = times(plus(_start_of_entry(scope, operand), "position"), words)
        low, high = (f"pl.getval({scope.view(operand)}, {plus(place, word)})" for word in "01")
        code.let("given", low)
        code.assign(least.name, f"pl.min({least}, pl.max(given, 0))")
        code.assign(most.name, f"pl.max({most}, given)")
        code.let("upper_word", high)
        code.assign(odd, f"1 if given < 0{' or upper_word != 0' * (words - 1)} else {odd}")
    return [f"{odd} == 0", f"{most} <= {LONGEST_AXIS}"]


def _start_of_entry(scope: Scope, operand: Operand) -> str:
    entries = zip(scope.batch_of(operand), strides_of(scope, operand), strict=False)
    return plus(*(f"{scope.extent(axis).start} * {stride}" for axis, stride in entries))


def _end_of_span(scope: Scope, code: Code, name: str, given: Operand | Size, pick: str, beyond: str) -> str:
    """An end that is read from a tensor is the outermost of those of the tile's positions."""
    if not isinstance(given, Operand):
        code.let(name, to_source(given))
        return name
    held = scope.extent(scope.design.form.held)
    offset = plus(_start_of_entry(scope, given), "position")
    code.assign(name, beyond)
    first, end, grain = held.start, f"{held.start} + {held.count}", given.grain(scope.design.form.held)
    with code.loop(
        "position",
        *((first, end) if grain == 1 else (f"{first} // {grain}", f"({end} + {grain - 1}) // {grain}")),
    ):
        code.assign(name, f"pl.{pick}({name}, pl.getval({scope.view(given)}, {offset}))")
    return name
