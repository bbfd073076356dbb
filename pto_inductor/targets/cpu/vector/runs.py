"""Cuts straight-line code into runs: ops that can go through a register one strip at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.ir.nodes import Assign, Body, Op, Register, Statement
from pto_inductor.ir.ops.vf.addressing import variables
from pto_inductor.ir.rewrite import possible_slots
from pto_inductor.targets.cpu.storage import overlap
from pto_inductor.targets.cpu.vector import strip
from pto_inductor.targets.cpu.vector.passes import registers_read, registers_written

# How many bytes of memory each word of a register stands for.
LOAD_WIDTHS = {
    ("NORM", None): 4,
    ("UNALIGNED", None): 4,
    ("BRC", None): 0,
    ("UNPK", 2): 2,
    ("UNPK", 1): 2,
    ("UNPK4", 1): 1,
}
STORE_WIDTHS = {("NORM", None): 4, ("PACK", 4): 2, ("PACK", 2): 2, ("PACK4", 4): 1}


def width(op: Op) -> int | None:
    """None for a load or a store that crosses lanes."""
    widths, dist = LOAD_WIDTHS if op.record.form == "vf.load" else STORE_WIDTHS, op.options["dist"]
    return widths.get((dist.kind, None), widths.get((dist.kind, dist.lane_bytes)))


def moved_bytes(op: Op) -> int:
    """0 for a load or a store that broadcasts, or crosses lanes."""
    return REGISTER_BYTES // strip.WORD * (width(op) or 0)


def is_transfer(op: Op) -> bool:
    return op.record.form in ("vf.load", "vf.store")


def is_lanewise(op: Op) -> bool:
    return width(op) is not None if is_transfer(op) else op.record.form in strip.FORMS


def broadcast_source(op: Op) -> Register | None:
    source = op.operands.get("scalar_or_src")
    return source if isinstance(source, Register) else None


def inputs_of(ops: list[Op]) -> Iterator[Register]:
    """The registers that the ops read before they write them."""
    written: set[str] = set()
    for op in ops:
        yield from (register for register in registers_read(op) if register.name not in written)
        written.update(register.name for register in registers_written(op))


@dataclass(eq=False)
class Run:
    """Its assignments and addresses are evaluated first. Then each strip goes through its ops."""

    statements: list[Assign | Op] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [statement for statement in self.statements if isinstance(statement, Op)]

    def accepts(self, op: Op) -> bool:
        if source := broadcast_source(op):
            return all(
                source.name != result.name for other in self.ops for result in registers_written(other)
            )
        return not is_transfer(op) or all(
            self._commutes(other, op) for other in self.ops if is_transfer(other)
        )

    def _commutes(self, earlier: Op, later: Op) -> bool:
        """Whether the strips of two transfers may be taken in any order."""
        a: Any = earlier.operands["tile"]
        b: Any = later.operands["tile"]
        if not any(overlap(x, y) for x in possible_slots(a) for y in possible_slots(b)):
            return True
        if earlier.record.form == "vf.store":
            return False
        if later.record.form == "vf.load" or width(earlier) == 0:
            return True
        since = self.statements[self.statements.index(earlier) :]
        moved = any(isinstance(step, Assign) and step.target in set(variables(a)) for step in since)
        return a == b and not moved and width(earlier) == width(later)


def runs_of(body: Body) -> Iterator[Run | Statement]:
    run = Run()
    for statement in body:
        if isinstance(statement, Op) and statement.record.form in ("vf.declare", "vf.mem_bar"):
            continue  # the order of the source is kept wherever it matters
        if isinstance(statement, Assign):
            run.statements.append(statement)
        elif isinstance(statement, Op) and is_lanewise(statement):
            if not run.accepts(statement):
                yield run
                run = Run()
            run.statements.append(statement)
        else:
            if run.statements:
                yield run
            yield statement
            run = Run()
    if run.statements:
        yield run
