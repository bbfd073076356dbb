"""How ATen's matmuls compare with the `cpu` target's on this processor."""

from __future__ import annotations

import torch

from pto_inductor.torch_private import cpu_capabilities

# By the names that `cpu_capabilities()` gives them. "bf16" is Arm's, which ATen uses for whole tiles.
_MATRIX_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
_VECTOR_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}


def has_matrix_instructions(dtype: torch.dtype) -> bool:
    """Whether ATen multiplies `dtype` with instructions that are at least twice as fast as ours."""
    features = cpu_capabilities()
    return any(features.get(name) for name in _MATRIX_INSTRUCTIONS.get(dtype, ()))


def has_slow_aten_matmul(dtype: torch.dtype) -> bool:
    """MKL is tuned for Intel's processors only, and 16-bit types are slow without instructions for them."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    features = cpu_capabilities()
    if dtype is torch.float32:
        return torch.backends.mkl.is_available() and features["cpu_name"].startswith("AMD")
    return not features.get(_VECTOR_INSTRUCTIONS[dtype]) and not has_matrix_instructions(dtype)
