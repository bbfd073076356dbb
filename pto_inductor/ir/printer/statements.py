"""The source text of a kernel's declarations and statements, and of the functions that it must call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pto_inductor.ir import nodes, scalars
from pto_inductor.ir.names import Names
from pto_inductor.ir.nodes import Array, Assign, Body, Op, TensorRef, TileGroup, TileRef, Var, VectorFunction
from pto_inductor.ir.ops import OPS, primitives
from pto_inductor.ir.ops.common import INT32S, scalar_list
from pto_inductor.ir.ops.record import Kind
from pto_inductor.ir.ops.simt.atomics import AS_SUBSCRIPT
from pto_inductor.ir.printer.expressions import Speller, is_lone_tile
from pto_inductor.ir.printer.lines import INDENT, call_lines
from pto_inductor.ir.revisions import ADDRESS_BY_STRIDES, THREADS_BY_SUBSCRIPT
from pto_inductor.ir.rewrite import assigned_by, scalars_in, tiles_of, variables_read, written
from pto_inductor.ir.types import Layout, Pad, spell


class BodyPrinter:
    def __init__(self, speller: Speller) -> None:
        self.spell = speller
        self.functions: list[list[str]] = []
        self._function_names: dict[tuple[str, ...], str] = {}
        self._tensor_names: dict[TensorRef, str] = {}
        self._lines: list[str] = []
        self._indent = INDENT

    def kernel_body(self) -> list[str]:
        kernel, variables = self.spell.kernel, self.spell.variables
        for group in kernel.groups:
            if not group.slots[0].sliced_from:
                self._declare(group)
        if variables.fields:
            fields = [f"{each.name}={self._zero(each)}" for each in variables.fields]
            self._call(f"{self.spell.state} = pl.struct", ['"State"', *fields])
        for variable in variables.unset:
            if variable not in self.spell.spellings:
                self._line(f"{variable.name} = {self._zero(variable)}")
        for op in nodes.walk(kernel.body):
            for tensor in _tensors(op):
                if not any(
                    variables.writes[read] for part in scalars_in(tensor) for read in scalars.reads(part)
                ):
                    self._define_tensor(tensor)
        self._lines += [""] if self._lines else []
        self._statements(kernel.body)
        return self._lines

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _call(self, head: str, arguments: Sequence[str]) -> None:
        self._lines += call_lines(head, arguments, self._indent)

    def _zero(self, variable: Var | Array) -> str:
        zero = self.spell.scalar(scalars.constant(0, variable.dtype))
        return f"[{', '.join([zero] * variable.length)}]" if isinstance(variable, Array) else zero

    def _declare(self, group: TileGroup) -> None:
        first, type_ = group.slots[0], group.slots[0].type
        fields = {"shape": type_.shape, "dtype": type_.dtype, "target_memory": type_.space}
        optional = (
            ("valid_shape", type_.valid_shape, (-1, -1)),
            ("layout", type_.layout, Layout.ND),
            ("fractal", type_.fractal, 512),
            ("pad", type_.pad, Pad.null),
            ("compact", type_.compact, 0 if type_.layout in (Layout.ND, Layout.DN) else None),
        )
        fields |= {name: value for name, value, default in optional if value != default}
        type_name = self.spell.names.fresh(f"{group.name}_type")
        self._call(f"{type_name} = pl.TileType", [f"{name}={spell(value)}" for name, value in fields.items()])
        if is_lone_tile(group.slots):
            self._call(f"{group.name} = pl.make_tile", [type_name, f"addr={first.address:#x}"])
            return
        addresses = ", ".join(f"{slot.address:#x}" for slot in group.slots)
        ids = tuple(slot.mutex_ids[0] if len(slot.mutex_ids) == 1 else slot.mutex_ids for slot in group.slots)
        is_locked = first.mutex_ids and self.spell.kernel.auto_mutex  # later PyPTO refuses ids without it
        count = f"mutex_ids={spell(ids)}" if is_locked else f"depth={len(ids)}"
        self._call(f"{group.name} = pl.make_tile_group", [f"type={type_name}", f"addrs=[{addresses}]", count])

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Tensors and views that get a name inside a block do not have it afterwards."""
        spellings = dict(self.spell.spellings)
        yield
        self.spell.spellings = spellings

    def _block(self, header: str, body: Body) -> None:
        self._line(header)
        self._indent += INDENT
        with self._scope():
            self._statements(body)
        self._indent = self._indent.removesuffix(INDENT)

    def _statements(self, body: Body) -> None:
        if not body:
            self._line("pass")
        for statement in body:
            getattr(self, f"_{type(statement).__name__}")(statement)

    def _Assign(self, assign: Assign) -> None:
        target, speller = assign.target, self.spell
        if isinstance(target, Var) and target in speller.tile_names:
            tile = speller.pick(speller.variables.tiles[target], assign.value)
            self._line(f"{speller.tile_names[target]} = {tile}")
        else:
            self._line(f"{speller.scalar(target)} = {speller.scalar(assign.value)}")

    def _If(self, branch: nodes.If, keyword: str = "if") -> None:
        self._block(f"{keyword} {self.spell.scalar(branch.condition)}:", branch.then)
        if len(branch.otherwise) == 1 and isinstance(branch.otherwise[0], nodes.If):
            self._If(branch.otherwise[0], "elif")
        elif branch.otherwise:
            self._block("else:", branch.otherwise)

    def _For(self, loop: nodes.For) -> None:
        # Constant bounds have the counter's type, which the source need not say.
        bounds = [
            str(bound.value) if isinstance(bound, nodes.Const) else self.spell.scalar(bound)
            for bound in (loop.start, loop.stop, loop.step)
        ]
        if bounds[2] == "1":
            bounds = bounds[1:2] if bounds[0] == "0" else bounds[:2]
        self._block(f"for {loop.var.name} in pl.range({', '.join(bounds)}):", loop.body)

    def _While(self, loop: nodes.While) -> None:
        self._block(f"while {self.spell.scalar(loop.condition)}:", loop.body)

    def _Jump(self, jump: nodes.Jump) -> None:
        self._line(jump.kind)

    def _Section(self, section: nodes.Section) -> None:
        self._block(f"with pl.section_{section.side.value}():", section.body)

    def _define_tensor(self, tensor: TensorRef) -> None:
        if tensor not in self.spell.spellings:
            if tensor not in self._tensor_names:
                self._tensor_names[tensor] = self.spell.names.fresh(tensor.name or tensor.pointer.name)
            self._call(f"{self._tensor_names[tensor]} = pl.make_tensor", self.spell.tensor_arguments(tensor))
            self.spell.spellings[tensor] = self._tensor_names[tensor]

    def _Op(self, op: Op) -> None:
        speller, form = self.spell, op.record.form
        if speller.kernel.revision not in op.record.revisions:
            for part in _respelt(op):
                self._Op(part)
            return
        for tensor in _tensors(op):
            if any(
                speller.variables.writes[read] > 1
                for part in scalars_in(tensor)
                for read in scalars.reads(part)
            ):
                speller.spellings.pop(tensor, None)  # it may have changed since it was last named
            self._define_tensor(tensor)
        results = ", ".join(speller.name(each) if isinstance(each, Var) else each.name for each in op.results)
        tile: Any = op.operands.get("tile")
        if form == "set_validshape" and tile.byte_offset is not None and tile not in speller.spellings:
            name = speller.groups[tile.slots[0]][0].name
            self._line(f"{name} = {speller.view(tile, *scalar_list(op, 'shape'))}")
            speller.spellings[tile] = name
        elif form == "valid_shape":
            self._line(f"{results} = {speller.operand(tile)}.valid_shape[{op.options['axis']}]")
        elif form == "getval":
            self._line(f"{results} = {self._element(op)}")
        elif form == "setval":
            self._line(f"{self._element(op)} = {speller.operand(op.operands['value'])}")
        elif form.startswith("dynamic_input"):
            descriptor, *indices = op.operands.values()
            assert isinstance(descriptor, TensorRef)
            self._call(f"{results} = pl.{form}", [descriptor.pointer.name, *map(speller.operand, indices)])
        elif "struct_var" in op.operands:
            self._mailbox(op)
        else:
            name = op.record.name if op.record.name.startswith("vf.") else f"pl.{op.record.name}"
            arguments = self._thread_arguments(op) if form.startswith("simt.") else self._arguments(op)
            if form == "vf.create_addr_reg" and speller.kernel.revision.has(ADDRESS_BY_STRIDES):
                del arguments[: len(op.operands) : 2]
            self._call(f"{results} = {name}" if results else name, arguments)

    def _thread_arguments(self, op: Op) -> list[str]:
        """These ops tell the widths of integers apart, and the source has lost their implicit casts."""
        arguments = self._arguments(op)
        for place, value in enumerate(op.operands.values()):
            is_computed = isinstance(value, nodes.Apply) or value in self.spell.variables.assigned
            if is_computed and value.dtype in INT32S and op.record.form != "simt.cast":  # type: ignore[union-attr]
                arguments[place] = f"pl.simt.cast({arguments[place]}, {spell(value.dtype)})"  # type: ignore[union-attr]
        return [arguments[0] + arguments[1], *arguments[2:]] if AS_SUBSCRIPT in op.options else arguments

    def _element(self, op: Op) -> str:
        container = op.operands["container"]
        rank = len(container.shape) if isinstance(container, TensorRef) else 2
        indices = [*["0"] * (rank - 1), self.spell.operand(op.operands["offset"])]
        return f"{self.spell.operand(container)}[{', '.join(indices)}]"

    def _mailbox(self, op: Op) -> None:
        """The ops that take a whole struct get one of their own."""
        name = self.spell.names.fresh("message")
        fields = {
            f"field{index}": self.spell.scalar(part)
            for index, part in enumerate(scalar_list(op, "struct_var"))
        }
        self._call(
            f"{name} = pl.struct", [f'"{name.title()}"', *(f"{key}={text}" for key, text in fields.items())]
        )
        self._call(f"pl.{op.record.name}", [name, self.spell.operand(op.operands["offset"])])
        for key, text in fields.items() if op.record.form == "ssbuf_load" else ():
            self._line(f"{text} = {name}.{key}")

    def _arguments(self, op: Op) -> list[str]:
        arguments: list[str] = []
        by_position = True
        for param in op.record.params:
            value: Any = op.operands.get(param.name)
            if param.variadic:
                texts = (
                    self.spell.pointer(x) if isinstance(x, TensorRef) else self.spell.operand(x)
                    for x in value or ()
                )
                arguments += texts
                continue
            if Kind.OPTION in param.kinds and op.options[param.name] != param.default:
                text = spell(op.options[param.name])
            elif value is not None:
                text = self.spell.operand(value)
            else:
                by_position = False
                continue
            arguments.append(text if by_position and not param.keyword_only else f"{param.name}={text}")
        return arguments

    def _VectorFunction(self, function: VectorFunction) -> None:
        speller = self.spell
        statements = list(nodes.walk(function.body))
        for statement in statements:
            for tensor in _tensors(statement):
                self._define_tensor(tensor)
        parameters = self._parameters(function, statements)
        arguments = [speller.operand(each) if not isinstance(each, str) else each for each in parameters]
        outer = self._lines, self._indent
        with self._scope():
            self._lines, self._indent, speller.in_simt = [], INDENT, function.threads is not None
            speller.spellings.update(parameters)
            self._statements(function.body)
            body, (self._lines, self._indent), speller.in_simt = self._lines, outer, False
        decorator = "@pl.vector_function"
        by_subscript = speller.kernel.revision.has(THREADS_BY_SUBSCRIPT)
        if function.threads:
            opening = 'vector_function(mode="simt", ' if by_subscript else "simt.function("
            decorator = f"@pl.{opening}max_threads={math.prod(function.threads)})"
        key = (decorator, *parameters.values(), *body)
        if key not in self._function_names:
            name = self._function_names[key] = speller.names.fresh(function.name)
            self.functions.append(
                [decorator, *call_lines(f"def {name}", list(parameters.values()), "", ":"), *body]
            )
        if function.threads and by_subscript:
            self._call(f"{self._function_names[key]}{list(function.threads)}", arguments)
        elif function.threads:
            packed = f"args=({', '.join(arguments)}{',' * (len(arguments) == 1)})"
            self._call("pl.simt.launch", [self._function_names[key], f"threads={function.threads}", packed])
        else:
            self._call(self._function_names[key], arguments)

    def _parameters(self, function: VectorFunction, statements: Sequence[nodes.Statement]) -> dict[Any, str]:
        """What the function takes from its caller, each with the name that it has inside."""
        speller = self.spell
        local = {variable for statement in statements for variable in assigned_by(statement)}
        tiles = [
            *function.tiles,
            *(tile for op in statements if isinstance(op, Op) for _, tile in tiles_of(op)),
        ]
        inputs: dict[Any, str] = {}
        for tile in tiles:
            if tile.index not in local:
                inputs[tile] = (
                    speller.operand(tile) if speller.operand(tile).isidentifier() else tile.slots[0].name
                )
            else:  # it is picked inside, from whole groups
                inputs |= {name: name for name in (speller.groups[slot][0].name for slot in tile.slots)}
        for statement in statements:
            inputs |= {tensor: speller.operand(tensor) for tensor in _tensors(statement)}
            for read in _scalar_reads(statement):
                if read in speller.variables.fields:
                    inputs[speller.state] = speller.state
                elif isinstance(read, Array):
                    inputs[speller.name(read).partition(".")[0]] = speller.name(read).partition(".")[0]
                elif read not in local:
                    inputs[read] = read.name
        unique = Names()
        return {each: unique.fresh(name) for each, name in inputs.items()}


def _respelt(op: Op) -> tuple[Op, ...]:
    """An op that one revision lacks, in ops that both have."""
    if op.record.name == "vf.subs":
        operands: dict[str, Any] = dict(op.operands)
        operands["scalar"] = scalars.unary("neg", operands["scalar"])
        return (replace(op, record=OPS["vf.adds"], operands=operands),)
    return tuple(primitives(op))


def _tensors(statement: nodes.Statement) -> list[TensorRef]:
    takes_views = isinstance(statement, Op) and not statement.record.form.startswith("dynamic_input")
    operands = statement.operands.values() if isinstance(statement, Op) and takes_views else ()
    return [operand for operand in operands if isinstance(operand, TensorRef)]


def _scalar_reads(statement: nodes.Statement) -> list[Var | Array]:
    """What a statement reads or writes by name, once its tiles and tensors have names of their own."""
    if isinstance(statement, Assign):
        return [*variables_read(statement), written(statement)]
    if not isinstance(statement, Op):
        return list(variables_read(statement))
    operands = statement.operands.values()
    parts = tuple(
        getattr(each, "offset", each) for each in operands if not isinstance(each, TileRef | TensorRef)
    )
    return [read for scalar in scalars_in(parts) for read in scalars.reads(scalar)]
