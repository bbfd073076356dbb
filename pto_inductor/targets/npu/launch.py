"""Imports a kernel's source with the vendor's compiler, and launches it."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from pto_inductor import cache
from pto_inductor.errors import DeviceError, KernelError, LaunchError
from pto_inductor.ir.nodes import Kernel, Pointer, TensorRef, Tiling
from pto_inductor.ir.printer import function_name, to_source
from pto_inductor.targets.npu.device import current_stream, on_device
from pto_inductor.targets.npu.platform import is_stand_in, require, revision


class VendorFailure(DeviceError):
    """The vendor's software did not build or launch a kernel. A compiled model goes on without the kernel."""


class Bound(NamedTuple):
    """A launch that has run, without its tensors."""

    kernel: DeviceKernel
    blocks: int
    arguments: list[Any]  # None for each pointer


class DeviceKernel:
    def __init__(self, kernel: Kernel, module: tuple[str, str] | None = None) -> None:
        """`module` is source that the vendor can import as it is, and the kernel's name in it."""
        require()
        installed = revision()
        if module and all(installed.has(spelling) for spelling, _ in kernel.one_sided):
            source, name = module
        else:
            source, name = to_source(kernel, installed), function_name(kernel)
        self.kernel = kernel
        self.path = cache.store_text(_named_for_its_source(source, name))
        self._is_generated = module is not None
        self._has_run = False
        self._failure: VendorFailure | None = None
        self._device_type = "cpu" if is_stand_in() else "npu"
        self._name = name

    @functools.cached_property
    def _module(self) -> ModuleType:
        with self._vendor_errors():
            return _import(self.path)

    @property
    def function(self) -> Any:
        return getattr(self._module, self._name)

    def run(self, stream: Any, blocks: int, args: Sequence[Any]) -> None:
        """Queues the kernel on `stream`, or on the current stream of its tensors' device."""
        if self._failure:
            raise self._failure.with_traceback(None)
        values = dict(zip(self.kernel.params, args, strict=False))
        device = self._device_of(values)
        arguments = [self._argument(declared, values) for declared in self.kernel.signature]
        # The vendor's launcher passes bare addresses, and uses whichever device is current.
        with on_device(device), self._vendor_errors():
            self.function[current_stream(device) if stream is None else stream, blocks](*arguments)
        self._has_run = True

    def bind(self, blocks: int, args: Sequence[Any]) -> Bound:
        values = dict(zip(self.kernel.params, args, strict=False))
        arguments = (self._argument(declared, values) for declared in self.kernel.signature)
        return Bound(self, blocks, [None if torch.is_tensor(each) else each for each in arguments])

    def failure(self, error: Exception, logged: Sequence[str] = ()) -> VendorFailure:
        text = "\n".join([f"{type(error).__name__}: {error}", *logged])
        failure = VendorFailure(f"pypto_pro failed on `{self.kernel.name}`, in {self.path}:\n{text}")
        failure.__cause__ = error
        return failure

    def _device_of(self, values: dict[Any, Any]) -> torch.device | None:
        device = None
        for param, tensor in values.items():
            if isinstance(param, Pointer) and tensor is not None:
                device = device or tensor.device
                if tensor.device.type != self._device_type or tensor.device != device:
                    message = f"`{param.name}` is on {tensor.device}, but every tensor must be on one NPU"
                    raise LaunchError(message, hint='move it with .to("npu")')
        return device

    def _argument(self, declared: Any, values: dict[Any, Any]) -> Any:
        if isinstance(declared, Tiling):
            (cls,) = (each for each in vars(self._module).values() if dataclasses.is_dataclass(each))
            return cls(**{field: values[param] for field, param in declared.fields})  # type: ignore[operator]
        return values[declared.pointer if isinstance(declared, TensorRef) else declared]

    @contextlib.contextmanager
    def _vendor_errors(self) -> Iterator[None]:
        # A failed build raises only the kernel's name. The compiler's own text goes to the root logger.
        log = _ErrorLog()
        logging.root.addHandler(log)
        try:
            yield
        except KernelError:
            raise
        except Exception as error:
            failure = self.failure(error, log.messages)
            if self._is_generated and not self._has_run:  # or the vendor would build it again at every call
                self._failure = failure
            raise failure from error
        finally:
            logging.root.removeHandler(log)


def _named_for_its_source(source: str, name: str) -> str:
    """The vendor names a build folder after the kernel alone, so two ranks could build each other's."""
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    assert isinstance(function, ast.FunctionDef)
    written = function.decorator_list[-1]
    jit = written if isinstance(written, ast.Call) else ast.Call(written, [], [])
    unique = ast.keyword("name", ast.Constant(f"{name}_{cache.digest(source)[:12]}"))
    named = ast.Call(jit.func, jit.args, [unique, *(each for each in jit.keywords if each.arg != "name")])
    lines = source.split("\n")
    lines[written.lineno - 1 : written.end_lineno] = [f"@{ast.unparse(named)}"]
    return "\n".join(lines)


class _ErrorLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _import(path: Path) -> ModuleType:
    """The vendor's parser reads a kernel from its file, and finds a tiling class through `sys.modules`."""
    spec = importlib.util.spec_from_file_location(f"_pto_kernel_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
