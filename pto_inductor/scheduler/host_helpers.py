"""Functions that a host program calls. They are printed into its module too, so they import only torch."""

import torch


def even_step(length: int, limit: int, grain: int, repeats: int, cores: int) -> int:
    """A tile size up to `limit` that cuts `length` evenly, and fills the cores' last round of tiles."""
    tiles = -(-length // limit)
    tiles = max(tiles, -(-tiles * repeats // cores) * cores // repeats)
    return min(-(-length // (tiles * grain)) * grain, limit)


def even_parts(works: int, most: int, cores: int) -> int:
    """Into how many parts to split each piece of work, up to `most`, so that the cores end together."""

    def time(parts: int) -> float:
        rounds = -(-works * parts // cores)
        return rounds / parts * (1 + rounds / 8)  # each round has a cost of its own

    return min(range(1, max(min(most, 2 * cores // works, cores), 1) + 1), key=time)


def mask_offset(offset: float) -> int:
    """Rounded up, and kept far from the ends of a kernel's 64-bit counters."""
    far = 2**40
    return -int(-max(-far, offset) // 1) if offset < far else far


def word(number: int, which: int) -> int:
    """The lower or the upper 32 bits of an integer, as an int32."""
    return ((int(number) >> 32 * which) + 2**31) % 2**32 - 2**31


def stride_of(tensor: torch.Tensor, dim: int) -> int:
    """A stride of 0 broadcasts a dimension of size 1."""
    return tensor.stride(dim) if tensor.shape[dim] > 1 else 0


def require_layout(tensor: torch.Tensor, shape: list[int], batch_dims: int, dense_dim: int) -> None:
    """The device does not check bounds."""
    given = list(tensor.shape)
    spread = [want if size == 1 else size for size, want in zip(given[:batch_dims], shape, strict=False)]
    if spread + given[batch_dims:] != shape or (given[dense_dim] > 1 and tensor.stride(dense_dim) != 1):
        raise ValueError(f"expected the shape {shape} and stride 1 along dimension {dense_dim}, not {given}")
