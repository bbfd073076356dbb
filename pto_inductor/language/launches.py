"""What every kind of kernel shares: how a launch is spelt, and how `torch.compile` finds it."""

from __future__ import annotations

import abc
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from pto_inductor.errors import LaunchError

# A graph can hold a string, but no kernel.
BY_TOKEN: weakref.WeakValueDictionary[str, Launchable] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# Under `pto run`, what takes each launch: its compiled kernel, stream, blocks and arguments.
stand_in_queue: ContextVar[Callable[..., None] | None] = ContextVar("pto_inductor.queue", default=None)


class Launchable(abc.ABC):
    """Launched as `kernel[stream, blocks, *keys](*arguments)`, or as `kernel(*arguments)`."""

    def __init__(self, function: Any) -> None:
        self.__name__, self.__doc__, self.__wrapped__ = function.__name__, function.__doc__, function
        self.token = f"{self.__name__}_{next(_numbers)}"
        BY_TOKEN[self.token] = self

    def __repr__(self) -> str:
        return f"<pl kernel {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.prepare(None, None, ())(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        stream, blocks, *keys = grid if isinstance(grid, tuple) and len(grid) > 1 else (None, grid)
        if blocks is None:
            raise LaunchError("the number of blocks must be a positive integer, not None")
        return self.prepare(stream, blocks, keys)

    def prepare(self, stream: Any, blocks: Any, keys: Sequence[Any]) -> Callable[..., None]:
        if torch.compiler.is_dynamo_compiling():
            from pto_inductor.language import torch_op  # which loads Dynamo, so eager programs are spared it

            return functools.partial(torch_op.traced_launch, self.token, self.for_graph(blocks), tuple(keys))
        return self.launcher(stream, blocks, keys)

    def for_graph(self, blocks: Any) -> Any:
        """`blocks` as numbers and tuples, in a form that `launcher` takes too."""
        return blocks

    @abc.abstractmethod
    def launcher(self, stream: Any, blocks: Any, keys: Sequence[Any]) -> Callable[..., None]:
        """A function that takes the kernel's arguments. `blocks` is None for a bare launch."""

    @abc.abstractmethod
    def written(
        self, blocks: Any, keys: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        """The arguments that such a launch may store to. They may be fake, and their sizes symbolic."""
