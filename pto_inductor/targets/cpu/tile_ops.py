"""C++ for the Tile ops of a vector core.

Most of them work row by row. Neighbours then share one loop over rows, so that a row goes through all of
them while it is in L1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from pto_inductor.ir.nodes import Op, TileRef
from pto_inductor.ir.ops.common import tile_ref
from pto_inductor.ir.ops.elementwise import WRAPPING_CASTS
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.rewrite import possible_slots
from pto_inductor.ir.types import Layout, Pad
from pto_inductor.targets.cpu.code import converted_type, element_type, expression, unsupported
from pto_inductor.targets.cpu.lanes import conversion, formula, reduction, round_mode
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.storage import overlap

# The operand that every row of the op uses whole, by form.
_SHARED_BY_ROWS = {"col_expand": "scalar", "col_broadcast": "src", "col_reduce": "out"}
_PADS = {Pad.zero: "Lanes<{}>{{}}", Pad.max: "highest<{}>()", Pad.min: "lowest<{}>()"}


@dataclass(frozen=True)
class _Use:
    tile: TileRef
    writes: bool
    row_bytes: int | None  # None unless row `r` of the op touches only row `r` of the tile

    def allows_fusing(self, other: _Use) -> bool:
        pairs = [
            (a, b) for a in possible_slots(self.tile) for b in possible_slots(other.tile) if overlap(a, b)
        ]
        if not pairs or not (self.writes or other.writes):
            return True
        same_rows = self.row_bytes is not None and self.row_bytes == other.row_bytes
        return same_rows and all(a.address == b.address for a, b in pairs)


def _uses(op: Op) -> list[_Use]:
    uses = []
    for param in op.record.params:
        tile = op.operands.get(param.name)
        if isinstance(tile, TileRef) and param.access is not Access.NONE:
            by_row = tile.byte_offset is None and _SHARED_BY_ROWS.get(op.record.form) != param.name
            width = 1 if tile.type.layout is Layout.DN else tile.type.shape[1]
            uses.append(
                _Use(tile, param.access is not Access.READ, width * tile.type.dtype.bits if by_row else None)
            )
    return uses


@dataclass
class RowLoop:
    """Ops that wait to run together. Each has already taken its addresses, shapes and scalars."""

    context: Context
    steps: list[tuple[str, str]] = field(default_factory=list)  # how many rows, and the C++ for row `r`
    uses: list[_Use] = field(default_factory=list)

    def accepts(self, op: Op) -> bool:
        return op.record.form in ROW_FORMS and all(a.allows_fusing(b) for a in _uses(op) for b in self.uses)

    def add(self, op: Op) -> None:
        self.context.code.blame(op)
        self.steps.append(ROW_FORMS[op.record.form](_Operands(self.context, op)))
        self.uses += _uses(op)

    def emit(self) -> None:
        code = self.context.code
        most = self.steps[0][0]
        for rows, _ in self.steps[1:]:
            most = code.let("rows", f"max({most}, {rows})")
        with code.block(f"for (int r = 0; r < {most}; r++)"):
            for rows, step in self.steps:
                code.line(f"if (r < {rows}) {step}")


class _Operands:
    """The operands of one op, over the valid region of the tile that decides it."""

    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op = context, op
        name = "src" if op.record.form in ("row_reduce", "col_reduce") else "out"
        self.main = context.tile(op, "lhs" if op.record.form == "compare" else name)
        self.rows, self.cols = self.main.rows, self.main.cols

    def type(self, name: str) -> str:
        spelling = converted_type if self.op.record.form == "cast" else element_type
        return spelling(self.op, tile_ref(self.op, name).type.dtype)

    def row(self, name: str, rows: str | None = None, cols: str | None = None, row: str = "r") -> str:
        """A pointer to the operand's part of row `r`."""
        tile = self.main if tile_ref(self.op, name) == self.main.ref else self.context.tile(self.op, name)
        is_column = tile.type.layout is Layout.DN and tile.type.shape[1] == 1 and cols == "1"
        if tile.type.layout is not Layout.ND and not is_column:
            unsupported(self.op, f"on a tile in {tile.type.layout.name}")
        address = self.context.address(tile, rows or self.rows, cols or self.cols, writes=name == "out")
        return f"({self.type(name)}*){address} + {row} * {1 if is_column else tile.pitch}"

    def lanes(self, name: str, like: str | None = None) -> str:
        """The vector at column `c`. A scalar gets the type of the operand `like`."""
        operand = self.op.operands[name]
        if isinstance(operand, TileRef):
            return f"get({self.row(name)} + c)"
        return self.context.code.let(
            "scalar", f"broadcast<{self.type(like or 'out')}>({expression(operand)})"
        )

    def flags(self, name: str) -> str:
        bits = tile_ref(self.op, name).type.dtype.bits
        return self.row(name, cols=f"({self.cols} + {bits - 1}) / {bits}")

    def along_row(self, statement: str) -> tuple[str, str]:
        return self.rows, f"for (int c = 0; c < {self.cols}; c += LANES) {statement};"

    def gives(self, value: str, put: str = "put") -> tuple[str, str]:
        return self.along_row(f"{put}({self.row('out')} + c, {value}, {self.cols} - c)")

    def computes(self, *operands: str) -> tuple[str, str]:
        return self.gives(formula(self.op, self.type("out"), *operands))

    def per_row(self, name: str) -> str:
        return f"get_one({self.row(name, cols='1')})"

    def per_column(self, name: str) -> str:
        return f"get({self.row(name, rows='1', row='0')} + c)"


