"""Makes the device "npu" another name for the CPU, through torch's public function modes."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from pto_inductor.torch_private import parse_to

_NPU = re.compile(r"npu(:\d+)?")
_MOVES = (torch.Tensor.to, parse_to)


def _is_npu(value: Any) -> bool:
    return isinstance(value, str) and _NPU.fullmatch(value) is not None


class _NpuIsCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_npu(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        elif func is torch.device and args and _is_npu(args[0]):
            return torch.device("cpu")
        elif func in _MOVES and any(map(_is_npu, args)):
            args = tuple("cpu" if _is_npu(arg) else arg for arg in args)
        return func(*args, **kwargs)


def _tensor_to_npu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor


@contextlib.contextmanager
def mapped_to_cpu(npu: ModuleType) -> Iterator[None]:
    additions = (
        (torch, npu),
        (torch.Tensor, _tensor_to_npu),
        (torch.nn.Module, lambda module, device=None: module),
    )
    with contextlib.ExitStack() as undo:
        for owner, value in additions:
            undo.enter_context(mock.patch.object(owner, "npu", value, create=True))
        sys.modules["torch.npu"] = npu
        undo.callback(sys.modules.pop, "torch.npu", None)
        with _NpuIsCpu():
            yield
