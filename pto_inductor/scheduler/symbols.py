"""The SymPy vocabulary of plans: tile sizes, and integer arithmetic that prints as `pl` source."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
from sympy.printing.str import StrPrinter

from pto_inductor.scheduler import host_helpers
from pto_inductor.scheduler.form import Axis, Form, Operand, Tensor, in_memory

Size: TypeAlias = sympy.Expr


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def tile_size(axis: Axis) -> sympy.Symbol:
    assert axis.tile
    return symbol(f"TILE_{axis.tile.upper()}")


@dataclass(frozen=True)
class Extent:
    """A run of positions along an axis, as the variables of a kernel that hold it."""

    length: str  # of the whole axis
    start: str
    count: str


def extent(form: Form, axis: Axis | None) -> Extent:
    """That of a task: one entry of a batch axis, one tile of the plane's, and an inner one's span."""
    if axis is None:
        return Extent("1", "0", "1")
    name = axis.name
    if axis in form.batch:
        return Extent(f"{name}_count", name, "1")
    if axis not in form.inner:
        return Extent(f"{name}_count", f"{name}_start", f"{name}s")
    is_split = any(each and each.axis == axis for each in (form.span, form.groups))
    return Extent(name, f"{name}_start", f"{name}s") if is_split else Extent(name, "0", name)


def own_sizes(tensor: Tensor) -> dict[int, str]:
    """The variables for those of a tensor's sizes that no axis has: entries, pages, slots or grains."""
    operand = in_memory(tensor)
    if not isinstance(operand, Operand):
        return {len(operand.dims) - 1: str(operand.length)} if operand.length else {}
    names = {dim: f"{operand.name}_entries_{number}" for number, dim in enumerate(operand.entry_dims)}
    if operand.paged:
        names[operand.dims.index(operand.paged)] = f"{operand.name}_{'slots' if operand.tables else 'pages'}"
    return names | {operand.dims.index(axis): f"{operand.name}_{axis.name}s" for axis, _ in operand.grains}


def length(form: Form, axis: Axis | None) -> Size:
    return symbol(extent(form, axis).length) if axis else sympy.S.One


class FloorDiv(sympy.Function):
    """`a // b`. The chip truncates, so both must be non-negative."""

    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size | None:
        if b == 1:
            return a
        return a // b if a.is_Integer and b.is_Integer else None


class Smaller(sympy.Function):
    """`min(a, b)`. SymPy's own takes milliseconds to try to order its operands."""

    is_integer = True


class Larger(sympy.Function):
    is_integer = True


def ceil_div(a: Size | int, b: Size | int) -> Size:
    return FloorDiv(a + b - 1, b)


def round_up(size: Size | int, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


class _Printer(StrPrinter):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def _operand(self, size: Size) -> str:
        return (
            self._print(size)
            if size.is_Atom or isinstance(size, Smaller | Larger)
            else f"({self._print(size)})"
        )

    def _print_FloorDiv(self, size: Size) -> str:
        return " // ".join(map(self._operand, size.args))

    def _print_Mul(self, size: Size) -> str:
        coefficient, factors = size.as_coeff_mul()
        if coefficient < 0:
            return f"-{self._print(-size)}"
        return " * ".join(map(self._operand, [*factors, *([] if coefficient == 1 else [coefficient])]))

    def _print_Smaller(self, size: Size) -> str:
        return f"{self.prefix}min({self.stringify(size.args, ', ')})"

    def _print_Larger(self, size: Size) -> str:
        return f"{self.prefix}max({self.stringify(size.args, ', ')})"


@functools.cache
def to_source(size: Size | int, prefix: str = "pl.") -> str:
    """`size` as kernel source, or as plain Python with an empty `prefix`."""
    return _Printer(prefix).doprint(sympy.sympify(size))


@functools.cache
def _compiled(size: Size | int) -> Any:
    return compile(to_source(size, ""), "<size>", "eval")


def evaluate(size: Size | int, values: Mapping[str, Any]) -> int:
    """Many times quicker than `subs`, which matters when hundreds of plans are weighed."""
    return eval(_compiled(size), vars(host_helpers), values)
