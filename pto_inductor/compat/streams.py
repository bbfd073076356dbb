"""The streams of `torch.npu`, with their events, captures and limits on cores."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from pto_inductor import chip
from pto_inductor.compat.graphs import NPUGraph, capturing
from pto_inductor.ir.types import Side
from pto_inductor.language.dispatch import Compiled


class Stream:
    """Launches finish before they return, so a stream has nothing to order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.npu_stream = 0
        self.limit: dict[str, int] = {}

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def wait_stream(self, stream: Stream) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event


class Event:
    """Measures the host's clock, which says nothing of the chip's speed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> float:
        return (end._seconds - self._seconds) * 1000


def _given(cube_num: int, vector_num: int) -> dict[str, int]:
    """-1 leaves a limit as it is."""
    counts = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    return {kind: count for kind, count in counts.items() if count != -1}


def _blocks_within(limit: dict[str, int], sides: frozenset[Side]) -> int:
    cubes, vectors = limit["cube_core_num"], limit["vector_core_num"]
    if Side.CUBE not in sides:
        return vectors
    return min(cubes, vectors // chip.VECTOR_CORES_PER_BLOCK) if Side.VECTOR in sides else cubes


class Streams:
    """Calling it makes a launch. Its public methods are the functions of `torch.npu` with their names."""

    def __init__(self, blocks: int) -> None:
        self._default = self._current = Stream()
        self._cores = _given(blocks, blocks * chip.VECTOR_CORES_PER_BLOCK)
        self._device_limit = dict(self._cores)

    def __call__(self, compiled: Compiled, stream: Any, blocks: int | None, args: tuple[Any, ...]) -> None:
        count = blocks or compiled.default_blocks(args)
        limit = self.get_stream_limit(stream if isinstance(stream, Stream) else self._current)
        if limit != self._cores:
            most = _blocks_within(limit, compiled.kernel.sides)
            if blocks and blocks > most:
                raise RuntimeError(
                    f"`{compiled.name}` asks for {blocks} blocks, and its stream allows {most}"
                )
            count = min(count, most)
        launch = functools.partial(compiled.run, stream, count, args)
        if (work := capturing.get()) is None:
            launch()
        else:
            work.append(launch)

    def is_current_stream_capturing(self) -> bool:
        return capturing.get() is not None

    @contextlib.contextmanager
    def graph(
        self, npu_graph: NPUGraph, pool: Any = None, stream: Any = None, **options: Any
    ) -> Iterator[None]:
        with self.stream(stream):
            npu_graph.capture_begin()
            try:
                yield
            finally:
                npu_graph.capture_end()

    def default_stream(self, device: Any = None) -> Stream:
        return self._default

    def current_stream(self, device: Any = None) -> Stream:
        return self._current

    def set_stream(self, stream: Stream | None) -> None:
        self._current = stream or self._current

    @contextlib.contextmanager
    def stream(self, stream: Stream | None) -> Iterator[None]:
        before = self._current
        self.set_stream(stream)
        try:
            yield
        finally:
            self._current = before

    def get_device_limit(self, device: int) -> dict[str, int]:
        return dict(self._device_limit)

    def set_device_limit(self, device: int, cube_num: int = -1, vector_num: int = -1) -> None:
        self._device_limit |= _given(cube_num, vector_num)

    def get_stream_limit(self, stream: Stream) -> dict[str, int]:
        return self._device_limit | stream.limit

    def set_stream_limit(self, stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
        stream.limit = stream.limit | _given(cube_num, vector_num)

    def reset_stream_limit(self, stream: Stream) -> None:
        stream.limit = {}

    @contextlib.contextmanager
    def limit_core_num(self, cube_num: int, vector_num: int, stream: Stream | None = None) -> Iterator[None]:
        stream = stream or self._current
        before = stream.limit
        self.set_stream_limit(stream, cube_num, vector_num)
        try:
            yield
        finally:
            stream.limit = before
