"""How generated code reaches the tiles and tensors of an op."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from pto_inductor.chip import FRACTAL_ROWS
from pto_inductor.ir.nodes import Array, Const, Op, Pointer, TileRef, Var
from pto_inductor.ir.ops.common import tile_ref
from pto_inductor.ir.ops.movement import is_mx_scale
from pto_inductor.ir.types import Layout, Space, TileType
from pto_inductor.targets.cpu.code import Code, expression, literal, unsupported
from pto_inductor.targets.cpu.storage import Kind, Layouts, Storage, in_units


@dataclass(frozen=True)
class Tile:
    """One operand, in the units that it is held in. The strings are C++."""

    ref: TileRef
    kind: Kind
    slot: str
    rows: str  # of its valid shape
    cols: str

    @property
    def type(self) -> TileType:
        return in_units(self.ref.type)[0]

    @property
    def size(self) -> int:
        return max(self.type.dtype.bits // 8, 1)

    @property
    def pitch(self) -> int:
        """Elements from one row of an ND tile to the next, or from one column of a DN tile."""
        return self.type.shape[self.type.layout is not Layout.DN]

    def place(self, turned: bool | None = None) -> str:
        turned = self.type.layout is Layout.ZN if turned is None else turned
        core = "half_index()" if self.type.space is Space.Vec else "0"
        return f"Place{{SLOTS[{self.slot}].storage, {core}, {literal(turned)}}}"


@dataclass(frozen=True)
class Context:
    code: Code
    layouts: Layouts
    tensors: dict[Pointer, int]
    mentions: Counter[Var | Array]  # in the whole kernel
    streamed: frozenset[Storage] = frozenset()  # tiles that deferred functions can read in their tensor

    def slot(self, ref: TileRef) -> str:
        """C++ for the number of the slot."""
        numbers = [self.layouts.slots[slot] for slot in ref.slots]
        if isinstance(ref.index, Const) and 0 <= ref.index.value < len(numbers):
            return str(numbers[int(ref.index.value)])
        table = self.code.name("choices")
        self.code.line(f"static constexpr int {table}[] = {{{', '.join(map(str, numbers))}}};")
        return self.code.let("slot", f"{table}[position({expression(ref.index)}, {len(numbers)})]")

    def tile(self, op: Op, name: str) -> Tile:
        ref = tile_ref(op, name)
        if ref.type.space is Space.Vec and is_mx_scale(ref.type):
            unsupported(op, f"with a Vec tile in {ref.type.layout.name}")
        is_plain = ref.type.space is Space.Vec and ref.type.layout in (Layout.ND, Layout.DN)
        if ref.byte_offset is not None and not is_plain:
            unsupported(op, "on a slice of a fractal or L1 tile")
        slot = self.slot(ref)
        shape = self.code.let("shape", f"valid[{slot}]")
        sizes = [f"{shape}.rows", f"{shape}.cols"]
        for axis in (axis for axis, unit in enumerate(in_units(ref.type)[1]) if unit == 2):
            if ref.type.dtype.bits == 4:
                self.code.refuse_unless(f"{sizes[axis]} % 2 == 0", "a valid shape ends inside a byte")
            sizes[axis] = self.code.let("pairs", f"({sizes[axis]} + 1) / 2")
        return Tile(ref, self.layouts.kind(ref), slot, *sizes)

    def habit(self, ref: TileRef) -> str:
        """C++ for the `Habit` that the slots of a UB tile share."""
        return f"block.habits[{self.layouts.storages[self.layouts.storage_of[ref.slots[0]]]}][half_index()]"

    def address(
        self,
        tile: Tile,
        rows: str,
        cols: str,
        *,
        writes: bool = False,
        overwrites: bool = False,
        lends: bool = False,
        core: str = "half_index()",
    ) -> str:
        """A `char*` to a UB tile, of which the op touches `rows` by `cols`, or `lends` them to L1."""
        type_, view = tile.type, tile.ref.byte_offset
        lines, length = (cols, rows) if type_.layout is Layout.DN else (rows, cols)
        offset = "0" if view is None else self.code.let("offset", expression(view), "i64")
        if view is not None or (rows, cols) != (tile.rows, tile.cols):
            end = f"{offset} + (({lines} - 1) * {tile.pitch} + {length}) * {tile.size}"
            self.code.refuse_unless(
                f"{offset} >= 0 && {length} <= {tile.pitch} && {end} <= {type_.bytes}",
                "it runs past the end of a tile",
            )
        arguments = f"SLOTS[{tile.slot}], {core}"
        if overwrites and view is None:
            arguments += f", {length} == {tile.pitch} ? {lines} * {tile.pitch * tile.size} : 0"
        access = "writing" if writes or overwrites else "lending" if lends else "reading"
        return self.code.let("bytes", f"{access}({arguments}) + {offset}")


def in_fractals(rows: str) -> str:
    return f"round_up({rows}, {FRACTAL_ROWS})"