def _compare(o: _Operands) -> tuple[str, str]:
    flags = formula(o.op, o.type("lhs"), o.lanes("lhs"), o.lanes("rhs", like="lhs"))
    return o.along_row(f"put_flags({o.flags('out')}, c, {flags}, {o.cols} - c)")


def _cast(o: _Operands) -> tuple[str, str]:
    source, target = (tile_ref(o.op, name).type.dtype for name in ("src", "out"))
    mode, saturates = o.op.options["mode"], (source, target) not in WRAPPING_CASTS
    if source is target:  # FP32 to FP32 rounds to a whole number
        return o.gives(f"whole<{round_mode(mode)}>({o.lanes('src')})")
    if source.bits == 4:
        lanes = f"get_nibbles<{o.type('src')}>({o.row('src', cols=f'({o.cols} + 1) / 2')}, c)"
        return o.gives(conversion(o.op, source, target, mode, saturates, lanes), "put_bits")
    if target.bits == 4:
        out, o.cols = o.row("out"), f"2 * {o.cols}"
        bits = conversion(o.op, source, target, mode, saturates, o.lanes("src"))
        return o.along_row(f"put_nibbles({out}, c, {bits}, {o.cols} - c)")
    return o.gives(conversion(o.op, source, target, mode, saturates, o.lanes("src")), "put_bits")


def _fill_index(o: _Operands) -> tuple[str, str]:
    o.rows = "1"
    return o.gives(f"{o.lanes('start')} + Lanes<{o.type('out')}>(lane_numbers() + c)")


def _fillpad(o: _Operands) -> tuple[str, str]:
    source, type_ = o.context.tile(o.op, "src"), o.type("out")
    if source.type.dtype is not o.main.type.dtype:
        unsupported(o.op, "between two dtypes")
    row = o.row("src", source.rows, source.cols, row=f"min(r, {source.rows} - 1)")
    o.rows, o.cols = map(str, o.main.type.shape)
    inside = f"lane_numbers() < (r < {source.rows} ? {source.cols} - c : 0)"
    return o.gives(f"{inside} ? get({row} + min(c, {source.cols})) : {_PADS[o.main.type.pad].format(type_)}")


def _row_reduce(o: _Operands) -> tuple[str, str]:
    identity, combine = reduction(o.op, o.type("src"))
    total = f"reduce_row({o.row('src')}, {o.cols}, {identity}, {combine})"
    if o.type("src") == "half" and o.op.record.name == "row_prod":
        unsupported(o.op, "on FP16")
    if o.type("src") == "half" and o.op.record.name == "row_sum":
        total = f"sum_of_halves({o.row('src')}, {o.cols})"
    return o.rows, f"put({o.row('out', cols='1')}, {total}, 1);"


def _col_reduce(o: _Operands) -> tuple[str, str]:
    total, value = f"{o.row('out', rows='1', row='0')} + c", o.lanes("src")
    combined = formula(o.op, o.type("src"), f"get({total})", value)
    return o.along_row(f"put({total}, r ? {combined} : {value}, {o.cols} - c)")


ROW_FORMS: dict[str, Callable[[_Operands], tuple[str, str]]] = {
    "unary": lambda o: o.computes(o.lanes("src")),
    "binary": lambda o: o.computes(o.lanes("lhs"), o.lanes("rhs")),
    "axpy": lambda o: o.computes(o.lanes("out"), o.lanes("src"), o.lanes("alpha", like="src")),
    "compare": _compare,
    "select": lambda o: o.gives(f"get_flags({o.flags('mask')}, c) ? {o.lanes('lhs')} : {o.lanes('rhs')}"),
    "cast": _cast,
    "fill": lambda o: o.gives(o.lanes("scalar")),
    "fill_index": _fill_index,
    "fillpad": _fillpad,
    "row_expand": lambda o: o.computes(o.lanes("src"), o.per_row("scalar")),
    "col_expand": lambda o: o.computes(o.lanes("src"), o.per_column("scalar")),
    "row_broadcast": lambda o: o.gives(o.per_row("src")),
    "col_broadcast": lambda o: o.gives(o.per_column("src")),
    "row_reduce": _row_reduce,
    "col_reduce": _col_reduce,
}


def transpose(context: Context, op: Op) -> None:
    to, source = context.tile(op, "out"), context.tile(op, "src")
    if any(overlap(a, b) for a in possible_slots(to.ref) for b in possible_slots(source.ref)):
        unsupported(op, "between tiles that may overlap")
    if source.ref.type.dtype.bits == 4:
        unsupported(op, "on 4-bit elements")
    origin = context.address(source, source.rows, source.cols)
    destination = context.address(to, source.cols, source.rows, overwrites=True)
    sizes = f"{source.rows}, {source.cols}, {source.size}"
    context.code.line(f"block.transpose({destination}, {to.pitch}, {origin}, {source.pitch}, {sizes});")
