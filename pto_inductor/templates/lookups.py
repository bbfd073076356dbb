"""Copies to and from a tensor whose entries are picked by tables. No index leads outside its tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pto_inductor.scheduler.buffers import words_of
from pto_inductor.scheduler.form import Axis, Operand, Output, Tensor, in_memory, tables_of
from pto_inductor.scheduler.symbols import own_sizes
from pto_inductor.templates.declarations import strides_of
from pto_inductor.templates.scope import Scope, plus, times
from pto_inductor.templates.tree import Code, call


def read_word(scope: Scope, operand: Operand, position: str = "0", word: int = 0) -> str:
    """An integer of the entry of the batch at hand, at a position on the operand's other axis."""
    starts = [*(scope.extent(axis).start for axis in scope.batch_of(operand)), position]
    terms = (times(start, stride) for start, stride in zip(starts, strides_of(scope, operand), strict=False))
    return (
        f"pl.getval({scope.view(operand)}, {plus(times(plus(*terms), words_of(operand.dtype)), str(word))})"
    )


def looks_up_along(tensor: Tensor, axis: Axis | None) -> bool:
    return axis is not None and any(axis in table.dims for table in tables_of(tensor))


def slots_of(tensor: Tensor) -> str | None:
    """The variable for the length of its pages, if it has any."""
    paged = getattr(in_memory(tensor), "paged", None)
    return own_sizes(tensor)[tensor.dims.index(paged)] if paged else None


@contextlib.contextmanager
def entries_at(scope: Scope, code: Code, tensor: Tensor, position: str) -> Iterator[tuple[list[str], str]]:
    """Gives the entries, and the line within them, for a position on the axis of the lines.

    A load at an index that is out of range reads the nearest entry. A store at one is left out.
    """
    groups, slots = scope.design.form.groups, slots_of(tensor)
    entries, conditions = [], []
    for number, (table, count) in enumerate(zip(tables_of(tensor), own_sizes(tensor).values(), strict=False)):
        if groups and table == groups.ends:
            entries.append("group")
            continue
        name, page = f"{tensor.name}_entry_{number}", f"({position}) // {slots}" if slots else position
        code.let(f"{name}_given", read_word(scope, table, page))
        code.let(f"{name}_ahead", f"{name}_given + {count}")
        code.let(f"{name}_wanted", f"{name}_ahead if {name}_given < 0 else {name}_ahead - {count}")
        code.let(name, call("pl.min", f"pl.max({name}_wanted, 0)", f"{count} - 1"))
        entries.append(name)
        conditions.append(f"{name} == {name}_wanted")
    with code.when(" and ".join(conditions) if conditions and isinstance(tensor, Output) else None):
        yield entries, f"({position}) % {slots}" if slots else position
