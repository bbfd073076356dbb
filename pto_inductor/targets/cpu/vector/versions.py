"""C++ for the strips of a run.

Most masks count the valid lanes of a tail, and are nearly always full. So a run is written once for full
masks, with no masking at all, and once more for any count, where it skips the strips that are all out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pto_inductor.ir.nodes import Op, Register
from pto_inductor.targets.cpu.code import Code
from pto_inductor.targets.cpu.vector.passes import MASK_MAKERS, mask_size, registers_read, registers_written
from pto_inductor.targets.cpu.vector.runs import inputs_of, moved_bytes, width
from pto_inductor.targets.cpu.vector.strip import WORD, Prepared, Strip, array_of, stored_lanes

SHORT_RUN = 6  # ops. A longer run hides the latency of its sums, and is not worth building many times over
Store = Callable[[Strip, Op], None]  # writes the C++ for one strip of a store


class Reach(Enum):
    """How much of a register some masks turn on."""

    FULL = auto()
    FIRST_STRIP = auto()
    ANY = auto()


def _copy_of(register: Any) -> str:
    return f"copy_{register.name}"


@dataclass(frozen=True)
class Versions:
    code: Code
    prepared: Prepared
    arrays: Mapping[str, Register]  # the registers that outlive a run

    def tails(self, ops: Iterable[Op]) -> list[Op]:
        """The masks with a run-time count on which the ops depend."""

        def of(op: Op) -> Iterator[Op]:
            for register in registers_read(op):
                recipe = self.prepared.recipes.get(register.name)
                if recipe and recipe.record.form not in MASK_MAKERS:
                    yield from of(recipe)
                elif recipe and recipe not in self.prepared.lanes:
                    yield recipe

        return list(dict.fromkeys(mask for op in ops for mask in of(op)))

    def reach(self, masks: Iterable[Op]) -> list[str]:
        """How many bytes of a register each mask turns on."""
        return [f"{self.prepared.scalars[mask]} * {mask_size(mask)}" for mask in masks]

    def if_full(self, masks: Iterable[Op]) -> str:
        return (
            f"if (__builtin_expect({' && '.join(f'{n} == REGISTER_BYTES' for n in self.reach(masks))}, true))"
        )

    def if_first(self, masks: Iterable[Op]) -> str:
        return f"if ({' && '.join(f'{n} <= VECTOR_BYTES' for n in self.reach(masks))})"

    def whole(self, ops: list[Op]) -> None:
        """For full masks. Stores wait for the end of their group, or no load could move ahead of them."""
        code, writes = self.code, []
        held = {op: code.name("stored") for op in ops if op.record.form == "vf.store"}
        for op, name in held.items():
            code.line(f"Vector<u{8 * (width(op) or 0)}> {name}[GROUP];")
            code.line(f"Words {name}_words[GROUP];")

        def hold(strip: Strip, op: Op) -> None:
            (vector, keep), value = stored_lanes(strip, op), strip.read(op.operands["src"])
            if keep is not True:
                self._store(strip, op)
                return
            function, name = "write_group", held[op]
            size = width(op) or 0
            if size != WORD and max(value.used) < size and not value.halves:
                function, name, vector = f"write_packed_group<u{8 * size}>", f"{name}_words", value.bits
            code.line(f"{name}[s - g] = {vector};")
            writes.append(f"{function}({self._destination(op)} + g * sizeof *{held[op]}, {name});")

        self.in_groups(ops, hold, writes)

    def in_groups(self, ops: list[Op], store: Store, ending: Iterable[str] = ()) -> None:
        """Takes all masks for full. The lines of `ending` follow each group."""
        unroll = "UNROLL" if len(ops) <= SHORT_RUN else "NO_UNROLL"
        with self.code.block(f"{unroll} for (int g = 0; g < STRIPS; g += GROUP)"):
            assumed = dict.fromkeys(self.tails(ops), True)
            self._strips("UNROLL for (int s = g; s < g + GROUP; s++)", ops, assumed, store)
            for line in (*ending, "end_group();"):
                self.code.line(line)

    def narrow(self, ops: list[Op]) -> None:
        """For masks within the first strip, as in decoding. Constant indices keep sums out of memory."""
        self._strips("for (int s = 0; s < 1; s++)", ops, {})
        self._strips("UNROLL for (int s = 1; s < STRIPS; s++)", ops, dict.fromkeys(self.tails(ops), False))

    def general(self, ops: list[Op]) -> None:
        """The strips that any mask reaches, then the others. The loops index copies of the registers."""
        code, tails = self.code, self.tails(ops)
        inputs = {r.name: r for r in inputs_of(ops) if r.name not in self.prepared.recipes}
        outputs = self._outputs(ops)
        for name, register in (inputs | outputs).items():
            code.line(f"Register {_copy_of(register)};")
            if name in inputs:
                code.line(f"EACH_STRIP {_copy_of(register)}[s] = {array_of(register)}[s];")
        reach = "0"
        for count in self.reach(tails):
            reach = f"max({reach}, {count})"
        live = code.let("live", f"({reach} + VECTOR_BYTES - 1) / VECTOR_BYTES")
        self._strips(f"NO_UNROLL for (int s = 0; s < {live}; s++)", ops, {}, array=_copy_of)
        self._strips(
            f"NO_UNROLL for (int s = {live}; s < STRIPS; s++)",
            ops,
            dict.fromkeys(tails, False),
            array=_copy_of,
        )
        for register in outputs.values():
            code.line(f"EACH_STRIP {array_of(register)}[s] = {_copy_of(register)}[s];")

    def _outputs(self, ops: list[Op]) -> dict[str, Register]:
        return {r.name: r for op in ops for r in registers_written(op) if r.name in self.arrays}

    def _destination(self, op: Op) -> str:
        window, offset, site = self.prepared.places[op]
        return f"{window}.whole({offset}, {moved_bytes(op)}, {site})"

    def _store(self, strip: Strip, op: Op) -> None:
        (vector, keep), (window, offset, site) = stored_lanes(strip, op), self.prepared.places[op]
        if keep is True:
            self.code.line(f"write({self._destination(op)} + s * sizeof({vector}), {vector});")
        elif keep:
            self.code.line(f"{window}.blend({offset}, s, {vector}, {keep}, {site});")

    def _strips(
        self,
        loop: str,
        ops: list[Op],
        assumed: Mapping[Op, bool],
        store: Store | None = None,
        array: Callable[[Any], str] = array_of,
    ) -> None:
        with self.code.block(loop):
            strip = Strip(self.code, self.prepared, assumed, array)
            for op in ops:
                if op.record.form == "vf.store":
                    (store or self._store)(strip, op)
                else:
                    strip.values[op.results[0].name] = strip.compute(op)
            for register in self._outputs(ops).values():
                self.code.line(f"{array(register)}[s] = {strip.read(register).bits};")
