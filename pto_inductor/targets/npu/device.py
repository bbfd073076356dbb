"""What `torch_npu` says about a device, its current stream and its tensors, and its graph capture."""

from __future__ import annotations

import contextlib
import fnmatch
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pto_inductor import chip

TIMED_LAUNCHES = 20
_ND = 2
_PLAIN_FORMATS = (0, 1, _ND, 30)  # NCHW, NHWC, ND and NCDHW, which torch_npu's own ops read by their strides


def _npu() -> Any:
    return sys.modules["torch_npu"].npu


def _index(device: torch.device | None) -> int | None:
    """None is the current device, here and to torch_npu."""
    return device.index if device else None


def on_device(device: torch.device | None) -> Any:
    """A block in which `device` is the current one."""
    index = _index(device)
    return _npu().device(-1 if index is None else index)


def chip_of(device: torch.device | None) -> str:
    """The part's name in `chip.CHIPS`. One that is not listed gets the nearest of its family."""
    name = _npu().get_device_name(_index(device)).removeprefix("Ascend").lower()
    cores = _npu().get_device_properties(_index(device)).cube_core_num

    def likeness(known: chip.Chip) -> tuple[bool, bool, bool, int]:
        pattern = known.name.lower()  # its `x` stands for any digit
        same_family = pattern.partition("_")[0] == name.partition("_")[0]
        return (
            pattern == name,
            fnmatch.fnmatch(name, pattern.replace("x", "?")),
            same_family,
            -abs(known.blocks - cores),
        )

    return max(chip.CHIPS.values(), key=likeness).name


def current_stream(device: torch.device | None) -> Any:
    return _npu().current_stream(_index(device))


def blocks(device: torch.device | None) -> int:
    """How many blocks of a cube core and two vector cores the device's current stream may use."""
    return _blocks(current_stream(device))


def _blocks(stream: Any) -> int:
    limit = _npu().get_stream_limit(stream)
    return min(limit["cube_core_num"], limit["vector_core_num"] // chip.VECTOR_CORES_PER_BLOCK)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's bytes are where its strides say. After `npu_format_cast` to NZ they are not."""
    return sys.modules["torch_npu"].get_npu_format(tensor) in _PLAIN_FORMATS


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_plain(tensor) else sys.modules["torch_npu"].npu_format_cast(tensor, _ND)


def is_capturing() -> bool:
    return _npu().is_current_stream_capturing()


def graph_pool() -> Any:
    return _npu().graph_pool_handle()


@contextlib.contextmanager
def capture(device: torch.device | None, pool: Any = None) -> Iterator[Any]:
    """Records the block's launches in the `NPUGraph` that it gives, within the current stream's budget."""
    npu = _npu()
    with on_device(device):
        current, side = npu.current_stream(), npu.Stream()  # the default stream cannot be captured
        stream = side if _blocks(side) == _blocks(current) else current
        graph = npu.NPUGraph()
        with npu.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            yield graph


def timer(
    launch: Callable[[], object],
    device: torch.device | None,
    captures: bool = True,
    launches: int = TIMED_LAUNCHES,
) -> Callable[[], float]:
    """A function that measures one launch, in µs, as the mean of many between two events.

    Python takes longer over a launch than many kernels run, so the launches are replayed from a capture.
    """
    npu = _npu()

    def launch_many() -> None:
        for _ in range(launches):
            launch()

    launch()  # a first launch builds
    timed = launch_many
    if captures:
        with capture(device) as graph:
            launch_many()
        timed = graph.replay

    def microseconds() -> float:
        with on_device(device):
            start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
            start.record()
            timed()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) * 1000 / launches

    return microseconds
