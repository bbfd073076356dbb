"""The source text of scalars, tiles and tensors."""

from __future__ import annotations

import itertools
import math
import re

from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.names import Names
from pto_inductor.ir.nodes import (
    Address,
    Apply,
    Array,
    Const,
    Element,
    Kernel,
    Op,
    Register,
    Scalar,
    Slot,
    TensorRef,
    TileRef,
    Tiling,
    Var,
    walk,
)
from pto_inductor.ir.printer.variables import Variables
from pto_inductor.ir.rewrite import listed_pointers
from pto_inductor.ir.types import DType, Layout, spell

_LEVELS = (
    "select",
    "or",
    "and",
    "not",
    " ".join(scalars.COMPARISONS),
    "|",
    "^",
    "&",
    "<< >>",
    "+ -",
    "* / // % floor_div floor_mod",
)
_PRECEDENCE = {op: level for level, ops in enumerate((*_LEVELS, "neg ~", "atom")) for op in ops.split()}


class Speller:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.variables = variables = Variables(kernel)
        self.registers: dict[str, Register] = {}  # as first assigned
        for op in walk(kernel.body):
            for result in op.results if isinstance(op, Op) else ():
                if isinstance(result, Register):
                    self.registers.setdefault(result.name, result)
        plain = [each for each in (*variables.reads, *variables.writes) if each not in variables.tiles]
        declared = [each.name for each in kernel.signature if isinstance(each, Tiling)]
        groups = [group.name for group in kernel.groups]
        taken = [each.name for each in (*plain, *kernel.params)]
        self.names = Names([*taken, *declared, *groups, *self.registers, kernel.name, "dataclass"])
        self.state = self.names.fresh("state")
        self.groups = {
            slot: (group, index) for group in kernel.groups for index, slot in enumerate(group.slots)
        }
        self.in_simt = False
        # To the vendor's compiler these variables are pointers; to us they are offsets from a parameter.
        self.listed = listed_pointers(kernel.body)
        # The vendor's operators make the casts that ours do, so only those of the author need saying.
        self.spells_casts = any(name in ("pl.astype", "pl.ceil", "pl.floor") for name, _ in kernel.one_sided)
        # Whatever is written as something other than its own name.
        self.spellings: dict[object, str] = {each: f"{self.state}.{each.name}" for each in variables.fields}
        self.tile_names = {
            each: self.names.fresh(re.sub(r"_index(_\d+)?$", "", each.name)) for each in variables.tiles
        }
        self._name_parameters()

    def _name_parameters(self) -> None:
        for declared in self.kernel.signature:
            if isinstance(declared, TensorRef):
                name = self.spellings[declared] = declared.pointer.name
                self.spellings[declared.pointer] = f"pl.make_ptr({name})"
                for axis, size in enumerate(declared.shape):
                    if isinstance(size, Var):
                        self.spellings[size] = f"{name}.shape[{axis}]"
            elif isinstance(declared, Tiling):
                self.spellings.update({param: f"{declared.name}.{field}" for field, param in declared.fields})
        for flag, pointer in self.kernel.null_flags:
            self.spellings[flag] = f"({pointer.name} is None)"

    def name(self, variable: Var | Array) -> str:
        return self.spellings.get(variable, variable.name)

    def scalar(self, value: Scalar, context: str = "select") -> str:
        """`value`, in parentheses if it binds less tightly than the operator `context`."""
        return self._within(value, _PRECEDENCE[context])

    def _within(self, value: Scalar, level: int) -> str:
        if isinstance(value, Const):
            bare = value.dtype in (DType.INT64, DType.UINT64, DType.FP32, DType.BOOL)
            bare = bare or self.in_simt  # where the vendor has no pl.const
            if not math.isfinite(value.value):
                return f'float("{value.value}")'
            return repr(value.value) if bare else f"pl.const({value.value!r}, {spell(value.dtype)})"
        if isinstance(value, Var):
            return self.name(value)
        if isinstance(value, Element):
            return f"{self.name(value.array)}[{self.scalar(value.index)}]"
        if value.op == "cast":
            if self.spells_casts and not self.in_simt and value.args[0].dtype is not DType.UINT16:
                return f"pl.astype({self.scalar(value.args[0])}, {spell(value.dtype)})"
            return self._within(value.args[0], level)
        own = _PRECEDENCE.get(value.op, _PRECEDENCE["atom"])
        return f"({self._apply(value, own)})" if own < level else self._apply(value, own)

    def _apply(self, value: Apply, level: int) -> str:
        op, args = value.op, value.args
        if op.startswith("thread_idx_"):
            return f"pl.simt.thread_idx().{op[-1]}"
        if not args and self.in_simt:
            return "pl.simt.block_idx().x" if op == "block_idx" else "pl.simt.grid_dim().x"
        if not args:
            return f"pl.get_{op}()"
        if op in ("min", "max"):
            return f"{'' if self.in_simt else 'pl.'}{op}({self.scalar(args[0])}, {self.scalar(args[1])})"
        tight = [self._within(arg, level + 1) for arg in args[1:]]
        first = self._within(args[0], level + (op == "select" or op in scalars.COMPARISONS))
        if op == "select":
            return f"{tight[0]} if {first} else {tight[1]}"
        op = {"floor_div": "//", "floor_mod": "%"}.get(op, op)
        return f"{first} {op} {tight[0]}" if tight else {"neg": "-", "~": "~", "not": "not "}[op] + first

    def operand(self, value: object) -> str:
        if isinstance(value, Scalar):
            return self.scalar(value)
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.operand, value))}]"
        if isinstance(value, Register):
            retyped = self.registers.get(value.name, value).dtype is not value.dtype
            return f"vf.bit_cast({value.name}, dtype={spell(value.dtype)})" if retyped else value.name
        if isinstance(value, Address):
            tile = self.operand(value.tile)
            return tile if value.offset == scalars.ZERO else f"{tile} + {self.scalar(value.offset, '*')}"
        if value in self.spellings:
            return self.spellings[value]
        assert isinstance(value, TileRef)
        if isinstance(value.index, Var) and value.index in self.tile_names:
            return self.tile_names[value.index]
        return self.pick(value.slots, value.index)

    def pick(self, slots: tuple[Slot, ...], index: Scalar) -> str:
        """`slots[index]`, in terms of the groups that declare them."""
        if isinstance(index, Const):
            slots = (slots[int(index.value)],)
        group, position = self.groups[slots[0]]
        if slots[0].sliced_from:
            raise KernelError("a run-time choice between views of tiles cannot be printed", slots[0].span)
        if len(slots) == 1:
            return group.name if is_lone_tile(group.slots) else f"{group.name}[{position}]"
        if slots == group.slots:
            return f"{group.name}[{self.scalar(index)}]"
        choices = [self.pick((slot,), scalars.ZERO) for slot in slots]
        if not any(slot.mutex_ids for slot in slots):
            return f"({', '.join(choices)})[{self.scalar(index)}]"
        # The vendor's compiler keeps track of mutex ids through `if`, but not through a tuple.
        tests = (
            f"{choice} if {self.scalar(index, '|')} == {n} else" for n, choice in enumerate(choices[:-1])
        )
        return f"({' '.join(itertools.chain(tests, choices[-1:]))})"

    def view(self, tile: TileRef, rows: Scalar, columns: Scalar) -> str:
        type_, bases = tile.type, tuple(slot.sliced_from or slot for slot in tile.slots)
        by_rows = type_.layout in (Layout.ND, Layout.NZ)
        lines, width = type_.shape if by_rows else type_.shape[::-1]

        def divided(value: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
            quotient, rest = (scalars.binary(op, value, scalars.integer(divisor)) for op in ("//", "%"))
            return quotient, rest

        offset = tile.byte_offset or scalars.ZERO
        if type_.layout in (Layout.ND, Layout.DN):
            starts = divided(divided(offset, max(1, type_.dtype.bits // 8))[0], width)
        else:
            block, line = divided(divided(offset, type_.block_bytes)[0], lines)
            starts = (
                line,
                scalars.binary("*", block, scalars.integer(type_.block_bytes * 8 // type_.dtype.bits)),
            )
        slices = (
            f"{self.scalar(start, 'or')}:{self.scalar(scalars.binary('+', start, size), 'or')}"
            for start, size in zip(starts if by_rows else starts[::-1], (rows, columns), strict=True)
        )
        return f"{self.pick(bases, tile.index)}[{', '.join(slices)}]"

    def pointer(self, tensor: TensorRef) -> str:
        text = self.spellings.get(tensor.pointer, tensor.pointer.name)
        if tensor.byte_offset == scalars.ZERO:
            return text
        if tensor.byte_offset in self.listed:
            return self.scalar(tensor.byte_offset)
        if tensor.pointer in self.listed.values():
            message = "a pointer computed from pl.dynamic_input_ptr cannot be printed"
            raise KernelError(message, self.kernel.span, "view it with pl.make_tensor, and pass offsets")
        return f"pl.addptr(pl.make_ptr({text}, dtype=pl.DT_UINT8), {self.scalar(tensor.byte_offset)})"

    def tensor_arguments(self, tensor: TensorRef) -> list[str]:
        arguments = [self.pointer(tensor), self.operand(tensor.shape), self.operand(tensor.strides)]
        retyped = tensor.dtype is not tensor.pointer.dtype or tensor.byte_offset != scalars.ZERO
        return [*arguments, f"dtype={spell(tensor.dtype)}"] if retyped else arguments


def is_lone_tile(slots: tuple[Slot, ...]) -> bool:
    return len(slots) == 1 and not slots[0].mutex_ids
