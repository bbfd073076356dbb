"""Calls a built kernel."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from pto_inductor.errors import BoundsError, KernelError, LaunchError
from pto_inductor.ir.nodes import Array, Kernel, Pointer, Var
from pto_inductor.ir.types import DType
from pto_inductor.report.extents import span_of
from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.cpu.program import translate
from pto_inductor.targets.settings import Settings, Unsupported
from pto_inductor.torch_private import extension_file

_BOUNDS, _INVALID, _REFUSED, _MEMORY = range(1, 5)  # `Fault` in runtime/block.h
_MOST_BLOCKS = 2**32 - 1  # of runtime/shares.h


class _Failure(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_int64),
        ("message", ctypes.c_char_p),
        ("site", ctypes.c_int64),
        ("values", ctypes.c_int64 * 3),
    )


@functools.cache
def parallel_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP library that torch has loaded, or 0."""
    entry = getattr(ctypes.CDLL(extension_file), "GOMP_parallel", None)
    return ctypes.cast(entry, ctypes.c_void_p).value or 0 if entry else 0


# OpenMP's threads do not survive a fork, and a child that waited for them would hang.
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def threads() -> int:
    return 1 if _forks else torch.get_num_threads()


def _letter(dtype: DType) -> str:
    return "d" if dtype.is_float else "Q" if dtype is DType.UINT64 else "q"


class CompiledKernel:
    def __init__(self, kernel: Kernel) -> None:
        self._program = translate(kernel)
        self._library, runtime = toolchain.find().load(self._program.source)
        prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
        self._launch: Callable[[bytes, bytes | None], int | None] = prototype(("pto_launch", runtime))
        self._head = ctypes.addressof(ctypes.c_char.in_dll(self._library, "pto_program")), parallel_entry()
        params = list(enumerate(kernel.params))
        self._pointers = [index for index, param in params if isinstance(param, Pointer)]
        self._scalars = [index for index, param in params if isinstance(param, Var | Array)]
        self._has_arrays = any(isinstance(param, Array) for param in kernel.params)
        letters = (
            _letter(kernel.params[i].dtype) * getattr(kernel.params[i], "length", 1) for i in self._scalars
        )
        self._pack = struct.Struct(f"=QQqq{'Qq' * len(self._pointers)}{''.join(letters)}").pack

    @property
    def source(self) -> str:
        return self._program.source

    def run(self, blocks: int, args: Sequence[Any], settings: Settings) -> None:
        if failure := self._launch(self.request(blocks, args), None):
            self._raise(_Failure.from_address(failure))

    def bind(self, request: bytes) -> Callable[[Sequence[torch.Tensor]], None]:
        """The same launch, for other tensors that are laid out like those of the request."""
        launch, address = self._launch, torch.Tensor.data_ptr
        pack = struct.Struct(f"=q{len(self._pointers)}Q").pack

        def run(tensors: Sequence[torch.Tensor]) -> None:
            if failure := launch(request, pack(threads(), *map(address, tensors))):
                self._raise(_Failure.from_address(failure))

        return run

    def request(self, blocks: int, args: Sequence[Any]) -> bytes:
        """A `Request` of runtime/launch.h."""
        if blocks > _MOST_BLOCKS:
            raise LaunchError(f"cpu runs at most {_MOST_BLOCKS:,} blocks in one launch, not {blocks:,}")
        words = [*self._head, blocks, threads()]
        for index in self._pointers:
            tensor = args[index]
            if tensor is None:
                words += (0, 0)
            else:
                words += (tensor.data_ptr(), span_of(tensor))
        scalars = [args[index] for index in self._scalars]
        if self._has_arrays:
            scalars = [
                item for value in scalars for item in (value if isinstance(value, Sequence) else (value,))
            ]
        return self._pack(*words, *scalars)

    def _raise(self, failure: _Failure) -> NoReturn:
        message = failure.message.decode().format(*failure.values)
        if failure.fault == _MEMORY:
            raise MemoryError(message)
        name, span = self._program.sites[failure.site]
        message = f"{name}: {message}" if name else message
        if failure.fault == _BOUNDS:
            raise BoundsError(message, span, "nothing is clipped: give the tile of a tail its valid shape")
        if failure.fault == _INVALID:
            raise KernelError(message, span)
        if self._program.updates_tensors:
            hint = 'run it on the target "sim", which does what the chip would'
            raise KernelError(
                f"cpu cannot go on, and cannot start again after its stores. {message}", span, hint
            )
        raise Unsupported(f"{message} ({span})")
