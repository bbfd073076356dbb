"""The parts of `torch_npu` and `pypto` that kernel scripts use."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from pto_inductor import chip
from pto_inductor.compat.graphs import NPUGraph
from pto_inductor.compat.streams import Event, Stream, Streams
from pto_inductor.language.missing import Internal
from pto_inductor.language.modules import NpuArch
from pto_inductor.targets.settings import Settings

SOC_VERSION = 260  # torch_npu's number for the Ascend 950
FORMAT_ND, FORMAT_NZ = 2, 29
_WITHOUT_EFFECT = (
    "init",
    "set_device",
    "set_compile_mode",
    "synchronize",
    "graph_pool_handle",
    "empty_cache",
    "manual_seed",
    "manual_seed_all",
)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int = chip.L2_BYTES


class Options(contextlib.ContextDecorator, contextlib.nullcontext[None]):
    """`pypto.options` configures the vendor's other compiler, and has no effect on `pl` kernels."""

    def __init__(self, **options: Any) -> None:
        super().__init__()


def trans_quant_param(scale: torch.Tensor, offset: torch.Tensor | None = None) -> torch.Tensor:
    """Packs float32 scales as the FIX pipe reads them: the top 19 bits, and a flag for signed output."""
    packed = scale.to(torch.float32).view(torch.int32).to(torch.int64) & 0xFFFFE000 | 1 << 46
    if offset is not None:
        packed = packed | (offset.round().clamp(-256, 255).to(torch.int64) & 0x1FF) << 37
    return packed


def get_format(tensor: torch.Tensor) -> int:
    return getattr(tensor, "_npu_format", FORMAT_ND)


def format_cast(tensor: torch.Tensor, npu_format: int) -> torch.Tensor:
    """Rearranges the last two axes between rows (ND) and column blocks of 32 bytes (NZ), keeping the shape.

    Torch's own ops see an NZ tensor's elements in storage order here: cast it back before reading it.
    """
    if npu_format not in (FORMAT_ND, FORMAT_NZ):
        raise ValueError(
            f"the stand-in knows the formats {FORMAT_ND} (ND) and {FORMAT_NZ} (NZ), not {npu_format}"
        )
    if npu_format == get_format(tensor):
        return tensor
    block = chip.DATA_BLOCK_BYTES // tensor.element_size()
    rows, columns = tensor.shape[-2:]
    if rows % chip.FRACTAL_ROWS or columns % block:
        raise ValueError(
            f"the stand-in cannot pad {[rows, columns]} to whole [{chip.FRACTAL_ROWS}, {block}] fractals"
        )
    axes = (rows, columns // block) if npu_format == FORMAT_NZ else (columns // block, rows)
    result = tensor.reshape(-1, *axes, block).transpose(1, 2).clone(memory_format=torch.contiguous_format)
    result = result.view(tensor.shape)
    result._npu_format = npu_format  # type: ignore[attr-defined]
    return result


def lacking(name: str) -> str:
    return f"`pto run` stands in only for what the hosts of kernels call, and lacks {name}"


def _lacks(module: str, name: str) -> Any:
    raise AttributeError(lacking(f"{module}.{name}"))


def contents(settings: Settings, streams: Streams) -> dict[str, dict[str, Any]]:
    blocks = chip.CHIPS[settings.chip].blocks
    properties = DeviceProperties(f"Ascend{settings.chip}", blocks, blocks * chip.VECTOR_CORES_PER_BLOCK)

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    npu: dict[str, Any] = {
        **dict.fromkeys(_WITHOUT_EFFECT, nothing),
        **{name: getattr(streams, name) for name in vars(Streams) if not name.startswith("_")},
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "get_soc_version": lambda: SOC_VERSION,
        "device": contextlib.nullcontext,
        "Stream": Stream,
        "Event": Event,
        "NPUGraph": NPUGraph,
        "config": SimpleNamespace(allow_internal_format=False),
    }
    modules: dict[str, dict[str, Any]] = {
        "pypto": {"options": Options},
        "pypto.pypto_impl": {"NpuArch": NpuArch, "ir": Internal("pypto.pypto_impl.ir")},
        "torch_npu": {
            "STAND_IN": True,
            "npu_trans_quant_param": trans_quant_param,
            "npu_format_cast": format_cast,
            "get_npu_format": get_format,
        },
        "torch_npu.npu": npu,
        "torch_npu.npu.npugraph_ex.scope": {"limit_core_num": npu.pop("limit_core_num")},
    }
    return {name: each | {"__getattr__": functools.partial(_lacks, name)} for name, each in modules.items()}
