"""The module being written, and the lines that every template's stages share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pto_inductor import chip
from pto_inductor.ir.types import DType
from pto_inductor.lowering.groups import Operand, Order, Output
from pto_inductor.scheduler.design import DTYPES, Design, Factor, Product
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.routines import Frame, Varies
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.templates.code import Code, listed
from pto_inductor.templates.scalars import Scalars
from pto_inductor.templates.tile_ops import write_tile_program
from pto_inductor.templates.vector_function import write_vector_function


@dataclass(frozen=True)
class Axis:
    """A run of positions, as source text."""

    length: str  # of the whole axis
    start: str
    count: str


ONE = Axis("1", "0", "1")
ROWS = Axis("row_count", "row_start", "rows")
COLUMNS = Axis("column_count", "column_start", "columns")
CORE_ROWS = Axis("row_count", "core_start", "core_rows")


def whole(length: str) -> Axis:
    return Axis(length, "0", length)


def depth_of(design: Design, product: str) -> str:
    """The variable that holds K for one of a row group's matmuls."""
    return "depth" if product == next(iter(design.products)) else f"{product}_depth"


def load(code: Code, tile: str, tensor: str, offsets: str, rank: int, transposed: bool) -> None:
    if transposed:
        view = tensor.removesuffix("_gm") + "_turned_gm"
        code.call("pl.load", tile, view, offsets, f"order={listed(rank - 1, rank - 2)}")
    else:
        code.call("pl.load", tile, tensor, offsets)


@dataclass(frozen=True)
class Tensor:
    """A tensor as the kernel sees it: batch axes, then lines of elements that are next to each other."""

    name: str
    dtype: DType
    lines: str
    elements: str
    pitch_dim: int | None  # the dimension whose stride separates its lines; None if it has one line


@dataclass(frozen=True)
class Stage:
    name: str
    summary: str
    code: Code


