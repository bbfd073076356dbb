"""How ATen's matmuls compare with the `cpu` target's on this processor."""

from __future__ import annotations

import torch

_MATRIX_INSTRUCTIONS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
    torch.float16: ("amx_fp16",),
}


def has_matrix_instructions(dtype: torch.dtype) -> bool:
    """Whether ATen multiplies `dtype` without widening it, and so at least twice as fast as fp32."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in _MATRIX_INSTRUCTIONS.get(dtype, ()))


def has_slow_aten_matmul(dtype: torch.dtype) -> bool:
    """MKL is tuned for Intel's processors only. Without instructions for them, 16-bit types are slow on all."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    if dtype is torch.float32:
        return torch.backends.mkl.is_available() and torch.cpu.get_capabilities()["cpu_name"].startswith("AMD")
    return not has_matrix_instructions(dtype)
