"""The streams of `torch.npu`, with their events and their limits on cores."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from pto_inductor import chip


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


class Streams:
    """Its public methods are the functions of `torch.npu` that have their names."""

    def __init__(self, blocks: int) -> None:
        self._default = self._current = Stream()
        self._device_limit = _given(blocks, blocks * chip.VECTOR_CORES_PER_BLOCK)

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