@dataclass
class Module:
    plan: Plan
    scalars: Scalars
    tensors: dict[str, Tensor] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)  # that stages and the kernel call
    held: set[str] = field(default_factory=set)

    @property
    def batch(self) -> list[str]:
        return [f"batch_{axis}" for axis in range(self.plan.design.group.batch_rank)]

    def pick(self, code: Code, name: str, index: int | None = None) -> None:
        """Binds `name` to the next of a buffer's slots, or to slot `index`."""
        slots = self.plan.slots[name]
        if name in self.held:
            return
        if slots > 1:
            code.line(f"{name} = {name}_tiles" + (".next()" if index is None else f"[{index % slots}]"))
        elif self.plan.design.buffers[name].locked:
            code.line(f"{name} = {name}_tiles.current()")

    def hold(self, code: Code, names: Iterable[str]) -> None:
        """Picks slots ahead of an `if`: the vendor prints broken C++ for a tile bound in several branches."""
        for name in names:
            self.pick(code, name)
            self.held.add(name)

    def access(
        self, name: str, dtype: DType, order: Order, rows: Axis, columns: Axis
    ) -> tuple[str, str, str]:
        """For a tile in the order of memory: the tensor, the tile's valid shape, and its offsets."""
        lines, elements, pitch_dim = {
            Order.ROW_MAJOR: (rows, columns, -2),
            Order.COLUMN_MAJOR: (columns, rows, -1),
            Order.PER_ROW: (ONE, rows, None),
            Order.PER_COLUMN: (ONE, columns, None),
            Order.UNIFORM: (ONE, ONE, None),
        }[order]
        self.tensors.setdefault(name, Tensor(name, dtype, lines.length, elements.length, pitch_dim))
        return (
            f"{name}_gm",
            listed(lines.count, elements.count),
            listed(*self.batch, lines.start, elements.start),
        )

    def load_factor(self, code: Code, factor: Factor, rows: Axis, columns: Axis) -> None:
        operand = factor.operand
        assert operand is not None
        as_passed = (columns, rows) if factor.transposed else (rows, columns)
        tensor, _, offsets = self.access(operand.name, DTYPES[operand.dtype], operand.order, *as_passed)
        self.pick(code, factor.buffer)
        code.valid_shape(factor.buffer, listed(rows.count, columns.count))
        load(code, factor.buffer, tensor, offsets, len(self.batch) + 2, factor.loads_transposed)

    def load_inputs(self, code: Code, routine: str, rows: Axis, columns: Axis) -> None:
        """Loads the tensors that a routine reads."""
        design = self.plan.design
        read = design.reads(routine)
        for source in design.inputs.values():
            if (source.turned or source.loaded) in read:
                self._load_input(code, source.operand, design.routines[routine].frame, rows, columns)

    def _load_input(self, code: Code, operand: Operand, frame: Frame, rows: Axis, columns: Axis) -> None:
        source = self.plan.design.inputs[operand]
        tensor, valid, offsets = self.access(operand.name, source.loaded.dtype, operand.order, rows, columns)
        self.pick(code, source.loaded.name)
        code.valid_shape(source.loaded.name, valid)
        code.call("pl.load", source.loaded.name, tensor, offsets)
        if source.turned:
            code.valid_shape(source.turned.name, listed(*frame.valid_shape(Varies.BY_BOTH)))
            code.call("pl.transpose", source.turned.name, source.loaded.name)

    def store(self, code: Code, output: Output, rows: Axis, columns: Axis) -> None:
        order = Order.PER_ROW if output.per_row else Order.ROW_MAJOR
        tensor, valid, offsets = self.access(output.name, DTYPES[output.dtype], order, rows, columns)
        tile = self.plan.design.output_tiles[output.name]
        code.valid_shape(tile, valid)
        code.call("pl.store", tensor, tile, offsets)

    def run(self, code: Code, routine: str) -> None:
        design = self.plan.design
        if routine in design.tile_programs:
            for tile in design.tile_programs[routine].scratch:
                self.pick(code, tile.name)
            write_tile_program(code, design.tile_programs[routine], self.scalars)
        else:
            text, line = write_vector_function(design.routines[routine], self.plan, self.scalars)
            self.functions.append(text)
            code.line(line)

    def multiply(
        self,
        code: Code,
        product: Product,
        m: Axis,
        n: Axis,
        k: Axis,
        chunked: bool = False,
        first: Sequence[str] = (),
    ) -> None:
        """Leaves the product in its Acc tile. It adds to what is there unless all of `first` hold."""
        acc = f"{product.name}_acc"
        self.pick(code, acc)
        code.valid_shape(acc, listed(m.count, n.count))
        with code.block(
            f"for k_start in pl.range(0, {k.count}, {to_source(product.k)})" if chunked else None
        ):
            if chunked:
                code.let("k_count", f"pl.min({to_source(product.k)}, {k.count} - k_start)")
                k, first = Axis(k.length, "k_start", "k_count"), [*first, "k_start == 0"]
            for factor, rows, columns in ((product.left, m, k), (product.right, k, n)):
                if factor.operand and factor.resident:
                    with code.block("if step == 0"):
                        self.load_factor(code, factor, rows, columns)
                    code.line(f"{factor.buffer} = {factor.buffer}_tiles.current()")
                elif factor.operand:
                    self.load_factor(code, factor, rows, columns)
            self._multiply_in_steps(code, product, m.count, n.count, k.count, first)

    def _multiply_in_steps(
        self, code: Code, product: Product, m: str, n: str, k: str, first: Iterable[str]
    ) -> None:
        acc, left, right = (f"{product.name}_{suffix}" for suffix in ("acc", "l0a", "l0b"))
        stepped = self.plan.value(product.step) < self.plan.value(product.k)
        products = list(self.plan.design.products)
        # Matmuls share L0. Those that take one step each keep to different slots, so that they overlap.
        slot = None if stepped or len(products) == 1 else products.index(product.name)
        with code.block(f"for k_offset in pl.range(0, {k}, {product.step})" if stepped else None):
            if stepped:
                code.let("k_valid", f"pl.min({product.step}, {k} - k_offset)")
                k, first = "k_valid", [*first, "k_offset == 0"]
            offset = "k_offset" if stepped else None
            all_of_k = product.left.resident and not product.left.operand  # as a prologue leaves it
            left_offset = "k_start" + " + k_offset" * stepped if all_of_k else offset
            for tile, source, valid, at in (
                (left, product.left, (m, k), left_offset and f"offset=[0, {left_offset}]"),
                (right, product.right, (k, n), offset and f"offset=[{offset}, 0]"),
            ):
                self.pick(code, tile, slot)
                code.valid_shape(tile, listed(*valid))
                code.call("pl.move", tile, source.buffer, *filter(None, [at]))
            with code.block(f"if {' and '.join(first)}" if first else None):
                code.call("pl.matmul", acc, left, right)
            if first:
                with code.block("else"):
                    with code.block(f"if {m} * {n} < {chip.SELF_ORDERED_FRACTALS * chip.FRACTAL_ROWS**2}"):
                        code.line(
                            "pl.system.bar_m()  # small matmuls into one accumulator overtake each other"
                        )
                    code.call("pl.matmul_acc", acc, acc, left, right)
