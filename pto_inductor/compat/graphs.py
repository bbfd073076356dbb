"""`torch.npu.NPUGraph`. As on a device, captured work has no effect until it is replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from pto_inductor.torch_private import TorchDispatchMode

Work = Callable[[], object]
capturing: ContextVar[list[Work] | None] = ContextVar("pto_inductor.capturing", default=None)


@contextlib.contextmanager
def _captured_in(work: list[Work] | None) -> Iterator[None]:
    token = capturing.set(work)
    try:
        yield
    finally:
        capturing.reset(token)


def _tensors(values: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(values, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


class _OpRecorder(TorchDispatchMode):
    """Runs each op for the tensors that it makes, and then undoes what it did to older ones."""

    def __init__(self, work: list[Work]) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"{func} waits for the device, which a graph capture cannot do")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        parameters = func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = _tensors([given.get(each.name) for each in parameters if each.is_write])
        before = [tensor.clone() for tensor in written]
        with _captured_in([]):  # a launch inside this op is replayed with the op
            result = func(*args, **kwargs)
        for tensor, values in zip(written, before, strict=True):
            if tensor.shape == values.shape:  # an `out=` may have been resized
                tensor.copy_(values)

        def replay() -> None:
            for made, again in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=True):
                made.data.copy_(again)

        self._work.append(replay)
        return result


class NPUGraph:
    def __init__(self) -> None:
        self._work: list[Work] | None = None
        self._capture = contextlib.ExitStack()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        self._work = []
        self._capture.enter_context(_captured_in(self._work))
        self._capture.enter_context(_OpRecorder(self._work))

    def capture_end(self) -> None:
        self._capture.close()

    def replay(self) -> None:
        if self._work is None:
            raise RuntimeError("this NPUGraph has captured nothing to replay")
        with torch.no_grad():
            for step in self._work:
                step()

    def reset(self) -> None:
        self._work = None

    def pool(self) -> None:
        """Graphs here share no memory."""
