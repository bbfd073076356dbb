"""`@pl.jit`, and the launch of a kernel."""

from __future__ import annotations

import array
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch

from pto_inductor import chip
from pto_inductor.errors import KernelError, LaunchError
from pto_inductor.ir import revisions
from pto_inductor.ir.nodes import Kernel
from pto_inductor.ir.types import DType
from pto_inductor.language import constants, source
from pto_inductor.language.decorators import PipelineConfig, check_mode
from pto_inductor.language.dispatch import Compiled, Home
from pto_inductor.language.frontend import Source, build_kernel
from pto_inductor.language.grids import GridKernel
from pto_inductor.language.launches import Launchable, stand_in_queue
from pto_inductor.language.missing import Internal
from pto_inductor.language.parameters import (
    Parameter,
    PointerParameter,
    ScalarParameter,
    TensorParameter,
    parameter,
)
from pto_inductor.language.tiling import TilingKey
from pto_inductor.language.values import is_integer
from pto_inductor.targets.npu import Bound

ARCHITECTURES = ("auto", "a5", "3510")


@dataclass(eq=False)
class _Variant:
    """A kernel under one tiling key and one choice of dtypes."""

    specialised: Mapping[str, Any]
    parameters: Sequence[Parameter]
    # Argument types that need no conversion, so that a launch of pointers and scalars checks only these.
    by_types: dict[tuple[type, ...], Compiled] = field(default_factory=dict)

    @functools.cached_property
    def integers(self) -> list[bool]:
        return [isinstance(each, ScalarParameter) and each.dtype is DType.INT64 for each in self.parameters]

    def ready_for(self, args: tuple[Any, ...]) -> Compiled | None:
        try:
            array.array("q", itertools.compress(args, self.integers))  # the quickest test of their range
        except (OverflowError, TypeError):
            return None
        return self.by_types.get(tuple(map(type, args)))


