"""The one place that looks at this machine's processor."""

from __future__ import annotations

import platform
import sys
from pathlib import Path

import torch

from pto_inductor.torch_private import cpu_capabilities

# By the names that `cpu_capabilities()` gives them. "bf16" is Arm's, which ATen uses for whole tiles.
_MATRIX_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
_VECTOR_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}


def _capability() -> str:
    return torch.backends.cpu.get_cpu_capability()


def _is_amd() -> bool:
    return cpu_capabilities()["cpu_name"].startswith("AMD")


def instruction_set() -> str:
    """The widest that torch uses."""
    features = cpu_capabilities()
    # Apple's and Intel's bf16 dot products are no faster than two multiply-adds in fp32.
    if platform.machine() in ("aarch64", "arm64"):
        if not features.get("dot") or sys.platform != "linux":
            return "NEON"
        return "NEON with bf16" if features.get("bf16") else "NEON with sdot"
    if _capability() == "AVX512" and features.get("avx512_vnni"):
        return "AVX512 with bf16" if features.get("avx512_bf16") and _is_amd() else "AVX512 with VNNI"
    return _capability() if _capability() in ("AVX2", "AVX512") else "portable"


def fast_aten_matmuls() -> frozenset[torch.dtype]:
    """The types that ATen multiplies with instructions that are at least twice as fast as ours."""
    features = cpu_capabilities()
    return frozenset(dtype for dtype, names in _MATRIX_INSTRUCTIONS.items() if any(map(features.get, names)))


def slow_aten_matmuls() -> frozenset[torch.dtype]:
    """MKL is tuned for Intel's processors only, and 16-bit types are slow without instructions for them."""
    if _capability() not in ("AVX2", "AVX512"):
        return frozenset()
    widened = {dtype for dtype, name in _VECTOR_INSTRUCTIONS.items() if not cpu_capabilities().get(name)}
    untuned = {torch.float32} if torch.backends.mkl.is_available() and _is_amd() else set()
    return frozenset(widened | untuned) - fast_aten_matmuls()


def even_aten_matmuls() -> frozenset[torch.dtype]:
    """MKL's on Intel's processors. It does not fetch the next weights while it multiplies."""
    is_tuned = _capability() in ("AVX2", "AVX512") and torch.backends.mkl.is_available() and not _is_amd()
    return frozenset({torch.float32} if is_tuned else ())


def description() -> str:
    """What a tuning record calls this machine. Records of every release are filed under this text."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith(("model name", "CPU part")))
    name = next(names, platform.processor() or platform.machine())
    return f"{name}, {_capability()}, {torch.get_num_threads()} threads"
