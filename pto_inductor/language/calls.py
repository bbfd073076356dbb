"""Turns a call of an op into an `Op`, guided only by the op's record."""

from __future__ import annotations

import difflib
import inspect
import itertools
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import (
    Address,
    Const,
    Op,
    Operand,
    Register,
    RegisterKind,
    Scalar,
    TensorRef,
    TileRef,
    Var,
)
from pto_inductor.ir.ops.common import INTEGERS
from pto_inductor.ir.ops.record import REQUIRED, Access, Kind, OpRecord, Param
from pto_inductor.ir.revisions import (
    ADDRESS_BY_PAIRS,
    ADDRESS_BY_STRIDES,
    HANDOFF_IN_ANY_OP,
    HANDOFF_OPS,
    RENAMED_KEYWORDS,
    spelling_of,
)
from pto_inductor.ir.rewrite import tiles_of
from pto_inductor.ir.types import DType, spell
from pto_inductor.language import values
from pto_inductor.language.builder import Builder, Region
from pto_inductor.language.values import Group, Ptr, Struct, StructItem, Value, describe


class KernelOnly:
    """A function of `pl` that means something only to the parser."""

    def __init__(self, name: str, doc: str | None, signature: inspect.Signature) -> None:
        self.name, self.spelling = name, spelling_of(name)
        self.__name__ = name.rpartition(".")[2]
        self.__doc__ = doc
        self.__signature__ = signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise KernelError(
            f"{self.spelling} can only be used inside a kernel", hint="decorate it with @pl.jit"
        )

    def __repr__(self) -> str:
        return f"{self.spelling}{self.__signature__}"

    def bind(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> dict[str, Value]:
        parameters = self.__signature__.parameters
        try:
            return self.__signature__.bind(*args, **kwargs).arguments
        except TypeError as error:
            unknown = [name for name in kwargs if name not in parameters]
            if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                hint = did_you_mean(unknown[0], list(parameters)) or f"call it as {self!r}"
                if (new_name := RENAMED_KEYWORDS.get(unknown[0])) in parameters:
                    hint = f"PyPTO has renamed it: write `{new_name}=`"
                message = f"{self.spelling} got an unexpected keyword argument `{unknown[0]}`"
                raise KernelError(message, hint=hint) from None
            raise KernelError(f"{self.spelling}: {error}", hint=f"call it as {self!r}") from None


class OpFunction(KernelOnly):
    def __init__(self, record: OpRecord) -> None:
        super().__init__(record.name, record.summary, inspect.Signature(list(map(_parameter, record.params))))
        self.record = record

    def bind(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> dict[str, Value]:
        for param in self.record.params:
            if param.refuses_keyword and param.name in kwargs:
                message = f"{self.spelling}: the vendor's compiler does not take `{param.name}` as a keyword"
                raise KernelError(message, hint="pass it by position")
        return super().bind(args, kwargs)


class Verbatim(str):
    """A default that a signature shows as it is written in a kernel."""

    __repr__ = str.__str__


def _parameter(param: Param) -> inspect.Parameter:
    if param.variadic:
        return inspect.Parameter(param.name, inspect.Parameter.VAR_POSITIONAL)
    kind = inspect.Parameter.KEYWORD_ONLY if param.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = Verbatim(spell(param.default)) if isinstance(param.default, Enum) else param.default
    return inspect.Parameter(
        param.name, kind, default=inspect.Parameter.empty if default is REQUIRED else default
    )


def did_you_mean(name: str, choices: Sequence[str]) -> str | None:
    """Only a name that is a slip of the fingers away: a short one shares letters with many by chance."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = [
        by_lower_case[each] for each in difflib.get_close_matches(name.lower(), by_lower_case, cutoff=0.8)
    ]
    return " or ".join(f"`{choice}`" for choice in close) or None


def make_op(builder: Builder, record: OpRecord, arguments: Mapping[str, Value]) -> Op:
    """The call of `record` with `arguments` by parameter name. It has no results yet, and is not emitted."""
    _check_region(builder.region, record)
    builder.calls(record.name, arguments)
    if record.form == "vf.create_addr_reg":
        arguments = _with_indices(builder, record, arguments)
    operands: dict[str, Operand] = {}
    options: dict[str, Any] = {}
    for param in record.params:
        value = arguments.get(param.name)
        what = f"`{param.name}` of {record.name}"
        left_out = value is None and param.default is not REQUIRED
        if Kind.OPTION in param.kinds:
            options[param.name] = param.default if left_out else _option(param, value, what)
        elif param.variadic:
            operands[param.name] = tuple(_variadic(item, what) for item in value or ())
        elif not left_out:
            operands[param.name] = _operand(param, value, what)
        elif param.default is not None:
            operands[param.name] = _operand(param, param.default, what)
    op = Op(record, operands, options, builder.span)
    for spelling in record.depends_on(op) if record.depends_on else ():
        builder.uses(spelling)
    if builder.preload is not None and builder.region is Region.KERNEL:
        _note_unlisted_handoffs(builder, op)
    return op


def _note_unlisted_handoffs(builder: Builder, op: Op) -> None:
    """Later PyPTO's pipeline knows what only some ops do to their tiles, and refuses the rest."""
    scratch = {"tmp", "rhs"} if op.options.get("dim") is not None else {"tmp"}
    for name, tile in tiles_of(op):
        if builder.is_handed_over(tile) and (op.record.name not in HANDOFF_OPS or name in scratch):
            builder.uses(HANDOFF_IN_ANY_OP)


def _with_indices(builder: Builder, record: OpRecord, arguments: Mapping[str, Value]) -> Mapping[str, Value]:
    """The arguments of `vf.create_addr_reg` as pairs of an index and a stride, however they are written."""
    names = [param.name for param in record.params if Kind.SCALAR in param.kinds]
    given = [values.to_scalar(arguments[name]) for name in names if arguments.get(name) is not None]
    loops = builder.vector_loops[-len(given) :]
    counters = {counter for counter, _, _ in builder.vector_loops}
    counts = any(counters.intersection(scalars.reads(each)) for each in given[::2])
    if len(given) % 2 == 0 and (counts or len(loops) < len(given)):
        builder.uses(ADDRESS_BY_PAIRS)
        return arguments
    builder.uses(ADDRESS_BY_STRIDES)
    if len(given) > min(len(loops), len(names) // 2):
        raise KernelError("vf.create_addr_reg takes one stride for each loop around it, and at most four")
    turns = (
        scalars.binary("//", scalars.binary("-", counter, start), step) for counter, start, step in loops
    )
    pairs = itertools.chain.from_iterable(zip(turns, given, strict=True))
    return {**arguments, **dict(zip(names, pairs, strict=False))}


def _check_region(region: Region, record: OpRecord) -> None:
    if record.name.startswith("vf."):
        if region is not Region.VECTOR:
            hint = "move it into a function decorated with @pl.vector_function"
            raise KernelError(f"{record.name} can only be used in a vector function", hint=hint)
    elif record.name.startswith("simt."):
        if region is not Region.SIMT:
            hint = 'move it into a function decorated with @pl.vector_function(mode="simt")'
            raise KernelError(f"pl.{record.name} can only be used in a SIMT function", hint=hint)
    elif region is not Region.KERNEL and record.form not in ("getval", "setval", "valid_shape"):
        raise KernelError(
            f"pl.{record.name} cannot be used in a {region.value}", hint="call it from the kernel"
        )


def _option(param: Param, value: Value, what: str) -> Any:
    value = values.plain(value)
    if not values.is_constant(value):
        raise KernelError(f"{what} must be known at compile time, but it is {describe(value)}")
    choices = param.choices
    if isinstance(choices, type):
        if not isinstance(value, choices):
            raise KernelError(f"{what} cannot be {describe(value)}", hint=f"one of {_list(tuple(choices))}")
    elif choices is not None and value not in choices:
        raise KernelError(f"{what} cannot be {describe(value)}", hint=f"one of {_list(choices)}")
    return value


def _list(choices: Sequence[Any]) -> str:
    return ", ".join(map(spell, choices))


def _variadic(value: Value, what: str) -> Any:
    if isinstance(value, Ptr):
        return TensorRef(value.pointer, value.byte_offset, value.dtype, (scalars.ONE,), (scalars.ONE,))
    return value if isinstance(value, TensorRef | TileRef) else values.to_scalar(value, what)


def _operand(param: Param, value: Value, what: str) -> Operand:
    kinds = param.kinds
    if isinstance(value, TileRef | Address) and Kind.ADDRESS in kinds:
        return value if isinstance(value, Address) else Address(value, scalars.ZERO)
    if isinstance(value, TileRef) and Kind.TILE in kinds:
        return value
    if isinstance(value, TensorRef) and Kind.TENSOR in kinds:
        return value
    if (
        isinstance(value, Register)
        and (Kind.MASK if value.kind is RegisterKind.MASK else Kind.REGISTER) in kinds
    ):
        return value
    if isinstance(value, values.Number) and param.name == "scale":
        return Const(float(value), DType.FP32)
    if isinstance(value, Scalar | values.Number) and Kind.SCALAR in kinds:
        return values.to_scalar(value, what)
    if isinstance(value, Struct | StructItem) and Kind.SCALARS in kinds:
        return tuple(part for field in value.fields.values() for part in getattr(field, "elements", [field]))
    if isinstance(value, tuple) and Kind.SCALARS in kinds and param.access is not Access.WRITE:
        return tuple(
            item
            if isinstance(item, TensorRef | TileRef) and param.name == "workspaces"  # type: ignore[misc]
            else values.to_index(item, f"each item in {what}")
            for item in value
        )
    wanted = " or ".join(f"a {kind.value}" for kind in kinds)
    hint = "pick one tile with .next(), .current() or [i]" if isinstance(value, Group) else None
    if isinstance(value, Ptr):
        hint = "view the pointer with pl.make_tensor"
    raise KernelError(
        f"{what.split(' of ')[1]}: {param.name} must be {wanted}, not {describe(value)}", hint=hint
    )


def emit_op(builder: Builder, record: OpRecord, arguments: Mapping[str, Value]) -> Value:
    """Emit a call, and give its results fresh variables or registers."""
    group = arguments.get("tile")
    if record.form == "set_validshape" and isinstance(group, Group):
        slots = group.declaration.slots
        for index in range(len(slots)):
            emit_op(builder, record, {**arguments, "tile": TileRef(slots, scalars.integer(index))})
        return None
    op = make_op(builder, record, arguments)
    if record.form == "set_validshape":
        builder.valid_shapes[arguments["tile"]] = builder.freeze(op.operands["shape"], "valid")
    results = tuple(
        Register(builder.names.fresh(builder.name_hint), result.kind, result.dtype)
        if isinstance(result, Register)
        else builder.variable(builder.name_hint, result.dtype)
        for result in (record.results(op) if record.results else ())
    )
    builder.emit(Op(record, op.operands, op.options, op.span, results) if results else op)
    if record.form == "getval" and builder.revision.widens_elements and builder.region is Region.KERNEL:
        (element,) = results
        if isinstance(element, Var) and element.dtype in INTEGERS:
            return scalars.cast(element, DType.INT64)
    return results[0] if len(results) == 1 else results or None