class JitKernel(Launchable):
    """A kernel, compiled when it is first launched: `kernel[stream, blocks](*arguments)`."""

    to_kernel_def = Internal("kernel.to_kernel_def")

    def __init__(self, code: Source, keys: _Keys, home: Home) -> None:
        super().__init__(code.function)
        self._signature = code.signature
        self._code = code
        self._keys = keys
        self.home = home
        self._variants: dict[Hashable, _Variant] = {}
        # These two have the vendor's names, since its scripts count and clear compilations through them.
        self._compiled_by_signature: dict[Hashable, Compiled] = {}
        self._kernel_def_by_static_signature = self._variants

    def launcher(self, stream: Any, blocks: int | None, keys: Sequence[Any]) -> Callable[..., None]:
        try:
            if blocks is not None and (not is_integer(blocks) or blocks < 1):
                raise LaunchError(f"the number of blocks must be a positive integer, not {blocks!r}")
            return functools.partial(self._launch, self._variant(keys), stream, blocks)
        except KernelError as error:
            raise error.with_traceback(None) from None

    def written(
        self, blocks: Any, keys: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        variant, args = self._variant(keys), self._in_order(args, kwargs)
        values: list[Any] = []
        statics = []
        for each, arg in zip(variant.parameters, args, strict=True):
            sizes: Any = each.unpack(arg, []) if isinstance(each, TensorParameter) else None
            statics.append(sizes and tuple(None if size is None else int(size) for size in sizes))
            values += [arg] * isinstance(each, TensorParameter | PointerParameter)
        return self._compiled(variant, tuple(statics)).written_among(values)

    def _launch(
        self, variant: _Variant, stream: Any, blocks: int | None, /, *args: Any, **kwargs: Any
    ) -> None:
        try:
            compiled = None if kwargs else variant.ready_for(args)
            if compiled is None:
                compiled, args = self._prepare(variant, args, kwargs)
            if queue := stand_in_queue.get():
                queue(compiled, stream, blocks, args)
            else:
                compiled.run(stream, blocks or compiled.default_blocks(args), args)
        except KernelError as error:
            # The message names the user's line. Frames of the parser or the simulator would only bury it.
            raise error.with_traceback(None) from None

    def bind_on_cpu(
        self, blocks: int, args: tuple[Any, ...], pick: Callable[[Any], Any]
    ) -> tuple[Callable[[Any], None], bytes]:
        """This launch, on the tensors that `pick` finds in its argument, and the same as a script's request.

        The tensors' layouts are not checked.
        """
        compiled, values = self._prepare(self._variant(()), args, {})
        return compiled.bind_on_cpu(blocks, values, pick)

    def bind_on_npu(self, blocks: int, args: tuple[Any, ...]) -> Bound:
        """A launch that has just run there, as a script's request."""
        compiled, values = self._prepare(self._variant(()), args, {})
        return compiled.bind_on_npu(blocks, values)

    def parse(self, *args: Any, keys: Sequence[Any] = ()) -> Kernel:
        """The verified IR for these arguments. They can be left out unless a tensor has static sizes."""
        variant = self._variant(keys)
        if args:
            return self._prepare(variant, args, {})[0].kernel
        statics = (
            each.unpack(None, []) if isinstance(each, TensorParameter) else None
            for each in variant.parameters
        )
        return self._compiled(variant, tuple(statics)).kernel

    def with_constants(self, values: Mapping[str, Any]) -> JitKernel:
        """The same kernel, with these values for names that it or its helpers take from outside."""
        return JitKernel(self._code, replace(self._keys, constants=values), self.home)

    def _variant(self, keys: Sequence[Any]) -> _Variant:
        if not keys and () in self._variants and self._keys.are_empty:
            return self._variants[()]
        chosen = self._keys.choose(keys)
        identity = tuple(chosen.items())
        if identity not in self._variants:
            specialised = {**self._keys.constants, **chosen}
            self._variants[identity] = _Variant(specialised, self._parameters(specialised))
        return self._variants[identity]

    def _parameters(self, specialised: Mapping[str, Any]) -> list[Parameter]:
        declared = list(self._signature.parameters.values())
        try:
            parameters = []
            for each in declared:
                if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                    raise KernelError("a kernel cannot have `*args` or `**kwargs`")
                annotation = each.annotation
                if isinstance(annotation, str):  # under `from __future__ import annotations`
                    annotation = constants.evaluate(eval, annotation, {**self._code.names, **specialised})
                parameters.append(parameter(each.name, annotation, last=each is declared[-1]))
        except KernelError as error:
            error.span = self._code.definition.span
            raise
        return parameters

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = f"pass {', '.join(inspect.signature(self.__wrapped__).parameters)}"
            raise LaunchError(f"{self.__name__}: {error}", hint=hint) from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _prepare(
        self, variant: _Variant, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Compiled, tuple[Any, ...]]:
        if kwargs or len(args) != len(variant.parameters):
            args = self._in_order(args, kwargs)
        values: list[Any] = []
        statics = tuple(
            [each.unpack(arg, values) for each, arg in zip(variant.parameters, args, strict=True)]
        )
        compiled = self._compiled(variant, statics)
        types = tuple(map(type, args))
        if all(map(_passes_unchanged, variant.parameters, types)):
            variant.by_types[types] = compiled
        return compiled, tuple(values)

    def _compiled(self, variant: _Variant, statics: tuple[Hashable, ...]) -> Compiled:
        if (variant, statics) not in self._compiled_by_signature:
            kernel = build_kernel(self._code, variant.parameters, statics, variant.specialised)
            # Source with keys, replaced constants or threads does not say by itself which kernel this is.
            home = (
                replace(self.home, standalone=False)
                if variant.specialised or self._code.threads
                else self.home
            )
            self._compiled_by_signature[variant, statics] = Compiled(kernel, self._code.definition, home)
        return self._compiled_by_signature[variant, statics]


def _passes_unchanged(parameter: Parameter, argument_type: type) -> bool:
    if isinstance(parameter, ScalarParameter):
        return (parameter.dtype, argument_type) in (
            (DType.INT64, int),
            (DType.FP32, float),
            (DType.BOOL, bool),
        )
    return isinstance(parameter, PointerParameter)


@dataclass(frozen=True)
class _Keys:
    """The compile-time names that a launch chooses, after the number of blocks."""

    tiling_key: TilingKey | None
    datatype: Mapping[str, str]
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def are_empty(self) -> bool:
        return self.tiling_key is None and not self.datatype

    def choose(self, keys: Sequence[Any]) -> dict[str, Any]:
        expected = ["tiling key"] * (self.tiling_key is not None) + ["dtypes"] * bool(self.datatype)
        if len(keys) != len(expected):
            raise LaunchError(
                f"launch this kernel as kernel[{', '.join(['stream', 'blocks', *expected])}](...)"
            )
        chosen: dict[str, Any] = dict(self.tiling_key.choose(keys[0])) if self.tiling_key else {}
        if self.datatype and (not isinstance(keys[-1], dict) or keys[-1].keys() != self.datatype.keys()):
            raise LaunchError(f"the dtypes must be a dict of {', '.join(self.datatype)}, not {keys[-1]!r}")
        for param, name in self.datatype.items():
            dtype = keys[-1][param]
            if not isinstance(dtype, DType):
                raise LaunchError(f"the dtype of `{param}` must be one of pl.DT_*, not {dtype!r}")
            if chosen.setdefault(name, dtype) is not dtype:
                raise LaunchError(f"`{name}` cannot be both {chosen[name]!r} and {dtype!r}")
        return chosen


def make_jit(home: Home) -> Callable[..., Any]:
    """A `jit` whose kernels run where `home` says."""

    def jit(
        function: Callable[..., None] | None = None,
        /,
        *,
        arch: Any = None,
        auto_mutex: bool = True,
        name: str | None = None,
        pipeline: PipelineConfig | None = None,
        tiling_key: type | None = None,
        datatype: Mapping[str, str] | None = None,
        compile_timeout: float | None = None,
        sanitizer: bool = False,
        mode: str = "simd",
        max_threads: int | None = None,
    ) -> Any:
        """Makes a function a kernel. Its source is compiled at the first `kernel[stream, blocks](...)`.

        `auto_mutex` orders the pipes that use a tile group. `pipeline` turns on the auto pipeline.
        `tiling_key` and `datatype` name compile-time values, which a launch passes as dicts after `blocks`.
        With `mode="simt"` the body is the code of one thread, launched as `kernel[grid, threads](...)`.
        `compile_timeout` and `sanitizer` change nothing here: `sim` always checks bounds and races.
        """
        if arch is not None and str(arch).strip().lower() not in ARCHITECTURES:
            raise LaunchError(
                f"arch={arch!r} is not supported", hint='only the Ascend 950 is: "a5" or "3510"'
            )
        if not isinstance(pipeline, PipelineConfig | None):
            raise LaunchError(f"`pipeline` must be a pl.pipeline.PipelineConfig, not {pipeline!r}")
        check_mode(mode, max_threads)
        keys = _Keys(None if tiling_key is None else TilingKey(tiling_key), dict(datatype or {}))
        caller = sys._getframe(1).f_locals

        def decorate(function: Any) -> Any:
            if not isinstance(function, FunctionType | Launchable):
                raise LaunchError(f"@pl.jit decorates a function, not {function!r}")
            if isinstance(function, Launchable) or not inspect.signature(function).parameters:
                return function  # the vendor's `jit` also leaves alone what it cannot take for a kernel
            _check_names(function, keys)
            linecache.checkcache(function.__code__.co_filename)
            definition = source.definition_of(function)
            # As with the vendor's, what the enclosing scope holds now wins over what it holds at the launch.
            captured = {each: caller[each] for each in source.mentioned_names(function) if each in caller}
            title = name or function.__name__
            code = Source(
                title, function, definition, captured, bool(auto_mutex), pipeline, revisions.chosen()
            )
            if mode == "simt":
                limit = max_threads or chip.SIMT_THREADS
                return GridKernel(
                    function, limit, lambda each: JitKernel(replace(code, threads=each), keys, home)
                )
            return JitKernel(code, keys, home)

        return decorate if function is None else decorate(function)

    jit.__qualname__ = "pl.jit"  # Python's own errors name it
    return jit


def _check_names(function: FunctionType, keys: _Keys) -> None:
    params = inspect.signature(function).parameters
    for param in keys.datatype.keys() - params.keys():
        raise LaunchError(f"`datatype` names `{param}`, which is not a parameter of {function.__name__}")
    fields = list(keys.tiling_key.fields) if keys.tiling_key else []
    for name in (*fields, *keys.datatype.values()):
        if name in params or (name in fields and name in keys.datatype.values()):
            raise LaunchError(
                f"`{name}` is both a compile-time name and a parameter or key of {function.__name__}"
            )
