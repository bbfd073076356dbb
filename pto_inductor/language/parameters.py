"""A kernel's parameters: how each kind is declared in the IR, and how its launch argument is checked."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from pto_inductor.errors import KernelError, LaunchError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Array, Element, Pointer, Scalar, TensorRef, Tiling, Var
from pto_inductor.ir.types import DType
from pto_inductor.language import parameter_types, values
from pto_inductor.language.builder import Builder
from pto_inductor.language.parameter_types import Size
from pto_inductor.language.tiling import tiling_fields
from pto_inductor.language.values import Row, Struct, Value

Declared = Pointer | TensorRef | Var | Tiling


def _expect_tensor(name: str, arg: Any) -> None:
    if arg is not None and not isinstance(arg, torch.Tensor):
        raise LaunchError(f"`{name}` must be a torch.Tensor or None, not {type(arg).__name__}")


def _number(name: str, dtype: DType, arg: Any) -> int | float | bool:
    if dtype.is_float:
        if not isinstance(arg, numbers.Real) or isinstance(arg, bool):
            raise LaunchError(f"`{name}` is {dtype!r} and must be a float, not {type(arg).__name__}")
        return float(arg)
    if not isinstance(arg, numbers.Integral):
        raise LaunchError(f"`{name}` is {dtype!r} and must be an integer, not {type(arg).__name__}")
    converted = scalars.constant(int(arg), dtype).value
    if converted != arg and not (
        dtype is not DType.BOOL and 0 <= int(arg) < 1 << dtype.bits
    ):  # a bit pattern
        raise LaunchError(f"`{name}` is {dtype!r}, which cannot hold {arg}")
    return converted


@dataclass(frozen=True)
class ScalarParameter:
    name: str
    dtype: DType

    def unpack(self, arg: Any, into: list[Any]) -> Hashable:
        into.append(_number(self.name, self.dtype, arg))
        return None

    def declare(self, builder: Builder, static: Any) -> tuple[Declared, Value]:
        variable = builder.variable(self.name, self.dtype)
        return variable, builder.freeze(variable, self.name)


@dataclass(frozen=True)
class PointerParameter:
    name: str
    dtype: DType

    def unpack(self, arg: Any, into: list[Any]) -> Hashable:
        _expect_tensor(self.name, arg)
        into.append(arg)
        return None

    def declare(self, builder: Builder, static: Any) -> tuple[Declared, Value]:
        pointer = Pointer(builder.names.fresh(self.name), self.dtype)
        is_null = builder.variable(f"{self.name}_is_none", DType.BOOL)
        return pointer, values.Ptr(pointer, scalars.ZERO, self.dtype, is_null)


@dataclass(frozen=True)
class TensorParameter:
    name: str
    type: parameter_types.Tensor

    def unpack(self, arg: Any, into: list[Any]) -> Hashable:
        """Appends the tensor and its dynamic sizes. Returns its shape, with None for each of those."""
        _expect_tensor(self.name, arg)
        sizes = self.type.shape
        if arg is None:
            if any(size is ... or size is Size.STATIC for size in sizes):
                raise LaunchError(f"`{self.name}` has static sizes, so it cannot be None")
            shape = tuple(size if isinstance(size, int) else 0 for size in sizes)
        else:
            shape = tuple(arg.shape)
            if sizes and sizes[-1] is ...:
                sizes = sizes[:-1] + (Size.STATIC,) * (len(shape) - len(sizes) + 1)
            self._check(arg, sizes)
        into += [arg, *(actual for actual, size in zip(shape, sizes, strict=True) if size is Size.DYNAMIC)]
        return tuple(
            None if size is Size.DYNAMIC else actual for actual, size in zip(shape, sizes, strict=True)
        )

    def _check(self, tensor: torch.Tensor, sizes: tuple[Any, ...]) -> None:
        name, dtype = self.name, self.type.dtype
        # Types of a byte or less that torch lacks, or gained late, often travel as bytes.
        as_bytes = dtype.bits <= 8 and (dtype.is_float or dtype.bits < 8) and tensor.element_size() == 1
        as_signed = dtype in (DType.UINT16, DType.UINT32) and tensor.dtype is getattr(torch, dtype.label[1:])
        if tensor.dtype is not getattr(torch, dtype.label, None) and not as_bytes and not as_signed:
            raise LaunchError(f"`{name}` must have dtype {dtype.label}, but has {tensor.dtype}")
        if tensor.dim() != len(sizes):
            raise LaunchError(f"`{name}` must have rank {len(sizes)}, but its shape is {list(tensor.shape)}")
        for axis, (actual, size) in enumerate(zip(tensor.shape, sizes, strict=True)):
            if isinstance(size, int) and actual != size:
                raise LaunchError(f"`{name}` must have size {size} on axis {axis}, but has {actual}")
        if not tensor.is_contiguous():
            hint = "pass .contiguous(), or take a pl.Ptr and give pl.make_tensor the strides"
            raise LaunchError(
                f"`{name}` is not contiguous, and a kernel receives only its address", hint=hint
            )

    def declare(self, builder: Builder, static: Any) -> tuple[Declared, Value]:
        pointer = Pointer(builder.names.fresh(self.name), self.type.dtype)
        shape: tuple[Scalar, ...] = tuple(
            builder.variable(f"{self.name}_size{axis}", DType.INT64)
            if size is None
            else scalars.integer(size)
            for axis, size in enumerate(static)
        )
        strides = values.contiguous_strides(shape) if shape else ()
        tensor = TensorRef(pointer, scalars.ZERO, pointer.dtype, shape, strides, self.type.layout)
        builder.parameters.add(tensor)
        return tensor, tensor


@dataclass(frozen=True)
class TilingParameter:
    name: str
    cls: type
    fields: dict[str, tuple[DType, int | None]]

    def unpack(self, arg: Any, into: list[Any]) -> Hashable:
        for field, (dtype, length) in self.fields.items():
            label = f"{self.name}.{field}"
            if not hasattr(arg, field):
                raise LaunchError(f"`{self.name}` must be a {self.cls.__name__}, not {type(arg).__name__}")
            value = getattr(arg, field)
            if length is None:
                into.append(_number(label, dtype, value))
            elif not hasattr(value, "__len__") or len(value) != length:
                raise LaunchError(f"`{label}` must be a sequence of {length} values")
            else:
                into.append(tuple(_number(label, dtype, item) for item in value))
        return None

    def declare(self, builder: Builder, static: Any) -> tuple[Declared, Value]:
        params: dict[str, Var | Array] = {}
        fields: dict[str, Var | Element | Row] = {}
        for field, (dtype, length) in self.fields.items():
            label = f"{self.name}_{field}"
            if length is None:
                params[field] = fields[field] = builder.variable(label, dtype, mutable=True)
            else:
                array = params[field] = builder.array(label, dtype, length)
                fields[field] = Row(array, scalars.ZERO, length)
        return Tiling(builder.names.fresh(self.name), self.cls.__name__, tuple(params.items())), Struct(
            fields, is_tiling=True
        )


Parameter = ScalarParameter | PointerParameter | TensorParameter | TilingParameter


def parameter(name: str, annotation: Any, *, last: bool) -> Parameter:
    if isinstance(annotation, parameter_types.Tensor):
        return TensorParameter(name, annotation)
    if isinstance(annotation, parameter_types.Ptr):
        return PointerParameter(name, annotation.dtype)
    if isinstance(annotation, DType):
        if annotation.bits < (16 if annotation.is_float else 8):
            raise KernelError(
                f"the scalar `{name}` cannot be {annotation!r}", hint="pl.DT_FP32 or an integer type"
            )
        return ScalarParameter(name, annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        if not last:
            raise KernelError(f"the tiling data `{name}` must be the kernel's last parameter")
        return TilingParameter(name, annotation, tiling_fields(annotation))
    hint = "pl.Tensor[[sizes], dtype], pl.Ptr[dtype], a dtype such as pl.DT_INT64, or a dataclass"
    raise KernelError(f"the parameter `{name}` needs a type annotation of the kernel language", hint=hint)


def ir_params(declared: Declared) -> tuple[Pointer | Var | Array, ...]:
    """The parameters of the IR that `declared` becomes, in the order in which `unpack` gives their values."""
    if isinstance(declared, TensorRef):
        return declared.pointer, *(size for size in declared.shape if isinstance(size, Var))
    return tuple(param for _, param in declared.fields) if isinstance(declared, Tiling) else (declared,)
