"""Helpers that the passes share for reading and rebuilding a kernel's body."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import Address, Array, Assign, Body, Op, Scalar, Statement, TensorRef, TileRef, Var
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.scalars import reads
from pto_inductor.ir.types import Side


def rewrite(body: Body, change: Callable[[Statement], Body], enter_vector_functions: bool = True) -> Body:
    """`body` with each statement replaced by what `change` gives for it, innermost first."""
    rebuilt: list[Statement] = []
    for statement in body:
        if isinstance(statement, nodes.If):
            then, otherwise = (
                rewrite(part, change, enter_vector_functions)
                for part in (statement.then, statement.otherwise)
            )
            statement = replace(statement, then=then, otherwise=otherwise)
        elif isinstance(statement, nodes.VectorFunction) and not enter_vector_functions:
            pass
        elif not isinstance(statement, Assign | Op | nodes.Jump):
            statement = replace(statement, body=rewrite(statement.body, change, enter_vector_functions))
        rebuilt += change(statement)
    return tuple(rebuilt)


# The fields of each node that hold its scalars and tiles.
_COMPUTED: dict[type, tuple[str, ...]] = {
    nodes.Apply: ("args",),
    nodes.Element: ("index",),
    TileRef: ("index", "byte_offset"),
    TensorRef: ("byte_offset", "shape", "strides"),
    Address: ("tile", "offset"),
    Assign: ("target", "value"),
    Op: ("operands", "locks"),
    nodes.VectorFunction: ("tiles", "locks"),
    nodes.If: ("condition",),
    nodes.While: ("condition",),
    nodes.For: ("start", "stop", "step"),
    nodes.Stage: ("inputs",),
}


def _with_parts(node: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(node, tuple):
        return tuple(_with_parts(item, kind, change) for item in node)
    if isinstance(node, dict):
        return {name: _with_parts(item, kind, change) for name, item in node.items()}
    if names := _COMPUTED.get(type(node)):
        node = replace(node, **{name: _with_parts(getattr(node, name), kind, change) for name in names})
    return change(node) if isinstance(node, kind) else node


def with_scalars(statement: Statement, change: Callable[[Scalar], Scalar]) -> Statement:
    """`statement` with `change` applied to every part of its own scalars, innermost first."""
    return _with_parts(statement, Scalar, change)


def with_slots(kernel: nodes.Kernel, change: Callable[[nodes.Slot], nodes.Slot]) -> nodes.Kernel:
    """`kernel` with each of its slots replaced, everywhere, by what `change` gives for it."""
    slots: dict[nodes.Slot, nodes.Slot] = {}
    for slot in (slot for group in kernel.groups for slot in group.slots):  # a view comes after its tile
        base, sliced_from = (each and slots[each] for each in (slot.base, slot.sliced_from))
        slots[slot] = replace(change(slot), base=base, sliced_from=sliced_from)

    def moved(holder: Any) -> Any:
        return replace(holder, slots=tuple(slots[slot] for slot in holder.slots))

    body = rewrite(kernel.body, lambda statement: (_with_parts(statement, TileRef, moved),))
    return replace(kernel, groups=tuple(map(moved, kernel.groups)), body=body)


def operators_in(body: Body) -> set[str]:
    """The `op` of every `Apply` in `body`."""
    found: set[str] = set()

    def note(value: Scalar) -> Scalar:
        if isinstance(value, nodes.Apply):
            found.add(value.op)
        return value

    for statement in nodes.walk(body):
        with_scalars(statement, note)
    return found


def walk_sides(body: Body, side: Side | None = None) -> Iterator[tuple[Statement, Side | None]]:
    """Every statement, with the side of the section that holds it."""
    for statement in body:
        yield statement, side
        for child in nodes.children(statement):
            yield from walk_sides(child, statement.side if isinstance(statement, nodes.Section) else side)


def tiles_of(op: Op) -> Iterator[tuple[str, TileRef]]:
    """The tiles that `op` names, each with its parameter."""
    for name, operand in op.operands.items():
        for item in operand if isinstance(operand, tuple) else (operand,):
            if isinstance(item, TileRef | Address):
                yield name, item.tile if isinstance(item, Address) else item


def written_pointers(body: Body) -> set[nodes.Pointer]:
    """The parameters through which some op may change global memory."""
    operands = (
        op.operands.get(param.name)
        for op in nodes.walk(body)
        if isinstance(op, Op)
        for param in op.record.params
        if param.access in (Access.WRITE, Access.UPDATE)
    )
    items = (item for operand in operands for item in (operand if isinstance(operand, tuple) else (operand,)))
    return {item.pointer for item in items if isinstance(item, TensorRef)}


def listed_pointers(body: Body) -> dict[object, nodes.Pointer]:
    """The results of `dynamic_input_ptr`, each with the parameter that describes the list."""
    ops = (op for op in nodes.walk(body) if isinstance(op, Op) and op.record.form == "dynamic_input_ptr")
    return {op.results[0]: x.pointer for op in ops if isinstance(x := op.operands["x"], TensorRef)}


def possible_slots(tile: TileRef) -> tuple[nodes.Slot, ...]:
    return (tile.slots[int(tile.index.value)],) if isinstance(tile.index, nodes.Const) else tile.slots


def scalars_in(operand: object) -> Iterator[Scalar]:
    if isinstance(operand, Scalar):
        yield operand
    elif isinstance(operand, tuple):
        for item in operand:
            yield from scalars_in(item)
    elif isinstance(operand, TileRef):
        yield from scalars_in((operand.index, operand.byte_offset))
    elif isinstance(operand, Address):
        yield from scalars_in((operand.tile, operand.offset))
    elif isinstance(operand, TensorRef):
        yield from scalars_in((operand.byte_offset, operand.shape, operand.strides))


def variables_read(statement: Statement) -> Iterator[Var | Array]:
    """What `statement` itself reads, leaving out the statements inside it."""
    operands: object = ()
    if isinstance(statement, Assign):
        target = statement.target
        operands = statement.value, target.index if isinstance(target, nodes.Element) else None
    elif isinstance(statement, Op):
        operands = (*statement.operands.values(), *statement.locks)
    elif isinstance(statement, nodes.If | nodes.While):
        operands = statement.condition
    elif isinstance(statement, nodes.For):
        operands = statement.start, statement.stop, statement.step
    elif isinstance(statement, nodes.Stage):
        operands = tuple(value for _, value in statement.inputs)
    elif isinstance(statement, nodes.VectorFunction):
        operands = statement.tiles
    for scalar in scalars_in(operands):
        yield from reads(scalar)


def prune(body: Body) -> Body:
    """`body` without the assignments on which no op and no branch depends."""
    sources: dict[Var | Array, list[Var | Array]] = {}
    pending: list[Var | Array] = []
    for statement in nodes.walk(body):
        if isinstance(statement, Assign):
            sources.setdefault(written(statement), []).extend(variables_read(statement))
        elif isinstance(statement, nodes.Stage):
            for variable, value in statement.inputs:
                sources.setdefault(variable, []).extend(reads(value))
        else:
            pending += variables_read(statement)
    live = set()
    while pending:
        needed = pending.pop()
        if needed not in live:
            live.add(needed)
            pending += sources.get(needed, ())

    def keep_live(statement: Statement) -> Body:
        if isinstance(statement, nodes.Stage):
            return (replace(statement, inputs=tuple(pair for pair in statement.inputs if pair[0] in live)),)
        if isinstance(statement, nodes.If | nodes.Section) and not any(nodes.children(statement)):
            return ()
        return () if isinstance(statement, Assign) and written(statement) not in live else (statement,)

    return rewrite(body, keep_live)


def written(assign: Assign) -> Var | Array:
    return assign.target.array if isinstance(assign.target, nodes.Element) else assign.target


def assigned_by(statement: Statement) -> list[Var]:
    targets: tuple[object, ...] = ()
    if isinstance(statement, Assign):
        targets = (statement.target,)
    elif isinstance(statement, nodes.For):
        targets = (statement.var,)
    elif isinstance(statement, Op):
        targets = statement.results
    return [target for target in targets if isinstance(target, Var)]
