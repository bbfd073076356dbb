"""What the functions do before they launch: check their tensors, and count blocks."""

from __future__ import annotations

from collections.abc import Collection

import torch

import pto_inductor.language as pl
from pto_inductor import chip
from pto_inductor.targets import npu, settings

FLOATS = {torch.float32: pl.DT_FP32, torch.float16: pl.DT_FP16, torch.bfloat16: pl.DT_BF16}


def prepared(function: str, dtypes: Collection[torch.dtype], **tensors: torch.Tensor) -> list[torch.Tensor]:
    """The tensors, contiguous and not in NZ. They must share a device and one of `dtypes`."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{function}: `{name}` must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise TypeError(
                f"{function}: `{name}` is {tensor.dtype}, not one of {', '.join(map(str, dtypes))}"
            )
    if len({(tensor.dtype, tensor.device) for tensor in tensors.values()}) > 1:
        found = ", ".join(f"`{name}` is {each.dtype} on {each.device}" for name, each in tensors.items())
        raise TypeError(f"{function} needs one dtype and one device, but {found}")
    plain = [npu.as_plain(each) if each.device.type == "npu" else each for each in tensors.values()]
    return [tensor.detach().contiguous() for tensor in plain]


def require_matrices(function: str, a: torch.Tensor, b: torch.Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"{function} takes [M, K] and [K, N], not {list(a.shape)} and {list(b.shape)}")


def require_choice(function: str, name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{function}: `{name}` must be {' or '.join(map(repr, choices))}, not {value!r}")


def tiles(size: int, tile: int) -> int:
    return (size + tile - 1) // tile


def mixed_blocks(works: int, device: torch.device) -> int:
    return min(works, settings.blocks(settings.current(), [device]))


def vector_blocks(works: int, device: torch.device) -> int:
    return min(works, settings.blocks(settings.current(), [device]) * chip.VECTOR_CORES_PER_BLOCK)
