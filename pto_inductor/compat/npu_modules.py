"""The parts of `torch_npu` and `pypto` that kernel scripts use."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from pto_inductor.targets.settings import Settings

SOC_VERSION = 260  # torch_npu's number for the Ascend 950


class Stream:
    """Launches finish before they return, so a stream has nothing to order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.npu_stream = 0

    def synchronize(self) -> None:
        pass


class Event:
    """Measures the host's clock, which says nothing of the chip's speed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: Event) -> float:
        return (end._seconds - self._seconds) * 1000


class Options(contextlib.ContextDecorator, contextlib.nullcontext[None]):
    """`pypto.options` configures the vendor's other compiler, and has no effect on `pl` kernels."""

    def __init__(self, **options: Any) -> None:
        super().__init__()


def trans_quant_param(scale: torch.Tensor, offset: torch.Tensor | None = None) -> torch.Tensor:
    """Packs float32 scales as the FIX pipe reads them: the top 19 bits of each, and a flag for signed output."""
    packed = scale.to(torch.float32).view(torch.int32).to(torch.int64) & 0xFFFFE000 | 1 << 46
    if offset is not None:
        packed = packed | (offset.round().clamp(-256, 255).to(torch.int64) & 0x1FF) << 37
    return packed


def contents(settings: Settings) -> dict[str, dict[str, Any]]:
    stream = Stream()

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    npu = {
        **dict.fromkeys(
            ("set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all"), nothing
        ),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: f"Ascend{settings.chip}",
        "get_soc_version": lambda: SOC_VERSION,
        "current_stream": lambda device=None: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "Stream": Stream,
        "Event": Event,
    }
    return {
        "pypto": {"options": Options},
        "torch_npu": {"npu_trans_quant_param": trans_quant_param},
        "torch_npu.npu": npu,
    }
