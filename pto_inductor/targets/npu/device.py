"""What `torch_npu` says about a device, its current stream and its tensors, and its graph capture."""

from __future__ import annotations

import contextlib
import fnmatch
import sys
from collections.abc import Iterator
from typing import Any

import torch

from pto_inductor import chip

_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW, which torch_npu's own ops read by their strides


def _npu() -> Any:
    return sys.modules["torch_npu"].npu


def chip_of(device: torch.device) -> str:
    """The part's name in `chip.CHIPS`. One that is not listed gets the nearest of its family."""
    name = _npu().get_device_name(device.index).removeprefix("Ascend").lower()
    cores = _npu().get_device_properties(device.index).cube_core_num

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


def blocks(device: torch.device) -> int:
    """How many blocks of a cube core and two vector cores the device's current stream may use."""
    return _blocks(_npu().current_stream(device.index))


def _blocks(stream: Any) -> int:
    limit = _npu().get_stream_limit(stream)
    return min(limit["cube_core_num"], limit["vector_core_num"] // chip.VECTOR_CORES_PER_BLOCK)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's bytes are where its strides say. After `npu_format_cast` to NZ they are not."""
    return sys.modules["torch_npu"].get_npu_format(tensor) in _PLAIN_FORMATS


def is_capturing() -> bool:
    return _npu().is_current_stream_capturing()


def graph_pool() -> Any:
    return _npu().graph_pool_handle()


@contextlib.contextmanager
def capture(device: torch.device, pool: Any = None) -> Iterator[Any]:
    """Records the block's launches in the `NPUGraph` that it gives, within the current stream's budget."""
    npu = _npu()
    with npu.device(device.index):
        current, side = npu.current_stream(), npu.Stream()  # the default stream cannot be captured
        stream = side if _blocks(side) == _blocks(current) else current
        graph = npu.NPUGraph()
        with npu.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            yield graph
