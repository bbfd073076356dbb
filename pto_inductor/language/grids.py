"""`@pl.jit(mode="simt")`: a kernel whose whole body is the code of one thread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pto_inductor.errors import KernelError, LaunchError
from pto_inductor.language.launches import Launchable
from pto_inductor.language.threads import thread_shape, three_sizes

if TYPE_CHECKING:
    from pto_inductor.language.kernels import JitKernel


class GridKernel(Launchable):
    """Launched as `kernel[grid, threads](*arguments)`, with a stream before them if need be."""

    def __init__(
        self, function: Any, max_threads: int, for_threads: Callable[[tuple[int, int, int]], JitKernel]
    ) -> None:
        super().__init__(function)
        self._max_threads = max_threads
        self._for_threads = functools.cache(for_threads)

    def __getitem__(self, shape: Any) -> Callable[..., None]:
        parts = list(shape) if isinstance(shape, tuple) else []
        keys = [part for part in parts if isinstance(part, dict)]
        if len(parts) - len(keys) not in (2, 3):
            raise self._misused()
        *stream, grid, threads = parts[: len(parts) - len(keys)]
        return self.prepare(stream[0] if stream else None, (grid, threads), keys)

    def launcher(self, stream: Any, blocks: Any, keys: Sequence[Any]) -> Callable[..., None]:
        if blocks is None:
            raise self._misused()
        kernel = self._kernel(blocks[1])
        try:
            grid = three_sizes(blocks[0], "the grid")
        except KernelError as error:
            raise LaunchError(error.message) from None
        return functools.partial(kernel.launcher(stream, None, keys), *grid)

    def written(
        self, blocks: Any, keys: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        if blocks is None:
            raise self._misused()
        threads = tuple(map(int, blocks[1])) if isinstance(blocks[1], tuple) else int(blocks[1])
        return self._kernel(threads).written(None, keys, (1, 1, 1, *args), kwargs)

    def _kernel(self, threads: Any) -> JitKernel:
        try:
            return self._for_threads(thread_shape(threads, self._max_threads))
        except KernelError as error:
            raise LaunchError(error.message) from None

    def _misused(self) -> LaunchError:
        name = self.__name__
        return LaunchError(
            f"launch this kernel as {name}[grid, threads](...) or {name}[stream, grid, threads](...)"
        )
