"""A launch under `torch.compile`: the op `pto::launch`, which mutates what the kernel stores to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from pto_inductor.language.launches import BY_TOKEN, Launchable


@dataclass(frozen=True)
class _Operand:
    """Stands for an item of one of the op's lists."""

    kind: str
    index: int

    def __repr__(self) -> str:
        return f"{self.kind}[{self.index}]"


# By the text of a call: its kernel; and its blocks, keys and arguments, with `_Operand`s for what varies.
_CALLS: dict[str, tuple[Launchable, Any]] = {}


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return (
        tuple(_mapped(item, change) for item in value) if isinstance(value, tuple | list) else change(value)
    )


def _fields(arg: Any) -> Any:
    """Tiling data crosses the graph as a dict."""
    names = getattr(type(arg), "__dataclass_fields__", None)
    return arg if names is None else {name: getattr(arg, name) for name in names}


def _tiling(arg: Any) -> Any:
    return SimpleNamespace(**arg) if isinstance(arg, dict) else arg


@torch.compiler.assume_constant_result
def attribute_of(token: str, name: str) -> Any:
    """An attribute of a kernel that never changes, and that Dynamo could not compute itself."""
    return getattr(BY_TOKEN[token], name)


def traced_launch(token: str, blocks: Any, keys: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> None:
    named = {name: _fields(arg) for name, arg in kwargs.items()}
    _emit(token, blocks, keys, [_fields(arg) for arg in args], named)


@torch.compiler.allow_in_graph
def _emit(token: str, blocks: Any, keys: Any, args: Any, kwargs: Any) -> None:
    """Dynamo does not look inside, so this can parse the kernel to see what it stores to."""
    kernel = BY_TOKEN[token]
    keys = _mapped(keys, lambda key: int(key) if isinstance(key, torch.SymInt) else key)
    stored = {id(tensor) for tensor in kernel.written(blocks, keys, args, kwargs)}
    lists: dict[str, list[Any]] = {"written": [], "read": [], "sizes": []}
    operands: dict[int, _Operand] = {}  # a tensor that is passed twice is one operand, and so stays one

    def operand(value: Any) -> Any:
        if isinstance(value, torch.SymFloat):
            return float(value)
        if isinstance(value, torch.SymBool):
            return bool(value)
        if not isinstance(value, torch.Tensor | torch.SymInt):
            return value
        if id(value) not in operands:
            kind = (
                "sizes" if isinstance(value, torch.SymInt) else "written" if id(value) in stored else "read"
            )
            operands[id(value)] = _Operand(kind, len(lists[kind]))
            lists[kind].append(value)
        return operands[id(value)]

    call = _mapped((blocks, keys, args, kwargs), operand)
    _CALLS[f"{token}{call}"] = kernel, call
    with torch.no_grad():  # as for a Triton kernel, an `autograd.Function` supplies the gradient
        _launch(f"{token}{call}", **lists)


@torch.library.custom_op("pto::launch", mutates_args=("written",))
def _launch(call: str, written: list[torch.Tensor], read: list[torch.Tensor], sizes: list[int]) -> None:
    lists: dict[str, Any] = {"written": written, "read": read, "sizes": sizes}
    kernel, parts = _CALLS[call]
    blocks, keys, args, kwargs = _mapped(
        parts, lambda part: lists[part.kind][part.index] if isinstance(part, _Operand) else part
    )
    kernel.launcher(None, blocks, keys)(
        *map(_tiling, args), **{name: _tiling(arg) for name, arg in kwargs.items()}
    )
