"""Calls of plain helpers, vector functions, SIMT functions and pipeline stages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType

from pto_inductor.errors import KernelError
from pto_inductor.ir import revisions, scalars
from pto_inductor.ir.names import identifier
from pto_inductor.ir.nodes import (
    If,
    Op,
    Scalar,
    Stage,
    Statement,
    TensorRef,
    TileRef,
    Var,
    VectorFunction,
    While,
    walk,
)
from pto_inductor.ir.ops import pipe_of
from pto_inductor.ir.rewrite import assigned_by, tiles_of, variables_read
from pto_inductor.ir.types import DType
from pto_inductor.language import constants, values
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.decorators import Role, role_of
from pto_inductor.language.global_memory import in_slot
from pto_inductor.language.threads import Launch
from pto_inductor.language.values import Row, Struct, StructArray, StructItem, Value

ParseBody = Callable[[Builder, FunctionType, Mapping[str, Value]], Value]


def inline(builder: Builder, callee: FunctionType | Launch, args: Sequence[Value], parse: ParseBody) -> Value:
    launch = callee if isinstance(callee, Launch) else None
    function = callee.function if isinstance(callee, Launch) else callee
    role, name = role_of(function), function.__name__
    _check_caller(builder, function, launched=launch is not None)
    arguments = _bind(function, args)
    span, region, path, hint = builder.span, builder.region, builder.call_path, builder.name_hint
    builder.call_path += (function, builder.place)
    try:
        if role is Role.STAGE and builder.preload is not None:
            return _stage(builder, function, arguments, parse)
        arguments = {param: builder.freeze(value, param) for param, value in arguments.items()}
        if launch is None and (role is not Role.VECTOR or region is Region.VECTOR):
            start = len(builder.body)
            result = parse(builder, function, arguments)
            if builder.preload is not None and any(role_of(caller) is Role.STAGE for caller in path):
                _note_handoffs(builder, builder.body[start:] if region is Region.KERNEL else [])
            return result
        threads = launch.threads if launch else None
        builder.region, builder.threads = Region.SIMT if launch else Region.VECTOR, threads or (1, 1, 1)
        with builder.block() as body:
            parse(builder, function, arguments)
        if launch is None:
            _admit_control_flow(builder, list(walk(tuple(body))))
        tiles = tuple(dict.fromkeys(value for value in arguments.values() if isinstance(value, TileRef)))
        builder.emit(VectorFunction(identifier(name), tuple(body), span, threads=threads, tiles=tiles))
        return None
    except KernelError as error:
        error.span = error.span or builder.span
        error.callers.append(span)
        raise
    finally:
        builder.span, builder.region, builder.call_path, builder.name_hint = span, region, path, hint


def _admit_control_flow(builder: Builder, statements: Sequence[Statement]) -> None:
    """`statements` are all those of a vector function, in the order of the source."""
    for position, statement in enumerate(statements):
        if isinstance(statement, While):
            builder.revision.admit(revisions.WHILE_IN_VECTOR_FUNCTION, statement.span)
        elif isinstance(statement, If):
            inside = list(walk((statement,)))
            chosen = {variable for each in inside for variable in assigned_by(each)}
            for later in statements[position + len(inside) :] if chosen else ():
                if not chosen.isdisjoint(variables_read(later)):
                    builder.revision.admit(revisions.SCALAR_FROM_BRANCH, statement.span)
                    break
                chosen.difference_update(assigned_by(later))


def _check_caller(builder: Builder, function: FunctionType, *, launched: bool) -> None:
    role, name = role_of(function), function.__name__
    if function in builder.call_path:
        raise KernelError(f"`{name}` calls itself, but functions are inlined", hint="write a loop")
    if builder.region is Region.VECTOR and role is not Role.VECTOR:
        raise KernelError(
            f"a vector function cannot call `{name}`", hint="decorate it with @pl.vector_function"
        )
    if builder.region is Region.SIMT and role is Role.VECTOR:
        raise KernelError(f"a SIMT function cannot call the vector function `{name}`")
    if role is Role.SIMT and builder.region is not Region.SIMT and not launched:
        raise KernelError(f"`{name}` is a SIMT function", hint=f"launch it as {name}[threads](...)")
    if role is Role.STAGE and builder.preload is not None:
        if any(role_of(caller) is Role.STAGE for caller in builder.call_path):
            raise KernelError(f"the stage `{name}` is called from another stage")
        if builder.call_path:
            raise KernelError(f"the stage `{name}` must be called from the kernel itself")


def _note_handoffs(builder: Builder, body: Sequence[Statement]) -> None:
    """The snapshot's pipeline does not look inside a stage's helpers, and would leave out their events."""
    for op in walk(tuple(body)):
        for _, tile in tiles_of(op) if isinstance(op, Op) and pipe_of(op) else ():
            if builder.is_handed_over(tile):
                builder.span = op.span
                builder.uses(revisions.HANDOFF_IN_HELPER)


def _bind(function: FunctionType, args: Sequence[Value]) -> dict[str, Value]:
    code, name = function.__code__, function.__name__
    if code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise KernelError(f"`{name}` is inlined, so it can have only plain positional parameters")
    params, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    missing = len(params) - len(args)
    if not 0 <= missing <= len(defaults):
        raise KernelError(f"`{name}` takes {len(params)} argument(s), but {len(args)} were given")
    return dict(zip(params, (*args, *constants.adopt(defaults[len(defaults) - missing :])), strict=True))


def _stage(
    builder: Builder, function: FunctionType, arguments: Mapping[str, Value], parse: ParseBody
) -> None:
    """A delayed stage sees its arguments as they were in its own task, so they become the stage's inputs."""
    inputs: list[tuple[Var, Scalar]] = []
    turns: list[tuple[Var, int]] = []  # for each ring in global memory, this stage's slot and the depth

    def saved(name: str, value: Scalar) -> Scalar:
        if builder.preload and value.dtype.is_float:
            builder.uses(revisions.FLOAT_TO_STAGE)
        if not builder.changes_in_loop(value):
            return builder.freeze(scalars.signed(value), name)
        variable = builder.variable(name, value.dtype if value.dtype is not DType.UINT64 else DType.INT64)
        inputs.append((variable, scalars.cast(value, variable.dtype)))
        return variable

    def items_of(name: str, row: Row) -> tuple[Scalar, ...]:
        builder.uses(revisions.ARRAY_TO_STAGE)
        return tuple(saved(name, element) for element in row.elements)

    def copied(name: str, field: Scalar | Row) -> Value:
        if isinstance(field, Row):
            return items_of(name, field)
        variable = saved(name, field)
        assert isinstance(variable, Var)
        builder.mutable.add(variable)
        return variable

    def unchanging(name: str, value: Scalar) -> Scalar:
        if builder.changes_in_loop(value):
            hint = "pass what changes as plain integer arguments"
            raise KernelError(
                f"`{name}` changes from task to task, but cannot be saved for a stage", hint=hint
            )
        return value

    def passed(name: str, value: Value) -> Value:
        if isinstance(value, TensorRef) and value.name in builder.rings:
            slot = builder.variable(f"{name}_slot", DType.INT64, mutable=True)
            turns.append((slot, builder.rings[value.name].depth))
            return in_slot(values.map_scalars(value, lambda part: unchanging(name, part)), slot)
        if not builder.preload:
            return builder.freeze(value, name)
        if isinstance(value, StructArray):
            raise KernelError(
                f"a struct array (`{name}`) cannot be passed to a stage", hint="pass one struct"
            )
        if isinstance(value, Struct | StructItem) and not getattr(value, "is_tiling", False):
            return Struct({key: copied(f"{name}_{key}", field) for key, field in value.fields.items()})
        if isinstance(value, Row):
            return items_of(name, value)
        if isinstance(value, Scalar | TileRef):
            label = f"{name}_index" if isinstance(value, TileRef) else name
            return values.map_scalars(value, lambda part: saved(label, part))
        return builder.freeze(values.map_scalars(value, lambda part: unchanging(name, part)), name)

    span = builder.span
    arguments = {name: passed(name, value) for name, value in arguments.items()}
    with builder.block() as body:
        if parse(builder, function, arguments) is not None:
            raise KernelError("a stage returns nothing", hint="leave its results in a tile")
        for slot, depth in turns:
            builder.assign(
                slot, scalars.binary("%", scalars.binary("+", slot, scalars.ONE), scalars.integer(depth))
            )
    builder.emit(Stage(identifier(function.__name__), tuple(inputs), tuple(body), span))
