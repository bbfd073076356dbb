"""What the parts of one kernel's source share while they are written."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from pto_inductor.scheduler.design import Design
from pto_inductor.scheduler.form import Axis, Tensor
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.symbols import Extent, extent
from pto_inductor.templates.scalars import Scalars
from pto_inductor.templates.tree import Code, Expression, Function, call, listed, parsed

MODULES = ("pl", "vf", "torch")


@dataclass
class Scope:
    plan: Plan
    scalars: Scalars
    constants: dict[str, tuple[int, str]]  # of the module, each with its comment
    tensors: dict[str, Tensor] = field(default_factory=dict)  # those that the kernel touches
    functions: list[Function] = field(default_factory=list)  # that the kernel calls
    held: set[str] = field(default_factory=set)

    @property
    def design(self) -> Design:
        return self.plan.design

    def extent(self, axis: Axis | None) -> Extent:
        return extent(self.design.form, axis)

    def free_names(self, code: Code) -> list[str]:
        return code.free_names({*MODULES, *self.constants, *(function.name for function in self.functions)})

    def define(self, name: str, summary: str, code: Code, decorator: Expression | None = None) -> ast.Call:
        """Makes `code` a function of the variables that it needs. Returns the call of it."""
        params = self.free_names(code)
        decorated = None if decorator is None else parsed(decorator)
        self.functions.append(Function(name, dict.fromkeys(params), summary, code.needed(), decorated))
        return call(name, *params)

    def pick(self, code: Code, name: str, index: int | str | None = None) -> None:
        """Binds `name` to the next of a buffer's slots, or to slot `index`."""
        slots = self.plan.slots[name]
        if name in self.held:
            return
        if slots > 1:
            slot = index % slots if isinstance(index, int) else f"({index}) % {slots}"
            code.assign(name, f"{name}_tiles" + (".next()" if index is None else f"[{slot}]"))
        elif self.design.buffers[name].locked:
            code.assign(name, f"{name}_tiles.current()")

    def hold(self, code: Code, names: Iterable[str]) -> None:
        """Picks slots ahead of an `if`: the vendor prints broken C++ for a tile bound in several branches."""
        for name in names:
            self.pick(code, name)
            self.held.add(name)

    def view(self, tensor: Tensor, turned: bool = False) -> str:
        """The vendor's compiler gives a view one layout, so transposed loads have a view of their own."""
        self.tensors.setdefault(tensor.name, tensor)
        return f"{tensor.name}_turned_gm" if turned else f"{tensor.name}_gm"

    def pointer(self, tensor: Tensor) -> str:
        self.tensors.setdefault(tensor.name, tensor)
        return f"{tensor.name}_ptr"

    def batch_of(self, tensor: Tensor) -> list[Axis]:
        return [axis for axis in self.design.form.batch if axis in tensor.dims]

    def offsets(self, tensor: Tensor, line: str, element: str, entries: Iterable[str] = ()) -> ast.List:
        return listed(*(self.extent(axis).start for axis in self.batch_of(tensor)), *entries, line, element)


def times(position: str, pitch: object) -> str:
    if position == "0" or pitch == 1:
        return position
    return f"({position}) * ({pitch})"


def plus(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"
